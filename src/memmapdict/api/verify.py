"""`verify` and `repair`."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Iterable, Iterator

import numpy as np

from memmapdict.api.open import open as open_store
from memmapdict.container.checkpoint.restore import check_notes
from memmapdict.container.memmapdict import MemmapDict
from memmapdict.container.view import tables_of
from memmapdict.disk import contents, names, scan, store_stage
from memmapdict.disk.directory import read_with_identity
from memmapdict.disk.discovery import is_native
from memmapdict.disk.folder import LocalFolder
from memmapdict.disk.integrity.repair import repair_store
from memmapdict.disk.integrity.verify import Opened, findings
from memmapdict.disk.store import Store
from memmapdict.engine.source import Table
from memmapdict.engine.storage import storage_of
from memmapdict.errors import FormatError
from memmapdict.formats.table import ForeignTable
from memmapdict.replay.integrity import buffer_findings, rebuilt_files
from memmapdict.schema.keys import show
from memmapdict.system.paths import PathLike, absolute
from memmapdict.system.publish import OLD, hidden_folder

_MOST_FINDINGS = 20


def verify(path: PathLike | MemmapDict) -> None:
    """Read a whole store, and raise if any of it is damaged. Nothing on disk changes.

    A sealed store is checked against its checksums. In any store, entries must lie within their values, text must be
    UTF-8 and bools 0 or 1. Each compressed row must match its own checksum, and must decode if its codec is installed.
    A buffer must have all the files that its class needs.

    Args:
        path: Whatever `open` takes; or a handle, which stands for all of each store that it reads from.

    Raises:
        FormatError: It is damaged. The message names leaves and rows; damage to rows is listed in `findings` too.

    Example:
        >>> md.save("digits", {"label": [7, 0, 4]}).seal()
        >>> md.verify("digits")
    """
    if isinstance(path, MemmapDict):
        tables: Iterable[Table] = map(_reopened, tables_of(path))
    else:
        tables = tables_of(open_store(path, backend="numpy"))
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
        PermissionError: It needs repair, and cannot be written.
        OSError: There is no room for what is to be kept. Nothing is changed.

    Example:
        >>> import os
        >>> md.save("digits", {"image": np.zeros((3, 8)), "label": [7, 0, 4]}).close()
        >>> os.remove("digits/image.npy")
        >>> md.repair("digits")
        ["Dropped leaf 'image', whose file was missing. The originals are kept in repair@1/."]
    """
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


def _reopened(table: Table) -> Table:
    """The table as it is on disk now, checked as opening checks it."""
    if isinstance(table, Store):
        table.check_current()
        return Store(table.path, False)
    open_store(table.path, backend="numpy")
    return table


def _findings(table: Table) -> Iterator[str]:
    if isinstance(table, Store):
        journaled = table.unfinished_update.ids if table.unfinished_update else None
        yield from findings(
            Opened(LocalFolder(table.path), table.schema, table.identity, table.first, table.stop, journaled)
        )
        check_notes(table)
        if table.capacity is not None:
            yield from buffer_findings(LocalFolder(table.path), table.schema, table.capacity)
        return
    if isinstance(table, ForeignTable):  # whose own libraries take any byte but 0 for True
        for name in table.damaged_members():
            yield f"{table.path}: the member {name!r:.200} does not match its checksum"
        return
    for key, field in table.schema.fields.items():
        if field.dtype == "bool" and "values" not in storage_of(field).files and field.fixed_items:
            leaf, step = table.array(key).view(np.uint8), max(scan.CHUNK_BYTES // field.fixed_items, 1)
            runs: list[range] = []
            for first in range(0, len(leaf), step):
                bad = np.flatnonzero(leaf[first : first + step].max(axis=tuple(range(1, leaf.ndim))) > 1)
                runs += contents.runs_of(first + bad) if bad.size else []
            if runs:
                yield f"{table.path}: leaf {show(key)} has {contents.NOT_BOOL} in {contents.name_rows(runs)}"
