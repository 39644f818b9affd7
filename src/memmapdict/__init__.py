"""A nested dict of memory-mapped tensors. The names here, and `memmapdict.integrations`, are the whole public API."""

import importlib as _importlib
import typing as _typing

from memmapdict import _old_pickles  # noqa: F401
from memmapdict.api.create import create, save
from memmapdict.api.open import concat, open, stack
from memmapdict.api.open import zip as zip
from memmapdict.container.leaf import Leaf
from memmapdict.container.memmapdict import MemmapDict
from memmapdict.errors import FormatError, SchemaError
from memmapdict.kernels import native
from memmapdict.kernels.threads import get_threads, set_threads
from memmapdict.schema import Schema

if _typing.TYPE_CHECKING:
    from memmapdict.activations.offloader import offload
    from memmapdict.activations.recorder import record
    from memmapdict.activations.steps import save_step
    from memmapdict.api.convert import convert
    from memmapdict.api.copy import copy
    from memmapdict.api.export import export
    from memmapdict.api.load import load
    from memmapdict.api.verify import repair, verify
    from memmapdict.loading.builder import build
    from memmapdict.loading.loader import Loader
    from memmapdict.replay import EpisodeBuffer, ReplayBuffer
    from memmapdict.summary.stats import stats

__version__ = "0.2.0"

#: Features are imported on first use, to keep `import memmapdict` light.
_MODULES = {
    "EpisodeBuffer": "replay",
    "Loader": "loading.loader",
    "ReplayBuffer": "replay",
    "build": "loading.builder",
    "convert": "api.convert",
    "copy": "api.copy",
    "export": "api.export",
    "load": "api.load",
    "offload": "activations.offloader",
    "record": "activations.recorder",
    "repair": "api.verify",
    "save_step": "activations.steps",
    "stats": "summary.stats",
    "verify": "api.verify",
}

#: `zip` is public too. Listing it would have `from memmapdict import *` hide the built-in.
__all__ = [
    "EpisodeBuffer",
    "FormatError",
    "Leaf",
    "Loader",
    "MemmapDict",
    "ReplayBuffer",
    "Schema",
    "SchemaError",
    "build",
    "concat",
    "convert",
    "copy",
    "create",
    "export",
    "get_threads",
    "load",
    "native",
    "offload",
    "open",
    "record",
    "repair",
    "save",
    "save_step",
    "set_threads",
    "stack",
    "stats",
    "verify",
]

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'memmapdict' has no attribute {name!r}")
        found = globals()[name] = getattr(_importlib.import_module(f"memmapdict.{_MODULES[name]}"), name)
        return found


def __dir__() -> list[str]:
    return sorted({*__all__, "zip", *(name for name in globals() if name.startswith("__"))})
