"""What both kinds of buffer do."""

from __future__ import annotations

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from memmapdict import system
from memmapdict.batch.arguments import check_float, check_int
from memmapdict.batch.backends import BackendName, check_backend
from memmapdict.batch.batch_type import BatchType
from memmapdict.batch.buffers import Buffers
from memmapdict.batch.devices import DeviceCopier, checked_device
from memmapdict.batch.leaves import leaves_of
from memmapdict.batch.ragged import Column
from memmapdict.disk.ring import Copied, TooFewRows, read_live
from memmapdict.errors import FormatError, SchemaError
from memmapdict.kernels.types import Array, Shape
from memmapdict.replay import codecs, snapshots
from memmapdict.replay.arguments import integers, live, positions
from memmapdict.replay.directory import settle_schema
from memmapdict.replay.draw import EMPTY, Draw
from memmapdict.replay.handle_state import restored, state_of
from memmapdict.replay.limiter import Limiter
from memmapdict.replay.new_rows import NewRows
from memmapdict.replay.prefetch import endless
from memmapdict.replay.priorities import Priorities
from memmapdict.replay.readers import Reader
from memmapdict.replay.ring import Ring
from memmapdict.replay.samplers import Custom, Prioritized, Uniform
from memmapdict.replay.schemas import inferred
from memmapdict.replay.waiting import poll, seconds
from memmapdict.schema import Schema
from memmapdict.schema.keys import show
from memmapdict.system.paths import PathLike, absolute

Sampler = Callable[[range, int, np.random.Generator], Any]
_handles: weakref.WeakSet[Buffer] = weakref.WeakSet()


class Buffer(ABC):
    """A handle on a buffer's directory. The random generator, `beta`, `timeout` and a sampler are the handle's own."""

    #: The leaves and groups that `update` refuses.
    _fixed_keys: tuple[str, ...] = ()

    def __init__(
        self,
        path: str,
        attach: Callable[[], Ring],
        beta: float,
        seed: Any,
        sampler: Sampler | None,
        backend: BackendName,
        timeout: float | None,
    ) -> None:
        check_backend(backend)
        self.beta, self._rng, self._backend = beta, np.random.default_rng(seed), backend
        self._sampler = Uniform() if sampler is None else Custom(sampler)
        self._path, self.timeout = path, timeout
        ring = attach()
        self._open: Ring | None = ring
        self._capacity, self._settings = ring.capacity, ring.settings
        if ring.priorities and sampler is None:
            self._sampler = Prioritized(ring, ring.priorities)
        self._limiter = ring.settings.limit and Limiter(ring, ring.settings.limit)
        self._row_type: NewRows | None = None
        self._rows_reader: Reader | None = None
        _handles.add(self)

    @property
    def path(self) -> Path:
        """The buffer's directory."""
        return Path(self._path)

    @property
    def capacity(self) -> int:
        """The most rows that the buffer holds."""
        return self._capacity

    @property
    def prioritized(self) -> bool:
        """Whether rows have priorities."""
        return self._settings.alpha is not None

    @property
    def alpha(self) -> float | None:
        """A row is drawn in proportion to its priority to this power. None in a uniform buffer."""
        return self._settings.alpha

    @property
    def beta(self) -> float:
        """The exponent of the importance weights. It can be assigned."""
        return self._beta

    @beta.setter
    def beta(self, beta: float) -> None:
        self._beta = check_float("beta", beta)

    @property
    def samples_per_insert(self) -> float | None:
        """How many rows are sampled for each that is added. None in a buffer that has no such limit."""
        return self._settings.limit and self._settings.limit.samples_per_insert

    @property
    def timeout(self) -> float | None:
        """The most seconds that this handle waits for the limit, or None. It can be assigned."""
        return self._timeout

    @timeout.setter
    def timeout(self, timeout: float | None) -> None:
        self._timeout = None if timeout is None else seconds(timeout)

    @property
    def schema(self) -> Schema | None:
        """The fields of a row as it is added. None until the first write, if no schema was given."""
        ring = ring_of(self)
        return self._as_added(ring.store.schema) if ring.look_for_fields() else None

    @property
    def row_ids(self) -> range:
        """The ids of the rows now in the buffer, oldest first. Its `stop` counts all that were ever added."""
        return range(*ring_of(self).live())

    def __len__(self) -> int:
        first, stop = ring_of(self).live()
        return stop - first

    def __getitem__(self, index: Any) -> Any:
        """Copy rows by position. Position 0 is the oldest row.

        Args:
            index: An integer, a slice, an array of positions or a mask.

        Returns:
            The rows as they were added.

        Raises:
            IndexError: A position is out of range.

        Example:
            >>> rb = md.ReplayBuffer("buffer", 100)
            >>> ids = rb.extend({"x": torch.arange(10)})
            >>> rb[-2:]["x"]
            tensor([8, 9])
        """
        return self._copy_rows(lambda first, stop: np.asarray(positions(index, stop - first) + first))

    def read(self, row_ids: Any, out: Any = None, *, device: Any = None, pad: Any = None) -> Any:
        """Copy rows by id.

        Args:
            row_ids: One id, or ids in any shape, which becomes the batch's.
            out: A batch to fill, such as an earlier one from `read`.
            device: Where to move the batch. Not with `out`.
            pad: The value to pad variable leaves with, as in `MemmapDict.read`.

        Returns:
            The rows, with the keys that were added.

        Raises:
            IndexError: A row was evicted, or the buffer has never had a row with such an id.

        Example:
            >>> rb = md.ReplayBuffer("buffer", 4)
            >>> ids = rb.extend({"x": torch.arange(10) * 10})
            >>> rb.read([9, 6])["x"]
            tensor([90, 60])
        """
        ids = integers("row_ids", row_ids)
        return self._copy_rows(lambda first, stop: live(self._path, ids, first, stop), out, pad, device)

    def update(self, row_ids: Any, values: Any) -> None:
        """Overwrite some keys of some rows, all or nothing. Ids whose rows were evicted are ignored.

        No sampler in any process sees a part of an update, and a kill leaves no part of one.

        Args:
            row_ids: One id, or ids in any shape, as a batch has them. Of repeated ids, the last wins.
            values: A dict or TensorDict with some of the keys. A value has the shape of the ids and then its field's.
                One row or a scalar stands for all the rows.

        Raises:
            IndexError: The buffer has never had a row with such an id.
            KeyError: The buffer has no such key.
            SchemaError: A value does not fit its field. Or, in an `EpisodeBuffer`, it is of `obs`, `next_obs`,
                `terminated` or `truncated`, which make the episodes.

        Example:
            >>> rb = md.ReplayBuffer("buffer", 100)
            >>> ids = rb.extend({"x": torch.arange(3), "latent": torch.zeros(3)})
            >>> rb.update([2, 0], {"latent": [0.5, 1.5]})
            >>> rb[:]["latent"]
            tensor([1.5000, 0.0000, 0.5000])
        """
        ring, ids = self._ring, integers("row_ids", row_ids)
        if self._row_type is None and not ring.look_for_fields():
            return ring.update(ids.ravel(), {})  # it has had no row, so any id raises
        row_type = self._row_type or self._settle_row_type()
        given = row_type.leaves_of(values, every=False)
        if fixed := [show(key) for key in given if key[0] in self._fixed_keys]:
            raise SchemaError(
                f"{', '.join(fixed[:8])} cannot be updated: observations and flags are what joins steps into episodes",
                place=self._path,
                advice="Keep what changes under another key, or add the changed steps anew.",
            )
        ring.update(ids.ravel(), row_type.check_some(given, ids.shape))

    def update_priority(self, row_id: Any, priority: Any) -> None:
        """Set the priorities of some rows. Ids whose rows were overwritten since are ignored.

        Args:
            row_id: The ids, as a batch has them. Of repeated ids, the last wins.
            priority: A priority for each id, or one for all. A row with priority 0 is never drawn.

        Raises:
            ValueError: The buffer is not prioritized, or a priority is negative, infinite or NaN.
            IndexError: The buffer has never had a row with such an id.

        Example:
            >>> rb = md.ReplayBuffer("buffer", 100, prioritized=True)
            >>> rb.update_priority(rb.extend({"x": [10, 20]}), [0, 1])
            >>> rb.sample(3)["x"]
            tensor([20, 20, 20])
        """
        ring, priorities = self._ring, self._priorities()
        ids = integers("row_id", row_id)
        values = priorities.values_of(priority, ids.shape)
        if ids.size:
            ring.prioritize(ids.ravel(), values)

    def wait(self, min_size: int = 1, timeout: float | None = None) -> None:
        """Return once the buffer has `min_size` rows, whichever process adds them.

        Args:
            min_size: How many rows.
            timeout: The most seconds to wait. None waits for ever.

        Raises:
            TimeoutError: The time ran out.
            ValueError: `min_size` is above the capacity; or nothing was sampled yet, and the limit stops adding sooner.

        Example:
            >>> rb = md.ReplayBuffer("buffer", 100)
            >>> ids = rb.extend({"x": torch.arange(10)})
            >>> rb.wait(10, timeout=60)
        """
        if (min_size := check_int("min_size", min_size, least=0)) > self._capacity:
            raise ValueError(f"{self._path} can never hold {min_size:,} rows: its capacity is {self._capacity:,}")
        ring, first = self._ring, self.row_ids.start
        if self._limiter:
            self._limiter.check_reachable(min_size)

        def ready() -> bool:
            if len(self) >= min_size:
                return True
            # A full ring is short of the rows that are being replaced, for as long as writers keep at it.
            added = ring.live()[1] - first
            return added >= min_size and ring.look_for_fields() and ring.under_lock(len, self) >= min_size

        if not poll(ready, seconds(timeout), self._check_open):
            raise TimeoutError(f"{self._path} has {len(self):,} rows after {timeout} s, not {min_size:,}")

    def clear(self) -> None:
        """Drop every row, for every process. Row ids go on from where they were, and a limit counts from nothing.

        Example:
            >>> rb = md.ReplayBuffer("buffer", 100)
            >>> ids = rb.extend({"x": torch.arange(10)})
            >>> rb.clear()
            >>> rb.row_ids
            range(10, 10)
        """
        ring = self._ring

        def clear() -> None:
            ring.clear()
            if self._limiter:
                self._limiter.start_anew()

        if ring.look_for_fields():
            ring.write(clear)

    def snapshot(self, path: PathLike, overwrite: bool = False) -> Self:
        """Copy the buffer as it is at one moment, durably, while writers go on.

        Args:
            path: The copy's directory.
            overwrite: Whether to replace a store or buffer that is there.

        Returns:
            The copy, itself a buffer.

        Raises:
            FileExistsError: Something is at `path` that may not be replaced.
            ValueError: `path` is inside the buffer.

        Example:
            >>> rb = md.ReplayBuffer("buffer", 100)
            >>> ids = rb.extend({"x": torch.arange(10)})
            >>> len(rb.snapshot("checkpoint"))
            10
        """
        snapshots.snapshot(self._ring, absolute(path), overwrite)
        return _reopen(type(self), absolute(path), None, self._beta, None, self._backend, self._timeout)

    def state_dict(self) -> dict[str, Any]:
        """The state of this handle. With the same rows, it gives the same draws.

        Returns:
            The random state and `beta`, as values that JSON can hold, and a custom sampler's own state.

        Example:
            >>> md.ReplayBuffer("buffer", 100).state_dict()["beta"]
            0.4
        """
        return state_of(self._rng, self._beta, getattr(self._sampler, "choose", None))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on drawing from where `state_dict` was called.

        Args:
            state: What `state_dict` gave.

        Raises:
            ValueError: It is no such state, or is of a handle with another kind of sampler.

        Example:
            >>> rb = md.ReplayBuffer("buffer", 100)
            >>> ids = rb.extend({"x": torch.arange(10)})
            >>> state, first = rb.state_dict(), rb.sample(4)
            >>> rb.load_state_dict(state)
            >>> torch.equal(rb.sample(4)["x"], first["x"])
            True
        """
        self._rng, self._beta = restored(state, getattr(self._sampler, "choose", None))

    def flush(self) -> None:
        """Make the rows and priorities safe from power loss. They are safe from a kill without it.

        Example:
            >>> rb = md.ReplayBuffer("buffer", 100)
            >>> ids = rb.extend({"x": torch.arange(10)})
            >>> rb.flush()
        """
        ring = self._ring
        ring.look_for_fields()
        ring.push()
        ring.store.flush()

    def close(self) -> None:
        """Flush, and let go of the files and of any envs that this handle writes. Closing twice does nothing.

        Example:
            >>> md.ReplayBuffer("buffer", 100).close()
        """
        if (ring := self._open) is not None:
            ring.push()
            self._open = self._row_type = self._rows_reader = self._limiter = None
            self._sampler = Uniform()
            self._let_go()
            ring.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has fresh randomness: two processes that were sent one handle must not draw the same rows."""
        identity, choose = self._ring.store.identity.id, getattr(self._sampler, "choose", None)
        return _reopen, (type(self), self._path, identity, self._beta, choose, self._backend, self._timeout)

    def __repr__(self) -> str:
        rows = "closed" if self._open is None else f"{len(range(*self._open.live())):,} of {self._capacity:,} rows"
        return f"<{type(self).__name__} {self._path!r}: {rows}{', prioritized' if self.prioritized else ''}>"

    @property
    def _ring(self) -> Ring:
        if self._open is None:
            raise ValueError(f"{self._path} is closed")
        return self._open

    @abstractmethod
    def _as_added(self, stored: Schema) -> Schema:
        """The schema of the rows that a ring with this schema takes."""

    @abstractmethod
    def _inferred(self, schema: Schema) -> Schema:
        """The schema of the ring for a first write that has this one."""

    @abstractmethod
    def _plain_reader(self) -> Reader: ...

    @abstractmethod
    def _let_go(self) -> None:
        """Drop what the subclass holds of the directory."""

    def _forked(self) -> None:
        self._rng = np.random.default_rng()

    def _check_open(self) -> None:
        self._ring.store.check_current()

    def _priorities(self) -> Priorities:
        if (priorities := self._ring.priorities) is None:
            raise ValueError(f"{self._path} has no priorities. They need a buffer that was made with prioritized=True.")
        return priorities

    def _first_write(
        self, data: Any, batch_dims: int, check: Callable[[NewRows], object], like: Schema | None = None
    ) -> NewRows:
        """The row type for a handle's first write. That sets the schema if there is none, unless `check` raises."""

        def infer() -> Schema:
            choices, steps = self._settings.choices or {}, self._settings.envs is not None
            schema = like or inferred(data, batch_dims, lambda key: codecs.wants_image(choices, steps, key))
            schema = codecs.with_choices(self._inferred(schema), choices, steps)
            check(NewRows(self._path, self._as_added(schema), "numpy"))
            return schema

        settle_schema(self._ring, infer)
        return self._settle_row_type()

    def _settle_row_type(self) -> NewRows:
        self._row_type = NewRows(self._path, self._as_added(self._ring.store.schema), self._backend)
        return self._row_type

    def _need_fields(self) -> Ring:
        """The ring, to sample from."""
        ring = ring_of(self)
        if self._limiter and not ring.look_for_fields():
            self._limiter.wait_to_sample(self._timeout, self._check_open)
        if not ring.look_for_fields():
            raise ValueError(f"{self._path}: {EMPTY}")
        return ring

    def _copy_rows(
        self, choose: Callable[[int, int], Array], out: Any = None, pad: Any = None, device: Any = None
    ) -> Any:
        """The rows, as they were added, of the ids that `choose(first, stop)` picks from the live ones."""
        ring = ring_of(self)
        if self._rows_reader is None:
            if not ring.look_for_fields():
                raise IndexError(f"{self._path} is empty, and has no schema yet")
            self._rows_reader = self._plain_reader()
        reader, row_type = self._rows_reader, self._row_type or self._settle_row_type()
        keys = reader.batch_type.fields

        def copy(first: int, stop: int, _: object) -> Copied[tuple[list[Column], Shape, Buffers | None]]:
            ids = choose(first, stop)
            flat, outs = ids.ndim == 1, None
            buffers = None if out is None else _buffers(row_type, out, ids.shape, pad, device, "read")
            if buffers and flat:
                outs = [*map(dict(zip(row_type.fields, buffers.direct, strict=True)).get, keys)]
            tensors = flat and out is None and row_type.backend.tensors
            columns, least, oldest = reader.read(ids.flatten(), first, stop, outs, tensors)
            return (columns, ids.shape, buffers), least, oldest

        found, shape, buffers = read_live(ring, copy, tries=2)
        columns: list[Any] = [*map(dict(zip(keys, found, strict=False)).get, row_type.fields)]
        if len(shape) != 1:
            columns = [c.reshape(shape + c.shape[1:]) if isinstance(c, np.ndarray) else c for c in columns]
        if buffers:
            return buffers.fill(columns)
        batch = row_type.build(columns, shape, pad)
        return batch if device is None else row_type.backend.to_device(batch, device)

    def _sample(self, reader: Reader, count: int, out: Any, pad: Any, device: Any) -> Any:
        count = check_int("batch_size", count)
        if self._limiter:
            self._limiter.wait_to_sample(self._timeout, self._check_open)
        reader.ring.check_not_replaced()
        batch_type, shape = reader.batch_type, (count, *reader.inner)
        draw = Draw(reader, self._sampler, self._rng, self._beta, count)
        try:
            if out is not None:
                buffers = _buffers(batch_type, out, shape, pad, device, "sample")
                batch = buffers.fill(draw.columns(buffers.direct, False))
            else:
                batch = batch_type.build(draw.columns(None, batch_type.backend.tensors), shape, pad)
        except TooFewRows as error:
            if self._limiter:
                self._limiter.forgive()
            raise ValueError(f"{self._path}: {error}") from None
        if limiter := self._limiter:
            limiter.count(math.prod(shape))
        return batch if device is None else batch_type.backend.to_device(batch, device)

    def _batches(self, sample: Callable[[], Any], prefetch: int, device: Any) -> Generator[Any, None, None]:
        """It is the caller's thread that waits for the limit. Another could not be interrupted, nor let Python exit."""
        prefetch, device = check_int("prefetch", prefetch, 0, 1024), checked_device(device, self._backend)

        def wait() -> None:
            if self._limiter:
                self._limiter.wait_to_sample(self._timeout, self._check_open)

        def draw() -> Any:
            return limiter.without_waiting(sample) if (limiter := self._limiter) else sample()

        if device is None:
            return endless(draw, prefetch, wait)
        copier = DeviceCopier(device)
        return (copier.receive(batch) for batch in endless(lambda: copier.send(draw()), prefetch, wait))


def ring_of(buffer: Buffer) -> Ring:
    """A buffer's ring, to read from."""
    (ring := buffer._ring).check_not_replaced()
    return ring


def _buffers(batch_type: BatchType, out: Any, shape: Shape, pad: Any, device: Any, call: str) -> Buffers:
    if device is not None:
        raise ValueError("give `out` or `device`, not both: `out` may be on any device")
    try:
        return Buffers(batch_type, out, shape, pad)
    except KeyError:  # a buffer has no `select` to advise
        given = leaves_of(out)[0]
        if lacking := [show(key) for key, field in batch_type.fields.items() if not field.text and key not in given]:
            problem = f"`out` has no {', '.join(lacking[:8])}"
            raise KeyError(f"{problem}. It needs every key of a {call}, so give an earlier {call}.") from None
        raise


def _reopen(
    kind: Any,
    path: str,
    identity: str | None,
    beta: float,
    sampler: Sampler | None,
    backend: str,
    timeout: float | None = None,
) -> Any:
    buffer = kind(path, beta=beta, sampler=sampler, backend=backend, timeout=timeout)
    if identity not in (None, buffer._ring.store.identity.id):
        raise FormatError(f"{path} was replaced after this handle was pickled. Open it again.")
    return buffer


def _after_fork() -> None:
    for handle in _handles:
        handle._forked()


system.after_fork(_after_fork)
