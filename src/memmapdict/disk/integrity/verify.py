"""Reading all of a store to find damage. Takes no lock and changes nothing."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from memmapdict.disk import checksums, compressed_rows, contents, names, scan, state
from memmapdict.disk.contents import name_rows, runs_of
from memmapdict.disk.folder import Folder
from memmapdict.disk.integrity.bad_slots import find_in_tails
from memmapdict.disk.leaves import LeafFile, LeafFiles, files_of, own_files
from memmapdict.kernels.types import Array
from memmapdict.schema import Schema, StoreIdentity
from memmapdict.schema.field import Field
from memmapdict.schema.keys import Key, printable, show

_UNUSED = "space that no row uses"


class Opened(NamedTuple):
    """What opening a store has found."""

    folder: Folder
    schema: Schema
    identity: StoreIdentity
    #: The ids of its rows.
    first: int
    stop: int
    #: The ids of the rows that an unfinished update has in the journal.
    journaled: Array | None = None

    @property
    def path(self) -> str:
        return self.folder.path

    @property
    def files(self) -> Mapping[Key, LeafFiles]:
        return files_of(self.schema)

    @property
    def capacity(self) -> int | None:
        return self.identity.capacity

    @property
    def per_row(self) -> int:
        return math.prod((self.schema.batch_size or ())[1:])


def findings(store: Opened) -> Iterator[str]:
    """A sentence for each thing that is wrong. The store has just been opened, and so has passed those checks."""
    counters = store.folder.counters()
    if counters.sealed:
        yield from _against_checksums(store, counters)
    own = own_files(store.schema, store.identity)
    scanned = [key for key, leaf in own.items() if leaf.values or store.schema.fields[key].dtype == "bool"]
    sizes = {key: store.files[key].rows.row_bytes * (store.stop - store.first) for key in scanned}
    store.folder.expect(file.name for key in scanned for file in own[key])
    with scan.progress("checking rows", sum(sizes.values())) as advance:
        for key in scanned:
            for look in (_bad_dictionary, _bad_rows, _bad_tails):
                # Twice, because the first look may have caught a writer in the middle of a row.
                yield from look(store, key) and look(store, key)
            advance(sizes[key])


def changed_rows(
    folder: Folder, field: Field, leaf: LeafFiles, file: LeafFile, runs: list[range], rows: int, per_row: int
) -> list[range]:
    """The rows, among the first `rows`, that use these runs of one of the leaf's files."""
    if file is leaf.rows:
        return runs
    if file is leaf.dictionary:
        return []
    lows, highs = np.array([run.start for run in runs]), np.array([run.stop for run in runs])
    found: list[range] = []
    for first, entries in contents.entry_blocks(folder, field, leaf, range(rows * per_row)):
        starts, stops = contents.spans(field, entries)
        hit = (lows.searchsorted(stops) > highs.searchsorted(starts, side="right")) & (stops > starts)
        found += runs_of((first + np.flatnonzero(hit)) // per_row) if hit.any() else []
    return found


def _against_checksums(store: Opened, counters: state.Snapshot) -> Iterator[str]:
    sealed = checksums.read(store.folder)
    if (sealed.committed, sealed.claimed) != (counters.committed, counters.claimed):
        yield f"{store.path}/{names.STATE}: the counters have changed since the store was sealed"
        return
    if sealed.schema != checksums.schema_digest(store.folder):
        yield f"{store.path}/{names.SCHEMA} has changed since the store was sealed"
    yield from changed_companions(store.folder, sealed)
    own = own_files(store.schema, store.identity)
    files = [(leaf, file) for leaf in own.values() for file in leaf if file.name in sealed.files]
    slots = min(store.stop, store.capacity or store.stop)
    store.folder.expect(file.name for _, file in files)
    with scan.progress("verifying", sum(sealed.files[f.name].rows * f.row_bytes for _, f in files)) as advance:
        for leaf, file in files:
            sums, place = sealed.files[file.name], f"{store.path}/{file.name}: leaf {show(file.key)}"
            with file.open_in(store.folder) as opened:
                if file.rows_in_header(opened) != sums.rows:
                    yield f"{place} has another length in its header than it was sealed with"
            if runs := checksums.mismatches(store.folder, file, sums, sums.rows, advance):
                field, per_row = store.schema.fields[file.key], store.per_row
                runs = changed_rows(store.folder, field, leaf, file, runs, slots, per_row)
                if store.capacity is not None and runs:
                    rows = _ring_rows(store, np.concatenate([np.arange(run.start, run.stop) for run in runs]))
                    runs = runs_of(rows) if rows.size else []
                where = name_rows(runs) if runs else "its dictionary" if file is leaf.dictionary else _UNUSED
                yield f"{place} does not match its checksums{f' in {where}' if file.leading else ''}"


def changed_companions(folder: Folder, sealed: checksums.Checksums) -> Iterator[str]:
    wanted = {name: sums for name, sums in sealed.files.items() if name.startswith(names.OWN)}
    present = folder.companions(wanted)
    folder.expect(wanted)
    with scan.progress("verifying", sum(present.values())) as advance:
        for name, sums in wanted.items():
            if name not in present:
                yield f"{folder.path}/{printable(name)} is missing or empty. Was the copy interrupted?"
            elif not np.array_equal(checksums.compute_whole(folder, name, advance).digests, sums.digests):
                yield f"{folder.path}/{name} does not match its checksum"


def _bad_dictionary(store: Opened, key: Key) -> list[str]:
    file = store.files[key].dictionary
    if file and compressed_rows.has_damaged_dictionary(store.folder, file):
        return [f"{store.path}/{file.name}: leaf {show(key)} has a dictionary that is damaged or cut short"]
    return []


def _bad_tails(store: Opened, key: Key) -> list[str]:
    return [
        f"{store.path}/{bad.leaf.rows.name}: leaf {show(key)} has {bad.cause} in last observations"
        for bad in find_in_tails(store.folder, store.schema.fields[key], store.files[key])
    ]


def _bad_rows(store: Opened, key: Key) -> list[str]:
    leaf, per_row, capacity = store.files[key], store.per_row, store.capacity

    def values() -> int:
        values_file = leaf.values or leaf.rows
        with values_file.open_in(store.folder) as file:
            return min(values_file.rows_in_header(file), values_file.whole_rows(file.size))

    slots = range(min(store.stop, capacity or store.stop) * per_row)
    found: dict[str, list[range]] = {}
    field = store.schema.fields[key]
    for cause, bad in contents.faults(store.folder, field, leaf, slots, values, capacity is not None):
        rows = bad // per_row if capacity is None else _ring_rows(store, bad)
        if rows.size:
            found.setdefault(cause, []).extend(runs_of(rows))
    blamed = {compressed_rows.CHANGED: leaf.values or leaf.rows}  # which is far the larger of the two
    return [
        f"{store.path}/{blamed.get(cause, leaf.rows).name}: leaf {show(key)} has {cause} in "
        + name_rows(sorted(runs, key=lambda run: run.start))
        for cause, runs in found.items()
    ]


def _ring_rows(store: Opened, slots: Array) -> Array:
    """The positions of the rows in these slots, less those that are not in the ring or have left it by now."""
    capacity = store.capacity or 1
    ids = store.first + (slots - store.first) % capacity
    if store.journaled is not None:  # the journal has these whole
        ids = np.setdiff1d(ids, store.journaled, assume_unique=True)
    return ids[(ids < store.stop) & (ids >= store.folder.counters().claimed - capacity)] - store.first
