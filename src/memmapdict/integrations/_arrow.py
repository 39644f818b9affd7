"""Leaves as the columns of Ray Data's Arrow blocks, and back."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from ray.data.block import BlockAccessor
from ray.data.extensions import ArrowTensorArray, ArrowVariableShapedTensorArray, ArrowVariableShapedTensorType

from memmapdict.errors import SchemaError
from memmapdict.kernels.types import Array
from memmapdict.schema import Field, Key, Schema
from memmapdict.schema.keys import show


def to_column(field: Field, leaf: Any) -> Any:
    """`leaf` is from a batch of the NumPy backend."""
    if field.text:
        return pa.array(leaf, pa.large_string() if field.dtype == "str" else pa.large_binary())
    if field.varying_dims:
        return ArrowVariableShapedTensorArray.from_numpy([_widened(field, row) for row in leaf])
    leaf = _widened(field, leaf)
    return pa.array(leaf) if leaf.ndim == 1 else ArrowTensorArray.from_numpy(leaf)


def to_rows(block: Any, separator: str, schema: Schema | None) -> tuple[dict[Key, Any], dict[Key, Field]]:
    """The leaves of a block that has rows, and the fields that they suggest."""
    table = BlockAccessor.for_block(block).to_arrow()
    leaves, fields = {}, {}
    for key, column in _columns((), zip(table.column_names, table.columns, strict=True), separator):
        if key in leaves:
            raise SchemaError(f"two columns have the key {show(key)}. Choose another separator.")
        leaves[key] = leaf = _leaf(key, column)
        if schema is None:
            fields[key] = _field(leaf)
        elif key in schema.fields and schema.fields[key].numpy.kind == "c":
            leaves[key] = [_complex(key, row) for row in leaf] if isinstance(leaf, list) else _complex(key, leaf)
    return leaves, fields


def _widened(field: Field, array: Array) -> Array:
    """In a dtype that Arrow has, with the same values."""
    if field.dtype.startswith(("bfloat", "float8")):
        return array.astype(np.float32)
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def _complex(key: Key, pairs: Array) -> Array:
    if pairs.shape[-1:] != (2,):
        raise SchemaError(f"{show(key)} is complex, so its column needs a last dim of 2: the real and imaginary parts")
    real = np.float32 if pairs.dtype == np.float32 else np.float64
    return np.ascontiguousarray(pairs, real).view(np.result_type(real, np.complex64))[..., 0]


def _columns(parent: Key, named: Any, separator: str) -> Iterator[tuple[Key, Any]]:
    for name, column in named:
        key = (*parent, *name.split(separator))
        _check_no_nulls(key, column)
        if pa.types.is_struct(column.type):
            yield from _columns(key, zip((part.name for part in column.type), column.flatten(), strict=True), separator)
        else:
            yield key, column


def _check_no_nulls(key: Key, column: Any) -> None:
    if column.null_count:
        raise SchemaError(f"{show(key)} has nulls, which a store cannot hold. Fill them, or drop those rows.")


def _leaf(key: Key, column: Any) -> Any:
    """An array, or a list of the rows if they are text or may differ in size."""
    kind = column.type
    if kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return column.to_pylist()
    if _is_list(kind):
        return _lists(key, column.combine_chunks())
    array = BlockAccessor.for_block(pa.table({"leaf": column})).to_numpy("leaf")
    if isinstance(kind, ArrowVariableShapedTensorType):
        return list(array)
    if array.dtype.kind not in "biuf":
        raise SchemaError(f"{show(key)} is a column of {kind}, which a store cannot hold. Convert it or drop it.")
    return array


def _is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _lists(key: Key, column: Any) -> Any:
    _check_no_nulls(key, items := column.flatten())
    values = np.empty(0) if pa.types.is_null(items.type) else _leaf(key, pa.chunked_array([items]))
    if isinstance(values, list) and values and not isinstance(values[0], np.ndarray):
        raise SchemaError(f"{show(key)} is a column of {column.type}, which a store cannot hold. Join the texts.")
    if pa.types.is_fixed_size_list(column.type) and isinstance(values, np.ndarray):
        return values.reshape(len(column), column.type.list_size, *values.shape[1:])
    stops = np.cumsum([len(row) for row in column]).tolist()
    try:
        return [np.asarray(values[start:stop]) for start, stop in zip([0, *stops], stops, strict=False)]
    except ValueError:
        raise SchemaError(f"{show(key)} has a row of lists that differ in length, which is no array") from None


def _field(leaf: Any) -> Field:
    """A column of uneven rows may vary in every dim: what one block shows says nothing of the others."""
    if isinstance(leaf, np.ndarray):
        return Field(leaf.dtype.name, leaf.shape[1:])
    if isinstance(leaf[0], str | bytes):
        return Field(type(leaf[0]).__name__)
    largest = max(leaf, key=np.size)
    return Field(largest.dtype.name, (None,) * largest.ndim)
