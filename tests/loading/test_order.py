import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.loading import flat

from memmapdict.loading.order import MIXED_BLOCKS, RankShare, Shuffle, cumulative, order_of
from memmapdict.loading.shuffle import derive, permute


def check_even(counts, expected=None):
    """Pearson's statistic lies within 4.5 sigma of its mean, on both sides: too even is as wrong as too uneven."""
    counts = np.ravel(counts)
    expected = counts.mean() if expected is None else expected
    freedom = len(counts) - 1
    ratio = ((counts - expected) ** 2 / expected).sum() / freedom
    variance = 2 / (9 * freedom)  # of the cube root, which is near normal (Wilson and Hilferty)
    assert abs(ratio ** (1 / 3) - (1 - variance)) < 4.5 * math.sqrt(variance)


def epoch(length, batch_size, world_size=1, drop_last=False, key=1, shuffle=True, block=None, bounds=None):
    shares = [RankShare(length, batch_size, drop_last, rank, world_size) for rank in range(world_size)]
    orders = [order_of(share, Shuffle(key, shuffle, block, bounds)) for share in shares]
    return [[order.rows(batch).tolist() for batch in range(shares[0].batches)] for order in orders]


@pytest.mark.parametrize("length", [0, 1, 2, 4096, 4097, 8191, 8192, 8193, 65537, 300_001])
def test_it_is_a_permutation(length):
    assert np.array_equal(np.sort(permute(5, length, np.arange(length))), np.arange(length))


def test_the_order_is_pinned_as_saved_states_depend_on_it():
    assert permute(derive(0, 0), 10, np.arange(10)).tolist() == [2, 5, 4, 1, 0, 3, 7, 9, 6, 8]
    assert permute(derive(0, 0), 10**12, np.arange(3)).tolist() == [902744373155, 778617899312, 641507302132]


@pytest.mark.parametrize("length", [2, 3, 4, 5])
def test_every_permutation_of_a_few_rows_is_equally_likely(length):
    counts = dict.fromkeys(itertools.permutations(range(length)), 0)
    for number in range(6000):
        counts[tuple(permute(derive(0, number), length, np.arange(length)).tolist())] += 1
    check_even(list(counts.values()))


@pytest.mark.parametrize("length", [17, 4097, 60_000, 10**12 + 39])
def test_rows_are_uniform_and_independent_over_seeds(length):
    bins = 17 if length == 17 else 8
    positions = np.array([0, 1, length // 2, length - 1])
    rows = np.array([permute(derive(seed, 0), length, positions) for seed in range(1500)])
    for column in rows.T:
        check_even(np.bincount(column * bins // length, minlength=bins))
        check_even(np.bincount(column % bins, minlength=bins))
    for other in (1, 2, 3):
        gaps = (rows[:, other] - rows[:, 0]) % length - 1
        check_even(np.bincount(gaps * 16 // (length - 1), minlength=16))


@pytest.mark.parametrize("length", [4097, 8192, 50_000])
def test_an_epoch_has_no_pattern(length):
    """Against position, the next row, the row a grid line on, and the next epoch; in high bits and in low."""
    positions = np.arange(length)
    orders = np.array([permute(derive(3, number), length, positions) for number in range(400_000 // length)])
    line = 1 << (length.bit_length() + 1) // 2
    for first, second in [
        (orders, np.broadcast_to(positions, orders.shape)),
        (orders[:, 1:], orders[:, :-1]),
        (orders[:, line:], orders[:, :-line]),
        (orders[1:], orders[:-1]),
    ]:
        check_even(np.bincount((first * 32 // length * 32 + second * 32 // length).ravel()))
        check_even(np.bincount((first % 32 * 32 + second % 32).ravel()))


def test_seed_and_epoch_are_mixed_not_added():
    assert len({derive(seed, number) for seed in range(-20, 20) for number in range(40)}) == 1600


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(0, 200), st.integers(1, 9), st.integers(1, 7), st.booleans(), st.sampled_from([None, 1, 3, 500]))
def test_ranks_get_disjoint_rows_and_equally_many_batches(length, batch_size, world_size, drop_last, block):
    ranks = epoch(length, batch_size, world_size, drop_last, block=block)
    sizes, rows = [len(batch) for batch in flat(ranks)], flat(flat(ranks))
    assert len(rows) == len(set(rows)) == length - RankShare(length, batch_size, drop_last, 0, world_size).left_out
    assert set(rows) <= set(range(length))
    assert all(size == batch_size if drop_last else 1 <= size <= batch_size for size in sizes)
    if drop_last:
        assert len(rows) == length - length % (batch_size * world_size)
    elif batch_size > 1 and length >= world_size:
        assert len(rows) == length


@pytest.mark.parametrize("block", [None, 7, 1000])
def test_any_batch_can_be_worked_out_alone(block):
    whole = epoch(70_001, 300, 2, block=block)
    assert sorted(flat(flat(whole))) == list(range(70_001))
    for batch in (116, 0, 55):
        order = order_of(RankShare(70_001, 300, False, 1, 2), Shuffle(1, True, block, None))
        assert order.rows(batch).tolist() == whole[1][batch]


def test_a_block_shuffle_reads_few_runs_and_mixes_them():
    rows = np.array(flat(epoch(50_000, 64, block=100)[0]))
    for window in rows[:48_000].reshape(-1, 100 * MIXED_BLOCKS):
        assert (np.diff(np.sort(window)) > 1).sum() <= MIXED_BLOCKS
        assert len(set((window[:64] // 100).tolist())) > 20
    check_even(np.bincount([epoch(23, 23, key=key, block=5)[0][0][0] for key in range(1000)]))


@pytest.mark.parametrize("block", [None, 4])
@pytest.mark.parametrize("first", [0, 17])
def test_the_disk_is_asked_for_every_row_before_it_is_read(block, first):
    share = RankShare(1003, 10, False, 1, 2)
    order, asked = order_of(share, Shuffle(1, True, block, None)), []
    for batch in range(first, share.batches):
        assert batch == first or set(order.rows(batch).tolist()) <= set(asked)
        asked += order.wanted_soon(batch, 1, batch == first).tolist()
    assert len(asked) <= share.size + 1


def test_rows_are_drawn_in_proportion_to_their_weights():
    weights = np.tile([0, 1, 2, 5, 0], 20)
    bounds = cumulative(weights * 1e307, 100)
    rows = flat(flat(flat(epoch(100, 50, 2, key=derive(key), bounds=bounds)) for key in range(400)))
    counts = np.bincount(rows, minlength=100)
    assert not counts[weights == 0].any()
    check_even(counts[weights > 0], weights[weights > 0] / weights.sum() * len(rows))
