"""Gymnasium's spaces as Minari describes them in JSON: read from a dataset, and made for the leaves of a store."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from memmapdict.formats.entries import as_shape
from memmapdict.kernels.types import Shape
from memmapdict.schema import Field, Key

Space = dict[str, Any]
#: A space that has no members, after its key and its path in HDF5.
Leaf = tuple[Key, Key, Space]


def parsed(text: str) -> Space:
    """The space that Minari wrote. A bound that all of a Box shares becomes one number, so that an image's is short."""

    def shortened(node: dict[str, Any]) -> dict[str, Any]:
        for name in ("low", "high") if node.get("type") == "Box" else ():
            if len(values := np.unique(np.array(node[name]))) == 1:
                node[name] = values.item()
        return node

    space = json.loads(text, object_hook=shortened)
    for _, _, leaf in leaves(space):
        shape_of(leaf)  # which raises if it is damaged
    return space


def members(space: Space) -> dict[str, Space] | None:
    """The spaces in a Dict, or those in a Tuple as "0", "1" and so on."""
    if space["type"] == "Tuple":
        return {str(at): member for at, member in enumerate(space["subspaces"])}
    return dict(space["subspaces"]) if space["type"] == "Dict" else None


def leaves(space: Space, key: Key = (), hdf5: Key = ()) -> Iterator[Leaf]:
    if (inner := members(space)) is None:
        yield key, hdf5, space
    for name, member in (inner or {}).items():
        yield from leaves(member, (*key, name), (*hdf5, f"_index_{name}" if space["type"] == "Tuple" else name))


def shape_of(space: Space) -> Shape | None:
    """The shape of one value. None for a kind of space that Minari itself does not have."""
    match space["type"]:
        case "Box":
            return as_shape(space["shape"])
        case "MultiDiscrete":
            return np.shape(space["nvec"])
        case "MultiBinary":
            return as_shape(np.ravel(space["n"]).tolist())
        case "Discrete" | "Text":
            return ()
    return None


def describing(fields: Field | Mapping[str, Any], known: Any) -> Space:
    """The space of a field or of nested fields. It is `known` wherever that fits, and else the widest Box or a Text."""
    if isinstance(fields, Field):
        return _completed(known, fields) or _widest(fields)
    inner = {}
    with contextlib.suppress(LookupError, TypeError, ValueError):  # attrs may hold anything
        inner = members(known) or {}
    found = {name: describing(member, inner.get(name)) for name, member in fields.items()}
    if inner and known["type"] == "Tuple" and inner.keys() == found.keys():
        return {"type": "Tuple", "subspaces": [found[name] for name in inner]}
    return {"type": "Dict", "subspaces": found}


def _completed(known: Any, field: Field) -> Space | None:
    """A space with all that Minari's reader asks of it, if it describes this field."""
    with contextlib.suppress(LookupError, TypeError, ValueError):
        if (shape := shape_of(known)) is None or shape != field.shape or (known["type"] == "Text") != field.text:
            return None
        if field.text:
            return {**_widest(field), **known}
        if known["type"] == "Box" and _is_float(known.get("dtype", field.dtype)) == _is_float(field.dtype):
            bounds = {name: np.broadcast_to(known[name], shape).tolist() for name in ("low", "high")}
            return {"dtype": field.dtype, **known, **bounds}
        if known["type"] == "Discrete" and not _is_float(field.dtype):
            return {"dtype": "int64", "start": 0, **known, "n": int(known["n"])}
        if known["type"] == "MultiDiscrete" and not _is_float(field.dtype):
            return {"dtype": "int64", "start": np.zeros(shape, int).tolist(), **known}
        if known["type"] == "MultiBinary":
            return dict(known)
    return None


def _is_float(dtype: str) -> bool:
    return np.dtype(dtype).kind == "f"


def _widest(field: Field) -> Space:
    if field.text:
        return {"type": "Text", "min_length": 0, "max_length": 0, "charset": ""}
    if field.numpy.kind in "iu":
        limits: tuple[float, float] = (np.iinfo(field.numpy).min, np.iinfo(field.numpy).max)
    else:
        limits = (-np.inf, np.inf) if _is_float(field.dtype) else (0, 1)
    low, high = (np.full(as_shape(field.shape), limit, field.numpy).tolist() for limit in limits)
    return {"type": "Box", "dtype": field.dtype, "shape": list(field.shape), "low": low, "high": high}


def admit(space: Space, texts: list[str]) -> None:
    """Widen a Text so that it has these."""
    lengths = list(map(len, texts))
    space["min_length"], space["max_length"] = min(space["min_length"], *lengths), max(space["max_length"], *lengths)
    space["charset"] += "".join(sorted(set().union(*texts).difference(space["charset"])))
