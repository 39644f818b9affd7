"""`verify` and `repair`."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from memmapdict.api.open import open as open_store
from memmapdict.container.checkpoint.restore import check_notes
from memmapdict.container.memmapdict import MemmapDict
from memmapdict.container.view import tables_of
from memmapdict.disk import contents, names, scan, store_stage
from memmapdict.disk.directory import read_with_identity
from memmapdict.disk.discovery import is_native
from memmapdict.disk.folder import Folder, LocalFolder
from memmapdict.disk.integrity.repair import repair_store
from memmapdict.disk.integrity.verify import Opened, findings
from memmapdict.disk.store import Store
from memmapdict.engine.plan import Plan
from memmapdict.engine.source import Table
from memmapdict.engine.storage import storage_of
from memmapdict.errors import FormatError
from memmapdict.formats.table import ForeignTable
from memmapdict.kernels.types import Array
from memmapdict.remote.store import RemoteStore
from memmapdict.replay.integrity import buffer_findings, rebuilt_files
from memmapdict.schema.keys import Key, show
from memmapdict.system.paths import PathLike, absolute, is_url, read_only, without_secrets
from memmapdict.system.publish import OLD, hidden_folder

_MOST_FINDINGS = 20


def verify(path: PathLike | MemmapDict, *, storage_options: Mapping[str, Any] | None = None) -> None:
    """Read a whole store, and raise if any of it is damaged. Nothing on disk changes.

    A sealed store is checked against its checksums. In any store, entries must lie within their values, text must be
    UTF-8 and bools 0 or 1. Each compressed row must match its own checksum, and must decode if its codec is installed.
    A buffer must have all the files that its class needs. A store at a URL is read anew, not from the cache.

    Args:
        path: Whatever `open` takes; or a handle, which stands for all of each store that it reads from.
        storage_options: For a URL, as in `open`.

    Raises:
        FormatError: It is damaged. The message names leaves and rows; damage to rows is listed in `findings` too.

    Example:
        >>> md.save("digits", {"label": [7, 0, 4]}).seal()
        >>> md.verify("digits")
    """
    if isinstance(path, MemmapDict):
        tables: Iterable[Table] = itertools.chain.from_iterable(map(_reopened, tables_of(path)))
    else:
        tables = tables_of(open_store(path, backend="numpy", storage_options=storage_options))
    found = list(itertools.islice(itertools.chain.from_iterable(map(_findings, tables)), _MOST_FINDINGS + 1))
    if found:
        shown = found[:_MOST_FINDINGS] + ["and more"] * (len(found) > _MOST_FINDINGS)
        raise FormatError("\n".join(shown), findings=shown)


def repair(path: PathLike, *, drop_unflushed: bool = False, dry_run: bool = False) -> list[str]:
    """Make a damaged store open again, and destroy nothing. A sound one is not touched.

    The store is cut back to its last whole row, a leaf whose file is missing is dropped, and a bad value is mended
    where it lies. A compressed row that is damaged, or whose dictionary is, becomes zeros or empty. All that is dropped
    or changed is first kept in a new folder of the store: `repair@1`, then `repair@2`. Handles that were open can no
    longer write.

    Args:
        path: The store's directory.
        drop_unflushed: Cut back to the last flush, as after a power loss.
        dry_run: Change nothing, and return what a repair would.

    Returns:
        A sentence for each thing that was dropped or rebuilt. The last also names the folder.

    Raises:
        FormatError: A repair would be a guess, as with a broken seal or a ring that has lost rows. Nothing is
            changed.
        PermissionError: It needs repair, and cannot be written. Or `path` is a URL.
        OSError: There is no room for what is to be kept. Nothing is changed.

    Example:
        >>> import os
        >>> md.save("digits", {"image": np.zeros((3, 8)), "label": [7, 0, 4]}).close()
        >>> os.remove("digits/image.npy")
        >>> md.repair("digits")
        ["Dropped leaf 'image', whose file was missing. The originals are kept in repair@1/."]
    """
    if is_url(path):
        raise read_only(without_secrets(path))
    directory = absolute(path)
    notes, mended = [], []
    if store_stage.set_aside(directory):
        notes.append("Put back the store that an interrupted save was replacing.")
        if dry_run:
            directory = f"{hidden_folder(os.path.realpath(directory))}/{OLD}"
        else:
            store_stage.restore(directory)
    if is_native(directory) and (os.path.isfile(f"{directory}/{names.STATE}") or _has_identity(directory)):
        mended = repair_store(directory, drop_unflushed, dry_run, rebuilt_files)
    if not (dry_run and mended):
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # opening warns of unflushed rows
            verify(directory)
    return notes + mended


def _has_identity(directory: str) -> bool:
    return os.path.isfile(f"{directory}/{names.SCHEMA}") and read_with_identity(directory)[1] is not None


def _reopened(table: Table) -> Iterable[Table]:
    """The table as it is now, checked as opening checks it."""
    if isinstance(table, Store):
        table.check_current()
        return [Store(table.path, False)]
    if isinstance(table, RemoteStore):
        return [table.reopened()]
    if table.cache:
        return table.refreshed().tables()
    open_store(table.path, backend="numpy")
    return [table]


def _findings(table: Table) -> Iterator[str]:
    if isinstance(table, RemoteStore):
        yield from _in_store(table, table.folder, None)
    elif isinstance(table, Store):
        update = table.unfinished_update
        yield from _in_store(table, LocalFolder(table.path), update.ids if update else None)
    elif isinstance(table, ForeignTable):  # whose own libraries take any byte but 0 for True
        for name in table.damaged_members():
            yield f"{table.path}: the member {name!r:.200} does not match its checksum"
    else:
        for key, field in table.schema.fields.items():
            has_bools = field.dtype == "bool" and "values" not in storage_of(field).files and field.fixed_items
            if has_bools and (runs := _bad_bools(table, key)):
                yield f"{table.path}: leaf {show(key)} has {contents.NOT_BOOL} in {contents.name_rows(runs)}"


def _in_store(store: Store | RemoteStore, folder: Folder, journaled: Array | None) -> Iterator[str]:
    yield from findings(Opened(folder, store.schema, store.identity, store.first, store.stop, journaled))
    check_notes(store)
    if store.capacity is not None:
        yield from buffer_findings(folder, store.schema, store.capacity)


def _bad_bools(table: Table, key: Key) -> list[range]:
    rows = MemmapDict(Plan(table, "numpy")).select(key).flatten()
    step = max(scan.WINDOW_BYTES // table.schema.fields[key].fixed_items, 1)
    runs: list[range] = []
    for first in range(0, len(rows), step):
        found = np.asarray(rows[first : first + step][key]).view(np.uint8)
        bad = np.flatnonzero(found.reshape(len(found), -1).max(axis=1) > 1)
        runs += contents.runs_of(first + bad) if bad.size else []
    return runs
