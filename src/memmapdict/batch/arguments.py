"""Checks of the numbers that users pass to the features."""

from __future__ import annotations

import math
import numbers
import operator
from typing import Any


def check_int(name: str, value: Any, least: float = 1, most: float = 1 << 48) -> int:
    if type(value) is not int:
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be an int, not {value!r:.40}")
        value = operator.index(value)
    if not least <= value <= most:
        bound = f"at least {least}" if value < least else f"at most {most:,}"
        raise ValueError(f"{name} must be {bound}, not {value:,}")
    return value


def check_float(name: str, value: Any, most: float = math.inf) -> float:
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
        raise TypeError(f"{name} must be a number, not {value!r:.40}")
    if not 0 <= float(value) <= most or value == math.inf:
        raise ValueError(f"{name} must be {'finite and 0 or more' if most > 1 else 'from 0 to 1'}, not {value}")
    return float(value)
