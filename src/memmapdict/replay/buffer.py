"""`ReplayBuffer`: a ring of rows that stand alone."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

from memmapdict.batch.arguments import check_int
from memmapdict.batch.backends import BackendName
from memmapdict.batch.ragged import Column
from memmapdict.kernels.types import Array
from memmapdict.replay import schemas
from memmapdict.replay.base import Buffer, Sampler, endless
from memmapdict.replay.directory import attach
from memmapdict.replay.readers import Reader
from memmapdict.schema import Schema
from memmapdict.system.paths import PathLike, absolute


class ReplayBuffer(Buffer):
    """A ring of rows in a directory, which any number of processes add to and sample from.

    This makes the buffer, or attaches to the one at `path`, and raises if an argument contradicts that one. None means
    as stored, or for a new buffer: uniform, and `alpha` 0.6. Making one needs `capacity`. `schema` may hold Gymnasium
    spaces or be an environment; without one, the first write sets it. `sampler(row_ids, count, rng)` chooses the ids
    of a batch in place of the built-in samplers.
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
    ) -> None:
        where, stored = absolute(path), None if schema is None else schemas.for_rows(schemas.described(schema))
        self._reader: Reader | None = None
        super().__init__(
            where,
            lambda: attach(where, False, capacity, stored, prioritized, alpha, None),
            beta,
            seed,
            sampler,
            backend,
        )

    def add(self, row: Any, *, priority: Any = None) -> int:
        """Add one row, at the highest priority so far unless one is given, and return its id."""
        if priority is None and (shortcut := self._ring.shortcut) and (row_id := shortcut.add(row)) is not None:
            return row_id
        values = None if priority is None else self._priorities().values_of(priority, ())
        columns = (self._encoder or self._first_encoder(row, 0, lambda encoder: encoder.row(row))).row(row)
        return self._append(columns, 1, values)

    def extend(self, rows: Any, *, priority: Any = None) -> range:
        """Add a batch of rows, all or none, and return their ids. Of more than `capacity`, the last ones stay."""

        def checked(encoder: Any) -> tuple[Any, ...]:
            columns, count = encoder.rows(rows)
            return columns, count, None if priority is None else self._priorities().values_of(priority, (count,))

        columns, count, values = checked(self._encoder or self._first_encoder(rows, 1, checked))
        start = self._append(columns, count, values)
        return range(start, start + count)

    def sample(self, batch_size: int, out: Any = None, *, device: Any = None, pad: Any = None) -> Any:
        """Draw rows with replacement. The batch also has `row_id`, and `priority_weight` if it is prioritized.

        `out` is a batch to fill, such as an earlier one. `pad` pads variable leaves, as in `MemmapDict.read`.
        """
        return self._sample(self._reader or self._plain_reader(), batch_size, out, pad, device)

    def batches(
        self, batch_size: int, *, prefetch: int = 2, device: Any = None, pad: Any = None
    ) -> Generator[Any, None, None]:
        """Call `sample` for ever, with a thread keeping `prefetch` batches ready."""
        check_int("batch_size", batch_size)
        return endless(
            lambda: self.sample(batch_size, device=device, pad=pad), check_int("prefetch", prefetch, 0, 1024)
        )

    def _append(self, columns: list[Column], count: int, values: Array | None) -> int:
        ring = self._ring
        if values is None and (shortcut := ring.shortcut) and (start := shortcut.put(columns, count)) is not None:
            return start
        return ring.write(ring.append, columns, count, values)

    def _as_added(self, stored: Schema) -> Schema:
        return stored._with(None, stored.attrs)

    def _inferred(self, schema: Schema) -> Schema:
        return schemas.for_rows(schema)

    def _plain_reader(self) -> Reader:
        ring = self._need_fields()
        self._reader = Reader(ring, self._sampler.weighted, ring.store.schema.fields, ring.store.schema.groups)
        return self._reader

    def _let_go(self) -> None:
        self._reader = None
