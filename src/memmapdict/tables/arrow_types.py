"""Arrow's types: without what only concerns their layout, and as plain data that attrs can hold."""

from __future__ import annotations

import contextlib
import json
import re
from typing import Any

from memmapdict.schema import Key
from memmapdict.tables.library import pa, pc

#: What is known of the values at some keys besides their type. A key goes through lists as if they were not there.
Hints = dict[Key, dict[str, Any]]

_ALIASES = {"large_string": "string", "string_view": "string", "large_binary": "binary", "binary_view": "binary"}
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
#: Extension types whose rows are arrays: flat lists, with the shape in the type; or a struct of `data` and `shape`.
_TENSORS = ("arrow.fixed_shape_tensor", "ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")
_VARYING_TENSORS = ("arrow.variable_shape_tensor", "ray.data.arrow_variable_shaped_tensor")


def is_list(kind: Any) -> bool:
    return isinstance(kind, _LISTS) and not pa.types.is_map(kind)


def innermost(kind: Any) -> tuple[Any, list[int | None]]:
    """The type inside any lists, and the size of each of those that has one."""
    sizes = []
    while is_list(kind):
        sizes.append(getattr(kind, "list_size", None))
        kind = kind.value_type
    return kind, sizes


def plain_type(field: Any, key: Key, hints: Hints) -> Any:
    """A field's type with no extension, view or large type in it. What its extensions say goes into `hints`."""
    kind = field.type
    if hint := _extension(field):
        hints[key] = hint
    kind = getattr(kind, "storage_type", kind)

    def inner(part: Any, *names: str) -> Any:
        return plain_type(part if isinstance(part, pa.Field) else pa.field("", part), (*key, *names), hints)

    if pa.types.is_struct(kind):
        return pa.struct([(part.name, inner(part, part.name)) for part in kind])
    if pa.types.is_map(kind):
        return pa.map_(inner(kind.key_field, "key"), inner(kind.item_field, "value"))
    if is_list(kind):
        return pa.list_(inner(kind.value_field), getattr(kind, "list_size", -1))
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, inner(kind.value_type), kind.ordered)
    if pa.types.is_run_end_encoded(kind):
        return inner(kind.value_type)
    if hint.get("type") == "bool":
        return pa.bool_()
    return pa.binary() if pa.types.is_fixed_size_binary(kind) else _aliased(kind)


def _aliased(kind: Any) -> Any:
    return pa.type_for_alias(_ALIASES[str(kind)]) if str(kind) in _ALIASES else kind


def _extension(field: Any) -> dict[str, Any]:
    """The name of an extension that no library has registered is in the field's metadata."""
    kind, noted = field.type, field.metadata or {}
    name = getattr(kind, "extension_name", None) or noted.get(b"ARROW:extension:name", b"").decode(errors="replace")
    if name in ("arrow.json", "arrow.bool8"):
        return {"type": "json" if name == "arrow.json" else "bool"}
    if name not in (*_TENSORS, *_VARYING_TENSORS, "pandas.period"):
        return {}
    options: Any = None
    with contextlib.suppress(ValueError):  # some of Ray's are pickles, which are never loaded
        options = json.loads(noted.get(b"ARROW:extension:metadata", b""))
    options = options if isinstance(options, dict) else {"shape": options}

    def option(name: str) -> Any:
        return getattr(kind, name, None) or options.get(name)

    if name == "pandas.period":
        return {"period": option("freq")}
    shown = re.search(r"permutation=(\[[0-9, ]*\])", str(kind))  # pyarrow has no class for some types, and so no more
    order = list(option("permutation") or json.loads(shown[1] if shown else "[]"))
    if name in _VARYING_TENSORS:
        return {"type": "varying tensor", "permutation": order, "dims": option("ndim") or option("shape")}
    return {} if option("shape") is None else {"type": "tensor", "shape": list(option("shape")), "permutation": order}


def bare(array: Any, kind: Any) -> Any:
    """An array in the form of `kind` at its top level: of that very type, unless it is nested or has a dictionary."""
    array = getattr(array, "storage", array)
    if pa.types.is_run_end_encoded(array.type):
        array = pc.run_end_decode(array)
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), kind)
    if pa.types.is_dictionary(array.type):
        if pa.types.is_dictionary(kind) and not array.dictionary.null_count:
            return array
        return bare(array.dictionary_decode(), kind)
    if pa.types.is_dictionary(kind):
        return bare(array, kind.value_type).dictionary_encode()
    if pa.types.is_string(kind) or pa.types.is_binary(kind):
        return array.cast(pa.large_string() if pa.types.is_string(kind) else pa.large_binary())
    return array if pa.types.is_nested(kind) or array.type == kind else array.cast(kind)


def part_of(array: Any, kind: Any, name: str) -> Any:
    """One field of structs of the type `kind`. It is null where the struct is, and where the struct lacks it."""
    array = bare(array, kind)
    at = array.type.get_field_index(name)
    return pa.nulls(len(array)) if at < 0 else pc.struct_field(array, [at])


def time_ints(kind: Any) -> Any:
    """The type of the ints that stand for a time."""
    return pa.int32() if kind.bit_width == 32 else pa.int64()


def meaning_of_type(kind: Any) -> dict[str, Any]:
    """What the attrs say of the numbers that stand for a time or a decimal. Nothing for any other type."""
    if pa.types.is_timestamp(kind):
        return {"type": "timestamp", "unit": kind.unit} | ({"timezone": kind.tz} if kind.tz else {})
    if pa.types.is_date(kind):
        return {"type": "date", "unit": "D" if kind.bit_width == 32 else "ms"}
    if pa.types.is_time(kind) or pa.types.is_duration(kind):
        return {"type": "time" if pa.types.is_time(kind) else "duration", "unit": kind.unit}
    if pa.types.is_decimal(kind):
        return {"type": "decimal", "precision": kind.precision, "scale": kind.scale}
    return {}


def is_number(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def describe_type(kind: Any, key: Key, hints: Hints) -> Any:
    """A plain type as plain data, which `arrow_type` reads. Raises `TypeError` if JSON has no form for its values."""
    if pa.types.is_struct(kind):
        if len({part.name for part in kind}) < kind.num_fields:
            raise TypeError("has two fields of one name")
        image = {"type": "image"} if hints.get(key, {}).get("type") == "image" else {}
        return {"struct": {part.name: describe_type(part.type, (*key, part.name), hints) for part in kind}, **image}
    if pa.types.is_map(kind):
        parts = {"key": kind.key_type, "value": kind.item_type}
        return {"map": [describe_type(part, (*key, name), hints) for name, part in parts.items()]}
    if is_list(kind):
        return {"list": describe_type(kind.value_type, key, hints)}
    if pa.types.is_dictionary(kind):
        return describe_type(kind.value_type, key, hints)
    if pa.types.is_integer(kind) and "classes" in hints.get(key, ()):
        return {"dtype": str(kind), "classes": hints[key]["classes"]}
    if is_number(kind) or kind in (pa.string(), pa.binary(), pa.null()):
        return str(kind)
    if meaning := meaning_of_type(kind):
        return meaning
    raise TypeError(f"has values of the type {str(kind)!r:.80}, which no leaf can hold")


def arrow_type(described: Any) -> Any:
    """The type that `describe_type` described, or that the meaning of a time or a decimal stands for."""
    match described:
        case str(alias) | {"dtype": alias}:
            return pa.type_for_alias(alias)
        case {"list": item}:
            return pa.list_(arrow_type(item))
        case {"struct": dict(parts)}:
            return pa.struct([(name, arrow_type(part)) for name, part in parts.items()])
        case {"map": [keys, values]}:
            return pa.map_(arrow_type(keys), arrow_type(values))
        case {"type": "timestamp", "unit": unit}:
            return pa.timestamp(unit, described.get("timezone"))
        case {"type": "duration", "unit": unit}:
            return pa.duration(unit)
        case {"type": "date", "unit": "D" | "ms" as unit}:
            return pa.date32() if unit == "D" else pa.date64()
        case {"type": "time", "unit": unit}:
            return pa.time32(unit) if unit in ("s", "ms") else pa.time64(unit)
        case {"type": "decimal", "precision": int(precision), "scale": int(scale)}:
            return (pa.decimal128 if precision <= 38 else pa.decimal256)(precision, scale)
    raise ValueError(f"{described!r:.80} describes no type of Arrow")
