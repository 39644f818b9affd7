"""Writes: everything is checked before a byte moves, and large ones run in bounded memory."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from memmapdict.batch.blocks import BLOCK_BYTES, BLOCK_ROWS, pieces
from memmapdict.batch.casts import to_numpy
from memmapdict.batch.ragged import Column
from memmapdict.batch.values import Dense, Value, Varied, encode, leading_size, value_for
from memmapdict.container.columns import Columns
from memmapdict.container.exact import SMALL_BYTES, exact_copies
from memmapdict.container.reading import SIZES
from memmapdict.disk import changes, growth
from memmapdict.disk.store import Store
from memmapdict.engine.copier import Copier
from memmapdict.engine.selection import Selection
from memmapdict.engine.source import Table
from memmapdict.errors import SchemaError
from memmapdict.kernels.types import INT64, Array, Shape
from memmapdict.schema import Field, Key, Schema, flatten, is_tree
from memmapdict.schema.keys import show

#: Above this, new rows go to their files by `write`, which is faster than faulting in the pages of a mapping.
_STREAMED_BYTES = 1 << 18


def holds_keys(value: object) -> bool:
    return is_tree(value) or hasattr(value, "_lazy_leaves")


def leaves_of(batch: Any) -> tuple[dict[Key, Any], list[Key]]:
    """The leaves and the empty groups of a dict, a TensorDict or a store, or of any nesting of them."""
    if hasattr(type(batch), "_lazy_leaves"):
        return batch._lazy_leaves()
    if not is_tree(batch):
        raise TypeError(f"a batch is a dict, a TensorDict or a MemmapDict, not {type(batch).__name__}")
    leaves, groups = flatten(batch)
    for key in [key for key, value in leaves.items() if hasattr(type(value), "_lazy_leaves")]:
        inner, empty = leaves.pop(key)._lazy_leaves()
        leaves.update({key + name: leaf for name, leaf in inner.items()})
        groups += [key + name for name in ((), *empty)]
    return leaves, groups


def check_names(columns: Columns, given: Mapping[Key, Any], every: bool) -> None:
    """Raise if a name is not a leaf's; with `every`, also if a leaf is left out."""
    if every and given.keys() == columns.fields.keys():
        return
    for name in given:
        if columns.field(name) is None:
            if columns.is_group(name):
                raise SchemaError(f"{show(name)} is a group, so its value must be a dict or a TensorDict")
            if name[0] == SIZES and columns.field(name[1:]):
                raise KeyError(f"no key {show(name)}. A padded batch cannot be written back: its padding would be too.")
            raise columns.missing(name)
    if every:
        missing = [show(name) for name in columns.fields if name not in given]
        raise SchemaError(f"new rows need every key, and these lack {', '.join(missing[:8])}")


def encode_rows(columns: Columns, given: Mapping[Key, Any], batch: Shape) -> list[Column]:
    """New rows with every key, checked, as the copier takes them."""
    check_names(columns, given, every=True)
    return [encode(name, field, given[name], batch) for name, field in columns.fields.items()]


def count_rows(columns: Columns, given: Mapping[Key, Any], batch_dims: int) -> int:
    """How many new rows these leaves hold."""
    check_names(columns, given, every=True)
    counts = (leading_size(given[name], field, batch_dims) for name, field in columns.fields.items())
    count = next((count for count in counts if count is not None), None)
    if count is None:
        name, field = next(iter(columns.fields.items()), (("",), None))
        raise SchemaError(
            f"no value has a first dim that counts rows: a row of {show(name)} is {field}. One row is added on its "
            "own, not as a batch."
        )
    return count


def overwrite_exactly(columns: Columns, rows: Selection | Array, batch: Any) -> bool:
    """`overwrite`, quickly, if the batch is a small and exact one. If it is not, this does nothing."""
    small = columns.plain and 0 < rows.size * columns.row_bytes <= SMALL_BYTES
    arrays = exact_copies(batch, columns.tree, columns.field_list, rows.shape) if small else None
    if arrays is not None:
        columns.copier.scatter(rows.row_numbers() if isinstance(rows, Selection) else rows.copy(), arrays)
    return arrays is not None


def overwrite(columns: Columns, rows: Selection | Array, given: Mapping[Key, Any]) -> None:
    """Write some leaves in place."""
    names, written = tuple(given), columns.written
    if names != written[0]:
        check_names(columns, given, every=False)
        keys = tuple(columns.prefix + name for name in names)
        fields = [columns.seen.fields[key] for key in keys]
        row_bytes = sum(
            math.inf if field.varying_dims else field.fixed_items * field.numpy.itemsize for field in fields
        )
        columns.written = written = (names, keys, fields, row_bytes)
    _, keys, fields, row_bytes = written
    if rows.size > BLOCK_ROWS or max(rows.size, 1) * row_bytes > BLOCK_BYTES:
        values = [value_for(name, field, given[name], rows.shape) for name, field in zip(given, fields, strict=True)]
        _overwrite_in_blocks(columns, rows if isinstance(rows, Selection) else Selection.of(rows), keys, values)
        return
    arrays: list[Any] = [
        encode(name, field, given[name], rows.shape) for name, field in zip(given, fields, strict=True)
    ]
    # Whatever does not own its memory may be a view of the destination, through any mapping of it.
    arrays = [array if array.base is None else array.copy() for array in arrays]
    columns.copier_of(keys).scatter(rows.row_numbers() if isinstance(rows, Selection) else rows.copy(), arrays)


def prepare(columns: Columns, rows: Selection, keys: tuple[Key, ...]) -> list[str]:
    """Raise unless these rows can be overwritten, and return the paths of their stores."""
    copier = columns.copier_of(keys)
    tables = (
        table for piece in pieces(rows.shape, BLOCK_ROWS) for table in copier.prepare(rows.view(piece).row_numbers())
    )
    return list(dict.fromkeys(table.path for table in tables))


def _overwrite_in_blocks(columns: Columns, rows: Selection, keys: tuple[Key, ...], values: list[Value]) -> None:
    stores = prepare(columns, rows, keys)
    if not stores:
        return
    varied = {key: value.whole(stores[0]) for key, value in zip(keys, values, strict=True) if isinstance(value, Varied)}
    dense = {key: value for key, value in zip(keys, values, strict=True) if isinstance(value, Dense)}
    size = sum(value.nbytes for value in dense.values())
    size += sum(part.values.nbytes * (1 if len(part) == rows.size else rows.size) for part in varied.values())
    if rows.size <= BLOCK_ROWS and size <= BLOCK_BYTES:
        columns.copier_of(keys).scatter(
            rows.row_numbers(), [varied[key] if key in varied else dense[key].whole() for key in keys]
        )
        return
    for key, value in list(dense.items()):
        if value.is_at(columns.source, key, rows, _window(columns, key, rows)[1]):
            del dense[key]
        else:
            value.settle(stores)
    flat = rows.flatten(0, len(rows.shape))
    for step in (Copier.prepare, Copier.scatter):  # every row is checked against its store's `max_shape` first
        for key, ragged in varied.items():
            for span, part in ragged.blocks(rows.size, BLOCK_ROWS, BLOCK_BYTES):
                step(columns.copier_of_leaf(key), flat.view(span).row_numbers(), [part])
    for key, value in dense.items():
        table, window = _window(columns, key, rows)
        if table is not None and window is not None:
            for piece in value.pieces():
                window[piece] = value.take(piece)
            table.before_write()
            continue
        for piece in pieces(rows.shape, min(BLOCK_BYTES * rows.size // max(value.nbytes, 1), BLOCK_ROWS)):
            columns.copier_of_leaf(key).scatter(rows.view(piece).row_numbers(), [value.take(piece)])


def _window(columns: Columns, key: Key, rows: Selection) -> tuple[Table | None, Array | None]:
    """These rows of a dense leaf as one array on its file, and the table that it is in, if they can be."""
    found = columns.copier_of_leaf(key).locate(rows)
    return (found[0], found[2].window(found[0].array(found[1]))) if found else (None, None)


def append(columns: Columns, store: Store, batch: Any, many: bool) -> None:
    """Add one row, or a batch of them, to the end of a store."""
    if store.inner is None or store.capacity is not None:
        cause = "has no batch dim" if store.inner is None else "is a ring buffer; add to it through its buffer class"
        raise TypeError(f"{store.path} cannot grow: it {cause}")
    given = leaves_of(batch)[0]
    count = count_rows(columns, given, 1 + len(store.inner)) if many else 1
    shape = (count, *store.inner) if many else store.inner
    per_row = math.prod(store.inner)
    if count * per_row * columns.row_bytes > _STREAMED_BYTES or (count > 1024 and not columns.plain):
        check_names(columns, given, every=True)
        values = {name: value_for(name, field, given[name], shape) for name, field in columns.fields.items()}

        def write(first: int) -> None:
            for key, value in values.items():
                store.files[key].write(store.path, first, value.stream())
    else:
        arrays = encode_rows(columns, given, shape)

        def write(first: int) -> None:
            places = np.arange(first * per_row, (first + count) * per_row, dtype=INT64)
            if store.sparse:
                columns.copier.reserve(places)
            columns.copier.scatter_places(places, arrays)

    growth.append(store, count, write)


def add_leaves(store: Store, given: Mapping[Key, Any], groups: list[Key]) -> None:
    """Add leaves, each with a value for every row or a scalar, and empty groups."""
    batch = store.rows.shape
    fields = {}
    for key, value in given.items():
        if isinstance(value, str | bytes | int | float | complex) or getattr(value, "ndim", None) == 0:
            fields[key] = Schema.infer({key: value}, 0).fields[key]
            continue
        if not hasattr(value, "dtype") and hasattr(value, "__array__"):
            value = to_numpy(value, key)
        schema = Schema.infer({key: value}, len(batch))
        if (schema.batch_size or ()) != batch:
            raise SchemaError(
                f"{show(key)}: a new leaf must start with the store's batch size, {list(batch)}, and this starts with "
                f"{list(schema.batch_size or ())}"
            )
        fields[key] = schema.fields[key]
    contents = {key: value_for(key, field, given[key], batch).stream() for key, field in fields.items()}
    changes.add_leaves(store, fields, dict.fromkeys(groups), contents)


def zero(field: Field) -> Any:
    """The row that a new store has."""
    if field.text:
        return "" if field.dtype == "str" else b""
    return np.zeros([size or 0 for size in field.shape] if field.varying_dims else (), field.numpy)
