"""Reading into the caller's own buffers: `out=`."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from memmapdict.batch.backends import get_backend
from memmapdict.batch.batch_type import BatchType
from memmapdict.batch.casts import check_storage, is_tensor, tensor_to_numpy, to_numpy
from memmapdict.batch.padding import SIZES, pad_into, sizes_key, squared
from memmapdict.batch.ragged import Ragged
from memmapdict.errors import SchemaError
from memmapdict.kernels.reasons import NeedsChecking
from memmapdict.kernels.types import Array, Shape
from memmapdict.schema import Field, Key, dtype_name, is_tree
from memmapdict.schema.field import ListField
from memmapdict.schema.keys import show
from memmapdict.schema.tree import walk
from memmapdict.system.memory_map import MemoryMap


class Buffers:
    """A caller's `out`, checked against a batch's fields before anything is written to it. `called` names it."""

    __slots__ = ("_batch", "_called", "_given", "_out", "_pad", "_type", "direct")

    def __init__(self, batch_type: BatchType, out: Any, batch: Shape, pad: Any = None, called: str = "`out`") -> None:
        self._type, self._out, self._batch, self._pad, self._called = batch_type, out, batch, pad, called
        self._given: dict[Key, Any] | None = None
        try:
            #: For each leaf, the array or tensor to gather straight into, if there is one.
            self.direct: list[Any] = batch_type.format.buffers(out, batch)
        except NeedsChecking:
            self.direct = []
        if not self.direct:
            self._given = self._check_all()
        mark_changed(self.direct if self._given is None else self._given.values())

    def fill(self, columns: Sequence[Any]) -> Any:
        """Put in `out` all that was not gathered straight into it, and return it."""
        for name, column, direct in zip(self._type.fields, columns, self.direct, strict=True):
            if column is direct:
                continue
            if direct is not None:
                to_numpy(direct, name)[...] = column  # NumPy skips the copy of an array onto itself
            elif not isinstance(column, Ragged):
                self._put(name, column)
            elif column.field.text:
                self._set(name, self._type.backend.column(column, self._batch))
            else:
                self._put_padded(name, column)
        return self._out

    def _check_all(self) -> dict[Key, Any]:
        out, fields, called = self._out, self._type.fields, self._called
        if not is_tree(out):
            raise TypeError(f"out must be a TensorDict or a dict of tensors or arrays, not {type(out).__name__}")
        if hasattr(out, "tensordicts"):
            raise TypeError("out is a lazy stack, whose leaves are copies. Use out.contiguous().")
        given, wanted = walk(out, False, whole=self._type.json_keys)[0], dict(fields)
        for name, field in fields.items():
            if field.varying_dims and not field.text:
                if self._pad is None:
                    raise SchemaError(f"{show(name)} varies in size, so reading it into {called} needs `pad`")
                if sizes_key(name, fields) in given:
                    lead, item = (field.shape[:1], field.item) if isinstance(field, ListField) else ((), field)
                    wanted[SIZES, *name] = Field("int64", (*lead, len(item.varying_dims)))
        if extra := given.keys() - wanted.keys():
            raise KeyError(f"{called} has {show(min(extra))}, which is not in the batch and would keep its old values")
        for name, field in wanted.items():
            if not field.text:
                self._check(name, field, given.get(name))
        self.direct = [None if field.varying_dims else _writable_array(given[name]) for name, field in fields.items()]
        return given

    def _check(self, name: Key, field: Field, buffer: Any) -> None:
        if buffer is None:
            raise KeyError(f"{self._called} has no {show(name)}. To read only some leaves, select() them.")
        shape = self._batch + field.shape
        if not (isinstance(buffer, np.ndarray) or (is_tensor(buffer) and not buffer.is_nested)):
            found = type(buffer).__name__
            raise SchemaError(f"{show(name)} in {self._called} must be a dense tensor or array, not {found}")
        given = tuple(buffer.shape)
        fits = given == shape or (
            len(given) == len(shape) and all(a in (None, b) for a, b in zip(shape, given, strict=True))
        )
        if not fits or dtype_name(buffer.dtype) != field.dtype:
            found = f"{dtype_name(buffer.dtype)}{list(given)}"
            raise SchemaError(f"{show(name)} in {self._called} is {found}, not {Field(field.dtype, shape)}")
        if isinstance(buffer, np.ndarray) and not buffer.flags.writeable:
            raise ValueError(f"{show(name)} in {self._called} is read-only")
        if is_tensor(buffer) and not check_storage(buffer, name) and (buffer.is_cpu or buffer.is_meta):
            raise SchemaError(f"{show(name)} in {self._called} has no memory to fill: it is sparse, meta or the like")

    def _put_padded(self, name: Key, rows: Ragged) -> None:
        buffer = (self._given or {})[name]
        room = tuple(buffer.shape)[len(self._batch) :]
        rows, lead = squared(rows, self._batch, self._pad, room[0])
        needed = lead[len(self._batch) :] + rows.padded_shape()
        if any(size > most for size, most in zip(needed, room, strict=True)):
            problem = f"{show(name)} in {self._called} has rows of {list(room)}, and this batch needs {list(needed)}"
            raise SchemaError(problem)
        if (array := _writable_array(buffer)) is None:
            array = np.empty(self._batch + room, rows.field.numpy)
        pad_into(array.reshape(len(rows), *array.shape[len(lead) :]), rows, self._pad, name)
        self._put(name, array)
        self._put((SIZES, *name), rows.sizes.reshape(*lead, rows.sizes.shape[1]))

    def _put(self, name: Key, array: Array) -> None:
        buffer = (self._given or {}).get(name)
        if buffer is None:
            self._set(name, self._type.backend.column(array, self._batch))
        elif (target := buffer if isinstance(buffer, np.ndarray) else _writable_array(buffer)) is not None:
            target[...] = array
        else:
            buffer.detach().copy_(get_backend("torch").column(array, self._batch))

    def _set(self, name: Key, value: Any) -> None:
        if not isinstance(self._out, dict):
            self._out.set(name, value)
            return
        node = self._out
        for part in name[:-1]:
            node = node.setdefault(part, {})
        node[name[-1]] = value


def mark_changed(buffers: Iterable[Any]) -> None:
    """Tell autograd, so that a graph that still holds one of these tensors raises in place of using its new values."""
    torch = sys.modules.get("torch")
    if torch and (tensors := [buffer for buffer in buffers if isinstance(buffer, torch.Tensor)]):
        torch.autograd.graph.increment_version(tensors)


def _writable_array(buffer: Any) -> Array | None:
    """A buffer's own memory, if that is contiguous, in this process, and holds the values as they are."""
    if is_tensor(buffer):
        if hasattr(buffer, "_handout") or not buffer.is_cpu or buffer.is_conj() or buffer.is_neg():
            return None
        buffer = tensor_to_numpy(buffer)
    elif isinstance(buffer, np.memmap) or MemoryMap.of_array(buffer):  # it may be the very rows that are being read
        return None
    return buffer if buffer.flags.c_contiguous and buffer.dtype.isnative else None
