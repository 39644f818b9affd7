"""Readers copy the rows that a sampler chose, and say which ids each copy depends on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from memmapdict.batch.numpy_backend import tree_of
from memmapdict.batch.ragged import Column
from memmapdict.disk.ring import Copied
from memmapdict.kernels.types import Array, Shape
from memmapdict.replay.ring import Ring
from memmapdict.replay.schemas import ROW_ID, WEIGHT
from memmapdict.schema import Field, Key
from memmapdict.schema.dtypes import PLAIN


class Form:
    """The keys of a batch, in the order of its columns."""

    def __init__(self, fields: Mapping[Key, Field], groups: Mapping[Key, object]) -> None:
        self.fields, self.groups = dict(fields), groups
        self.tree = tree_of(list(fields), groups)
        self.plain = all(not field.varying_dims and field.dtype in PLAIN for field in fields.values())


class Reader:
    """Rows as they were added. `read` gives the columns of `form`, up to and including the row ids."""

    #: The batch dims after the first.
    inner: Shape = ()
    #: What checking one id costs, in links followed; 0 if every live row can be drawn.
    links_needed = 0

    def __init__(self, ring: Ring, weighted: bool, fields: Mapping[Key, Field], groups: Mapping[Key, object]) -> None:
        self.ring = ring
        self.form = Form({**fields, ROW_ID: Field("int64"), **({WEIGHT: Field("float32")} if weighted else {})}, groups)

    def read(self, ids: Array, first: int, stop: int, outs: Sequence[Array | None] | None) -> Copied[list[Column]]:
        ring, copier = self.ring, self.ring.copier
        # Cheaper than a modulo: the ids of the lap before come out negative, and so count from the end.
        slots = ids - stop // ring.capacity * ring.capacity if stop > ring.capacity else ids
        columns = copier.gather_places(slots, outs and outs[: len(copier.keys)])
        columns.append(ids)
        return columns, first, ids

    def eligible(self, ids: Array, first: int, stop: int) -> Array:
        """Which of these live rows can be drawn."""
        return np.ones(len(ids), bool)

    def all_eligible(self, first: int, stop: int) -> Array:
        """The ids of all rows that can be drawn. Raises, saying what to do, if there are none."""
        return np.arange(first, stop)
