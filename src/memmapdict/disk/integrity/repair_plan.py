"""Works out what a repair would keep, changing nothing. Raises where any repair would be a guess."""

from __future__ import annotations

import functools
import math
import os
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from memmapdict.disk import checksums, contents, names, npy, scan, state
from memmapdict.disk.contents import name_rows, runs_of
from memmapdict.disk.directory import check_agreement, read_own_schema
from memmapdict.disk.integrity.verify import changed_rows
from memmapdict.disk.leaves import LeafFile, files_of, folders_of
from memmapdict.engine.storage import values_per_slot
from memmapdict.errors import FormatError
from memmapdict.kernels.types import Array
from memmapdict.schema.keys import Key, show
from memmapdict.system.memory_map import check_inside


class FileExtent(NamedTuple):
    #: The rows that the file has the bytes for, and those that its header states: None if it is damaged.
    whole: int
    stated: int | None
    size: int


@dataclass
class BadSlots:
    """Slots that cannot be right, before the last row that can."""

    key: Key
    cause: str
    slots: Array


class RepairPlan:
    """`notes` has a sentence for each thing that the repair drops or rebuilds. The lock must be held."""

    def __init__(self, path: str, drop_unflushed: bool) -> None:
        self.path = path
        self.notes: list[str] = []
        self.schema, self.identity = read_own_schema(path)
        self.files = dict(files_of(self.schema))
        self.per_row = math.prod((self.schema.batch_size or ())[1:])
        for folder in folders_of(self.files.values()):
            check_inside(path, folder)
        self.counters = self._read_counters()
        self.sealed = self._read_seal()
        self.found = {file: found for leaf in self.files.values() for file in leaf if (found := self._look(file))}
        self.dropped: list[Key] = []
        self.bad_slots: list[BadSlots] = []
        self.length = before = self._recorded_length()
        if self.identity.capacity is not None:
            self._check_ring(drop_unflushed)
        else:
            self._drop_leaves()
            self._cut(drop_unflushed)
        self._check_seal()
        if self.identity.capacity is None:
            self._check_rows()
        self._note_headers(before)
        if self.sealed and (self.length != before or self.dropped or self.bad_slots):
            self.sealed = None
            self.notes.append("Unsealed the store, because it no longer holds what was sealed.")

    def values(self, file: LeafFile) -> int:
        """How many values a values file has."""
        whole, stated, _ = self.found[file]
        if self.identity.capacity is not None:
            return self.identity.capacity * values_per_slot(self.schema.fields[file.key])
        if self.sealed and file.name in self.sealed.files:
            stated = self.sealed.files[file.name].rows
        return whole if stated is None else min(whole, stated)

    def _refuse(self, cause: str) -> FormatError:
        return FormatError(cause, advice="Nothing was changed.")

    def _read_counters(self) -> state.Snapshot | None:
        try:
            counters = state.read(self.path)
            check_agreement(self.path, self.schema, self.identity, counters)
        except FormatError as error:
            if state.is_newer(self.path) or any(field.file is not None for field in self.schema.fields.values()):
                raise
            if self.identity.capacity is not None:
                raise self._refuse(
                    f"{self.path}/{names.STATE} is lost, and nothing else tells which slots of a ring hold rows, or in "
                    "what order. np.load still reads each leaf, in slot order."
                ) from error
            counters = None
        if counters.unfinished if counters else os.path.exists(f"{self.path}/{names.BUILD}"):
            raise self._refuse(f"{self.path} is not complete: md.build has not finished. Run it again, or remove it.")
        return counters

    def _read_seal(self) -> checksums.Checksums | None:
        if self.counters and not self.counters.sealed:
            return None
        try:
            sealed = checksums.read(self.path)
        except FormatError:
            if self.counters:
                self.notes.append(f"Unsealed the store, because {checksums.NAME} was missing or damaged.")
            return None
        if sealed.schema == checksums.schema_digest(self.path):
            return sealed
        if self.counters:
            raise self._changed(f"{self.path}/{names.SCHEMA} has changed since the store was sealed")
        return None

    def _changed(self, what: str) -> FormatError:
        return self._refuse(
            f"{what}, and checksums cannot restore it. Copy it again from a good store; or, to accept it as it is, "
            f"delete {checksums.NAME} and repair again."
        )

    def _look(self, file: LeafFile) -> FileExtent | None:
        if not os.path.exists(f"{self.path}/{file.name}"):
            return None
        with file.open(self.path) as opened:
            try:
                stated = file.rows_in_header(opened)
            except FormatError as error:
                stated = None
                # Another kind of array is no damaged header, and ours would pass its bytes off as rows. In a sealed
                # store, the checksums tell which it is.
                vouched = self.sealed is not None and opened.stat.st_size >= file.size(
                    self.sealed.files[file.name].rows if file.name in self.sealed.files else 1 << 62
                )
                if not vouched and npy.is_header(opened.read(npy.MOST_HEADER_BYTES)):
                    raise self._refuse(f"{error} Put the right file back, or delete it to drop the leaf.") from None
            return FileExtent(file.whole_rows(opened.stat.st_size), stated, opened.stat.st_size)

    def _recorded_length(self) -> int:
        """Headers never run ahead, so the least of them is a length that every leaf has had."""
        batch_size = self.schema.batch_size or (1,)
        found = (self.found.get(leaf.rows) for leaf in self.files.values())
        stated = min((each.stated for each in found if each and each.stated is not None), default=batch_size[0])
        if self.counters is None:
            length = self.sealed.committed if self.sealed else stated
            self.notes.append(
                f"Rebuilt {names.STATE}, with the {length:,} rows of the last flush. Any added since are dropped."
            )
            return length
        if self.sealed and (self.sealed.committed, self.sealed.claimed) != self.counters[2:4]:
            raise self._changed(f"{self.path}/{names.STATE} has changed since the store was sealed")
        behind = self.counters.committed < min(stated, batch_size[0])
        if behind and self.identity.capacity is None and not self.counters.unclean_shutdown and not self.sealed:
            self.notes.append(f"Rebuilt {names.STATE}, which was older than the leaves.")
            return min(stated, batch_size[0])
        return self.counters.committed

    def _usable(self, file: LeafFile) -> int:
        """A header that missed a flush belongs to an older copy of the file, whose later rows are not there."""
        whole, stated, _ = self.found[file]
        stale = self.counters and not self.counters.unclean_shutdown and not self.sealed and stated is not None
        return min(whole, stated or 0) if stale and self.counters and (stated or 0) < self.counters.published else whole

    def _drop_leaves(self) -> None:
        """A leaf that has nothing left goes, so that it does not take every row of the others with it."""
        missing = [key for key, leaf in self.files.items() if any(file not in self.found for file in leaf)]
        left = self.files.keys() - missing
        if missing and not left:
            raise self._refuse(f"{self.path}: the files of all its leaves are missing, so there is nothing to keep.")
        empty = {key for key in left if self.length and self._is_empty(key)}
        if len(empty) == len(left) and self.schema.batch_size:
            empty = set()
        for key in [key for key in self.files if key in empty or key in missing]:
            cause = "had no whole row" if key in empty else "was missing"
            self.notes.append(f"Dropped leaf {show(key)}, whose file {cause}.")
            self.dropped.append(key)
            del self.files[key]

    def _is_empty(self, key: Key) -> bool:
        leaf = self.files[key]
        if self.counters and self.counters.unclean_shutdown and not self.counters.durable and self.schema.batch_size:
            return False  # its rows were never flushed, so it is they that go
        return not self._usable(leaf.rows) or bool(leaf.values and self.found[leaf.values].size < npy.DATA_OFFSET)

    def _cut(self, drop_unflushed: bool) -> None:
        if drop_unflushed and self.counters and self.schema.batch_size and self.counters.dirty != state.CLEAN:
            self._cut_to(self.counters.durable, "were added after the last flush")
        if self.files:
            file = min((leaf.rows for leaf in self.files.values()), key=self._usable)
            self._cut_to(self._usable(file), f"{file.name} (leaf {show(file.key)}) did not have")

    def _cut_to(self, length: int, cause: str) -> None:
        if length < self.length:
            self.notes.append(f"Dropped {name_rows([range(length, self.length)])}, which {cause}.")
            self.length = length

    def _check_ring(self, drop_unflushed: bool) -> None:
        """A ring has no end to cut back to, and the files of its buffer refer to its rows."""
        advice = "A ring cannot be cut back, so only its headers can be rebuilt. np.load reads the slots that remain."
        if drop_unflushed and self.counters and self.counters.dirty != state.CLEAN:
            raise self._refuse(f"{self.path}: its unflushed rows have replaced flushed ones. {advice}")
        for leaf in self.files.values():
            for file in leaf:
                if file not in self.found or self.found[file].size < file.size(
                    (self.identity.capacity or 0) if file is leaf.rows else self.values(file)
                ):
                    raise self._refuse(f"{self.path}/{file.name} (leaf {show(file.key)}) is not whole. {advice}")

    def _check_seal(self) -> None:
        sums = self.sealed.files if self.sealed else {}
        files = [(leaf, file) for leaf in self.files.values() for file in leaf if file.name in sums]
        with scan.progress("verifying", sum(sums[f.name].rows * f.row_bytes for _, f in files)) as advance:
            for leaf, file in files:
                if runs := checksums.mismatches(self.path, file, sums[file.name], self.found[file].whole, advance):
                    field, slots = self.schema.fields[file.key], min(self.length, self.identity.capacity or self.length)
                    runs = changed_rows(self.path, field, leaf, file, runs, slots, self.per_row)
                    where = f" in {name_rows(runs)}" if runs and self.identity.capacity is None else ""
                    raise self._changed(f"{self.path}/{file.name}: leaf {show(file.key)} has changed{where}")

    def _check_rows(self) -> None:
        """Bad rows at the end are cut off. Any before the last good row are not worth all the rows after them."""
        for key, leaf in self.files.items():
            count = functools.partial(self.values, leaf.values or leaf.rows)
            slots, causes = range(self.length * self.per_row), dict[str, list[Array]]()
            for cause, bad in contents.faults(self.path, self.schema.fields[key], leaf, slots, count):
                causes.setdefault(cause, []).append(bad)
            self.bad_slots += [BadSlots(key, cause, np.concatenate(bad)) for cause, bad in causes.items()]
        if self.bad_slots and self.schema.batch_size:
            last = runs_of(np.concatenate([each.slots for each in self.bad_slots]) // self.per_row)[-1]
            if last.stop == self.length:
                keys = dict.fromkeys(
                    show(each.key) for each in self.bad_slots if each.slots.max() >= last.start * self.per_row
                )
                self._cut_to(last.start, f"{'was' if len(last) == 1 else 'were'} not whole in {', '.join(keys)}")
        for each in self.bad_slots:
            each.slots = each.slots[each.slots < self.length * self.per_row]
        self.bad_slots = [each for each in self.bad_slots if each.slots.size]
        for each in self.bad_slots:
            rows = name_rows(runs_of(each.slots // self.per_row))
            action = "Emptied" if self.files[each.key].values else "Set to True the bad bytes in"
            self.notes.append(f"{action} {rows} of leaf {show(each.key)}, which had {each.cause}.")

    def _note_headers(self, before: int) -> None:
        """What is wrong with the files besides the rows that they lack."""
        unclean = bool(self.counters and self.counters.unclean_shutdown)  # then opening takes the files as they are
        slots = min(before, self.identity.capacity or before)
        for leaf in self.files.values():
            for file in leaf:
                _, stated, size = self.found[file]
                rows = slots if file is leaf.rows else self.values(file)
                if stated is not None and file is leaf.values and size < file.size(stated) and self.notes:
                    continue  # it was cut short, and the rows that this cost are named already
                if stated is None or (stated != rows if self.sealed else stated > rows and not unclean):
                    self.notes.append(f"Rebuilt the header of {file.name}.")
                elif not self.notes and not unclean and size < file.size(self._reserved(file, rows)):
                    self.notes.append(f"Dropped spare room that {file.name} did not have. No row was in it.")
        if not self.notes and not unclean and (self.schema.batch_size or (0,))[0] > before:
            self.notes.append(f"Rebuilt the batch size in {names.SCHEMA}, which was ahead of {names.STATE}.")

    def _reserved(self, file: LeafFile, rows: int) -> int:
        return self.counters.reserved if self.counters and file is self.files[file.key].rows else rows
