"""NumPy's datetime64 and timedelta64, which Zarr has, as the ints of a leaf and their meaning in attrs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from memmapdict.errors import warn
from memmapdict.formats.derived_entries import computed
from memmapdict.formats.entries import Contents, Dense
from memmapdict.formats.entry_copier import EntryCopier
from memmapdict.schema import Field, Key
from memmapdict.schema.keys import show
from memmapdict.schema.meaning import IS_NULL, meaning_of

_UNITS = ("s", "ms", "us", "ns")
#: For each type of a meaning, NumPy's kind and the units that it may have.
_TYPES = {"timestamp": ("M", _UNITS), "duration": ("m", _UNITS), "date": ("M", ("D", "ms"))}
#: What units that tables do not have are converted to. A month is no fixed duration.
_COARSE = {"M": {**dict.fromkeys("YMWD", "D"), **dict.fromkeys("hm", "s")}, "m": dict.fromkeys("WDhm", "s")}
NOT_A_TIME = np.iinfo(np.int64).min


def dtype_for(field: Field, meaning: Mapping[str, Any]) -> np.dtype[Any] | None:
    kind, units = _TYPES.get(str(meaning.get("type")), ("", ()))
    suits = field.dtype in ("int32", "int64") and not field.varying_dims and meaning.get("unit") in units
    return np.dtype(f"{kind}8[{meaning['unit']}]") if suits else None


def usual_dtype(dtype: np.dtype[Any]) -> np.dtype[Any] | None:
    """The same times in a unit that a meaning can have, if there is one."""
    unit, _ = np.datetime_data(dtype)
    usual = unit if unit in _UNITS else _COARSE[dtype.kind].get(unit)
    return np.dtype(f"{dtype.kind}8[{usual}]") if usual else None


def add_times(contents: Contents, times: Mapping[Key, np.dtype[Any]]) -> None:
    """Give their meaning to entries that hold the ints of these dtypes, and put 0 and a mask in place of NaT."""
    masked = []
    for key, dtype in times.items():
        ints, own = contents.entries[key], meaning_of(contents.attrs, key)
        if not isinstance(ints, Dense):
            continue
        if dtype_for(Field("int64"), own) != dtype:
            unit, _ = np.datetime_data(dtype)
            kind = "duration" if dtype.kind == "m" else "date" if unit == "D" else "timestamp"
            contents.add_attributes(key, {**own, "type": kind, "unit": unit})
        mask = computed(ints, lambda values: np.asarray(values == NOT_A_TIME), "bool", "is computed")
        contents.entries[key] = computed(ints, lambda values: values * (values != NOT_A_TIME), "int64", "is computed")
        tiles = EntryCopier(contents.path, None).tiles(mask)
        if (IS_NULL, *key) not in contents.entries and any(block.any() for _, block in tiles):
            contents.add((IS_NULL, *key), mask)
            masked.append(show(key))
    if masked:
        warn(f"{contents.path}: NaT in {', '.join(masked)} is read as 0, and marked in {IS_NULL!r}", UserWarning)
