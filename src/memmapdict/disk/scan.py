"""Passes over whole files. They read and do not map, so memory stays bounded and a bad sector is an `OSError`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator

from memmapdict.disk import npy
from memmapdict.disk.folder import Readable
from memmapdict.errors import FormatError
from memmapdict.kernels.types import Array

CHUNK_BYTES = 1 << 20
#: Spans are read in one piece if they lie within this many bytes.
WINDOW_BYTES = 1 << 24
#: Told how many more bytes were read.
Advance = Callable[[int], object]


def chunks(file: Readable, start: int, stop: int) -> Iterator[bytes]:
    """Bytes `start` to `stop` of a leaf's data, in pieces of at most `CHUNK_BYTES`."""
    while start < stop:
        data = file.read(min(stop - start, CHUNK_BYTES), npy.DATA_OFFSET + start)
        if not data:
            raise FormatError(f"{file.path} ends before byte {npy.DATA_OFFSET + stop:,}. Was the copy interrupted?")
        yield data
        start += len(data)


def read(file: Readable, start: int, stop: int) -> bytes:
    return b"".join(chunks(file, start, stop))


def spans(file: Readable, starts: Array, stops: Array) -> Iterator[bytes | Iterable[bytes]]:
    """Each span of a leaf's bytes: whole if it is near the others, or else in pieces."""
    if not starts.size:
        return
    low, high = int(starts.min()), int(stops.max())
    window = read(file, low, high) if high - low <= WINDOW_BYTES else None
    if window is None:
        file.expect(npy.DATA_OFFSET + starts, npy.DATA_OFFSET + stops)
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        yield chunks(file, start, stop) if window is None else window[start - low : stop - low]


@contextlib.contextmanager
def progress(label: str, total: int, always: bool = False) -> Iterator[Advance]:
    """A bar that shows only on a terminal, and unless `always` only while a pass runs past two seconds."""
    if (total < CHUNK_BYTES and not always) or not (sys.stderr and sys.stderr.isatty()):
        yield lambda done: None
        return
    from tqdm import tqdm

    with tqdm(desc=label, total=total, unit="B", unit_scale=True, delay=0 if always else 2, leave=always) as bar:
        yield bar.update
