"""Many stores as one."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import memmapdict as md
from benchmarks.harness import OURS, Result, Target, compare, row
from benchmarks.workloads import CONTROL, noise

ROWS_EACH = 1000


def write_shards(folder: Path, count: int) -> None:
    for number in range(count):
        store = md.save(folder / f"ours_{number}", noise(md.Schema(CONTROL), ROWS_EACH), sync=False)
        store.read().memmap(folder / f"tensordict_{number}")


def lazy_stack(folder: Path, count: int) -> Any:
    import tensordict

    members = [tensordict.TensorDict.load_memmap(folder / f"tensordict_{number}") for number in range(count)]
    return tensordict.lazy_stack(members)


def gather(count: int, most_slowdown: float, folder: Path) -> Result:
    import torch

    write_shards(folder, count)
    stack, peer = md.stack(folder / "ours_"), lazy_stack(folder, count)
    single = md.save(folder / "single", stack)
    stack.read(), single.read()

    def draw() -> tuple[torch.Tensor, torch.Tensor]:
        return torch.randint(count, (256,)), torch.randint(ROWS_EACH, (256,))

    contenders = {
        OURS: stack.__getitem__,
        "memmapdict, one store": single.__getitem__,
        "tensordict": lambda index: peer[index].contiguous(),
    }
    result = compare(contenders, draw).faster_than("tensordict", 100)
    slowdown = result.seconds[OURS] / result.seconds["memmapdict, one store"]
    result.targets.append(Target("time over one store", slowdown, most_slowdown, at_most=True))
    return result


row("shards", "stack-64")(functools.partial(gather, 64, 2))
row("shards", "stack-1000")(functools.partial(gather, 1000, 3))


@row("shards", "open-1000")
def open_by_prefix(folder: Path) -> Result:
    write_shards(folder, 1000)
    contenders = {OURS: lambda _: md.stack(folder / "ours_"), "tensordict": lambda _: lazy_stack(folder, 1000)}
    return compare(contenders, rounds=5).faster_than("tensordict", 3)
