"""An open store in a bucket or on a web server. It is read-only, and its leaves are mapped from the cache."""

from __future__ import annotations

import math
import threading
from typing import Any

import numpy as np

from memmapdict import system
from memmapdict.compression.zstd import Dictionary
from memmapdict.disk import npy, state
from memmapdict.disk.buffer_arrays import LINKS, array_in, check_links
from memmapdict.disk.compressor import read_dictionary
from memmapdict.disk.leaves import array_on
from memmapdict.disk.mapped_table import MappedTable
from memmapdict.disk.store import Store
from memmapdict.engine.cached import rows_wanted
from memmapdict.engine.selection import Selection
from memmapdict.engine.source import Table
from memmapdict.errors import FormatError, warn
from memmapdict.kernels.links import EPISODE
from memmapdict.kernels.types import INT64, Array
from memmapdict.lazy import lazy
from memmapdict.remote.cache import Cache
from memmapdict.remote.folder import RemoteFolder
from memmapdict.remote.version import Start, Version, parsed, read_version, rows_in
from memmapdict.schema import Key
from memmapdict.schema.keys import show
from memmapdict.system.mount_errors import replaced
from memmapdict.system.paths import read_only

#: Held for the moment in which a handle goes from one version to the next.
_changing = threading.Lock()


def _unlock_in_child() -> None:
    global _changing
    _changing = threading.Lock()


system.after_fork(_unlock_in_child)


class RemoteStore(MappedTable):
    """It shows one `Version` until it is refreshed. So does its pickle, which makes no request when it is loaded."""

    cache: Cache

    def __init__(self, version: Version, cache: Cache) -> None:
        super().__init__(version.url)
        self.cache = cache
        self._show(version)
        self.capacity = self.identity.capacity
        self.rows_are_slots, self.evicts_rows = self.capacity is None, self.capacity is not None

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteStore, (self._version, self.cache)

    @property
    def checksummed(self) -> bool:  # type: ignore[override]
        return bool(self._version.counters.sealed)

    @property
    def folder(self) -> RemoteFolder:
        """Its files, in the versions that it shows."""
        version = self._version
        return RemoteFolder(version.service, version.key, version.files.values(), version.counters)

    @lazy
    def file_id(self) -> object:
        return self._version.service.origin, self._version.key

    def slots_of(self, key: Key, numbers: Array) -> Array:
        if self.capacity is None:
            return numbers
        if numbers.size and numbers.min() < self.first:
            raise IndexError(f"{self.path}: these rows of the ring were overwritten after this view was taken")
        return numbers % self.capacity

    def name_row(self, slot: int) -> str:
        if self.capacity is None:
            return f"row {slot // self._per_row}"
        return f"row id {self.first + (slot - self.first) % self.capacity}"

    def dictionary(self, key: Key, fresh: bool = False) -> Dictionary | None:
        with _changing:
            known, file, version = self._dictionaries, self.files[key].dictionary, self._version
        if file and (key not in known or (fresh and known[key] is None)):
            try:
                known.setdefault(key, read_dictionary(file, version.dictionaries[file.name]))
            except FormatError:
                if fresh:  # or else the rows may not need it
                    raise
                known.setdefault(key, None)
        return known.get(key)

    def episode_ids(self, slots: Array) -> Array:
        file, ids = self._version.files[LINKS.name], np.empty(len(slots), INT64)
        check_links(Start(file.url, file.size, self.cache.read(file, 0, npy.DATA_OFFSET)), self.slots)
        column = array_in(self.cache.map(file), LINKS, self.slots)[:, EPISODE]
        self.cache.copy([rows_wanted(column, slots, ids, np.arange(len(slots)))])
        return ids

    def refresh_values(self, key: Key) -> Array:
        return self.values(key)

    def before_write(self) -> None:
        raise read_only(self.path)

    def reopened(self) -> RemoteStore:
        """Another table, on the store as it is now."""
        version = read_version(self._version.service, self._version.key)
        if version is None:
            raise replaced(self.path)
        return RemoteStore(version, self.cache)

    def refreshed(self) -> RemoteStore:
        while True:
            known, now = self._version, self.reopened()._version
            if self._version is known:  # or else another thread has refreshed it meanwhile, perhaps to a later one
                return self.moved_to(now)

    def moved_to(self, version: Version) -> RemoteStore:
        """This table, showing a version that was read after its own."""
        if version.counters.id.hex() != self.identity.id or rows_in(version.counters, self.capacity)[1] < self.stop:
            raise replaced(self.path)
        if version.files != self._version.files:
            self.invalidate_plans()
            self._show(version)
            self.invalidate_plans()
            self.warn_if_unflushed()
        return self

    def warn_if_unflushed(self) -> None:
        """md.copy refuses such a store, but other programs do not."""
        if dirty := self._version.counters.dirty:
            appended = dirty == state.APPENDED and self.capacity is None
            effect = f"any rows after its first {self.stop:,} are left out" if appended else "all rows are in doubt"
            warn(f"{self.path} was not flushed before it was copied: {effect}. Flush it, and copy it with md.copy.")

    def _show(self, version: Version) -> None:
        schema, identity, files = parsed(version.text, self.path)
        first, stop = rows_in(version.counters, identity.capacity)
        inner = (schema.batch_size or ())[1:]
        self._per_row = math.prod(inner)
        rows = Selection.run((stop - first, *inner) if schema.batch_size else (), first)
        self.observations = {key for key in schema.fields if key[0] == "obs"} if LINKS.name in version.files else ()
        with _changing:
            old = self._arrays  # held, since unmapping them lets other threads in
            self._dictionaries: dict[Key, Dictionary | None] = {}
            slots, number = (identity.capacity or stop) * self._per_row, Table.version + hasattr(self, "_version")
            news: Any = version, schema, identity, files, slots, {}, number  # so that no thread gets in between
            self._version, self.schema, self.identity, self.files, self.slots, self._arrays, Table.version = news
            self.rows, self.first, self.stop = rows, first, stop
        del old

    def _map(self, key: Key, values: bool) -> Array:
        with _changing:
            version, fields, files, slots = self._version, self.schema.fields, self.files, self.slots
        if key not in files:
            raise KeyError(f"{self.path}: {show(key)} was removed or renamed after this view was taken")
        leaf = files[key]
        file = leaf.values if values and leaf.values else leaf.rows
        remote = version.files[file.name]
        return array_on(self.cache.map(remote), fields[key], values, file.whole_rows(remote.size) if values else slots)


#: The tables that are in memmapdict's own format, and so have an `identity` and a `capacity`.
AnyStore = Store | RemoteStore
