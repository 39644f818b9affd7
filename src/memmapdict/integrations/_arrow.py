"""What is Ray's own about its Arrow blocks: its tensor columns, flat names, and a type that each block must agree on.

One block says nothing of the others. So lists always vary, and what `convert` would first survey, such as nulls, is
refused.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from ray.data.block import BlockAccessor
from ray.data.extensions import ArrowTensorArray, ArrowVariableShapedTensorArray

from memmapdict.batch.numpy_backend import items_of
from memmapdict.batch.ragged import Ragged
from memmapdict.errors import SchemaError
from memmapdict.schema import Field, Key, Schema
from memmapdict.schema.keys import show
from memmapdict.tables import tensors
from memmapdict.tables.arrays import UNKNOWN, NoArray, lengths_of, numbers_of
from memmapdict.tables.arrow_types import Hints, bare, is_list, is_number, part_of, plain_type
from memmapdict.tables.json_rows import dumped, parsed_rows, to_json
from memmapdict.tables.library import pa
from memmapdict.tables.to_arrow import to_array
from memmapdict.tables.wider_dtypes import paired, widened

_AS_JSON = "give the sink a schema in which it is json."


def to_column(field: Field, leaf: Any) -> Any:
    """`leaf` is from a batch of the NumPy backend."""
    if field.dtype == "json":
        return to_array(dumped(leaf), {})
    if field.text:
        return pa.array(leaf, pa.large_string() if field.dtype == "str" else pa.large_binary())
    if field.varying_dims:
        return ArrowVariableShapedTensorArray.from_numpy([widened(row) for row in leaf])
    leaf = widened(leaf)
    return pa.array(leaf) if leaf.ndim == 1 else ArrowTensorArray.from_numpy(leaf)


def to_rows(block: Any, separator: str, schema: Schema | None) -> tuple[dict[Key, Any], dict[Key, Field]]:
    """The leaves of a block that has rows, and the fields that they suggest."""
    table, known = BlockAccessor.for_block(block).to_arrow(), {} if schema is None else schema.fields
    leaves, fields = {}, {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        for key, field, leaf in _leaves((), name, column.combine_chunks(), separator, known):
            if key in leaves:
                raise SchemaError(f"two columns have the key {show(key)}. Choose another separator.")
            leaves[key], fields[key] = leaf, field
            if key in known and known[key].numpy.kind == "c":
                leaves[key] = [paired(key, row) for row in leaf] if isinstance(leaf, list) else paired(key, leaf)
    return leaves, fields if schema is None else {}


def _leaves(parent: Key, name: str, array: Any, separator: str, known: Any) -> Iterator[tuple[Key, Field, Any]]:
    """Each leaf is an array, or a list of the rows if they are text or may differ in size."""
    key, hints = (*parent, *name.split(separator)), Hints()
    kind = plain_type(pa.field("", array.type), key, hints)
    kind, hint = kind.value_type if pa.types.is_dictionary(kind) else kind, hints.get(key, {})
    if "arrow_pickled_object" in str(array.type):
        raise SchemaError(f"{show(key)} has pickled Python objects, which a store cannot hold. Convert it or drop it.")
    if hint.get("type") == "json" and kind == pa.string():
        yield key, Field("json"), items_of(parsed_rows(array))
    elif key in known and known[key].dtype == "json":
        yield key, Field("json"), to_json(array, kind)
    elif array.null_count:
        raise SchemaError(f"{show(key)} has nulls. Fill them, drop those rows, or {_AS_JSON}")
    elif pa.types.is_struct(kind) and not tensors.holds_varying(kind, hint):
        for part in kind:
            yield from _leaves(key, part.name, part_of(array, kind, part.name), separator, known)
    elif kind in (pa.string(), pa.binary()):
        yield key, Field("str" if kind == pa.string() else "bytes"), array.to_pylist()
    else:
        yield key, *_arrays(key, array, kind, hint)


def _arrays(key: Key, array: Any, kind: Any, hint: Any) -> tuple[Field, Any]:
    if is_list(kind) and hint.get("type") == "varying tensor":
        item, items = _arrays(key, array.flatten(), kind.value_type, hint)
        stops = itertools.pairwise([0, *lengths_of(array).cumsum()])
        rows = [items[start:stop] for start, stop in stops]
        if any(len({one.shape for one in row}) > 1 for row in rows):
            raise SchemaError(f"{show(key)} has a row of lists that differ in length, which is no array")
        return Field(item.dtype, (None, *item.shape)), list(map(np.asarray, rows))
    split, inner, stated = tensors.reader_of(kind, hint)
    inner = inner.value_type if pa.types.is_dictionary(inner) else inner
    if not (is_number(inner) or pa.types.is_null(inner)):
        raise SchemaError(f"{show(key)} is of {array.type}, which an array cannot hold. Convert it, or {_AS_JSON}")
    try:
        elements, shapes, _ = split(array)
    except NoArray as error:
        raise SchemaError(f"{show(key)} {error}. Make arrays of them, or {_AS_JSON}") from None
    values = np.empty(0) if pa.types.is_null(inner) else numbers_of(bare(elements, inner))
    if None not in stated:
        return Field(values.dtype.name, tuple(stated)), values.reshape(len(array), *stated)
    field = Field(values.dtype.name, (None,) * len(stated))
    return field, Ragged(field, values, np.where(shapes == UNKNOWN, [size or 0 for size in stated], shapes)).rows()
