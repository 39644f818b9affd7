"""What the attrs say of one leaf: the names of its classes, or the unit and time zone of its numbers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from memmapdict.schema.keys import Key

#: The group of bool leaves that say which rows of a table's column were null.
IS_NULL = "is_null"


def attr_name(key: Key) -> str:
    """The attr that describes one leaf or group is named by its path, as "/a/b"."""
    return f"/{'/'.join(key)}"


def meaning_of(attrs: Mapping[str, Any], key: Key) -> Mapping[str, Any]:
    found = attrs.get(attr_name(key))
    return found if isinstance(found, Mapping) else {}


def classes_of(attrs: Mapping[str, Any], key: Key) -> list[Any] | None:
    """What 0, 1, 2 and so on stand for in this leaf."""
    found = meaning_of(attrs, key).get("classes")
    return found if isinstance(found, list) else None
