"""Windows over the episodes of a million steps, beside NumPy by hand, robomimic and LeRobot."""

from __future__ import annotations

import functools
import tracemalloc
from pathlib import Path
from typing import Any

import numpy as np

import memmapdict as md
from benchmarks import peers
from benchmarks.harness import OURS, Result, Target, compare, row
from benchmarks.workloads import random

STEPS, EPISODE, WIDTH, BATCH = 1_000_000, 200, 14, 256
OFFSETS = {"obs": np.array([-1, 0]), "action": np.arange(16)}


def demonstrations(path: Path, steps: int, length: int) -> md.MemmapDict:
    data = {key: random.random((steps, WIDTH), np.float32) for key in OFFSETS}
    md.save(path, {**data, "episode": np.arange(steps) // length}, sync=False)
    return md.open(path)


def windows_of(episodes: md.MemmapDict) -> md.MemmapDict:
    return episodes.exclude("episode").windows(OFFSETS, edge="repeat")


@row("episodes", "windows")
def windows(folder: Path) -> Result:
    from torch.utils.data import default_collate

    store = demonstrations(folder / "ours", STEPS, EPISODE)
    ours, arrays = windows_of(store.episodes()), {key: np.load(store.path / f"{key}.npy") for key in OFFSETS}
    firsts = np.arange(STEPS) // EPISODE * EPISODE
    lasts = firsts + EPISODE - 1

    def by_hand(index: np.ndarray) -> dict[str, Any]:
        batch, first, last = {}, firsts[index, None], lasts[index, None]
        for key, offsets in OFFSETS.items():
            wanted = index[:, None] + offsets
            steps = np.minimum(np.maximum(wanted, first), last)
            batch[key], batch[f"{key}_is_pad"] = arrays[key].take(steps, axis=0), steps != wanted
        return batch

    def collated(dataset: Any, index: np.ndarray) -> Any:
        return default_collate([dataset[at] for at in index.tolist()])

    lengths, (obs, action) = np.full(STEPS // EPISODE, EPISODE), arrays.values()
    peers.write_robomimic(f"{folder}/demos.hdf5", {"obs/state": obs, "actions": action}, lengths)
    peers.write_lerobot(f"{folder}/lerobot", {"observation.state": obs, "action": action}, lengths)
    robomimic = peers.robomimic_windows(f"{folder}/demos.hdf5", ["state"], ["actions"], frame_stack=2, seq_length=16)
    lerobot = peers.lerobot_windows(f"{folder}/lerobot", {"observation.state": [-1, 0], "action": range(16)})
    contenders = {
        OURS: ours.__getitem__,
        "NumPy by hand": by_hand,
        "robomimic": functools.partial(collated, robomimic),
        "LeRobot": functools.partial(collated, lerobot),
    }
    index = random.integers(STEPS, size=BATCH)
    for name, key in (("NumPy by hand", "action"), ("robomimic", "actions"), ("LeRobot", "action")):
        if not np.array_equal(contenders[name](index)[key][:, -16:], ours[index]["action"]):
            raise RuntimeError(f"{name} gives other windows")
    result = compare(contenders, lambda: random.integers(STEPS, size=BATCH))
    result.notes["speed over LeRobot"] = f"{result.seconds['LeRobot'] / result.seconds[OURS]:,.0f}"
    return result.faster_than("NumPy by hand", 1.5).faster_than("robomimic", 100)


@row("episodes", "token-windows")
def token_windows(folder: Path) -> Result:
    length, tokens = 1024, random.integers(50_000, size=100_000_000, dtype=np.uint16)
    md.save(folder / "ours", {"tokens": tokens}, sync=False)
    ours, mapped = md.open(folder / "ours").windows(length), np.load(folder / "ours/tokens.npy", mmap_mode="r")
    contenders = {
        OURS: ours.__getitem__,
        "a loop of slices": lambda index: np.stack([mapped[at : at + length] for at in index]),
    }
    return compare(contenders, lambda: random.integers(len(ours), size=32)).faster_than("a loop of slices", 1)


@row("growth", "episode-length")
def episode_length(folder: Path) -> Result:
    """The same 5,000 episodes, with ten times the steps."""
    result, peaks, operations = Result({}), [], []
    for steps in (STEPS, 10 * STEPS):
        store = demonstrations(folder / str(steps), steps, steps // 5000)
        ends, episodes = np.arange(1, 5001) * (steps // 5000), store.episodes()
        operations.append(
            {
                "episodes by key": lambda _, store=store: store.episodes(),
                "episodes by offsets": lambda _, store=store, ends=ends: store.episodes(ends=ends),
                "windows": lambda _, episodes=episodes: windows_of(episodes),
            }
        )
        tracemalloc.start()
        windows_of(store.episodes())[random.integers(steps, size=BATCH)]
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    for name in operations[0]:
        pair = {f"{name}, {steps:,}": each[name] for steps, each in zip((STEPS, 10 * STEPS), operations, strict=True)}
        before, after = (found := compare(pair, rounds=5).seconds).values()
        result.seconds |= found
        result.targets.append(Target(f"{name}: time at 10x", after / before, 15 if "key" in name else 1.5, True))
    result.notes["peak allocation"] = " and ".join(f"{peak / 1024:,.0f} KiB" for peak in peaks)
    return result
