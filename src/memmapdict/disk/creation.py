"""Making the files of a new store."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from memmapdict import system
from memmapdict.batch.ragged import Column
from memmapdict.compression.coders import coder_of
from memmapdict.disk import names, state
from memmapdict.disk.flush import sync_folders
from memmapdict.disk.leaves import own_files
from memmapdict.disk.store import Store
from memmapdict.disk.store_stage import publish_store
from memmapdict.engine.storage import values_in_ring
from memmapdict.schema import Field, Schema, StoreIdentity, dump_schema
from memmapdict.schema.codec import RAW
from memmapdict.schema.keys import Key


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
    finish: Callable[[str], object] | None = None,
    tied: Mapping[Key, Key] | None = None,
    structure: str | None = None,
) -> Store:
    """Publish a store at the absolute `path`, and return it open for writing.

    `schema` has a batch size, and `contents` the pieces of the leaves that are not to be zeros. With `capacity` it is
    an empty ring. `finish` is given the complete directory just before it appears, to add files of its own.
    `tied` has the owner of each leaf that is to have no files, and `structure` is for `load`.
    """
    if (fields := as_stored(schema.fields, capacity is not None)) is not schema.fields:
        schema = Schema._of(fields, schema.groups, schema.batch_size, schema.attrs)
    identity = StoreIdentity(os.urandom(16).hex(), 0, capacity, sparse, tuple((tied or {}).items()), structure)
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
    files = own_files(schema, identity)
    values = {key: values_in_ring(field, capacity) if capacity else 0 for key, field in schema.fields.items()}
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
            with system.syncs_as_one():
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


def as_stored(fields: Mapping[Key, Field], ring: bool) -> Mapping[Key, Field]:
    """The fields that new leaves get, which may be these very ones. Raises unless their codecs are installed."""
    changed = {}
    for key, field in fields.items():
        codec = None if field.codec == RAW else field.codec
        if codec:
            coder_of(codec.name).require(field)
        elif ring and field.varying_dims and field.max_shape is None:
            codec = RAW
        if field.file is not None or codec != field.codec:
            changed[key] = replace(field, file=None, offset=0, codec=codec)
    return {**fields, **changed} if changed else fields
