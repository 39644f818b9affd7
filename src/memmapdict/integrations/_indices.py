"""The indices that TorchRL gives to a storage."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch


def is_integer_array(index: Any) -> bool:
    if isinstance(index, torch.Tensor):
        return index.ndim > 0 and index.dtype in (torch.int64, torch.int32)
    return isinstance(index, np.ndarray) and index.ndim > 0 and index.dtype.kind == "i"


def on_cpu(index: Any) -> Any:
    """A sampler's indices lie on whichever device it drew them."""
    if isinstance(index, tuple):
        return tuple(map(on_cpu, index))
    return index.cpu() if isinstance(index, torch.Tensor) else index


def as_tuple(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)
