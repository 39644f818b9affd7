"""The row map of leaves with a codec. Their bytes are copied as any spans are, and are then decoded into the batch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from memmapdict import kernels
from memmapdict.batch.casts import to_numpy
from memmapdict.batch.encoded import Encoded
from memmapdict.batch.ragged import Layout, Ragged
from memmapdict.compression.coders import coder_of
from memmapdict.compression.rows import SIZES, BadRow, Decoding
from memmapdict.engine.addresses import EVERY, as_rows
from memmapdict.engine.row_map import RowMap
from memmapdict.engine.source import Source
from memmapdict.engine.storage import Placed, Spans
from memmapdict.errors import FormatError
from memmapdict.kernels import pool
from memmapdict.kernels.types import INT64, Array
from memmapdict.schema import Field, Key
from memmapdict.schema.keys import show

T = TypeVar("T")
#: Entries that ask for more bytes than this are compared with their rows' headers before the memory is allocated.
_SUSPICIOUS_BYTES = 1 << 25


class Decodings:
    """What is left to do for a batch once its bytes are copied. It is done at once, so that leaves can share rows."""

    __slots__ = ("by_encoding", "origins")

    def __init__(self) -> None:
        self.by_encoding: dict[Any, list[Decoding]] = {}
        #: For each decoding, by its id: itself, and the row map, the leaf and the slots that it came from.
        self.origins: dict[int, tuple[Decoding, CodedRowMap, int, Array]] = {}


def decoded(copy: Callable[..., T], *arguments: Any) -> T:
    """What `copy(later, *arguments)` returns, once the `Decodings` that it has added to `later` are done."""
    while True:
        later = Decodings()
        try:
            result = copy(later, *arguments)
            for (name, _), decodings in later.by_encoding.items():
                coder_of(name).decode(decodings)
            return result
        except BadRow as bad:
            _, row_map, leaf, slots = later.origins[id(bad.decoding)]
            row_map.raise_unless_outdated(leaf, slots, bad)


class CodedRowMap(RowMap):
    """Some of the leaves have a codec, which is the same in all segments."""

    coded = True

    def __init__(self, source: Source, fields: Mapping[Key, Field]) -> None:
        super().__init__(source, fields)
        self._coded = {leaf: field for leaf, field in enumerate(self.fields) if field.codec}

    def gather(
        self, slots: Array, outs: Sequence[Any] | None = None, tensors: bool = False, decode: bool = True
    ) -> list[Any]:
        return decoded(self.copy, slots, outs) if decode else super().gather(slots, outs, tensors, False)

    def copy(
        self, later: Decodings, slots: Array, outs: Sequence[Any] | None, places: Array | None = None
    ) -> list[Any]:
        """`gather`, but for what it adds to `later`. With `places`, the rows go at those bytes of their `outs`."""
        direct = outs and [None if leaf in self._coded else out for leaf, out in enumerate(outs)]
        columns = self._gather(slots, direct, False, True)
        for leaf, field in self._coded.items():
            rows = columns[leaf]
            if field.varying_dims:
                columns[leaf] = self._empty_rows(later, leaf, slots, rows)
                out = columns[leaf].values
            elif not outs or outs[leaf] is None:
                out = columns[leaf] = pool.empty(slots.shape + field.shape, field.numpy)
            else:
                columns[leaf], out = outs[leaf], to_numpy(outs[leaf], self.keys[leaf])
            decoding = self._decoding(later, leaf, slots, rows, out, places)
            later.by_encoding.setdefault(field._encoding, []).append(decoding)
        return columns

    def encoded(self, slots: Array) -> Encoded:
        """The rows of the first leaf as they are stored, checked."""

        def copy(later: Decodings) -> Encoded:
            rows = self._gather(slots, None, False, True)[0]
            self._check(self._decoding(later, 0, slots, rows))
            return rows

        return decoded(copy)

    def locate(self, rows: Any) -> None:
        return None

    def scatter(self, slots: Array, columns: Sequence[Any]) -> None:
        write: Callable[[], None] = functools.partial(super().scatter, slots, columns)
        if self.source.evicts_rows and type(columns[next(iter(self._coded))]) is not Placed:
            # In a ring, values that no entry points to are free to whoever next has the lock.
            rings = {
                table.file_id: table for segment, _, _ in self._split(slots) if (table := segment.table).evicts_rows
            }
            for name in sorted(rings, key=str):
                write = functools.partial(rings[name].locked, write)
        write()

    def raise_unless_outdated(self, leaf: int, slots: Array, bad: BadRow) -> None:
        """A row that could not be decoded is damaged, unless it was being rewritten or has a dictionary that is new."""
        slot, used = slots.ravel()[bad.row :][:1], bad.decoding.dictionary
        if (self.gather(slot, decode=False)[leaf][0] != bad.decoding.entries[bad.row]).any():
            return
        ((segment, _, own),) = self._split(slot)
        table, key = segment.table, segment.key(self.keys[leaf])
        if table.dictionary(key, True) is (used[bad.row] if isinstance(used, list) else used):
            problem = f"{table.name_row(int(own[0]))} of {show(key)} is damaged: {bad.problem}"
            raise FormatError(problem, place=table.path, advice="md.verify lists all such rows.") from None

    def _decoding(
        self, later: Decodings, leaf: int, slots: Array, rows: Encoded, out: Any = None, places: Array | None = None
    ) -> Decoding:
        addresses, key = self.addresses or self._new_addresses(), self.keys[leaf]
        segments = addresses.segments
        if addresses.lone_table:
            dictionary = segments[0].table.dictionary(segments[0].key(key))
        else:
            owners = addresses.runs.find(slots.ravel())[0].tolist()
            found = {at: segments[at].table.dictionary(segments[at].key(key)) for at in set(owners)}
            dictionary = list(map(found.__getitem__, owners)) if any(found.values()) else None
        decoding = Decoding(self.fields[leaf], rows.values, rows.entries, out, places, dictionary)
        later.origins[id(decoding)] = decoding, self, leaf, slots
        return decoding

    def _empty_rows(self, later: Decodings, leaf: int, slots: Array, rows: Encoded) -> Ragged:
        """Memory for the rows of a variable leaf."""
        field, sizes = self.fields[leaf], rows.entries[:, SIZES:].copy()
        try:
            layout = Layout(*kernels.lay_out(sizes, False, field.fixed_items, field._itemsize))
        except OverflowError:
            self._check(self._decoding(later, leaf, slots, rows))
            raise
        if layout.nbytes > _SUSPICIOUS_BYTES:
            self._check(self._decoding(later, leaf, slots, rows))
        column = Ragged(field, pool.empty((layout.nbytes // field._itemsize,), field.numpy), sizes)
        column.layout = layout
        return column

    def _check(self, decoding: Decoding) -> None:
        coder_of(decoding.field.codec.name).check(decoding)  # type: ignore[union-attr]

    def _entries(self, leaf: int, storage: Spans, slots: Array, column: Any) -> Array:
        if leaf not in self._coded:
            return super()._entries(leaf, storage, slots, column)
        if type(column) is Placed:
            return column.entries
        # One call for each file, however often it was joined: until the entries are written, a ring's new values are
        # free to the next call.
        files: dict[object, tuple[Any, ...]] = {}
        which: Any
        for segment, which, _ in self._split(slots):
            key = segment.key(self.keys[leaf])
            files.setdefault((segment.table.file_id, key), (segment.table, key, []))[2].append(which)
        entries = np.empty((slots.size, *storage.slot_shape), INT64)
        for table, key, parts in files.values() if slots.size else ():
            which = EVERY if len(files) == 1 else np.concatenate(parts)
            part = column if which is EVERY else some_rows(self.fields[leaf], column, slots.size, which)
            entries[which] = table.place(key, table.encode([key], [part], len(entries[which]))[0])
        return entries


def some_rows(field: Field, column: Any, count: int, which: Array) -> Any:
    """Of a column of `count` rows, those at these positions; or, if it has just the one that they all get, that."""
    if isinstance(column, Ragged):
        return column.take(which) if len(column) == count else column
    one = as_rows(column, 1).size == field.fixed_items * field._itemsize
    return column if one else as_rows(column, count)[which]
