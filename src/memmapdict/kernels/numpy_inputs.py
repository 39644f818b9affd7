"""csrc/pick.c, runs.c and format.c in NumPy: the kernels that look at indices and batches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from memmapdict.kernels.interface import Tree
from memmapdict.kernels.reasons import NeedsChecking
from memmapdict.kernels.types import INT64, Array, RowType, Shape

_SMALL_BYTES = 1 << 18


def pick(selection: Any, index: Any, /) -> Array:
    """The row numbers at an int, a slice, `...`, or a list or array of ints, along the first dim of a `Selection`.

    They are a new C-contiguous array. Any other index, one out of range, or a `base` that is no array `NeedsChecking`.
    """
    shape, strides = selection.shape or (1,), selection.strides or (0,)
    if not selection.shape:
        index = 0 if index is Ellipsis else None
    if index is Ellipsis or type(index) is slice:
        found = np.arange(*(slice(None) if index is Ellipsis else index).indices(shape[0]), dtype=INT64)
    elif type(index) in (int, np.ndarray) or (type(index) is list and set(map(type, index)) == {int}):
        found = np.asarray(index)
        if found.dtype.kind not in "iu" or int(found.min(initial=0)) < -shape[0]:
            raise NeedsChecking
        if found.size and int(found.max()) >= shape[0]:
            raise NeedsChecking
        found = found.astype(INT64) % max(shape[0], 1)
    else:
        raise NeedsChecking
    found = found * strides[0] + selection.offset
    for size, stride in zip(shape[1:], strides[1:], strict=True):
        found = np.add.outer(found, np.arange(size, dtype=INT64) * stride)
    if selection.base is not None and type(selection.base) is not np.ndarray:
        raise NeedsChecking
    return np.asarray(found if selection.base is None else selection.base[found], order="C")


def find_runs(starts: Array, guide: Array, shift: int, numbers: Array, found: Array, /) -> None:
    """Fill the three rows of `found` with each number's run, its position in that, and that run's length.

    `starts` ends with the total. `guide[i]` is the run of the number `i << shift`, which only speeds the search.
    """
    if numbers.size and (numbers.min() < 0 or numbers.max() >= starts[-1]):
        raise IndexError("a number is in no run")
    owners = starts.searchsorted(numbers, side="right") - 1
    found[...] = owners, numbers - starts[owners], starts[owners + 1] - starts[owners]


def slots_in_runs(
    found: Array, entries: Array, items: int, scale: int, segments: Array, bounds: Array, slots: Array, /
) -> int:
    """Fill `slots` for the numbers that `find_runs` found in the rows of a variable leaf, given those rows' entries.

    A slot holds `items` values, and a row has `scale` of them for each of its size. `segments` has the segment of each
    number, or is empty for the first; a segment's slots run between two `bounds`. Returns the first number whose entry
    does not fit its run or its segment, or -1.
    """
    at = segments if segments.size else 0
    slots[...] = bounds[at] + entries[:, 0] // items + found[1]
    wrong = np.flatnonzero((entries[:, 0] < 0) | (slots >= bounds[at + 1]) | (entries[:, 1] * scale != found[2]))
    return int(wrong[0]) if wrong.size else -1


def steps_around(
    found: Array, starts: Array, lengths: Array, stride: int, offsets: Array, positions: Array, beyond: Array, /
) -> None:
    """The steps of windows, from what `find_runs` found for them: their episodes, and which window of those each is.

    Window w of an episode has its steps `w * stride + offsets`, each moved to the nearest that the episode has.
    `positions` gets them with the episode's start added, and the bools of `beyond` say which were moved.
    """
    episodes, windows, _ = found.reshape(3, -1, 1)
    if not positions.size == beyond.size == len(episodes) * offsets.size or len(starts) != len(lengths):
        raise ValueError("the arrays do not fit each other")
    if episodes.min(initial=0) < 0 or episodes.max(initial=-1) >= len(starts):
        raise IndexError("a window is in no episode")
    wanted = windows * stride + offsets.ravel()
    steps = np.minimum(np.maximum(wanted, 0), lengths[episodes] - 1)
    positions[...] = (steps + starts[episodes]).reshape(positions.shape)
    beyond[...] = (steps != wanted).reshape(beyond.shape)


def nest(
    tree: Tree | int, leaves: Sequence[Any], leaf_type: type | None, make_leaf: Any, make_group: Any, shape: Shape, /
) -> Any:
    """The tree with a leaf at each position, as nested dicts or as what `make_group(dict, shape)` makes of each.

    If there is a `leaf_type`, a leaf of another type is first replaced by `make_leaf(leaf, shape)`.
    """
    if isinstance(tree, int):
        return leaves[tree] if leaf_type in (None, type(leaves[tree])) else make_leaf(leaves[tree], shape)
    nodes = {name: nest(branch, leaves, leaf_type, make_leaf, make_group, shape) for name, branch in tree.items()}
    return make_group(nodes, shape) if make_group else nodes


class BatchFormat:
    """See `interface.BatchFormat`. Here numbers and tensors always need checking, which makes arrays of them."""

    def __init__(self, leaves: tuple[RowType, ...], tree: Tree | int | None, /) -> None:
        self.leaves, self._tree = leaves, tree

    def pack(self, batch: Any, shape: Shape, copy: bool, /) -> tuple[list[Any], int]:
        arrays = self._arrays(batch)
        for array, leaf in zip(arrays, self.leaves, strict=True):
            if shape[:1] == (-1,) and array.ndim == len(shape) + len(leaf.shape):
                shape = (len(array), *shape[1:])
            if array.shape not in (shape + leaf.shape, leaf.shape):
                raise NeedsChecking
            if array.dtype == bool and array.view(np.uint8).max(initial=0) > 1:
                raise NeedsChecking
        if shape[:1] == (-1,) or sum(array.nbytes for array in arrays) > _SMALL_BYTES:
            raise NeedsChecking
        return [array.copy() for array in arrays] if copy else arrays, shape[0] if shape else 1

    def buffers(self, out: Any, shape: Shape, /) -> list[Any]:
        arrays = self._arrays(out)
        for array, leaf in zip(arrays, self.leaves, strict=True):
            owner = array.base if type(array.base) is np.ndarray else array
            if array.shape != shape + leaf.shape or not array.flags.writeable or not owner.flags.owndata:
                raise NeedsChecking
        return arrays

    def _arrays(self, batch: Any) -> list[Array]:
        arrays: list[Any] = [None] * len(self.leaves)
        nodes = [(batch, self._tree)]
        for node, tree in nodes:
            if type(tree) is int:
                if type(node) is not np.ndarray or node.dtype != self.leaves[tree].dtype or not node.flags.c_contiguous:
                    raise NeedsChecking
                arrays[tree] = node
            elif type(tree) is dict and type(node) is dict and node.keys() == tree.keys():
                nodes += [(node[name], branch) for name, branch in tree.items()]
            else:
                raise NeedsChecking
        return arrays
