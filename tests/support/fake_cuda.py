"""Two GPUs and an mps device for a machine with none: as much of `torch.cuda` as says where and how a tensor moved."""

import contextlib
import dataclasses
import functools
import threading
from types import SimpleNamespace

import torch


@dataclasses.dataclass(eq=False)
class Stream:
    cuda: "FakeCuda"
    device: torch.device

    def synchronize(self):
        pass

    def record_event(self):
        """torch waits for a stream on its own GPU, and for an event on whichever is current."""
        return SimpleNamespace(synchronize=lambda: self.cuda.contexts.add(self.cuda.current_device()))


@functools.cache
def tensor_class(place):
    class OnDevice(torch.Tensor):
        device, is_cpu, is_cuda = place, False, place.type == "cuda"

        def record_stream(self, stream):
            self.readers.append(stream)

    return OnDevice


class FakeCuda:
    """As in CUDA, each thread starts on GPU 0 and its default stream, and choosing a GPU makes a context on it.

    A tensor that has moved has the `thread` and the `stream` that moved it, and the streams that are its `readers`.
    """

    def __init__(self, monkeypatch):
        self.contexts = set()
        self._local = threading.local()
        self._defaults = [Stream(self, torch.device("cuda", index)) for index in range(2)]
        for name in ("current_device", "set_device", "device", "current_stream", "set_stream", "stream", "Stream"):
            monkeypatch.setattr(torch.cuda, name, getattr(self, name))
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        empty, empty_like, to = torch.empty, torch.empty_like, torch.Tensor.to

        def fake_empty(*size, device=None, pin_memory=False, **options):
            return fake_to(empty(*size, **options), device)

        def fake_to(tensor, where=None, *others, non_blocking=False, **options):
            if not str(where).startswith(("cuda", "mps")):
                return to(tensor, where, *others, **options)
            device = self._indexed(where)
            if tensor.device == device:
                return tensor
            moved = tensor.clone().as_subclass(tensor_class(device))
            moved.thread, moved.stream, moved.readers = threading.current_thread(), self.current_stream(device), []
            return moved

        monkeypatch.setattr(torch, "empty", fake_empty)
        monkeypatch.setattr(torch, "empty_like", lambda tensor, pin_memory=False: empty_like(tensor))
        monkeypatch.setattr(torch.Tensor, "to", fake_to)
        monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)

    def current_device(self):
        return getattr(self._local, "index", 0)

    def set_device(self, device):
        self._local.index = self._indexed(device).index
        self.contexts.add(self._local.index)

    @contextlib.contextmanager
    def device(self, device):
        before = self.current_device()
        self.set_device(device)
        yield
        self._local.index = before  # torch takes care to make no context here

    def Stream(self, device=None):
        return Stream(self, self._indexed(device))

    def current_stream(self, device=None):
        index = self._indexed(device).index
        return getattr(self._local, f"stream{index}", self._defaults[index])

    def set_stream(self, stream):
        self.set_device(stream.device)
        setattr(self._local, f"stream{stream.device.index}", stream)

    @contextlib.contextmanager
    def stream(self, stream):
        before = self.current_stream(stream.device), self.current_stream()
        self.set_stream(stream)
        yield
        for earlier in before:
            self.set_stream(earlier)

    def _indexed(self, device):
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device or "cuda")
        if device.index is not None:
            return device
        return torch.device(device.type, self.current_device() if device.type == "cuda" else 0)
