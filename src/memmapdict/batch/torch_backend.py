"""The torch backend: leaves are tensors and batches are TensorDicts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDictBase

from memmapdict.batch.backends import Backend, Origin, Tree, in_lists, items_of
from memmapdict.batch.ragged import Column, Ragged
from memmapdict.batch.torch_compat import assemble, unchecked
from memmapdict.container.express import Express
from memmapdict.container.tensor import MappedTensor, to_tensor
from memmapdict.engine.copier import Copier
from memmapdict.kernels.types import Shape
from memmapdict.schema import Field
from memmapdict.schema.tree import DATACLASS, MAPPING, SEQUENCE, is_non_tensor, is_tree, map_leaves

_from_numpy = torch.from_numpy


class TorchBackend(Backend):
    def dtype(self, field: Field) -> Any:
        return super().dtype(field) if field.text else getattr(torch, field.dtype)

    def mapped(self, origin: Origin) -> Any:
        return MappedTensor.on(origin)

    def column(self, column: Column, shape: Shape) -> Any:
        if not isinstance(column, Ragged):
            return to_tensor(column)
        field = column.field
        if len(shape) == 1 and field.varying_dims == (0,) and not field.text:
            lengths = column.sizes[:, 0]
            offsets = np.concatenate([[0], lengths.cumsum()])
            values = to_tensor(column.values.reshape(int(offsets[-1]), *(size or 0 for size in field.shape[1:])))
            shortest, longest = (int(lengths.min()), int(lengths.max())) if len(lengths) else (0, 0)
            return torch.nested.nested_tensor_from_jagged(
                values, _from_numpy(offsets), min_seqlen=shortest, max_seqlen=longest
            )
        items = items_of(column) if field.text else [to_tensor(row) for row in column.rows()]
        if not shape:
            return NonTensorData(items[0]) if field.text else items[0]
        return _stacked(in_lists(items, shape), shape)

    def batch(self, tree: Tree, columns: Sequence[Column], shape: Shape, plain: bool = False) -> Any:
        if plain:
            return assemble(tree, list(map(_from_numpy, columns)), torch.Size(shape))
        return super().batch(tree, columns, shape)

    def assemble(self, tree: Tree, leaves: Sequence[Any], shape: Shape) -> Any:
        return assemble(tree, leaves, torch.Size(shape))

    def express(self, copier: Copier, tree: Tree) -> Express:
        return Express(copier, tree)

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
                return unchecked(items, leaf.batch_size, device)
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
    return NonTensorStack(*(NonTensorData(item) for item in items))
