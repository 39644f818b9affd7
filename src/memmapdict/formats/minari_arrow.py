"""Minari's Arrow and Parquet layouts: a folder for each episode, with a table that has a row for each observation."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from memmapdict.errors import FormatError, warn
from memmapdict.formats import minari_spaces
from memmapdict.formats.arrangement import listing
from memmapdict.formats.blobs import FileVersion, Scratch, parsing
from memmapdict.formats.derived_entries import of_items
from memmapdict.formats.entries import Box, Dense, Entry, Refused, as_shape, odd_dtype
from memmapdict.formats.episodes import Episode
from memmapdict.formats.minari_folder import METADATA, SCALARS, SPACES, Folder, decoded, image_shape
from memmapdict.kernels.types import Array, Shape
from memmapdict.schema import Field, Key
from memmapdict.schema.keys import natural, printable, show

try:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from memmapdict.tables.arrays import numbers_of, unnested
    from memmapdict.tables.arrow_types import innermost, is_number
except ImportError as error:
    raise ImportError("Minari's Arrow and Parquet layouts need pyarrow: pip install 'memmapdict[minari]'") from error

#: The columns that have a value for each step, and then a row of padding.
_PADDED = ("actions", *SCALARS.values())


def episodes_in(folder: Folder) -> Iterator[Episode]:
    if lacking := [attr for name, attr in SPACES.items() if name not in folder.spaces]:
        raise FormatError(f"{folder.path}/{METADATA} has no {lacking[0]}, and so the values have no shape")
    spaces = {
        key: leaf for name, space in folder.spaces.items() for key, _, leaf in minari_spaces.leaves(space, (name,))
    }
    column = functools.lru_cache(1)(functools.partial(_column, folder.layout))  # a leaf is read a part at a time
    for name in folder.episode_names("", {name for name in os.listdir(folder.path) if name.isdecimal()}):
        metadata, file = folder.json(f"{name}/{METADATA}"), folder.file(f"{name}/part-0.{folder.layout}")
        others = {other for other in os.listdir(f"{folder.path}/{name}") if not other.startswith((".", "_"))}
        if others := others - {METADATA, os.path.basename(file.path)}:
            names = listing([printable(other) for other in sorted(others, key=natural)])
            warn(f"{folder.path}/{name}: Minari does not write {names}, which is left out", UserWarning)
        with parsing(file.path):
            table = _Table(file, folder.layout, column)
            steps = metadata.get("total_steps")
            if type(steps) is not int or table.rows - steps not in (0, 1):
                raise FormatError(f"{file.path} has {table.rows:,} rows, and its {METADATA} says {steps!r:.40} steps")
            entries = {
                key: table.entry(key, field, steps if key[0] in _PADDED else table.rows, spaces.get(key))
                for key, field in _leaves(table.schema, ())
            }
        yield Episode(f"episode_{name}", entries, dict(_flat(metadata, "")))


def _flat(metadata: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """With names such as "options/goal", as the HDF5 layout has them."""
    for name, value in metadata.items():
        yield from _flat(value, f"{prefix}{name}/") if isinstance(value, dict) else [(prefix + name, value)]


def _leaves(fields: Any, prefix: Key) -> Iterator[tuple[Key, Any]]:
    for field in fields:
        key = (*prefix, field.name)
        yield from _leaves(field.type, key) if pa.types.is_struct(field.type) else [(key, field)]


def _column(layout: str, file: FileVersion, name: str) -> Any:
    data = pa.py_buffer(file.map())
    if layout == "arrow":
        column = pa.ipc.open_file(data).read_all()[name]
    else:
        column = pq.ParquetFile(pa.BufferReader(data)).read([name], use_threads=False)[name]
    column.validate(full=True)
    return column


class _Table:
    """One episode's file. It is not held open, since there may be thousands."""

    def __init__(self, file: FileVersion, layout: str, column: Callable[[FileVersion, str], Any]) -> None:
        self.file, self._column = file, column
        data = pa.py_buffer(file.map() if file.size else b"")
        try:
            if layout == "arrow":
                table = pa.ipc.open_file(data).read_all()
                self.schema, self.rows = table.schema, table.num_rows
            else:
                parquet = pq.ParquetFile(pa.BufferReader(data))
                self.schema, self.rows = parquet.schema_arrow, parquet.metadata.num_rows
        except pa.ArrowInvalid as error:
            raise EOFError(error) from None

    def entry(self, key: Key, field: Any, count: int, space: minari_spaces.Space | None) -> Entry:
        """The first `count` rows of a leaf."""
        kind, whole = field.type, slice(0, count)
        if key[0] not in (*SPACES, *_PADDED) and self._rows(key, whole).null_count:
            return Refused("has None among its values")
        if pa.types.is_binary(kind) and (shape := image_shape(space)):
            place = f"{self.file.path}: {show(key)}"
            return decoded(place, count, shape, lambda rows: self._values(key, rows).to_pylist())
        if pa.types.is_string(kind) or pa.types.is_binary(kind):
            text = Field("str" if pa.types.is_string(kind) else "bytes")
            return of_items((count,), text, lambda _: self._values(key, whole).to_pylist(), count)
        inner, sizes = innermost(kind)
        if not is_number(inner):
            return odd_dtype(str(inner))
        if None in sizes:  # infos that were Python's lists
            try:
                (sizes,) = np.unique(unnested(self._rows(key, whole), kind).shapes, axis=0).clip(0).tolist()
            except ValueError:
                return Refused("has lists of different lengths")
        return self._dense(key, count, _row_shape(field, as_shape(sizes), space), np.dtype(inner.to_pandas_dtype()))

    def _dense(self, key: Key, count: int, shape: Shape, dtype: np.dtype[Any]) -> Dense:
        def read(box: Box, _: Scratch) -> Array:
            with parsing(self.file.path):
                rows = self._values(key, box[0])
                return numbers_of(unnested(rows, rows.type).values).reshape(box[0].stop - box[0].start, *shape)[
                    :, *box[1:]
                ]

        return Dense((count, *shape), dtype.name, read, (), (1, *shape))

    def _rows(self, key: Key, rows: slice) -> Any:
        with parsing(self.file.path):
            values = self._column(self.file, key[0])[rows]
            for name in key[1:]:
                values = values.flatten()[values.type.get_field_index(name)]
            return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()

    def _values(self, key: Key, rows: slice) -> Any:
        if (values := self._rows(key, rows)).null_count:
            raise FormatError(f"{self.file.path}: {show(key)} has missing values")
        return values


def _row_shape(field: Any, stored: Shape, space: minari_spaces.Space | None) -> Shape:
    """Arrays are stored flat. The shape is in their space, or for infos in the field's metadata."""
    shape = space and minari_spaces.shape_of(space)
    if (noted := (field.metadata or {}).get(b"shape")) is not None:
        shape = as_shape([int(size) for size in noted.split(b",") if size])
    return shape if isinstance(shape, tuple) and math.prod(shape) == math.prod(stored) else stored
