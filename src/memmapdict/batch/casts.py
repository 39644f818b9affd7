"""Turns what users pass into NumPy arrays of a leaf's dtype, refusing any cast that would change a value."""

from __future__ import annotations

import functools
import sys
from typing import Any, NoReturn

import numpy as np

from memmapdict.errors import SchemaError
from memmapdict.kernels.types import Array
from memmapdict.schema import dtype_name
from memmapdict.schema.dtypes import EXTENDED, numpy_dtype
from memmapdict.schema.keys import Key, show


def is_tensor(value: object) -> bool:
    """Whether this is a torch tensor. If the user has not imported torch, it is not."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor is not None and isinstance(value, tensor)


def own_memory(tensor: Any) -> Array | None:
    """A plain CPU tensor as an array on the same memory. None for any other."""
    try:
        array = tensor.numpy()
    except (TypeError, RuntimeError):
        return None
    # For a tensor with no memory, as under `torch.func.functionalize`, torch gives an array that was never filled.
    return None if array.flags.owndata and array.size else array


def tensor_to_numpy(tensor: Any) -> Array:
    """The values of any dense, sparse or quantized tensor, sharing its memory where NumPy can."""
    if (array := own_memory(tensor)) is not None:
        return array
    torch = sys.modules["torch"]
    if torch._is_functional_tensor(tensor):
        raise TypeError("a tensor under torch.func.functionalize has no values to read")
    tensor = tensor.detach()
    if tensor._is_zerotensor():
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    name = dtype_name(tensor.dtype)
    if name not in EXTENDED:
        return tensor.numpy(force=True)
    bits = torch.int16 if tensor.element_size() == 2 else torch.uint8
    return tensor.resolve_neg().view(bits).numpy(force=True).view(numpy_dtype(name))


def to_numpy(value: Any, key: Key) -> Array:
    if type(value) is np.ndarray:
        return value
    try:
        if is_tensor(value):
            return tensor_to_numpy(value)
        if isinstance(value, list | tuple) and value and is_tensor(value[0]):
            return np.stack([to_numpy(item, key) for item in value])
        if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
            raise ValueError("some of its elements are masked. Fill them first.")
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise SchemaError(f"{show(key)}: this {type(value).__name__} is not an array of numbers: {error}") from None
    if isinstance(value, list | tuple) and array.dtype == np.float64 and (np.abs(array) >= 2**53).any():
        return np.array(value, dtype=object)  # NumPy may have rounded large ints to fit them in one array
    return array


def cast(array: Array, dtype: np.dtype[Any], key: Key) -> Array:
    """A C-contiguous array of `dtype` with the same values, to within float rounding. May be `array` itself."""
    if array.dtype.kind == "b" and array.size and array.view(np.uint8).max() > 1:  # Pillow's 1-bit images have 255
        array = np.asarray(array.view(np.uint8) != 0)
    if array.dtype == dtype or _always_fits(array.dtype, dtype):
        return np.asarray(array, dtype, order="C")
    if array.dtype == object:
        return _cast_objects(array, dtype, key)
    if array.dtype.name in EXTENDED:
        array = array.astype(np.float32)
    if array.dtype.kind not in "biufc":
        raise SchemaError(f"{show(key)} holds {dtype.name}, and the value is {array.dtype}")
    if array.dtype.kind == "c" and dtype.kind != "c":
        if array.imag.any():
            _refuse(array[array.imag != 0][0], dtype, key)
        array = array.real
    with np.errstate(all="ignore"):
        if dtype.kind in "biu":
            _check_whole(array, dtype, key)
            return array.astype(dtype, order="C")
        result = array.astype(dtype, order="C")
        if not np.isfinite(result).all():
            plain = result.astype(np.float32) if dtype.name in EXTENDED else result
            changed = ~(np.isfinite(plain) | (plain == array) | np.isnan(array))
            if changed.any():
                _refuse(array[changed][0], dtype, key)
    return result


def cast_number(value: bool | int | float, dtype: np.dtype[Any], key: Key) -> Array:
    """`cast` for one Python number, quickly."""
    low, high, floats = _plain_range(dtype)
    if low <= value <= high and (floats or type(value) is not float):
        return np.array(value, dtype)
    return cast(np.array(value), dtype, key)


@functools.cache
def _always_fits(source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    return (
        source.kind in "biufc"
        and target.name not in EXTENDED
        and source.name not in EXTENDED
        and np.can_cast(source, target)
    )


@functools.cache
def _plain_range(dtype: np.dtype[Any]) -> tuple[float, float, bool]:
    """The numbers that surely fit, and whether fractions do."""
    if dtype.name in EXTENDED:
        return 1, 0, True
    if dtype.kind in "fc":
        return float(np.finfo(dtype).min), float(np.finfo(dtype).max), True
    return (0, 1, False) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max, False)


def _check_whole(array: Array, dtype: np.dtype[Any], key: Key) -> None:
    if array.size:
        low, high, _ = _plain_range(dtype)
        for extreme in (array.min().item(), array.max().item()):  # as Python numbers, which compare exactly
            if not low <= extreme <= high:
                _refuse(extreme, dtype, key)
        if array.dtype.kind == "f" and (fraction := array != np.floor(array)).any():
            _refuse(array[fraction][0], dtype, key)


def _cast_objects(array: Array, dtype: np.dtype[Any], key: Key) -> Array:
    result = np.empty(array.shape, dtype)
    for position, item in np.ndenumerate(array):
        if not isinstance(item, int | float | complex | np.number | np.bool_):
            raise SchemaError(f"{show(key)} holds {dtype.name}, and the value has {item!r:.40} in it")
        if isinstance(item, int) and not -(2**63) <= item < 2**64:
            if dtype.kind in "biu" or item.bit_length() > 1023:
                _refuse(f"an int of {item.bit_length()} bits", dtype, key)
            item = float(item)
        result[position] = cast(np.array(item), dtype, key)
    return result


def _refuse(value: object, dtype: np.dtype[Any], key: Key) -> NoReturn:
    raise SchemaError(f"{show(key)} holds {dtype.name}, which cannot represent {value!s}. Convert the value first.")
