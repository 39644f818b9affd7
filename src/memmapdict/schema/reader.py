"""A schema file to its parts."""

from __future__ import annotations

import contextlib
import errno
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
from memmapdict.schema.structure import STRUCTURE
from memmapdict.schema.writer import END, VERSION, fields_section, version_of
from memmapdict.system.files import open_file
from memmapdict.system.mount_errors import replaced

_OPTIONS = ("format", "batch_size", "attrs", "fields", "store", "$schema")
_FORMAT = re.compile(r"memmapdict/([1-9][0-9]{0,8})")
_OTHER_FORMAT = re.compile(rb"format: memmapdict/(?![1-%d]\b)[0-9]+\r?\n" % VERSION)
#: The id and the length in a store's own file, which as a rule are all that the shards of a data set differ in.
_OWN = re.compile(rb'format: \S+\nstore: \{id: "([0-9a-f]{32})"[a-z0-9:, ]*\}\nbatch_size: \[(0|[1-9][0-9]{0,17})[,\]]')
#: By a `fields:` section: what came before it in a file that was read, less those two, and that file's parts.
#: Parsing even the three lines before `fields:` makes opening a store 80% slower.
#: Emptied when full, which is safe among threads.
_seen: dict[bytes, tuple[bytes | None, Parts]] = {}
_CACHE_ENTRIES = 64
_TRIES = 8
_CACHE_BYTES = 16 << 20


class Parts(NamedTuple):
    layout: Layout
    batch_size: tuple[int, ...] | None
    attrs: dict[str, Any]
    identity: StoreIdentity | None


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    """The contents of a schema file. A pipe or a device is refused, not waited for."""
    for _ in range(_TRIES):
        try:
            return _read_once(path)
        except OSError as error:
            if error.errno != errno.ESTALE:  # every flush on another host replaces the file
                raise
    raise replaced(os.fspath(path))


def _read_once(path: str | os.PathLike[str]) -> bytes:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        found = "a directory" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
        raise SchemaError(f"expected a YAML file, found {found}", place=printable(os.fspath(path)))
    _check_size(status.st_size, os.fspath(path))
    descriptor = open_file(os.fspath(path), os.O_RDONLY, True)  # Python's `open` makes four more system calls
    try:
        data = os.read(descriptor, status.st_size + 1)
        # Another size means a short read, or a file that has just been replaced.
        while status.st_size != len(data) <= MAX_FILE_BYTES and (more := os.read(descriptor, 1 << 20)):
            data += more
        return data
    finally:
        os.close(descriptor)


def _check_size(size: int, origin: str) -> None:
    if size > MAX_FILE_BYTES:
        limit = f"the limit for a schema is {MAX_FILE_BYTES >> 20} MiB"
        raise SchemaError(f"the file has {size:,} bytes, and {limit}", place=printable(origin))


def has_end(data: bytes) -> bool:
    return data.endswith(f"\n{END}".encode())


def parse(data: bytes, origin: str) -> Parts:
    """The parts of a file. What it shares with a store's file that was read before is not parsed again."""
    _check_size(len(data), origin)
    head, _, section = data.partition(b"\nfields:")
    own = _OWN.match(head)
    shared = head[: own.start(1)] + head[own.end(1) : own.start(2)] + head[own.end(2) :] if own else None
    earlier, parts = _seen.get(section, (None, None))
    if parts is None:
        parts = _parse(data, origin)
        # Only the writer's own spelling is sure to hold the fields alone, and to mean the same after any other lines.
        if has_end(data) and b"fields:" + section == (fields_section(parts.layout) + END).encode():
            _remember(section, shared, parts)
        return parts
    if own and shared == earlier and parts.identity and parts.batch_size:
        batch_size = (int(own[2]), *parts.batch_size[1:])
        with contextlib.suppress(SchemaError):  # the parser adds the line
            parts.layout.check_batch(batch_size)
            return Parts(parts.layout, batch_size, parts.attrs, parts.identity.with_id(own[1].decode()))
    parts = _parse(head + b"\nfields: {}", origin, parts.layout)
    _remember(section, shared, parts)
    return parts


def _remember(section: bytes, shared: bytes | None, parts: Parts) -> None:
    if len(section) + len(shared or b"") <= _CACHE_BYTES:
        held = [len(key) + len(before or b"") for key, (before, _) in _seen.copy().items()]
        if len(held) >= _CACHE_ENTRIES or sum(held) > _CACHE_BYTES:
            _seen.clear()
        _seen[section] = shared, parts


def _parse(data: bytes, origin: str, layout: Layout | None = None) -> Parts:
    """A `layout` stands for the file's fields."""
    try:
        if first := _OTHER_FORMAT.match(data):  # A newer format need not be YAML that we can read.
            _check_format(syntax.load(first[0])["format"])
        return _document(syntax.load(data), layout)
    except SchemaError as error:
        line = f", line {error.line}" if isinstance(error, LineError) else ""
        plain = SchemaError(error.problem, place=error.place, advice=error.advice)
        raise inside(printable(origin) + line, plain) from None


def _check_format(node: object) -> int:
    match = _FORMAT.fullmatch(node) if isinstance(node, str) else None
    if match is None:
        raise fault(node, f"format must be memmapdict/1 or memmapdict/{VERSION}, found {brief(node)}")
    if int(match[1]) > VERSION:
        raise fault(node, f"the format {node} is newer than this library's memmapdict/{VERSION}", "Upgrade memmapdict.")
    return int(match[1])


def _document(root: object, layout: Layout | None) -> Parts:
    if root is None:
        raise on_line(1, "the file is empty", "A schema needs `fields:`.")
    if not isinstance(root, Mapping):
        raise fault(root, f"a schema is a mapping with `fields:`, found {brief(root)}")
    version = _check_format(root["format"]) if "format" in root else 1
    # Keys that start with x- are the user's own: a place for anchors.
    options = {name: node for name, node in root.items() if not name.startswith("x-")}
    check_options(options, _OPTIONS, "A field goes under `fields:`, indented, and your own data under `attrs:`.")
    if "fields" not in root:
        raise fault(root, "a schema needs `fields:`")
    sizes = root.get("batch_size")
    batch_size = None if is_null(sizes) else as_batch_size(sizes)
    layout = layout or parse_fields(root["fields"])
    identity = None
    if "store" in root:
        try:
            identity = parse_identity(root["store"], layout.fields, root.get(STRUCTURE))
        except SchemaError as error:
            raise within(error, root["store"], "store") from None
    if identity is not None and version < version_of(layout, identity):
        what = "codecs" if layout.coded else "tied leaves" if identity.tied else "json leaves"
        advice = "None can be added by editing. To make new stores from this file, remove its `store:` line."
        raise fault(root.get("format", root), f"a store of the format memmapdict/{version} has no {what}", advice)
    try:
        layout.check_batch(batch_size)
    except SchemaError as error:
        raise within(error, root["fields"] if sizes is None else sizes) from None
    return Parts(layout, batch_size, plain_attrs(root.get("attrs")), identity)
