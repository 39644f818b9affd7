"""Memory that is a cache: a read is refused if it touches a missing page, or if an eviction ran meanwhile."""

import threading

import numpy as np
import pytest
from support.kernels import both, byte_table, ints

from memmapdict.kernels import _native
from memmapdict.kernels.interface import MARKED_BYTES as PAGE
from memmapdict.kernels.interface import Presence
from memmapdict.kernels.reasons import NeedsMapping


def pages(count):
    memory = np.random.default_rng(count).integers(1, 256, (count + 1) * PAGE, np.uint8)
    return memory[-memory.ctypes.data % PAGE :][: count * PAGE]


def refused(call, *arguments):
    try:
        call(*arguments)
    except NeedsMapping:
        return True
    return False


@both
@pytest.mark.parametrize(("size", "stride"), [(1, 700), (3000, 3000), (PAGE, PAGE), (3 * PAGE + 5, 3 * PAGE + 9)])
@pytest.mark.parametrize("offset", [0, 4000])
def test_a_read_is_refused_just_when_it_touches_a_missing_page(kernels, size, stride, offset):
    count = 11 * PAGE // stride
    memory, marks = pages(12)[offset:], np.ones(12, np.uint8)
    leaf = memory[: count * stride].reshape(count, stride)[:, :size]
    table = byte_table(kernels, [size], [count, count], 1)
    table.attach(0, [leaf], [memory])
    table.attach(1, [leaf], [memory], Presence(evictions := np.zeros(1, np.uint64), [marks, marks]))
    for missing in (12, *range(12)):
        marks[:] = np.arange(12) != missing
        evictions += 1
        for row in range(count):
            start, out = row * stride, np.empty(size, np.uint8)
            touches = (offset + start) // PAGE <= missing <= (offset + start + size - 1) // PAGE
            assert refused(table.gather, ints(row, count + row)) == touches
            assert refused(table.prefetch, ints(count + row)) == touches
            assert refused(table.gather_spans, 0, ints(count), ints(start), ints(size), out, ints(0)) == touches
            assert not refused(table.gather_spans, 0, ints(count), ints(start), ints(0), out, ints(0))
        assert np.array_equal(table.gather(np.arange(count))[0], leaf)


@both
@pytest.mark.parametrize("spans", [False, True])
def test_a_read_that_an_eviction_overtakes_is_refused(kernels, spans):
    memory, marks, evictions = pages(1024), np.ones(1024, np.uint8), np.zeros(1, np.uint64)
    table, rows, out = byte_table(kernels, [PAGE], [1024], 1), np.arange(1024), np.empty(1024 * PAGE, np.uint8)
    table.attach(0, [memory.reshape(1024, PAGE)], [memory], Presence(evictions, [marks, marks]))
    call = (
        (table.gather_spans, 0, rows, rows * PAGE, rows * 0 + PAGE, out, rows * PAGE) if spans else (table.gather, rows)
    )
    done = threading.Event()

    def evict():
        while not done.wait(0.0001):
            evictions[0] += 1

    thread = threading.Thread(target=evict)
    thread.start()
    try:
        assert any(refused(*call) for _ in range(2000))
    finally:
        done.set()
        thread.join()
    assert not refused(*call)


def test_the_extension_reads_no_mark_that_it_was_not_given():
    leaf, counter, marks = pages(3).reshape(3, PAGE), np.zeros(2, np.uint64), np.ones(3, np.uint8)
    for own, presence in [
        (leaf, (counter[:1], [marks[:2]])),
        (leaf[::-1], (counter[:1], [marks])),
        (leaf, (counter, [marks])),
        (leaf, (counter.view(np.uint8)[1:9], [marks])),
        (leaf, (counter[:1], [])),
    ]:
        table = byte_table(_native, [PAGE], [3], 0)
        with pytest.raises(ValueError, match=r"mark|evictions"):
            table.attach(0, [own], [], presence)
        assert refused(table.gather, ints(0))
