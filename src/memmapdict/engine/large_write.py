"""A large write: one pass that checks it all, and then a loop of small writes, in bounded memory."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, Protocol

from memmapdict.batch.blocks import BLOCK_BYTES, BLOCK_ROWS, pieces
from memmapdict.batch.dense_value import DenseValue
from memmapdict.batch.ragged_value import RaggedValue
from memmapdict.batch.values import Value
from memmapdict.engine.row_map import RowMap
from memmapdict.engine.selection import Selection
from memmapdict.engine.source import Table
from memmapdict.kernels.types import Array
from memmapdict.schema import Key


class Writable(Protocol):
    """As much of a `Plan` as this needs."""

    @property
    def row_maps(self) -> list[tuple[Hashable, list[int], RowMap]]: ...

    def leaf(self, name: Key) -> Any: ...

    def scatter(self, numbers: Array, columns: Sequence[Any]) -> None: ...


def write_in_blocks(plan: Writable, rows: Selection, values: list[Value]) -> None:
    tables: dict[Table, None] = {}
    for piece in pieces(rows.shape, BLOCK_ROWS):
        numbers = rows.pick(piece)
        for _, _, row_map in plan.row_maps:
            tables |= dict.fromkeys(row_map.prepare(row_map.slots_of(numbers)))
    beside = next(iter(tables)).path
    ragged = {value.key: value.whole(beside) for value in values if isinstance(value, RaggedValue)}
    dense = {value.key: value for value in values if isinstance(value, DenseValue)}
    size = sum(value.nbytes for value in dense.values())
    size += sum(part.values.nbytes * (1 if len(part) == rows.size else rows.size) for part in ragged.values())
    if rows.size <= BLOCK_ROWS and size <= BLOCK_BYTES:
        plan.scatter(numbers, [ragged[value.key] if value.key in ragged else value.whole() for value in values])
        return

    inodes = {inode for table in tables for inode in table.inodes()}
    for name, value in list(dense.items()):
        leaf = plan.leaf(name)
        location = leaf.row_map.locate(rows)
        if value.is_at(leaf, rows, location and location.array):
            del dense[name]
        else:
            value.copy_if_aliased(inodes, beside)
    flat = rows.flatten(0, len(rows.shape))
    for writing in (False, True):  # every row is checked against its store's `max_shape` first
        for name, whole in ragged.items():
            leaf = plan.leaf(name)
            for span, part in whole.blocks(rows.size, BLOCK_ROWS, BLOCK_BYTES):
                if writing:
                    leaf.scatter(flat.pick(span), [part])
                else:
                    leaf.row_map.prepare(leaf.row_map.slots_of(flat.pick(span)), [part])
    for name, value in dense.items():
        leaf = plan.leaf(name)
        if location := leaf.row_map.locate(rows):  # in pieces of elements, since one row may be larger than memory
            for piece in value.pieces():
                location.array[piece] = value.take(piece)
            location.table.before_write()
            continue
        for piece in pieces(rows.shape, min(BLOCK_BYTES * rows.size // max(value.nbytes, 1), BLOCK_ROWS)):
            leaf.scatter(rows.pick(piece), [value.take(piece)])
