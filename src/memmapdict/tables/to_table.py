"""The leaves of a store as the columns of a table: groups are structs, and the masks in `is_null` are nulls."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from memmapdict.batch.ragged import Ragged
from memmapdict.errors import SchemaError
from memmapdict.kernels.types import INT64, Array
from memmapdict.schema import Field, Key, Schema
from memmapdict.schema.keys import printable, show
from memmapdict.schema.meaning import IS_NULL, attr_name, meaning_of
from memmapdict.tables.fitting import decoded
from memmapdict.tables.library import pa, pc
from memmapdict.tables.nulls import are_blank, fill_of
from memmapdict.tables.to_arrow import class_names, to_array, to_images

#: Names, each with the key of a leaf or with more names.
_Tree = dict[str, Any]


class TableForm:
    """How the leaves of a schema become a table. One with an image codec is given as the bytes of its files."""

    def __init__(self, schema: Schema) -> None:
        self._fields, self._attrs = schema.fields, schema.attrs
        #: For each leaf that has a mask, the key of that.
        flags = (key for key, field in schema.fields.items() if key[0] == IS_NULL and str(field) == "bool")
        self.masks = {key[1:]: key for key in flags if key[1:] in schema.fields and key[1] != IS_NULL}
        #: The leaves that have had a value in a row that their mask marks.
        self.overwritten: dict[Key, None] = {}
        self._tree: _Tree = {}
        for key in schema.fields:
            if self.masks.get(key[1:]) != key:
                functools.reduce(lambda tree, name: tree.setdefault(name, {}), key[:-1], self._tree)[key[-1]] = key
        self.schema = self.batch({key: _no_rows(field) for key, field in schema.fields.items()}).schema

    def batch(self, leaves: Mapping[Key, Ragged]) -> Any:
        """Raises `SchemaError` if a leaf does not hold what the attrs say."""
        return pa.record_batch({name: self._column((name,), node, leaves) for name, node in self._tree.items()})

    def metadata(self) -> dict[str, str]:
        """What Hugging Face needs to see classes and images, and pandas for periods and nullable numbers."""
        features = {part.name: self._feature((part.name,), part.type) for part in self.schema}
        columns = [
            {"name": name, "field_name": name, "pandas_type": str(kind), "numpy_type": dtype, "metadata": None}
            for name, kind in zip(self.schema.names, self.schema.types, strict=True)
            if (dtype := self._pandas_dtype((name,), kind))
        ]
        return {
            "huggingface": json.dumps({"info": {"features": {name: one for name, one in features.items() if one}}}),
            "pandas": json.dumps({"index_columns": [], "column_indexes": [], "columns": columns}),
        }

    def _pandas_dtype(self, key: Key, kind: Any) -> str | None:
        period = meaning_of(self._attrs, key).get("period")
        if kind == pa.int64() and _PERIOD.fullmatch(str(period)):
            return f"period[{period}]"
        return _PANDAS_DTYPES.get(str(kind)) if key in self.masks else None

    def _column(self, key: Key, node: _Tree | Key, leaves: Mapping[Key, Ragged]) -> Any:
        meaning = meaning_of(self._attrs, key)
        if isinstance(node, dict):
            parts = [self._column((*key, name), inner, leaves) for name, inner in node.items()]
            mask = functools.reduce(pc.and_, map(_is_void, parts)) if meaning.get("nullable") is True else None
            return pa.StructArray.from_arrays(parts, list(node), mask=mask)
        nulls = self._nulls(key, leaves[key], leaves[self.masks[key]]) if key in self.masks else None
        if self._fields[key]._has_image_codec:
            return to_images(leaves[key], nulls)
        try:
            return to_array(leaves[key], meaning, nulls)
        except (TypeError, ValueError, OverflowError, NotImplementedError) as error:
            problem = f"{show(key)} does not hold what attrs[{attr_name(key)!r}] says: {printable(str(error)[:200])}"
            raise SchemaError(problem, advice="Correct one or the other.") from None

    def _nulls(self, key: Key, rows: Ragged, mask: Ragged) -> Array:
        nulls: Array = mask.values.view(np.uint8) != 0
        if self._fields[key]._has_image_codec:
            blank = _are_black(self._fields[key], rows.take(np.flatnonzero(nulls)))
        elif rows.field.varying_dims:
            blank = rows.counts()[nulls] == 0
        else:
            values = rows.values.reshape(len(rows), rows.field.fixed_items)[nulls]
            blank = are_blank(values, fill_of(rows.field, meaning_of(self._attrs, key)))
        if not blank.all():
            self.overwritten[key] = None
            nulls[np.flatnonzero(nulls)] = blank
        return nulls

    def _feature(self, key: Key, kind: Any) -> Any:
        """`datasets` takes a column's feature only if that has the column's very type, and else infers one."""
        field, meaning = self._fields.get(key), meaning_of(self._attrs, key)
        if field is None:
            parts = {part.name: self._feature((*key, part.name), part.type) for part in kind}
            return parts if all(parts.values()) else None
        if field._has_image_codec:
            return {"_type": "Image"}
        if field.dtype == "json" and "arrow" in meaning:
            return _described_feature(meaning["arrow"], kind)
        names = class_names(field, meaning)
        return _feature_of(kind, names and {"names": names, "_type": "ClassLabel"})


#: The frequencies that pandas knows. It would refuse the whole file for any other.
_PERIOD = re.compile(r"[0-9]*([YQW]-[A-Z]{3}|[MDhs]|min|[mun]s)")
_PANDAS_DTYPES = {"bool": "boolean"} | {
    f"{sign}Int{bits}".lower(): f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)
}
#: Where `datasets` does not name a type as Arrow does.
_VALUE_NAMES = {"halffloat": "float16", "float": "float32", "double": "float64"}
_VALUE_NAMES |= {"date32[day]": "date32", "date64[ms]": "date64"}


def _no_rows(field: Field) -> Ragged:
    field = Field("bytes") if field._has_image_codec else field
    return Ragged(field, np.empty(0, field.numpy), np.empty((0, len(field.varying_dims)), INT64))


def _are_black(field: Field, files: Ragged) -> Array:
    """A null among images of one size is a black picture. Those are all the same file, which is decoded once."""
    datas = [row.tobytes() for row in files.rows()]
    places = {data: at for at, data in enumerate(datas) if data}
    shown = {data for data, at in places.items() if decoded(field, files.take(np.array([at]))).values.any()}
    return np.array([data not in shown for data in datas], bool)


def _is_void(array: Any) -> Any:
    """Whether each row is null, or is a struct that has only nulls."""
    if pa.types.is_struct(array.type) and array.type.num_fields and not array.null_count:
        return functools.reduce(pc.and_, map(_is_void, array.flatten()))
    return array.is_null()


def _feature_of(kind: Any, innermost: Any = None) -> Any:
    """None for a type that `datasets` does not have."""
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        inner = _feature_of(kind.value_type, innermost)
        return inner and {"feature": inner, "length": getattr(kind, "list_size", -1), "_type": "List"}
    if pa.types.is_nested(kind) or pa.types.is_dictionary(kind):
        return None
    if isinstance(kind, pa.JsonType):
        return {"_type": "Json"}
    return innermost or {"dtype": _VALUE_NAMES.get(str(kind), str(kind)), "_type": "Value"}


def _described_feature(described: Any, kind: Any) -> Any:
    """Of the values in a json leaf, which may have classes and images anywhere inside."""
    match described:
        case {"classes": names}:
            return {"names": names, "_type": "ClassLabel"}
        case {"type": "image"}:
            return {"_type": "Image"}
        case {"list": item}:
            inner = _described_feature(item, kind.value_type)
            return inner and {"feature": inner, "length": -1, "_type": "List"}
        case {"struct": parts}:
            found = {name: _described_feature(part, kind[name].type) for name, part in parts.items()}
            return found if all(found.values()) else None
    return _feature_of(kind)
