"""An error names the true cause, calls no sound file damaged, and gives advice that works."""

import ast
import gzip
import json
import os
import pathlib
import pickle
import re
import shlex
import shutil
import tarfile
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pandas
import PIL.Image
import pyarrow.json
import pytest
import scipy.io
import scipy.sparse
import tensordict
import torch
from support.cli import error, load, output, save
from support.formats import assert_holds, follow
from tensordict import TensorDict, lazy_stack

import memmapdict as md

X = np.arange(12, dtype=np.int16).reshape(4, 3)
COLUMNS = {"n": np.arange(4), "text": list("abcé")}
FRAME = pandas.DataFrame(COLUMNS)
ROWS = TensorDict(x=torch.from_numpy(X), batch_size=[4])
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
DAMAGE = "damaged|cut off|interrupted"


def packed(opener, mode="w"):
    def write(path):
        np.save("x.npy", X)
        md.export("x.npy", "x.safetensors")
        with opener(path, mode) as archive:
            (archive.add if hasattr(archive, "add") else archive.write)("x.safetensors")

    return write


def hdf5(fill):
    def write(path):
        with h5py.File(path, "w") as file:
            file["x"] = X
            fill(file)

    return write


def folder(**files):
    def write(path):
        os.mkdir(path)
        np.save(f"{path}/x.npy", X)
        for name, data in files.items():
            Path(path, name).write_bytes(data)

    return write


def photos(path):
    for name in ("cat", "dog"):
        os.makedirs(f"{path}/{name}")
        PIL.Image.fromarray(X.astype("u1")).save(f"{path}/{name}/1.PNG")
    Path(path, "README").write_text("Two photos")


@pytest.mark.parametrize(
    ("path", "write", "named", "expected"),
    [
        ("a.csv", lambda path: FRAME.to_csv(path, index=False), "CSV", COLUMNS),
        ("a.jsonl", lambda path: FRAME.to_json(path, orient="records", lines=True), "JSON", COLUMNS),
        ("photos", photos, "folder of images", {"data": np.stack([X, X]).astype("u1")}),
        ("a.png", PIL.Image.fromarray(X.astype("u1")).save, "image", {"data": X.astype("u1")[None]}),
        ("sub", ROWS._get_sub_tensordict(slice(1, 3)).memmap, "_SubTensorDict", {"x": X[1:3]}),
    ],
)
def test_a_format_with_no_reader_is_named_with_a_route_that_works(path, write, named, expected):
    write(path)
    assert named in error("info", path) and named in error("convert", path, "b")
    with pytest.raises(md.FormatError, match=named):
        md.convert(path, "b")
    with pytest.raises(md.FormatError, match=named) as caught:
        md.open(path)
    assert not re.search(f"{DAMAGE}|raw bytes", str(caught.value))
    modules = {module.__name__: module for module in (pandas, pathlib, pyarrow, scipy, PIL, tensordict)}
    assert_holds(follow(caught.value, path, **modules), expected)


def test_a_pattern_that_matches_only_such_formats_names_them():
    FRAME.to_csv("part_1.csv")
    for attempt in (md.concat, lambda source: md.convert(source, "a")):
        with pytest.raises(FileNotFoundError, match="If it is CSV"):
            attempt("part_")
    assert "md.save(" in error("info", "part_*")


@pytest.mark.parametrize(
    ("path", "write", "named"),
    [
        ("a.tar", packed(tarfile.open), "tar"),
        ("a.tar.gz", packed(tarfile.open, "w:gz"), "tar"),
        ("a.tar.bz2", packed(tarfile.open, "w:bz2"), "tar"),
        ("a.tar.xz", packed(tarfile.open, "w:xz"), "tar"),
        ("a.zip", packed(zipfile.ZipFile), "zip"),
    ],
)
def test_an_archive_is_to_be_unpacked(path, write, named):
    write(path)
    with pytest.raises(md.FormatError, match=rf"\b{named}\b.*Unpack it"):
        md.convert(path, "a")
    shutil.unpack_archive(path, "out", **({} if named == "zip" else {"filter": "data"}))
    with pytest.raises(md.FormatError, match="Open one thing in it") as caught:
        md.open("out")
    assert_holds(md.open(re.search("such as (.*?),", str(caught.value))[1]), {"data": X})


def unknown_compression(path):
    np.savez(path, x=X)
    data = bytearray(Path(path).read_bytes())
    data[8] = data[data.index(b"PK\1\2") + 10] = 9  # Deflate64, which Windows writes
    Path(path).write_bytes(data)


def writing(data):
    return lambda path: Path(path).write_bytes(data)


def time_dataset(file):
    h5py.h5d.create(file.id, b"t", h5py.h5t.UNIX_D32LE, h5py.h5s.create_simple((4,)))


def pointer_in(write, name):
    return lambda path: (write(path), Path(path, name).write_bytes(POINTER))


INDEX = {"a.safetensors.index.json": json.dumps({"weight_map": {"x": "a.safetensors"}}).encode()}


@pytest.mark.parametrize(
    ("path", "write", "cause"),
    [
        ("a.npy", writing(bytes(12)), "raw bytes"),
        ("a.npy", lambda path: np.savetxt(path, X[0]), "text"),
        ("a.npy", X.dump, "pickle"),
        ("a.npy", writing(gzip.compress(b"")), "gzip"),
        ("a.npy", lambda path: np.save(path, np.zeros(1, [(f"{at:0400}", "u1") for at in range(200)])), "the limit"),
        ("a.npy", lambda path: np.save(path, np.array(["\udc80"])), "surrogates"),
        ("a.npz", unknown_compression, "compression method"),
        ("a.pt", writing(pickle.dumps([1], 2)), "pickle"),
        ("a.csv", writing("名前,値\n".encode()), "text"),
        ("a.csv", writing("name,value\n".encode("utf-16")), "text"),
        ("a.h5", hdf5(lambda file: file.create_dataset(b"\xe9", data=X)), "not UTF-8"),
        ("a.h5", hdf5(time_dataset), "'t' has an HDF5 type"),
        ("a.hdf", writing(b"\x0e\x03\x13\x01" + bytes(20)), "HDF4"),
        ("a.nc", lambda path: scipy.io.netcdf_file(path, "w").close(), "NetCDF"),
        ("a", folder(lock=b""), "another name"),
        ("a", folder(state=b"done"), "another name"),
        ("a", folder(**{"y.npy": POINTER}), "git lfs pull"),
        ("a", pointer_in(folder(**INDEX), "a.safetensors"), "git lfs pull"),
        ("a", pointer_in(TensorDict(x=torch.ones(99)).memmap, "x.memmap"), "git lfs pull"),
    ],
)
@pytest.mark.filterwarnings("ignore:Stored array in format")
def test_a_sound_file_is_not_called_damaged(path, write, cause):
    write(path)
    with pytest.raises(md.FormatError, match=cause) as caught:
        md.convert(path, "b")
    assert not re.search(DAMAGE, str(caught.value).replace(os.getcwd(), ""))


def with_user_block(path):
    with h5py.File(path, "w", userblock_size=1 << 21) as file:
        file["x"] = X


def from_python_2(path):
    np.save(path, X.view([("x", "i2", (3,))])[:, 0])
    data = Path(path).read_bytes()
    Path(path).write_bytes(data.replace(b"(4,), } ", b"(4L,), }"))
    with pytest.warns(UserWarning, match="Python 2"):
        np.load(path)


@pytest.mark.parametrize(
    ("path", "write"),
    [
        ("a.npy", from_python_2),
        ("a.h5", with_user_block),
        ("a", folder(**{"meta.json": b'{"_type": "scans"}'})),
        ("a.pt", lambda path: torch.save(dict(ROWS), path, pickle_protocol=1, _use_new_zipfile_serialization=False)),
    ],
)
def test_an_unusual_file_is_read(path, write):
    write(path)
    assert_holds(md.convert(path, "b"), {"x": X})


def odd_checkpoint(path):
    torch.save({"x": ROWS["x"], "sparse": torch.eye(2).to_sparse()}, path)


@pytest.mark.parametrize(
    ("path", "write", "mode"),
    [
        ("a.npz", lambda path: np.savez(path, x=X), "r"),
        ("a.h5", hdf5(id), "r"),
        ("a.h5", hdf5(id), "r+"),
        ("a.pt", odd_checkpoint, "r"),
        ("a.pt", lambda path: torch.save({"-x": ROWS["x"], "x": ROWS["x"], 1j: ROWS["x"]}, path), "r"),
        ("a.pt", lambda path: torch.save(dict(ROWS), path), "r+"),
        (
            "a.npy",
            lambda path: np.save(path, np.array([(x, b"a") for x in X], [("x", "3i2"), ("t", "S2")])),
            "r+",
        ),
        ("a.mat", lambda path: scipy.io.savemat(path, {"x": X}), "r"),
        ("a", folder(**{"y.npy": b"\x93NUMPY\1\0\x36\0{'descr': '|O', 'fortran_order': False, 'shape': (4,)}"}), "r"),
    ],
)
def test_the_command_in_an_error_works(path, write, mode):
    write(path)
    with pytest.raises((md.FormatError, PermissionError)) as caught:
        md.open(path, mode)
    output(*shlex.split(str(caught.value).rpartition(": memmapdict ")[2]))
    assert np.array_equal(load("a.store")["x"], X)


def test_shards_that_cannot_be_joined_in_place_are_to_be_copied():
    for number in (1, 2):
        np.savez(f"part_{number}.npz", x=X)
    for join, options, expected in ((md.concat, [], np.concatenate([X, X])), (md.stack, ["--stack"], np.stack([X, X]))):
        with pytest.raises(md.FormatError, match=re.escape(f"merge SOURCE... -o STORE{' --stack' * len(options)}`")):
            join("part_")
        output("merge", "part_", "-o", "a", "--overwrite", *options)
        assert_holds(load("a"), {"x": expected})


def test_the_suffix_that_is_advised_works():
    np.save("a.npy", X)
    with pytest.raises(md.FormatError, match="Give it the suffix") as caught:
        md.open(shutil.copy("a.npy", "a.pt"))
    assert_holds(md.open(shutil.move("a.pt", f"b{str(caught.value).split()[-1][:-1]}")), {"data": X})


def test_the_keys_that_are_advised_work():
    np.savez("a.npz", x=X, y=X, odd=np.array([{}]), fps=30)
    with pytest.raises(md.FormatError, match="Choose the keys to take") as caught:
        md.convert("a.npz", "a")
    with pytest.warns(UserWarning, match="no rows, because of 'fps'") as warned:
        md.convert("a.npz", "a", keys=ast.literal_eval(str(caught.value).rpartition(" from ")[2][:-1]))
    keys = ast.literal_eval(str(warned[0].message).rpartition(" keys ")[2][:-1])
    assert md.convert("a.npz", "b", keys=keys).batch_size == (4,)


@pytest.mark.parametrize(
    ("write", "advice", "mended"),
    [
        (lambda: torch.save(ROWS["x"].to_sparse(), "a"), "to_dense", lambda: ROWS["x"].to_sparse().to_dense()),
        (lambda: torch.save(torch.nn.Linear(3, 4), "a"), "state_dict", lambda: torch.nn.Linear(3, 4).state_dict()),
        (lambda: torch.save(ROWS.memmap("b"), "a"), "open its directory", lambda: md.open("b").read()),
        (lambda: lazy_stack(list(ROWS)).consolidate("a"), "from a directory", lambda: lazy_stack(list(ROWS))),
        (lambda: scipy.io.savemat("a", {"x": scipy.sparse.eye(4)}, appendmat=False), "full", lambda: torch.eye(4)),
    ],
)
def test_what_is_to_be_saved_in_another_way(write, advice, mended):
    write()
    with pytest.raises(md.FormatError, match=advice):
        md.convert("a", "c")
    mended().memmap("mended") if "directory" in advice else torch.save(mended(), "mended")
    assert len(md.convert("mended", "c")) == 4


def described(**options):
    return md.Schema({"x": {"dtype": "int16", "shape": [3], "file": "x.bin"}}, **options)


def created_from(folder):
    store = md.create("new", md.Schema.from_yaml(f"{folder}/schema.yaml"), 4)
    store["x"] = X
    return store


def exported(store):
    md.export(store, "out.npz")
    return md.convert("out.npz", "out")


@pytest.mark.parametrize(
    ("attempt", "advice", "following"),
    [
        (
            lambda: md.open("x.bin", schema="int16[3]"),
            'schema={"data"',
            lambda: md.open("x.bin", schema={"x": "int16[3]"}),
        ),
        (lambda: md.open("mixed.npz", schema=described()), "their directory", lambda: md.open(".", schema=described())),
        (lambda: md.open("store", schema=described()), "without one", lambda: md.open("store")),
        (
            lambda: md.open("long.bin", schema={"x": "int16[3]"}),
            "give a `batch_size`",
            lambda: md.open("long.bin", schema=md.Schema({"x": "int16[3]"}, 4)),
        ),
        (
            lambda: md.open(".", schema=described(batch_size=5)),
            "Check its dtype",
            lambda: md.open(".", schema=described(batch_size=4)),
        ),
        (lambda: md.open("bare"), "md.create", lambda: created_from("bare")),
        (lambda: md.open("nested/group"), "Open that", lambda: md.open("nested")["group"]),
        (lambda: md.open("part_"), "md.concat", lambda: md.concat("part_")),
        (lambda: md.concat("par"), "with a glob", lambda: md.concat("par*.npy")),
        (lambda: md.convert("store", "out.npz"), "md.export", lambda: exported("store")),
        (lambda: md.convert("store", "out.pt"), "Leave the suffix out", lambda: md.convert("store", "out")),
        (
            lambda: md.convert([load("store")], "out"),
            "md.concat",
            lambda: md.convert(md.concat([load("store")]), "out"),
        ),
        (lambda: md.convert({"x": X}, "out"), "md.save", lambda: md.save("out", {"x": X})),
        (
            lambda: md.convert("mixed.npz", "out", axis=1),
            "choose the keys",
            lambda: md.convert("mixed.npz", "out", keys="x", axis=0),
        ),
        (
            lambda: exported("mixed.npz"),
            "Convert the other keys",
            lambda: exported(md.convert("mixed.npz", "a", keys="x")),
        ),
        (lambda: exported("nested"), "Export the others", lambda: exported(md.open("nested")["group"])),
    ],
)
def test_other_advice_works(attempt, advice, following):
    X.tofile("x.bin")
    Path("long.bin").write_bytes(X.tobytes() + b"end")
    np.savez("mixed.npz", x=X, n=np.ones(2), odd=np.array([{}]))
    save("store", {"x": X})
    save("nested", {"group": {"x": X}, "ragged": [[1], [], [], []]})
    os.mkdir("bare")
    Path("bare/schema.yaml").write_text("fields: {x: 'int16[3]'}")
    for number in (0, 1):
        np.save(f"part_{number}.npy", X.view([("x", "3i2")])[2 * number : 2 * number + 2, 0])
    if advice == "with a glob":
        md.convert("part_0.npy", "part_0.store")
    with pytest.raises(Exception, match=re.escape(advice)):
        attempt()
    assert_holds(following(), {"x": X})


def test_the_route_for_csv_rounds_no_int():
    Path("a.csv").write_text(f"stamp,n\n{2**60 + 1},0\n,1\n")
    with pytest.raises(md.FormatError) as caught:
        md.open("a.csv")
    with pytest.warns(UserWarning, match="1 in 'stamp'"):
        assert follow(caught.value, "a.csv", pandas=pandas)["stamp"].tolist() == [2**60 + 1, 0]


@pytest.mark.parametrize("x", [X, np.eye(9)])
def test_a_matlab_file_of_version_4_is_saved_again(x):
    scipy.io.savemat("a.mat", {"x": x, "title": "hi"}, format="4")
    assert "version 4" in error("convert", "a.mat", "b")
    with pytest.raises(md.FormatError, match="version 4") as caught:
        md.open("a.mat")
    eval(caught.value.advice.partition(": ")[2], {"scipy": scipy, "path": "a.mat", "new_path": "new.mat"})
    store = md.convert("new.mat", "b", backend="numpy")
    assert np.array_equal(store["x"], x) and "hi" in (store.attrs.get("title"), store.get("title"))


def test_what_a_repair_dropped_is_no_group_of_the_store():
    save("s", {"x": np.arange(4), "y": np.arange(4)})
    md.open("s", "r+").close()
    os.truncate("s/x.npy", 4096 + 16)
    md.repair("s")
    assert md.open("s/repair@1/dropped")["y"].tolist() == [2, 3]


def test_a_saved_one_bit_image_is_sound():
    np.save("mask.npy", np.asarray(PIL.Image.new("1", (2, 2), 1)))
    assert np.load("mask.npy").view("u1").max() == 255 and "ok" in output("check", "mask.npy")


def test_episodes_with_text_are_exported_without_it_or_as_steps():
    episodes = load(save("s", {"x": np.arange(3), "task": list("aab"), "episode": [0, 0, 1]})).episodes()
    with pytest.raises(md.FormatError, match=r"'task' .* Exclude it, or copy the steps: .* flatten\(0, 1\)"):
        md.export(episodes, "e.h5")
    md.export(episodes.flatten(0, 1), "steps.h5")
    md.export(episodes.exclude("task"), "e.h5")
    with h5py.File("steps.h5") as steps, h5py.File("e.h5") as file:
        assert (list(steps["task"].asstr()), list(map(list, file["x"]))) == (list("aab"), [[0, 1], [2]])
