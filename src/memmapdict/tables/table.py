"""A table that is read a column at a time, wherever it lies; and one that is in memory."""

from __future__ import annotations

import copy
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from memmapdict.kernels.types import Array
from memmapdict.schema import Key
from memmapdict.schema.keys import printable
from memmapdict.tables.arrow_types import Hints, part_of, plain_type
from memmapdict.tables.library import pa
from memmapdict.tables.noted import UNNAMED, feature_hints, index_names, range_indexes

#: About how much of a column is converted at a time. As Python's objects it may take ten times that.
PIECE_BYTES = 1 << 23
#: Smaller chunks are joined, since each takes a few calls.
_SMALL_CHUNK_BYTES = 1 << 16


class Unfit(NamedTuple):
    """A column that cannot be stored. `why` follows its key in a sentence."""

    why: str
    advice: str = "Convert that column, or drop it."


class Table(ABC):
    """Its parts, such as files, may differ in their types as long as one type holds them all."""

    rows: int
    #: Reads the file that an image's path names, where that may be done.
    read_path: Callable[[str], bytes] | None = None

    def __init__(self, schemas: Mapping[str, Any]) -> None:
        """`schemas` has those of the parts, by the names that messages call them."""
        #: That of the first part, for its metadata.
        self.schema = next(iter(schemas.values()))
        #: The plain type of each column.
        self.types: dict[str, Any] = {}
        self.hints: Hints = {}
        self.unfit: dict[Key, Unfit] = {}
        index = index_names(self.schema)
        #: What the parts call the columns of a DataFrame's index.
        self._stored = {own: name for name, own in index.items()}
        for part, schema in schemas.items():
            if schema is self.schema or not schema.equals(self.schema, check_metadata=True):
                self._add(part, schema, index)
        for part, schema in schemas.items():
            for name in self.types.keys() - {index.get(name, name) for name in schema.names}:
                self.unfit.setdefault((name,), Unfit(f"is not in {part}", "Convert the files that are alike together."))
        self.types = dict.fromkeys(self._stored) | self.types
        if self._stored == {"index": UNNAMED} and self._counts_rows(("index",)):
            del self.types["index"]

    def type_at(self, key: Key) -> Any:
        kind = self.types[key[0]]
        for name in key[1:]:
            kind = kind.field(name).type
        return kind

    def arrays(self, key: Key) -> Iterator[Any]:
        """The rows of a column, or of a field of its structs, in pieces of bounded size. Their types may differ."""
        for array in self._column((self._stored.get(key[0], key[0]), *key[1:])):
            for depth in range(1, len(key)):
                array = part_of(array, self.type_at(key[:depth]), key[depth])
            yield array

    @abstractmethod
    def _column(self, key: Key) -> Iterator[Any]:
        """The column `key[0]`. Of its structs, only what lies at `key` has to be there."""

    def _counts_rows(self, key: Key) -> bool:
        if key in self.unfit or key in self.hints or not pa.types.is_integer(self.type_at(key)):
            return False
        done = 0
        return all(np.array_equal(array, np.arange(done, done := done + len(array))) for array in self.arrays(key))

    def _add(self, part: str, schema: Any, renamed: Mapping[str, str]) -> None:
        hints = feature_hints(schema)
        for field in schema:
            key = (renamed.get(field.name, field.name),)
            kind = plain_type(field, key, hints)
            if len(schema.get_all_field_indices(field.name)) > 1:
                self.unfit[key] = Unfit("is the name of several columns", "Rename them.")
            known = self.types.setdefault(key[0], kind)
            try:
                self.types[key[0]] = _common(known, kind)
            except (pa.ArrowInvalid, pa.ArrowTypeError):
                types = [printable(str(one)[:80]) for one in (kind, known)]
                self.unfit.setdefault(key, Unfit(f"is {types[0]} in {part}, and {types[1]} before it"))
        for place, hint in hints.items():
            if self.hints.setdefault(place, hint) != hint:
                what = "class names" if "classes" in hint else "metadata"
                self.unfit.setdefault(place[:1], Unfit(f"has other {what} in {part} than before it"))


def _common(known: Any, kind: Any) -> Any:
    if known == kind:
        return known
    pair = [known, kind]
    if pa.types.is_dictionary(known) != pa.types.is_dictionary(kind) and pa.null() not in pair:
        pair = [one.value_type if pa.types.is_dictionary(one) else one for one in pair]
    return pa.unify_schemas([pa.schema([("", one)]) for one in pair], promote_options="permissive")[0].type


def rows_at_once(rows: int, nbytes: int) -> int:
    """How many rows make a piece, if so many have that size. None counts for less than its offset would."""
    return max(PIECE_BYTES * rows // max(nbytes, 8 * rows, 1), 1)


def size_of(array: Any) -> int:
    try:
        return int(array.nbytes)
    except pa.ArrowTypeError:  # a view type
        return int(array.get_total_buffer_size())


def in_pieces(array: Any) -> Iterator[Any]:
    step = rows_at_once(len(array), size_of(array))
    return (array.slice(start, step) for start in range(0, len(array), step))


class MemoryTable(Table):
    """The rows of one of pyarrow's tables, or those at some `indices`. Its memory may be a mapping."""

    def __init__(self, table: Any, indices: Array | None = None) -> None:
        if index := range_indexes([(table.schema, table.num_rows)])[0]:
            name, numbers = index
            table = table.append_column(name, pa.array(np.arange(numbers.start, numbers.stop, numbers.step)))
        self._table, self._indices = table, indices
        self.rows = table.num_rows if indices is None else len(indices)
        #: By column, for `indices`: where each chunk stops, and the rows of a piece.
        self._chunks: dict[str, tuple[Array, int]] = {}
        super().__init__({"the table": table.schema})

    def between(self, start: int, stop: int) -> Self:
        part = copy.copy(self)
        part.rows = stop - start
        if self._indices is None:
            part._table = self._table.slice(start, stop - start)
        else:
            part._indices = self._indices[start:stop]
        return part

    def _column(self, key: Key) -> Iterator[Any]:
        column = self._table[key[0]]
        if self._indices is not None:
            if key[0] not in self._chunks:
                stops = np.cumsum([len(chunk) for chunk in column.iterchunks()])
                self._chunks[key[0]] = stops, rows_at_once(len(column), size_of(column))
            stops, step = self._chunks[key[0]]
            for start in range(0, self.rows, step):
                yield _taken(column, stops, self._indices[start : start + step])
        elif size_of(column) < _SMALL_CHUNK_BYTES * column.num_chunks and "dictionary" not in str(column.type):
            yield from (pa.concat_arrays(piece.chunks) for piece in in_pieces(column))
        else:
            for chunk in column.iterchunks():
                yield from in_pieces(chunk)


def _taken(column: Any, stops: Array, indices: Array) -> Any:
    """Chunk by chunk, since Arrow's own `take` first joins them all."""
    order = indices.argsort()
    rising = indices[order]
    cuts, parts = np.searchsorted(rising, [0, *stops]), []
    for number, (start, stop) in enumerate(itertools.pairwise(cuts.tolist())):
        if start < stop:
            chunk = column.chunk(number)
            parts.append(chunk.take(rising[start:stop] - (stops[number] - len(chunk))))
    return pa.concat_arrays(parts).take(order.argsort())
