"""Where the episodes of some steps start. *Edges* are those positions, in order, and then the number of steps."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from memmapdict.batch.blocks import BLOCK_ROWS
from memmapdict.engine.selection import Selection
from memmapdict.kernels.types import INT64, Array


def edges_within(edges: Array, rows: Selection) -> Array:
    """The edges of some rows in C order, from the edges of all the row numbers of their source."""
    if not rows.consecutive:
        flat = rows.flatten(0, len(rows.shape))
        return edges_of_runs(flat, lambda numbers: np.diff(edges.searchsorted(numbers, side="right")) != 0)
    start, stop = rows.offset, rows.offset + rows.size
    if (start, stop) == (edges[0], edges[-1]):
        return edges - start
    return enclosed(edges[edges.searchsorted(start, side="right") : edges.searchsorted(stop)] - start, rows.size)


def edges_of_lines(rows: Selection) -> Array | None:
    """The edges of each line along the last dim, if there are several dims."""
    return np.arange(0, rows.size + 1, rows.shape[-1] or 1) if len(rows.shape) > 1 else None


def edges_of_runs(steps: Selection, differ: Callable[[Array], Array], block: int = BLOCK_ROWS) -> Array:
    """`differ(numbers)` tells for each row but the first whether it starts a run. It gets about `block` at a time."""
    found = [np.empty(0, INT64)]
    for first in range(0, steps.size - 1, block):
        found.append(np.flatnonzero(differ(steps.pick(slice(first, first + block + 1)))) + first + 1)
    return enclosed(np.concatenate(found), steps.size)


def enclosed(inner: Array, size: int) -> Array:
    """The edges of `size` steps, from those that lie between two steps."""
    return np.concatenate([[0], inner, [size]], dtype=INT64) if size else np.zeros(1, INT64)
