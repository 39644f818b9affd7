"""Writers whose power is cut, and what docs/guarantees.md promises of each.

`write(path)` yields what is promised whenever a call returns. After a cut, `check(path, before, after, rng)` gets the
last promise that was made, or None, and the one that was to come.
"""
