"""Adding steps: who writes each env, where episodes end, and the links and tails that record it.

All of a step is written before it is committed, and until then no link to it counts. So a kill leaves nothing to undo.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Sequence

import numpy as np

from memmapdict import kernels
from memmapdict.batch.ragged import Column, Ragged
from memmapdict.kernels.links import ENV, EPISODE, LINK_WORDS, NEXT, PREVIOUS, TAIL, successors
from memmapdict.kernels.types import INT64, Array
from memmapdict.replay.final_observations import Pool
from memmapdict.replay.ring import Ring, take
from memmapdict.replay.schemas import NEXT_OBS, TERMINATED, TRUNCATED
from memmapdict.schema import Field, Key
from memmapdict.system import lock

#: The columns of `envs`: the number of the env's writer (from 1), its latest step, and its latest that is sure to have
#: been committed.
WRITER, LATEST, SETTLED = range(3)
#: So many episodes cut short, with no step between that went on from another, are a fault in the caller's loop.
_MOST_CUTS = 100


class Stepper:
    """One handle's writing of steps. It is the writer of the envs that it has written, until `resign`."""

    def __init__(self, ring: Ring, pool: Pool, fields: dict[Key, Field]) -> None:
        """`fields` are those of the columns that will be given, which include `next_obs`."""
        self._ring, self._pool, self._fields = ring, pool, list(fields.values())
        at = {key: number for number, key in enumerate(fields)}
        self._stored = [at[key] for key in ring.copier.keys]
        self._obs = [at[key] for key in pool.tails.copier.keys]
        self._next_obs = [at[NEXT_OBS, *key[1:]] for key in pool.tails.copier.keys]
        self._flags = at[TERMINATED], at[TRUNCATED]
        self._links, self._envs = ring.arrays["links"].ravel().data, ring.arrays["envs"].ravel().data
        #: For each env that we write: None between episodes, or its latest step's id, episode, tail and `next_obs`.
        self._heads: dict[int, tuple[int, int, int, bytes] | None] = {}
        #: Tails that were free when last seen.
        self._spare: list[int] = []
        #: The episodes that were cut short since a step last went on from another.
        self._cuts, self._warned = 0, False
        #: The last observations of the episodes that the previous steps ended, by env, while resets are watched for.
        self._finals: dict[int, bytes] = {}
        self._number = 0
        self._lock: lock.HeldLock | None = None

    def resign(self) -> None:
        """Let others write our envs. In a forked child, this leaves them the parent's."""
        if self._lock:
            self._lock.release()
        self._heads, self._number, self._lock = {}, 0, None

    def append(
        self, columns: Sequence[Column], envs: list[int], values: Array | None, may_be_resets: bool = False
    ) -> int:
        """Add a step for each of `envs`, in order, and return the id of the first.

        `may_be_resets` says that they come unmasked from an environment that spends a call on each reset.
        """
        if self._cuts >= _MOST_CUTS and not self._warned:
            self._warn()  # before the write, as a warning may be raised
        count = len(envs)
        terminated, truncated = (columns[at].ravel().tolist() for at in self._flags)  # type: ignore[union-attr]
        if count > 1:
            terminated, truncated = (flags * (count // len(flags)) for flags in (terminated, truncated))
        ends = [bool(one or other) for one, other in zip(terminated, truncated, strict=False)]
        seen, following = self._as_bytes(columns, self._obs, count), self._as_bytes(columns, self._next_obs, count)
        if may_be_resets:
            self._watch_for_resets(envs, ends, seen, following)
        return self._ring.write(self._in_turn, columns, envs, values, ends, seen, following)

    def _watch_for_resets(self, envs: list[int], ends: list[bool], seen: list[bytes], following: list[bytes]) -> None:
        finals, self._finals = self._finals, {env: following[row] for row, env in enumerate(envs) if ends[row]}
        if any(finals.get(env) == seen[row] for row, env in enumerate(envs)):
            warnings.warn(
                f"{self._ring.path}: a step starts from the last observation of an episode that has ended. In the "
                "NEXT_STEP autoreset mode that call only resets the env. Leave it out, with extend(..., mask=~ended).",
                RuntimeWarning,
                stacklevel=4,
            )

    def _warn(self) -> None:
        self._warned = True
        warnings.warn(
            f"{self._ring.path}: {self._cuts:,} times running, a step's obs was not its env's last next_obs, so every "
            "step became an episode of its own, truncated. Rows of several envs need `envs` and `env`; an observation "
            "that the environment reuses needs a copy; and transitions in no order need a ReplayBuffer.",
            RuntimeWarning,
            stacklevel=4,
        )

    def _in_turn(
        self,
        columns: Sequence[Column],
        envs: list[int],
        values: Array | None,
        ends: list[bool],
        seen: list[bytes],
        following: list[bytes],
    ) -> int:
        ring, links, heads, count = self._ring, self._links, self._heads, len(envs)
        capacity, start = ring.capacity, ring.next_id()
        if not count:
            return start
        if strangers := [env for env in envs if env not in heads]:
            self._take_over(list(dict.fromkeys(strangers)))
        first, stop = ring.live()
        kept_from = max(ring.oldest_intact(), start + count - capacity)

        # Work out the links, changing nothing. A head's tail is 0 while it is one of these steps.
        latest = {env: heads[env] for env in envs}
        previous, episodes, cut, freed = [], [], [], []
        for row, env in enumerate(envs):
            head = latest[env]
            if head is not None and head[3] != seen[row]:
                cut.append(head[0])
                head = None
            if head is not None and head[2]:
                freed.append(head[2])
            previous.append(-1 if head is None else head[0])
            episodes.append(start + row if head is None else head[1])
            latest[env] = None if ends[row] else (start + row, episodes[-1], 0, following[row])
        continued, skipped = set(previous), max(count - capacity, 0)
        open_rows = [row for row in range(skipped, count) if start + row not in continued]
        tails = dict(zip(open_rows, self._free_tails(len(open_rows), first, stop), strict=True))

        # If this is interrupted, the envs are taken over afresh, which ends their episodes.
        for env in latest:
            del heads[env]
        ring.fill(start, count, [columns[at] for at in self._stored], values)
        for row in range(skipped, count):
            at, before = (start + row) % capacity * LINK_WORDS, previous[row]
            links[at + PREVIOUS], links[at + NEXT], links[at + TAIL] = before, 0, tails.get(row, 0)
            links[at + EPISODE], links[at + ENV] = episodes[row], envs[row]
            if before >= kept_from and before >= 0:
                links[before % capacity * LINK_WORDS + NEXT] = start + row
        for step in cut:
            if step >= kept_from:
                ring.store.array(TRUNCATED)[step % capacity] = 1
        self._write_tails(columns, count, start, tails)
        for row, env in enumerate(envs):
            self._envs[3 * env + LATEST] = start + row
        ring.commit(start + count)
        for env, head in latest.items():
            self._envs[3 * env + SETTLED] = self._envs[3 * env + LATEST]
            heads[env] = head and (head[0], head[1], tails.get(head[0] - start, 0), head[3])
        self._spare += freed
        if cut or self._cuts:
            self._cuts = self._cuts + len(cut) if max(previous) < 0 else 0
        return start

    def _write_tails(self, columns: Sequence[Column], count: int, start: int, tails: dict[int, int]) -> None:
        pool = self._pool.tails
        for row, tail in tails.items():
            kernels.store(pool.owners, tail, start + row)  # first, and fenced: it tells readers that the tail changed
        given = [columns[at] for at in self._next_obs]
        if len(tails) < count:
            rows = np.array(list(tails), INT64)
            given = [take(columns[at], self._fields[at].shape, count, rows) for at in self._next_obs]
        pool.copier.scatter_places(np.array(list(tails.values()), INT64), given)

    def _free_tails(self, count: int, first: int, stop: int) -> list[int]:
        """Tails that no live step uses. A search of the pool leaves enough spare ones to pay for itself."""
        links, capacity, pool = self._links, self._ring.capacity, self._pool.current()
        owners, found = pool.owners.data, set[int]()
        while self._spare and len(found) < count:
            tail = self._spare.pop()
            owner = owners[tail]
            owned = first <= owner < stop and links[owner % capacity * LINK_WORDS + TAIL] == tail
            if not owned or self._has_next(owner, stop):
                found.add(tail)
        if len(found) == count:
            return list(found)
        table, ids = self._ring.arrays["links"], pool.owners
        used = (ids >= first) & (ids < stop) & (table[ids % capacity, TAIL] == np.arange(len(ids)))
        used &= ~successors(table, ids, stop)[1]
        used[0] = True
        free, in_use = np.flatnonzero(~used).tolist(), int(used.sum())
        if len(free) < count + in_use // 8:
            free += range(len(ids), self._pool.grow(in_use + in_use // 4 + 2 * count + 2).slots)
        self._spare = free[count:][::-1]
        return free[:count]

    def _has_next(self, step: int, stop: int) -> bool:
        links, capacity = self._links, self._ring.capacity
        after = links[step % capacity * LINK_WORDS + NEXT]
        return step < after < stop and links[after % capacity * LINK_WORDS + PREVIOUS] == step

    def _take_over(self, envs: list[int]) -> None:
        """Become the writer of these envs, and end as truncated whatever episodes were left open in them."""
        ring, table = self._ring, self._ring.arrays["envs"]
        if not self._number:
            self._enrol()
        writers = {int(table[env, WRITER]): env for env in reversed(envs)}
        for writer, env in writers.items():
            if writer not in (0, self._number) and lock.is_held(ring.own_path(f"writer-{writer}")):
                raise PermissionError(
                    f"{ring.path}: env {env} has a live writer already. Give each actor its own `env`, or close the "
                    "other handle."
                )
        first, stop = ring.live()
        terminated, truncated = ring.store.array(TERMINATED), ring.store.array(TRUNCATED)
        for env in envs:
            for step in table[env, LATEST:].tolist():
                slot = step % ring.capacity
                ours = first <= step < stop and self._links[slot * LINK_WORDS + ENV] == env
                if ours and not self._has_next(step, stop) and not terminated[slot].any():
                    truncated[slot] = 1
            table[env, WRITER], self._heads[env] = self._number, None

    def _enrol(self) -> None:
        """Hold the first lock file that nobody holds. The kernel frees it if this process dies."""
        for number in itertools.count(1):
            try:
                held = lock.hold(self._ring.own_path(f"writer-{number}"), wait=False)
            except BlockingIOError:
                continue
            writers = self._ring.arrays["envs"][:, WRITER]
            writers[writers == number] = 0
            self._number, self._lock = number, held
            return

    def _as_bytes(self, columns: Sequence[Column], chosen: list[int], count: int) -> list[bytes]:
        """Each row's observation in a form that is equal only if the observations are."""
        leaves = []
        for at in chosen:
            column, field = columns[at], self._fields[at]
            if isinstance(column, Ragged):
                rows = [size.tobytes() + row.tobytes() for size, row in zip(column.sizes, column.rows(), strict=True)]
            else:
                data, size = column.tobytes(), field.fixed_items * field.numpy.itemsize
                rows = [data] if len(data) == size else [data[at : at + size] for at in range(0, len(data), size)]
            leaves.append(rows if len(rows) == count else rows * count)
        return leaves[0] if len(leaves) == 1 else [b"".join(parts) for parts in zip(*leaves, strict=True)]
