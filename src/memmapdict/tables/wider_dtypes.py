"""Numbers in a dtype that other formats have, and back. pyarrow is not needed."""

from __future__ import annotations

import numpy as np

from memmapdict.errors import SchemaError
from memmapdict.kernels.types import Array
from memmapdict.schema import Field, Key
from memmapdict.schema.dtypes import EXTENDED
from memmapdict.schema.keys import show


def widened(array: Array) -> Array:
    """The same values, with float32 for bfloat16 and float8. Complex numbers get a last dim of 2."""
    if array.dtype.name in EXTENDED:
        return array.astype(np.float32)
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def paired(key: Key, pairs: Array) -> Array:
    """The complex numbers whose parts lie along the last dim."""
    if pairs.shape[-1:] != (2,):
        raise SchemaError(f"{show(key)} is complex, so its column needs a last dim of 2: the real and imaginary parts")
    real = np.float32 if pairs.dtype == np.float32 else np.float64
    return np.ascontiguousarray(pairs, real).view(np.result_type(real, np.complex64))[..., 0]


def narrowed(key: Key, values: Array, field: Field) -> Array:
    """In the field's dtype. Raises `SchemaError` rather than round."""
    if values.dtype == field.numpy:
        return values
    with np.errstate(all="ignore"):
        narrow = values.astype(field.numpy)
    if not np.array_equal(narrow.astype(values.dtype), values, equal_nan=True):
        raise SchemaError(f"{show(key)} was exported from {field.dtype}, and now has values that this cannot hold")
    return narrow
