"""Standing in for a method of one module, where torch has no hook."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

from torch import nn


@contextlib.contextmanager
def override(module: nn.Module, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Inside the block, the method is `around(method, *args, **kwargs)`. A deep copy keeps its class's method."""
    method, own = getattr(module, name), name in vars(module)

    @functools.wraps(getattr(type(module), name))
    def call(called: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if called is module:
            return around(method, *args, **kwargs)
        return getattr(type(called), name)(called, *args, **kwargs)

    vars(module)[name] = MethodType(call, module)
    try:
        yield
    finally:
        if own:
            vars(module)[name] = method
        else:
            del vars(module)[name]
