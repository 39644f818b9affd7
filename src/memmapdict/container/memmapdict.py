"""`MemmapDict`: a `View` that can also be written, grown, flushed and closed."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Any, Self

from memmapdict.batch.values import value_for
from memmapdict.container import writing
from memmapdict.container.attrs import Attrs
from memmapdict.container.views import Closed, View
from memmapdict.disk import changes
from memmapdict.disk.integrity import seal
from memmapdict.disk.store import Store
from memmapdict.engine.source import Table
from memmapdict.schema import Key
from memmapdict.schema.keys import KeyLike, as_key, is_key, show

_ONLY_WHOLE = "only through a whole store, not through a view or a join."


class MemmapDict(View):
    """A handle on a store, on part of one, or on many joined together.

    Keys, integers and slices give views that write through. Index arrays and masks give copies. A write is checked
    whole before a byte moves. It is no `MutableMapping`, because torch would collate batches into the store.
    """

    __slots__ = ()
    __module__ = "memmapdict"

    @property
    def attrs(self) -> dict[str, Any]:
        """The user's own metadata. Setting or deleting an item saves it at once."""
        return Attrs(self._columns.source)

    @attrs.setter
    def attrs(self, attrs: Mapping[str, Any]) -> None:
        new = dict(attrs)
        Attrs(self._columns.source)._change(lambda old: (old.clear(), old.update(new)))  # type: ignore[func-returns-value]

    def __setitem__(self, index: Any, value: Any) -> None:
        """Overwrite a leaf, a group or some rows in place. A new key adds a leaf."""
        columns = self._columns.current()
        if not (isinstance(index, str | tuple) and is_key(index)):
            if columns.express and columns.express.write(self._selection, index, value):
                return
            rows = self._selection.select(index)
            if not writing.overwrite_exactly(columns, rows, value):
                given = writing.leaves_of(value)[0] if writing.holds_keys(value) else self._everywhere(value)
                writing.overwrite(columns, rows, given)
            elif "tensordict" in sys.modules:  # a writer of arrays has no need to import it
                columns.start_express()
            return
        given, groups = self._under(as_key(index), value)
        new = {columns.prefix + name: given.pop(name) for name in list(given) if name not in self}
        groups = [columns.prefix + name for name in groups if not columns.is_group(name)]
        if new or groups:
            if isinstance(columns.source, Table) and self._rows is None and columns.chosen is None:
                store = self._store("A leaf can be added")
            else:
                missing = columns.missing([*new, *groups][0][len(columns.prefix) :])
                raise KeyError(f"{missing.args[0]} A leaf can be added {_ONLY_WHOLE}")
            writing.check_names(columns, given, every=False)
            for name, old in given.items():
                value_for(name, columns.fields[name], old, self.batch_size).check()
            writing.add_leaves(store, new, groups)
        if given:
            writing.overwrite(self._leaves, self._selection, given)

    def __delitem__(self, key: KeyLike) -> None:
        changes.drop(self._store("A key can be removed"), self._existing(key))

    def rename_key_(self, old_key: KeyLike, new_key: KeyLike) -> Self:
        """Give a leaf or a group a key that is free. No data is copied."""
        old, new = self._existing(old_key), self._leaves.prefix + as_key(new_key)
        if new != old:
            if new_key in self:
                raise KeyError(f"{show(as_key(new_key))} exists. Delete it first.")
            if new[: len(old)] == old:
                raise KeyError(f"{show(as_key(old_key))} cannot be moved into itself")
            changes.rename(self._store("A key can be renamed"), old, new)
        return self

    def set_(self, key: KeyLike, value: Any) -> Self:
        """Overwrite a key that exists."""
        return self.set_at_(key, value, ...)

    def set_at_(self, key: KeyLike, value: Any, index: Any) -> Self:
        """Overwrite some rows of a key that exists."""
        writing.overwrite(self._leaves, self._selection.select(index), self._under(as_key(key), value)[0])
        return self

    def update_(self, batch: Any) -> Self:
        """Overwrite some keys that exist."""
        return self.update_at_(batch, ...)

    def update_at_(self, batch: Any, index: Any) -> Self:
        """Overwrite some rows of some keys that exist."""
        writing.overwrite(self._leaves, self._selection.select(index), writing.leaves_of(batch)[0])
        return self

    def fill_(self, key: KeyLike, value: Any) -> Self:
        """Set every element of a leaf, or of all the leaves in a group."""
        if self._leaves.is_group(as_key(key)):
            self[key][...] = value
            return self
        return self.set_(key, value)

    def zero_(self) -> Self:
        """Set every element to zero. The rows of variable leaves become empty, as in a new store."""
        writing.overwrite(
            self._leaves, self._selection, {name: writing.zero(f) for name, f in self._leaves.fields.items()}
        )
        return self

    def append(self, row: Any) -> None:
        """Add one row, with every key. Once this returns, killing the process cannot lose it."""
        writing.append(self._columns.current(), self._growable(), row, many=False)

    def extend(self, rows: Any) -> None:
        """Add a batch of rows, with every key: all of them or none."""
        writing.append(self._columns.current(), self._growable(), rows, many=True)

    def refresh(self) -> Self:
        """Take in the rows, keys and members that others have added. A view of some rows keeps to those."""
        source = self._columns.source
        if (self._rows is None or isinstance(source, Table)) and (fresh := source.refreshed()) is not source:
            self._columns = self._columns.on(fresh)
        return self

    def flush(self) -> None:
        """Make all that was written safe from power loss, and bring the `.npy` headers up to date."""
        for table in self._tables():
            table.flush()

    def seal(self) -> None:
        """Flush, record checksums for `md.verify`, and refuse writes until `unseal`."""
        for store in self._stores():
            seal.seal(store)

    def unseal(self) -> None:
        """Allow writes again, and drop the checksums."""
        for store in self._stores():
            seal.unseal(store)

    def release(self) -> None:
        """Drop the store's pages from this process's resident memory. Nothing is lost."""
        for table in self._tables():
            table.release()

    def close(self) -> None:
        """Flush and let go. Leaves and views that were taken before stay valid."""
        if not isinstance(self._columns, Closed):
            tables, path = self._tables(), self._columns.source.path
            for table in tables:
                table.close()
            self._columns, self._rows = Closed(path), None  # type: ignore[assignment]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _tables(self) -> Iterable[Table]:
        return list({id(table): table for table in self._columns.source.tables()}.values())

    def _stores(self) -> list[Store]:
        stores = []
        for table in self._tables():
            if not isinstance(table, Store):
                raise PermissionError(f"{table.path} is not in memmapdict's own format. Copy it with md.save first.")
            stores.append(table)
        return stores

    def _store(self, action: str) -> Store:
        """The store, if this handle shows all its rows and has not chosen among its keys."""
        source = self._columns.source
        if isinstance(source, Store) and self._rows is None and self._columns.chosen is None:
            return source
        if isinstance(source, Table) and not isinstance(source, Store):
            raise PermissionError(f"{action} only in memmapdict's own format. Copy {source.path} with md.save first.")
        raise TypeError(f"{action} {_ONLY_WHOLE}")

    def _growable(self) -> Store:
        store = self._store("Rows can be added")
        if self._columns.prefix:
            raise TypeError("Rows can be added only through a whole store, not through one of its groups.")
        return store

    def _existing(self, key: KeyLike) -> Key:
        if as_key(key) not in self:
            raise self._leaves.missing(as_key(key))
        return self._leaves.prefix + as_key(key)

    def _under(self, name: Key, value: Any) -> tuple[dict[Key, Any], list[Key]]:
        if not writing.holds_keys(value):
            return {name: value}, []
        return writing.leaves_of({name: value})

    def _everywhere(self, value: Any) -> dict[Key, Any]:
        if not isinstance(value, int | float | complex) and getattr(value, "ndim", None) != 0:
            raise TypeError(
                f"rows are set from a dict, a TensorDict, a MemmapDict or a scalar, not {type(value).__name__}"
            )
        return dict.fromkeys(self._leaves.fields, value)
