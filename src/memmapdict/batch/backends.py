"""The backends by name. torch is imported only when its backend is first needed."""

from __future__ import annotations

import functools
from typing import Literal

from memmapdict.batch.numpy_backend import NumpyBackend

BackendName = Literal["torch", "numpy"]


def check_backend(name: object) -> None:
    if name not in ("torch", "numpy"):
        raise ValueError(f'backend must be "torch" or "numpy", not {name!r}')


@functools.cache
def get_backend(name: str) -> NumpyBackend:
    if name == "numpy":
        return NumpyBackend()
    from memmapdict.batch.torch_backend import TorchBackend

    return TorchBackend()
