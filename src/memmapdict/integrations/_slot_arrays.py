"""The leaves of a buffer as Stable-Baselines3's arrays: `[slot, env, ...]`, whether or not a slot holds a step."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from memmapdict.batch.casts import cast, to_numpy
from memmapdict.disk.ring import Copied, read_live
from memmapdict.engine.index import expand, is_basic, takes_dim
from memmapdict.engine.slices import check_exact
from memmapdict.kernels.types import Array
from memmapdict.replay import ReplayBuffer
from memmapdict.replay.base import ring_of
from memmapdict.schema import Key
from memmapdict.schema.keys import show


def by_slot(buffer: ReplayBuffer, key: Key, envs: int, dtype: Any = None) -> Any:
    """A view of the leaf's file. If that is compressed, or is to be seen as another `dtype`, a `SlotArray`."""
    store = ring_of(buffer).store
    field = store.schema.fields[key]
    if field.codec or dtype:
        return SlotArray(buffer, key, envs, np.dtype(dtype or field.numpy))
    array = store.array(key).reshape(buffer.capacity // envs, envs, *field.shape)
    if store.writable:
        store.before_write()
        return array
    return _read_only(array)


def check_own(own: Any, value: Any, name: str) -> None:
    """`buffer.rewards *= 2` ends by assigning the array to itself. No other can take its place.

    To copy the values in would change what earlier names of the array hold, which in SB3 stay as they were.
    """
    if isinstance(own, ArraysByName):
        if isinstance(value, Mapping) and value.keys() == own.keys():
            return own.update(value)
        name += "[name]"
    elif isinstance(own, SlotArray):
        if isinstance(value, SlotArray) and value._buffer is own._buffer and value._key == own._key:
            return None
    elif isinstance(value, np.ndarray) and value.__array_interface__ == own.__array_interface__:
        return None
    raise TypeError(
        f"buffer.{name} is in a file, so it cannot be replaced. Write to it with buffer.{name}[:] = value, "
        "which keeps its shape and dtype."
    )


class ArraysByName(dict[str, Any]):
    """Dict observations, whose arrays cannot be replaced."""

    def __init__(self, arrays: Mapping[str, Any], attribute: str) -> None:
        super().__init__(arrays)
        self._attribute = attribute

    def __setitem__(self, name: str, value: Any) -> None:
        check_own(self[name], value, f"{self._attribute}[{name!r}]")

    update = MutableMapping.update

    def __ior__(self, other: Any) -> ArraysByName:  # type: ignore[misc,override]
        self.update(other)
        return self

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class SlotArray(NDArrayOperatorsMixin):
    """Reads the rows that are indexed, and writes those that are assigned.

    Where NumPy would give a view it gives a read-only copy, so that a write to that raises.
    """

    __slots__ = ("_buffer", "_field", "_key", "dtype", "shape")  # so that `array.flat = 0` raises

    def __init__(self, buffer: ReplayBuffer, key: Key, envs: int, dtype: np.dtype[Any]) -> None:
        self._buffer, self._key, self._field = buffer, key, ring_of(buffer).store.schema.fields[key]
        self.shape, self.dtype = (buffer.capacity // envs, envs, *(size or 0 for size in self._field.shape)), dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        return bool(self[...])

    def __repr__(self) -> str:
        return f"<{show(self._key)} of {str(self._buffer.path)!r}: {self.dtype}{list(self.shape)}>"

    def __getitem__(self, index: Any) -> Any:
        block, within, _, _ = self._block(entries := expand(index, self.shape))
        return (_read_only(block) if is_basic(entries) else block)[within]

    def __setitem__(self, index: Any, value: Any) -> None:
        entries, ring = expand(index, self.shape), ring_of(self._buffer)
        value = cast(to_numpy(value, self._key), self._field.numpy, self._key)
        if any(not isinstance(entry, slice) or entry != slice(None) for entry in [*filter(takes_dim, entries)][2:]):
            check_exact(ring.plan.leaf(self._key))

        def write() -> None:
            block, within, touched, slots = self._block(entries)
            block[within] = value
            if not self._field.codec:
                ring.store.before_write()
                ring.store.array(self._key)[slots] = block[touched]
                return
            first, stop = ring.live()
            if (empty := (ids := first + (slots - first) % ring.capacity) >= stop).any():
                slot = slots[empty][0] // self.shape[1]
                raise IndexError(f"{show(self._key)} is compressed, so slot {slot:,} needs a step before it is written")
            ring.update(ids, {self._key: block[touched]})

        ring.under_lock(write)

    def fill(self, value: Any) -> None:
        self[...] = value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError(f"{self!r} is not one array, so it cannot be had without a copy")
        return np.array(self[...], dtype) if copy else np.asarray(self[...], dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "at":  # which writes even to an array that is read-only
            return NotImplemented
        inputs = tuple(each[...] if isinstance(each, SlotArray) else each for each in inputs)
        options = {name: each[...] if isinstance(each, SlotArray) else each for name, each in options.items()}
        if not isinstance(target := options.get("out", [None])[0], SlotArray):
            return getattr(ufunc, method)(*inputs, **options)
        target[...] = getattr(ufunc, method)(*inputs, **{**options, "out": target[...].copy()})
        return target

    def __getattr__(self, name: str) -> Any:
        """NumPy's other attributes and methods. All but those of the size read every row."""
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a buffer's array has no attribute {name!r}")
        sized = name in ("ndim", "size", "itemsize", "nbytes")
        return getattr(np.broadcast_to(np.zeros((), self.dtype), self.shape) if sized else self[...], name)

    def __reduce__(self) -> Any:
        """A copy or a pickle has the values, as an array's does."""
        return np.array, (self[...],)

    def _block(self, entries: list[Any]) -> tuple[Array, tuple[Any, ...], Array, Array]:
        """Read the rows that an index touches, into an array of the slots and envs that it names.

        Gives that array, the index for it, a mask of the touched rows, and their slots in the ring.
        """
        within, named = list(entries), []
        dims = [at for at, entry in enumerate(entries) if takes_dim(entry)][:2]
        for at, size in zip(dims, self.shape, strict=False):
            if isinstance(entry := entries[at], slice):
                positions, within[at] = np.arange(*entry.indices(size)), slice(None)
            else:
                positions, which = np.unique(entry, return_inverse=True)
                within[at] = 0 if type(entry) is int else which.reshape(entry.shape)
            named.append(positions)
        touched = np.zeros([len(positions) for positions in named], bool)
        touched[tuple(within[at] for at in dims)] = True
        steps, envs = touched.nonzero()
        slots = named[0][steps] * self.shape[1] + named[1][envs]
        block = np.zeros(touched.shape + self.shape[2:], self.dtype)
        held, rows = self._read(slots)
        block[steps[held], envs[held]] = rows
        return block, tuple(within), touched, slots

    def _read(self, slots: Array) -> tuple[Any, Any]:
        """Which of these slots have a row, and those rows. A compressed leaf has one only where there is a step."""
        ring = ring_of(self._buffer)
        if not self._field.codec:
            return slice(None), ring.store.array(self._key)[slots]

        def copy(first: int, stop: int, _: object) -> Copied[Any]:
            held = (ids := first + (slots - first) % ring.capacity) < stop
            return (held, ring.plan.leaf(self._key).gather_slots(slots[held])[0]), first, ids[held]

        return read_live(ring, copy, tries=1)


def _read_only(array: Array) -> Array:
    array.flags.writeable = False
    return array
