"""The notes that `save` writes, and the leaves that it makes of data that is more than a dict of them."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from memmapdict.batch.casts import is_tensor
from memmapdict.batch.leaves import holds_keys, leaves_of, with_dtype
from memmapdict.batch.values import value_for
from memmapdict.container.checkpoint import values
from memmapdict.container.checkpoint.kinds import SEQUENCES, TENSOR, are_numbers, is_plain, kind_of, levels_of
from memmapdict.container.checkpoint.ties import LONG_LIST
from memmapdict.container.checkpoint.values import AT, NotPlain
from memmapdict.errors import BatchDimsError, RoundingError, SchemaError, inside, warn
from memmapdict.schema import Field, Key, Schema
from memmapdict.schema.infer import describe
from memmapdict.schema.keys import as_key, is_key, show
from memmapdict.schema.limits import MAX_DEPTH
from memmapdict.schema.structure import Notes

#: The notes of a leaf; and of a store whose data was no dict, and lies under the key `data`.
LEAF, LONE = "leaf", "lone"
#: Text that is longer is data, as an array is.
_LONG_TEXT = 4096
#: Columns that all have so many rows are taken for a table, whatever is wrong with them.
_TABLE_ROWS = 10


def leaf_notes(leaves: Mapping[Key, Any], schema: Schema) -> Notes:
    """The kind of each value that is not what its leaf gives anyway."""
    notes = {}
    for key, value in leaves.items():
        if kind_of(value) != TENSOR:
            levels = levels_of(value, schema.fields[key].dtype == "json")
            if not (schema.fields[key].text and is_plain(levels)):
                notes[key] = [LEAF, *levels]
    return notes


def as_array(value: Any, field: Field, note: list[Any] | None) -> Any:
    """Lists whose note shows only Python's numbers need no second look at each item, which pays for the first."""
    if note and not field.text and are_numbers(note[1:]):
        with contextlib.suppress(OverflowError, ValueError):  # a big int, or more dims that vary
            if not field.varying_dims:
                return np.array(value, field.numpy)
            if field.shape == (None,):
                return [np.array(row, field.numpy) for row in value]
    return value


def group_notes(data: Any, schema: Schema, has_empty: bool) -> Notes:
    """For data whose every item is a leaf or a group: the dicts that the keys alone would not give back.

    A schema puts empty groups last, so with `has_empty` the order of each dict is noted.
    """
    notes: Notes = {} if holds_keys(data) else {(): [LONE, [AT, "data"]]}

    def visit(key: Key, node: Any) -> None:
        if not isinstance(node, dict) or (key and key not in schema.groups):
            return
        if has_empty or kind_of(node) != "dict" or tuple in set(map(type, node)):
            pairs = [(values.encode(name), [AT, *as_key(name)]) for name in node]
            notes[key] = _mapping(key, node, pairs)
        for name, item in node.items():
            if isinstance(item, dict):
                visit(key + as_key(name), item)

    visit((), data)
    return notes


def _mapping(key: Key, node: Any, pairs: list[tuple[Any, Any]]) -> list[Any]:
    try:
        return values.mapping(node, pairs)
    except NotPlain:
        warn(f"the _metadata of {show(key) if key else 'the dict'} is more than plain values, so it is not saved")
        return values.mapping({}, pairs)


def split(data: Any) -> tuple[dict[str, Any], Notes]:
    """Any nesting as a dict of leaves with no batch dim, and the notes of its groups, which hold all the rest."""
    notes: Notes = {}
    if _is_dict(data):
        return _group((), data, notes), notes
    tree: dict[str, Any] = {}
    notes[()] = [LONE, _item(("data",), data, tree, notes)]
    return tree, notes


def _is_dict(value: Any) -> bool:
    return isinstance(value, Mapping) and not hasattr(value, "batch_size")  # as a TensorDict has


def _group(key: Key, node: Any, notes: Notes) -> dict[str, Any]:
    if len(key) >= MAX_DEPTH:
        raise SchemaError(f"{show(key[:1])} contains itself, or is nested past the limit of {MAX_DEPTH} levels")
    tree: dict[str, Any] = {}
    if not _is_dict(node):
        notes[key] = [kind_of(node), *(_item((*key, str(at)), item, tree, notes) for at, item in enumerate(node))]
        return tree
    taken, pairs = {name for name in node if isinstance(name, str)}, []
    for name, item in node.items():
        try:
            encoded = values.encode(name)
        except NotPlain:
            problem = f"a {type(name).__name__} cannot be a key"
            raise SchemaError(
                problem, place=f"key {show(key)}" * bool(key), advice="Use text, numbers or tuples."
            ) from None
        label = str.__str__(name) if isinstance(name, str) else str(name)
        while not isinstance(name, str) and label in taken:
            label += "'"
        taken.add(label)
        pairs.append((encoded, _item((*key, label), item, tree, notes)))
    notes[key] = _mapping(key, node, pairs)
    return tree


def _item(key: Key, value: Any, tree: dict[str, Any], notes: Notes) -> Any:
    """What stands for a value in its group's note. If it is a leaf or a group, it goes into that group's `tree`."""
    value = list(value.unbind()) if is_tensor(value) and value.is_nested else value
    nests = _is_dict(value) or kind_of(value) in SEQUENCES
    if _is_leaf(key, value) and not (nests and _has_arrays(value)):
        tree[key[-1]] = value
        return [AT, key[-1]]
    with contextlib.suppress(NotPlain):
        return values.encode(value, _check_small)
    if not nests and not holds_keys(value):
        try:
            describe(with_dtype(key, value), 0)
        except SchemaError as error:
            raise error if error.place else inside(f"key {show(key)}", error) from None
    tree[key[-1]] = _group(key, value, notes) if nests else value
    return [AT, key[-1]]


def _is_leaf(key: Key, value: Any) -> bool:
    """Whether Python's own numbers, text or lists make one array, or one text."""
    if kind_of(value) not in (*SEQUENCES, "bool", "int", "float", "complex", "plain", "bytearray", "range", "scalar"):
        return False
    try:
        field = describe(value, 0)[0]
        if None in field.shape:
            return False
        value_for(key, field, value, ()).check()
    except SchemaError:
        return False
    return True


def _has_arrays(items: Any) -> bool:
    """Whether a short list that makes one array has arrays in it, which stacking would copy."""
    return len(items) <= LONG_LIST and any(
        _has_arrays(item) if kind_of(item) in SEQUENCES else is_tensor(item) or isinstance(item, np.ndarray)
        for item in items
    )


def _check_small(value: Any) -> None:
    most = _LONG_TEXT if isinstance(value, str | bytes | bytearray) else LONG_LIST
    if isinstance(value, str | bytes | bytearray | list | tuple) and len(value) > most and _is_leaf(("",), value):
        raise NotPlain


def is_faulty_table(data: Any, error: SchemaError) -> bool:
    """Whether data that makes no store with rows was surely meant to, so that the error is its maker's to see."""
    try:
        columns = list(leaves_of(data)[0].values()) if holds_keys(data) else []
    except SchemaError:
        return False
    sizes = [len(item) if isinstance(item, list | tuple) else (*getattr(item, "shape", ()), 0)[0] for item in columns]
    if not min(sizes, default=0) or _has_module(data):
        return False
    if min(sizes) >= _TABLE_ROWS or isinstance(error, RoundingError):
        return True
    try:
        return isinstance(error, BatchDimsError) and all(describe(item, 1) for item in columns)
    except SchemaError:
        return False


def _has_module(node: Any) -> bool:
    return isinstance(node, dict) and (hasattr(node, "_metadata") or any(map(_has_module, node.values())))


def holds_values(note: list[Any]) -> bool:
    """Whether a note has data that no leaf has, or keys that the leaves' are not."""
    if note[0] == LEAF or note[0] in SEQUENCES:
        return note[0] != LEAF
    parts = note[1:] if note[0] != "state_dict" else note[2:]
    names, items = ([], parts) if note[0] == LONE else (parts[::2], parts[1::2])
    return not all(isinstance(item, list) and item[:1] == [AT] for item in items) or not all(
        is_key(values.decode(name)) for name in names
    )
