"""What differs between builds of Python."""

from __future__ import annotations

import sys
from collections.abc import Callable

#: Without the GIL a reference count is two numbers that are read one after the other, so it cannot show that an
#: object is idle. A free-threaded Python may turn the GIL on at any import, so this is asked each time.
has_gil: Callable[[], bool] = getattr(sys, "_is_gil_enabled", True.__bool__)
