"""`steps_around`, in C and in NumPy."""

import numpy as np
import pytest

from memmapdict.kernels import _native, numpy_kernels

BOTH = pytest.mark.parametrize("kernels", [_native, numpy_kernels], ids=["native", "numpy"])


def ints(*values):
    return np.array(values, np.int64)


def around(kernels, episodes, windows, offsets, stride=1, lengths=(3, 1, 6), size=None):
    found, shape = ints(episodes, windows, windows), size or (len(episodes), len(offsets))
    positions, beyond = np.full(shape, -1), np.ones(shape, bool)
    kernels.steps_around(found, ints(10, 50, 20), ints(*lengths), stride, ints(*offsets), positions, beyond)
    return positions.tolist(), beyond.astype(int).tolist()


@BOTH
def test_steps_are_moved_to_the_nearest_in_their_episode(kernels):
    assert around(kernels, [0, 1, 2, 2], [0, 0, 1, 2], [2, -1, 0], stride=2) == (
        [[12, 10, 10], [50, 50, 50], [24, 21, 22], [25, 23, 24]],
        [[0, 1, 0], [1, 1, 0], [0, 0, 0], [1, 0, 0]],
    )
    assert around(kernels, [], [], [0]) == ([], [])


@BOTH
def test_it_trusts_none_of_its_arrays(kernels):
    for episode in (3, -1, 2**62):
        with pytest.raises(IndexError, match="in no episode"):
            around(kernels, [0, episode], [0, 0], [0])
    for wrong in ({"size": (1, 1)}, {"size": (1, 3)}, {"lengths": (3, 1)}):
        with pytest.raises(ValueError, match="do not fit"):
            around(kernels, [0], [0], [0, 1], **wrong)
    assert around(kernels, [0], [2**62], [2**63 - 1, -(2**63)], stride=2**62) == ([[12, 10]], [[1, 1]])
