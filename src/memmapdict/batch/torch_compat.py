"""The private parts of torch that the library uses. Each has a public way beside it, or an error names the version."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_KNOWN_TORCH, _MISSING = "2.13", object()


def require(library: ModuleType, names: list[str], user: str, known: str = _KNOWN_TORCH) -> None:
    """Raise unless a library has some private names that no public one can replace. Its version `known` has them."""
    for name in names:
        if _find(library, name, _MISSING) is _MISSING:
            package = library.__name__
            raise ImportError(
                f"{user} needs {package}.{name}, which {package} {library.__version__} lacks. "
                f"Install {package} {known}, which has it.",
                name=package,
            )


def _find(owner: Any, name: str, default: Any = None) -> Any:
    try:
        return operator.attrgetter(name)(owner)
    except AttributeError:
        return default


def _private(name: str, public: Callable[..., Any]) -> Callable[..., Any]:
    return _find(torch, name, public)


def _public_jagged(values: torch.Tensor, offsets: torch.Tensor, shortest: int, longest: int) -> torch.Tensor:
    return torch.nested.nested_tensor_from_jagged(values, offsets, min_seqlen=shortest, max_seqlen=longest)


def _own_jagged(values: torch.Tensor, offsets: torch.Tensor, shortest: int, longest: int) -> torch.Tensor:
    jagged = _NestedTensor(values, offsets)
    jagged._metadata_cache = {
        "min_seqlen": _length("min_seqlen", shortest),
        "max_seqlen": _length("max_seqlen", longest),
    }
    return jagged


@functools.lru_cache(1024)
def _length(name: str, length: int) -> torch.Tensor:
    """torch keeps a length as the size of a tensor with no elements, which the constructor marks for its compiler."""
    with torch.inference_mode(False):
        known = {name: torch.empty(length, 0, device="cpu")}
        _NestedTensor(
            torch.empty(0, device="cpu"), torch.zeros(1, dtype=torch.int64, device="cpu"), _metadata_cache=known
        )
    return known[name]


_NestedTensor = _find(torch, "nested._internal.nested_tensor.NestedTensor")


@functools.cache
def jagged_maker() -> Callable[..., torch.Tensor]:
    """`make(values, offsets, shortest, longest)`. Chosen at first use, since trying it may import the compiler."""
    with contextlib.suppress(Exception):
        tried: Any = _own_jagged(torch.empty(3, device="cpu"), torch.tensor([0, 1, 3], device="cpu"), 1, 2)
        if (tried._maybe_min_seqlen, tried._maybe_max_seqlen) == (1, 2):
            return _own_jagged
    return _public_jagged


class _Plainly(TorchFunctionMode):
    """A mode is asked before any subclass is, and `Parameter` answers by calling with subclasses turned off."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        as_parameter: Any = torch.nn.Parameter.__torch_function__
        return as_parameter(func, types, args, kwargs or {})


def _no_version(tensor: torch.Tensor) -> None:
    require(torch, ["Tensor._version"], "noticing a write to a tensor")


#: A context in which a subclass of Tensor acts as a plain one.
plainly = _private("_C.DisableTorchFunctionSubclass", _Plainly)
#: Tells autograd that some tensors were written to.
increment_versions = _private("_C._increment_version", torch.autograd.graph.increment_version)
#: How often a tensor has been written to.
version_of: Callable[..., Any] = operator.attrgetter("_version") if _find(torch.Tensor, "_version") else _no_version
#: Whether a tensor is one of `torch.func`'s, which has no memory of its own.
is_wrapped = _private(
    "_C._functorch.is_functorch_wrapped_tensor", lambda tensor: torch.func.debug_unwrap(tensor) is not tensor
)
_is_tracing = _private("_C._is_tracing", lambda: True)
_is_transforming = _private("_C._are_functorch_transforms_active", lambda: True)


def is_watched() -> bool:
    """Whether `torch.jit.trace` or a transform of `torch.func` may be following the calls to torch."""
    return _is_tracing() or _is_transforming()
