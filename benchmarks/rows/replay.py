"""Replay buffers of a million control rows, beside TorchRL (on memory-mapped files) and cpprb (in RAM)."""

from __future__ import annotations

import functools
import itertools
from pathlib import Path
from typing import Any

import numpy as np

import memmapdict as md
from benchmarks.harness import OURS, Result, compare, row

ROWS, BATCH, EPISODE = 1_000_000, 256, 1000
rng = np.random.default_rng(0)


def steps(count: int) -> dict[str, Any]:
    """Consecutive steps of one HalfCheetah-sized environment, in episodes of 1,000."""
    obs = rng.random((count + 1, 17), np.float32)
    return {
        "obs": obs[:-1],
        "action": rng.random((count, 6), np.float32),
        "reward": rng.random(count, np.float32),
        "next_obs": obs[1:],
        "terminated": np.zeros(count, bool),
        "truncated": np.arange(1, count + 1) % EPISODE == 0,
    }


def one_by_one(data: dict[str, Any]) -> list[dict[str, Any]]:
    """Rows as a Gymnasium loop has them: arrays, a float and bools."""
    return [
        {key: leaf[at] if leaf.ndim > 1 else leaf[at].item() for key, leaf in data.items()}
        for at in range(len(data["obs"]))
    ]


def as_tensordict(data: dict[str, Any], batch_size: list[int]) -> Any:
    import torch
    from tensordict import TensorDict

    return TensorDict({key: torch.as_tensor(leaf) for key, leaf in data.items()}, batch_size)


def filled(folder: Path, prioritized: bool) -> tuple[Any, Any, Any]:
    """Ours, TorchRL's and cpprb's, full, and past their first wrap."""
    import cpprb
    from torchrl import data as rl

    data, storage = steps(ROWS), rl.LazyMemmapStorage(ROWS, scratch_dir=folder / "torchrl")
    fields = {key: {"shape": leaf.shape[1:] or 1, "dtype": leaf.dtype} for key, leaf in data.items()}
    ours = md.ReplayBuffer(folder / "ours", ROWS, prioritized=prioritized)
    if prioritized:
        torchrl = rl.TensorDictPrioritizedReplayBuffer(alpha=0.6, beta=0.4, storage=storage, batch_size=BATCH)
        in_ram = cpprb.PrioritizedReplayBuffer(ROWS, fields, alpha=0.6)
    else:
        torchrl, in_ram = rl.TensorDictReplayBuffer(storage=storage, batch_size=BATCH), cpprb.ReplayBuffer(ROWS, fields)
    for part in (data, steps(1000)):
        ours.extend(part)
        torchrl.extend(as_tensordict(part, [len(part["obs"])]))
        in_ram.add(**part)
    return ours, torchrl, in_ram


@row("replay", "replay-add")
def add(folder: Path) -> Result:
    ours, torchrl, in_ram = filled(folder, False)
    rows = itertools.cycle([(one, as_tensordict(one, [])) for one in one_by_one(steps(256))])
    contenders = {
        OURS: lambda given: ours.add(given[0]),
        "TorchRL": lambda given: torchrl.add(given[1]),
        "cpprb": lambda given: in_ram.add(**given[0]),
    }
    return compare(contenders, lambda: next(rows)).faster_than("TorchRL", 10).faster_than("cpprb", 1.5)


@row("replay", "replay-sample")
def sample(folder: Path) -> Result:
    ours, torchrl, in_ram = filled(folder, False)
    contenders = {
        OURS: lambda _: ours.sample(BATCH),
        "TorchRL": lambda _: torchrl.sample(),
        "cpprb": lambda _: in_ram.sample(BATCH),
    }
    return compare(contenders).faster_than("TorchRL", 6).faster_than("cpprb", 1.5)


@row("replay", "replay-prioritized")
def prioritized(folder: Path) -> Result:
    import torch

    ours, torchrl, in_ram = filled(folder, True)
    contenders = {
        OURS: lambda errors: ours.update_priority(ours.sample(BATCH)["row_id"], errors),
        "TorchRL": lambda errors: torchrl.update_priority(torchrl.sample()["index"], errors),
        "cpprb": lambda errors: in_ram.update_priorities(in_ram.sample(BATCH, beta=0.4)["indexes"], errors.numpy()),
    }
    return compare(contenders, lambda: torch.rand(BATCH) + 0.01).faster_than("TorchRL", 5).faster_than("cpprb", 2.5)


@row("replay", "replay-windows")
def windows(folder: Path) -> Result:
    """A step is added to ours before every call. TorchRL's is left alone, so that its cache stays valid."""
    from torchrl import data as rl

    data, ours = steps(ROWS), md.EpisodeBuffer(folder / "ours", ROWS)
    ours.extend(data)
    storage = rl.LazyMemmapStorage(ROWS, scratch_dir=folder / "torchrl")
    sampler = rl.SliceSampler(slice_len=32, traj_key="episode", cache_values=True)
    torchrl = rl.TensorDictReplayBuffer(storage=storage, sampler=sampler, batch_size=8 * 32)
    torchrl.extend(as_tensordict({**data, "episode": np.arange(ROWS) // EPISODE}, [ROWS]))
    more = itertools.cycle(one_by_one(steps(EPISODE)))
    contenders = {OURS: lambda _: ours.sample_windows(8, 32), "TorchRL, cached": lambda _: torchrl.sample()}
    return compare(contenders, lambda: ours.add(next(more))).faster_than("TorchRL, cached", 8)


def storage(call: str, folder: Path) -> Result:
    """TorchRL's own buffer class, full, on our storage and on its own."""
    from torchrl import data as rl

    from memmapdict.integrations.torchrl import MemmapDictStorage, MemmapDictWriter

    buffers = {
        OURS: rl.TensorDictReplayBuffer(storage=MemmapDictStorage(folder / "ours", ROWS), writer=MemmapDictWriter()),
        "LazyMemmapStorage": rl.TensorDictReplayBuffer(storage=rl.LazyMemmapStorage(ROWS, scratch_dir=folder / "rl")),
    }
    data = as_tensordict(steps(ROWS), [ROWS])
    for buffer in buffers.values():
        buffer.extend(data.clone(False))
    argument = {"add": lambda: data[5], "extend": lambda: data[:BATCH], "sample": lambda: BATCH}[call]
    contenders = {name: getattr(buffer, call) for name, buffer in buffers.items()}
    return compare(contenders, argument).faster_than("LazyMemmapStorage", 1)


for _call in ("add", "extend", "sample"):
    row("torchrl", f"torchrl-{_call}")(functools.partial(storage, _call))
