"""Stores are read right through a cache that is too small or is emptied under them, and in few trips."""

import itertools
import threading

import numpy as np
import pytest
from support.tracer import at_line

import memmapdict as md
from memmapdict.remote import download
from memmapdict.remote.cache import cache_at

ROWS = 600
RNG = np.random.default_rng(0)
DATA = {
    "n": np.arange(1, ROWS + 1),
    "x": RNG.integers(1, 256, (ROWS, 5000), np.uint8),
    "a": [RNG.integers(1, 99, size) for size in RNG.integers(0, 600, ROWS)],
    "b": [RNG.integers(1, 99, size) for size in RNG.integers(1, 600, ROWS)],
}


@pytest.fixture
def url(web):
    md.save(web.folder / "store", DATA, backend="numpy")
    return f"{web.url}/store"


def check(batch, rows=None):
    rows = batch["n"] - 1 if rows is None else rows
    for key, column in DATA.items():
        assert len(batch[key]) == len(rows)
        assert all(np.array_equal(found, column[row]) for found, row in zip(batch[key], rows, strict=True))


def test_a_batch_may_be_larger_than_the_cache(url, tmp_path):
    store, rows = md.open(url, backend="numpy", cache=tmp_path, cache_size="1MiB"), RNG.permutation(ROWS)
    check(store[rows], rows)


def test_a_batch_takes_one_trip_and_one_more_for_all_values(web, url, tmp_path, monkeypatch):
    store, trips = md.concat([url, url], backend="numpy", cache=tmp_path), []
    get = download.Download.get
    monkeypatch.setattr(download.Download, "get", lambda self, runs: trips.append(runs) or get(self, runs))
    check(store[[5, ROWS + 500]], [5, 500])
    assert [len({run.file.remote.key for run in runs}) for runs in trips] == [4, 2]
    web.totals()
    check(store[[500, 5]], [500, 5])
    assert web.totals().requests == 0


def test_no_hole_is_read_wherever_an_eviction_comes(url, tmp_path):
    store = md.open(url, backend="numpy", cache=tmp_path).select("n", "a")
    for line in itertools.count():
        store[[7, 9]]
        place, batch = at_line(line, cache_at(tmp_path).clear, lambda: store[[7, 9]])
        assert batch["n"].tolist() == [8, 10]
        assert np.array_equal(batch["a"][1], DATA["a"][9])
        if place is None:
            break
    assert line > 20


def test_a_table_whose_files_were_evicted_maps_the_new_ones(url, tmp_path, monkeypatch):
    store = md.open(url, backend="numpy", cache=tmp_path)
    store[[7]]
    cache_at(tmp_path).clear()
    store[[7]]
    monkeypatch.delattr("memmapdict.remote.cache.Cache.copy")
    check(store[[7]], [7])


@pytest.mark.parametrize("options", [{}, {"block": 16}, {"bucket": "b"}, {"transform": dict, "prefetch": 1}])
def test_a_loader_fetches_ahead_of_its_batches(web, url, tmp_path, options, monkeypatch):
    store, late = md.open(url, backend="numpy", cache=tmp_path), []
    cache = cache_at(tmp_path)
    copy = cache.copy
    monkeypatch.setattr(cache, "copy", lambda wanted: late.append(wanted) or copy(wanted))
    web.totals()
    batches = list(md.Loader(store, 4, shuffle=True, seed=0, **options))
    assert sorted(n for batch in batches for n in batch["n"]) == DATA["n"].tolist()
    check(batches[-1])
    assert len(late) <= 8
    assert web.totals().requests < 200


def test_blocks_that_the_cache_can_keep_are_fetched_once_and_larger_ones_are_warned_of(web, url, tmp_path):
    store = md.open(url, backend="numpy", cache=tmp_path, cache_size="2MB").select("x")
    with pytest.warns(RuntimeWarning, match="Pass block=3 or less"):
        next(iter(md.Loader(store, 1, shuffle=True, block=4)))
    web.totals()
    assert sum(len(batch["x"]) for batch in md.Loader(store, 8, shuffle=True, seed=0, block=3)) == ROWS
    assert web.totals().sent < 2 * DATA["x"].nbytes


def test_leaving_a_loop_ends_a_fetch_that_has_stalled(web, url, tmp_path):
    store = md.open(
        url, backend="numpy", cache=tmp_path, cache_size="2MB", storage_options={"timeout": 5, "retries": 0}
    )
    before, stalled = set(threading.enumerate()), threading.Event()
    web.rule = lambda request: (stalled.set() or "stall") if request.range[0] > 250 * 5000 else None
    loop = iter(md.Loader(store.select("x")[::100], 1, prefetch=0))
    next(loop), next(loop)
    assert stalled.wait(30)
    loop.close()
    assert set(threading.enumerate()) <= before
