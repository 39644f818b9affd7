"""`Loader`: an epoch of batches from a store."""

from __future__ import annotations

import contextlib
import math
import operator
import os
import sys
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from memmapdict.batch.arguments import check_int
from memmapdict.batch.devices import DeviceCopier, checked_device
from memmapdict.container.memmapdict import MemmapDict
from memmapdict.engine.plan import Plan
from memmapdict.engine.selection import Selection
from memmapdict.errors import warn
from memmapdict.loading.batch_reader import BatchReader, Job
from memmapdict.loading.buffers import OutputBuffers
from memmapdict.loading.order import Order, RankShare, cumulative
from memmapdict.loading.shuffle import derive
from memmapdict.schema import is_tree
from memmapdict.workers.prefetch import in_order, in_order_once_slow
from memmapdict.workers.processes import Workers, start_method

if TYPE_CHECKING:
    from torch.utils.data import Subset

#: Yields batches, and returns True at the end of its epoch.
_Loop = Generator[Any, None, bool]


@dataclass
class _Place:
    """An epoch, and how many of its batches the caller has had."""

    epoch: int
    batch: int = 0
    #: Whether a loop has taken this place, so that the next must start another epoch.
    taken: bool = False


class Loader:
    """Batches of a store's rows, along its first dim. Each loop over it is one epoch: 0, then 1, and so on.

    Args:
        store: Any `MemmapDict`, or a part that torch's `random_split` made of one.
        batch_size: The rows in a batch.
        shuffle: A new order each epoch, which depends on `seed` and the epoch alone.
        seed: By default 0 with several ranks, and otherwise random.
        drop_last: Yield full batches only.
        prefetch: How many batches are made ahead, in threads; with `workers`, how many by each.
        transform: `transform(batch)` gives what is yielded. If it has an `rng` parameter, that gets a NumPy generator.
        device: Where batches go after the transform.
        buffers: Batches of the caller's own, to be filled in turn. Each is valid until the next batch is asked for.
        rank: By default that of `torch.distributed`. Ranks get disjoint rows, and equally many batches.
        world_size: The number of ranks, likewise.
        workers: Processes that read and transform, in place of threads.
        pad: As in `MemmapDict.read`.
        weights: One for each row. An epoch is then `len(store)` draws with replacement.
        block: Shuffle runs of this many consecutive rows and mix a few runs at a time, for disks that seek slowly.

    Raises:
        TypeError: `store` is not a `MemmapDict`, or another argument is of the wrong type.
        ValueError: The store has no batch dim, or the arguments are out of range or do not go together.
        SchemaError: The buffers do not fit the batches.

    Example:
        >>> store = md.save("numbers", {"n": torch.arange(5)})
        >>> [batch["n"].tolist() for batch in md.Loader(store, 2)]
        [[0, 1], [2, 3], [4]]
    """

    __module__ = "memmapdict"

    def __init__(
        self,
        store: MemmapDict | Subset[Any],
        batch_size: int,
        shuffle: bool = False,
        seed: int | None = None,
        drop_last: bool = False,
        prefetch: int = 2,
        transform: Callable[..., Any] | None = None,
        device: Any = None,
        buffers: Iterable[Any] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        workers: int = 0,
        pad: Any = None,
        weights: Any = None,
        block: int | None = None,
    ) -> None:
        store = _as_store(store)
        if not store.batch_size:
            raise ValueError("this store has no batch dim, so it has no rows to load")
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be callable, not a {type(transform).__name__}")
        if block is not None and (weights is not None or not shuffle):
            raise ValueError("block is a way to shuffle: it needs shuffle=True, and does not go with weights")
        plan = store._plan
        self._store, self._transform, self._pad = store, transform, pad
        self._shuffle, self._drop_last = bool(shuffle), bool(drop_last)
        self._batch_size = check_int("batch_size", batch_size, 1)
        self._prefetch = check_int("prefetch", prefetch, 0)
        self._workers = check_int("workers", workers, 0)
        self._block = None if block is None else check_int("block", block, 1)
        self._rank, self._world_size = _ranks(rank, world_size)
        self._bounds = None if weights is None else cumulative(weights, len(store))
        self._weights_digest = None if self._bounds is None else xxhash.xxh3_64_hexdigest(self._bounds.data)
        self._device = checked_device(device, plan.backend_name)
        self._slots = None if buffers is None else OutputBuffers(buffers, self._batch_size)
        if self._slots and transform is None:
            self._slots.check_fit(plan, (self._batch_size, *store.batch_size[1:]), pad)
        if self._slots and self._workers:
            self._slots.check_shared(start_method() == "fork")
        if pad is not None:
            plan.read(np.empty(0, np.int64), None, pad)  # a bad `pad` raises now, and not in a thread
        if seed is None:
            random = self._shuffle or weights is not None or transform is not None
            seed = _fresh_seed(plan) if random and self._world_size == 1 else 0
        self._seed = check_int("seed", seed, -math.inf, math.inf)
        self._place = _Place(0)
        self._loop: weakref.ref[_Loop] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_loop": None}

    def __len__(self) -> int:
        """The batches in a whole epoch, on each rank."""
        return self._share().batches

    def __iter__(self) -> Iterator[Any]:
        """Start the next epoch, or go on from a place that was loaded."""
        share = self._share()
        if self._bounds is not None and len(self._bounds) != share.length:
            raise ValueError(f"the store has {share.length:,} rows by now, and there are {len(self._bounds):,} weights")
        if share.left_out and not self._drop_last:
            warn(
                f"{share.length:,} rows do not make equally many batches of {self._batch_size} for {self._world_size} "
                f"ranks, so each epoch leaves out {share.left_out}. Pass drop_last=True to accept that."
            )
        copier = None if self._device is None else DeviceCopier(self._device)
        if self._place.taken:
            self._place = _Place(self._place.epoch + 1)
        self._place.taken = True
        loop = self._epoch(share, self._place, self._seed, self._store._plan, self._store._selection, copier)
        if self._slots:
            if earlier := self._loop and self._loop():
                earlier.close()
            self._loop = weakref.ref(loop)
            return _unless_closed(loop)
        return loop

    def __repr__(self) -> str:
        return f"Loader(batch_size={self._batch_size}, epoch={self._place.epoch}, batch={self._place.batch})"

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next loop. A place within that epoch that was just loaded is kept.

        Args:
            epoch: Its number. Counting goes on from there.

        Raises:
            ValueError: `epoch` is negative.

        Example:
            >>> loader = md.Loader(md.save("numbers", {"n": torch.arange(9)}), 9, shuffle=True)
            >>> first = next(iter(loader))["n"].tolist()
            >>> loader.set_epoch(0)
            >>> next(iter(loader))["n"].tolist() == first
            True
        """
        epoch = check_int("epoch", epoch, 0)
        if self._place.taken or self._place.epoch != epoch:
            self._place = _Place(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Give the place after the last batch that was yielded. One rank's state serves them all.

        Returns:
            Plain values: the seed, the epoch, the batch, and the settings that the order depends on.

        Example:
            >>> loader = md.Loader(md.save("numbers", {"n": torch.arange(6)}), 2)
            >>> batch = next(iter(loader))
            >>> loader.state_dict()["batch"]
            1
        """
        return {"seed": self._seed, "epoch": self._place.epoch, "batch": self._place.batch, **self._settings()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop go on from a saved place, with the saved seed.

        Args:
            state: What `state_dict` returned.

        Raises:
            ValueError: It is not such a state, or was saved with another length or settings that change the order.

        Example:
            >>> store = md.save("numbers", {"n": torch.arange(6)})
            >>> stopped, resumed = md.Loader(store, 2), md.Loader(store, 2)
            >>> batch = next(iter(stopped))
            >>> resumed.load_state_dict(stopped.state_dict())
            >>> [batch["n"].tolist() for batch in resumed]
            [[2, 3], [4, 5]]
        """
        settings = self._settings()
        if not isinstance(state, Mapping) or set(state) != {"seed", "epoch", "batch", *settings}:
            raise ValueError(f"this is not what Loader.state_dict() returns: {state!r:.80}")
        for name, value in settings.items():
            if state[name] != value:
                raise ValueError(
                    f"the state was saved with {name}={state[name]!r}, and this loader has {name}={value!r}, so its "
                    "batches are other ones. To start an epoch afresh, call set_epoch instead."
                )
        place = _Place(check_int("epoch", state["epoch"], 0), check_int("batch", state["batch"], 0))
        if place.batch > len(self):
            raise ValueError(f"the state is at batch {place.batch:,}, and an epoch has {len(self):,}")
        self._seed, self._place = check_int("seed", state["seed"], -math.inf, math.inf), place

    def _settings(self) -> dict[str, Any]:
        return {
            "length": len(self._store),
            "batch_size": self._batch_size,
            "shuffle": self._shuffle,
            "drop_last": self._drop_last,
            "world_size": self._world_size,
            "block": self._block,
            "weights": self._weights_digest,
        }

    def _share(self) -> RankShare:
        return RankShare(len(self._store), self._batch_size, self._drop_last, self._rank, self._world_size)

    def _epoch(
        self, share: RankShare, place: _Place, seed: int, plan: Plan, rows: Selection, copier: DeviceCopier | None
    ) -> _Loop:
        key = derive(seed, place.epoch)
        order = Order(share, key, self._shuffle, self._block, self._bounds)
        reader = BatchReader(plan, self._pad, self._transform, self._slots, derive(key, "rank", self._rank))
        threads, ahead = self._concurrency()
        jobs = _jobs(order, rows, range(place.batch, share.batches), max(threads, 1))
        with contextlib.ExitStack() as stack:
            load: Callable[[Job], Any] = reader.load
            interrupt = None
            if self._workers:
                workers = stack.enter_context(contextlib.closing(Workers(reader.load_in_worker, threads)))
                load, interrupt = workers, workers.kill

            def make(job: Job) -> Any:
                if self._workers and self._slots:
                    self._slots.give_up(job.batch % len(self._slots))
                batch = reader.finish(job, load(job))
                return copier.send(batch) if copier else batch

            batches = (
                in_order(make, jobs, threads, ahead, interrupt) if threads else in_order_once_slow(make, jobs, ahead)
            )
            for batch in stack.enter_context(contextlib.closing(batches)):
                place.batch += 1
                yield copier.receive(batch) if copier else batch
        place.epoch, place.batch, place.taken = place.epoch + 1, 0, False
        return True

    def _concurrency(self) -> tuple[int, int]:
        """How many threads make batches or wait for workers from the start, and how many batches they may be ahead."""
        ahead = max(self._prefetch, 1) * self._workers or self._prefetch
        if self._slots:
            ahead = min(ahead, len(self._slots) - 1)
        if self._workers:
            return min(self._workers, ahead + 1), ahead
        if self._transform is not None:
            return min(ahead, os.cpu_count() or 1), ahead
        return min(ahead, 1) if self._device is not None and self._device.type == "cuda" else 0, ahead


def _as_store(given: Any) -> MemmapDict:
    """A subclass of torch's `Subset` may change the samples, so only the class itself stands for a view."""
    if isinstance(given, MemmapDict):
        return given
    data = sys.modules.get("torch.utils.data")
    if data and type(given) is data.Subset:
        return _as_store(given.dataset).subset(np.asarray(given.indices) if len(given) else np.empty(0, np.int64))
    hint = "See md.open and md.build."
    if data and type(given) is data.ConcatDataset:
        hint = "Join stores with md.concat."
    elif is_tree(given):
        hint = "An index array gives a copy. For a view of those rows, use store.subset(indices)."
    raise TypeError(f"a Loader reads a MemmapDict, not a {type(given).__name__}. {hint}")


def _jobs(order: Order, rows: Selection, batches: range, lead: int) -> Iterator[Job]:
    numbers: Callable[[Any], Any] = rows.take if len(rows.shape) == 1 else rows.select
    for batch in batches:
        yield Job(batch, numbers(order.rows(batch)), numbers(order.wanted_soon(batch, lead, batch == batches.start)))


def _unless_closed(loop: _Loop) -> Iterator[Any]:
    """A loop that a later one has closed must not look as if its epoch were over."""
    if not (yield from loop):
        raise RuntimeError("a later loop over this Loader has taken its buffers")


def _ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if world_size is not None:
        world_size = check_int("world_size", world_size, 1)
    if distributed and distributed.is_available() and distributed.is_initialized():
        world_size = world_size or distributed.get_world_size()
        if rank is None and world_size == distributed.get_world_size():
            rank = distributed.get_rank()
    if rank is None and world_size in (None, 1):
        return 0, 1
    if rank is None or world_size is None:
        raise ValueError("give both rank and world_size, or neither to use those of torch.distributed")
    if check_int("rank", rank, 0) >= world_size:
        raise ValueError(f"rank must be less than world_size, {world_size}, not {rank}")
    return operator.index(rank), world_size


def _fresh_seed(plan: Plan) -> int:
    """From torch's generator where batches are torch's, so that `torch.manual_seed` fixes it as for DataLoader."""
    torch = sys.modules.get("torch")
    if torch and plan.backend_name == "torch":
        return int(torch.randint(1 << 62, (), device="cpu"))
    return int.from_bytes(os.urandom(8)) >> 2
