"""Rows that are not in the page cache: right bytes, and little else read from the disk."""

import contextlib
import itertools
import mmap
import os
import resource
import types

import numpy as np
import pytest
from support.kernels import both, byte_table

from memmapdict.kernels import _native, numpy_kernels

WORDS = 12 << 20  # 96 MiB, in which each 8 bytes hold their own number
PAGE = mmap.PAGESIZE


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("cold") / "leaf"
    np.arange(WORDS, dtype=np.int64).tofile(path)
    yield path
    path.unlink()


@pytest.fixture
def memory(path):
    rehearse()
    with path.open("r+b") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        mapping = mmap.mmap(file.fileno(), 0)
    yield np.frombuffer(mapping, np.uint8)
    mapping.madvise(mmap.MADV_DONTNEED)  # mapped pages could not be evicted for the next test


@contextlib.contextmanager
def disk():
    read = types.SimpleNamespace()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    yield read
    read.bytes = 512 * (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before)


def make_table(kernels, memory, size, segments=1):
    length = len(memory) // size // segments
    table = byte_table(kernels, [size], [length] * segments, 1)
    for number, leaf in enumerate(memory[: segments * length * size].reshape(segments, length, size)):
        table.attach(number, [leaf], [memory])
    return table, np.random.default_rng(0).permutation(length * segments)


def contents(rows, size):
    return rows[:, None] * (size // 8) + np.arange(size // 8)


def gather(table, rows, size):
    """Check a gather, and return the bytes that it read from disk."""
    out = np.zeros((len(rows), size // 8), np.int64)
    with disk() as read:
        table.gather(rows, [out])
    assert np.array_equal(out, contents(rows, size))
    return read.bytes


def rehearse():
    """Run the code on plain memory first. Its own pages may have to come from the disk too, and would be counted."""
    for kernels, segments in itertools.product((_native, numpy_kernels), (1, 7)):
        table, rows = make_table(kernels, np.arange(1 << 18).view(np.uint8), 1536, segments)
        rows, sizes = rows[:1000], np.full(1000, 8)
        table.prefetch(rows)
        gather(table, rows, 1536)
        table.scatter(rows, [contents(rows, 1536)])
        table.gather_spans(0, rows, rows * 8, sizes, np.zeros(1000), sizes.cumsum() - 8)


def enough(count, size):
    """The pages of that many rows, and some room for the file system's own reading."""
    return count * (size + 2 * PAGE) + (64 << 10)


def own(count, size):
    """Nearly all the bytes of that many rows: a few share a page with an earlier one. With less, they were not cold."""
    return count * size * 9 // 10


@both
@pytest.mark.parametrize(("size", "count", "segments"), [(1536, 128, 1), (1536, 128, 7), (393_216, 12, 1)])
def test_every_batch_from_the_first_reads_only_its_own_pages(kernels, memory, size, count, segments):
    table, rows = make_table(kernels, memory, size, segments)
    for batch in rows[: 6 * count].reshape(6, count):
        assert own(count, size) <= gather(table, batch, size) <= enough(count, size)


def test_single_rows_read_only_their_own_pages(memory):
    table, rows = make_table(_native, memory, 1536)
    assert own(50, 1536) <= sum(gather(table, rows[i : i + 1], 1536) for i in range(50)) <= enough(50, 1536)


def test_a_batch_of_several_windows(memory):
    table, rows = make_table(_native, memory, 393_216)
    assert own(100, 393_216) <= gather(table, rows[:100], 393_216) <= enough(100, 393_216)


@both
def test_spans_read_only_their_own_pages(kernels, memory):
    table, rows = make_table(kernels, memory, 800)
    rows, out = rows[:128], np.zeros((128, 100), np.int64)
    with disk() as read:
        table.gather_spans(0, rows, rows * 800, np.full(128, 800), out, np.arange(128) * 800)
    assert np.array_equal(out, contents(rows, 800))
    assert own(128, 800) <= read.bytes <= enough(128, 800)


@both
def test_a_scatter_reads_only_its_own_pages(kernels, memory):
    table, rows = make_table(kernels, memory, 1536)
    values = contents(rows[:128], 1536)
    with disk() as read:
        table.scatter(rows[:128], [values])
    assert own(128, 1536) <= read.bytes <= enough(128, 1536)
    assert gather(table, rows[:128], 1536) == 0


def settle(table, rows, size):
    for _ in range(12):
        gather(table, rows, size)


def hide_from_probes(rows, warm_row):
    rows = rows.copy()
    rows[:: len(rows) // 4] = warm_row
    return rows


@pytest.mark.parametrize("count", [200, 1000])
def test_a_table_that_was_warm_notices_cold_rows_in_the_middle_of_a_batch(memory, count):
    table, rows = make_table(_native, memory, 1536)
    settle(table, rows[:256], 1536)
    batch = hide_from_probes(rows[256 : 256 + count], rows[0])
    assert own(count, 1536) <= gather(table, batch, 1536) < count * (64 << 10)  # a fault reads at least twice this
    assert own(128, 1536) <= gather(table, rows[2000:2128], 1536) <= enough(128, 1536) + (8 << 20)


def test_the_last_row_wins_when_a_scatter_turns_cold_midway(memory):
    table, rows = make_table(_native, memory, 64)
    settle(table, rows[:256], 64)
    batch = np.tile(hide_from_probes(rows[256:456], rows[0]), 4)
    values = contents(batch, 64)
    values[:600] = -1
    with disk() as read:
        table.scatter(batch, [values])
    assert read.bytes >= own(200, 64)
    assert gather(table, batch, 64) == 0


@both
def test_prefetch_reads_ahead_only_while_the_data_is_cold(kernels, memory):
    table, rows = make_table(kernels, memory, 1536)
    first, second, third = rows[:768].reshape(3, 256)
    gather(table, first, 1536)
    with disk() as read:
        table.prefetch(second)
    assert read.bytes >= own(256, 1536)
    assert gather(table, second, 1536) == 0
    settle(table, first, 1536)
    with disk() as read:
        table.prefetch(hide_from_probes(third, first[0]))
    assert read.bytes == 0


@both
def test_a_scan_keeps_the_read_ahead(kernels, memory):
    table, _ = make_table(kernels, memory, PAGE)
    reads = [gather(table, np.arange(start, start + 8), PAGE) for start in range(0, 512, 8)]
    assert sum(reads) >= own(512, PAGE)
    assert reads.count(0) > len(reads) // 2
