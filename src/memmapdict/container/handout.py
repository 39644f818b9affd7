"""Giving users memory that lies on a file."""

from __future__ import annotations

import inspect
import math

from memmapdict.disk.hosts import OtherHostError
from memmapdict.engine.plan import LeafPlan
from memmapdict.engine.selection import Selection
from memmapdict.engine.source import LeafLocation, Table
from memmapdict.errors import FormatError, SchemaError
from memmapdict.kernels.types import Array
from memmapdict.lazy import lazy
from memmapdict.schema import Field, Key, Schema, dtype_name
from memmapdict.schema.keys import show
from memmapdict.system.private_map import PrivateViews


class Handout:
    """The `array` that a user was given for a location: its own, or if it is not `writable`, a private view of it."""

    __slots__ = ("array", "location", "writable")

    def __init__(self, location: LeafLocation, array: Array, writable: bool) -> None:
        self.location, self.array, self.writable = location, array, writable


def map_for_user(location: LeafLocation, writable: bool = True) -> Handout:
    """Handing out a writable view counts as a write. A handle that can no longer write can still read."""
    if writable and location.table.writable:
        try:
            location.table.before_write()
            if location.table.observations:
                location.table.warn_of_next_obs([location.key])
            return Handout(location, location.array, True)
        except (FormatError, SchemaError, OtherHostError):
            pass
    if location.private is None:
        location.private = PrivateViews(location.array)
    return Handout(location, location.private.take(), False)


def copied(key: Key, array: Array) -> Handout:
    """A copy that its user may take for the leaf itself."""
    return Handout(LeafLocation(_OneArray(key, array, None), key, False, array), array, False)


def plan_of(location: LeafLocation) -> LeafPlan | None:
    """A plan for the rows along the first dim of a location's array, if each is contiguous. It outlives the key."""
    if not location.array[:1].flags.c_contiguous:
        return None
    table = _OneArray(location.key, location.array, location.table)
    location.plan = LeafPlan(table, "torch", location.key, location.key, table.schema.fields[location.key])
    return location.plan


class _OneArray(Table):
    """An array that lies in `owner`; or without one, values that were copied out of a store."""

    def __init__(self, key: Key, array: Array, owner: Table | None) -> None:
        self.path, self._key, self._array = owner.path if owner else "", key, array
        self.rows, self.slots = Selection.run(array.shape[:1]), math.prod(array.shape[:1])
        if owner:
            self.before_write = owner.before_write  # type: ignore[method-assign]
            self.inodes = owner.inodes  # type: ignore[method-assign]

    @lazy
    def schema(self) -> Schema:
        return Schema._of({self._key: Field(dtype_name(self._array.dtype), self._array.shape[1:])})

    def array(self, key: Key) -> Array:
        return self._array

    def before_write(self) -> None:
        raise PermissionError(
            f"this is a view of a copy of {show(self._key)}, so a write would not reach the store. Assign to the leaf: "
            "leaf[index] = value, or store[key] = value, if the store can be written. For a copy that you may change, "
            "use clone()."
        )


def in_torch_save() -> bool:
    """`torch.save` is plain pickling to the object that it saves, and only the call stack tells them apart."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != "torch.serialization":
        frame = frame.f_back
    return frame is not None
