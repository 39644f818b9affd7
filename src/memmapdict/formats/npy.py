"""`.npy` files, and NumPy arrays wherever else they lie."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from memmapdict.batch.blocks import pieces
from memmapdict.disk import npy
from memmapdict.errors import FormatError
from memmapdict.formats.blobs import STEP, Blob, Scratch
from memmapdict.formats.derived_entries import of_items
from memmapdict.formats.entries import (
    LOAD_IT,
    BlobArray,
    Contents,
    Entry,
    Refused,
    as_shape,
    c_strides,
    f_strides,
    is_number,
    located,
    strided,
)
from memmapdict.schema import Field, Key
from memmapdict.schema.dtypes import EXTENDED, numpy_dtype
from memmapdict.schema.keys import show


def read(contents: Contents) -> None:
    add_file(contents, (), Blob.whole(contents.files[0]))


def add_file(contents: Contents, key: Key, blob: Blob) -> None:
    """Add the array in a `.npy` file; of records, each field under its name."""
    origin = f"{blob.file.path}: {show(key)}" if blob.unpack else blob.file.path
    start = blob.read(npy.MOST_HEADER_BYTES)
    if not blob.unpack and npy.is_raw(start):
        advice = "If the files are raw bytes, describe them: md.open(path, schema={name: field})."
        raise FormatError(f"{origin} does not start as a .npy file does", advice=advice)
    header = npy.parse(start, origin)
    shape, dtype = as_shape(header.shape), _dtype(header.descr)
    if dtype is None:
        contents.add(key, Refused(f"has the dtype {header.descr!r:.60}, which NumPy does not know"))
    elif dtype.hasobject:
        contents.add(key, Refused("holds pickled Python objects, which are never loaded", LOAD_IT))
    else:
        strides = (f_strides if header.fortran_order else c_strides)(shape, dtype.itemsize)
        place = located(blob, header.offset, dtype, shape, strides, show(key or ("data",)))
        if not blob.unpack and (end := header.offset + math.prod(shape) * dtype.itemsize) < blob.size:
            npy.warn_if_more(origin, blob.read(len(npy.MAGIC), end))
        _add(contents, key, place, math.prod(shape) > 0 and not place.contiguous)


def refusal(dtype: np.dtype[Any]) -> Refused:
    if dtype.kind == "V":
        return Refused(f"holds {dtype.itemsize}-byte values whose type was not saved (a schema can say which)")
    return Refused(f"has the dtype {dtype}, which no leaf can have")


def text_field(dtype: np.dtype[Any]) -> Field:
    return Field("str" if dtype.kind == "U" else "bytes")


def _dtype(descr: Any) -> np.dtype[Any] | None:
    # A type of ml_dtypes is named outright, or by the one field of a record.
    alone = descr[0] if isinstance(descr, list) and len(descr) == 1 else (descr, None)
    if isinstance(alone, tuple) and len(alone) == 2 and alone[0] in EXTENDED:
        dtype = numpy_dtype(alone[0])
        if alone[1] in (None, "<u2" if dtype.itemsize == 2 else "|u1"):
            return dtype
    if descr == "<f1":
        return numpy_dtype("float8_e5m2")
    try:
        with warnings.catch_warnings(action="error"):
            return np.lib.format.descr_to_dtype(descr)
    except (TypeError, ValueError, SyntaxError, Warning):
        return None


def _add(contents: Contents, key: Key, place: BlobArray, fortran: bool) -> None:
    dtype = place.dtype
    if dtype.subdtype:
        base, inner = dtype.subdtype
        shape, strides = as_shape(place.shape + inner), place.strides + c_strides(inner, base.itemsize)
        _add(contents, key, place._replace(dtype=base, shape=shape, strides=strides), fortran)
    elif dtype.names and dtype.fields:
        contents.enter(key)
        for name in dtype.names:
            part, offset = dtype.fields[name][:2]
            _add(contents, (*key, name), place._replace(dtype=part, offset=place.offset + offset), fortran)
    elif is_number(dtype):
        entry = strided(place)
        why = "is in Fortran order, so that each row is scattered over the whole file"
        contents.add(key, replace(entry, obstacle=why) if fortran else entry)
    else:
        contents.add(key, _texts(place) if dtype.kind in "US" and dtype.itemsize else refusal(dtype))


def _texts(place: BlobArray) -> Entry:
    count = math.prod(place.shape)

    def items(scratch: Scratch) -> Iterator[Any]:
        for piece in pieces(place.shape, STEP // max(place.dtype.itemsize, 64)) if count else ():
            block = place.on(scratch.bytes_of(place.blob))[*piece, ...].flatten()
            if block.dtype.kind == "U" and block.view(f"{block.dtype.str[0]}u4").max() > 0x10FFFF:
                raise ValueError("a text is not Unicode")
            yield from block.tolist()

    size = count * place.dtype.itemsize // (4 if place.dtype.kind == "U" else 1)
    return of_items(place.shape, text_field(place.dtype), items, size)
