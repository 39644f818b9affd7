"""Moves batches to a device. For CUDA: through pinned memory, on a stream of its own, beside the training step."""

from __future__ import annotations

import importlib
from typing import Any

from memmapdict.batch.backends import get_backend
from memmapdict.batch.casts import is_tensor


class DeviceCopier:
    """`send` may run in any thread. The thread that will use the batch then calls `receive`.

    Only tensors that are bound for CUDA move in `send`. Other devices need not take calls from a second thread, and
    what another object's `to` allocated on this stream could not be kept from reuse.
    """

    def __init__(self, device: Any) -> None:
        self._torch: Any = importlib.import_module("torch")
        self._to_device = get_backend("torch").to_device
        self._device = self._torch.empty(0, device=device).device  # with its index, as this thread sees it
        self._stream = self._torch.cuda.Stream(self._device) if self._device.type == "cuda" else None

    def send(self, batch: Any) -> Any:
        if self._stream is None:
            return batch
        # The device first, or leaving the stream would go back to that of GPU 0, and make a context there.
        with self._torch.cuda.device(self._device), self._torch.cuda.stream(self._stream):
            moved = self._to_device(batch, self._device, self._upload)
        self._stream.synchronize()  # from here on, the memory that it came from may be reused
        return moved

    def receive(self, batch: Any) -> Any:
        return self._to_device(batch, self._device, None if self._stream is None else self._adopt)

    def _upload(self, leaf: Any) -> Any:
        if not is_tensor(leaf):
            return leaf
        return (leaf.pin_memory() if leaf.is_cpu and not leaf.is_nested else leaf).to(self._device, non_blocking=True)

    def _adopt(self, leaf: Any) -> Any:
        """Keep CUDA's allocator from giving the batch's memory to the next copy while kernels still read it."""
        if not is_tensor(leaf):
            return leaf.to(self._device)
        for part in (leaf.values(), leaf.offsets()) if leaf.layout == self._torch.jagged else (leaf,):
            part.record_stream(self._torch.cuda.current_stream(self._device))
        return leaf
