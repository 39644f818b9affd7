"""The rows of a `json` leaf: Python values to compact UTF-8 JSON, and back. `None` is a row of no bytes."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from memmapdict.batch.casts import is_tensor, to_numpy
from memmapdict.errors import SchemaError
from memmapdict.schema.infer import JSON_SCALARS
from memmapdict.schema.series import is_series
from memmapdict.schema.tree import is_non_tensor

#: Well below the depth at which Python's parser gives up, so that what was written can be read.
_MOST_LEVELS = 100
_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode
_decode = json.JSONDecoder().decode
#: What `load` raises for bytes that are no JSON.
DAMAGE = (ValueError, RecursionError)


def dump(value: Any) -> bytes:
    """The bytes of one row. Raises SchemaError, with no place, for what would not be read back as it is."""
    value = plain(value)
    try:
        return b"" if value is None else _encode(value).encode()
    except UnicodeEncodeError as error:
        raise SchemaError(f"it has text that is not valid Unicode: {error.reason}") from None
    except ValueError:
        raise SchemaError("it has an int with more digits than Python reads") from None


def load(row: bytes | str) -> Any:
    if not row:
        return None
    return _decode(row if isinstance(row, str) else row.decode())


def plain(value: Any, depth: int = 0) -> Any:
    """A copy that has only dicts, lists, text, numbers and None. Tuples, arrays and tensors become lists."""
    if type(value) in JSON_SCALARS:
        return value
    if depth >= _MOST_LEVELS:
        raise SchemaError(f"it contains itself, or is nested past the limit of {_MOST_LEVELS} levels")
    if isinstance(value, list | tuple | range):
        return [item if type(item) in JSON_SCALARS else plain(item, depth + 1) for item in value]
    if isinstance(value, dict | Mapping):
        return {
            name if type(name) is str else _name(name): item if type(item) in JSON_SCALARS else plain(item, depth + 1)
            for name, item in value.items()
        }
    return plain(_python(value), depth + 1)


def rows_in(value: Any) -> Any:
    """The items along the first dim of a value that is given for several rows, or None if it is one value."""
    if isinstance(value, list | tuple | range):
        return value
    if is_series(value.__class__):
        return _python(value)
    if not getattr(value, "ndim", 0):
        return None
    if is_non_tensor(value):
        return value.tolist() if value.ndim == 1 else value.unbind(0)
    return value.unbind(0) if hasattr(type(value), "unbind") else value


def _name(name: Any) -> str:
    if not isinstance(name, str):
        raise SchemaError(f"it has the key {name!r:.40}, and JSON's keys are text", advice="Convert it with str().")
    return str.__str__(name)


def _python(value: Any) -> Any:
    """What stands for a value of another library, or of a subclass such as an enum's."""
    for kind, exact in ((str, str.__str__), (int, int.__int__), (float, float.__float__)):
        if isinstance(value, kind):
            return exact(value)  # type: ignore[arg-type]
    if is_non_tensor(value):
        return value.tolist()
    if is_series(value.__class__):
        if hasattr(value, "to_pylist"):
            return value.to_pylist()
        pairs = zip(value.tolist(), value.isna(), strict=True)  # pandas has several nulls, and NaN is one of them
        return [None if null else item for item, null in pairs]
    if is_tensor(value):
        return value.unbind() if value.is_nested else to_numpy(value, ())
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "biuOUT" or ("float" in value.dtype.name and value.dtype.itemsize <= 8):
            return value.tolist()
        raise SchemaError(f"it has values of the dtype {value.dtype}, which JSON cannot hold")
    if isinstance(value, bytes | bytearray | memoryview):
        advice = "Decode them, or keep them in a bytes leaf."
        raise SchemaError("it has bytes, which JSON cannot hold", advice=advice)
    if hasattr(value, "tolist"):  # a Leaf, or an array of another library
        return value.tolist()
    raise SchemaError(f"it has a {type(value).__name__}, which JSON cannot hold")
