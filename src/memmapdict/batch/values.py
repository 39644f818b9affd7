"""Values on their way into a leaf: checked against its field, and read a bounded piece at a time."""

from __future__ import annotations

from typing import Any

import numpy as np

from memmapdict.batch.casts import cast, cast_number, is_tensor, to_numpy
from memmapdict.batch.dense_value import DenseValue
from memmapdict.batch.image_value import ImageValue, passes_through
from memmapdict.batch.ragged import Ragged
from memmapdict.batch.ragged_value import (
    JsonValue,
    RaggedValue,
)
from memmapdict.kernels.types import Array, Shape
from memmapdict.schema import Field, Key

Value = DenseValue | RaggedValue


def zero(field: Field) -> Any:
    """The row that a new store has."""
    if field.text:
        return {"str": "", "bytes": b"", "json": None}[field.dtype]
    return np.zeros([size or 0 for size in field.shape] if field.varying_dims else (), field.numpy)


def is_scalar(value: Any) -> bool:
    """Whether it can only be one value for all rows. A dict and None are those of a json leaf."""
    return isinstance(value, int | float | complex | str | bytes | dict | None) or getattr(value, "ndim", None) == 0


def value_for(key: Key, field: Field, value: Any, batch: Shape) -> Value:
    if field.codec and passes_through(field, value, batch):
        return ImageValue(key, field, value, batch)
    if field.dtype == "json":
        return JsonValue(key, field, value, batch)
    return (RaggedValue if field.varying_dims else DenseValue)(key, field, value, batch)


def encode(key: Key, field: Field, value: Any, batch: Shape) -> Array | Ragged:
    """A column, as `Plan.scatter` takes them. It may share memory with `value`."""
    if not field.varying_dims:
        if type(value) in (float, int, bool):
            if field.fixed_items == 1:
                return cast_number(value, field.numpy, key)
        elif isinstance(value, np.generic) or (is_tensor(value) and not value.is_nested) or type(value) is np.ndarray:
            array = value if type(value) is np.ndarray else to_numpy(value, key)
            if array.shape == batch + field.shape or (not array.shape and field.fixed_items == 1):
                return cast(array, field.numpy, key)
    return value_for(key, field, value, batch).whole()
