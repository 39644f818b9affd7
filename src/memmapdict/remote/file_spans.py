"""From spans of the engine's arrays to spans of cached files, in pieces that a cache has room for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from memmapdict.engine.cached import Wanted
from memmapdict.kernels.interface import MARKED_BYTES as PAGE
from memmapdict.kernels.types import Array
from memmapdict.remote import page_runs
from memmapdict.remote.cache_folder import CachedFile
from memmapdict.system.memory_map import address_of


class FileSpans(NamedTuple):
    """`Wanted`, as bytes of a file, in order. None is empty."""

    file: CachedFile
    starts: Array
    sizes: Array
    places: Array
    out: Array | None

    def some(self, which: Any) -> FileSpans:
        return FileSpans(self.file, self.starts[which], self.sizes[which], self.places[which], self.out)


def file_of(array: Any) -> CachedFile | None:
    while array is not None and not isinstance(array, CachedFile):
        array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    return array


def start_of(array: Array, file: CachedFile) -> int:
    return address_of(array) - file.address - file.start


def bytes_in(spans: list[FileSpans]) -> int:
    return sum(int(own.sizes.sum()) for own in spans)


def seemingly_missing(wanted: Wanted) -> Wanted:
    """The spans that lack their first or their last page. That is far quicker to tell than which lack any."""
    if not (file := file_of(wanted.array)) or not wanted.array.size:
        return wanted
    marks, starts = file.marks(), wanted.starts + start_of(wanted.array, file)
    ends = marks.take(starts // PAGE, mode="clip") & marks.take((starts + wanted.sizes - 1) // PAGE, mode="clip")
    which = np.flatnonzero(ends == 0)
    return Wanted(wanted.array, wanted.starts[which], wanted.sizes[which])


def spans_of(wanted: Sequence[Wanted]) -> list[FileSpans]:
    found = []
    for array, starts, sizes, out, places in wanted:
        which = np.flatnonzero(sizes)
        if len(which) and (file := file_of(array)):
            spans = FileSpans(file, starts + start_of(array, file), sizes, starts if places is None else places, out)
            found.append(spans.some(which[starts[which].argsort()]))
    return found


def pieces(wanted: list[FileSpans], most: int) -> Iterator[list[FileSpans]]:
    """All the spans, in lots of about `most` pages, and never much more than twice that."""
    piece: list[FileSpans] = []
    pages = 0
    for spans in wanted:
        if spans.sizes.max() > most * PAGE:
            which, within, sizes = page_runs.cut(spans.starts, spans.sizes, most * PAGE)
            spans = FileSpans(spans.file, spans.starts[which] + within, sizes, spans.places[which] + within, spans.out)
            spans = spans.some(spans.starts.argsort())
        ends, first = pages + page_runs.new_pages(spans.starts, spans.sizes)[1].cumsum(), 0
        while (stop := int(ends.searchsorted(ends[first - 1] + most if first else most)) + 1) <= len(ends):
            yield [*piece, spans.some(slice(first, stop))]
            piece, first = [], stop
        pages = int(ends[-1] - (ends[first - 1] if first else 0))
        if first < len(ends):
            piece.append(spans.some(slice(first, None)))
    if piece:
        yield piece
