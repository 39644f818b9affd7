"""Many writers at once, stale writers, signal handlers, and the flush at exit."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from support.disk import finish, load, lock_is_free, make, numbers_in, row, rows, start, without_syncs

import memmapdict as md
from memmapdict.engine.plan import Plan
from memmapdict.system import lock


@pytest.fixture
def path(tmp_path):
    with without_syncs():
        yield tmp_path / "store"


def write_some(store, first):
    for number in range(first, first + 200, 10):
        store.extend(rows(range(number, number + 5)))
        for single in range(number + 5, number + 10):
            store.append(row(single))
        if number % 70 == 0:
            store.flush()


def check_all_there(path, writers):
    numbers = numbers_in(load(path))
    for first in range(0, 200 * writers, 200):
        assert [number for number in numbers if first <= number < first + 200] == list(range(first, first + 200))
    assert len(numbers) == 200 * writers


def test_processes_append_while_a_reader_refreshes_and_verifies(path):
    inherited, reader, seen = make(path), load(path), []
    pids = [start(lambda n: write_some(load(path, "r+") if n % 2 else inherited, 200 * n), n) for n in range(4)]
    while pids:
        numbers = numbers_in(reader.refresh())
        assert numbers[: len(seen)] == seen
        seen = numbers
        md.verify(path)
        pid, status = os.waitpid(pids[0], os.WNOHANG)
        assert status == 0
        pids = pids[1:] if pid else pids
    check_all_there(path, 4)


def test_threads_append_and_refresh_through_one_handle(path):
    store, interval = make(path), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            jobs = [pool.submit(write_some, store if n else load(path, "r+"), 200 * n) for n in range(3)]
            length = 0
            while not all(job.done() for job in jobs):
                before, length = length, len(store.refresh())
                assert before <= length
                numbers_in(store[max(length - 20, 0) : length])
            for job in jobs:
                job.result()
    finally:
        sys.setswitchinterval(interval)
    check_all_there(path, 3)


def test_makers_of_one_path_take_turns(path):
    def save(number):
        for _ in range(5):
            try:
                md.save(path, {"a": np.full(9, number), "b": np.full(9, number)}, overwrite=True, backend="numpy")
            except md.FormatError as error:  # replaced again before it could be opened
                assert str(path) in str(error)

    assert [finish(pid) for pid in [start(save, number) for number in range(3)]] == [0] * 3
    assert len({*load(path)["a"], *load(path)["b"]}) == 1
    assert os.listdir(path.parent) == ["store"]


WRITES = {
    "append": lambda store: store.append(row(9)),
    "flush": lambda store: store.flush(),
    "overwrite": lambda store: store.set_at_("id", 5, 0),
    "add": lambda store: store.__setitem__("other", 1),
    "drop": lambda store: store.__delitem__("text"),
    "attrs": lambda store: store.attrs.update(a=1),
    "seal": lambda store: store.seal(),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_writer_that_missed_a_change_raises(path, name):
    stale = make(path, 3)
    stale.set_at_("id", 1, 0)
    load(path, "r+")["new"] = 7
    with pytest.raises(md.SchemaError, match=r"Call refresh\(\)"):
        WRITES[name](stale)
    assert stale.refresh()["new"].tolist() == [7] * 3
    del stale["new"]
    stale.set_at_("id", 1, 0)
    make(path, 2, overwrite=True)
    with pytest.raises(md.FormatError, match="was replaced"):
        WRITES[name](stale)
    assert stale[[2]]["id"] == 3
    assert numbers_in(load(path)) == [0, 1]


def test_a_stale_handle_closes_and_its_pickle_raises(path):
    stale = make(path, 3)
    stale.append(row(3))
    load(path, "r+")["new"] = 7
    sent = pickle.dumps(stale)
    stale.close()
    assert len(np.load(path / "id.npy")) == 4
    shutil.rmtree(path)
    make(path, 9)
    with pytest.raises(md.FormatError, match="was replaced"):
        pickle.loads(sent)


def test_a_new_leaf_must_cover_rows_that_others_added(path):
    stale = make(path, 3)
    load(path, "r+").append(row(3))
    with pytest.raises(md.SchemaError, match="4 rows by now"):
        stale["new"] = np.arange(3)


def test_writers_keep_each_others_attrs(path):
    one, other = make(path), load(path, "r+")
    one.attrs["a"], other.attrs["b"] = 1, 2
    one.append(row(0))
    one.flush()
    assert load(path).attrs == {"a": 1, "b": 2}


def signalled_append(store, handler):
    def scatter(*arguments, real=Plan.scatter_slots):
        signal.raise_signal(signal.SIGUSR1)
        real(*arguments)

    previous = signal.signal(signal.SIGUSR1, lambda *_: handler())
    try:
        with mock.patch.object(Plan, "scatter_slots", scatter):
            store.append(row(3))
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_a_signal_handler_may_flush_in_the_middle_of_an_append(path):
    store = make(path, 3)
    os.symlink(path, path.parent / "link")
    signalled_append(store, load(path.parent / "link", "r+").flush)
    assert numbers_in(load(path)) == [0, 1, 2, 3]


def test_a_signal_handler_may_not_append_in_the_middle_of_an_append(path):
    store = make(path, 3)
    with pytest.raises(RuntimeError, match="signal handler"):
        signalled_append(store, lambda: store.append(row(8)))
    store.append(row(3))
    assert numbers_in(load(path)) == [0, 1, 2, 3]


def test_a_child_forked_under_the_lock_does_not_keep_the_lock(path):
    make(path)
    report, ready = os.pipe()
    wait, release = os.pipe()

    def child():
        os.write(ready, b"!")
        os.read(wait, 1)

    def parent():
        holding = threading.Event()
        hold = lambda: (holding.set(), threading.Event().wait())  # noqa: E731
        threading.Thread(target=lock.run, args=(f"{path}/lock", hold)).start()
        holding.wait()
        start(child)

    assert finish(start(parent)) == 0
    os.read(report, 1)
    free = lock_is_free(path)
    os.write(release, b"!")
    for fd in (report, ready, wait, release):
        os.close(fd)
    assert free


EXITS = """
import multiprocessing, shutil, sys
import memmapdict as md

def write(name):
    md.create(name, {"x": "int64"}, backend="numpy").extend({"x": [1, 2, 3]})

if __name__ == "__main__":
    write("main")
    write("removed")
    shutil.rmtree("removed")
    for method in ("fork", "spawn"):
        child = multiprocessing.get_context(method).Process(target=write, args=(method,))
        child.start()
        child.join()
    assert not {"torch", "tensordict"} & set(sys.modules)
    raise SystemExit(3)
"""


def test_a_normal_exit_flushes_in_children_too(tmp_path):
    (tmp_path / "script.py").write_text(EXITS)
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (3, "")
    for name in ("main", "fork", "spawn"):
        assert np.load(tmp_path / name / "x.npy").tolist() == [1, 2, 3]
        assert md.Schema.from_yaml(tmp_path / name / "schema.yaml").batch_size == (3,)
