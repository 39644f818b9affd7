"""What lets torch's DataLoader take a store with no `collate_fn`, and still gather each batch in one call."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from memmapdict.container.members import member_of
from memmapdict.container.rows import Row, RowList, gathered
from memmapdict.engine.join import join
from memmapdict.engine.plan import Plan
from memmapdict.engine.selection import Selection


def rows_of(store: Any, indices: Sequence[int]) -> Sequence[Any]:
    """Under a torch whose default collate function cannot be taught, plain dicts, which it gathers one by one."""
    if register(Row) or "torch.utils.data" not in sys.modules:
        return RowList(store, indices)
    return [row.to_dict() for row in RowList(store, indices)]


def register(row_type: type) -> bool:
    """Teach torch's default collate function about rows, if the user has torch's DataLoader at all."""
    known = getattr(sys.modules.get("torch.utils.data._utils.collate"), "default_collate_fn_map", None)
    if known is not None and row_type not in known:
        known[row_type] = _collate
    return known is not None


def _collate(rows: Any, *, collate_fn_map: Any = None) -> Any:
    if (batch := gathered(rows)) is not None:
        return batch
    handle = rows[0].__class__
    if any(row._differs() if type(row) is Row else type(row) is not handle for row in rows):
        # Rows that were changed, or a store beside another kind of dataset.
        plain = [row.to_dict() if isinstance(row, handle) else row for row in rows]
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
