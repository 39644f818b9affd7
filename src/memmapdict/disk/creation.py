"""Making the files of a new store."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from memmapdict import system
from memmapdict.batch.ragged import Column
from memmapdict.disk import names, state
from memmapdict.disk.flush import sync_folders
from memmapdict.disk.leaves import files_of
from memmapdict.disk.store import Store
from memmapdict.disk.store_stage import publish_store
from memmapdict.engine.storage import values_per_slot
from memmapdict.errors import SchemaError
from memmapdict.schema import Schema, StoreIdentity, dump_schema
from memmapdict.schema.keys import Key, show


def create_store(
    path: str,
    schema: Schema,
    contents: Mapping[Key, Iterable[Column]] | None = None,
    *,
    overwrite: bool = False,
    sync: bool = False,
    sparse: bool = False,
    capacity: int | None = None,
    unfinished: bool = False,
    finish: Callable[[str], None] | None = None,
) -> Store:
    """Publish a store at the absolute `path`, and return it open for writing.

    `schema` has a batch size, and `contents` the pieces of the leaves that are not to be zeros. With `capacity` it is
    an empty ring. `finish` is given the complete directory just before it appears, to add files of its own.
    """
    if any(field.file is not None for field in schema.fields.values()):
        fields = {key: replace(field, file=None, offset=0) for key, field in schema.fields.items()}
        schema = Schema._of(fields, schema.groups, schema.batch_size, schema.attrs)
    identity = StoreIdentity(os.urandom(16).hex(), capacity=capacity, sparse=sparse)
    length = schema.batch_size[0] if schema.batch_size else 1
    counters = state.Snapshot(
        bytes.fromhex(identity.id),
        committed=length,
        reserved=capacity or length,
        durable=length if sync else 0,
        published=length,
        dirty=state.CLEAN if sync else state.OVERWRITTEN,
        unsynced=int(not sync),
        unfinished=int(unfinished),
    )
    files = files_of(schema)
    values = {key: _ring_values(key, schema, capacity) for key, leaf in files.items() if leaf.values}
    sizes = [leaf.rows.size(0 if sparse else counters.reserved) for leaf in files.values()]
    sizes += [leaf.values.size(0 if sparse else values[key]) for key, leaf in files.items() if leaf.values]
    small = {names.LOCK: b"", names.STATE: b"", names.SCHEMA: dump_schema(schema, identity).encode()}

    def build(directory: str) -> None:
        with system.needing_space(directory, sum(sizes)):
            for key, leaf in files.items():
                leaf.create(directory, length, counters.reserved, sparse, values.get(key, 0))
            for key, pieces in (contents or {}).items():
                files[key].write(directory, 0, pieces)
            for name, data in small.items():
                with system.File(f"{directory}/{name}", os.O_WRONLY | os.O_CREAT | os.O_EXCL) as file:
                    if name == names.STATE:
                        data = counters._replace(boot=state.boot_mark(file.stat.st_ino)).pack()
                    system.write(file, data, 0)
            if finish:
                finish(directory)
        if sync:
            for name in [*(file.name for leaf in files.values() for file in leaf), *small]:
                system.sync(f"{directory}/{name}")
            sync_folders(directory, files)

    try:
        publish_store(path, build, overwrite, sync)
    except OSError as error:
        if error.errno not in system.NO_SPACE:
            raise
        # Said again now that the hidden folder is gone, with the path and the free space that the user will see.
        raise system.no_space(path, sum(sizes), error.errno) from None
    return Store(path, True, unfinished=unfinished)


def _ring_values(key: Key, schema: Schema, capacity: int | None) -> int:
    field = schema.fields[key]
    if capacity is not None and field.max_shape is None:
        raise SchemaError(f"{show(key)} varies in size, so in a ring buffer it needs a `max_shape`")
    return (capacity or 0) * values_per_slot(field)
