"""Works out what a repair would keep, changing nothing. Raises where any repair would be a guess."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from memmapdict.compression.rows import BYTES
from memmapdict.disk import checksums, contents, names, npy, scan, state
from memmapdict.disk.compressed_rows import NO_DICTIONARY, UNDECODABLE, dictionary_in, unstated_dictionary
from memmapdict.disk.contents import NOT_BOOL, OUTSIDE, name_rows, runs_of
from memmapdict.disk.directory import check_agreement, read_own_schema
from memmapdict.disk.folder import Folder, LocalFolder
from memmapdict.disk.integrity import bad_slots
from memmapdict.disk.integrity.bad_slots import BadSlots
from memmapdict.disk.integrity.verify import changed_companions, changed_rows
from memmapdict.disk.leaves import LeafFile, folders_of, own_files
from memmapdict.disk.links import check_inside
from memmapdict.engine.storage import values_per_slot
from memmapdict.errors import FormatError
from memmapdict.kernels.types import Array
from memmapdict.schema import Schema
from memmapdict.schema.keys import Key, show

#: Given a ring's directory, schema and capacity: new contents for its buffer's files. Raises if one cannot be made.
Rebuild = Callable[[Folder, Schema, int], dict[str, bytes]]


class FileExtent(NamedTuple):
    #: The rows that the file has the bytes for, and those that its header states: None if it is damaged.
    whole: int
    stated: int | None
    size: int


class RepairPlan:
    """`notes` has a sentence for each thing that the repair drops or rebuilds. The lock must be held."""

    def __init__(self, path: str, drop_unflushed: bool, rebuild: Rebuild) -> None:
        self.path, self.folder = path, LocalFolder(path)
        self.notes: list[str] = []
        self.schema, self.identity = read_own_schema(path)
        self.files = dict(own_files(self.schema, self.identity))
        self.per_row = math.prod((self.schema.batch_size or ())[1:])
        for folder in folders_of(self.files.values()):
            check_inside(path, folder)
        self.counters = self._read_counters()
        self.sealed = self._read_seal()
        present = (file for leaf in self.files.values() for file in leaf if os.path.exists(f"{path}/{file.name}"))
        self.found = {file: self.look(file) for file in present}
        self.dropped: list[Key] = []
        self.bad_slots: list[BadSlots] = []
        self.bad_headers: list[LeafFile] = []
        self.dropped_dictionaries: list[LeafFile] = []
        #: Whether `old_length` is sure to count every row that was added.
        self.counted = bool(self.counters and not self.counters.unclean_shutdown)
        self.length = self.old_length = self._recorded_length()
        capacity = self.identity.capacity
        #: The id of a ring's oldest row.
        self.evicted = max(self.counters.claimed - capacity, 0) if capacity and self.counters else 0
        #: The values that entries reach, where that is more than their header states.
        self._reached: dict[LeafFile, int] = {}
        #: The dictionary that each leaf keeps.
        self._dictionaries = {key: dictionary_in(self.folder, leaf.dictionary) for key, leaf in self.files.items()}
        self.rebuilt: dict[str, bytes] = {}
        if capacity is not None:
            self._check_ring(drop_unflushed, min(self.length, capacity))
            self._check_buffer(rebuild, capacity)
            self._find_in_ring(capacity)
        else:
            there = (key for key, leaf in self.files.items() if self.found.keys() >= {*leaf} - {leaf.dictionary})
            whole = {key: self._whole_rows(key) for key in there}
            self._drop_leaves({key: rows for key, (rows, _) in whole.items()})
            self._cut([whole[key] for key in self.files], drop_unflushed)
        self._check_seal()
        self._note_bad_slots()
        self._note_headers()
        # A bool means what it did, so the seal is renewed.
        altered = any(bad.cause != NOT_BOOL for bad in self.bad_slots)
        sums = self.sealed.files if self.sealed else {}
        files = (file for leaf in self.files.values() for file in leaf if file.name in sums)
        altered |= any(self.extent(file).whole < sums[file.name].rows for file in files)
        if self.sealed and (self.length != self.old_length or self.dropped or altered):
            self.sealed = None
            self.notes.append("Unsealed the store, because it no longer holds what was sealed.")

    def extent(self, file: LeafFile) -> FileExtent:
        """A dictionary, or the values of a ring's compressed leaf, may be missing from a leaf that is kept."""
        return self.found.get(file, FileExtent(0, None, 0))

    def values(self, file: LeafFile) -> int:
        """How many values a values file has, or how many bytes a dictionary has."""
        whole, stated, _ = self.extent(file)
        field = self.schema.fields[file.key]
        if file is self.files[file.key].dictionary:
            dictionary = self._dictionaries[file.key]
            return len(dictionary.data) if dictionary else 0
        if self.identity.capacity is not None and not field.codec:
            return self.identity.capacity * values_per_slot(field)
        if self.sealed and file.name in self.sealed.files:
            stated = self.sealed.files[file.name].rows
        return whole if stated is None else min(whole, self._reached.get(file, stated))

    def ring_room(self, file: LeafFile) -> int:
        """The rows that a file of a ring has room for, in use or not. 0 in any other store."""
        capacity = self.identity.capacity or 0
        return self.values(file) if capacity and file is not self.files[file.key].rows else capacity

    def rows_in(self, file: LeafFile) -> int:
        """A header that missed a flush belongs to an older copy of the file, whose later rows are not there."""
        whole, stated, _ = self.found[file]
        stale = self.counters and not self.counters.unclean_shutdown and not self.sealed and stated is not None
        return min(whole, stated or 0) if stale and self.counters and (stated or 0) < self.counters.published else whole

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
            raise self._refuse(f"{self.path} is not complete: md.build has not finished. Run it again to resume.")
        return counters

    def _read_seal(self) -> checksums.Checksums | None:
        if self.counters and not self.counters.sealed:
            return None
        try:
            sealed = checksums.read(self.folder)
        except FormatError:
            if self.counters:
                self.notes.append(f"Unsealed the store, because {checksums.NAME} was missing or damaged.")
            return None
        if sealed.schema == checksums.schema_digest(self.folder):
            return sealed
        if self.counters:
            raise self._changed(f"{self.path}/{names.SCHEMA} has changed since the store was sealed")
        return None

    def _changed(self, what: str) -> FormatError:
        return self._refuse(
            f"{what}, and checksums cannot restore it. Copy it again from a good store; or, to accept it as it is, "
            f"move {checksums.NAME} out of the store and repair again."
        )

    def look(self, file: LeafFile) -> FileExtent:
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
                    what = "dictionary" if file is self.files[file.key].dictionary else "leaf"
                    drop = f"; or, to drop the {what}, move this one out of the store and repair again"
                    advice = f"Put the right file back{drop if self.identity.capacity is None else ''}."
                    raise self._refuse(f"{error} {advice}") from None
            return FileExtent(file.whole_rows(opened.stat.st_size), stated, opened.stat.st_size)

    def _recorded_length(self) -> int:
        """Headers never run ahead, so the least of them is a length that every leaf has had."""
        batch_size = self.schema.batch_size or (1,)
        found = (self.found.get(leaf.rows) for leaf in self.files.values())
        headers = [each.stated for each in found if each and each.stated is not None]
        stated = min(headers, default=batch_size[0])
        if self.counters is None:
            length = self.sealed.committed if self.sealed else stated
            self.notes.append(
                f"Rebuilt {names.STATE}, with the {length:,} rows of the last flush. Any added since are dropped."
            )
            return length
        if self.sealed and (self.sealed.committed, self.sealed.claimed) != self.counters[2:4]:
            raise self._changed(f"{self.path}/{names.STATE} has changed since the store was sealed")
        self.counted &= max(headers, default=0) <= self.counters.committed
        vouched = stated if headers[1:] else min(stated, batch_size[0])  # a single header may be what is damaged
        behind = self.counters.committed < vouched
        if behind and self.identity.capacity is None and not self.counters.unclean_shutdown and not self.sealed:
            self.notes.append(f"Rebuilt {names.STATE}, which was older than the leaves.")
            self.counted = False
            return vouched
        return self.counters.committed

    def _whole_rows(self, key: Key) -> tuple[int, LeafFile]:
        """How many rows a leaf has left, and the file that lacks the next. Notes its bad slots on the way."""
        leaf, field = self.files[key], self.schema.fields[key]
        rows, values = min(self.rows_in(leaf.rows), self.length), leaf.values or leaf.rows
        (whole, stated, size), lacking = self.found[values], leaf.rows
        if leaf.values and size < npy.DATA_OFFSET and not self._never_flushed():
            return 0, values
        found = self._find(key, rows * self.per_row)
        self.bad_slots += found
        if field.codec and self.counters and self.counters.unclean_shutdown and self.schema.batch_size:
            lost = (bad.slots // self.per_row for bad in found if bad.cause != UNDECODABLE)
            unflushed = [int(row) for each in lost for row in each[each >= self.counters.durable][:1]]
            rows, lacking = (min(unflushed), values) if unflushed else (rows, lacking)  # as opening has it
        for slots in (bad.slots for bad in found if bad.cause == OUTSIDE and self.schema.batch_size):
            if (last := runs_of(slots // self.per_row)[-1]).start < rows <= last.stop:
                first = slots[slots >= last.start * self.per_row][:1]
                # The values have lost their end, or are an older copy. Otherwise it is only entries that are wrong.
                if whole != stated or bad_slots.entries_at(self.path, field, leaf, first)[0, 0] == whole:
                    return last.start, values
        return rows, lacking

    def _find(self, key: Key, slots: int) -> list[BadSlots]:
        """The bad ones among a leaf's first slots. Settles how many values it has, and which dictionary."""
        leaf, field, ring = self.files[key], self.schema.fields[key], self.identity.capacity is not None
        values = leaf.values or leaf.rows
        whole, stated, _ = self.extent(values)
        if leaf.values and not self.sealed and stated is not None and stated < whole and (field.codec or not ring):
            for _, entries in contents.entry_blocks(self.folder, field, leaf, range(slots)):
                stops = contents.spans(field, entries)[1]
                self._reached[values] = int(stops[stops <= whole].max(initial=self._reached.get(values, stated)))

        def find() -> list[BadSlots]:
            count, dictionary = functools.partial(self.values, values), self._dictionaries[key]
            faults = contents.faults(self.folder, field, leaf, range(slots), count, ring, dictionary=dictionary)
            return bad_slots.collect(field, leaf, faults)

        found = find()
        lacking = leaf.dictionary if any(bad.cause == NO_DICTIONARY for bad in found) else None
        if lacking and (unstated := unstated_dictionary(self.folder, lacking)):  # only its header is wrong
            self._dictionaries[key] = unstated
            found = find()
        if undecodable := sum(len(bad.slots) for bad in found if bad.cause == UNDECODABLE):
            blocks = contents.entry_blocks(self.folder, field, leaf, range(slots))
            if 1 < undecodable == sum(np.count_nonzero(entries[:, BYTES]) for _, entries in blocks):
                raise self._refuse(
                    f"{self.path}: the rows of leaf {show(key)} are as they were written, and none decodes as {field}. "
                    f"Was {names.SCHEMA} edited?"
                )
        return found

    def _never_flushed(self) -> bool:
        """Then it is the rows that go, and no leaf."""
        counters = self.counters
        return bool(counters and counters.unclean_shutdown and not counters.durable and self.schema.batch_size)

    def _drop_leaves(self, rows: dict[Key, int]) -> None:
        """A leaf that has nothing left goes, so that it does not take every row of the others with it."""
        if self.files and not rows:
            raise self._refuse(f"{self.path}: the files of all its leaves are missing, so there is nothing to keep.")
        empty = {key for key in rows if self.length and not rows[key] and not self._never_flushed()}
        if len(empty) == len(rows) and self.schema.batch_size:
            empty = set()
        for key in [key for key in self.files if key in empty or key not in rows]:
            cause = "had no whole row" if key in empty else "was missing"
            self.notes.append(f"Dropped leaf {show(key)}, whose file {cause}.")
            self.notes += [
                f"Dropped leaf {show(other)}, which was tied to it."
                for other, owner in self.identity.tied
                if owner == key
            ]
            self.dropped.append(key)
            del self.files[key]

    def _cut(self, whole: list[tuple[int, LeafFile]], drop_unflushed: bool) -> None:
        if drop_unflushed and self.counters and self.schema.batch_size and self.counters.dirty != state.CLEAN:
            counters = self.counters
            if counters.unclean_shutdown and counters.dirty == state.APPENDED and self.length == counters.durable:
                self.notes.append("Went back to the last flush. No row that was added after it had reached the disk.")
            self._cut_to(counters.durable, "were added after the last flush")
        if whole:
            rows, file = min(whole, key=lambda each: each[0])
            self._cut_to(rows, f"{file.name} (leaf {show(file.key)}) did not have")
        for bad in self.bad_slots:
            bad.slots = bad.slots[(bad.slots < self.length * self.per_row) & (bad.leaf.rows.key in self.files)]

    def _cut_to(self, length: int, cause: str) -> None:
        if length < self.length:
            self.notes.append(f"Dropped {name_rows([range(length, self.length)])}, which {cause}.")
            self.length = length

    def _check_ring(self, drop_unflushed: bool, slots: int) -> None:
        """A ring has no end to cut back to, and the files of its buffer refer to its rows."""
        if drop_unflushed and self.counters and self.counters.dirty != state.CLEAN:
            raise self._refuse(
                f"{self.path}: its unflushed rows have replaced flushed ones, so a ring cannot be cut back. Put back a "
                "snapshot; or, to accept the rows, attach to the buffer and call its flush()."
            )
        advice = (
            "A ring cannot be cut back. Put back the file or a snapshot. Failing that, np.fromfile(file, dtype, "
            "offset=4096) reads the slots that remain of each leaf."
        )
        for leaf in self.files.values():
            for file in [leaf.rows] if self.schema.fields[leaf.rows.key].codec else leaf:  # its rows can be emptied
                used = slots if file is leaf.rows else slots * values_per_slot(self.schema.fields[file.key])
                if file not in self.found or self.found[file].size < file.size(used):
                    raise self._refuse(f"{self.path}/{file.name} (leaf {show(file.key)}) is not whole. {advice}")
                if self.found[file].size < file.size(self.ring_room(file)):
                    self.notes.append(f"Restored spare room that {file.name} did not have. No row was in it.")

    def _check_buffer(self, rebuild: Rebuild, capacity: int) -> None:
        try:
            self.rebuilt = rebuild(self.folder, self.schema, capacity)
        except FormatError as error:
            if error.advice:
                raise
            cause = str(error) if str(error).endswith((".", "?")) else f"{error}."
            raise self._refuse(f"{cause} A repair cannot rebuild that file. Put back the file or a snapshot.") from None
        self.notes += [f"Rebuilt {name}, which was missing or damaged." for name in self.rebuilt]

    def _find_in_ring(self, capacity: int) -> None:
        for key, leaf in self.files.items():
            for bad in self._find(key, min(self.length, capacity)):
                bad.slots = bad.slots[self._rows_of(bad.slots) < self.length - self.evicted]
                self.bad_slots.append(bad)
            self.bad_slots += bad_slots.find_in_tails(self.folder, self.schema.fields[key], leaf)

    def _rows_of(self, slots: Array) -> Array:
        capacity = self.identity.capacity
        return slots // self.per_row if capacity is None else (slots - self.evicted) % capacity

    def _check_seal(self) -> None:
        if not self.sealed:
            return
        sums = {name: each for name, each in self.sealed.files.items() if name not in self.rebuilt}
        for finding in changed_companions(self.folder, self.sealed._replace(files=sums)):
            raise self._changed(finding.removesuffix(". Was the copy interrupted?"))
        files = [(leaf, file) for leaf in self.files.values() for file in leaf if file.name in sums]
        files = [(leaf, file) for leaf, file in files if file in self.found]
        with scan.progress("verifying", sum(sums[f.name].rows * f.row_bytes for _, f in files)) as advance:
            for leaf, file in files:
                if runs := checksums.mismatches(self.folder, file, sums[file.name], self.found[file].whole, advance):
                    field, slots = self.schema.fields[file.key], min(self.length, self.identity.capacity or self.length)
                    runs = changed_rows(self.folder, field, leaf, file, runs, slots, self.per_row)
                    where = f" in {name_rows(runs)}" if runs and self.identity.capacity is None else ""
                    raise self._changed(f"{self.path}/{file.name}: leaf {show(file.key)} has changed{where}")

    def _note_bad_slots(self) -> None:
        self.bad_slots = [bad for bad in self.bad_slots if bad.slots.size]
        for bad in self.bad_slots:
            key = bad.leaf.rows.key
            rows = name_rows(runs_of(self._rows_of(bad.slots))) if bad.leaf == self.files[key] else "last observations"
            self.notes.append(f"{bad.remedy} {rows} of leaf {show(key)}, which had {bad.cause}.")

    def _note_headers(self) -> None:
        """What is wrong with the files besides the rows that they lack."""
        unclean = bool(self.counters and self.counters.unclean_shutdown)  # then opening takes the files as they are
        slots = min(self.old_length, self.identity.capacity or self.old_length)
        for leaf in self.files.values():
            for file in leaf:
                _, stated, size = self.extent(file)
                rows = slots if file is leaf.rows else self.values(file)
                if file is leaf.dictionary and (stated != rows or size < file.size(rows)):
                    self._note_dictionary(file, rows)
                    continue
                if file not in self.found:
                    self.notes.append(f"Made a new {file.name}, which was missing.")
                    continue
                if stated is not None and file is leaf.values and size < file.size(stated) and self.notes:
                    continue  # it was cut short, and the rows that this cost are named already
                behind = self._reached.get(file, stated) != stated
                if stated is None or behind or (stated != rows if self.sealed else stated > rows and not unclean):
                    self.bad_headers.append(file)
                    ahead = file is leaf.rows and (stated or 0) > rows
                    cause = f", which stated {stated:,} rows where the store had {rows:,}" if ahead else ""
                    self.notes.append(f"Rebuilt the header of {file.name}{cause}.")
                elif not self.notes and not unclean and size < file.size(self._reserved(file, rows)):
                    self.notes.append(f"Dropped spare room that {file.name} did not have. No row was in it.")
        if not self.notes and not unclean and (self.schema.batch_size or (0,))[0] > self.old_length:
            self.notes.append(f"Rebuilt the batch size in {names.SCHEMA}, which was ahead of {names.STATE}.")

    def _note_dictionary(self, file: LeafFile, kept: int) -> None:
        if kept:
            self.bad_headers.append(file)
            self.notes.append(f"Rebuilt the header of {file.name}.")
        else:
            self.dropped_dictionaries.append(file)
            self.notes.append(f"Dropped the dictionary of leaf {show(file.key)}, which was missing or damaged.")

    def _reserved(self, file: LeafFile, rows: int) -> int:
        return self.counters.reserved if self.counters and file is self.files[file.key].rows else rows
