"""A store's leaves that have a codec: their dictionaries, and the compressing and placing of new rows."""

from __future__ import annotations

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from memmapdict.batch.encoded import Encoded
from memmapdict.disk.compressor import Compressor
from memmapdict.disk.heap import Heap
from memmapdict.disk.leaves import LeafFiles
from memmapdict.disk.mapped_table import EAGER_LEAVES, MappedTable
from memmapdict.errors import FormatError
from memmapdict.kernels.types import Array
from memmapdict.schema import Key


class CodedTable(MappedTable):
    files: Mapping[Key, LeafFiles]
    #: That of a ring, whose values are heaps.
    capacity: int | None

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._compressors: dict[Key, Compressor] = {}
        self._heaps: dict[Key, Heap] = {}

    @abstractmethod
    def check_current(self) -> None: ...

    @abstractmethod
    def check_unsealed(self) -> None: ...

    @abstractmethod
    def accept_unclean_shutdown(self) -> None: ...

    def compressor(self, key: Key) -> Compressor:
        known = self._compressors  # not the new dict, should another thread change the keys meanwhile
        if (found := known.get(key)) is None:
            found = Compressor(self.path, self.files[key].dictionary, self.schema.fields[key], self.capacity)
            self.check_current()
            found = known.setdefault(key, found)
        return found

    def dictionary(self, key: Key, fresh: bool = False) -> Any:
        found = self._compressors.get(key) or self.compressor(key)
        if fresh and found.dictionary is None:
            self.check_current()
            found.look_for_dictionary()
        return found.dictionary

    def encode(self, keys: Sequence[Key], columns: Sequence[Any], count: int) -> list[Any]:
        encoded = list(columns)
        for at, key in enumerate(keys):
            if self.files[key].coded:
                encoded[at] = self.compressor(key).encode(columns[at], count, self._as_writer)
        return encoded

    def place(self, key: Key, rows: Encoded) -> Array:
        leaf = self.files[key]
        if self.capacity is None:
            starts = self.locked(leaf.append_values, self.path, rows)
        else:
            heap = self._heaps.get(key) or self._heaps.setdefault(key, Heap(self.path, leaf.values or leaf.rows))
            starts = heap.place(self, key, rows)
        return np.column_stack([starts, rows.sizes])

    def map_all(self) -> None:
        super().map_all()
        for key, leaf in self.files.items() if len(self.files) <= EAGER_LEAVES else ():
            if leaf.dictionary:
                with contextlib.suppress(FormatError):
                    self.compressor(key)

    def unmap(self) -> None:
        self._compressors = {}
        super().unmap()

    def _for_appender(self, keys: Sequence[Key], columns: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The `columns` and `packed` of `Appender.append`."""
        dense, packed = list(columns), []
        for at, rows in enumerate(columns):
            if type(rows) is Encoded and (heap := self._heaps.get(keys[at])):
                dense[at] = rows.entries
                packed.append((rows.entries, rows.values, heap.window))
        return dense, packed

    def _as_writer(self, work: Callable[..., None], *arguments: Any) -> None:
        def checked() -> None:
            self.check_unsealed()
            self.accept_unclean_shutdown()
            work(*arguments)

        self.locked(checked)
