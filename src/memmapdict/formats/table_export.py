"""A store as a Parquet or an Arrow file, with a row for each element of its batch and its schema in the metadata."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

from memmapdict.formats import notes
from memmapdict.formats.arrangement import Arrangement
from memmapdict.formats.blobs import parsing
from memmapdict.formats.entries import Dense, Varying
from memmapdict.formats.entry_copier import EntryCopier
from memmapdict.formats.stand_ins import schema_to_note
from memmapdict.formats.streamed_entries import BlockCursor, blocks_of, rows_in_block
from memmapdict.schema import Key, dump_schema
from memmapdict.tables.nulls import warn_of_overwritten
from memmapdict.tables.to_table import TableForm

#: In one row group. Parquet's writer takes some 16 bytes for each, however small they are.
_MOST_NUMBERS = 1 << 23


def check(arranged: Arrangement) -> dict[Key, str]:
    """A table can hold every leaf."""
    return {}


def write(arranged: Arrangement, copier: EntryCopier, writer_for: Callable[[Any], Any]) -> None:
    """`writer_for` opens one of pyarrow's writers with a schema."""
    noted = schema_to_note(arranged)
    form = TableForm(noted)
    schema = form.schema.with_metadata({**form.metadata(), notes.NAME: dump_schema(noted)})
    with writer_for(schema) as writer:
        for leaves in _in_step(arranged, copier):
            batch = form.batch(leaves)
            numbers = sum(len(rows.values) for rows in leaves.values() if not rows.field.text)
            step = max(len(batch) * _MOST_NUMBERS // max(numbers, _MOST_NUMBERS), 1)
            for start in range(0, len(batch), step):
                writer.write_batch(batch.slice(start, step))
    warn_of_overwritten(form.overwritten)


def _in_step(arranged: Arrangement, copier: EntryCopier) -> Iterator[dict[Key, Any]]:
    """The same rows of all the leaves. The dense ones share one block's bytes, and each of the others has a block."""
    batch = arranged.schema.batch_size or ()
    rows, done = math.prod(batch), 0
    leaves: dict[Key, Dense | Varying] = {key: leaf.files or leaf for key, leaf in arranged.leaves.items()}
    step = rows_in_block(sum(leaf.nbytes for leaf in leaves.values() if isinstance(leaf, Dense)) // max(rows, 1))
    cursors = {key: BlockCursor(blocks_of(leaf, len(batch), copier.scratch, step)) for key, leaf in leaves.items()}
    while cursors and done < rows:
        with parsing(copier.source):
            count = min(cursor.at_hand() for cursor in cursors.values())
            blocks = {key: cursor.take(count) for key, cursor in cursors.items()}
        yield blocks
        copier.progress(arranged.nbytes * (done + count) // rows - arranged.nbytes * done // rows)
        done += count
