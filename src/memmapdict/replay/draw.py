"""Putting a sampler and a reader together, so that a batch holds only rows that are eligible and whole."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from memmapdict.batch.casts import to_numpy
from memmapdict.batch.ragged import Column, Ragged
from memmapdict.disk.ring import Copied, TooFewRows, read_live
from memmapdict.kernels.types import Array
from memmapdict.replay.readers import Reader
from memmapdict.replay.samplers import Drawn, Uniform

EMPTY = "the buffer is empty. Add rows first, or call wait(n) until another process has."
_MOST_FRUITLESS = 1000
_MOST_LINKS = 1 << 20


class Draw:
    """One batch of `count` rows."""

    __slots__ = ("beta", "count", "outs", "reader", "rng", "sampler", "tensors")

    def __init__(self, reader: Reader, sampler: Uniform, rng: np.random.Generator, beta: float, count: int) -> None:
        self.reader, self.sampler, self.rng, self.beta, self.count = reader, sampler, rng, beta, count

    def columns(self, outs: Sequence[Any] | None, tensors: bool) -> list[Column]:
        """The columns of the reader's `batch_type`. `outs` and `tensors` are as for `Plan.gather_slots`."""
        self.outs, self.tensors = outs, tensors
        return read_live(self.reader.ring, self._copy, self._patch)

    def _patch(self, columns: list[Column], positions: Array, others: list[Column]) -> None:
        """Put `others` at these positions along the first dim of `columns`."""
        for number, (column, other) in enumerate(zip(columns, others, strict=True)):
            if isinstance(column, Ragged) and isinstance(other, Ragged):
                values = np.concatenate([column.values, other.values])
                sizes = np.concatenate([column.sizes, other.sizes])
                order = np.arange(len(column)).reshape(self.count, -1)
                order[positions] = len(column) + np.arange(len(other)).reshape(len(positions), -1)
                columns[number] = patched = Ragged(column.field, values, sizes).take(order.ravel())
                patched.lists = column.lists
            else:
                to_numpy(column, ())[positions] = to_numpy(other, ())

    def _copy(self, first: int, stop: int, torn: Array | None) -> Copied[list[Column]]:
        reader, count = self.reader, self.count if torn is None else len(torn)
        if first == stop:
            raise TooFewRows(EMPTY)
        if reader.links_needed:
            ids, weights = self._eligible(count + (count // 8 + 2) * self.sampler.independent, first, stop)
        else:
            ids, weights = self.sampler.draw(first, stop, count, self.rng, self.beta)
        if len(ids) > count:
            ids, weights = ids[:count], None if weights is None else weights[:count]
        elif len(ids) < count:
            ids, weights = self._make_up(count, first, stop, (ids, weights))
        columns, least, oldest = reader.read(ids, first, stop, self.outs if torn is None else None, self.tensors)
        if weights is not None:
            columns.append(weights[:, None].repeat(reader.inner[0], axis=1) if reader.inner else weights)
        return columns, least, oldest

    def _eligible(self, count: int, first: int, stop: int) -> Drawn:
        ids, weights = self.sampler.draw(first, stop, count, self.rng, self.beta)
        if self.reader.links_needed:
            kept = self.reader.eligible(ids, first, stop)
            return ids[kept], None if weights is None else weights[kept]
        return ids, weights

    def _make_up(self, count: int, first: int, stop: int, start: Drawn) -> Drawn:
        """Draw more and more at a time, until that would cost more than listing all that can be drawn."""
        parts, missing, cost = [start], count - len(start[0]), max(self.reader.links_needed, 1)
        asked, spent, fruitless = 2 * missing + 8, 0, 0
        while missing > 0:
            if not self.sampler.independent:
                part = self._eligible(missing, first, stop)
                fruitless = 0 if len(part[0]) else fruitless + 1
                if fruitless == _MOST_FRUITLESS:
                    self.reader.all_eligible(first, stop)
                    raise TooFewRows(f"{fruitless:,} times running, the sampler chose no step that can be drawn")
            elif spent < 16 * (stop - first):
                part = self._eligible(asked, first, stop)
                asked, spent = min(asked * 4, _MOST_LINKS // cost + 1), spent + asked * cost
            else:
                part = self.sampler.among(self.reader.all_eligible(first, stop), missing, self.rng, self.beta)
                if not len(part[0]):
                    raise TooFewRows("every row that could be drawn has priority 0. Add a small constant to them.")
            parts.append(part)
            missing -= len(part[0])
        ids, weights = zip(*parts, strict=True)
        return np.concatenate(ids)[:count], None if start[1] is None else np.concatenate(weights)[:count]
