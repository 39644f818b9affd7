"""The contract of csrc/shortcut.c, which makes the common small writes to a ring in one call each.

A shortcut may always decline, having changed nothing; its caller then takes the general way, which leaves the same
bytes and raises whatever is to be raised. So this one, the twin, declines everything.
"""

from __future__ import annotations

from typing import Any

from memmapdict.kernels.types import Array


class Shortcut:
    """It declines if the lock is taken, the state file has another inode, a guard fails, or the tree is busy."""

    def __init__(
        self,
        lock_path: bytes,
        state_path: bytes,
        inode: int,
        state: Array,
        committed: int,
        claimed: int,
        guards: tuple[tuple[int, int], ...],
        capacity: int,
        leaves: tuple[tuple[Array, Any, bytes], ...],
        layout: dict[str, Any],
        tree: tuple[Array, ...],
        array_type: type,
        scalar_type: type,
        /,
    ) -> None:
        """`committed` and `claimed` number words of `state`, and a guard is a word's number and its ordinary value.

        A leaf is its array, dtype and kind; with no leaves, no rows are added. `layout` is a row with each leaf's
        position for its value. `tree` is empty, or the leaves and nodes of a sum tree and its busy and highest words.
        """

    def add(self, row: Any, /) -> int | None:
        """Add a nested dict of arrays that need no cast and of numbers that surely fit, and return its id."""
        return None

    def put(self, columns: list[Any], count: int, /) -> int | None:
        """Add checked columns, each of `count` rows or of one, and return the first id."""
        return None

    def update(self, ids: Array, values: Array, /) -> bool:
        """Give values in the tree to those of these rows that are live."""
        return False
