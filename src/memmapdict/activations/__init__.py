"""A model's activations: recorded into a store, dumped step by step, or moved to disk until the backward pass."""

import importlib
import typing

from memmapdict.activations.steps import save_step

if typing.TYPE_CHECKING:
    from memmapdict.activations.offloader import offload
    from memmapdict.activations.recorder import record

__all__ = ["offload", "record", "save_step"]

#: These need torch, and `save_step` does not.
_MODULES = {"offload": "offloader", "record": "recorder"}

if not typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
