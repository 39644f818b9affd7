"""Moves batches to a device. For CUDA: through pinned memory, on a stream of its own, beside the training step."""

from __future__ import annotations

import copy
import dataclasses
import importlib
from collections.abc import Callable, Mapping
from typing import Any

from memmapdict.batch.backends import get_backend
from memmapdict.batch.casts import is_tensor
from memmapdict.schema.tree import is_non_tensor


class DeviceCopier:
    """`send` may run in any thread. The thread that will use the batch then calls `receive`."""

    def __init__(self, device: Any) -> None:
        self._torch: Any = importlib.import_module("torch")
        self._device = self._torch.empty(0, device=device).device  # with its index, as this thread sees it
        self._stream = self._torch.cuda.Stream(self._device) if self._device.type == "cuda" else None

    def send(self, batch: Any) -> Any:
        if self._stream is None:
            return _mapped(batch, lambda tensor: tensor.to(self._device), self._device)
        with self._torch.cuda.stream(self._stream):
            moved = _mapped(batch, self._upload, self._device)
        self._stream.synchronize()  # from here on, the memory that it came from may be reused
        return moved

    def receive(self, batch: Any) -> Any:
        """Keep CUDA's allocator from giving the batch's memory to the next copy while kernels still read it."""
        if self._stream is not None:
            _mapped(batch, self._record, self._device)
        return batch

    def _upload(self, tensor: Any) -> Any:
        if tensor.is_cpu and not tensor.is_nested:
            tensor = tensor.pin_memory()
        return tensor.to(self._device, non_blocking=True)

    def _record(self, tensor: Any) -> Any:
        for part in (tensor.values(), tensor.offsets()) if tensor.layout == self._torch.jagged else (tensor,):
            part.record_stream(self._torch.cuda.current_stream(self._device))
        return tensor


def _mapped(value: Any, change: Callable[[Any], Any], device: Any) -> Any:
    """Whatever a transform may return, with each tensor changed."""
    if is_tensor(value):
        return change(value)
    if isinstance(value, list | tuple):
        items = [_mapped(item, change, device) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if is_non_tensor(value):
        if hasattr(value, "tensordicts"):
            return type(value)(*(_mapped(item, change, device) for item in value.tensordicts))
        return type(value)(_mapped(value.data, change, device), batch_size=value.batch_size)
    if isinstance(value, Mapping):
        if not hasattr(value, "batch_size"):
            return {name: _mapped(item, change, device) for name, item in value.items()}
        leaves = {name: _mapped(value.get(name), change, device) for name in value.keys()}  # noqa: SIM118
        tree = [(name, place) for place, name in enumerate(leaves)]
        batch = get_backend("torch").assemble(tree, list(leaves.values()), value.batch_size)
        batch._device = device
        return batch
    if hasattr(value, "to"):
        return value.to(device)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, _mapped(getattr(value, field.name), change, device))
    return value
