"""The file of `TensorDict.consolidate`: the leaves, then JSON that describes them, then the length of that."""

from __future__ import annotations

import math
from typing import Any

from memmapdict.formats.blobs import Blob, Scratch
from memmapdict.formats.derived_entries import jagged, repeated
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
from memmapdict.formats.json_files import parse_json
from memmapdict.kernels.types import INT64
from memmapdict.schema import Key

_OWN = ("cls", "non_tensors", "leaves", "cls_metadata")
_VALUES, _OFFSETS, _LENGTHS = (f"<NJT_{part}>" for part in ("VALUES", "OFFSETS", "LENGTHS"))


def read(contents: Contents) -> None:
    file = contents.files[0]
    length = int.from_bytes(Blob(file, file.size - 8, 8).read(), "little")
    meta = parse_json(Blob(file, file.size - 8 - length, length).read())
    contents.batch_size = as_shape(meta["cls_metadata"].get("batch_size", []))
    _add_level(contents, Blob(file, 0, file.size - 8 - length), (), meta)


def _add_level(contents: Contents, data: Blob, key: Key, meta: dict[str, Any]) -> None:
    if "batch_size" not in meta["cls_metadata"]:
        contents.add(key, Refused(f"is a {meta['cls']!r:.40}, which can be read only from a directory"))
        return
    contents.add_group(key)
    leaves = {name: _leaf(data, name, *found[:4]) for name, found in meta["leaves"].items()}
    for name, entry in leaves.items():
        if name.startswith(_VALUES) and isinstance(entry, Dense):
            bare = name.removeprefix(_VALUES)
            lengths = _integers(leaves[_LENGTHS + bare]) if _LENGTHS + bare in leaves else None
            contents.add((*key, bare), jagged(entry, _integers(leaves[_OFFSETS + bare]), lengths))
        elif not name.startswith((_OFFSETS, _LENGTHS)):
            contents.add((*key, name), entry)
    for name, found in meta["non_tensors"].items():
        contents.add((*key, name), repeated(found[0], contents.batch_size or ()))
    for name, child in meta.items():
        if name not in _OWN and isinstance(child, dict):
            _add_level(contents, data, (*key, name), child)


def _leaf(data: Blob, name: str, dtype_name: Any, sizes: Any, start: int, stop: int) -> Entry:
    dtype, shape = torch_dtype(dtype_name), as_shape(sizes)
    if dtype is None:
        return odd_dtype(dtype_name)
    if type(start) is not int or math.prod(shape) * dtype.itemsize > stop - start:
        raise ValueError(f"{name!r} does not fit its offsets")
    return strided(located(data, start, dtype, shape, None, repr(name)))


def _integers(entry: Entry) -> Any:
    if not isinstance(entry, Dense) or entry.dtype not in ("int32", "int64"):
        raise ValueError("the offsets of a jagged tensor are not integers")
    return entry.whole(Scratch()).astype(INT64)
