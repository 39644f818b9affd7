"""From an index to row numbers, and from row numbers to runs, against plain NumPy."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.kernels import both, frozen, ints

from memmapdict.engine.runs import Runs
from memmapdict.engine.selection import Selection
from memmapdict.kernels import _native
from memmapdict.kernels.reasons import NeedsChecking

quick = settings(max_examples=200, derandomize=True, deadline=None, database=None)
INTS = [np.int8, np.int16, np.int32, np.int64, np.longlong, np.uint8, np.uint16, np.uint32, np.uint64, np.ulonglong]
ENDS = st.none() | st.integers(-7, 7) | st.sampled_from([2**63 - 1, -(2**63), 2**70, -(2**70)])
SLICES = st.builds(slice, ENDS, ENDS, ENDS.filter(lambda step: step != 0))
FIVE = Selection.run((5,), 10)


@st.composite
def selections(draw):
    """A selection with any strides, with or without a base, and its row numbers."""
    shape = tuple(draw(st.lists(st.integers(0, 5), min_size=1, max_size=3)))
    strides = tuple(draw(st.integers(-6, 6)) for _ in shape)
    base = draw(st.sampled_from([None, frozen(np.arange(200) * 7 + 2**40)]))
    numbers = 100 + np.tensordot(strides, np.indices(shape), 1)
    return Selection(shape, strides, 100, base), numbers if base is None else base[numbers]


def assert_same(found, expected):
    assert (type(found), found.dtype, found.flags.c_contiguous) == (np.ndarray, np.int64, True)
    assert (found.shape, found.tolist()) == (np.shape(expected), expected.tolist())


@both
@quick
@given(pair=selections(), data=st.data())
def test_pick_is_numpy_indexing(kernels, pair, data):
    selection, numbers = pair
    indices = [..., data.draw(SLICES), ints(), ints().reshape(2, 0)]
    if length := len(numbers):
        positions = data.draw(st.lists(st.integers(-length, length - 1), min_size=1, max_size=6))
        indices += [positions[0], positions, ints(*positions), ints(*positions, *positions).reshape(2, -1)]
    for index in indices:
        try:
            assert_same(kernels.pick(selection, index), numbers[index])
        except NeedsChecking:
            assert not numbers.size
        assert_same(selection.pick(index), numbers[index])


@both
@pytest.mark.parametrize("dtype", INTS)
def test_every_int_dtype_at_its_limits_and_any_stride(kernels, dtype):
    limits, length = np.iinfo(dtype), 2**62
    positions = np.array([max(limits.min, -length), 0, 1, min(limits.max, length - 1)], dtype)
    unaligned = np.frombuffer(b"\0" + positions.tobytes(), dtype, offset=1)
    for index in (positions, positions[::-1], positions[::3], np.broadcast_to(positions[3], 5), unaligned):
        found = kernels.pick(Selection.run((length,)), index)
        assert_same(found, ints(*[position % length for position in index.tolist()]))
        assert not np.shares_memory(found, index)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.int64])
def test_tensors_of_signed_ints(dtype):
    index = torch.tensor([[9, 9], [4, -5], [-1, 2]], dtype=dtype)[1:]
    assert_same(_native.pick(FIVE, index), ints([14, 10], [14, 12]))


@both
@pytest.mark.parametrize(
    "index",
    [
        *[ints(1, 2).astype(">i8"), ints([0, 1], [2, 3]).T, ints([0, 1, 2], [2, 3, 4])[:, ::2], np.array(3), []],
        *[torch.tensor([[0, 1], [2, 3]]).T, torch.tensor([1, 2]).expand(2, 2), torch.tensor([1, 2, 3])[::2]],
        *[torch.tensor([1, 2])._neg_view(), torch.tensor(3), torch.zeros(0, dtype=torch.int64), [np.int64(1)]],
    ],
)
def test_an_unusual_index_is_picked_rightly_or_not_at_all(kernels, index):
    expected = np.arange(10, 15)[np.array(index if type(index) is list else index.tolist(), np.int64)]
    try:
        found = kernels.pick(FIVE, index)
    except NeedsChecking:
        found = FIVE.pick(index)
    assert_same(found, expected)


@both
@pytest.mark.parametrize(
    "index",
    [
        *[wrap(bad) for bad in (5, -6, 2**63 - 1, -(2**63)) for wrap in (int, lambda n: [0, n], lambda n: ints(n, 0))],
        *[2**63, 2**64 - 1, -(2**70), [2**64 - 1], [2**63, -1], torch.tensor([5]), torch.tensor([-6])],
        *[np.array([np.iinfo(dtype).max], dtype) for dtype in INTS],
        *[True, [True], [0, True], np.ones(5, bool), torch.ones(5, dtype=bool), torch.ones(5, dtype=torch.uint8)],
        *[None, "a", 1.0, [1.0], [[1]], (1,), b"\1", np.ones(1), ints(1).astype("m8[s]"), np.array([1], object)],
        *[torch.ones(1), torch.tensor([1]).to("meta"), torch.tensor([1]).to_sparse(), np.ma.array([1], mask=True)],
    ],
    ids=lambda index: type(index).__name__,
)
def test_what_is_out_of_range_or_no_position_needs_checking(kernels, index):
    for selection in (FIVE, Selection.of(np.arange(5)), Selection.run((5, 0)), Selection((5,), (0,), 0, None)):
        with pytest.raises(NeedsChecking):
            kernels.pick(selection, index)


@both
def test_one_row_no_rows_and_a_base_that_is_no_array(kernels):
    assert_same(kernels.pick(Selection.run((), 2), ...), np.array(2))
    assert_same(kernels.pick(Selection.run((), 2, ints(7, 8, 9)), ...), np.array(9))
    for selection, index in [
        *[(Selection.run(()), index) for index in (0, slice(None), [0])],
        *[(Selection.run((0,)), index) for index in (0, -1, [0])],
        (Selection.run((2,), 0, FIVE), 0),
    ]:
        with pytest.raises(NeedsChecking):
            kernels.pick(selection, index)


@both
def test_a_selection_that_leaves_its_base_is_not_followed(kernels):
    with pytest.raises((NeedsChecking, IndexError)):
        kernels.pick(Selection.run((3,), 1, np.arange(9)[:3]), 2)


@both
def test_more_row_numbers_than_memory_holds(kernels):
    with pytest.raises(MemoryError):
        kernels.pick(Selection.run((2**58,)), ...)


@both
@quick
@given(lengths=st.lists(st.sampled_from([0, 0, 1, 1, 2, 7, 1000, 2**40]), max_size=60), seed=st.integers(0, 999))
def test_runs_of_any_lengths(kernels, lengths, seed):
    runs, starts = Runs(lengths), np.cumsum([0, *lengths])
    rng = np.random.default_rng(seed)
    cases = [(run, at, n) for run, n in enumerate(lengths) if n for at in (0, int(rng.integers(n)), n - 1)]
    expected = rng.permutation(ints(*cases).reshape(-1, 3)).T
    numbers = starts[expected[0]] + expected[1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("memmapdict.kernels.find_runs", kernels.find_runs)
        assert_same(runs.find(numbers), expected)
        assert_same(runs.find(numbers.reshape(3, len(numbers) // 3)), expected.reshape(3, 3, len(numbers) // 3))
        if cases:
            assert_same(runs.find(np.array(numbers[0])), expected[:, 0])
        assert [(run, where.tolist(), positions.tolist()) for run, where, positions in runs.split(numbers)] == [
            (run, np.flatnonzero(expected[0] == run).tolist(), expected[1, expected[0] == run].tolist())
            for run in np.flatnonzero(lengths)
        ]
        for bad in (-1, runs.total, runs.total + 1, 2**63 - 1, -(2**63)):
            with pytest.raises(IndexError, match="no run"):
                runs.find(ints(*numbers, bad))


def test_find_runs_trusts_none_of_its_arrays():
    def find(starts=(0, 2, 4), guide=(0, 1, 1), shift=1, found=None):
        _native.find_runs(ints(*starts), ints(*guide), shift, ints(3), ints(0, 0, 0) if found is None else found)

    find()
    for guide in [(), (0,), (0, -1, 1), (0, 2, 2), (0, 2**62, 2**62)]:
        with pytest.raises(IndexError):
            find(guide=guide)
    for wrong in [{"starts": ()}, {"shift": 64}, {"found": ints(0, 0)}, {"found": frozen(ints(0, 0, 0))}]:
        with pytest.raises(ValueError, match=r"do not fit|read-only"):
            find(**wrong)
