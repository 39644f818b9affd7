"""The names that every layer uses for arrays and their rows."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]
INT64 = np.dtype(np.int64)
UINT8 = np.dtype(np.uint8)

#: DLPack's numbers for the kinds of element, by NumPy's kind, and by name for those of ml_dtypes.
_DLPACK_KINDS = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_DLPACK_NAMES = {
    "bfloat16": 4,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}


class RowType(NamedTuple):
    """One row of an array, in NumPy's terms and in DLPack's."""

    dtype: np.dtype[Any]
    shape: Shape
    dlpack_kind: int
    itemsize: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


def row_type(dtype: np.dtype[Any], shape: Shape) -> RowType:
    kind = _DLPACK_NAMES[dtype.name] if dtype.isbuiltin == 2 else _DLPACK_KINDS[dtype.kind]  # 2 marks ml_dtypes'
    return RowType(dtype, shape, kind, dtype.itemsize)
