"""A schema as YAML that every 1.1 and 1.2 reader takes the same way."""

from __future__ import annotations

import re
from typing import Any

from memmapdict.errors import SchemaError
from memmapdict.schema.field import Field
from memmapdict.schema.identity import StoreIdentity
from memmapdict.schema.keys import nest
from memmapdict.schema.layout import Layout
from memmapdict.schema.limits import MAX_FILE_BYTES, MAX_NODES
from memmapdict.schema.structure import STRUCTURE

#: The newest format. A schema is written in the oldest that can hold it, so that older releases read what they can.
VERSION = 2
#: YAML's mark for the end of a document. A store's own file has it, because any whole lines of it would parse.
END = "...\n"
_WORD = re.compile(r"[A-Za-z][A-Za-z0-9_.-]*")
#: Words that some reader takes for a bool, a null or a number.
_RESERVED = re.compile(r"y|n|yes|no|on|off|true|false|null|nan|inf|infinity|e[-+]?[0-9]+", re.IGNORECASE)
_ESCAPES = {'"': '\\"', "\\": "\\\\", "\n": "\\n", "\t": "\\t"}
_NOT_FINITE = {"nan": ".nan", "inf": ".inf", "-inf": "-.inf"}
#: YAML needs `? ` before a key of more than 1,024 characters, and some readers count bytes.
_LONG_KEY = 250


def version_of(layout: Layout, identity: StoreIdentity | None) -> int:
    tied = identity is not None and identity.tied
    return 2 if tied or layout.coded or any(field.dtype == "json" for field in layout.fields.values()) else 1


def write(
    layout: Layout, batch_size: tuple[int, ...] | None, attrs: dict[str, Any], identity: StoreIdentity | None
) -> str:
    lines = [f"format: memmapdict/{version_of(layout, identity)}"]
    if identity is not None:
        ring = "" if identity.capacity is None else f", capacity: {identity.capacity}"
        sparse = ", sparse: true" if identity.sparse else ""
        tied = f", tied: {flow(identity.tied)}" if identity.tied else ""
        lines.append(f'store: {{id: "{identity.id}", generation: {identity.generation}{ring}{sparse}{tied}}}')
    if batch_size is not None:
        lines.append(f"batch_size: {flow(batch_size)}")
    if attrs:
        lines.append(f"attrs: {flow(attrs)}")
    if identity is not None and identity.structure is not None:
        lines.append(f"{STRUCTURE}: {_quoted_json(identity.structure)}")
    text = "\n".join(lines) + "\n" + fields_section(layout) + (END if identity is not None else "")
    # Never write what the reader would refuse. A value takes at least two bytes, and a comma or a colon goes with it.
    if len(text) > MAX_NODES and (len(text.encode()) > MAX_FILE_BYTES or _most_values(text) > MAX_NODES):
        raise SchemaError(f"the schema is past the limit of {MAX_FILE_BYTES >> 20} MiB or {MAX_NODES:,} values")
    return text


def fields_section(layout: Layout) -> str:
    lines: list[str] = []
    _members(layout, nest(layout.fields.items(), layout.groups), (), lines)
    return "\n".join(lines) + "\n"


def _most_values(text: str) -> int:
    unquoted = re.sub(r'"(?:[^"\\]++|\\.)*+"|(?<=\w)\[[^\]]*\]', "", text)
    return 1 + 2 * unquoted.count(":") + unquoted.count("[") + unquoted.count(",")


def _members(layout: Layout, branch: dict[str, Any], path: tuple[str, ...], lines: list[str]) -> None:
    indent = "    " * len(path)
    lines.append(f"{indent}fields:" if branch else f"{indent}fields: {{}}")
    for name, child in branch.items():
        label = _word(name)
        start = f"{indent}  ? {label}\n{indent}  :" if len(label) > _LONG_KEY else f"{indent}  {label}:"
        if isinstance(child, Field):
            lines.append(f"{start} {_leaf(child)}")
            continue
        lines.append(start)
        if (doc := layout.groups[(*path, name)]) is not None:
            lines.append(f"{indent}    doc: {_quoted(doc)}")
        _members(layout, child, (*path, name), lines)


def _leaf(field: Field) -> str:
    options = []
    if field.max_shape is not None:
        options.append(f"max_shape: {flow(field.max_shape)}")
    if field.dims is not None:
        options.append(f"dims: [{', '.join(map(_word, field.dims))}]")
    if field.codec is not None:
        options.append(f"codec: {field.codec}")
    if field.file is not None:
        options.append(f"file: {_quoted(field.file)}")
    if field.offset:
        options.append(f"offset: {field.offset}")
    if field.doc is not None:
        options.append(f"doc: {_quoted(field.doc)}")
    if not options:
        return str(field)
    shape = f"shape: {flow(field.shape)}, " if field.shape else ""
    return f"{{dtype: {field.dtype}, {shape}{', '.join(options)}}}"


def flow(value: Any) -> str:
    """Plain data on one line. It is JSON too, but for nan, infinities, very long keys and rare escapes."""
    if isinstance(value, str):
        return _quoted(value)
    if value is None:
        return "null"
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int):
        return str(value)
    if isinstance(value, float):
        text = repr(value)
        return _NOT_FINITE.get(text) or (text if "." in text else text.replace("e", ".0e"))  # 1.1 needs the point.
    if isinstance(value, dict):
        pairs = [(_quoted(name), flow(item)) for name, item in value.items()]
        return "{" + ", ".join([f"{'? ' * (len(name) > _LONG_KEY)}{name}: {item}" for name, item in pairs]) + "}"
    return f"[{', '.join(map(flow, value))}]"


def _word(text: str) -> str:
    return text if _WORD.fullmatch(text) and not _RESERVED.fullmatch(text) else _quoted(text)


def _quoted(text: str) -> str:
    if text.isprintable() and '"' not in text and "\\" not in text:
        return f'"{text}"'
    return '"' + "".join(map(_escape, text)) + '"'


def _quoted_json(text: str) -> str:
    """In single quotes, its own need no escapes."""
    return "'" + text.replace("'", "''") + "'" if text.isascii() and text.isprintable() else _quoted(text)


def _escape(character: str) -> str:
    if character in _ESCAPES or character.isprintable():
        return _ESCAPES.get(character, character)
    code = ord(character)
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"
