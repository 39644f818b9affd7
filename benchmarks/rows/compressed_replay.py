"""An EpisodeBuffer of compressed Atari frames, beside TorchRL's CompressedListStorage and our own raw frames."""

from __future__ import annotations

import functools
import itertools
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import memmapdict as md
from benchmarks.harness import OURS, Result, Target, compare, disk_bytes, row
from benchmarks.real_data import GAMES, STEPS, Arrays, play
from benchmarks.report import rounded
from benchmarks.rows.cold import evict

CAPACITY, PEER_CAPACITY, BATCH, STACK = 100_000, 10_000, 32, 4
SCALARS = {"action": "int64", "reward": "float32", "terminated": "bool", "truncated": "bool"}
RAW, UNTUNED, BARE = "memmapdict, no codec", "TorchRL, untuned", "TorchRL, frames alone"


def steps(game: Arrays, index: Any) -> Arrays:
    at = game["at"][index]
    return {"obs": game["frames"][at], "next_obs": game["frames"][at + 1]} | {key: game[key][index] for key in SCALARS}


def stacks(game: Arrays, index: np.ndarray) -> np.ndarray:
    """Five frames a step: `obs` is the first four, and `next_obs` the last four. Before an episode they are zeros."""
    earlier = index[:, None] + np.arange(1 - STACK, 1)
    wanted = game["at"][index, None] + np.arange(1 - STACK, 2)
    frames = game["frames"][wanted]
    frames[:, :STACK][(earlier < 0) | (game["at"][earlier] != wanted[:, :STACK])] = 0
    return frames


def wrapped(path: Path, game: Arrays, codec: str | None, one_by_one: bool = False) -> md.EpisodeBuffer:
    """A buffer that has been given the game twice, so that the frames which trained its dictionary are gone."""
    buffer = md.EpisodeBuffer(path, CAPACITY, {"obs": "uint8[84, 84]", **SCALARS}, codec=codec and {"obs": codec})
    for start in [*range(0, STEPS, 1000)] * 2:
        if one_by_one:
            for index in range(start, start + 1000):
                buffer.add(steps(game, index))
        else:
            buffer.extend(steps(game, slice(start, start + 1000)))
    buffer.flush()
    batch = buffer.sample(1024, frame_stack=STACK)
    check(OURS, batch, game, batch["row_id"].numpy() % STEPS)
    return buffer


def check(name: str, batch: Any, game: Arrays, index: np.ndarray) -> None:
    frames = stacks(game, index)
    expected = steps(game, index) | {"obs": frames[:, :-1], "next_obs": frames[:, 1:]}
    if not all(np.array_equal(batch[key].numpy(), values) for key, values in expected.items()):
        raise RuntimeError(f"{name} gives other steps than were played")


def torchrl_steps(game: Arrays, index: np.ndarray) -> Any:
    import torch
    from tensordict import TensorDict

    leaves = {"frames": stacks(game, index)} | {key: game[key][index] for key in SCALARS}
    return TensorDict({key: torch.from_numpy(leaf) for key, leaf in leaves.items()}, [len(index)])


def stacked(tensors: list[Any]) -> Any:
    """`torch.stack` wakes its threads for each tensor of this size, and can then take far longer."""
    import torch

    return torch.from_numpy(np.stack([tensor.numpy() for tensor in tensors]))


def collate(rows: list[Any]) -> dict[str, Any]:
    import torch

    batch = {key: torch.stack([one.get(key) for one in rows]) for key in SCALARS}
    batch["frames"] = stacked([one.get("frames") for one in rows])
    return batch | {"obs": batch["frames"][:, :-1], "next_obs": batch["frames"][:, 1:]}


def torchrl_buffers(game: Arrays) -> dict[str, Any]:
    """Full buffers on a CompressedListStorage: tuned; with its defaults; and tuned, with a bare tensor for a step."""
    import torch
    import zstandard
    from torchrl import data as rl

    class Storage(rl.CompressedListStorage):
        def __len__(self) -> int:  # its own goes through every row
            return len(self._storage)

    compressor, decompressor = zstandard.ZstdCompressor(level=3), zstandard.ZstdDecompressor()

    def compress(leaf: torch.Tensor) -> Any:
        return compressor.compress(leaf.numpy()) if leaf.ndim else leaf

    def decompress(kept: Any, metadata: dict[str, Any]) -> torch.Tensor:
        if not metadata["shape"]:
            return kept
        return torch.from_numpy(np.ndarray(metadata["shape"], np.uint8, bytearray(decompressor.decompress(kept))))

    tuned = functools.partial(Storage, compression_fn=compress, decompression_fn=decompress)
    buffers, data = {}, torchrl_steps(game, np.arange(PEER_CAPACITY))
    for name, storage in {"TorchRL": tuned, UNTUNED: rl.CompressedListStorage}.items():
        buffers[name] = rl.ReplayBuffer(storage=storage(PEER_CAPACITY), batch_size=BATCH, collate_fn=collate)
        buffers[name].extend(data)
        batch, info = buffers[name].sample(return_info=True)
        check(name, batch, game, info["index"].numpy())
    buffers[BARE] = rl.ReplayBuffer(storage=tuned(PEER_CAPACITY), batch_size=BATCH, collate_fn=stacked)
    buffers[BARE].extend(data["frames"])
    return buffers


def beside_torchrl(result: Result, goal: float) -> Result:
    for name in (UNTUNED, BARE):
        result.notes[f"speed over {name}"] = rounded(result.seconds[name] / result.seconds[OURS])
    return result.faster_than("TorchRL", goal)


def worst_game(measure: Callable[[Path, Arrays], Result], folder: Path) -> Result:
    """Each target at the game that does worst by it. The times and notes are of the worst game by the first."""
    results = {}
    for name in GAMES:
        results[name] = measure(folder / name, play(folder, name))
        shutil.rmtree(folder / name)
    targets, notes, worst = [], {}, []
    for same in zip(*(result.targets for result in results.values()), strict=True):
        values = {name: target.value for name, target in zip(GAMES, same, strict=True)}
        worst.append((max if same[0].at_most else min)(values, key=values.__getitem__))
        targets.append(same[GAMES.index(worst[-1])])
        notes[f"{same[0].label}, by game"] = "; ".join(f"{name} {rounded(value)}" for name, value in values.items())
    shown = results[worst[0]]
    if shown.seconds:
        notes["the other figures are of"] = worst[0]
    return Result(shown.seconds, targets, notes | shown.notes)


def size(folder: Path, game: Arrays) -> Result:
    wrapped(folder, game, "zstd", one_by_one=True).close()
    return Result({}, [Target("bytes on disk a step", disk_bytes(folder) / CAPACITY, 600, at_most=True)])


def samplers(folder: Path, game: Arrays) -> dict[str, Callable[[Any], object]]:
    ours, raw = wrapped(folder / "ours", game, "zstd"), wrapped(folder / "raw", game, None)
    return {OURS: lambda _: ours.sample(BATCH, frame_stack=STACK), RAW: lambda _: raw.sample(BATCH, frame_stack=STACK)}


def sample(folder: Path, game: Arrays) -> Result:
    peers = torchrl_buffers(game)
    contenders = samplers(folder, game) | {name: lambda _, peer=peer: peer.sample() for name, peer in peers.items()}
    result = beside_torchrl(compare(contenders), 8)
    result.targets.append(Target("time over no codec", result.seconds[OURS] / result.seconds[RAW], 4, at_most=True))
    result.notes["TorchRL's bytes a step"] = f"{peers['TorchRL'].storage.bytes() / PEER_CAPACITY:,.0f}"
    return result


def add(folder: Path, game: Arrays) -> Result:
    """Each contender is given its own kind of step, which is made before the clock starts."""
    ours, raw = wrapped(folder / "ours", game, "zstd"), wrapped(folder / "raw", game, None)
    peers, theirs = torchrl_buffers(game), torchrl_steps(game, np.arange(PEER_CAPACITY))
    forms = itertools.cycle([(steps(game, index), one, one["frames"]) for index, one in enumerate(theirs)])
    contenders = {
        OURS: lambda given: ours.add(given[0]),
        RAW: lambda given: raw.add(given[0]),
        "TorchRL": lambda given: peers["TorchRL"].add(given[1]),
        UNTUNED: lambda given: peers[UNTUNED].add(given[1]),
        BARE: lambda given: peers[BARE].add(given[2]),
    }
    return beside_torchrl(compare(contenders, lambda: next(forms)), 5)


for _measure in (size, sample, add):
    row("compression", f"frames-{_measure.__name__}")(functools.partial(worst_game, _measure))


@row("codecs", "frames-cold")
def cold(folder: Path) -> Result:
    contenders = samplers(folder, play(folder, "ms_pacman"))
    result = compare(contenders, rounds=15, seconds=0, before=lambda _: evict(folder))
    ours, raw = (disk_bytes(folder / name) / CAPACITY for name in ("ours", "raw"))
    result.notes["bytes on disk a step"] = f"{ours:,.0f}, and {raw:,.0f} with no codec"
    return result
