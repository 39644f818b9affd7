"""The private parts of torch and tensordict that the core uses. Each is tried once, at import, beside a public way.

Their public constructors check what is known to hold here, and take longer over it than a small gather does.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict

F = TypeVar("F", bound=Callable[..., Any])
_new, _set, _NO_DIMS = object.__new__, object.__setattr__, torch.Size()


def _state(value: Any) -> Any:
    """All that an object of tensordict's holds."""
    if isinstance(value, dict | list):
        return type(value), {
            at: _state(item) for at, item in (value.items() if isinstance(value, dict) else enumerate(value))
        }
    return (type(value), _state(vars(value))) if hasattr(value, "__dict__") else value


def _if_alike(by_hand: F, public: F, *sample: Any) -> F:
    """Setting attributes by hand is right only if that makes just what this version's constructor does."""
    with contextlib.suppress(Exception):
        if _state(by_hand(*sample)) == _state(public(*sample)):
            return by_hand
    return public


def _public_tensordict(leaves: dict[str, Any], size: torch.Size, device: torch.device | None = None) -> Any:
    if hasattr(TensorDict, "_new_unsafe"):
        return TensorDict._new_unsafe(leaves, batch_size=size, device=device, nested=False)
    return TensorDict(leaves, size, device)


def _own_tensordict(leaves: dict[str, Any], size: torch.Size, device: torch.device | None = None) -> Any:
    batch = _new(TensorDict)
    batch.__dict__ = {"_device": device, "_tensordict": leaves, "_batch_size": size, "_td_dim_names": None}
    return batch


#: A TensorDict of leaves that are known to fit. It may keep the dict itself.
new_tensordict = _if_alike(_own_tensordict, _public_tensordict, {}, _NO_DIMS)


def _public_stack(items: list[Any]) -> Any:
    return NonTensorStack(*map(NonTensorData, items))


def _own_stack(items: list[Any]) -> Any:
    members = []
    for item in items:
        inner, member = _new(TensorDict), _new(NonTensorData)
        inner.__dict__ = {"_device": None, "_tensordict": {}, "_batch_size": _NO_DIMS, "_td_dim_names": None}
        held = {"data": item, "_metadata": None, "_is_non_tensor": True}
        _set(member, "__dict__", {"_tensordict": inner, "_non_tensordict": held, "_is_initialized": True})
        members.append(member)
    stack = _new(NonTensorStack)
    stack.__dict__.update(_STACK, _batch_size=torch.Size([len(members)]), tensordicts=members)
    return stack


_STACK = vars(_public_stack([""]))
#: A NonTensorStack of one dim, of one or more items.
new_stack = _if_alike(_own_stack, _public_stack, ["a", "b"])


def new_jagged(values: torch.Tensor, offsets: torch.Tensor, shortest: int, longest: int) -> torch.Tensor:
    if _NestedTensor is None:
        return torch.nested.nested_tensor_from_jagged(values, offsets, min_seqlen=shortest, max_seqlen=longest)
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


_NestedTensor: Any = None
with contextlib.suppress(ImportError, AttributeError):
    from torch.nested._internal import nested_tensor

    if nested_tensor._load_val_from_tensor(torch.empty(3, 0)) == 3:
        _NestedTensor = nested_tensor.NestedTensor


#: A context in which a subclass of Tensor acts as a plain one.
plainly = torch._C.DisableTorchFunctionSubclass
#: Tells autograd that some tensors were written to.
increment_versions = torch._C._increment_version
#: Whether a tensor is one of `torch.func`'s, which has no storage.
is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
_is_tracing, _is_transforming = torch._C._is_tracing, torch._C._are_functorch_transforms_active


def is_watched() -> bool:
    """Whether `torch.jit.trace` or a transform of `torch.func` is following the calls to torch."""
    return _is_tracing() or _is_transforming()
