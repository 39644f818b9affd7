"""Copying entries in bounded memory, reading each byte of the source once whatever order it lies in."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np

from memmapdict import system
from memmapdict.batch.blocks import BLOCK_BYTES
from memmapdict.batch.casts import cast
from memmapdict.batch.ragged import Ragged
from memmapdict.formats.blobs import STEP, Cursor, Scratch, parsing
from memmapdict.formats.entries import Box, Dense, Varying, c_strides, order_of
from memmapdict.kernels.types import Array, Shape
from memmapdict.schema.dtypes import numpy_dtype
from memmapdict.system.memory_map import drop_pages, map_bytes, push_pages

#: A transposition goes in parts of this size, which stay in the processor's cache.
_CACHED_BYTES = 1 << 18
#: How many items of varying size are read at first. More are, once they are seen to be small.
_FIRST_ITEMS = 4


def tile_for(shape: Shape, order: Shape, unit: Shape, most: int) -> Shape:
    """A box of whole units and at most `most` elements, with runs as long as can be in both `order` and C order."""
    tile = [min(size, part) for size, part in zip(shape, unit or (1,) * len(shape), strict=True)]
    orders = (range(len(shape)), order or range(len(shape)))
    while tile != list(shape):
        runs = []
        for dims in orders:
            run = 1
            for dim in reversed(dims):
                run *= tile[dim]
                if tile[dim] < shape[dim]:
                    runs.append((run, dim))
                    break
        dim = min(runs)[1]
        longer = min(2 * tile[dim], shape[dim])
        if math.prod(tile) // tile[dim] * longer > most:
            break
        tile[dim] = longer
    return tuple(tile)


def boxes(shape: Shape, tile: Shape, order: Shape = ()) -> Iterator[Box]:
    """Boxes that cover a shape, in the order in which they lie in the source."""
    dims = order or tuple(range(len(shape)))
    for starts in itertools.product(*(range(0, shape[dim], tile[dim]) for dim in dims)):
        corner = dict(zip(dims, starts, strict=True))
        yield tuple(slice(corner[dim], min(corner[dim] + tile[dim], shape[dim])) for dim in range(len(shape)))


def read_by_chunks(read: Callable[[Box], Array], box: Box, chunks: Shape | None, most: int) -> Array:
    """A box of an array, in calls that each touch about `most` chunks at most."""
    size = tuple(part.stop - part.start for part in box)
    tile = tile_for(size, (), chunks, most * math.prod(chunks)) if chunks else size
    if tile == size:
        return read(box)
    block = None
    for inner in boxes(size, tile):
        part = read(tuple(slice(a.start + b.start, a.start + b.stop) for a, b in zip(box, inner, strict=True)))
        block = np.empty(size + part.shape[len(size) :], part.dtype) if block is None else block
        block[inner] = part
    return np.asarray(block)


def items_in_order(source: Dense) -> Iterator[Any]:
    """The elements in C order, a bounded number of bytes at a time as far as that can be foreseen."""
    if not source.shape:
        yield source.read((), Scratch()).item()
        return
    rest = tuple(slice(0, size) for size in source.shape[1:])
    start, step = 0, _FIRST_ITEMS
    while start < source.shape[0] and 0 not in source.shape:
        stop = min(start + step, source.shape[0])
        block = source.read((slice(start, stop), *rest), Scratch()).ravel().tolist()
        yield from block
        size = sum(64 + (item.nbytes if isinstance(item, np.ndarray) else len(item)) for item in block)
        start, step = stop, max(min(step * 4, step * STEP // size), 1)


def as_bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


class EntryCopier:
    """One pass over the entries of a source. `progress` is told the size of each piece as it is done."""

    def __init__(self, source: str, directory: str | None, progress: Callable[[int], object] = int) -> None:
        self.source, self.scratch, self.progress = source, Scratch(directory), progress

    def tiles(self, entry: Dense) -> Iterator[tuple[Box, Array]]:
        """Boxes that cover the entry, each with its values in C order."""
        if not entry.nbytes:
            return
        dtype = numpy_dtype(entry.dtype)
        tile = self._tile(entry)
        place = entry.place
        if place and place.blob.streamed and place.contiguous and 2 * entry.nbytes > place.blob.size:
            # In the right order already: no need to inflate or download it to a file first.
            with contextlib.closing(Cursor(place.blob)) as cursor:
                cursor.skip(place.offset)
                for box in boxes(entry.shape, tile):
                    shape = [part.stop - part.start for part in box]
                    block = np.frombuffer(cursor.read(math.prod(shape) * place.dtype.itemsize), place.dtype)
                    yield box, cast(np.asarray(block.reshape(shape), dtype), dtype, ())
                    self.progress(block.size * dtype.itemsize)
                cursor.finish()
            return
        for box in boxes(entry.shape, tile, entry.order):
            with parsing(self.source):
                block = entry.read(box, self.scratch)
            yield box, cast(_in_c_order(block, dtype), dtype, ())  # which makes every bool 0 or 1
            if block.nbytes > STEP:
                drop_pages(block)
            self.progress(block.size * dtype.itemsize)

    def write(self, entry: Dense, file: system.File, offset: int) -> None:
        """Put the values in a file, in C order from `offset` on."""
        if self._in_order(entry):
            for _, block in self.tiles(entry):
                system.write(file, as_bytes(block), offset)
                offset += block.nbytes
            return
        system.allocate(file, offset, offset + entry.nbytes)  # so that a full disk is an error, and no signal
        itemsize = numpy_dtype(entry.dtype).itemsize
        memory = map_bytes(file, offset + entry.nbytes, writable=True)
        target = np.ndarray(entry.shape, f"V{itemsize}", memory, offset, c_strides(entry.shape, itemsize))
        for box, block in self.tiles(entry):
            target[box] = block.view(target.dtype)
            drop_pages(memory)
        push_pages(memory)

    def stream(self, entry: Dense) -> Iterator[Array]:
        """The bytes of the values, in C order."""
        if self._in_order(entry):
            yield from (as_bytes(block) for _, block in self.tiles(entry))
            return
        with self.scratch.file(entry.nbytes) as file:
            self.write(entry, file, 0)
            memory = map_bytes(file, entry.nbytes, writable=False)
        yield from (memory[start : start + STEP] for start in range(0, len(memory), STEP))

    def blocks(self, entry: Varying, counted: bool = True) -> Generator[Ragged, None, None]:
        with parsing(self.source):
            for block in entry.blocks(self.scratch):
                yield Ragged(block.field, cast(block.values, block.values.dtype, ()), block.sizes)
                self.progress(block.values.nbytes * counted)

    def _tile(self, entry: Dense) -> Shape:
        return tile_for(entry.shape, entry.order, entry.unit, BLOCK_BYTES // numpy_dtype(entry.dtype).itemsize)

    def _in_order(self, entry: Dense) -> bool:
        """Whether the tiles follow one another in C order."""
        if not entry.nbytes:
            return True
        tile = self._tile(entry)
        cut = [dim for dim, size in enumerate(entry.shape) if tile[dim] < size]
        visited = [dim for dim in entry.order if dim in cut]
        return not cut or (math.prod(tile[: cut[-1]]) == 1 and visited == sorted(visited))


def _in_c_order(block: Array, dtype: np.dtype[np.generic]) -> Array:
    order = order_of(tuple(stride * (size > 1) for size, stride in zip(block.shape, block.strides, strict=True)))
    if block.nbytes <= _CACHED_BYTES or order == tuple(range(block.ndim)):
        return np.asarray(block, dtype, order="C")
    result = np.empty(block.shape, dtype)
    for box in boxes(block.shape, tile_for(block.shape, order, (), _CACHED_BYTES // dtype.itemsize), order):
        result[box] = block[box]
    return result
