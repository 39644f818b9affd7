"""A table as the dataset of a build: some rows at a time, and those by column."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from memmapdict.batch.numpy_backend import items_of
from memmapdict.batch.ragged import Column, Ragged
from memmapdict.container.draft import Draft, Written, write_rows
from memmapdict.container.new_fields import ImageKeys
from memmapdict.errors import SchemaError
from memmapdict.loading import sample_writer
from memmapdict.loading.feeds import Iterated
from memmapdict.loading.samples import Sample
from memmapdict.schema import CodecLike, Field, Key, Schema, with_codecs
from memmapdict.schema.codec import Codec
from memmapdict.schema.keys import show, suggestion
from memmapdict.schema.meaning import IS_NULL, attr_name
from memmapdict.tables.fitting import decoded, fitted
from memmapdict.tables.images import ImageColumn, holds_images
from memmapdict.tables.library import pa
from memmapdict.tables.survey import ColumnLeaf, Survey
from memmapdict.tables.table import MemoryTable, rows_at_once


class Tabular(Iterated):
    """`schema` is settled before a row is written: it is the one that is given, or that which the columns need."""

    length: int

    def __init__(
        self,
        table: MemoryTable,
        keys: Sequence[str] | None,
        given: Schema | None,
        codec: CodecLike,
        rounded: bool,
    ) -> None:
        """`keys` are the columns to take. With `rounded`, float64 is stored as float32."""
        self.length, self._table, self._images = table.rows, table, ImageKeys(codec, given)
        for name in keys or ():
            if name not in table.types:
                known = [(column,) for column in table.types]
                raise SchemaError(f"the table has no column {name!r}", advice=suggestion((name,), known))
        for name, kind in list(table.types.items()):
            self._hint((name,), kind, given.fields if given else {})
        survey = Survey(table, lambda key: keys is None or key[0] in keys)
        for key, unfit in survey.unfit.items():
            raise SchemaError(f"{show(key)} {unfit.why}", place="the table", advice=unfit.advice)
        self._leaves = survey.leaves
        attrs = {attr_name(key): meaning for key, meaning in survey.meanings.items()}
        if given is None:
            fields = {key: self._field(key, leaf.field, rounded) for key, leaf in self._leaves.items()}
            self.schema = with_codecs(Schema._of(fields, {}, None, attrs), codec)
            survey.warn_of_nulls("the table", {})
        else:
            _check_keys(given.fields, survey)
            self.schema = Schema._of(given.fields, given.groups, given.batch_size, {**attrs, **given.attrs})

    def head(self) -> Iterator[Sample]:
        return self._samples_between(0, self.length)

    def last_written(self, draft: Draft) -> Sample | None:
        return next(self._samples_between(draft.done - 1, draft.done))

    def fill(self, draft: Draft) -> Generator[Written, None, None]:
        store, keys = draft.store, list(draft.store.schema.fields)
        step = rows_at_once(self.length, sum(leaf.nbytes for leaf in self._leaves.values()))
        for start in range(draft.done, self.length, step):
            part = self._table.between(start, stop := min(start + step, self.length))
            try:
                columns = store.encode(keys, [self._column(part, key) for key in keys], part.rows)
            except SchemaError:  # as samples they may fit after all, and else the error says which one does not
                yield sample_writer.write(store, start, self._samples_between(start, stop), False)
                continue
            write_rows(store, start, part.rows, columns)
            yield Written(stop)

    def _hint(self, key: Key, kind: Any, fields: Mapping[Key, Field]) -> None:
        """Tell the survey what the schema or the codec makes of a column."""
        table, field = self._table, fields.get(key)
        if field and field.dtype == "json":
            if table.hints.get(key, {}).get("type") != "json":
                table.hints[key] = {"type": "any"}
        elif field and field.text and pa.types.is_dictionary(kind) and len(key) == 1:
            table.types[key[0]] = kind.value_type
        elif key not in table.hints and holds_images(kind) and self._images(key) and self._has_files(key, kind):
            table.hints[key] = {"type": "image"}
        elif pa.types.is_struct(kind):
            for part in kind:
                self._hint((*key, part.name), part.type, fields)

    def _has_files(self, key: Key, kind: Any) -> bool:
        column = ImageColumn(kind, None, self._table.read_path)
        files = (data for array in self._table.arrays(key) for data in column.given(array) if data is not None)
        return self._images.are_files(key, next(files, b""))

    def _field(self, key: Key, own: Field, rounded: bool) -> Field:
        if own.codec:
            return replace(own, codec=Codec("png") if self._images(key) else None)
        return replace(own, dtype="float32") if rounded and own.dtype == "float64" else own

    def _column(self, part: MemoryTable, key: Key) -> Column:
        if (leaf := self._leaves.get(key)) is None:  # a mask of the schema's, for a column that has no nulls
            return np.zeros(part.rows, bool)
        column = fitted(key, _rows(leaf, part), leaf.field, self.schema.fields[key])
        mask = self._leaves.get((IS_NULL, *key))
        if mask and isinstance(column, np.ndarray) and column.dtype.kind == "f" != leaf.field.numpy.kind:
            column[_rows(mask, part).values] = np.nan  # or an export would take the 0 for a value
        return column

    def _samples_between(self, start: int, stop: int) -> Iterator[Sample]:
        for index in range(start, stop):
            with sample_writer.blaming(index):
                sample = {key: self._value(self._table.between(index, index + 1), key) for key in self.schema.fields}
            yield sample

    def _value(self, row: MemoryTable, key: Key) -> Any:
        if (leaf := self._leaves.get(key)) is None:
            return False
        rows = _rows(leaf, row)
        is_decoded = leaf.field.codec and not (self.schema.fields[key]._has_image_codec and len(rows.values))
        return items_of(decoded(leaf.field, rows) if is_decoded else rows)[0]


def _rows(leaf: ColumnLeaf, part: MemoryTable) -> Ragged:
    blocks = list(leaf.blocks(part))
    if len(blocks) == 1:
        return blocks[0]
    values, sizes = [rows.values for rows in blocks], [rows.sizes for rows in blocks]
    return Ragged(blocks[0].field, np.concatenate(values), np.concatenate(sizes))


def _check_keys(fields: Mapping[Key, Field], survey: Survey) -> None:
    for key in fields:
        if key not in survey.leaves and not (key[0] == IS_NULL and key[1:] in survey.leaves):
            raise SchemaError(f"the table lacks {show(key)}", advice=suggestion(key, survey.leaves))
    for key in survey.leaves:
        if key not in fields and key[0] == IS_NULL and key[1:] in survey.nulls:
            advice = f"Give the schema the bool leaf {show(key)} to mark them, or put a value in their place."
            raise SchemaError(f"the table has {survey.nulls[key[1:]]:,} nulls in {show(key[1:])}", advice=advice)
        if key not in fields:
            advice = "Add it, or choose the columns with `keys`."
            raise SchemaError(f"the table has {show(key)}, which the schema lacks", advice=advice)
