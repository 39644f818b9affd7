"""Variable leaves as padded arrays, with their sizes beside them."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from memmapdict import kernels
from memmapdict.batch.casts import cast, cast_number, to_numpy
from memmapdict.batch.ragged import Column, Ragged
from memmapdict.errors import SchemaError
from memmapdict.kernels import pool
from memmapdict.kernels.types import INT64, Array, Shape
from memmapdict.schema import Field, Key
from memmapdict.schema.keys import show

SIZES = "sizes"


class Left(NamedTuple):
    """A `pad` that goes before each row, in every dim that varies."""

    pad: Any


def padding_of(pad: Any, padding_side: str) -> Any:
    """A user's two arguments as one, which is `pad` from here on. Its value is checked against each leaf later."""
    if padding_side == "right":
        return pad
    if padding_side != "left":
        raise ValueError(f'padding_side must be "right" or "left", not {padding_side!r:.40}')
    if pad is None:
        raise ValueError('padding_side="left" needs `pad`, the value to pad with')
    return Left(pad)


def padded(found: Mapping[Key, Column], batch: Shape, pad: Any) -> dict[Key, Column]:
    """With each variable leaf as one array, as large as its largest row, and its sizes. Text is left as it is."""
    result = dict(found)
    for name, rows in found.items():
        if isinstance(rows, Ragged) and not rows.field.text:
            rows, lead = squared(rows, batch, pad)
            room = rows.padded_shape()
            array = result[name] = pool.empty(lead + room, rows.field.numpy)
            pad_into(array.reshape(len(rows), *room), rows, pad, name)
            result[sizes_key(name, found)] = rows.sizes.reshape(*lead, rows.sizes.shape[1])
    return result


def squared(rows: Ragged, batch: Shape, pad: Any, least: int = 0) -> tuple[Ragged, Shape]:
    """Lists as one more batch dim, filled up with empty rows to at least that size: the rows, and that batch."""
    if not isinstance(rows.lists, np.ndarray):
        return rows, batch if rows.lists is None else (*batch, rows.lists)
    longest = int(rows.lists.max(initial=least))
    present = np.arange(longest)[:: -1 if type(pad) is Left else 1] < rows.lists[:, None]
    return rows.spread(present.ravel()), (*batch, longest)


def pad_into(out: Array, rows: Ragged, pad: Any, name: Key) -> None:
    """Put each row in the first corner of its row of `out`, or with `Left` the last. `out` is contiguous."""
    left = type(pad) is Left
    out[...] = _fill_value(pad.pad if left else pad, name, rows.field)
    if rows.field.varying_dims == (0,):  # then the corner is one span
        layout, places = rows.layout, np.arange(left, len(out) + left, dtype=INT64) * out[:1].nbytes
        kernels.copy_spans(rows.values, layout.places, layout.counts, out, places - layout.counts if left else places)
        return
    for target, row in zip(out, rows.rows(), strict=True):
        corner = map(slice, map(operator.sub, target.shape, row.shape), target.shape) if left else map(slice, row.shape)
        target[tuple(corner)] = row


def _fill_value(pad: Any, name: Key, field: Field) -> Array:
    """What `pad` asks this variable leaf to be padded with."""
    if isinstance(pad, bool) and field.dtype != "bool":
        raise TypeError(f"pad is the value to pad with, so {pad} would fill {show(name)} with {pad:d}. Give a number.")
    if isinstance(pad, Mapping):
        pad = pad.get(name, pad.get(name[0]) if len(name) == 1 else None)
        if pad is None:
            raise KeyError(f"`pad` has no value for {show(name)}")
    try:
        number = type(pad) in (int, float)
        fill = cast_number(pad, field.numpy, name) if number else cast(to_numpy(pad, name), field.numpy, name)
    except SchemaError:
        raise SchemaError(
            f"{show(name)} holds {field.dtype}, so it cannot be padded with {pad!r:.40}. `pad` may be a dict with a "
            "number for each variable leaf."
        ) from None
    if fill.ndim:
        raise SchemaError(f"`pad` must be a number, or a dict with a number for each variable leaf, not {pad!r:.40}")
    return fill


def sizes_key(name: Key, taken: Mapping[Key, Any]) -> Key:
    key = (SIZES, *name)
    if any(key[:depth] in taken for depth in range(1, len(key) + 1)):
        raise SchemaError(f"padding puts sizes under {show(key)}, and a leaf is in the way. Rename or exclude it.")
    return key
