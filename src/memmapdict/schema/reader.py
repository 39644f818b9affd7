"""A schema file to its parts, with a short cut for the files that the library wrote."""

from __future__ import annotations

import json
import os
import re
import stat
from collections.abc import Mapping
from typing import Any, NamedTuple

from memmapdict.errors import SchemaError, inside
from memmapdict.schema import syntax
from memmapdict.schema.attrs import plain_attrs
from memmapdict.schema.identity import StoreIdentity, parse_identity
from memmapdict.schema.keys import printable
from memmapdict.schema.layout import Layout
from memmapdict.schema.limits import MAX_FILE_BYTES
from memmapdict.schema.nodes import LineError, brief, check_options, fault, is_null, on_line, within
from memmapdict.schema.sizes import as_batch_size
from memmapdict.schema.spec import parse_fields
from memmapdict.schema.writer import END, VERSION, flow

_OPTIONS = ("format", "batch_size", "attrs", "fields", "store", "$schema")
_FORMAT = re.compile(r"memmapdict/([1-9][0-9]{0,8})")
_FORMAT_LINE = re.compile(rb"format: (memmapdict/[0-9]+)\r?\n")
#: Exactly what the writer puts before `fields:`.
_HEAD = re.compile(
    rb"format: memmapdict/%d\n"
    rb'(?:store: \{id: "([0-9a-f]{32})", generation: (N)(?:, capacity: ((?!0)N))?(, sparse: true)?\}\n)?'
    rb"(?:batch_size: \[((?:N(?:, N){0,30})?)\]\n)?"
    rb"(?:attrs: (\{.*\})\n)?"
    rb"(?=fields:)".replace(b"N", rb"(?:0|[1-9][0-9]{0,17})")
    % VERSION
)
#: Layouts by the text of their `fields:` section. Emptied when full, which is safe among threads.
_layouts: dict[bytes, Layout] = {}
_CACHE_ENTRIES = 64
_CACHE_BYTES = 16 << 20


class Parts(NamedTuple):
    layout: Layout
    batch_size: tuple[int, ...] | None
    attrs: dict[str, Any]
    identity: StoreIdentity | None


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    """The contents of a schema file. A pipe or a device is refused, not waited for."""
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0))
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            found = "a directory" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
            raise SchemaError(f"{printable(os.fspath(path))}: expected a YAML file, found {found}")
        _check_size(status.st_size, os.fspath(path))
        data = os.read(descriptor, status.st_size)
        while len(data) < status.st_size and (more := os.read(descriptor, status.st_size - len(data))):
            data += more
        return data
    finally:
        os.close(descriptor)


def _check_size(size: int, origin: str) -> None:
    if size > MAX_FILE_BYTES:
        limit = f"the limit for a schema is {MAX_FILE_BYTES >> 20} MiB"
        raise SchemaError(f"{printable(origin)}: the file has {size:,} bytes, and {limit}")


def has_end(data: bytes) -> bool:
    return data.endswith(f"\n{END}".encode())


def parse(data: bytes, origin: str) -> Parts:
    _check_size(len(data), origin)
    head = _HEAD.match(data)
    if head is None:
        return parse_in_full(data, origin)
    section = data[head.end() : -len(END) if has_end(data) else None]
    layout = _layouts.get(section)
    if layout is not None and (parts := _from_head(head, layout)):
        return parts
    parts = parse_in_full(data, origin)
    if not _separable(head, section, parts):
        return parts
    if layout is not None:
        return parts._replace(layout=layout)
    if len(section) <= _CACHE_BYTES:
        known = list(_layouts)
        if len(known) >= _CACHE_ENTRIES or sum(map(len, known)) + len(section) > _CACHE_BYTES:
            _layouts.clear()
        _layouts[section] = parts.layout
    return parts


def _separable(head: re.Match[bytes], section: bytes, parts: Parts) -> bool:
    """Whether a valid file's `section` is its fields and no more, and so means the same under any other head."""
    as_written = head[6] is None or head[6] == flow(parts.attrs).encode()
    return as_written and not re.search(rb"\n[^ ]|\r|\xc2\x85|\xe2\x80[\xa8\xa9]", section)


def _from_head(head: re.Match[bytes], layout: Layout) -> Parts | None:
    """The parts of a file whose fields are known, or None if the full parser has to look at it."""
    store_id, generation, capacity, sparse, sizes, line = head.groups()
    batch_size = None if sizes is None else tuple(map(int, sizes.split(b","))) if sizes else ()
    attrs = {}
    try:
        layout.check_batch(batch_size)
        if line:
            text = line.decode()
            attrs = plain_attrs(json.loads(text))
            if flow(attrs) != text:  # JSON and YAML are known to agree only on the writer's own spelling.
                return None
    except (ValueError, RecursionError):
        return None
    identity = None
    if store_id:
        identity = StoreIdentity(store_id.decode(), int(generation), int(capacity) if capacity else None, bool(sparse))
    return Parts(layout, batch_size, attrs, identity)


def parse_in_full(data: bytes, origin: str) -> Parts:
    try:
        if first := _FORMAT_LINE.match(data):  # A newer format need not be YAML that we can read.
            try:
                _check_format(first[1].decode())
            except SchemaError as error:
                raise on_line(1, error.problem, error.advice) from None
        return _document(syntax.load(data))
    except SchemaError as error:
        line = f", line {error.line}" if isinstance(error, LineError) else ""
        plain = SchemaError(error.problem, place=error.place, advice=error.advice)
        raise inside(printable(origin) + line, plain) from None


def _check_format(node: object) -> None:
    match = _FORMAT.fullmatch(node) if isinstance(node, str) else None
    if match is None:
        raise fault(node, f"format must be memmapdict/{VERSION}, found {brief(node)}")
    if int(match[1]) > VERSION:
        raise fault(node, f"the format {node} is newer than this library's memmapdict/{VERSION}", "Upgrade memmapdict.")


def _document(root: object) -> Parts:
    if root is None:
        raise on_line(1, "the file is empty", "A schema needs `fields:`.")
    if not isinstance(root, Mapping):
        raise fault(root, f"a schema is a mapping with `fields:`, found {brief(root)}")
    if "format" in root:
        _check_format(root["format"])
    # Keys that start with x- are the user's own: a place for anchors.
    options = {name: node for name, node in root.items() if not name.startswith("x-")}
    check_options(options, _OPTIONS, "A field goes under `fields:`, indented, and your own data under `attrs:`.")
    if "fields" not in root:
        raise fault(root, "a schema needs `fields:`")
    identity = None
    if "store" in root:
        try:
            identity = parse_identity(root["store"])
        except SchemaError as error:
            raise within(error, root["store"], "store") from None
    sizes = root.get("batch_size")
    batch_size = None if is_null(sizes) else as_batch_size(sizes)
    layout = parse_fields(root["fields"])
    try:
        layout.check_batch(batch_size)
    except SchemaError as error:
        raise within(error, root["fields"] if sizes is None else sizes) from None
    return Parts(layout, batch_size, plain_attrs(root.get("attrs")), identity)
