"""Ints that a field of floats would round, where the field was inferred and not asked for."""

from __future__ import annotations

from typing import Any

import numpy as np

from memmapdict.errors import SchemaError
from memmapdict.schema import Field, Key
from memmapdict.schema.keys import show

#: The significant bits of the floats that are inferred most. The others have fewer.
_PRECISION = {"float32": 24, "complex64": 24, "float64": 53, "complex128": 53}


def check_ints(key: Key, field: Field, value: Any) -> None:
    """Raise if an inferred field would round one of the value's ints."""
    if (number := rounded_int(field, value)) is not None:
        shown = number if number.bit_length() <= 64 else f"an int of {number.bit_length()} bits"
        raise SchemaError(
            f"{show(key)} has both ints and floats, and {field.dtype} cannot represent {shown}",
            advice="Make them all ints, or all floats, and build with overwrite=True.",
        )


def rounded_int(field: Field, value: Any) -> int | None:
    """The first int in a value that a field of floats would change."""
    if field.numpy.kind in "biu":
        return None
    if isinstance(value, list):
        items = () if set(map(type, value)) <= {float} else value
        return next(filter(None, (rounded_int(field, item) for item in items)), None)
    exact = 2 ** _PRECISION.get(field.dtype, 0)
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
        large = value[(value > exact) | (value < -exact)].tolist()
    else:
        large = [value] if isinstance(value, int) and exact < abs(value) < 2**1023 else []
    if not large:
        return None
    with np.errstate(all="ignore"):
        stored = np.array(large, np.float64).astype(field.numpy).astype(np.complex128).tolist()
    return next((number for number, kept in zip(large, stored, strict=True) if number != kept), None)
