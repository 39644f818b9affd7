"""Sealing: checksums go to disk first, and then the mark that refuses writes. Unmarked checksums mean nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from memmapdict.disk import checksums, scan
from memmapdict.disk.flush import replace_file
from memmapdict.disk.folder import Folder, LocalFolder
from memmapdict.disk.leaves import LeafFile
from memmapdict.disk.state import CLAIMED, COMMITTED, SEALED
from memmapdict.disk.store import Store
from memmapdict.errors import FormatError
from memmapdict.schema import Schema
from memmapdict.system import removal

#: Each gives what is wrong with the files that a feature keeps beside a ring. The feature lies above, and adds its own.
RING_CHECKS: list[Callable[[Folder, Schema, int], Iterable[str]]] = []


def seal(store: Store) -> None:
    """A store that is sealed keeps its checksums, so that sealing it again cannot bless damage."""
    store.locked(_seal, store)


def unseal(store: Store) -> None:
    store.locked(_unseal, store)


def _seal(store: Store) -> None:
    counters, folder = store.state, LocalFolder(store.path)
    if store.capacity is not None:  # opening has checked only the leaves' files
        for finding in (finding for check in RING_CHECKS for finding in check(folder, store.schema, store.capacity)):
            raise FormatError(finding)
    if counters.words[SEALED]:
        counters.sync()
        return
    store.flush()  # from here on, a write in place has to mark the store, and so waits for the lock
    committed = counters.words[COMMITTED]
    rows: dict[LeafFile, int] = {}
    for leaf in store.files.values():
        rows[leaf.rows] = min(committed, store.capacity or committed)
        for file in filter(None, (leaf.values, leaf.dictionary)):
            with file.open(store.path) as opened:
                rows[file] = file.rows_in_header(opened)
    companions = folder.companions()
    total = sum(count * file.row_bytes for file, count in rows.items()) + sum(companions.values())
    with scan.progress("sealing", total) as advance:
        sums = {file.name: checksums.compute(folder, file, count, advance) for file, count in rows.items()}
        sums |= {name: checksums.compute_whole(folder, name, advance) for name in companions}
    record = checksums.Checksums(committed, counters.words[CLAIMED], checksums.schema_digest(folder), sums)
    replace_file(store.path, checksums.NAME, record.pack())
    counters.store(SEALED, 1)
    counters.sync()


def _unseal(store: Store) -> None:
    store.state.store(SEALED, 0)
    store.state.sync()
    removal.remove_file(f"{store.path}/{checksums.NAME}")
