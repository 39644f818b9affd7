"""Which module serves a codec."""

from __future__ import annotations

import functools
import importlib

from memmapdict.compression.rows import Coder

_MODULES = {"zstd": "zstd", "raw": "raw", "jpeg": "images", "png": "images"}


@functools.cache
def coder_of(name: str) -> Coder:
    return importlib.import_module(f"memmapdict.compression.{_MODULES[name]}")
