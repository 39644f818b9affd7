"""Parquet and Arrow files, end to end, as one table. Each is open only while a column of it is read."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from memmapdict.errors import FormatError
from memmapdict.formats import lookalikes
from memmapdict.formats.blobs import STEP, FileVersion, parsing
from memmapdict.formats.table_folder import is_parquet
from memmapdict.schema import Key
from memmapdict.system.memory_map import drop_pages
from memmapdict.tables.library import pa, pq
from memmapdict.tables.noted import range_index
from memmapdict.tables.table import Table, in_pieces, rows_at_once, size_of

#: Footers are kept up to this size in all, as they lie in the files. Others are parsed again for each column.
_MOST_FOOTER_BYTES = 1 << 23
_INTERRUPTED = "Was its writing or its copy interrupted?"


@contextlib.contextmanager
def open_parquet(path: str, footer: Any = None, advice: str = _INTERRUPTED) -> Iterator[Any]:
    """A Parquet file that is read a piece at a time. What goes wrong with it is a `FormatError`."""
    with parsing(path), pa.OSFile(path) as file:
        if file.read(4) == b"PAR1" and file.read_at(4, file.size() - 4) != b"PAR1":
            raise FormatError(f"{path} has no Parquet footer", advice=advice)
        yield pq.ParquetFile(file, metadata=footer, buffer_size=STEP // 16, pre_buffer=False)


class _Parquet:
    def __init__(self, file: FileVersion) -> None:
        self.file = file
        with open_parquet(file.path) as opened:
            self.schema, self.footer = opened.schema_arrow, opened.metadata
        self.rows = self.footer.num_rows

    def column(self, key: Key) -> Iterator[Any]:
        """Row group by row group, since each has its own dictionaries, and its own size of a row."""
        kind, depth = self.schema.field(key[0]).type, 1
        while depth < len(key) and pa.types.is_struct(kind) and kind.get_field_index(key[depth]) >= 0:
            kind, depth = kind.field(key[depth]).type, depth + 1
        name = ".".join(key[:depth])
        with self.file.open(), open_parquet(self.file.path, self.footer) as opened:
            paths = opened.reader.column_paths
            leaves = [at for at, path in enumerate(paths) if tuple(path[:depth]) == key[:depth]]
            for number in range(opened.num_row_groups):
                group = opened.metadata.row_group(number)
                size = sum(max(part.total_uncompressed_size, 8 * part.num_values) for part in map(group.column, leaves))
                if group.num_rows > 1 and re.search("string|binary", str(kind)):  # a page holds repeated text once
                    first = next(opened.iter_batches(1, [number], [name], False)).column(key[0])
                    size = max(size, size_of(first) * group.num_rows)
                for batch in opened.iter_batches(rows_at_once(group.num_rows, size), [number], [name], False):
                    yield batch.column(key[0])


class _Arrow:
    """In the file format, which Feather has too, or in that of a stream."""

    footer = None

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
        held = 0
        for file in files:
            self._parts.append(part := _part(file))
            if part.schema.equals(self._parts[0].schema, check_metadata=True):
                part.schema = self._parts[0].schema
            if part.footer and (held := held + part.footer.serialized_size) > _MOST_FOOTER_BYTES:
                part.footer = None
        self.lengths = [part.rows for part in self._parts]
        self.rows = sum(self.lengths)
        self._partitions = _typed(partitions)
        filled = [part for part in self._parts if part.rows] or self._parts[:1]  # writers guess the types of no rows
        self._indexes = {part.file.path: range_index(part.schema, part.rows) for part in filled}
        if not all(self._indexes.values()) or not self.rows:
            self._indexes = {}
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
            if key[0] not in part.schema.names:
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


def _part(file: FileVersion) -> _Parquet | _Arrow:
    try:
        if not file.size:
            raise FormatError(f"{file.path} is empty", advice=_INTERRUPTED)
        return _Parquet(file) if is_parquet(file.path) else _Arrow(file)
    except FormatError:
        lookalikes.refuse_pointer(file.path)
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
