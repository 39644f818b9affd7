"""Turns what users pass into NumPy arrays of a leaf's dtype, refusing any cast that would change a value."""

from __future__ import annotations

import functools
import itertools
import operator
import sys
from typing import Any, NoReturn

import numpy as np

from memmapdict.errors import SchemaError
from memmapdict.kernels.types import Array
from memmapdict.schema import dtype_name
from memmapdict.schema.dtypes import EXTENDED, PLAIN, numpy_dtype
from memmapdict.schema.keys import Key, show
from memmapdict.schema.limits import MAX_DIMS
from memmapdict.schema.series import is_series, items_of_series

_TRUSTED = {bool, int, float, complex, np.ndarray, *(numpy_dtype(name).type for name in PLAIN)}


def is_tensor(value: object) -> bool:
    """Whether this is a torch tensor. If the user has not imported torch, it is not."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor is not None and isinstance(value, tensor)


def has_memory(tensor: Any) -> bool:
    """Whether a tensor's elements lie in its storage: it is not sparse, meta, fake, all zeros or `torch.func`'s.

    Raises ValueError if the storage has shrunk under it, as FSDP's parameters do. torch would read past the end.
    """
    if hasattr(tensor, "_handout"):  # it is on a file
        return True
    try:
        storage = tensor.untyped_storage()
        if tensor.is_nested or storage.device.type == "meta":
            return False
        storage.data_ptr()
    except RuntimeError:
        return False
    if (span := tensor.nbytes) and not tensor.is_quantized:
        if not tensor.is_contiguous():
            span = (1 + sum(map(operator.mul, tensor.shape, tensor.stride())) - sum(tensor.stride())) * tensor.itemsize
        if (needed := tensor.storage_offset() * tensor.itemsize + span) > storage.nbytes():
            raise ValueError(f"its storage was freed or shrunk, and has {storage.nbytes():,} of {needed:,} bytes")
    return True


def tensor_to_numpy(tensor: Any) -> Array:
    """The values of any dense, sparse or quantized tensor, sharing its memory where NumPy can."""
    torch = sys.modules["torch"]
    if not has_memory(tensor):
        tensor = tensor.detach()
        tensor = (tensor.clone() if tensor.layout == torch.strided else tensor.to_dense()).cpu()
        if not has_memory(tensor):
            raise TypeError("it has no values to read, as when it is fake or under torch.func.functionalize")
    try:
        return tensor.numpy()
    except (TypeError, RuntimeError):
        tensor = tensor.detach()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    name = dtype_name(tensor.dtype)
    if name not in EXTENDED:
        return tensor.numpy(force=True)
    bits = torch.int16 if tensor.element_size() == 2 else torch.uint8
    return tensor.resolve_neg().view(bits).numpy(force=True).view(numpy_dtype(name))


def check_storage(tensor: Any, key: Key) -> bool:
    """`has_memory`, with an error that names the key."""
    try:
        return has_memory(tensor)
    except ValueError as error:
        raise SchemaError(f"this {type(tensor).__name__} cannot be used: {error}", place=show(key)) from None


def to_numpy(value: Any, key: Key) -> Array:
    if type(value) is np.ndarray:
        return value
    try:
        return tensor_to_numpy(value) if is_tensor(value) else _as_array(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise SchemaError(f"this {type(value).__name__} is not an array of numbers: {error}", place=show(key)) from None


def _as_array(value: Any) -> Array:
    value = _trusted(value, 0)
    array = np.asarray(value)
    if array.dtype.char in "dD" and not hasattr(value, "dtype"):
        sizes = np.abs(array.real)
        if ((sizes >= 2.0**53) & (sizes <= 2.0**64)).any():  # NumPy may have rounded ints to fit them in one array
            return np.array(value.astype(object) if hasattr(value, "astype") else value, dtype=object)
    return array


def _trusted(value: Any, depth: int) -> Any:
    """The value without what NumPy would misread, in it or in its lists: tensors, masks and nulls."""
    if is_series(value.__class__):
        value = items_of_series(value)
    if isinstance(value, list | tuple):
        if depth > MAX_DIMS:
            raise ValueError(f"it contains itself, or is past the limit of {MAX_DIMS} dims")
        kinds = set(map(type, value))
        if kinds <= {list, tuple}:  # a matrix takes one pass, and no call for each row
            kinds = set(map(type, itertools.chain.from_iterable(value)))
        return value if kinds <= _TRUSTED else [_trusted(item, depth + 1) for item in value]
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError("some of its elements are masked. Fill them first.")
    return tensor_to_numpy(value) if is_tensor(value) else value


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
        item = item[()] if isinstance(item, np.ndarray) else item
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
