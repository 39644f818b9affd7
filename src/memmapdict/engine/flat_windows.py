"""The row dims of windows as batch dims."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from memmapdict.engine.assembly import Assembled
from memmapdict.engine.join import Member, check_alike
from memmapdict.engine.slices import Sliced
from memmapdict.errors import SchemaError
from memmapdict.kernels.types import Array
from memmapdict.schema import Field, Key, Schema
from memmapdict.schema.keys import show


class FlatWindows(Sliced):
    """A join of these is made of the joined windows."""

    title = "flattened windows"
    outer: Assembled

    def __init__(self, outer: Assembled, fields: Mapping[Key, Field], schema: Schema, each: int) -> None:
        for key, field in fields.items():
            if field.varying_dims:
                problem = f"{show(key)} varies in size, so its windows cannot be flattened"
                raise SchemaError(problem, advice="Choose the leaves with select().")
        super().__init__(outer, fields, schema, each)
        self.count = outer.count * each

    @classmethod
    def joined(cls, members: Sequence[Member]) -> FlatWindows:
        sources: list[Any] = [member.source for member in members]
        whole = []
        for member, source in zip(members, sources, strict=True):
            fields = {key: source.fields[member.key(key)] for key in member.schema.fields}
            whole.append(member._replace(source=source.outer, schema=Schema._of(fields)))
        check_alike(whole)
        return cls(sources[0].outer.joined(whole), whole[0].schema.fields, members[0].schema, sources[0].each)

    def spliced(self, members: list[Member], dim: int | None) -> None:
        return None

    def edges(self, flattened: bool) -> Array | None:
        return np.arange(self.outer.count + 1) * self.each if flattened else None
