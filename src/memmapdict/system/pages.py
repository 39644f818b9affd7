"""Mapped memory, by address: mapping it, and advice about its pages."""

from __future__ import annotations

import ctypes

from memmapdict.system.platforms import common, current

PAGE = common.PAGE
map_file = current.map_file
unmap = current.unmap
drop_pages = current.drop_pages
discard_pages = current.discard_pages
want_pages = current.want_pages
claim_pages = current.claim_pages
push_pages = current.push_pages
blocks_read = current.blocks_read


def bytes_at(address: int, size: int) -> memoryview:
    """Memory that the caller keeps alive."""
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")
