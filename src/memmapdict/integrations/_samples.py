"""TorchRL's samples (TensorDicts, tensorclasses, pytrees or lone tensors) to columns, and back."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, TensorDict, is_tensor_collection

from memmapdict.batch.batch_type import BatchType
from memmapdict.batch.tensordict_compat import new_tensordict
from memmapdict.batch.torch_backend import TorchBackend
from memmapdict.batch.values import encode
from memmapdict.container.leaf_bytes import nbytes_of
from memmapdict.errors import SchemaError
from memmapdict.integrations._lazy_rows import LazyRows
from memmapdict.integrations._pytrees import Container, Parts, literal, parts_of, record_of
from memmapdict.kernels.interface import Tree
from memmapdict.kernels.reasons import NeedsChecking
from memmapdict.kernels.types import Array
from memmapdict.schema import CodecLike, Key, Schema, with_codecs
from memmapdict.schema.keys import show, suggestion

ATTR = "torchrl"
INDEX = ("index",)


def value_of(leaf: Any) -> Any:
    return leaf.stored() if isinstance(leaf, LazyRows) else leaf


def bytes_in(leaf: Any) -> int:
    """Once it is read."""
    if isinstance(leaf, LazyRows):
        return nbytes_of(leaf.stored())
    return int((leaf.values() if leaf.is_nested else leaf).nbytes)


def part_of(leaf: Any, span: slice) -> Any:
    """A jagged tensor cannot be sliced."""
    if isinstance(leaf, LazyRows) or not leaf.is_nested:
        return leaf[span]
    offsets = leaf.offsets()[span.start : span.stop + 1]
    return torch.nested.nested_tensor_from_jagged(leaf.values()[offsets[0] : offsets[-1]], offsets - offsets[0])


def describe(parts: Parts, batch_dims: int, max_size: int, ndim: int) -> tuple[Schema, int]:
    """The schema and the capacity of the ring for a first write, which is one row or a batch of them."""
    leaves, nodes, constants = parts
    if not leaves:
        raise SchemaError("the first sample has no tensors")
    sized = {(): nodes[()]} if is_tensor_collection(nodes.get(())) else leaves
    shapes = {tuple(each.shape[: batch_dims + ndim - 1]) for each in sized.values()}
    if len(shapes) > 1 or len(shape := shapes.pop()) < batch_dims + ndim - 1 or 0 in shape[batch_dims:]:
        raise _unshared(sized, batch_dims, ndim)
    inner = shape[batch_dims:]
    layout: dict[str, Any] = {
        "max_size": max_size,
        "inner": list(inner),
        "lone": not nodes,
        # A group may have more batch dims than its parent, as the agents of a multi-agent environment do.
        "tensordicts": [
            {"key": list(key), "batch_size": list(node.batch_size[batch_dims:]), **_names_of(node, batch_dims)}
            for key, node in nodes.items()
            if is_tensor_collection(node)
        ],
    }
    if containers := [{"key": list(key), **record} for key, node in nodes.items() if (record := record_of(node, key))]:
        layout["containers"] = containers
    if constants:
        layout["constants"] = [{"key": list(key), "value": literal(value, key)} for key, value in constants.items()]
    parents = {key[:depth] for key in (*leaves, *nodes) for depth in range(len(key))}
    empty: dict[Key, Any] = {key: {} for key in nodes if key not in parents}
    fields = Schema.infer({key: value_of(leaf) for key, leaf in leaves.items()}, batch_dims).fields
    if varying := [key for key, field in fields.items() if inner and field.varying_dims]:
        raise SchemaError(f"{show(varying[0])} varies in size, which only a storage with ndim=1 can hold")
    return Schema({**fields, **empty}, (0,), {ATTR: layout}), -(-max_size // int(np.prod(inner)))


def compressed(schema: Schema, codec: CodecLike) -> Schema:
    """A row has the samples of all envs, if `ndim` is above 1. Whether a codec suits a leaf goes by one sample."""
    if codec is None:
        return schema
    dims = len(schema.attrs[ATTR]["inner"])
    one = Schema({key: replace(field, shape=field.shape[dims:]) for key, field in schema.fields.items()})
    chosen = {key: field.codec for key, field in with_codecs(one, codec).fields.items()}
    for key, each in chosen.items():
        if dims and each and each.for_images:
            problem = f"with ndim={dims + 1}, a row of {show(key)} is several images, and {each.name} holds one"
            raise SchemaError(problem, advice="Use zstd, or ndim=1.")
    return with_codecs(schema, chosen)


def _names_of(node: Any, batch_dims: int) -> dict[str, list[str | None]]:
    """TorchRL's estimators find the time dim by its name."""
    names = node.names[batch_dims:]
    return {"names": names} if any(names) else {}


def _unshared(leaves: Mapping[Any, Any], batch_dims: int, ndim: int) -> SchemaError:
    """Names one leaf for each batch shape."""
    dims, shapes = batch_dims + ndim - 1, dict[Any, str]()
    for key, leaf in leaves.items():
        shapes.setdefault(leaf.shape[:dims], f"{show(key) if key else 'the sample'} has the shape {list(leaf.shape)}")
    needed = f"{dims} batch dim{'s' * (dims != 1)} that all leaves share"
    return SchemaError(f"with ndim={ndim}, this write needs {needed}, but {' and '.join(shapes.values())}")


def _lacking(needed: Mapping[Key, Any], given: Mapping[Key, Any]) -> SchemaError:
    missing = ", ".join(show(key) for key in needed if key not in given)
    return SchemaError(f"new rows need every key, and these lack {missing}")


class Samples:
    """The form of one storage's samples. Columns are in the order of the schema's fields."""

    def __init__(self, schema: Schema, path: str) -> None:
        layout = schema.attrs[ATTR]
        self.fields = dict(schema.fields)
        self.max_size: int = layout["max_size"]
        self.inner = tuple(layout["inner"])
        self._lone = layout["lone"]
        self._sizes = {tuple(group["key"]): tuple(group["batch_size"]) for group in layout["tensordicts"]}
        self._names = {tuple(group["key"]): group["names"] for group in layout["tensordicts"] if "names" in group}
        self._containers = {tuple(each["key"]): Container(each, path) for each in layout.get("containers", ())}
        self._constants = {tuple(each["key"]): ast.literal_eval(each["value"]) for each in layout.get("constants", ())}
        unstamped = {key: field for key, field in self.fields.items() if key != INDEX}
        self._row_types = BatchType(self.fields, schema.groups), BatchType(unstamped, schema.groups)

    def adopt(self, parts: Parts) -> None:
        """Give samples the very classes of the first write."""
        for key in self._containers.keys() & parts.groups.keys():
            self._containers[key].adopt(parts.groups[key])

    def leaves_of(self, data: Any, whole: bool = True) -> dict[Key, torch.Tensor]:
        """The tensors of a write, once the rest is found to be as stored. One that is not `whole` may lack keys."""
        leaves, groups, constants = parts_of(data)
        if not (self._containers or self._constants or constants):
            return leaves
        for key, container in self._containers.items():
            container.check(groups.get(key), key)
        for key, value in constants.items():
            if key not in self._constants or literal(value, key) != repr(self._constants[key]):
                stored = f"have {self._constants[key]!r:.80}" if key in self._constants else "have no such data"
                raise TypeError(
                    f"{show(key)} is no tensor, so it must be the same in every row. It is {value!r:.80}, and the "
                    f"storage's rows {stored}. Exclude it from every write."
                )
        if whole and len(constants) < len(self._constants):
            raise _lacking(self._constants, constants)
        return leaves

    def columns(self, data: Any, batch_dims: int, stamp: bool = False) -> tuple[list[Any], int]:
        """New rows, checked, and how many they are. With `stamp`, the caller makes the column of `index`."""
        row_type = self._row_types[stamp]
        if type(data) is TensorDict and not self._constants:
            entries = dict(data.items())
            if stamp:
                entries.pop("index", None)
            try:
                columns, count = row_type.format.pack(entries, (-1,) * batch_dims, True)
                if sum(map(len, columns)) == count * row_type.row_bytes:  # or a leaf has one row for all
                    return columns, count
            except NeedsChecking:
                pass
        leaves = self.leaves_of(data)
        if stamp:
            leaves.pop(INDEX, None)
            if not leaves and not row_type.fields:
                return [], len(data) if batch_dims else 1
        return self.checked(leaves, batch_dims, stamp)

    def checked(
        self, leaves: Mapping[Key, torch.Tensor], batch_dims: int, stamp: bool = False
    ) -> tuple[list[Any], int]:
        """`columns`, from flat leaves."""
        fields = self._row_types[stamp].fields
        if leaves.keys() != fields.keys():
            self.check_known(leaves)
            raise _lacking(fields, leaves)
        shape = tuple(value_of(next(iter(leaves.values()))).shape[:batch_dims])
        count, columns = shape[0] if shape else 1, []
        for key, field in fields.items():
            if not field.varying_dims and leaves[key].shape != shape + field.shape:
                if leaves[key].shape[batch_dims:] == field.shape and leaves[key].shape[:batch_dims] != shape:
                    raise _unshared(leaves, batch_dims, len(self.inner) + 1)
                needed = list(shape + field.shape)
                raise SchemaError(f"{show(key)} must have the shape {needed}, not {list(leaves[key].shape)}")
            columns.append(encode(key, field, value_of(leaves[key]), shape))
            if field.varying_dims and len(columns[-1]) != count:
                raise SchemaError(f"{show(key)} must have {count:,} rows, and has one")
        return columns, count

    def index_column(self, places: Array) -> bytes:
        """Each row's index in the storage, as the column of `index`."""
        field = self.fields[INDEX]
        column = places if field.fixed_items == 1 else places.repeat(field.fixed_items)
        return column.astype(field.numpy, copy=False).tobytes()

    def check_known(self, leaves: Mapping[Key, Any]) -> None:
        for key in leaves:
            if key not in self.fields:
                raise KeyError(f"the storage has no key {show(key)}. {suggestion(key, list(self.fields))}")

    def build(self, columns: Sequence[Any], shape: tuple[int, ...], used: int | None = None) -> Any:
        """A sample that shares the columns' memory. It is a view, or `used` of a row's dims went into its gather."""
        tensors = [column if type(column) is torch.Tensor else _TORCH.column(column, shape) for column in columns]
        return tensors[0] if self._lone else self._group(self._row_types[0].tree, (), tensors, shape, used)

    def _group(self, tree: Tree, key: Key, tensors: list[Any], shape: tuple[int, ...], used: int | None) -> Any:
        nodes = {
            name: tensors[at] if isinstance(at, int) else self._group(at, (*key, name), tensors, shape, used)
            for name, at in tree.items()
        }
        group: Any = nodes
        if (size := self._sizes.get(key)) is not None:
            batch_size = torch.Size(shape + size[used:])
            for constant, value in self._constants.items():
                if constant[:-1] == key:
                    # TorchRL gives an object for each row. A view of all slots, as samplers take, cannot afford that.
                    one = NonTensorData(value, batch_size=batch_size, device=_CPU)
                    nodes[constant[-1]] = one.maybe_to_stack() if used is not None and batch_size.numel() else one
            group = new_tensordict(nodes, batch_size, _CPU)
            if key in self._names and any(names := self._names[key][used:]):
                group.names = [None] * len(shape) + names
        return self._containers[key].make(group) if key in self._containers else group


_CPU, _TORCH = torch.device("cpu"), TorchBackend()
