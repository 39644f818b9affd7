"""TorchRL's samples (TensorDicts, dicts or lone tensors) to columns, and back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection

from memmapdict.batch.batch_type import BatchType
from memmapdict.batch.tensordict_compat import new_tensordict
from memmapdict.batch.torch_backend import to_tensor
from memmapdict.batch.values import encode
from memmapdict.errors import SchemaError
from memmapdict.kernels.interface import Tree
from memmapdict.kernels.reasons import NeedsChecking
from memmapdict.kernels.types import Array
from memmapdict.schema import Key, Schema
from memmapdict.schema.keys import show, suggestion
from memmapdict.schema.tree import MAPPING, is_tree, walk

ATTR = "torchrl"
INDEX, _LONE = ("index",), ("data",)


def leaves_of(data: Any) -> dict[Key, torch.Tensor]:
    lone = not is_tree(data, MAPPING)
    leaves: dict[Key, Any] = {_LONE: data} if lone else walk(data, False, MAPPING)[0]
    for key, leaf in leaves.items():
        if not isinstance(leaf, torch.Tensor) or leaf.is_nested:
            advice = "Convert it with to_tensordict()." if lone and is_tensor_collection(leaf) else "Exclude it."
            raise TypeError(
                f"a MemmapDictStorage holds tensors of fixed shapes, alone or in TensorDicts and dicts, and "
                f"{'this sample' if lone else show(key)} is a {type(leaf).__name__}. {advice}"
            )
    return leaves


def _groups_of(data: Any) -> dict[Key, Any]:
    """Every group, parents first, starting with the sample itself."""
    if not is_tree(data, MAPPING):
        return {}
    leaves, empty = walk(data, False, MAPPING)
    groups: dict[Key, Any] = {(): data}
    for path in (*(key[:-1] for key in leaves), *empty):
        for depth in range(1, len(path) + 1):
            groups[path[:depth]] = groups[path[: depth - 1]].get(path[depth - 1], {})
    return groups


def stacked(samples: Sequence[Any]) -> Any:
    if samples and isinstance(samples[0], dict):
        if any(sample.keys() != samples[0].keys() for sample in samples):
            raise SchemaError("the samples in the list differ in their keys")
        return {name: stacked([sample[name] for sample in samples]) for name in samples[0]}
    return torch.stack(list(samples))


def describe(data: Any, batch_dims: int, max_size: int, ndim: int) -> tuple[Schema, int]:
    """The schema and the capacity of the ring for a first write, which is one row or a batch of them."""
    leaves, nodes = leaves_of(data), _groups_of(data)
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
    empty: dict[Key, Any] = {key: {} for key, node in nodes.items() if key and not list(node.keys())}
    fields = Schema.infer(leaves, batch_dims).fields
    return Schema({**fields, **empty}, (0,), {ATTR: layout}), -(-max_size // int(np.prod(inner)))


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
        unstamped = {key: field for key, field in self.fields.items() if key != INDEX}
        self._row_types = BatchType(self.fields, schema.groups), BatchType(unstamped, schema.groups)

    def columns(self, data: Any, batch_dims: int, stamp: bool = False) -> tuple[list[Any], int]:
        """New rows, checked, and how many they are. With `stamp`, the caller makes the column of `index`."""
        row_type = self._row_types[stamp]
        if type(data) is TensorDict:
            entries = dict(data.items())
            if stamp:
                entries.pop("index", None)
            try:
                columns, count = row_type.format.pack(entries, (-1,) * batch_dims, True)
                if sum(map(len, columns)) == count * row_type.row_bytes:  # or a leaf has one row for all
                    return columns, count
            except NeedsChecking:
                pass
        leaves = leaves_of(data)
        if stamp:
            leaves.pop(INDEX, None)
            if not leaves and not row_type.fields:
                return [], len(data) if batch_dims else 1
        return self.checked(leaves, batch_dims, stamp)

    def checked(
        self, leaves: Mapping[Key, torch.Tensor], batch_dims: int, stamp: bool = False
    ) -> tuple[list[Any], int]:
        """`columns`, from flat leaves."""
        fields = self._row_types[stamp].fields
        if leaves.keys() != fields.keys():
            self.check_known(leaves)
            missing = ", ".join(show(key) for key in fields if key not in leaves)
            raise SchemaError(f"new rows need every key, and these lack {missing}")
        shape = tuple(next(iter(leaves.values())).shape[:batch_dims])
        count, columns = shape[0] if shape else 1, []
        for key, field in fields.items():
            if leaves[key].shape != shape + field.shape:
                needed = list(shape + field.shape)
                raise SchemaError(f"{show(key)} must have the shape {needed}, not {list(leaves[key].shape)}")
            columns.append(encode(key, field, leaves[key], shape))
        return columns, count

    def index_column(self, places: Array) -> bytes:
        """Each row's index in the storage, as the column of `index`."""
        field = self.fields[INDEX]
        column = places if field.fixed_items == 1 else places.repeat(field.fixed_items)
        return column.astype(field.numpy, copy=False).tobytes()

    def check_known(self, leaves: Mapping[Key, Any]) -> None:
        for key in leaves:
            if key not in self.fields:
                raise KeyError(f"the storage has no key {show(key)}. {suggestion(key, list(self.fields))}")

    def build(self, columns: Sequence[Any], shape: tuple[int, ...], used: int = 0) -> Any:
        """A sample that shares the columns' memory. The index, of this shape, has used up `used` of a row's dims."""
        tensors = [column if type(column) is torch.Tensor else to_tensor(column) for column in columns]
        return tensors[0] if self._lone else self._group(self._row_types[0].tree, (), tensors, shape, used)

    def _group(self, tree: Tree, key: Key, tensors: list[Any], shape: tuple[int, ...], used: int) -> Any:
        nodes = {
            name: tensors[at] if isinstance(at, int) else self._group(at, (*key, name), tensors, shape, used)
            for name, at in tree.items()
        }
        if (size := self._sizes.get(key)) is None:
            return nodes
        group = new_tensordict(nodes, torch.Size(shape + size[used:]), _CPU)
        if any(names := self._names.get(key, [])[used:]):
            group.names = [None] * len(shape) + names
        return group


_CPU = torch.device("cpu")
