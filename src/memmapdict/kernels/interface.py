"""What the C extension and its NumPy twin both provide."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from memmapdict.kernels.types import Array


class Plan(Protocol):
    """Where the rows of some leaves lie in memory, worked out once and used for many batches.

    The rows are numbered through one or more segments (shards) laid end to end. `rows` is always a C-contiguous
    int64 array, read flat; a negative row counts from the end, and one out of range is an `IndexError`. The copying
    methods check everything before they move a byte. They return `False`, having done nothing, when a row lies in
    a segment that is not attached yet. Any number of threads may use one plan at once.
    """

    def __init__(self, row_bytes: Sequence[int], lengths: Sequence[int], heaps: int) -> None:
        """Plan for leaves with these row sizes, segments of these lengths, and this many heaps a segment."""

    def attach(self, segment: int, leaves: Sequence[Array], heaps: Sequence[Array]) -> None:
        """Give a segment its memory, which the plan keeps alive. A second call for a segment does nothing.

        A leaf is uint8 `[length, row_bytes]` with any first stride and contiguous rows. A heap is the flat uint8
        values of a variable-length leaf. Either may be read-only.
        """

    def gather(self, rows: Array, outs: Sequence[Array]) -> bool:
        """Copy the rows of each leaf into a C-contiguous array, of any dtype, of exactly that many bytes."""

    def scatter(self, rows: Array, values: Sequence[Array]) -> bool:
        """The reverse of `gather`. A value of one row's size goes to every row. The last of repeated rows wins."""

    def gather_spans(self, heap: int, rows: Array, starts: Array, sizes: Array, out: Array, places: Array) -> bool:
        """For each i, copy `sizes[i]` bytes from `starts[i]` in the heap of row i's segment to `places[i]` in `out`.

        All three are C-contiguous int64 and count bytes. A span outside its heap is an `OverflowError`.
        """

    def prefetch(self, rows: Array) -> bool:
        """Ask the kernel to start reading these rows from disk, if recent gathers had to wait for it."""
