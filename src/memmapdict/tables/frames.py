"""A pandas DataFrame as a table."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping
from datetime import date, datetime, time, timedelta
from typing import Any

import numpy as np

from memmapdict.batch.casts import is_tensor, to_numpy
from memmapdict.errors import SchemaError
from memmapdict.schema import Key
from memmapdict.schema.keys import nest, show
from memmapdict.tables.arrow_types import is_list
from memmapdict.tables.library import pa
from memmapdict.tables.noted import unnamed_level
from memmapdict.tables.table import MemoryTable, Unfit

#: Objects that may share a column, each before any that it is a subclass of.
_KINDS: dict[str, Any] = {one.__name__: one for one in (datetime, date, time, timedelta, str)}
_KINDS["bytes"] = bytes | bytearray | memoryview


def table_of_frame(frame: Any) -> MemoryTable:
    """The levels of a column's name are its key. The index comes first, unless it only counts the rows."""
    columns: dict[Key, Any] = {}
    unfit: dict[Key, Unfit] = {}
    for key, series in _named_series(frame).items():
        try:
            columns[key] = _array(series)
        except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
            columns[key] = pa.nulls(len(frame))
            why = f"has the dtype {series.dtype}, and no one type of Arrow holds its values ({str(error)[:120]})"
            unfit[key] = Unfit(why, "Convert that column, as with astype(str) or map(json.dumps), or drop it.")
    table = MemoryTable(pa.table({name: _grouped(node) for name, node in nest(columns.items()).items()}))
    table.unfit |= unfit
    return table


def _named_series(frame: Any) -> dict[Key, Any]:
    named, index = [(_key(name), series) for name, series in frame.items()], frame.index
    is_count = index.names == [None] and index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index)))
    found: dict[Key, Any] = {}
    for level, name in enumerate(() if is_count else index.names):
        key = _key(name) if name is not None else (unnamed_level(level, index.nlevels),)
        values = index.get_level_values(level).to_series()
        if not any(other == key and series.array.equals(values.array) for other, series in named):
            named.insert(len(found), (key, values))
            found[key] = None
    groups = {key[:depth] for key, _ in named for depth in range(1, len(key))}
    found = {}
    for key, series in named:
        if key in found or key in groups:
            advice = "Rename one. To leave the index out, pass frame.reset_index(drop=True)."
            raise SchemaError(f"the DataFrame has {show(key)} twice among its columns and its index", advice=advice)
        found[key] = series
    return found


def _key(name: Any) -> Key:
    """pandas fills the levels that a column lacks with empty text."""
    return tuple(str(part) for part in name if part != "") or ("",) if isinstance(name, tuple) else (str(name),)


def _array(series: Any) -> Any:
    """Among NumPy's floats, and inside a row, NaN is a number and no null."""
    if series.dtype.name == "category":
        _array(series.cat.categories.to_series())  # which checks them
    if not isinstance(series.dtype, np.dtype) or series.dtype.kind in "mM":
        return pa.array(series)
    values = series.to_numpy()
    if values.dtype != object:
        return pa.array(values.astype(values.dtype.newbyteorder("="), copy=False))
    nulls = series.isna().to_numpy()
    first = next(iter(values[~nulls][:1]), None)
    if is_tensor(first) or getattr(first, "ndim", 0) > 1:
        return _nested([to_numpy(row, ()) for row in values[~nulls]], nulls)
    array = pa.array(values, mask=nulls)
    _check_unchanged(values[~nulls], array.type)
    return array


def _check_unchanged(values: Iterable[Any], kind: Any) -> None:
    """Arrow takes text for bytes, and fits ints, dates and times to the first time. Other types need no look."""
    if not re.search("binary|date|time|duration", str(kind)):
        return
    values = [value for value in values if value is not None]
    if pa.types.is_struct(kind):
        for part in kind:
            _check_unchanged((row.get(part.name) for row in values), part.type)
    elif is_list(kind):
        rows = (row for row in values if not isinstance(row, np.ndarray) or row.dtype == object)
        _check_unchanged(itertools.chain.from_iterable(rows), kind.value_type)
    else:
        _check_scalars(values, kind)


def _check_scalars(values: list[Any], kind: Any) -> None:
    types = set(map(type, values))
    names = {next((name for name, base in _KINDS.items() if issubclass(one, base)), one.__name__) for one in types}
    if len(names) > 1:
        raise TypeError(f"it mixes {' and '.join(sorted(names))}")
    is_naive = getattr(kind, "tz", None) is None
    if names & {"datetime", "time"} and {value.tzinfo is None for value in values} != {is_naive}:
        raise TypeError("some would lose or gain a time zone")
    for name in ("nanosecond", "nanoseconds"):
        if any(hasattr(one, name) for one in types) and any(getattr(value, name, 0) for value in values):
            raise TypeError("they would lose their nanoseconds, which infer_objects() keeps")


def _nested(rows: list[Any], nulls: Any) -> Any:
    """Arrays of several dims, which Arrow does not take, as lists of lists."""
    shapes = np.array([row.shape for row in rows], np.int64).reshape(len(rows), -1)
    array = pa.array(np.concatenate([row.ravel() for row in rows]))
    if pa.types.is_floating(array.type):
        for row in (row for row in rows if row.dtype.kind in "iu"):
            pa.array(row.ravel()).cast(pa.float64())  # which raises rather than round
    for dim in reversed(range(shapes.shape[1])):
        lengths = np.repeat(shapes[:, dim], shapes[:, :dim].prod(axis=1))
        array = pa.LargeListArray.from_arrays(np.append(0, lengths.cumsum()), array)
    return array.take(pa.array((~nulls).cumsum() - 1, mask=nulls)) if nulls.any() else array


def _grouped(node: Any) -> Any:
    if not isinstance(node, Mapping):
        return node
    parts = [_grouped(inner) for inner in node.values()]
    return pa.StructArray.from_arrays([getattr(one, "combine_chunks", lambda one=one: one)() for one in parts], node)
