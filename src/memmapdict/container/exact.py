"""The quick way to take a small batch that has every key, each with exactly the shape and dtype of its leaf.

It accepts nothing that the general way would refuse, and gives up at the first surprise.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from memmapdict.batch.backends import Tree
from memmapdict.batch.casts import own_memory
from memmapdict.kernels.types import Shape
from memmapdict.schema import Field

#: Up to this size, copying a value is quicker than finding out whether it overlaps its destination.
SMALL_BYTES = 1 << 18


def exact_leaves(batch: Any, tree: Tree, count: int) -> list[Any] | None:
    """What a dict or a TensorDict has for each of a tree's `count` leaves. None if it has any other key."""
    leaves: list[Any] = [None] * count
    tensordict = getattr(sys.modules.get("tensordict"), "TensorDict", None)
    nodes = [(batch, tree)]
    for node, entries in nodes:
        if type(node) is tensordict:
            node = node._tensordict
        elif type(node) is not dict:
            return None
        if len(node) != len(entries):
            return None
        for name, at in entries:
            if type(at) is int:
                leaves[at] = node.get(name)
            else:
                nodes.append((node.get(name), at))
    return leaves


def exact_copies(batch: Any, tree: Tree, fields: Sequence[Field], shape: Shape) -> list[Any] | None:
    """A private copy of each dense leaf, as the copier takes them. None if the batch is not exact."""
    leaves = exact_leaves(batch, tree, len(fields))
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    for at, value in enumerate(leaves or ()):
        if type(value) is tensor:
            value = own_memory(value)
        field = fields[at]
        if type(value) is not np.ndarray or value.dtype != field.numpy or value.shape != shape + field.shape:
            return None
        leaves[at] = value.copy()  # type: ignore[index]
    return leaves
