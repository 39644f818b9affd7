"""A TensorDict from leaves that are known to fit. The public constructor takes longer than a small gather does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict

from memmapdict.batch.backends import Tree

_MODEL = vars(TensorDict._new_unsafe({}, batch_size=torch.Size()))
_Entries = type(_MODEL.get("_tensordict"))
_new = object.__new__


def _by_hand(leaves: dict[str, Any], size: torch.Size, device: torch.device | None = None) -> Any:
    batch = _new(TensorDict)
    batch.__dict__.update(_device=device, _tensordict=_Entries(leaves), _batch_size=size, _td_dim_names=None)
    return batch


def _by_tensordict(leaves: dict[str, Any], size: torch.Size, device: torch.device | None = None) -> Any:
    return TensorDict._new_unsafe(leaves, batch_size=size, device=device, nested=False)


# Setting the attributes is quicker still, and is done only if they are all that this version of tensordict sets.
_KNOWN: dict[str, Any] = {"_device": None, "_tensordict": {}, "_batch_size": torch.Size(), "_td_dim_names": None}
unchecked = _by_hand if _MODEL == _KNOWN else _by_tensordict


def assemble(tree: Tree, leaves: Sequence[Any], size: torch.Size) -> Any:
    nodes = {}
    for name, at in tree:
        nodes[name] = leaves[at] if type(at) is int else assemble(at, leaves, size)
    return unchecked(nodes, size)
