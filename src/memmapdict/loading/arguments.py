"""The check on a count that `build` and `Loader` share."""

from __future__ import annotations

import operator
from typing import Any


def whole_number(name: str, value: Any, least: int | None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r:.40}")
    number = operator.index(value)
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number
