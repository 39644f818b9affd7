"""The element types that a leaf can have, by their canonical names."""

from __future__ import annotations

import difflib
import functools
import re
from typing import Any

import numpy as np

from memmapdict.errors import SchemaError

PLAIN = (
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
#: Floats that NumPy knows only through ml_dtypes. A `.npy` header calls them `V2` or `V1`.
EXTENDED = ("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu")
#: One string, byte string or JSON value a row, stored as uint8.
TEXT = ("str", "bytes", "json")
NAMES = (*PLAIN, *EXTENDED, *TEXT)

# `i8` and `u8` are missing on purpose: they count bytes in NumPy and bits in Rust and safetensors.
_ALIASES = {
    "bool": "bool_ boolean b1",
    "int8": "i1",
    "int16": "i2 i16 short",
    "int32": "i4 i32",
    "int64": "i64 long",
    "uint8": "u1 ubyte",
    "uint16": "u2 u16 ushort",
    "uint32": "u4 u32",
    "uint64": "u64",
    "float16": "f2 f16 fp16 half",
    "float32": "f4 f32 fp32 single",
    "float64": "f8 f64 fp64 double",
    "complex64": "c8 cfloat",
    "complex128": "c16 cdouble",
    "bfloat16": "bf16",
    "str": "str_ string text utf8 utf-8",
    "bytes": "bytes_ binary",
}
_SPELLINGS = {spelling: name for name in NAMES for spelling in (name, *_ALIASES.get(name, "").split())}
#: Spellings that have one meaning once their library, or NumPy's byte order mark, is named.
_QUALIFIED = {
    "torch.float": "float32",
    "torch.int": "int32",
    **{f"{order}{kind}8": name for order in "<=" for kind, name in (("i", "int64"), ("u", "uint64"))},
}
_AMBIGUOUS = {
    "float": "float32 (torch's float) or float64 (NumPy's and Python's)",
    "int": "int32 (torch's int) or int64 (NumPy's and Python's)",
    "integer": "int32 or int64",
    "uint": "uint32 or uint64",
    "complex": "complex64 or complex128",
    "byte": "uint8 (torch's byte), int8 (NumPy's) or bytes (a byte string)",
    "i8": "int8 (8 bits) or int64 (8 bytes, as in NumPy)",
    "u8": "uint8 (8 bits) or uint64 (8 bytes, as in NumPy)",
    **dict.fromkeys(("float8", "fp8"), " or ".join(EXTENDED[1:])),
}
_LIBRARY = re.compile(r"^(?:torch|numpy|np|jax\.numpy|jnp|tf|ml_dtypes)\.|^[<=|](?=[biufc]\d)")


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """The NumPy dtype of the stored elements."""
    if name in EXTENDED:
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name))
    return np.dtype("uint8" if name in TEXT else name)


_ABSTRACT = (
    np.generic,
    np.number,
    np.integer,
    np.signedinteger,
    np.unsignedinteger,
    np.inexact,
    np.floating,
    np.complexfloating,
)


def dtype_name(dtype: object) -> str:
    """The canonical name of a torch dtype, a NumPy dtype or scalar type, or a spelling such as `"fp32"`."""
    try:
        return _name(dtype)
    except TypeError:
        raise SchemaError(f"expected a dtype such as float32, found a {type(dtype).__name__}") from None


@functools.lru_cache(maxsize=512, typed=True)
def _name(dtype: object) -> str:
    if isinstance(dtype, str):
        return _from_spelling(dtype)
    if isinstance(dtype, type) and dtype in (bool, int, float, complex, str, bytes):
        return _from_spelling(dtype.__name__)
    if dtype is object:  # that of a json `Leaf`
        return "json"
    if isinstance(dtype, type) and dtype in _ABSTRACT:  # NumPy 1 would pick one of the kind
        advice = "Name one, such as float32 or int64."
        raise SchemaError(f"np.{dtype.__name__} stands for several dtypes", advice=advice)
    if isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic)):
        found = np.dtype(dtype)
        name = {"U": "str", "T": "str", "S": "bytes"}.get(found.kind, found.name)
    elif type(dtype).__module__ == "torch" and type(dtype).__name__ == "dtype":
        name = str(dtype).removeprefix("torch.")
    else:
        raise TypeError
    if name not in NAMES:
        raise SchemaError(f"the dtype {dtype} cannot be stored", advice=f"The dtypes are {', '.join(NAMES)}.")
    return name


def _from_spelling(spelling: str) -> str:
    typed = spelling.strip()
    if re.fullmatch(r"[<>=|]?[US]\d*", typed):  # Lower case would turn NumPy's text, `U4`, into uint32.
        raise SchemaError(f"text has no fixed width here: write str or bytes, not {typed[:60]!r}")
    typed = typed.lower()
    bare = _LIBRARY.sub("", typed)
    name = _QUALIFIED.get(typed) or _SPELLINGS.get(bare)
    if name:
        return name
    if bare in _AMBIGUOUS:
        raise SchemaError(f"the dtype {spelling.strip()!r} is ambiguous", advice=f"Write {_AMBIGUOUS[bare]}.")
    if re.fullmatch(r">[biufc]\d+", typed):
        raise SchemaError(f"the dtype {typed[:60]!r} is big-endian, and leaves are little-endian")
    nearest = difflib.get_close_matches(bare[:60], NAMES, n=1)
    advice = f"Did you mean {nearest[0]}?" if nearest else f"The dtypes are {', '.join(NAMES)}."
    raise SchemaError(f"unknown dtype {spelling[:60]!r}", advice=advice)
