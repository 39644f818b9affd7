"""Where a cache is, and how large, as users say it or leave it."""

from __future__ import annotations

import math
import numbers
import os
import re
import tempfile

from memmapdict import system
from memmapdict.system.paths import absolute

LEAST_BYTES = 1 << 20
_SIZE = re.compile(r"(\d[\d_]*\.?\d*(?:e\d\d?)?|\.\d+) *(?:([kmgtp])(i?))?b?", re.IGNORECASE | re.ASCII)


def usual_directory() -> str:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return absolute(os.environ.get("MEMMAPDICT_CACHE") or f"{home}/memmapdict")


def default_directory(usual: str) -> str:
    """A home that machines share is no place for a cache, and one that cannot be written to is none either."""
    disk = system.filesystem(usual)
    if os.environ.get("MEMMAPDICT_CACHE") or (disk.is_local() and disk.is_writable()):
        return usual
    return system.private_folder(f"{tempfile.gettempdir()}/memmapdict")


def checked_size(size: object) -> int:
    """Bytes, from a number or from text such as `20GB` or `1.5 GiB`."""
    count: float
    if isinstance(size, str):
        if not (found := _SIZE.fullmatch(size.strip())):
            raise ValueError(f"cache_size must be a number of bytes or a size such as '20GB', not {size!r:.40}")
        power = "kmgtp".index(found[2].lower()) + 1 if found[2] else 0
        count = float(found[1].replace("_", "")) * (1024 if found[3] else 1000) ** power
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        count = float(size)
    else:
        raise TypeError(f"cache_size must be a number of bytes or a size such as '20GB', not {type(size).__name__}")
    if not LEAST_BYTES <= count < math.inf:
        raise ValueError(f"cache_size must be 1 MiB or more, and is {size!r:.40}. A bare number counts bytes.")
    return round(count)
