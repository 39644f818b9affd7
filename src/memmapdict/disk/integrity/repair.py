"""Carries out a repair. The originals are kept first, no file gets shorter, and one that is killed can be run again."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Container
from dataclasses import replace

from memmapdict import system
from memmapdict.disk import checksums, hosts, links, names, npy, state
from memmapdict.disk.flush import replace_file, replace_schema, sync_folders
from memmapdict.disk.integrity import bad_slots, originals, seal
from memmapdict.disk.integrity.repair_plan import Rebuild, RepairPlan
from memmapdict.disk.leaves import files_of, grow
from memmapdict.disk.store import Store
from memmapdict.errors import FormatError
from memmapdict.schema import Key, Schema
from memmapdict.system import lock, mounts, removal


def repair_store(path: str, drop_unflushed: bool, dry_run: bool, rebuild: Rebuild) -> list[str]:
    """Repair the store at an absolute path, and say what was done. A sound store is not touched."""
    lock_path = f"{path}/{names.LOCK}"
    cached = links.is_cached(path)
    if not dry_run and not cached and os.access(path, os.W_OK):
        return lock.run(lock_path, _repair_in_turn, path, drop_unflushed, rebuild)
    if mounts.is_shared(path):
        hosts.check_turn_is_free(path)
        hosts.look(path)
    # A copy may lack the lock file, which any writer makes.
    locked = os.path.lexists(lock_path) and not cached
    plan = (
        lock.run(lock_path, RepairPlan, path, drop_unflushed, rebuild, shared=True)
        if locked
        else RepairPlan(path, drop_unflushed, rebuild)
    )
    if plan.notes and not dry_run:
        links_out = ": its files are links into a cache. Fetch it again; or copy it with `cp -rL`, and repair the copy."
        raise PermissionError(f"{path} needs repair, and cannot be written{links_out if cached else ''}")
    return _notes(plan, originals.next_folder(path))


def _notes(plan: RepairPlan, folder: str) -> list[str]:
    return [*plan.notes[:-1], *(f"{note} The originals are kept in {folder}/." for note in plan.notes[-1:])]


def _repair_in_turn(path: str, drop_unflushed: bool, rebuild: Rebuild) -> list[str]:
    with hosts.turn(path):
        return _repair(path, drop_unflushed, rebuild)


def _repair(path: str, drop_unflushed: bool, rebuild: Rebuild) -> list[str]:
    with contextlib.suppress(FormatError):
        if state.read(path).updates >= state.UNDER_WAY:  # a row that has half an update may look damaged
            Store(path, True).catch_up()
    plan = RepairPlan(path, drop_unflushed, rebuild)
    if not plan.notes:
        return []
    folder = originals.next_folder(path)
    notes = _notes(plan, folder)
    originals.keep_originals(plan, folder, notes)
    old = None
    with contextlib.suppress(FormatError):
        old = state.State(path, True)
    if old:
        old.store(state.REPLACED, 1)
        old.store(state.SEALED, 0)  # the schema is about to differ from its checksum
        old.sync()
        del old  # Windows replaces no file that is mapped
    _write_headers(plan)
    for name, data in plan.rebuilt.items():
        replace_file(path, name, data)
    for bad in plan.bad_slots:
        bad_slots.mend(path, bad, plan.identity.capacity is not None)
    generation = max(plan.identity.generation, plan.counters.generation if plan.counters else 0) + 1
    tied = tuple((key, owner) for key, owner in plan.identity.tied if owner in plan.files)
    replace_schema(path, _schema(plan, dict(tied)), replace(plan.identity, generation=generation, tied=tied))
    # A new file, so that every handle on the old one is stale.
    replace_file(path, names.STATE, _counters(plan)._replace(generation=generation).pack())
    for name in [checksums.NAME, *(file.name for key in plan.dropped for file in files_of(plan.schema)[key])]:
        removal.remove_file(f"{path}/{name}", path)
    if plan.sealed:
        seal.seal(Store(path, True))
    return notes


def _write_headers(plan: RepairPlan) -> None:
    """The rows are synced first: a header may not run ahead of them."""
    slots = min(plan.length, plan.identity.capacity or plan.length)
    for leaf in plan.files.values():
        for file in leaf:
            rows = slots if file is leaf.rows else plan.values(file)
            room = file.size(plan.ring_room(file))
            if file not in plan.found:
                replace_file(plan.path, file.name, file.header(0) + bytes(1))
            with file.open(plan.path, os.O_RDWR) as opened:
                system.sync(opened.path)
                system.write(opened, file.header(rows), 0)
                grow(opened, max(opened.stat.st_size, npy.DATA_OFFSET), room, sparse=False)
                system.sync(opened.path)
    sync_folders(plan.path, plan.files)


def _schema(plan: RepairPlan, tied: Container[Key]) -> Schema:
    batch_size = plan.schema.batch_size
    if batch_size:
        batch_size = (max(plan.length - plan.evicted, 0), *batch_size[1:])
    fields = {key: field for key, field in plan.schema.fields.items() if key in plan.files or key in tied}
    return Schema._of(fields, plan.schema.groups, batch_size, plan.schema.attrs)


def _counters(plan: RepairPlan) -> state.Snapshot:
    """The warning of an unclean shutdown outlives the repair, if it is about rows that are kept."""
    old, length = plan.counters or state.Snapshot(bytes.fromhex(plan.identity.id)), plan.length
    new = old._replace(
        committed=length, reserved=plan.identity.capacity or length, published=length, sealed=0, replaced=0
    )
    if old.unclean_shutdown and (old.dirty != state.APPENDED or plan.identity.capacity or length > old.durable):
        return new._replace(durable=min(old.durable, length))
    return new._replace(durable=length, dirty=state.CLEAN)
