"""The tree of priorities, in NumPy. csrc/sumtree.c gives the same bits.

`leaves` is float64, padded with zeros to a multiple of 8. Each level above has a node for every 8 of the level below,
and is padded likewise; the last level holds only the root. The first half of `nodes` has the levels end to end as
sums, and the second half as the least value that is above zero (or zero).
"""

from __future__ import annotations

import numpy as np

from memmapdict.kernels.types import Array

FAN = 8


def padded(count: int) -> int:
    return -(-count // FAN) * FAN


def level_sizes(leaves: int) -> list[int]:
    """The number of nodes in each level above this many leaves, without the padding."""
    sizes = [leaves // FAN]
    while sizes[-1] > 1:
        sizes.append(padded(sizes[-1]) // FAN)
    return sizes


def node_count(leaves: int) -> int:
    return 2 * sum(map(padded, level_sizes(leaves)))


def tree_set(leaves: Array, nodes: Array, slots: Array, values: Array, /) -> None:
    """Set leaves, the last of repeated slots winning, and sum the nodes above them afresh."""
    levels = _levels(leaves, nodes)
    if slots.size != values.size:
        raise ValueError("each slot needs one value")
    if slots.size and (slots.min() < 0 or slots.max() >= len(leaves)):
        raise IndexError("a slot is out of range")
    at, last = np.unique(slots[::-1], return_index=True)
    leaves[at] = values[::-1][last]
    below = (leaves, leaves)
    for level in levels:
        at = at // FAN if len(at) < 2 else np.unique(at // FAN)
        level[0][at] = below[0].reshape(-1, FAN)[at].cumsum(axis=1)[:, -1]
        bits = below[1].view(np.uint64).reshape(-1, FAN)[at] - np.uint64(1)  # in the values' order, with zero last
        level[1][at] = (bits.min(axis=1) + np.uint64(1)).view(np.float64)
        below = level


def tree_values(values: Array, alpha: float, limit: float, /) -> int:
    """Raise priorities to the power alpha in place, and return their number; or the position of one out of range."""
    if (wrong := np.flatnonzero(~((values >= 0) & (values < limit)))).size:
        return int(wrong[0])
    with np.errstate(under="ignore"):
        values[:] = np.where(values > 0, np.float_power(values, alpha), 0)  # unlike `power`, always the C library's
    return len(values)


def tree_draw(
    leaves: Array,
    nodes: Array,
    first: int,
    stop: int,
    capacity: int,
    beta: float,
    points: Array,
    ids: Array,
    weights: Array,
    /,
) -> int:
    """For each point in [0, 1), find the leaf at that share of the total. This uses up `points`.

    Through rounding, or a writer in mid-update, that may be a leaf of zero, or no slot of the ids `[first, stop)`. The
    others give their ids and float32 importance weights, from the start of those arrays. Returns how many they are.
    """
    levels = _levels(leaves, nodes)
    sums = [leaves, *(level[0] for level in levels)]
    if not points.size == ids.size == weights.size or not 0 <= first <= stop or capacity < 1:
        raise ValueError("each point needs one id and one weight, in a ring that can be")
    rest, at, each = points * sums[-1][0], np.zeros(len(points), np.int64), np.arange(len(points))
    before = np.zeros((len(points), FAN))
    for level in reversed(range(len(sums) - 1)):
        before[:, 1:] = sums[level].reshape(-1, FAN)[at, :-1].cumsum(axis=1)
        passed = (before[:, 1:] <= rest[:, None]).sum(axis=1)
        rest -= before[each, passed]
        at = np.minimum(at * FAN + passed, (len(sums[level - 1]) // FAN if level else len(leaves)) - 1)
    values, positions = leaves[at], (at - first) % capacity
    sound = (values > 0) & (positions < stop - first)
    values, kept = values[sound], int(sound.sum())
    ids[:kept] = first + positions[sound]
    weights[:kept] = weights_of(values, float(levels[-1][1][0]), beta)
    return kept


def even_draw(first: int, stop: int, points: Array, ids: Array, /) -> None:
    """`tree_draw` with no tree: for each point in [0, 1), the id at that share of `[first, stop)`."""
    if points.size != ids.size or not 0 <= first < stop:
        raise ValueError("each point needs one id, in a ring that has rows")
    ids[:] = points * (stop - first)
    ids += first


def weights_of(values: Array, least: float, beta: float) -> Array:
    """`least` is the tree's least value, which may be a moment older or newer than `values`."""
    with np.errstate(under="ignore"):
        return np.float_power(values.min(initial=least if least > 0 else np.inf) / values, beta).astype(np.float32)


def _levels(leaves: Array, nodes: Array) -> list[tuple[Array, Array]]:
    if not len(leaves) or len(leaves) % FAN or len(nodes) != node_count(len(leaves)):
        raise ValueError("the nodes do not fit the leaves")
    levels, start, halves = [], 0, nodes.reshape(2, -1)
    for size in map(padded, level_sizes(len(leaves))):
        levels.append((halves[0, start : start + size], halves[1, start : start + size]))
        start += size
    return levels
