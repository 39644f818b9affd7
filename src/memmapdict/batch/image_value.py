"""Image files on their way into an image leaf."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from memmapdict.batch.blocks import BLOCK_BYTES, BLOCK_ROWS
from memmapdict.batch.encoded import Encoded
from memmapdict.batch.image_files import has_files, is_picture, listed, naming, read_file, stands_for_file
from memmapdict.batch.ragged import Ragged, row_shape
from memmapdict.batch.ragged_value import (
    RaggedValue,
    join_blocks,
)
from memmapdict.batch.stored import Stored, batch_of
from memmapdict.compression import images, pixels
from memmapdict.compression.image_headers import BadImage, layout_of
from memmapdict.compression.rows import BYTES, SIZES
from memmapdict.kernels.types import INT64, Array, Shape
from memmapdict.schema import Field, Key

#: In one block, however small they are: each is several Python objects for a while.
_MOST_FILES = 1 << 12


class ImageValue(RaggedValue):
    """A value for some rows of an image leaf, of any shape, that has files. They are kept as they are."""

    def __init__(self, key: Key, field: Field, value: Any, batch: Shape) -> None:
        stored = isinstance(value, Stored)
        super().__init__(key, field, None if stored else listed(value, key), batch)
        if stored:
            self._stored = value

    def whole(self, directory: str | None = None) -> Ragged:
        none = Encoded(
            self.field, np.empty(0, np.uint8), np.empty((0, SIZES - BYTES + len(self.field.varying_dims)), INT64)
        )
        return join_blocks(none, self._blocks(), directory)

    def stream(self) -> Iterator[Ragged]:
        if self._count == (len(self._items) if self._stored is None else math.prod(batch_of(self._stored))):
            yield from self._blocks()
        else:
            for span, one in self.whole().blocks(self._count, BLOCK_ROWS, BLOCK_BYTES):
                yield one.take(np.zeros(span.stop - span.start, INT64))

    def _blocks(self) -> Iterator[Encoded]:
        """Every row, or else the one row that they all get."""
        if self._stored is None:
            yield from self._packed(self._items)
        elif self._stored._field.text:
            yield from self._packed(row.data for block in self._stored._ragged_blocks() for row in block.rows())
        elif self._stored._field.shape != self.field.shape:
            yield from self._packed(row for block in self._stored._encoded_blocks() for row in _files_of(block))
        else:
            for block in self._stored._encoded_blocks():
                block.check_fits(self.field, self.key)
                yield Encoded(self.field, block.values, block.sizes)

    def _packed(self, items: Iterable[Any]) -> Iterator[Encoded]:
        """A block ends when it is full, since the size of one file says nothing of the next."""
        given: list[Any] = []
        loaded: list[Any] = []
        first = size = 0
        for row, item in enumerate(items):
            given.append(item)
            loaded.append(self._load(listed(item, self.key), row))
            size += getattr(loaded[-1], "nbytes", None) or len(loaded[-1])
            if size >= BLOCK_BYTES or len(loaded) == _MOST_FILES:
                yield self._pack(given, loaded, first)
                given, loaded, first, size = [], [], row + 1, 0
        if loaded:
            yield self._pack(given, loaded, first)

    def _load(self, item: Any, row: int) -> bytes | Array:
        if not has_files(item, 1):
            return self._array(item, row)
        with naming(self.key, self._name(row), item):
            if not stands_for_file(item):
                raise BadImage("it is a list of images, where one is needed")
            return pixels.row_of(pixels.upright(item), self.field) if is_picture(item) else read_file(item)

    def _pack(self, given: list[Any], loaded: list[Any], first: int) -> Encoded:
        try:
            return Encoded.of(self.field, *images.pack(self.field, loaded))
        except BadImage as error:
            with naming(self.key, self._name(first + error.row), given[error.row]):
                raise


def passes_through(field: Field, value: Any, batch: Shape) -> bool:
    """Whether this is an image leaf, and the value has files for it: those of a store, unless it asks for less."""
    if not (ours := field.codec) or not ours.for_images:
        return False
    if not isinstance(value, Stored):
        return has_files(value, len(batch))
    theirs = value._field
    if theirs.dtype == "bytes" and not theirs.shape:
        return batch_of(value) in (batch, ())
    if not theirs.codec or not theirs.codec.for_images or batch_of(value) not in (batch, ()):
        return False
    return pixels.keeps_files(ours, theirs.codec) and (theirs.dtype, layout_of(theirs)) == (
        field.dtype,
        layout_of(field),
    )


def _files_of(block: Encoded) -> Iterator[memoryview | Array]:
    """A row of no bytes is no file, and comes as its zeros."""
    field = block.field
    for data, sizes in zip(block.rows(), block.entries[:, SIZES:].tolist(), strict=True):
        yield data.data if len(data) else np.zeros(row_shape(field, sizes), field.numpy)
