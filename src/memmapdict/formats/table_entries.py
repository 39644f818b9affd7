"""The columns of a table as entries, whether it lies in files or in memory."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from memmapdict.batch.ragged import Ragged
from memmapdict.errors import FormatError, SchemaError
from memmapdict.formats import notes, table_folder
from memmapdict.formats.arrangement import Keys
from memmapdict.formats.blobs import FileVersion, Scratch
from memmapdict.formats.entries import Contents, Dense, Entry, Refused, Varying
from memmapdict.formats.streamed_entries import of_blocks, of_image_files
from memmapdict.formats.table_files import FileTable
from memmapdict.kernels.types import Shape
from memmapdict.schema import Key, Schema, parse_schema
from memmapdict.schema.keys import as_key
from memmapdict.schema.meaning import IS_NULL, attr_name
from memmapdict.tables.exported import ExportSurvey
from memmapdict.tables.images import FILES
from memmapdict.tables.survey import ColumnLeaf, Survey
from memmapdict.tables.table import Table
from memmapdict.tables.to_table import TableForm


def read_files(contents: Contents) -> None:
    if not (files := table_folder.files_of(contents.sources)):
        raise FormatError(f"{contents.path} has no rows, and so no files")
    contents.files = [FileVersion.of(path) for path, _ in files]
    add_table(contents, table := FileTable(contents.files, dict(files)))
    contents.lengths = table.lengths


def add_table(contents: Contents, table: Table) -> None:
    noted, wanted = _noted_schema(table, contents.path), _wanted(contents.wanted)
    survey = ExportSurvey(table, wanted, noted) if noted else Survey(table, wanted)
    batch = noted.batch_size if noted else None
    fits = batch is not None and (math.prod(batch) == table.rows or not table.types)  # no columns count no rows
    contents.batch_size = lead = batch if batch is not None and fits else (table.rows,)
    for key, leaf in survey.leaves.items():
        contents.add(key, _entry(contents.path, table, key, leaf, lead))
    for key, unfit in survey.unfit.items():
        contents.add(key, Refused(*unfit))
    for key in survey.skipped:
        contents.add(key, Refused("was not chosen"))
    for key, meaning in survey.meanings.items():
        contents.add_attributes(key, meaning)
    if noted and isinstance(survey, ExportSurvey):
        _restore(contents, noted, survey.kept)
    survey.warn_of_nulls(contents.path, noted.fields if noted else {})


def _entry(path: str, table: Table, key: Key, leaf: ColumnLeaf, lead: Shape) -> Entry:
    def blocks(_: Scratch) -> Iterator[Ragged]:
        return leaf.blocks(table)

    if leaf.field.codec:
        return of_image_files(path, key, leaf.field, Varying(lead, FILES, blocks, leaf.nbytes, original=True))
    return of_blocks(lead, leaf.field, blocks, leaf.nbytes)


def _noted_schema(table: Table, path: str) -> Schema | None:
    """That of the store which the table was exported from."""
    with contextlib.suppress(KeyError, SchemaError):
        schema, _ = parse_schema((table.schema.metadata or {})[notes.NAME.encode()], path)
        TableForm(schema)  # which raises for attrs that no export would have taken
        return schema
    return None


def _restore(contents: Contents, noted: Schema, kept: set[Key]) -> None:
    """The attrs, docs, codecs and order of keys. What is said of a column holds only if that was `kept` as it was."""
    entries, attrs = contents.entries, noted.attrs
    contents.entries = {key: entries[key] for key in noted.fields if key in entries} | entries
    filled = {key[:depth] for key in noted.fields for depth in range(1, len(key))}
    for key, doc in noted.groups.items():
        is_free = key not in filled and not any(key[:depth] in entries for depth in range(len(key) + 1))
        if key in kept or is_free:
            contents.groups[key] = doc
    kept = kept | {key for key in entries if key[0] == IS_NULL} | contents.groups.keys()
    for key in (*noted.fields, *noted.groups, *filled):
        if key in kept and key in noted.fields:
            contents.attrs.pop(attr_name(key), None)
            if isinstance(entry := entries[key], Dense | Varying):
                contents.fields[key] = noted.fields[key]
                contents.entries[key] = replace(entry, codec=noted.fields[key].codec)
        if attr_name(key) in attrs:
            own = attrs.pop(attr_name(key))
            if key in kept:
                contents.attrs[attr_name(key)], contents.attr_owners[attr_name(key)] = own, key
    contents.attrs = attrs | contents.attrs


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
