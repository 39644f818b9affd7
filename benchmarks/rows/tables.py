"""Tables into stores, `map`, `zip` and buckets, beside Hugging Face's datasets."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import memmapdict as md
from benchmarks.harness import OURS, Result, Target, compare, row

ROWS = 20_000
LOOP, FLUSHED = "a loop of extend", "that loop, flushed"


def dataset(lists: bool) -> Any:
    import datasets

    datasets.disable_progress_bars()
    rng = np.random.default_rng(0)
    data = {"label": rng.integers(10, size=ROWS, dtype=np.int8), "x": rng.random((ROWS, 64), np.float32)}
    features = {"label": datasets.Value("int8"), "x": datasets.List(datasets.Value("float32"), 64)}
    if lists:
        data["tokens"] = [rng.integers(50_000, size=size, dtype=np.int32) for size in rng.integers(20, 200, ROWS)]
        features["tokens"] = datasets.List(datasets.Value("int32"))
    return datasets.Dataset.from_dict(data, datasets.Features(features))


def new_paths(folder: Path) -> Callable[[], Path]:
    numbers = itertools.count()
    return lambda: folder / str(next(numbers))


def building(folder: Path, source: Any) -> Result:
    built = md.build(folder / "built", source)

    def loop(path: Path) -> md.MemmapDict:
        store = md.create(path, built.schema, 0)
        for batch in source.with_format("numpy").iter(1000):
            store.extend(batch)
        return store

    looped = loop(folder / "looped")
    if not (built.read(pad=0) == looped.read(pad=0)).all():
        raise RuntimeError("build gives other rows than the loop")
    contenders = {OURS: lambda path: md.build(path, source), LOOP: loop, FLUSHED: lambda path: loop(path).flush()}
    return compare(contenders, new_paths(folder), rounds=15, seconds=0).faster_than(LOOP, 1)


@row("tables", "hf-build")
def hf_build(folder: Path) -> Result:
    """20,000 rows of int8 and float32[64]."""
    return building(folder, dataset(lists=False))


@row("tables", "hf-build-lists")
def hf_build_lists(folder: Path) -> Result:
    """The same rows, each with 20 to 200 int32 too."""
    return building(folder, dataset(lists=True))


@row("tables", "map")
def mapping(folder: Path) -> Result:
    """64 floats to 16 in each of those rows, 1,000 at a time, written to disk."""
    source = dataset(lists=False).select_columns("x").with_format("numpy")
    store = md.save(folder / "store", {"x": source["x"][:]}, backend="numpy")

    def pooled(batch: Any) -> dict[str, np.ndarray]:
        return {"pooled": batch["x"][:, ::4] + batch["x"][:, 1::4]}

    def theirs(path: Path) -> None:
        source.map(pooled, batched=True, remove_columns="x", cache_file_name=f"{path}.arrow", new_fingerprint=path.name)

    result = compare({OURS: lambda path: store.map(pooled, path), "datasets": theirs}, new_paths(folder), 15, 0)
    result.notes["speed over datasets"] = f"{result.seconds['datasets'] / result.seconds[OURS]:.3g}"
    return result


@row("tables", "zip")
def zipping(folder: Path) -> Result:
    """256 random rows of 1M with four small leaves, which lie in two stores or in one."""
    rng = np.random.default_rng(0)
    whole = md.save(folder / "whole", {key: rng.random((1_000_000, 8), np.float32) for key in "abcd"})
    both = md.zip(*(md.save(folder / keys, whole.select(*keys)) for keys in ("ab", "cd")))
    return compare({OURS: both.__getitem__, "one store": whole.__getitem__}, lambda: rng.integers(len(whole), size=256))


@row("tables", "buckets")
def buckets(folder: Path) -> Result:
    """A shuffled, padded epoch of 20,000 rows of 1 to 500 tokens, 32 rows or 8,192 tokens at a time."""
    rng = np.random.default_rng(0)
    rows = [rng.integers(1, 50_000, size, np.int32) for size in rng.integers(1, 501, ROWS)]
    store = md.save(folder / "store", {"tokens": rows})
    loaders = {
        OURS: md.Loader(store, 32, shuffle=True, pad=0, bucket="tokens"),
        "max_tokens": md.Loader(store, None, shuffle=True, pad=0, bucket="tokens", max_tokens=8192),
        "no buckets": md.Loader(store, 32, shuffle=True, pad=0),
    }
    result = compare({name: lambda _, own=own: sum(1 for _ in own) for name, own in loaders.items()}, rounds=5)
    shares = {}
    for name, loader in loaders.items():
        padding, tokens = np.sum([((batch["tokens"] == 0).sum(), batch["tokens"].numel()) for batch in loader], 0)
        shares[name] = 100 * padding / tokens
    result.targets.append(Target("% of padding", shares[OURS], 5, at_most=True))
    result.targets.append(Target("% with max_tokens", shares["max_tokens"], 5, at_most=True))
    result.notes["% with no buckets"] = f"{shares['no buckets']:.3g}"
    return result
