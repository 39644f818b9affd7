"""Finding the leaves in what a user passes as a batch."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

from memmapdict.batch.casts import is_tensor, to_numpy
from memmapdict.errors import SchemaError
from memmapdict.schema import Field, Key, is_tree
from memmapdict.schema.series import is_series, items_of_series, lineage
from memmapdict.schema.tree import walk


def holds_keys(value: object) -> bool:
    return is_tree(value) or hasattr(value, "_lazy_leaves")


def json_keys(fields: Mapping[Key, Field]) -> frozenset[Key]:
    """The keys at which a dict is a value, and no group."""
    return frozenset(key for key, field in fields.items() if field.dtype == "json")


def leaves_of(batch: Any, whole: Container[Key] = ()) -> tuple[dict[Key, Any], list[Key]]:
    """The leaves and the empty groups of a dict, a TensorDict or a store, or of any nesting of them.

    `whole` has the `json_keys` of the fields that they are for.
    """
    if hasattr(type(batch), "_lazy_leaves"):
        return batch._lazy_leaves()
    if not is_tree(batch):
        raise TypeError(f"a batch is a dict, a TensorDict or a MemmapDict, not {type(batch).__name__}")
    leaves, groups = walk(batch, True, whole=whole)
    for key in [key for key, value in leaves.items() if hasattr(type(value), "_lazy_leaves")]:
        inner, empty = leaves.pop(key)._lazy_leaves()
        leaves.update({key + name: leaf for name, leaf in inner.items()})
        groups += [key + name for name in ((), *empty)]
    return leaves, groups


def is_buffer(value: Any) -> bool:
    """Whether this is a `ReplayBuffer` or an `EpisodeBuffer`, which are of a higher layer."""
    return "memmapdict.Buffer" in lineage(value.__class__)


def with_dtype(key: Key, value: Any) -> Any:
    """The value for a new leaf, or its numbers where it does not show their dtype: an image, a quantized tensor."""
    if is_buffer(value):
        raise SchemaError(
            f"{type(value).__name__} is a handle on a buffer, and not its rows",
            advice="Copy it with buffer.snapshot(path), or pass its rows, oldest first: buffer[:].",
        )
    if is_series(value.__class__):
        return items_of_series(value, key)
    if is_tensor(value) and value.is_quantized:
        return value.dequantize()
    if hasattr(value, "__array_interface__") and not hasattr(value, "dtype"):
        return to_numpy(value, key)
    return value
