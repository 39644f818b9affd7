"""What a handle reads from: one table of leaves, or something made of tables."""

from __future__ import annotations

import contextlib
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

from memmapdict.batch.encoded import Encoded
from memmapdict.batch.ragged import Ragged
from memmapdict.engine.cached import Cache
from memmapdict.engine.edges import edges_of_lines
from memmapdict.engine.selection import Selection
from memmapdict.errors import warn
from memmapdict.kernels.types import Array
from memmapdict.lazy import lazy
from memmapdict.schema import Field, Schema
from memmapdict.schema.keys import Key
from memmapdict.system.files import status

T = TypeVar("T")


class Segment(NamedTuple):
    """A run of a table's slots. `rename` gives the table's key for each of the source's; `None` means the same."""

    table: Table
    rename: Mapping[Key, Key] | None
    start: int
    length: int

    def key(self, key: Key) -> Key:
        return key if self.rename is None else self.rename.get(key, key)


class Source(ABC):
    """Numbered rows that lie in segments.

    Laid end to end, the segments have numbered *joined slots*, which `slots_of` finds for row numbers. It and
    `segments` take one of the keys in question, which matters only where the source has not `one_row_map`.
    """

    #: The fields, groups and attrs. Replaced by a new object when they change. Its batch size is not kept current.
    schema: Schema
    #: Every row, in the batch shape.
    rows: Selection
    #: The directory or file, if there is just one.
    path: str | None = None
    #: Whether a row's number is its slot.
    rows_are_slots = True
    #: Whether a row has the same slot in every leaf.
    one_row_map = True
    #: Whether a row can be evicted while it is being copied, which calling `slots_of` again will report.
    evicts_rows = False
    #: Whether it is an `Assembled`, which has no slots of its own.
    assembled = False
    #: Whether it refuses writes, whatever its tables allow.
    read_only = False
    #: The keys of the leaves that its segments store in different ways. Their fields have no codec.
    mixed: Collection[Key] = ()

    @abstractmethod
    def segments(self, key: Key) -> Sequence[Segment]: ...

    @abstractmethod
    def tables(self) -> Iterable[Table]:
        """The tables that own the memory. May repeat."""

    def row_map_of(self, key: Key) -> Hashable | None:
        """A name that is equal for leaves which share their slots. None for a leaf that is computed, not stored."""
        return () if self.one_row_map else key

    def is_coded(self, key: Key) -> bool:
        """Whether some rows of this leaf have a codec, and so lie on no file as an array."""
        return self.schema.fields[key].codec is not None or key in self.mixed

    def slots_of(self, key: Key, numbers: Array) -> Array:
        return numbers

    def edges(self, flattened: bool) -> Array | None:
        """The row numbers at which the members of a join start, and then the total. None if there are no members.

        With `flattened`, those of the rows that were flattened into these, where there are any.
        """
        return edges_of_lines(self.rows) if flattened else None

    def holds_episodes(self) -> bool:
        """Whether some of its rows are the steps of an `EpisodeBuffer`, as they lie in its ring."""
        return False

    def refreshed(self) -> Source:
        """This source with what others have added since; itself if it can take that in."""
        return self

    def inodes(self) -> Sequence[int]:
        """Those of the files that hold its memory. A table that has files says which."""
        return [inode for table in dict.fromkeys(self.tables()) if table is not self for inode in table.inodes()]

    def refresh_tables(self) -> None:
        """For a view that keeps to its rows: have its tables take in changes of keys, so that it can write again."""
        for table in dict.fromkeys(self.tables()):
            table.refreshed()

    def odd_attrs(self) -> list[str]:
        """The names of the attrs that a copy would lose, because `schema` does not have every value of them."""
        return []


class Borrower(Protocol):
    def invalidate(self) -> None:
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
    #: The leaves that hold an `EpisodeBuffer`'s `next_obs` too, but for the part that only that class can reach.
    observations: Collection[Key] = ()
    #: If it has one, `fetch(arrays, starts, counts)` is called before those rows of some of its arrays are copied.
    #: Unlike advice to read ahead, it must make them present or raise.
    fetch: Callable[[Sequence[Array], Array, Array | int], None] | None = None
    #: How its bytes are read, if not from the mappings. The arguments are those of `kernels.copy_spans`.
    copy_spans: Callable[[Array, Array, Array, Array, Array], None] | None = None
    #: The cache that its arrays lie in, if they do. They then have holes, so only `Addresses` may read them.
    cache: Cache | None = None
    #: Rises whenever a key of any table loses its file. Arrays that were taken at one version belong together.
    version: ClassVar[int] = 0

    @abstractmethod
    def array(self, key: Key) -> Array:
        """A dense leaf as `[slots, *shape]`; of one that has `values`, its int64 entries."""

    def values(self, key: Key) -> Array:
        """The flat values of a variable leaf, or the bytes of one that has a codec."""
        raise TypeError(f"{self.path} has no variable-length leaves")

    def field(self, key: Key) -> Field | None:
        """What the leaf under this key is now, if there still is one."""
        return self.schema.fields.get(key)

    @lazy
    def file_id(self) -> object:
        """Equal for tables on the same files, by whatever path they were opened."""
        try:
            found = status(self.path)
        except OSError:
            return self.path
        return found.st_dev, found.st_ino

    def holds_episodes(self) -> bool:
        return bool(self.observations)

    def episode_ids(self, slots: Array) -> Array:
        """If it `holds_episodes`: for the step in each slot, the id of the first step of its episode."""
        raise TypeError(f"{self.path} is not an EpisodeBuffer")

    def segments(self, key: Key) -> Sequence[Segment]:
        return [Segment(self, None, 0, self.slots)]

    def tables(self) -> Iterable[Table]:
        return (self,)

    def add_plan(self, borrower: Borrower) -> None:
        """Note that `borrower` keeps arrays of this table, so that `invalidate_plans` reaches it."""
        self._borrowers.add(borrower)

    def invalidate_plans(self) -> None:
        with contextlib.suppress(KeyError):  # other threads take from it too
            while True:
                self._borrowers.pop().invalidate()

    @lazy
    def _borrowers(self) -> weakref.WeakSet[Borrower]:
        return weakref.WeakSet()

    def refresh_values(self, key: Key) -> Array:
        """`values`, with those that were added since it was first called."""
        return self.values(key)

    def before_write(self) -> None:
        """Raise unless rows may be overwritten now. Call it after the write as well, in case a flush ran between."""
        raise PermissionError(f"{self.path} is read-only. Copy it into a store of your own with md.save to change it.")

    def warn_of_next_obs(self, keys: Iterable[Key]) -> None:
        """Before these leaves are overwritten."""
        if any(key in self.observations for key in keys):
            warn(
                f"{self.path} is an EpisodeBuffer, so writing obs changes next_obs too, but not that of an episode's "
                "last step. To change both, add the changed steps to a new buffer."
            )

    def reserve(self, key: Key, slots: Array) -> None:
        """Make sure of disk space for these slots of a sparse table."""

    def write_values(self, key: Key, slots: Array, rows: Ragged) -> Array:
        """Put the values for these slots of a variable leaf among its values, and return where each row starts."""
        raise TypeError(f"{self.path} has no variable-length leaves that can be written")

    def name_row(self, slot: int) -> str:
        """For a message."""
        return f"row {slot}"

    def dictionary(self, key: Key, fresh: bool = False) -> Any:
        """What the rows of a leaf with a codec may need to be decoded. With `fresh`, look whether it has got one."""

    def encode(self, keys: Sequence[Key], columns: Sequence[Any], count: int) -> list[Any]:
        """These columns of `count` rows, with those whose leaves have a codec `Encoded`."""
        raise TypeError(f"{self.path} has no compressed leaves that can be written")

    def place(self, key: Key, rows: Encoded) -> Array:
        """Put these rows among the values of a leaf with a codec, and return their entries.

        In a ring the lock must be held, and go on being held until the entries are written.
        """
        raise TypeError(f"{self.path} has no compressed leaves that can be written")

    def locked(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run `work` while no other writer does."""
        return work(*arguments)

    def flush(self) -> None:
        """Make what was written durable."""

    def release(self) -> None:
        """Drop this process's resident pages."""

    def unmap(self) -> None:
        """Let go of the memory, to take it again when it is next needed."""

    def close(self) -> None:
        self.flush()
        self.unmap()


class LeafLocation:
    """Some rows of a leaf as one array on its table's own memory. That is its values, if the leaf is a variable one."""

    __slots__ = ("array", "in_values", "key", "plan", "private", "rows", "table")

    def __init__(self, table: Table, key: Key, in_values: bool, array: Array, rows: Selection | None = None) -> None:
        self.table, self.key, self.in_values, self.array, self.rows = table, key, in_values, array, rows
        #: A plan for `array` alone, and its `PrivateViews`, once a user's tensor has needed them.
        self.plan: Any = None
        self.private: Any = None
