"""Columns that are no arrays, as the rows of a `json` leaf, and back.

Times are their ints, decimals are text, and bytes are in base64. A map is an object if its keys are text, and
else a list of pairs.
"""

from __future__ import annotations

import base64
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from memmapdict.batch.json_rows import dump, load
from memmapdict.batch.ragged import Ragged
from memmapdict.schema import Field
from memmapdict.tables.arrays import lengths_of, nulls_of, text_rows
from memmapdict.tables.arrow_types import arrow_type, bare, is_list, part_of, time_ints
from memmapdict.tables.library import pa, pc

JSON = Field("json")
#: The characters that JSON escapes, the usual ones first. The backslash must come before the others bring more.
_USUAL, _RARE = '\\"\n', "".join(map(chr, range(32))).replace("\n", "")


def json_rows(array: Any, kind: Any) -> Ragged:
    """`kind` is the array's plain type."""
    if pa.types.is_string(kind):
        return text_rows(JSON, _quoted(bare(array, kind)))
    return dumped(to_json(array, kind))


def parsed_rows(array: Any) -> Ragged:
    """Of a column whose texts are JSON already. Raises `ValueError` if one is not."""
    return dumped([load(text or "") for text in bare(array, pa.string()).to_pylist()])


def dumped(values: list[Any]) -> Ragged:
    return text_rows(JSON, pa.array(list(map(dump, values)), pa.large_binary()))


def _quoted(texts: Any) -> Any:
    has_rare = pc.any(pc.match_substring_regex(texts, r"[\x00-\x09\x0b-\x1f]")).as_py()
    for character in _USUAL + _RARE * bool(has_rare):
        texts = pc.replace_substring(texts, character, json.dumps(character)[1:-1])
    quote, nothing = pa.scalar('"', texts.type), pa.scalar("", texts.type)
    return pc.binary_join_element_wise(quote, texts, quote, nothing)


def to_json(array: Any, kind: Any) -> list[Any]:
    """The rows of an array of the plain type `kind`, as values that JSON can hold."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    array = bare(array, kind)
    if pa.types.is_map(kind):
        pairs = to_json(array.cast(_pairs(array.type)), _pairs(kind))
        return [None if row is None else _of_pairs(row, kind) for row in pairs]
    if pa.types.is_struct(kind):
        parts = {part.name: to_json(part_of(array, kind, part.name), part.type) for part in kind}
        rows: list[Any] = [{name: part[at] for name, part in parts.items()} for at in range(len(array))]
    elif is_list(kind):
        items, stops = to_json(array.flatten(), kind.value_type), lengths_of(array).cumsum().tolist()
        rows = [items[start:stop] for start, stop in itertools.pairwise([0, *stops])]
    elif pa.types.is_binary(kind):
        return [None if data is None else base64.b64encode(data).decode() for data in array.to_pylist()]
    else:
        return list(_as_scalars(array).to_pylist())
    for at in np.flatnonzero(nulls_of(array)).tolist():
        rows[at] = None
    return rows


def _as_scalars(array: Any) -> Any:
    if pa.types.is_temporal(array.type):
        return array.view(time_ints(array.type))
    if pa.types.is_decimal(array.type):
        return array.cast(pa.string())
    return array.cast(pa.float32()) if pa.types.is_float16(array.type) else array


def _pairs(kind: Any) -> Any:
    return pa.list_(pa.struct([pa.field("key", kind.key_type, False), ("value", kind.item_type)]))


def _of_pairs(pairs: list[dict[str, Any]], kind: Any) -> Any:
    if not pa.types.is_string(kind.key_type):
        return [[pair["key"], pair["value"]] for pair in pairs]
    if len(found := {pair["key"]: pair["value"] for pair in pairs}) < len(pairs):
        raise ValueError("a map has one key twice")
    return found


def from_json(values: Sequence[Any], described: str | Mapping[str, Any]) -> Any:
    """The inverse of `to_json`. Raises `TypeError` or `ValueError` if a value is not of the type that is described."""
    return _typed(values, arrow_type(described))


def _typed(values: Sequence[Any], kind: Any) -> Any:
    nulls = pa.array([value is None for value in values], pa.bool_())
    if pa.types.is_struct(kind):
        names = {part.name for part in kind}
        if not all(row is None or (isinstance(row, dict) and row.keys() <= names) for row in values):
            raise TypeError(f"a value is not a {kind}")
        parts = [_typed([(row or {}).get(part.name) for row in values], part.type) for part in kind]
        return pa.StructArray.from_arrays(parts, fields=list(kind), mask=nulls) if parts else pa.array(values, kind)
    if pa.types.is_nested(kind):
        if pa.types.is_map(kind):
            values = [list(row.items()) if isinstance(row, dict) else row for row in values]
        if not all(row is None or isinstance(row, list) for row in values):
            raise TypeError(f"a value is not a {kind}")
        items = [item for row in values for item in row or ()]
        stops = pa.array([0, *itertools.accumulate(len(row or ()) for row in values)], pa.int32())
        if is_list(kind):
            return pa.ListArray.from_arrays(stops, _typed(items, kind.value_type), mask=nulls)
        keys = _typed([key for key, _ in items], kind.key_type)
        return pa.MapArray.from_arrays(stops, keys, _typed([item for _, item in items], kind.item_type), mask=nulls)
    if pa.types.is_binary(kind):
        return pa.array([None if text is None else base64.b64decode(text, validate=True) for text in values], kind)
    if pa.types.is_temporal(kind):
        return _typed(values, time_ints(kind)).view(kind)
    if pa.types.is_decimal(kind):
        return pa.array(values, pa.string()).cast(kind)
    if pa.types.is_integer(kind) and not set(map(type, values)) <= {int, type(None)}:  # Arrow would cut a float
        raise TypeError(f"a value is not an {kind}")
    return pa.array(values, pa.float32()).cast(kind) if pa.types.is_float16(kind) else pa.array(values, kind)
