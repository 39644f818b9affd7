"""Which leaves and rows a `MemmapDict` shows, its indexing, and how Python, NumPy and torch see it."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self, overload

from memmapdict.container import collate, display
from memmapdict.container.hints import BasicIndex, Batch, Dataset, Positions
from memmapdict.container.leaf import Leaf, leaf_of
from memmapdict.container.leaf_bytes import nbytes_of
from memmapdict.container.rows import asked_by_transformers
from memmapdict.engine.plan import LeafPlan, Plan
from memmapdict.engine.selection import Selection
from memmapdict.schema import Key, Schema, is_tree
from memmapdict.schema.keys import as_key, is_key
from memmapdict.system.paths import is_url

_TO_TENSORDICT = "For a TensorDict, call read(), which copies, or as_tensordict(), which does not."


class Closed:
    """Stands in for the plan of a handle that was closed."""

    def __init__(self, path: str | None) -> None:
        self.path = path

    def __getattr__(self, name: str) -> NoReturn:
        raise ValueError(f"{self.path or 'this handle'} is closed")


class Handle(Dataset):
    """Some leaves and some rows of a source. With no `rows`, all of them, however many they come to be."""

    __slots__ = ("__weakref__", "_last_plan", "_rows")

    def __init__(self, plan: Plan, rows: Selection | None = None) -> None:
        if not isinstance(plan, Plan):
            raise TypeError("a MemmapDict comes from md.open, md.create or md.save")
        self._last_plan, self._rows = plan, rows

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._plan, self._rows)

    @property
    def _plan(self) -> Plan:
        """The plan for the keys as they are now."""
        plan = self._last_plan
        if plan.seen is not plan.source.schema:
            plan = self._last_plan = plan.current()
        return plan

    @property
    def _selection(self) -> Selection:
        return self._rows or self._last_plan.source.rows

    @property
    def batch_size(self) -> tuple[int, ...]:
        """The sizes of the batch dims, which every leaf starts with."""
        return self._selection.shape

    shape = batch_size

    @property
    def schema(self) -> Schema:
        """The fields, batch size and attrs of what this handle shows."""
        schema = self._plan.schema
        return schema._with(self.batch_size, schema.attrs)

    @property
    def path(self) -> Path | Any | None:
        """The store's directory or file; or its URL, as a str with no secret. None for a stack or a concat."""
        path = self._last_plan.path if isinstance(self._last_plan, Closed) else self._last_plan.source.path
        return None if path is None else _for_user(path)

    @property
    def paths(self) -> list[Path | Any]:
        """The `path` of each store that it reads from, in order: the members of a stack or a concat."""
        return [_for_user(path) for path in dict.fromkeys(table.path for table in self._last_plan.source.tables())]

    @property
    def nbytes(self) -> int:
        """The size of the data that this handle shows, as it is read: a codec makes no difference."""
        return sum(map(nbytes_of, self._lazy_leaves()[0].values()))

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
        return is_key(key) and (self._plan.is_leaf(as_key(key)) or self._plan.is_group(as_key(key)))

    @overload
    def __getitem__(self, index: str | tuple[str, ...]) -> Any: ...
    @overload
    def __getitem__(self, index: BasicIndex) -> Self: ...
    @overload
    def __getitem__(self, index: Positions) -> Batch: ...
    @overload
    def __getitem__(self, index: object) -> Any: ...
    def __getitem__(self, index: Any) -> Any:
        """A leaf or a group for a key; a view for integers and slices; a copy for index arrays and masks."""
        plan = self._last_plan
        if plan.seen is not plan.source.schema:  # as `_plan` does, without the cost of a call
            plan = self._plan
        rows = self._rows or plan.source.rows
        if (kind := type(index)) is str:
            child = plan.children.get(index) or plan.keep(index, plan.child((index,)))
        elif issubclass(kind, (str, tuple)) and is_key(index):
            child = plan.child(as_key(index))
        else:
            found = rows.select(index)
            if type(found) is not Selection:
                return plan.read(found)
            collate.register(type(self))
            return type(self)(plan, found)
        return leaf_of(child, rows) if type(child) is LeafPlan else type(self)(child, self._rows)

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Any]:
        """For torch's DataLoader."""
        return collate.rows_of(self, indices)

    def __eq__(self, other: object) -> bool:
        if other is not self and (isinstance(other, Handle | int | float) or is_tree(other)):
            raise TypeError("a MemmapDict does not compare its values. Compare copies of them: store.read().")
        return other is self

    __hash__ = object.__hash__

    if not TYPE_CHECKING:

        @property
        def __class__(self) -> type:
            """To Hugging Face's code alone, one row is a dict: `Trainer` measures and filters no other kind.

            torch would copy any mapping and update the copy, which for a view is the store.
            """
            return dict if self._rows and not self._rows.shape and asked_by_transformers() else type(self)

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
        if name not in ("stack", "cat") or not args or isinstance(args[0], Handle):
            raise TypeError(f"{name} cannot take a MemmapDict. Pass a leaf, store[key], or a TensorDict, store.read().")
        batches = [
            item._plan.with_backend("torch").read(item._selection) if isinstance(item, Handle) else item
            for item in args[0]
        ]
        return func(batches, *args[1:], **(kwargs or {}))

    def __repr__(self) -> str:
        if isinstance(self._last_plan, Closed):
            return f"MemmapDict({self._last_plan.path!r}, closed)"
        return display.as_text(self._plan, self._selection)

    def _repr_html_(self) -> str | None:
        return None if isinstance(self._last_plan, Closed) else display.as_html(self._plan, self._selection)

    def _lazy_leaves(self) -> tuple[dict[Key, Any], list[Key]]:
        """Every leaf as a `Leaf`, and the groups. How a handle serves as a value."""
        plan = self._plan
        return {name: Leaf(plan, name, self._selection) for name in plan.fields}, list(plan.groups)


def _for_user(path: str) -> Path | str:
    """A `Path` would make one slash of a URL's two."""
    return path if is_url(path) else Path(path)


def _not_a_tensordict() -> NoReturn:
    raise TypeError(f"a MemmapDict is neither an array nor a TensorDict. {_TO_TENSORDICT}")
