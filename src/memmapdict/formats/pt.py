"""`torch.save` files, without torch: the zip format, and the one before it."""

from __future__ import annotations

import io
import mmap
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from memmapdict.errors import FormatError
from memmapdict.formats import pickles
from memmapdict.formats.blobs import Archive, Blob, Scratch
from memmapdict.formats.derived_entries import computed, jagged, packed
from memmapdict.formats.entries import (
    Contents,
    Dense,
    Entry,
    Refused,
    as_shape,
    located,
    odd_dtype,
    strided,
    torch_dtype,
)
from memmapdict.formats.objects import Walker
from memmapdict.formats.pickles import PERSISTENT, Call
from memmapdict.kernels.types import INT64
from memmapdict.schema import Key
from memmapdict.schema.keys import show

#: The dtype and the item size of each class of storage.
_STORAGES = {
    "Bool": ("bool", 1),
    "Byte": ("uint8", 1),
    "Untyped": ("uint8", 1),
    "Char": ("int8", 1),
    "Short": ("int16", 2),
    "Int": ("int32", 4),
    "Long": ("int64", 8),
    "Half": ("float16", 2),
    "BFloat16": ("bfloat16", 2),
    "Float": ("float32", 4),
    "Double": ("float64", 8),
    "ComplexFloat": ("complex64", 8),
    "ComplexDouble": ("complex128", 16),
    "QInt32": ("qint32", 4),
    **{name: (name.lower(), 1) for name in ("QInt8", "QUInt8", "QUInt4x2", "QUInt2x4")},
}
_DENSE = {f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3")}
_WRAPPERS = {"torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state"}
_REFUSED = {
    "torch._utils._rebuild_sparse_tensor": "is a sparse tensor (save its to_dense())",
    "torch._utils._rebuild_qtensor": "is a quantized tensor (save its dequantize())",
    "torch._utils._rebuild_meta_tensor_no_storage": "is a meta tensor, which has no values",
}


def read(contents: Contents) -> None:
    file = contents.files[0]
    root, tensors = (_read_zip if Blob.whole(file).read(2) == b"PK" else _read_legacy)(contents)
    Walker(contents, tensors.entry).add((), root)


def _read_zip(contents: Contents) -> tuple[Any, _Tensors]:
    archive = Archive(contents.files[0], contents.closing)
    top = next(name for name in archive.members if name.partition("/")[2] == "data.pkl").partition("/")[0]
    if f"{top}/constants.pkl" in archive.members:
        raise FormatError(f"{contents.path} is a TorchScript module, not data. Save its state_dict() with torch.save.")
    order = archive.read(f"{top}/byteorder") if f"{top}/byteorder" in archive.members else b"little"
    if order not in (b"little", b"big"):
        raise ValueError("its byte order is neither little nor big")
    root = pickles.load(io.BytesIO(archive.read(f"{top}/data.pkl")))
    return root, _Tensors(lambda name: archive.blob(f"{top}/data/{name}"), order == b"big")


def _read_legacy(contents: Contents) -> tuple[Any, _Tensors]:
    """Five pickles, and then each storage after its length. Always little-endian."""
    seen = contents.files[0]
    with seen.open() as file, mmap.mmap(file.fd, 0, access=mmap.ACCESS_READ) as stream:
        _, _, _, root, names = (pickles.load(stream) for _ in range(5))
        sizes = {call.args[2]: _storage(call)[1] for call in _persistent(root) if call.args[0] == "storage"}
        blobs, offset = {}, stream.tell()
        for name in names:
            (count,) = struct.unpack("<Q", Blob(seen, offset, 8).read())
            blobs[name] = Blob(seen, offset + 8, count * sizes[_text(name)])
            offset += 8 + blobs[name].size
    return root, _Tensors(blobs.__getitem__, big_endian=False)


def _persistent(root: Any) -> list[Call]:
    """Every persistent id, wherever it is: the lengths of all storages are needed to find any one."""
    return [node for node in pickles.parts_of(root) if isinstance(node, Call) and node.name == PERSISTENT]


def _text(value: Any) -> str:
    if type(value) is not str:
        raise ValueError("the name of a storage is not a string")
    return value


def _storage(call: Call) -> tuple[str, int]:
    if call.name != PERSISTENT or call.args[0] != "storage" or not _text(call.args[2]):
        raise ValueError("a tensor has no storage")
    return _STORAGES[call.args[1].text.rpartition(".")[2].removesuffix("Storage")]


class _Tensors:
    """Turns the calls that would rebuild tensors into entries."""

    def __init__(self, blob_of: Callable[[str], Blob], big_endian: bool) -> None:
        self._blob_of, self._big_endian = blob_of, big_endian

    def entry(self, key: Key, call: Call) -> Entry | None:
        """None for a call that does not make a tensor."""
        if call.name in _DENSE:
            return self._dense(key, call)
        if call.name in _WRAPPERS:
            return self.entry(key, call.args[0])
        if call.name == "torch._tensor._rebuild_from_type_v2":  # a subclass, or a tensor with attributes
            return self.entry(key, Call(call.args[0].text, call.args[2]))
        if call.name == "torch._utils._rebuild_nested_tensor":
            return self._nested(key, *call.args)
        if call.name == "torch.nested._internal.nested_tensor._rebuild_njt":
            parts = call.args[0]
            values = self.entry(key, parts.get("values"))
            if not isinstance(values, Dense) or parts.get("_ragged_idx") != 1:
                return Refused("is a jagged tensor that does not vary along its first dim, or is of an odd dtype")
            lengths = None if parts.get("lengths") is None else self._integers(key, parts.get("lengths"))
            return jagged(values, self._integers(key, parts.get("offsets")), lengths)
        return Refused(_REFUSED[call.name]) if call.name in _REFUSED else None

    def _dense(self, key: Key, call: Call) -> Entry:
        storage, offset, shape, strides = call.args[:4]
        (name, itemsize), rest = _storage(storage), call.args[6:]
        blob = self._blob_of(storage.args[2])
        if type(storage.args[4]) is not int or type(offset) is not int:
            raise ValueError("the size or the offset of a storage is not a number")
        if len(storage.args) > 5 and storage.args[5] is not None:
            return Refused("lies in a view of a storage, as only torch before 0.4 wrote")
        if blob.size < storage.args[4] * itemsize:
            raise ValueError(f"the storage of {show(key or ('data',))} has {blob.size:,} bytes, which is too few")
        if call.name.endswith("_v3"):
            name, rest = rest[0].text, rest[1:]
        dtype = torch_dtype(name)
        if dtype is None:
            return odd_dtype(name)
        if not all(type(stride) is int for stride in strides):
            raise ValueError("a stride is not a number")
        steps = tuple(stride * dtype.itemsize for stride in strides)
        place = located(blob, offset * dtype.itemsize, dtype, as_shape(shape), steps, show(key or ("data",)))
        entry = strided(place)
        if self._big_endian and dtype.name == "bfloat16":
            entry = strided(place._replace(dtype=np.dtype(">u2")))
            entry = computed(entry, lambda bits: bits.astype("<u2").view(dtype), dtype.name, "is big-endian")
        elif self._big_endian and dtype.itemsize > 1:
            entry = strided(place._replace(dtype=dtype.newbyteorder(">")))
        for bit, function in (("conj", np.conjugate), ("neg", np.negative)):
            if rest and rest[0] is not None and rest[0].get(bit):
                entry = computed(
                    entry, function, dtype.name, f"has torch's {bit} bit set, so its bytes are not its values"
                )
        return entry

    def _integers(self, key: Key, call: Call) -> Any:
        entry = self.entry(key, call)
        if not isinstance(entry, Dense) or entry.dtype not in ("int32", "int64") or not entry.place:
            raise ValueError("the sizes of a nested tensor are not integers")
        if entry.nbytes > entry.place.blob.size:
            raise ValueError("the sizes of a nested tensor repeat their memory")
        return entry.whole(Scratch()).astype(INT64)

    def _nested(self, key: Key, buffer: Call, *tables: Call) -> Entry:
        values = self.entry(key, buffer)
        shapes, strides, starts = (self._integers(key, table) for table in tables)
        if not isinstance(values, Dense) or len(values.shape) != 1 or shapes.ndim != 2 or not shapes.shape[1]:
            return Refused("is a nested tensor of scalars, or of an odd dtype")
        wanted = np.cumprod(np.column_stack([shapes[:, 1:], np.ones(len(shapes), INT64)])[:, ::-1], axis=1)[:, ::-1]
        if ((strides != wanted) & (shapes > 1) & shapes.all(axis=1, keepdims=True)).any():
            return Refused("is a nested tensor that is not contiguous")
        return packed(values, starts, shapes) if values.place and values.place.contiguous else Refused("is strided")
