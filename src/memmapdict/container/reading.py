"""Reading into the caller's buffers, and padding variable leaves."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from memmapdict.batch.backends import Backend, get_backend, tree_of
from memmapdict.batch.casts import cast, is_tensor, tensor_to_numpy, to_numpy
from memmapdict.batch.ragged import Column, Ragged
from memmapdict.container.columns import Columns
from memmapdict.errors import SchemaError
from memmapdict.kernels import pool
from memmapdict.kernels.types import Array, Shape
from memmapdict.schema import Field, Key, dtype_name, is_tree
from memmapdict.schema.keys import show
from memmapdict.schema.tree import walk
from memmapdict.system import memory_map

SIZES = "sizes"


def read(columns: Columns, numbers: Array, out: Any, pad: Any) -> Any:
    """These rows as a new batch, or in `out`."""
    if out is None:
        if pad is None:
            return columns.gather(numbers)
        found = padded(dict(zip(columns.fields, columns.copier.gather(numbers), strict=True)), numbers.shape, pad)
        return columns.backend.batch(tree_of(list(found), columns.groups), list(found.values()), numbers.shape)
    buffers = Buffers(out, columns.fields, numbers.shape, pad)
    arrays = columns.copier.gather(numbers.copy(), buffers.direct(list(columns.fields)))  # `out` may hold the index
    return buffers.fill(dict(zip(columns.fields, arrays, strict=True)), columns.backend)


def padded(found: Mapping[Key, Column], batch: Shape, pad: Any) -> dict[Key, Column]:
    """With each variable leaf as one array, as large as its largest row, and its sizes. Text is left as it is."""
    result = dict(found)
    for name, rows in found.items():
        if isinstance(rows, Ragged) and not rows.field.text:
            array = result[name] = pool.empty(batch + rows.padded_shape(), rows.field.numpy)
            _pad_into(array, rows, name, batch, pad)
            result[_sizes_key(name, found)] = rows.sizes.reshape(*batch, rows.sizes.shape[1])
    return result


class Buffers:
    """A caller's `out`, checked against the fields of a batch before anything is written to it."""

    def __init__(
        self, out: Any, fields: Mapping[Key, Field], batch: Shape, pad: Any = None, called: str = "`out`"
    ) -> None:
        if not is_tree(out):
            raise TypeError(f"out must be a TensorDict or a dict of tensors or arrays, not {type(out).__name__}")
        if hasattr(out, "tensordicts"):
            raise TypeError("out is a lazy stack, whose leaves are copies. Use out.contiguous().")
        self._out, self._batch, self._pad, self._called = out, batch, pad, called
        self._given = walk(out, unwrap=False)[0]
        #: The memory of each buffer that can be written to as it is.
        self._arrays: dict[Key, Array] = {}
        wanted = dict(fields)
        for name, field in fields.items():
            if field.varying_dims and not field.text:
                if pad is None:
                    raise SchemaError(f"{show(name)} varies in size, so reading it into {called} needs `pad`")
                if _sizes_key(name, fields) in self._given:
                    wanted[SIZES, *name] = Field("int64", (len(field.varying_dims),))
        if extra := self._given.keys() - wanted.keys():
            raise KeyError(f"{called} has {show(min(extra))}, which is not in the batch and would keep its old values")
        for name, field in wanted.items():
            if not field.text:
                self._check(name, field)
        mark_changed(self._given.values())

    def direct(self, names: Sequence[Key]) -> list[Array | None]:
        """For each of these leaves, the memory to gather into, if there is such."""
        return [self._arrays.get(name) for name in names]

    def fill(self, found: Mapping[Key, Column], backend: Backend) -> Any:
        """Put in `out` all that was not gathered straight into it, and return it."""
        for name, column in found.items():
            if not isinstance(column, Ragged):
                self._put(name, column, backend)
            elif column.field.text:
                self._set(name, backend.column(column, self._batch))
            else:
                array = _writable_array(self._given[name])
                if array is None:
                    array = np.empty(tuple(self._given[name].shape), column.field.numpy)
                _pad_into(array, column, name, self._batch, self._pad)
                self._put(name, array, backend)
                self._put((SIZES, *name), column.sizes.reshape(*self._batch, column.sizes.shape[1]), backend)
        return self._out

    def _check(self, name: Key, field: Field) -> None:
        buffer = self._given.get(name)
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
        if not field.varying_dims and (array := _writable_array(buffer)) is not None:
            self._arrays[name] = array

    def _put(self, name: Key, array: Array, backend: Backend) -> None:
        buffer = self._given.get(name)
        if buffer is None:
            self._set(name, backend.column(array, self._batch))
        elif array is not self._arrays.get(name):
            target = buffer if isinstance(buffer, np.ndarray) else _writable_array(buffer)
            if target is not None:
                target[...] = array  # NumPy skips the copy of an array onto itself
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
    if tensors := [buffer for buffer in buffers if is_tensor(buffer)]:
        sys.modules["torch"].autograd.graph.increment_version(tensors)


def _writable_array(buffer: Any) -> Array | None:
    """A buffer's own memory, if that is contiguous, in this process, and holds the values as they are."""
    if is_tensor(buffer):
        if hasattr(buffer, "_origin") or not buffer.is_cpu or buffer.is_conj() or buffer.is_neg():
            return None
        buffer = tensor_to_numpy(buffer)
    elif isinstance(buffer, np.memmap) or memory_map.MemoryMap.of_array(
        buffer
    ):  # it may be the very rows that are being read
        return None
    return buffer if buffer.flags.c_contiguous and buffer.dtype.isnative else None


def _pad_into(array: Array, rows: Ragged, name: Key, batch: Shape, pad: Any) -> None:
    room = array.shape[len(batch) :]
    if any(needed > size for needed, size in zip(rows.padded_shape(), room, strict=True)):
        raise SchemaError(
            f"{show(name)} in `out` has rows of {list(room)}, and this batch needs {list(rows.padded_shape())}"
        )
    rows.pad_into(array.reshape(len(rows), *room), _fill_value(pad, name, rows.field))


def _fill_value(pad: Any, name: Key, field: Field) -> Array:
    """What `pad` asks this variable leaf to be padded with."""
    if isinstance(pad, bool) and field.dtype != "bool":
        raise TypeError(f"pad is the value to pad with, so {pad} would fill {show(name)} with {pad:d}. Give a number.")
    if isinstance(pad, Mapping):
        pad = pad.get(name, pad.get(name[0]) if len(name) == 1 else None)
        if pad is None:
            raise KeyError(f"`pad` has no value for {show(name)}")
    try:
        fill = cast(to_numpy(pad, name), field.numpy, name)
    except SchemaError:
        raise SchemaError(
            f"{show(name)} holds {field.dtype}, so it cannot be padded with {pad!r:.40}. `pad` may be a dict with a "
            "number for each variable leaf."
        ) from None
    if fill.ndim:
        raise SchemaError(f"`pad` must be a number, or a dict with a number for each variable leaf, not {pad!r:.40}")
    return fill


def _sizes_key(name: Key, taken: Mapping[Key, Any]) -> Key:
    key = (SIZES, *name)
    if any(key[:depth] in taken for depth in range(1, len(key) + 1)):
        raise SchemaError(f"padding puts sizes under {show(key)}, and a leaf is in the way. Rename or exclude it.")
    return key
