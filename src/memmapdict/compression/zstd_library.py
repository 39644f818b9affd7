"""The two ways to libzstd: zstandard's public interface, and for the C kernel, the functions in its cffi module."""

from __future__ import annotations

import importlib
from typing import Any, NamedTuple


def public() -> Any:
    try:
        import zstandard
    except ImportError as error:
        raise ImportError("the codec zstd needs zstandard: pip install 'memmapdict[zstd]'") from error
    return zstandard


def _private() -> tuple[Any, Any]:
    module = importlib.import_module("zstandard._cffi")
    return module.ffi, module.lib


def address_of(function: str) -> int:
    ffi, lib = _private()
    return int(ffi.cast("uintptr_t", ffi.addressof(lib, function)))


class Digest(NamedTuple):
    """A dictionary in the form that libzstd works with. It lasts as long as its owner. Address 0 is no dictionary."""

    address: int
    owner: Any


def digest(content: bytes, level: int | None) -> Digest:
    """For encoding at a level, or with None for decoding."""
    ffi, lib = _private()
    if level is None:
        owner = ffi.gc(lib.ZSTD_createDDict(content, len(content)), lib.ZSTD_freeDDict)
    else:
        owner = ffi.gc(lib.ZSTD_createCDict(content, len(content), level), lib.ZSTD_freeCDict)
    return Digest(int(ffi.cast("uintptr_t", owner)), owner)
