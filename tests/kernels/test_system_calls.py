"""What the C asks of the system itself: the lock, a file's identity, and threads. It holds on Windows too."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.kernels import byte_table

import memmapdict as md
from memmapdict.kernels import _native
from memmapdict.kernels.reasons import NeedsLock
from memmapdict.system import lock


@pytest.fixture
def folder(tmp_path):
    (tmp_path := tmp_path / "d\u00e9j\u00e0 \u6570").mkdir()
    for name in ("lock", "state"):
        (tmp_path / name).touch()
    return tmp_path


def append(folder, inode_change=0):
    """The id of one new row."""
    paths, inode = (os.fsencode(folder / name) for name in ("lock", "state")), (folder / "state").stat().st_ino
    appender = _native.Appender(*paths, inode ^ inode_change, np.array([3, 0], np.uint64), 0, 1, (), 0, 1, ())
    table = byte_table(_native, [8], [5], 0)
    table.attach(0, [np.zeros((5, 8), np.uint8)], [])
    return appender.append(table, [bytes(8)], 1, None, None)


def test_an_append_takes_the_lock_that_python_does_and_frees_it(folder):
    with lock.hold(str(folder / "lock")), pytest.raises(NeedsLock):
        append(folder)
    assert append(folder) == 3
    assert not lock.is_held(str(folder / "lock"))


@pytest.mark.parametrize("bit", [0, 40, 64, 127])
def test_an_append_knows_its_state_by_every_bit_of_the_inode(folder, bit):
    with pytest.raises(NeedsLock):
        append(folder, 1 << bit)
    assert not lock.is_held(str(folder / "lock"))


def test_threads_that_come_and_go_share_the_helpers_and_decode_rows(tmp_path):
    rows = np.random.default_rng(0).integers(4, size=(64, 40_000), dtype=np.uint8)
    store = md.save(
        tmp_path / "s", {"plain": rows, "coded": rows}, codec={"coded": "zstd"}, backend="numpy", sync=False
    )

    def read(seed):
        index = np.random.default_rng(seed).permutation(len(rows))
        return all(np.array_equal(leaf, rows[index]) for leaf in store[index].values())

    md.set_threads(4)
    try:
        for _ in range(2):
            with ThreadPoolExecutor(3) as threads:
                assert all(threads.map(read, range(6)))
    finally:
        md.set_threads(None)
