"""Putting a sampler and a reader together, so that a batch holds only rows that are eligible and whole."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from memmapdict.batch.ragged import Column
from memmapdict.kernels.types import Array
from memmapdict.replay.readers import Copied, Reader, patch
from memmapdict.replay.samplers import Drawn, Uniform

#: After this many tries at outrunning the writers, a reader takes a turn among them.
TRIES = 8
EMPTY = "the buffer is empty. Add rows first, or call wait(n) until another process has."
_MOST_FRUITLESS = 1000
_MOST_LINKS = 1 << 20


class NothingToDraw(ValueError):
    """No row can be drawn as the buffer stands."""


class Draw:
    __slots__ = ("beta", "reader", "rng", "sampler")

    def __init__(self, reader: Reader, sampler: Uniform, rng: np.random.Generator, beta: float) -> None:
        self.reader, self.sampler, self.rng, self.beta = reader, sampler, rng, beta

    def columns(self, count: int, outs: Sequence[Array | None] | None) -> list[Column]:
        """The columns of the reader's form."""
        columns, torn = self._attempt(count, outs)
        tries = 0
        while torn is not None:
            tries += 1
            if tries < TRIES:
                others, again = self._attempt(len(torn), None)
            else:
                others, again = self.reader.ring.undisturbed(self._copy, len(torn), None)
            patch(columns, count, torn, others)
            torn = None if again is None else torn[again]
        return columns

    def _attempt(self, count: int, outs: Sequence[Array | None] | None) -> Copied:
        try:
            return self._copy(count, outs)
        except NothingToDraw:
            pass  # perhaps only because a write that is under way has evicted so much
        try:
            return self.reader.ring.undisturbed(self._copy, count, outs)
        except NothingToDraw as error:
            raise ValueError(f"{self.reader.ring.path}: {error}") from None

    def _copy(self, count: int, outs: Sequence[Array | None] | None) -> Copied:
        reader = self.reader
        first, stop = reader.ring.live()
        if first == stop:
            raise NothingToDraw(EMPTY)
        if reader.reach:
            ids, weights = self._eligible(count + (count // 8 + 2) * self.sampler.independent, first, stop)
        else:
            ids, weights = self.sampler.draw(first, stop, count, self.rng, self.beta)
        if len(ids) > count:
            ids, weights = ids[:count], None if weights is None else weights[:count]
        elif len(ids) < count:
            ids, weights = self._make_up(count, first, stop, (ids, weights))
        columns, torn = reader.read(ids, first, stop, outs)
        if weights is not None:
            columns.append(weights[:, None].repeat(reader.inner[0], axis=1) if reader.inner else weights)
        return columns, torn

    def _eligible(self, count: int, first: int, stop: int) -> Drawn:
        ids, weights = self.sampler.draw(first, stop, count, self.rng, self.beta)
        if self.reader.reach:
            kept = self.reader.eligible(ids, first, stop)
            return ids[kept], None if weights is None else weights[kept]
        return ids, weights

    def _make_up(self, count: int, first: int, stop: int, start: Drawn) -> Drawn:
        """Draw more and more at a time, until that would cost more than listing all that can be drawn."""
        parts, missing, cost = [start], count - len(start[0]), max(self.reader.reach, 1)
        asked, spent, fruitless = 2 * missing + 8, 0, 0
        while missing > 0:
            if not self.sampler.independent:
                part = self._eligible(missing, first, stop)
                fruitless = 0 if len(part[0]) else fruitless + 1
                if fruitless == _MOST_FRUITLESS:
                    self.reader.all_eligible(first, stop)
                    raise NothingToDraw(f"{fruitless:,} times running, the sampler chose no step that can be drawn")
            elif spent < 16 * (stop - first):
                part = self._eligible(asked, first, stop)
                asked, spent = min(asked * 4, _MOST_LINKS // cost + 1), spent + asked * cost
            else:
                part = self.sampler.among(self.reader.all_eligible(first, stop), missing, self.rng, self.beta)
                if not len(part[0]):
                    raise NothingToDraw("every row that could be drawn has priority 0. Add a small constant to them.")
            parts.append(part)
            missing -= len(part[0])
        ids, weights = zip(*parts, strict=True)
        return np.concatenate(ids)[:count], None if start[1] is None else np.concatenate(weights)[:count]
