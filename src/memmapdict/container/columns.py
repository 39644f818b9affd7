"""The leaves that a handle shows. All row views of a handle share one, and with it the plans for copying."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from memmapdict.batch.backends import Backend, Tree, get_backend, tree_of
from memmapdict.engine.copier import Copier
from memmapdict.engine.flatten import unfold
from memmapdict.engine.lanes import Lanes, copier_for
from memmapdict.engine.selection import Selection
from memmapdict.engine.source import Source
from memmapdict.kernels.types import Array
from memmapdict.schema import Field, Key, Schema
from memmapdict.schema.dtypes import PLAIN
from memmapdict.schema.keys import show, suggestion

_MOST_COPIERS = 256
_EVERY_ROW = Selection.run((1 << 62,))


class Columns:
    """What lies under `prefix` in a source; of that, only the `chosen` leaves and groups, if they are given.

    A *name* is a key as the handle's user sees it, and a *key* is the source's. It describes one version of the
    source's keys: `current` gives the one for the keys as they are now.
    """

    def __init__(
        self,
        source: Source,
        backend: str,
        prefix: Key = (),
        chosen: dict[Key, None] | None = None,
        copiers: dict[tuple[Key, ...], Copier | Lanes] | None = None,
    ) -> None:
        self.source, self.backend_name, self.prefix, self.chosen = source, backend, prefix, chosen
        self.seen = source.schema
        self._copiers = {} if copiers is None else copiers
        #: The names of the last write, their keys and fields, and the size of their row: infinite if it varies.
        self.written: tuple[tuple[Key, ...], tuple[Key, ...], list[Field], float] = ((), (), [], 0)
        #: See express.py. It is set up by the first batch, if it can serve these leaves.
        self.express: Any = None
        self._next: Columns | None = None
        self._unfolded: dict[tuple[Key, int], Columns] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Columns, (self.source, self.backend_name, self.prefix, self.chosen)

    def current(self) -> Columns:
        if self.seen is self.source.schema:
            return self
        if self._next is None or self._next.seen is not self.source.schema:
            self._next = self.on(self.source)
        return self._next

    def on(self, source: Source) -> Columns:
        return Columns(source, self.backend_name, self.prefix, self.chosen)

    def with_backend(self, backend: str) -> Columns:
        return Columns(self.source, backend, self.prefix, self.chosen) if backend != self.backend_name else self

    def unfolded(self, name: Key, dims: int) -> Columns:
        """One dense leaf, with its first `dims` row dims as batch dims."""
        found = self._unfolded.get((name, dims))
        if found is None:
            if len(self._unfolded) >= _MOST_COPIERS:
                self._unfolded.clear()
            source = unfold(self.source, [self.prefix + name], Selection.run(()), dims)[0]
            found = self._unfolded[name, dims] = Columns(source, self.backend_name, self.prefix)
        return found

    @property
    def whole(self) -> bool:
        return not self.prefix and self.chosen is None

    @cached_property
    def backend(self) -> Backend:
        return get_backend(self.backend_name)

    @cached_property
    def fields(self) -> dict[Key, Field]:
        """The field of each leaf, by name."""
        if self.prefix and self.prefix not in self.seen.groups:
            raise KeyError(f"the group {show(self.prefix)} was removed or renamed after this view was taken")
        if self.chosen is None:
            return self._under_prefix(self.seen.fields.items())
        for key in self.chosen:
            if key not in self.seen.fields and key not in self.seen.groups:
                raise KeyError(f"{show(key)} was removed or renamed after this view was taken")
        return self._under_prefix((key, self.seen.fields[key]) for key in self.chosen if key in self.seen.fields)

    @cached_property
    def field_list(self) -> list[Field]:
        return list(self.fields.values())

    @cached_property
    def groups(self) -> dict[Key, str | None]:
        return self._under_prefix((key, doc) for key, doc in self.seen.groups.items() if self._has(key))

    @cached_property
    def keys(self) -> tuple[Key, ...]:
        return tuple(self.prefix + name for name in self.fields)

    @cached_property
    def tree(self) -> Tree:
        return tree_of(list(self.fields), self.groups)

    @cached_property
    def schema(self) -> Schema:
        """Its batch size is not the handle's."""
        return self.seen if self.whole else Schema._of(self.fields, self.groups, None, self.seen.attrs)

    @cached_property
    def plain(self) -> bool:
        """Whether every leaf is dense, and of a dtype that NumPy and torch both have."""
        return all(not field.varying_dims and field.dtype in PLAIN for field in self.fields.values())

    @cached_property
    def row_bytes(self) -> int:
        """The size of a row of the dense leaves."""
        return sum(field.fixed_items * field.numpy.itemsize for field in self.fields.values() if not field.varying_dims)

    @cached_property
    def copier(self) -> Copier | Lanes:
        return self.copier_of(self.keys)

    def copier_of(self, keys: tuple[Key, ...]) -> Copier | Lanes:
        copier = self._copiers.get(keys)
        if copier is None:
            if len(self._copiers) >= _MOST_COPIERS:
                self._copiers.clear()
            copier = self._copiers[keys] = copier_for(self.source, keys)
        return copier

    def copier_of_leaf(self, key: Key) -> Copier:
        return self.copier_of((key,))  # type: ignore[return-value]  # one leaf never needs lanes

    def gather(self, numbers: Array) -> Any:
        """These rows as a batch."""
        express = self.express or self.start_express()
        if express and (batch := express.read(_EVERY_ROW, numbers)) is not None:
            return batch
        return self.backend.batch(self.tree, self.copier.gather(numbers), numbers.shape, self.plain)

    def start_express(self) -> Any:
        if self.express is None:
            copier = self.copier
            fits = isinstance(copier, Copier) and self.source.direct and not any(f.varying_dims for f in copier.fields)
            self.express = (fits and self.backend.express(copier, self.tree)) or False  # type: ignore[arg-type]
        return self.express

    def field(self, name: Key) -> Field | None:
        key = self.prefix + name
        return self.seen.fields.get(key) if self._has(key) else None

    def is_group(self, name: Key) -> bool:
        return self.prefix + name in self.seen.groups and self._has(self.prefix + name)

    def missing(self, name: Key) -> KeyError:
        return KeyError(f"no key {show(name)}. {suggestion(name, [*self.fields, *self.groups])}")

    def group(self, name: Key) -> Columns:
        return Columns(self.source, self.backend_name, self.prefix + name, self.chosen, self._copiers)

    def select(self, names: Sequence[Key], keep: bool) -> Columns:
        """Only these leaves and groups, or all but them."""
        for name in names:
            if self.field(name) is None and not self.is_group(name):
                raise self.missing(name)
        given = set(names)
        found: Iterable[Key] = names
        if not keep or any(map(self.is_group, names)):
            found = [
                name
                for name in (*self.fields, *self.groups)
                if keep == any(name[:depth] in given for depth in range(1, len(name) + 1))
            ]
        chosen = dict.fromkeys(self.prefix + name[:depth] for name in found for depth in range(1, len(name) + 1))
        return Columns(self.source, self.backend_name, self.prefix, chosen, self._copiers)

    def _has(self, key: Key) -> bool:
        return self.chosen is None or key in self.chosen

    def _under_prefix(self, items: Iterable[tuple[Key, Any]]) -> dict[Key, Any]:
        depth = len(self.prefix)
        return {key[depth:]: value for key, value in items if key[:depth] == self.prefix and len(key) > depth}
