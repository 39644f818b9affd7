"""From spans of bytes to the pages that hold them, and from missing pages to the runs that are worth a request."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from memmapdict.kernels.interface import MARKED_BYTES as PAGE
from memmapdict.kernels.types import Array

#: A request costs about as much as this many more pages in another.
GAP = (128 << 10) // PAGE
#: The longest run, so that a large read has many requests in flight, and a retry loses little.
LONGEST = (2 << 20) // PAGE
_WIDTHS = 4, 16, 64, LONGEST


def cut(starts: Array, sizes: Array, most: int) -> tuple[Array, Array, Array]:
    """Spans in parts of at most `most`: the span that each part is of, where in it the part starts, and its size."""
    counts = -(-sizes // most)
    owners = np.repeat(np.arange(len(starts)), counts)
    within = (np.arange(len(owners)) - (counts.cumsum() - counts)[owners]) * most
    return owners, within, np.minimum(sizes[owners] - within, most)


def new_pages(starts: Array, sizes: Array) -> tuple[Array, Array]:
    """For each of some spans in order, none of them empty: the first page and the count that no earlier one has."""
    stops = np.maximum.accumulate((starts + sizes + (PAGE - 1)) // PAGE)
    firsts = starts // PAGE
    np.maximum(firsts[1:], stops[:-1], out=firsts[1:])
    return firsts, stops - firsts


def pages_in(firsts: Array, counts: Array) -> Array:
    """The number of each page in these runs."""
    return np.repeat(firsts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())


def missing(marks: Array, starts: Array, sizes: Array) -> Array:
    """The pages that these spans need, in order, of those that have no mark."""
    pages = pages_in(*new_pages(starts, sizes))
    return pages[marks[pages] == 0]


def touching(pages: Array, starts: Array, sizes: Array) -> Array:
    """Whether each span has a byte in one of these pages."""
    return pages.searchsorted(starts // PAGE) != pages.searchsorted((starts + sizes - 1) // PAGE, "right")


def widened(marks: Sequence[Array], pages: Sequence[Array], spare: int, share: float) -> Sequence[Array]:
    """The missing pages of some files with those around them, in the widest blocks that add at most `spare`.

    `share` of those will be wanted. A file is left as it is if its runs are too long for the requests saved to pay.
    """
    lengths = [len(some) / (1 + np.count_nonzero(np.diff(some) > 1)) for some in pages]
    most, best = sum(map(len, pages)) + spare, pages
    for width in _WIDTHS:
        wider = list(best)
        for at, own in enumerate(marks):
            if share * (lengths[at] + GAP) >= lengths[at]:
                firsts = np.unique(best[at] // width) * width
                around = pages_in(firsts, np.minimum(len(own) - firsts, width))
                wider[at] = around[own[around] == 0]
        if sum(map(len, wider)) > most:
            break
        best = wider
    return best


def runs(pages: Sequence[Array], spare: int) -> list[tuple[int, int, int]]:
    """The requests for the pages of some files: a file's position, a first page and a count.

    Short gaps are fetched too, the shortest first, until they come to `spare` pages.
    """
    owners = np.repeat(np.arange(len(pages)), list(map(len, pages)))
    if not len(flat := np.concatenate(pages)):  # others have fetched them meanwhile
        return []
    gaps = np.where(np.diff(owners), GAP + 1, np.minimum(np.diff(flat) - 1, GAP + 1))
    waste = (np.bincount(gaps, minlength=GAP + 1)[: GAP + 1] * np.arange(GAP + 1)).cumsum()
    apart = gaps >= waste.searchsorted(spare, "right")
    heads, tails = np.append(True, apart), np.append(apart, True)
    firsts = flat[heads]
    stops = flat[tails] + 1
    bases = np.where(stops - firsts > LONGEST, firsts // LONGEST * LONGEST, firsts)  # cut at whole huge pages
    which, within, counts = cut(bases, stops - bases, LONGEST)
    starts = np.maximum(bases[which] + within, firsts[which])
    return list(
        map(tuple, np.column_stack([owners[heads][which], starts, bases[which] + within + counts - starts]).tolist())
    )
