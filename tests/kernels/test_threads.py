"""Copies on many threads, from many threads, and after a fork."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from support.kernels import both, byte_table, in_child

from memmapdict import system
from memmapdict.kernels import _native, threads


@pytest.fixture(autouse=True)
def four_threads(monkeypatch):
    monkeypatch.setattr(threads._policy, "chosen", 4)


def make_table(kernels, sizes, lengths):
    rng = np.random.default_rng(0)
    leaves = [rng.integers(0, 256, (sum(lengths), size), np.uint8) for size in sizes]
    table = byte_table(kernels, sizes, lengths, 0)
    for number, end in enumerate(np.cumsum(lengths)):
        table.attach(number, [leaf[end - lengths[number] : end] for leaf in leaves], [])
    return table, leaves


def gathers_rightly(table, leaves, count=500, seed=0):
    rows = np.random.default_rng(seed).integers(0, len(leaves[0]), count)
    outs = [np.zeros((count, leaf.shape[1]), np.uint8) for leaf in leaves]
    table.gather(rows, outs)
    return all(np.array_equal(out, leaf[rows]) for out, leaf in zip(outs, leaves, strict=True))


def workers():
    found = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # some other thread, which has just ended
            if (task / "comm").read_text() == "memmapdict\n":
                found.append(task)
    return found


@contextlib.contextmanager
def meanwhile(action):
    done = threading.Event()

    def repeat():
        while not done.is_set():
            action()

    with ThreadPoolExecutor(1) as other:
        future = other.submit(repeat)
        try:
            yield
        finally:
            done.set()
        future.result()


SHAPES = [([3, 70_001, 0, 8], 40), ([1, 4, 68], 20_000), ([600, 2], 3000), ([32] * 64, 700)]


@pytest.mark.parametrize(("sizes", "count"), SHAPES)
@pytest.mark.parametrize("lengths", [[30], [7, 0, 23]])
def test_large_batches_keep_the_last_of_repeated_rows(sizes, count, lengths):
    table, leaves = make_table(_native, sizes, lengths)
    rng = np.random.default_rng(1)
    for seed in range(3):
        rows = rng.integers(-30, 30, count)
        values = [rng.integers(0, 256, (count, size), np.uint8) for size in sizes]
        last = {row % 30: i for i, row in enumerate(rows.tolist())}
        table.scatter(rows, values)
        for leaf, value in zip(leaves, values, strict=True):
            assert np.array_equal(leaf[list(last)], value[list(last.values())])
        assert gathers_rightly(table, leaves, count, seed)


@both
def test_rows_that_share_their_memory_are_written_in_order(kernels):
    row = np.zeros(50_000, np.uint8)
    table = byte_table(kernels, [len(row)], [200], 0)
    table.attach(0, [np.lib.stride_tricks.as_strided(row, (200, len(row)), (0, 1))], [])
    table.scatter(np.arange(200), [np.arange(200, dtype=np.uint8).repeat(len(row))])
    assert (row == 199).all()


@both
def test_many_threads_use_one_table(kernels):
    table, leaves = make_table(kernels, [3000, 5], [100, 200])
    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(lambda seed: gathers_rightly(table, leaves, seed=seed), range(60)))


@both
def test_rows_that_change_during_the_call_never_lead_out_of_the_leaf(kernels):
    leaf = np.full((100, 40), 7, np.uint8)
    table = byte_table(kernels, [40], [100], 0)
    table.attach(0, [leaf], [])
    rows, out = np.zeros(20_000, np.int64), np.zeros((20_000, 40), np.uint8)

    def spoil():
        rows[-600:] = 2**50
        rows[:] = 99

    with meanwhile(spoil):
        for _ in range(30):
            with contextlib.suppress(IndexError):
                table.gather(rows, [out])
                table.scatter(rows, [out])
    assert (leaf == 7).all()


def test_a_child_forked_during_a_copy_has_workers_of_its_own():
    table, leaves = make_table(_native, [3000], [300])
    with meanwhile(lambda: gathers_rightly(table, leaves)):
        for _ in range(4):
            assert in_child(lambda: not workers() and gathers_rightly(table, leaves) and len(workers()) == 3)


def test_a_forked_child_keeps_to_one_thread_by_default():
    table, leaves = make_table(_native, [3000], [300])
    threads.set_threads(None)
    assert in_child(lambda: threads.get_threads() == 1 and gathers_rightly(table, leaves) and not workers())


def test_workers_leave_signals_to_python():
    assert gathers_rightly(*make_table(_native, [3000], [300]))
    statuses = [(task / "status").read_text() for task in workers()]
    masks = [int(status.split("SigBlk:")[1].split()[0], 16) for status in statuses]
    assert len(masks) >= 3
    assert all(mask >> (number - 1) & 1 for mask in masks for number in (signal.SIGINT, signal.SIGTERM))


class Reporter(torch.utils.data.IterableDataset):
    def __iter__(self):
        threads._policy.forked = False  # as in a spawned worker, which would take seconds to start
        yield threads.get_threads()


def test_a_dataloader_worker_keeps_to_one_thread_by_default():
    threads.set_threads(None)
    assert list(torch.utils.data.DataLoader(Reporter(), None, num_workers=1, multiprocessing_context="fork")) == [1]


@both
def test_the_number_of_threads_is_set_or_follows_the_affinity(kernels):
    kernels.set_threads(3)
    for bad, error in [(0, ValueError), (-1, ValueError), (10**6, ValueError), (2.0, TypeError)]:
        with pytest.raises(error):
            kernels.set_threads(bad)
    assert kernels.get_threads() == 3
    kernels.set_threads(None)
    cpus = os.sched_getaffinity(0)
    assert kernels.get_threads() == max(1, int(min(len(cpus), 8, system.cpu_quota())))
    os.sched_setaffinity(0, {min(cpus)})
    try:
        assert kernels.get_threads() == 1
    finally:
        os.sched_setaffinity(0, cpus)


@pytest.mark.parametrize(("text", "answer"), [("5", "5"), ("many", "ValueError: MEMMAPDICT_THREADS must be")])
def test_the_environment_sets_the_first_number(text, answer):
    command = [sys.executable, "-c", "from memmapdict import kernels; print(kernels.get_threads())"]
    done = subprocess.run(command, env={**os.environ, "MEMMAPDICT_THREADS": text}, capture_output=True, text=True)
    assert (done.stdout + done.stderr).splitlines()[-1].startswith(answer)


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000\n", "a/cpu.max": "250000 100000\n"}, 2.5),
        ("0::/seen/from/the/host", {"cpu.max": "50000 100000\n"}, 0.5),
        ("2:cpu,cpuacct:/a\n0::/", {"cpu/a/cpu.cfs_quota_us": "300\n", "cpu/a/cpu.cfs_period_us": "100\n"}, 3),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, math.inf),
        ("4:memory:/a", {}, math.inf),
    ],
)
def test_the_tightest_cpu_quota_counts(tmp_path, membership, files, quota):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert system.cpu_quota(tmp_path / "membership", tmp_path) == quota
