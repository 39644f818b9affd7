"""The fields and groups of a schema, in order and checked. Many schemas can share one layout."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

from memmapdict.errors import SchemaError
from memmapdict.schema.field import Field
from memmapdict.schema.keys import Key, show
from memmapdict.schema.limits import MAX_BYTES, MAX_DEPTH, MAX_DIMS, MAX_FIELDS, MAX_NAME
from memmapdict.schema.nodes import brief, fault, valid_text


class Layout:
    """Fills in the groups that the keys imply, and orders everything depth-first, siblings as first seen."""

    __slots__ = ("_deepest", "_rank", "_row_bytes", "coded", "fields", "groups")

    def __init__(self, fields: Mapping[Key, Field], groups: Mapping[Key, str | None]) -> None:
        check_count(len(fields) + len(groups))
        root: dict[str, Any] = {}
        branches: dict[Key, dict[str, Any]] = {(): root}
        for key, field in fields.items():
            _check_depth(key)
            siblings = _branch(branches, key[:-1])
            if key in branches:
                raise _clash(key)
            siblings[check_name(key[-1])] = field
        for key in groups:
            _check_depth(key)
            _branch(branches, key)
        check_count(len(fields) + len(branches) - 1)
        leaves: dict[Key, Field] = {}
        docs: dict[Key, str | None] = {}
        _order(root, (), groups, leaves, docs)
        self.fields: Mapping[Key, Field] = MappingProxyType(leaves)
        self.groups: Mapping[Key, str | None] = MappingProxyType(docs)
        self.coded = any(field.codec is not None for field in leaves.values())
        self._deepest: Key = ()
        self._rank = self._row_bytes = 0
        for key, field in leaves.items():
            if len(field.stored_shape) > self._rank:
                self._deepest, self._rank = key, len(field.stored_shape)
            self._row_bytes += _extent(field.max_shape or field.shape) * field._itemsize

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, (dict(self.fields), dict(self.groups))

    def check_batch(self, batch_size: tuple[int, ...] | None) -> None:
        """Refuse a batch size that takes the leaves past a limit. None stands for one batch dim."""
        sizes = (1,) if batch_size is None else batch_size
        if len(sizes) + self._rank > MAX_DIMS:
            dims = f"{len(sizes)} batch dims and {self._rank} row dims"
            raise SchemaError(f"field {show(self._deepest)} has {dims}, and the limit is {MAX_DIMS} in all")
        if _extent(sizes) * max(self._row_bytes, 1) > MAX_BYTES:
            raise SchemaError(f"with batch_size {list(sizes)} the leaves are past the limit of {MAX_BYTES:,} bytes")


def check_count(count: int, node: object = None) -> None:
    if count > MAX_FIELDS:
        raise fault(node, f"there are more than {MAX_FIELDS:,} fields and groups, which is the limit")


def check_name(name: object) -> str:
    """One name of a key, as a plain str."""
    if not isinstance(name, str):
        raise SchemaError(f"a key is a string or a tuple of strings, found {brief(name)}")
    if len(name) > MAX_NAME:
        raise fault(name, f"the key {brief(name)} has {len(name):,} characters, and the limit is {MAX_NAME:,}")
    return valid_text(name)


def _check_depth(key: Key) -> None:
    if not 0 < len(key) <= MAX_DEPTH:
        raise SchemaError(f"a key has {len(key):,} names", advice=f"It needs one, and the limit is {MAX_DEPTH} levels.")


def _extent(shape: Iterable[int | None]) -> int:
    """The number of items, leaving out sizes of 0: NumPy refuses even an empty array if the others overflow."""
    return math.prod(filter(None, shape))


def _clash(key: Key) -> SchemaError:
    return SchemaError(f"the key {show(key)} is both a leaf and a group")


def _branch(branches: dict[Key, dict[str, Any]], key: Key) -> dict[str, Any]:
    if key not in branches:
        siblings = _branch(branches, key[:-1])
        if key[-1] in siblings:
            raise _clash(key)
        branches[key] = siblings[check_name(key[-1])] = {}
    return branches[key]


def _order(
    branch: dict[str, Any],
    path: Key,
    given: Mapping[Key, str | None],
    leaves: dict[Key, Field],
    docs: dict[Key, str | None],
) -> None:
    for name, child in branch.items():
        key = (*path, name)
        if isinstance(child, dict):
            docs[key] = given.get(key)
            _order(child, key, given, leaves, docs)
        else:
            leaves[key] = child
