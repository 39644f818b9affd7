"""Linking new steps into their episodes, in NumPy. csrc/steps.c leaves the same bytes.

Under the writers' lock come `plan`, the ring's begin, the rows, `write`, the ring's commit, and `settle`. No link to a
step counts until it is committed, so a kill leaves nothing to undo.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from memmapdict.kernels.links import ENV, EPISODE, NEXT, PREVIOUS, TAIL, tails_in_use
from memmapdict.kernels.numpy_kernels import store
from memmapdict.kernels.types import INT64, Array

#: The columns of `envs`: the number of the env's writer (from 1), its latest step, and its latest that is sure to have
#: been committed.
WRITER, LATEST, SETTLED = range(3)
#: The columns of `heads`: what this writer knows of each env, and the id, episode and tail of its latest step.
STATUS, HEAD_ID, HEAD_EPISODE, HEAD_TAIL = range(4)
#: Values of STATUS. With the last two, this writer wrote the latest step, which ended its episode or did not.
NOT_OURS, TAKEN_OVER, ENDED, OPEN = range(4)
#: The words of `tally`: how many of `spare` count, the episodes that were cut short since a step last went on from
#: another, and the number of those at which `plan` stops.
SPARE_COUNT, CUTS, MOST_CUTS = range(3)
#: What `plan` says, the first that applies: go on; MOST_CUTS is reached; an env must be taken over; a step starts from
#: the last observation of an episode that has ended; `spare` has too few tails that are free.
READY, MANY_CUTS, NOT_TAKEN_OVER, LIKE_RESET, FEW_TAILS = range(5)


class StepLinker:
    """One writer's linking of steps. A step goes on from its env's last if its `obs` is that one's `next_obs`."""

    def __init__(
        self,
        links: Array,
        envs: Array,
        heads: Array,
        tally: Array,
        spare: Array,
        owners: Array,
        last_seen: Array,
        truncated: Array,
        one: bytes,
        flags: tuple[tuple[int, bytes], ...],
        leaves: tuple[tuple[int, int, int, Array | None], ...],
        /,
    ) -> None:
        """`links`, `envs`, `owners` and `truncated` are the buffer's. `one` is a true value of the last.

        `spare` is a stack of tails that were free when last seen, with room for all. `last_seen` has the bytes of each
        env's latest `next_obs`. Its tail cannot serve, as that goes to another step once its own is evicted.

        `flags` are terminated and truncated: the position among the columns, and the bits that make a value true. An
        observation's leaf is the positions of `obs` and `next_obs`, the size of a row, and its tails, or None if the
        caller writes them.
        """
        self._links, self._envs, self._heads, self._tally, self._spare = links, envs, heads, tally, spare
        self._owners, self._last_seen, self._flags, self._leaves = owners, last_seen, flags, leaves
        self._truncated, self._one = _bytes_of(truncated, len(one)), np.frombuffer(one, np.uint8)

    def plan(self, columns: list[Any], envs: Array, watch: bool, first: int, start: int, /) -> tuple[int, int]:
        """Work out the links of a step for each of `envs`, and change nothing.

        A column is contiguous and holds every row or just one. The live ids are `[first, start)`. Returns READY or why
        not, which is LIKE_RESET only with `watch`, and the number of tails that are needed.
        """
        if self._tally[CUTS] >= self._tally[MOST_CUTS]:
            return MANY_CUTS, 0
        count = len(envs)
        if envs.min() < 0 or envs.max() >= len(self._heads) or (self._heads[envs, STATUS] == NOT_OURS).any():
            return NOT_TAKEN_OVER, 0
        ends = np.zeros(count, bool)
        for at, bits in self._flags:
            ends |= (_bytes_of(columns[at], len(bits)) & np.frombuffer(bits, np.uint8)).any(axis=1)

        # With each env's rows side by side, a row follows either the one before it or its env's head.
        order = envs.argsort(kind="stable")
        leads = np.append(True, np.diff(envs[order]) != 0)
        leading, later, earlier = order[leads], order[~leads], order[:-1][~leads[1:]]
        status, before, episodes, freed = self._heads[envs].T
        status[later], before[later], freed[later] = np.where(ends[earlier], TAKEN_OVER, OPEN), start + earlier, 0
        seen, following = self._joined(columns, 0, count), self._joined(columns, 1, count)
        same = np.empty(count, bool)
        same[leading] = (seen[leading] == self._last_seen[envs[leading]]).all(axis=1)
        same[later] = (seen[later] == following[earlier]).all(axis=1)
        if watch and (same & (status == ENDED)).any():
            return LIKE_RESET, 0
        same &= status == OPEN
        episodes = np.where(same, episodes, start + np.arange(count))
        episodes[order] = episodes[order[np.maximum.accumulate(np.arange(count) * (leads | ~same[order]))]]

        skipped, needy = max(count - len(self._links), 0), np.ones(count, bool)
        needy[earlier[same[later]]] = needy[:skipped] = False
        free, self._spare_left = self._free_tails(needed := int(needy.sum()), first, start)
        if len(free) < needed:
            return FEW_TAILS, needed
        self._rows = np.zeros((count, self._links.shape[1]), INT64)
        self._rows[:, PREVIOUS], self._rows[:, EPISODE], self._rows[:, ENV] = np.where(same, before, -1), episodes, envs
        self._rows[needy, TAIL] = free
        self._start, self._kept = start, max(first, start + count - len(self._links))
        self._cut = before[(status == OPEN) & ~same]
        self._freed = freed[same & (before >= first) & (freed > 0)]  # an evicted step's may be listed already
        self._latest = latest = order[np.append(leads[1:], True)]
        self._ends, self._following = ends[latest], following[latest]
        return READY, needed

    def write(self, columns: list[Any], envs: Array, /) -> None:
        """Write the links, the flags of the episodes that are cut short, the owners, and then the tails.

        Until `settle` the envs are NOT_OURS, so after an interrupt they are taken over afresh.
        """
        rows, kept, capacity = self._rows, self._kept, len(self._links)
        ids, envs, needy = self._start + np.arange(len(rows)), envs[self._latest], np.flatnonzero(rows[:, TAIL])
        self._heads[envs, STATUS], self._tally[SPARE_COUNT] = NOT_OURS, self._spare_left
        self._links[ids[-capacity:] % capacity] = rows[-capacity:]
        linked = rows[:, PREVIOUS] >= kept
        self._links[rows[linked, PREVIOUS] % capacity, NEXT] = ids[linked]
        self._truncated[self._cut[self._cut >= kept] % capacity] = self._one
        self._owners[rows[needy, TAIL]] = ids[needy]
        store(self._owners, rows[needy[-1], TAIL], ids[needy[-1]])  # a fence: they tell readers that the tails change
        for _, at, size, tails in self._leaves:
            if tails is not None and size:
                given = np.broadcast_to(_bytes_of(columns[at], size), (len(rows), size))
                _bytes_of(tails, size)[rows[needy, TAIL]] = given[needy]
        self._last_seen[envs], self._envs[envs, LATEST] = self._following, ids[self._latest]

    def settle(self) -> None:
        """Take in that the steps are committed."""
        rows, ids, tally = self._rows[self._latest], self._start + self._latest, self._tally
        self._envs[rows[:, ENV], SETTLED] = ids
        status = np.where(self._ends, ENDED, OPEN)
        self._heads[rows[:, ENV]] = np.stack([status, ids, rows[:, EPISODE], rows[:, TAIL]], axis=1)
        freed = self._freed[: len(self._spare) - self._spare_left]
        self._spare[self._spare_left :][: len(freed)] = freed
        tally[SPARE_COUNT] += len(freed)
        tally[CUTS] = 0 if self._rows[:, PREVIOUS].max() >= 0 else tally[CUTS] + len(self._cut)
        del self._rows, self._following

    def _joined(self, columns: list[Any], which: int, count: int) -> Array:
        """The bytes of each row's `obs` (0) or `next_obs` (1)."""
        parts = [(_bytes_of(columns[at[which]], size), (count, size)) for *at, size, _ in self._leaves]
        return np.concatenate([np.broadcast_to(*part) for part in parts], axis=1)

    def _free_tails(self, count: int, first: int, stop: int) -> tuple[Array, int]:
        """Up to `count` from the top of `spare`, and how many are left below. Another writer may have taken some."""
        stack, asked = self._spare[: self._tally[SPARE_COUNT]][::-1], count
        while True:
            free = np.flatnonzero(~tails_in_use(self._links, self._owners, stack[:asked], first, stop))[:count]
            if len(free) == count or asked >= len(stack):
                return stack[free], len(stack) - 1 - int(free.max(initial=-1))
            asked *= 2


def _bytes_of(column: Array | bytes, size: int) -> Array:
    flat = np.frombuffer(column, np.uint8) if isinstance(column, bytes) else column.reshape(-1).view(np.uint8)
    return flat.reshape(-1 if size else 1, size)
