"""`MemmapDict`: a `View` that can also be written, grown, flushed and closed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Self, cast

from memmapdict.batch.image_files import join_image_dicts
from memmapdict.batch.leaves import holds_keys, leaves_of
from memmapdict.batch.values import value_for, zero
from memmapdict.container.attrs import Attrs, refuse_urls
from memmapdict.container.batch_function import BatchFunction
from memmapdict.container.handle import Closed
from memmapdict.container.mapper import Mapper
from memmapdict.container.new_leaves import add_leaves
from memmapdict.container.view import View, tables_of
from memmapdict.disk import changes, growth
from memmapdict.disk.integrity import seal
from memmapdict.disk.store import Store
from memmapdict.engine.plan import Plan
from memmapdict.engine.source import Table
from memmapdict.schema import CodecLike, Key
from memmapdict.schema.keys import KeyLike, as_key, is_key, show
from memmapdict.system.paths import PathLike, absolute

_ONLY_WHOLE = "only through a whole store, not through a view or a join."


class MemmapDict(View):
    """A handle on a store, on part of one, or on many joined together.

    It comes from `md.open`, `md.create`, `md.save`, `md.stack` or `md.concat`. Keys, integers and slices give views
    that write through. Index arrays and masks give copies. A write is checked whole before a byte moves. It is no
    `MutableMapping`, because torch would collate batches into the store.

    Example:
        >>> store = md.save("steps", {"x": [0, 1, 2], "y": [3, 4, 5]})
        >>> store[1:]["x"] = 7
        >>> store[[2, 0]]["x"].tolist()
        [7, 0]
    """

    __slots__ = ()
    __module__ = "memmapdict"

    @property
    def attrs(self) -> dict[str, Any]:
        """The user's own metadata. Setting or deleting an item saves it at once."""
        return Attrs(self._last_plan.source)

    @attrs.setter
    def attrs(self, attrs: Mapping[str, Any]) -> None:
        new = dict(attrs)
        Attrs(self._last_plan.source)._change(lambda old: (old.clear(), old.update(new)))  # type: ignore[func-returns-value]

    def __setitem__(self, index: Any, value: Any) -> None:
        """Overwrite a leaf, a group or some rows in place. A new key adds a leaf."""
        plan = self._plan
        if not (issubclass(type(index), (str, tuple)) and is_key(index)):
            plan.write((self._rows or plan.source.rows).select(index), value)
            return
        given, groups = self._under(as_key(index), value)
        plan.check_unpadded(given)
        new = [name for name in given if name not in self] + [name for name in groups if not plan.is_group(name)]
        if not new:
            if given:
                self._plan.write(self._selection, given)
        elif isinstance(plan.source, Table) and self._rows is None and plan.chosen is None:
            store = self._store("A leaf can be added")
            store.locked(self._add, store, given, groups)
        else:
            raise plan.missing(new[0], f"{plan.suggestion(new[0])} A leaf can be added {_ONLY_WHOLE}")

    def __delitem__(self, key: KeyLike) -> None:
        store = self._store("A key can be removed")
        self._existing(key)
        store.locked(lambda: changes.drop(store, self._existing(key)))

    def rename_key_(self, old_key: KeyLike, new_key: KeyLike) -> Self:
        """Give a leaf or a group a key that is free. No data is copied.

        Args:
            old_key: The key that it has.
            new_key: The key that it gets, which may be in another group.

        Returns:
            This handle.

        Raises:
            KeyError: `old_key` is not there, or `new_key` is taken or is inside `old_key`.
            SchemaError: `new_key` is inside a leaf.
            TypeError: This is a join, or a view of some rows or chosen keys.
            PermissionError: The handle is read-only, or the store is sealed.

        Example:
            >>> store = md.save("steps", {"x": [0, 1, 2], "y": [3, 4, 5]})
            >>> store.rename_key_("y", ("next", "x"))["next", "x"].tolist()
            [3, 4, 5]
        """
        old, new = self._existing(old_key), self._plan.prefix + as_key(new_key)

        def rename(store: Store) -> None:
            if new_key in self:
                raise KeyError(f"{show(as_key(new_key))} exists. Choose another key, or rename that one first.")
            if new[: len(old)] == old:
                raise KeyError(f"{show(as_key(old_key))} cannot be moved into itself")
            changes.rename(store, self._existing(old_key), new)

        if new != old:
            store = self._store("A key can be renamed")
            store.locked(rename, store)
        return self

    def set_(self, key: KeyLike, value: Any) -> Self:
        """Overwrite a key that exists.

        Args:
            key: A leaf or a group.
            value: Values of the exact shape, one row, or a scalar. For a group, a dict or a TensorDict of those.

        Returns:
            This handle.

        Raises:
            KeyError: The key is not there. `store[key] = value` would add it.
            SchemaError: A value has the wrong shape, or a cast would change it. Nothing is written.
            PermissionError: The handle is read-only, or the store is sealed.

        Example:
            >>> store = md.save("steps", {"x": [0, 1, 2], "y": [3, 4, 5]})
            >>> store.set_("x", [7, 8, 9])["x"].tolist()
            [7, 8, 9]
        """
        return self.set_at_(key, value, ...)

    def set_at_(self, key: KeyLike, value: Any, index: Any) -> Self:
        """Overwrite some rows of a key that exists.

        Args:
            key: A leaf or a group.
            value: As for `set_`, but for these rows.
            index: Any index of the batch dims. The last of repeated indices wins.

        Returns:
            This handle.

        Raises:
            KeyError: The key is not there.
            IndexError: The index is out of range, or is not an index.
            SchemaError: A value has the wrong shape, or a cast would change it. Nothing is written.
            PermissionError: The handle is read-only, or the store is sealed.

        Example:
            >>> store = md.save("steps", {"x": [0, 1, 2], "y": [3, 4, 5]})
            >>> store.set_at_("x", [7, 8], [2, 0])["x"].tolist()
            [8, 1, 7]
        """
        plan, name, rows = self._plan, as_key(key), self._selection.select(index)
        if plan.is_leaf(name) and not holds_keys(value):
            plan.leaf(name).write(rows, value)
        else:
            plan.write(rows, {name: value})
        return self

    def update_(self, batch: Any) -> Self:
        """Overwrite some keys that exist.

        Args:
            batch: A dict, a TensorDict or a `MemmapDict`, with some or all of the keys.

        Returns:
            This handle.

        Raises:
            TypeError: `batch` is none of those.
            KeyError: One of its keys is not there.
            SchemaError: A value has the wrong shape, or a cast would change it. Nothing is written.
            PermissionError: The handle is read-only, or the store is sealed.

        Example:
            >>> store = md.save("steps", {"x": [0, 1, 2], "y": [3, 4, 5]})
            >>> store.update_({"x": [7, 8, 9], "y": 0})["y"].tolist()
            [0, 0, 0]
        """
        return self.update_at_(batch, ...)

    def update_at_(self, batch: Any, index: Any) -> Self:
        """Overwrite some rows of some keys that exist, as `store[index] = batch` does.

        Args:
            batch: A dict, a TensorDict or a `MemmapDict`, with some or all of the keys.
            index: Any index of the batch dims. The last of repeated indices wins.

        Returns:
            This handle.

        Raises:
            TypeError: `batch` is none of those.
            KeyError: One of its keys is not there.
            IndexError: The index is out of range, or is not an index.
            SchemaError: A value has the wrong shape, or a cast would change it. Nothing is written.
            PermissionError: The handle is read-only, or the store is sealed.

        Example:
            >>> store = md.save("steps", {"x": [0, 1, 2], "y": [3, 4, 5]})
            >>> store.update_at_({"x": [7, 8]}, [2, 0])["x"].tolist()
            [8, 1, 7]
        """
        if not holds_keys(batch):
            raise TypeError(f"a batch is a dict, a TensorDict or a MemmapDict, not {type(batch).__name__}")
        self._plan.write(self._selection.select(index), batch)
        return self

    def fill_(self, key: KeyLike, value: Any) -> Self:
        """Set every element of a leaf, or of all the leaves in a group.

        Args:
            key: A leaf or a group.
            value: A scalar.

        Returns:
            This handle.

        Raises:
            KeyError: The key is not there.
            SchemaError: A leaf's dtype cannot represent the value. Nothing is written.
            PermissionError: The handle is read-only, or the store is sealed.

        Example:
            >>> store = md.save("steps", {"x": [0, 1, 2], "y": [3, 4, 5]})
            >>> store.fill_("x", 7)["x"].tolist()
            [7, 7, 7]
        """
        if self._plan.is_group(as_key(key)):
            self[key][...] = value
            return self
        return self.set_(key, value)

    def zero_(self) -> Self:
        """Set every element to zero. The rows of variable leaves become empty, as in a new store.

        Returns:
            This handle.

        Raises:
            PermissionError: The handle is read-only, or the store is sealed.

        Example:
            >>> store = md.save("steps", {"x": [0, 1, 2], "y": [3, 4, 5]})
            >>> store[1:].zero_()["y"].tolist(), store["y"].tolist()
            ([0, 0], [3, 0, 0])
        """
        self._plan.write(self._selection, {name: zero(field) for name, field in self._plan.fields.items()})
        return self

    def append(self, row: Any) -> None:
        """Add one row. Once this returns, killing the process cannot lose it.

        Args:
            row: A dict, a TensorDict or a `MemmapDict`, with every key.

        Raises:
            KeyError: The row has a key that the store has not.
            SchemaError: A key is missing, or a value does not fit. Nothing is added.
            TypeError: This is a view, a join or a ring buffer, or has no batch dim.
            PermissionError: The handle is read-only, or the store is sealed.

        Example:
            >>> store = md.create("steps", {"obs": "float32[2]", "label": "int64"})
            >>> store.append({"obs": [0.5, 1.5], "label": 7})
            >>> store["label"].tolist()
            [7]
        """
        growth.append(self._growable(), self._plan, row, False)

    def extend(self, rows: Any) -> None:
        """Add a batch of rows: all of them or none. Once this returns, killing the process cannot lose them.

        Args:
            rows: A dict, a TensorDict or a `MemmapDict`, with every key. A scalar serves for all the rows.

        Raises:
            KeyError: The batch has a key that the store has not.
            SchemaError: A key is missing, or a value does not fit. Nothing is added.
            TypeError: This is a view, a join or a ring buffer, or has no batch dim.
            PermissionError: The handle is read-only, or the store is sealed.

        Example:
            >>> store = md.create("steps", {"obs": "float32[2]", "label": "int64"})
            >>> store.extend({"obs": np.ones((3, 2)), "label": 7})
            >>> store["label"].tolist()
            [7, 7, 7]
        """
        growth.append(self._growable(), self._plan, rows, True)

    def map(
        self,
        fn: Callable[[Any], Any],
        path: PathLike | None = None,
        batch_size: int | None = None,
        workers: int = 0,
        *,
        pad: Any = None,
        schema: Any = None,
        codec: CodecLike = None,
        overwrite: bool = False,
        progress: bool | None = None,
    ) -> Self:
        """Compute new keys from each batch, and add them to the store or make a store of them.

        No one sees them until they are complete. The same call resumes a map that was stopped, if the first and the
        last batch that it had written come out as they did before.

        Args:
            fn: Takes a batch, which is a copy, and returns a dict or a TensorDict with a value for each of its rows.
            path: The directory of a new store that gets just the new keys. Without it they are added to this one.
            batch_size: The rows in each batch. By default 1,000, or fewer if they are large.
            workers: Processes that read batches and call `fn`. With 0, the calling process does.
            pad: Pad the variable leaves of each batch with this, as `read` does.
            schema: The fields of the new keys. Without it they are inferred, and the dims in which rows differ vary.
            codec: Compress the new leaves, as in `md.save`.
            overwrite: Replace the store at `path`, and start anew where a map was stopped.
            progress: Whether to show a bar. By default, only on a terminal.

        Returns:
            A writable handle on the whole store that has the new keys.

        Raises:
            SchemaError: A result does not fit, or has a key that the store has; or the unfinished store at `path` is
                from another function.
            TypeError: `fn` returns no dict; or there is no `path`, and this is a join or a view of some rows.
            FileExistsError: A finished store, or something else, is at `path`.
            PermissionError: There is no `path`, and the handle is read-only or the store is sealed.

        Example:
            >>> store = md.save("words", {"text": ["a", "be", "sea"]})
            >>> store.map(lambda batch: {"ids": [list(text.encode()) for text in batch["text"]]})["ids"][1]
            tensor([ 98, 101])
            >>> store[1:].map(lambda batch: {"size": [len(text) for text in batch["text"]]}, "sizes")["size"].tolist()
            [2, 3]
        """
        if path is None:
            if not isinstance(self._last_plan.source, Store) or self._rows is not None:
                refuse_urls(self._last_plan.source)
                raise TypeError("map adds keys only to a whole store in memmapdict's own format. Give it a path.")
            self.refresh()  # a new leaf needs every row
        plan = self._plan
        mapper = Mapper(BatchFunction(self, fn, pad, schema, codec), batch_size, workers, overwrite, progress)
        if path is not None:
            store = mapper.to_path(absolute(path))
            store.map_all()
            return type(self)(Plan(store, plan.backend_name))
        mapper.into(cast(Store, plan.source), plan.prefix)
        return self if plan.whole else type(self)(Plan(plan.source, plan.backend_name))

    def refresh(self) -> Self:
        """Take in the rows, keys, attrs and members that others have added. A view of some rows keeps to those.

        A handle on a URL moves on to the version of the store that is there now.

        Returns:
            This handle.

        Raises:
            FormatError: The store was replaced, moved or removed after it was opened.

        Example:
            >>> writer, reader = md.save("steps", {"x": [0, 1]}), md.open("steps")
            >>> writer.append({"x": 2})
            >>> len(reader), len(reader.refresh())
            (2, 3)
        """
        source = self._last_plan.source
        if self._rows is not None:
            source.refresh_tables()
        elif (fresh := source.refreshed()) is not source:
            self._last_plan = self._last_plan.on(fresh)
        return self

    def flush(self) -> None:
        """Make all that was written safe from power loss, and bring the `.npy` headers up to date.

        On a read-only handle it does nothing.

        Raises:
            SchemaError: Another writer changed the keys. Call `refresh` first.
            FormatError: The store, or one of its files, was replaced after it was opened.

        Example:
            >>> store = md.save("steps", {"x": [0, 1]})
            >>> store.append({"x": 2})
            >>> store.flush()
            >>> np.load("steps/x.npy")
            array([0, 1, 2])
        """
        for table in tables_of(self):
            table.flush()

    def seal(self) -> None:
        """Flush, record checksums for `md.verify`, and refuse writes until `unseal`. A view seals its whole store.

        Raises:
            PermissionError: The handle is read-only, or its files are not in memmapdict's own format.

        Example:
            >>> store = md.save("steps", {"x": [0, 1, 2], "y": [3, 4, 5]})
            >>> store.seal()
            >>> store["x"] = 0
            Traceback (most recent call last):
            PermissionError: ...steps is sealed. Call unseal() to write to it.
        """
        for store in self._stores():
            seal.seal(store)

    def unseal(self) -> None:
        """Allow writes again, and drop the checksums.

        Raises:
            PermissionError: The handle is read-only, or its files are not in memmapdict's own format.

        Example:
            >>> store = md.save("steps", {"x": [0, 1, 2], "y": [3, 4, 5]})
            >>> store.seal()
            >>> store.unseal()
            >>> store["x"] = 0
        """
        for store in self._stores():
            seal.unseal(store)

    def release(self) -> None:
        """Drop the store's pages from this process's resident memory. Nothing is lost, and the handle stays open.

        Example:
            >>> store = md.save("steps", {"x": [0, 1, 2], "y": [3, 4, 5]})
            >>> store.release()
            >>> store["x"].tolist()
            [0, 1, 2]
        """
        for table in tables_of(self):
            table.release()

    def close(self) -> None:
        """Flush and let go, as leaving a `with` block does. Leaves and views that were taken before stay valid.

        After that, reading or writing through the handle raises `ValueError`. Closing it again does nothing.

        Example:
            >>> store = md.save("steps", {"x": [0, 1, 2], "y": [3, 4, 5]})
            >>> leaf = store["x"]
            >>> store.close()
            >>> leaf.tolist()
            [0, 1, 2]
        """
        if not isinstance(self._last_plan, Closed):
            tables, path = tables_of(self), self._last_plan.source.path
            for table in tables:
                table.close()
            self._last_plan, self._rows = Closed(path), None  # type: ignore[assignment]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _add(self, store: Store, given: dict[Key, Any], groups: list[Key]) -> None:
        """Under the lock, where no other thread can change which of these are new. The others are overwritten."""
        plan = self._plan
        new = {plan.prefix + name: given.pop(name) for name in list(given) if name not in self}
        groups = [plan.prefix + name for name in groups if not plan.is_group(name)]
        for name, old in plan.leaves_of(given, every=False).items():
            value_for(name, plan.fields[name], old, self.batch_size).check()
        if new or groups:
            add_leaves(store, new, groups)
        if given:
            self._plan.write(self._selection, given)

    def _stores(self) -> list[Store]:
        stores = []
        for table in tables_of(self):
            if not isinstance(table, Store):
                refuse_urls(table)
                raise PermissionError(f"{table.path} is not in memmapdict's own format. Copy it with md.save first.")
            stores.append(table)
        return stores

    def _store(self, action: str) -> Store:
        """The store, if this handle shows all its rows and has not chosen among its keys."""
        source = self._last_plan.source
        if isinstance(source, Store) and self._rows is None and self._last_plan.chosen is None:
            return source
        refuse_urls(source)
        if isinstance(source, Table) and not isinstance(source, Store):
            raise PermissionError(f"{action} only in memmapdict's own format. Copy {source.path} with md.save first.")
        raise TypeError(f"{action} {_ONLY_WHOLE}")

    def _growable(self) -> Store:
        store = self._store("Rows can be added")
        if self._last_plan.prefix:
            raise TypeError("Rows can be added only through a whole store, not through one of its groups.")
        return store

    def _existing(self, key: KeyLike) -> Key:
        if as_key(key) not in self:
            raise self._plan.missing(as_key(key))
        return self._plan.prefix + as_key(key)

    def _under(self, name: Key, value: Any) -> tuple[dict[Key, Any], list[Key]]:
        if not holds_keys(value):
            return {name: value}, []
        (given, groups), fields = leaves_of({name: value}, self._plan.json_keys), self._plan.fields
        return join_image_dicts(given, lambda key: key in fields and fields[key]._has_image_codec), groups
