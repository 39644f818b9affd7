"""The output pool reuses memory, and never memory that somebody can still see."""

import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch

from memmapdict.kernels import pool

BYTE = np.dtype(np.uint8)
SIZE = 4 * pool.POOLED_BYTES


@pytest.fixture(autouse=True)
def own_pool(monkeypatch):
    monkeypatch.setattr(pool, "_pool", pool._Pool())


def block(size=SIZE):
    """A weak reference to the block that serves one request, which is over at once."""
    return weakref.ref(pool.empty((size,), BYTE).base)


@pytest.mark.parametrize("dtype", [np.uint8, np.complex128, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(), (0, SIZE), (3, 5), (SIZE + 1,), (np.int64(3), SIZE)])
def test_arrays_are_as_asked(shape, dtype):
    array = pool.empty(shape, np.dtype(dtype))
    assert (array.shape, array.dtype, array.flags.c_contiguous, array.flags.writeable) == (shape, dtype, True, True)
    if array.nbytes >= pool.POOLED_BYTES:
        assert array.ctypes.data % 64 == 0
    else:
        assert array.flags.owndata


def test_objects_never_get_used_memory():
    pool.empty((8 * SIZE,), BYTE).fill(255)
    assert pool.empty((SIZE,), np.dtype(object))[0] is None


def test_sizes_that_vary_a_little_share_a_block():
    first = block(SIZE + 1)
    assert first() is not None
    assert all(block(SIZE + extra)() is first() for extra in range(1, SIZE // 5, 9973))


@pytest.mark.parametrize(
    "hold",
    [
        lambda array: array,
        lambda array: array[5:6].reshape(()).view(np.int8),
        lambda array: torch.from_numpy(array)[3:],
        lambda array: torch.from_numpy(array).untyped_storage(),
        lambda array: array.__dlpack__(),
        np.from_dlpack,
        memoryview,
    ],
)
def test_a_block_is_reused_only_when_let_go(hold):
    first = block()
    held = hold(pool.empty((SIZE,), BYTE))
    assert block()() is not first()
    del held
    assert block()() is first()


def test_a_loop_over_wide_batches_settles_on_two_sets_of_blocks():
    seen = set()
    for _ in range(10):
        batch = [pool.empty((SIZE,), BYTE) for _ in range(64)]
        seen |= {leaf.ctypes.data for leaf in batch}
    assert len(seen) == 128


@pytest.mark.parametrize(("limit", "value"), [("_MOST_BYTES", 4 * SIZE), ("_MOST_ALIKE", 4)])
def test_an_exhausted_pool_allocates_afresh(monkeypatch, limit, value):
    monkeypatch.setattr(pool, limit, value)
    arrays = [pool.empty((SIZE,), BYTE) for _ in range(10)]
    assert len({array.ctypes.data for array in arrays}) == 10
    blocks = [weakref.ref(array.base) for array in arrays]
    del arrays
    assert sum(ref() is not None for ref in blocks) == 4


def test_idle_blocks_make_room_for_another_size(monkeypatch):
    monkeypatch.setattr(pool, "_MOST_BYTES", 4 * SIZE)
    blocks = [block(size) for size in (SIZE, SIZE * 3 // 2, SIZE * 2)]
    assert [ref() is not None for ref in blocks] == [False, True, True]


def test_a_size_no_longer_asked_for_is_dropped():
    old, current = block(2 * SIZE), block()
    for _ in range(2 * pool._STALE_CALLS):
        block()
    assert (old() is None, current() is None) == (True, False)


def test_release_drops_the_idle_blocks_alone():
    held = pool.empty((SIZE,), BYTE)
    idle = block()
    pool.release()
    assert idle() is None
    kept = weakref.ref(held.base)
    del held
    assert block()() is kept()


def test_without_the_gil_no_block_is_used_again(monkeypatch):
    assert pool.empty((SIZE,), BYTE).base is not None
    monkeypatch.setattr(pool, "has_gil", lambda: False)
    assert pool.empty((SIZE,), BYTE).base is None


def test_threads_never_share_a_block():
    def work(mark):
        for _ in range(300):
            array = pool.empty((SIZE,), BYTE)
            array[0] = mark
            os.sched_yield()
            if array[0] != mark:
                return False
        return True

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(4)))


def test_a_forked_child_starts_afresh_even_if_the_lock_was_held(monkeypatch):
    monkeypatch.undo()
    inherited = block()
    with ThreadPoolExecutor(1) as other:
        other.submit(pool._pool.lock.acquire).result()
        child = os.fork()
        if not child:
            fresh = False
            try:
                fresh = inherited() is None and block()() is not None
            finally:
                os._exit(0 if fresh else 1)
        other.submit(pool._pool.lock.release).result()
    assert os.waitpid(child, 0)[1] == 0
