"""Steps in order, and where among them each episode lies: what episodes and windows are both made of."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from memmapdict.engine.join import Member, join
from memmapdict.engine.plan import Plan
from memmapdict.engine.runs import Runs
from memmapdict.engine.selection import Selection
from memmapdict.kernels.types import INT64, Array
from memmapdict.schema import Schema


class Timeline(NamedTuple):
    """`steps` has one dim. An episode is `lengths[i]` of them from position `starts[i]` on."""

    plan: Plan
    steps: Selection
    starts: Array
    lengths: Array

    @classmethod
    def between(cls, plan: Plan, steps: Selection, edges: Array) -> Timeline:
        """`edges` has the position at which each episode starts, and then the number of steps."""
        return cls(plan, steps, np.array(edges[:-1], INT64), np.diff(edges).astype(INT64, copy=False))

    @classmethod
    def joined(cls, members: Sequence[Member], timelines: Sequence[Timeline]) -> Timeline:
        """One timeline after another, each with the keys of its member."""
        parts = [own.as_member(member) for member, own in zip(members, timelines, strict=True)]
        source, firsts = join(parts, None), Runs([part.rows.size for part in parts]).starts
        starts = np.concatenate([own.starts + first for own, first in zip(timelines, firsts, strict=False)])
        lengths = np.concatenate([own.lengths for own in timelines])
        return cls(Plan(source, timelines[0].plan.backend_name), source.rows, starts, lengths)

    def as_member(self, member: Member) -> Member:
        """Its steps, with the keys of a member whose rows are made of them."""
        plan = self.plan
        names = {key: member.key(key) for key in member.schema.fields if member.key(key) in plan.fields}
        schema = Schema._of({key: plan.fields[name] for key, name in names.items()}, {}, None, plan.seen.attrs)
        rename = {key: plan.prefix + name for key, name in names.items()}
        return Member(member.name, plan.source, schema, rename, self.steps, False)

    def take(self, episodes: Array) -> Timeline:
        return self._replace(starts=self.starts[episodes.ravel()], lengths=self.lengths[episodes.ravel()])

    def end_to_end(self) -> Selection:
        """The steps of one episode after another. It is a slice of `steps` where it can be."""
        starts, lengths = self.starts, self.lengths
        if len(starts) > 1 and (starts[1:] != starts[:-1] + lengths[:-1]).any():
            found = _EpisodeSteps(self.steps, starts, Runs(lengths))
            return Selection.run((found.runs.total,), 0, found)
        first = int(starts[0]) if len(starts) else 0
        return self.steps.view(slice(first, first + int(lengths.sum())))


class _EpisodeSteps(NamedTuple):
    steps: Selection
    starts: Array
    runs: Runs

    def take(self, positions: Array, /) -> Array:
        episodes, within, _ = self.runs.find(positions)
        return self.steps.take(self.starts[episodes] + within)
