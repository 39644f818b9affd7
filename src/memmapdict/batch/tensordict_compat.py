"""The private parts of tensordict that the core uses. Each is tried once, at import, beside a public way.

Its public constructors check what is known to hold here, and take longer over it than a small gather does.
"""

from __future__ import annotations

import contextlib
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
