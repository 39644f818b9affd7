"""Giving users memory that lies on a file."""

from __future__ import annotations

import contextlib
import inspect

from memmapdict.batch.backends import Origin
from memmapdict.engine.source import Table
from memmapdict.errors import FormatError, SchemaError
from memmapdict.kernels.types import Array
from memmapdict.schema import Key
from memmapdict.schema.keys import show
from memmapdict.system.memory_map import private_view


def hand_out(table: Table, key: Key, heap: bool, view: Array, writable: bool = True) -> Origin:
    """Handing out a writable view counts as a write. A handle that can no longer write can still read."""
    if writable and table.writable:
        with contextlib.suppress(FormatError, SchemaError):
            table.before_write()
            return Origin(table, key, heap, view, view, True)
    return Origin(table, key, heap, view, private_view(view), False)


class _Copy(Table):
    """Stands for the store behind values that were copied out of it, and refuses every write."""

    def __init__(self, key: Key, array: Array) -> None:
        self.path, self._key, self._array = "", key, array

    def array(self, key: Key) -> Array:
        return self._array

    def before_write(self) -> None:
        raise PermissionError(
            f"this is a view of a copy of {show(self._key)}, so a write would not reach the store. Assign to the leaf: "
            "leaf[index] = value. For a copy that you may change, use clone()."
        )


def copied(key: Key, array: Array) -> Origin:
    """A copy that its user may take for the leaf itself."""
    return Origin(_Copy(key, array), key, False, array, array, False)


def in_torch_save() -> bool:
    """`torch.save` is plain pickling to the object that it saves, and only the call stack tells them apart."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != "torch.serialization":
        frame = frame.f_back
    return frame is not None
