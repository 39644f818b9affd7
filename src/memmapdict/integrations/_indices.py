"""The indices that TorchRL gives to a storage."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map


def is_integer_array(index: Any) -> bool:
    if isinstance(index, torch.Tensor):
        return index.ndim > 0 and index.dtype in (torch.int64, torch.int32)
    return isinstance(index, np.ndarray) and index.ndim > 0 and index.dtype.kind == "i"


def as_tuple(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def indexed(rows: Any, index: Any) -> Any:
    return tree_map(lambda leaf: leaf[index], rows) if isinstance(rows, dict) else rows[index]
