"""The quick way between dense leaves and TensorDicts: one native call that takes and makes tensors.

It serves once the general way has attached the memory, and gives up, having done nothing, at the first surprise.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from memmapdict import kernels
from memmapdict.batch.backends import Tree
from memmapdict.batch.torch_compat import assemble
from memmapdict.container.exact import SMALL_BYTES, exact_leaves
from memmapdict.container.tensor import to_tensor
from memmapdict.engine.copier import Copier
from memmapdict.engine.selection import Selection
from memmapdict.kernels import pool
from memmapdict.kernels.types import Shape
from memmapdict.schema import Field

_RUN = (1,)


class Express:
    """For a copier of dense leaves whose row numbers are their places. An index picks among `rows`."""

    __slots__ = ("_copier", "_kernel", "_tree")

    def __init__(self, copier: Copier, tree: Tree) -> None:
        self._copier, self._tree = copier, tree
        models = tuple(_model(field.dtype, field.shape) for field in copier.fields)
        allocate = functools.partial(_pooled, copier.fields)
        self._kernel = kernels.Tensors(models, torch.Tensor, np.ndarray, allocate, pool.POOLED_BYTES, SMALL_BYTES)

    def read(self, rows: Selection, index: Any) -> Any:
        """The batch, or None."""
        binding = self._copier.binding
        if binding is None or binding.strided or rows.strides != _RUN or rows.base is not None:
            return None
        found = self._kernel.gather(binding.plan, index, rows.offset, rows.shape[0])
        if found is None or binding.strided:
            return None
        return assemble(self._tree, found[0], torch.Size(found[1]))

    def write(self, rows: Selection, index: Any, batch: Any) -> bool:
        """Whether the batch was written."""
        binding = self._copier.binding
        if binding is None or len(binding.segments) > 1 or rows.strides != _RUN or rows.base is not None:
            return False
        table, values = binding.segments[0].table, exact_leaves(batch, self._tree, len(self._copier.keys))
        if values is None or table.sparse:
            return False
        if not self._kernel.scatter(binding.plan, index, rows.offset, rows.shape[0], tuple(values), table.before_write):
            return False
        table.before_write()
        return True


@functools.lru_cache(4096)
def _model(dtype: str, shape: Shape) -> torch.Tensor:
    return to_tensor(np.empty((0, *shape), Field(dtype, shape).numpy))


def _pooled(fields: Sequence[Field], leaf: int, batch_size: Shape) -> torch.Tensor:
    field = fields[leaf]
    return to_tensor(pool.empty(batch_size + field.shape, field.numpy))  # type: ignore[operator]
