"""Tables whose leaves are mapped when first touched, and the cap on how many mappings they keep between them."""

from __future__ import annotations

import weakref
from abc import abstractmethod
from typing import Any, ClassVar, SupportsIndex

from memmapdict import system
from memmapdict.engine.source import Table
from memmapdict.engine.storage import storage_of
from memmapdict.errors import FormatError
from memmapdict.kernels.types import Array
from memmapdict.schema.keys import Key
from memmapdict.system import memory_map, pread

#: A table opened on its own maps this many leaves at once, so that it keeps reading them if its files are replaced.
EAGER_LEAVES = 1024


class MappedTable(Table):
    """A table on files. When the tables of the process have 3/4 of the mappings it may have, the oldest let go."""

    #: Each table that has mappings, oldest first, by id; and how many mappings were made since the last count.
    _holders: ClassVar[dict[int, weakref.ref[MappedTable]]] = {}
    _count: ClassVar[int] = 0

    def __init__(self, path: str) -> None:
        self.path = path
        self._arrays: dict[tuple[Key, bool], Array] = {}

    @abstractmethod
    def _map(self, key: Key, values: bool) -> Array:
        """What `array` or `values` is to return. Raises if the file is no longer the one that was opened."""

    def array(self, key: Key) -> Array:
        return self._mapped(key, False)

    def values(self, key: Key) -> Array:
        return self._mapped(key, True)

    def map_all(self) -> None:
        if len(self.schema.fields) <= EAGER_LEAVES:
            for key, field in self.schema.fields.items():
                self.array(key)
                if "values" in storage_of(field).files:
                    self.values(key)

    def refresh_values(self, key: Key) -> Array:
        values = self._mapped(key, True, anew=True)
        self.invalidate_plans()
        return values

    def check_files(self) -> None:
        """Raise if another program has replaced a mapped file, which loses writes."""
        if path := self._displaced():
            raise FormatError(
                f"{path} was replaced or removed while the store was open for writing, so what this handle wrote to "
                "it may be lost. Open the store again."
            )

    def push_pages(self) -> None:
        """What must come before the files are synced by name."""
        self.check_files()
        memory_map.push_pages(*self._arrays.copy().values())

    def use_pread(self) -> None:
        self.copy_spans = pread.copy_spans

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return (*self.__reduce__()[:2], {"pread": True} if self.copy_spans else None)

    def __setstate__(self, state: dict[str, bool]) -> None:
        if any(state.values()):  # see _old_pickles.py
            self.use_pread()

    def release(self) -> None:
        for array in list(self._arrays.values()):
            memory_map.drop_pages(array)

    def unmap(self) -> None:
        self._arrays = {}
        self._holders.pop(id(self), None)
        self.invalidate_plans()

    def _displaced(self) -> str | None:
        """The path of a mapped file that is no longer there, if there is one."""
        mappings = filter(None, map(memory_map.MemoryMap.of_array, list(self._arrays.values())))
        return next((mapping.path for mapping in mappings if not mapping.is_in_place()), None)

    def _mapped(self, key: Key, values: bool, anew: bool = False) -> Array:
        array = self._arrays.get((key, values))
        if array is None or anew:
            self._count_mapping()
            arrays = self._arrays  # not the new dict, should another thread unmap meanwhile
            array = arrays[key, values] = self._map(key, values)
        return array

    def _count_mapping(self) -> None:
        MappedTable._count += 1
        if MappedTable._count > system.most_mappings() * 3 // 4:  # the rest is for one call's arrays, and others
            MappedTable._count = _evict(self._holders, system.most_mappings() * 5 // 8)
        if id(self) not in self._holders:
            holders, number = self._holders, id(self)
            holders[number] = weakref.ref(self, lambda _: holders.pop(number, None))


def _evict(holders: dict[int, weakref.ref[MappedTable]], most: int) -> int:
    """Unmap the oldest tables until at most `most` mappings are kept, and return how many are."""
    tables = [table for reference in list(holders.values()) if (table := reference())]
    kept = sum(len(table._arrays) + 1 for table in tables)
    for table in tables:
        if kept <= most:
            break
        kept -= len(table._arrays) + 1
        table.unmap()
    return kept
