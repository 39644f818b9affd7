"""A `replay_buffer_class` for the off-policy algorithms of Stable-Baselines3."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from memmapdict import kernels
from memmapdict.batch.arguments import check_float, check_int
from memmapdict.disk.discovery import is_native
from memmapdict.disk.ring import Copied, TooFewRows, read_live
from memmapdict.disk.state import CLAIMED
from memmapdict.integrations._extras import needing
from memmapdict.integrations._slot_arrays import ArraysByName, by_slot, check_own
from memmapdict.kernels.types import Array
from memmapdict.replay import ReplayBuffer, codecs
from memmapdict.replay.base import ring_of
from memmapdict.schema import CodecLike, Schema
from memmapdict.system.paths import PathLike, absolute

with needing("sb3"):
    from stable_baselines3.common import buffers
    from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
    from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
    from stable_baselines3.common.utils import get_device

__all__ = ["MemmapDictReplayBuffer"]


def _array(attribute: str, name: str, doc: str) -> property:
    """One of SB3's arrays, which is the leaf or the group of this name."""

    def get(buffer: MemmapDictReplayBuffer) -> Any:
        rows, shapes = buffer._opened(), buffer.obs_shape
        if name.endswith("obs") and isinstance(shapes, dict):
            return ArraysByName({part: by_slot(rows, (name, part), buffer.n_envs) for part in shapes}, attribute)
        return by_slot(rows, (name,), buffer.n_envs, np.float32 if name in ("done", "timeout") else None)

    return property(get, lambda buffer, value: check_own(get(buffer), value, attribute), doc=doc)


class MemmapDictReplayBuffer(buffers.ReplayBuffer):  # type: ignore[misc]
    """In place of SB3's `ReplayBuffer`, `DictReplayBuffer` and `NStepReplayBuffer`, with the rows in a directory.

    The model passes the first six arguments, and the others come from `replay_buffer_kwargs`. The buffer at `path` is
    resumed, or made at the first step. Until it is used the path is not touched, so a saved model loads anywhere.

    Args:
        buffer_size: The most steps, over all envs.
        observation_space: The environment's.
        action_space: The environment's.
        device: Where batches go.
        n_envs: How many envs step at once.
        optimize_memory_usage: Must be False.
        handle_timeout_termination: Whether a timeout is told from a termination.
        path: The buffer's directory.
        n_steps: The most steps that a return spans.
        gamma: The model's discount. `n_steps` above 1 needs it.
        codec: How rows are compressed, as in `md.ReplayBuffer`. `next_obs` follows `obs`.

    Raises:
        ValueError: `optimize_memory_usage` is set, or `n_steps` has no `gamma`.
        SchemaError: `codec` does not fit the spaces.

    Example:
        >>> from stable_baselines3 import DQN
        >>> from memmapdict.integrations.sb3 import MemmapDictReplayBuffer
        >>> ours = {"replay_buffer_class": MemmapDictReplayBuffer, "replay_buffer_kwargs": {"path": "cartpole"}}
        >>> DQN("MlpPolicy", "CartPole-v1", buffer_size=1000, **ours).learn(20).replay_buffer.size()
        20
    """

    _codec: CodecLike = None  # in a pickle that is older than the argument

    observations = _array("observations", "obs", "The observations as `[slot, env, ...]`, or a dict of such arrays.")
    next_observations = _array("next_observations", "next_obs", "Those after each step, in the form of `observations`.")
    actions = _array("actions", "action", "The actions, as `[slot, env, action_dim]`.")
    rewards = _array("rewards", "reward", "The rewards, as `[slot, env]`.")
    dones = _array("dones", "done", "1.0 where an episode ended, as `[slot, env]`.")
    timeouts = _array("timeouts", "timeout", "1.0 where an episode ran out of time, as `[slot, env]`.")

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        path: PathLike,
        n_steps: int = 1,
        gamma: float | None = None,
        codec: CodecLike = None,
    ) -> None:
        # SB3's constructor is not called: it allocates every row in memory.
        if optimize_memory_usage:
            raise ValueError(
                "the rows are on disk, so there is no memory to optimize. Leave optimize_memory_usage out."
            )
        self.n_steps, self.gamma = (
            check_int("n_steps", n_steps),
            None if gamma is None else check_float("gamma", gamma, 1),
        )
        if self.n_steps > 1 and gamma is None:
            raise ValueError("n_steps needs the model's gamma beside it in replay_buffer_kwargs")
        self.n_envs = check_int("n_envs", n_envs)
        self.buffer_size = max(check_int("buffer_size", buffer_size) // self.n_envs, 1)
        self.observation_space, self.action_space, self.device = observation_space, action_space, get_device(device)
        self.obs_shape, self.action_dim = get_obs_shape(observation_space), get_action_dim(action_space)
        self.optimize_memory_usage, self.handle_timeout_termination = False, handle_timeout_termination
        self._path, self._codec = absolute(path), codec
        if codec is not None:
            self._schema()  # to raise now
        self._rows: ReplayBuffer | None = None
        self._start_run()

    @property
    def path(self) -> Path:
        """The buffer's directory."""
        return Path(self._path)

    @property
    def pos(self) -> int:
        """The slot of the next step. Setting it or `full` says which slots hold steps, and changes no array."""
        return self._opened().row_ids.stop // self.n_envs % self.buffer_size if self.size() else 0

    @pos.setter
    def pos(self, pos: int) -> None:
        if check_int("pos", pos, 0) >= self.buffer_size:
            raise ValueError(f"pos must be below {self.buffer_size:,}, not {pos:,}. A full buffer goes on at slot 0.")
        self._move(int(pos), self.full)

    @property
    def full(self) -> bool:
        """Whether new steps replace old ones."""
        return self.size() == self.buffer_size

    @full.setter
    def full(self, full: bool) -> None:
        self._move(self.pos, bool(full))

    def size(self) -> int:
        """Count the steps.

        Returns:
            The number of steps of each env.
        """
        return len(self._opened()) // self.n_envs if self._exists() else 0

    def reset(self) -> None:
        """Drop every row, and go on at slot 0."""
        if self._exists():
            self._move(0, False)

    def add(self, obs: Any, next_obs: Any, action: Array, reward: Array, done: Array, infos: list[Any]) -> None:
        """Add one step of every env: all of them or none.

        Args:
            obs: Each env's observation before the step.
            next_obs: Each env's observation after it.
            action: Each env's action.
            reward: Each env's reward.
            done: Whether each env's episode ended.
            infos: Each env's info, which says whether that was a timeout.

        Raises:
            ValueError: The buffer at `path` has another size or number of envs.
            SchemaError: It has other spaces, or a value does not fit them.
        """
        envs, handled = self.n_envs, self.handle_timeout_termination
        self._opened().extend(
            {
                "obs": self._shaped(obs),
                "action": np.reshape(action, (envs, self.action_dim)),
                "next_obs": self._shaped(next_obs),
                "reward": np.reshape(reward, envs),
                "done": np.reshape(done, envs),
                "timeout": np.array([handled and bool(info.get("TimeLimit.truncated")) for info in infos]),
                "run": self._run,
            }
        )

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """Draw as SB3's buffers do, from NumPy's global generator.

        Args:
            batch_size: How many transitions.
            env: The `VecNormalize`, if there is one.

        Returns:
            SB3's `ReplayBufferSamples`, or `DictReplayBufferSamples` for dict observations.

        Raises:
            ValueError: The buffer is empty.
        """
        return self._batch(lambda size: np.random.randint(0, size, size=batch_size), env)

    def flush(self) -> None:
        """Make the rows safe from power loss. They are safe from a kill without it.

        Example:
            >>> from gymnasium.spaces import Discrete
            >>> from memmapdict.integrations.sb3 import MemmapDictReplayBuffer
            >>> MemmapDictReplayBuffer(100, Discrete(4), Discrete(2), path="replay").flush()
        """
        if self._rows is not None:
            self._rows.flush()

    def snapshot(self, path: PathLike, overwrite: bool = False) -> None:
        """Copy the rows as they are now, durably. A model whose buffer has that `path` resumes from the copy.

        Args:
            path: The copy's directory.
            overwrite: Whether to replace a buffer that is there.

        Raises:
            FileExistsError: Something is at `path` that may not be replaced.

        Example:
            >>> from gymnasium.spaces import Discrete
            >>> from memmapdict.integrations.sb3 import MemmapDictReplayBuffer
            >>> MemmapDictReplayBuffer(100, Discrete(4), Discrete(2), path="replay").snapshot("checkpoint")
        """
        self._opened().snapshot(path, overwrite).close()

    def __getstate__(self) -> dict[str, Any]:
        """The path, not the rows. They are flushed, as SB3 pickles a buffer to checkpoint it."""
        if self._exists():
            self._opened().flush()
        return dict(self.__dict__)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._start_run()

    def _start_run(self) -> None:
        #: Marks this handle's rows. A return never runs on into another's: those are of other episodes.
        self._run = np.full(self.n_envs, secrets.randbits(63))

    def _move(self, pos: int, full: bool) -> None:
        """Make the slots live that `pos` and `full` stand for, by passing over ids with no row written."""
        ring = ring_of(self._opened())
        capacity, slot = ring.capacity, pos * self.n_envs

        def move() -> None:
            first, stop = ring.writable_ids()
            if (stop - first, stop % capacity) == (capacity if full else slot, slot):
                return
            if ring.plan.coded and (full or pos):
                raise ValueError(f"{self._path} is compressed, so pos and full cannot be set. Use add and reset.")
            if not full and (first % capacity or stop - first > slot):  # start anew, from an id whose slot is 0
                first = stop = stop + -stop % capacity
                kernels.store(ring.counters, CLAIMED, first + capacity)
            end = first + capacity + (slot - first) % capacity if full else first + slot
            if end > stop:
                ring.store.appender().begin(stop, end - stop)
                ring.commit(stop, end - stop)

        ring.write(move)

    def _exists(self) -> bool:
        return self._rows is not None or is_native(self._path)

    def _opened(self) -> ReplayBuffer:
        if self._rows is None:
            if is_native(self._path):
                self._check(ReplayBuffer(self._path, backend="numpy"))
            self._rows = ReplayBuffer(self._path, self.buffer_size * self.n_envs, self._schema(), backend="numpy")
        return self._rows

    def _check(self, stored: ReplayBuffer) -> None:
        """Refuse, in SB3's words, a buffer that is not this one."""
        schema, size = stored.schema, self.buffer_size * self.n_envs
        if schema is None or (envs := schema.attrs.get("n_envs")) is None:
            raise ValueError(f"{self._path} is a buffer, but not one of Stable-Baselines3's. Choose another path.")
        if envs != self.n_envs:
            raise ValueError(f"{self._path} has n_envs={envs}, not {self.n_envs}. Choose another path.")
        if stored.capacity != size:
            raise ValueError(
                f"{self._path} has buffer_size={stored.capacity}, not {size}. Give that size, or choose another path."
            )
        if self._codec is not None and schema.fields.keys() == self._schema().fields.keys():
            codecs.check_same(self._path, schema, codecs.alike_in_next_obs(schema, self._codec))

    def _schema(self) -> Schema:
        def leaf(dtype: Any, shape: Any) -> dict[str, Any]:
            return {"dtype": np.dtype(dtype).name, "shape": [int(size) for size in shape]}

        space = self.observation_space
        if isinstance(self.obs_shape, dict):
            obs = {"fields": {name: leaf(space[name].dtype, shape) for name, shape in self.obs_shape.items()}}
        else:
            obs = leaf(space.dtype, self.obs_shape)
        given = self.action_space.dtype
        action = leaf(np.float32 if given == np.float64 else given, [self.action_dim])  # as SB3's policies need
        outcome = {"reward": "float32", "done": "bool", "timeout": "bool", "run": "int64"}
        schema = Schema({"obs": obs, "action": action, "next_obs": obs, **outcome}, attrs={"n_envs": self.n_envs})
        return codecs.alike_in_next_obs(schema, self._codec)

    def _shaped(self, obs: Any) -> Any:
        """SB3 gives a discrete observation no dim of its own, and samples it with one."""

        def shaped(value: Any, shape: Any) -> Any:
            return np.reshape(value, (-1, 1)) if shape == (1,) and np.ndim(value) < 2 else value

        if isinstance(self.obs_shape, dict):
            return {name: shaped(obs[name], shape) for name, shape in self.obs_shape.items()}
        return shaped(obs, self.obs_shape)

    def _get_samples(self, batch_inds: Array, env: Any = None) -> Any:
        return self._batch(lambda size: np.arange(size)[batch_inds], env)

    def _batch(self, choose: Callable[[int], Array], env: Any) -> Any:
        if not self._exists():
            raise ValueError(f"{self._path}: the buffer is empty")
        ring = ring_of(self._opened())

        def copy(first: int, stop: int, _: object) -> Copied[Any]:
            if not (size := (stop - first) // self.n_envs):
                raise TooFewRows(f"{self._path}: the buffer is empty")
            steps = choose(size)
            if size == self.buffer_size:  # SB3 counts by slot, and not from the oldest step
                steps = (steps - first // self.n_envs) % size
            ids = first + steps * self.n_envs + np.random.randint(0, self.n_envs, size=len(steps))
            return self._transitions(ids, stop, env), first, ids

        return read_live(ring, copy, tries=1)

    def _transitions(self, ids: Array, stop: int, env: Any) -> Any:
        ahead = ids[:, None] + self.n_envs * np.arange(self.n_steps)
        rewards, dones, timeouts, runs = self._read(np.minimum(ahead, stop - 1), "reward", "done", "timeout", "run")
        if env is not None:
            rewards = env.normalize_reward(rewards).astype(np.float32)
        dones, discounts = dones & ~timeouts, None
        if self.gamma is not None and self.n_steps > 1:
            counted = (ahead < stop) & (runs == runs[:, :1])
            counted[:, 1:] &= ~(dones | timeouts)[:, :-1]
            counted = np.logical_and.accumulate(counted, axis=1)
            taken = counted.sum(axis=1, keepdims=True)
            weights = self.gamma ** np.arange(self.n_steps, dtype=np.float32)
            rewards = np.where(counted, rewards * weights, np.float32(0)).sum(axis=1, keepdims=True)
            dones, ahead = np.take_along_axis(dones, taken - 1, 1), np.take_along_axis(ahead, taken - 1, 1)
            discounts = self._tensor(self.gamma ** taken.astype(np.float32))
        return (DictReplayBufferSamples if isinstance(self.obs_shape, dict) else ReplayBufferSamples)(
            observations=self._observations("obs", ids, env),
            actions=self._tensor(self._read(ids, "action")[0]),
            next_observations=self._observations("next_obs", ahead[:, 0], env),
            dones=self._tensor(dones.astype(np.float32)),
            rewards=self._tensor(rewards),
            discounts=discounts,
        )

    def _observations(self, name: str, ids: Array, env: Any) -> Any:
        obs = self._read(ids, name)[0]
        if env is not None:
            obs = env.normalize_obs(obs)
        return (
            {part: self._tensor(obs[part]) for part in self.obs_shape} if isinstance(obs, dict) else self._tensor(obs)
        )

    def _read(self, ids: Array, *names: str) -> list[Any]:
        """The leaves or groups with these names."""
        ring = ring_of(self._opened())
        plan = ring.plan.select(tuple((name,) for name in names))
        batch = plan.build(plan.gather_slots(ids % ring.capacity), ids.shape)
        return [batch[name] for name in names]

    def _tensor(self, array: Array) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)
