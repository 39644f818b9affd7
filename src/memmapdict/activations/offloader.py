"""`offload`: tensors that are saved for the backward pass wait in files."""

from __future__ import annotations

import contextlib
import errno
import operator
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from memmapdict import system
from memmapdict.batch.casts import has_memory
from memmapdict.batch.devices import current_stream, on_stream
from memmapdict.batch.torch_compat import require
from memmapdict.system import removal
from memmapdict.system.memory_map import MemoryMap, crowded
from memmapdict.system.paths import PathLike, absolute

#: How far ahead of the backward pass the disk is asked to read.
_AHEAD_BYTES = 1 << 28
#: How much of a device's tensor is in host memory at a time.
_STEP_BYTES = 1 << 26
#: Kernels choose their order of summation by alignment, so a tensor comes back with the alignment that it had.
_ALIGNMENT = 512
#: glibc keeps freed tensors' memory, as holes between the graph's small objects that are too tight to use again.
#: It is told to give that back after this much has moved, either way.
_TRIM_BYTES = 1 << 28


def offload(directory: PathLike, *, min_bytes: int = 1 << 20) -> _Blocks:
    """Inside the `with` block, large tensors that are saved for the backward pass go to files.

    Parameters stay. `backward()` may come inside the block or after it. The files have no names, so their space returns
    when the graph is freed or the process ends, however that happens.

    Args:
        directory: Where the files go. It is made if it is missing.
        min_bytes: Smaller tensors stay in memory.

    Returns:
        A context manager that can be entered at every step, or decorate a function.

    Raises:
        ValueError: `min_bytes` is negative.
        OSError: In the block, files cannot be made in the directory, or the disk is full.

    Example:
        >>> x = torch.ones(3, requires_grad=True)
        >>> with md.offload("scratch", min_bytes=0):
        ...     loss = (2 * x).square().sum()
        >>> loss.backward()
        >>> x.grad
        tensor([8., 8., 8.])
    """
    if operator.index(min_bytes) < 0:
        raise ValueError(f"min_bytes cannot be negative, and is {min_bytes}")
    require(torch, ["Tensor._base", "Tensor._version", "_C._autograd._get_sequence_nr"], "md.offload")
    return _Blocks(absolute(directory), min_bytes)


class _Blocks(contextlib.ContextDecorator, threading.local):
    """Like `torch.autocast`, it can be made once and entered at every step."""

    def __init__(self, folder: str, min_bytes: int) -> None:
        self._folder, self._min_bytes = folder, min_bytes
        self._entered: list[contextlib.AbstractContextManager[None]] = []

    def __enter__(self) -> None:
        block = _offloading(self._folder, self._min_bytes)
        block.__enter__()
        self._entered.append(block)

    def __exit__(self, *error: Any) -> None:
        self._entered.pop().__exit__(*error)


@contextlib.contextmanager
def _offloading(folder: str, min_bytes: int) -> Iterator[None]:
    os.makedirs(folder, exist_ok=True)
    if not os.access(folder, os.W_OK | os.X_OK):
        raise PermissionError(errno.EACCES, "cannot make files in this directory", folder)
    offloader = _Offloader(folder, min_bytes)
    try:
        with torch.autograd.graph.saved_tensors_hooks(offloader.pack, offloader.unpack):
            yield
        offloader.move_waiting()
    finally:
        offloader.take_waiting()  # the graph holds the hooks, and through them would hold itself


class _File:
    """Bytes `start` to `stop` of a storage, as they were at one version, in a mapped file that has no name."""

    def __init__(self, folder: str, tensor: torch.Tensor, start: int, stop: int, earlier: list[weakref.ref[_File]]):
        if crowded():
            raise OSError(errno.ENOMEM, "too many tensors are offloaded for the limit on mappings. Raise min_bytes")
        storage = tensor.untyped_storage()
        self.storage, self.version, self.start, self.stop = weakref.ref(storage), tensor._version, start, stop
        descriptor, path = tempfile.mkstemp(prefix=".offload-", dir=folder)
        try:
            file = system.File(path, os.O_RDWR)
        finally:
            os.close(descriptor)
            removal.remove_file(path)
        whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
        with file, system.needing_space(folder, stop - start):
            for at in range(start, stop, _STEP_BYTES):
                part = _in_host_memory(whole[at : min(at + _STEP_BYTES, stop)])
                # Not through numpy(), which would stop the storage from ever being resized.
                system.write(file, system.bytes_at(part.data_ptr(), len(part)), at - start)
            self.mapping = MemoryMap(file, 0, stop - start, writable=True, private=True)
        self._earlier, self._position, self._wanted = earlier, len(earlier), False

    def read_ahead(self) -> None:
        """Ask for this file and for those written just before it, which the backward pass needs next."""
        ahead = 0
        for position in range(self._position, -1, -1):
            file = self._earlier[position]()
            if file is None:
                return
            if not file._wanted:
                system.want_pages(file.mapping.address, file.mapping.size)
            file._wanted = file is not self  # a graph that is kept may come this way again
            ahead += 0 if file is self else file.mapping.size
            if ahead >= _AHEAD_BYTES or self._position - position >= 64:
                return


class _Moved(NamedTuple):
    """A tensor whose elements lie between bytes `start` and `stop` of the storage that `file` has a part of."""

    file: _File
    start: int
    stop: int
    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Saved:
    """What autograd holds in place of a tensor."""

    __slots__ = ("__weakref__", "stream", "value", "version")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.value: torch.Tensor | _Moved = tensor.detach()
        self.version = tensor._version
        #: The stream that fills it, which may not be current by the time that it moves.
        self.stream = current_stream(tensor.device)


class _Offloader:
    """An operation's tensors move when a later one saves its own: some, like RReLU, save a tensor and then fill it."""

    def __init__(self, folder: str, min_bytes: int) -> None:
        self._folder, self._min_bytes = folder, min_bytes
        self._order: list[weakref.ref[_File]] = []
        # By base tensor and not by storage: aliases that are not views, as in LSTMCell, count their versions apart.
        self._files = WeakIdKeyDictionary()
        self._waiting: list[tuple[weakref.ref[_Saved], torch.Tensor]] = []
        self._operation, self._untrimmed = -1, 0

    def pack(self, tensor: torch.Tensor) -> _Saved:
        operation = torch._C._autograd._get_sequence_nr()
        if operation != self._operation:
            self._operation = operation
            self.move_waiting()
        saved, base = _Saved(tensor), tensor if tensor._base is None else tensor._base
        if _movable(tensor, base):
            self._waiting.append((weakref.ref(saved), base))
        return saved

    def unpack(self, saved: _Saved) -> torch.Tensor:
        value = saved.value
        if isinstance(value, torch.Tensor):
            if value._version != saved.version:  # autograd leaves this check to whoever sets hooks
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an inplace operation: "
                    f"a {value.dtype} tensor is at version {value._version}; expected version {saved.version}"
                )
            return value
        file, low = value.file, _aligned(value.start)
        file.read_ahead()
        self._count_freed(value.device, value.stop - value.start)
        memory = torch.from_numpy(np.asarray(file.mapping)[low - file.start : value.stop - file.start])
        storage = memory.to(value.device).untyped_storage()
        empty = torch.empty(0, dtype=value.dtype, device=value.device)
        return empty.set_(storage, (value.start - low) // value.dtype.itemsize, value.shape, value.strides)

    def move_waiting(self) -> None:
        for reference, base in self.take_waiting():
            saved = reference()
            if saved and isinstance(saved.value, torch.Tensor) and saved.value._version == saved.version:
                with on_stream(saved.stream):
                    saved.value = self._move(saved.value, base)

    def take_waiting(self) -> list[tuple[weakref.ref[_Saved], torch.Tensor]]:
        waiting, self._waiting = self._waiting, []
        return waiting

    def _count_freed(self, device: torch.device, size: int) -> None:
        self._untrimmed += size if device.type == "cpu" else 0
        if self._untrimmed >= _TRIM_BYTES:
            self._untrimmed = 0
            system.trim_memory()

    def _move(self, tensor: torch.Tensor, base: torch.Tensor) -> torch.Tensor | _Moved:
        size, storage = tensor.element_size(), tensor.untyped_storage()
        last = sum((count - 1) * stride for count, stride in zip(tensor.shape, tensor.stride(), strict=True))
        start = int(tensor.storage_offset()) * size
        stop = start + (last + 1) * size
        # Views of one result share one file, but a batch does not take its whole data set along.
        low, high = (0, storage.nbytes()) if storage.nbytes() <= 4 * (stop - start) else (_aligned(start), stop)
        if high - low < self._min_bytes or stop > storage.nbytes():
            return tensor
        known = self._files.setdefault(base, weakref.WeakSet())
        for file in known:
            same = file.storage() is storage and file.version == tensor._version
            if same and file.start <= start and stop <= file.stop:
                break
        else:
            file = _File(self._folder, tensor, low, high, self._order)
            known.add(file)
            self._count_freed(tensor.device, high - low)
            self._order.append(weakref.ref(file))
        return _Moved(file, start, stop, tensor.dtype, tensor.device, tuple(tensor.shape), tensor.stride())


def _movable(tensor: torch.Tensor, base: torch.Tensor) -> bool:
    """Whether its bytes say all there is to say about it, and moving them would free anything."""
    return (
        type(tensor) is torch.Tensor
        and type(base) is torch.Tensor
        and not (base.is_leaf and base.requires_grad)
        and not (tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and has_memory(tensor)
        and tensor.numel() > 0
    )


def _in_host_memory(part: torch.Tensor) -> torch.Tensor:
    """torch reuses pinned memory, where new pages would each be faulted in."""
    return torch.empty_like(part, device="cpu", pin_memory=True).copy_(part) if part.is_cuda else part.cpu()


def _aligned(offset: int) -> int:
    return offset - offset % _ALIGNMENT
