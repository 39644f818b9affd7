"""One leaf of a handle: a real array or tensor where it can be, and else a lazy `Leaf`."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from memmapdict.batch.blocks import BLOCK_BYTES, BLOCK_ROWS, pieces
from memmapdict.batch.casts import cast, is_tensor, to_numpy
from memmapdict.batch.encoded import Encoded
from memmapdict.batch.numpy_backend import in_lists, items_of
from memmapdict.batch.ragged import Ragged
from memmapdict.batch.stored import Stored
from memmapdict.batch.values import zero
from memmapdict.container.display import described
from memmapdict.container.handout import Handout, copied, in_torch_save, map_for_user
from memmapdict.engine.episodes import Episodes
from memmapdict.engine.flatten import flatten, flatten_rows
from memmapdict.engine.index import expand, takes_dim
from memmapdict.engine.plan import LeafPlan, Plan
from memmapdict.engine.selection import Selection
from memmapdict.engine.slices import check_exact
from memmapdict.engine.stored_rows import encoded_rows, stored_sizes
from memmapdict.kernels.types import Array, Shape
from memmapdict.schema import Key
from memmapdict.schema.field import ListField
from memmapdict.schema.keys import show
from memmapdict.system.paths import is_url


def leaf_of(plan: LeafPlan, rows: Selection) -> Any:
    """The real thing where there is one, and else a `Leaf`. A single row is then a copy that refuses writes."""
    if plan.source.assembled and not rows.shape:
        leaf = Leaf(plan, plan.name, rows)
        return leaf_of(steps._plan, steps._rows) if (steps := leaf._as_steps()) is not None else leaf._load_guarded()
    if plan.field.text:
        return Leaf(plan, plan.name, rows) if rows.shape else _wrap(plan, plan.gather(rows.pick())[0], ())
    location = plan.row_map.locate(rows)
    if location is not None and (plan.backend_name != "torch" or location.array.flags.aligned):  # torch assumes that
        return _mapped_by(plan.backend_name)(map_for_user(location))
    leaf = Leaf(plan, plan.name, rows)
    if location is None and not rows.shape:  # it has a codec
        return leaf._load_guarded()
    return leaf._load() if location and location.in_values else leaf


def private_leaf_of(plan: LeafPlan, rows: Selection) -> Any:
    """`leaf_of`, but no write reaches the store: arrays and tensors are copy-on-write, and a `Leaf` refuses."""
    leaf = _ReadOnlyLeaf(plan, plan.name, rows)
    if not rows.shape and (steps := leaf._as_steps()) is not None:
        return private_leaf_of(steps._plan, steps._rows)
    location = None if plan.field.text else plan.row_map.locate(rows)
    if location is not None and location.array.flags.aligned:
        return plan.backend.column(map_for_user(location, writable=False).array, ())
    return leaf if rows.shape else leaf._load()


@functools.cache
def _mapped_by(backend: str) -> Callable[[Handout], Any]:
    if backend == "numpy":
        return _array_on
    from memmapdict.container.tensor import tensor_on  # only now, since it imports torch

    return tensor_on


def _array_on(handout: Handout) -> Array:
    array = handout.array.view()  # the user may change its shape and flags
    array.flags.writeable = handout.writable
    return array


def _flattened(plan: LeafPlan, dims: int) -> LeafPlan:
    """The same dense leaf, with its first `dims` row dims as batch dims."""
    if found := plan.children.get(dims):
        return found
    source = flatten(plan.source, {plan.key: plan.field}, Selection.run(()), dims)[0]
    return plan.keep(dims, LeafPlan(source, plan.backend_name, plan.key, plan.name, source.schema.fields[plan.key]))


def _wrap(plan: LeafPlan, column: Any, shape: Shape) -> Any:
    if plan.field.text:
        return in_lists(items_of(column), shape)
    if not shape and isinstance(plan.field, ListField):
        return [plan.backend.column(row, ()) for row in column.rows()]
    return plan.backend.column(column, shape)


class Leaf(Stored):
    """A leaf that cannot be one tensor: variable-length, text, compressed, reversed, a subset, a ring or a join's.

    Index it to read and write. As everywhere, integers and slices give views, and index arrays and masks give copies.
    torch and NumPy functions, operators and tensor methods read all of it first.

    Example:
        >>> leaf = md.save("texts", {"tokens": [[5, 6], [7], [8, 9, 10]]})["tokens"]
        >>> leaf.shape, leaf[2].tolist()
        ((3, None), [8, 9, 10])
    """

    __slots__ = ("__weakref__", "_field", "_name", "_plan", "_rows")  # setting `requires_grad` must not seem to work
    __hash__ = object.__hash__
    __array_priority__ = 1
    _view_of = staticmethod(leaf_of)

    def __init__(self, plan: Plan, name: Key, rows: Selection) -> None:
        self._plan, self._name, self._rows = plan.leaf(name), name, rows
        self._field = self._plan.field

    def __reduce_ex__(self, protocol: Any) -> Any:
        if in_torch_save():  # which writes the data, as it does for a leaf that is a tensor
            loaded = self._in_torch()._load()
            return loaded.__reduce_ex__(protocol) if is_tensor(loaded) else (operator.getitem, ([self.tolist()], 0))
        return type(self), (self._plan, self._name, self._rows)

    def __deepcopy__(self, memo: Any) -> Any:
        """The values, as for a leaf that is a tensor: changing the copy must not change the store."""
        return self.tolist() if self._field.varying_dims else self._load()

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The batch dims and then the row's, with `None` for a size that varies."""
        return self._rows.shape + self._field.shape

    @property
    def ndim(self) -> int:
        """The number of dims, those of the batch included."""
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        """The backend's dtype; `str` or `bytes` for text, and `object` for JSON."""
        return self._plan.backend.dtype(self._field)

    @property
    def sizes(self) -> Any:
        """Each row's size in the dims that vary, as int64 `[*batch, dims that vary]`. No values are read.

        The size of a text is its bytes. Where a row is a list, as in an episode of a variable leaf, the sizes of its
        items are the largest among them.

        Example:
            >>> md.save("texts", {"tokens": [[5, 6], [7], [8, 9, 10]]})["tokens"].sizes.tolist()
            [[2], [1], [3]]
        """
        field, batch = self._field, self._rows.shape
        dims = field.shape.count(None) + field.text
        sizes = np.empty((*batch, dims), np.int64)
        for piece in pieces(batch, BLOCK_ROWS) if sizes.size else ():
            numbers = self._rows.pick(piece)
            sizes[piece] = self._plan.sizes(numbers.ravel()).reshape(*numbers.shape, dims)
        return self._plan.backend.column(sizes, batch)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a leaf with no dims has no length")
        return self.shape[0] or 0

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __repr__(self) -> str:
        return f"Leaf({show(self._name)}, {described(self._field, self._rows.shape)})"

    def __getitem__(self, index: Any) -> Any:
        leaf, index, within = self._split(index)
        rows = leaf._rows.select(index)
        if isinstance(rows, Selection):
            found = self._view_of(leaf._plan, rows)
        else:
            found = _wrap(leaf._plan, leaf._plan.gather(rows, None, leaf._plan.backend.tensors)[0], rows.shape)
        if within and isinstance(found, list):
            found, within = found[within[0]], within[1:]
        return found[within] if within else found

    def __setitem__(self, index: Any, value: Any) -> None:
        leaf, index, within = self._split(index)
        leaf = leaf._at(leaf._rows.view(index))
        if within and (steps := leaf._as_steps()) is not None:
            steps[within] = value
            return
        if not within or leaf._plan.source.assembled:  # the latter are windows, which refuse
            leaf._write(value)
            return
        array = cast(to_numpy(value, self._name), self._field.numpy, self._name).copy()
        row_map = leaf._plan.row_map
        (table,) = row_map.prepare(row_map.slots_of(leaf._rows.pick()))
        if leaf._coded:
            table.locked(leaf._rewrite, within, array)
        elif location := row_map.locate(leaf._rows):
            location.array[tuple(expand(within, location.array.shape))] = array
        table.before_write()

    def tolist(self) -> Any:
        """Read all of the leaf into lists.

        Returns:
            Nested lists: of numbers for a dense leaf, and of the rows themselves for a variable one.

        Example:
            >>> md.save("texts", {"lang": ["en", "fr"]})["lang"].tolist()
            ['en', 'fr']
        """
        column = self._gather_all()
        if not isinstance(column, Ragged):
            return column.tolist()
        wrap = self._plan.backend.column
        items = items_of(column) if self._field.text else column.listed([wrap(row, ()) for row in column.rows()])
        return in_lists(items, self._rows.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError(f"{self!r} is not one array, so it cannot be had without a copy")
        column = self._gather_all()
        if not isinstance(column, Ragged):
            return np.asarray(column, dtype)
        array = np.empty(self._rows.size, object)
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
        """Overwrite all of the leaf, as `leaf[...] = value` does. `copy_` is another name for it.

        Args:
            value: One row, or all the rows. For a dense leaf, anything that broadcasts to its shape, such as a scalar.

        Returns:
            This leaf.

        Raises:
            SchemaError: The value has the wrong shape, or a cast would change it. Nothing is written.
            PermissionError: The handle is read-only, or the store is sealed.

        Example:
            >>> store = md.save("steps", {"x": [1, 2, 3]})
            >>> store.subset([2, 0])["x"].fill_(7).tolist(), store["x"].tolist()
            ([7, 7], [7, 2, 7])
        """
        self._write(value)
        return self

    copy_ = fill_

    def zero_(self) -> Leaf:
        """Set every element to zero. The rows of a variable leaf become empty.

        Returns:
            This leaf.

        Raises:
            PermissionError: The handle is read-only, or the store is sealed.

        Example:
            >>> md.save("texts", {"lang": ["en", "fr"]})["lang"].zero_().tolist()
            ['', '']
        """
        return self.fill_(zero(self._field))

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
        field = self._field
        if field.varying_dims and (self._rows.shape or field.text or isinstance(field, ListField)):
            return self._load()
        column = self._gather_all()
        return _mapped_by(self._plan.backend_name)(
            copied(self._name, column.rows()[0] if field.varying_dims else column)
        )

    def _stand_in(self) -> Any:
        """An array or tensor of this shape and dtype, with one element of memory."""
        shape: Shape = self.shape  # type: ignore[assignment]
        element = self._plan.backend.column(np.zeros((), self._field.numpy), ())
        return np.broadcast_to(element, shape) if isinstance(element, np.ndarray) else element.expand(shape)

    @property
    def _coded(self) -> bool:
        return self._field.codec is not None or self._plan.key in self._plan.source.mixed

    def _at(self, rows: Selection) -> Leaf:
        return Leaf(self._plan, self._name, rows)

    def _as_steps(self) -> Leaf | None:
        """If its rows are episodes: the same values, with their steps as the batch dim."""
        if not isinstance(source := self._plan.source, Episodes):
            return None
        plan = source.inner.with_backend(self._plan.backend_name)
        return Leaf(plan, self._plan.key, source.timeline.take(self._rows.pick()).end_to_end())

    def _in_torch(self) -> Leaf:
        return Leaf(self._plan.with_backend("torch"), self._name, self._rows)

    def _gather_all(self) -> Any:
        return self._plan.gather_all(self._rows)[0]

    def _load(self) -> Any:
        return _wrap(self._plan, self._gather_all(), self._rows.shape)

    def _split(self, index: Any) -> tuple[Leaf, Any, tuple[Any, ...]]:
        """A leaf whose batch dims are all that an index reaches, the index of those, and any index into one row.

        The row dims of a dense leaf become batch dims. A variable leaf can be indexed further only in a single row.
        """
        batch = len(self._rows.shape)
        if not self._field.shape or (batch and (type(index) in (int, slice) or _is_positions(index))):
            return self, index, ()
        if self._field.varying_dims:
            items = index if isinstance(index, tuple) else (index,)
            if len(items) > batch and all(map(_is_integer, items[:batch])):
                within = items[batch:]
                return self, items[:batch], () if len(within) == 1 and within[0] is Ellipsis else within
            if any(item is Ellipsis for item in items[:-1]) or sum(map(takes_dim, items)) > batch:
                raise IndexError(f"the rows of {self!r} differ in size. Index into one of them: leaf[row][...].")
            return self, index, ()
        shape: Shape = self.shape  # type: ignore[assignment]
        entries, dims = expand(index, shape), len(shape)
        while dims > batch and (entries[-1] is Ellipsis or _takes_all(entries[-1], shape[dims - 1])):
            dims -= entries.pop() is not Ellipsis
        if dims == batch:
            return self, tuple(entries), ()
        rows = flatten_rows(self._rows, shape[batch:dims])
        return Leaf(_flattened(self._plan, dims - batch), self._name, rows), tuple(entries), ()

    def _write(self, value: Any) -> None:
        """As for the tensor that this stands in for, the value of a dense leaf may be any that broadcasts."""
        if not self._field.varying_dims and tuple(getattr(value, "shape", (None,))) not in (self.shape, ()):
            value = to_numpy(value, self._name)
            with contextlib.suppress(ValueError):  # `write` says it better
                value = np.broadcast_to(value, self.shape) if value.ndim else value  # type: ignore[arg-type]
        self._plan.write(self._rows, value)

    def _rewrite(self, within: tuple[Any, ...], part: Array) -> None:
        """Change a part of the one row of a variable leaf that has a codec."""
        check_exact(self._plan)
        (row,) = (whole := self._gather_all()).rows()
        row[tuple(expand(within, row.shape))] = part
        self._plan.scatter(self._rows.pick(), [whole])

    def _window(self) -> Array | None:
        location = self._plan.row_map.locate(self._rows)
        return location.array if location else None

    def _read(self, piece: tuple[Any, ...]) -> Array:
        batch_dims = len(self._rows.shape)
        leaf = self._at(self._rows.view(piece[:batch_dims]))
        block = leaf._window() if len(piece) > batch_dims else None
        if block is None and len(piece) > batch_dims and self._lies_at_url():  # one row may be larger than memory
            return np.asarray(self[piece])
        return (np.asarray(leaf) if block is None else block)[*piece[batch_dims:], ...]

    def _lies_at_url(self) -> bool:
        """Whether some of its rows do, and are stored as they are read."""
        source = self._plan.source
        return not (source.assembled or self._coded) and any(is_url(table.path) for table in source.tables())

    def _is_at(self, plan: LeafPlan, rows: Selection) -> bool:
        own = self._rows
        return (
            self._plan.source is plan.source
            and self._plan.key == plan.key
            and own.base is rows.base
            and (own.shape, own.strides, own.offset) == (rows.shape, rows.strides, rows.offset)
        )

    def _ragged_blocks(self) -> Iterator[Ragged]:
        for numbers, counts in self._counts():
            for part in _in_blocks(numbers, counts * self._field.numpy.itemsize):
                yield self._plan.gather(part)[0]

    def _encoded_blocks(self) -> Iterator[Encoded]:
        for numbers in self._numbers():
            for part in _in_blocks(numbers, stored_sizes(self._plan, numbers)):
                yield encoded_rows(self._plan, part)

    def _counts(self) -> Iterator[tuple[Array, Array]]:
        """Blocks of a variable leaf's row numbers, with the number of elements in each row."""
        return ((numbers, self._plan.counts(numbers)) for numbers in self._numbers())

    def _numbers(self) -> Iterator[Array]:
        return (self._rows.pick(piece).ravel() for piece in pieces(self._rows.shape, BLOCK_ROWS))

    def _inodes(self) -> Iterable[int]:
        return self._plan.source.inodes()


class _ReadOnlyLeaf(Leaf):
    __slots__ = ()
    _view_of = staticmethod(private_leaf_of)

    def __setitem__(self, index: Any, value: Any) -> None:
        self._write(value)

    def _write(self, value: Any) -> None:
        raise PermissionError(
            f"a collate_fn may not write to {self!r}, which lies in the store. Change a copy: leaf.tolist()."
        )


#: Methods of an array that change it, or that give memory which a write would seem to reach the leaf through.
_IN_PLACE = {"fill", "put", "partition", "resize", "flat", "data", "data_ptr", "untyped_storage"}


#: What can be answered without reading anything.
_DESCRIBING = {
    *("device", "dim", "element_size", "itemsize", "layout", "nbytes", "numel", "requires_grad", "size"),
    *("is_complex", "is_cpu", "is_cuda", "is_floating_point", "is_nested", "is_quantized", "is_sparse"),
}


def _in_blocks(numbers: Array, sizes: Array) -> list[Array]:
    """Row numbers in parts of a bounded size, where each row has that many bytes."""
    return np.split(numbers, np.flatnonzero(np.diff(sizes.cumsum() // BLOCK_BYTES)) + 1)


def _is_integer(item: Any) -> bool:
    return type(item) is not bool and hasattr(item, "__index__") and not getattr(item, "ndim", 0)


def _is_positions(index: Any) -> bool:
    """Whether an array takes one dim, as a mask may not."""
    return getattr(index, "ndim", 0) == 1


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


_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor", "lshift", "rshift")
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert"):
    setattr(Leaf, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
for _name in _BINARY:
    _function = getattr(operator, f"__{_name}__")
    setattr(Leaf, f"__{_name}__", _operator(_function))
    setattr(Leaf, f"__r{_name}__", _operator(_function, reflected=True))
    setattr(Leaf, f"__i{_name}__", _in_place(_function))
