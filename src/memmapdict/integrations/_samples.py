"""TorchRL's samples (TensorDicts, dicts or lone tensors) to columns, and back."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection

from memmapdict.batch.backends import Tree, tree_of
from memmapdict.batch.values import encode
from memmapdict.container.tensor import to_tensor
from memmapdict.errors import SchemaError
from memmapdict.kernels.types import Array
from memmapdict.schema import Key, Schema
from memmapdict.schema.keys import show, suggestion

ATTR = "torchrl"
_LONE = ("data",)


def nodes_of(data: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Every group and leaf, parents first."""
    if isinstance(data, torch.Tensor) and not data.is_nested:
        yield key or _LONE, data
    elif isinstance(data, TensorDictBase | dict):
        yield key, data
        for name, value in data.items():
            yield from nodes_of(value, (*key, name))
    else:
        advice = "Convert it with to_tensordict()." if is_tensor_collection(data) and not key else "Exclude it."
        raise TypeError(
            f"a MemmapDictStorage holds tensors of fixed shapes, alone or in TensorDicts and dicts, and "
            f"{show(key) if key else 'this sample'} is a {type(data).__name__}. {advice}"
        )


def leaves_of(data: Any) -> dict[Key, torch.Tensor]:
    return {key: node for key, node in nodes_of(data) if isinstance(node, torch.Tensor)}


def stacked(samples: Sequence[Any]) -> Any:
    if samples and isinstance(samples[0], dict):
        if any(sample.keys() != samples[0].keys() for sample in samples):
            raise SchemaError("the samples in the list differ in their keys")
        return {name: stacked([sample[name] for sample in samples]) for name in samples[0]}
    return torch.stack(list(samples))


def describe(data: Any, batch_dims: int, max_size: int, ndim: int) -> tuple[Schema, int]:
    """The schema and the capacity of the ring for a first write, which is one row or a batch of them."""
    nodes, leaves = dict(nodes_of(data)), leaves_of(data)
    if not leaves:
        raise SchemaError("the first sample has no tensors")
    sized = [data.shape] if isinstance(data, TensorDictBase) else [leaf.shape for leaf in leaves.values()]
    shapes = {tuple(shape[: batch_dims + ndim - 1]) for shape in sized}
    if len(shapes) > 1 or len(shape := shapes.pop()) < batch_dims + ndim - 1 or 0 in shape[batch_dims:]:
        raise SchemaError(
            f"with ndim={ndim}, this write needs {batch_dims + ndim - 1} batch dims that all leaves share"
        )
    inner = shape[batch_dims:]
    layout = {
        "max_size": max_size,
        "inner": list(inner),
        "lone": isinstance(data, torch.Tensor),
        # A group may have more batch dims than its parent, as the agents of a multi-agent environment do.
        "tensordicts": [
            {"key": list(key), "batch_size": list(node.batch_size[batch_dims:]), **_names_of(node, batch_dims)}
            for key, node in nodes.items()
            if isinstance(node, TensorDictBase)
        ],
    }
    groups: dict[Key, str | None] = {key: None for key in nodes if key and key not in leaves}
    fields = Schema.infer(leaves, batch_dims).fields
    return Schema._of(fields, groups, (0,), {ATTR: layout}), -(-max_size // int(np.prod(inner)))


def _names_of(node: TensorDictBase, batch_dims: int) -> dict[str, list[str | None]]:
    """TorchRL's estimators find the time dim by its name."""
    names = node.names[batch_dims:]
    return {"names": names} if any(names) else {}


class Samples:
    """The form of one storage's samples. Columns are in the order of the schema's fields."""

    def __init__(self, schema: Schema) -> None:
        layout = schema.attrs[ATTR]
        self.fields = dict(schema.fields)
        self.max_size: int = layout["max_size"]
        self.inner = tuple(layout["inner"])
        self._lone = layout["lone"]
        self._sizes = {tuple(group["key"]): tuple(group["batch_size"]) for group in layout["tensordicts"]}
        self._names = {tuple(group["key"]): group["names"] for group in layout["tensordicts"] if "names" in group}
        self._tree = tree_of(list(self.fields), schema.groups)

    def columns(self, leaves: Mapping[Key, torch.Tensor], batch_dims: int) -> tuple[list[Array], int]:
        """New rows, checked, and how many they are."""
        if leaves.keys() != self.fields.keys():
            self.check_known(leaves)
            missing = ", ".join(show(key) for key in self.fields if key not in leaves)
            raise SchemaError(f"new rows need every key, and these lack {missing}")
        shape = tuple(next(iter(leaves.values())).shape[:batch_dims])
        count, columns = shape[0] if shape else 1, []
        for key, field in self.fields.items():
            if leaves[key].shape != shape + field.shape:
                needed = list(shape + field.shape)
                raise SchemaError(f"{show(key)} must have the shape {needed}, not {list(leaves[key].shape)}")
            column: Any = encode(key, field, leaves[key], shape)
            columns.append(column.reshape(count, *field.shape))
        return columns, count

    def check_known(self, leaves: Mapping[Key, Any]) -> None:
        for key in leaves:
            if key not in self.fields:
                raise KeyError(f"the storage has no key {show(key)}. {suggestion(key, list(self.fields))}")

    def build(self, columns: Sequence[Any], shape: tuple[int, ...], used: int = 0) -> Any:
        """A sample that shares the columns' memory. The index, of this shape, has used up `used` of a row's dims."""
        tensors = [to_tensor(column) for column in columns]
        return tensors[0] if self._lone else self._group(self._tree, (), tensors, shape, used)

    def _group(self, tree: Tree, key: Key, tensors: list[Any], shape: tuple[int, ...], used: int) -> Any:
        nodes = {
            name: tensors[at] if isinstance(at, int) else self._group(at, (*key, name), tensors, shape, used)
            for name, at in tree
        }
        if (size := self._sizes.get(key)) is None:
            return nodes
        group = TensorDict._new_unsafe(nodes, batch_size=torch.Size(shape + size[used:]), device=_CPU, nested=False)
        if any(names := self._names.get(key, [])[used:]):
            group.names = [None] * len(shape) + names
        return group


_CPU = torch.device("cpu")
