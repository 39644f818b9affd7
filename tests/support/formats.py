"""Writers for the layouts that no library here writes, and a comparison of a store with what a library read."""

import re
import struct
import zipfile

import h5py
import numpy as np

import memmapdict as md
from memmapdict.batch.casts import is_tensor, tensor_to_numpy

_CLASSES = {"float64": "double", "float32": "single", "bool": "logical", "complex128": "double", "complex64": "single"}


def assert_holds(store, expected):
    """The store has exactly these leaves, with the same dtypes, shapes and bytes."""
    _compare(store.read() if hasattr(store, "read") else store, expected, ())


def _compare(found, expected, key):
    if hasattr(expected, "keys"):
        assert set(found.keys()) == set(expected.keys()), key
        for name in list(expected.keys()):
            _compare(found[name], expected[name], (*key, name))
    elif isinstance(expected, str | bytes):
        assert found == expected, key
    elif isinstance(expected, list) or getattr(expected, "is_nested", False):
        found, expected = (one.unbind(0) if is_tensor(one) else one for one in (found, expected))
        assert len(found) == len(expected), key
        for at, item in enumerate(expected):
            _compare(found[at], item, (*key, at))
    else:
        found, expected = (tensor_to_numpy(one) if is_tensor(one) else np.asarray(one) for one in (found, expected))
        assert (found.dtype.name, found.shape) == (expected.dtype.name, expected.shape), key
        assert found.tobytes() == expected.astype(found.dtype).tobytes(), key


def follow(error, path, **modules):
    """Run the call with which an error's advice ends, and return the store that it makes."""
    call = re.search(r"md\.(save|build)\(store_path, .*\)$", str(error))[0]
    return eval(call, {"md": md, "path": path, "store_path": "followed", **modules})


def rezip(path, change=lambda name, data: data, method=zipfile.ZIP_STORED):
    """Write an archive again as another zip tool would, with each member changed, or left out for None."""
    with zipfile.ZipFile(path) as archive:
        members = {name: change(name, archive.read(name)) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in members.items():
            if data is not None:
                archive.writestr(name, data)


def save_mat73(path, variables, **options):
    """MATLAB's -v7.3 layout, for arrays, str (char), lists (cell vectors) and dicts (structs)."""
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            _put(file, name, value, options)
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(116) + bytes(8) + b"\0\2IM")


def _put(group, name, value, options):
    if isinstance(value, dict):
        node, kind = group.create_group(name), "struct"
        for inner, item in value.items():
            _put(node, inner, item, options)
    elif isinstance(value, list):
        hidden = group.file.require_group("#refs#")
        references = [_put(hidden, f"{name}{at}", item, options).ref for at, item in enumerate(value)]
        node, kind = group.create_dataset(name, data=[references], dtype=h5py.ref_dtype), "cell"
    else:
        array = np.frombuffer(value.encode("utf-16-le"), "<u2")[None] if isinstance(value, str) else value
        kind = "char" if isinstance(value, str) else _CLASSES.get(array.dtype.name, array.dtype.name)
        if array.dtype.kind == "c":
            array = np.ascontiguousarray(array).view([("real", array.real.dtype), ("imag", array.real.dtype)])
        if array.size:
            node = group.create_dataset(name, data=(array.view("u1") if kind == "logical" else array).T, **options)
        else:
            node = group.create_dataset(name, data=np.array(array.shape, np.uint64))
            node.attrs["MATLAB_empty"] = np.uint8(1)
    node.attrs["MATLAB_class"] = np.bytes_(kind)
    return node


def narrow_mat5(path, name, values, order):
    """A v5 file with a double matrix that is stored as int16, as MATLAB stores whole numbers."""

    def element(tag, data):
        return struct.pack(f"{order}II", tag, len(data)) + data + bytes(-len(data) % 8)

    parts = [
        element(6, struct.pack(f"{order}II", 6, 0)),
        element(5, np.array(values.shape, f"{order}i4").tobytes()),
        element(1, name.encode()),
        element(3, values.astype(f"{order}i2").tobytes("F")),
    ]
    header = b"MATLAB 5.0 MAT-file".ljust(116) + bytes(8) + struct.pack(f"{order}HH", 0x100, 0x4D49)
    path.write_bytes(header + element(14, b"".join(parts)))


def write_rows(path, offset, row_bytes, rows):
    """Put some rows, by their numbers, into a file that is otherwise holes."""
    with open(path, "r+b") as file:
        for number, row in rows.items():
            file.seek(offset + number * row_bytes)
            file.write(row.tobytes())


def sparse_pt(path, shape, rows):
    """What torch.save writes for one float32 tensor, with disk space for only these rows."""
    import torch
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode():
        tensor = torch.empty(shape)
    with torch.serialization.skip_data(materialize_fake_tensors=True):
        torch.save(tensor, path)
    offset = torch.load(path, map_location="meta", weights_only=True).untyped_storage()._checkpoint_offset
    write_rows(path, offset, 4 * int(np.prod(shape[1:])), rows)


#: For a child process: `peak()` is the most private memory, in bytes, that it has had beyond what it had at this point.
WATCH_MEMORY = """
import re, threading, time
def private():
    with open("/proc/self/status") as status:
        return 1024 * int(re.search(r"RssAnon:\\s*(\\d+)", status.read())[1])
most = [private()] * 2
def sample():
    while True:
        most[1] = max(most[1], private())
        time.sleep(0.002)
threading.Thread(target=sample, daemon=True).start()
def peak():
    return max(most[1], private()) - most[0]
"""
