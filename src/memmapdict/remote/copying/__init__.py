"""The parts of `md.copy`. An `Original` is read from anywhere, and a `Destination` is a bucket or a directory."""
