"""The user's own metadata: plain JSON-like data with string keys."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from memmapdict.errors import SchemaError
from memmapdict.schema.limits import MAX_ATTRS, MAX_DEPTH
from memmapdict.schema.nodes import Bare, brief, fault, is_null, valid_text

_WORDS: dict[str, Any] = {
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
    **dict.fromkeys((".nan", ".NaN", ".NAN"), math.nan),
    **{sign + word: float(sign + "inf") for sign in ("", "+", "-") for word in (".inf", ".Inf", ".INF")},
}
_INT = re.compile(r"[-+]?(0|[1-9][0-9]*(_[0-9]{3})*|0x[0-9a-fA-F]+|0o[0-7]+)")
_FLOAT = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
#: What YAML takes for a key in `{rows: 1,000}` and `{rows:5}`.
_CUT = re.compile(r"[0-9]{3}|[^:]*:.*")
#: Python converts ints of 640 digits to text however it is configured.
_INT_BITS = 2048


def plain_attrs(attrs: object) -> dict[str, Any]:
    """A checked copy of `attrs`, made only of dicts, lists, strings, numbers, bools and None."""
    if is_null(attrs):
        return {}
    if not isinstance(attrs, Mapping):
        raise fault(attrs, f"attrs must be a mapping, found {brief(attrs)}")
    return _PlainCopier().copy(attrs, ())


class _PlainCopier:
    def __init__(self) -> None:
        self.count = 0

    def copy(self, value: Any, path: tuple[str | int, ...]) -> Any:
        self.count += 1
        if self.count > MAX_ATTRS or (isinstance(value, np.ndarray) and value.size > MAX_ATTRS):
            advice = "Store large data as a leaf."
            raise _refuse(value, path, f"attrs are past the limit of {MAX_ATTRS:,} values", advice)
        if isinstance(value, str):
            return _resolve(value, path) if isinstance(value, Bare) else valid_text(value)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int):
            if value.bit_length() > _INT_BITS:
                raise _refuse(value, path, f"the number is past the limit of {_INT_BITS} bits")
            return int(value)
        if isinstance(value, float):
            return float(value)
        if len(path) > MAX_DEPTH:
            raise _refuse(value, path[:1], f"it contains itself, or is nested past the limit of {MAX_DEPTH} levels")
        if isinstance(value, Mapping):
            for name, item in value.items():
                if isinstance(name, Bare) and isinstance(item, Bare) and not item and _CUT.fullmatch(name):
                    advice = "Put a space after each colon, and no thousands separator in a number."
                    raise _refuse(name, path, f"{brief(name)} is a key with no value", advice)
                if not isinstance(name, str):
                    raise _refuse(value, path, f"keys must be strings, found {brief(name)}")
            return {valid_text(name): self.copy(item, (*path, name)) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.copy(item, (*path, at)) for at, item in enumerate(value)]
        # A date or a long double has no plain form that means the same.
        if isinstance(value, np.generic | np.ndarray) and value.dtype.char not in "mMgGV":
            return self.copy(value.tolist(), (*path, 0) if value.dtype.kind == "O" and not value.ndim else path)
        advice = "Use strings, numbers, bools, None, lists and dicts."
        raise _refuse(value, path, f"a {type(value).__name__} cannot be stored", advice)


def _refuse(value: object, path: tuple[str | int, ...], problem: str, advice: str = "") -> SchemaError:
    return fault(value, problem, advice, "attrs" + "".join(f"[{brief(step)}]" for step in path))


def _resolve(text: Bare, path: tuple[str | int, ...]) -> Any:
    """What an unquoted scalar means in YAML 1.2, except that `007` stays text and `1_000` is a number."""
    if is_null(text):
        return None
    if text in _WORDS:
        return _WORDS[text]
    if _INT.fullmatch(text):
        if len(text) > 640 or int(text, 0).bit_length() > _INT_BITS:
            raise _refuse(text, path, f"the number is past the limit of {_INT_BITS} bits")
        return int(text, 0)
    return float(text) if _FLOAT.fullmatch(text) else valid_text(text)


def same_attrs(left: Any, right: Any) -> bool:
    """Equality in which nan equals nan."""
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(same_attrs(item, right[name]) for name, item in left.items())
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(same_attrs, left, right))
    return bool(left == right or (left != left and right != right))
