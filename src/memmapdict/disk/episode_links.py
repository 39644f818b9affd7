"""Which episode each step of an `EpisodeBuffer` belongs to, for handles that open it as a store."""

from __future__ import annotations

import math

from memmapdict.disk import names, npy
from memmapdict.disk.folder import Folder
from memmapdict.disk.leaves import LeafFile
from memmapdict.errors import FormatError
from memmapdict.kernels.links import EPISODE, LINK_WORDS
from memmapdict.kernels.types import INT64, Array

_SHAPE = (LINK_WORDS,)
LINKS = LeafFile(("links",), f"{names.REPLAY}/links.npy", npy.descr_of("int64"), _SHAPE, True, 8 * math.prod(_SHAPE))


def episode_ids(folder: Folder, capacity: int, slots: Array) -> Array:
    """For the step in each slot, the id of the first step of its episode."""
    folder.check_inside(names.REPLAY)
    size = LINKS.size(capacity)
    with LINKS.open_in(folder) as file:
        if file.size < size or LINKS.rows_in_header(file) != capacity:
            raise FormatError(f"{file.path} does not have {capacity:,} rows. Was the copy interrupted?")
    links = folder.map(LINKS.name, size)[npy.DATA_OFFSET : size]
    return links.view(INT64).reshape(-1, LINK_WORDS)[slots, EPISODE]
