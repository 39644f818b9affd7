"""A store in a bucket is read by forked and spawned processes, which share a cache and may be killed."""

import multiprocessing
import os
import random
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from support.buckets import LENGTH, batch_of, numbers_in, open_through, save
from support.disk import finish, start

import memmapdict as md
from memmapdict.system import lock

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
#: Stalls would only make these tests slow.
FAULTS = (500, 503, 429, "reset", "cut", "expired")
MIB = 1 << 20


@pytest.fixture
def proxy(s3, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])  # for spawned workers
    with s3.proxy(process=True) as proxy:
        yield proxy


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_loaders_workers_read_through_a_storm(numbered, proxy, tmp_path, method):
    local, url = numbered
    multiprocessing.set_start_method(method, force=True)
    store = open_through(proxy, url, tmp_path, 2 * MIB)
    proxy.storm(0.1, FAULTS, in_a_row=2)
    options = {"shuffle": True, "seed": 0, "block": 5}
    loader = md.Loader(store, 50, workers=2, transform=dict, **options)
    assert numbers_in(*loader) == numbers_in(*md.Loader(local, 50, **options))
    assert proxy.totals().faults


@pytest.mark.parametrize(("method", "workers"), [("fork", 2), ("spawn", 1)])
def test_torchs_workers_read_through_a_storm(numbered, proxy, tmp_path, method, workers):
    store = open_through(proxy, numbered[1], tmp_path)
    assert numbers_in(store[[0]]) == [0]  # so that a fork inherits connections
    proxy.storm(0.3, FAULTS, in_a_row=2)
    order = np.random.default_rng(0).permutation(LENGTH)[:400]
    options = {"num_workers": workers, "multiprocessing_context": method, "collate_fn": dict, "timeout": 120}
    loader = torch.utils.data.DataLoader(store, None, sampler=order.reshape(8, 50), **options)
    assert numbers_in(*loader, store[[LENGTH - 1]]) == [*order, LENGTH - 1]
    assert proxy.totals().faults


def test_a_workers_error_reaches_the_loop(numbered, proxy, tmp_path):
    store = open_through(proxy, numbered[1], tmp_path, retries=1)
    proxy.storm(1, [503])
    with pytest.raises(ConnectionError, match=f"{numbered[1]}.*gave up after 2 tries"):
        list(md.Loader(store, 50, workers=1, transform=dict))


def test_a_forked_child_opens_and_refreshes(s3, proxy, tmp_path):
    local = save(tmp_path / "store", range(40))
    url = s3.upload(local.path)
    store = open_through(proxy, url, tmp_path / "cache")
    assert numbers_in(store[[3]]) == [3]
    local.extend(batch_of(range(40, 60)))
    local.flush()
    s3.upload(local.path, url)

    def reads():
        store.refresh()
        for each in (store, open_through(proxy, url, tmp_path / str(os.getpid()))):
            assert numbers_in(each.read()) == list(range(60))

    assert finish(start(reads)) == 0
    assert len(store) == 40
    reads()  # the child has not spoilt the parent's connections


def test_readers_that_share_a_small_cache_are_right_while_others_are_killed(numbered, proxy, tmp_path):
    store, chance = open_through(proxy, numbered[1], tmp_path, MIB), random.Random(0)
    store[[0]]  # it signs for each file, which a child would start a process for

    def reader(seed, pipe):
        draws = np.random.default_rng(seed)
        while True:
            first = draws.integers(LENGTH - 30)
            numbers = [*range(first, first + 30), *draws.integers(LENGTH, size=2)]
            assert numbers_in(store[numbers]) == numbers
            os.write(pipe, b".")

    def begin(seed):
        reports, pipe = os.pipe()
        pid = start(reader, seed, pipe)
        os.close(pipe)
        return pid, reports

    def kill(pid, reports):
        os.kill(pid, signal.SIGKILL)
        status = finish(pid)
        os.close(reports)
        return status

    readers, sizes = [begin(seed) for seed in range(3)], []
    try:
        for seed in range(3, 23):
            assert all(os.read(reports, 1000) for _, reports in readers), "a reader has failed"
            assert kill(*readers.pop(chance.randrange(1, 3))) == -signal.SIGKILL  # the first lives through it all
            readers.append(begin(seed))
            sizes.append(lock.run(f"{tmp_path}/memmapdict.lock", lambda: on_disk(tmp_path)))
    finally:
        statuses = [kill(*each) for each in readers]
    assert statuses == [-signal.SIGKILL] * 3
    assert MIB // 2 < max(sizes) <= MIB
    assert proxy.totals().sent > 5 * MIB
    assert numbers_in(store.read()) == list(range(LENGTH))


def on_disk(folder):
    return sum(path.lstat().st_blocks * 512 for path in [folder, *folder.rglob("*")])
