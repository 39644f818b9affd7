"""Fields that were inferred from the first rows, and turn out too narrow for later ones."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from memmapdict.batch.ragged import Column
from memmapdict.batch.values import value_for
from memmapdict.container.view import View
from memmapdict.errors import SchemaError
from memmapdict.schema import Field, Key
from memmapdict.schema.dtypes import PLAIN
from memmapdict.schema.keys import show


def wider_field(key: Key, known: Field, own: Field) -> Field:
    """What holds the rows of both fields, with the codec of `own`. Rows with no elements say nothing of a dtype."""
    if own.dtype == "json" and known.dtype != "bytes":
        return own
    if known.shape == (0,) and own.shape:
        return own if own.shape[0] == 0 else replace(own, shape=(None, *own.shape[1:]))
    if len(known.shape) == len(own.shape):
        shape = known._shared_shape(own)
        if known.dtype == own.dtype or 0 in own.shape:
            return replace(own, dtype=known.dtype, shape=shape)
        if known.dtype in PLAIN and own.dtype in PLAIN:
            dtype = own.dtype if 0 in known.shape else np.promote_types(known.numpy, own.numpy).name
            return replace(own, dtype=dtype, shape=shape)
    problem = f"{show(key)} is {own}, and in the rows before it is {known}"
    raise SchemaError(problem, advice="Make them alike, or pass a schema that holds both.")


def rows_as(store: View, key: Key, field: Field) -> Iterator[Column]:
    """The rows of a leaf as those of a wider field, in bounded memory. An image keeps its file."""
    if field._has_image_codec and store.schema.fields[key]._has_image_codec:
        yield from value_for(key, field, store.encoded(key), store.batch_size).stream()
        return
    for block in store.select(key).blocks():
        rows = block[key].tolist() if block.schema.fields[key].shape == (0,) else block[key]  # `[]` fits any dims
        yield from value_for(key, field, rows, block.batch_size).stream()
