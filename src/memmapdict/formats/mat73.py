"""MATLAB v7.3: HDF5 with the axes reversed and each class in an attribute."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from memmapdict.formats import hdf5, matlab
from memmapdict.formats.derived_entries import permuted
from memmapdict.formats.entries import Contents, Dense, Refused, as_shape, held, is_number
from memmapdict.formats.matlab import Value
from memmapdict.schema.limits import MAX_DEPTH, MAX_DIMS

#: Where the elements of cells, and the insides of objects, are kept.
_HIDDEN = ("#refs#", "#subsystem#")


def read(contents: Contents) -> None:
    root = hdf5.opened(contents)
    for name, node in hdf5.children(root):
        if name not in _HIDDEN:
            matlab.add(contents, (name,), _value(root, node, 0))


def _value(root: Any, node: Any, depth: int) -> Value:
    if isinstance(node, Refused):
        return node
    if depth > MAX_DEPTH:
        raise ValueError(f"a variable contains itself, or has more than {MAX_DEPTH} levels")
    kind = node.attrs.get("MATLAB_class", b"")
    kind = kind.decode() if isinstance(kind, bytes) else str(kind)
    if "MATLAB_sparse" in node.attrs:
        return matlab.SPARSE
    if kind not in (*matlab.CLASSES, "char", "cell", "struct", "canonical empty", ""):
        return matlab.unsupported(f"{kind!r:.40}")
    if not hasattr(node, "dtype"):
        fields = dict(hdf5.children(node))
        order = [name.tobytes().decode() for name in node.attrs.get("MATLAB_fields", ())]
        return {name: _value(root, fields[name], depth + 1) for name in dict.fromkeys([*order, *fields])}
    if node.attrs.get("MATLAB_empty"):  # the data is the shape
        shape = as_shape(node[: MAX_DIMS + 1].ravel().tolist())
        if math.prod(shape):
            raise ValueError(f"{node.name} is marked as empty, and has the shape {list(shape)}")
        empty = held(np.empty(shape, matlab.CLASSES.get(kind, "float64")))
        return matlab.characters(empty) if kind == "char" else empty
    if node.dtype.kind == "O":  # a cell array, or a field of a struct array
        members = [_value(root, hdf5.inside(root[one], root), depth + 1) for one in node[...].ravel()]
        return matlab.cells(node.shape[::-1], members)
    if node.dtype.names == ("real", "imag"):
        stored = node.dtype["real"].name
        real, imaginary = _array(node, stored, "real"), _array(node, stored, "imag")
        return matlab.numbers(real, imaginary, matlab.CLASSES.get(kind, stored))
    if not is_number(node.dtype):
        return Refused(f"has the dtype {node.dtype}, which no leaf can have")
    array = _array(node, node.dtype.name)
    if kind == "char":
        return matlab.characters(array)
    return matlab.numbers(array, None, matlab.CLASSES.get(kind, array.dtype))


def _array(dataset: Any, dtype: str, *names: str) -> Dense:
    entry = hdf5.dense(dataset, dtype, None, names)
    return permuted(entry, range(len(entry.shape))[::-1])
