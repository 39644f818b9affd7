"""A table that was exported from a store has that store's schema in its metadata, and so gives the same leaves.

Other programs keep the metadata while they change the table. So a column is read by it only if it has the type that
was written and values that fit, and any other is surveyed as usual.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from memmapdict.batch.ragged import Ragged
from memmapdict.compression.image_headers import layout_of
from memmapdict.errors import SchemaError
from memmapdict.schema import Field, Key, Schema
from memmapdict.schema.meaning import IS_NULL, meaning_of
from memmapdict.tables.arrays import UNKNOWN, NoArray, nulls_of, numbers_of, rows_of, unnested
from memmapdict.tables.arrow_types import bare, plain_type
from memmapdict.tables.images import ImageColumn
from memmapdict.tables.json_rows import JSON, parsed_rows
from memmapdict.tables.library import pa, pc, pq
from memmapdict.tables.nulls import fill_of
from memmapdict.tables.survey import ColumnLeaf, Survey
from memmapdict.tables.table import Table
from memmapdict.tables.to_arrow import categories_of
from memmapdict.tables.to_table import TableForm
from memmapdict.tables.wider_dtypes import narrowed, paired


class ExportSurvey(Survey):
    def __init__(self, table: Table, wanted: Callable[[Key], bool], schema: Schema) -> None:
        form = TableForm(schema)
        self._schema, self._attrs, self._noted_masks = schema, schema.attrs, form.masks
        #: The keys of the leaves and groups that are as they were.
        self.kept: set[Key] = set()
        self._unchanged = _restore_types(table, form.schema)
        super().__init__(table, wanted)

    def _add(self, key: Key, kind: Any) -> None:
        field = self._schema.fields.get(key)
        if key[0] not in self._unchanged or not self.wanted(key) or key in self.table.unfit:
            return super()._add(key, kind)
        if field is None:
            self._add_group(key, kind)
        elif not self._add_leaf(key, kind, field):
            return super()._add(key, kind)
        if key in self._noted_masks and (IS_NULL, *key) not in self._masks:
            self._add_mask(key, 0, lambda array: nulls_of(bare(array, kind)))
        return self.kept.update([key] if field or key not in self.leaves else [])

    def _add_leaf(self, key: Key, kind: Any, field: Field) -> bool:
        """Returns whether its values fit the field."""
        meaning = meaning_of(self._attrs, key)
        if field._has_image_codec:
            return self._add_files(key, kind, field)
        if field.dtype == "json" and self.table.hints.get(key, {}).get("type") == "json":
            self._add_text(key, JSON, parsed_rows)
        elif field.dtype == "json":
            self._add_json(key, kind)
        elif field.text:
            (self._add_values if pa.types.is_decimal(kind) else self._add_plain_text)(key, kind)
            return key in self.leaves and self.leaves[key].field.dtype == field.dtype
        else:
            convert = functools.partial(_rows, key, replace(field, codec=None), kind, meaning)
            try:
                counts = [(convert(array).values.nbytes, array.null_count) for array in self.table.arrays(key)]
            except (NoArray, SchemaError):
                return False
            self.leaves[key] = ColumnLeaf(key, replace(field, codec=None), convert, sum(size for size, _ in counts))
            self._add_mask(key, sum(nulls for _, nulls in counts), lambda array: nulls_of(bare(array, kind)))
        return True

    def _add_files(self, key: Key, kind: Any, field: Field) -> bool:
        """A row that was never written is null in the table, and needs no mask."""
        self._add_images(key, ImageColumn(kind, None, self.table.read_path))
        if key not in self.leaves:
            return False
        is_sure = self.table.rows and key not in self._nullable and not field.varying_dims
        if is_sure and field.shape != layout_of(field).shape(*self.leaves[key].field.shape[:2]):
            return False
        self.leaves[key] = self.leaves[key]._replace(field=field)
        if key not in self._noted_masks and self.nulls.pop(key, 0):
            del self._masks[IS_NULL, *key]
        return True

    def _add_mask(self, key: Key, nulls: int, find: Callable[[Any], Any]) -> None:
        """One that the store had is made even with no null, and beside a column of other masks."""
        if key in self._noted_masks:
            self._put_mask(key, nulls, find)
        else:
            super()._add_mask(key, nulls, find)


def _restore_types(table: Table, written: Any) -> set[str]:
    """The columns that have the type that was written, or what Parquet makes of that. The table gets the former."""
    pq.write_metadata(written, footer := pa.BufferOutputStream())
    unchanged = set()
    for own, changed in zip(written, pq.read_schema(pa.BufferReader(footer.getvalue())), strict=True):
        types = [plain_type(field, (own.name,), {}) for field in (own, changed)]
        if own.name in table.types and table.types[own.name] in types:
            table.types[own.name] = types[0]
            unchanged.add(own.name)
    return unchanged


def _rows(key: Key, field: Field, kind: Any, meaning: Mapping[str, Any], array: Any) -> Ragged:
    """The inverse of `to_array`, for numbers. Raises `NoArray` or `SchemaError`."""
    values, shapes, nulls = unnested(array, kind)
    for sizes, size in zip(shapes.T, field.shape, strict=False):
        if size is not None and not np.isin(sizes, (size, UNKNOWN)).all():
            raise NoArray("has another shape")
    if pa.types.is_dictionary(values.type):
        classes = categories_of(meaning)
        values = pc.index_in(values.dictionary.cast(classes.type), classes).take(values.indices)
        if values.null_count:
            raise NoArray("has other classes")
    elif pa.types.is_decimal(values.type):
        values = values.cast(pa.string()).cast(pa.float64())
    numbers = numbers_of(values)
    numbers = paired(key, numbers.reshape(-1, 2)) if field.numpy.kind == "c" else numbers
    rows = rows_of(field, narrowed(key, numbers, field), shapes, nulls, fill_of(field, meaning))
    rows.check_fits(field, key)
    return rows
