"""Turning what a user adds into checked columns, before the lock is taken."""

from __future__ import annotations

from typing import Any

from memmapdict.batch.ragged import Column
from memmapdict.batch.values import encode, leading_size
from memmapdict.container import writing
from memmapdict.errors import SchemaError
from memmapdict.schema import Key, Schema
from memmapdict.schema.keys import show, suggestion


class Encoder:
    """The columns are in the order of the schema's fields. Each holds every row, or the one that they all get."""

    def __init__(self, schema: Schema) -> None:
        self.schema, self.fields = schema, dict(schema.fields)

    def row(self, row: Any) -> list[Column]:
        given = self._leaves(row)
        return [encode(key, field, given[key], ()) for key, field in self.fields.items()]

    def rows(self, rows: Any) -> tuple[list[Column], int]:
        given = self._leaves(rows)
        counts = (leading_size(given[key], field, 1) for key, field in self.fields.items())
        count = next((count for count in counts if count is not None), None)
        if count is None:
            key, field = next(iter(self.fields.items()))
            raise SchemaError(
                f"no value has one more dim than its field, to count the rows: a row of {show(key)} is {field}. "
                "One row goes to add()."
            )
        return [encode(key, field, given[key], (count,)) for key, field in self.fields.items()], count

    def _leaves(self, batch: Any) -> dict[Key, Any]:
        given = writing.leaves_of(batch)[0]
        if given.keys() == self.fields.keys():
            return given
        groups = self.schema.groups
        while tuples := [key for key, value in given.items() if key in groups and isinstance(value, tuple)]:
            for key in tuples:  # a value of a Tuple space
                members = {(*key, str(number)): member for number, member in enumerate(given.pop(key))}
                given.update(writing.leaves_of(members)[0])
        for key in given:
            if key in groups:
                raise SchemaError(f"{show(key)} is a group, so its value must be a dict or a TensorDict")
            if key not in self.fields:
                raise KeyError(f"the buffer has no key {show(key)}. {suggestion(key, [*self.fields, *groups])}")
        if missing := [show(key) for key in self.fields if key not in given]:
            raise SchemaError(f"new rows need every key, and these lack {', '.join(missing[:8])}")
        return given
