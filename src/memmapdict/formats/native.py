"""A store, or any view or join of stores, as the source of a copy."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from memmapdict.batch.blocks import BLOCK_BYTES
from memmapdict.container.leaf import Leaf
from memmapdict.container.leaf_bytes import nbytes_of
from memmapdict.container.memmapdict import MemmapDict
from memmapdict.container.view import tables_of
from memmapdict.formats.blobs import Scratch
from memmapdict.formats.entries import Box, Contents, Dense, Refused, Varying, order_of
from memmapdict.formats.table import ForeignTable
from memmapdict.kernels.types import Array, Shape
from memmapdict.schema import Key
from memmapdict.schema.codec import RAW
from memmapdict.schema.field import LISTS_ADVICE, LISTS_PROBLEM, ListField


def contents_of(store: MemmapDict, choosing: bool = False) -> Contents:
    """`choosing` says that only some keys will be taken."""
    schema, batch = store.schema, tuple(store.batch_size)
    contents = Contents(str(store.path or "the joined stores"), {}, dict(schema.groups), schema.attrs, batch)
    contents.fields = dict(schema.fields)
    for key, leaf in store._lazy_leaves()[0].items():
        if isinstance(field := schema.fields[key], ListField):
            contents.entries[key] = Refused(LISTS_PROBLEM, LISTS_ADVICE)
        else:
            entry = _varying(leaf, batch) if field.varying_dims else _dense(leaf, batch)
            if leaf._coded and field.codec != RAW:
                entry = replace(entry, codec=field.codec, files=_files(store, key))
            contents.entries[key] = entry
    tables = tables_of(store) if choosing else []
    if tables and isinstance(table := tables[0], ForeignTable) and ascii(table.schema.attrs) == ascii(schema.attrs):
        # A file's plain values have keys, to be chosen like the others; and fewer arrays may agree on their rows.
        contents.attrs = dict(table.own_attrs)
        for key, plain in table.plain.items():
            contents.entries.setdefault(key, plain._replace(shared=plain.shared or bool(batch)))
        if not batch and not table.rows.shape:
            contents.batch_size = table.own_batch_size
    return contents


def _files(store: MemmapDict, key: Key) -> Varying | None:
    """A join has them too if its members differ in their image codecs, though its field then has none."""
    try:
        files = (store if store.batch_size else store[None]).encoded(key)
    except TypeError:
        return None
    return _varying(files, tuple(store.batch_size))


def _varying(leaf: Leaf, batch: Shape) -> Varying:
    field = replace(leaf._field, codec=None)
    return Varying(batch, field, lambda _: leaf._ragged_blocks() if math.prod(batch) else iter(()), nbytes_of(leaf))


def _dense(leaf: Leaf, batch: Shape) -> Dense:
    field, dims = leaf._field, len(batch)
    row = tuple(size or 0 for size in field.shape)
    # A compressed row is decoded whole, however little of it is asked for.
    small = field.fixed_items * field.numpy.itemsize <= BLOCK_BYTES or leaf._coded
    window = leaf._window()
    order = None if window is None else order_of(window.strides)

    def read(box: Box, _: Scratch) -> Array:
        if order is not None and (whole := leaf._window()) is not None:
            return whole[*box, ...]
        if small:
            return leaf._read(box[:dims])
        block = np.empty([part.stop - part.start for part in box], field.numpy)
        for index in np.ndindex(*block.shape[:dims]):
            block[index] = leaf._read((*(part.start + at for part, at in zip(box, index, strict=False)), *box[dims:]))
        return block

    # Rows that do not lie in one array are gathered whole.
    return Dense(batch + row, field.dtype, read, order or (), (1,) * dims + row if order is None and small else ())
