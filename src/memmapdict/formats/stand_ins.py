"""An export writes what a format lacks as something that it has. With the exported field at hand, that is undone."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from memmapdict.batch.ragged import Ragged
from memmapdict.formats.arrangement import Arrangement
from memmapdict.formats.blobs import Scratch
from memmapdict.formats.derived_entries import computed, refitted
from memmapdict.formats.entries import Dense, Entry, Varying
from memmapdict.formats.streamed_entries import of_image_files
from memmapdict.kernels.types import Array
from memmapdict.schema import Field, Key, Schema
from memmapdict.schema.codec import Codec
from memmapdict.schema.dtypes import EXTENDED
from memmapdict.tables.wider_dtypes import narrowed


def schema_to_note(arranged: Arrangement) -> Schema:
    """With the codecs. A join of JPEGs and PNGs has none, but has the files, which `png` takes as they are."""
    schema, fields = arranged.schema, {}
    for key, leaf in arranged.leaves.items():
        codec = leaf.codec or (leaf.files and Codec("png"))
        fields[key] = replace(schema.fields[key], codec=codec or None)
    return Schema._of(fields, schema.groups, schema.batch_size, schema.attrs)


def restored(path: str, key: Key, entry: Entry, field: Field) -> Entry:
    """The entry as a leaf of this field, if it is what an export writes for one. Otherwise it stays as it is."""
    if not isinstance(entry, Dense | Varying):
        return entry
    dtype = entry.dtype if isinstance(entry, Dense) else entry.field.dtype
    if isinstance(entry, Varying) and dtype == "bytes" and field._has_image_codec:
        return of_image_files(path, key, field, entry)
    if isinstance(entry, Varying) and (dtype, field.dtype) == ("str", "json"):
        entry, dtype = refitted(entry, field), "json"
    elif (dtype == "float32" and field.dtype in EXTENDED) or (dtype, field.dtype) == ("int64", "int32"):
        entry, dtype = _converted(entry, field.dtype, lambda values: narrowed(key, values, field)), field.dtype
    if isinstance(entry, Dense | Varying) and dtype == field.dtype and not field._has_image_codec:
        return replace(entry, codec=field.codec)
    return entry


def _converted(entry: Dense | Varying, dtype: str, function: Callable[[Array], Array]) -> Dense | Varying:
    if isinstance(entry, Dense):
        return computed(entry, function, dtype, "has another dtype in the file")
    field, source = replace(entry.field, dtype=dtype), entry.blocks

    def blocks(scratch: Scratch) -> Iterator[Ragged]:
        return (Ragged(field, function(block.values), block.sizes) for block in source(scratch))

    return Varying(entry.lead, field, blocks, entry.nbytes)
