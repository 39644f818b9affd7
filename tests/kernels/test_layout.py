"""The kernels that lay out variable rows, place tokens, and nest leaves."""

import sys

import numpy as np
import pytest
from support.kernels import both, ints


@both
@pytest.mark.parametrize(
    ("rows", "with_starts", "items", "expected"),
    [
        ([[7, 2], [0, 0], [3, 5]], True, 3, ([28, 0, 12], [24, 0, 60], [0, 24, 24], [0, 2, 2, 7], 84, 0, 5)),
        ([[7, 2], [1, 3]], False, 1, ([0, 56], [56, 12], [0, 56], [0, 7, 8], 68, 1, 7)),
        ([[2**40, 2**40, 0]], False, 1, ([0], [0], [0], [0, 2**40], 0, 2**40, 2**40)),
        ([[5]], False, 0, ([0], [0], [0], [0, 5], 0, 5, 5)),
        (np.empty((0, 2)), True, 1, ([], [], [], [0], 0, 0, 0)),
    ],
)
def test_rows_are_laid_end_to_end(kernels, rows, with_starts, items, expected):
    found = kernels.lay_out(np.array(rows, np.int64), with_starts, items, 4)
    assert tuple(np.asarray(part).tolist() for part in found) == expected


@both
@pytest.mark.parametrize(
    "rows", [[[-1, 1]], [[0, -1]], [[0, -1, 0]], [[2**62, 0]], [[0, 2**62]], [[0, 2**32, 2**32]], [[0, 2**60]] * 4]
)
def test_a_damaged_entry_cannot_wrap_round_to_a_sound_one(kernels, rows):
    with pytest.raises(OverflowError):
        kernels.lay_out(np.array(rows, np.int64), True, 1, 4)


@both
@pytest.mark.parametrize(("entry", "wrong"), [((4, 3), -1), ((4, 2), 1), ((8, 3), 1), ((-2, 3), 1), ((2**62, 3), 1)])
def test_a_token_is_placed_only_if_its_row_has_not_moved(kernels, entry, wrong):
    found, slots = np.array([[0, 1], [1, 2], [2, 3]]), ints(0, 0)
    assert kernels.slots_in_runs(found, np.array([(0, 2), entry]), 2, 1, ints(0, 1), ints(0, 10, 15), slots) == wrong
    assert wrong >= 0 or slots.tolist() == [1, 14]


@both
def test_leaves_are_nested_and_those_of_another_type_are_made_anew(kernels):
    tree, leaves = {"b": 1, "g": {"a": 0, "none": {}}}, ["x", 5]
    assert kernels.nest(tree, leaves, None, None, None, ()) == {"b": 5, "g": {"a": "x", "none": {}}}
    found = kernels.nest(tree, leaves, str, lambda *given: given, lambda nodes, shape: [*nodes.values(), shape], (3,))
    assert found == [(5, (3,)), ["x", [(3,)], (3,)], (3,)]
    assert tree == {"b": 1, "g": {"a": 0, "none": {}}}


@both
def test_a_nest_that_fails_keeps_no_leaf(kernels):
    leaves = [[], 5]
    before = sys.getrefcount(leaves[0])
    with pytest.raises(ZeroDivisionError):
        kernels.nest({"g": {"a": 0}, "b": 1}, leaves, list, lambda *_: 1 / 0, None, ())
    after = sys.getrefcount(leaves[0])
    assert after == before
