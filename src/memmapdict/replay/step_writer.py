"""Adding steps: who writes each env, and whatever else the kernel that links them stops to ask for."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from memmapdict import kernels
from memmapdict.batch.encoded import Encoded
from memmapdict.batch.ragged import Column, Ragged
from memmapdict.disk.compressor import Compressor
from memmapdict.engine.addresses import as_rows
from memmapdict.errors import warn
from memmapdict.kernels import steps
from memmapdict.kernels.links import ENV, TAIL, successors, tails_in_use
from memmapdict.kernels.reasons import NeedsLock
from memmapdict.kernels.steps import CUTS, LATEST, MOST_CUTS, NOT_OURS, SPARE_COUNT, STATUS, TAKEN_OVER, WRITER
from memmapdict.kernels.types import INT64, Array
from memmapdict.replay.digests import DIGEST_BYTES, ImageEncoder, digests
from memmapdict.replay.final_observations import tail_fields
from memmapdict.replay.ring import Ring
from memmapdict.replay.schemas import NEXT_OBS, TERMINATED, TRUNCATED
from memmapdict.schema import Field, Key
from memmapdict.system import lock

#: So many episodes cut short, with no step between that went on from another, are a fault in the caller's loop.
_MOST_CUTS = 100
#: So many rows of a batch for one env are looked at, to tell whether they are that env's consecutive steps.
_FIRST_LOOK, _SECOND_LOOK = 16, 256
_NOT_CONSECUTIVE = (
    "Rows of several envs need `envs` and `env`; an observation that the environment reuses needs a copy; "
    "compressed images must be both arrays or both files; and transitions in no order need a ReplayBuffer. To copy "
    "another EpisodeBuffer, give extend that buffer itself."
)
#: The columns of some steps, the env of each, and their values in the tree of priorities.
Block = tuple[Sequence[Column], Array, Array | None]


class _Tails(NamedTuple):
    """Which of some new steps get a tail, and their `next_obs`, for the leaves that the linker does not write."""

    rows: Array
    columns: dict[Key, Ragged]


_NO_TAILS = _Tails(np.empty(0, INT64), {})


class StepWriter:
    """One handle's writing of steps. It is the writer of the envs that it has written, until `resign`."""

    def __init__(self, ring: Ring, fields: Mapping[Key, Field]) -> None:
        """`fields` are those of the columns that will be given, which are the ring's and then `next_obs`."""
        self._ring, self._links, self._envs = ring, ring.arrays["links"], ring.arrays["envs"]
        at = {key: number for number, key in enumerate(fields)}
        self._stored = len(ring.plan.fields)
        self._flags = tuple((at[key], _true_bits(fields[key])) for key in (TERMINATED, TRUNCATED))
        tails = tail_fields(ring.store.schema)
        #: The leaves whose tails differ in size. They are compared by digest, and the linker does not write them.
        self._ragged = [key for key, field in tails.items() if field.varying_dims or field.codec]
        #: For each leaf of an observation: the positions of `obs` and `next_obs`, and the bytes that are compared.
        self._leaves = {
            key: (at[key], at[NEXT_OBS, *key[1:]], DIGEST_BYTES if key in self._ragged else _row_bytes(field))
            for key, field in tails.items()
        }
        self._compressors = {key: Compressor(ring.path, None, field) for key, field in tails.items() if field.codec}
        self._images = {
            key: ImageEncoder(field, 2 * len(self._envs))
            for key, field in tails.items()
            if field.codec and field.codec.for_images
        }
        self._heads = np.zeros((len(self._envs), 4), INT64)
        self._tally: Array = np.array([0, 0, _MOST_CUTS], INT64)
        self._last_seen = np.zeros((len(self._envs), sum(leaf[2] for leaf in self._leaves.values())), np.uint8)
        self._number = 0
        self._lock: lock.HeldLock | None = None
        self._map_tails()

    def resign(self) -> None:
        """Let others write our envs. In a forked child, this leaves them the parent's."""
        self._heads[:, STATUS] = NOT_OURS
        if self._lock:
            self._lock.release()
        self._number, self._lock = 0, None

    def append_episodes(self, blocks: Iterable[Block], envs: Array) -> range:
        """Add whole episodes to these envs, in one run of ids. An env that was not ours is left free for its actor."""

        def add() -> range:
            borrowed = envs[self._heads[envs, STATUS] == NOT_OURS]
            self._heads[envs, STATUS] = NOT_OURS  # so that each is taken over, and goes on with no episode
            start = stop = self._ring.writable_ids()[1]
            try:
                for block in blocks:
                    stop = self.append(*block) + len(block[1])
            finally:
                self._heads[borrowed, STATUS] = NOT_OURS
                if self._number and self._ring.store.writable:
                    self._envs[borrowed[self._envs[borrowed, WRITER] == self._number], WRITER] = 0
            return range(start, stop)

        return self._ring.store.locked(add)

    def append(self, columns: Sequence[Column], envs: Array, values: Array | None, may_be_resets: bool = False) -> int:
        """Add a step for each of `envs`, in order, and return the id of the first.

        `may_be_resets` says that they come unmasked from an environment that spends a call on each reset.
        """
        ring, count = self._ring, len(envs)
        if self._images and count:
            columns = list(columns)
            for key, encoder in self._images.items():
                seen, following, _ = self._leaves[key]
                columns[seen], columns[following] = encoder.encode(columns[seen], columns[following], count)
        stored = columns[: self._stored]
        if ring.plan.coded:
            stored = ring.store.encode(ring.plan.keys, stored, count)
        spare = self._tally[SPARE_COUNT] if count > 3 and envs[0] == envs[-1] else None
        if not self._ragged:
            try:
                linked = self._linker, columns, envs, may_be_resets
                start = ring.store.append_at_once(ring.plan, stored, count, values, linked)
            except NeedsLock:
                pass
            else:
                if spare is not None and spare - self._tally[SPARE_COUNT] > 1:  # each episode that was cut took a tail
                    self._warn_unless_consecutive(columns, envs)
                return start
        compared: list[Any] = list(columns)
        for key in self._ragged:
            for at in self._leaves[key][:2]:
                compared[at] = digests(compared[at])
        if spare is not None:
            self._warn_unless_consecutive(compared, envs)
        tails = self._tails(columns, compared, envs) if self._ragged and count else _NO_TAILS
        while True:
            reason, start = ring.write(self._append, stored, compared, tails, envs, values, may_be_resets)
            if reason == steps.READY:
                return start
            if reason == steps.LIKE_RESET:
                may_be_resets = False
                problem = (
                    "a step starts from the last observation of an episode that has ended. In the NEXT_STEP autoreset "
                    "mode that call only resets the env. Leave it out, with extend(..., mask=~ended)."
                )
            else:
                self._tally[MOST_CUTS] = np.iinfo(INT64).max
                problem = (
                    f"{self._tally[CUTS]:,} times running, a step's obs was not its env's last next_obs, so every step "
                    f"became an episode of its own, truncated. {_NOT_CONSECUTIVE}"
                )
            # Before the write, as a warning may be raised.
            warn(f"{ring.path}: {problem}")

    def _append(
        self, stored: Sequence[Any], compared: list[Any], tails: _Tails, envs: Array, values: Array | None, watch: bool
    ) -> tuple[int, int]:
        """Under the lock. Returns READY and the first id, or else what to warn of."""
        ring, count = self._ring, len(envs)
        first, start = ring.writable_ids()
        while count:
            reason, needed = self._linker.plan(compared, envs, watch, first, start)
            if reason == steps.NOT_TAKEN_OVER:
                self._take_over(np.unique(envs[self._heads[envs, STATUS] == NOT_OURS]))
            elif reason == steps.FEW_TAILS:
                self._find_tails(needed)
            elif reason != steps.READY:
                return reason, start
            else:
                finals = ring.final_observations()
                # Before any row is evicted, as it may fail for want of space.
                placed = {key: finals.place(key, rows) for key, rows in tails.columns.items() if type(rows) is Encoded}
                slots = ring.fill(start, count, stored)
                self._linker.write(compared, envs)
                for key, rows in tails.columns.items():
                    own = self._links[slots[tails.rows], TAIL]
                    if key in placed:
                        finals.array(key)[own] = placed[key]
                    else:
                        finals.write_ragged(key, own, rows)
                ring.commit(start, count, values)
                self._linker.settle()
                break
        return steps.READY, start

    def _tails(self, columns: Sequence[Any], compared: list[Any], envs: Array) -> _Tails:
        """Those that the linker will ask for: of the steps that stay, all but those that a later one goes on from."""
        count = len(envs)
        needy = np.arange(count) >= count - self._ring.capacity
        if count > 1:
            order = envs.argsort(kind="stable")
            earlier, later = np.stack([order[:-1], order[1:]])[:, np.diff(envs[order]) == 0]
            seen, following, ended = self._observed(compared, count, count)
            needy[earlier[~ended[earlier] & (following[earlier] == seen[later]).all(axis=1)]] = False
        tails = _Tails(needy.nonzero()[0], {})
        for key in self._ragged:
            rows = columns[self._leaves[key][1]]
            if not len(rows) == len(tails.rows) == count:
                rows = rows.take(tails.rows % len(rows))
            tails.columns[key] = self._compressors[key].encode(rows, len(rows)) if key in self._compressors else rows
        return tails

    def _warn_unless_consecutive(self, columns: Sequence[Any], envs: Array) -> None:
        """Warn, once, of a batch for one env whose episodes break off and go on later, or nearly all break off."""
        if self._tally[MOST_CUTS] != _MOST_CUTS or (envs != envs[0]).any():
            return
        if len(self._breaks(columns, len(envs), _FIRST_LOOK)[0]) < 2:
            return
        breaks, seen, following = self._breaks(columns, len(envs), _SECOND_LOOK)
        last_seen = {obs: row for row, obs in enumerate(seen)}
        resumed = sum(last_seen.get(following[row], 0) > row for row in breaks)
        if resumed >= max(2, len(seen) / 10) or len(breaks) >= max(_MOST_CUTS, len(seen) * 0.75):
            self._tally[MOST_CUTS] = np.iinfo(INT64).max
            warn(
                f"{self._ring.path}: these rows are not the consecutive steps of one env. Of the first {len(seen)}, "
                f"{len(breaks)} end as truncated, because the next row's obs is not their next_obs. {_NOT_CONSECUTIVE}"
            )

    def _breaks(self, columns: Sequence[Any], count: int, most: int) -> tuple[list[int], list[bytes], list[bytes]]:
        """Of the first rows: those whose episode the next does not go on with, and each one's `obs` and `next_obs`."""
        *observed, ended = self._observed(columns, count, most)
        seen, following = ([*map(bytes, rows)] for rows in observed)
        breaks = [row for row in range(len(seen) - 1) if not ended[row] and following[row] != seen[row + 1]]
        return breaks, seen, following

    def _observed(self, columns: Sequence[Any], count: int, most: int) -> tuple[Array, Array, Array]:
        """For each of the first rows: the bytes of its `obs` and its `next_obs`, and whether it ends its episode."""

        def rows(at: int, size: int) -> Array:
            flat = as_rows(columns[at], 1)[0].view(np.uint8)
            return np.broadcast_to(flat.reshape(-1 if size else 1, size), (count, size))[:most]

        seen, following = (
            np.hstack([rows(leaf[which], leaf[2]) for leaf in self._leaves.values()]) for which in (0, 1)
        )
        flags = np.hstack([rows(at, len(bits)) & np.frombuffer(bits, np.uint8) for at, bits in self._flags])
        return seen, following, flags.max(axis=1) != 0

    def _map_tails(self) -> None:
        """Link into the pool at the size that it has now, with no spare tails."""
        finals, truncated = self._ring.final_observations(), self._ring.store.array(TRUNCATED)
        self._tally[SPARE_COUNT] = 0  # for good: another thread may be about to call the linker that has this tally
        spare, tally = np.zeros(finals.slots, INT64), self._tally.copy()
        arrays = self._links, self._envs, self._heads, tally, spare, finals.owners, self._last_seen, truncated
        leaves = [(*leaf, None if key in self._ragged else finals.array(key)) for key, leaf in self._leaves.items()]
        linker = kernels.StepLinker(*arrays, np.ones(1, truncated.dtype).tobytes(), self._flags, tuple(leaves))
        # One statement, which a Ctrl-C cannot split.
        self._linker, self._finals, self._spare, self._tally = linker, finals, spare, tally

    def _find_tails(self, count: int) -> None:
        """List the tails that no live step uses. A search of the pool leaves enough spare ones to pay for itself."""
        finals = self._ring.final_observations()
        tails = np.arange(1, finals.slots)
        free = tails[~tails_in_use(self._links, finals.owners, tails, *self._ring.live())]
        in_use = finals.slots - len(free)
        if len(free) < count + in_use // 8:
            finals.grow(size := in_use + in_use // 4 + 2 * count + 2)
            free = np.append(free, np.arange(finals.slots, size))
        if self._finals is not self._ring.final_observations():
            self._map_tails()
        self._tally[SPARE_COUNT] = 0
        self._spare[: len(free)] = free[::-1]
        self._tally[SPARE_COUNT] = len(free)

    def _take_over(self, envs: Array) -> None:
        """Become the writer of these envs, and end as truncated whatever episodes were left open in them."""
        ring = self._ring
        if not self._number:
            self._enrol()
        for writer, at in zip(*np.unique(self._envs[envs, WRITER], return_index=True), strict=True):
            if writer not in (0, self._number) and lock.is_held(ring.own_path(f"writer-{writer}")):
                raise PermissionError(
                    f"{ring.path}: env {envs[at]} has a live writer already. Give each actor its own `env`, or close "
                    "the other handle."
                )
        (first, stop), ids = ring.live(), self._envs[envs, LATEST:]
        ours = (ids >= first) & (ids < stop) & (self._links[ids % ring.capacity, ENV] == envs[:, None])
        slots = ids[ours & ~successors(self._links, ids, stop)[1]] % ring.capacity
        ring.store.array(TRUNCATED)[slots[ring.store.array(TERMINATED)[slots].ravel() == 0]] = 1
        self._envs[envs, WRITER], self._heads[envs, STATUS] = self._number, TAKEN_OVER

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


def _row_bytes(field: Field) -> int:
    return field.fixed_items * field.numpy.itemsize


def _true_bits(flag: Field) -> bytes:
    """The bits of which any makes a value true: all but the sign of a negative zero."""
    zero = np.zeros(1, flag.numpy)
    return bytes(~(zero if zero.dtype == bool else -zero).view(np.uint8))
