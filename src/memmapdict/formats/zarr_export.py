"""A store as a Zarr 3 folder. Zarr has no rows of varying size, so such a leaf is a group of three arrays."""

from __future__ import annotations

import json
import math
import os
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from memmapdict.batch.blocks import BLOCK_ROWS
from memmapdict.batch.numpy_backend import items_of
from memmapdict.batch.ragged import Ragged
from memmapdict.errors import SchemaError
from memmapdict.formats import notes, zarr_times
from memmapdict.formats.arrangement import Arrangement
from memmapdict.formats.blobs import Scratch
from memmapdict.formats.derived_entries import json_as_text, packed
from memmapdict.formats.entries import Contents, Dense, Varying
from memmapdict.formats.entry_copier import EntryCopier, tile_for
from memmapdict.formats.stand_ins import restored, schema_to_note
from memmapdict.formats.zarr_tree import MARKS
from memmapdict.kernels.types import INT64, Array, Shape
from memmapdict.schema import Field, Key, dump_schema, parse_schema
from memmapdict.schema.dtypes import EXTENDED
from memmapdict.schema.meaning import IS_NULL, attr_name, meaning_of
from memmapdict.tables.nulls import are_blank, warn_of_overwritten

#: The elements of all rows end to end; where each row starts in those, and where the last ends; each row's shape.
PARTS = VALUES, OFFSETS, SHAPES = "values", "offsets", "shapes"
_CHUNK_BYTES = 1 << 20


def check(arranged: Arrangement) -> dict[Key, str]:
    """The keys that this format cannot hold, and why."""
    keys = (*arranged.schema.fields, *arranged.schema.groups)
    return {key: "has a name that is no name in Zarr" for key in keys if not _is_name(key[-1])}


def _is_name(name: str) -> bool:
    is_taken = name in (*MARKS, ".zattrs") or not name.strip(".")
    return not (is_taken or {*name} & {*"/\\\0"} or len(os.fsencode(name)) > 255)


def write_into(root: Any, arranged: Arrangement, copier: EntryCopier) -> None:
    """`root` is a new group."""
    schema, noted = arranged.schema, schema_to_note(arranged)
    attrs = schema.attrs
    nodes: dict[Key, Any] = {(): root}
    with warnings.catch_warnings():  # that Zarr 3's specification has no bytes yet, though zarr has
        warnings.filterwarnings("ignore", "The data type .* does not have a Zarr V3 specification")
        for key in (*schema.groups, *schema.fields):
            for depth in range(1, len(key) + (key in schema.groups)):
                if key[:depth] not in nodes:
                    nodes[key[:depth]] = nodes[key[: depth - 1]].create_group(key[depth - 1])
            if key in schema.fields:
                nodes[key] = _write_leaf(nodes[key[:-1]], key, arranged, copier)
        for key, node in nodes.items():
            if key and (own := attrs.get(attr_name(key))) and isinstance(own, dict) and _is_json(own):
                node.update_attributes(attrs.pop(attr_name(key)))
    own = {name: attrs.pop(name) for name, value in list(attrs.items()) if name != notes.NAME and _is_json(value)}
    root.update_attributes({**own, notes.NAME: dump_schema(noted._with(noted.batch_size, attrs))})


def _is_json(value: Any) -> bool:
    try:
        return bool(json.dumps(value, allow_nan=False))
    except ValueError:
        return False


def _write_leaf(group: Any, key: Key, arranged: Arrangement, copier: EntryCopier) -> Any:
    leaf, field = arranged.leaves[key], arranged.schema.fields[key]
    if leaf.files:
        return _write_texts(group, key[-1], leaf.files, copier)
    if isinstance(leaf, Varying):
        return (_write_texts if field.text else _write_varying)(group, key[-1], leaf, copier)
    times = zarr_times.dtype_for(field, meaning_of(arranged.schema.attrs, key))
    array = _new_array(group, key[-1], leaf.shape, times or _dtype_of(field))
    mask = arranged.leaves.get((IS_NULL, *key))
    unit, is_overwritten = tuple(map(max, array.chunks, leaf.unit or array.chunks)), False
    for box, block in copier.tiles(replace(leaf, unit=unit)):
        if times and isinstance(mask, Dense) and mask.dtype == "bool" and mask.shape == leaf.shape[: len(mask.shape)]:
            block = block.astype(INT64)
            marked, blank = mask.read(box[: len(mask.shape)], copier.scratch), are_blank(block, 0, len(mask.shape))
            block[marked & blank] = zarr_times.NOT_A_TIME
            is_overwritten |= bool((marked & ~blank).any())
        array[box or ...] = block.astype(array.dtype, copy=False)
    warn_of_overwritten([key] * is_overwritten)
    return array


def _dtype_of(field: Field) -> Any:
    return "float32" if field.dtype in EXTENDED else field.dtype


def _new_array(group: Any, name: str, shape: Shape, dtype: Any, item_bytes: int = 0) -> Any:
    """Even a chunk of zeros is written, so that an absent one is a lost one."""
    most = _CHUNK_BYTES // (item_bytes or np.dtype(dtype).itemsize)
    chunks = tile_for(tuple(size or 1 for size in shape), (), (), most)
    return group.create_array(name, shape=shape, dtype=dtype, chunks=chunks, config={"write_empty_chunks": True})


def _write_texts(group: Any, name: str, leaf: Varying, copier: EntryCopier) -> Any:
    dtype, count = "variable_length_bytes" if leaf.field.dtype == "bytes" else "string", math.prod(leaf.lead)
    array = _new_array(group, name, leaf.lead, dtype, 16 + leaf.nbytes // (count or 1))
    done = 0
    for block in copier.blocks(json_as_text(leaf)):
        items = np.array(items_of(block), object)
        for box, part in _placed(leaf.lead, done, items):
            array[box or ...] = part
        done += len(items)
    return array


def _placed(shape: Shape, first: int, items: Array) -> Iterator[tuple[tuple[slice, ...], Array]]:
    """The fewest boxes that hold a run of items in C order, each with its items."""
    while len(items):
        corner = list(map(int, np.unravel_index(first, shape))) if shape else []
        sizes, inner = [1] * len(shape), 1
        for dim in reversed(range(len(shape))):
            sizes[dim] = min(shape[dim] - corner[dim], len(items) // inner)
            inner *= sizes[dim]
            if sizes[dim] < shape[dim]:
                break
        yield tuple(slice(at, at + size) for at, size in zip(corner, sizes, strict=True)), items[:inner].reshape(sizes)
        first, items = first + inner, items[inner:]


def _write_varying(parent: Any, name: str, leaf: Varying, copier: EntryCopier) -> Any:
    field, count, group = leaf.field, math.prod(leaf.lead), parent.create_group(name)
    values = _new_array(group, VALUES, (max(leaf.nbytes // field.numpy.itemsize, 1),), _dtype_of(field))
    offsets = _new_array(group, OFFSETS, (count + 1,), "int64")
    shapes = _new_array(group, SHAPES, (count, len(field.shape)), "int64")
    offsets[0] = done = size = 0
    for block in copier.blocks(leaf):
        full = np.tile(np.array([one or 0 for one in field.shape], INT64), (len(block), 1))
        full[:, list(field.varying_dims)] = block.sizes
        shapes[done : done + len(block)] = full
        offsets[done + 1 : done + 1 + len(block)] = size + block.counts().cumsum()
        done, size = done + len(block), size + len(block.values)
        if size > values.shape[0]:  # its size was a guess
            values.resize((size,))
        values[size - len(block.values) : size] = block.values.astype(values.dtype, copy=False)
    values.resize((size,))
    return group


def restore(contents: Contents) -> None:
    """Undo all of this as far as the note in the attrs is still true."""
    note = contents.attrs.pop(notes.NAME, None)
    try:
        schema, _ = parse_schema(note.encode(), contents.path)
    except (AttributeError, SchemaError):
        contents.attrs.update({} if note is None else {notes.NAME: note})
        return
    for key, field in schema.fields.items():
        parts = [contents.entries.get((*key, name)) for name in PARTS]
        if field.varying_dims and (entry := _varying(parts, field, schema.batch_size or ())):
            for name in PARTS:
                del contents.entries[*key, name]
            del contents.groups[key]
            contents.entries[key] = entry
        if key in contents.entries:
            contents.entries[key] = restored(contents.path, key, contents.entries[key], field)
    notes.apply_note(contents, note)


def _varying(parts: list[Any], field: Field, batch: Shape) -> Varying | None:
    if not all(isinstance(part, Dense) for part in parts):
        return None
    (values, offsets, shapes), count = parts, math.prod(batch)
    if (len(values.shape), offsets.shape, shapes.shape) != (1, (count + 1,), (count, len(field.shape))):
        return None
    own = Field(values.dtype, field.shape)

    def blocks(scratch: Scratch) -> Iterator[Ragged]:
        for start in range(0, count, BLOCK_ROWS):
            stop = min(start + BLOCK_ROWS, count)
            full = shapes.read((slice(start, stop), slice(0, len(own.shape))), scratch)
            rows = packed(values, offsets.read((slice(start, stop),), scratch), full, own.varying_dims)
            if rows.field != own:
                raise ValueError(f"rows of {rows.field} were exported as {own}")
            yield from rows.blocks(scratch)

    return Varying(batch, own, blocks, values.nbytes)
