"""Episodes that an `EpisodeBuffer` is given whole: another buffer's, or the rows of `store.episodes()`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from memmapdict.batch.blocks import BLOCK_BYTES
from memmapdict.batch.casts import to_numpy
from memmapdict.batch.ragged import Column, Ragged
from memmapdict.batch.values import leaves_of
from memmapdict.container.view import View, tables_of
from memmapdict.engine.addresses import as_rows
from memmapdict.engine.storage import values_per_slot
from memmapdict.errors import SchemaError, warn
from memmapdict.kernels.links import ENV, EPISODE, successors
from memmapdict.kernels.types import Array
from memmapdict.replay.new_rows import NewRows
from memmapdict.replay.ring import Ring
from memmapdict.replay.schemas import NEXT_OBS, OBS, REWARD, TERMINATED, TRUNCATED, under
from memmapdict.replay.step_writer import digests
from memmapdict.schema import Field, Key, Schema
from memmapdict.schema.keys import show
from memmapdict.schema.step_keys import EPISODE as EPISODE_KEY
from memmapdict.schema.step_keys import step_keys

_BLOCK_BYTES, _BLOCK_STEPS = BLOCK_BYTES // 4, 1 << 16
_FLAGS: tuple[Key, ...] = (TERMINATED, TRUNCATED)
#: Flags that may stand for either of those.
_DONE = (("done",), ("dones",), ("next", "done"), ("next.done",))


def steps_of_buffer(ring: Ring, read: Callable[[Array], Any], envs: int) -> tuple[Any, Array]:
    """Under the ring's lock: the steps to copy, and which of so many envs each goes to. Envs that share one take turns.

    In a copy, the oldest step of an episode that has lost its start would pass for its first.
    """
    links, (first, stop) = ring.arrays["links"], ring.live()
    ids = np.arange(first, stop)
    ids = ids[links[ids % ring.capacity, EPISODE] >= first]
    if first < stop and not len(ids):
        raise ValueError(f"{ring.path} has overwritten the start of every episode in it. Copy it with snapshot().")
    if left := stop - first - len(ids):
        warn(f"{ring.path}: {left:,} steps are left out, whose episode has lost its start. snapshot() keeps all.")
    ids = ids[(links[ids % ring.capacity, ENV] // envs).argsort(kind="stable")]
    steps = read(ids)
    _truncate(steps["terminated"], steps["truncated"], ~successors(links, ids, stop)[1])
    return steps, links[ids % ring.capacity, ENV] % envs


def refuse_copied_episodes(steps: Any) -> None:
    """Raise if a batch that was refused as steps has a reward for each step of each of its rows."""
    leaves = leaves_of(steps)[0]
    reward = leaves.get(step_keys(leaves)["reward"] or ())
    first = reward[0] if isinstance(reward, list) and reward else None
    if getattr(reward, "is_nested", False) or (EPISODE_KEY in leaves and getattr(first, "ndim", 0)):
        problem = "this is a copy of some episodes, and extend takes steps or a view of episodes"
        raise SchemaError(problem, advice="Choose them with episodes.subset(index), not episodes[index].") from None


class StoredEpisodes:
    """The steps of a view of episodes with these `lengths`, a bounded block at a time."""

    def __init__(self, episodes: View, lengths: Array, ring: Ring) -> None:
        if lengths.ndim != 1:
            raise TypeError(f"extend takes episodes in one batch dim, not {list(lengths.shape)}. Slice for just one.")
        if lengths.max(initial=0) > ring.capacity:
            raise ValueError(
                f"episode {lengths.argmax():,} has {lengths.max():,} steps, so {ring.path} cannot keep it whole: its "
                f"capacity is {ring.capacity:,}. Use a larger buffer, or leave the episode out with subset()."
            )
        self._steps, self._stops = episodes.flatten(0, 1), lengths.cumsum()
        self._checked: Mapping[Key, Field] = {}
        own = ring.store.schema if ring.look_for_fields() else Schema._of({})
        if EPISODE_KEY in self._steps and EPISODE_KEY not in own.fields:
            self._steps = self._steps.exclude(EPISODE_KEY)
        self._parts = parts = step_keys(leaves := self._steps.schema.fields)
        if lacking := [name for name in (OBS, NEXT_OBS, *REWARD) if not parts[name]]:
            advice = "Add them to the store, or give its keys those names with rename_key_."
            if any(table.holds_episodes() for table in tables_of(episodes)):
                advice = "md.open shows a buffer without next_obs. Pass md.EpisodeBuffer(path) itself."
            problem = f"a step needs obs, next_obs and reward, and these episodes lack {', '.join(lacking)}"
            raise SchemaError(problem, advice=advice)
        for key in [key for key in _DONE if key in leaves and not parts["terminated"]][:1]:
            warn(
                f"these episodes have no 'terminated', so each ends as truncated, with a discount above 0. If "
                f"{show(key)} means terminated, call rename_key_({show(key)}, 'terminated') on the store first."
            )
        #: The buffer's key for each leaf that has another library's. It may have been made with that one.
        self._renamed = {
            key: (name, *key[len(old) :])
            for name, old in parts.items()
            if old and old not in own.fields and old not in own.groups
            for key in leaves
            if key[: len(old)] == old
        }

    def __len__(self) -> int:
        return len(self._steps)

    def leaves(self, start: int, stop: int) -> dict[Key, Any]:
        """Those of some steps, not read yet."""
        leaves = {self._renamed.get(key, key): leaf for key, leaf in leaves_of(self._steps[start:stop])[0].items()}
        return leaves | {key: False for key in _FLAGS if key not in leaves}

    def check(self, row_type: NewRows) -> None:
        """Raise unless every value fits, and the buffer would join the steps into just these episodes."""
        for start, stop in () if self._checked == row_type.fields else self._spans(row_type.fields):
            count = min(stop + 1, len(self)) - start  # with the step that the last of them leads to
            columns, going_on = self._columns(row_type, start, start + count), ~self._is_last(start, start + count)
            for key in _FLAGS:
                for at in np.flatnonzero(going_on & (columns[key].ravel() != 0))[:1]:
                    flags = ", ".join(show(own) for (name,) in _FLAGS if (own := self._parts[name]))
                    given = show(self._parts[key[0]] or key)
                    raise SchemaError(
                        f"{given} is set before the episode's end, so a buffer would cut it in two",
                        place=self._place(start + at),
                        advice=f"To cut at the flags, take episodes(ends=[{flags}]). To do without this one, pass "
                        f"episodes.exclude({given}).",
                    )
            for key in under(columns, OBS):
                following = (NEXT_OBS, *key[1:])
                differ = _bytes(columns[following], count)[:-1] != _bytes(columns[key], count)[1:]
                for at in np.flatnonzero(going_on[:-1] & differ.any(axis=1))[:1]:
                    raise SchemaError(
                        f"{show(following)} is not the next step's {show(key)}, and only one of them would be stored",
                        place=self._place(start + at),
                        advice="Do the episodes end elsewhere? Transitions that stand alone need a ReplayBuffer.",
                    )
        self._checked = row_type.fields

    def blocks(self, row_type: NewRows) -> Iterator[tuple[list[Column], int]]:
        """Columns, in which every episode's last step has a flag, and their number of steps."""
        for start, stop in self._spans(row_type.fields):
            columns = self._columns(row_type, start, stop)
            _truncate(columns[TERMINATED], columns[TRUNCATED], self._is_last(start, stop))
            yield [columns[key] for key in row_type.fields], stop - start

    def _spans(self, fields: Mapping[Key, Field]) -> Iterator[tuple[int, int]]:
        """They end where episodes do, but for an episode that is larger than a block."""
        size = sum(
            field.numpy.itemsize * (values_per_slot(field) if field.varying_dims else field.fixed_items)
            for field in fields.values()
        )
        most, start = min(max(_BLOCK_BYTES // size, 1), _BLOCK_STEPS), 0
        while start < len(self):
            ended = int(self._stops[: self._stops.searchsorted(start + most, "right")][-1:].sum())
            stop = ended if ended > start else start + most
            yield start, stop
            start = stop

    def _columns(self, row_type: NewRows, start: int, stop: int) -> dict[Key, Any]:
        columns: dict[Key, Any] = row_type.check_some(
            row_type.leaves_of(self.leaves(start, stop), every=True), (stop - start,)
        )
        return columns | {key: np.broadcast_to(columns[key].ravel(), stop - start).copy() for key in _FLAGS}

    def _is_last(self, start: int, stop: int) -> Array:
        low, high = self._stops.searchsorted([start, stop], "right")
        is_last = np.zeros(stop - start, bool)
        is_last[self._stops[low:high] - 1 - start] = True
        return is_last

    def _place(self, step: int) -> str:
        episode = int(self._stops.searchsorted(step, "right"))
        return f"episode {episode:,}, step {step - (self._stops[episode - 1] if episode else 0):,}"


def _truncate(terminated: Any, truncated: Any, is_last: Array) -> None:
    """Flag the last steps of the episodes that did not terminate."""
    truncated[np.flatnonzero(is_last & (to_numpy(terminated, TERMINATED).ravel() == 0))] = 1


def _bytes(column: Column, count: int) -> Array:
    """What a buffer compares, for each of the rows."""
    return as_rows(digests(column) if isinstance(column, Ragged) else column, count)
