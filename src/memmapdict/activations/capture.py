"""One forward pass: private copies of its tensors, cast and masked, as rows for a store."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from memmapdict.activations.mask import Mask
from memmapdict.batch.casts import check_storage, tensor_to_numpy, to_numpy
from memmapdict.batch.devices import current_stream, on_stream
from memmapdict.batch.torch_backend import to_tensor
from memmapdict.errors import SchemaError
from memmapdict.kernels import pool
from memmapdict.kernels.types import Array
from memmapdict.schema import Field, Key, dtype_name, flatten
from memmapdict.schema.dtypes import numpy_dtype
from memmapdict.schema.infer import describe
from memmapdict.schema.keys import show
from memmapdict.schema.tree import DATACLASS, MAPPING, SEQUENCE, walk


def tensors_in(key: Key, value: Any) -> list[tuple[Key, torch.Tensor]]:
    """The tensors in any nesting of tuples, lists, dicts and dataclasses. `None`, flags and caches are not tensors."""
    if isinstance(value, torch.Tensor):
        return [(key, value)]
    leaves = walk({"": value}, False, MAPPING | SEQUENCE | DATACLASS)[0]
    return [(key + path[1:], leaf) for path, leaf in leaves.items() if isinstance(leaf, torch.Tensor)]


class Pass:
    """The rows of one pass. Nothing in it shares memory with the model or the caller."""

    def __init__(self, mask: Mask | None = None) -> None:
        self.fields: dict[Key, Field] = {}
        #: An array whose first dim is the rows, or a list with an item for each row.
        self.values: dict[Key, Any] = {}
        self.count = self.nbytes = 0
        #: The modules' keys that were seen, each with the shapes of its tensors before any transform.
        self.ran: dict[Key, list[tuple[int, ...]]] = {}
        #: The first dims of the model's arguments.
        self.input_sizes: list[int] = []
        self.mask = mask
        #: The leaves that never had padding, and so suit a store whether or not it masks them.
        self.unpadded: frozenset[Key] = frozenset()
        self._events: dict[Any, Any] = {}

    def add(self, key: Key, tensor: torch.Tensor, dtype: torch.dtype | None = None, extra: bool = False) -> None:
        check_storage(tensor, key)
        tensor, mask = tensor.detach(), self.mask
        if tensor.is_nested:
            rows = tensor.unbind()
            parts = [self._copy(key, part, dtype) for part in (mask.keep_nested(key, rows) if mask else rows)]
            field = describe(parts, 1)[0]
            self._put(key, Field(field.dtype, (None, *field.shape[1:])), parts)
            return
        if not tensor.dim():
            raise SchemaError(f"{show(key)} is a scalar, so it has no rows. {_FIX}")
        if tensor.layout != torch.strided:
            tensor = tensor.to_dense()
        if mask and mask.takes(key, tensor, extra):
            array = self._copy(key, mask.keep(tensor), dtype)
            self._put(key, Field(dtype_name(array.dtype), (None, *array.shape[1:])), mask.split(array))
        else:
            array = self._copy(key, tensor, dtype)
            self._put(key, Field(dtype_name(array.dtype), array.shape[1:]), array)

    def add_extras(self, extras: Any) -> None:
        for key, value in flatten(extras)[0].items():
            if isinstance(value, torch.Tensor):
                self.add(key, value, extra=True)
                continue
            try:
                field = describe(value, 1)[0]
            except SchemaError as error:
                lone = np.isscalar(value)
                why = "it is one value. Give a list that repeats it." if lone else error
                raise SchemaError(f"{show(key)} must have a value for each row: {why}") from None
            if field.text:
                self._put(key, field, [bytes(item) if isinstance(item, bytearray) else item for item in value])
            elif field.varying_dims:
                self._put(key, field, [np.array(to_numpy(item, key), field.numpy) for item in value])
            else:
                self.add(key, to_tensor(np.array(to_numpy(value, key), field.numpy)), extra=True)

    def add_singles(self, singles: Sequence[Pass]) -> None:
        """Add the leaves of passes that each had one sample."""
        for single in singles:
            single.wait()
            if single.count != 1:
                raise SchemaError(
                    f"{show(next(iter(single.fields)))} has {single.count:,} rows for one sequence. {_FIX}"
                )
            if odd := _kinds(single) ^ _kinds(singles[0]):
                raise SchemaError(f"the sequences differ in whether they have {show(min(odd)[0])}, or in its type")
        for key in singles[0].fields:
            field = functools.reduce(
                lambda ours, theirs: replace(ours, shape=ours._shared_shape(theirs)),
                (single.fields[key] for single in singles),
            )
            rows = [single.values[key][0] for single in singles]
            self._put(key, field, rows if field.varying_dims else np.stack(rows))
        self.unpadded = frozenset(singles[0].fields)

    def repeat(self, times: int) -> None:
        """Each row so far, that many times in a row."""
        self.wait()
        for key, rows in self.values.items():
            dense = isinstance(rows, np.ndarray)
            self.values[key] = rows.repeat(times, 0) if dense else [row for row in rows for _ in range(times)]
        self.count, self.nbytes = self.count * times, self.nbytes * times

    def wait(self) -> None:
        """Until the copies from devices have arrived."""
        for stream, event in self._events.items():
            with on_stream(stream):  # or this thread would make a context on GPU 0
                event.synchronize()

    def _put(self, key: Key, field: Field, rows: Any) -> None:
        if key in self.values:
            raise SchemaError(f"the key {show(key)} is given twice in one pass")
        if self.values and len(rows) != self.count:
            raise SchemaError(
                f"{show(key)} has {len(rows):,} rows in its first dim, and {show(next(iter(self.values)))} has "
                f"{self.count:,}. {_FIX}"
            )
        self.fields[key], self.values[key], self.count = field, rows, len(rows)
        if isinstance(rows, np.ndarray):
            self.nbytes += rows.nbytes
        else:
            self.nbytes += sum(map(len, rows)) if field.text else sum(row.nbytes for row in rows)

    def _copy(self, key: Key, tensor: torch.Tensor, dtype: torch.dtype | None) -> Array:
        if tensor.is_quantized:
            tensor = tensor.dequantize()
        if dtype is None or not tensor.is_floating_point():
            dtype = tensor.dtype
        elif torch.finfo(dtype).max < torch.finfo(tensor.dtype).max:
            _check_range(key, tensor, dtype)
        name = dtype_name(dtype)
        if not tensor.is_cuda:
            array = pool.empty(tuple(tensor.shape), numpy_dtype(name))
            to_tensor(array).copy_(tensor)
            return array
        # The copy is queued on the tensor's stream, so it comes before any later in-place operation.
        pinned = torch.empty(tensor.shape, dtype=dtype, device="cpu", pin_memory=True)
        pinned.copy_(tensor.to(dtype), non_blocking=True)
        stream = current_stream(tensor.device)
        self._events[stream] = stream.record_event()
        return tensor_to_numpy(pinned)


@dataclass(frozen=True)
class Conversion:
    """From what a module gives to leaves: the `transform` and the `dtype` of a recording."""

    transform: Callable[[Any, Any], Any] | None
    dtype: torch.dtype | None

    def add(self, rows: Pass, key: Key, value: Any) -> None:
        with torch.no_grad():
            if self.transform is not None:
                value = self.transform(key[0] if len(key) == 1 else key, value)
            found = tensors_in(key, value)
            if not found:
                raise SchemaError(f"{show(key)} is a {type(value).__name__} with no tensor in it, so nothing to record")
            for name, tensor in found:
                rows.add(name, tensor, self.dtype)


def _kinds(rows: Pass) -> set[tuple[Key, str, int]]:
    return {(key, field.dtype, len(field.shape)) for key, field in rows.fields.items()}


_FIX = (
    "The first dim of every leaf must be the batch: reshape it with transform=, or leave it out. A transform can drop "
    "one of a module's several tensors."
)


def _check_range(key: Key, tensor: torch.Tensor, dtype: torch.dtype) -> None:
    """torch turns what does not fit into infinity, NaN or the largest value, without a word."""
    if not tensor.numel():
        return
    most = torch.finfo(dtype).max
    tensor = tensor.float() if tensor.element_size() == 1 else tensor
    low, high = torch.stack(torch.aminmax(tensor)).tolist()
    if not -most <= low <= high <= most:
        infinity = 0 if torch.tensor(math.inf).to(dtype).float().isinf() else math.inf  # most float8 types have none
        peak = tensor.nan_to_num(0, infinity, infinity).abs().max().item()
        if peak > most:
            raise SchemaError(
                f"{show(key)} has a value of size {peak:.6g}, and {dtype_name(dtype)} ends at {most:.6g}. "
                "Choose a wider dtype, or scale or clamp the values with transform=."
            )
