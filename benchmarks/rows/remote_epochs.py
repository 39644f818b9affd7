"""A shuffled epoch from a bucket, by `md.Loader` and by litdata: its first batch, all of it cold, and all cached."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import memmapdict as md
from benchmarks.bucket import Bucket, distant_bucket
from benchmarks.harness import OURS, Result, row
from benchmarks.workloads import filled, npy_files

#: The field, the rows, and the batch size.
WORKLOADS = {"1.5KB": ("float32[384]", 100_000, 256), "150KB": ("uint8[3, 224, 224]", 2_560, 64)}
GOALS = {"first batch": 5, "cold": 2.5, "cached": 2.5}
ROUNDS = 3
WORKERS = {"num_workers": len(os.sched_getaffinity(0)), "persistent_workers": True, "multiprocessing_context": "fork"}
#: Whether rows are kept as blocks of tokens, and the loader's options. A target is against the quickest at its measure.
LITDATA: dict[str, tuple[bool, dict[str, Any]]] = {
    "litdata": (False, {}),
    "litdata + workers": (False, WORKERS),
    "litdata tokens": (True, {}),
    "litdata tokens + workers": (True, WORKERS),
}


class Epoch(NamedTuple):
    first_batch: float
    seconds: float
    #: One for each row, in the order in which they came.
    checksums: np.ndarray


def checksums_of(rows: np.ndarray, whole: bool) -> np.ndarray:
    """Of all of each row's bytes, or of the first and the last eight, which takes no time to speak of."""
    words = rows.reshape(len(rows), -1).view(np.uint64)
    return words.sum(1) if whole else words[:, 0] + words[:, -1]


def timed(loader: Iterable[Any], data_of: Callable[[Any], Any], whole: bool) -> Epoch:
    times, checksums, start = [], [], time.perf_counter()
    for batch in loader:
        times.append(time.perf_counter() - start)
        checksums.append(checksums_of(data_of(batch).numpy(), whole))
    return Epoch(times[0], time.perf_counter() - start, np.concatenate(checksums))


def our_epochs(bucket: Bucket, url: str, batch: int) -> Callable[[bool, bool], Epoch]:
    loader: Iterable[Any] = ()

    def epoch(cold: bool, whole: bool) -> Epoch:
        nonlocal loader
        if cold:
            bucket.remove_caches()
            loader = md.Loader(bucket.open(url), batch, shuffle=True)
            bucket.forget()
        return timed(loader, lambda rows: rows["data"], whole)

    return epoch


def write_litdata(rows: np.ndarray, path: Path, tokens: bool) -> Path:
    """Bare arrays, uncompressed, in chunks of the size that its manual advises. `optimize` uses the same writer."""
    from litdata.streaming import Cache, TokensLoader

    path.mkdir()
    writer = Cache(str(path), chunk_bytes="64MB", item_loader=TokensLoader() if tokens else None)
    for number, item in enumerate(rows):
        writer[number] = item.ravel() if tokens else item
    writer.done()
    writer.merge()
    return path


@functools.cache
def litdata_loader(name: str, url: str, cache: Path, batch: int, width: int, **options: str) -> Iterable[Any]:
    import litdata

    # The server speaks plain HTTP, and litdata has no argument that passes this on to obstore.
    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    keys = {f"aws_{key}": options[key] for key in ("access_key_id", "secret_access_key")}
    storage_options = keys | {"endpoint_url": options["endpoint"], "region_name": options["region"]}
    tokens, loader_options = LITDATA[name]
    # Left to itself, it decodes large arrays one by one, which is several times slower.
    decoding = {"item_loader": litdata.TokensLoader(width)} if tokens else {"batch_decode": 256}
    dataset = litdata.StreamingDataset(url, str(cache), shuffle=True, storage_options=storage_options, **decoding)
    return litdata.StreamingDataLoader(dataset, batch_size=batch, **loader_options)


def litdata_epoch(loader: Callable[[], Iterable[Any]], cache: Path, cold: bool, whole: bool) -> Epoch:
    """The loader, its workers and its index are kept from one epoch to the next."""
    if cold:
        for chunk in cache.rglob("chunk-*"):
            chunk.unlink()
    return timed(loader(), lambda batch: batch, whole)


def apart(process: ProcessPoolExecutor, *call: Any) -> Any:
    return process.submit(*call).result()


def measure(workload: str, folder: Path) -> Result:
    field, rows, batch = WORKLOADS[workload]
    samples = defaultdict(list)
    with distant_bucket(folder) as bucket, contextlib.ExitStack() as processes:
        data = npy_files(filled(folder / "ours", {"data": field}, rows))["data"]
        contenders = {OURS: our_epochs(bucket, bucket.upload(folder / "ours"), batch)}
        urls = [bucket.upload(write_litdata(data, folder / f"chunks-{tokens}", tokens)) for tokens in (False, True)]
        for name, (tokens, _) in LITDATA.items():
            # Its workers would hang if they were forked from this process, which has used obstore.
            process = processes.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            loader = functools.partial(
                litdata_loader, name, urls[tokens], folder / name, batch, data[0].size, **bucket.options
            )
            contenders[name] = functools.partial(apart, process, litdata_epoch, loader, folder / name)
        for number in range(ROUNDS + 1):
            whole = not number  # the round that is not counted checks every byte
            expected = checksums_of(data, whole)
            for name, run in contenders.items():
                bucket.forget()
                cold = run(True, whole)
                bucket.charge(f"{name}, cold")
                cached = run(False, whole)
                bucket.charge(f"{name}, cached")
                for found in cold.checksums, cached.checksums:
                    if not np.array_equal(np.sort(found), np.sort(expected)) or np.array_equal(found, expected):
                        raise RuntimeError(f"{name} did not give each row once, shuffled")
                if bucket.turns[f"{name}, cold"][-1][1] < data.nbytes:
                    raise RuntimeError(f"{name} fetched less than all the rows, so its cache was not empty")
                if number:
                    for what, seconds in zip(GOALS, (cold.first_batch, cold.seconds, cached.seconds), strict=True):
                        samples[f"{name}, {what}"].append(seconds)
    names = [f"{name}, {what}" for what in GOALS for name in contenders]
    result = Result({name: statistics.median(samples[name]) for name in names}, notes=bucket.notes())
    for what, goal in GOALS.items():
        best = min((f"{name}, {what}" for name in LITDATA), key=result.seconds.__getitem__)
        result.faster_than(best, goal, ours=f"{OURS}, {what}")
    return result


for _name in WORKLOADS:
    row("remote", f"remote-epoch-{_name}")(functools.partial(measure, _name))
