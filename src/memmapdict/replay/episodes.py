"""`EpisodeBuffer`: steps of many environments, each observation stored once."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from memmapdict.batch.arguments import check_int
from memmapdict.batch.backends import BackendName
from memmapdict.batch.batch_type import BatchType
from memmapdict.batch.casts import to_numpy
from memmapdict.batch.ragged import Ragged
from memmapdict.container.episodes import lengths_of
from memmapdict.container.view import View
from memmapdict.engine.addresses import as_rows
from memmapdict.errors import SchemaError
from memmapdict.kernels.types import INT64, Array
from memmapdict.replay import schemas
from memmapdict.replay.arguments import integers
from memmapdict.replay.base import Sampler, ring_of
from memmapdict.replay.buffer_steps import BufferSteps, under_both_locks
from memmapdict.replay.directory import attach
from memmapdict.replay.episode_sampling import EpisodeSampling
from memmapdict.replay.step_writer import StepWriter
from memmapdict.replay.whole_episodes import StoredEpisodes, refuse_copied_episodes
from memmapdict.schema import CodecLike, Field, Schema
from memmapdict.system.paths import PathLike, absolute


class EpisodeBuffer(EpisodeSampling):
    """A ring of steps from `envs` environments, from which transitions are put together when they are sampled.

    A step has `obs`, `reward`, `next_obs`, `terminated`, `truncated` and any other keys. Each observation is stored
    once. This makes the buffer, or attaches to the one at `path`. An argument that is None is taken as stored.

    Args:
        path: The buffer's directory.
        capacity: The most steps that it holds, over all envs. Making a buffer needs it.
        schema: The fields of a step. It may hold Gymnasium spaces, or be an environment. Without one, the first write
            sets it.
        envs: How many environments write to it. A new buffer has one, or as many as the vector environment that is its
            `schema`.
        prioritized: Whether rows are drawn by priority. A new buffer's are not.
        alpha: A row is drawn in proportion to its priority to this power. A new prioritized buffer has 0.6.
        beta: The exponent of the importance weights.
        seed: Whatever `numpy.random.default_rng` takes.
        sampler: `sampler(row_ids, count, rng)` chooses the ids of a batch, in place of the built-in samplers.
        backend: `"torch"` for batches that are TensorDicts, or `"numpy"` for dicts of arrays.
        samples_per_insert: How many steps are sampled for each that is added. Whichever side is ahead, in any
            process, waits for the other. A new buffer has no such limit.
        min_size: With a limit, sampling waits for so many rows, and they earn no samples. A new buffer has 1.
        slack: With a limit, by how many rows either side may be ahead before it waits. A new buffer has 256.
        timeout: The most seconds that this handle waits for the limit, before a `TimeoutError`. None waits for ever.
        codec: How rows are compressed: `"zstd"`, `"jpeg"` or `"png"`, or a dict of those by key or group.
            `next_obs` follows `obs`.

    Raises:
        FileNotFoundError: There is no buffer at `path`, and no `capacity` was given.
        FileExistsError: Something else is at `path`.
        ValueError: An argument contradicts the buffer that is there.
        SchemaError: The schema is not the stored one, or a buffer cannot hold it.
        ImportError: A codec needs an extra that is not installed.

    Example:
        >>> eb = md.EpisodeBuffer("episodes", 100)
        >>> flags = {"terminated": False, "truncated": False}
        >>> ids = eb.extend({"obs": [1, 2, 3], "next_obs": [2, 3, 4], "reward": 1.0, **flags})
        >>> eb[-1]["next_obs"]
        tensor(4)
    """

    _fixed_keys = (schemas.OBS, schemas.NEXT_OBS, *schemas.TERMINATED, *schemas.TRUNCATED)

    def __init__(
        self,
        path: PathLike,
        capacity: int | None = None,
        schema: Any = None,
        envs: int | None = None,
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
        where, stored = absolute(path), None if schema is None else schemas.for_steps(schemas.described(schema))
        self._step_writer: StepWriter | None = None
        default_envs = getattr(schema, "num_envs", 1) if hasattr(schema, "single_observation_space") else 1
        mode = getattr(schema, "metadata", {}).get("autoreset_mode")
        self._resets_take_a_step = getattr(mode, "value", mode) == "NextStep"
        limit = samples_per_insert, min_size, slack
        super().__init__(
            where,
            lambda: attach(where, True, capacity, stored, prioritized, alpha, envs, default_envs, limit, codec),
            beta,
            seed,
            sampler,
            backend,
            timeout,
        )
        if self._ring.look_for_fields():
            self._ring.final_observations()

    @property
    def envs(self) -> int:
        """How many environments write to the buffer. They are numbered from 0."""
        return self._settings.envs or 1

    def add(self, step: Any, env: int = 0, *, priority: Any = None) -> int:
        """Add the next step of one env.

        If `obs` is not the env's last `next_obs`, or this handle did not write that step, a new episode starts here,
        and the old one ends as truncated.

        Args:
            step: A dict or TensorDict with a value for every key.
            env: The number of the env.
            priority: The step's priority. By default, the highest so far.

        Returns:
            The step's id.

        Raises:
            SchemaError: A key is missing, or a value does not fit its field.
            IndexError: There is no such env.
            PermissionError: Another live handle writes this env.

        Example:
            >>> eb = md.EpisodeBuffer("episodes", 100)
            >>> eb.add({"obs": 1, "reward": 0.5, "next_obs": 2, "terminated": False, "truncated": False})
            0
        """
        envs = np.array([self._env(env)])
        values = None if priority is None else self._priorities().values_of(priority, ())
        row_type = self._row_type or self._first_write(step, 0, lambda row_type: row_type.check(step, ()))
        columns = row_type.check(step, ())[0]
        if self._limiter:
            self._limiter.wait_to_add(self._timeout, self._check_open)
        return (self._step_writer or self._new_writer(row_type)).append(columns, envs, values)

    def extend(self, steps: Any, env: Any = None, *, mask: Any = None, priority: Any = None) -> range:
        """Add a batch of steps, all or none. By default it has one row for each env.

        Args:
            steps: A dict or TensorDict with every key. One row or a scalar stands for all the rows. Or whole episodes,
                which stay apart from each other and from any that is open here, and end as truncated if they have no
                flag. Those are a view from `MemmapDict.episodes`, with at most one `env` and one `priority`; or, with
                no other argument, an `EpisodeBuffer` of any number of envs, less any episode whose start it has
                overwritten, with a warning.
            env: The env of each row, or the one env of them all. An env's rows are its consecutive steps.
            mask: A bool for each row. Only the rows where it is true are added.
            priority: A priority for each row, or one for all. By default, the highest so far.

        Returns:
            The ids of the steps that were added.

        Raises:
            SchemaError: A key is missing, a value does not fit its field, or the rows are not one for each env.
                Or inside one of the episodes a flag is set, or a `next_obs` is not the next `obs`.
            ValueError: An episode is longer than the capacity, or all those of the `EpisodeBuffer` would be left out.
            IndexError: There is no such env.
            PermissionError: Another live handle writes one of these envs.

        Example:
            >>> eb = md.EpisodeBuffer("episodes", 100, envs=2)
            >>> steps = {"obs": [1, 5], "reward": 1.0, "next_obs": [2, 6], "terminated": False, "truncated": False}
            >>> eb.extend(steps, mask=[True, False])
            range(0, 1)
        """
        if type(steps) is not dict:
            if isinstance(steps, EpisodeBuffer):
                if any(argument is not None for argument in (env, mask, priority)):
                    raise TypeError("an EpisodeBuffer's steps are added as they are, with no env, mask or priority")
                return self._add_buffer(steps)
            if isinstance(steps, View) and (lengths := lengths_of(steps)) is not None:
                if mask is not None:
                    raise TypeError("episodes are added whole, with no mask. Choose among them with subset().")
                return self._add_stored(StoredEpisodes(steps, lengths, self._ring), env, priority)

        def checked(row_type: BatchType) -> tuple[Any, ...]:
            columns, count = row_type.check(steps, (-1,))
            envs = self._envs_of(env, count)
            values = None if priority is None else self._priorities().values_of(priority, (count,))
            if mask is not None and len(kept := _chosen(mask, count)) < count:
                pairs = zip(columns, row_type.fields.values(), strict=True)
                columns = [_take(column, field, count, kept) for column, field in pairs]
                envs, values = envs[kept], None if values is None else values[kept]
            return columns, envs, values

        try:
            row_type = self._row_type or self._first_write(steps, 1, checked)
            columns, envs, values = checked(row_type)
        except (SchemaError, KeyError):
            refuse_copied_episodes(steps)
            raise
        if self._limiter and len(envs):
            self._limiter.wait_to_add(self._timeout, self._check_open)
        writer = self._step_writer or self._new_writer(row_type)
        start = writer.append(columns, envs, values, self._resets_take_a_step and mask is None)
        return range(start, start + len(envs))

    def _as_added(self, stored: Schema) -> Schema:
        return schemas.with_next_obs(schemas.shown(stored))

    def _inferred(self, schema: Schema) -> Schema:
        fields = dict(schema.fields)
        if (reward := fields.get(schemas.REWARD)) and reward.dtype == "int64":  # a first reward of 0, say
            fields[schemas.REWARD] = replace(reward, dtype="float32")
        return schemas.for_steps(Schema._of(fields, schema.groups))

    def _let_go(self) -> None:
        if self._step_writer:
            self._step_writer.resign()
        self._step_writer = None
        super()._let_go()

    def _forked(self) -> None:
        super()._forked()
        if self._step_writer:
            self._step_writer.resign()

    def _add_buffer(self, source: EpisodeBuffer) -> range:
        if not (ring := ring_of(source)).look_for_fields():
            return self._no_ids()
        row_type = self._row_type or self._first_write(None, 1, lambda _: None, source.schema)
        if self._limiter and len(source):
            self._limiter.wait_to_add(self._timeout, self._check_open)

        def add() -> range:
            steps = BufferSteps(ring, self._ring, self.envs)
            steps.check(row_type)
            blocks = ((columns, steps.envs[span], None) for columns, span in steps.blocks(row_type))
            return (self._step_writer or self._new_writer(row_type)).append_episodes(blocks, np.unique(steps.envs))

        return under_both_locks(ring, self._ring, add)

    def _add_stored(self, episodes: StoredEpisodes, env: Any, priority: Any) -> range:
        env = self._env(0 if env is None else env)
        value = None if priority is None else self._priorities().values_of(priority, ())
        if not len(episodes):
            return self._no_ids()
        row_type = self._row_type or self._first_write(episodes.leaves(0, 1), 1, episodes.check)
        episodes.check(row_type)
        if self._limiter:
            self._limiter.wait_to_add(self._timeout, self._check_open)
        counted = ((columns, span.stop - span.start) for columns, span in episodes.blocks(row_type))
        blocks = ((columns, np.full(n, env), None if value is None else value.repeat(n)) for columns, n in counted)
        return (self._step_writer or self._new_writer(row_type)).append_episodes(blocks, np.array([env]))

    def _no_ids(self) -> range:
        return range(stop := self.row_ids.stop, stop)

    def _new_writer(self, row_type: BatchType) -> StepWriter:
        def make() -> StepWriter:
            self._step_writer = self._step_writer or StepWriter(self._ring, row_type.fields)
            return self._step_writer

        return self._ring.store.locked(make)  # under the lock, so that threads share one

    def _env(self, env: Any) -> int:
        if not 0 <= (number := check_int("env", env, -(1 << 63), 1 << 63)) < self.envs:
            raise IndexError(f"there is no env {number}: {self._path} was made with envs={self.envs}")
        return number

    def _envs_of(self, env: Any, count: int) -> Array:
        if env is None:
            if count != self.envs and self.envs > 1:
                raise SchemaError(
                    f"extend takes one row for each of the {self.envs} envs, and got {count:,}. Otherwise, say with "
                    "`env` which env each row is from. To copy another EpisodeBuffer, give extend that buffer itself."
                )
            return np.arange(count) if self.envs > 1 else np.zeros(count, INT64)
        envs = integers("env", env)
        if envs.shape not in ((), (count,)):
            raise ValueError(f"env has shape {list(envs.shape)}, and there are {count:,} rows")
        for extreme in (envs.min(), envs.max()) if envs.size else ():
            self._env(extreme)
        return np.full(count, envs)


def _chosen(mask: Any, count: int) -> Array:
    flags = to_numpy(mask, ("mask",))
    if flags.dtype != bool or flags.shape != (count,):
        raise ValueError(f"mask must be bool[{count}], one flag a row, not {flags.dtype}{list(flags.shape)}")
    return np.flatnonzero(flags)


def _take(column: Any, field: Field, count: int, chosen: Array) -> Any:
    """Some rows of a checked column, which holds `count` rows or the one that they all get."""
    if isinstance(column, Ragged):
        return column.take(chosen % len(column))
    shared = as_rows(column, 1).size == field.fixed_items * field.numpy.itemsize
    return column if shared else as_rows(column, count).take(chosen, axis=0)
