"""Reading all of a store to find damage. Takes no lock and changes nothing."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from memmapdict.disk import checksums, compressed_rows, contents, names, scan, state
from memmapdict.disk.contents import name_rows, runs_of
from memmapdict.disk.integrity.bad_slots import find_in_tails
from memmapdict.disk.leaves import LeafFile, LeafFiles, own_files
from memmapdict.disk.store import Store
from memmapdict.kernels.types import Array
from memmapdict.schema.field import Field
from memmapdict.schema.keys import Key, printable, show

_UNUSED = "space that no row uses"


def findings(store: Store) -> Iterator[str]:
    """A sentence for each thing that is wrong. The store has just been opened, and so has passed those checks."""
    counters = state.read(store.path)
    if counters.sealed:
        yield from _against_checksums(store, counters)
    own = own_files(store.schema, store.identity)
    scanned = [key for key, leaf in own.items() if leaf.values or store.schema.fields[key].dtype == "bool"]
    sizes = {key: store.files[key].rows.row_bytes * (store.stop - store.first) for key in scanned}
    with scan.progress("checking rows", sum(sizes.values())) as advance:
        for key in scanned:
            for look in (_bad_dictionary, _bad_rows, _bad_tails):
                # Twice, because the first look may have caught a writer in the middle of a row.
                yield from look(store, key) and look(store, key)
            advance(sizes[key])


def changed_rows(
    directory: str, field: Field, leaf: LeafFiles, file: LeafFile, runs: list[range], rows: int, per_row: int
) -> list[range]:
    """The rows, among the first `rows`, that use these runs of one of the leaf's files."""
    if file is leaf.rows:
        return runs
    if file is leaf.dictionary:
        return []
    lows, highs = np.array([run.start for run in runs]), np.array([run.stop for run in runs])
    found: list[range] = []
    for first, entries in contents.entry_blocks(directory, field, leaf, range(rows * per_row)):
        starts, stops = contents.spans(field, entries)
        hit = (lows.searchsorted(stops) > highs.searchsorted(starts, side="right")) & (stops > starts)
        found += runs_of((first + np.flatnonzero(hit)) // per_row) if hit.any() else []
    return found


def _against_checksums(store: Store, counters: state.Snapshot) -> Iterator[str]:
    sealed = checksums.read(store.path)
    if (sealed.committed, sealed.claimed) != (counters.committed, counters.claimed):
        yield f"{store.path}/{names.STATE}: the counters have changed since the store was sealed"
        return
    if sealed.schema != checksums.schema_digest(store.path):
        yield f"{store.path}/{names.SCHEMA} has changed since the store was sealed"
    yield from changed_companions(store.path, sealed)
    own = own_files(store.schema, store.identity)
    files = [(leaf, file) for leaf in own.values() for file in leaf if file.name in sealed.files]
    slots = min(store.stop, store.capacity or store.stop)
    with scan.progress("verifying", sum(sealed.files[f.name].rows * f.row_bytes for _, f in files)) as advance:
        for leaf, file in files:
            sums, place = sealed.files[file.name], f"{store.path}/{file.name}: leaf {show(file.key)}"
            with file.open(store.path) as opened:
                if file.rows_in_header(opened) != sums.rows:
                    yield f"{place} has another length in its header than it was sealed with"
            if runs := checksums.mismatches(store.path, file, sums, sums.rows, advance):
                field, per_row = store.schema.fields[file.key], math.prod(store.inner or ())
                runs = changed_rows(store.path, field, leaf, file, runs, slots, per_row)
                if store.capacity is not None and runs:
                    rows = _ring_rows(store, np.concatenate([np.arange(run.start, run.stop) for run in runs]))
                    runs = runs_of(rows) if rows.size else []
                where = name_rows(runs) if runs else "its dictionary" if file is leaf.dictionary else _UNUSED
                yield f"{place} does not match its checksums{f' in {where}' if file.leading else ''}"


def changed_companions(directory: str, sealed: checksums.Checksums) -> Iterator[str]:
    wanted = {name: sums for name, sums in sealed.files.items() if name.startswith(names.OWN)}
    present = checksums.companions(directory)
    with scan.progress("verifying", sum(present.values())) as advance:
        for name, sums in wanted.items():
            if name not in present:
                yield f"{directory}/{printable(name)} is missing or empty. Was the copy interrupted?"
            elif not np.array_equal(checksums.compute_whole(directory, name, advance).digests, sums.digests):
                yield f"{directory}/{name} does not match its checksum"


def _bad_dictionary(store: Store, key: Key) -> list[str]:
    file = store.files[key].dictionary
    if file and compressed_rows.has_damaged_dictionary(store.path, file):
        return [f"{store.path}/{file.name}: leaf {show(key)} has a dictionary that is damaged or cut short"]
    return []


def _bad_tails(store: Store, key: Key) -> list[str]:
    return [
        f"{store.path}/{bad.leaf.rows.name}: leaf {show(key)} has {bad.cause} in last observations"
        for bad in find_in_tails(store.path, store.schema.fields[key], store.files[key])
    ]


def _bad_rows(store: Store, key: Key) -> list[str]:
    leaf, per_row, capacity = store.files[key], math.prod(store.inner or ()), store.capacity

    def values() -> int:
        values_file = leaf.values or leaf.rows
        with values_file.open(store.path) as file:
            return min(values_file.rows_in_header(file), values_file.whole_rows(file.stat.st_size))

    slots = range(min(store.stop, capacity or store.stop) * per_row)
    found: dict[str, list[range]] = {}
    for cause, bad in contents.faults(store.path, store.schema.fields[key], leaf, slots, values, capacity is not None):
        rows = bad // per_row if capacity is None else _ring_rows(store, bad)
        if rows.size:
            found.setdefault(cause, []).extend(runs_of(rows))
    blamed = {compressed_rows.CHANGED: leaf.values or leaf.rows}  # which is far the larger of the two
    return [
        f"{store.path}/{blamed.get(cause, leaf.rows).name}: leaf {show(key)} has {cause} in "
        + name_rows(sorted(runs, key=lambda run: run.start))
        for cause, runs in found.items()
    ]


def _ring_rows(store: Store, slots: Array) -> Array:
    """The positions of the rows in these slots, less those that are not in the ring or have left it by now."""
    capacity = store.capacity or 1
    ids = store.first + (slots - store.first) % capacity
    if store.unfinished_update:  # the journal has these whole
        ids = np.setdiff1d(ids, store.unfinished_update.ids, assume_unique=True)
    return ids[(ids < store.stop) & (ids >= state.read(store.path).claimed - capacity)] - store.first
