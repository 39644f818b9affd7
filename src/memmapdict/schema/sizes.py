"""Sizes and shapes, as people type them. What could mean two things is refused."""

from __future__ import annotations

import contextlib
import operator
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from memmapdict.errors import SchemaError
from memmapdict.schema.limits import MAX_BYTES, MAX_DIMS
from memmapdict.schema.nodes import brief, fault, is_null, within

_DIGITS = re.compile("[1-9][0-9]{0,18}")
_NUMBER = re.compile(r"\+?[0-9]+(_[0-9]+)*(\.[0-9]*)?([eE][+-]?[0-9]{1,2})?")
_THOUSANDS = re.compile(r"[0-9]{1,3}([,.'\s\u2019][0-9]{3})+")
_WRAPPED = re.compile(r"(?:torch\.Size)?\(\[(.*)\]\)|\((.*)\)|\[(.*)\]", re.DOTALL)
_PLACEHOLDER = re.compile(r"[A-Za-z_]+|:|\.\.\.")
_VARIES = ("null", "none", "~", "-1", "?", "*")


def as_batch_size(value: object) -> tuple[int, ...]:
    """A batch size from an int, a sequence of ints or a `torch.Size`."""
    try:
        parts = split(value)
        if len(parts) and _varies(parts[0]):
            advice = "For a store that grows, leave the batch size out, or start it with 0."
            raise fault(parts[0], f"expected a whole number, 0 or more, found {brief(parts[0])}", advice)
        return tuple(map(size, parts))
    except SchemaError as error:
        raise within(error, value, "batch_size") from None


def fixed_shape(value: object) -> tuple[int, ...]:
    return tuple(size(part) for part in split(value))


def row_shape(value: object) -> tuple[int | None, ...]:
    """A shape in which a size may vary."""
    return tuple(None if _varies(part) else _row_size(part) for part in split(value))


def _row_size(part: object) -> int:
    if isinstance(part, Mapping) or (isinstance(part, str) and _PLACEHOLDER.fullmatch(part)):  # YAML reads ? as a key
        raise fault(part, f"expected a whole number, found {brief(part)}", "For a size that varies by row, write null.")
    return size(part)


def split(value: Any) -> Sequence[Any]:
    """One item for each dim: from a list, a lone size, or text such as `(3, 64, 64)` or `3x64x64`."""
    if isinstance(value, str):
        parts: Sequence[Any] = _split_text(value)
    elif isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim == 1):
        parts = value  # type: ignore[assignment]
    else:
        parts = [value]
    if len(parts) > MAX_DIMS:
        raise fault(value, f"there are {len(parts):,} dims, and the limit is {MAX_DIMS}")
    return parts


def _split_text(value: str) -> list[str]:
    text = value.strip()
    if wrapped := _WRAPPED.fullmatch(text):
        text = next(inner for inner in wrapped.groups() if inner is not None).strip()
        if not text:
            return []
    elif _THOUSANDS.fullmatch(text):
        return [value]
    if "," in text:
        return [part.strip() for part in text.removesuffix(",").split(",")]
    if re.fullmatch(r"(?!0[xX])[-0-9\s]+([xX\xd7*][-0-9\s]+)+", text):
        return [part.strip() for part in re.split("[xX\xd7*]", text)]
    return [text if wrapped else value]


def _varies(part: object) -> bool:
    if isinstance(part, str):
        return part.lower() in _VARIES
    return part is None or (isinstance(part, int | np.integer) and bool(part == -1))


def size(value: Any) -> int:
    """A whole number, 0 or more. `1e6` and `1_000_000` are a million."""
    number = None
    if isinstance(value, str):
        number = _from_text(value)
    elif isinstance(value, float):
        number = int(value) if value.is_integer() else None
    elif not isinstance(value, bool | np.bool_):
        with contextlib.suppress(TypeError):
            number = operator.index(value)
    if number is None or number < 0:
        raise fault(value, f"expected a whole number, 0 or more, found {brief(value)}")
    if number > MAX_BYTES:
        raise fault(value, f"{brief(value)} is past the limit of {MAX_BYTES:,}")
    return number


def _from_text(value: str) -> int | None:
    text = value.strip()
    if _DIGITS.fullmatch(text):
        return int(text)
    if is_null(value) or len(text) > 60:
        return None
    if _THOUSANDS.fullmatch(text):
        digits = re.findall("[0-9]+", text)
        advice = f"Write {''.join(digits)} for one number, and put commas and [...] around several."
        raise fault(value, f"{brief(value)} seems to have a thousands separator", advice)
    if re.fullmatch("0[0-9]+", text):
        advice = "If a comma before it is a thousands separator, leave it out: write 1000000 or 1_000_000."
        raise fault(value, f"{brief(value)} has a leading zero", advice)
    if re.fullmatch(r"[0-9]+([\s;:]+[0-9]+)+", text):
        raise fault(value, f"{brief(value)} is not one number", "Separate sizes with commas, as in [3, 64, 64].")
    if not _NUMBER.fullmatch(text):
        return None
    numerator, denominator = Decimal(text).as_integer_ratio()
    return numerator if denominator == 1 else None
