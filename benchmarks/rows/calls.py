"""Everyday calls other than `store[index]`, each beside its nearest peer."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import memmapdict as md
from benchmarks.harness import OURS, Result, compare, row
from benchmarks.rows import replay
from benchmarks.workloads import filled, noise, random, tensordict_of

ROWS, VARIED_ROWS, BATCH, ENVS = 1_000_000, 100_000, 256, 4096
FIELDS = {"obs": "float32[17]", "action": "float32[6]", "reward": "float32", "value": "float32", "log_prob": "float32"}
Call = Callable[[Any], object]


def beside(peer: str, goal: float, ours: Call, theirs: Call, argument: Callable[[], Any] = lambda: None) -> Result:
    return compare({OURS: ours, peer: theirs}, argument, rounds=9, seconds=0.04).faster_than(peer, goal)


def dense(folder: Path, mode: str = "r") -> md.MemmapDict:
    """Every page is mapped and, if it can be written, dirty, as in steady use."""
    filled(folder / "ours", FIELDS, ROWS)
    store = md.open(folder / "ours", mode)
    everything = store.read()
    if mode == "r+":
        store[...] = everything
    return store


def with_tensordict(folder: Path, mode: str = "r") -> tuple[md.MemmapDict, Any]:
    store = dense(folder, mode)
    peer = tensordict_of(store, folder / "tensordict")
    everything = peer.clone()
    if mode == "r+":
        store[...] = peer[:] = everything  # the sync that ends `tensordict_of` has cleaned their pages
    return store, peer


def batch_of(rows: int) -> Any:
    import torch

    return torch.from_numpy(random.integers(rows, size=BATCH))


def any_batch() -> Any:
    return batch_of(ROWS)


def any_row() -> int:
    return int(random.integers(ROWS))


@row("calls", "read-out")
def read_out(folder: Path) -> Result:
    store = dense(folder)
    out = store[any_batch()]
    return beside("store[index]", 0.9, lambda index: store.read(index, out=out), lambda index: store[index], any_batch)


@row("calls", "select")
def select(folder: Path) -> Result:
    store = dense(folder)
    return beside(
        "store[index]", 0.9, lambda index: store.select("obs", "action")[index], lambda index: store[index], any_batch
    )


@row("calls", "subset")
def subset(folder: Path) -> Result:
    store = dense(folder)
    shuffled = store.subset(random.permutation(ROWS))
    return beside("store[index]", 0.8, lambda index: shuffled[index], lambda index: store[index], any_batch)


@row("calls", "list-index")
def list_index(folder: Path) -> Result:
    store = dense(folder)

    def both() -> tuple[list[int], Any]:
        return (index := any_batch()).tolist(), index

    return beside("store[index]", 0.7, lambda index: store[index[0]], lambda index: store[index[1]], both)


@row("calls", "leaf-batch")
def leaf_batch(folder: Path) -> Result:
    store, peer = with_tensordict(folder)
    return beside("tensordict", 1.5, lambda index: store["obs"][index], lambda index: peer["obs"][index], any_batch)


@row("calls", "leaf-row")
def leaf_row(folder: Path) -> Result:
    store, peer = with_tensordict(folder)
    return beside("tensordict", 0.7, lambda at: store["obs"][at], lambda at: peer["obs"][at], any_row)


@row("calls", "leaf-write")
def leaf_write(folder: Path) -> Result:
    def write(target: Any, at: int) -> None:
        target["reward"][at] = 1

    ours, theirs = (functools.partial(write, target) for target in with_tensordict(folder, "r+"))
    return beside("tensordict", 0.7, ours, theirs, any_row)


@row("calls", "row-to-dict")
def row_to_dict(folder: Path) -> Result:
    store, peer = with_tensordict(folder)
    return beside("tensordict", 1, lambda at: store[at].to_dict(), lambda at: peer[at].to_dict(), any_row)


@row("calls", "row-write")
def row_write(folder: Path) -> Result:
    store, peer = with_tensordict(folder, "r+")
    new = store.read(5)

    def write(target: Any, at: int) -> None:
        target[at] = new

    return beside("tensordict", 3, functools.partial(write, store), functools.partial(write, peer), any_row)


@row("calls", "leaf-loop")
def leaf_loop(folder: Path) -> Result:
    def loop(leaf: Any, start: int) -> None:
        for t in range(start, start + BATCH):
            leaf[t] * 0.5

    ours, theirs = (functools.partial(loop, target["obs"]) for target in with_tensordict(folder))
    return beside("tensordict", 1, ours, theirs, lambda: any_row() % (ROWS - BATCH))


@row("calls", "append")
def append(folder: Path) -> Result:
    store = dense(folder, "r+")
    buffer = md.ReplayBuffer(folder / "buffer", ROWS, FIELDS)
    buffer.extend(store.read())
    rows = itertools.cycle(replay.one_by_one({name: leaf for (name,), leaf in noise(store.schema, BATCH).items()}))
    return beside("ReplayBuffer.add", 0.7, store.append, buffer.add, lambda: next(rows))


def spans(shortest: int, longest: int) -> np.ndarray:
    """Where each row starts, and then where the last ends."""
    return np.concatenate([[0], random.integers(shortest, longest + 1, VARIED_ROWS).cumsum()])


def mapped(path: Path, array: np.ndarray) -> np.ndarray:
    """The array in a file, as one who maps it by hand has it, with every page touched."""
    np.save(path, array)
    found = np.asarray(np.load(path, mmap_mode="r"))
    found.max()
    return found


def ragged(folder: Path) -> tuple[md.MemmapDict, np.ndarray, np.ndarray]:
    """Rows of 20 to 200 tokens: as a store, and as flat values with their offsets."""
    offsets = spans(20, 200)
    values = mapped(folder / "values.npy", random.integers(1, 50_000, offsets[-1], np.int32))
    md.save(folder / "ours", {"tokens": np.split(values, offsets[1:-1])}).close()
    store = md.open(folder / "ours")
    store.read()
    return store, values, offsets


def ragged_batch(pad: int | None, folder: Path) -> Result:
    store, values, offsets = ragged(folder)

    def by_hand(index: np.ndarray) -> np.ndarray:
        starts, stops = offsets[index], offsets[index + 1]
        out = np.zeros((len(index), (stops - starts).max()), np.int32)
        for place, (start, stop) in enumerate(zip(starts.tolist(), stops.tolist(), strict=True)):
            out[place, : stop - start] = values[start:stop]
        return out

    draw = functools.partial(random.integers, VARIED_ROWS, size=BATCH)
    if not np.array_equal(store.read(index := draw(), pad=0)["tokens"], by_hand(index)):
        raise RuntimeError("memmapdict and the loop disagree")
    return beside("a NumPy loop that pads", 2, lambda index: store.read(index, pad=pad), by_hand, draw)


row("calls", "padded")(functools.partial(ragged_batch, 0))
row("calls", "jagged")(functools.partial(ragged_batch, None))


@row("calls", "text")
def text(folder: Path) -> Result:
    offsets = spans(10, 60)
    letters = random.integers(ord("a"), ord("z") + 1, offsets[-1], np.uint8).tobytes()

    def by_hand(index: np.ndarray) -> list[str]:
        ends = zip(offsets[index].tolist(), offsets[index + 1].tolist(), strict=True)
        return [letters[start:stop].decode() for start, stop in ends]

    md.save(folder / "ours", {"text": by_hand(np.arange(VARIED_ROWS))}).close()
    store = md.open(folder / "ours")
    draw = functools.partial(random.integers, VARIED_ROWS, size=BATCH)
    return beside("a loop of bytes.decode", 0.4, lambda index: store[index], by_hand, draw)


@row("calls", "flat-tokens")
def flat_tokens(folder: Path) -> Result:
    store, values, _ = ragged(folder)
    flat = store.flatten(0, 1)
    draw = functools.partial(random.integers, len(values), size=4096)
    return beside("np.take", 0.5, lambda index: flat[index], lambda index: values.take(index), draw)


def in_turn(write: Call, arguments: list[Any]) -> Call:
    """Each contender goes round the steps by itself, so that no episode is broken by the other's turn."""
    following = itertools.cycle(arguments)
    return lambda _: write(next(following))


@row("calls", "episode-add")
def episode_add(folder: Path) -> Result:
    episodes, buffer = md.EpisodeBuffer(folder / "episodes", ROWS), md.ReplayBuffer(folder / "buffer", ROWS)
    data, steps = replay.steps(ROWS), replay.one_by_one(replay.steps(replay.EPISODE))
    episodes.extend(data)
    buffer.extend(data)
    return beside("ReplayBuffer.add", 0.5, in_turn(episodes.add, steps), in_turn(buffer.add, steps))


@row("calls", "episode-extend")
def episode_extend(folder: Path) -> Result:
    """At each step one env in a thousand ends its episode, and the others go on from their last observation."""
    steps = [replay.steps(ENVS) for _ in range(16)]
    for step, following in zip(steps, [*steps[1:], steps[0]], strict=True):
        step["truncated"] = random.random(ENVS) < 1 / replay.EPISODE
        step["next_obs"] = np.where(step["truncated"][:, None], step["next_obs"], following["obs"])
    ours = in_turn(md.EpisodeBuffer(folder / "episodes", ROWS, envs=ENVS).extend, steps)
    theirs = in_turn(md.ReplayBuffer(folder / "buffer", ROWS).extend, steps)
    for _ in range(ROWS // ENVS + 1):
        ours(None)
        theirs(None)
    return beside("ReplayBuffer.extend", 0.4, ours, theirs)
