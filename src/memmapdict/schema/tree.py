"""Walking nested data. TensorDicts are recognised without importing tensordict."""

from __future__ import annotations

import copy
import dataclasses
import functools
import sys
from collections.abc import Callable, Container, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from memmapdict.errors import SchemaError
from memmapdict.schema.keys import Key, as_key, is_key, show
from memmapdict.schema.limits import MAX_DEPTH, MAX_FIELDS
from memmapdict.schema.nodes import brief
from memmapdict.schema.series import is_series, items_of_series, lineage

#: The kinds of node that a walk can be told to enter, joined by `|`. What it does not enter is a leaf.
#: A node may be of two: a lazy stack is also a mapping, a tensorclass a dataclass, and a named tuple a sequence.
MAPPING, LAZY_STACK, TENSORCLASS, DATACLASS, NAMED_TUPLE, SEQUENCE, _NON_TENSOR, _SERIES = (1 << n for n in range(8))
#: What stands for a group wherever the library takes a batch.
GROUPS = MAPPING | LAZY_STACK | TENSORCLASS


def flatten(data: Any) -> tuple[dict[Key, Any], list[Key]]:
    """The leaves of a nested mapping, TensorDict or tensorclass by flat key, and its empty groups.

    Non-tensor leaves come out as plain Python values, in one level of list for each of their batch dims, and the
    columns of pandas and Arrow as arrays or lists.
    """
    return walk(data, unwrap=True)


def walk(data: Any, unwrap: bool, enter: int = GROUPS, whole: Container[Key] = ()) -> tuple[dict[Key, Any], list[Key]]:
    """`flatten`. Without `unwrap`, non-tensor leaves stay wrapped, and a lazy stack gives only shapes and dtypes.

    A walk that enters sequences names their items by position, and so takes any name as its `str`. What lies at a
    key in `whole` is a leaf, as it is, whatever its kind.
    """
    if not is_tree(data, enter):
        raise TypeError(f"expected a dict or a TensorDict, found a {type(data).__name__}")
    leaves: dict[Key, Any] = {}
    empty: list[Key] = []
    if _visit(data, (), leaves, empty, unwrap, enter, whole):
        groups = {key[:depth] for key in (*leaves, *empty) for depth in range(1, len(key))}
        for key in (*groups, *empty):
            if key in leaves:
                raise SchemaError(f"the key {show(key)} is both a leaf and a group")
        empty = [key for key in dict.fromkeys(empty) if key not in groups]
    return leaves, empty


def map_leaves(data: Any, change: Callable[[Any], Any], enter: int, is_leaf: Callable[[Any], bool]) -> Any:
    """A copy with each leaf changed, in which mappings are dicts. `is_leaf` exempts some nodes from `enter`."""
    kind = _kind(data.__class__) & enter
    if not kind or is_leaf(data):
        return change(data)
    items = {name: map_leaves(item, change, enter, is_leaf) for name, item in _items(data, kind)}
    if kind & (SEQUENCE | NAMED_TUPLE):
        return type(data)(*items.values()) if is_tree(data, NAMED_TUPLE) else type(data)(list(items.values()))
    if kind & MAPPING:
        return items
    data = copy.copy(data)
    for name, item in items.items():
        object.__setattr__(data, name, item)
    return data


def is_tree(value: Any, enter: int = GROUPS) -> bool:
    """Whether a value holds keys, and so is a group and not a leaf."""
    return bool(_kind(value.__class__) & enter)


def is_non_tensor(value: Any) -> bool:
    """Whether a value is tensordict's `NonTensorData`, `NonTensorStack` or the like."""
    return _kind(value.__class__) == _NON_TENSOR


@functools.lru_cache(maxsize=256)
def _kind(cls: type) -> int:
    kinds = lineage(cls)
    if kinds & {"tensordict.NonTensorData", "tensordict.MetaData", "tensordict.NonTensorStack"}:
        return _NON_TENSOR
    if is_series(cls):
        return _SERIES
    if (is_tensorclass := getattr(sys.modules.get("tensordict"), "is_tensorclass", None)) and is_tensorclass(cls):
        return TENSORCLASS | DATACLASS
    if "tensordict.LazyStackedTensorDict" in kinds:
        return LAZY_STACK | MAPPING
    if issubclass(cls, Mapping):
        return MAPPING
    if issubclass(cls, list | tuple):
        return NAMED_TUPLE | SEQUENCE if hasattr(cls, "_fields") else SEQUENCE
    return DATACLASS if dataclasses.is_dataclass(cls) else 0


def _visit(
    node: Any, path: Key, leaves: dict[Key, Any], empty: list[Key], unwrap: bool, enter: int, whole: Container[Key]
) -> bool:
    """Add what is under `node`. Returns whether it had a name that is no str, without which no keys clash."""
    if len(leaves) + len(empty) > MAX_FIELDS:
        raise SchemaError(f"there are more than {MAX_FIELDS:,} keys, which is the limit")
    paths = found = False
    for name, value in node.items() if type(node) is dict else _items(node, enter, unwrap):
        found = True
        if type(name) is str:
            key = (*path, name)
        elif enter & SEQUENCE:
            key, paths = (*path, str(name)), True
        elif is_key(name):
            key, paths = (*path, *map(str.__str__, as_key(name))), True
        else:
            place = f" under {show(path)}" if path else ""
            raise SchemaError(f"a key is a string or a tuple of strings, found {brief(name)}{place}")
        if len(key) > MAX_DEPTH:
            raise SchemaError(f"{show(key[:1])} contains itself, or is nested past the limit of {MAX_DEPTH} levels")
        kind = 0 if key in whole else _kind(value.__class__)
        if not kind & enter:
            if key in leaves:
                raise SchemaError(f"the key {show(key)} is given twice")
            if unwrap and kind & (_NON_TENSOR | _SERIES):
                value = value.tolist() if kind == _NON_TENSOR else items_of_series(value, key)
            leaves[key] = value
        else:
            paths |= _visit(value, key, leaves, empty, unwrap, enter, whole)
    if path and not found:
        empty.append(path)
    return paths


def _items(node: Any, enter: int, unwrap: bool = True) -> Iterable[tuple[Any, Any]]:
    kind = _kind(node.__class__) & enter
    if kind & TENSORCLASS:  # A field that is None is absent.
        if not (hasattr(node, "_tensordict") and hasattr(node, "_non_tensordict")):  # tensordict's private names
            return [(name, value) for name, value in _items(node, DATACLASS) if value is not None]
        others = [(name, value) for name, value in node._non_tensordict.items() if value is not None]
        return [*_items(node._tensordict, enter, unwrap), *others]
    if kind & LAZY_STACK:
        return _stacked_items(node, unwrap)
    if kind & MAPPING:
        return node.items()
    if kind & DATACLASS:
        return ((field.name, getattr(node, field.name)) for field in dataclasses.fields(node))
    names = getattr(node, "_fields", None) or getattr(node, "__match_args__", ())  # what topk and its like return
    return zip(names, node, strict=True) if len(names) == len(node) else enumerate(node)


def _stacked_items(stack: Any, unwrap: bool) -> Iterable[tuple[str, Any]]:
    """The entries of a lazy stack. Tensors whose sizes differ come as a list."""
    members = stack.tensordicts
    for name in dict.fromkeys(name for member in members for name in member.keys()):  # noqa: SIM118
        values = [member.get(name, None) for member in members]
        if any(value is None for value in values):
            raise SchemaError(f"only some members of the lazy stack have the key {name!r}")
        first = values[0]
        if is_tree(first, GROUPS | _NON_TENSOR):
            yield name, stack.get(name)
        elif all(value.shape == first.shape for value in values):
            shape = (*first.shape[: stack.stack_dim], len(values), *first.shape[stack.stack_dim :])
            yield name, stack.get(name) if unwrap else SimpleNamespace(shape=shape, dtype=_common_dtype(name, values))
        elif stack.stack_dim == 0:
            yield name, values
        else:
            raise SchemaError(f"the sizes of {name!r} differ, so its TensorDicts must be stacked along dim 0")


def _common_dtype(name: str, values: list[Any]) -> Any:
    if any(value.dtype != values[0].dtype for value in values):
        raise SchemaError(f"the members of the lazy stack disagree on the dtype of {name!r}")
    return values[0].dtype
