"""Leading row dims as batch dims, for rows that lie on no file as arrays: compressed ones, or windows.

Whole rows are read, each once, and the slices are taken from those. A write changes whole rows, and writes them again.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from memmapdict.batch.blocks import BLOCK_BYTES
from memmapdict.batch.ragged import Column, Ragged
from memmapdict.batch.values import value_for
from memmapdict.engine.addresses import Addresses
from memmapdict.engine.assembly import Assembled, Assembler
from memmapdict.engine.edges import edges_within
from memmapdict.engine.join import Joined, Member
from memmapdict.engine.large_write import write_in_blocks
from memmapdict.engine.plan import LeafPlan, Plan
from memmapdict.engine.runs import Runs
from memmapdict.engine.selection import Selection
from memmapdict.engine.source import Source, Table
from memmapdict.engine.splice import Spliced
from memmapdict.engine.stored_rows import stored_fields
from memmapdict.errors import SchemaError
from memmapdict.kernels.types import Array
from memmapdict.schema import Field, Key, Schema
from memmapdict.schema.keys import show


class Sliced(Assembled):
    """Dense leaves of `outer`, which have these `fields` there: its row `r` becomes rows `r * each` and on."""

    title = "flattened rows"

    def __init__(self, outer: Source, fields: Mapping[Key, Field], schema: Schema, each: int) -> None:
        super().__init__(Plan(outer, "numpy"), schema, outer.rows.size * each)
        self.outer, self.fields, self.each, self.read_only = outer, dict(fields), each, outer.read_only
        self.leaves = {key: LeafPlan(outer, "numpy", key, key, field) for key, field in fields.items()}

    def find(self, numbers: Array) -> tuple[Array, Array, Array]:
        """For each of these flat slices: the number of its row, its position in that, and how many the row has."""
        rows = numbers // self.each  # several times as fast as divmod
        return rows, numbers - rows * self.each, np.broadcast_to(self.each, numbers.shape)

    def further(self, schema: Schema, each: int) -> Sliced:
        """With each slice cut into that many."""
        return Sliced(self.outer, self.fields, schema, self.each * each)

    def assembler(self, fields: Mapping[Key, Field]) -> Assembler:
        return _SliceAssembler(self, fields)

    def spliced(self, members: list[Member], dim: int | None) -> Source | None:
        return Spliced(members, Joined(members, dim))

    def edges(self, flattened: bool) -> Array | None:
        rows = self.outer.rows
        edges = np.arange(rows.offset, rows.offset + rows.size + 1) if flattened else self.outer.edges(False)
        return None if edges is None else edges * self.each

    def write(self, rows: Selection, values: Mapping[Key, Any]) -> None:
        if isinstance(self.outer, Assembled):
            return self.outer.write(rows, values)  # which refuses, in its own words
        for key in values:
            check_exact(self.leaves[key])
        plan = Plan(self, "numpy").select(tuple(values))
        checked = [value_for(key, field, values[key], rows.shape) for key, field in plan.fields.items()]
        if rows.size and checked:
            write_in_blocks(plan, rows, checked)


class SlicedRagged(Sliced):
    """Some rows of leaves whose first dim varies. They have `lengths` slices, which each use checks."""

    def __init__(
        self, outer: Source, fields: Mapping[Key, Field], schema: Schema, rows: Selection, lengths: Array
    ) -> None:
        super().__init__(outer, fields, schema, 1)
        self._old_rows, self._runs = rows, Runs(lengths)
        self.count, self.rows = self._runs.total, Selection.run((self._runs.total,))

    def find(self, numbers: Array) -> tuple[Array, Array, Array]:
        positions, within, lengths = self._runs.find(numbers)
        return self._old_rows.take(positions), within, lengths

    def further(self, schema: Schema, each: int) -> Sliced:
        return SlicedRagged(self.outer, self.fields, schema, self._old_rows, np.diff(self._runs.starts) * each)

    def edges(self, flattened: bool) -> Array | None:
        if flattened:
            return self._runs.starts
        members = self.outer.edges(False)
        return None if members is None else self._runs.starts[edges_within(members, self._old_rows)]


def check_exact(leaf: LeafPlan) -> None:
    """Raise unless a part of a row can be changed, and the rest be written again as it was."""
    if any(field.codec and field.codec.name == "jpeg" for field in stored_fields(leaf)):
        raise PermissionError(
            f"{show(leaf.key)} is stored as jpeg, so a write to part of a row would lose quality in the rest of it. "
            "Assign whole rows, or use png, which is exact."
        )


class _SliceAssembler(Assembler):
    """It also has what `Plan.scatter` needs of a `RowMap`."""

    def __init__(self, source: Sliced, fields: Mapping[Key, Field]) -> None:
        super().__init__(fields)
        self._source, self._leaves = source, [source.leaves[key] for key in fields]

    def gather(self, numbers: Array, outs: Sequence[Any] | None = None, tensors: bool = False) -> list[Any]:
        columns, arrays = self.empty_columns(numbers, outs)
        found = self._source.find(numbers.ravel())
        for leaf, array in zip(self._leaves, arrays, strict=True):
            for _, _, slices, which, places in self._read(leaf, *found):
                array[which] = slices.take(places, axis=0)
        return columns

    def prepare(self, numbers: Array, columns: Sequence[Any] = ()) -> list[Table]:
        rows = _distinct(self._source.find(numbers.ravel())[0])[0]
        return [table for leaf in self._leaves for table in leaf.row_map.prepare(leaf.row_map.slots_of(rows))]

    def scatter(self, numbers: Array, columns: Sequence[Any]) -> None:
        rows, within, lengths = self._source.find(numbers.ravel())
        for leaf, field, column in zip(self._leaves, self.fields, columns, strict=True):
            new = np.broadcast_to(column, numbers.shape + field.shape).reshape(len(rows), *field.shape)
            for table, which, own in _by_table(leaf, rows):  # locked, or a change to another part might be undone
                table.locked(self._change, leaf, new[which], own, within[which], lengths[which])

    def sources_of(self, numbers: Array) -> Iterator[tuple[Plan, Array]]:
        rows = _distinct(self._source.find(numbers.ravel())[0])[0]
        return ((leaf, rows) for leaf in self._leaves)

    def _change(self, leaf: LeafPlan, new: Array, *found: Array) -> None:
        for some, whole, slices, which, places in self._read(leaf, *found):
            slices[places] = new[which]
            leaf.scatter(some, [whole])

    def _read(
        self, leaf: LeafPlan, rows: Array, within: Array, lengths: Array
    ) -> Iterator[tuple[Array, Column, Array, Any, Array]]:
        """The rows that hold some slices, a bounded block at a time.

        For each block: its row numbers, its column, the same memory as slices, which of the slices that were asked for
        lie in it, and where.
        """
        field = self._source.schema.fields[leaf.key]
        shape = tuple(size or 0 for size in field.shape)
        wanted, samples, owners = _distinct(rows)
        starts = Runs(sizes := lengths[samples]).starts
        places = starts.take(owners) + within
        blocks = starts[:-1] * (field.fixed_items * field.numpy.itemsize) // BLOCK_BYTES
        bounds = np.append(np.flatnonzero(np.diff(blocks, prepend=-1)), len(wanted))
        parts = Runs(np.diff(bounds)).split(owners) if len(bounds) > 2 else [(0, slice(None), owners)]
        for block, which, _ in parts if len(rows) else ():
            first, stop = bounds[block : block + 2]
            (whole,) = leaf.gather(some := wanted[first:stop])
            if type(whole) is Ragged and (whole.counts() != sizes[first:stop] * field.fixed_items).any():
                raise SchemaError(
                    f"a row of {show(leaf.key)} was overwritten after this view was flattened",
                    place=self._source.path or "a join",
                    advice="Call flatten again.",
                )
            slices = (whole.values if type(whole) is Ragged else whole).reshape(starts[stop] - starts[first], *shape)
            yield some, whole, slices, which, places[which] - starts[first]


def _distinct(rows: Array) -> tuple[Array, Array, Array]:
    """`np.unique` with its index and inverse. Neighbours are equal as a rule, so just the first of a run is sorted."""
    heads = np.flatnonzero(np.concatenate([np.ones(min(len(rows), 1), bool), rows[1:] != rows[:-1]]))
    wanted, firsts, inverse = np.unique(rows[heads], return_index=True, return_inverse=True)
    return wanted, heads[firsts], inverse.repeat(np.diff(heads, append=len(rows)))


def _by_table(leaf: LeafPlan, rows: Array) -> Iterator[tuple[Table, Any, Array]]:
    """Each table that some rows lie in, which of them do, and one number for each, however often a join has it."""
    wanted, _, owners = _distinct(rows)
    addresses = Addresses(leaf.source.segments(leaf.key), leaf.key, leaf.format, 0)
    slots = addresses.unaliased(leaf.row_map.slots_of(wanted))
    _, firsts, inverse = np.unique(slots, return_index=True, return_inverse=True)
    for at, which, _ in addresses.split(slots[owners]):
        yield addresses.segments[at].table, which, wanted[firsts[inverse[owners[which]]]]
