"""What lets torch's DataLoader take a store with no `collate_fn`, and still gather each batch in one call."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from memmapdict.container.members import member_of
from memmapdict.engine.join import join
from memmapdict.engine.plan import Plan
from memmapdict.engine.selection import Selection
from memmapdict.schema.keys import is_key


class RowList(Sequence[Any]):
    """Some rows of a store, which become views only if someone looks at them one by one."""

    def __init__(self, store: Any, indices: Sequence[int]) -> None:
        self.store, self.indices = store, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice):
            return RowList(self.store, self.indices[position])
        if is_key(position):
            raise TypeError("a collate_fn gets a sequence of rows. For a batch, give DataLoader no collate_fn.")
        return self.store[int(self.indices[position])]

    def __add__(self, other: Sequence[Any]) -> list[Any]:
        return [*self, *other]

    def sort(self, *, key: Callable[[Any], Any], reverse: bool = False) -> None:
        """As a list's, which a `collate_fn` often calls."""
        self.indices = sorted(self.indices, key=lambda index: key(self.store[int(index)]), reverse=reverse)

    def __repr__(self) -> str:
        return f"<{len(self):,} rows of {self.store.path or 'a join'}, not yet collated>"


def rows_of(store: Any, indices: Sequence[int]) -> Sequence[Any]:
    """Under a torch whose default collate function cannot be taught, plain dicts, which it gathers one by one."""
    if register(type(store)) or "torch.utils.data" not in sys.modules:
        return RowList(store, indices)
    return [row.to_dict() for row in RowList(store, indices)]


def register(row_type: type) -> bool:
    """Teach torch's default collate function about rows, if the user has torch's DataLoader at all."""
    known = getattr(sys.modules.get("torch.utils.data._utils.collate"), "default_collate_fn_map", None)
    if known is not None and row_type not in known:
        known[row_type] = _collate
    return known is not None


def _collate(rows: Any, *, collate_fn_map: Any = None) -> Any:
    if isinstance(rows, RowList):
        return rows.store[np.asarray(rows.indices)]
    if any(type(row) is not type(rows[0]) for row in rows):  # a store beside another kind of dataset
        plain = [row.to_dict() if type(row) is type(rows[0]) else row for row in rows]
        return sys.modules["torch.utils.data"].default_collate(plain)
    # Single views, as ConcatDataset gives, and maybe of several stores.
    positions: dict[Plan, list[int]] = {}
    for position, row in enumerate(rows):
        positions.setdefault(row._plan, []).append(position)
    numbers = {
        plan: np.stack([rows[position]._selection.pick() for position in own]) for plan, own in positions.items()
    }
    first = next(iter(positions))
    if len(positions) == 1:
        return first.read(numbers[first])
    members = [member_of(plan.source.path or "a store", plan, Selection.of(own)) for plan, own in numbers.items()]
    joined = join(members, None)
    order = np.argsort(np.concatenate(list(positions.values())))
    return Plan(joined, first.backend_name).read(joined.rows.pick(order))
