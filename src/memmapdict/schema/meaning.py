"""What the attrs say of one leaf: the names of its classes, or the unit and time zone of its numbers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from memmapdict.schema.keys import Key

#: The group of bool leaves that say which rows of a table's column were null.
IS_NULL = "is_null"
_TELLING = frozenset({"classes", "type", "arrow", "nullable", "null", "period"})


def attr_name(key: Key) -> str:
    """The attr that describes one leaf or group is named by its path, as "/a/b"."""
    return f"/{'/'.join(key)}"


def meanings(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """The attrs without which a leaf's values would be misread."""
    own = {name: value for name, value in attrs.items() if name[:1] == "/" and isinstance(value, Mapping)}
    return {name: value for name, value in own.items() if not _TELLING.isdisjoint(value)}


def with_meanings_moved(attrs: Mapping[str, Any], moves: Mapping[Key, Key | None]) -> Mapping[str, Any]:
    """For when these leaves and groups get other keys, or with None go away."""
    if not (found := meanings(attrs)):
        return attrs
    moved = {name: new for old, new in moves.items() if new != old and (name := attr_name(old)) in found}
    kept = {name: value for name, value in attrs.items() if name not in moved}
    return kept | {attr_name(new): found[name] for name, new in moved.items() if new}


def meaning_of(attrs: Mapping[str, Any], key: Key) -> Mapping[str, Any]:
    found = attrs.get(attr_name(key))
    return found if isinstance(found, Mapping) else {}


def classes_of(attrs: Mapping[str, Any], key: Key) -> list[Any] | None:
    """What 0, 1, 2 and so on stand for in this leaf."""
    found = meaning_of(attrs, key).get("classes")
    return found if isinstance(found, list) else None
