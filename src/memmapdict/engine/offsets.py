"""The `offsets` and `edge` of a window, checked: which steps around its anchor each leaf has."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from memmapdict.batch.arguments import check_int
from memmapdict.batch.casts import cast, is_tensor, to_numpy
from memmapdict.errors import SchemaError
from memmapdict.kernels.types import INT64, Array
from memmapdict.schema import Field, Key
from memmapdict.schema.field import over_time
from memmapdict.schema.keys import as_key, show, suggestion

IS_PAD = "is_pad"
REPEAT = "repeat"
MOST_OFFSETS = 1 << 24
_FARTHEST = 1 << 48


class Offsets:
    """`offsets` and `edge` are as `MemmapDict.windows` takes them, for steps with these fields and groups."""

    def __init__(self, offsets: Any, edge: Any, fields: Mapping[Key, Field], groups: Collection[Key] = ()) -> None:
        named = _named(offsets, fields, groups)
        self.edge = _checked_edge(edge)
        #: The int64 offsets of each leaf that has a time dim. Those that were named together share one array.
        self.steps: dict[Key, Array] = {
            key: named[key[:depth]] for key in fields for depth in range(len(key) + 1) if key[:depth] in named
        }
        #: The same for each mask, by its key.
        self.masks: dict[Key, Array] = {} if edge is None else {(IS_PAD, *name): own for name, own in named.items()}
        if self.masks and ((IS_PAD,) in fields or (IS_PAD,) in groups):
            raise SchemaError(f"windows with an edge add the key {IS_PAD!r}, which is taken. Rename or exclude it.")
        #: The fields of a window, and then those of the masks.
        self.fields = {
            key: over_time(field, len(self.steps[key]), key) if key in self.steps else replace(field, codec=None)
            for key, field in fields.items()
        } | {key: Field("bool", (len(own),)) for key, own in self.masks.items()}
        #: Whether steps past an edge are filled: with `fills` in the dense leaves, and empty in the others.
        self.filled = self.edge not in (None, REPEAT)
        dense = [key for key in self.steps if self.filled and not fields[key].varying_dims]
        self.fills: dict[Key, Array] = {key: _fill(self.edge, key, fields[key]) for key in dense}
        #: How many steps a window reaches back and ahead from its anchor. Neither is negative.
        self.before = max([0, *(-int(own.min()) for own in named.values())])
        self.after = max([0, *(int(own.max()) for own in named.values())])

    def renamed(self, keys: Mapping[Key, Key]) -> Offsets:
        """Only some leaves and masks, by their new keys. The window's reach stays."""
        found = copy.copy(self)
        for name in ("steps", "masks", "fields", "fills"):
            own = getattr(self, name)
            setattr(found, name, {new: own[old] for new, old in keys.items() if old in own})
        return found

    def same_as(self, other: Offsets) -> bool:
        def spelt(offsets: Offsets) -> object:
            arrays = {key: own.tobytes() for key, own in (offsets.steps | offsets.masks).items()}
            fills = {key: fill.tobytes() for key, fill in offsets.fills.items()}
            return arrays, fills, offsets.filled, (offsets.before, offsets.after) if offsets.edge is None else None

        return spelt(self) == spelt(other)


def _named(offsets: Any, fields: Mapping[Key, Field], groups: Collection[Key]) -> dict[Key, Array]:
    """By key or group. The empty key stands for all."""
    if not isinstance(offsets, Mapping):
        return {(): _as_array(offsets, "offsets")}
    named: dict[Key, Array] = {}
    for given, own in offsets.items():
        name = as_key(given)
        if name not in fields and name not in groups:
            raise KeyError(f"`offsets` names {show(name)}, which is no key. {suggestion(name, [*fields, *groups])}")
        if name in named:
            raise ValueError(f"`offsets` names {show(name)} twice")
        named[name] = _as_array(own, f"the offsets of {show(name)}")
    for name in named:
        if group := next((name[:depth] for depth in range(1, len(name)) if name[:depth] in named), None):
            raise ValueError(
                f"`offsets` names both {show(name)} and its group {show(group)}. Name its keys one by one."
            )
    return named


def _as_array(offsets: Any, what: str) -> Array:
    if not isinstance(offsets, list | tuple | range) and not getattr(offsets, "ndim", 0):
        if isinstance(offsets, bool) or not hasattr(offsets, "__index__"):
            raise TypeError(f"{what} must be a number of steps, or a list or range of ints, not {offsets!r:.40}")
        return np.arange(check_int(f"{what}, as a number of steps,", offsets, 1, MOST_OFFSETS), dtype=INT64)
    if not len(offsets[:1]) or len(offsets[MOST_OFFSETS:][:1]):
        raise ValueError(f"{what} must have from 1 to {MOST_OFFSETS:,} steps")
    array = to_numpy(offsets, ("offsets",)) if is_tensor(offsets) else np.array(offsets, object)
    if array.ndim != 1 or not all(isinstance(item, int | np.integer) and type(item) is not bool for item in array):
        advice = "For times in seconds, give round(seconds * fps)."
        raise TypeError(f"{what} count steps, so they must be ints, not {offsets!r:.60}. {advice}")
    if max(int(array.max()), -int(array.min())) > _FARTHEST:
        raise ValueError(f"{what} must be within {_FARTHEST:,} steps of the anchor")
    return array.astype(INT64)


def _checked_edge(edge: Any) -> Any:
    if edge is None or (isinstance(edge, str) and edge == REPEAT):
        return edge
    if isinstance(edge, bool) or not isinstance(edge, numbers.Real):
        kind = ValueError if isinstance(edge, str) else TypeError
        raise kind(f'edge must be None, "repeat" or a number to fill with, not {edge!r:.40}')
    return edge


def _fill(edge: Any, key: Key, field: Field) -> Array:
    try:
        return cast(to_numpy(edge, key), field.numpy, key)
    except SchemaError:
        problem = f"{show(key)} holds {field.dtype}, so it cannot be filled with edge={edge!r:.40}"
        raise SchemaError(problem, advice='Use 0 or "repeat".') from None
