"""A tensor that stands for rows which lie on no file as an array, and reads them only when it is used.

TorchRL's samplers take `storage[:]` for each batch, to look at one small leaf. That must not decode every frame.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import is_tensor_collection

from memmapdict.batch.torch_compat import plainly
from memmapdict.container.leaf import Leaf
from memmapdict.engine.selection import Selection
from memmapdict.integrations._indices import as_tuple, is_integer_array
from memmapdict.integrations._journaled_ring import JournaledRing
from memmapdict.schema import Key
from memmapdict.schema.keys import show
from memmapdict.schema.tree import MAPPING, SEQUENCE, map_leaves

#: What is answered without reading: always, and unless the rows vary in size.
_DESCRIBING = {"dtype", "requires_grad", "element_size", "is_floating_point", "is_complex", "is_shared", "is_cuda"}
_MEASURING = {"shape", "size", "dim", "ndim", "numel", "nbytes", "layout", "is_nested", "__len__"}
_ON_CPU = {"device": torch.device("cpu"), "is_cpu": True, "is_meta": False}


class LazyRows(torch.Tensor):
    """Its own memory is on the meta device, so whatever gets past `__torch_function__` fails, and reads no garbage."""

    _ring: JournaledRing
    _key: Key
    _slots: range
    _write: Callable[[Any, Any], None]

    @classmethod
    def of(cls, ring: JournaledRing, key: Key, slots: range, write: Callable[[Any, Any], None]) -> LazyRows:
        """`write(index, data)` overwrites rows of the storage."""
        field = ring.fields[key]
        shape = len(slots), *(size or 0 for size in field.shape)
        rows = torch.empty(shape, dtype=getattr(torch, field.dtype), device="meta").as_subclass(cls)
        rows._ring, rows._key, rows._slots, rows._write = ring, key, slots, write
        return rows

    def stored(self) -> Leaf:
        """The same rows as the value of a write, which can then take images as they are stored."""
        return Leaf(self._ring.by_slot, self._key, Selection.of(self._places(slice(None))))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        name = func.__self__.__name__ if name == "__get__" else name
        first = kwargs.get("out", args[0] if args else None)
        if isinstance(first, cls):
            if name in _ON_CPU:
                return _ON_CPU[name]
            if name in _DESCRIBING or (name in _MEASURING and not first._ring.fields[first._key].varying_dims):
                with plainly():
                    return func(*args, **kwargs)
            if "out" in kwargs or kwargs.get("inplace") or _writes(name):
                raise first._only_whole_rows(name)
        args, kwargs = map_leaves((args, kwargs), _loaded, MAPPING | SEQUENCE, is_tensor_collection)
        return func(*args, **kwargs)

    def __getitem__(self, index: Any) -> Any:
        first, *rest = as_tuple(index) or (slice(None),)
        if isinstance(first, slice):
            rows = LazyRows.of(self._ring, self._key, self._slots[first], self._write)
            return _loaded(rows)[:, *rest] if rest else rows
        if type(first) is int:
            return self._read(self._places(first))[*rest,]
        return self._read(self._places(first)) if not rest and is_integer_array(first) else _loaded(self)[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        first, *rest = as_tuple(index) or (slice(None),)
        if rest:
            raise self._only_whole_rows("assigning to a part of a row")
        self._write(torch.from_numpy(self._places(first)), {self._key: value})

    def copy_(self, other: Any, non_blocking: bool = False) -> LazyRows:
        self[:] = other
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _loaded(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return _loaded(self)

    def _places(self, index: Any) -> Any:
        index = index.numpy(force=True) if isinstance(index, torch.Tensor) else index
        return np.array(np.arange(self._slots.start, self._slots.stop, self._slots.step)[index])

    def _read(self, places: Any) -> Any:
        plan = self._ring.by_slot.leaf(self._key)
        return plan.backend.column(self._ring.read(plan.gather_slots, places)[0], places.shape)

    def _only_whole_rows(self, what: str) -> RuntimeError:
        """No TypeError, which torch would take to mean that `x += 1` is to be tried as `x = x + 1`."""
        return RuntimeError(
            f"{show(self._key)} is compressed or varies in size, so {what} would write to a copy. Assign whole rows: "
            "buffer[index] = rows."
        )


def _loaded(value: Any) -> Any:
    return value._read(value._places(slice(None))) if isinstance(value, LazyRows) else value


def _writes(name: str) -> bool:
    in_place_operator = name.startswith("__i") and name not in ("__int__", "__index__", "__invert__", "__iter__")
    return in_place_operator or (name.endswith("_") and not name.endswith("__"))
