"""A store in a bucket: cold batches beside Lance, cached ones beside a local store, and what opening it costs."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import memmapdict as md
from benchmarks.bucket import Bucket, distant_bucket
from benchmarks.harness import OURS, Result, Target, compare, row
from benchmarks.rows.growth import peak_bytes
from benchmarks.workloads import CONTROL, filled, npy_files, random, write_lance

#: The fields, the rows, the batch size, and the target over Lance.
WORKLOADS: dict[str, tuple[dict[str, Any], int, int, float]] = {
    "1.5KB": ({"data": "float32[384]"}, 200_000, 256, 1.5),
    "control": (CONTROL, 1_000_000, 256, 1.5),
    "150KB": ({"data": "uint8[3, 224, 224]"}, 4_000, 64, 0.9),
}
#: What grows, the fields and rows of the small and the large store, and the most that opening may cost more.
GROWTH: dict[str, tuple[list[tuple[dict[str, Any], int]], float]] = {
    "rows": ([(CONTROL, 200_000), (CONTROL, 2_000_000)], 1.5),
    "leaves": ([({f"leaf_{n}": "float32[8]" for n in range(leaves)}, 100) for leaves in (50, 500)], 15),
}
PACKED, LOCAL = "Lance, packed", "a local store"


def lance_take(bucket: Bucket, url: str, **options: Any) -> Callable[[], Callable[[np.ndarray], Any]]:
    """With the most requests in flight that its performance guide names, and its rate limiter out of the way."""
    import lance

    os.environ["LANCE_IO_THREADS"] = "256"
    limiter = {f"lance_aimd_{name}": "100000" for name in ("initial_rate", "max_rate", "burst_capacity")}
    dataset = lance.dataset(url, storage_options=bucket.options | limiter | {"allow_http": "true"}, **options)
    return lambda: dataset.take  # it caches no rows, so every turn can have the same one


def check(name: str, batch: Any, store: md.MemmapDict, index: np.ndarray) -> None:
    """`batch`, a TensorDict or an Arrow table, must have those rows of the local store's files."""
    if hasattr(batch, "columns"):
        leaves = [column.combine_chunks().flatten().to_numpy(False) for column in batch.flatten().columns]
    else:
        leaves = [batch[key].numpy().ravel() for key in store.schema.fields]
    for leaf, array in zip(leaves, npy_files(store).values(), strict=True):
        if not np.array_equal(leaf, array[index].ravel()):
            raise RuntimeError(f"{name} gave the wrong rows")


def compare_counted(
    bucket: Bucket,
    contenders: Mapping[str, Callable[[], Callable[[Any], Any]]],
    argument: Callable[[], Any],
    check: Callable[[str, Any, Any], None],
    rounds: int,
) -> Result:
    """A turn is one call of what the contender makes for it. Making, counting and checking are not timed."""
    made: dict[str, Callable[[Any], Any]] = {}
    done: list[tuple[str, Any, Any]] = []

    def call(name: str, given: Any) -> None:
        done.append((name, made[name](given), given))

    def settle() -> None:
        if done:
            bucket.charge(done[0][0])
            check(*done.pop())
        made.clear()
        bucket.remove_caches()

    def prepare(name: str) -> None:
        settle()
        made[name] = contenders[name]()
        bucket.forget()

    result = compare({name: functools.partial(call, name) for name in contenders}, argument, rounds, 0, prepare)
    settle()
    return result


def cold_batch(name: str, folder: Path) -> Result:
    fields, rows, batch, goal = WORKLOADS[name]
    with distant_bucket(folder) as bucket:
        local = filled(folder / "ours", fields, rows)
        ours = bucket.upload(folder / "ours")
        write_lance(local, folder / "lance")
        url = bucket.upload(folder / "lance")
        peers = {"Lance": lance_take(bucket, url), "Lance, 256 KiB blocks": lance_take(bucket, url, block_size=1 << 18)}
        contenders = {OURS: lambda: bucket.open(ours).__getitem__, **peers}
        if len(local.schema.fields) > 1:
            write_lance(local, folder / "packed", packed=True)
            contenders[PACKED] = lance_take(bucket, bucket.upload(folder / "packed"))
        result = compare_counted(
            bucket,
            contenders,
            lambda: random.integers(rows, size=batch),
            lambda name, found, index: check(name, found, local, index),
            rounds=15,
        )
    result.faster_than(min(peers, key=result.seconds.__getitem__), goal)
    if PACKED in contenders:
        result.notes[f"speed over {PACKED}"] = f"{result.seconds[PACKED] / result.seconds[OURS]:.3g}"
    result.notes |= bucket.notes()
    result.notes["KB wanted"] = f"{local.nbytes / rows * batch / 1e3:,.0f}"
    return result


for _name in WORKLOADS:
    row("remote", f"remote-{_name}")(functools.partial(cold_batch, _name))


@row("remote", "remote-cached")
def cached_batch(folder: Path) -> Result:
    result = Result({})
    with distant_bucket(folder) as bucket:
        for name, (fields, rows, batch, _) in WORKLOADS.items():
            local = filled(folder / name, fields, rows)
            store = bucket.open(bucket.upload(folder / name))
            for block in store.blocks():
                block.read()
            os.sync()
            bucket.forget()
            draw = functools.partial(random.integers, rows, size=batch)
            contenders = {f"{OURS}, {name}": store.__getitem__, f"{LOCAL}, {name}": local.__getitem__}
            result.seconds |= compare(contenders, draw, rounds=15).seconds
            for contender, read in contenders.items():
                check(contender, read(index := draw()), local, index)
            bucket.charge(name)
            result.faster_than(f"{LOCAL}, {name}", 0.87, ours=f"{OURS}, {name}")
    requests, sent = map(sum, zip(*map(bucket.median, WORKLOADS), strict=True))
    result.targets.append(Target("requests in all", requests, 0, at_most=True))
    result.notes["KB fetched"] = f"{sent / 1e3:,.0f}"
    return result


@row("remote", "remote-open")
def opening(folder: Path) -> Result:
    result, stores, peaks = Result({}), {}, {}

    def check_store(name: str, store: md.MemmapDict, _: None) -> None:
        check(name, store[[-1]], stores[name], np.array([-1]))

    with distant_bucket(folder) as bucket:

        def opener(path: Path) -> Callable[[], Callable[[Any], md.MemmapDict]]:
            url = bucket.upload(path)
            return lambda: lambda _: bucket.open(url)

        for what, (sizes, most) in GROWTH.items():
            pair = {}
            for fields, rows in sizes:
                name = f"{rows if what == 'rows' else len(fields):,} {what}"
                stores[name] = filled(folder / name, fields, rows)
                pair[name] = opener(folder / name)
            result.seconds |= compare_counted(bucket, pair, lambda: None, check_store, rounds=5).seconds
            small, large = ((result.seconds[name], *bucket.median(name)) for name in pair)
            for cost, before, after in zip(("time", "requests", "bytes"), small, large, strict=True):
                result.targets.append(Target(f"{cost} at 10x the {what}", after / before, most, at_most=True))
            peaks |= {name: peak_bytes({name: make()}) for name, make in pair.items()}
    result.notes |= bucket.notes()
    result.notes["peak allocation, KiB"] = "; ".join(f"{name} {peak / 1024:,.0f}" for name, peak in peaks.items())
    return result
