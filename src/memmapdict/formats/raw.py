"""Raw bytes under a schema that the caller gives, in place of a `schema.yaml` beside them."""

from __future__ import annotations

import errno
import itertools
import os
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


def open_raw(path: str, write: bool, schema: Schema) -> RawFiles:
    """`path` is the file that holds every leaf, or the directory in which each names its `file`."""
    if not os.path.exists(path):
        raise FileNotFoundError(errno.ENOENT, "no such file or directory", path)
    if os.path.isdir(path):
        return RawFiles(path, write, schema)
    directory, name = os.path.split(os.path.realpath(path))
    for key, field in schema.fields.items():
        if field.file not in (None, name, os.path.basename(path)):
            raise SchemaError(f"{show(key)} names the file {field.file!r}, not {name!r}. Open their directory.")
    fields = {key: replace(field, file=name) for key, field in schema.fields.items()}
    in_order = sorted(fields, key=lambda key: fields[key].offset)
    if len(fields) > 1 and schema.batch_size is None:
        raise SchemaError(f"{path}: several leaves in one file need a `batch_size`, and an `offset` each")
    table = RawFiles(directory, write, Schema._of(fields, schema.groups, schema.batch_size, schema.attrs))
    for first, second in itertools.pairwise(in_order):
        stop = fields[first].offset + table.slots * fields[first].fixed_items * fields[first].numpy.itemsize
        if stop > fields[second].offset:
            raise SchemaError(
                f"{path}: {show(first)} runs to byte {stop:,}, past the `offset` of {show(second)}. "
                "Each leaf is one run of bytes; their rows cannot alternate."
            )
    return table


def _reopen(path: str, writable: bool, schema: Schema, inodes: list[int]) -> RawFiles:
    return RawFiles(path, writable, schema).checked_against(inodes)
