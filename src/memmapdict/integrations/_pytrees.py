"""Taking a sample apart, and the record of what held its tensors: tuples, tensorclasses and torch's other pytrees.

A record only describes a class. It is looked for among those that this process has defined, and nothing is imported.
"""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import tensordict
import torch
from tensordict import NonTensorStack, is_tensor_collection, is_tensorclass
from torch.utils._pytree import SUPPORTED_NODES, tree_map

from memmapdict.batch.torch_compat import require
from memmapdict.errors import SchemaError
from memmapdict.schema import Key
from memmapdict.schema.keys import as_key, is_key, show
from memmapdict.schema.limits import MAX_DEPTH
from memmapdict.schema.tree import MAPPING, NAMED_TUPLE, TENSORCLASS, is_non_tensor, is_tree

# The public `from_tensordict` would run `__post_init__` again where indexing does not.
require(tensordict, ["TensorClass._from_tensordict"], __name__, "0.15")
#: The key of a sample that is one tensor.
LONE = ("data",)


class Parts(NamedTuple):
    """A sample by flat key. Its `groups` start with the sample itself, and its `constants` are its non-tensor data."""

    leaves: dict[Key, torch.Tensor]
    groups: dict[Key, Any]
    constants: dict[Key, Any]


def parts_of(sample: Any) -> Parts:
    parts = Parts({}, {}, {})
    _visit(sample, (), parts)
    return parts


def stacked(samples: Sequence[Any]) -> Any:
    try:
        return _stacked(samples)
    except TypeError:
        for sample in samples:
            parts_of(sample)  # to name what is no tensor
        raise


def _stacked(samples: Sequence[Any]) -> Any:
    first = samples[0] if samples else None
    if isinstance(first, dict) and type(first) is not OrderedDict:
        if any(sample.keys() != first.keys() for sample in samples):
            raise SchemaError("the samples in the list differ in their keys")
        return {name: _stacked([sample[name] for sample in samples]) for name in first}
    if first is None or isinstance(first, torch.Tensor) or is_tensor_collection(first):
        return torch.stack(list(samples))
    return tree_map(lambda *each: torch.stack(each), *samples, is_leaf=is_tensor_collection)


def indexed(rows: Any, index: Any) -> Any:
    return tree_map(lambda leaf: leaf[index], rows, is_leaf=is_tensor_collection)


def literal(value: Any, key: Key) -> str:
    """The text that `ast.literal_eval` turns back into the value."""
    with contextlib.suppress(ValueError, SyntaxError):
        if ast.literal_eval(text := repr(value)) == value:
            return text
    raise TypeError(f"{_place(key)} holds {value!r:.80}, which is neither a tensor nor plain Python data. Exclude it.")


def record_of(group: Any, key: Key) -> dict[str, Any] | None:
    """What a `Container` needs to make such a group again. A dict of names and a TensorDict need none."""
    kind, context = type(group), None
    if is_tree(group, MAPPING):
        if all(map(is_key, group.keys())) and not (kind is OrderedDict and all(type(name) is str for name in group)):
            return None
        kind, context = OrderedDict if kind is OrderedDict else dict, list(group)
    elif not is_tree(group, TENSORCLASS | NAMED_TUPLE):
        context = SUPPORTED_NODES[kind].flatten_fn(group)[1]
    names = [name for name, _ in _children(group) or ()]
    return {"module": kind.__module__, "class": kind.__name__, "names": names, "context": literal(context, key)}


class Container:
    """Makes the groups of one record."""

    def __init__(self, record: dict[str, Any], path: str) -> None:
        self._module, self._name, self._names = record["module"], record["class"], record["names"]
        self._context, self._path = ast.literal_eval(record["context"]), path
        self._make: Callable[[Any], Any] | None = None

    def adopt(self, group: Any) -> None:
        """Make the class of this group, which the record is of, though others may have its name."""
        if type(group).__name__ == self._name:  # not so for a mapping that comes back as a dict
            self._make = self._maker(type(group))

    def check(self, group: Any, key: Key) -> None:
        """What a registered class keeps beside its tensors is stored once, so it may not change."""
        if self._context is not None and type(group) in SUPPORTED_NODES and not is_tree(group, MAPPING | TENSORCLASS):
            context = SUPPORTED_NODES[type(group)].flatten_fn(group)[1]
            if context != self._context:
                raise SchemaError(
                    f"beside its tensors {_place(key)} has {context!r:.80}, and the storage's rows have "
                    f"{self._context!r:.80}"
                )

    def make(self, children: Any) -> Any:
        """From the group's TensorDict if it is a tensorclass, and else from a dict."""
        if self._make is None:
            self._make = self._find()
        return self._make(children)

    def _find(self) -> Callable[[Any], Any]:
        """Any module will do if the record's has no such class: a script's is `__main__` only to itself."""

        def rank(kind: type) -> tuple[bool, bool]:
            current = getattr(sys.modules.get(kind.__module__), "__dict__", {}).get(self._name) is kind
            return kind.__module__ == self._module, current

        alike = sorted((kind for kind in _classes() if kind.__name__ == self._name), key=rank)
        for make in filter(None, map(self._maker, reversed(alike))):
            return make
        raise TypeError(
            f"{self._path}: its samples hold a {self._name!r} of the module {self._module!r}, with the fields "
            f"{self._names!r:.200}, and this process has no such class. Import or define it first."
        )

    def _maker(self, kind: Any) -> Callable[[Any], Any] | None:
        names, context = self._names, self._context
        if is_tensorclass(kind):
            return kind._from_tensordict if {field.name for field in dataclasses.fields(kind)} >= set(names) else None
        if issubclass(kind, tuple) and list(getattr(kind, "_fields", [None])) == names:
            return lambda children: tuple.__new__(kind, [children[name] for name in names])
        if kind in SUPPORTED_NODES:
            return lambda children: SUPPORTED_NODES[kind].unflatten_fn([children[name] for name in names], context)
        return None


def _classes() -> Iterator[type]:
    """All that exist. Of two with the same bases, the newer comes later."""
    found: list[type] = [object]
    for kind in found:
        children: list[type] = type.__subclasses__(kind)
        found += [child for child in children if child.__base__ is kind]
        yield kind


def _visit(node: Any, key: Key, parts: Parts) -> None:
    if isinstance(node, torch.Tensor) and not (type(node) is torch.Tensor and node.is_nested):
        if key in parts.leaves:
            raise SchemaError(f"the key {show(key)} is given twice")
        parts.leaves[key or LONE] = node
    elif type(node) is not dict and is_non_tensor(node) and is_tensor_collection(parts.groups.get(key[:-1])):
        parts.constants[key] = _constant(node, key)
    elif (children := _children(node)) is None:
        kind = "a strided nested tensor" if isinstance(node, torch.Tensor) else f"of type {type(node).__name__}"
        numeric = isinstance(node, Number | np.ndarray | np.bool_)
        advice = " Make it a tensor with torch.as_tensor." if numeric else " Exclude it." if key else ""
        raise TypeError(
            "a MemmapDictStorage holds plain or jagged tensors, alone or in TensorDicts, tensorclasses and pytrees, "
            f"and {_place(key)} is {kind}.{advice}"
        )
    elif len(key) > MAX_DEPTH:
        raise SchemaError(f"{show(key[:1])} contains itself, or is nested past the limit of {MAX_DEPTH} levels")
    else:
        parts.groups[key] = node
        for name, child in children:
            _visit(child, (*key, name) if type(name) is str else (*key, *map(str.__str__, as_key(name))), parts)


def _children(node: Any) -> Iterable[tuple[Any, Any]] | None:
    """Each with its name, or in a dict its key. None if the node is no group."""
    if type(node) is dict or is_tree(node, MAPPING):
        items = list(node.items())
        for name, _ in items:
            if type(name) is not str and not is_key(name):
                return [(str(name), child) for name, child in items]
        return items
    if is_tree(node, TENSORCLASS):
        return list(node._tensordict.items())
    if is_tree(node, NAMED_TUPLE):
        return list(node._asdict().items())
    if type(node) in SUPPORTED_NODES and not is_non_tensor(node):
        return [
            (str(position), child) for position, child in enumerate(SUPPORTED_NODES[type(node)].flatten_fn(node)[0])
        ]
    return None


def _constant(node: Any, key: Key) -> Any:
    if not isinstance(node, NonTensorStack):
        return node.data
    first, *others = (_constant(member, key) for member in node.tensordicts)
    if any(literal(other, key) != literal(first, key) for other in others):
        raise TypeError(f"{show(key)} is no tensor, so it must be the same in every row, and it differs. Exclude it.")
    return first


def _place(key: Key) -> str:
    return show(key) if key else "this sample"
