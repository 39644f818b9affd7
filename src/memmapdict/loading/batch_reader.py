"""Makes one batch, in whichever thread or process it is asked to."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from memmapdict.engine.plan import Plan
from memmapdict.kernels.types import Array
from memmapdict.loading.buffers import OutputBuffers
from memmapdict.loading.shuffle import derive
from memmapdict.workers.processes import seed_globals


class Job(NamedTuple):
    """A batch's number in its epoch, its rows, and the rows to ask the disk for meanwhile."""

    batch: int
    numbers: Array
    soon: Array


class BatchReader:
    """`key` stands for the seed, the epoch and the rank."""

    def __init__(
        self, plan: Plan, pad: Any, transform: Callable[..., Any] | None, slots: OutputBuffers | None, key: int
    ) -> None:
        self._plan, self._pad, self._transform, self._slots, self._key = plan, pad, transform, slots, key
        self._takes_rng = transform is not None and _takes_rng(transform)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._plan.backend  # noqa: B018  # a spawned worker must have torch by the time that it limits its threads

    def load(self, job: Job) -> Any:
        """The batch; with buffers, only the leaves that are not in them."""
        if job.soon.size:
            self._plan.prefetch(job.soon)
        slots = self._slots
        if slots and self._transform is None:
            return slots.read(job.batch % len(slots), self._plan, job.numbers, self._pad)
        batch = self._plan.read(job.numbers, None, self._pad)
        if self._transform is None:
            return batch
        extra = {"rng": np.random.default_rng(derive(self._key, job.batch, "rng"))} if self._takes_rng else {}
        batch = self._transform(batch, **extra)
        if batch is None:
            raise TypeError("transform returned None. It must return the batch, even if it changed it in place.")
        return slots.copy(job.batch % len(slots), len(job.numbers), batch) if slots else batch

    def load_in_worker(self, job: Job) -> Any:
        """The global generators are ours to seed here, so it does not matter which worker gets the job."""
        seed_globals(derive(self._key, job.batch, "globals"))
        return self.load(job)

    def finish(self, job: Job, loaded: Any) -> Any:
        """What `load` returned, as the batch."""
        if not self._slots:
            return loaded
        return self._slots.batch(job.batch % len(self._slots), job.numbers.shape, loaded, self._plan.backend_name)


def _takes_rng(transform: Callable[..., Any]) -> bool:
    try:
        return "rng" in list(inspect.signature(getattr(transform, "forward", transform)).parameters)[1:]
    except (TypeError, ValueError):  # a built-in that does not say
        return False
