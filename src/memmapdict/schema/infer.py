"""The field that describes a value. Of arrays, only shapes and dtypes are looked at."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from memmapdict.errors import BatchDimsError, RoundingError, SchemaError, reworded
from memmapdict.schema.dtypes import TEXT, dtype_name
from memmapdict.schema.field import Field
from memmapdict.schema.limits import MAX_DIMS
from memmapdict.schema.series import ARROW_COLUMNS, ARROW_TABLES, is_series, items_of_series, lineage
from memmapdict.schema.tree import is_non_tensor

Shape = tuple[int | None, ...]
ONE_ROW = "One row has batch_dims=0."
PATH_ADVICE = 'For that image, make a store where the key has the codec "jpeg" or "png". For its name, use str(path).'
JSON_ADVICE = "For any JSON value a row, give the key the dtype json in a schema."
_NUMBERS = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}
JSON_SCALARS = frozenset({str, int, float, bool, type(None)})
_WIDTH = list(_NUMBERS.values())
#: What to do with some things that are no leaves.
_ADVICE = {
    "pandas.DataFrame": "Give its columns: dict(frame).",
    **dict.fromkeys(ARROW_TABLES, f"Give its columns: {ARROW_COLUMNS}."),
    **dict.fromkeys(("datasets.Dataset", "torch.Dataset"), "For a dataset, use md.build."),
    "pathlib.PurePath": PATH_ADVICE,
}


class _Form(NamedTuple):
    """`dtype` is None for an empty list, which may stand for more dims than it shows. `loose`: Python numbers."""

    dtype: str | None
    shape: Shape
    loose: bool = False
    #: One of its Python ints that float64 would round, or 0.
    long_int: int = 0


def describe(value: Any, batch_dims: int) -> tuple[Field, tuple[int, ...]]:
    """The field of one leaf, and its batch size."""
    form = _form(value, 0)
    if form.dtype is None:
        raise SchemaError("an empty list has no dtype", advice="Give an empty array of the dtype that you mean.")
    batch, row = form.shape[:batch_dims], form.shape[batch_dims:]
    if len(batch) < batch_dims:
        raise BatchDimsError(f"its shape {list(batch)} has fewer than {batch_dims} batch dims", advice=ONE_ROW)
    if None in batch:
        raise SchemaError(f"its size varies in dim {batch.index(None)}, which is a batch dim")
    if form.dtype in TEXT and row:
        raise SchemaError(f"a {form.dtype} leaf has one value a row, and these rows have the shape {list(row)}")
    if is_non_tensor(value) and hasattr(value, "tensordicts") and None not in row:
        row = (None,) * len(row)  # A NonTensorStack is how sizes that vary are held, even when they happen to agree.
    return Field(form.dtype, row), tuple(size for size in batch if size is not None)


def describe_or_json(value: Any, batch_dims: int) -> tuple[Field, tuple[int, ...]]:
    """As `describe`, but plain JSON that no array could hold is json: lists of texts, records, or None among values.

    Numbers among texts, uneven depths, and a None for the whole leaf are slips as a rule, and stay errors.
    """
    try:
        return describe(value, batch_dims)
    except SchemaError as error:
        listed = is_non_tensor(value) or (isinstance(value, np.ndarray) and value.dtype.kind in "OUT")
        batch, rows = _rows(value.tolist() if listed else value, batch_dims)
        kinds = json_kinds(rows)
        if batch is not None and object not in kinds and value is not None:
            odd = kinds & {dict, type(None)} or (list in kinds and kinds - {list} == {str})
            if odd or (is_non_tensor(value) and kinds):  # the latter is how a batch has a json leaf
                return Field("json"), batch
        if isinstance(error, BatchDimsError) or error.advice or object in kinds:
            raise
        raise reworded(error, advice=JSON_ADVICE) from None


def json_kinds(values: Iterable[Any], depth: int = 0) -> set[type]:
    """The types in some values, at any depth. `object` stands for all that is not plain JSON, such as an array."""
    kinds: set[type] = set()
    for value in values:
        if type(value) in JSON_SCALARS:
            kinds.add(type(value))
        elif isinstance(value, list | tuple | dict) and depth < MAX_DIMS:
            inner = json_kinds(value.values() if isinstance(value, dict) else value, depth + 1)
            kinds |= inner | {dict if isinstance(value, dict) else list}
        elif isinstance(value, np.generic | np.ndarray) and not value.ndim and value.dtype.kind in "biufU":
            kinds.add(type(value.item()))
        else:
            kinds.add(str if isinstance(value, str) else object)
        if object in kinds:
            break
    return kinds


def _rows(value: Any, batch_dims: int) -> tuple[tuple[int, ...] | None, list[Any]]:
    """The batch size of nested lists, or None if they have none, and their rows."""
    batch, rows = [], [value]
    for _ in range(batch_dims):
        if not all(isinstance(row, list | tuple) for row in rows) or len(set(map(len, rows))) != 1:
            return None, rows
        batch.append(len(rows[0]))
        rows = [item for row in rows for item in row]
    return tuple(batch), rows


def _form(value: Any, depth: int) -> _Form:
    if depth > MAX_DIMS:
        raise SchemaError(f"it contains itself, or is past the limit of {MAX_DIMS} dims")
    if isinstance(value, str):
        return _Form("str", ())
    if isinstance(value, bytes | bytearray):
        return _Form("bytes", ())
    if is_non_tensor(value):
        return _form(value.tolist(), depth)
    if is_series(value.__class__):
        return _form(items_of_series(value), depth)
    if isinstance(value, list | tuple | range):
        return _stacked(value, depth)
    if isinstance(value, np.ndarray) and value.dtype.kind == "O":
        return _form(value.tolist(), depth + (not value.ndim))
    if getattr(value, "is_nested", False) is True and "jagged" not in str(value.layout):
        return _stacked(value.unbind(), depth)  # A strided nested tensor has no shape.
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        # The size that varies in a jagged tensor is a symbol.
        shape = tuple(int(size) if isinstance(size, int | np.integer) else None for size in value.shape)
        return _Form(dtype_name(value.dtype), shape)
    for kind, name in _NUMBERS.items():
        if isinstance(value, kind):
            return _Form(name, (), True, value if isinstance(value, int) and _is_long(value) else 0)
    found = "None" if value is None else f"a {type(value).__name__}"
    advice = next((_ADVICE[kind] for kind in _ADVICE if kind in lineage(value.__class__)), None)
    advice = "Give its state_dict()." if advice is None and hasattr(type(value), "state_dict") else advice
    if value is None or isinstance(value, dict):
        raise SchemaError(f"{found} can be stored only in a json leaf", advice=JSON_ADVICE)
    raise SchemaError(f"{found} cannot be stored", advice=advice or "A leaf holds arrays, numbers, str or bytes.")


def _is_long(number: int) -> bool:
    """Whether it has more significant bits than float64."""
    return abs(number) > 2**53 and abs(number) // (number & -number) > 2**53


def _stacked(items: Sequence[Any], depth: int) -> _Form:
    if not items:
        return _Form(None, (0,))
    one_kind = isinstance(items, range) or (
        type(items[0]) in (*_NUMBERS, str, bytes) and len(set(map(type, items))) == 1
    )
    telling = items[:1] if one_kind else items
    if one_kind and type(items[0]) is int and max(map(abs, items)) > 2**53:
        telling = [next(filter(_is_long, items), 0)]
    forms = dict.fromkeys(_form(item, depth + 1) for item in telling)
    form = functools.reduce(_merge, forms)
    return form._replace(shape=(len(items), *form.shape))


def _merge(left: _Form, right: _Form) -> _Form:
    """What describes both of two items of a list."""
    short, long = (left, right) if len(left.shape) <= len(right.shape) else (right, left)
    if len(short.shape) < len(long.shape) and short.dtype is not None:
        raise SchemaError(f"some of its items have {len(short.shape)} dims and some have {len(long.shape)}")
    shared = tuple(a if a == b else None for a, b in zip(short.shape, long.shape, strict=False))
    shape = shared + long.shape[len(shared) :]
    if left.dtype is None or right.dtype is None:
        return (right if left.dtype is None else left)._replace(shape=shape)
    if left.loose and right.loose:
        dtype, long_int = max(left.dtype, right.dtype, key=_WIDTH.index), left.long_int or right.long_int
        if long_int and dtype != "int64":
            shown = long_int if long_int.bit_length() <= 64 else f"an int of {long_int.bit_length()} bits"
            raise RoundingError(
                f"it has both ints and floats, and {dtype} cannot represent {shown}",
                advice="Make them all ints, or all floats.",
            )
        return _Form(dtype, shape, True, long_int)
    if left.dtype != right.dtype:
        raise SchemaError(f"some of its items are {left.dtype} and some are {right.dtype}")
    return _Form(left.dtype, shape)
