"""Columns whose rows are arrays: lists, or the extension types that keep each array flat and its shape apart."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from memmapdict.kernels.types import INT64
from memmapdict.tables.arrays import UNKNOWN, NoArray, Unnested, numbers_of, unnested
from memmapdict.tables.arrow_types import innermost, is_list, part_of
from memmapdict.tables.library import pa


def holds_varying(kind: Any, hint: Mapping[str, Any]) -> bool:
    """Whether structs of this type are arrays, each with its `data` and its `shape`."""
    is_named = hint.get("type") == "varying tensor" and sorted(part.name for part in kind) == ["data", "shape"]
    return is_named and isinstance(_dims(kind, hint), int)


def _dims(kind: Any, hint: Mapping[str, Any]) -> Any:
    return getattr(kind.field("shape").type, "list_size", hint["dims"])


def reader_of(kind: Any, hint: Mapping[str, Any]) -> tuple[Callable[[Any], Unnested], Any, list[int | None]]:
    """How to take a piece of the column apart, the type of the elements, and the sizes that the type states."""
    order = hint.get("permutation") or []
    if pa.types.is_struct(kind):
        dims = _dims(kind, hint)
        return functools.partial(_varying, kind, dims, order), kind.field("data").type.value_type, [None] * dims
    inner, sizes = innermost(kind)
    if hint.get("type") == "tensor" and is_list(kind):
        stated = [hint["shape"][dim] for dim in order] or hint["shape"]
        return functools.partial(_fixed, kind, hint["shape"], order), inner, [*sizes[:-1], *stated]
    return functools.partial(unnested, kind=kind), inner, sizes


def _fixed(kind: Any, shape: list[int], order: list[int], array: Any) -> Unnested:
    values, shapes, nulls = unnested(array, kind)
    if not np.isin(shapes[:, -1], (UNKNOWN, math.prod(shape))).all():
        raise NoArray(f"has a row that is no array of the shape {shape}")
    if order != sorted(order):
        places = np.arange(len(values)).reshape(-1, *shape).transpose(0, *(dim + 1 for dim in order))
        values, shape = values.take(places.ravel()), [shape[dim] for dim in order]
    return Unnested(values, np.column_stack([shapes[:, :-1], np.where(shapes[:, -1:] < 0, UNKNOWN, shape)]), nulls)


def _varying(kind: Any, dims: int, order: list[int], array: Any) -> Unnested:
    (values, counts, nulls), (sizes, lengths, _) = (
        unnested(part_of(array, kind, name), kind.field(name).type) for name in ("data", "shape")
    )
    shapes, present = np.full((len(array), dims), UNKNOWN, INT64), counts[:, 0] != UNKNOWN
    if not np.array_equal(lengths[:, 0], np.where(present, dims, UNKNOWN)):
        raise NoArray("has arrays that differ in their number of dims")
    shapes[present] = numbers_of(sizes).reshape(-1, dims)
    if (shapes[present] < 0).any() or not np.array_equal(shapes[present].prod(axis=1), counts[present, 0]):
        raise NoArray("has an array that does not have its shape")
    if order != sorted(order) and len(values):
        rows = np.split(np.arange(len(values)), counts[present, 0].cumsum()[:-1])
        places = [row.reshape(shape).transpose(order).ravel() for row, shape in zip(rows, shapes[present], strict=True)]
        values = values.take(np.concatenate(places))
    return Unnested(values, shapes[:, order] if order else shapes, nulls)
