"""The leaves that a table makes. A pass over each column finds its nulls, the sizes of its lists and its classes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from memmapdict.batch.ragged import Ragged
from memmapdict.compression.image_headers import BadImage
from memmapdict.errors import SchemaError, warn
from memmapdict.kernels.types import INT64, Array
from memmapdict.schema import Field, Key
from memmapdict.schema.keys import printable, show
from memmapdict.schema.meaning import IS_NULL
from memmapdict.tables import tensors
from memmapdict.tables.arrays import NoArray, Unnested, nulls_of, rows_of, text_rows
from memmapdict.tables.arrow_types import bare, describe_type, meaning_of_type, part_of
from memmapdict.tables.elements import Elements, Sizes
from memmapdict.tables.images import ImageColumn, holds_images
from memmapdict.tables.json_rows import JSON, json_rows, parsed_rows
from memmapdict.tables.library import pa
from memmapdict.tables.nulls import fill_of
from memmapdict.tables.table import Table, Unfit, size_of

_MASK = Field("bool")
_MOST_SHOWN = 8


class ColumnLeaf(NamedTuple):
    """A leaf, and how it is made of the values at the key `column` of a table."""

    column: Key
    field: Field
    #: From a piece of the column, a `Ragged` also where no dim varies. With an image codec, of the files' bytes.
    convert: Callable[[Any], Ragged]
    #: About how large its values are.
    nbytes: int

    def blocks(self, table: Table) -> Iterator[Ragged]:
        """Of the table that was surveyed, or of some of its rows. Raises `SchemaError` for a value that is wrong."""
        for array in table.arrays(self.column):
            try:
                rows = self.convert(array)
            except ValueError as error:
                raise SchemaError(f"{show(self.column)} has a value that cannot be stored: {error}") from None
            yield rows


@dataclass
class Survey:
    """What becomes of the columns of a table, or of those that are `wanted`."""

    table: Table
    wanted: Callable[[Key], bool] = bool
    leaves: dict[Key, ColumnLeaf] = field(default_factory=dict)
    #: For attrs, as schema/meaning.py describes them.
    meanings: dict[Key, dict[str, Any]] = field(default_factory=dict)
    unfit: dict[Key, Unfit] = field(default_factory=dict)
    #: The keys that were not wanted.
    skipped: list[Key] = field(default_factory=list)
    #: How many nulls each key has that has a leaf under `is_null` for them.
    nulls: dict[Key, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._masks: dict[Key, ColumnLeaf] = {}
        #: The keys that have any null, with a mask or not.
        self._nullable: set[Key] = set()
        for name, kind in self.table.types.items():
            try:
                self._add((name,), kind)
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:  # such as a cast that would round
                self._forget((name,))
                self.unfit[name,] = Unfit(f"cannot be read as {printable(str(kind)[:80])} ({str(error)[:200]})")
        self.leaves |= self._masks

    def warn_of_nulls(self, place: str, known: Mapping[Key, Any]) -> None:
        """`known` has the keys that the user knows of already."""
        if keys := [key for key in self.nulls if (IS_NULL, *key) not in known]:
            counts = ", ".join(f"{self.nulls[key]:,} in {show(key)}" for key in keys[:_MOST_SHOWN])
            counts += f", and some in {len(keys) - _MOST_SHOWN:,} more columns" * (len(keys) > _MOST_SHOWN)
            warn(
                f"{place} has nulls: {counts}. They are stored as NaN, -1 for a class, or else 0 or an empty row, and "
                f"a bool leaf such as {show((IS_NULL, *keys[0]))} says where they are.",
                UserWarning,
            )

    def _add(self, key: Key, kind: Any) -> None:
        hint = self.table.hints.get(key, {})
        if not self.wanted(key):
            self.skipped.append(key)
        elif key in self.table.unfit:
            self.unfit[key] = self.table.unfit[key]
        elif hint.get("type") == "image" and holds_images(kind):
            self._add_images(key, ImageColumn(kind, hint.get("mode"), self.table.read_path))
        elif hint.get("type") == "json" and kind == pa.string():
            self._add_text(key, JSON, parsed_rows)
        elif hint.get("type") == "any":
            self._add_json(key, kind)
        elif pa.types.is_struct(kind) and not tensors.holds_varying(kind, hint):
            self._add_group(key, kind)
        elif kind in (pa.string(), pa.binary()):
            self._add_plain_text(key, kind)
        else:
            self._add_arrays(key, kind, hint)

    def _add_group(self, key: Key, kind: Any) -> None:
        """A null struct is null in each of its leaves. If so is another, only JSON can tell the two apart."""
        if not kind.num_fields or len({part.name for part in kind}) < kind.num_fields:
            return self._add_json(key, kind)
        for part in kind:
            self._add((*key, part.name), part.type)
        if not all((*key, part.name) in self._nullable or (*key, part.name) in self.skipped for part in kind):
            return None
        nulls = hollow = 0
        for array in self.table.arrays(key):
            nulls += bare(array, kind).null_count
            hollow += int(np.count_nonzero(_all_null(array, kind)))
        if nulls and hollow > nulls:
            self._forget(key)
            return self._add_json(key, kind)
        self._nullable.update([key] * bool(hollow))
        self.meanings.update({key: {"nullable": True}} if nulls else {})
        return None

    def _forget(self, key: Key) -> None:
        """Drop what was found inside a group."""
        for found in (self.leaves, self.meanings, self.unfit, self.nulls):
            for inner in [inner for inner in found if inner[: len(key)] == key]:
                del found[inner]
                self._masks.pop((IS_NULL, *inner), None)
        self.skipped = [inner for inner in self.skipped if inner[: len(key)] != key]

    def _add_plain_text(self, key: Key, kind: Any) -> None:
        text = Field("str" if kind == pa.string() else "bytes")
        nulls = self._add_text(key, text, lambda array: text_rows(text, bare(array, kind)))
        if nulls and text.dtype == "str":
            self._add_json(key, kind)
        else:
            self._add_mask(key, nulls, lambda array: nulls_of(bare(array, kind)))

    def _add_json(self, key: Key, kind: Any) -> None:
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        try:
            self.meanings[key] = {"arrow": describe_type(kind, key, self.table.hints)}
        except TypeError as error:
            self.unfit[key] = Unfit(str(error))
            return
        self._add_text(key, JSON, functools.partial(json_rows, kind=kind))

    def _add_text(self, key: Key, text: Field, convert: Callable[[Any], Ragged]) -> int:
        """Returns how many rows are null."""
        nbytes = nulls = 0
        kind = self.table.type_at(key)
        for array in self.table.arrays(key):
            array = bare(array, kind.value_type if pa.types.is_dictionary(kind) else kind)
            nbytes, nulls = nbytes + size_of(array), nulls + array.null_count
        self.leaves[key] = ColumnLeaf(key, text, convert, nbytes)
        self._nullable.update([key] * bool(nulls))
        return nulls

    def _add_images(self, key: Key, images: ImageColumn) -> None:
        try:
            pictures, pixels, nulls = images.survey(key, self.table.arrays(key))
        except BadImage as error:
            self.unfit[key] = Unfit(
                f"has no image that can be stored in row {error.row:,}: {error.problem}", error.advice
            )
            return
        self.leaves[key] = ColumnLeaf(
            key, pictures, images.files, pixels * math.prod(filter(None, pictures.shape[2:])) * pictures._itemsize
        )
        self.meanings[key] = {"type": "image"}
        self._add_mask(key, nulls, images.nulls)

    def _add_arrays(self, key: Key, kind: Any, hint: Mapping[str, Any]) -> None:
        split, inner, stated = tensors.reader_of(kind, hint)
        elements = Elements(inner, hint)
        if not elements.are_numbers:
            return self._add_json(key, kind)
        sizes, nulls, count = Sizes(stated), 0, 0
        try:
            for rows in map(split, self.table.arrays(key)):
                if not elements.add(rows.values):
                    return self._add_values(key, kind)
                sizes.add(rows.shapes)
                nulls += 0 if rows.nulls is None else int(np.count_nonzero(rows.nulls))
                count += len(rows.values)
        except NoArray:
            return self._add_json(key, kind)
        dtype, meaning = elements.settle()
        own = Field(dtype, sizes.shape())
        fill = fill_of(own, meaning)

        def convert(array: Any) -> Ragged:
            rows: Unnested = split(array)
            return rows_of(own, elements.numbers(rows.values, own), rows.shapes, rows.nulls, fill)

        self.leaves[key] = ColumnLeaf(key, own, convert, count * own.numpy.itemsize)
        self.meanings.update({key: meaning} if meaning else {})
        return self._add_mask(key, nulls, lambda array: nulls_of(bare(array, kind)))

    def _add_values(self, key: Key, kind: Any) -> None:
        """A dictionary of too many classes, or decimals of too many digits."""
        if pa.types.is_dictionary(kind):
            return self._add(key, kind.value_type)
        text = Field("str")
        if not pa.types.is_decimal(kind) or self._add_text(
            key, text, lambda array: text_rows(text, bare(array, kind).cast(pa.large_string()))
        ):
            return self._add_json(key, kind)
        self.meanings[key] = meaning_of_type(kind)
        return None

    def _add_mask(self, key: Key, nulls: int, find: Callable[[Any], Any]) -> None:
        if not nulls:
            return
        if IS_NULL in self.table.types and self.wanted((IS_NULL,)):
            del self.leaves[key]
            self.unfit[key] = Unfit(f"has nulls, and a column has the name {IS_NULL!r} of their mask", "Rename that.")
            return
        self._put_mask(key, nulls, find)

    def _put_mask(self, key: Key, nulls: int, find: Callable[[Any], Any]) -> None:
        def convert(array: Any) -> Ragged:
            return Ragged(_MASK, np.asarray(find(array), bool), np.empty((len(array), 0), INT64))

        self._masks[IS_NULL, *key] = ColumnLeaf(key, _MASK, convert, self.table.rows)
        self.nulls[key] = nulls
        self._nullable.update([key] * bool(nulls))


def _all_null(array: Any, kind: Any) -> Array:
    if not pa.types.is_struct(kind) or not kind.num_fields:
        return nulls_of(bare(array, kind))
    return np.logical_and.reduce([_all_null(part_of(array, kind, part.name), part.type) for part in kind])
