"""Changing the items of what a module returns. Unlike `map_leaves`, this keeps the types that a model relies on."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from memmapdict.schema.tree import DATACLASS, GROUPS, MAPPING, NAMED_TUPLE, SEQUENCE, is_tree


def replaced(node: Any, change: Callable[[Any], Any], any_items: bool = False) -> Any:
    """The nesting with each item changed. A container is copied only if an item of it is.

    `any_items` says that tensors may become other things. Containers that may not take those, such as a TensorDict,
    then become dicts.
    """
    if isinstance(node, torch.Size) or not is_tree(node, SEQUENCE | MAPPING | DATACLASS):
        return change(node)
    old = _items(node)
    new = {name: replaced(item, change, any_items) for name, item in old.items()}
    changed = {name: item for name, item in new.items() if item is not old[name]}
    if not changed:
        return node
    if is_tree(node, SEQUENCE):
        return node._make(new.values()) if is_tree(node, NAMED_TUPLE) else type(node)(list(new.values()))
    wraps_a_dict = is_tree(node, GROUPS) and not isinstance(node, dict)  # which `copy.copy` would share
    if wraps_a_dict and (any_items or not hasattr(node, "copy")):
        return new
    node = node.copy() if wraps_a_dict else copy.copy(node)
    for name, item in changed.items():
        if isinstance(node, Mapping):
            node[name] = item  # type: ignore[index]
        else:
            (setattr if wraps_a_dict else object.__setattr__)(node, name, item)  # a dataclass may be frozen
    return node


def _items(node: Any) -> dict[Any, Any]:
    if isinstance(node, Mapping):
        return dict(node.items())
    if is_tree(node, SEQUENCE):
        return dict(enumerate(node))
    return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
