"""Random rows that are in the page cache."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import OURS, Result, Target, compare, row
from benchmarks.workloads import CONTEXT, CONTROL, filled, npy_files, random, tensordict_of

FRAMES = "uint8[4, 84, 84]"
#: Fields, rows, batch size, and the target over tensordict.
WORKLOADS: dict[str, tuple[dict[str, Any], int, int, float]] = {
    "control": (CONTROL, 1_000_000, 256, 5),
    "wide": ({f"leaf_{number}": "float32[8]" for number in range(64)}, 100_000, 256, 6),
    "atari": (
        {"obs": FRAMES, "next_obs": FRAMES, "action": "int64", "reward": "float32", "done": "bool"},
        30_000,
        32,
        7,
    ),
    "images": ({"image": "uint8[3, 224, 224]", "mask": "uint8[224, 224]", "label": "int64"}, 8_000, 256, 12),
    "tokens": ({"hidden": "float16[768]"}, 1_000_000, 4096, 3),
}


def measure(name: str, folder: Path) -> Result:
    import torch

    fields, rows, batch, goal = WORKLOADS[name]
    store = filled(folder / "ours", fields, rows)
    peer = tensordict_of(store, folder / "tensordict")
    arrays = npy_files(store)
    tensors = [torch.from_numpy(np.load(store.path / f"{name}.npy", mmap_mode="c")) for name in arrays]

    def draw() -> tuple[np.ndarray, torch.Tensor]:
        index = random.integers(rows, size=batch)
        return index, torch.from_numpy(index)

    if not (store[index := draw()[1]] == peer[index]).all():
        raise RuntimeError("memmapdict and tensordict disagree")
    contenders = {
        OURS: lambda index: store[index[1]],
        "tensordict": lambda index: peer[index[1]],
        "np.take": lambda index: [array.take(index[0], axis=0) for array in arrays.values()],
        "index_select": lambda index: [tensor.index_select(0, index[1]) for tensor in tensors],
    }
    for start in range(0, rows, batch):  # every contender's pages are mapped before the clock starts
        index = np.arange(start, min(start + batch, rows))
        for read in contenders.values():
            read((index, torch.from_numpy(index)))
    if name == "images":
        outs = [np.empty_like(array[:batch]) for array in arrays.values()]

        def copy(index: Any) -> None:
            start = index[0][0] % (rows - batch)
            for out, array in zip(outs, arrays.values(), strict=True):
                out[...] = array[start : start + batch]

        contenders["contiguous copy"] = copy
    result = compare(contenders, draw, rounds=9).faster_than("tensordict", goal)
    best = min(result.seconds["np.take"], result.seconds["index_select"])
    result.targets.append(Target("speed over the best by hand", best / result.seconds[OURS], 1))
    if name == "images":
        result.faster_than("contiguous copy", 0.8)
    others = {library: reader(store, folder / library) for library, reader in CONTEXT.items()}
    os.sync()
    result.seconds |= compare(others, lambda: draw()[0], rounds=3).seconds
    return result


for _name in WORKLOADS:
    row("warm", _name)(functools.partial(measure, _name))


@row("writes", "scatter")
def scatter(folder: Path) -> Result:
    import torch

    import memmapdict as md

    rows = 1_000_000
    peer = tensordict_of(filled(folder / "ours", CONTROL, rows), folder / "tensordict")
    store = md.open(folder / "ours", "r+")
    batch = store[torch.arange(256)]
    store[...] = everything = store.read()  # both have every page dirty, as in steady use
    peer[:] = everything
    contenders = {
        OURS: lambda index: store.__setitem__(index, batch),
        "tensordict": lambda index: peer.__setitem__(index, batch),
    }
    return compare(contenders, lambda: torch.randint(rows, (256,)), rounds=9).faster_than("tensordict", 3)
