"""`Loader`: an epoch of batches from a store."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import sys
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import xxhash

from memmapdict.batch.arguments import check_int
from memmapdict.batch.devices import DeviceCopier, checked_device
from memmapdict.batch.padding import padding_of
from memmapdict.container.memmapdict import MemmapDict
from memmapdict.engine.plan import Plan
from memmapdict.engine.selection import Selection
from memmapdict.errors import warn
from memmapdict.loading.batch_reader import BatchReader, Job
from memmapdict.loading.buckets import Bucketing, BucketOrder, Buckets, Lengths
from memmapdict.loading.buffers import OutputBuffers
from memmapdict.loading.fetch_ahead import fetched_ahead, warn_of_large_blocks
from memmapdict.loading.lightning import Sampler, TrainerEpochs, default_seed
from memmapdict.loading.order import Order, RankShare, Shuffle, cumulative, order_of
from memmapdict.loading.place import Place, check_state, places_of
from memmapdict.loading.ranks import checked_ranks, group_ranks
from memmapdict.loading.shuffle import derive
from memmapdict.schema import is_tree
from memmapdict.schema.keys import as_key, is_key
from memmapdict.workers.prefetch import in_order, in_order_once_slow
from memmapdict.workers.processes import Workers, start_method

if TYPE_CHECKING:
    from torch.utils.data import Subset

#: Yields batches, and returns True at the end of its epoch.
_Loop = Generator[Any, None, bool]
#: The name in pickles of earlier releases.
_Place = Place


class Loader:
    """Batches of a store's rows, along its first dim. Each loop over it is one epoch: 0, then 1, and so on.

    Args:
        store: Any `MemmapDict`, or a part that torch's `random_split` made of one.
        batch_size: The rows in a batch. With `max_tokens` it is the most, and may be `None`.
        shuffle: A new order each epoch, which depends on `seed` and the epoch alone.
        seed: By default 0 with several ranks. On one it is random, or under Lightning that of `seed_everything`, or 0.
        drop_last: Yield full batches only. With `max_tokens`, drop the batches that some ranks would have more.
        prefetch: How many batches are made ahead, in threads; with `workers`, how many by each.
        transform: `transform(batch)` gives what is yielded. If it has an `rng` parameter, that gets a NumPy generator.
        device: Where batches go after the transform.
        buffers: Batches of the caller's own, to be filled in turn. Each is valid until the next batch is asked for.
        rank: By default that of `torch.distributed`, which may start later than the loader is made. Ranks get disjoint
            rows, and equally many batches.
        world_size: The number of ranks, likewise.
        workers: Processes that read and transform, in place of threads.
        pad: As in `MemmapDict.read`.
        weights: One for each row. An epoch is then `len(store)` draws with replacement.
        block: Shuffle runs of this many consecutive rows and mix a few runs at a time, for disks that seek slowly.
        bucket: The key of a leaf whose rows vary in length. Rows of like length then come together, each once an epoch.
            Without `shuffle`, the shortest come first.
        max_tokens: With `bucket`, the most that a batch's rows times its longest length may be.
        padding_side: As in `MemmapDict.read`.

    Raises:
        TypeError: `store` is not a `MemmapDict`, or another argument is of the wrong type.
        ValueError: The store has no batch dim, the arguments are out of range or do not go together, or a row is
            longer than `max_tokens`.
        KeyError: The store has no key `bucket`.
        SchemaError: The buffers do not fit the batches.

    Example:
        >>> store = md.save("numbers", {"n": torch.arange(5)})
        >>> [batch["n"].tolist() for batch in md.Loader(store, 2)]
        [[0, 1], [2, 3], [4]]
        >>> texts = md.save("texts", {"tokens": [[1, 2, 3], [4], [5, 6, 7, 8], [9, 10]]})
        >>> [batch["tokens"].tolist() for batch in md.Loader(texts, None, bucket="tokens", max_tokens=4, pad=0)]
        [[[4, 0], [9, 10]], [[1, 2, 3]], [[5, 6, 7, 8]]]
    """

    __module__ = "memmapdict"
    # A pickle of an earlier release has none of these.
    _follows_group = _default_seed = False
    _bucketing: Bucketing | None = None
    _buckets: Buckets | None = None
    _trainer = TrainerEpochs()

    def __init__(
        self,
        store: MemmapDict | Subset[Any],
        batch_size: int | None,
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
        bucket: str | tuple[str, ...] | None = None,
        max_tokens: int | None = None,
        padding_side: Literal["right", "left"] = "right",
    ) -> None:
        store = _as_store(store)
        if not store.batch_size:
            raise ValueError("this store has no batch dim, so it has no rows to load")
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be callable, not a {type(transform).__name__}")
        if block is not None and (weights is not None or not shuffle):
            raise ValueError("block is a way to shuffle: it needs shuffle=True, and does not go with weights")
        _check_bucket(bucket, max_tokens, batch_size, weights, block, buffers)
        plan, pad = store._plan, padding_of(pad, padding_side)
        self._store, self._transform, self._pad = store, transform, pad
        self._shuffle, self._drop_last = bool(shuffle), bool(drop_last)
        self._batch_size = 0 if batch_size is None else check_int("batch_size", batch_size, 1)
        self._prefetch = check_int("prefetch", prefetch, 0)
        self._workers = check_int("workers", workers, 0)
        self._block = None if block is None else check_int("block", block, 1)
        self._rank, self._world_size = checked_ranks(rank, world_size)
        self._follows_group, self._default_seed = rank is None and world_size is None, seed is None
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
        self._place = Place(0)
        self._loop: weakref.ref[_Loop] | None = None
        if bucket is not None:
            most = None if max_tokens is None else check_int("max_tokens", max_tokens, 1)
            self._bucketing = Bucketing(as_key(bucket), self._batch_size or None, most, self._shuffle, self._drop_last)
            self._current_buckets(plan, store._selection)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_loop": None, "_buckets": None}

    def __len__(self) -> int:
        """The batches in a whole epoch, on each rank."""
        self._find_ranks()
        if buckets := self._current_buckets(self._store._plan, self._store._selection):
            return buckets.batches(self._world_size)
        return RankShare(len(self._store), self._batch_size, self._drop_last, 0, self._world_size).batches

    def __iter__(self) -> Iterator[Any]:
        """A loop over the next epoch, or on from a place that was loaded. Which, is settled at its first batch."""
        length = len(self._store)
        if self._bounds is not None and len(self._bounds) != length:
            raise ValueError(f"the store has {length:,} rows by now, and there are {len(self._bounds):,} weights")
        copier = None if self._device is None else DeviceCopier(self._device)
        loop = self._epoch(self._store._plan, self._store._selection, copier)
        if self._slots:
            if earlier := self._loop and self._loop():
                earlier.close()
            self._loop = weakref.ref(loop)
            return _unless_closed(loop)
        return loop

    def __repr__(self) -> str:
        return f"Loader(batch_size={self._batch_size or None}, epoch={self._place.epoch}, batch={self._place.batch})"

    @property
    def sampler(self) -> Any:
        """What Lightning tells the epoch to, by `sampler.set_epoch(epoch)`. Your own code calls `set_epoch`."""
        return Sampler(self._set_trainers_epoch, self._batch_size or 1)

    #: Lightning expects this of whatever has a `sampler`.
    batch_sampler = sampler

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
            self._place = Place(epoch)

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
        self._find_ranks()
        return {"seed": self._seed, **self._place.state(self._world_size), **self._settings(), **self._trainer.state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop go on from a saved place, with the saved seed.

        On another number of ranks, the rows that the epoch has left are shared out anew.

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
        check_state(state, self._settings())
        seed, trainer = check_int("seed", state["seed"], -math.inf, math.inf), TrainerEpochs.of(state)
        for place in places_of(state):
            if (left := self._left(place, seed)) < 0:
                raise ValueError(f"the state is at batch {place.batch:,}, and its epoch has {place.batch + left:,}")
        self._seed, self._default_seed, self._place, self._trainer = seed, False, place, trainer

    def _settings(self) -> dict[str, Any]:
        settings = {
            "length": len(self._store),
            "batch_size": self._batch_size or None,
            "shuffle": self._shuffle,
            "drop_last": self._drop_last,
            "block": self._block,
            "weights": self._weights_digest,
        }
        if buckets := self._current_buckets(self._store._plan, self._store._selection):
            settings.update(bucket=f"lengths {buckets.digest}", max_tokens=buckets.asked.max_tokens)
        return settings

    def _find_ranks(self) -> None:
        """A process group may start after the loader was made. Its ranks must then agree on a seed."""
        if self._follows_group and (found := group_ranks()):
            self._rank, self._world_size = found
        if self._default_seed and self._world_size > 1:
            self._seed = 0

    def _set_trainers_epoch(self, epoch: int) -> None:
        if self._default_seed:
            self._seed = default_seed()
        self._find_ranks()
        self._trainer = self._trainer.named(epoch, self._place, self._world_size, lambda at: self._left(at, self._seed))
        self.set_epoch(max(epoch - self._trainer.lag, 0))

    def _current_buckets(self, plan: Plan, rows: Selection, recheck: bool = False) -> Buckets | None:
        """Sorted anew if the number of rows has changed; with `recheck`, if any length has."""
        if self._bucketing and (recheck or not self._buckets or self._buckets.length != rows.shape[0]):
            lengths = Lengths(plan, rows, self._bucketing)
            if not self._buckets or self._buckets.digest != lengths.digest:
                self._buckets = Buckets(lengths, self._bucketing)
        return self._buckets

    def _left(self, place: Place, seed: int) -> int:
        """The batches that each rank has after a place."""
        return self._order(place, seed, self._store._plan, self._store._selection, 0).batches - place.batch

    def _order(self, place: Place, seed: int, plan: Plan, rows: Selection, rank: int) -> Order | BucketOrder:
        key, world_size = derive(seed, place.epoch), place.world_size or self._world_size
        if buckets := self._current_buckets(plan, rows):
            return BucketOrder(buckets, key, rank, world_size, place.earlier)
        share = RankShare(rows.shape[0], self._batch_size, self._drop_last, rank, world_size)
        return order_of(share, Shuffle(key, self._shuffle, self._block, self._bounds), place.earlier)

    def _epoch(self, plan: Plan, rows: Selection, copier: DeviceCopier | None) -> _Loop:
        self._find_ranks()
        self._current_buckets(plan, rows, recheck=True)
        place = (Place(self._place.epoch + 1) if self._place.taken else self._place).on(self._world_size)
        order = self._order(place, self._seed, plan, rows, self._rank)
        if order.left_out and not self._drop_last:
            warn(
                f"the rows do not make equally many batches for {self._world_size} ranks, so this epoch leaves out "
                f"{order.left_out:,}. Pass drop_last=True to accept that."
            )
        self._place, place.taken = place, True
        key = derive(derive(self._seed, place.epoch), "rank", self._rank, *itertools.chain(*place.earlier))
        reader = BatchReader(plan, self._pad, self._transform, self._slots, key)
        threads, ahead = self._concurrency()
        jobs = _jobs(order, rows, range(place.batch, order.batches), max(threads, 1))
        with contextlib.ExitStack() as stack:
            if any(table.cache for table in plan.source.tables()):
                warn_of_large_blocks(plan, rows, self._block or 0)
                own = rows.size // self._world_size
                jobs = stack.enter_context(contextlib.closing(fetched_ahead(plan, jobs, own, threads and ahead)))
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
        if self._place is place:
            self._place = Place(place.epoch + 1)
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


def _check_bucket(bucket: Any, max_tokens: Any, batch_size: Any, weights: Any, block: Any, buffers: Any) -> None:
    if bucket is not None and not is_key(bucket):
        raise TypeError(f"bucket must be the key of a leaf whose rows vary in length, not {bucket!r:.40}")
    if bucket is None and max_tokens is not None:
        raise ValueError("max_tokens needs bucket, the key of the leaf that has the tokens")
    if batch_size is None and max_tokens is None:
        raise TypeError("batch_size must be an int. It may be None only with bucket and max_tokens.")
    if bucket is not None and weights is not None:
        raise ValueError("bucket gives each row once, so it does not go with weights. Repeat rows with store.subset.")
    if bucket is not None and block is not None:
        raise ValueError("bucket takes a batch's rows from all over the store, so it does not go with block")
    if batch_size is None and buffers is not None:
        raise ValueError("buffers have a fixed number of rows. Give that as batch_size, beside max_tokens.")


def _jobs(order: Order | BucketOrder, rows: Selection, batches: range, lead: int) -> Iterator[Job]:
    numbers: Callable[[Any], Any] = rows.take if len(rows.shape) == 1 else rows.select
    for batch in batches:
        yield Job(batch, numbers(order.rows(batch)), numbers(order.wanted_soon(batch, lead, batch == batches.start)))


def _unless_closed(loop: _Loop) -> Iterator[Any]:
    """A loop that a later one has closed must not look as if its epoch were over."""
    if not (yield from loop):
        raise RuntimeError("a later loop over this Loader has taken its buffers")


def _fresh_seed(plan: Plan) -> int:
    """From torch's generator where batches are torch's, so that `torch.manual_seed` fixes it as for DataLoader."""
    torch = sys.modules.get("torch")
    if torch and plan.backend_name == "torch":
        return int(torch.randint(1 << 62, (), device="cpu"))
    return int.from_bytes(os.urandom(8)) >> 2
