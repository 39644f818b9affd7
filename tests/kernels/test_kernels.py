"""The C extension and the NumPy kernels, against plain NumPy and against each other."""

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
from support.kernels import both, byte_table, frozen, ints

from memmapdict.kernels import _native, numpy_kernels
from memmapdict.kernels.reasons import NeedsMapping
from memmapdict.kernels.types import row_type

quick = settings(max_examples=100, derandomize=True, deadline=None, database=None)

ROW_SIZES = st.sampled_from([0, 1, 2, 3, 4, 5, 8, 12, 16, 17, 32, 33, 68, 256, 257, 700, 5000])
LENGTHS = st.one_of(
    st.lists(st.integers(0, 40), min_size=1, max_size=6),
    st.builds(lambda n, count, last: [n] * count + [last], st.integers(1, 9), st.integers(1, 9), st.integers(0, 10)),
)
SEEDS = st.integers(0, 2**32 - 1)


def noise(rng, *shape):
    return rng.integers(0, 256, shape, np.uint8)


def make_leaf(rng, length, size):
    """At any alignment, with or without gaps between the rows, forwards or backwards."""
    offset, gap = rng.integers(8), rng.choice([0, 0, 3])
    leaf = noise(rng, offset + length * (size + gap))[offset:].reshape(length, size + gap)[:, :size]
    return leaf[::-1] if rng.random() < 0.2 else leaf


def make_table(kernels, rng, sizes, lengths):
    table = byte_table(kernels, sizes, lengths, 0)
    segments = [[make_leaf(rng, length, size) for size in sizes] for length in lengths]
    for number, leaves in enumerate(segments):
        table.attach(number, leaves, [])
    return table, segments


def make_rows(rng, total):
    """Scattered or in runs, with repeats and negatives, and sometimes more than one block of them."""
    count = rng.choice([0, 1, 2, 9, 70, 600]) if total else 0
    run = rng.choice([1, 1, 8, 1000])
    rows = (rng.integers(0, max(total, 1), (count, 1)) + np.arange(run)).ravel()[:count] % max(total, 1)
    return rows - total * (rng.random(count) < 0.2)


def joined(segments):
    return [np.concatenate(parts) for parts in zip(*segments, strict=True)]


def small_table(kernels):
    leaf = np.arange(20, dtype=np.uint8).reshape(5, 4)
    table = byte_table(kernels, [4], [5], 1)
    table.attach(0, [leaf], [np.arange(10, dtype=np.uint8)])
    return table, leaf


@both
@quick
@given(sizes=st.lists(ROW_SIZES, max_size=5), lengths=LENGTHS, seed=SEEDS)
def test_gather_is_numpy_indexing(kernels, sizes, lengths, seed):
    rng = np.random.default_rng(seed)
    table, segments = make_table(kernels, rng, sizes, lengths)
    for _ in range(2):
        rows = make_rows(rng, sum(lengths))
        outs = [noise(rng, len(rows), size) for size in sizes]
        table.prefetch(rows)
        given_back = table.gather(rows, outs)
        for out, same, new, leaf in zip(outs, given_back, table.gather(rows), joined(segments), strict=True):
            assert same is out
            assert np.array_equal(out, leaf[rows])
            assert np.array_equal(new, leaf[rows])


@both
@quick
@given(sizes=st.lists(ROW_SIZES, max_size=5), lengths=LENGTHS, seed=SEEDS)
def test_scatter_is_a_loop_of_assignments(kernels, sizes, lengths, seed):
    rng = np.random.default_rng(seed)
    table, segments = make_table(kernels, rng, sizes, lengths)
    rows = make_rows(rng, sum(lengths))
    values = [noise(rng, size) if rng.random() < 0.3 else noise(rng, len(rows), size) for size in sizes]
    expected = joined(segments)
    for leaf, value in zip(expected, values, strict=True):
        for i, row in enumerate(rows):
            leaf[row] = value if value.ndim == 1 else value[i]
    table.scatter(rows, values)
    for leaf, wanted in zip(joined(segments), expected, strict=True):
        assert np.array_equal(leaf, wanted)


@both
@quick
@given(lengths=LENGTHS, seed=SEEDS, overlapping=st.booleans())
def test_spans_are_slices_of_the_values(kernels, lengths, seed, overlapping):
    rng = np.random.default_rng(seed)
    table = byte_table(kernels, [], lengths, 2)
    arrays = [frozen(noise(rng, rng.choice([0, 5, 9000]))) for _ in lengths]
    for number, values in enumerate(arrays):
        table.attach(number, [], [noise(rng, 3), values])
    rows = make_rows(rng, sum(lengths))
    owners = np.repeat(np.arange(len(lengths)), lengths)[rows]
    limits = ints(*map(len, arrays))[owners]
    starts = rng.integers(0, limits + 1)
    sizes = rng.integers(0, limits - starts + 1)
    places = rng.integers(0, 3, len(rows)) if overlapping else np.cumsum(sizes) - sizes
    out = noise(rng, sizes.sum() + 2)
    expected = out.copy()
    for owner, start, size, place in zip(owners, starts, sizes, places, strict=True):
        expected[place : place + size] = arrays[owner][start : start + size]
    table.gather_spans(1, rows, starts, sizes, out, places)
    assert np.array_equal(out, expected)


@both
def test_every_small_row_size_moves_its_own_bytes_and_no_others(kernels):
    rng = np.random.default_rng(0)
    rows = ints(4, 0, 2)
    for size in range(300):
        memory, out = noise(rng, 5, size + 2), np.zeros(3 * size + 2, np.uint8)
        expected = memory.copy()
        table = byte_table(kernels, [size], [5], 0)
        table.attach(0, [memory[:, 1:-1]], [])
        table.gather(rows, [out[1:-1]])
        assert out.tobytes() == b"\0" + memory[rows, 1:-1].tobytes() + b"\0"
        table.scatter(rows, [~out[1:-1]])
        expected[rows, 1:-1] ^= 255
        assert np.array_equal(memory, expected)


@both
@pytest.mark.parametrize(("size", "run"), [(100_003, 1), (1027, 1), (77, 64)])
def test_batches_larger_than_the_caches(kernels, size, run):
    length = (17 << 20) // size // run * run
    rng = np.random.default_rng(0)
    leaf = np.resize(noise(rng, 100_019), (length, size))
    table = byte_table(kernels, [size], [length], 1)
    table.attach(0, [leaf], [leaf.reshape(-1)])
    rows = rng.permutation(np.arange(length).reshape(-1, run)).ravel()
    expected, out = leaf[rows], np.zeros(leaf.size + 1, np.uint8)[1:].reshape(leaf.shape)
    if run == 1:
        table.gather_spans(0, rows, rows * size, np.full(length, size), out, np.arange(length) * size)
        assert np.array_equal(out, expected)
        out[:] = 0
    table.gather(rows, [out])
    assert np.array_equal(out, expected)
    table.scatter(rows[::-1].copy(), [out])
    assert np.array_equal(leaf[rows[::-1]], expected)


@both
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.bool_, np.complex128])
def test_arrays_of_any_dtype_and_rank(kernels, dtype):
    data = np.array([0, 1, 0, 1], dtype)
    table = byte_table(kernels, [data.itemsize], [4], 0)
    table.attach(0, [data.view(np.uint8).reshape(4, -1)], [])
    one, square = np.zeros((), dtype), np.zeros((2, 2), dtype)
    table.gather(np.array(1), [one])
    table.scatter(ints(0, 2), [frozen(one)])
    table.gather(np.arange(4).reshape(2, 2), [square])
    assert square.tolist() == [[1, 1], [1, 1]]


@both
@pytest.mark.parametrize("dtype", ["bool", "uint16", "int64", "float16", "bfloat16", "float8_e5m2", "complex128"])
@pytest.mark.parametrize("row", [(), (0,), (2, 3), (70_000,)])
def test_new_leaves_have_the_dtype_and_the_shape(kernels, dtype, row):
    import torch

    data = np.random.default_rng(0).integers(0, 2, (4, *row)).astype(dtype)
    table = kernels.AddressTable(kernels.BatchFormat((row_type(data.dtype, row),), 0), [4], 0)
    table.attach(0, [data.view(np.uint8).reshape(4, data.nbytes // 4)], [])
    for slots, tensors in itertools.product([np.array(3), ints(), ints(3, 0, 1, 3).reshape(2, 2)], [False, True]):
        (leaf,) = table.gather(slots, None, tensors)
        assert (leaf.shape, str(leaf.dtype).removeprefix("torch.")) == (slots.shape + row, dtype)
        if type(leaf) is not np.ndarray:
            assert tensors
            leaf = leaf.reshape(-1).view(torch.uint8).numpy()
        assert leaf.tobytes() == data[slots].tobytes()


def test_a_tensor_is_filled_only_if_its_memory_is_the_rows():
    import torch

    table, leaf = small_table(_native)
    out = torch.zeros(3, 4, dtype=torch.uint8)
    table.gather(ints(4, 1), [out[1:]])
    assert out.tolist() == [[0] * 4, *leaf[[4, 1]].tolist()]
    for bad in (out, out[:2].T, out[0].expand(2, 4), out[:2].to("meta"), out[:2].to_sparse()):
        with pytest.raises(ValueError, match=r"bytes|contiguous"):
            table.gather(ints(0, 1), [bad])


@both
@quick
@given(seed=SEEDS, length=st.sampled_from([0, 7, 3000, 1 << 21]), count=st.integers(0, 20))
def test_copy_spans_is_a_loop_of_slices(kernels, seed, length, count):
    rng = np.random.default_rng(seed)
    source, out = frozen(noise(rng, min(length, 3000))), np.zeros(length, np.uint8)
    sizes = rng.integers(0, len(source) + 1, count)
    starts, places = rng.integers(0, len(source) - sizes + 1), rng.integers(0, length - sizes + 1)
    expected = out.copy()
    for start, size, place in zip(starts, sizes, places, strict=True):
        expected[place : place + size] = source[start : start + size]
    kernels.copy_spans(source, starts, sizes, out, places)
    assert np.array_equal(out, expected)


@both
@pytest.mark.parametrize(
    "span", [(-1, 1, 0), (0, -1, 0), (0, 1, -1), (6, 1, 0), (0, 5, 0), (0, 1, 4), (2**63 - 1,) * 3, (0, -(2**63), 0)]
)
def test_copy_spans_stays_inside_both_arrays(kernels, span):
    (start, size, place), memory = map(ints, span), zeros(12)
    with pytest.raises(ValueError, match="outside"):
        kernels.copy_spans(np.ones(6, np.uint8), start, size, memory[4:8], place)
    assert not memory.any()


@both
def test_rows_need_not_be_aligned(kernels):
    table, leaf = small_table(kernels)
    rows, out = np.frombuffer(b"\0" + ints(3, -5).tobytes(), np.int64, offset=1), np.zeros((2, 4), np.uint8)
    table.gather(rows, [out])
    assert np.array_equal(out, leaf[[3, 0]])


@both
def test_very_many_leaves(kernels):
    count = 100_000 if kernels is _native else 2000
    data, out = noise(np.random.default_rng(0), count, 3, 2), np.zeros((count, 2, 2), np.uint8)
    table = byte_table(kernels, [2] * count, [3], 0)
    table.attach(0, list(data), [])
    table.gather(ints(2, 0), list(out))
    assert np.array_equal(out, data[:, [2, 0]])


@both
def test_segments_cost_nothing_until_attached(kernels):
    lengths = np.arange(20_000) % 3
    table = byte_table(kernels, [1] * 20_000, lengths.tolist(), 0)
    table.attach(19_999, [np.full((1, 1), 7, np.uint8)] * 20_000, [])
    table.prefetch(ints(-1))
    with pytest.raises(NeedsMapping):
        table.prefetch(ints(-2))


@both
def test_no_segments(kernels):
    table = byte_table(kernels, [4], [], 0)
    assert table.gather(ints())[0].shape == (0, 4)
    with pytest.raises(IndexError, match=r"^index 0 is out of range for 0 rows$"):
        table.gather(ints(0), [np.empty(1, np.int32)])


@both
def test_a_missing_segment_leaves_everything_as_it_was(kernels):
    table = byte_table(kernels, [1], [2, 2], 1)
    leaf, out, rows = np.ones((2, 1), np.uint8), np.zeros(2, np.uint8), ints(0, 2)
    table.attach(0, [leaf], [leaf.ravel()])
    with pytest.raises(NeedsMapping):
        table.gather(rows, [out])
    with pytest.raises(NeedsMapping):
        table.scatter(rows, [out])
    with pytest.raises(NeedsMapping):
        table.gather_spans(0, rows, ints(0, 0), ints(1, 1), out, ints(0, 1))
    assert (out.tolist(), leaf.tolist()) == ([0, 0], [[1], [1]])
    with pytest.raises(IndexError):
        table.gather(ints(2, 4), [out])
    table.attach(1, [leaf * 2], [leaf.ravel()])
    table.attach(1, [leaf * 3], [leaf.ravel()])
    table.gather(rows, [out])
    assert out.tolist() == [1, 2]


@both
@pytest.mark.parametrize("bad", [7, 5, -6, 2**63 - 1, -(2**63)])
def test_a_row_out_of_range_is_named_before_a_byte_moves(kernels, bad):
    table, leaf = small_table(kernels)
    rows, array, ones = ints(1, bad, 9), np.zeros(12, np.uint8), ints(1, 1, 1)
    for call in (
        lambda: table.gather(rows, [array]),
        lambda: table.scatter(rows, [array]),
        lambda: table.prefetch(rows),
        lambda: table.gather_spans(0, rows, ones, ones, array, ones),
    ):
        with pytest.raises(IndexError, match=f"^index {bad} is out of range for 5 rows$"):
            call()
    assert not array.any()
    assert leaf.ravel().tolist() == list(range(20))


@both
def test_a_read_only_leaf_refuses_the_whole_scatter(kernels):
    leaves = [np.zeros((2, 1), np.uint8) for _ in range(4)]
    table = byte_table(kernels, [1, 1], [2, 2], 0)
    table.attach(0, leaves[:2], [])
    table.attach(1, [leaves[2], frozen(leaves[3])], [])
    with pytest.raises(ValueError, match="read-only"):
        table.scatter(ints(0, 3), [np.ones(2, np.uint8)] * 2)
    assert not np.any(leaves)
    table.scatter(ints(0, 1), [np.ones(2, np.uint8)] * 2)
    assert np.all(leaves[:2])


def zeros(*shape):
    return np.zeros(shape, np.uint8)


def spans(table, start=0, size=1, place=0, values=0):
    return table.gather_spans(values, ints(0), ints(start), ints(size), zeros(4), ints(place))


MISUSES = [
    (ValueError, lambda k, p: byte_table(k, [1], [-1], 0)),
    (ValueError, lambda k, p: byte_table(k, [1], [1], -1)),
    (OverflowError, lambda k, p: byte_table(k, [1], [2**62, 2**62], 0)),
    (IndexError, lambda k, p: p.attach(1, [], [])),
    (IndexError, lambda k, p: p.attach(-1, [], [])),
    (ValueError, lambda k, p: byte_table(k, [2], [3], 0).attach(0, [], [])),
    (ValueError, lambda k, p: byte_table(k, [2], [3], 1).attach(0, [zeros(3, 2)], [])),
    (ValueError, lambda k, p: byte_table(k, [2], [3], 1).attach(0, [zeros(3, 2)], [zeros(4)[::2]])),
    (ValueError, lambda k, p: byte_table(k, [2], [3], 0).attach(0, [zeros(2, 2)], [])),
    (ValueError, lambda k, p: byte_table(k, [2], [3], 0).attach(0, [zeros(6)], [])),
    (ValueError, lambda k, p: byte_table(k, [2], [3], 0).attach(0, [zeros(3, 4)[:, ::2]], [])),
    (ValueError, lambda k, p: byte_table(k, [2], [3], 0).attach(0, [np.zeros((3, 2))], [])),
    (TypeError, lambda k, p: p.gather([0], [zeros(4)])),
    (TypeError, lambda k, p: p.gather(np.zeros(1), [zeros(4)])),
    (TypeError, lambda k, p: p.gather(np.zeros(2, np.int32), [zeros(4)])),
    (TypeError, lambda k, p: p.gather(np.zeros(1, ">i8"), [zeros(4)])),
    (TypeError, lambda k, p: p.gather(np.zeros(4, ml_dtypes.bfloat16), [zeros(4)])),
    (TypeError, lambda k, p: p.gather(ints(0), [3])),
    (TypeError, lambda k, p: p.scatter(ints(0), [None])),
    (TypeError, lambda k, p: p.gather()),
    (TypeError, lambda k, p: p.scatter(ints(0))),
    (TypeError, lambda k, p: k.pick(None)),
    (TypeError, lambda k, p: k.BatchFormat((), {}).pack({}, ())),
    (TypeError, lambda k, p: k.BatchFormat((), {}).buffers({})),
    ((TypeError, AttributeError), lambda k, p: k.AddressTable([4], [1], 0)),
    (ValueError, lambda k, p: k.copy_spans(zeros(4), ints(0, 0), ints(1), zeros(4), ints(0))),
    (ValueError, lambda k, p: k.copy_spans(zeros(4), ints(0), ints(1), frozen(zeros(4)), ints(0))),
    (ValueError, lambda k, p: k.copy_spans(zeros(4)[::2], ints(0), ints(1), zeros(4), ints(0))),
    (ValueError, lambda k, p: p.gather(ints(0, 1, 2)[::2], [zeros(8)])),
    (ValueError, lambda k, p: p.gather(ints(0), [])),
    (ValueError, lambda k, p: p.gather(ints(0, 1), [zeros(4)])),
    (ValueError, lambda k, p: p.gather(ints(0), [zeros(8)[::2]])),
    (ValueError, lambda k, p: p.gather(ints(0), [zeros(2, 2).T])),
    (ValueError, lambda k, p: p.gather(ints(0), [frozen(zeros(4))])),
    (ValueError, lambda k, p: p.scatter(ints(0, 1), [zeros(12)])),
    (IndexError, lambda k, p: spans(p, values=1)),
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


@pytest.mark.parametrize("size", [-1, 1.0, 2**64])
def test_the_native_kernels_refuse_a_row_size_that_is_none(size):
    with pytest.raises((TypeError, OverflowError)):
        byte_table(_native, [size], [1], 0)


def test_both_refuse_misuse_with_the_same_errors():
    for kernels, (error, misuse) in itertools.product([_native, numpy_kernels], MISUSES):
        with pytest.raises(error):
            misuse(kernels, small_table(kernels)[0])


@both
def test_a_table_keeps_its_leaves_alive_and_nothing_else(kernels):
    leaf, out, rows = zeros(5, 4), zeros(4), ints(0)
    table = byte_table(kernels, [4], [5], 0)
    table.attach(0, [leaf], [])
    table.gather(rows, [out])
    with pytest.raises(ValueError, match="4 bytes"):
        table.gather(ints(0, 1), [out])
    watched = [weakref.ref(array) for array in (leaf, out, rows)]
    del leaf, out, rows
    gc.collect(0)
    assert [ref() is None for ref in watched] == [False, True, True]
    del table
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
