"""The C extension and its numpy_kernels, against plain NumPy and against each other."""

import gc
import itertools
import mmap
import os
import subprocess
import sys
import weakref

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memmapdict.kernels import _native, numpy_kernels

both = pytest.mark.parametrize("kernels", [_native, numpy_kernels], ids=["native", "twin"])
quick = settings(max_examples=100, derandomize=True, deadline=None, database=None)

ROW_SIZES = st.sampled_from([0, 1, 2, 3, 4, 5, 8, 12, 16, 17, 32, 33, 68, 256, 257, 700, 5000])
LENGTHS = st.one_of(
    st.lists(st.integers(0, 40), min_size=1, max_size=6),
    st.builds(lambda n, count, last: [n] * count + [last], st.integers(1, 9), st.integers(1, 9), st.integers(0, 10)),
)
SEEDS = st.integers(0, 2**32 - 1)


def ints(*values):
    return np.array(values, np.int64)


def noise(rng, *shape):
    return rng.integers(0, 256, shape, np.uint8)


def make_leaf(rng, length, size):
    """At any alignment, with or without gaps between the rows, forwards or backwards."""
    offset, gap = rng.integers(8), rng.choice([0, 0, 3])
    leaf = noise(rng, offset + length * (size + gap))[offset:].reshape(length, size + gap)[:, :size]
    return leaf[::-1] if rng.random() < 0.2 else leaf


def make_plan(kernels, rng, sizes, lengths):
    plan = kernels.Plan(sizes, lengths, 0)
    segments = [[make_leaf(rng, length, size) for size in sizes] for length in lengths]
    for number, leaves in enumerate(segments):
        plan.attach(number, leaves, [])
    return plan, segments


def make_rows(rng, total):
    """Scattered or in runs, with repeats and negatives, and sometimes more than one block of them."""
    count = rng.choice([0, 1, 2, 9, 70, 600]) if total else 0
    run = rng.choice([1, 1, 8, 1000])
    rows = (rng.integers(0, max(total, 1), (count, 1)) + np.arange(run)).ravel()[:count] % max(total, 1)
    return rows - total * (rng.random(count) < 0.2)


def joined(segments):
    return [np.concatenate(parts) for parts in zip(*segments, strict=True)]


def small_plan(kernels):
    leaf = np.arange(20, dtype=np.uint8).reshape(5, 4)
    plan = kernels.Plan([4], [5], 1)
    plan.attach(0, [leaf], [np.arange(10, dtype=np.uint8)])
    return plan, leaf


def frozen(array):
    array.flags.writeable = False
    return array


@both
@quick
@given(sizes=st.lists(ROW_SIZES, max_size=5), lengths=LENGTHS, seed=SEEDS)
def test_gather_is_numpy_indexing(kernels, sizes, lengths, seed):
    rng = np.random.default_rng(seed)
    plan, segments = make_plan(kernels, rng, sizes, lengths)
    for _ in range(2):
        rows = make_rows(rng, sum(lengths))
        outs = [noise(rng, len(rows), size) for size in sizes]
        assert plan.prefetch(rows) is True
        assert plan.gather(rows, outs) is True
        for out, leaf in zip(outs, joined(segments), strict=True):
            assert np.array_equal(out, leaf[rows])


@both
@quick
@given(sizes=st.lists(ROW_SIZES, max_size=5), lengths=LENGTHS, seed=SEEDS)
def test_scatter_is_a_loop_of_assignments(kernels, sizes, lengths, seed):
    rng = np.random.default_rng(seed)
    plan, segments = make_plan(kernels, rng, sizes, lengths)
    rows = make_rows(rng, sum(lengths))
    values = [noise(rng, size) if rng.random() < 0.3 else noise(rng, len(rows), size) for size in sizes]
    expected = joined(segments)
    for leaf, value in zip(expected, values, strict=True):
        for i, row in enumerate(rows):
            leaf[row] = value if value.ndim == 1 else value[i]
    assert plan.scatter(rows, values) is True
    for leaf, wanted in zip(joined(segments), expected, strict=True):
        assert np.array_equal(leaf, wanted)


@both
@quick
@given(lengths=LENGTHS, seed=SEEDS, overlapping=st.booleans())
def test_spans_are_slices_of_the_heaps(kernels, lengths, seed, overlapping):
    rng = np.random.default_rng(seed)
    plan = kernels.Plan([], lengths, 2)
    heaps = [frozen(noise(rng, rng.choice([0, 5, 9000]))) for _ in lengths]
    for number, heap in enumerate(heaps):
        plan.attach(number, [], [noise(rng, 3), heap])
    rows = make_rows(rng, sum(lengths))
    owners = np.repeat(np.arange(len(lengths)), lengths)[rows]
    limits = ints(*map(len, heaps))[owners]
    starts = rng.integers(0, limits + 1)
    sizes = rng.integers(0, limits - starts + 1)
    places = rng.integers(0, 3, len(rows)) if overlapping else np.cumsum(sizes) - sizes
    out = noise(rng, sizes.sum() + 2)
    expected = out.copy()
    for owner, start, size, place in zip(owners, starts, sizes, places, strict=True):
        expected[place : place + size] = heaps[owner][start : start + size]
    assert plan.gather_spans(1, rows, starts, sizes, out, places) is True
    assert np.array_equal(out, expected)


@both
def test_every_small_row_size_moves_its_own_bytes_and_no_others(kernels):
    rng = np.random.default_rng(0)
    rows = ints(4, 0, 2)
    for size in range(300):
        memory, out = noise(rng, 5, size + 2), np.zeros(3 * size + 2, np.uint8)
        expected = memory.copy()
        plan = kernels.Plan([size], [5], 0)
        plan.attach(0, [memory[:, 1:-1]], [])
        plan.gather(rows, [out[1:-1]])
        assert out.tobytes() == b"\0" + memory[rows, 1:-1].tobytes() + b"\0"
        plan.scatter(rows, [~out[1:-1]])
        expected[rows, 1:-1] ^= 255
        assert np.array_equal(memory, expected)


@both
@pytest.mark.parametrize(("size", "run"), [(100_003, 1), (1027, 1), (77, 64)])
def test_batches_larger_than_the_caches(kernels, size, run):
    length = (17 << 20) // size // run * run
    rng = np.random.default_rng(0)
    leaf = np.resize(noise(rng, 100_019), (length, size))
    plan = kernels.Plan([size], [length], 1)
    plan.attach(0, [leaf], [leaf.reshape(-1)])
    rows = rng.permutation(np.arange(length).reshape(-1, run)).ravel()
    expected, out = leaf[rows], np.zeros(leaf.size + 1, np.uint8)[1:].reshape(leaf.shape)
    if run == 1:
        plan.gather_spans(0, rows, rows * size, np.full(length, size), out, np.arange(length) * size)
        assert np.array_equal(out, expected)
        out[:] = 0
    plan.gather(rows, [out])
    assert np.array_equal(out, expected)
    plan.scatter(rows[::-1].copy(), [out])
    assert np.array_equal(leaf[rows[::-1]], expected)


@both
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.bool_, np.complex128])
def test_arrays_of_any_dtype_and_rank(kernels, dtype):
    data = np.array([0, 1, 0, 1], dtype)
    plan = kernels.Plan([data.itemsize], [4], 0)
    plan.attach(0, [data.view(np.uint8).reshape(4, -1)], [])
    one, square = np.zeros((), dtype), np.zeros((2, 2), dtype)
    plan.gather(np.array(1), [one])
    plan.scatter(ints(0, 2), [frozen(one)])
    plan.gather(np.arange(4).reshape(2, 2), [square])
    assert square.tolist() == [[1, 1], [1, 1]]


@both
def test_rows_need_not_be_aligned(kernels):
    plan, leaf = small_plan(kernels)
    rows, out = np.frombuffer(b"\0" + ints(3, -5).tobytes(), np.int64, offset=1), np.zeros((2, 4), np.uint8)
    plan.gather(rows, [out])
    assert np.array_equal(out, leaf[[3, 0]])


@both
def test_very_many_leaves(kernels):
    count = 100_000 if kernels is _native else 2000
    data, out = noise(np.random.default_rng(0), count, 3, 2), np.zeros((count, 2, 2), np.uint8)
    plan = kernels.Plan([2] * count, [3], 0)
    plan.attach(0, list(data), [])
    plan.gather(ints(2, 0), list(out))
    assert np.array_equal(out, data[:, [2, 0]])


@both
def test_segments_cost_nothing_until_attached(kernels):
    lengths = np.arange(20_000) % 3
    plan = kernels.Plan([1] * 20_000, lengths.tolist(), 0)
    plan.attach(19_999, [np.full((1, 1), 7, np.uint8)] * 20_000, [])
    assert plan.prefetch(ints(-1)) is True
    assert plan.prefetch(ints(-2)) is False


@both
def test_no_segments(kernels):
    plan = kernels.Plan([4], [], 0)
    assert plan.gather(ints(), [np.empty(0)]) is True
    with pytest.raises(IndexError, match=r"^index 0 is out of range for 0 rows$"):
        plan.gather(ints(0), [np.empty(1, np.int32)])


@both
def test_a_missing_segment_leaves_everything_as_it_was(kernels):
    plan = kernels.Plan([1], [2, 2], 1)
    leaf, out, rows = np.ones((2, 1), np.uint8), np.zeros(2, np.uint8), ints(0, 2)
    plan.attach(0, [leaf], [leaf.ravel()])
    assert plan.gather(rows, [out]) is False
    assert plan.scatter(rows, [out]) is False
    assert plan.gather_spans(0, rows, ints(0, 0), ints(1, 1), out, ints(0, 1)) is False
    assert (out.tolist(), leaf.tolist()) == ([0, 0], [[1], [1]])
    with pytest.raises(IndexError):
        plan.gather(ints(2, 4), [out])
    plan.attach(1, [leaf * 2], [leaf.ravel()])
    plan.attach(1, [leaf * 3], [leaf.ravel()])
    assert plan.gather(rows, [out]) is True
    assert out.tolist() == [1, 2]


@both
@pytest.mark.parametrize("bad", [7, 5, -6, 2**63 - 1, -(2**63)])
def test_a_row_out_of_range_is_named_before_a_byte_moves(kernels, bad):
    plan, leaf = small_plan(kernels)
    rows, array, ones = ints(1, bad, 9), np.zeros(12, np.uint8), ints(1, 1, 1)
    for call in (
        lambda: plan.gather(rows, [array]),
        lambda: plan.scatter(rows, [array]),
        lambda: plan.prefetch(rows),
        lambda: plan.gather_spans(0, rows, ones, ones, array, ones),
    ):
        with pytest.raises(IndexError, match=f"^index {bad} is out of range for 5 rows$"):
            call()
    assert not array.any()
    assert leaf.ravel().tolist() == list(range(20))


@both
def test_a_read_only_leaf_refuses_the_whole_scatter(kernels):
    leaves = [np.zeros((2, 1), np.uint8) for _ in range(4)]
    plan = kernels.Plan([1, 1], [2, 2], 0)
    plan.attach(0, leaves[:2], [])
    plan.attach(1, [leaves[2], frozen(leaves[3])], [])
    with pytest.raises(ValueError, match="read-only"):
        plan.scatter(ints(0, 3), [np.ones(2, np.uint8)] * 2)
    assert not np.any(leaves)
    assert plan.scatter(ints(0, 1), [np.ones(2, np.uint8)] * 2)


def zeros(*shape):
    return np.zeros(shape, np.uint8)


def spans(plan, start=0, size=1, place=0, heap=0):
    return plan.gather_spans(heap, ints(0), ints(start), ints(size), zeros(4), ints(place))


MISUSES = [
    (ValueError, lambda k, p: k.Plan([-1], [1], 0)),
    (ValueError, lambda k, p: k.Plan([1], [-1], 0)),
    (ValueError, lambda k, p: k.Plan([1], [1], -1)),
    (TypeError, lambda k, p: k.Plan([1.0], [1], 0)),
    (OverflowError, lambda k, p: k.Plan([1], [2**62, 2**62], 0)),
    (OverflowError, lambda k, p: k.Plan([2**64], [1], 0)),
    (IndexError, lambda k, p: p.attach(1, [], [])),
    (IndexError, lambda k, p: p.attach(-1, [], [])),
    (ValueError, lambda k, p: k.Plan([2], [3], 0).attach(0, [], [])),
    (ValueError, lambda k, p: k.Plan([2], [3], 1).attach(0, [zeros(3, 2)], [])),
    (ValueError, lambda k, p: k.Plan([2], [3], 1).attach(0, [zeros(3, 2)], [zeros(4)[::2]])),
    (ValueError, lambda k, p: k.Plan([2], [3], 0).attach(0, [zeros(2, 2)], [])),
    (ValueError, lambda k, p: k.Plan([2], [3], 0).attach(0, [zeros(6)], [])),
    (ValueError, lambda k, p: k.Plan([2], [3], 0).attach(0, [zeros(3, 4)[:, ::2]], [])),
    (ValueError, lambda k, p: k.Plan([2], [3], 0).attach(0, [np.zeros((3, 2))], [])),
    (TypeError, lambda k, p: p.gather([0], [zeros(4)])),
    (TypeError, lambda k, p: p.gather(np.zeros(1), [zeros(4)])),
    (TypeError, lambda k, p: p.gather(np.zeros(2, np.int32), [zeros(4)])),
    (TypeError, lambda k, p: p.gather(np.zeros(1, ">i8"), [zeros(4)])),
    (TypeError, lambda k, p: p.gather(np.zeros(4, ml_dtypes.bfloat16), [zeros(4)])),
    (TypeError, lambda k, p: p.gather(ints(0), [None])),
    (ValueError, lambda k, p: p.gather(ints(0, 1, 2)[::2], [zeros(8)])),
    (ValueError, lambda k, p: p.gather(ints(0), [])),
    (ValueError, lambda k, p: p.gather(ints(0, 1), [zeros(4)])),
    (ValueError, lambda k, p: p.gather(ints(0), [zeros(8)[::2]])),
    (ValueError, lambda k, p: p.gather(ints(0), [zeros(2, 2).T])),
    (ValueError, lambda k, p: p.gather(ints(0), [frozen(zeros(4))])),
    (ValueError, lambda k, p: p.scatter(ints(0, 1), [zeros(12)])),
    (IndexError, lambda k, p: spans(p, heap=1)),
    (OverflowError, lambda k, p: spans(p, start=10)),
    (OverflowError, lambda k, p: spans(p, start=-1)),
    (OverflowError, lambda k, p: spans(p, size=-1)),
    (OverflowError, lambda k, p: spans(p, start=2**63 - 1, size=2**63 - 1)),
    (ValueError, lambda k, p: spans(p, place=4)),
    (ValueError, lambda k, p: spans(p, place=-1)),
    (ValueError, lambda k, p: p.gather_spans(0, ints(0), ints(0, 0), ints(1), zeros(4), ints(0))),
    (IndexError, lambda k, p: k.load(np.zeros(2, np.uint64), 2)),
    (IndexError, lambda k, p: k.store(np.zeros(2, np.uint64), -1, 0)),
    (ValueError, lambda k, p: k.load(zeros(12), 0)),
    (ValueError, lambda k, p: k.load(zeros(17)[1:], 0)),
    (ValueError, lambda k, p: k.store(frozen(zeros(8)), 0, 1)),
    (OverflowError, lambda k, p: k.store(zeros(8), 0, -1)),
    (OverflowError, lambda k, p: k.store(zeros(8), 0, 2**64)),
    (TypeError, lambda k, p: k.store(zeros(8), 0, 1.0)),
]


def test_both_refuse_misuse_with_the_same_errors():
    for kernels, (error, misuse) in itertools.product([_native, numpy_kernels], MISUSES):
        with pytest.raises(error):
            misuse(kernels, small_plan(kernels)[0])


@both
def test_a_plan_keeps_its_leaves_alive_and_nothing_else(kernels):
    leaf, out, rows = zeros(5, 4), zeros(4), ints(0)
    plan = kernels.Plan([4], [5], 0)
    plan.attach(0, [leaf], [])
    plan.gather(rows, [out])
    with pytest.raises(ValueError, match="4 bytes"):
        plan.gather(ints(0, 1), [out])
    watched = [weakref.ref(array) for array in (leaf, out, rows)]
    del leaf, out, rows
    gc.collect(0)
    assert [ref() is None for ref in watched] == [False, True, True]
    del plan
    assert watched[0]() is None


@both
def test_counters_in_a_mapped_file(kernels, tmp_path):
    path = tmp_path / "state"
    path.write_bytes(bytes(24))
    with (
        path.open("r+b") as file,
        mmap.mmap(file.fileno(), 0) as writer,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as reader,
    ):
        kernels.store(writer, 1, 2**64 - 1)
        kernels.store(np.frombuffer(writer, np.uint64), 2, np.int64(5))
        assert [kernels.load(reader, slot) for slot in range(3)] == [0, 2**64 - 1, 5]
        assert type(kernels.load(reader, 0)) is int


@pytest.mark.parametrize(
    ("wish", "built", "answer"),
    [("", True, "True"), ("0", True, "False"), ("", False, "False"), ("1", False, "ImportError: MEMMAPDICT_NATIVE=1")],
)
def test_the_environment_chooses(wish, built, answer):
    hide = "" if built else "import sys; sys.modules['memmapdict.kernels._native'] = None; "
    command = [sys.executable, "-c", hide + "from memmapdict import kernels; print(kernels.native)"]
    done = subprocess.run(command, env={**os.environ, "MEMMAPDICT_NATIVE": wish}, capture_output=True, text=True)
    assert (done.stdout + done.stderr).splitlines()[-1].startswith(answer)


@both
@quick
@given(
    st.lists(st.integers(-3, 9) | st.sampled_from([-(2**63), 2**63 - 1]), max_size=5),
    st.sampled_from([0, 1, 8, 2**63 - 1]),
)
def test_within(kernels, positions, size):
    assert kernels.within(ints(*positions), size) is all(0 <= position < size for position in positions)
