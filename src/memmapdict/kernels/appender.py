"""The order in which rows join a store or a ring, in NumPy. csrc/append.c leaves the same bytes.

A writer holds the lock. `begin` claims ids, which in a ring evicts the rows in their slots; the slots are filled; and
`commit` shows the rows to readers. While the tree of priorities may not match the live rows, its BUSY word is set.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from memmapdict.kernels.interface import AddressTable
from memmapdict.kernels.numpy_kernels import store
from memmapdict.kernels.reasons import NeedsLock
from memmapdict.kernels.sumtree import tree_set
from memmapdict.kernels.types import INT64, Array

_BUSY, _HIGHEST = range(2)


class Appender:
    def __init__(
        self,
        lock_path: bytes,
        state_path: bytes,
        inode: int,
        state: Array,
        committed: int,
        claimed: int,
        guards: tuple[tuple[int, int, int], ...],
        capacity: int,
        slots_per_row: int,
        tree: tuple[Array, ...],
        /,
    ) -> None:
        """`committed` and `claimed` number words of `state`. A guard is a word's number, and its least and most values.

        A store that grows has a `capacity` of 0. `tree` is empty, or the leaves, nodes and counters of a sum tree.
        """
        self._state, self._committed, self._claimed = state, committed, claimed
        self._capacity, self._tree = capacity, tree

    def next_id(self) -> int:
        claimed = int(self._state[self._claimed]) if self._capacity else 0
        return max(int(self._state[self._committed]), claimed - self._capacity)

    def begin(self, start: int, count: int, /) -> None:
        self._set_busy(1)
        if self._capacity and start + count > int(self._state[self._claimed]):
            store(self._state, self._claimed, start + count)

    def commit(self, start: int, count: int, priorities: Array | None, /) -> None:
        """`priorities` has the tree's value for each row. Without them, the rows get the highest so far."""
        if self._tree:
            ids = np.arange(start, start + count, dtype=INT64)
            self._set_priorities(ids, start + count - self._capacity, priorities)
        store(self._state, self._committed, start + count)
        self._set_busy(0)

    def append(
        self,
        table: AddressTable,
        columns: Sequence[Any],
        count: int,
        priorities: Array | None,
        steps: Any,
        packed: Sequence[tuple[Array, Array, Array]] = (),
        /,
    ) -> int:
        """Lock, `begin`, scatter, `commit` and unlock as one step, for a few rows. Returns the first id.

        `steps` is None, or `(linker, columns, envs, watch)` for a `StepLinker`, whose three calls then come between.

        `packed` has three arrays for each of the table's arrays of values, which must be heaps: the column of entries,
        whose starts this sets; the rows' bytes; and the `Heap.window` in which those are put, before `begin`.

        It `NeedsLock` if the lock is taken, the state file has another inode, a guard fails, the tree is busy, the
        rows do not fit the table or a window, or the linker is not READY. In Python no step is safe from signal
        handlers, so here it always does.
        """
        raise NeedsLock

    def prioritize(self, ids: Array, values: Array, locked: bool, /) -> int | None:
        """Give values in the tree to those of these rows that are live; or return an id that no row has ever had.

        Unless the caller holds the lock, this takes it as `append` does.
        """
        if not locked:
            raise NeedsLock
        if (unknown := ids[(ids < 0) | (ids >= int(self._state[self._committed]))]).size:
            return int(unknown[0])
        self._set_busy(1)
        self._set_priorities(ids, int(self._state[self._claimed]) - self._capacity, values)
        self._set_busy(0)
        return None

    def _set_busy(self, busy: int) -> None:
        if self._tree:
            store(self._tree[2], _BUSY, busy)

    def _set_priorities(self, ids: Array, first: int, values: Array | None) -> None:
        leaves, nodes, counters = self._tree
        floats, live = counters.view(np.float64), ids >= first
        if values is None:
            values = np.full(len(ids), max(floats[_HIGHEST], 1.0))
        else:
            floats[_HIGHEST] = values[live].max(initial=floats[_HIGHEST])
        tree_set(leaves, nodes, ids[live] % self._capacity, values[live])
