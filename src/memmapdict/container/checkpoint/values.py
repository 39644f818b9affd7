"""Plain values as JSON that keeps their kinds. A list in it is a kind, and then the parts of the value."""

from __future__ import annotations

import base64
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from memmapdict.container.checkpoint.kinds import MAPPINGS, SEQUENCES, kind_of
from memmapdict.schema import dtype_name
from memmapdict.schema.dtypes import TEXT, numpy_dtype
from memmapdict.schema.limits import MAX_DEPTH

#: Stands for an item that is a leaf or a group. The names that lead to it follow.
AT = "at"
_SURROGATE = re.compile("[\ud800-\udfff]")
#: A reader in any language takes these ints exactly.
_MOST_EXACT = 2**53


class NotPlain(Exception):
    """A value is an array, or is nothing that can be stored; or it has such a thing in it."""


def encode(value: Any, check: Callable[[Any], None] = lambda value: None, depth: int = 0) -> Any:
    """`check` sees every part first, and may raise `NotPlain` for it."""
    check(value)
    kind = kind_of(value)
    if depth > MAX_DEPTH:
        raise NotPlain
    if kind in SEQUENCES:
        return [kind, *(encode(item, check, depth + 1) for item in value)]
    if kind in MAPPINGS:
        return mapping(value, ((encode(name), encode(item, check, depth + 1)) for name, item in value.items()))
    if kind == "array" and value.dtype.kind in "US":
        return ["texts", value.dtype.kind, list(value.shape), *map(encode, value.ravel().tolist())]
    return _scalar(value, kind)


def mapping(value: Any, pairs: Iterable[tuple[Any, Any]]) -> list[Any]:
    """A dict whose keys and items are encoded already. A module's state has the versions of its parts beside them."""
    parts = [part for pair in pairs for part in pair]
    if isinstance(value, MAPPINGS["OrderedDict"]) and hasattr(value, "_metadata"):
        return ["state_dict", encode(value._metadata), *parts]
    return [kind if (kind := kind_of(value)) in MAPPINGS else "dict", *parts]


def _scalar(value: Any, kind: str) -> Any:
    match kind:
        case "plain" if isinstance(value, str):
            text = str.__str__(value)
            return ["str", _text(text.encode(errors="surrogatepass"))] if _SURROGATE.search(text) else text
        case "plain" | "bytearray" if value is not None:
            return ["bytes" if kind == "plain" else kind, _text(value)]
        case "plain" | "bool":
            return value
        case "int":
            return int(value) if abs(value) <= _MOST_EXACT else [kind, hex(value)]
        case "float":
            return float(value) if math.isfinite(value) else [kind, repr(float(value))]
        case "complex":
            return [kind, encode(value.real), encode(value.imag)]
        case "range":
            return [kind, *map(encode, (value.start, value.stop, value.step))]
        case "scalar" if value.dtype.kind in "US":
            return [kind, dtype_name(value.dtype), encode(value.item())]
        case "scalar" if value.dtype.char not in "mMgG" and not isinstance(value, np.void):
            return [kind, dtype_name(value.dtype), encode(value.tobytes())]
    raise NotPlain


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def decode(node: Any) -> Any:
    """What is not as `encode` leaves it raises ValueError, TypeError or the like. No name in it is ever imported."""
    match node:
        case None | bool() | int() | float() | str():
            return node
        case [str(kind), *parts] if kind in SEQUENCES:
            return SEQUENCES[kind](list(map(decode, parts)))
        case [str(kind), *_] if is_mapping(kind):
            found, pairs = empty_mapping(node)
            for name, item in pairs:
                found[name] = decode(item)
            return found
        case ["int", str(digits)]:
            return int(digits, 16)
        case ["float", str(word)]:
            return float(word)
        case ["complex", real, imaginary]:
            return complex(decode(real), decode(imaginary))
        case ["range", *ends]:
            return range(*map(decode, ends))
        case ["bytes" | "bytearray" | "str" as kind, str(text)]:
            data = base64.b64decode(text, validate=True)
            return (
                data
                if kind == "bytes"
                else bytearray(data)
                if kind == "bytearray"
                else data.decode(errors="surrogatepass")
            )
        case ["scalar", str(name), data]:
            return (
                np.array(decode(data))[()]
                if name in TEXT
                else np.frombuffer(decode(data), numpy_dtype(dtype_name(name)))[0]
            )
        case ["texts", "U" | "S" as kind, list(shape), *texts]:
            return np.array(list(map(decode, texts)), kind).reshape(shape)
    raise ValueError(node)


def is_mapping(kind: str) -> bool:
    return kind in MAPPINGS or kind == "state_dict"


def empty_mapping(node: list[Any]) -> tuple[dict[Any, Any], list[tuple[Any, Any]]]:
    """A dict of the node's kind, and the keys that belong in it, each with its item still encoded."""
    kind, *parts = node
    found = MAPPINGS["OrderedDict" if kind == "state_dict" else kind]()
    if kind == "state_dict":
        found._metadata = decode(parts.pop(0))
    return found, list(zip(map(decode, parts[::2]), parts[1::2], strict=True))
