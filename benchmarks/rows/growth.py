"""What each operation costs at ten times the rows, the leaves and the shards, and on a sparse terabyte."""

from __future__ import annotations

import functools
import gc
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import memmapdict as md
from benchmarks.harness import Result, Target, compare, disk_bytes, private_bytes, row
from benchmarks.workloads import CONTROL, filled, noise, random

Operations = dict[str, Callable[[Any], object]]
#: Reads draw from this many rows of either store, so that cache misses are the same in both.
HOT_ROWS = 10_000


def basics(opener: Callable[..., md.MemmapDict]) -> Operations:
    store = opener(mode="r+")
    key = next(iter(store.schema.fields))
    batch = store[[*range(256)]]
    hot = random.integers(len(store), size=HOT_ROWS)
    return {
        "open": lambda _: opener(),
        "slice": lambda _: store[10:-10:2],
        "one leaf": lambda _: store[key],
        "gather": lambda index: store[hot[index]],
        "scatter": lambda index: store.__setitem__(hot[index], batch),
    }


def of_store(path: Path, fields: dict[str, Any], rows: int) -> Operations:
    filled(path, fields, rows)
    operations = basics(functools.partial(md.open, path))
    writer = md.open(path, "r+", backend="numpy")
    one = writer.read(0)
    return operations | {"append": lambda _: writer.append(one)}


def of_rows(path: Path, rows: int) -> Operations:
    buffer = md.ReplayBuffer(path.with_suffix(".ring"), rows, CONTROL)
    operations = of_store(path, CONTROL, rows)
    for block in md.open(path).blocks():
        buffer.extend(block)
    return operations | {"replay sample": lambda _: buffer.sample(8)}


def of_leaves(path: Path, leaves: int) -> Operations:
    return of_store(path, {f"leaf_{number}": "float32[8]" for number in range(leaves)}, HOT_ROWS)


def of_shards(path: Path, shards: int) -> Operations:
    for number in range(shards):
        md.save(path / str(number), noise(md.Schema(CONTROL), 100), sync=False)
    operations = basics(functools.partial(md.concat, path))
    for start in range(0, HOT_ROWS - 255, 256):  # a shard is mapped once, and that cost has its own line
        operations["scatter"](np.arange(start, start + 256))
    every = np.arange(shards) * 100
    return operations | {"open and touch every shard": lambda _: md.concat(path)[every]}


def peak_bytes(operations: Operations) -> int:
    """The most that any of the operations allocates."""
    gc.collect()
    tracemalloc.start()
    for operation in operations.values():
        operation(random.integers(HOT_ROWS, size=256))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def measure(make: Callable[[Path, int], Operations], size: int, linear: set[str], folder: Path) -> Result:
    """The operations named in `linear` have ten times the work to do, and the others the same."""
    small, large = make(folder / "small", size), make(folder / "large", size * 10)
    result = Result({})
    for name in small:
        pair = {f"{name}, {size:,}": small[name], f"{name}, {size * 10:,}": large[name]}
        before, after = (found := compare(pair, lambda: random.integers(HOT_ROWS, size=256), 5).seconds).values()
        result.seconds |= found
        result.targets.append(
            Target(f"{name}: time at 10x", after / before, 15 if name in linear else 1.5, at_most=True)
        )
    result.notes["peak allocation"] = " and ".join(f"{peak_bytes(each) / 1024:,.0f} KiB" for each in (small, large))
    return result


row("growth", "row-count")(functools.partial(measure, of_rows, 500_000, set()))
row("growth", "leaf-count")(functools.partial(measure, of_leaves, 50, {"open", "gather", "scatter", "append"}))
row("growth", "shard-count")(functools.partial(measure, of_shards, 200, {"open", "open and touch every shard"}))


@row("growth", "terabyte")
def terabyte(folder: Path) -> Result:
    fields = {"hidden": "float16[128, 768]", "label": "int64"}
    rows = 10**12 // (128 * 768 * 2)
    index = random.integers(rows, size=32)
    batch = md.save(folder / "batch", noise(md.Schema(fields), 32)).read()
    before = private_bytes()
    store = md.create(folder / "store", fields, rows, sparse=True)
    operations: Operations = {
        "scatter 32 rows": lambda _: store.__setitem__(index, batch),
        "gather 32 rows": lambda _: store[index],
        "open": lambda _: md.open(folder / "store"),
        "slice": lambda _: store[10:-10:2],
    }
    result = compare(operations, rounds=3)
    if not (store[index] == batch).all():
        raise RuntimeError("the rows did not read back")
    result.notes["private memory gained"] = f"{(private_bytes() - before) / 2**20:.1f} MiB"
    result.notes["on disk"] = f"{disk_bytes(folder / 'store') / 2**20:.0f} MiB of {store.nbytes / 1e12:.1f} TB"
    return result
