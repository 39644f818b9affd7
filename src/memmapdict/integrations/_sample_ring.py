"""Reading and writing TorchRL's samples in a ring, by their index in the storage."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tensordict import is_tensor_collection

from memmapdict.batch.torch_backend import to_tensor
from memmapdict.batch.values import encode
from memmapdict.integrations._indices import as_tuple, is_integer_array
from memmapdict.integrations._journaled_ring import JournaledRing
from memmapdict.integrations._lazy_rows import LazyRows
from memmapdict.integrations._pytrees import indexed
from memmapdict.integrations._samples import INDEX, Samples, bytes_in, part_of, value_of
from memmapdict.kernels.types import Array
from memmapdict.replay.ring import Ring
from memmapdict.schema import Key

_BLOCK_BYTES = 1 << 26


class SampleRing(JournaledRing):
    """An index is on the CPU. With `ndim` above 1, its later entries go into a row."""

    def __init__(self, ring: Ring, samples: Samples) -> None:
        super().__init__(ring)
        self.samples = samples

    def get(self, index: Any) -> Any:
        parts = as_tuple(index)
        if 0 < len(parts) <= 1 + len(self.samples.inner) and all(map(is_integer_array, parts)):
            arrays = [part.numpy() if isinstance(part, torch.Tensor) else part for part in parts]
            shape = arrays[0].shape if len(arrays) == 1 else np.broadcast_shapes(*(array.shape for array in arrays))
            return self.samples.build(self.read(self._gather, arrays), shape, len(arrays) - 1)
        self.store.before_write()
        if isinstance(index, slice) and index.step is None:
            self.settle()
            view = self.view(self.length, index)
        else:
            view = self.read(lambda: indexed(self.view(self.length), index))
        # Locked, so that assigning a key raises, where it would change this view alone.
        return view.lock_() if isinstance(index, slice) and is_tensor_collection(view) else view

    def view(self, length: int, span: slice = slice(None)) -> Any:
        """A span of the first `length` slots, with nothing read."""
        places = range(length)[span]
        columns = [
            LazyRows.of(self, key, places, self.overwrite)
            if key in self.coded
            else self.store.array(key)[:length][span]
            for key in self.fields
        ]
        return self.samples.build(columns, (len(places),))

    def add(self, data: Any, batch_dims: int, expected: Any = None, stamp: bool = False) -> Array:
        """Add rows and return their indices, which must be the `expected` ones. `stamp` puts them in `index` too."""
        columns, count = self.samples.columns(data, batch_dims, stamp)
        if self.coded:  # before the lock
            columns = self.store.encode([key for key in self.fields if not (stamp and key == INDEX)], columns, count)

        def write() -> Array:
            places = self.next_slots(count)
            if expected is not None and not np.array_equal(expected.numpy(), places):
                raise ValueError(
                    f"{self.ring.path}: the next row goes at index {self.written % self.capacity:,}, and the writer "
                    "has another cursor. Give the buffer writer=MemmapDictWriter()."
                )
            if stamp:
                columns.insert(list(self.fields).index(INDEX), self.samples.index_column(places))
            if count:
                self.append(columns, count)
            return places

        return self.write(write)

    def overwrite(self, index: Any, leaves: Mapping[Key, Any]) -> None:
        inner = self.samples.inner
        self.samples.check_known(leaves)

        def write() -> None:
            rows = torch.empty((self.length, *inner, 0), device="cpu")
            places = rows[(*as_tuple(index), Ellipsis, slice(None))]
            shape, checked = tuple(places.shape[:-1]), {}
            for key, leaf in leaves.items():
                field = replace(self.fields[key], shape=self.fields[key].shape[len(inner) :])
                column: Any = encode(key, field, value_of(leaf), shape)
                checked[key] = column.copy() if isinstance(column, np.ndarray) else column
            if coded := {key: checked.pop(key) for key in leaves if key in self.coded}:
                self.update(*self._whole_rows(index, coded))
            self.write(in_place, checked)

        def in_place(columns: Mapping[Key, Array]) -> None:
            for key, column in columns.items():
                to_tensor(self.store.array(key)[: self.length])[index] = to_tensor(column)
            self.changed()

        self.under_lock(write)

    def refill(self, rows: Any, cursor: int) -> None:
        """Replace all rows with these, each at its index, and move the cursor."""
        leaves = self.samples.leaves_of(rows)
        length = value_of(next(iter(leaves.values()))).shape[0]
        if length > self.capacity or cursor != length % self.capacity != 0:
            raise ValueError(f"the state is of a storage with another max_size than that of {self.ring.path}")
        block = max(_BLOCK_BYTES * length // max(sum(map(bytes_in, leaves.values())), 1), 1)
        # In a full storage, writing the newest rows once more brings the cursor to its place.
        stops = (length, cursor) if length == self.capacity else (length,)
        spans = [slice(start, min(start + block, stop)) for stop in stops for start in range(0, stop, block)]

        def columns(span: slice) -> tuple[list[Array], int]:
            return self.samples.checked({key: part_of(leaf, span) for key, leaf in leaves.items()}, 1)

        def write() -> None:
            self.empty()
            for span in spans:
                self.append(*columns(span))

        for span in spans:
            columns(span)
        self.write(write)

    def _gather(self, arrays: list[Array]) -> list[Any]:
        length, places = self.length, arrays[0].astype(np.int64, copy=False)
        if places.size:
            low, high = places.min(), places.max()
            if low < -length or high >= length:
                raise IndexError(f"index {high if high >= length else low} is out of range for {length:,} rows")
            places = places % length if low < 0 else np.ascontiguousarray(places)
        if len(arrays) == 1:
            return self.ring.plan.gather_slots(places, None, True)
        columns = {key: self.store.array(key)[places, *arrays[1:]] for key in self.fields if key not in self.coded}
        if self.coded:
            distinct, which = np.unique(places, return_inverse=True)
            plan = self.ring.plan.select(tuple(key for key in self.fields if key in self.coded))
            for key, rows in zip(plan.keys, plan.gather_slots(distinct), strict=True):
                columns[key] = rows[which.reshape(places.shape), *arrays[1:]]
        return [columns[key] for key in self.fields]

    def _whole_rows(self, index: Any, columns: Mapping[Key, Any]) -> tuple[Array, Mapping[Key, Any]]:
        """The slots that an index touches, and what their rows are once it has been given these columns."""
        inner = self.samples.inner
        size = math.prod(inner)
        grids = (
            torch.arange(self.length, device="cpu").view(-1, *[1] * len(inner)),
            torch.arange(size, device="cpu").view(inner),
        )
        places, within = (grid.expand(self.length, *inner)[index].numpy() for grid in grids)
        if not inner:
            return places.ravel(), columns
        distinct, which = np.unique(places, return_inverse=True)
        rows = {key: self.ring.plan.leaf(key).gather_slots(distinct)[0] for key in columns}
        for key, whole in rows.items():
            by_sample = whole.reshape(len(distinct), size, *whole.shape[1 + len(inner) :])
            by_sample[which.reshape(places.shape), within] = columns[key]
        return distinct, rows
