"""Keeping all that a repair is about to drop or change, in a new folder of the store. docs/format.md has its layout.

The folder's name does not start as the library's own do. So it counts as the user's: `overwrite=True` keeps it, no
checksum covers it, and it can be deleted at any time.
"""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Iterable

import numpy as np

from memmapdict import system
from memmapdict.disk import checksums, contents, names, npy, scan
from memmapdict.disk.integrity.bad_slots import entries_at, pieces
from memmapdict.disk.integrity.repair_plan import RepairPlan
from memmapdict.disk.leaves import LeafFile, LeafFiles, files_of
from memmapdict.disk.links import open_inside
from memmapdict.engine.storage import storage_of
from memmapdict.kernels.types import INT64, Array, Shape
from memmapdict.system.publish import copy_permissions, publish


def next_folder(directory: str) -> str:
    taken = (re.fullmatch(f"{names.REPAIR}([0-9]+)", name) for name in os.listdir(directory))
    return f"{names.REPAIR}{max((int(found[1]) for found in taken if found), default=0) + 1}"


def keep_originals(plan: RepairPlan, folder: str, notes: list[str]) -> None:
    """The folder appears whole and durable, or not at all."""
    try:
        publish(f"{plan.path}/{folder}", lambda draft: _Keeper(plan, draft).keep_all(notes), lambda: False)
    except OSError as error:
        if error.errno not in system.NO_SPACE:
            raise
        problem = (
            "no room to keep what the repair would drop, so nothing was changed. Free some space, and repair again"
        )
        raise OSError(errno.ENOSPC, problem, plan.path) from None


class _Keeper:
    def __init__(self, plan: RepairPlan, folder: str) -> None:
        self.plan, self.path, self.folder = plan, plan.path, folder

    def keep_all(self, notes: list[str]) -> None:
        plan = self.plan
        self._write("notes.txt", names.SCHEMA, [f"{note}\n".encode() for note in notes])
        dictionaries = (file.name for file in plan.dropped_dictionaries)
        for name in (names.SCHEMA, names.STATE, checksums.NAME, *plan.rebuilt, *dictionaries):
            if os.path.isfile(f"{self.path}/{name}"):
                self._copy_file(name)
        for file in (file for key in plan.dropped for file in files_of(plan.schema)[key] if file in plan.found):
            self._link_file(file.name)
        for file in plan.bad_headers:
            with file.open(self.path) as opened:
                self._write(f"files/{file.name}.header", file.name, [opened.read(npy.DATA_OFFSET)])
        if plan.identity.capacity is None:
            for leaf in plan.files.values():
                self._keep_end(leaf)
        for leaf in dict.fromkeys(bad.leaf for bad in plan.bad_slots):
            slots = np.unique(np.concatenate([bad.slots for bad in plan.bad_slots if bad.leaf == leaf]))
            self._save(f"changed/{_stem(leaf)}@slots.npy", leaf.rows, slots)
            self._keep_slots("changed", leaf, slots, slots + 1, (len(slots),))

    def _keep_end(self, leaf: LeafFiles) -> None:
        """The rows past the new length, and the bytes of one that the file was cut in."""
        plan, file = self.plan, leaf.rows
        whole, _, size = plan.found[file]
        first, stop = plan.length, min(plan.old_length, plan.rows_in(file))
        with file.open(self.path) as opened:
            # Past that, only bytes that are not zero tell rows from spare room.
            most = min(plan.old_length, whole) if plan.counted else whole
            at = max(first, stop) * file.row_bytes
            for chunk in scan.chunks(opened, at, most * file.row_bytes):
                if used := len(chunk.rstrip(b"\0")):
                    stop = -(-(at + used) // file.row_bytes)
                at += len(chunk)
            start, end = whole * file.row_bytes, size - npy.DATA_OFFSET
            if (whole < plan.old_length or not plan.counted) and file.row_bytes and end > max(start, 1):
                rest = scan.chunks(opened, start, end)
                self._write(f"dropped/{_stem(leaf)}@rest.npy", file.name, rest, npy.header("|u1", (end - start,)))
        if first < stop and plan.per_row and plan.schema.batch_size:
            low, high = np.array([[first], [stop]]) * plan.per_row
            self._keep_slots("dropped", leaf, low, high, (stop - first, *plan.schema.batch_size[1:]))

    def _keep_slots(self, folder: str, leaf: LeafFiles, starts: Array, stops: Array, batch: Shape) -> None:
        field = self.plan.schema.fields[leaf.rows.key]
        slot = storage_of(field).slot_type
        self._copy_spans(folder, leaf.rows, starts * slot.nbytes, stops * slot.nbytes, (*batch, *slot.shape))
        if (values := leaf.values) and os.path.exists(f"{self.path}/{values.name}"):
            slots = np.arange(starts[0], stops[0]) if len(starts) == 1 else starts
            lows, highs = contents.spans(field, entries_at(self.path, field, leaf, slots))
            whole, stated, _ = self.plan.found.get(values) or self.plan.look(values)
            sane = (lows >= 0) & (highs <= max(whole, stated or 0))  # or the entry says nothing of where they are
            lows, highs = (np.where(sane, ends, 0).clip(0, whole).astype(INT64) for ends in (lows, highs))
            offsets = np.append(0, (highs - lows).cumsum())
            self._save(f"{folder}/{_stem(leaf)}@offsets.npy", values, offsets)
            self._copy_spans(folder, values, lows * values.row_bytes, highs * values.row_bytes, (int(offsets[-1]),))

    def _copy_spans(self, folder: str, file: LeafFile, starts: Array, stops: Array, shape: Shape) -> None:
        with file.open(self.path) as opened:
            chunks = (chunk for _, chunk in pieces(opened, starts, stops))
            self._write(f"{folder}/{file.name}", file.name, chunks, npy.header(file.descr, shape))

    def _save(self, name: str, like: LeafFile, numbers: Array) -> None:
        self._write(name, like.name, [numbers.astype("<i8").tobytes()], npy.header("<i8", numbers.shape))

    def _link_file(self, name: str) -> None:
        """A file that the store is about to let go of needs no copy, where there are hard links."""
        try:
            os.link(os.path.realpath(f"{self.path}/{name}"), self._place(f"files/{name}"))
        except OSError:
            self._copy_file(name)

    def _copy_file(self, name: str) -> None:
        with open_inside(self.path, name) as file:
            self._write(f"files/{name}", name, scan.chunks(file, -npy.DATA_OFFSET, file.stat.st_size - npy.DATA_OFFSET))

    def _write(self, name: str, like: str, chunks: Iterable[bytes], header: bytes = b"") -> None:
        """Make a file that is as private as the store's file `like`. Zeros take no space, as in a sparse store."""
        with system.File(self._place(name), os.O_WRONLY | os.O_CREAT | os.O_EXCL) as file:
            copy_permissions(f"{self.path}/{like}", file.path)
            system.write(file, header, 0)
            at = len(header)
            for chunk in chunks:
                system.write(file, chunk.rstrip(b"\0"), at)
                at += len(chunk)
            file.lengthen(at)

    def _place(self, name: str) -> str:
        os.makedirs(os.path.dirname(path := f"{self.folder}/{name}"), exist_ok=True)
        return path


def _stem(leaf: LeafFiles) -> str:
    return leaf.rows.name.removesuffix(".npy").removesuffix("@entries")
