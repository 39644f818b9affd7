"""Devices, where a batch is made in one thread and used in another. Each thread has its own current GPU and stream."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

from memmapdict.batch.backends import get_backend
from memmapdict.batch.casts import is_tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
#: The driver takes a smaller tensor as it is sooner than it could be pinned.
_PINNED_BYTES = 1 << 16


def checked_device(device: Any, backend: str) -> Any:
    """A `torch.device`, or None if nothing is to move. CUDA is not started."""
    if device is None or backend == "numpy":
        return device and get_backend(backend).to_device(None, device)
    get_backend(backend)  # imports torch
    return sys.modules["torch"].device(device)


def current_stream(device: Any = None) -> Any:
    """This thread's stream on a device, by default on its current GPU. None for no GPU, or until CUDA has started."""
    cuda = sys.modules.get("torch.cuda")
    if cuda and (device is None or device.type == "cuda") and cuda.is_initialized():
        return cuda.current_stream(device)
    return None


@contextlib.contextmanager
def on_stream(stream: Any) -> Iterator[None]:
    """Make a stream current, if it is not None, and its GPU too.

    The GPU comes first, or leaving the stream would go back to that of GPU 0, and make a context there.
    """
    if stream is None:
        yield
        return
    cuda = sys.modules["torch.cuda"]
    with cuda.device(stream.device), cuda.stream(stream):
        yield


def as_caller(work: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`work`, for another thread to run on the GPU and the stream that this one has now."""
    stream = current_stream()
    return work if stream is None else on_stream(stream)(work)


class DeviceCopier:
    """Moves batches to what a device means in the thread that makes this.

    `send` may run in any thread, and the thread that will use the batch then calls `receive`. Only tensors that are
    bound for CUDA move in `send`: through pinned memory, on a stream beside the training step's. Other devices need not
    take calls from a second thread, and what another object's `to` allocated there could not be kept from reuse.
    """

    def __init__(self, device: Any) -> None:
        self._to_device = get_backend("torch").to_device
        self._torch: Any = sys.modules["torch"]
        self._device = self._torch.empty(0, device=device).device
        self._stream = _copy_stream(self._device) if self._device.type == "cuda" else None

    def send(self, batch: Any) -> Any:
        if self._stream is None:
            return batch
        with on_stream(self._stream):
            moved = self._to_device(batch, self._device, self._upload)
            self._stream.synchronize()  # from here on, the memory that it came from may be reused
        return moved

    def receive(self, batch: Any) -> Any:
        if self._stream is None:
            return self._to_device(batch, self._device)
        return self._to_device(batch, self._device, functools.partial(self._adopt, current_stream(self._device)))

    def _upload(self, leaf: Any) -> Any:
        if not (self._parts(leaf) and leaf.is_cpu):
            return leaf
        if not leaf.is_nested and leaf.nbytes >= _PINNED_BYTES and not leaf.is_pinned():
            leaf = self._torch.empty_like(leaf, pin_memory=True).copy_(leaf)  # `pin_memory` refuses an expanded tensor
        return leaf.to(self._device, non_blocking=True)

    def _adopt(self, stream: Any, leaf: Any) -> Any:
        """Keep CUDA's allocator from giving the batch's memory to the next copy while kernels still read it."""
        leaf = leaf.to(self._device)
        for part in self._parts(leaf):
            part.record_stream(stream)
        return leaf

    def _parts(self, leaf: Any) -> list[Any]:
        """The dense tensors that hold all of a leaf's memory. Empty if they are not known."""
        if not is_tensor(leaf) or leaf.is_quantized:
            return []
        if leaf.layout == self._torch.jagged:
            return [part for part in (leaf.values(), leaf.offsets(), leaf.lengths()) if part is not None]
        return [leaf] if leaf.layout == self._torch.strided and not leaf.is_nested else []


@functools.cache
def _copy_stream(device: Any) -> Any:
    """One for each GPU. torch keeps freed memory for the stream that allocated it, so a new stream would take more."""
    return sys.modules["torch.cuda"].Stream(device)
