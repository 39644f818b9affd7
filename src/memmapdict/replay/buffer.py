"""`ReplayBuffer`: a ring of rows that stand alone."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

from memmapdict.batch.arguments import check_int
from memmapdict.batch.backends import BackendName
from memmapdict.batch.batch_type import BatchType
from memmapdict.replay import schemas
from memmapdict.replay.base import Buffer, Sampler
from memmapdict.replay.directory import attach
from memmapdict.replay.readers import Reader
from memmapdict.schema import CodecLike, Schema
from memmapdict.system.paths import PathLike, absolute


class ReplayBuffer(Buffer):
    """A ring of rows in a directory, which any number of processes add to and sample from.

    This makes the buffer, or attaches to the one at `path`. An argument that is None is taken as stored.

    Args:
        path: The buffer's directory.
        capacity: The most rows that it holds. Making a buffer needs it.
        schema: The fields of a row. It may hold Gymnasium spaces, or be an environment. Without one, the first write
            sets it.
        prioritized: Whether rows are drawn by priority. A new buffer's are not.
        alpha: A row is drawn in proportion to its priority to this power. A new prioritized buffer has 0.6.
        beta: The exponent of the importance weights.
        seed: Whatever `numpy.random.default_rng` takes.
        sampler: `sampler(row_ids, count, rng)` chooses the ids of a batch, in place of the built-in samplers.
        backend: `"torch"` for batches that are TensorDicts, or `"numpy"` for dicts of arrays.
        samples_per_insert: How many rows are sampled for each that is added. Whichever side is ahead, in any
            process, waits for the other. A new buffer has no such limit.
        min_size: With a limit, sampling waits for so many rows, and they earn no samples. A new buffer has 1.
        slack: With a limit, by how many rows either side may be ahead before it waits. A new buffer has 256.
        timeout: The most seconds that this handle waits for the limit, before a `TimeoutError`. None waits for ever.
        codec: How rows are compressed: `"zstd"`, `"jpeg"` or `"png"`, or a dict of those by key or group.

    Raises:
        FileNotFoundError: There is no buffer at `path`, and no `capacity` was given.
        FileExistsError: Something else is at `path`.
        ValueError: An argument contradicts the buffer that is there.
        SchemaError: The schema is not the stored one, or a buffer cannot hold it.
        ImportError: A codec needs an extra that is not installed.

    Example:
        >>> rb = md.ReplayBuffer("buffer", 100)
        >>> ids = rb.extend({"x": torch.arange(10)})
        >>> len(md.ReplayBuffer("buffer"))  # in any process
        10
    """

    def __init__(
        self,
        path: PathLike,
        capacity: int | None = None,
        schema: Any = None,
        prioritized: bool | None = None,
        alpha: float | None = None,
        beta: float = 0.4,
        seed: Any = None,
        *,
        sampler: Sampler | None = None,
        backend: BackendName = "torch",
        samples_per_insert: float | None = None,
        min_size: int | None = None,
        slack: int | None = None,
        timeout: float | None = None,
        codec: CodecLike = None,
    ) -> None:
        where, stored = absolute(path), None if schema is None else schemas.for_rows(schemas.described(schema))
        self._reader: Reader | None = None
        limit = samples_per_insert, min_size, slack
        super().__init__(
            where,
            lambda: attach(where, False, capacity, stored, prioritized, alpha, None, limit=limit, codec=codec),
            beta,
            seed,
            sampler,
            backend,
            timeout,
        )

    def add(self, row: Any, *, priority: Any = None) -> int:
        """Add one row. In a full buffer it replaces the oldest.

        Args:
            row: A dict or TensorDict with a value for every key.
            priority: The row's priority. By default, the highest so far.

        Returns:
            The row's id.

        Raises:
            SchemaError: A key is missing, or a value does not fit its field.
            KeyError: The buffer has no such key.

        Example:
            >>> md.ReplayBuffer("buffer", 100).add({"obs": np.zeros(4), "reward": 0.5})
            0
        """
        values = None if priority is None else self._priorities().values_of(priority, ())
        row_type = self._row_type or self._first_write(row, 0, lambda row_type: row_type.check(row, ()))
        columns = row_type.check(row, ())[0]
        if self._limiter:
            self._limiter.wait_to_add(self._timeout, self._check_open)
        return (self._open or self._ring).append(columns, 1, values)

    def extend(self, rows: Any, *, priority: Any = None) -> range:
        """Add a batch of rows, all or none. Of more than `capacity`, the last ones stay.

        Args:
            rows: A dict or TensorDict with every key. One row or a scalar stands for all the rows.
            priority: A priority for each row, or one for all. By default, the highest so far.

        Returns:
            The ids of the rows.

        Raises:
            SchemaError: A key is missing, or a value does not fit its field.
            KeyError: The buffer has no such key.

        Example:
            >>> md.ReplayBuffer("buffer", 100).extend({"obs": np.zeros((3, 4)), "reward": 0.5})
            range(0, 3)
        """

        def checked(row_type: BatchType) -> tuple[Any, ...]:
            columns, count = row_type.check(rows, (-1,))
            return columns, count, None if priority is None else self._priorities().values_of(priority, (count,))

        columns, count, values = checked(self._row_type or self._first_write(rows, 1, checked))
        if self._limiter and count:
            self._limiter.wait_to_add(self._timeout, self._check_open)
        start = self._ring.append(columns, count, values)
        return range(start, start + count)

    def sample(self, batch_size: int, out: Any = None, *, device: Any = None, pad: Any = None) -> Any:
        """Draw rows with replacement.

        Args:
            batch_size: How many rows.
            out: A batch to fill, such as an earlier one.
            device: Where to move the batch. Not with `out`.
            pad: The value to pad variable leaves with, as in `MemmapDict.read`.

        Returns:
            The rows, with `row_id`, and with `priority_weight` if the buffer is prioritized.

        Raises:
            ValueError: The buffer is empty, or every row has priority 0.

        Example:
            >>> rb = md.ReplayBuffer("buffer", 100)
            >>> ids = rb.extend({"x": torch.arange(10)})
            >>> rb.sample(4)["x"].shape
            torch.Size([4])
        """
        return self._sample(self._reader or self._plain_reader(), batch_size, out, pad, device)

    def batches(
        self, batch_size: int, *, prefetch: int = 2, device: Any = None, pad: Any = None
    ) -> Generator[Any, None, None]:
        """Call `sample` for ever: that of a subclass, if it has its own.

        Args:
            batch_size: How many rows a batch has.
            prefetch: How many batches a thread keeps ready. They do not see later rows or priorities.
            device: Where to move each batch.
            pad: The value to pad variable leaves with.

        Returns:
            An endless iterator of batches.

        Example:
            >>> rb = md.ReplayBuffer("buffer", 100)
            >>> ids = rb.extend({"x": torch.arange(10)})
            >>> next(rb.batches(4))["x"].shape
            torch.Size([4])
        """
        check_int("batch_size", batch_size)
        if getattr(self.sample, "__func__", None) is not ReplayBuffer.sample:  # it may use the rows on their device
            return self._batches(lambda: self.sample(batch_size, device=device, pad=pad), prefetch, None)
        return self._batches(lambda: self.sample(batch_size, pad=pad), prefetch, device)

    def _as_added(self, stored: Schema) -> Schema:
        return schemas.shown(stored)

    def _inferred(self, schema: Schema) -> Schema:
        return schemas.for_rows(schema)

    def _plain_reader(self) -> Reader:
        ring = self._need_fields()
        self._reader = Reader(ring, self._sampler.weighted, self._backend, ring.plan.fields, ring.plan.groups)
        return self._reader

    def _let_go(self) -> None:
        self._reader = None
