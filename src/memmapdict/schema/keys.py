"""Keys: the path from the root of a store to a leaf or a group, and nested dicts of them."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable
from typing import Any, TypeVar

Key = tuple[str, ...]
KeyLike = str | tuple[Any, ...]
T = TypeVar("T")


def is_key(item: object) -> bool:
    """Whether a subscript is a key (a string, or a tuple of keys) and not an index."""
    return isinstance(item, str) or (isinstance(item, tuple) and bool(item) and all(map(is_key, item)))


def as_key(item: object) -> Key:
    """The flat tuple for a key. A string is one name, whatever it contains."""
    if isinstance(item, str):
        return (item,)
    if isinstance(item, tuple) and item:
        return tuple(name for part in item for name in as_key(part))
    raise TypeError(f"a key is a string or a tuple of strings, not {item!r}")


def show(key: Key) -> str:
    """A key as the user would type it, with control characters escaped."""
    return repr(key[0]) if len(key) == 1 else repr(key)


def printable(text: str) -> str:
    """Text that is safe on a terminal: as it is when plain, else quoted and escaped."""
    return text if text and text.isprintable() else repr(text)


def suggestion(key: Key, known: Iterable[Key]) -> str:
    """The end of a message about an unknown key: the nearest known one, or the first few."""
    spelt = {"/".join(candidate).lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches("/".join(key).lower(), spelt, n=1, cutoff=0.5)
    if nearest:
        return f"Did you mean {show(spelt[nearest[0]])}?"
    if not spelt:
        return "There are no keys."
    names = [show(candidate) for candidate in list(spelt.values())[:8]]
    return f"The keys are {', '.join(names)}{', ...' if len(spelt) > 8 else ''}."


def nest(items: Iterable[tuple[Key, T]], groups: Iterable[Key] = ()) -> dict[str, Any]:
    """Nested dicts from flat keys. `groups` appear even when nothing is in them."""
    root: dict[str, Any] = {}
    for key, value in items:
        _descend(root, key[:-1])[key[-1]] = value
    for group in groups:
        _descend(root, group)
    return root


def _descend(node: dict[str, Any], path: Key) -> dict[str, Any]:
    for name in path:
        node = node.setdefault(name, {})
    return node


def natural(name: str) -> tuple[list[Any], str]:
    """A sort key that puts `ep_2` before `ep_10`."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if at % 2 else part for at, part in enumerate(parts)], name
