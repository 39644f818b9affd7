"""`.npy` headers: writing ours, which fill 4,096 bytes, and reading anyone's."""

from __future__ import annotations

import ast
import functools
import re
import warnings
from typing import Any, NamedTuple

import numpy as np

from memmapdict.errors import FormatError, warn
from memmapdict.schema.dtypes import EXTENDED, numpy_dtype

MAGIC = b"\x93NUMPY"
DATA_OFFSET = 4096
#: The longest header that is read. NumPy refuses one of over 10,000 characters.
MOST_HEADER_BYTES = 65536
#: The `L` that Python 2 wrote after each size; and strings, in which such a letter stays.
_LONG = re.compile(r"""('[^']*'|"[^"]*")|(?<=[0-9])L""")


class Header(NamedTuple):
    descr: Any
    fortran_order: bool
    shape: tuple[int, ...]
    offset: int


@functools.cache
def descr_of(dtype: str) -> str:
    if dtype in EXTENDED:
        return "|V2" if dtype == "bfloat16" else "|V1"
    return np.dtype(numpy_dtype(dtype)).newbyteorder("<").str


@functools.lru_cache(maxsize=1024)
def header(descr: str, shape: tuple[int, ...]) -> bytes:
    text = f"{{'descr': '{descr}', 'fortran_order': False, 'shape': {shape}, }}".encode()
    return MAGIC + b"\x01\x00" + (DATA_OFFSET - 10).to_bytes(2, "little") + text.ljust(DATA_OFFSET - 11) + b"\n"


def is_header(data: bytes) -> bool:
    try:
        parse(data, "")
    except FormatError:
        return False
    return True


def is_raw(start: bytes) -> bool:
    """Whether a file that starts so has no header, as `np.memmap` writes it: not even a damaged one, or another's."""
    other = start.startswith((b"PK\x03\x04", b"version https://git-lfs"))
    return not (other or MAGIC.startswith(start[:6]) or b"'descr'" in start[:32])


def warn_if_more(path: str, following: bytes) -> None:
    """`following` is what comes after the array: `np.save` on an open file puts the next one there."""
    if following.startswith(MAGIC):
        warn(
            f"{path}: more arrays follow the first, and only that is read. To get them all, call np.load on one open "
            "file until it ends, and give them to md.save().",
            UserWarning,
        )


def parse(data: bytes, origin: str) -> Header:
    """The header at the start of `data`."""
    if data[:6] != MAGIC or len(data) < 12:
        cause = "is cut off inside its header" if MAGIC.startswith(data[:6]) else "does not start as a .npy file does"
        raise FormatError(f"{origin} {cause}")
    if data[6] not in (1, 2, 3):
        raise FormatError(f"{origin}: .npy version {data[6]}.{data[7]} is unknown")
    start = 10 if data[6] == 1 else 12
    offset = start + int.from_bytes(data[8:start], "little")
    if offset > MOST_HEADER_BYTES <= len(data):
        raise FormatError(f"{origin}: the header claims {offset:,} bytes, and the limit is {MOST_HEADER_BYTES:,}")
    if offset > len(data):
        raise FormatError(f"{origin}: the header claims {offset:,} bytes. It is cut off or damaged.")
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes in strings, which damage can make
            text = data[start:offset].decode("utf-8" if data[6] == 3 else "latin1").strip()
            found = ast.literal_eval(_LONG.sub(r"\1", text) if "L" in text else text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, OverflowError):
        found = None
    if (
        not isinstance(found, dict)
        or found.keys() != {"descr", "fortran_order", "shape"}
        or not isinstance(found["fortran_order"], bool)
        or not isinstance(found["shape"], tuple)
        or not all(type(size) is int and 0 <= size < 1 << 63 for size in found["shape"])
    ):
        raise FormatError(f"{origin}: the .npy header is damaged")
    return Header(found["descr"], found["fortran_order"], found["shape"], offset)
