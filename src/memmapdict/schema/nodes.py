"""Values that remember the line they were typed on, and errors that point at it.

They are strings, lists and dicts, so one validator serves both a YAML file and a Python dict.
"""

from __future__ import annotations

import difflib
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from memmapdict.errors import SchemaError


class Text(str):
    """A quoted YAML scalar: text, whatever it looks like."""

    __slots__ = ("line",)
    line: int


class Bare(Text):
    """An unquoted YAML scalar. Its place decides whether it is a name, a number or nothing."""

    __slots__ = ()


class Items(list[Any]):
    __slots__ = ("line",)
    line: int


class Pairs(dict[Text, Any]):
    __slots__ = ("line",)
    line: int


class LineError(SchemaError):
    """A mistake on a known line. The reader turns it into a plain SchemaError that names the file too."""

    line: int


def on_line(line: int, problem: str, advice: str = "", place: str = "") -> LineError:
    error = LineError(problem, place=place, advice=advice)
    error.line = line
    return error


def fault(node: object, problem: str, advice: str = "", place: str = "") -> SchemaError:
    """The error for a mistake in `node`, with its line if it came from a file."""
    if isinstance(node, Text | Items | Pairs):
        return on_line(node.line, problem, advice, place)
    return SchemaError(problem, place=place, advice=advice)


def within(error: SchemaError, node: object, subject: str = "") -> SchemaError:
    """The same error, saying what it is about. It takes the line of `node` if it has none."""
    parts = error.problem, error.advice, ": ".join(filter(None, (subject, error.place)))
    return on_line(error.line, *parts) if isinstance(error, LineError) else fault(node, *parts)


def is_null(node: object) -> bool:
    return node is None or (isinstance(node, Bare) and node in ("", "~", "null", "Null", "NULL"))


def brief(node: object) -> str:
    """A value for a message: short, and safe on a terminal."""
    if is_null(node):
        return "nothing"
    if isinstance(node, str):
        return repr(node[:60]) + "..." * (len(node) > 60)
    if isinstance(node, Mapping):
        return "a mapping"
    if isinstance(node, list | tuple):
        return "a list"
    if isinstance(node, int) and node.bit_length() > 128:
        return "a huge number"
    return reprlib.repr(node)


def check_options(node: Mapping[Any, Any], known: Iterable[str], otherwise: str = "") -> None:
    """Refuse a mapping that has a key other than `known`, with the likely fix."""
    for name in node:
        if name in known:
            continue
        typed = name[:60] if isinstance(name, str) else ""
        nearest = difflib.get_close_matches(typed.lower(), known, n=1, cutoff=0.7)
        if ":" in typed or "=" in typed:
            advice = "Write `name: value`, with a space after the colon."
        elif nearest:
            advice = f"Did you mean {nearest[0]}?"
        elif isinstance(name, Bare) and is_null(node[name]):
            advice = "Inside {...} a comma ends a value: put sizes in [...] and text in quotes."
        else:
            advice = f"The options are {', '.join(known)}. {otherwise}".strip()
        raise fault(name, f"unknown option {brief(name)}", advice)


def valid_text(text: str) -> str:
    """`text` as a plain str, refused if UTF-8 cannot hold it."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise fault(text, f"{brief(text)} has a lone surrogate, so it is not valid Unicode") from None
    return str.__str__(text)
