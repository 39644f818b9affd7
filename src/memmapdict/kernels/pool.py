"""Reused memory for large batches. Fresh memory costs a page fault every 4 KiB, which is more than the copy does.

Every array handed out has its block as `base`, and so has every view of it, while tensors and DLPack capsules hold
one of those. A block is therefore idle exactly when its reference count says that only the pool knows it. A taker
holds a reference before it counts them, so two threads can never both find one block idle, and a hit takes no lock.
That needs the GIL, and without it nothing is reused.
"""

from __future__ import annotations

import math
import threading
from sys import getrefcount
from typing import Any

import numpy as np

from memmapdict import system
from memmapdict.kernels.types import Array
from memmapdict.system.interpreter import has_gil

# From this size on, malloc gives freed memory back to the kernel, and filling a new array takes ten times as long as
# filling a pooled one. Below it, malloc is the quicker pool.
POOLED_BYTES = 128 << 10

_MOST_BYTES = min(2 << 30, system.memory_bytes() // 8)
_MOST_IDLE_BYTES = _MOST_BYTES // 8  # the pool does not grow while more than this lies idle
_MOST_ALIKE = 512  # blocks of one size
_LAST_TRIES = 16  # that many mean a caller who keeps every batch, so a longer search would be in vain
_STALE_CALLS = 2048  # a block that was not handed out for this many calls is forgotten
_ALIGNMENT = 64


class _Block:
    __slots__ = ("memory", "offset", "size", "used")

    def __init__(self, size: int, used: int) -> None:
        self.memory = np.empty(size + _ALIGNMENT, np.uint8)
        self.offset = -self.memory.ctypes.data % _ALIGNMENT
        self.size = size
        self.used = used

    def references(self) -> int:
        return getrefcount(self.memory)

    def take(self) -> tuple[Array, int]:
        memory = self.memory
        return memory, getrefcount(memory)


# What those two count for an idle block depends on the interpreter.
_IDLE = _Block(0, 0).references()
_IDLE_WHEN_TAKEN = _Block(0, 0).take()[1]


class _Shelf:
    """The blocks of one size. The tuple is replaced, never changed, so that takers need no lock."""

    __slots__ = ("blocks", "last")

    def __init__(self, blocks: tuple[_Block, ...]) -> None:
        self.blocks = blocks
        self.last = 0


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.shelves: dict[int, _Shelf] = {}
        self.calls = 0
        self.lock = threading.RLock()  # a finalizer or a signal handler may read a batch while we hold it

    def blocks(self) -> list[_Block]:
        return [block for shelf in list(self.shelves.values()) for block in shelf.blocks]

    def keep(self, blocks: list[_Block]) -> None:
        by_size: dict[int, list[_Block]] = {}
        for block in blocks:
            by_size.setdefault(block.size, []).append(block)
        self.shelves = {size: _Shelf(tuple(alike)) for size, alike in by_size.items()}

    def tidy(self, newcomer: _Block | None = None) -> None:
        """Forget stale blocks, and admit a new one if dropping idle ones, oldest first, leaves room for it."""
        with self.lock:
            blocks = [block for block in self.blocks() if self.calls - block.used <= _STALE_CALLS]
            if newcomer is not None:
                idle = sorted((block for block in blocks if block.references() == _IDLE), key=lambda block: -block.used)
                idle_bytes = sum(block.size for block in idle)
                room = _MOST_BYTES - sum(block.size for block in blocks)
                while idle and (idle_bytes > _MOST_IDLE_BYTES or room < newcomer.size):
                    oldest = idle.pop()
                    blocks.remove(oldest)
                    idle_bytes -= oldest.size
                    room += oldest.size
                if room >= newcomer.size:
                    blocks.append(newcomer)
            self.keep(blocks)


_pool = _Pool()
system.after_fork(_pool.reset)  # inherited blocks are copy-on-write, so dearer than fresh ones


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Like `np.empty`, but a large array gets aligned memory that an earlier one no longer needs."""
    nbytes = math.prod(shape) * dtype.itemsize
    if not POOLED_BYTES <= nbytes <= _MOST_BYTES // 2 or dtype.hasobject or not has_gil():
        return np.empty(shape, dtype)
    step = 1 << (int(nbytes).bit_length() - 3)  # four sizes to each doubling; pages never touched cost nothing
    size = -(-nbytes // step) * step
    _pool.calls = calls = _pool.calls + 1
    if not calls % _STALE_CALLS:
        _pool.tidy()
    shelf = _pool.shelves.get(size)
    blocks = () if shelf is None else shelf.blocks
    if shelf is not None:
        # Prefer the first block, so that few stay in use and in cache. Failing that, go on from the last one taken.
        at, following = 0, shelf.last + 1
        for tried in range(len(blocks) + 1 if len(blocks) < _MOST_ALIKE else _LAST_TRIES):
            block = blocks[at]
            memory, references = block.take()
            if references == _IDLE_WHEN_TAKEN:
                block.used, shelf.last = calls, at
                return np.ndarray(shape, dtype, memory, block.offset)
            del memory
            at = (following + tried) % len(blocks)
        shelf.last = at - 1
    block = _Block(size, calls)
    array: Array = np.ndarray(shape, dtype, block.memory, block.offset)
    if len(blocks) < _MOST_ALIKE:
        _pool.tidy(block)
    return array


def release() -> None:
    """Give the idle blocks back to the system."""
    with _pool.lock:
        _pool.keep([block for block in _pool.blocks() if block.references() != _IDLE])
