"""Which episode each step of an `EpisodeBuffer` belongs to, for handles that open it as a store."""

from __future__ import annotations

import math

from memmapdict.disk import names, npy
from memmapdict.disk.leaves import LeafFile
from memmapdict.disk.links import check_inside
from memmapdict.engine.source import Table
from memmapdict.errors import FormatError
from memmapdict.kernels.links import EPISODE, LINK_WORDS
from memmapdict.kernels.types import INT64, Array
from memmapdict.system.memory_map import map_bytes

_SHAPE = (LINK_WORDS,)
_LINKS = LeafFile(("links",), f"{names.REPLAY}/links.npy", npy.descr_of("int64"), _SHAPE, True, 8 * math.prod(_SHAPE))


def episode_ids(buffer: Table, slots: Array) -> Array:
    """For the step in each slot, the id of the first step of its episode."""
    check_inside(buffer.path, names.REPLAY)
    with _LINKS.open(buffer.path) as file:
        size = _LINKS.size(buffer.slots)
        if file.stat.st_size < size or _LINKS.rows_in_header(file) != buffer.slots:
            raise FormatError(f"{file.path} does not have {buffer.slots:,} rows. Was the copy interrupted?")
        links = map_bytes(file, size, False)[npy.DATA_OFFSET : size]
    return links.view(INT64).reshape(-1, LINK_WORDS)[slots, EPISODE]
