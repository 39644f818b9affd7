"""Raw bytes under a schema that the caller gives, in place of a `schema.yaml` beside them."""

from __future__ import annotations

import errno
import itertools
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from memmapdict.disk.external_files import ExternalFiles
from memmapdict.errors import SchemaError
from memmapdict.schema import Schema
from memmapdict.schema.keys import show


class RawFiles(ExternalFiles):
    """Its pickle carries the schema."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.path, self.writable, self.schema._with(self.rows.shape, self.schema.attrs), self.inodes())


def open_raw(path: str, write: bool, schema: Schema) -> ExternalFiles:
    """`path` is the file that holds every leaf, or the directory in which each names its `file`."""
    if not os.path.exists(path):
        raise FileNotFoundError(errno.ENOENT, "no such file or directory", path)
    if os.path.isdir(path):
        return RawFiles(path, write, schema)
    directory, name = os.path.split(os.path.realpath(path))
    return without_overlaps(path, RawFiles(directory, write, in_one_file(path, [name, os.path.basename(path)], schema)))


def in_one_file(path: str, names: Sequence[str], schema: Schema) -> Schema:
    """The schema with every leaf in the file at `path`. Of the `names` that this goes by, the first is its own."""
    for key, field in schema.fields.items():
        if field.file not in (None, *names):
            raise SchemaError(f"{show(key)} names the file {field.file!r}, not {names[0]!r}. Open their directory.")
    fields = {key: replace(field, file=names[0]) for key, field in schema.fields.items()}
    if len(fields) > 1 and schema.batch_size is None:
        raise SchemaError(f"{path}: several leaves in one file need a `batch_size`, and an `offset` each")
    return Schema._of(fields, schema.groups, schema.batch_size, schema.attrs)


def without_overlaps(path: str, table: ExternalFiles) -> ExternalFiles:
    fields = table.schema.fields
    for first, second in itertools.pairwise(sorted(fields, key=lambda key: fields[key].offset)):
        stop = fields[first].offset + table.slots * fields[first].fixed_items * fields[first].numpy.itemsize
        if stop > fields[second].offset:
            raise SchemaError(
                f"{path}: {show(first)} runs to byte {stop:,}, past the `offset` of {show(second)}. "
                "Each leaf is one run of bytes; their rows cannot alternate."
            )
    return table


def _reopen(path: str, writable: bool, schema: Schema, inodes: list[int]) -> RawFiles:
    return RawFiles(path, writable, schema).checked_against(inodes)
