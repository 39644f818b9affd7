"""The public functions that take a path."""
