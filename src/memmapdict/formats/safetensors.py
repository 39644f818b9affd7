"""safetensors: a u64, that many bytes of JSON, and the arrays end to end."""

from __future__ import annotations

import json
import math
import os

from memmapdict import system
from memmapdict.errors import FormatError, SchemaError
from memmapdict.formats import notes
from memmapdict.formats.arrangement import Arrangement
from memmapdict.formats.blobs import Blob
from memmapdict.formats.entries import Contents, Dense, as_shape, located, odd_dtype, strided
from memmapdict.formats.entry_copier import EntryCopier
from memmapdict.formats.json_files import parse_json
from memmapdict.schema import Key
from memmapdict.schema.dtypes import numpy_dtype

_METADATA = "__metadata__"
_MOST_HEADER_BYTES = 100_000_000
_DTYPES = {
    "BOOL": "bool",
    **{f"{code}{bits}": f"{kind}{bits}" for code, kind in (("U", "uint"), ("I", "int")) for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_CODES = {name: code for code, name in _DTYPES.items()}


def read(contents: Contents) -> None:
    file = contents.files[0]
    length = int.from_bytes(Blob(file, 0, 8).read(), "little")
    if length > _MOST_HEADER_BYTES:
        raise FormatError(f"{file.path}: the header claims {length:,} bytes, and the limit is {_MOST_HEADER_BYTES:,}")
    header = parse_json(Blob(file, 8, length).read())
    contents.attrs.update(header.pop(_METADATA, None) or {})
    spans = []
    for name, found in header.items():
        start, stop = found["data_offsets"]
        if type(start) is not int or type(stop) is not int or not 0 <= start <= stop:
            raise ValueError(f"the offsets of {name!r} are not a range")
        spans.append((start, stop))
        blob, shape = Blob(file, 8 + length + start, stop - start), as_shape(found["shape"])
        if found["dtype"] not in _DTYPES:
            contents.add((name,), odd_dtype(found["dtype"]))
            continue
        dtype = numpy_dtype(_DTYPES[found["dtype"]])
        if math.prod(shape) * dtype.itemsize != blob.size:
            raise ValueError(f"{name!r} is {dtype}{list(shape)}, which is not {blob.size:,} bytes")
        contents.add((name,), strided(located(blob, 0, dtype, shape, None, repr(name))))
    spans.sort()
    if [0, *(stop for _, stop in spans)] != [*(start for start, _ in spans), file.size - 8 - length]:
        raise ValueError("its arrays do not fill it end to end")
    notes.apply_note(contents, contents.attrs.pop(notes.NAME, None), ".")


def check(arranged: Arrangement) -> dict[Key, str]:
    """The leaves that this format cannot hold, and why."""
    _, refused = notes.flat_names(arranged.schema, ".")
    for key, field in arranged.schema.fields.items():
        if field.varying_dims:
            refused[key] = "is json" if field.dtype == "json" else "is text" if field.text else "varies in size"
        elif field.dtype not in _CODES:
            refused[key] = f"is {field.dtype}"
        elif key == (_METADATA,):
            refused[key] = "has the name of the metadata"
    return refused


def write(arranged: Arrangement, path: str, copier: EntryCopier) -> None:
    names, _ = notes.flat_names(arranged.schema, ".")
    attrs = arranged.schema.attrs
    metadata = {name: value for name, value in attrs.items() if isinstance(value, str) and name != notes.NAME}
    if note := notes.write_note(arranged.schema, metadata):
        metadata[notes.NAME] = note
    header: dict[str, object] = {_METADATA: metadata} if metadata else {}
    leaves = [(key, leaf) for key, leaf in arranged.leaves.items() if isinstance(leaf, Dense)]
    starts, size = {}, 0
    for key, leaf in sorted(leaves, key=lambda item: -numpy_dtype(item[1].dtype).itemsize):  # keeps each one aligned
        starts[key], size = size, size + leaf.nbytes
    for key, leaf in leaves:
        span = [starts[key], starts[key] + leaf.nbytes]
        header[names[key]] = {"dtype": _CODES[leaf.dtype], "shape": leaf.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MOST_HEADER_BYTES:
        raise SchemaError(f"the keys and attrs take {len(text):,} bytes, and safetensors allows {_MOST_HEADER_BYTES:,}")
    with system.File(path, os.O_RDWR | os.O_CREAT | os.O_EXCL) as file:
        system.write(file, len(text).to_bytes(8, "little") + text, 0)
        for key, leaf in leaves:
            copier.write(leaf, file, 8 + len(text) + starts[key])
