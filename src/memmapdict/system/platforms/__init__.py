"""A module for each operating system, all with the same names. `linux.py` and `posix.py` say what each must do.

They deal in descriptors, addresses and paths, and import nothing from the rest of the package.
"""

import sys

if sys.platform == "win32":
    from memmapdict.system.platforms import windows as current
elif sys.platform == "darwin":
    from memmapdict.system.platforms import macos as current
else:
    from memmapdict.system.platforms import linux as current

__all__ = ["current"]
