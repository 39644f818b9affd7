"""The columns of pandas and Arrow, as arrays or lists. Neither library is imported."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from memmapdict.errors import SchemaError
from memmapdict.schema.keys import Key, show

_SERIES = {"pandas.Series", "pandas.Index", "pandas.ExtensionArray", "pyarrow.Array", "pyarrow.ChunkedArray"}
ARROW_TABLES = {"pyarrow.Table", "pyarrow.RecordBatch"}
ARROW_COLUMNS = "dict(zip(table.column_names, table.columns))"


def full_name(cls: type) -> str:
    """`library.Name`, by which a class is known without importing it."""
    return f"{str(cls.__module__).partition('.')[0]}.{cls.__name__}"


@functools.lru_cache(maxsize=256)
def lineage(cls: type) -> frozenset[str]:
    """The full names of a class and its bases."""
    return frozenset(map(full_name, cls.__mro__))


@functools.lru_cache(maxsize=256)
def is_series(cls: type) -> bool:
    return bool(lineage(cls) & _SERIES)


def items_of_series(series: Any, key: Key = ()) -> Any:
    """The items by position: an array of numbers, or else a list. A null is NaN among floats, and an error elsewhere.

    NumPy alone would make floats of integers that have a null among them.
    """
    arrow = not hasattr(series, "dtype")
    if nulls := _arrow_nulls(series) if arrow else _pandas_nulls(series):
        raise SchemaError(
            f"a leaf cannot hold nulls, and this column has {nulls:,}",
            place=show(key) if key else "",
            advice=f"Put a value in their place, with {'fill_null' if arrow else 'fillna'}().",
        )
    array = np.asarray(series)
    if array.dtype != object:
        return array
    text = "str" in str(series.type if arrow else series.dtype)
    return np.empty(0, str) if text and not len(array) else array.tolist()


def _pandas_nulls(series: Any) -> int:
    if hasattr(series.dtype, "pyarrow_dtype"):
        return _arrow_nulls(getattr(series, "array", series).__arrow_array__())
    return 0 if isinstance(series.dtype, np.dtype) or series.dtype.kind == "f" else int(series.isna().sum())


def _arrow_nulls(array: Any) -> int:
    """Those inside its lists too."""
    if hasattr(array, "chunks"):
        return sum(map(_arrow_nulls, array.chunks))
    if str(array.type) in ("halffloat", "float", "double"):
        return 0
    return array.null_count + (_arrow_nulls(array.flatten()) if hasattr(array.type, "value_field") else 0)
