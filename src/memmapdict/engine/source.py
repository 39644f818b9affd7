"""What a handle reads from: one table of leaves, or something made of tables."""

from __future__ import annotations

import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, Protocol

from memmapdict.batch.ragged import Ragged
from memmapdict.engine.selection import Selection
from memmapdict.kernels.interface import Plan
from memmapdict.kernels.types import Array
from memmapdict.schema import Field, Schema
from memmapdict.schema.keys import Key


class Segment(NamedTuple):
    """A run of a table's slots. `rename` gives the table's key for each of the source's; `None` means the same."""

    table: Table
    rename: Mapping[Key, Key] | None
    start: int
    length: int

    def key(self, key: Key) -> Key:
        return key if self.rename is None else self.rename[key]


class Source(ABC):
    """Numbered rows that lie in segments.

    Laid end to end, the segments have numbered *places*. `place` finds the place of a row number. Both methods take
    one of the keys in question, which matters only where the source is not `aligned`.
    """

    #: The fields, groups and attrs. Replaced by a new object when they change. Its batch size is not kept current.
    schema: Schema
    #: Every row, in the batch shape.
    rows: Selection
    #: The directory or file, if there is just one.
    path: str | None = None
    #: Whether a row's number is its place.
    direct = True
    #: Whether a row has the same place in every leaf.
    aligned = True
    #: Whether a row can be evicted while it is being copied, which calling `place` again will report.
    volatile = False

    @abstractmethod
    def segments(self, key: Key) -> Sequence[Segment]: ...

    @abstractmethod
    def tables(self) -> Iterable[Table]:
        """The tables that own the memory. May repeat."""

    def place(self, key: Key, numbers: Array) -> Array:
        return numbers

    def refreshed(self) -> Source:
        """This source with what others have added since; itself if it can take that in."""
        return self

    def odd_attrs(self) -> list[str]:
        """The names of the attrs that a copy would lose, because `schema` does not have every value of them."""
        return []


class Borrower(Protocol):
    def reset(self) -> None:
        """Let go of all arrays borrowed from tables."""


class Table(Source):
    """Leaves with memory of their own, each with `slots` rows. Read-only unless a subclass says otherwise."""

    slots: int
    path: str
    writable = False
    #: Whether `verify` has checksums to compare it with.
    checksummed = False
    #: Whether slots may have no disk space behind them, so that `reserve` must precede a write.
    sparse = False
    #: How its rows are read, if not by the kernels.
    plan_type: type[Plan] | None = None
    _borrowers: weakref.WeakSet[Borrower] | None = None

    @abstractmethod
    def array(self, key: Key) -> Array:
        """A dense leaf as `[slots, *shape]`; of a variable one, the int64 `[slots, (start, *sizes)]` entries."""

    def heap(self, key: Key) -> Array:
        """The flat values of a variable leaf."""
        raise TypeError(f"{self.path} has no variable-length leaves")

    def field(self, key: Key) -> Field | None:
        """What the leaf under this key is now, if there still is one."""
        return self.schema.fields.get(key)

    @cached_property
    def home(self) -> object:
        """Equal for tables on the same files, by whatever path they were opened."""
        try:
            found = os.stat(self.path)
        except OSError:
            return self.path
        return found.st_dev, found.st_ino

    def segments(self, key: Key) -> Sequence[Segment]:
        return [Segment(self, None, 0, self.slots)]

    def tables(self) -> Iterable[Table]:
        return (self,)

    def lend_to(self, borrower: Borrower) -> None:
        """Note that `borrower` keeps arrays of this table, so that `recall` reaches it."""
        if self._borrowers is None:
            self._borrowers = weakref.WeakSet()
        self._borrowers.add(borrower)

    def recall(self) -> None:
        borrowers, self._borrowers = self._borrowers, None
        for reference in tuple(borrowers.data) if borrowers else ():  # type: ignore[attr-defined]  # other threads add
            if borrower := reference():
                borrower.reset()

    def refresh_heap(self, key: Key) -> Array:
        """`heap`, with the values that were added since it was first called."""
        return self.heap(key)

    def before_write(self) -> None:
        """Raise unless rows may be overwritten now. Call it after the write as well, in case a flush ran between."""
        raise PermissionError(f"{self.path} is read-only. Copy it into a store of your own with md.save to change it.")

    def reserve(self, key: Key, slots: Array) -> None:
        """Make sure of disk space for these slots of a sparse table."""

    def write_values(self, key: Key, slots: Array, rows: Ragged) -> Array:
        """Put the values for these slots of a variable leaf in its heap, and return where each row starts."""
        raise TypeError(f"{self.path} has no variable-length leaves that can be written")

    def flush(self) -> None:
        """Make what was written durable."""

    def release(self) -> None:
        """Drop this process's resident pages."""

    def unmap(self) -> None:
        """Let go of the memory, to take it again when it is next needed."""

    def close(self) -> None:
        self.flush()
        self.unmap()
