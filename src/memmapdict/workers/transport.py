"""Sends a result from one process to another: arrays through a reused file in memory, the rest as a pickle.

The receiver copies each array out, so what it gets is its own. There is no descriptor for each batch, and nothing in
/dev/shm to fill up or to leave behind.
"""

from __future__ import annotations

import io
import os
import pickle
import sys
import traceback
from typing import Any

import numpy as np

from memmapdict import system
from memmapdict.batch.backends import get_backend
from memmapdict.batch.casts import is_tensor, tensor_to_numpy
from memmapdict.kernels import pool
from memmapdict.kernels.types import Array


def pack(value: Any, fd: int) -> bytes:
    stream = io.BytesIO()
    with io.FileIO(fd, "r+", closefd=False) as file:
        file.seek(0)
        _Packer(stream, file).dump(value)
    return stream.getvalue()


def unpack(message: bytes, fd: int) -> Any:
    return _Unpacker(message, fd).load()


def portable(error: BaseException) -> BaseException:
    """The error with its traceback as a note; or a stand-in, if it would not survive pickling."""
    trace = "".join(traceback.format_exception(error)).rstrip()
    try:
        copy = pickle.loads(pickle.dumps(error))
        intact = type(copy) is type(error) and str(copy) == str(error)
    except Exception:
        intact = False
    if not intact:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.__notes__ = [*getattr(error, "__notes__", ()), f"In worker process {os.getpid()}:\n{trace}"]
    return copy


class _Packer(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, file: io.FileIO) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self._file = file

    def persistent_id(self, value: Any) -> Any:
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return "numpy", *self._put(value)
        if is_tensor(value) and type(value) is (torch := sys.modules["torch"]).Tensor:
            dense = value.layout == torch.strided and not (value.is_nested or value.is_quantized)
            return ("torch", *self._put(tensor_to_numpy(value))) if dense and value.is_cpu else None
        return None

    def reducer_override(self, value: Any) -> Any:
        """Unpickled, a jagged tensor would keep an id for its varying dim that means something else over there."""
        if is_tensor(value) and value.layout == sys.modules["torch"].jagged:
            dim = next(dim for dim, size in enumerate(value.shape) if not isinstance(size, int))
            return _jagged, (value.values(), value.offsets(), value.lengths(), dim)
        return NotImplemented

    def _put(self, array: Array) -> tuple[int, tuple[int, ...], np.dtype[Any]]:
        offset = self._file.tell()
        data = _bytes_of(np.ascontiguousarray(array))
        while data:
            data = data[self._file.write(data) :]
        return offset, array.shape, array.dtype


class _Unpacker(pickle.Unpickler):
    def __init__(self, message: bytes, fd: int) -> None:
        super().__init__(io.BytesIO(message))
        self._fd = fd

    def persistent_load(self, reference: Any) -> Any:
        backend, offset, shape, dtype = reference
        array = pool.empty(shape, dtype)
        if system.read_into(self._fd, _bytes_of(array), offset) < array.nbytes:
            raise EOFError("a worker's result was cut short")
        return get_backend(backend).column(array, ())


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _jagged(values: Any, offsets: Any, lengths: Any, dim: int) -> Any:
    sizes = offsets.diff() if lengths is None else lengths
    return sys.modules["torch"].nested.nested_tensor_from_jagged(
        values, offsets, lengths, dim, int(sizes.min()), int(sizes.max())
    )
