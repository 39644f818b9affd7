"""Episodes that an `EpisodeBuffer` is given whole: the rows of `store.episodes()`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from memmapdict.batch.encoded import Encoded
from memmapdict.batch.leaves import leaves_of
from memmapdict.batch.ragged import Column, Ragged
from memmapdict.container.leaf import Leaf
from memmapdict.container.view import View, tables_of
from memmapdict.disk.compressor import Compressor
from memmapdict.engine.addresses import as_rows
from memmapdict.errors import SchemaError, warn
from memmapdict.kernels.types import Array
from memmapdict.replay.digests import digests
from memmapdict.replay.new_rows import NewRows
from memmapdict.replay.ring import Ring
from memmapdict.replay.schemas import NEXT_OBS, OBS, REWARD, under
from memmapdict.replay.step_blocks import FLAGS, StepBlocks
from memmapdict.schema import Field, Key, Schema
from memmapdict.schema.keys import show
from memmapdict.schema.step_keys import EPISODE as EPISODE_KEY
from memmapdict.schema.step_keys import step_keys

#: Flags that may stand for either of those.
_DONE = (("done",), ("dones",), ("next", "done"), ("next.done",))


def refuse_copied_episodes(steps: Any) -> None:
    """Raise if a batch that was refused as steps has a reward for each step of each of its rows."""
    leaves = leaves_of(steps)[0]
    reward = leaves.get(step_keys(leaves)["reward"] or ())
    first = reward[0] if isinstance(reward, list) and reward else None
    if getattr(reward, "is_nested", False) or (EPISODE_KEY in leaves and getattr(first, "ndim", 0)):
        problem = "this is a copy of some episodes, and extend takes steps or a view of episodes"
        raise SchemaError(problem, advice="Choose them with episodes.subset(index), not episodes[index].") from None


class StoredEpisodes(StepBlocks):
    """The steps of a view of episodes with these `lengths`."""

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
        #: The keys of the images that are read as pixels, because their files differ between `obs` and `next_obs`.
        self._decoded: set[Key] = set()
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
        leaves = {self._renamed.get(key, key): leaf for key, leaf in leaves_of(self._steps[start:stop])[0].items()}
        return leaves | {key: False for key in FLAGS if key not in leaves}

    def check(self, row_type: NewRows) -> None:
        """Raise unless every value fits, and the buffer would join the steps into just these episodes."""
        for start, stop in () if self._checked == row_type.fields else self._spans(row_type.fields):
            count = min(stop + 1, len(self)) - start  # with the step that the last of them leads to
            columns, going_on = self._columns(row_type, start, start + count), ~self._is_last(start, start + count)
            for key in FLAGS:
                for at in np.flatnonzero(going_on & (columns[key].ravel() != 0))[:1]:
                    flags = ", ".join(show(own) for (name,) in FLAGS if (own := self._parts[name]))
                    given = show(self._parts[key[0]] or key)
                    raise SchemaError(
                        f"{given} is set before the episode's end, so a buffer would cut it in two",
                        place=self._place(start + at),
                        advice=f"To cut at the flags, take episodes(ends=[{flags}]). To do without this one, pass "
                        f"episodes.exclude({given}).",
                    )
            for key in under(columns, OBS):
                following = (NEXT_OBS, *key[1:])
                pair = [columns[following], columns[key]]
                if as_files := Encoded in map(type, pair):
                    pair = [Compressor("", None, row_type.fields[key]).encode(column, count) for column in pair]
                differ = _bytes(pair[0], count)[:-1] != _bytes(pair[1], count)[1:]
                for at in np.flatnonzero(going_on[:-1] & differ.any(axis=1))[:1]:
                    if as_files and key not in self._decoded:
                        self._decoded |= {key, following}
                        return self.check(row_type)
                    raise SchemaError(
                        f"{show(following)} is not the next step's {show(key)}, and only one of them would be stored",
                        place=self._place(start + at),
                        advice="Do the episodes end elsewhere? Transitions that stand alone need a ReplayBuffer.",
                    )
        self._checked = row_type.fields

    def _spans(self, fields: Mapping[Key, Field]) -> Iterator[tuple[int, int]]:
        """They end where episodes do, but for an episode that is larger than a block."""
        most, start = self._steps_in_a_block(fields), 0
        while start < len(self):
            ended = int(self._stops[: self._stops.searchsorted(start + most, "right")][-1:].sum())
            stop = ended if ended > start else start + most
            yield start, stop
            start = stop

    def _values(self, start: int, stop: int) -> dict[Key, Any]:
        leaves = self.leaves(start, stop)
        for key in self._decoded:
            if isinstance(leaf := leaves[key], Leaf):
                leaves[key] = leaf.tolist() if None in leaf.shape or leaf._field.text else np.asarray(leaf)
        return leaves

    def _is_last(self, start: int, stop: int) -> Array:
        low, high = self._stops.searchsorted([start, stop], "right")
        is_last = np.zeros(stop - start, bool)
        is_last[self._stops[low:high] - 1 - start] = True
        return is_last

    def _place(self, step: int) -> str:
        episode = int(self._stops.searchsorted(step, "right"))
        return f"episode {episode:,}, step {step - (self._stops[episode - 1] if episode else 0):,}"


def _bytes(column: Column, count: int) -> Array:
    """What a buffer compares, for each of the rows."""
    return as_rows(digests(column) if isinstance(column, Ragged) else column, count)
