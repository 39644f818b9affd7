"""The rows that a `collate_fn` gets: to all appearances a list of dicts, of which nothing is made until it is used."""

from __future__ import annotations

import functools
import sys
from collections import UserList
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from memmapdict.batch.casts import to_numpy
from memmapdict.batch.leaves import leaves_of
from memmapdict.container.leaf import Leaf, private_leaf_of
from memmapdict.container.leaf_bytes import nbytes_of
from memmapdict.lazy import lazy
from memmapdict.schema.field import ListField
from memmapdict.schema.keys import as_key, is_key

#: Larger rows are mapped and not copied, since a `collate_fn` may want only a part of each.
_MOST_COPIED = 1 << 18
#: What a view can tell without its values.
_DESCRIBING = {"attrs", "batch_size", "nbytes", "path", "paths", "schema", "shape", "_last_plan", "_rows", "_selection"}
#: What reads all the values of a view.
_READING = {"read", "to", "_plan"}


class _Unread:
    """Holds the place of a value in a `Row`."""


class Picked:
    """The rows of a store at some indices. A leaf is gathered for all of them when the first is asked for it."""

    def __init__(self, store: Any, indices: Sequence[int]) -> None:
        self.store, self.indices = store, indices
        self.unread = dict.fromkeys(store._plan.tree, _Unread)
        #: For each name that was asked for: the group, the value of each row, or None if each is taken by itself.
        self.columns: dict[str, Picked | list[Any] | None] = {}

    @lazy
    def stored(self) -> Picked:
        """The same rows again, which no user gets to change."""
        return Picked(self.store, self.indices)

    def view(self, position: int) -> Any:
        return self.store[int(self.indices[position])]

    def value(self, name: str, position: int) -> Any:
        """A leaf or a group of one row. No write to it reaches the store."""
        if name not in self.columns:
            self.columns[name] = self._column(name)
        column = self.columns[name]
        if column is None:
            return private_leaf_of(self.store._plan.leaf((name,)), self.view(position)._selection)
        return Row(column, position) if isinstance(column, Picked) else column[position]

    def _column(self, name: str) -> Picked | list[Any] | None:
        plan = self.store._plan
        if not plan.is_leaf((name,)):
            return Picked(self.store[name], self.indices)
        field = plan.fields[name,]
        if isinstance(field, ListField) or (field.varying_dims and len(self.store.batch_size) > 1):
            return None
        leaf = Leaf(plan, (name,), self.store._selection.view(np.asarray(self.indices)))
        if nbytes_of(leaf) > _MOST_COPIED * len(leaf):
            return None
        if field.varying_dims:
            return leaf.tolist()
        array, wrap = np.asarray(leaf), plan.backend.column
        return [wrap(array[position, ...], ()) for position in range(len(array))]


class Row(dict[Any, Any]):
    """A dict of one row's values, which are the user's to change. It also passes for the `MemmapDict` of that row.

    It is a real dict, since Hugging Face's `Trainer` drops unused columns from nothing else.
    """

    __slots__ = ("_assigned", "_picked", "_position")

    def __init__(self, picked: Picked, position: int) -> None:
        dict.__init__(self, picked.unread)
        self._picked, self._position, self._assigned = picked, position, False

    @classmethod
    def of(cls, view: Any) -> Row:
        return cls(Picked(view[None], [0]), 0)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._picked.store)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, str):
            return self._nested(as_key(index)) if is_key(index) else self._indexed(index)
        value = super().__getitem__(index)
        if value is _Unread:
            super().__setitem__(index, value := self._picked.value(index, self._position))
        if type(value) is np.ndarray and not value.ndim and asked_by_transformers():
            return value[()]  # it would take a label that is an array for a float
        return value

    def __missing__(self, name: str) -> Any:
        raise self._picked.store._plan.missing((name,), "The row no longer has it." * (name in self._picked.unread))

    def __setitem__(self, key: Any, value: Any) -> None:
        *groups, name = as_key(key)
        if groups:
            self.setdefault(tuple(groups), {})[name] = value
        else:
            super().__setitem__(name, value)
            self._assigned = True

    def __delitem__(self, key: Any) -> None:
        *groups, name = as_key(key)
        if groups:
            del self[tuple(groups)][name]
        else:
            super().__delitem__(name)

    def __contains__(self, key: object) -> bool:
        if not is_key(key):
            return False
        *groups, name = as_key(key)
        group = self.get(tuple(groups)) if groups else self
        return isinstance(group, dict) and dict.__contains__(group, name)

    def __len__(self) -> int:
        """Where the row has batch dims, this and iteration go along the first of them, as for any view."""
        return sizes[0] if (sizes := self._picked.store.batch_size[1:]) else super().__len__()

    def __iter__(self) -> Iterator[Any]:
        return map(self._indexed, range(len(self))) if self._picked.store.batch_size[1:] else super().__iter__()

    def __eq__(self, other: object) -> bool:
        return self is other or self._loaded() == other

    __ne__ = object.__ne__
    __hash__ = object.__hash__  # type: ignore[assignment]

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def pop(self, key: Any, *default: Any) -> Any:
        if default and key not in self:
            return default[0]
        value = self[key]
        del self[key]
        return value

    def popitem(self) -> tuple[Any, Any]:
        name, value = super().popitem()
        return name, self._picked.value(name, self._position) if value is _Unread else value

    def update(self, *given: Any, **named: Any) -> None:
        for key, value in dict(*given, **named).items():
            self[key] = value

    def __ior__(self, other: Any) -> Any:  # type: ignore[misc]
        self.update(other)
        return self

    def keys(self, include_nested: bool = False, leaves_only: bool = False) -> Any:
        if not (include_nested or leaves_only):
            return super().keys()
        found: list[Any] = []
        for name, value in super().items():
            if not (type(value) is Row or (value is _Unread and self._picked.store._plan.is_group((name,)))):
                found.append(name)
                continue
            found += [name] * (not leaves_only)
            found += [(name, *as_key(key)) for key in (self[name].keys(True, leaves_only) if include_nested else ())]
        return dict.fromkeys(found).keys()

    def values(self, include_nested: bool = False, leaves_only: bool = False) -> Any:
        return self._loaded(include_nested, leaves_only).values()

    def items(self, include_nested: bool = False, leaves_only: bool = False) -> Any:
        return self._loaded(include_nested, leaves_only).items()

    def to_dict(self) -> dict[str, Any]:
        return {name: value.to_dict() if type(value) is Row else value for name, value in self.items()}

    def copy(self) -> Row:
        twin = Row(self._picked, self._position)
        dict.clear(twin)
        dict.update(twin, super().items())
        twin._assigned = self._assigned
        return twin

    __copy__ = copy

    def __repr__(self) -> str:
        return repr(self._loaded())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (dict, (self.to_dict(),)) if self._differs() else (Row.of, (self._picked.view(self._position),))

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._picked.view(self._position), name)
        if name in _DESCRIBING:
            return found
        view = self._view(name in _READING)
        if name in ("select", "exclude"):
            return lambda *keys, **options: Row.of(found(*keys, **options))
        if name.endswith("_") and not name.startswith("_"):  # it writes to the store, so what was read is out of date
            Row.__init__(self, Picked(view[None], [0]), 0)
        return found

    def _lazy_leaves(self) -> Any:
        return leaves_of(self.to_dict() if self._differs() else self._picked.view(self._position))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not args or not isinstance(args[0], list | tuple):
            return NotImplemented
        views = [row._view(in_place_too=True) if type(row) is Row else row for row in args[0]]
        return func(views, *args[1:], **(kwargs or {})) if Row in map(type, args[0]) else NotImplemented

    def _loaded(self, include_nested: bool = False, leaves_only: bool = False) -> dict[Any, Any]:
        keys = list(self.keys(include_nested, leaves_only))
        return dict(zip(keys, map(self.__getitem__, keys), strict=True))

    def _nested(self, key: tuple[str, ...]) -> Any:
        if key not in self:
            raise self._picked.store._plan.missing(key)
        return functools.reduce(lambda group, name: group[name], key, self)

    def _indexed(self, index: Any) -> Any:
        found = self._view(in_place_too=False)[index]
        return Row.of(found) if type(found) is self.__class__ else found

    def _view(self, in_place_too: bool) -> Any:
        """Raises if the row was changed. To find a change in place, the values that were used are read again."""
        if self._differs() if in_place_too else self._was_assigned():
            raise TypeError("this row was changed, so it is no longer a view of the store. Go on with row.to_dict().")
        return self._picked.view(self._position)

    def _was_assigned(self) -> bool:
        if self._assigned or super().__len__() != len(self._picked.unread):
            return True
        return any(value._was_assigned() for value in super().values() if type(value) is Row)

    def _differs(self) -> bool:
        """Whether it has other keys or values than the store."""
        picked = self._picked
        if not (self._assigned or picked.columns):
            return dict.__len__(self) != len(picked.unread)
        if super().keys() != picked.unread.keys():
            return True
        for name, value in super().items():
            if value is not _Unread and not _same(value, picked.stored.value(name, self._position)):
                return True
        return False


class RowList(UserList[Any]):
    """Some rows of a store. It passes for a list, since a tokenizer pads nothing else."""

    def __init__(self, store: Any, indices: Sequence[int]) -> None:
        self._picked = Picked(store, indices)
        #: torch looks at the first row to choose how to collate. The others are made when the list is first used.
        self._first, self._listed = Row(self._picked, 0), False

    @lazy
    def data(self) -> list[Any]:
        self._listed = True
        return [Row(self._picked, at) if at else self._first for at in range(len(self._picked.indices))]

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return list

    def __len__(self) -> int:
        return len(self.data if self._listed else self._picked.indices)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.data)

    def __getitem__(self, position: Any) -> Any:
        if position == 0 and not self._listed and len(self._picked.indices):
            return self._first
        if is_key(position):
            raise TypeError("a collate_fn gets a list of rows. For a batch, give DataLoader no collate_fn.")
        return self.data[position]

    def __copy__(self) -> Any:
        return list(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        picked = self._picked
        if self._listed or self._first._differs():
            return list, (self.data,)
        return RowList, (picked.store, picked.indices)

    def __repr__(self) -> str:
        return f"<{len(self):,} rows of {self._picked.store.path or 'a join'}, not yet collated>"


def gathered(rows: Any) -> Any:
    """These rows as one batch, if all were picked together and none was changed. Else None."""
    if type(rows) is RowList and not rows._listed:
        return None if rows._first._differs() else rows._picked.store[np.asarray(rows._picked.indices)]
    picked = rows[0]._picked if type(rows[0]) is Row else None
    if picked and all(type(row) is Row and row._picked is picked and not row._differs() for row in rows):
        return picked.store[np.asarray(picked.indices)[[row._position for row in rows]]]
    return None


def asked_by_transformers() -> bool:
    """Whether the nearest caller outside this folder is code of Hugging Face's, be it through `isinstance`."""
    frame: Any = sys._getframe(1)
    while frame and (module := f"{frame.f_globals.get('__name__')}.").startswith(("memmapdict.container.", "abc.")):
        frame = frame.f_back
    return module.startswith("transformers.")


def _same(value: Any, stored: Any) -> bool:
    if type(stored) is Row:
        return type(value) is Row and not value._differs()
    if type(value) is not type(stored) or isinstance(value, Leaf):
        return type(value) is type(stored) and value._is_at(stored._plan, stored._rows)
    if type(stored) is list:
        return len(value) == len(stored) and all(map(_same, value, stored))
    if not hasattr(stored, "dtype"):
        return bool(value == stored)
    try:
        one, other = value.numpy(), stored.numpy()
    except (AttributeError, TypeError, RuntimeError):  # arrays, and tensors that NumPy cannot share
        one, other = to_numpy(value, ()), to_numpy(stored, ())
    return (one.shape, one.dtype) == (other.shape, other.dtype) and one.tobytes() == other.tobytes()
