"""Random rows that are on the disk: a 6 GiB store, evicted from the page cache or four times a memory limit."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import memmapdict as md
from benchmarks.harness import OURS, Result, Target, compare, row
from benchmarks.workloads import CONTEXT, filled, random, tensordict_of

STORE_BYTES = 6 << 30
LIMIT_BYTES = STORE_BYTES // 4
PREAD = 'memmapdict, io="pread"'
#: The field, its row's bytes, the batch size, the target over tensordict, and the most bytes read per byte wanted.
WORKLOADS = {
    "1.5KB": ("float32[384]", 1536, 1024, 25, 4),
    "150KB": ("uint8[3, 224, 224]", 150_528, 64, 3, 1.2),
    "393KB": ("float32[128, 768]", 393_216, 32, 3, 1.2),
}


def evict(folder: Path) -> None:
    """Take every file under `folder` out of this process's mappings, and then out of the page cache."""
    madvise = ctypes.CDLL(None).madvise
    for line in Path("/proc/self/maps").read_text().splitlines():
        if str(folder.resolve()) in line:
            start, stop = (int(address, 16) for address in line.split()[0].split("-"))
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_read() -> int:
    lines = Path("/proc/self/io").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("read_bytes:"))


@contextlib.contextmanager
def memory_limit(limit: int) -> Iterator[None]:
    """Move this process into a memory cgroup of its own for a while. Needs root."""
    groups = {line.split(":")[1]: line.split(":", 2)[2] for line in Path("/proc/self/cgroup").read_text().splitlines()}
    old = "memory" in groups
    home = Path(f"/sys/fs/cgroup/memory{groups['memory']}" if old else f"/sys/fs/cgroup{groups['']}")
    group = (home if old else Path("/sys/fs/cgroup")) / f"memmapdict-bench-{os.getpid()}"
    group.mkdir()
    try:
        (group / ("memory.limit_in_bytes" if old else "memory.max")).write_text(str(limit))
        (group / "cgroup.procs").write_text(str(os.getpid()))
        yield
    finally:
        (home / "cgroup.procs").write_text(str(os.getpid()))
        group.rmdir()


class Meter:
    """Counts what each contender reads from the disk."""

    def __init__(self, wanted: int) -> None:
        self.wanted, self.read, self.calls = wanted, Counter[str](), Counter[str]()

    def wrap(self, contenders: dict[str, Callable[[Any], object]]) -> dict[str, Callable[[Any], object]]:
        def metered(name: str, index: Any) -> None:
            before = bytes_read()
            contenders[name](index)
            self.read[name] += bytes_read() - before
            self.calls[name] += 1

        return {name: functools.partial(metered, name) for name in contenders}

    def ratio(self, name: str) -> float:
        return self.read[name] / self.calls[name] / self.wanted


def measure(name: str, limited: bool, folder: Path) -> Result:
    import torch

    field, row_bytes, batch, goal, most_read = WORKLOADS[name]
    rows = STORE_BYTES // row_bytes
    store = filled(folder / "ours", {"data": field}, rows)
    peer = tensordict_of(store, folder / "tensordict")
    contenders: dict[str, Callable[[Any], object]] = {
        OURS: store.__getitem__,
        "tensordict": lambda index: peer[torch.from_numpy(index)],
    }
    meter = Meter(batch * row_bytes)

    def draw() -> np.ndarray:
        return random.integers(rows, size=batch)

    def fill_the_cache(contender: str) -> None:
        full = bytes_read() + LIMIT_BYTES
        while bytes_read() < full:
            contenders[contender](draw())

    evict(folder)
    if limited:
        with memory_limit(LIMIT_BYTES):
            result = compare(meter.wrap(contenders), draw, rounds=3, seconds=1, before=fill_the_cache)
    else:
        contenders[PREAD] = md.open(folder / "ours", io="pread").__getitem__
        result = compare(meter.wrap(contenders), draw, rounds=15, seconds=0, before=lambda _: evict(folder))
        for library, reader in CONTEXT.items():  # one at a time, to spare the disk's space
            (other := folder / library).mkdir()
            read = meter.wrap({library: reader(store, other / "data")})
            os.sync()
            result.seconds |= compare(read, draw, rounds=3, seconds=0, before=lambda _: evict(folder)).seconds
            del read
            shutil.rmtree(other)
    result.faster_than("tensordict", goal)
    result.targets.append(Target("bytes read per byte wanted", meter.ratio(OURS), most_read, at_most=True))
    others = (f"{contender} {meter.ratio(contender):.3g}" for contender in result.seconds if contender != OURS)
    result.notes["bytes read per byte wanted by the others"] = "; ".join(others)
    return result


for _name in WORKLOADS:
    row("cold", f"cold-{_name}")(functools.partial(measure, _name, False))
for _name in WORKLOADS:
    row("limited", f"limited-{_name}")(functools.partial(measure, _name, True))
