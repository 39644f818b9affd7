"""From whatever a dataset gives to leaves by key, and the fields that hold them."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from memmapdict.batch import json_rows
from memmapdict.batch.casts import cast, is_tensor, to_numpy
from memmapdict.batch.exact_ints import rounded_int
from memmapdict.batch.image_files import is_image_file, is_picture, naming, read_file
from memmapdict.batch.image_value import passes_through
from memmapdict.batch.ragged import Column
from memmapdict.batch.values import value_for
from memmapdict.compression import pixels
from memmapdict.container.memmapdict import MemmapDict
from memmapdict.container.new_fields import ImageKeys, field_of_files
from memmapdict.errors import SchemaError, inside
from memmapdict.schema import Field, Key, is_tree
from memmapdict.schema.image_layout import image_layout
from memmapdict.schema.infer import JSON_ADVICE, PATH_ADVICE, describe_or_json
from memmapdict.schema.keys import show
from memmapdict.schema.series import ARROW_TABLES, lineage
from memmapdict.schema.tree import DATACLASS, GROUPS, NAMED_TUPLE, walk

Sample = dict[Key, Any]
Fields = Mapping[Key, Field]
#: `leaves_of`, with the other arguments of one build.
Take = Callable[[Any], Sample]
_RECORDS = GROUPS | DATACLASS | NAMED_TUPLE
_PYTHON = (str, bytes, bool, int, float, complex, type(None))
#: The fields of Python's own values, which become json if a later sample has None.
_NULLABLE = {Field(dtype) for dtype in ("str", "bool", "int64", "float64")}
_JSON = Field("json")
_FLOATS, _FLOAT64 = {"bfloat16": 16, "float16": 16, "float32": 32, "float64": 64}, np.dtype("float64")


def leaves_of(sample: Any, names: Sequence[str] | None, images: ImageKeys, whole: Collection[Key] = ()) -> Sample:
    """A copy of a sample, which stays as it is if the dataset reuses its memory. `names` name a tuple's items.

    An image file that has a path becomes a dict of its `bytes` and its `path`. `whole` has the `json_keys` of the
    schema, if there is one.
    """
    if isinstance(sample, MemmapDict):
        sample = sample.read()
    if not is_tree(sample, _RECORDS):
        if lineage(sample.__class__) & ARROW_TABLES:
            raise SchemaError("it is a table, and would become one row", advice="Yield each row of its to_pylist().")
        if names is None and (sample is None or (type(sample) is list and sample and set(map(type, sample)) == {dict})):
            found = "None" if sample is None else "a list of dicts, as a batch of samples is"
            raise SchemaError(f"it is {found}", advice="If that is one row of a json leaf, name the leaf with keys=.")
        items = sample if _is_record(sample, names) else (sample,)
        if names is None:
            names = [str(position) for position in range(len(items))] if items is sample else ["data"]
        if len(items) != len(names):
            raise SchemaError(f"it has {len(items)} item{'s' * (len(items) != 1)} for the keys {list(names)}")
        sample = dict(zip(names, items, strict=True))
    leaves = walk(sample, True, _RECORDS, whole)[0]
    if any(isinstance(value, MemmapDict) for value in leaves.values()):  # rows of stores
        read = {key: one.read() if isinstance(one, MemmapDict) else one for key, one in leaves.items()}
        leaves = walk(read, True, whole={*whole, *(key for key, one in leaves.items() if type(one) is dict)})[0]
    return {
        key: (_plain if key in whole else _loaded if images(key) else _copied)(value, key)
        for key, value in images.whole(leaves).items()
    }


def size_of(sample: Sample) -> int:
    """About how many bytes it holds."""
    return sum(map(_size, sample.values()))


def field_of(key: Key, value: Any) -> Field | None:
    """None for an empty list, which says nothing of the rows that are not empty."""
    if isinstance(value, list) and not value:
        return None
    if isinstance(value, list) and isinstance(value[0], bytes):
        raise SchemaError(f"{show(key)} is a list of byte strings, and a leaf holds one a row. Join them.")
    try:
        return _JSON if value is None else describe_or_json(value, 0)[0]
    except SchemaError as error:
        raise inside(show(key), error) from None


def is_empty(value: Any) -> bool:
    """Whether this is `[]`, or an array of it: no boxes, say, whatever the shape and dtype of a box."""
    return not value if isinstance(value, list) else getattr(value, "shape", None) == (0,)


def widened(key: Key, field: Field, value: Any) -> Field:
    """The least change to an inferred field that makes room for this value, or no change if none would."""
    if value is None:
        return _JSON if replace(field, codec=None) in _NULLABLE else field
    if _spells_out(field, value):
        raise SchemaError(f"{show(key)} is an array, and was None or other JSON before", advice=JSON_ADVICE)
    if field.text:
        return field
    if field._has_image_codec and is_image_file(value):
        return _widened_image(field, field_of_files(key, value, 0)[0])
    if is_empty(value):
        return replace(field, shape=(None, *field.shape[1:])) if field.shape and field.shape != (0,) else field
    own = field_of(key, value)
    if own is None or own.text or len(own.shape) != len(field.shape):
        return field
    double = field.dtype == "int64" and own.dtype == "float64" and isinstance(value, float | list)
    double |= field.dtype in _FLOATS and rounded_int(field, value) is not None
    dtype = "float64" if double else own.dtype if is_finer(field, own.dtype, value) else field.dtype
    return replace(field, dtype=dtype, shape=field._shared_shape(own))


def _widened_image(field: Field, own: Field) -> Field:
    """A file is read with the channels of its field, so only colour among grey ones needs more of them."""
    first = image_layout("png", field.dtype, field.shape).channel_dim == 0  # type: ignore[union-attr]
    sides, channels = (field.shape[1:], field.shape[:1]) if first else (field.shape[:2], field.shape[2:])
    if sides != own.shape[:2]:
        sides = (None, None)
    if field.dtype == "uint8" and not channels and own.shape[2:] >= (3,):
        channels = (3,)
    return replace(field, shape=channels + sides if first else sides + channels)


def is_finer(field: Field, dtype: str, value: Any) -> bool:
    """Whether a value of this dtype is a wider kind of float than an inferred field, which would round it."""
    if field.dtype not in _FLOATS or dtype not in _FLOATS or _FLOATS[dtype] <= _FLOATS[field.dtype]:
        return False
    with np.errstate(all="ignore"):
        array = np.asarray(value, dtype)
        return not np.array_equal(array.astype(field.numpy).astype(dtype), array, equal_nan=True)


def rounds(fields: Fields, sample: Sample) -> bool:
    """Whether inferred fields would round some of a sample's numbers, or turn an array into text."""
    return any(
        _spells_out(field, sample[key])
        or is_finer(field, getattr(sample[key], "dtype", _FLOAT64).name, sample[key])
        or rounded_int(field, sample[key]) is not None
        for key, field in fields.items()
        if field.dtype == "json"
        or (field.numpy.kind not in "biu" and getattr(sample[key], "dtype", object) != field.numpy)
    )


def _spells_out(field: Field, value: Any) -> bool:
    """Whether an array would become JSON, which is not what a None among images, say, should lead to."""
    return field.dtype == "json" and isinstance(value, np.ndarray) and value.size > 1 and value.dtype.kind not in "OUT"


def check_keys(fields: Fields, sample: Sample) -> None:
    if sample.keys() != fields.keys():
        missing = [key for key in fields if key not in sample]
        key = missing[0] if missing else next(key for key in sample if key not in fields)
        advice = f"If the keys of {show(key[:-1])} vary, give it the dtype json in a schema." if key[1:] else ""
        problem = f"it lacks {show(key)}" if missing else f"it has {show(key)}, which the store lacks"
        raise SchemaError(problem, advice=advice)


def encode(fields: Fields, sample: Sample) -> list[Column]:
    """One row of each field. Unlike in an assignment, a scalar does not stand for an array."""
    check_keys(fields, sample)
    return [_encode(key, field, sample[key]) for key, field in fields.items()]


def _encode(key: Key, field: Field, value: Any) -> Column:
    if value is None and field.dtype != "json":
        raise SchemaError(f"{show(key)} is {field}, and the value is None", advice=JSON_ADVICE)
    if field.varying_dims or passes_through(field, value, ()):
        return value_for(key, field, value, ()).whole()
    array = None if isinstance(value, str | bytes) else to_numpy(value, key)
    if array is None or array.shape != field.shape:
        found = f"is {value!r:.40}" if array is None else f"has shape {list(array.shape)}"
        raise SchemaError(f"{show(key)} is {field}, and the value {found}")
    return cast(array, field.numpy, key)


def _is_record(sample: Any, names: Sequence[str] | None) -> bool:
    """Whether its items are leaves of their own. A list of numbers is one array, unless it has several names."""
    if isinstance(sample, tuple):
        return True
    if not isinstance(sample, list):
        return False
    if names is not None:
        return len(names) > 1
    return len({(type(item), getattr(item, "shape", None)) for item in sample}) > 1 and not all(
        isinstance(item, int | float) for item in sample
    )


def _loaded(file: Any, key: Key) -> Any:
    if not (isinstance(file, os.PathLike | dict) and is_image_file(file)):
        return pixels.upright(file) if is_picture(file) else _copied(file, key)
    with naming(key, "the value", file):
        return {"bytes": read_file(file), "path": file["path"] if isinstance(file, dict) else os.fspath(file)}


def _plain(value: Any, key: Key) -> Any:
    try:
        return json_rows.plain(value)
    except SchemaError as error:
        raise inside(show(key), error) from None


def _copied(value: Any, key: Key) -> Any:
    if type(value) in _PYTHON:
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, list | tuple | range):
        return [item if type(item) in _PYTHON else _copied(item, key) for item in value]
    if isinstance(value, dict):  # in a list, or of a TensorDict's json leaf
        return _plain(value, key)
    if is_tensor(value) or hasattr(value, "__array__"):
        return to_numpy(value, key).copy()
    if hasattr(type(value), "__array_interface__"):  # a PIL image, which makes new bytes each time that it is asked
        return to_numpy(value, key)
    if isinstance(value, int | float):  # as a member of an IntEnum is
        return np.asarray(value).item()
    if isinstance(value, os.PathLike):
        raise SchemaError(f"{show(key)}: a {type(value).__name__} cannot be stored", advice=PATH_ADVICE)
    advice = "A leaf holds arrays, images, numbers, str, bytes or JSON."
    raise SchemaError(f"{show(key)}: a {type(value).__name__} cannot be stored", advice=advice)


def _size(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_size, value.values()))
    if is_picture(value):
        return 4 * value.width * value.height
    if isinstance(value, list):
        return len(value) * _size(value[0]) if value else 0
    return value.nbytes if isinstance(value, np.ndarray) else sys.getsizeof(value)
