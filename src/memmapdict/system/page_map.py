"""Telling quickly that memory is no file's. The list of all mappings says so too, and takes a millisecond to read."""

from __future__ import annotations

import numpy as np

from memmapdict.system.files import File
from memmapdict.system.pages import PAGE

#: The top three bits of a page's entry are: present, swapped, and of a file or shared.
_PRESENT_AND_PRIVATE = 0b100


def is_private(start: int, size: int) -> bool:
    """Whether these bytes are known to be this process's alone, so that no write to a file can change them."""
    first, count = start // PAGE, (start % PAGE + size + PAGE - 1) // PAGE
    try:
        with File("/proc/self/pagemap") as file:
            entries = np.frombuffer(file.read(8 * count, 8 * first), np.uint64)
    except OSError:
        return False
    return len(entries) == count and bool((entries >> 61 == _PRESENT_AND_PRIVATE).all())
