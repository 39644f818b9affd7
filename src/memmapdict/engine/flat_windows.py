"""The row dims of windows as batch dims. Whole windows are read, and the slices are taken from those."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from memmapdict.batch.blocks import BLOCK_BYTES
from memmapdict.engine.assembly import Assembled, Assembler
from memmapdict.engine.join import Member, check_alike
from memmapdict.errors import SchemaError
from memmapdict.kernels.types import Array
from memmapdict.schema import Field, Key, Schema
from memmapdict.schema.keys import show

if TYPE_CHECKING:
    from memmapdict.engine.plan import Plan


class FlatWindows(Assembled):
    """Dense leaves of `outer`: its row `r` becomes rows `r * each` and on."""

    title = "flattened windows"

    def __init__(self, outer: Assembled, fields: Mapping[Key, Field], schema: Schema, each: int) -> None:
        for key, field in fields.items():
            if field.varying_dims:
                problem = f"{show(key)} varies in size, so its windows cannot be flattened"
                raise SchemaError(problem, advice="Choose the leaves with select().")
        super().__init__(outer.inner, schema, outer.count * each)
        self._outer, self._each = outer, each

    @classmethod
    def joined(cls, members: Sequence[Member]) -> FlatWindows:
        sources: list[Any] = [member.source for member in members]
        whole = []
        for member, source in zip(members, sources, strict=True):
            fields = {key: source._outer.schema.fields[member.key(key)] for key in member.schema.fields}
            whole.append(member._replace(source=source._outer, schema=Schema._of(fields)))
        check_alike(whole)
        return cls(sources[0]._outer.joined(whole), whole[0].schema.fields, members[0].schema, sources[0]._each)

    def assembler(self, fields: Mapping[Key, Field]) -> Assembler:
        whole = self._outer.assembler({key: self._outer.schema.fields[key] for key in fields})
        return _SliceAssembler(whole, fields, self._each)

    def edges(self, flattened: bool) -> Array | None:
        return np.arange(self._outer.count + 1) * self._each if flattened else None


class _SliceAssembler(Assembler):
    def __init__(self, outer: Assembler, fields: Mapping[Key, Field], each: int) -> None:
        super().__init__(fields)
        self._outer, self._each = outer, each
        row_bytes = sum(field.fixed_items * field.numpy.itemsize for field in outer.fields)
        self._block = max(BLOCK_BYTES // max(row_bytes, 1), 1)

    def gather(self, numbers: Array, outs: Sequence[Any] | None = None, tensors: bool = False) -> list[Any]:
        columns, arrays = self.empty_columns(numbers, outs)
        rows, within = np.divmod(numbers.ravel(), self._each)
        wanted, which = np.unique(rows, return_inverse=True)
        step, order = self._block, which.argsort(kind="stable")
        firsts = range(0, len(wanted), step)
        for first, some in zip(firsts, np.split(order, which[order].searchsorted(firsts[1:])), strict=False):
            for array, whole in zip(arrays, self._outer.gather(wanted[first : first + step]), strict=True):
                array[some] = whole.reshape(len(whole), self._each, *array.shape[1:])[which[some] - first, within[some]]
        return columns

    def sources_of(self, numbers: Array) -> Iterator[tuple[Plan, Array]]:
        return self._outer.sources_of(np.unique(numbers // self._each))
