"""Large reads and writes go a bounded block at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from memmapdict.kernels.types import Shape

#: How much is held in memory at a time.
BLOCK_BYTES = 1 << 25
#: And how many rows, each of which needs a row number.
BLOCK_ROWS = 1 << 20


def pieces(shape: Shape, most: int) -> Iterator[tuple[int | slice, ...]]:
    """Basic indices that cover `shape` in C order, each with at most `most` elements (and at least one)."""
    if math.prod(shape) <= max(most, 1):
        yield ()
        return
    dim = next(dim for dim in range(len(shape)) if math.prod(shape[dim + 1 :]) <= max(most, 1))
    step = max(most // math.prod(shape[dim + 1 :]), 1)
    for outer in np.ndindex(*shape[:dim]):
        for start in range(0, shape[dim], step):
            yield (*outer, slice(start, min(start + step, shape[dim])))
