"""The columns of a table as entries, whether it lies in files or in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from memmapdict.batch.ragged import Ragged
from memmapdict.errors import FormatError
from memmapdict.formats import table_folder
from memmapdict.formats.arrangement import Keys
from memmapdict.formats.blobs import FileVersion, Scratch, parsing
from memmapdict.formats.entries import Contents, Entry, Refused, Varying
from memmapdict.formats.streamed_entries import of_blocks, of_image_files
from memmapdict.formats.table_files import FileTable
from memmapdict.schema import Key
from memmapdict.schema.keys import as_key, show
from memmapdict.schema.meaning import IS_NULL
from memmapdict.tables.images import FILES
from memmapdict.tables.survey import ColumnLeaf, Survey
from memmapdict.tables.table import Table


def read_files(contents: Contents) -> None:
    if not (files := table_folder.files_of(contents.sources)):
        raise FormatError(f"{contents.path} has no rows, and so no files")
    contents.files = [FileVersion.of(path) for path, _ in files]
    add_table(contents, table := FileTable(contents.files, dict(files)))
    contents.lengths = table.lengths


def add_table(contents: Contents, table: Table) -> None:
    survey = Survey(table, _wanted(contents.wanted))
    contents.batch_size, contents.masked = (table.rows,), bool(survey.nulls)
    for key, leaf in survey.leaves.items():
        contents.add(key, _entry(contents.path, table, key, leaf))
    for key, unfit in survey.unfit.items():
        contents.add(key, Refused(*unfit))
    for key in survey.skipped:
        contents.add(key, Refused("was not chosen"))
    for key, meaning in survey.meanings.items():
        contents.add_attributes(key, meaning)
    survey.warn_of_nulls(contents.path, {})


def _entry(path: str, table: Table, key: Key, leaf: ColumnLeaf) -> Entry:
    def blocks(_: Scratch) -> Iterator[Ragged]:
        with parsing(f"{path}: {show(leaf.column)}"):
            yield from leaf.blocks(table)

    if leaf.field.codec:
        return of_image_files(path, key, leaf.field, Varying((table.rows,), FILES, blocks, leaf.nbytes, original=True))
    return of_blocks((table.rows,), leaf.field, blocks, leaf.nbytes)


def _wanted(keys: Keys) -> Callable[[Key], bool]:
    """Whether a key is one of those that are chosen, or lies inside or around one, or has its mask among them."""
    if keys is None:
        return bool
    paths = {f"{'/'.join(as_key(key)).strip('/')}/" for key in ([keys] if isinstance(keys, str) else keys)}
    paths |= {path.removeprefix(f"{IS_NULL}/") for path in paths}

    def is_wanted(key: Key) -> bool:
        own = f"{'/'.join(key).strip('/')}/"
        return any(own.startswith(path) or path.startswith(own) for path in paths)

    return is_wanted
