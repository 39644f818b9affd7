"""The keys and fields of a batch: what is built from columns on the way out, and checked on the way in."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from memmapdict import kernels
from memmapdict.batch.backends import get_backend
from memmapdict.batch.image_files import join_image_dicts
from memmapdict.batch.image_value import passes_through
from memmapdict.batch.leaves import holds_keys, json_keys, leaves_of
from memmapdict.batch.numpy_backend import NumpyBackend, tree_of
from memmapdict.batch.padding import SIZES, padded
from memmapdict.batch.ragged_value import leading_size
from memmapdict.batch.values import encode, value_for
from memmapdict.errors import SchemaError
from memmapdict.kernels.interface import BatchFormat, Tree
from memmapdict.kernels.reasons import NeedsChecking
from memmapdict.kernels.types import Shape, row_type
from memmapdict.lazy import lazy
from memmapdict.schema import Field, Key
from memmapdict.schema.keys import show, suggestion


class BatchType:
    """A *column* is the rows of one leaf. Columns are always in the order of `fields`."""

    def __init__(self, fields: Mapping[Key, Field], groups: Mapping[Key, str | None], backend: str = "numpy") -> None:
        self.fields, self.groups, self.backend_name = fields, groups, backend

    @lazy
    def backend(self) -> NumpyBackend:
        return get_backend(self.backend_name)

    @lazy
    def tree(self) -> Tree:
        return tree_of(self.fields, self.groups)

    @lazy
    def dense(self) -> bool:
        return not any(field.varying_dims for field in self.fields.values())

    @lazy
    def row_bytes(self) -> int:
        """The size of a row of the dense leaves."""
        return sum(field.fixed_items * field._itemsize for field in self.fields.values() if not field.varying_dims)

    @lazy
    def format(self) -> BatchFormat:
        """What the kernels know of a batch. Variable rows are never in a form that they can take."""
        fields: Any = self.fields.values() if self.dense else ()
        leaves = tuple(row_type(field.numpy, field.shape) for field in fields)
        return kernels.BatchFormat(leaves, self._accepted if self.dense else None)

    @lazy
    def json_keys(self) -> frozenset[Key]:
        return json_keys(self.fields)

    @lazy
    def _images(self) -> set[Key]:
        return {name for name, field in self.fields.items() if field._has_image_codec}

    @property
    def _accepted(self) -> Tree | int:
        return self.tree

    def build(self, columns: Sequence[Any], shape: Shape, pad: Any = None) -> Any:
        """The batch that the user gets."""
        if pad is None:
            return self.backend.batch(self.tree, columns, shape)
        found = padded(dict(zip(self.fields, columns, strict=True)), shape, pad)
        return self.backend.batch(tree_of(found, self.groups), list(found.values()), shape)

    def check(self, batch: Any, shape: Shape, most_bytes: float = math.inf) -> tuple[list[Any], int]:
        """New rows with every key, as columns to scatter, and the first size of `shape`. If that is -1, it is counted.

        A column is bytes, an array or a `Ragged`, has every row or the one that they all get, and may share memory with
        the batch. Past `most_bytes` each is a `Value`, which is converted and checked only as it is streamed.
        """
        try:
            return self.format.pack(batch, shape, False)
        except NeedsChecking:
            pass
        given = self.leaves_of(batch, every=True)
        if shape[:1] == (-1,):
            shape = (self._count_rows(given, len(shape)), *shape[1:])
        # A variable row counts as 256 bytes and an image file as a megabyte, since their sizes are not known yet.
        row_bytes = self.row_bytes + (0 if self.dense else 256)
        for name in self._images:
            row_bytes += passes_through(self.fields[name], given[name], shape) << 20
        large = math.prod(shape) * row_bytes > most_bytes
        convert = value_for if large else encode
        columns = [convert(name, field, given[name], shape) for name, field in self.fields.items()]
        return columns, shape[0] if shape else 1

    def leaves_of(self, batch: Any, every: bool) -> dict[Key, Any]:
        """The values of a batch by name. Raises if a name is not a leaf's; with `every`, also if a leaf is left out."""
        given = leaves_of(batch, self.json_keys)[0]
        if given.keys() == self.fields.keys():
            return given
        if self._images:
            given = join_image_dicts(given, self._images.__contains__)
        self.check_unpadded(given)
        while tuples := [name for name, value in given.items() if type(value) is tuple and self._numbered(name)]:
            for name in tuples:  # a value of Gymnasium's Tuple space
                members = {(*name, str(at)): member for at, member in enumerate(given.pop(name))}
                given |= leaves_of(members, self.json_keys)[0]
        for name in given:
            if name in self.groups:
                raise SchemaError(f"{show(name)} is a group, so its value must be a dict or a TensorDict")
            if name not in self.fields:
                raise self.missing(name)
        if every and (missing := [show(name) for name in self.fields if name not in given]):
            raise SchemaError(f"new rows need every key, and these lack {', '.join(missing[:8])}")
        return given

    def check_unpadded(self, given: Mapping[Key, Any]) -> None:
        """Raise if a variable leaf comes with the sizes that `pad` gave it, at the top or in any of its groups."""
        for sizes in [name for name in given if SIZES in name and name not in self.fields]:
            for leaf in [sizes[:at] + sizes[at + 1 :] for at, part in enumerate(sizes) if part == SIZES]:
                if leaf in given and leaf in self.fields and self.fields[leaf].varying_dims:
                    advice = "A padded batch cannot be written back: its padding would be too. Read it without `pad`."
                    raise self.missing(sizes, advice)

    def values_of(self, batch: Any) -> dict[Key, Any]:
        """For an overwrite: `leaves_of`, or a scalar for every leaf."""
        if holds_keys(batch):
            return self.leaves_of(batch, every=False)
        if not isinstance(batch, int | float | complex) and getattr(batch, "ndim", None) != 0:
            raise TypeError(
                f"rows are set from a dict, a TensorDict, a MemmapDict or a scalar, not {type(batch).__name__}"
            )
        return dict.fromkeys(self.fields, batch)

    def suggestion(self, name: Key) -> str:
        return suggestion(name, [*self.fields, *self.groups])

    def missing(self, name: Key, advice: str | None = None) -> KeyError:
        return KeyError(f"no key {show(name)}. {advice or self.suggestion(name)}")

    def _numbered(self, group: Key) -> bool:
        return (*group, "0") in self.fields or (*group, "0") in self.groups

    def _count_rows(self, given: Mapping[Key, Any], batch_dims: int) -> int:
        for name, field in self.fields.items():
            if (count := leading_size(given[name], field, batch_dims)) is not None:
                return count
        name, first = next(iter(self.fields.items()), (("",), None))
        raise SchemaError(
            f"no value has one more dim than its field, to count the rows: a row of {show(name)} is {first}",
            advice="One row goes to append(), or in a buffer to add().",
        )
