"""The reading half of `MemmapDict`: which leaves and rows a handle shows, and the views of it."""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterator, KeysView, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeVar

from memmapdict.batch.backends import Tree
from memmapdict.batch.blocks import BLOCK_BYTES
from memmapdict.container import collate, display, reading
from memmapdict.container.columns import Columns
from memmapdict.container.leaf import Leaf, leaf_of
from memmapdict.container.members import stack_siblings
from memmapdict.engine.flatten import unfold
from memmapdict.engine.selection import Selection
from memmapdict.schema import Key, Schema, is_tree
from memmapdict.schema.keys import KeyLike, as_key, is_key, nest, show
from memmapdict.system import memory_map

V = TypeVar("V", bound="View")
_TO_TENSORDICT = "For a TensorDict, call read(), which copies, or as_tensordict(), which does not."


class Closed:
    """Stands in for the columns of a handle that was closed."""

    def __init__(self, path: str | None) -> None:
        self.path = path

    def __getattr__(self, name: str) -> NoReturn:
        raise ValueError(f"{self.path or 'this handle'} is closed")


class View:
    """Some leaves and some rows of a source. With no `rows`, all of them, however many they come to be."""

    __slots__ = ("__weakref__", "_columns", "_rows")

    def __init__(self, columns: Columns, rows: Selection | None = None) -> None:
        if not isinstance(columns, Columns):
            raise TypeError("a MemmapDict comes from md.open, md.create or md.save")
        self._columns, self._rows = columns, rows

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._leaves, self._rows)

    @property
    def _leaves(self) -> Columns:
        return self._columns.current()

    @property
    def _selection(self) -> Selection:
        return self._rows or self._columns.source.rows

    @property
    def batch_size(self) -> tuple[int, ...]:
        """The sizes of the batch dims, which every leaf starts with."""
        return self._selection.shape

    shape = batch_size

    @property
    def schema(self) -> Schema:
        """The fields, batch size and attrs of what this handle shows."""
        schema = self._leaves.schema
        return schema._with(self.batch_size, schema.attrs)

    @property
    def path(self) -> Path | None:
        """The store's directory or file. None for a stack or a concat."""
        path = self._columns.path if isinstance(self._columns, Closed) else self._columns.source.path
        return None if path is None else Path(path)

    @property
    def paths(self) -> list[Path]:
        """The directory or file of each store that it reads from, in order: the members of a stack or a concat."""
        return [Path(path) for path in dict.fromkeys(table.path for table in self._columns.source.tables())]

    @property
    def nbytes(self) -> int:
        """The size of the data that this handle shows."""
        return sum(leaf._nbytes() for leaf in self._lazy_leaves()[0].values())

    def __len__(self) -> int:
        return (self.batch_size or (0,))[0]

    def __bool__(self) -> bool:
        """False only with no rows. One row has no length, and is true."""
        return self.batch_size[:1] != (0,)

    def __iter__(self) -> Iterator[Self]:
        if not self.batch_size:
            raise TypeError("there is no batch dim to iterate over. For the keys, use keys().")
        return (self[row] for row in range(len(self)))

    def __contains__(self, key: object) -> bool:
        return is_key(key) and (self._leaves.field(as_key(key)) is not None or self._leaves.is_group(as_key(key)))

    def __getitem__(self, index: Any) -> Any:
        """A leaf or a group for a key; a view for integers and slices; a copy for index arrays and masks."""
        columns = self._columns.current()
        if isinstance(index, str | tuple) and is_key(index):
            name = as_key(index)
            if columns.field(name) is not None:
                return leaf_of(columns, name, self._selection)
            if columns.is_group(name):
                return type(self)(columns.group(name), self._rows)
            raise columns.missing(name)
        rows: Any = self._rows or columns.source.rows
        if columns.express and (batch := columns.express.read(rows, index)) is not None:
            return batch
        rows = rows.select(index)
        if isinstance(rows, Selection):
            collate.register(type(self))
            return type(self)(columns, rows)
        return columns.gather(rows)

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Self]:
        """For torch's DataLoader."""
        return collate.RowList(self, indices)

    def get(self, key: KeyLike, default: Any = None) -> Any:
        return self[key] if as_key(key) in self else default

    def keys(self, include_nested: bool = False, leaves_only: bool = False) -> KeysView[KeyLike]:
        """Names at the top level as strings; with `include_nested`, those below as tuples too."""
        names = _names(self._leaves.tree, (), include_nested, leaves_only)
        return dict.fromkeys(name if len(name) > 1 else name[0] for name in names).keys()

    def values(self, include_nested: bool = False, leaves_only: bool = False) -> Iterator[Any]:
        return (self[key] for key in self.keys(include_nested, leaves_only))

    def items(self, include_nested: bool = False, leaves_only: bool = False) -> Iterator[tuple[KeyLike, Any]]:
        return ((key, self[key]) for key in self.keys(include_nested, leaves_only))

    def select(self, *keys: KeyLike, strict: bool = True) -> Self:
        """A view of just these leaves and groups. Without `strict`, a key that is not there is ignored."""
        names = [as_key(key) for key in keys if strict or as_key(key) in self]
        return type(self)(self._leaves.select(names, keep=True), self._rows)

    def exclude(self, *keys: KeyLike) -> Self:
        """A view without these leaves and groups. A key that is not there is left out already."""
        return type(self)(
            self._leaves.select([as_key(key) for key in keys if as_key(key) in self], keep=False), self._rows
        )

    def subset(self, indices: Any) -> Self:
        """A view of the rows that an index array or a mask picks. Nothing is read."""
        return type(self)(self._leaves, self._selection.view(indices))

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Self:
        """A view with these batch dims as one. An `end_dim` past them takes in row dims that all leaves share."""
        columns, rows = self._leaves, self._selection
        dims = len(rows.shape)
        start, end = (dim + max(dims, 1) if dim < 0 else dim for dim in map(operator.index, (start_dim, end_dim)))
        if not 0 <= start <= end or start >= max(dims, 1):
            raise IndexError(f"cannot flatten dims {start_dim} to {end_dim} of batch size {list(rows.shape)}")
        if end >= dims and end_dim >= 0:
            if start and any(field.varying_dims for field in columns.fields.values()):
                raise IndexError("flattening into a dim that varies must start at dim 0")
            source, rows = unfold(columns.source, columns.keys, rows, end + 1 - dims)
            columns = Columns(source, columns.backend_name, columns.prefix)
        return type(self)(columns, rows.flatten(start, min(end + 1, len(rows.shape))))

    def stack_keys(self, prefix: KeyLike, dim: int = 0) -> Self:
        """Sibling groups whose names start with `prefix` as one more batch dim; sibling leaves likewise, as `data`."""
        joined = stack_siblings(self._leaves, self._rows, as_key(prefix), dim)
        return type(self)(Columns(joined, self._leaves.backend_name))

    def blocks(self, rows: int | None = None, *, evict: bool = False) -> Iterator[Self]:
        """Consecutive views along the first dim, of `rows` rows or of about 32 MiB, for a pass over everything.

        With `evict`, each leaves the page cache when the next is asked for, so that the pass pushes nothing else out.
        """
        if not self.batch_size:
            return iter([self])
        if rows is None:
            rows = max(BLOCK_BYTES * len(self) // max(self.nbytes, 1), 1)
        if operator.index(rows) < 1:
            raise ValueError(f"rows must be at least 1, not {rows}")
        whole, step = self[:], rows
        views = (whole[start : start + step] for start in range(0, len(whole), step))
        return _evicting(views) if evict else views

    def read(self, index: Any = ..., out: Any = None, pad: Any = None) -> Any:
        """A copy of the rows at any index.

        `out` is a batch of the same keys, shapes and dtypes, which is filled and returned. `pad` is a number (or a dict
        with one for each key) to pad variable leaves with; their true sizes go under `("sizes", *key)`.
        """
        rows = self._selection.select(index)
        return reading.read(self._leaves, rows.row_numbers() if isinstance(rows, Selection) else rows, out, pad)

    def to(self, device: Any) -> Any:
        """A copy of everything, on a device."""
        return self._leaves.backend.to_device(self.read(), device)

    def to_dict(self) -> dict[str, Any]:
        """The leaves in nested dicts. Nothing is copied."""
        return nest(((name, self[name]) for name in self._leaves.fields), self._leaves.groups)

    def as_tensordict(self) -> Any:
        """A locked TensorDict whose tensors are on the files."""
        columns = self._leaves.with_backend("torch")
        leaves = [leaf_of(columns, name, self._selection) for name in columns.fields]
        for name, leaf in zip(columns.fields, leaves, strict=True):
            if isinstance(leaf, Leaf | str | bytes):
                raise TypeError(f"{show(name)} is not one tensor on a file. Exclude it, or take a copy with read().")
        return columns.backend.assemble(columns.tree, leaves, self.batch_size).lock_()

    def __eq__(self, other: object) -> bool:
        if other is not self and (isinstance(other, View | int | float) or is_tree(other)):
            raise TypeError("a MemmapDict does not compare its values. Compare copies of them: store.read().")
        return other is self

    __hash__ = object.__hash__

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name == "numpy":  # tensordict asks for this before it would keep a handle as an opaque object
                return _not_a_tensordict
            hint = (
                f". {_TO_TENSORDICT}" if hasattr(getattr(sys.modules.get("tensordict"), "TensorDict", 0), name) else ""
            )
            raise AttributeError(f"a MemmapDict has no attribute {name!r}{hint}", name=name, obj=self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise TypeError("a MemmapDict is not an array. Take one of its leaves: store[key].")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """`torch.stack` and `torch.cat` take handles as they take TensorDicts, and copy them."""
        name = getattr(func, "__name__", "this function")
        if name not in ("stack", "cat") or not args or isinstance(args[0], View):
            raise TypeError(f"{name} cannot take a MemmapDict. Pass a leaf, store[key], or a TensorDict, store.read().")
        batches = [
            cls(item._leaves.with_backend("torch"), item._rows).read() if isinstance(item, View) else item
            for item in args[0]
        ]
        return func(batches, *args[1:], **(kwargs or {}))

    def __repr__(self) -> str:
        if isinstance(self._columns, Closed):
            return f"MemmapDict({self._columns.path!r}, closed)"
        return display.as_text(self._leaves, self._selection)

    def _repr_html_(self) -> str | None:
        return None if isinstance(self._columns, Closed) else display.as_html(self._leaves, self._selection)

    def _lazy_leaves(self) -> tuple[dict[Key, Any], list[Key]]:
        """Every leaf as a `Leaf`, and the groups. How a handle serves as a value."""
        columns = self._leaves
        return {name: Leaf(columns, name, self._selection) for name in columns.fields}, list(columns.groups)


def _not_a_tensordict() -> NoReturn:
    raise TypeError(f"a MemmapDict is neither an array nor a TensorDict. {_TO_TENSORDICT}")


def _evicting(views: Iterator[V]) -> Iterator[V]:
    for view in views:
        yield view
        for extent in view._leaves.copier.extents(view._selection.row_numbers()):
            memory_map.evict(extent)


def _names(tree: Tree, path: Key, nested: bool, leaves_only: bool) -> Iterator[Key]:
    for name, at in tree:
        if isinstance(at, int) or not leaves_only:
            yield (*path, name)
        if nested and not isinstance(at, int):
            yield from _names(at, (*path, name), nested, leaves_only)
