"""The torch backend: leaves are tensors and batches are TensorDicts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDictBase

from memmapdict import kernels
from memmapdict.batch.numpy_backend import NumpyBackend, in_lists, items_of
from memmapdict.batch.ragged import Column, Ragged, row_shape
from memmapdict.batch.tensordict_compat import new_stack, new_tensordict
from memmapdict.batch.torch_compat import jagged_maker
from memmapdict.kernels.interface import Tree
from memmapdict.kernels.types import Array, Shape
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
        if isinstance(column, np.ndarray):
            return to_tensor(column)
        if type(column) is not Ragged:
            return column
        field = column.field
        if len(shape) == 1 and field.varying_dims == (0,) and not field.text and column.lists is None:
            layout = column.layout
            values = to_tensor(column.values.reshape(row_shape(field, [layout.offsets.item(-1)])))
            return jagged_maker()(values, _from_numpy(layout.offsets), layout.shortest, layout.longest)
        items = items_of(column) if field.text else column.listed([to_tensor(row) for row in column.rows()])
        if not shape:
            return NonTensorData(items[0]) if field.text or column.lists is not None else items[0]
        return _stacked(in_lists(items, shape), shape)

    def batch(self, tree: Tree, columns: Sequence[Any], shape: Shape) -> Any:
        return kernels.nest(tree, columns, _Tensor, self.column, new_tensordict, _Size(shape))

    def assemble(self, tree: Tree, leaves: Sequence[Any], shape: Shape) -> Any:
        return kernels.nest(tree, leaves, None, None, new_tensordict, _Size(shape))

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
