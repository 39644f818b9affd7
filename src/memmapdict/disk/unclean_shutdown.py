"""A store that a restart or a copy caught unflushed: warning of its rows, and accepting them."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping

from memmapdict.disk import contents
from memmapdict.disk.compressed_rows import NO_DICTIONARY, has_damaged_dictionary
from memmapdict.disk.directory import read_own_schema
from memmapdict.disk.flush import replace_schema
from memmapdict.disk.folder import LocalFolder
from memmapdict.disk.integrity import bad_slots
from memmapdict.disk.integrity.tails import tails_of
from memmapdict.disk.leaves import LeafFiles
from memmapdict.disk.state import APPENDED, COMMITTED, PUBLISHED, RESERVED, Snapshot, State
from memmapdict.errors import FormatError, warn
from memmapdict.schema import Schema
from memmapdict.schema.keys import Key, show
from memmapdict.system import write


def message(directory: str, counters: Snapshot, ring: bool) -> str:
    start = (
        f"{directory} was not flushed before the machine restarted or it was copied, or is being written elsewhere: "
    )
    # Only a buffer's own class knows to rebuild its tree of priorities.
    accept = "attach to the buffer and call its flush()" if ring else 'open it with mode="r+" and call flush()'
    if counters.dirty != APPENDED or ring:
        return f"{start}all rows are in doubt. To accept them, {accept}."
    if counters.committed == counters.durable:
        return f"{start}its {counters.durable:,} rows are safe, and any added later are lost. To accept that, {accept}."
    rows = contents.name_rows([range(counters.durable, counters.committed)])
    return (
        f"{start}{rows} may be wrong, and any after them are lost. To keep them, {accept}. To drop them, call "
        "md.repair with drop_unflushed=True."
    )


def accept(directory: str, counters: State, files: Mapping[Key, LeafFiles], found: Snapshot) -> None:
    """Make the counters, headers and schema agree with the rows that were `found`. The lock must be held."""
    schema, identity = read_own_schema(directory)
    if identity.capacity is not None:
        compressed = {key: leaf for key, leaf in files.items() if schema.fields[key].codec}
        return _accept_ring(directory, schema, compressed, found, identity.capacity)
    per_row, folder = math.prod((schema.batch_size or ())[1:]), LocalFolder(directory)
    for key, leaf in files.items():
        field = schema.fields[key]
        # Opening has read the compressed rows that were appended. The others have checksums, and can be many.
        if field.codec and found.dirty == APPENDED and not has_damaged_dictionary(folder, leaf.dictionary):
            continue
        if contents.first_outside(directory, field, leaf, range(found.committed * per_row)) is not None:
            raise _needs_repair(directory, key)  # new values would land where its entry points, and pass for its own
    counters.store(PUBLISHED, min(counters.words[PUBLISHED], found.durable))
    counters.store(COMMITTED, found.committed)
    counters.store(RESERVED, found.reserved)
    for leaf in files.values():
        with leaf.rows.open(directory, os.O_RDWR) as file:
            if leaf.rows.rows_in_header(file) > found.committed:
                write(file, leaf.rows.header(found.durable), 0)
        _recount(directory, leaf)
    if schema.batch_size and schema.batch_size[0] > found.committed:
        replace_schema(directory, schema._with((found.durable, *schema.batch_size[1:]), schema.attrs), identity)


def _accept_ring(
    directory: str, schema: Schema, files: Mapping[Key, LeafFiles], found: Snapshot, capacity: int
) -> None:
    """A ring has no end to cut back to, so compressed rows that are not whole are emptied where they lie."""
    first, lost, notes = max(found.claimed - capacity, 0), [], []
    folder = LocalFolder(directory)
    for key, leaf in files.items():
        field, slots = schema.fields[key], range(min(found.committed, capacity))
        for bad in bad_slots.collect(field, leaf, contents.lost(directory, field, leaf, slots)):
            ids = first + (bad.slots - first) % capacity
            if bad.cause == NO_DICTIONARY and ids.min() < found.durable:  # they are whole, and a copy of it may exist
                raise _needs_repair(directory, key)
            lost.append(bad)
            if (rows := ids[ids < found.committed] - first).size:
                notes.append(f"{contents.name_rows(contents.runs_of(rows))} of {show(key)}")
        tails = bad_slots.find_in_tails(folder, field, leaf, decode=False)
        lost += tails
        notes += [f"some last observations of {show(key)}"] * bool(tails)
    for bad in lost:
        bad_slots.mend(directory, bad, ring=True)
    for leaf in files.values():
        for each in filter(None, (leaf, tails_of(folder, leaf))):
            _recount(directory, each)
    if notes:
        warn(f"{directory}: these did not reach the disk whole, and are now zeros or empty: {'; '.join(notes)}")


def _recount(directory: str, leaf: LeafFiles) -> None:
    """A header may have been left behind by the entries, or be ahead of its own file. No row needs what it gives up."""
    if leaf.values:
        with leaf.values.open(directory, os.O_RDWR) as file:
            write(file, leaf.values.header(leaf.values.whole_rows(file.stat.st_size)), 0)
    if leaf.dictionary and has_damaged_dictionary(LocalFolder(directory), leaf.dictionary):
        with leaf.dictionary.open(directory, os.O_RDWR) as file:
            write(file, leaf.dictionary.header(0), 0)


def _needs_repair(directory: str, key: Key) -> FormatError:
    return FormatError(f"{directory}: some values of {show(key)} never reached the disk. Call md.repair.")
