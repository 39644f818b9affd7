"""Changing the keys or the attrs of a store, all or nothing.

New files are made first, and old ones removed last. The one step between that counts is the rename of the schema. A
list of the files concerned goes to disk beforehand, so that the next change can clear up after one that was killed.

A change of keys is worked out and made under one hold of the lock, which is the caller's: threads share a handle.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from memmapdict import system
from memmapdict.batch.ragged import Column
from memmapdict.disk import names
from memmapdict.disk.creation import as_stored
from memmapdict.disk.directory import read_own_schema
from memmapdict.disk.flush import replace_file, replace_schema, sync_folders
from memmapdict.disk.leaves import LeafFiles, files_of, folders_of, grow
from memmapdict.disk.links import check_inside
from memmapdict.disk.state import COMMITTED, GENERATION, RESERVED
from memmapdict.disk.store import Store
from memmapdict.engine.storage import values_in_ring
from memmapdict.errors import SchemaError
from memmapdict.schema import Schema
from memmapdict.schema.field import Field
from memmapdict.schema.keys import Key, show
from memmapdict.schema.meaning import IS_NULL, with_meanings_moved
from memmapdict.schema.structure import rekeyed
from memmapdict.system import removal
from memmapdict.system.publish import copy_permissions

Groups = Mapping[Key, str | None]


def add_leaves(
    store: Store, fields: Mapping[Key, Field], groups: Groups, contents: Mapping[Key, Iterable[Column]], rows: int
) -> None:
    """`contents` has the pieces of each new leaf, for so many `rows`."""

    def make(files: Mapping[Key, LeafFiles]) -> None:
        reserved = _reserved_for(store, rows)
        needed = sum(leaf.rows.size(rows if store.sparse else reserved) for leaf in files.values())
        with system.needing_space(store.path, needed):
            for key, leaf in files.items():
                _create(store, leaf, rows, reserved)
                leaf.write(store.path, 0, contents[key])

    _change(store, {**store.schema.fields, **as_stored(fields, False)}, {**store.schema.groups, **groups}, make)


def take_leaves(store: Store, other: Store, prefix: Key, if_taken: str) -> None:
    """Add the leaves of another store, which is about to be removed, under `prefix`. No data is copied."""
    fields = {prefix + key: field for key, field in other.schema.fields.items()}
    check_free(store, fields, if_taken)

    def make(files: Mapping[Key, LeafFiles]) -> None:
        reserved = _reserved_for(store, other.stop)
        for key, leaf in files.items():
            _link_leaf(other, key[len(prefix) :], store, leaf)
            with leaf.rows.open(store.path, os.O_RDWR) as file:
                grow(file, leaf.rows.size(other.stop), leaf.rows.size(reserved), store.sparse)
            for own in leaf:
                copy_permissions(store.state.path, f"{store.path}/{own.name}")

    groups = {prefix + key: doc for key, doc in other.schema.groups.items()}
    _change(store, {**store.schema.fields, **fields}, {**groups, **store.schema.groups}, make)


def check_free(store: Store, keys: Iterable[Key], advice: str) -> None:
    """Raise unless new leaves can have these keys."""
    for key in keys:
        above = (key[:depth] for depth in range(1, len(key) + 1) if key[:depth] in store.schema.fields)
        if taken := key if key in store.schema.groups else next(above, None):
            raise SchemaError(f"{store.path} has the key {show(taken)} already", advice=advice)


def check_changeable(store: Store) -> None:
    store.check_unsealed()
    if store.capacity is not None and store.files:
        raise SchemaError(f"{store.path} is a ring buffer, whose keys are fixed. Copy it with md.save to change them.")


def set_ring_fields(store: Store, schema: Schema) -> None:
    """Give its fields to a ring that has none, and so no rows."""
    fields = as_stored(schema.fields, True)

    def make(files: Mapping[Key, LeafFiles]) -> None:
        slots = store.reserved
        with system.needing_space(store.path, sum(leaf.rows.size(slots) for leaf in files.values())):
            for key, leaf in files.items():
                _create(store, leaf, 0, slots, values_in_ring(fields[key], slots))

    _change(store, fields, schema.groups, make)
    if schema.attrs:
        change_attrs(store, lambda attrs: attrs.update(schema.attrs))


def drop(store: Store, key: Key) -> None:
    """Remove a leaf or a group, and the mask of its nulls with the groups that held nothing else."""
    gone, known = {key}, {*store.schema.fields, *store.schema.groups}
    if (mask := (IS_NULL, *key)) in known:
        while mask[1:] and sum(other[:-1] == mask[:-1] for other in known) == 1:
            mask = mask[:-1]
        gone.add(mask)
    kept = {old for old in known if all(old[: len(start)] != start for start in gone)}
    fields = {old: field for old, field in store.schema.fields.items() if old in kept}
    groups = {old: doc for old, doc in store.schema.groups.items() if old in kept}
    _change(store, fields, groups, lambda files: None)


def rename(store: Store, old: Key, new: Key) -> None:
    """Move a leaf or a group to a key that is free, and the mask of its nulls with it. Mappings stay good."""
    known, moves = {*store.schema.fields, *store.schema.groups}, {old: new}
    if IS_NULL not in (old[0], new[0]) and (IS_NULL, *new) not in known:
        moves[IS_NULL, *old] = (IS_NULL, *new)

    def moved(key: Key) -> Key:
        return next((to + key[len(start) :] for start, to in moves.items() if key[: len(start)] == start), key)

    def make(files: Mapping[Key, LeafFiles]) -> None:
        for key in store.schema.fields:
            if moved(key) in files:
                _link_leaf(store, key, store, files[moved(key)])

    fields = {moved(key): field for key, field in store.schema.fields.items()}
    _change(store, fields, {moved(key): doc for key, doc in store.schema.groups.items()}, make, moved)


def change_attrs(store: Store, change: Callable[[dict[str, Any]], object]) -> None:
    """Apply `change` to the attrs as they are on disk, so that other writers' changes are kept."""

    def work() -> None:
        store.check_unsealed()
        schema, identity = read_own_schema(store.path)
        attrs = dict(schema.attrs)
        change(attrs)
        schema = schema._with(schema.batch_size, attrs)
        replace_schema(store.path, schema, identity)
        store.set_attrs(schema)

    store.locked(work)


def _change(
    store: Store,
    fields: Mapping[Key, Field],
    groups: Groups,
    make: Callable[[Mapping[Key, LeafFiles]], None],
    moved: Callable[[Key], Key] = lambda key: key,
) -> None:
    check_changeable(store)
    store.accept_unclean_shutdown()
    current, identity = read_own_schema(store.path)
    moves = {key: moved(key) for key in (*current.fields, *current.groups)}
    kept = {old: new if new in fields or new in groups else None for old, new in moves.items()}
    schema = Schema._of(fields, groups, current.batch_size, with_meanings_moved(current.attrs, kept))
    structure = rekeyed(identity.structure, store.path, current, moved, schema)
    identity = replace(identity, generation=identity.generation + 1, structure=structure)
    files = files_of(schema)
    new = {key: leaf for key, leaf in files.items() if key not in store.files}
    gone = [file.name for key, leaf in store.files.items() if key not in files for file in leaf]
    made = [file.name for leaf in new.values() for file in leaf]
    _clear_up(store.path)
    for folder in folders_of(new.values()):
        check_inside(store.path, folder)
    for name in made:
        if os.path.lexists(path := f"{store.path}/{name}"):
            raise FileExistsError(f"{path} is in the way of the new leaf, and is no part of the store")
    replace_file(store.path, names.PENDING, "\n".join(made + gone).encode())
    stamps = {}
    try:
        for folder in reversed(folders_of(new.values())):
            if not os.path.isdir(path := f"{store.path}/{folder}"):
                os.mkdir(path)
                copy_permissions(os.path.dirname(path), path)
        make(new)
        for file in (file for leaf in new.values() for file in leaf):
            with file.open(store.path) as opened:
                stamps[file.name] = opened.stamp()
                system.sync(opened.path)
        sync_folders(store.path, new)
        store.state.store(GENERATION, identity.generation)
        replace_schema(store.path, schema, identity)
    finally:
        if read_own_schema(store.path)[1] == identity:
            store.set_keys(schema, identity, files, stamps)
        _clear_up(store.path)
    store.map_all()


def _reserved_for(store: Store, rows: int) -> int:
    """The rows that a new leaf needs room for. Raises unless the store has as many as the leaf."""
    if (length := store.state.words[COMMITTED]) != rows:
        raise SchemaError(f"{store.path} has {length:,} rows by now, not {rows:,}. Call refresh() first.")
    return store.state.words[RESERVED]


def _create(store: Store, leaf: LeafFiles, rows: int, reserved: int, values: int = 0) -> None:
    """Whoever may not read the store, or may write it, finds the new leaf the same."""
    leaf.create(store.path, rows, reserved, store.sparse, values)
    for file in leaf:
        copy_permissions(store.state.path, f"{store.path}/{file.name}")


def _clear_up(directory: str) -> None:
    """Remove the files of the last change that the schema does not name, and the folders that this leaves empty."""
    try:
        with system.File(f"{directory}/{names.PENDING}") as file:
            listed = file.read(file.stat.st_size).decode(errors="replace").splitlines()
    except FileNotFoundError:
        return
    kept = {file.name for leaf in files_of(read_own_schema(directory)[0]).values() for file in leaf}
    system.sync(directory)  # the schema's rename must outlast a power loss if the removals do
    for name in set(listed) - kept:
        check_inside(directory, os.path.dirname(name))
        if name.endswith(".npy"):
            removal.remove_file(f"{directory}/{name}", directory)
        with contextlib.suppress(OSError):
            while (name := os.path.dirname(name)) and removal.remove_if_empty(f"{directory}/{name}", directory):
                pass
    removal.remove_file(f"{directory}/{names.PENDING}")


def _link_leaf(source: Store, key: Key, store: Store, leaf: LeafFiles) -> None:
    for old, new in zip(source.files[key], leaf, strict=True):
        _link(f"{source.path}/{old.name}", f"{store.path}/{new.name}")


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # a file system without hard links
        with system.needing_space(target, os.path.getsize(source)):
            shutil.copyfile(source, target)
        copy_permissions(source, target)
