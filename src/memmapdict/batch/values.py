"""Values on their way into a leaf: checked against its field, and read a bounded piece at a time."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from memmapdict.batch import json_rows
from memmapdict.batch.aliasing import may_lie_in, set_aside
from memmapdict.batch.blocks import BLOCK_BYTES, BLOCK_ROWS, pieces
from memmapdict.batch.casts import cast, cast_number, check_storage, is_tensor, to_numpy
from memmapdict.batch.encoded import Encoded
from memmapdict.batch.image_files import has_files, is_picture, listed, naming, read_file, stands_for_file
from memmapdict.batch.ragged import Ragged, row_shape
from memmapdict.compression import images, pixels
from memmapdict.compression.image_headers import BadImage, layout_of
from memmapdict.compression.rows import BYTES, SIZES
from memmapdict.errors import SchemaError, reworded
from memmapdict.kernels.types import INT64, Array, Shape
from memmapdict.schema import Field, Key, is_tree
from memmapdict.schema.field import LISTS_ADVICE, LISTS_PROBLEM, ListField
from memmapdict.schema.infer import JSON_ADVICE
from memmapdict.schema.keys import show
from memmapdict.schema.series import is_series, items_of_series, lineage
from memmapdict.schema.tree import is_non_tensor, walk
from memmapdict.system.memory_map import address_of

#: In one block, however small they are: each is several Python objects for a while.
_MOST_FILES = 1 << 12


class Stored(ABC):
    """A value that lies in stores: a `Leaf`."""

    __slots__ = ()

    _field: Field

    @property
    @abstractmethod
    def shape(self) -> tuple[int | None, ...]: ...

    @abstractmethod
    def tolist(self) -> Any: ...

    @abstractmethod
    def _window(self) -> Array | None:
        """The whole of a dense value as one array on its file, if it can be. For reading only."""

    @abstractmethod
    def _read(self, piece: tuple[Any, ...]) -> Array:
        """A part of a dense value."""

    @abstractmethod
    def _ragged_blocks(self) -> Iterator[Ragged]:
        """The rows of a variable value, in order."""

    @abstractmethod
    def _encoded_blocks(self) -> Iterator[Encoded]:
        """The rows of a value whose field has a codec, in order, as they are stored."""

    @abstractmethod
    def _is_at(self, plan: Any, rows: Any) -> bool:
        """Whether it is this very `Selection` of the leaf of this plan."""

    @abstractmethod
    def _inodes(self) -> Iterable[int]:
        """Those of the files of the stores that it lies in."""


class DenseValue:
    """A value for some rows of a dense leaf: of the exact shape, one row, or a scalar."""

    def __init__(self, key: Key, field: Field, value: Any, batch: Shape) -> None:
        self.key, self.dtype = key, field.numpy
        self.row: Shape = field.shape  # type: ignore[assignment]
        self.shape = batch + self.row
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize
        data = _indexable(value, key)
        given = tuple(data.shape)
        self._repeated = given != self.shape
        if self._repeated:
            if given == (0,) and not self.nbytes:
                data = np.zeros((), self.dtype)
            elif given not in (self.row, ()):
                others = f", one row ({list(self.row)})" if batch and self.row else ""
                raise SchemaError(
                    f"{show(key)}: the value has shape {list(given)}, not {list(self.shape)}{others} or a scalar"
                )
            data = cast(_part(data, (), key), self.dtype, key).copy()
        self._data = data

    def whole(self) -> Array:
        """Every row, or else the one row that they all get. Nothing that is written later changes it."""
        if self._repeated:
            return np.asarray(np.broadcast_to(self._data, self.row), order="C")
        array = self.take(())
        return array if array.base is None else array.copy()

    def take(self, piece: tuple[Any, ...]) -> Array:
        data = np.broadcast_to(self._data, self.shape) if self._repeated else self._data
        return cast(_part(data, piece, self.key), self.dtype, self.key)

    def pieces(self) -> Iterator[tuple[Any, ...]]:
        most = min(BLOCK_BYTES // self.dtype.itemsize, BLOCK_ROWS * max(math.prod(self.row), 1))
        return pieces(self.shape, most)

    def stream(self) -> Iterator[Array]:
        """The elements in C order."""
        return map(self.take, self.pieces())

    def check(self) -> None:
        """Raise if any element does not fit."""
        if not self._repeated and not (isinstance(self._data, np.ndarray) and self._data.dtype == self.dtype):
            for _ in self.stream():
                pass

    def copy_if_aliased(self, inodes: set[int], beside: str) -> None:
        """Check every element, and move the value aside if writing to these files could change it."""
        data = self._data
        if (self.nbytes and not self._repeated) and (
            not inodes.isdisjoint(data._inodes()) if isinstance(data, Stored) else may_lie_in(data, lambda: inodes)
        ):
            self._data = set_aside(self.stream(), self.dtype, beside).reshape(self.shape)
        else:
            self.check()

    def is_at(self, plan: Any, rows: Any, window: Array | None) -> bool:
        """Whether the value is its own destination, as at the end of `store[key] += 1`."""
        data = self._data
        if isinstance(data, Stored):
            return data._is_at(plan, rows)
        if window is None or not isinstance(data, np.ndarray) or address_of(data) != address_of(window):
            return False
        return (data.dtype, data.shape, data.strides) == (window.dtype, window.shape, window.strides)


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
        return _joined(self._encode([], 0), self.stream(), directory)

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
        if isinstance(value, Stored) and value._field.dtype == "json" and value.shape == batch == _batch_of(value):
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
        return _joined(none, self._blocks(), directory)

    def stream(self) -> Iterator[Ragged]:
        if self._count == (len(self._items) if self._stored is None else math.prod(_batch_of(self._stored))):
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


Value = DenseValue | RaggedValue


def passes_through(field: Field, value: Any, batch: Shape) -> bool:
    """Whether this is an image leaf, and the value has files for it: those of a store, unless it asks for less."""
    if not (ours := field.codec) or not ours.for_images:
        return False
    if not isinstance(value, Stored):
        return has_files(value, len(batch))
    theirs = value._field
    if theirs.dtype == "bytes" and not theirs.shape:
        return _batch_of(value) in (batch, ())
    if not theirs.codec or not theirs.codec.for_images or _batch_of(value) not in (batch, ()):
        return False
    return pixels.keeps_files(ours, theirs.codec) and (theirs.dtype, layout_of(theirs)) == (
        field.dtype,
        layout_of(field),
    )


def holds_keys(value: object) -> bool:
    return is_tree(value) or hasattr(value, "_lazy_leaves")


def json_keys(fields: Mapping[Key, Field]) -> frozenset[Key]:
    """The keys at which a dict is a value, and no group."""
    return frozenset(key for key, field in fields.items() if field.dtype == "json")


def leaves_of(batch: Any, whole: Container[Key] = ()) -> tuple[dict[Key, Any], list[Key]]:
    """The leaves and the empty groups of a dict, a TensorDict or a store, or of any nesting of them.

    `whole` has the `json_keys` of the fields that they are for.
    """
    if hasattr(type(batch), "_lazy_leaves"):
        return batch._lazy_leaves()
    if not is_tree(batch):
        raise TypeError(f"a batch is a dict, a TensorDict or a MemmapDict, not {type(batch).__name__}")
    leaves, groups = walk(batch, True, whole=whole)
    for key in [key for key, value in leaves.items() if hasattr(type(value), "_lazy_leaves")]:
        inner, empty = leaves.pop(key)._lazy_leaves()
        leaves.update({key + name: leaf for name, leaf in inner.items()})
        groups += [key + name for name in ((), *empty)]
    return leaves, groups


def is_buffer(value: Any) -> bool:
    """Whether this is a `ReplayBuffer` or an `EpisodeBuffer`, which are of a higher layer."""
    return "memmapdict.Buffer" in lineage(value.__class__)


def with_dtype(key: Key, value: Any) -> Any:
    """The value for a new leaf, or its numbers where it does not show their dtype: an image, a quantized tensor."""
    if is_buffer(value):
        raise SchemaError(
            f"{type(value).__name__} is a handle on a buffer, and not its rows",
            advice="Copy it with buffer.snapshot(path), or pass its rows, oldest first: buffer[:].",
        )
    if is_series(value.__class__):
        return items_of_series(value, key)
    if is_tensor(value) and value.is_quantized:
        return value.dequantize()
    if hasattr(value, "__array_interface__") and not hasattr(value, "dtype"):
        return to_numpy(value, key)
    return value


def zero(field: Field) -> Any:
    """The row that a new store has."""
    if field.text:
        return {"str": "", "bytes": b"", "json": None}[field.dtype]
    return np.zeros([size or 0 for size in field.shape] if field.varying_dims else (), field.numpy)


def is_scalar(value: Any) -> bool:
    """Whether it can only be one value for all rows. A dict and None are those of a json leaf."""
    return isinstance(value, int | float | complex | str | bytes | dict | None) or getattr(value, "ndim", None) == 0


def steps_in_lists(key: Key, value: Any, batch: Shape) -> tuple[list[Any], Array]:
    """From a value with a list for each row: all their items, and how many each has."""
    rows = [value.tolist() if is_non_tensor(value) or isinstance(value, Stored) else value]
    for size in (*batch, None):
        lists = list(map(_items, rows))
        if any(items is None or size not in (None, len(items)) for items in lists):
            raise SchemaError(f"{show(key)}: the value needs a list of steps for each of {list(batch)} episodes")
        rows = [item for items in lists for item in items]
    return rows, np.array(list(map(len, lists)), INT64)


def value_for(key: Key, field: Field, value: Any, batch: Shape) -> Value:
    if field.codec and passes_through(field, value, batch):
        return ImageValue(key, field, value, batch)
    if field.dtype == "json":
        return JsonValue(key, field, value, batch)
    return (RaggedValue if field.varying_dims else DenseValue)(key, field, value, batch)


def encode(key: Key, field: Field, value: Any, batch: Shape) -> Array | Ragged:
    """A column, as `Plan.scatter` takes them. It may share memory with `value`."""
    if not field.varying_dims:
        if type(value) in (float, int, bool):
            if field.fixed_items == 1:
                return cast_number(value, field.numpy, key)
        elif isinstance(value, np.generic) or (is_tensor(value) and not value.is_nested) or type(value) is np.ndarray:
            array = value if type(value) is np.ndarray else to_numpy(value, key)
            if array.shape == batch + field.shape or (not array.shape and field.fixed_items == 1):
                return cast(array, field.numpy, key)
    return value_for(key, field, value, batch).whole()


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


def _joined(none: Ragged, blocks: Iterator[Ragged], directory: str | None) -> Ragged:
    """The blocks as one, of the kind of `none`, which has no rows."""
    sizes = [none.sizes]

    def values() -> Iterator[Array]:
        for block in blocks:
            sizes.append(block.sizes)
            yield block.values

    return type(none)(none.field, set_aside(values(), none.values.dtype, directory), np.concatenate(sizes))


def _batch_of(value: Stored) -> Any:
    return value.shape[: len(value.shape) - len(value._field.shape)]


def _files_of(block: Encoded) -> Iterator[memoryview | Array]:
    """A row of no bytes is no file, and comes as its zeros."""
    field = block.field
    for data, sizes in zip(block.rows(), block.entries[:, SIZES:].tolist(), strict=True):
        yield data.data if len(data) else np.zeros(row_shape(field, sizes), field.numpy)


def _items(value: Any) -> Any:
    if is_tensor(value):
        return value.unbind() if value.dim() else None
    sized = hasattr(value, "__len__") and getattr(value, "shape", None) != ()
    return value if sized and not isinstance(value, str | bytes | bytearray) else None


def _indexable(value: Any, key: Key) -> Any:
    """An array, or something with a shape that is worth reading only a piece at a time."""
    if isinstance(value, Stored):
        if value._field.varying_dims:
            return to_numpy(value.tolist(), key)
        window = value._window()
        return value if window is None else window
    if is_tensor(value):
        if value.is_nested:
            return to_numpy(value.unbind(), key)
        return value if not value.is_cpu and check_storage(value, key) else to_numpy(value, key)
    if is_non_tensor(value):
        return to_numpy(value.tolist(), key)
    if not isinstance(value, np.ndarray | np.generic) and all(
        hasattr(value, name) for name in ("shape", "dtype", "chunks")
    ):
        return value  # an HDF5 or Zarr array, or the like
    return to_numpy(value, key)


def _part(data: Any, piece: tuple[Any, ...], key: Key) -> Array:
    if isinstance(data, Stored):
        return data._read(piece)
    return data[*piece, ...] if isinstance(data, np.ndarray) else to_numpy(data[piece], key)
