"""Reads and checks a store's directory, changing nothing."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from memmapdict import system
from memmapdict.disk import contents, hosts, names, state
from memmapdict.disk.holes import missing_bytes
from memmapdict.disk.leaves import KEEP_WHOLE, LeafFiles, files_of, folders_of, with_ties
from memmapdict.disk.links import check_inside
from memmapdict.engine.storage import values_in_ring
from memmapdict.errors import FormatError, SchemaError, reworded
from memmapdict.schema import Schema, StoreIdentity, parse_schema
from memmapdict.schema.keys import Key, show
from memmapdict.schema.limits import MAX_BYTES
from memmapdict.schema.reader import has_end, read_bytes
from memmapdict.system import mounts
from memmapdict.system.paths import relative

#: What to advise instead for a ring, which has no end to cut back to.
_RING_ADVICE = {
    state.REBUILD: "In a buffer it cannot be rebuilt. Put back the file or a snapshot.",
    KEEP_WHOLE: "If no row lay in what is lost, md.repair mends it. Otherwise put back the file or a snapshot.",
}


class Directory(NamedTuple):
    """A whole store. After a power loss, `counters` has the rows that the files do hold."""

    schema: Schema
    identity: StoreIdentity
    counters: state.Snapshot
    files: Mapping[Key, LeafFiles]
    #: Which file had each of their names.
    stamps: Mapping[str, system.Stamp]
    #: Whether some file has less disk space than length.
    holes: bool
    #: None on a local disk. While another host is writing, `counters` has the rows that it has flushed.
    sight: hosts.Sight | None


def read_with_identity(directory: str) -> tuple[Schema, StoreIdentity | None]:
    """The directory's schema. Beside a state file, one that does not parse is damage and not a typing mistake."""
    path = f"{directory}/{names.SCHEMA}"
    try:
        data = read_bytes(path)
        schema, identity = parse_schema(data, path)
    except (SchemaError, FileNotFoundError) as error:
        if not os.path.isfile(f"{directory}/{names.STATE}"):
            raise
        if isinstance(error, SchemaError):
            raise FormatError(error.problem, place=error.place, advice=error.advice) from None
        raise FormatError(f"{path} is missing") from None
    if identity is not None and not has_end(data):
        check_names(directory, schema, _names_in(directory))
    return schema, identity


def check_names(place: str, schema: Schema, found: Iterable[str]) -> None:
    """A schema without its last line was edited or cut short. The files tell which."""
    named = {file.name for leaf in files_of(schema).values() for file in leaf}
    for name in found:
        if name.endswith(".npy") and name not in named:
            raise FormatError(
                f"{place}/{names.SCHEMA} is cut short: it has no field for {name}, and no last line of `...`. "
                "Was the copy interrupted? Copy the file again, or type its end back in."
            )


def _names_in(directory: str) -> Iterator[str]:
    for folder, inner, found in os.walk(directory):
        inner[:] = filter(names.may_hold_leaves, inner)
        if folder != directory and names.SCHEMA in found:  # another store
            inner.clear()
        else:
            yield from sorted(relative(f"{folder}/{name}", directory) for name in found)


def read_own_schema(directory: str) -> tuple[Schema, StoreIdentity]:
    return as_own(directory, *read_with_identity(directory))


def as_own(directory: str, schema: Schema, identity: StoreIdentity | None) -> tuple[Schema, StoreIdentity]:
    """Raise unless the schema is a store's own."""
    if identity is None or schema.batch_size is None:
        raise FormatError(f"{directory}/{names.SCHEMA} has lost its `{'batch_size' if identity else 'store'}:` line")
    return schema, identity


def read_directory(directory: str, known: tuple[Schema, StoreIdentity] | None = None) -> Directory:
    """Takes no lock, so a writer may change the store in mid-look: only a fault that is seen twice running counts."""
    seen, is_shared = None, mounts.is_shared(directory)
    while True:
        identity, sight = None, hosts.look(directory) if is_shared else None
        try:
            schema, identity = known or read_own_schema(directory)
            return _read_once(directory, schema, identity, sight)
        except FormatError as error:
            now = (str(error), _version(directory), sight and sight.version)
            if now == seen:
                if identity and identity.capacity is not None and error.advice in _RING_ADVICE:
                    raise reworded(error, advice=_RING_ADVICE[error.advice]) from None
                raise
            seen, known = now, None


def _version(directory: str) -> tuple[int, int] | None:
    try:
        found = os.stat(f"{directory}/{names.SCHEMA}")
    except OSError:
        return None
    return found.st_ino, found.st_mtime_ns


def _read_once(directory: str, schema: Schema, identity: StoreIdentity, sight: hosts.Sight | None) -> Directory:
    counters = (sight and sight.counters) or state.read(directory)
    check_agreement(directory, schema, identity, counters)
    # What was not flushed may have reached the disk, or the server, in any order.
    in_order = not counters.unclean_shutdown
    if sight and sight.writer:
        counters, in_order = _flushed_part(counters, identity.capacity is not None), False
    files = with_ties(files_of(schema), identity.tied) if identity.tied else files_of(schema)
    for folder in folders_of(files.values()):
        if os.path.islink(f"{directory}/{folder}"):
            check_inside(directory, folder)
    # After a power loss, files may have lost what was not flushed, and headers may be ahead of the counters.
    unclean = counters.unclean_shutdown and identity.capacity is None and bool(schema.batch_size)
    reserved, stamps, holes = counters.reserved, {}, False
    stated, ahead = (schema.batch_size or (0,))[0], f"{directory}/{names.SCHEMA}"
    for key, leaf in files.items():
        with leaf.rows.open(directory) as file:
            leaf.rows.check_size(file, counters.durable if unclean else counters.reserved)
            if (rows := leaf.rows.rows_in_header(file)) > stated:
                stated, ahead = rows, file.path
            if rows < counters.published and identity.capacity is None and in_order:
                raise behind_error(file.path, key, rows, counters)
            reserved = min(reserved, leaf.rows.whole_rows(file.stat.st_size))
            stamps[leaf.rows.name], holes = file.stamp(), holes or missing_bytes(file) > 0
        if leaf.values:
            with leaf.values.open(directory) as file:
                count = leaf.values.rows_in_header(file)
                if owned := identity.capacity is not None and not leaf.coded:
                    count = values_in_ring(schema.fields[key], identity.capacity or 0)
                file.stat = os.fstat(file.fd)  # after the header: the values are written before it
                leaf.values.check_size(file, count if in_order or owned else 0)
                stamps[leaf.values.name], holes = file.stamp(), holes or missing_bytes(file) > 0
        if leaf.dictionary:
            with leaf.dictionary.open(directory) as file:
                stamps[leaf.dictionary.name] = file.stamp()
    now = state.read(directory)
    if (now.id, now.generation) != (counters.id, identity.generation) and read_own_schema(directory)[1] != identity:
        raise FormatError(f"{directory} was changed while it was being opened")
    if stated > now.committed and in_order:
        raise FormatError(
            f"{ahead} has {stated:,} rows, but {directory}/{names.STATE} has {counters.committed:,}. "
            "Were they copied at different times?"
        )
    if unclean:
        committed, per_row = min(counters.committed, reserved), math.prod((schema.batch_size or ())[1:])
        for key, leaf in files.items():
            slots = range(counters.durable * per_row, committed * per_row)
            if (slot := contents.first_outside(directory, schema.fields[key], leaf, slots)) is not None:
                committed = slot // per_row
        counters = counters._replace(reserved=reserved, committed=committed)
    return Directory(schema, identity, counters, files, stamps, holes, sight)


def _flushed_part(counters: state.Snapshot, ring: bool) -> state.Snapshot:
    """The counters without the rows that were appended since the last flush, or since the store was made."""
    if ring:
        return counters._replace(dirty=state.CLEAN)
    rows = max(counters.durable, counters.published)
    return counters._replace(committed=rows, reserved=rows, durable=rows, dirty=state.CLEAN)


def behind_error(path: str, key: Key, rows: int, counters: state.Snapshot) -> FormatError:
    return FormatError(
        f"{path}: leaf {show(key)} has {rows:,} rows, but the store had {counters.published:,} at its last flush. Were "
        "the files copied at different times?",
        advice=KEEP_WHOLE,
    )


def check_agreement(directory: str, schema: Schema, identity: StoreIdentity, counters: state.Snapshot) -> None:
    if counters.id.hex() != identity.id:
        raise FormatError(f"{directory}: {names.STATE} and {names.SCHEMA} belong to different stores")
    if identity.capacity is None:
        sound = counters.committed <= counters.reserved and (bool(schema.batch_size) or counters.committed == 1)
    else:
        sound = (
            counters.reserved == identity.capacity
            and counters.committed <= counters.claimed
            and len(schema.batch_size or ()) == 1
            and all(
                field.max_shape is not None or field.codec for field in schema.fields.values() if field.varying_dims
            )
        )
    slots = counters.reserved * math.prod(size or 1 for size in (schema.batch_size or ())[1:])
    if not sound or slots > MAX_BYTES:
        raise FormatError(f"{directory}/{names.STATE} is damaged: it contradicts the schema.", advice=state.REBUILD)
    if any(field.file is not None for field in schema.fields.values()):
        raise FormatError(f"{directory}/{names.SCHEMA}: `file:` belongs in a hand-written schema, not in a store's own")
