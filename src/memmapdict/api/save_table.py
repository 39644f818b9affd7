"""`save` of a table, which is `convert` of one that is in memory."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from memmapdict.api.output import Output
from memmapdict.container.new_fields import require_extras
from memmapdict.container.new_store import save_store
from memmapdict.disk.store import Store
from memmapdict.errors import FormatError, SchemaError
from memmapdict.formats.arrangement import arrange, enumerated
from memmapdict.formats.entries import Contents, Refused
from memmapdict.formats.new_codecs import with_own_codecs
from memmapdict.loading.builder import build
from memmapdict.schema import CodecLike, as_batch_size
from memmapdict.system import removal
from memmapdict.tables.in_memory import as_table


def save_table(
    path: str,
    data: Any,
    batch_size: Any,
    overwrite: bool,
    sync: bool,
    attrs: Mapping[str, Any] | None,
    codec: CodecLike,
) -> Store:
    require_extras(codec)
    if (table := as_table(data)) is None:  # a transform makes its rows, one at a time
        os.makedirs(parent := os.path.dirname(path), exist_ok=True)
        with (
            removal.temporary_folder(".", ".partial", parent) as folder,
            build(f"{folder}/rows", data, progress=False, backend="numpy", codec=codec) as rows,
        ):
            return save_store(path, rows, batch_size, overwrite, sync, attrs)
    from memmapdict.formats.table_entries import add_table

    add_table(contents := Contents("the table"), table)
    if refused := {key: entry for key, entry in contents.entries.items() if isinstance(entry, Refused)}:
        problem = enumerated({key: entry.why for key, entry in refused.items()})
        raise SchemaError(problem, place=contents.path, advice=next(iter(refused.values())).advice)
    contents.attrs.update(attrs or {})
    arranged = with_own_codecs(arrange(contents))
    if batch_size is not None and as_batch_size(batch_size) != arranged.schema.batch_size:
        raise SchemaError(f"batch_size is {list(as_batch_size(batch_size))}, but the table has {table.rows:,} rows")
    output = Output(path, overwrite, codec, sync, quiet=True)
    try:
        return output.make(arranged.schema, lambda: [(contents, arranged)], arranged.nbytes, False)
    except FormatError as error:  # there is no file to blame
        raise SchemaError(error.problem, place=error.place, advice=error.advice) from None
