"""Entries that are made from other entries, or from items."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from memmapdict.batch import json_rows
from memmapdict.batch.blocks import BLOCK_BYTES, BLOCK_ROWS
from memmapdict.batch.numpy_backend import in_lists, items_of
from memmapdict.batch.ragged import Ragged
from memmapdict.formats.blobs import Scratch
from memmapdict.formats.entries import Box, Contents, Dense, Entry, Plain, Refused, Varying, held
from memmapdict.kernels.types import INT64, Array, Shape
from memmapdict.schema import Field, Key
from memmapdict.schema.dtypes import numpy_dtype

#: How many items are held at a time, each as a Python object.
_MOST_ITEMS = 1 << 16


def permuted(entry: Dense, dims: Sequence[int]) -> Dense:
    """As `numpy.transpose`."""
    back = [list(dims).index(dim) for dim in range(len(dims))]

    def take(sizes: Shape) -> Shape:
        return sizes and tuple(sizes[dim] for dim in dims)

    def read(box: Box, scratch: Scratch) -> Array:
        return entry.read(tuple(box[dim] for dim in back), scratch).transpose(dims)

    place = entry.place and entry.place._replace(shape=take(entry.shape), strides=take(entry.place.strides))
    order = tuple(back[dim] for dim in entry.order or range(len(dims)))
    codec = None if entry.files else entry.codec  # its rows are no longer those images
    return Dense(take(entry.shape), entry.dtype, read, order, take(entry.unit), place, entry.obstacle, codec)


def computed(entry: Dense, function: Callable[[Array], Array], dtype: str, obstacle: str) -> Dense:
    """An elementwise function of an entry."""

    def read(box: Box, scratch: Scratch) -> Array:
        return function(entry.read(box, scratch))

    return Dense(entry.shape, dtype, read, entry.order, entry.unit, None, obstacle)


def of_items(
    lead: Shape, field: Field, items: Callable[[Scratch], Iterable[Any]], nbytes: int, obstacle: str | None = None
) -> Varying:
    """An entry from its items in C order: arrays, str or bytes."""

    def blocks(scratch: Scratch) -> Iterator[Ragged]:
        parts: list[Array] = []
        sizes: list[list[int]] = []
        size = 0
        for item in items(scratch):
            data = item.encode() if isinstance(item, str) else item
            array = np.frombuffer(data, np.uint8) if field.text else np.asarray(data, field.numpy)
            parts.append(array.ravel())
            sizes.append([array.shape[dim] for dim in field.varying_dims])
            size += array.nbytes
            if size >= BLOCK_BYTES or len(parts) >= _MOST_ITEMS:
                yield Ragged(field, np.concatenate(parts), np.array(sizes, INT64))
                parts, sizes, size = [], [], 0
        if parts:
            yield Ragged(field, np.concatenate(parts), np.array(sizes, INT64))

    return Varying(lead, field, blocks, nbytes, None, obstacle)


def listed(entry: Varying, scratch: Scratch) -> Any:
    """The items, in one level of list for each leading dim."""
    return in_lists([item for block in entry.blocks(scratch) for item in items_of(block)], entry.lead)


def packed(values: Dense, starts: Array, shapes: Array, varying: Sequence[int] | None = None) -> Varying:
    """Arrays that lie in the flat `values`, each with its start and its shape. By default, what differs varies."""
    counts = shapes.prod(axis=1, dtype=float)
    if len(starts) != len(shapes) or (starts < 0).any() or (shapes < 0).any():
        raise ValueError("the sizes of a nested tensor are damaged")
    if (starts + counts > values.shape[0]).any():
        raise ValueError("the sizes of a nested tensor run past its values")
    if varying is None:
        varying = np.flatnonzero((shapes != shapes[:1]).any(axis=0)).tolist() or [0]
    first = shapes[0].tolist() if len(shapes) else [0] * shapes.shape[1]
    field = Field(values.dtype, tuple(None if dim in varying else size for dim, size in enumerate(first)))
    table = np.column_stack([starts, shapes[:, list(varying)]]).astype(INT64)
    stops = table[:, 0] + counts.astype(INT64)

    def blocks(scratch: Scratch) -> Iterator[Ragged]:
        filled = counts.cumsum() * field.numpy.itemsize // BLOCK_BYTES + np.arange(len(table)) // BLOCK_ROWS
        cuts = np.flatnonzero((np.diff(filled) != 0) | (table[1:, 0] != stops[:-1])) + 1
        for start, stop in zip([0, *cuts], [*cuts, len(table)], strict=True) if len(table) else ():
            span = slice(int(table[start, 0]), int(stops[stop - 1]))
            part = values.read((span,), scratch) if span.stop > span.start else np.empty(0)
            yield Ragged(field, np.ascontiguousarray(part, field.numpy), table[start:stop, 1:])

    return Varying((len(table),), field, blocks, values.nbytes, (values, table), values.obstacle)


def json_as_text(entry: Varying) -> Varying:
    """For a format that has text and no JSON: a json entry as str. Any other is returned. `refitted` undoes it."""
    if entry.field.dtype != "json":
        return entry

    field, null = Field("str"), np.frombuffer(b"null", np.uint8)

    def blocks(scratch: Scratch) -> Iterator[Ragged]:
        for block in entry.blocks(scratch):
            counts = block.counts()
            places = counts.cumsum()[counts == 0]
            values = np.insert(block.values, places.repeat(len(null)), np.tile(null, len(places)))
            yield Ragged(field, values, np.where(block.sizes, block.sizes, len(null)))

    return Varying(entry.lead, field, blocks, entry.nbytes)


def _text_as_json(entry: Entry) -> Entry:
    if isinstance(entry, Plain):
        texts = np.array(entry.value, object)
        if all(isinstance(text, str) for text in texts.flat):
            entry = of_items(texts.shape, Field("str"), lambda _: texts.flat, sum(map(len, texts.flat)))
    if not isinstance(entry, Varying) or entry.field.dtype != "str":
        return entry

    def items(scratch: Scratch) -> Iterator[bytes]:
        for row, text in enumerate(text for block in entry.blocks(scratch) for text in items_of(block)):
            try:
                yield json_rows.dump(json_rows.load(text))
            except json_rows.DAMAGE:
                raise ValueError(f"row {row:,} of a json leaf is not JSON: {text!r:.60}") from None

    return of_items(entry.lead, Field("json"), items, entry.nbytes, entry.obstacle)


def refitted(entry: Entry, known: Field) -> Entry:
    """An entry as `known` says it was: json, or with dims that vary, though the sizes of its items happen to agree."""
    if known.dtype == "json":
        return _text_as_json(entry)
    if not isinstance(entry, Varying) or not entry.packed or entry.field.text or not known.varying_dims:
        return entry
    (values, table), own = entry.packed, entry.field
    if len(own.shape) != len(known.shape):
        return entry
    shapes = np.tile(np.array([size or 0 for size in own.shape], INT64), (len(table), 1))
    shapes[:, list(own.varying_dims)] = table[:, 1:]
    fits = all(size is None or (shapes[:, dim] == size).all() for dim, size in enumerate(known.shape))
    return packed(values, table[:, 0], shapes, known.varying_dims) if fits else entry


def jagged(values: Dense, offsets: Array, lengths: Array | None) -> Entry:
    """torch's jagged layout: each item is a run along the first dim of `values`."""
    place = values.place
    if place is None or not place.contiguous or not values.shape:
        return Refused("is a jagged tensor that is not contiguous")
    size, itemsize = math.prod(values.shape), place.dtype.itemsize
    flat = place._replace(shape=(size,), strides=(itemsize,))

    def read(box: Box, scratch: Scratch) -> Array:
        return flat.on(scratch.bytes_of(flat.blob))[box]

    rows = np.diff(offsets) if lengths is None else lengths
    shapes = np.column_stack([rows, np.tile(np.array(values.shape[1:], INT64), (len(rows), 1))])
    if (offsets > values.shape[0]).any():
        raise ValueError("the offsets of a jagged tensor run past its values")
    starts = offsets[:-1].astype(INT64) * math.prod(values.shape[1:])
    return packed(replace(values, shape=(size,), read=read, order=(), place=flat), starts, shapes, [0])


def repeated(value: Any, batch: Shape) -> Entry:
    """One Python value that every row has."""
    if isinstance(value, bool | float) or (isinstance(value, int) and abs(value) < 1 << 63):
        return held(np.broadcast_to(np.array(value), batch))
    if not isinstance(value, str):
        return Plain(value, shared=True)
    data, count = np.frombuffer(value.encode(), np.uint8), math.prod(batch)
    step = max(min(BLOCK_BYTES // max(len(data), 1), BLOCK_ROWS), 1)

    def blocks(_: Scratch) -> Iterator[Ragged]:
        for start in range(0, count, step):
            rows = min(step, count - start)
            yield Ragged(Field("str"), np.tile(data, rows), np.full((rows, 1), len(data), INT64))

    table = np.broadcast_to(np.array([0, len(data)], INT64), (count, 2))
    return Varying(batch, Field("str"), blocks, len(data) * count, (held(data), table))


def add_stacked(contents: Contents, key: Key, members: Sequence[Contents], dim: int, batch: Shape) -> None:
    """A lazy stack, under `key`. Each member has the batch size `batch`, and its entries under the name ""."""
    for name in dict.fromkeys(name for member in members for name in member.entries):
        if all(name in member.entries for member in members):
            parts = [member.entries[name] for member in members]
            entry = stacked(parts, dim, batch, "lies in the members of a lazy stack")
        else:
            entry = Refused("is in only some members of a lazy stack")
        contents.add(key + name[1:], entry)
    for name in dict.fromkeys(name for member in members for name in member.groups):
        contents.add_group(key + name[1:])


def stacked(members: Sequence[Entry], dim: int, batch: Shape, obstacle: str) -> Entry:
    """Entries along a new dim. Each has the batch size `batch`, after which their sizes may differ."""
    for member in members:
        if isinstance(member, Refused):
            return member
    plain = [member.value for member in members if isinstance(member, Plain)]
    dense = [member for member in members if isinstance(member, Dense)]
    varying = [member for member in members if isinstance(member, Varying)]
    if len(dense) == len(members):
        return _stacked_arrays(dense, dim, batch, obstacle)
    if len(varying) == len(members) and not dim and len({(one.lead, one.field) for one in varying}) == 1:

        def blocks(scratch: Scratch) -> Iterator[Ragged]:
            return (block for member in varying for block in member.blocks(scratch))

        lead, nbytes = (len(members), *varying[0].lead), sum(member.nbytes for member in varying)
        return Varying(lead, varying[0].field, blocks, nbytes, None, obstacle)
    if not dense and all(member.field.text for member in varying):
        plain = [one.value if isinstance(one, Plain) else listed(one, Scratch()) for one in members]  # type: ignore[arg-type]
        return Plain(_zipped(plain, dim))
    return Refused("mixes items of different kinds")


def _zipped(lists: list[Any], depth: int) -> Any:
    if depth and all(isinstance(item, list) and len(item) == len(lists[0]) for item in lists):
        return [_zipped(list(items), depth - 1) for items in zip(*lists, strict=True)]
    return lists


def _stacked_arrays(members: list[Dense], dim: int, batch: Shape, obstacle: str) -> Entry:
    first = members[0]
    if len({(member.dtype, len(member.shape)) for member in members}) > 1:
        return Refused("mixes arrays of different dtypes or numbers of dims")
    if any(member.shape != first.shape for member in members):
        if dim or any(member.shape[: len(batch)] != batch for member in members):
            return Refused("has sizes that vary along a batch dim")
        sizes = zip(*(member.shape[len(batch) :] for member in members), strict=True)
        field = Field(first.dtype, tuple(size[0] if len(set(size)) == 1 else None for size in sizes))

        def items(scratch: Scratch) -> Iterator[Array]:
            for member in members:
                array = member.whole(scratch)
                yield from (array[index] for index in np.ndindex(*batch))

        return of_items((len(members), *batch), field, items, sum(member.nbytes for member in members), obstacle)

    def read(box: Box, scratch: Scratch) -> Array:
        block = np.empty([part.stop - part.start for part in box], numpy_dtype(first.dtype))
        for at, member in enumerate(members[box[0].start : box[0].stop]):
            block[at] = member.read(box[1:], scratch)
        return block

    order = (0, *(inner + 1 for inner in first.order or range(len(first.shape))))
    whole = Dense(
        (len(members), *first.shape), first.dtype, read, order, first.unit and (1, *first.unit), None, obstacle
    )
    return permuted(whole, [*range(1, dim + 1), 0, *range(dim + 1, len(whole.shape))])


def rotated(entry: Entry, start: int, count: int) -> Entry:
    """`count` rows of a ring, from slot `start` on."""
    if isinstance(entry, Dense):
        slots, ring = entry.shape[0], entry.read

        def read(box: Box, scratch: Scratch) -> Array:
            first, rows = (start + box[0].start) % slots, box[0].stop - box[0].start
            head = ring((slice(first, min(first + rows, slots)), *box[1:]), scratch)
            if len(head) == rows:
                return head
            return np.concatenate([head, ring((slice(0, rows - len(head)), *box[1:]), scratch)])

        return replace(entry, shape=(count, *entry.shape[1:]), read=read, place=None)
    if isinstance(entry, Varying):
        if not entry.field.text:
            return Refused("is a nested tensor in a ring")
        entry = Plain(listed(entry, Scratch()))
    if isinstance(entry, Plain) and entry.is_column:
        return Plain((entry.value[start:] + entry.value[:start])[:count])
    return entry


def rows_between(entry: Dense | Varying, start: int, stop: int) -> Dense | Varying:
    """As `entry[start:stop]`. A variable entry has one leading dim."""
    files: Any = entry.files and rows_between(entry.files, start, stop)
    if isinstance(entry, Dense):

        def read(box: Box, scratch: Scratch) -> Array:
            return entry.read((slice(start + box[0].start, start + box[0].stop), *box[1:]), scratch)

        return replace(entry, shape=(stop - start, *entry.shape[1:]), read=read, place=None, files=files)

    def blocks(scratch: Scratch) -> Iterator[Ragged]:
        done = 0
        for block in entry.blocks(scratch):
            first, last = max(start - done, 0), min(stop - done, len(block))
            if first < last:
                ends = np.concatenate([[0], block.counts().cumsum()])
                yield Ragged(block.field, block.values[ends[first] : ends[last]], block.sizes[first:last])
            done += len(block)

    return replace(entry, lead=(stop - start,), blocks=blocks, packed=None, files=files)


def tiled(entry: Dense, count: int) -> Dense:
    """`count` rows, each of which is the whole entry."""

    def read(box: Box, scratch: Scratch) -> Array:
        row = entry.read(box[1:], scratch)
        return np.broadcast_to(row, (box[0].stop - box[0].start, *row.shape))

    return Dense((count, *entry.shape), entry.dtype, read)


def numbered(stops: Array) -> Dense:
    """For each row, the number of the run that it lies in, given where each run stops."""

    def read(box: Box, _: Scratch) -> Array:
        return np.searchsorted(stops, np.arange(box[0].start, box[0].stop), "right")

    return Dense((int(stops[-1]),), "int64", read)


def row_field(entry: Dense | Varying) -> Field:
    return entry.field if isinstance(entry, Varying) else Field(entry.dtype, entry.shape[1:])


def widened(entry: Dense | Varying, field: Field) -> Dense | Varying:
    """The same rows under a field that has a wider dtype, or more dims that vary."""
    if (own := row_field(entry)) == field:
        return entry

    def exact(values: Array) -> Array:
        wide = values.astype(field.numpy)
        if values.dtype.kind in "iu" and wide.dtype.kind in "fc" and (np.abs(wide) > 2**53).any():
            raise ValueError(f"an integer is too large for {field.dtype}, which its key has in other episodes")
        return wide

    if isinstance(entry, Dense) and not field.varying_dims:
        return computed(entry, exact, field.dtype, "has several dtypes")

    def blocks(scratch: Scratch) -> Iterator[Ragged]:
        for block in entry.blocks(scratch) if isinstance(entry, Varying) else _blocks_of(entry, own, scratch):
            shapes = np.tile(np.array([size or 0 for size in own.stored_shape], INT64), (len(block), 1))
            shapes[:, list(own.varying_dims)] = block.sizes
            yield Ragged(field, exact(block.values), shapes[:, list(field.varying_dims)])

    wide = Varying(entry.lead if isinstance(entry, Varying) else entry.shape[:1], field, blocks, entry.nbytes)
    return replace(wide, codec=entry.codec, files=entry.files) if field.dtype == own.dtype else wide


def _blocks_of(entry: Dense, field: Field, scratch: Scratch) -> Iterator[Ragged]:
    count, *row = entry.shape
    step = max(min(BLOCK_BYTES * count // max(entry.nbytes, 1), BLOCK_ROWS), 1)
    for start in range(0, count, step):
        stop = min(start + step, count)
        box = (slice(start, stop), *(slice(0, size) for size in row))
        values = entry.read(box, scratch) if entry.nbytes else np.empty(0, field.numpy)
        yield Ragged(field, np.ravel(values), np.empty((stop - start, 0), INT64))


def concatenated(members: Sequence[Dense | Varying]) -> Dense | Varying:
    """Entries end to end. Their rows have one field."""
    whole, files = _end_to_end(members), [member.files for member in members if member.files]
    codec = members[0].codec if len({member.codec for member in members}) == 1 else None
    joined: Any = _end_to_end(files) if len(files) == len(members) else None
    return replace(whole, codec=codec, files=joined)


def _end_to_end(members: Sequence[Dense | Varying]) -> Dense | Varying:
    varying = [member for member in members if isinstance(member, Varying)]
    if varying:

        def blocks(scratch: Scratch) -> Iterator[Ragged]:
            return (block for member in varying for block in member.blocks(scratch))

        rows = sum(member.lead[0] for member in varying)
        return Varying((rows,), varying[0].field, blocks, sum(member.nbytes for member in varying))
    dense = [member for member in members if isinstance(member, Dense)]
    first, starts = dense[0], list(itertools.accumulate((member.shape[0] for member in dense), initial=0))

    def read(box: Box, scratch: Scratch) -> Array:
        block, rows = np.empty([part.stop - part.start for part in box], numpy_dtype(first.dtype)), box[0]
        for at in range(bisect.bisect_right(starts, rows.start) - 1, bisect.bisect_left(starts, rows.stop)):
            start, stop = max(rows.start, starts[at]), min(rows.stop, starts[at + 1])
            own = slice(start - starts[at], stop - starts[at])
            block[start - rows.start : stop - rows.start] = dense[at].read((own, *box[1:]), scratch)
        return block

    return Dense((starts[-1], *first.shape[1:]), first.dtype, read, (), first.unit)
