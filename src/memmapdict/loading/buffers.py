"""The caller's own buffers, which batches are read into one after another."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from memmapdict import system
from memmapdict.batch.backends import get_backend
from memmapdict.batch.buffers import Buffers, mark_changed
from memmapdict.batch.casts import is_tensor, tensor_to_numpy
from memmapdict.batch.numpy_backend import tree_of
from memmapdict.container.memmapdict import MemmapDict
from memmapdict.engine.plan import Plan
from memmapdict.errors import SchemaError
from memmapdict.kernels.types import Array, Shape
from memmapdict.schema import Key, dtype_name, is_tree
from memmapdict.schema.keys import nest, show
from memmapdict.schema.tree import walk
from memmapdict.system import memory_map

Leaves = dict[Key, Any]


class OutputBuffers:
    """Only the buffers' leaves are kept, so what the caller does to the keys of a batch does not affect later ones.

    Filling a slot returns the leaves that no buffer can hold, such as text.
    """

    def __init__(self, buffers: Iterable[Any], batch_size: int) -> None:
        if is_tree(buffers) or _is_dense(buffers) or not isinstance(buffers, Iterable):
            raise TypeError(f"buffers must be a list of batches, not {type(buffers).__name__}")
        self._slots = [_leaves(number, buffer, batch_size) for number, buffer in enumerate(buffers)]
        if not self._slots:
            raise ValueError("buffers is empty. Give at least one batch, or two to load while one is in use.")
        self._check_apart()

    def __len__(self) -> int:
        return len(self._slots)

    def check_fit(self, plan: Plan, shape: Shape, pad: Any) -> None:
        """Raise unless rows can be read into every slot."""
        for slot in range(len(self)):
            Buffers(plan, nest(self._cut(slot, shape[0]).items()), shape, pad, f"buffers[{slot}]")

    def check_shared(self, forked: bool) -> None:
        """Raise unless what a worker process writes will be seen here."""
        for slot, leaves in enumerate(self._slots):
            for key, leaf in leaves.items():
                if is_tensor(leaf) and not leaf.is_cpu:
                    raise ValueError(f"workers cannot fill buffers[{slot}] on {leaf.device}. Use device= to move them.")
                if not ((is_tensor(leaf) and leaf.is_shared()) or (forked and _in_shared_mapping(leaf))):
                    raise ValueError(
                        f"with workers, buffers must be in shared memory, and {show(key)} of buffers[{slot}] is not. "
                        "Make each a TensorDict or a dict of tensors, and call share_memory_() on it or on them."
                    )

    def read(self, slot: int, plan: Plan, numbers: Array, pad: Any) -> Leaves:
        own = self._cut(slot, len(numbers))
        filled = walk(plan.read(numbers, nest(own.items()), pad), unwrap=False)[0]
        return {key: leaf for key, leaf in filled.items() if key not in own}

    def copy(self, slot: int, rows: int, result: Any) -> Leaves:
        """Put a transform's result in a slot."""
        if not is_tree(result):
            raise TypeError(f"with buffers, transform must return a dict or a TensorDict, not {type(result).__name__}")
        own, given = self._cut(slot, rows), walk(result, unwrap=False)[0]
        for key in [*own, *(key for key, leaf in given.items() if _is_dense(leaf))]:
            if _form(own.get(key)) != _form(given.get(key)):
                raise SchemaError(
                    f"buffers hold what transform returns. For {show(key)} it returned {_form(given.get(key))}, and "
                    f"buffers[{slot}] has room for {_form(own.get(key))}. Make it return exactly that for every batch."
                )
        for key, leaf in own.items():
            value = given.pop(key)
            if is_tensor(leaf):
                leaf.detach().copy_(
                    value.detach() if is_tensor(value) else get_backend("torch").column(value.copy(), ())
                )
            else:
                leaf[...] = tensor_to_numpy(value) if is_tensor(value) else value
        return given

    def batch(self, slot: int, shape: Shape, others: Mapping[Key, Any], backend: str) -> Any:
        """What a slot holds, as a batch of the store's kind; as a dict, if the buffers cannot be one."""
        own = self._cut(slot, shape[0])
        if not all(is_tensor(leaf) and leaf.shape[: len(shape)] == shape for leaf in own.values()) or not all(
            hasattr(leaf, "shape") for leaf in others.values()
        ):
            backend = "numpy"
        leaves = {**own, **others}
        return get_backend(backend).assemble(tree_of(list(leaves)), list(leaves.values()), shape)

    def give_up(self, slot: int) -> None:
        """Before a worker process fills a slot, which autograd cannot see."""
        mark_changed(self._slots[slot].values())

    def _cut(self, slot: int, rows: int) -> Leaves:
        return {key: leaf if len(leaf) == rows else leaf[:rows] for key, leaf in self._slots[slot].items()}

    def _check_apart(self) -> None:
        leaves = [(slot, key, leaf) for slot, leaves in enumerate(self._slots) for key, leaf in leaves.items()]
        spans = sorted((*_span(leaf), number) for number, (_, _, leaf) in enumerate(leaves) if 0 not in leaf.shape)
        for at, (device, _, stop, number) in enumerate(spans):
            for other in itertools.takewhile(lambda span, end=(device, stop): span[:2] < end, spans[at + 1 :]):  # type: ignore[misc]
                (slot, key, leaf), (other_slot, other_key, other_leaf) = leaves[number], leaves[other[3]]
                if device != "cpu" or np.shares_memory(_as_array(leaf), _as_array(other_leaf)):
                    raise ValueError(
                        f"{show(key)} of buffers[{slot}] and {show(other_key)} of buffers[{other_slot}] share memory, "
                        "so one would overwrite the other. Allocate each on its own; [batch] * 2 is one batch twice."
                    )


def _leaves(number: int, buffer: Any, batch_size: int) -> Leaves:
    if isinstance(buffer, MemmapDict):
        raise TypeError(f"buffers[{number}] is a view of a store. store.read(slice({batch_size})) gives a copy.")
    if not is_tree(buffer) or hasattr(buffer, "tensordicts"):
        raise TypeError(f"buffers[{number}] must be a TensorDict or a dict of tensors, not {type(buffer).__name__}")
    leaves = {key: leaf for key, leaf in walk(buffer, unwrap=False)[0].items() if _is_dense(leaf)}
    for key, leaf in leaves.items():
        if leaf.shape[:1] != (batch_size,):
            raise SchemaError(f"{show(key)} of buffers[{number}] is {_form(leaf)}, and batch_size is {batch_size}")
        if hasattr(leaf, "_handout") or memory_map.MemoryMap.of_array(leaf):
            raise ValueError(
                f"{show(key)} of buffers[{number}] is a view of a store, whose rows each batch would overwrite. "
                f"store.read(slice({batch_size})) gives a copy."
            )
    return leaves


def _is_dense(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) or (is_tensor(leaf) and not leaf.is_nested)


def _form(leaf: Any) -> str:
    if _is_dense(leaf):
        return f"{dtype_name(leaf.dtype)}{list(leaf.shape)}"
    return "nothing" if leaf is None else f"a {type(leaf).__name__}"


def _as_array(leaf: Any) -> Array:
    return tensor_to_numpy(leaf) if is_tensor(leaf) else leaf


def _span(leaf: Any) -> tuple[str, int, int]:
    """The device, and the addresses that a leaf lies between."""
    if is_tensor(leaf) and not leaf.is_cpu:
        return str(leaf.device), leaf.data_ptr(), leaf.data_ptr() + 1
    array = _as_array(leaf)
    reach = [(size - 1) * step for size, step in zip(array.shape, array.strides, strict=True)]
    start = memory_map.address_of(array) + sum(step for step in reach if step < 0)
    return "cpu", start, start + sum(map(abs, reach)) + array.itemsize


def _in_shared_mapping(leaf: Any) -> bool:
    """As an array on `multiprocessing.shared_memory` or on `mmap.mmap(-1, size)` is."""
    return system.is_shared_memory(*_span(leaf)[1:])
