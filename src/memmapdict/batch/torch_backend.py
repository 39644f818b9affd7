"""The torch backend: leaves are tensors and batches are TensorDicts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDictBase

from memmapdict.batch.numpy_backend import NumpyBackend, in_lists, items_of
from memmapdict.batch.ragged import Column, Ragged
from memmapdict.batch.torch_compat import new_jagged, new_stack, new_tensordict
from memmapdict.kernels.interface import Tree
from memmapdict.kernels.types import INT64, Array, Shape
from memmapdict.schema import Field
from memmapdict.schema.tree import DATACLASS, MAPPING, SEQUENCE, is_non_tensor, is_tree, map_leaves

_Tensor, _Size, _from_numpy = torch.Tensor, torch.Size, torch.from_numpy


def to_tensor(array: Array) -> torch.Tensor:
    """A plain tensor on the same memory."""
    if array.dtype.isbuiltin != 2:  # 2 marks the types of ml_dtypes
        return _from_numpy(array)
    return _from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


class TorchBackend(NumpyBackend):
    tensors = True

    def dtype(self, field: Field) -> Any:
        return super().dtype(field) if field.text else getattr(torch, field.dtype)

    def column(self, column: Column, shape: Shape) -> Any:
        if not isinstance(column, Ragged):
            return column if type(column) is _Tensor else to_tensor(column)  # type: ignore[comparison-overlap]
        field = column.field
        if len(shape) == 1 and field.varying_dims == (0,) and not field.text:
            lengths, offsets = column.sizes[:, 0], np.zeros(len(column) + 1, INT64)
            lengths.cumsum(out=offsets[1:])
            values = to_tensor(column.values.reshape(int(offsets[-1]), *(size or 0 for size in field.shape[1:])))
            shortest, longest = (int(lengths.min()), int(lengths.max())) if len(lengths) else (0, 0)
            return new_jagged(values, _from_numpy(offsets), shortest, longest)
        items = items_of(column) if field.text else [to_tensor(row) for row in column.rows()]
        if not shape:
            return NonTensorData(items[0]) if field.text else items[0]
        return _stacked(in_lists(items, shape), shape)

    def batch(self, tree: Tree, columns: Sequence[Any], shape: Shape) -> Any:
        nodes = {}
        for name, at in tree.items():
            if type(at) is not int:
                nodes[name] = self.batch(at, columns, shape)
            elif type(column := columns[at]) is _Tensor:
                nodes[name] = column
            else:
                plain = type(column) is np.ndarray and column.dtype.isbuiltin != 2
                nodes[name] = _from_numpy(column) if plain else self.column(column, shape)
        return new_tensordict(nodes, _Size(shape))

    def assemble(self, tree: Tree, leaves: Sequence[Any], shape: Shape) -> Any:
        return new_tensordict(super().assemble(tree, leaves, shape), _Size(shape))

    def to_device(self, batch: Any, device: Any, move: Callable[[Any], Any] | None = None) -> Any:
        """A batch, or whatever a transform may make of one. Unlike `TensorDict.to`, this enters a NonTensorStack too.

        `move` stands in for the `to` of each tensor, and of each other leaf that has one.
        """
        device = torch.device(device)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())

        def moved(tree: Any) -> Any:
            return map_leaves(tree, moved_leaf, MAPPING | SEQUENCE | DATACLASS, _moves_whole)

        def moved_leaf(leaf: Any) -> Any:
            if is_non_tensor(leaf):
                if isinstance(leaf, NonTensorStack):
                    return _stacked(moved(leaf.tolist()), tuple(leaf.batch_size))
                return type(leaf)(moved(leaf.data), batch_size=leaf.batch_size)
            if isinstance(leaf, TensorDictBase):
                items = {name: moved_leaf(leaf.get(name)) for name in leaf.keys()}  # noqa: SIM118
                return new_tensordict(items, leaf.batch_size, device)
            if not hasattr(leaf, "to"):
                return leaf
            return move(leaf) if move else leaf.to(device)

        return moved(batch)


def _moves_whole(node: Any) -> bool:
    return isinstance(node, TensorDictBase) or (is_tree(node, DATACLASS) and hasattr(node, "to"))


def _stacked(items: list[Any], shape: Shape) -> Any:
    if 0 in shape:  # a stack cannot be empty
        return NonTensorData([], batch_size=shape)
    if len(shape) > 1:
        return NonTensorStack(*(_stacked(inner, shape[1:]) for inner in items))
    return new_stack(items)
