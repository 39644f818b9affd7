"""Parquet and Arrow files, end to end, as one table. They are mapped, so none is held open."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from memmapdict.errors import FormatError
from memmapdict.formats import lookalikes
from memmapdict.formats.blobs import STEP, FileVersion, parsing
from memmapdict.formats.table_folder import is_parquet
from memmapdict.kernels.types import Array
from memmapdict.schema import Key
from memmapdict.system.memory_map import drop_pages
from memmapdict.tables.library import pa, pq
from memmapdict.tables.noted import range_indexes
from memmapdict.tables.table import PIECE_BYTES, Table, in_pieces, rows_at_once, size_of

#: Parsed footers are kept up to this size in all, as they lie in the files. Others are parsed again for each column.
_MOST_FOOTER_BYTES = 1 << 23
#: What the smallest counts for, since it holds a mapping.
_LEAST_FOOTER_BYTES = 1 << 12
_INTERRUPTED = "Was its writing or its copy interrupted?"


def open_parquet(path: str, file: Any, advice: str = _INTERRUPTED) -> Any:
    """A reader that takes a piece at a time from one of pyarrow's files."""
    if file.read_at(4, 0) == b"PAR1" and file.read_at(4, file.size() - 4) != b"PAR1":
        raise FormatError(f"{path} has no Parquet footer", advice=advice)
    return pq.ParquetFile(file, buffer_size=STEP // 16, pre_buffer=False)


class _Reader(NamedTuple):
    parquet: Any
    memory: Array
    #: By the key of a column or of a field in it, the numbers of the chunks that it has in each row group.
    chunks: dict[Key, list[int]]


class _Parquet:
    def __init__(self, file: FileVersion, room: int) -> None:
        """It keeps its reader if the footer fits into `room`. `held` is how much of that it takes."""
        self.file = file
        with parsing(file.path):
            reader = self._open()
            self.schema, footer = reader.parquet.schema_arrow, reader.parquet.metadata
        self.rows, size = footer.num_rows, max(footer.serialized_size, _LEAST_FOOTER_BYTES)
        self.held = size if size <= room or room == _MOST_FOOTER_BYTES else 0
        #: A reader has one batch size, and so serves one column at a time.
        self._idle = [reader] if self.held else []

    def column(self, key: Key) -> Iterator[Any]:
        kind, depth = self.schema.field(key[0]).type, 1
        while depth < len(key) and pa.types.is_struct(kind) and kind.get_field_index(key[depth]) >= 0:
            kind, depth = kind.field(key[depth]).type, depth + 1
        self.file.check_in_place()
        with parsing(self.file.path):
            reader = self._idle.pop() if self._idle else self._open()
            try:
                for batch in _batches(reader, key[:depth], bool(re.search("string|binary", str(kind)))):
                    drop_pages(reader.memory)
                    yield batch.column(key[0])
            finally:
                self._idle = [reader] if self.held else []

    def _open(self) -> _Reader:
        memory, chunks = self.file.map(), collections.defaultdict(list)
        parquet = open_parquet(self.file.path, pa.BufferReader(pa.py_buffer(memory)))
        for number, path in enumerate(parquet.reader.column_paths):
            for depth in range(len(path)):
                chunks[tuple(path[: depth + 1])].append(number)
        return _Reader(parquet, memory, chunks)


def _batches(reader: _Reader, key: Key, has_text: bool) -> Iterator[Any]:
    """Row group by row group, since each has its own dictionaries, and its own size of a row."""
    parquet, names = reader.parquet, [".".join(key)]
    for number in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(number)
        chunks = map(group.column, reader.chunks[key])
        size = sum(max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in chunks)
        if has_text and size * group.num_rows > PIECE_BYTES:  # a page holds a text once, however many rows have it
            size = max(size, size_of(next(parquet.iter_batches(1, [number], names, False))) * group.num_rows)
        yield from parquet.iter_batches(rows_at_once(group.num_rows, size), [number], names, False)


class _Arrow:
    """In the file format, which Feather has too, or in that of a stream."""

    held = 0

    def __init__(self, file: FileVersion) -> None:
        self.file = file
        with parsing(file.path):
            self.schema = self._opened(file.map(), []).schema
            self.rows = sum(len(batch) for batch in self._batches([0][: len(self.schema)]))

    def column(self, key: Key) -> Iterator[Any]:
        with parsing(self.file.path):
            for batch in self._batches([self.schema.get_field_index(key[0])]):
                batch.validate()
                yield from in_pieces(batch.column(0))

    def _batches(self, fields: list[int]) -> Iterator[Any]:
        reader = self._opened(memory := self.file.map(), fields)
        is_stream = isinstance(reader, pa.RecordBatchReader)
        for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
            yield batch
            drop_pages(memory)

    def _opened(self, memory: Any, fields: list[int]) -> Any:
        data, options = pa.py_buffer(memory), pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        if bytes(memory[:4]) == b"FEA1":
            advice = "To make a store of it: md.save(store_path, pyarrow.feather.read_table(path))"
            raise FormatError(f"{self.file.path} is in version 1 of Feather", advice=advice)
        if bytes(memory[:6]) != b"ARROW1":
            return pa.ipc.open_stream(data, options=options)
        if len(memory) < 16 or bytes(memory[-6:]) != b"ARROW1":
            raise FormatError(f"{self.file.path} has no Arrow footer", advice=_INTERRUPTED)
        return pa.ipc.open_file(data, options=options)


class FileTable(Table):
    """`partitions` has, by path, the text of the columns that have one value in a file and are not in it."""

    def __init__(self, files: Sequence[FileVersion], partitions: Mapping[str, Mapping[str, str | None]]) -> None:
        self._parts: list[_Parquet | _Arrow] = []
        room = _MOST_FOOTER_BYTES
        for file in files:
            self._parts.append(part := _part(file, room))
            if part.schema.equals(self._parts[0].schema, check_metadata=True):
                part.schema = self._parts[0].schema
            room -= part.held
        self.lengths = [part.rows for part in self._parts]
        self.rows = sum(self.lengths)
        self._partitions = _typed(partitions)
        filled = [part for part in self._parts if part.rows] or self._parts[:1]  # writers guess the types of no rows
        indexes = range_indexes([(part.schema, part.rows) for part in filled])
        self._indexes = {part.file.path: index for part, index in zip(filled, indexes, strict=True) if self.rows}
        super().__init__({part.file.path: self._whole_schema(part) for part in filled})

    def _whole_schema(self, part: _Parquet | _Arrow) -> Any:
        schema, index = part.schema, self._indexes.get(part.file.path)
        added = {name: value.type for name, value in self._partitions[part.file.path].items()}
        for name, kind in (added | ({index[0]: pa.int64()} if index else {})).items():
            schema = schema if name in schema.names else schema.append(pa.field(name, kind))
        return schema

    def _column(self, key: Key) -> Iterator[Any]:
        for part in (part for part in self._parts if part.rows):
            done, path = 0, part.file.path
            if part.schema.get_field_index(key[0]) < 0:
                yield from self._absent(path, key[0], part.rows)
                continue
            for array in part.column(key):
                with parsing(path):
                    array.validate(full=True)
                done += len(array)
                yield array
            if done != part.rows:
                raise FormatError(f"{path} is damaged: {key[0]!r} has {done:,} of its {part.rows:,} rows")

    def _absent(self, path: str, name: str, rows: int) -> Iterator[Any]:
        step, value = rows_at_once(1, 256), self._partitions[path].get(name)
        for start in range(0, rows, step):
            if value is not None:
                yield pa.repeat(value, min(step, rows - start))
            elif index := self._indexes[path]:
                numbers = index[1][start : start + step]
                yield pa.array(np.arange(numbers.start, numbers.stop, numbers.step))


def _part(file: FileVersion, room: int) -> _Parquet | _Arrow:
    try:
        if not file.size:
            raise FormatError(f"{file.path} is empty", advice=_INTERRUPTED)
        return _Parquet(file, room) if is_parquet(file.path) else _Arrow(file)
    except FormatError:
        lookalikes.refuse_stand_in(file.path)
        raise


def _typed(partitions: Mapping[str, Mapping[str, str | None]]) -> dict[str, dict[str, Any]]:
    """As Arrow's scalars. A column is of ints if all its values are written as ints are, which `007` is not."""
    texts = {
        name
        for values in partitions.values()
        for name, value in values.items()
        if value is not None and not re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value)
    }
    return {
        path: {
            name: pa.scalar(value, pa.string()) if name in texts else pa.scalar(value and int(value), pa.int64())
            for name, value in values.items()
        }
        for path, values in partitions.items()
    }
