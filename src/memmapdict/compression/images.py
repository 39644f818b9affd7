"""The codecs `jpeg` and `png`: a `Coder`. A leaf of either may hold files of both kinds."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from memmapdict.compression import pixels
from memmapdict.compression.image_headers import BadImage, Bytes, Header, layout_of, read_header, shape_in
from memmapdict.compression.parallel import for_each
from memmapdict.compression.row_by_row import bytes_of
from memmapdict.compression.rows import BYTES, CHECKSUM, SIZES, START, BadRow, Decoding, checksum
from memmapdict.errors import SchemaError
from memmapdict.kernels.types import INT64, Array, Shape
from memmapdict.schema import Field
from memmapdict.schema.codec import Codec
from memmapdict.schema.image_layout import ImageLayout

#: Threads pay from this many bytes of pixels in the average row. Below, they mostly wait for the GIL.
_SHARED_FROM = 1 << 13
#: And as a guess where the pixels are not counted yet: how many times smaller their file is.
_USUAL_RATIO = 4


class _Row(NamedTuple):
    decoding: Decoding
    number: int
    layout: ImageLayout
    data: memoryview
    checksum: int
    shape: Shape


def require(field: Field) -> None:
    pixels.require(_codec(field).name)


def describe(data: Bytes) -> tuple[str, str, Shape]:
    """The codec, dtype and shape that suit a file, or `BadImage`. Grey, and a palette's indices, are `[H, W]`."""
    header = read_header(data)
    return header.codec, header.dtype, (header.height, header.width, header.channels)[: 2 + (header.channels > 1)]


def encode(field: Field, values: Any, sizes: Array, dictionary: Any = None) -> tuple[Array, Array]:
    elements, shapes = bytes_of(values).view(field.numpy), _shapes(field, sizes)
    stops = itertools.accumulate(map(math.prod, shapes))
    rows = [elements[stop - math.prod(shape) : stop].reshape(shape) for stop, shape in zip(stops, shapes, strict=True)]
    try:
        return pack(field, rows)
    except BadImage as error:
        raise SchemaError(error.problem, place=f"a row of {field}", advice=error.advice) from None


def pack(field: Field, items: Sequence[Bytes | Array]) -> tuple[Array, Array]:
    """`encode`, for arrays of the field's dtype and for files, which are kept as they are. Or `BadImage`."""
    require(field)
    codec, layout = _codec(field), layout_of(field)

    def packed(number: int) -> tuple[Bytes, list[int]]:
        item = items[number]
        try:
            if isinstance(item, np.ndarray):
                if item.dtype != field.numpy:
                    raise BadImage(f"it is {item.dtype}, and the field is {field}")
                sizes, data = _sizes_in(field, item.shape), pixels.encode(codec, item, layout)
            else:
                header = read_header(data := item)  # type: ignore[assignment]
                sizes = _sizes_in(field, shape_in(header, field.dtype, layout))
                pixels.check_decodes(data, header, layout)
        except BadImage as error:
            error.row = number
            raise
        return data, [0, len(data), checksum(data), *sizes]

    size = sum(item.nbytes if isinstance(item, np.ndarray) else len(item) * _USUAL_RATIO for item in items)
    rows = for_each(packed, len(items), size >= _SHARED_FROM * len(items))
    entries = np.array([entry for _, entry in rows], INT64).reshape(len(rows), SIZES + len(field.varying_dims))
    entries[:, START] = entries[:, BYTES].cumsum() - entries[:, BYTES]
    return np.frombuffer(bytearray().join(data for data, _ in rows), np.uint8), entries


def decode(decodings: Sequence[Decoding]) -> None:
    #: For each picture, the rows that have it and where they go.
    pictures: dict[Any, list[tuple[_Row, Array]]] = {}
    size = 0
    for decoding in decodings:
        require(decoding.field)
        for row, target in _placed(decoding):
            alike = pictures.setdefault((row.checksum, len(row.data), row.shape, row.layout, target.dtype), [])
            size += 0 if alike else target.nbytes
            alike.append((row, target))
    jobs = list(pictures.values())

    def fill(number: int) -> None:
        (row, first), *repeats = jobs[number]
        if header := _checked_header(row):
            try:
                pixels.decode(row.data, header, first, row.layout)
            except BadImage as error:
                raise BadRow(row.decoding, row.number, error.problem) from None
        else:
            first[...] = 0
        for row, target in repeats:
            _check_sum(row)
            target[...] = first

    for_each(fill, len(jobs), size >= _SHARED_FROM * len(jobs))


def check(decoding: Decoding) -> None:
    for row in _rows(decoding):
        _checked_header(row)


def _codec(field: Field) -> Codec:
    if field.codec is None:
        raise TypeError(f"{field} has no codec")
    return field.codec


def _shapes(field: Field, sizes: Array) -> list[Shape]:
    shapes = np.tile(np.array([size or 0 for size in field.shape], INT64), (len(sizes), 1))
    shapes[:, field.varying_dims] = sizes
    return list(map(tuple, shapes.tolist()))


def _sizes_in(field: Field, shape: Shape) -> list[int]:
    """Those of the dims that vary, if a row of this shape fits."""
    if len(shape) != len(field.shape) or any(a not in (None, b) for a, b in zip(field.shape, shape, strict=True)):
        raise BadImage(f"it has shape {list(shape)}, and the field is {field}")
    if field.max_shape and any(size > most for size, most in zip(shape, field.max_shape, strict=True)):
        raise BadImage(f"it has shape {list(shape)}, which is past the field's max_shape, {list(field.max_shape)}")
    return [shape[dim] for dim in field.varying_dims]


def _rows(decoding: Decoding) -> Iterator[_Row]:
    field, entries = decoding.field, decoding.entries
    layout, data, start = layout_of(field), bytes_of(decoding.data).data, 0
    columns = entries[:, BYTES].tolist(), entries[:, CHECKSUM].tolist(), _shapes(field, entries[:, SIZES:])
    for number, (size, expected, shape) in enumerate(zip(*columns, strict=True)):
        if not 0 <= size <= len(data) - start or min(shape) < 0:
            raise BadRow(decoding, number, f"its entry claims {size:,} bytes and the shape {list(shape)}")
        yield _Row(decoding, number, layout, data[start : start + size], expected, shape)
        start += size


def _placed(decoding: Decoding) -> Iterator[tuple[_Row, Array]]:
    """Each row, with its part of `out`."""
    out, dtype, stop = bytes_of(decoding.out), decoding.field.numpy, 0
    places = None if decoding.places is None else decoding.places.ravel().tolist()
    for row in _rows(decoding):
        start = stop if places is None else places[row.number]
        stop = start + math.prod(row.shape) * dtype.itemsize
        if start < 0 or stop > len(out) or max(row.shape) >> 31:
            raise BadRow(decoding, row.number, f"its entry claims the shape {list(row.shape)}, which has no room")
        yield row, np.ndarray(row.shape, dtype, out, start)


def _check_sum(row: _Row) -> None:
    if checksum(row.data) != row.checksum:
        raise BadRow(row.decoding, row.number, "its bytes do not match their checksum")


def _checked_header(row: _Row) -> Header | None:
    """None for a row of no bytes."""
    _check_sum(row)
    field = row.decoding.field
    if not row.data:
        if field.varying_dims and all(row.shape):
            raise BadRow(row.decoding, row.number, f"it has no bytes, and its entry claims the shape {list(row.shape)}")
        return None
    try:
        header = read_header(row.data)
        shape = shape_in(header, field.dtype, row.layout)
    except BadImage as error:
        raise BadRow(row.decoding, row.number, error.problem) from None
    if shape != row.shape:
        raise BadRow(row.decoding, row.number, f"its header has the shape {list(shape)}, not {list(row.shape)}")
    return header
