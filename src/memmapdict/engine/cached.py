"""Tables whose memory is a cache, in which any page may be missing. remote/cache.py has the cache itself."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from memmapdict.kernels.interface import Presence
from memmapdict.kernels.types import INT64, Array

if TYPE_CHECKING:
    from memmapdict.engine.row_map import RowMap


class Wanted(NamedTuple):
    """Spans of bytes, counted from the first of an array; and, if they are to be copied, where to."""

    array: Array
    starts: Array
    sizes: Array
    out: Array | None = None
    places: Array | None = None


class Cache(Protocol):
    """What the engine needs of one."""

    @property
    def limit(self) -> int:
        """The most bytes that it keeps."""

    def holds(self, array: Array) -> bool:
        """Whether this is its memory. A table may have other arrays too."""

    def is_outdated(self, array: Array) -> bool:
        """Whether this memory will never be filled again, so that its table should ask for it anew."""

    def presence(self, arrays: Sequence[Array]) -> Presence | None:
        """For `AddressTable.attach`."""

    def copy(self, wanted: Sequence[Wanted]) -> None:
        """Fill each `out`, fetching what is missing. There may be more than it can keep."""

    def fetch(self, wanted: Sequence[Wanted], share: float, stopped: Callable[[], bool]) -> int:
        """Fetch as much as it can keep of what is missing. Returns about the room that all of it takes.

        `share` is how much of the rest of these arrays is known to be wanted later.
        """


def fetch_rows(parts: Iterable[tuple[RowMap, Array]], share: float = 0, stopped: Callable[[], bool] = bool) -> int:
    """Bring these slots into their caches in two trips: all the slots, and then all the values that they point to.

    That only saves time, since a gather fetches what it finds missing. Returns the room that they take, in bytes.
    """
    parts, total = list(parts), 0
    for values in (False, True):
        by_cache: dict[Cache, list[Wanted]] = {}
        for row_map, slots in parts:
            for cache, wanted in row_map.wanted(slots, values):
                by_cache.setdefault(cache, []).append(wanted)
        total += sum(cache.fetch(wanted, share, stopped) for cache, wanted in by_cache.items())
    return total


def rows_wanted(leaf: Array, positions: Array, out: Array | None = None, places: Array | None = None) -> Wanted:
    """These rows of a leaf, to go to those rows of `out`. One that is not contiguous has a span for each element."""
    size = row_bytes = leaf[:1].nbytes
    inner = np.zeros(1, INT64)
    if not leaf[:1].flags.c_contiguous:
        size = leaf.itemsize
        for length, stride in zip(leaf.shape[1:], leaf.strides[1:], strict=True):
            inner = np.add.outer(inner, np.arange(length) * stride).ravel()
    starts = np.add.outer(positions * leaf.strides[0], inner).ravel()
    if places is not None:
        places = np.add.outer(places * row_bytes, np.arange(len(inner)) * size).ravel()
    return Wanted(leaf, starts, np.full_like(starts, size), out, places)
