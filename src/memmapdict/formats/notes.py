"""The note that an export leaves in a format's own metadata, with what of the schema that format has no place for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from memmapdict.errors import SchemaError
from memmapdict.formats.derived_entries import refitted
from memmapdict.formats.entries import Contents, Dense, Varying
from memmapdict.schema import Key, Schema, dump_schema, parse_schema
from memmapdict.schema.keys import show

NAME = "memmapdict"


def write_note(schema: Schema, without: Mapping[str, Any] | None = None) -> str | None:
    """The schema as YAML, less the attrs that were written natively. None if a reader would infer all of it."""
    attrs = {name: value for name, value in schema.attrs.items() if name not in (without or {})}
    batch = schema.batch_size or ()
    firsts = {(batch + field.shape)[:1] for field in schema.fields.values()}
    inferred = firsts.pop() if len(firsts) == 1 else ()
    if attrs or schema.groups or batch != inferred or has_extras(schema):
        return dump_schema(schema._with(batch, attrs))
    return None


def has_extras(schema: Schema) -> bool:
    """Whether some field says more than a dtype and a fixed shape."""
    return any(field.doc or field.dims or field.varying_dims for field in schema.fields.values())


def flat_names(schema: Schema, separator: str) -> tuple[dict[Key, str], dict[Key, str]]:
    """A name for each leaf in a format that has no groups, and the leaves whose name is taken."""
    owners: dict[str, Key] = {}
    clashes = {}
    for key in schema.fields:
        if (owner := owners.setdefault(separator.join(key), key)) != key:
            clashes[key] = f"would have the same name as {show(owner)}"
    return {key: name for name, key in owners.items()}, clashes


def apply_note(contents: Contents, note: Any, separator: str | None = None) -> None:
    """Restore what a note says, as far as it is still true: other programs may have changed the file since."""
    if not isinstance(note, str):
        return
    try:
        schema, _ = parse_schema(note.encode(), contents.path)
    except SchemaError:
        contents.attrs[NAME] = note
        return
    contents.attrs.update({name: value for name, value in schema.attrs.items() if name not in contents.attrs})
    keys = {key if separator is None else (separator.join(key),): key for key in schema.fields}
    if keys.keys() != contents.entries.keys():
        return
    contents.entries = {key: refitted(contents.entries[name], schema.fields[key]) for name, key in keys.items()}
    contents.groups.update(schema.groups)
    contents.fields = dict(schema.fields)
    batch = schema.batch_size or ()
    if contents.batch_size is None and all(
        (entry.shape[: len(batch)] if isinstance(entry, Dense) else entry.lead) == batch
        for entry in contents.entries.values()
        if isinstance(entry, Dense | Varying)
    ):
        contents.batch_size = batch
