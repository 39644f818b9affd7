"""One leaf of a handle: a real array or tensor where it can be, and else a lazy `Leaf`."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from memmapdict.batch.backends import in_lists, items_of
from memmapdict.batch.blocks import BLOCK_BYTES, BLOCK_ROWS, pieces
from memmapdict.batch.casts import cast, is_tensor, to_numpy
from memmapdict.batch.ragged import Ragged, element_counts, row_shape
from memmapdict.batch.values import Stored
from memmapdict.container import writing
from memmapdict.container.columns import Columns
from memmapdict.container.handout import copied, hand_out, in_torch_save
from memmapdict.engine.copier import Copier, check_entries
from memmapdict.engine.flatten import unfold_rows
from memmapdict.engine.index import expand
from memmapdict.engine.selection import Selection
from memmapdict.engine.source import Source, Table
from memmapdict.kernels.types import Array, Shape
from memmapdict.schema import Field, Key
from memmapdict.schema.keys import show


class Leaf(Stored):
    """A leaf that cannot be one tensor: variable-length, text, reversed, a subset, a ring, or in several stores.

    Index it to read and write. As everywhere, integers and slices give views, and index arrays and masks give copies.
    torch and NumPy functions, operators and tensor methods read all of it first.
    """

    __slots__ = ("__weakref__", "_columns", "_field", "_name", "_rows")  # setting `requires_grad` must not seem to work
    __hash__ = object.__hash__
    __array_priority__ = 1

    def __init__(self, columns: Columns, name: Key, rows: Selection) -> None:
        self._columns, self._name, self._rows = columns, name, rows
        self._field = columns.seen.fields[columns.prefix + name]

    def __reduce_ex__(self, protocol: Any) -> Any:
        if in_torch_save():  # which writes the data, as it does for a leaf that is a tensor
            loaded = self._in_torch()._load()
            return loaded.__reduce_ex__(protocol) if is_tensor(loaded) else (operator.getitem, ([self.tolist()], 0))
        return Leaf, (self._columns, self._name, self._rows)

    def __deepcopy__(self, memo: Any) -> Any:
        """The values, as for a leaf that is a tensor: changing the copy must not change the store."""
        return self.tolist() if self._field.varying_dims else self._load()

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The batch dims and then the row's, with `None` for a size that varies."""
        return self._rows.shape + self._field.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        """The backend's dtype; `str` or `bytes` for text."""
        return self._columns.backend.dtype(self._field)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a leaf with no dims has no length")
        return self.shape[0] or 0

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __repr__(self) -> str:
        return f"Leaf({show(self._name)}, {Field(self._field.dtype, self.shape)})"

    def __getitem__(self, index: Any) -> Any:
        leaf, index, within = self._split(index)
        rows = leaf._rows.select(index)
        found = leaf._at(rows)._resolve() if isinstance(rows, Selection) else leaf._column(rows)
        return found[within] if within else found

    def __setitem__(self, index: Any, value: Any) -> None:
        leaf, index, within = self._split(index)
        leaf = leaf._at(leaf._rows.view(index))
        if not within:
            leaf._write(value)
            return
        array = cast(to_numpy(value, self._name), self._field.numpy, self._name).copy()
        (table,) = leaf._copier.prepare(leaf._rows.row_numbers())
        if found := leaf._locate():
            found[2][tuple(expand(within, found[2].shape))] = array
        table.before_write()

    def tolist(self) -> Any:
        """Nested lists: of numbers for a dense leaf, and of the rows themselves for a variable one."""
        column = self._gather_all()
        if not isinstance(column, Ragged):
            return column.tolist()
        items = items_of(column)
        wrap = self._columns.backend.column
        return in_lists(items if self._field.text else [wrap(item, ()) for item in items], self._rows.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError(f"{self!r} is not one array, so it cannot be had without a copy")
        column = self._gather_all()
        if not isinstance(column, Ragged):
            return np.asarray(column, dtype)
        array = np.empty(len(column), object)
        for position, item in enumerate(items_of(column)):
            array[position] = item
        return np.asarray(array.reshape(self._rows.shape), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        """A copy. Without this, `torch.as_tensor` would read one element at a time."""
        if self._field.varying_dims or options.get("copy") is False:
            raise BufferError(f"{self!r} is not one array. Index it, or read it with pad= if its rows differ in size.")
        return self._load().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0  # the CPU

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if isinstance(kwargs.get("out"), Leaf) or (
            args and isinstance(args[0], Leaf) and (_writes(name) or kwargs.get("inplace"))
        ):
            raise TypeError(f"{name} would write to a copy of the leaf. Assign to it: leaf[...] = value.")
        return func(*_guarded(args), **{word: _guarded(value) for word, value in kwargs.items()})

    def fill_(self, value: Any) -> Leaf:
        self._write(value)
        return self

    copy_ = fill_

    def zero_(self) -> Leaf:
        return self.fill_(writing.zero(self._field))

    def __getattr__(self, name: str) -> Any:
        writes = _writes(name) or name in _IN_PLACE
        if (
            name.startswith("_")
            or writes
            or self._field.varying_dims
            or not hasattr(stand_in := self._stand_in(), name)
        ):
            hint = ". To write, assign to it: leaf[...] = value" if writes else ""
            raise AttributeError(f"a Leaf has no attribute {name!r}{hint}")
        if name in _DESCRIBING:
            return getattr(stand_in, name)
        return getattr(self._load_guarded(), name)

    def _load_guarded(self) -> Any:
        """`_load`, but unwritable, so that a write through `numpy()`, `T` or `view()` raises and is not lost."""
        if self._field.varying_dims:
            return self._load()
        return self._columns.backend.mapped(copied(self._name, self._gather_all()))

    def _stand_in(self) -> Any:
        """An array or tensor of this shape and dtype, with one element of memory."""
        shape: Shape = self.shape  # type: ignore[assignment]
        element = self._columns.backend.column(np.zeros((), self._field.numpy), ())
        return np.broadcast_to(element, shape) if isinstance(element, np.ndarray) else element.expand(shape)

    @property
    def _copier(self) -> Copier:
        return self._columns.copier_of_leaf(self._columns.prefix + self._name)

    def _at(self, rows: Selection) -> Leaf:
        return Leaf(self._columns, self._name, rows)

    def _in_torch(self) -> Leaf:
        return Leaf(self._columns.with_backend("torch"), self._name, self._rows)

    def _gather(self, numbers: Array) -> Any:
        return self._copier.gather(numbers)[0]

    def _gather_all(self) -> Any:
        if self._field.varying_dims or self._rows.size <= BLOCK_ROWS:
            return self._gather(self._rows.row_numbers())
        shape: Shape = self.shape  # type: ignore[assignment]
        array = np.empty(shape, self._field.numpy)
        for piece in pieces(self._rows.shape, BLOCK_ROWS):  # the row numbers may be larger than the rows
            self._copier.gather(self._rows.view(piece).row_numbers(), [array[piece]])
        return array

    def _column(self, numbers: Array) -> Any:
        return self._wrap(self._gather(numbers), numbers.shape)

    def _load(self) -> Any:
        return self._wrap(self._gather_all(), self._rows.shape)

    def _wrap(self, column: Any, shape: Shape) -> Any:
        return in_lists(items_of(column), shape) if self._field.text else self._columns.backend.column(column, shape)

    def _split(self, index: Any) -> tuple[Leaf, Any, tuple[Any, ...]]:
        """A leaf whose batch dims are all that an index reaches, the index of those, and any index into one row.

        The row dims of a dense leaf become batch dims. A variable leaf can be indexed further only in a single row.
        """
        batch = len(self._rows.shape)
        if not self._field.shape:
            return self, index, ()
        if self._field.varying_dims:
            items = index if isinstance(index, tuple) else (index,)
            if len(items) > batch and all(map(_is_integer, items[:batch])):
                within = items[batch:]
                return self, items[:batch], () if len(within) == 1 and within[0] is Ellipsis else within
            if any(item is Ellipsis for item in items[:-1]):
                raise IndexError(f"the rows of {self!r} differ in size. Index into one of them: leaf[row][...].")
            return self, index, ()
        shape: Shape = self.shape  # type: ignore[assignment]
        entries, dims = expand(index, shape), len(shape)
        while dims > batch and (entries[-1] is Ellipsis or _takes_all(entries[-1], shape[dims - 1])):
            dims -= entries.pop() is not Ellipsis
        if dims == batch:
            return self, tuple(entries), ()
        columns = self._columns.unfolded(self._name, dims - batch)
        return Leaf(columns, self._name, unfold_rows(self._rows, shape[batch:dims])), tuple(entries), ()

    def _locate(self) -> tuple[Table, Key, Array] | None:
        """The whole of this as one array on a file, if it can be, with the table and the key there."""
        found = None if self._field.varying_dims and self._rows.shape else self._copier.locate(self._rows)
        if found is None:
            return None
        table, key, rows = found
        view = rows.window(table.array(key))
        if self._field.varying_dims:
            entry = view[None].copy()
            heap = check_entries(table, key, rows.row_numbers()[None], entry)
            values = heap[entry[0, 0] :][: element_counts(self._field, entry[:, 1:])[0]]
            view = values.reshape(row_shape(self._field, entry[0, 1:].tolist()))
        return table, key, view

    def _resolve(self) -> Any:
        """The real thing where there is one, and else this."""
        if self._field.text:
            return self if self._rows.shape else self._load()
        found = self._locate()
        if found is None:
            return self
        if not found[2].flags.aligned and self._columns.backend_name == "torch":  # its kernels assume alignment
            return self._load() if self._field.varying_dims else self
        return self._columns.backend.mapped(hand_out(found[0], found[1], bool(self._field.varying_dims), found[2]))

    def _write(self, value: Any) -> None:
        """As for the tensor that this stands in for, the value of a dense leaf may be any that broadcasts."""
        if not self._field.varying_dims and tuple(getattr(value, "shape", (None,))) not in (self.shape, ()):
            value = to_numpy(value, self._name)
            with contextlib.suppress(ValueError):  # `overwrite` says it better
                value = np.broadcast_to(value, self.shape) if value.ndim else value  # type: ignore[arg-type]
        writing.overwrite(self._columns, self._rows, {self._name: value})

    def _window(self) -> Array | None:
        found = self._locate()
        return found and found[2]

    def _read(self, piece: tuple[Any, ...]) -> Array:
        batch_dims = len(self._rows.shape)
        leaf = self._at(self._rows.view(piece[:batch_dims]))
        block = leaf._window() if len(piece) > batch_dims else None
        return (np.asarray(leaf) if block is None else block)[*piece[batch_dims:], ...]

    def _is_at(self, source: Source, key: Key, rows: Selection) -> bool:
        own = self._rows
        return (
            self._columns.source is source
            and self._columns.prefix + self._name == key
            and own.base is rows.base
            and (own.shape, own.strides, own.offset) == (rows.shape, rows.strides, rows.offset)
        )

    def _ragged_blocks(self) -> Iterator[Ragged]:
        for numbers, counts in self._counts():
            blocks = (counts.cumsum() * self._field.numpy.itemsize) // BLOCK_BYTES
            for part in np.split(numbers, np.flatnonzero(np.diff(blocks)) + 1):
                yield self._gather(part)

    def _counts(self) -> Iterator[tuple[Array, Array]]:
        """Blocks of a variable leaf's row numbers, with the number of elements in each row."""
        key = self._copier.keys[0]
        for piece in pieces(self._rows.shape, BLOCK_ROWS):
            numbers = self._rows.view(piece).row_numbers().ravel()
            (entries,) = self._copier.gather_fixed(self._columns.source.place(key, numbers))
            yield numbers, element_counts(self._field, entries[:, 1:])

    def _nbytes(self) -> int:
        if self._field.varying_dims:
            return sum(int(counts.sum()) for _, counts in self._counts()) * self._field.numpy.itemsize
        shape: Shape = self.shape  # type: ignore[assignment]
        return math.prod(shape) * self._field._itemsize

    def _paths(self) -> Iterable[str]:
        return (table.path for table in self._columns.source.tables())


def nbytes_of(leaf: Leaf) -> int:
    """For a variable leaf, this takes a pass over its rows' entries."""
    return leaf._nbytes()


def leaf_of(columns: Columns, name: Key, rows: Selection) -> Any:
    return Leaf(columns, name, rows)._resolve()


#: Methods of an array that change it, or that give memory which a write would seem to reach the leaf through.
_IN_PLACE = {"fill", "put", "partition", "resize", "flat", "data", "data_ptr", "untyped_storage"}
#: What can be answered without reading anything.
_DESCRIBING = {
    *("device", "dim", "element_size", "itemsize", "layout", "nbytes", "numel", "requires_grad", "size"),
    *("is_complex", "is_cpu", "is_cuda", "is_floating_point", "is_nested", "is_quantized", "is_sparse"),
}


def _is_integer(item: Any) -> bool:
    return type(item) is not bool and hasattr(item, "__index__") and not getattr(item, "ndim", 0)


def _takes_all(entry: Any, size: int) -> bool:
    return isinstance(entry, slice) and entry.indices(size) == (0, size, 1)


def _writes(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


def _guarded(value: Any) -> Any:
    """An argument of a torch function, with each leaf in it read."""
    if type(value) in (list, tuple):
        return type(value)(map(_guarded, value))
    return value._in_torch()._load_guarded() if isinstance(value, Leaf) else value


def _operands(operands: tuple[Any, ...]) -> list[Any]:
    """Never lists, on which `== "cat"` and `* 2` would run, and mean something else."""
    if any(isinstance(operand, Leaf) and operand._field.text for operand in operands):
        return [np.asarray(operand, object) for operand in operands]
    loaded = [operand._load() if isinstance(operand, Leaf) else operand for operand in operands]
    for operand, value in zip(operands, loaded, strict=True):
        if isinstance(operand, Leaf) and not (isinstance(value, np.ndarray) or is_tensor(value)):
            raise TypeError(f"the rows of {operand!r} differ in size. Work row by row, or on read(pad=...).")
    return loaded


def _operator(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        return function(*_operands(operands[::-1] if reflected else operands))

    return apply


def _in_place(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(leaf: Leaf, other: Any) -> Leaf:
        return leaf.fill_(function(*_operands((leaf, other))))

    return apply


for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert"):
    setattr(Leaf, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
for _name in (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
):
    _function = getattr(operator, f"__{_name}__")
    setattr(Leaf, f"__{_name}__", _operator(_function))
    setattr(Leaf, f"__r{_name}__", _operator(_function, reflected=True))
    setattr(Leaf, f"__i{_name}__", _in_place(_function))
