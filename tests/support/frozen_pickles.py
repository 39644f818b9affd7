"""A pickle of every kind, and what each must hold when it is loaded.

`python -m support.frozen_pickles FOLDER` writes, into a new release's folder, the kinds that no earlier one has.

Pickles hold absolute paths, inodes and digests of inodes. Those values, and nothing else, are written as persistent
ids, which loading replaces with the values for the files' present place.
"""

import hashlib
import os
import pickle
import re
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import memmapdict as md

STORES = Path(__file__).parents[1] / "stores"
FROZEN = {path.stem: path for path in STORES.glob("pickles-*/*.pickle")}

X = np.arange(36, dtype=np.float32).reshape(6, 3, 2)
N = np.arange(6) * 10
TOKENS = [np.arange(size) + 10 * row for row, size in enumerate([2, 0, 3, 1, 2, 1])]
TEXT = ["a", "", "né", "d", "ee", "🙂"]
FLAT = np.concatenate(TOKENS)
DATA = {"x": X, "g": {"n": N, "tokens": TOKENS}, "text": TEXT, "layer_0": N + 1, "layer_1": N + 2}
SPEC = {"x": "float32[3, 2]", "g": {"tokens": {"dtype": "int64", "shape": [None], "max_shape": [3]}}, "none": {}}
POWERS = np.array([[1, 2], [4, 8], [16, 32]], np.int32)


def rows(index, names=tuple(DATA)):
    def take(value):
        if isinstance(value, dict):
            return {name: take(item) for name, item in value.items()}
        return value[index] if isinstance(value, np.ndarray) else np.array(value, object)[index].tolist()

    return take({name: DATA[name] for name in names})


def store(mode="r", **options):
    return md.open("files/mixed", mode, **options)


def numbers():
    return store()["g"].select("n")


def used(handle):
    """One that has worked out whatever it works out on first use."""
    handle[[0]]
    return handle


def episodes():
    return numbers().episodes(ends=[2, 6])


def packed():
    return md.open("files/packed")


def raw(path):
    return md.open(path, schema={"x": {"dtype": "int32", "shape": [2], "file": "raw.bin", "offset": 4}})


#: How each handle is made, in the folder that `lay_out` fills, and its rows.
HANDLES = {
    "handle": (store, DATA),
    "writable": (lambda: store("r+"), DATA),
    "numpy": (lambda: store(backend="numpy"), DATA),
    "pread": (lambda: store(io="pread"), DATA),
    "group": (lambda: store()["g"], DATA["g"]),
    "select": (lambda: store().select("x", ("g", "n")), {"x": X, "g": {"n": N}}),
    "exclude": (lambda: store().exclude("g", "layer_0", "layer_1"), {"x": X, "text": TEXT}),
    "row": (
        lambda: store()[2],
        {**rows(2, ["x", "layer_0", "layer_1"]), "g": {"n": N[2], "tokens": TOKENS[2]}, "text": "né"},
    ),
    "slice": (lambda: store()[1:6:2], rows(slice(1, 6, 2))),
    "reversed": (lambda: store()[::-1], rows(slice(None, None, -1))),
    "subset": (lambda: store().subset([4, 0, 4]), rows([4, 0, 4])),
    "subset-slice": (lambda: store().subset([4, 0, 3, 1])[::-2], rows([1, 0])),
    "subset-2d": (lambda: numbers().subset(np.array([[5, 0], [2, 3]])), {"n": N[[[5, 0], [2, 3]]]}),
    "flat-batch": (lambda: md.stack([numbers(), numbers()], 1)[::2].flatten(), {"n": N[::2].repeat(2)}),
    "flat-dense": (lambda: store().select("x").flatten(0, 1), {"x": X.reshape(18, 2)}),
    "flat-dense-slice": (lambda: store().select("x")[1::2].flatten(0, 2)[3:], {"x": X[1::2].ravel()[3:]}),
    "flat-dense-subset": (lambda: store().select("x").subset([4, 1]).flatten(0, 1), {"x": X[[4, 1]].reshape(6, 2)}),
    "flat-dense-twice": (lambda: used(store().select("x").flatten(0, 1)).flatten(0, 1), {"x": X.ravel()}),
    "join-of-flat": (
        lambda: used(md.concat([store().select("x").subset([row]).flatten(0, 1) for row in (3, 0)])),
        {"x": X[[3, 0]].reshape(6, 2)},
    ),
    "flat-dense-join": (
        lambda: md.concat([store()[4:], store()[:1]]).select("x").flatten(0, 1),
        {"x": X[[4, 5, 0]].reshape(9, 2)},
    ),
    "flat-tokens": (lambda: store()["g"].select("tokens").flatten(0, 1), {"tokens": FLAT}),
    "flat-tokens-subset": (
        lambda: store()["g"].select("tokens").subset([4, 2]).flatten(0, 1)[1:],
        {"tokens": [41, 20, 21, 22]},
    ),
    "stack": (lambda: md.stack([numbers(), numbers()[::-1]], 1), {"n": np.stack([N, N[::-1]], 1)}),
    "stack-paths": (lambda: md.stack("files/part_"), {"n": N.reshape(2, 3)}),
    "concat": (lambda: md.concat([store()[4:], store().subset([1])]), rows([4, 5, 1])),
    "concat-paths": (lambda: md.concat("files/part_"), {"n": N}),
    "concat-pread": (lambda: md.concat("files/part_", io="pread")[1:], {"n": N[1:]}),
    "stack-keys": (lambda: store().stack_keys("layer_", 1), {"data": np.stack([N + 1, N + 2], 1)}),
    "ring": (lambda: md.open("v1/uniform").select("id"), {"id": [3, 4, 5, 6, 7]}),
    "external": (lambda: md.open("v1/described"), {"x": POWERS}),
    "external-pread": (lambda: md.open("v1/described", io="pread"), {"x": POWERS}),
    "raw": (lambda: raw("v1/described/raw.bin"), {"x": POWERS}),
    "raw-folder": (lambda: raw("v1/described"), {"x": POWERS}),
    "npy": (lambda: md.open("files/array.npy"), {"data": X}),
    "npy-pread": (lambda: md.open("files/array.npy", io="pread")[1:], {"data": X[1:]}),
    "pt": (lambda: md.open("files/tensors.pt"), {"x": X, "text": TEXT}),
    "zip": (lambda: md.zip(numbers()[::-1], store().select("x")), {"n": N[::-1], "x": X}),
    "episodes": (episodes, {"n": [N[:2], N[2:]]}),
    "episodes-concat": (lambda: md.concat([episodes()[1:], episodes()]), {"n": [N[2:], N[:2], N[2:]]}),
    "episodes-flat": (lambda: episodes()[::-1].flatten(0, 1), {"n": np.roll(N, -2)}),
    "windows": (lambda: episodes().windows({"n": [0, 1]}), {"n": N[[[0, 1], [2, 3], [3, 4], [4, 5]]]}),
    "windows-subset": (lambda: used(numbers().windows({"n": [-2, 0]}).subset([3, 0])), {"n": N[[[3, 5], [0, 2]]]}),
    "zstd": (lambda: used(packed()), {"x": X}),
    "zstd-flat": (lambda: packed().flatten(0, 1), {"x": X.reshape(18, 2)}),
    "zstd-in-join": (lambda: used(md.concat([packed()[:2], store().select("x")[2:]])), {"x": X}),
    "zstd-flat-in-join": (
        lambda: used(md.concat([packed()[:2].flatten(0, 1), store().select("x")[2:].flatten(0, 1)])),
        {"x": X.reshape(18, 2)},
    ),
}

#: The same for leaves, lazy and mapped.
LEAVES = {
    "leaf-subset": (lambda: store().subset([4, 0])["x"], X[[4, 0]]),
    "leaf-ragged": (lambda: store()["g", "tokens"], TOKENS),
    "leaf-text": (lambda: store()[1:]["text"], TEXT[1:]),
    "leaf-join": (lambda: md.concat("files/part_")["n"], N),
    "leaf-zstd": (lambda: packed()["x"], X),
    "leaf-episodes": (lambda: episodes()["n"], [N[:2], N[2:]]),
    "tensor": (lambda: store()["x"], X),
    "tensor-view": (lambda: store("r+")["x"][1::2, :, 1], X[1::2, :, 1]),
    "tensor-ragged-row": (lambda: store()[2]["g", "tokens"], TOKENS[2]),
    "tensor-flat": (lambda: store().select("x").flatten(0, 1)["x"], X.reshape(18, 2)),
    "tensor-in-join": (lambda: md.concat([store(), store()])["x"][7, 1], X[1, 1]),
    "tensor-npy": (lambda: md.open("files/array.npy")["data"], X),
    "tensor-parameter": (lambda: torch.nn.Parameter(store("r+")["x"]), X),
}


def loader(**options):
    """One that has given the first of three batches."""
    made = md.Loader(store().select("g"), 2, seed=3, **options)
    next(iter(made))
    return made


def resumed():
    made = md.Loader(numbers(), 2, shuffle=True, seed=3)
    made.load_state_dict(loader(shuffle=True).state_dict())
    return made


def torchrl():
    from support.torchrl import ours

    buffer = ours("v1/torchrl")
    len(buffer)
    return buffer.storage, buffer.writer


def sb3():
    from gymnasium import spaces

    from memmapdict.integrations.sb3 import MemmapDictReplayBuffer

    buffer = MemmapDictReplayBuffer(4, spaces.Box(0, 9, (1,)), spaces.Discrete(2), "cpu", path="files/sb3")
    for n in range(3):
        obs = np.full((1, 1), n, np.float32)
        buffer.add(obs, obs + 1, np.zeros(1, int), np.array([n / 2]), np.array([False]), [{}])
    return buffer


#: Each of these has a test of its own.
OTHERS = {
    "schema": lambda: md.Schema(SPEC, (6,), {"split": "train"}),
    "field": lambda: md.Schema(SPEC).fields["g", "tokens"],
    "layout": lambda: md.Schema(SPEC)._layout,
    "replay-buffer": lambda: md.ReplayBuffer("v1/prioritized", beta=0.5),
    "episode-buffer": lambda: md.EpisodeBuffer("v1/episodes", backend="numpy"),
    "loader": lambda: loader(shuffle=True),
    "loader-resumed": resumed,
    "loader-weights": lambda: loader(weights=[0, 0, 1, 0, 0, 0], device="cpu", pad=-1),
    "loader-buffers": lambda: md.Loader(numbers(), 2, buffers=[{"n": np.zeros(2, np.int64)} for _ in range(2)]),
    "loader-bucket": lambda: loader(bucket=("g", "tokens"), pad=-1, padding_side="left"),
    "schema-codec": lambda: packed().schema,
    "torchrl": torchrl,
    "sb3": sb3,
}


def lay_out(root):
    """Put the files that the pickles refer to under `root`."""
    shutil.copytree(STORES / "v1", root / "v1")
    for files in STORES.glob("pickles-*/files"):
        shutil.copytree(files, root / "files", dirs_exist_ok=True)
    for path in (root / "files").glob("*.*"):
        os.utime(path, ns=(10**18, 10**18))  # the digest of an opened file covers this too


def load(name, root):
    def inode(path):
        return (root / path).stat().st_ino

    def relocated(saved):
        kind, text = saved
        if kind == "digest":
            return hashlib.sha256(re.sub("<(.*?)>", lambda found: str(inode(found[1])), text).encode()).digest()
        return inode(text) if kind == "inode" else text.replace("<root>", str(root))

    class Unpickler(pickle.Unpickler):
        persistent_load = staticmethod(relocated)

    with open(FROZEN[name], "rb") as file:
        return Unpickler(file).load()


def dump(value, target, root):
    files = {path.stat().st_ino: str(path.relative_to(root)) for path in root.rglob("*")}
    assert min(files) > 10_000, "an inode could be taken for a size"
    digested = {}

    def sha256(data, real=hashlib.sha256):
        digested[real(data).digest()] = data.decode()
        return real(data)

    def portable(item):
        if type(item) is str and str(root) in item:
            return "path", item.replace(str(root), "<root>")
        if type(item) is int and item in files:
            return "inode", files[item]
        if type(item) is bytes and item in digested:
            return "digest", re.sub(
                r"\d+", lambda n: f"<{files[int(n[0])]}>" if int(n[0]) in files else n[0], digested[item]
            )
        return None

    class Pickler(pickle.Pickler):
        persistent_id = staticmethod(portable)

    with open(target, "wb") as file, mock.patch.object(hashlib, "sha256", sha256):
        Pickler(file, 4).dump(value)
    assert root.name.encode() not in target.read_bytes()


#: What is in `files`. A pickle of Stable-Baselines3's buffer brings its own folder.
FILES = {
    "mixed": lambda path: md.save(path, DATA).close(),
    "part_0": lambda path: md.save(path, {"n": N[:3]}).close(),
    "part_1": lambda path: md.save(path, {"n": N[3:]}).close(),
    "packed": lambda path: md.save(path, {"x": X}, codec={"x": "zstd"}).close(),
    "array.npy": lambda path: np.save(path, X),
    "tensors.pt": lambda path: torch.save({"x": torch.from_numpy(X), "text": TEXT}, path),
}


def write(release):
    (files := release / "files").mkdir(parents=True)
    for name, make in FILES.items():
        if not any(STORES.glob(f"pickles-*/files/{name}")):
            make(files / name)
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder).resolve()
        lay_out(root)
        os.chdir(root)
        for name, make in ({name: make for name, (make, _) in (HANDLES | LEAVES).items()} | OTHERS).items():
            if name not in FROZEN:
                dump(make(), release / f"{name}.pickle", root)
        for made in (root / "files").iterdir():
            if not any(STORES.glob(f"pickles-*/files/{made.name}")):
                shutil.copytree(made, files / made.name)


if __name__ == "__main__":
    write(Path(sys.argv[1]).resolve())
