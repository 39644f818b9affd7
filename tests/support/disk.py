"""Stores whose rows can be checked by their number, and ways to stop the processes that write them."""

import contextlib
import os
import random
import shutil
import signal
import struct
import time
import traceback
import warnings
from pathlib import Path
from unittest import mock

import numpy as np

import memmapdict as md
from memmapdict import kernels, system
from memmapdict.disk import state
from memmapdict.disk.store import Store
from memmapdict.engine.plan import Plan
from memmapdict.kernels import appender
from memmapdict.system.platforms import current

FIELDS = {"id": "int64", "obs": {"wide": "int32[300]", "odd": "bool"}, "boxes": "float32[null, 2]", "text": "str"}
STOPPED = 77


def row(number):
    """No part of it is zero or empty, so a part that was never written shows."""
    return {
        "id": number + 1,
        "obs": {"wide": np.full(300, number + 1, np.int32), "odd": True},
        "boxes": np.full((number % 3 + 1, 2), number % 1000 + 1, np.float32),
        "text": f"é{number}",
    }


def rows(numbers):
    ids = np.array(numbers, np.int64) + 1
    return {
        "id": ids,
        "obs": {"wide": np.repeat(ids[:, None], 300, 1).astype(np.int32), "odd": np.ones(len(ids), bool)},
        "boxes": [np.full((number % 3 + 1, 2), number % 1000 + 1, np.float32) for number in numbers],
        "text": [f"é{number}" for number in numbers],
    }


def load(path, mode="r"):
    return md.open(path, mode, backend="numpy")


def make(path, length=0, **options):
    """A flushed store with rows 0 to `length`, open for writing."""
    store = md.create(path, FIELDS, backend="numpy", **options)
    if length:
        store.extend(rows(range(length)))
    store.flush()
    return store


def plain(batch):
    if isinstance(batch, dict):
        return {name: plain(value) for name, value in batch.items()}
    if isinstance(batch, list):
        return [plain(item) for item in batch]
    return (batch.dtype.name, batch.shape, batch.tobytes()) if isinstance(batch, np.ndarray) else batch


def numbers_in(store):
    """The numbers of the rows, each of which must be whole."""
    batch = store.read()
    numbers = (batch["id"] - 1).tolist()
    assert plain(batch) == plain(rows(numbers)), "a row is torn"
    return numbers


def picture(path):
    """All that a user can see of a store, or None if there is none."""
    if not os.path.exists(f"{path}/schema.yaml"):
        return None
    store = load(path)
    return plain(store.read()), dict(store.attrs), bool(state.read(str(path)).sealed)


def contents(path):
    """Every name under a directory, with each file's bytes and modification time."""
    return {
        str(found.relative_to(path)): (found.read_bytes(), found.stat().st_mtime_ns) if found.is_file() else None
        for found in Path(path).rglob("*")
    }


def patch_file(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def flip(path, offset, bit=0):
    patch_file(path, offset, bytes([Path(path).read_bytes()[offset] ^ 1 << bit]))


def lock_is_free(path):
    import fcntl  # the rest of this file serves on Windows too

    with open(f"{path}/lock", "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def another_boot():
    return mock.patch.object(system, "boot_id", lambda: b"another boot id.")


def replica(source, target):
    """A copy of a store that nobody is writing, which passes for the original: its unflushed rows are not in doubt."""
    shutil.copytree(source, target)
    with open(target / "state", "r+b") as file:
        file.seek(8 * state.BOOT)
        file.write(state.boot_mark(os.fstat(file.fileno()).st_ino))
    return target


def without_syncs():
    """For tests of kills, which lose nothing that a sync would have saved."""
    return mock.patch.object(os, "fsync", lambda fd: None)


def start(work, *arguments):
    """Run `work` in a forked child that leaves without any clearing up. A hang ends it."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of forking beside pytest's threads
        pid = os.fork()
    if pid:
        return pid
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(120)
        work(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def finish(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@contextlib.contextmanager
def appending_in_python():
    """Store the counters of new rows through `appender.store`, where a test can watch or stop each."""

    def fresh(store, real=Store.appender):
        with mock.patch.object(kernels, "Appender", appender.Appender), mock.patch.object(store, "_appender", None):
            return real(store)

    with mock.patch.object(Store, "appender", fresh), mock.patch.object(Store, "ready_appender", fresh):
        yield


@contextlib.contextmanager
def stepping(step):
    """Call `step` before everything that changes the disk, and in the middle of each write of several pages."""

    def wrap(function):
        def wrapped(*arguments, **options):
            step()
            return function(*arguments, **options)

        return wrapped

    def pwrite(fd, data, offset, real=current.write_some):
        step()
        return real(fd, data[: max(len(data) * 2 // 3, 1 << 17)], offset)

    def opening(path, flags, *arguments, real=os.open, **options):
        if flags & os.O_CREAT:
            step()
        return real(path, flags, *arguments, **options)

    calls = [(os, name) for name in ("ftruncate", "replace", "link", "unlink", "mkdir", "rmdir")]
    calls += [(system, "allocate"), (system.FileSystem, "exchange"), (state.State, "store"), (Plan, "scatter_slots")]
    with appending_in_python(), contextlib.ExitStack() as stack:
        for owner, name in [*calls, (appender, "store")]:
            stack.enter_context(mock.patch.object(owner, name, wrap(getattr(owner, name))))
        stack.enter_context(mock.patch.object(current, "write_some", pwrite))
        stack.enter_context(mock.patch.object(os, "open", opening))
        yield


def stopped_at(number, work):
    """Run `work` in a child that dies before its step with this number. False if it had no such step."""

    def child():
        steps = iter(range(number))
        with stepping(lambda: next(steps, None) is not None or os._exit(STOPPED)):
            work()

    status = finish(start(child))
    assert status in (0, STOPPED)
    return status == STOPPED


def kill_two(work, turn, message, chance, seconds):
    """Start `work(pipe, first)` twice, and after a first report kill each within so many seconds. Gives the reports."""
    reports, pipe = os.pipe()
    pids = [start(work, pipe, (turn + place) * 1_000_000) for place in range(2)]
    os.close(pipe)
    data = os.read(reports, message.size)
    for pid in pids:
        time.sleep(chance.random() * seconds)
        os.kill(pid, signal.SIGKILL)
    assert [finish(pid) for pid in pids] == [-signal.SIGKILL] * 2
    with open(reports, "rb") as stream:
        return list(message.iter_unpack(data + stream.read()))


def kill_writers(path, seed, kills):
    """Kill two writers at a time, at random moments, and hold the store to what they had been told.

    Each batch has a range of numbers of its own. A writer reports a batch before it starts, and again when it returns.
    """
    chance, message = random.Random(seed), struct.Struct("3q")
    make(path, overwrite=True).close()
    kept = []

    def writer(pipe, first):
        own, store = random.Random(first + seed), load(path, "r+")
        while True:
            count = own.choice([1, 1, 1, 1, 7, 7, 250])
            batch = rows(range(first, first + count))
            os.write(pipe, message.pack(first, count, 0))
            store.append(row(first)) if count == 1 else store.extend(batch)
            os.write(pipe, message.pack(first, count, 1))
            first += count
            if own.random() < 0.1:
                store.flush()
            elif own.random() < 0.1:
                store.attrs["last"] = first
            elif own.random() < 0.1:
                store.refresh()

    for turn in range(0, kills, 2):
        batches = {(first, count): done for first, count, done in kill_two(writer, turn, message, chance, 0.015)}
        assert lock_is_free(path)
        md.verify(path)
        numbers = numbers_in(load(path))
        assert numbers[: len(kept)] == kept
        added = numbers[len(kept) :]
        for (first, count), done in batches.items():
            if done or first in added:
                at = added.index(first)
                assert added[at : at + count] == list(range(first, first + count))
                del added[at : at + count]
        assert not added
        kept = numbers
    return len(kept)
