"""The function that `map` is given: from a run of rows to checked columns, in this process or in a worker."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from memmapdict.batch.exact_ints import check_ints
from memmapdict.batch.leaves import holds_keys, json_keys, leaves_of, with_dtype
from memmapdict.batch.ragged import Column
from memmapdict.batch.values import value_for
from memmapdict.container.new_fields import ImageKeys, field_of_files, require_extras
from memmapdict.container.view import View
from memmapdict.container.widening import wider_field
from memmapdict.errors import BatchDimsError, SchemaError, inside
from memmapdict.kernels.types import Shape
from memmapdict.schema import CodecLike, Field, Key, Schema, as_schema, with_codecs
from memmapdict.schema.keys import show

Fields = dict[Key, Field]


class Job(NamedTuple):
    """Some rows, and the fields that the results of earlier ones have, if there were any."""

    start: int
    stop: int
    known: Fields | None = None


class Result(NamedTuple):
    """`fields` hold these columns, and all that the job's known ones hold."""

    start: int
    stop: int
    fields: Fields
    columns: list[Column]


class BatchFunction:
    def __init__(self, view: View, fn: Callable[[Any], Any], pad: Any, schema: Any, codec: CodecLike) -> None:
        if not callable(fn):
            raise TypeError(f"map takes a function of a batch, not a {type(fn).__name__}")
        if not view.batch_size:
            raise TypeError("there is no batch dim to map over. Call the function on read() yourself.")
        require_extras(codec)
        self.view, self._fn, self._pad, self._codec = view[:], fn, pad, codec
        self.schema = None if schema is None else with_codecs(as_schema(schema), codec)
        self._images = ImageKeys(codec, self.schema)

    def __call__(self, job: Job) -> Result:
        rows = f"rows {job.start:,} to {job.stop - 1:,}" if job.stop > job.start + 1 else f"row {job.start:,}"
        try:
            returned = self._fn(self.view.read(slice(job.start, job.stop), pad=self._pad))
        except StopIteration as error:  # it would pass for the end of the rows
            raise RuntimeError(f"{rows}: the function raised StopIteration") from error
        except Exception as error:
            error.add_note(f"This happened in map, at {rows}.")
            raise
        if not holds_keys(returned):
            raise TypeError(
                f"the function of a map must return a dict of new keys, and for {rows} it returned "
                f"{'None' if returned is None else f'a {type(returned).__name__}'}"
            )
        try:
            return self._checked(job, returned)
        except SchemaError as error:
            raise inside(f"the result for {rows}", error) from None

    def _checked(self, job: Job, returned: Any) -> Result:
        batch = (job.stop - job.start, *self.view.batch_size[1:])
        known = job.known if self.schema is None else dict(self.schema.fields)
        given = leaves_of(returned, json_keys(known or {}))[0]
        values = {key: with_dtype(key, value) for key, value in self._images.whole(given).items()}
        _check_keys(values, known)
        for key, value in values.items():
            _check_rows(key, value, batch[0])
        fields = known if known and self.schema is not None else self._inferred(values, batch, known or {})
        columns = []
        for key, field in fields.items():
            if self.schema is None and isinstance(value := values[key], list | np.ndarray):
                check_ints(key, field, value)
            columns.append(value_for(key, field, values[key], batch).whole())
        return Result(job.start, job.stop, fields, columns)

    def _inferred(self, values: Mapping[Key, Any], batch: Shape, known: Fields) -> Fields:
        fields = {}
        for key in known or values:
            own = self._field_of(key, values[key], batch, known.get(key))
            fields[key] = wider_field(key, known[key], own) if known else own
        return dict(with_codecs(Schema._of(fields), self._codec).fields)

    def _field_of(self, key: Key, value: Any, batch: Shape, known: Field | None) -> Field:
        if self._images.are_files(key, value):
            return field_of_files(key, value, len(batch))[0]
        if known and known.dtype == "json":
            return replace(known, codec=None)
        if batch[0] and _has_only_empty_lists(value) and (known is None or known.shape):  # other rows tell the dtype
            return replace(known, shape=(0, *known.shape[1:]), codec=None) if known else Field("int64", (0,))
        try:
            return Schema.infer({key: value}, len(batch)).fields[key]
        except BatchDimsError:
            raise SchemaError(f"{show(key)} does not start with the batch size, {list(batch)}") from None


def _check_keys(values: Mapping[Key, Any], known: Fields | None) -> None:
    if not values:
        raise SchemaError("it has no keys")
    if known is not None and values.keys() != known.keys():
        raise SchemaError(f"it has the keys {', '.join(map(show, values))}, and not {', '.join(map(show, known))}")


def _check_rows(key: Key, value: Any, count: int) -> None:
    """Unlike in an assignment, one value does not stand for all the rows: that is a slip, as a rule."""
    single = isinstance(value, str | bytes) or getattr(value, "shape", None) == () or not hasattr(value, "__len__")
    if single or len(value) != count:
        found = "is one value" if single else f"has {len(value):,} rows"
        advice = "For another number of rows, give md.build a generator." * (not single)
        raise SchemaError(f"{show(key)} {found}, and the batch has {count:,} rows", advice=advice)


def _has_only_empty_lists(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(map(_has_only_empty_lists, value))
