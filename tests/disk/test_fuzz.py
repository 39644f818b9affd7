"""A short, seeded run of the fuzz targets for a store's own files."""

import itertools
import random
from pathlib import Path

import pytest


@pytest.mark.parametrize("name", ["schema", "state", "header", "checksums", "store"])
def test_only_our_two_errors_come_out(monkeypatch, name):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from fuzz import running, stores

    seeds = stores.seeds(name)
    assert seeds
    for seed in seeds:
        stores.TARGETS[name](seed)
    for data in itertools.islice(running.mutations(seeds, random.Random(0)), 200):
        running.attempt(stores.TARGETS[name], data)


@pytest.mark.parametrize(
    "name",
    [
        "heap",
        "dictionary",
        *(f"{codec}_{via}" for codec in ("zstd", "raw", "jpeg", "png") for via in ("row", "decoder")),
    ],
)
def test_compressed_rows_are_right_or_refused(monkeypatch, name):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from fuzz import compressed, running

    seeds = compressed.seeds(name)
    for data in itertools.islice(
        running.mutations(seeds, random.Random(0)), len(seeds) + (200 if "decoder" in name else 8)
    ):
        compressed.TARGETS[name](data)
