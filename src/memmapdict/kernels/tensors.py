"""The contract of csrc/tensors.c, which moves a batch between a plan and torch's tensors with no array in between.

A small batch takes longer to wrap and unwrap than to copy. Like a shortcut, this may always decline, having changed
nothing, and the general way then gives the same result or the error. So this one, the twin, declines everything.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from memmapdict.kernels.interface import Plan


class Tensors:
    """An index is taken if it is a contiguous int64 array or tensor, not empty, of positions in `[0, length)`.

    A position's row in the plan is `first` more. All is declined if `tensor_type` has no DLPack exchange table, as in
    torch 2.9, or if the plan is not the extension's.
    """

    def __init__(
        self,
        models: tuple[Any, ...],
        tensor_type: type,
        array_type: type,
        allocate: Callable[[int, tuple[int, ...]], Any],
        large_bytes: int,
        most_copied: int,
        /,
    ) -> None:
        """A model is a tensor of no rows of a leaf. From `large_bytes` on, `allocate(leaf, batch_size)` makes one."""

    def gather(self, plan: Plan, index: Any, first: int, length: int, /) -> tuple[list[Any], tuple[int, ...]] | None:
        """A new tensor for each leaf, and the index's shape."""
        return None

    def scatter(
        self, plan: Plan, index: Any, first: int, length: int, values: tuple[Any, ...], before: Callable[[], None], /
    ) -> bool | None:
        """Write a plain tensor of exactly the right shape and dtype to each leaf, up to `most_copied` bytes in all.

        `before` is called once all is checked, and may raise. The values may overlap the leaves.
        """
        return None
