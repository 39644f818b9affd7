"""Finding the values that are one in memory."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from memmapdict.batch.casts import check_storage, is_tensor
from memmapdict.container.leaf import Leaf
from memmapdict.errors import SchemaError
from memmapdict.remote.store import AnyStore
from memmapdict.schema import Field, Key, dtype_name
from memmapdict.schema.field import with_its_codec
from memmapdict.schema.keys import show
from memmapdict.system.memory_map import address_of

#: A list with more items than this is data, and is one leaf if it can be. The arrays in a shorter one stay apart.
LONG_LIST = 1000


def owners_of(leaves: Mapping[Key, Any], fields: Mapping[Key, Field]) -> dict[Key, Key]:
    """For each leaf whose value an earlier one has too, that one."""
    first: dict[Hashable, Key] = {}
    owners = {}
    for key, field in fields.items():
        if (memory := _memory_of(key, leaves[key])) and (owner := first.setdefault(memory, key)) != key:
            if field != fields[owner]:
                problem = f"{show(key)} is {with_its_codec(field)}, and is tied to {show(owner)}, which is not"
                raise SchemaError(problem, advice="Give both the same codec.")
            owners[key] = owner
    _check_lists(leaves, first)
    return owners


def _check_lists(leaves: Mapping[Key, Any], first: Mapping[Hashable, Key]) -> None:
    listed = [(key, memory) for key, value in leaves.items() for memory in _in_lists(key, value)]
    counts = collections.Counter(memory for _, memory in listed)
    for key, memory in listed:
        if memory in first or counts[memory] > 1:
            raise SchemaError(f"{show(key)} has a tied tensor among its rows", advice="Give it a key of its own.")


def _in_lists(key: Key, value: Any) -> Iterator[Hashable]:
    if isinstance(value, list | tuple) and len(value) <= LONG_LIST:
        for item in value:
            yield from [memory] if (memory := _memory_of(key, item)) else _in_lists(key, item)


def _memory_of(key: Key, value: Any) -> Hashable | None:
    """Equal for the same elements in the same order: not for a part, a transpose or a cast. None for no elements."""
    if isinstance(value, Leaf):
        source, name = value._plan.source, value._plan.key
        owner = dict(source.identity.tied).get(name, name) if isinstance(source, AnyStore) else name
        return id(source), owner, id(value._rows)
    if isinstance(value, np.ndarray) and value.size and value.dtype.kind not in "OT":
        return _span(
            "cpu", address_of(value), dtype_name(value.dtype), value.shape, value.strides
        ), value.dtype.isnative
    if not is_tensor(value) or not value.numel():
        return None
    if not check_storage(value, key) or value.is_quantized or value.is_conj() or value.is_neg() or not value.data_ptr():
        return id(value)
    strides = [stride * value.element_size() for stride in value.stride()]
    return _span(str(value.device), value.data_ptr(), dtype_name(value.dtype), tuple(value.shape), strides), True


def _span(device: str, address: int, dtype: str, shape: tuple[int, ...], strides: Any) -> Hashable:
    return device, address, dtype, shape, tuple(stride for size, stride in zip(shape, strides, strict=True) if size > 1)
