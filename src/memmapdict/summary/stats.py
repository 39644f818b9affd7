"""`stats`: each leaf as columns of numbers, and their figures as plain values."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from memmapdict.batch.blocks import BLOCK_BYTES, BLOCK_ROWS, pieces
from memmapdict.batch.dense_value import DenseValue
from memmapdict.batch.leaves import is_buffer, leaves_of
from memmapdict.batch.ragged import Ragged
from memmapdict.container.episodes import lengths_of
from memmapdict.container.leaf import Leaf
from memmapdict.container.leaf_bytes import nbytes_of
from memmapdict.container.memmapdict import MemmapDict
from memmapdict.disk import scan
from memmapdict.errors import warn
from memmapdict.kernels.types import Array, Shape
from memmapdict.schema import Field, Key
from memmapdict.schema.field import ListField
from memmapdict.schema.keys import KeyLike, as_key, is_key, nest, show
from memmapdict.summary.moments import Moments
from memmapdict.summary.quantiles import Sketch

#: The figures of this many columns still fit in attrs.
_MOST_COLUMNS = 1 << 16
#: Columns and values at a time: as float64 they stay in the processor's cache.
_BAND, _CHUNK = 1 << 8, 1 << 16
#: The values that a level of a leaf's sketches holds in all, and the least and the most for one column.
_LEVEL, _LEAST_CAPACITY, _MOST_CAPACITY = 1 << 22, 1 << 8, 1 << 16


def stats(
    view: MemmapDict,
    keys: KeyLike | Sequence[KeyLike] | None = None,
    *,
    quantiles: Sequence[float] = (0.01, 0.1, 0.5, 0.9, 0.99),
    dim: int | None = -1,
) -> dict[str, Any]:
    """The count, mean, spread, range and quantiles of each leaf, in one pass and in bounded memory.

    Args:
        view: A store, a join, or any view of one. Episodes count as their steps.
        keys: A leaf or a group, or a list of them. By default, every leaf. Text is left out.
        quantiles: Shares from 0 to 1. With up to 64 columns they are exact for 65,536 values in each, and within
            0.04% in rank for a billion. Wider leaves get less. With none, the pass is quicker.
        dim: The row dim whose columns get figures of their own, or None for one figure over all elements. A leaf
            also gets one figure if its rows are scalars, or if this dim varies or is over 65,536 long.

    Returns:
        Nested dicts, as the keys are, that `attrs` can hold. Each leaf has `count`, the number of values in a column,
        and as a number or a list: `mean`, `std`, `min`, `max`, `nan`, `inf`, and `quantiles` by their shares as
        text. NaN and infinity are only counted, and a figure is None if no value is finite. `std` is that of the
        population. Bools count as 0 and 1, and complex numbers as their magnitudes.

    Raises:
        KeyError: A key is not there.
        TypeError: `view` is not a `MemmapDict`, or a key names text.
        ValueError: A quantile is not from 0 to 1.
        IndexError: The rows of a leaf have dims, and `dim` is not one of them.

    Example:
        >>> store = md.save("steps", {"action": [[0.0, 10.0], [2.0, 30.0]], "next": {"reward": [1, 2]}})
        >>> store.attrs["stats"] = found = md.stats(store)
        >>> found["action"]["std"], found["action"]["quantiles"]["0.9"], found["next"]["reward"]["mean"]
        ([1.0, 10.0], [1.8, 28.0], 1.5)
    """
    if not isinstance(view, MemmapDict):
        advice = "md.open(buffer.path)" if is_buffer(view) else "md.open(path)"
        raise TypeError(f"stats takes a MemmapDict, as from {advice}, not {type(view).__name__}")
    shares = _shares(quantiles)
    view = _numbers_of(view, keys)
    fields, leaves = view.schema.fields, leaves_of(view)[0]
    dims = {key: _column_dim(key, field, dim) for key, field in fields.items()}
    with scan.progress("reading", sum(map(nbytes_of, leaves.values()))) as advance:
        return nest(
            (key, summarise(key, field, leaves[key], view.batch_size, advance, dims[key], shares))
            for key, field in fields.items()
        )


def summarise(
    key: Key,
    field: Field,
    leaf: Leaf,
    batch: Shape,
    advance: scan.Advance,
    dim: int | None = None,
    shares: Sequence[float] = (),
) -> dict[str, Any]:
    """The figures of one leaf, by a row dim of fixed size that is counted from the end. Of text, its lengths."""
    width, dtype = 1 if dim is None else field.shape[dim] or 0, _working_dtype(field)
    capacity = min(max(_LEVEL // max(width, 1), _LEAST_CAPACITY), _MOST_CAPACITY)
    bands = {first: _Band(min(width - first, _BAND), dtype, capacity, shares) for first in range(0, width, _BAND)}
    count = 0
    with np.errstate(all="ignore"):
        for block in _blocks(key, field, leaf, batch, dim, advance) if width else ():
            columns = block.reshape(1, -1) if dim is None else np.moveaxis(block, dim, 0).reshape(width, -1)
            count += columns.shape[1]
            for first, band in bands.items():
                band.add(columns[first : first + _BAND])
        parts = [band.figures() for band in bands.values()]

    def joined(name: str) -> Any:
        return parts[0][name][0] if dim is None else [figure for part in parts for figure in part[name]]

    found = {"count": count} | {name: joined(name) for name in ("min", "max", "mean", "std", "nan", "inf")}
    return found | {"quantiles": {name: joined(name) for name in map(repr, shares)}}


class _Band:
    """Some neighbouring columns of a leaf."""

    def __init__(self, width: int, dtype: np.dtype[Any], capacity: int, shares: Sequence[float]) -> None:
        self._dtype, self._shares = dtype, shares
        self._moments, self._sketch = Moments(width, dtype), Sketch(width, dtype, capacity)

    def add(self, columns: Array) -> None:
        step = _CHUNK // len(columns)
        for start in range(0, columns.shape[1], step):
            chunk = columns[:, start : start + step]
            if chunk.dtype.kind == "c":
                chunk = np.where(np.isnan(chunk), np.nan, np.abs(chunk.astype(np.complex128)))
            chunk = np.ascontiguousarray(chunk, self._dtype)
            self._moments.add(chunk)
            if self._shares:
                self._sketch.add(np.where(np.isinf(chunk), np.nan, chunk) if self._moments.inf.any() else chunk)

    def figures(self) -> dict[str, list[Any]]:
        moments = self._moments
        found = {"min": moments.low, "max": moments.high, "mean": moments.mean(), "std": moments.std()}
        for share, values in zip(self._shares, self._sketch.quantiles(self._shares), strict=True):
            found[repr(share)] = {0.0: moments.low, 1.0: moments.high}.get(share, values).astype(np.float64)
        plain = {name: np.where(moments.finite, values.astype(object), None) for name, values in found.items()}  # type: ignore[call-overload]
        return {name: values.tolist() for name, values in (plain | {"nan": moments.nan, "inf": moments.inf}).items()}


def _shares(quantiles: Sequence[float]) -> list[float]:
    shares = list(quantiles) if isinstance(quantiles, Iterable) else None
    if shares is None or not all(isinstance(share, numbers.Real) and 0 <= share <= 1 for share in shares):
        raise ValueError(f"quantiles must be a list of numbers from 0 to 1, such as [0.01, 0.99], not {quantiles!r}")
    return list(dict.fromkeys(map(float, shares)))


def _numbers_of(view: MemmapDict, keys: Any) -> MemmapDict:
    """A view of the chosen leaves, without text. Episodes become their steps, which can be read a few at a time."""
    named = [] if keys is None else [as_key(key) for key in ([keys] if is_key(keys) else keys)]
    view = view if keys is None else view.select(*named)
    text = [key for key, field in view.schema.fields.items() if field.text]
    if refused := [key for key in text if key in named]:
        raise TypeError(f"{show(refused[0])} holds text, and statistics are of numbers. Leave it out of keys.")
    view = view.exclude(*text)
    return view if lengths_of(view) is None else view.flatten(0, len(view.batch_size))


def _column_dim(key: Key, field: Field, dim: int | None) -> int | None:
    """`dim`, counted from the end, or None where the leaf gets one figure."""
    dims = len(field.shape)
    if dim is None or not dims:
        return None
    if not -dims <= dim < dims:
        raise IndexError(f"a row of {show(key)} is {field}, which has no dim {dim}. Choose other leaves with keys=.")
    size = None if isinstance(field, ListField) and dim % dims == 0 else field.shape[dim]
    if size is not None and size > _MOST_COLUMNS:
        warn(
            f"{show(key)} has {size:,} columns, which is over {_MOST_COLUMNS:,}, so its figures are over all of them "
            "together. Pass dim=None to ask for that."
        )
    return None if size is None or size > _MOST_COLUMNS else dim % dims - dims


def _working_dtype(field: Field) -> np.dtype[Any]:
    """One that holds every value exactly, and that NumPy is quick with."""
    if field.text or field.numpy.kind == "c":
        return np.dtype(np.int64 if field.text else np.float64)
    if field.numpy.kind in "iu" or field.dtype == "float64":
        return field.numpy
    return np.dtype(np.uint8 if field.dtype == "bool" else np.float32)


def _blocks(
    key: Key, field: Field, leaf: Leaf, batch: Shape, dim: int | None, advance: scan.Advance
) -> Iterator[Array]:
    """Arrays that hold each element once. Each has the whole of `dim`."""
    if field.varying_dims:
        for rows in leaf._ragged_blocks():
            yield from _arrays_of(rows, dim)
            advance(rows.values.nbytes)
        return
    value = DenseValue(key, field, leaf, batch)
    shape, width = list(value.shape), 1
    if dim is not None:
        width, shape[dim] = shape[dim], 1
    most = min(BLOCK_BYTES // field.numpy.itemsize, BLOCK_ROWS * math.prod(value.row)) // width
    for piece in pieces(tuple(shape), most) if value.nbytes else ():
        if dim is not None and (axis := len(shape) + dim) < len(piece):  # the dims from there on are kept
            later = (slice(at, at + 1) if isinstance(at, int) else at for at in piece[axis + 1 :])
            piece = (*piece[:axis], slice(None), *later)
        yield (block := value.take(piece))
        advance(block.nbytes)


def _arrays_of(rows: Ragged, dim: int | None) -> list[Array]:
    if rows.field.text or dim is None:
        return [rows.sizes if rows.field.text else rows.values]
    tail: Any = rows.field.shape[dim:]
    return rows.rows() if None in tail else [rows.values.reshape(-1, *tail)] if rows.values.size else []
