"""A store that a restart or a copy caught unflushed: warning of its rows, and accepting them."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping

from memmapdict.disk import contents
from memmapdict.disk.directory import read_own_schema
from memmapdict.disk.flush import replace_schema
from memmapdict.disk.leaves import LeafFiles
from memmapdict.disk.state import APPENDED, COMMITTED, PUBLISHED, RESERVED, Snapshot, State
from memmapdict.errors import FormatError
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
        return
    slots = range(found.committed * math.prod((schema.batch_size or ())[1:]))
    for key, leaf in files.items():
        if contents.first_outside(directory, schema.fields[key], leaf, slots) is not None:
            # New values would land where its entry points, and pass for that row's.
            raise FormatError(f"{directory}: some values of {show(key)} never reached the disk. Call md.repair.")
    counters.store(PUBLISHED, min(counters.words[PUBLISHED], found.durable))
    counters.store(COMMITTED, found.committed)
    counters.store(RESERVED, found.reserved)
    for leaf in files.values():
        with leaf.rows.open(directory, os.O_RDWR) as file:
            if leaf.rows.rows_in_header(file) > found.committed:
                write(file, leaf.rows.header(found.durable), 0)
        if leaf.values:  # its header may have been left behind by the entries, or ahead of the values
            with leaf.values.open(directory, os.O_RDWR) as file:
                write(file, leaf.values.header(leaf.values.whole_rows(file.stat.st_size)), 0)
    if schema.batch_size and schema.batch_size[0] > found.committed:
        replace_schema(directory, schema._with((found.durable, *schema.batch_size[1:]), schema.attrs), identity)
