"""Follows the epochs that Lightning names, without importing it.

Lightning counts an epoch's batches itself, and after some resumes that count ends the first epoch early: from an
end-of-epoch checkpoint with `max_steps`, and on another number of ranks. A loader then finishes that epoch in
Lightning's next one, and its own numbers *lag* behind from there on.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from memmapdict.batch.arguments import check_int
from memmapdict.errors import warn
from memmapdict.loading.place import Place


class Sampler(NamedTuple):
    """Where Lightning looks for `set_epoch`, and its DeepSpeed strategy for the batch size."""

    set_epoch: Callable[[int], None]
    batch_size: int


class TrainerEpochs(NamedTuple):
    """What a loader knows of Lightning's count. All but `loaded` is part of its state."""

    lag: int = 0
    #: The loader's epoch that Lightning may end early.
    watched: int | None = None
    #: How many batches it gives an epoch, if those are not all: `limit_train_batches`, as a rule.
    limit: int | None = None
    #: Whether a state was loaded, and no epoch has been named since.
    loaded: bool = False

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> TrainerEpochs:
        saved = state.get("lightning", {})
        if not isinstance(saved, Mapping) or not saved.keys() <= {"lag", "watched", "limit"}:
            raise ValueError(f"this is not what Loader.state_dict() returns: 'lightning' is {saved!r:.80}")
        return cls(**{name: check_int(name, value, -math.inf) for name, value in saved.items()}, loaded=True)

    def state(self) -> dict[str, Any]:
        known = {"lag": self.lag or None, "watched": self.watched, "limit": self.limit}
        saved = {name: value for name, value in known.items() if value is not None}
        return {"lightning": saved} if saved else {}

    def named(self, epoch: int, place: Place, world_size: int, left: Callable[[Place], int]) -> TrainerEpochs:
        """After Lightning has named an epoch. `left` counts the batches after a place. One that must go on is freed."""
        own = max(epoch - self.lag, 0)
        if self.loaded and place.epoch == own and place.batch == self.limit:  # it may reuse the number for a new epoch
            return TrainerEpochs(self.lag - 1, own + 1, self.limit)
        if place.epoch == self.watched == own:
            return self._replace(loaded=False)
        if place.epoch == self.watched == own - 1 and place.batch != self.limit and left(place):
            if self.limit is None or not place.batch:
                place.taken = False
                return self._replace(lag=self.lag + 1, loaded=False)
            warn(
                f"after resuming, Lightning ended its first epoch at batch {place.batch:,}, so the batches are not "
                "those of a run that never stopped. Save with ModelCheckpoint(every_n_train_steps=...)."
            )
        if not self.loaded:
            return TrainerEpochs(self.lag, None, self.limit if place.batch == self.limit else None)
        if own != place.epoch:
            return TrainerEpochs(self.lag, own, place.batch if left(place) else None)
        in_step = place.world_size == world_size and (place.batch or not self.lag)
        return TrainerEpochs(self.lag, None if in_step else own, self.limit if in_step else None)


def default_seed() -> int:
    """Lightning loads no state at an epoch's end, so the seed must be one that a new run finds: its samplers' own."""
    return int(os.environ.get("PL_GLOBAL_SEED", "0"))
