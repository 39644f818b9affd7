"""Which episode each step of an `EpisodeBuffer` belongs to, for handles that open it as a store."""

from __future__ import annotations

import math

from memmapdict.disk import names, npy
from memmapdict.disk.folder import LocalFolder, Readable
from memmapdict.disk.leaves import LeafFile
from memmapdict.errors import FormatError
from memmapdict.kernels.links import EPISODE, LINK_WORDS
from memmapdict.kernels.types import INT64, Array

_SHAPE = (LINK_WORDS,)
LINKS = LeafFile(("links",), f"{names.REPLAY}/links.npy", npy.descr_of("int64"), _SHAPE, True, 8 * math.prod(_SHAPE))


def episode_ids(directory: str, capacity: int, slots: Array) -> Array:
    """`Table.episode_ids` of the buffer in a directory."""
    folder = LocalFolder(directory)
    folder.check_inside(names.REPLAY)
    with LINKS.open_in(folder) as file:
        check_links(file, capacity)
    return episode_column(folder.map(LINKS.name, LINKS.size(capacity)), capacity)[slots]


def check_links(file: Readable, capacity: int) -> None:
    if file.size < LINKS.size(capacity) or LINKS.rows_in_header(file) != capacity:
        raise FormatError(f"{file.path} does not have {capacity:,} rows. Was the copy interrupted?")


def episode_column(memory: Array, capacity: int) -> Array:
    """The episode of every slot, as a view of the bytes of the whole file."""
    return memory[npy.DATA_OFFSET : LINKS.size(capacity)].view(INT64).reshape(-1, LINK_WORDS)[:, EPISODE]
