"""What leaves and batches look like to a user of NumPy."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from memmapdict import kernels
from memmapdict.batch import json_rows
from memmapdict.batch.ragged import Column, Ragged
from memmapdict.errors import FormatError
from memmapdict.kernels.interface import Tree
from memmapdict.kernels.types import Shape
from memmapdict.schema import Field, Key
from memmapdict.schema.keys import nest


def tree_of(names: Iterable[Key], groups: Iterable[Key] = ()) -> Tree:
    return nest(((name, position) for position, name in enumerate(names)), groups)


class NumpyBackend:
    """Batches are nested dicts of arrays, with lists for variable leaves. The torch backend is a variation of this."""

    #: Whether the kernels may make its leaves as tensors.
    tensors = False

    def dtype(self, field: Field) -> Any:
        return {"str": str, "bytes": bytes, "json": object}.get(field.dtype, field.numpy)

    def column(self, column: Column, shape: Shape) -> Any:
        """A leaf of a batch of this shape."""
        return in_lists(items_of(column), shape) if type(column) is Ragged else column

    def batch(self, tree: Tree, columns: Sequence[Column], shape: Shape) -> Any:
        return kernels.nest(tree, columns, np.ndarray, self.column, None, shape)

    def assemble(self, tree: Tree, leaves: Sequence[Any], shape: Shape) -> Any:
        """A batch of leaves that are as the user is to have them."""
        return kernels.nest(tree, leaves, None, None, None, shape)

    def to_device(self, batch: Any, device: Any, move: Callable[[Any], Any] | None = None) -> Any:
        if str(device) != "cpu":
            raise ValueError(f'the NumPy backend has no device {device!r}. Use backend="torch".')
        return batch


def items_of(rows: Ragged) -> list[Any]:
    """The rows of the batch as arrays, str, bytes or JSON values, or as lists of those."""
    if rows.lists is not None:
        return rows.listed(items_of(rows.in_lists(None)))
    if not rows.field.text:
        return rows.rows()
    dtype, data, offsets = rows.field.dtype, rows.values.tobytes(), rows.layout.offsets.tolist()
    # The offsets of ASCII's bytes are those of its characters, so it is decoded in one piece.
    whole = data.decode() if dtype != "bytes" and data.isascii() else data
    items: list[Any] = [whole[start:stop] for start, stop in itertools.pairwise(offsets)]
    if dtype == "bytes" or (dtype == "str" and whole is not data):
        return items
    found: list[Any] = []
    try:
        found.extend(map(json_rows.load if dtype == "json" else bytes.decode, items))
    except json_rows.DAMAGE:
        bad = data[offsets[len(found)] : offsets[len(found) + 1]]
        place = (rows.origin and rows.origin(bad)) or f"a {dtype} leaf"
        raise FormatError(f"{place} is damaged: {bad!r:.60} is not {'JSON' if dtype == 'json' else 'UTF-8'}") from None
    return found


def in_lists(items: list[Any], shape: Shape) -> Any:
    """Flat items as one level of list for each dim."""
    if len(shape) <= 1:
        return items if shape else items[0]
    step = math.prod(shape[1:])
    return [in_lists(items[row * step : (row + 1) * step], shape[1:]) for row in range(shape[0])]
