"""What `load` needs besides the leaves, as a store's schema holds it: JSON, with a note for some of the keys.

A group's note lists its items as they were given, and a leaf's names its kind. docs/format.md has their spelling.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from memmapdict.errors import FormatError
from memmapdict.schema.keys import Key

if TYPE_CHECKING:
    from memmapdict.schema.schema import Schema

#: Its name in the schema. Earlier releases pass over a name that starts with `x-`.
STRUCTURE = "x-memmapdict-structure"
Notes = dict[Key, list[Any]]


def dump_notes(notes: Mapping[Key, list[Any]]) -> str | None:
    return json.dumps(list(notes.items()), separators=(",", ":")) if notes else None


def parse_notes(text: str | None, path: str) -> Notes:
    """`path` is the store's, for the error."""
    try:
        pairs = json.loads(text or "[]")
        return {tuple(map(str.__str__, key)): [str.__str__(note[0]), *note[1:]] for key, note in pairs}
    except (ValueError, TypeError, LookupError, RecursionError):
        raise damaged(path) from None


def rekeyed(text: str | None, path: str, old: Schema, moved: Callable[[Key], Key], new: Schema) -> str | None:
    """The notes after a change of keys: each goes where its key does, and a key that is new has none."""
    notes = parse_notes(text, path).items()
    return dump_notes({moved(key): note for key, note in notes if has_key(old, key) and has_key(new, moved(key))})


def has_key(schema: Schema, key: Key) -> bool:
    return not key or key in schema.fields or key in schema.groups


def damaged(path: str) -> FormatError:
    return FormatError(
        f"the line `{STRUCTURE}` of its schema is damaged, or is from a newer release",
        place=path,
        advice="md.open still reads the leaves. To go on with those alone, remove that line.",
    )
