"""What the child processes of the Windows tests run."""

import itertools
import os

from support.disk import load, row, rows

import memmapdict as md
from memmapdict.system import lock


def append(path, first, count, start):
    with load(path, "r+") as store, md.ReplayBuffer(f"{path} ring", backend="numpy") as ring:
        start.wait()
        for number in range(first, first + count, 3):
            store.append(row(number))
            store.extend(rows([number + 1, number + 2]))
            for each in range(number, number + 3):
                ring.add({"x": each})  # the C kernels take the lock themselves


def append_until_stuck(path, stuck):
    """It stops with the lock held, and a row half written."""
    store = load(path, "r+")
    for number in range(len(store), 20):
        store.append(row(number))

    def write_and_stop(*arguments, real=md.system.write, calls=itertools.count()):  # noqa: B008
        real(*arguments)
        if next(calls):
            assert lock.held_here(f"{path}/lock")
            stuck.set()
            os.read(os.pipe()[0], 1)

    md.system.write = write_and_stop
    store.append(row(99))


def with_process(batch):
    if batch["id"][0] == 41:
        os._exit(3)
    return {"id": batch["id"], "wide": batch["obs"]["wide"], "process": os.getpid()}
