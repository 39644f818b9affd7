"""The rows of a leaf as an array of Arrow's, with the type that their meaning gives them."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from memmapdict.batch.numpy_backend import items_of
from memmapdict.batch.ragged import Ragged
from memmapdict.kernels.types import INT64, Array
from memmapdict.schema import Field
from memmapdict.tables.arrow_types import arrow_type, time_ints
from memmapdict.tables.json_rows import from_json
from memmapdict.tables.library import pa
from memmapdict.tables.wider_dtypes import widened

Meaning = Mapping[str, Any]
_TYPE_WORDS = ("type", "unit", "timezone", "precision", "scale")


def to_array(rows: Ragged, meaning: Meaning, nulls: Array | None = None) -> Any:
    """Null rows of varying size are empty. Raises `TypeError` or `ValueError` if a row does not fit the meaning."""
    field = rows.field
    if field.dtype == "json":
        if described := meaning.get("arrow") or (_type_of(meaning) is not None and meaning):
            return from_json(items_of(rows), described)
        return pa.ExtensionArray.from_storage(pa.json_(), _texts(rows, rows.counts() == 0).cast(pa.string()))
    if field.text:
        texts = _texts(rows, nulls).cast(pa.string() if field.dtype == "str" else pa.binary())
        return _as_meant(texts, field, meaning)
    values = widened(rows.values).ravel()
    hidden = None if nulls is None or field.varying_dims else np.repeat(nulls, len(values) // max(len(rows), 1))
    return _in_lists(_as_meant(pa.array(values, mask=hidden), field, meaning), rows, nulls)


def to_images(files: Ragged, nulls: Array | None = None) -> Any:
    """As Hugging Face has them. A row of no bytes is no picture."""
    nulls = files.counts() == 0 if nulls is None else nulls | (files.counts() == 0)
    parts = [_texts(files, nulls).cast(pa.binary()), pa.nulls(len(files), pa.string())]
    return pa.StructArray.from_arrays(parts, ["bytes", "path"], mask=pa.array(nulls))


def class_names(field: Field, meaning: Meaning) -> list[str] | None:
    """Those of a leaf that is a ClassLabel to Hugging Face, and so int64. A mask of bytes would grow too much."""
    classes = meaning.get("classes")
    if not isinstance(classes, list) or _is_category(field, meaning) or "int" not in field.dtype:
        return None
    names = list(map(str, classes))
    return names if len(set(names)) == len(names) and (len(field.shape) < 2 or field.dtype == "int64") else None


def categories_of(meaning: Meaning) -> Any:
    """Neither Parquet nor pandas takes records, such as the bins of `pandas.cut`, so those are their JSON."""
    classes = from_json(meaning["classes"], meaning.get("of", "string"))
    return pa.array(map(json.dumps, meaning["classes"]), pa.string()) if pa.types.is_nested(classes.type) else classes


def _is_category(field: Field, meaning: Meaning) -> bool:
    return meaning.get("type") == "category" and isinstance(meaning.get("classes"), list) and "int" in field.dtype


def _type_of(meaning: Meaning) -> Any:
    """Of a time or a decimal. Any other attrs are the user's own."""
    with contextlib.suppress(TypeError, ValueError):
        return arrow_type({name: value for name, value in meaning.items() if name in _TYPE_WORDS})
    return None


def _texts(rows: Ragged, nulls: Array | None) -> Any:
    offsets = np.concatenate([np.zeros(1, INT64), rows.counts().cumsum()])
    valid = None if nulls is None else pa.py_buffer(np.packbits(~nulls, bitorder="little"))
    buffers = [valid, pa.py_buffer(offsets), pa.py_buffer(np.ascontiguousarray(rows.values))]
    return pa.Array.from_buffers(pa.large_binary(), len(rows), buffers)


def _as_meant(values: Any, field: Field, meaning: Meaning) -> Any:
    if _is_category(field, meaning):
        classes = categories_of(meaning)
        codes = values.cast(pa.int64()).fill_null(-1).to_numpy()
        if len(codes) and not -1 <= codes.min() <= codes.max() < len(classes):
            raise ValueError(f"it has a code that is none of the {len(classes):,} classes")
        indices = pa.array(codes, values.type, mask=codes < 0)
        return pa.DictionaryArray.from_arrays(indices, classes, ordered=bool(meaning.get("ordered")))
    if class_names(field, meaning) is not None:
        return values.cast(pa.int64())
    if (kind := _type_of(meaning)) is None:
        return values
    if pa.types.is_decimal(kind):
        return values.cast(pa.string()).cast(kind)
    return values.cast(time_ints(kind)).view(kind) if "int" in field.dtype else values


def _in_lists(values: Any, rows: Ragged, nulls: Array | None) -> Any:
    """A list for each dim, from the last to the first."""
    field = rows.field
    shape = (*field.shape, 2) if field.numpy.kind == "c" else field.shape
    varying = dict(zip(field.varying_dims, rows.sizes.T, strict=True))
    sizes: list[Any] = [varying.get(dim, size) for dim, size in enumerate(shape)]
    for dim in reversed(range(len(shape))):
        mask = None if dim or nulls is None else pa.array(nulls)
        if shape[dim]:  # Parquet cannot hold a fixed size of 0
            values = pa.FixedSizeListArray.from_arrays(values, shape[dim], mask=mask)
            continue
        lists = np.ones(len(rows), INT64)
        for size in sizes[:dim]:
            lists *= size
        offsets = np.concatenate([[0], np.repeat(np.broadcast_to(sizes[dim], len(rows)), lists).cumsum()])
        values = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values, mask=mask)
    return values
