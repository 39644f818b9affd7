"""A value on its way into a variable, text or json leaf."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from memmapdict.batch import json_rows
from memmapdict.batch.aliasing import set_aside
from memmapdict.batch.blocks import BLOCK_BYTES, BLOCK_ROWS
from memmapdict.batch.casts import cast, check_storage, is_tensor, to_numpy
from memmapdict.batch.image_files import listed, stands_for_file
from memmapdict.batch.ragged import Ragged
from memmapdict.batch.stored import Stored, batch_of
from memmapdict.errors import SchemaError, reworded
from memmapdict.kernels.types import INT64, Array, Shape
from memmapdict.schema import Field, Key
from memmapdict.schema.field import LISTS_ADVICE, LISTS_PROBLEM, ListField
from memmapdict.schema.infer import JSON_ADVICE
from memmapdict.schema.keys import show
from memmapdict.schema.series import is_series, items_of_series
from memmapdict.schema.tree import is_non_tensor


class RaggedValue:
    """A value for some rows of a variable leaf: an item for each row, or one for them all."""

    def __init__(self, key: Key, field: Field, value: Any, batch: Shape) -> None:
        if isinstance(field, ListField):
            raise SchemaError(f"{show(key)} {LISTS_PROBLEM}", advice=LISTS_ADVICE)
        self.key, self.field, self._count = key, field, math.prod(batch)
        self._batched = bool(batch)
        self._stored: Stored | None = None
        self._items: list[Any] = []
        if isinstance(value, Stored) and value._field.varying_dims:
            if isinstance(theirs := value._field, ListField):
                raise SchemaError(f"the value of {show(key)} {LISTS_PROBLEM}", advice=LISTS_ADVICE)
            if value.shape == batch + field.shape and theirs.shape == field.shape and theirs.text == field.text:
                if field.text and theirs.dtype != field.dtype:
                    raise SchemaError(f"{show(key)} holds {field.dtype}, and the value is {theirs.dtype}")
                self._stored = value
                return
            value = value.tolist()
        value = items_of_series(value, key) if is_series(value.__class__) else value
        value = value.tolist() if is_non_tensor(value) else value
        if batch and leading_size(value, field, len(batch)) is not None:
            self._items = list(self._rows(value, batch))
        else:
            self._items = [value]

    def whole(self, directory: str | None = None) -> Ragged:
        """Every row, or else the one row that they all get. A large stored value is set aside in `directory`."""
        if self._stored is None:
            return self._encode(self._items, 0)
        return join_blocks(self._encode([], 0), self.stream(), directory)

    def stream(self) -> Iterator[Ragged]:
        if self._stored is not None:
            for block in self._stored._ragged_blocks():
                block.check_fits(self.field, self.key)
                yield Ragged(self.field, cast(block.values, self.field.numpy, self.key), block.sizes)
            return
        done, step = 0, 16
        while done < self._count:
            step = min(step, self._count - done)
            items = self._items[done : done + step] if len(self._items) == self._count else self._items * step
            block = self._encode(items, done)
            yield block
            done += step
            step = max(min(step * 4, step * BLOCK_BYTES // max(block.values.nbytes, 1), BLOCK_ROWS), 1)

    def check(self) -> None:
        """Raise if any row does not fit."""
        for _ in self.stream():
            pass

    def _rows(self, value: Any, batch: Shape) -> Iterator[Any]:
        if not batch:
            yield value
            return
        if is_tensor(value):
            check_storage(value, self.key)
        items = _items(value)
        if items is None or len(items) != batch[0]:
            found = "is one item" if items is None else f"has {len(items):,} rows"
            raise SchemaError(f"{show(self.key)}: the value {found} where {batch[0]:,} rows are needed")
        for item in items:
            yield from self._rows(item, batch[1:])

    def _encode(self, items: list[Any], first: int) -> Ragged:
        field = self.field
        if field.text:
            parts = [self._text(item, first + row) for row, item in enumerate(items)]
            values = np.frombuffer(b"".join(parts), np.uint8)
            sizes: list[Any] = [len(part) for part in parts]
        else:
            arrays = [self._array(item, first + row) for row, item in enumerate(items)]
            values = np.concatenate([np.empty(0, field.numpy), *(array.ravel() for array in arrays)])
            sizes = [[array.shape[dim] for dim in field.varying_dims] for array in arrays]
        rows = Ragged(field, values, np.array(sizes, INT64).reshape(len(items), len(field.varying_dims)))
        rows.check_fits(field, self.key)
        return rows

    def _name(self, row: int) -> str:
        return f"item {row}" if self._batched else "the value"

    def _text(self, item: Any, row: int) -> bytes:
        item = item.item() if isinstance(item, np.ndarray) and not item.ndim else item
        if self.field.dtype == "bytes" and isinstance(item, bytes | bytearray | memoryview):
            return bytes(item)
        if self.field.dtype == "str" and isinstance(item, str):
            try:
                return item.encode()
            except UnicodeEncodeError as error:
                raise SchemaError(f"{show(self.key)}: item {row} is not valid Unicode: {error.reason}") from None
        problem = f"{show(self.key)} holds {self.field.dtype}, and {self._name(row)} is {item!r:.40}"
        raise SchemaError(problem, advice=JSON_ADVICE if item is None else "")

    def _array(self, item: Any, row: int) -> Array:
        shape = self.field.shape
        array = to_numpy(item, self.key)
        if array.shape == (0,) and shape[0] is None:  # an empty list cannot show its other dims
            return np.empty([size or 0 for size in shape], self.field.numpy)
        if array.ndim != len(shape) or any(
            size not in (None, given) for size, given in zip(shape, array.shape, strict=True)
        ):
            raise SchemaError(f"{show(self.key)} is {self.field}, and {self._name(row)} has shape {list(array.shape)}")
        return cast(array, self.field.numpy, self.key)


class JsonValue(RaggedValue):
    """A value for some rows of a json leaf. Lists and arrays are rows as deep as the batch dims go, and then values."""

    def __init__(self, key: Key, field: Field, value: Any, batch: Shape) -> None:
        super().__init__(key, field, None, batch)
        if isinstance(value, Stored) and value._field.dtype == "json" and value.shape == batch == batch_of(value):
            self._stored = value
            return
        self._items = [value.tolist() if isinstance(value, Stored) else value]
        if batch and json_rows.rows_in(value) is not None:
            for size in batch:
                self._items = [item for rows in self._items for item in self._exactly(size, rows)]

    def _exactly(self, size: int, value: Any) -> Any:
        rows = json_rows.rows_in(value)
        if rows is None or len(rows) != size:
            found = "is one item" if rows is None else f"has {len(rows):,} rows"
            raise SchemaError(
                f"{show(self.key)}: the value {found} where {size:,} rows are needed",
                advice="To give every row the same list, repeat it for each.",
            )
        return rows

    def _text(self, item: Any, row: int) -> bytes:
        try:
            return json_rows.dump(item)
        except SchemaError as error:
            raise reworded(error, place=f"{show(self.key)}: {self._name(row)}") from None


def leading_size(value: Any, field: Field, batch_dims: int) -> int | None:
    """The size of the first dim, if the value has `batch_dims` more dims than a row of the field."""
    if field.dtype == "json":
        return None if (rows := json_rows.rows_in(value)) is None else len(rows)
    value = value.tolist() if is_non_tensor(value) else value
    file_dims = len(field.shape) if field._has_image_codec else 0
    dims, bare = _depth(value, file_dims)
    wanted = batch_dims + len(field.shape)
    if dims == wanted or (bare and dims < wanted):
        return value.size(0) if is_tensor(value) else len(value)
    return None


def steps_in_lists(key: Key, value: Any, batch: Shape) -> tuple[list[Any], Array]:
    """From a value with a list for each row: all their items, and how many each has."""
    rows = [value.tolist() if is_non_tensor(value) or isinstance(value, Stored) else value]
    for size in (*batch, None):
        lists = list(map(_items, rows))
        if any(items is None or size not in (None, len(items)) for items in lists):
            raise SchemaError(f"{show(key)}: the value needs a list of steps for each of {list(batch)} episodes")
        rows = [item for items in lists for item in items]
    return rows, np.array(list(map(len, lists)), INT64)


def join_blocks(none: Ragged, blocks: Iterator[Ragged], directory: str | None) -> Ragged:
    """The blocks as one, of the kind of `none`, which has no rows."""
    sizes = [none.sizes]

    def values() -> Iterator[Array]:
        for block in blocks:
            sizes.append(block.sizes)
            yield block.values

    return type(none)(none.field, set_aside(values(), none.values.dtype, directory), np.concatenate(sizes))


def _depth(value: Any, file_dims: int) -> tuple[int, bool]:
    """How many dims a value shows, and whether it has only empty lists at the bottom, which may stand for more.

    For an image leaf, a file shows `file_dims`.
    """
    if file_dims:
        if stands_for_file(value := listed(value)):
            return file_dims, False
        if isinstance(value, Stored) and value._field.dtype == "bytes":
            return len(value.shape) + file_dims, False
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    if is_tensor(value):
        return value.dim(), False
    if hasattr(value, "shape"):
        return len(value.shape), False
    if not isinstance(value, list | tuple | range):
        return (np.ndim(value) if hasattr(value, "__array_interface__") else 0), False
    deepest = 0
    for item in value:
        dims, bare = _depth(item, file_dims)
        if not bare:
            return dims + 1, False
        deepest = max(deepest, dims)
    return deepest + 1, True


def _items(value: Any) -> Any:
    if is_tensor(value):
        return value.unbind() if value.dim() else None
    sized = hasattr(value, "__len__") and getattr(value, "shape", None) != ()
    return value if sized and not isinstance(value, str | bytes | bytearray) else None
