"""Variable leaves as padded arrays, with their sizes beside them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from memmapdict.batch.casts import cast, cast_number, to_numpy
from memmapdict.batch.ragged import Column, Ragged
from memmapdict.errors import SchemaError
from memmapdict.kernels import pool
from memmapdict.kernels.types import Array, Shape
from memmapdict.schema import Field, Key
from memmapdict.schema.keys import show

SIZES = "sizes"


def padded(found: Mapping[Key, Column], batch: Shape, pad: Any) -> dict[Key, Column]:
    """With each variable leaf as one array, as large as its largest row, and its sizes. Text is left as it is."""
    result = dict(found)
    for name, rows in found.items():
        if isinstance(rows, Ragged) and not rows.field.text:
            rows, lead = rows.squared(batch)
            room = rows.padded_shape()
            array = result[name] = pool.empty(lead + room, rows.field.numpy)
            rows.pad_into(array.reshape(len(rows), *room), fill_value(pad, name, rows.field))
            result[sizes_key(name, found)] = rows.sizes.reshape(*lead, rows.sizes.shape[1])
    return result


def fill_value(pad: Any, name: Key, field: Field) -> Array:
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
