"""The last observations of an `EpisodeBuffer`, as far as checking their rows needs. Each lies in a *tail*."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from memmapdict.disk import names
from memmapdict.disk.buffer_arrays import LINKS, OWNERS, read_array
from memmapdict.disk.folder import Folder
from memmapdict.disk.leaves import LeafFile, LeafFiles
from memmapdict.kernels.links import TAIL, successors, tails_in_use
from memmapdict.kernels.types import Array


def tails_of(folder: Folder, leaf: LeafFiles) -> LeafFiles | None:
    """The files of a leaf's tails, if it has any that are stored as its rows are. They use no dictionary."""
    rows, values = (file and replace(file, name=f"{names.TAILS}/{file.name}") for file in (leaf.rows, leaf.values))
    if not rows or not rows.row_bytes or not folder.has(rows.name):
        return None
    for file in filter(None, (rows, values)):
        folder.check_inside(file.name)
    return replace(leaf, rows=rows, values=values, dictionary=None)


def in_use(folder: Folder, tails: Array) -> Array:
    """Those of these tails that are the `next_obs` of a live step."""
    counters = folder.counters()
    links, owners = _mapped(folder, LINKS, counters.reserved), _mapped(folder, OWNERS, 1)
    tails, first = tails[tails < len(owners)], max(counters.claimed - counters.reserved, 0)
    links = links[: counters.reserved]
    if counters.unclean_shutdown:  # a step's link may have reached the disk, and the owner of its tail not
        ids = np.arange(first, counters.committed)
        last = ids[~successors(links, ids, counters.committed)[1]]
        return tails[np.isin(tails, links[last % len(links), TAIL])]
    return tails[tails_in_use(links, owners, tails, first, counters.committed)]


def _mapped(folder: Folder, file: LeafFile, least: int) -> Array:
    """All the rows that one of the buffer's arrays has room for."""
    with file.open_in(folder) as opened:
        file.check_size(opened, least)
    return read_array(folder, file, file.whole_rows(opened.size))
