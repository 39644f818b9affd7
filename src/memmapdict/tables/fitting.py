"""The rows of a table's leaf as those of another field, which a user's schema gives."""

from __future__ import annotations

import numpy as np

from memmapdict.batch.casts import cast
from memmapdict.batch.encoded import Encoded
from memmapdict.batch.ragged import Column, Ragged
from memmapdict.compression import images, pixels
from memmapdict.compression.image_headers import layout_of, read_header, shape_in
from memmapdict.compression.parallel import for_each
from memmapdict.errors import SchemaError
from memmapdict.kernels.types import INT64, Array
from memmapdict.schema import Field, Key
from memmapdict.schema.keys import show

#: Threads pay from this many bytes in the average file.
_SHARED_FROM = 1 << 11


def fitted(key: Key, rows: Ragged, own: Field, field: Field) -> Column:
    """`rows` are those of a `ColumnLeaf` whose field is `own`. Raises `SchemaError`, which names no row."""
    if own.codec and field._has_image_codec:
        return Encoded.of(field, *images.pack(field, [row.data if row.size else _blank(field) for row in rows.rows()]))
    if own.codec:
        rows = decoded(own, rows)
    if own.text or field.text or len(own.shape) != len(field.shape):
        fits, sizes = own.text and own.dtype == field.dtype, rows.sizes
    else:
        shapes = np.tile(np.array([size or 0 for size in own.shape], INT64), (len(rows), 1))
        shapes[:, own.varying_dims] = rows.sizes
        # A row that is an empty list says nothing of the dims inside it.
        known = shapes[shapes[:, 0] > 0] if field.shape[:1] == (None,) else shapes
        fits = all(size is None or (known[:, dim] == size).all() for dim, size in enumerate(field.shape))
        sizes = shapes[:, field.varying_dims]
    if not fits:
        raise SchemaError(f"{show(key)} is {field}, and the column is {own}")
    values = rows.values if rows.values.dtype == field.numpy else cast(rows.values, field.numpy, key)
    if not field.varying_dims:
        return values.reshape(len(rows), *(size or 0 for size in field.shape))
    rows = Ragged(field, values, sizes)
    rows.check_fits(field, key)
    return rows


def decoded(field: Field, files: Ragged) -> Ragged:
    """The pictures in the files of a leaf with an image codec. Raises `BadImage`."""
    layout, rows = layout_of(field), files.rows()

    def picture(number: int) -> Array:
        if not (data := rows[number].data):
            return _blank(field)
        row = np.empty(shape_in(header := read_header(data), field.dtype, layout), field.numpy)
        pixels.decode(data, header, row, layout)
        return row

    pixels.require("png")
    pictures = for_each(picture, len(rows), len(files.values) >= _SHARED_FROM * len(rows))
    sizes = np.array([row.shape for row in pictures], INT64)[:, field.varying_dims]
    return Ragged(field, np.concatenate([row.ravel() for row in pictures]), sizes)


def _blank(field: Field) -> Array:
    return np.zeros([size or 0 for size in field.shape], field.numpy)
