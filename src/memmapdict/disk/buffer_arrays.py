"""The arrays that a buffer keeps beside its leaves, as far as those who open it as a store need them."""

from __future__ import annotations

import math

import numpy as np

from memmapdict.disk import names, npy
from memmapdict.disk.folder import Folder, LocalFolder, Readable
from memmapdict.disk.leaves import LeafFile
from memmapdict.errors import FormatError
from memmapdict.kernels.links import EPISODE, LINK_WORDS
from memmapdict.kernels.types import Array


def array_file(name: str, dtype: str, *shape: int) -> LeafFile:
    return LeafFile((name,), f"{names.REPLAY}/{name}.npy", npy.descr_of(dtype), shape, True, 8 * math.prod(shape))


LINKS = array_file("links", "int64", LINK_WORDS)
OWNERS = array_file("owners", "int64")


def array_in(memory: Array, file: LeafFile, rows: int) -> Array:
    """The first rows of an array, as a view of the bytes of its whole file."""
    return memory[npy.DATA_OFFSET : file.size(rows)].view(np.dtype(file.descr)).reshape(rows, *file.shape)


def read_array(folder: Folder, file: LeafFile, rows: int) -> Array:
    """One that has been checked, read-only."""
    return array_in(folder.map(file.name, file.size(rows)), file, rows)


def check_links(file: Readable, capacity: int) -> None:
    if file.size < LINKS.size(capacity) or LINKS.rows_in_header(file) != capacity:
        raise FormatError(f"{file.path} does not have {capacity:,} rows. Was the copy interrupted?")


def episode_ids(directory: str, capacity: int, slots: Array) -> Array:
    """`Table.episode_ids` of the buffer in a directory."""
    folder = LocalFolder(directory)
    folder.check_inside(names.REPLAY)
    with LINKS.open_in(folder) as file:
        check_links(file, capacity)
    return read_array(folder, LINKS, capacity)[:, EPISODE][slots]
