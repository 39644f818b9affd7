"""Entries whose rows come a block at a time, in order. A block is a `Ragged` also where no dim varies."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from memmapdict.batch.blocks import BLOCK_BYTES, BLOCK_ROWS, pieces
from memmapdict.batch.ragged import Ragged, element_counts
from memmapdict.compression import images
from memmapdict.compression.rows import SIZES, BadRow, Decoding
from memmapdict.errors import FormatError
from memmapdict.formats.blobs import Scratch
from memmapdict.formats.encoded_images import packed_files
from memmapdict.formats.entries import Box, Dense, Varying
from memmapdict.formats.entry_copier import EntryCopier
from memmapdict.kernels.types import INT64, Array, Shape
from memmapdict.schema import Field, Key
from memmapdict.schema.keys import show

Blocks = Callable[[Scratch], Iterator[Ragged]]


def as_block(field: Field, values: Array, count: int) -> Ragged:
    """`count` rows of one shape."""
    return Ragged(field, np.ravel(values), np.empty((count, 0), INT64))


class BlockCursor:
    """Cuts a run of blocks in other places."""

    def __init__(self, blocks: Iterator[Ragged]) -> None:
        self._blocks, self._used = blocks, 0
        self._block: Ragged | None = None
        #: How many rows were taken.
        self.position = 0

    def at_hand(self) -> int:
        """How many rows `take` can give now. It is 0 only at the end."""
        while self._block is None or self._used == len(self._block):
            self._block, self._used = next(self._blocks, None), 0
            if self._block is None:
                return 0
        return len(self._block) - self._used

    def take(self, most: int) -> Ragged:
        """The next rows: at least one, and no more than are at hand."""
        count = min(most, self.at_hand())
        if self._block is None:
            raise EOFError("a leaf has too few rows")
        start, self._used, self.position = self._used, self._used + count, self.position + count
        return _between(self._block, start, self._used)


def _between(block: Ragged, start: int, stop: int) -> Ragged:
    if stop - start == len(block):
        return block
    return Ragged(block.field, block.values[block._bounds[start] : block._bounds[stop]], block.sizes[start:stop])


def of_blocks(lead: Shape, field: Field, blocks: Blocks, nbytes: int) -> Dense | Varying:
    """An entry from its rows in C order. To read rows that lie before the last ones read, it starts again."""
    if field.varying_dims:
        return Varying(lead, field, blocks, nbytes)
    row, cursors = tuple(size or 0 for size in field.shape), list[BlockCursor]()

    def read(box: Box, scratch: Scratch) -> Array:
        numbers = np.zeros((), INT64)
        for part, size in zip(box, lead, strict=False):
            numbers = np.add.outer(numbers * size, np.arange(part.start, part.stop))
        wanted = numbers.ravel()
        cursor = cursors.pop() if cursors else None
        if cursor is None or cursor.position > wanted[0]:
            cursor = BlockCursor(blocks(scratch))
        rows, done = np.empty((len(wanted), *row), field.numpy), 0
        while done < len(wanted):
            first, block = cursor.position, cursor.take(int(wanted[-1]) + 1 - cursor.position)
            stop = int(wanted.searchsorted(cursor.position))
            values = block.values.reshape(len(block), *row)
            rows[done:stop], done = values if stop - done == len(block) else values[wanted[done:stop] - first], stop
        if cursor.position < math.prod(lead):  # else its last block is let go
            cursors.append(cursor)
        return rows.reshape((*numbers.shape, *row))[..., *box[len(lead) :]]

    return Dense((*lead, *row), field.dtype, read, (), (*[1] * len(lead), *row))


def blocks_of(entry: Dense | Varying, dims: int, scratch: Scratch, most_rows: int | None = None) -> Iterator[Ragged]:
    """The rows of an entry that has `dims` leading dims. `most_rows` is for a dense one."""
    if isinstance(entry, Varying):
        yield from entry.blocks(scratch)
        return
    lead, field = entry.shape[:dims], Field(entry.dtype, entry.shape[dims:])
    most_rows = most_rows or rows_in_block(field.fixed_items * field.numpy.itemsize)
    for piece in pieces(lead, most_rows) if math.prod(lead) else ():
        box = [part if isinstance(part, slice) else slice(part, part + 1) for part in piece]
        box += [slice(0, size) for size in entry.shape[len(box) :]]
        values = entry.read(tuple(box), scratch) if entry.nbytes else ()
        count = math.prod(part.stop - part.start for part in box[:dims])
        yield as_block(field, np.asarray(values, field.numpy), count)


def rows_in_block(row_bytes: int) -> int:
    return max(min(BLOCK_BYTES // max(row_bytes, 1), BLOCK_ROWS), 1)


def of_image_files(path: str, key: Key, field: Field, files: Varying) -> Dense | Varying:
    """The pictures in JPEG or PNG files, as rows of a field with an image codec. A store keeps the files."""
    plain = replace(field, codec=None)

    def blocks(scratch: Scratch) -> Iterator[Ragged]:
        done = 0
        for rows in packed_files(EntryCopier(path, scratch.directory), key, field, files):
            sizes = rows.entries[:, SIZES:]
            counts = element_counts(field, sizes)
            step = rows_in_block(int(counts.max()) * field.numpy.itemsize)
            for start in range(0, len(rows), step):
                part = slice(start, start + step)
                data = _between(rows, start, min(part.stop, len(rows))).values
                values = np.empty(int(counts[part].sum()), field.numpy)
                try:
                    images.decode([Decoding(field, data, rows.entries[part], values)])
                except BadRow as error:
                    place = f"{path}: {show(key)}, row {done + start + error.row:,}"
                    raise FormatError(error.problem, place=place) from None
                yield Ragged(plain, values, sizes[part])
            done += len(rows)

    return replace(of_blocks(files.lead, plain, blocks, files.nbytes), codec=field.codec, files=files)
