import os
import shlex
from pathlib import Path

import h5py
import numpy as np
import pytest
import safetensors.numpy
from support.cli import error, load, output, parsed, run, save

import memmapdict as md


def test_create():
    Path("schema.yaml").write_text("batch_size: [4]\nfields: {x: 'uint8[2]'}")
    assert output("create", "schema.yaml", "new") == "new: batch_size [4]\n"
    assert "Pass --overwrite" in error("create", "schema.yaml", "new")
    output("create", "schema.yaml", "new", "--batch-size", "3,5", "--sparse", "--overwrite")
    assert np.load("new/x.npy").shape == (3, 5, 2)
    assert "list of sizes" in error("create", "schema.yaml", "other", "--batch-size", "-1", status=2)
    Path("schema.yaml").write_text("fields:\n  x: flaot32")
    assert "float32?" in error("create", "schema.yaml", "other")


def test_convert_chooses_keys_and_axes():
    images = np.arange(24).reshape(2, 3, 4)
    np.savez("old.npz", images=images, labels=np.arange(4), spare=np.ones(9))
    assert output("convert", "old.npz", "new", "-k", "images", "-k", "labels", "--axis", "-1").startswith("new: ")
    assert np.array_equal(load("new")["images"], images.transpose(2, 0, 1))
    output("convert", "old.npz", "new", "--axis", "images=1", "-k", "images", "--overwrite")
    assert load("new")["images"].shape == (3, 2, 4)
    assert "KEY=N" in error("convert", "old.npz", "other", "--axis", "1", "--axis", "2", status=2)
    assert "'images'?" in error("convert", "old.npz", "other", "-k", "image")


def test_export_is_read_by_each_library(shards):
    output("export", shards, "out.safetensors", "-k", "x")
    assert {key: value.tolist() for key, value in safetensors.numpy.load_file("out.safetensors").items()} == {
        "x": [1, 1, 2, 2, 10, 10]
    }
    output("export", shards, "out.npz", "--stack")
    output("export", "out.npz", "out.bin", "--format", "hdf5")
    with h5py.File("out.bin") as file:
        assert file["x"][:].tolist() == [[1, 1], [2, 2], [10, 10]]
    assert "--overwrite" in error("export", shards, "out.npz")


def test_merge_keeps_the_order_given_and_never_takes_in_its_own_output(shards):
    output("merge", "runs/ep_10", shards, "-o", "runs/ep_all", "-k", "x")
    assert load("runs/ep_all").read()["x"].tolist() == [10, 10, 1, 1, 2, 2, 10, 10]
    assert "one of the sources" in error("merge", shards, "-o", "runs/ep_all", "--overwrite")
    output("merge", "runs/ep_1", "runs/ep_2", "-o", "stacked", "--stack")
    assert load("stacked").batch_size == (2, 2)
    assert "ep_all" in error("merge", shards, "-o", "mixed")
    assert not os.path.exists("mixed")


def test_seal_check_and_unseal_take_every_member(shards):
    assert output("check", shards).count("no checksums") == 3
    assert output("seal", shards).count("sealed") == 3
    with pytest.raises(PermissionError):
        md.open("runs/ep_2", "r+", backend="numpy")[0] = 1
    for name in ("x", "y"):
        with open(f"runs/ep_2/{name}.npy", "r+b") as file:
            os.pwrite(file.fileno(), b"\xff", 4096)
    done = run("check", "runs")
    assert (done.status, done.out.count("checksums match"), done.err.count("\n")) == (1, 2, 1)
    assert all(word in done.err for word in ("ep_2", "'x'", "'y'")) and "\\n" not in done.err
    output("unseal", "runs/ep_1")
    md.open("runs/ep_1", "r+", backend="numpy")[0] = 1


def test_foreign_files_are_checked_and_cannot_be_sealed():
    np.save("a.npy", np.ones(100))
    assert "ok" in output("check", "a.npy")
    assert "memmapdict convert" in error("seal", "a.npy")
    os.truncate("a.npy", 500)
    assert "a.npy" in error("check", "a.npy")


def test_repair_says_what_it_dropped_and_takes_no_prefix():
    save("cut", {"x": np.arange(10)})
    assert output("repair", "cut") == "cut: nothing to repair\n"
    os.truncate("cut/x.npy", 4096 + 8 * 6)
    assert "`memmapdict repair`" in error("check", "cut")
    assert "no such store" in error("repair", "cu")
    assert "nothing to repair" not in output("repair", "cut")
    assert load("cut")["x"].tolist() == list(range(6))


def test_repair_can_drop_unflushed_rows():
    grown = md.save("grown", {"x": np.arange(2)}, backend="numpy")
    grown.append({"x": 2})
    output("repair", "grown", "--drop-unflushed")
    assert len(load("grown")) == 2


def test_a_file_that_cannot_be_mapped_is_listed_and_exported_by_key():
    np.savez("a.npz", x=np.ones((3, 2)), fps=30, notes=np.array([{}]))
    done = run("info", "a.npz")
    assert (done.status, "memmapdict convert" in done.err) == (0, True)
    assert all(text in done.out for text in ("float64[3, 2]", "fps", "never loaded"))
    assert "fps" not in output("info", "a.npz", "-k", "x")
    output("export", "a.npz", "b.safetensors", "-k", "x")
    assert list(safetensors.numpy.load_file("b.safetensors")) == ["x"]
    assert "from 'x', 'fps'" in error("convert", "a.npz", "c")
    assert "c has no rows" in run("convert", "a.npz", "c", "-k", "x", "-k", "fps").err


def test_the_command_in_an_error_leaves_out_what_cannot_be_stored():
    os.makedirs("folder/deep")
    for name, array in {"x": np.ones(3), "deep/y": np.ones(3), "deep/notes": np.array([{}])}.items():
        np.save(f"folder/{name}.npy", array)
    output(*shlex.split(error("show", "folder").partition(": memmapdict ")[2]))
    assert set(load("folder.store").schema.fields) == {("x",), ("deep", "y")}


def test_convert_takes_a_prefix_and_an_unquoted_glob_is_explained(shards):
    output("convert", shards, "all", "-k", "x")
    assert load("all")["x"].tolist() == [1, 1, 2, 2, 10, 10]
    assert "in quotes" in error("info", "runs/ep_1", "runs/ep_2", status=2)
    assert "all has 6 rows" in run("show", "all", "-r", "10:20").err


def test_a_buffer_that_lacks_a_file_is_not_sealed():
    md.ReplayBuffer("buffer", 4, {"x": "int64"}, backend="numpy").close()
    os.unlink("buffer/@replay/counters.npy")
    assert "counters.npy" in error("seal", "buffer")
    assert not parsed("info", "buffer")["sealed"]
