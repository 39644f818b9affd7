"""Batches of rows of like length.

The rows are sorted by length once. Neighbouring lengths make up a *band*, and an epoch shuffles the rows inside each
band. A batch is a *span* of the sorted rows. The number of spans depends on the lengths alone, so epochs have as many.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from memmapdict.engine.plan import LeafPlan, Plan
from memmapdict.engine.selection import Selection
from memmapdict.kernels.types import INT64, Array
from memmapdict.loading.order import Progress, Remembered
from memmapdict.loading.shuffle import derive, permute, permute_runs
from memmapdict.schema import Key
from memmapdict.schema.field import ListField
from memmapdict.schema.keys import show

#: Lengths are read and sorted this many at a time.
_PIECE = 1 << 18
#: A band's lengths are within one part in this many. Where such rows are few, it has that share of a batch instead.
_LIKE_LENGTH, _PART_OF_BATCH = 100, 8


class Bucketing(NamedTuple):
    """What a loader asks of its batches. At least one of `batch_size` and `max_tokens` is given."""

    key: Key
    batch_size: int | None
    max_tokens: int | None
    shuffle: bool
    drop_last: bool

    def room(self, lengths: Array) -> Array:
        """For each of these lengths, how many rows a batch may have if it is the longest."""
        if self.max_tokens is None:
            return np.full(len(lengths), self.batch_size, INT64)
        return (self.max_tokens // lengths.clip(1)).clip(None, self.batch_size or self.max_tokens)


class Lengths:
    """The length of each row: the product of its sizes that vary. They are kept in pieces, in the smallest dtypes."""

    def __init__(self, plan: Plan, rows: Selection, asked: Bucketing) -> None:
        leaf, digest = _variable_leaf(plan, asked.key), xxhash.xxh3_64()
        items = (leaf.field.item if isinstance(leaf.field, ListField) else leaf.field).fixed_items
        self.count, width = rows.shape[0], rows.size // max(rows.shape[0], 1)
        self.pieces: list[Array] = []
        for first in range(0, self.count, step := max(_PIECE // max(width, 1), 1)):
            numbers = rows.pick(slice(first, first + step))
            lengths = leaf.counts(numbers.ravel()) // max(items, 1)
            if numbers.ndim > 1:  # as they will be padded
                lengths = lengths.reshape(len(numbers), width).max(axis=1, initial=0) * width
            longest = int(lengths.max())
            if asked.max_tokens is not None and longest > asked.max_tokens:
                raise ValueError(
                    f"row {first + int(lengths.argmax()):,} of {show(asked.key)} has length {longest:,}, so it fits in "
                    f"no batch of max_tokens={asked.max_tokens}. Raise max_tokens, or leave out such rows with "
                    "store.subset."
                )
            self.pieces.append(lengths.astype(np.min_scalar_type(longest)))
            digest.update(self.pieces[-1].data)
        self.digest = digest.hexdigest()

    def tally(self) -> tuple[Array, Array]:
        """The lengths that occur, from the shortest, and how many rows have each."""
        distinct = counts = np.empty(0, INT64)
        for piece in self.pieces:
            own, own_counts = np.unique(piece, return_counts=True)
            distinct, places = np.unique(np.concatenate([distinct, own.astype(INT64)]), return_inverse=True)
            counts = np.bincount(places, np.concatenate([counts, own_counts])).astype(INT64)
        return distinct, counts

    def argsort(self, distinct: Array, counts: Array) -> Array:
        """The rows from the shortest. A counting sort, which needs little memory but its result."""
        result, free, first = np.empty(self.count, np.min_scalar_type(self.count)), counts.cumsum() - counts, 0
        for piece in self.pieces:
            own, own_counts = np.unique(piece, return_counts=True)
            at = distinct.searchsorted(own.astype(INT64))
            places = (free[at] - own_counts.cumsum() + own_counts).repeat(own_counts) + np.arange(len(piece))
            result[places] = piece.argsort(kind="stable") + first
            free[at] += own_counts
            first += len(piece)
        return result


class Buckets:
    """The rows by length, and the sizes of the batches that they are cut into. It serves every epoch and rank."""

    def __init__(self, lengths: Lengths, asked: Bucketing) -> None:
        self.asked, self.length, self.digest = asked, lengths.count, lengths.digest
        distinct, counts = lengths.tally()
        self._sorted = lengths.argsort(distinct, counts)
        stops, room = counts.cumsum(), asked.room(distinct)
        last = _last_of_bands(distinct, stops, room) if asked.shuffle else slice(None)
        self._bands = np.concatenate([[0], stops[last]])
        self._sizes = _cut(stops[last], room[last])
        self._short = int(asked.max_tokens is None and self.length % (asked.batch_size or 1) > 0)

    def batches(self, world_size: int) -> int:
        """Those of a whole epoch, on each rank."""
        drop_last = self.asked.drop_last
        return _steps(len(self._sizes) - (self._short if drop_last else 0), self.length, world_size, drop_last)

    def spans(self, key: int) -> Array:
        """Where each batch starts and stops. The one short batch of a `batch_size` moves from epoch to epoch."""
        sizes, short = self._sizes, len(self._sizes) - 1
        if self._short and self.asked.shuffle:
            sizes, short = sizes.copy(), derive(key, "short") % len(sizes)
            sizes[[short, -1]] = sizes[[-1, short]]
        stops = sizes.cumsum(dtype=INT64)
        spans = np.column_stack([stops - sizes, stops])
        return np.delete(spans, short, axis=0) if self._short and self.asked.drop_last else spans

    def rows(self, key: int, positions: Array) -> Array:
        """The rows that an epoch has at these places in the sorted order."""
        if self.asked.shuffle:
            positions = permute_runs(derive(key, "bands"), self._bands, positions)
        return self._sorted[positions].astype(INT64)


class BucketOrder:
    """The batches of one epoch on one rank, after those that other numbers of ranks had `earlier`."""

    def __init__(self, buckets: Buckets, key: int, rank: int, world_size: int, earlier: Sequence[Progress]) -> None:
        self._buckets, self._key = buckets, key
        spans = buckets.spans(key)
        for turn, (ranks, done) in enumerate(earlier):
            spans, steps = _deal(spans, ranks, buckets.asked, derive(key, "deal", turn))
            spans = spans[done * ranks :] if done < steps else spans[:0]
            spans = spans[spans[:, 0].argsort()]
        spans, self.batches = _deal(spans, world_size, buckets.asked, derive(key, "deal", len(earlier)))
        own, spare = spans[rank : self.batches * world_size : world_size], spans[self.batches * world_size :]
        self.left_out = int(np.diff(spare).sum())
        self._bounds = np.concatenate([[0], np.diff(own).cumsum()])
        self._shifts = own[:, 0] - self._bounds[:-1]
        self._drawn = Remembered(self._draw, int(self._bounds[-1]))

    def rows(self, batch: int) -> Array:
        return self._between(batch, batch + 1)

    def wanted_soon(self, batch: int, ahead: int, fresh: bool) -> Array:
        """As `Order.wanted_soon`."""
        return self._between(batch + (1 if fresh else ahead), batch + ahead + 1)

    def _between(self, first: int, stop: int) -> Array:
        return self._drawn.take(self._bounds.item(min(first, self.batches)), self._bounds.item(min(stop, self.batches)))

    def _draw(self, positions: Array) -> Array:
        batches = self._bounds.searchsorted(positions, side="right") - 1
        return self._buckets.rows(self._key, positions + self._shifts[batches])


def _variable_leaf(plan: Plan, key: Key) -> LeafPlan:
    leaf = plan.child(key)
    if not isinstance(leaf, LeafPlan):
        raise ValueError(f"bucket must name a leaf whose rows vary in length, and {show(key)} is a group")
    if not leaf.field.varying_dims:
        raise ValueError(f"bucket must name a leaf whose rows vary in length, and all of {show(key)} are {leaf.field}")
    return leaf


def _last_of_bands(lengths: Array, stops: Array, room: Array) -> Array:
    """Of the distinct lengths, the place of each band's longest. `stops` counts the rows up to each length.

    A band has some rows even where no two are alike, or epochs would have the same batches. Their number is odd, so
    that bands and batches seldom end together.
    """
    full_from, last = stops - (np.maximum(room // _PART_OF_BATCH, 2) | 1), -1
    found: list[int] = []
    while last + 1 < len(lengths):
        shortest, start = lengths[last + 1], stops[last] if found else 0
        alike = lengths.searchsorted(shortest + shortest // _LIKE_LENGTH, side="right") - 1
        found.append(last := min(max(alike, full_from.searchsorted(start)), len(lengths) - 1))
    return np.array(found, INT64)


def _cut(stops: Array, room: Array) -> Array:
    """The sizes of batches that are each as full as the `room` of their last band allows."""
    runs, done, start = [(0, 0)], 0, 0
    for stop, most in zip(stops.tolist(), room.tolist(), strict=True):
        if start - done >= most:  # the batch that is being filled has no room for a row of this band
            runs.append((start - done, 1))
            done = start
        runs.append((most, (stop - done) // most))
        done, start = stop - (stop - done) % most, stop
    runs.append((start - done, start > done))
    sizes, counts = np.array(runs, INT64).T
    return sizes.repeat(counts)


def _steps(batches: int, rows: int, ranks: int, drop_last: bool) -> int:
    """How many batches each rank gets. It is rounded up if there are the rows to split some."""
    more = -(-batches // ranks)
    return batches // ranks if drop_last or rows < more * ranks else more


def _deal(spans: Array, ranks: int, asked: Bucketing, key: int) -> tuple[Array, int]:
    """Sorted spans step by step, with one for each rank, and then those left over. And the number of steps.

    The spans of a step are neighbours, so that no rank waits for another's longer rows.
    """
    steps = _steps(len(spans), int(np.diff(spans).sum()), ranks, asked.drop_last)
    while (missing := steps * ranks - len(spans)) > 0:
        spans = _halve_largest(spans, missing)
    if not asked.shuffle:
        return spans, steps
    spare = permute(derive(key, "spare"), len(spans), np.arange(len(spans) - steps * ranks))
    chosen = np.delete(np.arange(len(spans)), spare).reshape(steps, ranks)[permute(key, steps, np.arange(steps))]
    return spans[np.concatenate([chosen.ravel(), spare])], steps


def _halve_largest(spans: Array, count: int) -> Array:
    sizes = np.diff(spans)[:, 0]
    chosen = (-sizes).argsort(kind="stable")[:count]
    chosen = chosen[sizes[chosen] > 1]
    middles = spans[chosen].sum(axis=1) // 2
    return np.insert(spans.ravel(), (2 * chosen + 1).repeat(2), middles.repeat(2)).reshape(-1, 2)
