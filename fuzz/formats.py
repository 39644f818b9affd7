"""The readers of other people's files. HDF5 is left out: its bytes are parsed by the HDF5 library, not by us."""

import functools
import io
import math
import pickle
import tempfile
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import memmapdict as md
from memmapdict.formats import (
    consolidated,
    mat5,
    npz,
    pt,
    registry,
    safetensors,
    table,
    tensordict,
    torchrl,
    weight_index,
)
from memmapdict.formats.arrangement import arrange
from memmapdict.formats.entries import Dense
from memmapdict.formats.entry_copier import EntryCopier

#: Imported here so that a fuzzer which instruments imports sees them.
PARSERS = (consolidated, mat5, npz, pt, safetensors, table, tensordict, torchrl, weight_index)
#: A small file can describe a vast array by repeating one element. Such a one is parsed and not copied.
_MOST_ELEMENTS = 1 << 16


def _read(path: Path) -> None:
    """Copy every entry, as `convert` does, and then read every row, as `open` serves them."""
    with registry.reading(str(path), kind := registry.detect(str(path))) as contents:
        arranged = arrange(contents)
        shapes = [leaf.shape if isinstance(leaf, Dense) else leaf.lead for leaf in arranged.leaves.values()]
        if sum(math.prod(filter(None, shape)) for shape in [*shapes, arranged.schema.batch_size]) > _MOST_ELEMENTS:
            return
        copier = EntryCopier(str(path), str(path.parent))
        for leaf in arranged.leaves.values():
            list(copier.stream(leaf) if isinstance(leaf, Dense) else copier.blocks(leaf))
    if not kind.obstacle:
        try:
            store = md.open(path, backend="numpy")
        except md.FormatError as error:
            if "cannot be mapped" not in str(error):
                raise
        else:
            pickle.loads(pickle.dumps(store)).read()


def _file(name: str, data: bytes) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_bytes(data)
        _read(Path(folder, name))


def _member(source: str, name: str, data: bytes) -> None:
    """A sound archive or directory with one file changed, so that no checksum turns the change away."""
    files = _trees()[source] | {name: data}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, source)
        if path.suffix:
            with zipfile.ZipFile(path, "w") as archive:
                for inner, content in files.items():
                    archive.writestr(inner, content)
        else:
            for inner, content in files.items():
                (path / inner).parent.mkdir(parents=True, exist_ok=True)
                (path / inner).write_bytes(content)
        _read(path)


@functools.cache
def _samples() -> dict[str, Any]:
    """The bytes of each file, or of each file in each directory, as its own library writes them."""
    import scipy.io
    import torch
    from tensordict import NonTensorStack, TensorDict, lazy_stack

    x = torch.arange(12.0).view(2, 6)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        root, rows = Path(folder), [x, x[:1]]
        nested, jagged = (torch.nested.nested_tensor(rows, layout=layout) for layout in (torch.strided, torch.jagged))
        plain = {"x": x, "g": {1: x[:, ::2].to(torch.uint16), "t": ["a", "b"]}, "n": np.ones(2), "k": np.float32(1)}
        lazy = TensorDict(s=lazy_stack([TensorDict(x=x[0])] * 2), t=NonTensorStack("a", "b"), batch_size=[2])
        torch.save(plain | {"v": nested, "j": jagged, "d": TensorDict(x=x, batch_size=[2])}, root / "a.pt")
        torch.save(lazy, root / "lazy.pt")
        torch.save({"x": x, "t": x[:, ::2], "k": 1}, root / "legacy.pt", _use_new_zipfile_serialization=False)
        np.save(root / "a.npy", x.numpy().T.astype(">f4"))
        np.save(root / "records.npy", np.zeros(2, [("a", "f4", (2,)), ("b", "U2")]))
        np.savez(root / "a.npz", x=x.numpy(), t=["a", "b"])
        np.savez_compressed(root / "small.npz", x=x.numpy().T)
        md.export(md.save(root / "store", {"g": {"x": x}, "b": x > 0}, attrs={"a": 1}), root / "a.safetensors")
        cells = np.empty((2, 1), object)
        cells[0, 0], cells[1, 0] = np.ones((1, 2)), np.ones((1, 3))
        for name, small in (("a.mat", False), ("small.mat", True)):
            scipy.io.savemat(root / name, {"s": {"z": x.numpy() * 1j, "t": "é"}, "c": cells}, do_compression=small)
        TensorDict(x=x, g={"y": x}, j=jagged, s="a", batch_size=[2]).consolidate(root / "consolidated")
        stack = lazy_stack([TensorDict(x=row) for row in rows])
        TensorDict(x=x, v=nested, t=NonTensorStack("a", "b"), s="a", l=stack, batch_size=[2]).memmap(root / "tree")
        TensorDict(x=x, g={"y": x}, batch_size=[2]).save(root / "a.tdz")
        found: dict[str, Any] = {path.name: path.read_bytes() for path in root.iterdir() if path.is_file()}
        tree = root / "tree"
        found["tree"] = {str(path.relative_to(tree)): path.read_bytes() for path in tree.rglob("*") if path.is_file()}
    return found


@functools.cache
def _trees() -> dict[str, dict[str, bytes]]:
    archives = {}
    for file in ("a.pt", "lazy.pt"):
        with zipfile.ZipFile(io.BytesIO(_samples()[file])) as archive:
            archives[file] = {name: archive.read(name) for name in archive.namelist()}
    leaves = b'{"a.b": {"dtype": "torch.int16", "shape": [4, 2]}}'
    dump = {
        "storage/storage_metadata.json": b'{"metadata": %s, "is_pytree": true, "len": 4}' % leaves,
        "storage/a/b.memmap": bytes(16),
        "writer/metadata.json": b'{"cursor": 1, "write_count": 5}',
    }
    index = b'{"metadata": {"total_size": 60}, "weight_map": {"g.x": "a.safetensors", "b": "a.safetensors"}}'
    model = {"a.safetensors": _samples()["a.safetensors"], "a.safetensors.index.json": index}
    return {**archives, "tree": _samples()["tree"], "dump": dump, "model": model}


_FILES = {
    "npy_file": ("a.npy", "records.npy"),
    "npz": ("a.npz", "small.npz"),
    "pt": ("a.pt", "legacy.pt"),
    "safetensors": ("a.safetensors",),
    "mat": ("a.mat", "small.mat"),
    "tdz": ("a.tdz",),
    "consolidated": ("consolidated",),
}
_MEMBERS = {
    "pt_pickle": ("a.pt", "a/data.pkl"),
    "pt_lazy_stack": ("lazy.pt", "lazy/data.pkl"),
    "tensordict": ("tree", "meta.json"),
    "torchrl": ("dump", "storage/storage_metadata.json"),
    "weight_index": ("model", "a.safetensors.index.json"),
}
TARGETS: dict[str, Callable[[bytes], None]] = {
    **{name: functools.partial(_file, files[0]) for name, files in _FILES.items()},
    **{name: functools.partial(_member, *place) for name, place in _MEMBERS.items()},
}


def seeds(name: str) -> list[bytes]:
    if name in _MEMBERS:
        return [_trees()[_MEMBERS[name][0]][_MEMBERS[name][1]]]
    return [_samples()[file] for file in _FILES[name]]
