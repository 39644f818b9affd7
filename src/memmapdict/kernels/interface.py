"""The contract of the classes that the C extension and the NumPy kernels both provide. reasons.py has their errors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from memmapdict.kernels.types import Array, RowType, Shape

#: How keys nest: for each name, the position of its leaf, or another tree.
Tree = dict[str, Any]
#: The size of the pages that a `Presence` tells of.
MARKED_BYTES = 4096


class Presence(NamedTuple):
    """Which pages of a segment are there, if its memory is a cache. Other processes may change that at any time."""

    #: A uint64 that rises after marks are cleared, and before their pages go.
    evictions: Array
    #: For each leaf and then each array of values: a byte for each page, from that of its first byte on, which is 1 if
    #: the page is there and 0 if not. None for an array that is all there.
    marks: Sequence[Array | None]


class BatchFormat(Protocol):
    """The leaves of a batch. Its methods take a nested dict or TensorDict with exactly the keys of the tree."""

    def __init__(self, leaves: tuple[RowType, ...], tree: Tree | int | None, /) -> None:
        """With the tree 0, a batch is the one leaf itself. With None, every batch `NeedsChecking`."""

    def pack(self, batch: Any, shape: Shape, copy: bool, /) -> tuple[list[Any], int]:
        """The columns for `AddressTable.scatter`, as arrays or bytes, and the first size of the batch.

        A first size of -1 is taken from the values. Each must be a contiguous array or tensor of the leaf's dtype with
        every row or just one, or a number that surely fits, and together they must be small. With `copy`, the columns
        share no memory with them.
        """

    def buffers(self, out: Any, shape: Shape, /) -> list[Any]:
        """The leaves of `out`, if `AddressTable.gather` can fill each as it is, and none may be a mapped file."""


class AddressTable(Protocol):
    """Where the rows of some leaves lie in memory, worked out once and used for many batches.

    Slots are numbered through one or more segments (shards) laid end to end. `slots` is always a C-contiguous int64
    array; a negative one counts from the end, and one out of range is an `IndexError`. The copying methods check
    everything before they move a byte, and raise `NeedsMapping` for a segment that is not attached yet. Any number of
    threads may use one table at once.
    """

    def __init__(self, format: BatchFormat, lengths: Sequence[int], values: int) -> None:
        """For these leaves, segments of these lengths, and this many arrays of values in each segment."""

    def attach(
        self, segment: int, leaves: Sequence[Array], values: Sequence[Array], presence: Presence | None = None
    ) -> None:
        """Give a segment its memory, which the table keeps alive. A second call for a segment does nothing.

        A leaf is uint8 `[length, row bytes]` with any first stride and contiguous rows. Each of `values` is the flat
        uint8 values of a variable-length leaf. Either may be read-only.

        With a `presence`, a read raises `NeedsMapping` if a page is missing, or if any was evicted while it copied.
        """

    def gather(self, slots: Array, outs: Sequence[Any] | None = None, tensors: bool = False, /) -> list[Any]:
        """The rows of each leaf, in the shape of `slots`.

        An item of `outs` is None, or contiguous memory of exactly that many bytes, which is filled and returned. With
        `tensors`, a new leaf may be a torch tensor, where that is quicker to make than an array.
        """

    def scatter(self, slots: Array, columns: Sequence[Any], /) -> None:
        """The reverse of `gather`. A column of one row's size goes to every row. The last of repeated rows wins."""

    def gather_spans(self, values: int, slots: Array, starts: Array, sizes: Array, out: Array, places: Array) -> None:
        """For each i, copy `sizes[i]` bytes from `starts[i]` in the values of slot i's segment to `places[i]` in `out`.

        All three are C-contiguous int64 and count bytes. A span outside its values is an `OverflowError`.
        """

    def prefetch(self, slots: Array, /) -> None:
        """Ask the system to start reading these rows from disk, if recent gathers had to wait for it."""
