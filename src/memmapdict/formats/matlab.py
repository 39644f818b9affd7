"""What MATLAB's two file formats share: its classes, and how its values become entries."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from memmapdict.formats.blobs import STEP, Scratch
from memmapdict.formats.derived_entries import of_items, stacked
from memmapdict.formats.entries import Box, Contents, Dense, Entry, Refused, Varying, held
from memmapdict.kernels.types import Array, Shape
from memmapdict.schema import Field, Key

#: The dtype of each class of numbers.
CLASSES = {
    "double": "float64",
    "single": "float32",
    "logical": "bool",
    **{name: name for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")},
}
#: A variable: an entry, or a struct of them.
Value = Entry | dict[str, Any]
SPARSE = Refused("is a sparse matrix (save its full())")


def unsupported(kind: str) -> Refused:
    return Refused(f"is a MATLAB {kind}, which has no plain values")


def add(contents: Contents, key: Key, value: Value) -> None:
    if not isinstance(value, dict):
        contents.add(key, value)
        return
    contents.add_group(key)
    for name, inner in value.items():
        add(contents, (*key, name), inner)


def numbers(real: Dense, imaginary: Dense | None, dtype: str) -> Entry:
    """An array of a class, whatever narrower type MATLAB chose to store it in."""
    if imaginary is None:
        return replace(real, dtype=dtype, place=real.place if dtype == real.dtype else None)
    if dtype in ("int64", "uint64"):
        return Refused(f"is complex {dtype}, which no leaf can hold exactly")
    name = "complex64" if dtype == "float32" else "complex128"

    def read(box: Box, scratch: Scratch) -> Array:
        block = real.read(box, scratch).astype(name)
        block.imag = imaginary.read(box, scratch)
        return block

    return replace(real, dtype=name, read=read, place=None)


def characters(codes: Dense) -> Entry:
    """A char array, from its UTF-16 code units (or its code points): one text, or one for each row."""
    if len(codes.shape) != 2:
        return Refused("is a char array of more than two dims")
    rows, width = codes.shape
    wide = codes.dtype == "uint32"

    def items(scratch: Scratch) -> Iterator[str]:
        if not rows * width:
            yield from [""] * max(rows, 1)
            return
        step = max(STEP // width, 1)
        for start in range(0, rows, step):
            block = codes.read((slice(start, min(start + step, rows)), slice(0, width)), scratch)
            for row in block.astype("<u4" if wide else "<u2", order="C"):
                yield row.tobytes().decode("utf-32-le" if wide else "utf-16-le")

    return of_items((rows,) if rows > 1 else (), Field("str"), items, rows * width)


def cells(shape: Shape, members: Sequence[Value]) -> Value:
    """A cell array, or one field of a struct array, from its elements in MATLAB's order. Each element is a row."""
    if not members:
        return held(np.empty(shape))
    if sum(size > 1 for size in shape) > 1:
        return Refused(f"is a {'x'.join(map(str, shape))} cell or struct array, and only a vector of cells has rows")
    structs = [member for member in members if isinstance(member, dict)]
    if len(structs) == len(members):
        if any(struct.keys() != structs[0].keys() for struct in structs):
            return Refused("is a cell array of structs with different fields")
        return {name: cells(shape, [struct[name] for struct in structs]) for name in structs[0]}
    entries = [member for member in members if not isinstance(member, dict)]
    if len(entries) < len(members):
        return Refused("mixes items of different kinds")
    return stacked(_typed_empties(entries), 0, (), "is a cell array")


def _typed_empties(entries: list[Entry]) -> list[Entry]:
    """`[]` is a double, but stands for "nothing" beside arrays of any class, and beside texts."""

    def blank(entry: Entry) -> bool:
        return isinstance(entry, Dense) and entry.shape == (0, 0) and entry.dtype == "float64"

    model = next((entry for entry in entries if not blank(entry)), None)
    if isinstance(model, Dense):
        empty: Entry = held(np.empty((0,) * len(model.shape), model.dtype))
    elif isinstance(model, Varying) and model.field.text and not model.lead:
        empty = characters(held(np.empty((0, 0), np.uint16)))
    else:
        return entries
    return [empty if blank(entry) else entry for entry in entries]
