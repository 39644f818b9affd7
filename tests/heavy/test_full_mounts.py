"""Real small file systems fill up. These tests need the right to mount, and fail without it."""

import os
import subprocess

import numpy as np
import pytest
from support.disk import load
from support.full_disk import SIZE, FullDiskTests, SmallDisk, no_space

import memmapdict as md
from memmapdict.remote.cache import cache_at


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert not done.returncode, f"{command[0]} failed, and these tests need to mount a small disk: {done.stderr}"


@pytest.fixture(params=["tmpfs", "ext4"])
def disk(request, tmp_path):
    point, image = tmp_path / "disk", tmp_path / "image"
    point.mkdir()
    if request.param == "tmpfs":
        run("mount", "-t", "tmpfs", "-o", f"size={SIZE}", "tmpfs", point)
    else:
        run("mkfs.ext4", "-q", "-b", "4096", "-m", "0", "-O", "^has_journal", image, f"{SIZE >> 10}k")
        run("mount", "-o", "loop", image, point)
    yield SmallDisk(point)
    run("umount", "--lazy", point)
    image.unlink(missing_ok=True)


class TestSmallDisk(FullDiskTests):
    pass


def test_writing_to_a_sparse_store(disk):
    def work():
        store = md.create(disk.path / "store", {"x": "uint8[8192]"}, 200, sparse=True, backend="numpy")
        store[[0]] = 1
        disk.fill()
        store[[0]] = 2
        for index in (7, [9, 150], slice(20, None)):
            with no_space():
                store[index] = {"x": 3}
        store.flush()
        assert (store[[0]]["x"] == 2).all()

    assert disk.run(work) == 0


@pytest.mark.parametrize("hand_written", [False, True])
def test_writing_to_a_store_that_was_copied_with_holes(disk, hand_written):
    def work():
        path = disk.path / "store"
        md.create(path, {"x": "uint8[8192]"}, 100, backend="numpy").close()
        os.truncate(path / "x.npy", 4096)
        os.truncate(path / "x.npy", 4096 + 8192 * 100)
        if hand_written:
            os.unlink(path / "state")
            (path / "schema.yaml").write_text("fields:\n  x: uint8[8192]")
        disk.fill()
        load(path, "r+").flush()
        store = load(path, "r+")
        with no_space():
            store[50] = {"x": 1}
        disk.make_room()
        store[50] = {"x": 2}
        disk.fill()
        store["x"][...] = 3
        assert (load(path)["x"] == 3).all()

    assert disk.run(work) == 0


def test_a_cache_shrinks_to_what_its_disk_has(disk, web):
    data = np.random.default_rng(0).integers(1, 256, (12, 1 << 20), np.uint8)
    md.save(web.folder / "store", {"x": data}, backend="numpy")

    def work():
        store = md.open(f"{web.url}/store", backend="numpy", cache=disk.path / "cache", cache_size="1GB")
        assert np.array_equal(store[np.arange(12)]["x"], data)
        cache_at(disk.path / "cache").clear()
        disk.fill()
        with pytest.raises(OSError, match=r"No space.*cache="):
            store[[0]]
        disk.make_room()
        assert np.array_equal(store[[0]]["x"], data[:1])

    assert disk.run(work) == 0
