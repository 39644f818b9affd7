"""The disk fills: an `OSError` with the bytes needed and free, old rows intact, no SIGBUS and no litter.

Each test runs in a child, on a real small file system. Where mounting is not allowed, a limit on file size stands in;
that cannot make a hole fail, so a write to one must then succeed.
"""

import contextlib
import errno
import os
import resource
import shutil
import subprocess

import numpy as np
import pytest
from support.disk import FIELDS, finish, load, make, numbers_in, row, rows, start

import memmapdict as md

SIZE = 4 << 20


class SmallDisk:
    def __init__(self, path, real):
        self.path, self.real = path, real

    def run(self, work):
        def child():
            if not self.real:
                resource.setrlimit(resource.RLIMIT_FSIZE, (SIZE // 2, resource.RLIM_INFINITY))
            work()

        return finish(start(child))

    def fill(self):
        if not self.real:
            return resource.setrlimit(resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
        with open(self.path / "filler", "wb", buffering=0) as file:
            for size in (1 << 16, 1024, 1024):
                os.fsync(file.fileno())
                with contextlib.suppress(OSError):
                    while file.write(bytes(size)):
                        pass

    def make_room(self):
        if not self.real:
            return resource.setrlimit(resource.RLIMIT_FSIZE, (SIZE // 2, resource.RLIM_INFINITY))
        os.unlink(self.path / "filler")

    def hole_fails(self):
        return no_space() if self.real else contextlib.nullcontext()


def succeeds(*command):
    return bool(shutil.which(command[0])) and not subprocess.run(command, capture_output=True).returncode


@pytest.fixture(params=["tmpfs", "ext4", "size limit"])
def disk(request, tmp_path):
    point, image, mounted = tmp_path / "disk", tmp_path / "image", False
    point.mkdir()
    if request.param == "tmpfs":
        mounted = succeeds("mount", "-t", "tmpfs", "-o", f"size={SIZE}", "tmpfs", point)
    elif request.param == "ext4":
        made = succeeds("mkfs.ext4", "-q", "-b", "4096", "-m", "0", "-O", "^has_journal", image, f"{SIZE >> 10}k")
        mounted = made and succeeds("mount", "-o", "loop", image, point)
    yield SmallDisk(point, mounted)
    if mounted:
        subprocess.run(["umount", "--lazy", point], check=True)
    image.unlink(missing_ok=True)


@contextlib.contextmanager
def no_space():
    with pytest.raises(OSError, match=r"[\d,]+ bytes are needed and [\d,]+ are free") as caught:
        yield
    assert caught.value.errno in (errno.ENOSPC, errno.EFBIG)


def names(path):
    return {str(found.relative_to(path)) for found in path.rglob("*")} - {"filler"}


def test_making_a_store_that_does_not_fit(disk):
    def work():
        make(disk.path / "old", 5).close()
        (disk.path / "empty").mkdir()
        before = names(disk.path)
        for full in (False, True):
            if full:
                disk.fill()
            for name in ("new", "empty", "old"):
                with no_space():
                    md.create(disk.path / name, FIELDS, 10 if full else 10_000, overwrite=True, backend="numpy")
                for data in (np.ones(SIZE, np.int16), ["x" * (SIZE // 4)] * 5):
                    with no_space():
                        md.save(disk.path / name, {"x": data}, overwrite=True, backend="numpy")
                assert names(disk.path) == before
        assert numbers_in(load(disk.path / "old")) == list(range(5))

    assert disk.run(work) == 0


def test_a_batch_that_does_not_fit_gives_its_space_back(disk):
    def work():
        store = make(disk.path / "store", 5)
        sizes = lambda: {file: file.stat().st_size for file in (disk.path / "store").rglob("*.npy")}  # noqa: E731
        before = sizes()
        for batch in (rows(range(4000)), {**rows(range(5)), "text": ["x" * (SIZE // 4)] * 5}):
            with no_space():
                store.extend(batch)
            assert sizes() == before
        store.append(row(5))
        assert numbers_in(load(disk.path / "store")) == list(range(6))

    assert disk.run(work) == 0


@pytest.mark.parametrize("sparse", [False, True])
def test_appending_until_the_disk_is_full(disk, sparse):
    def work():
        store = make(disk.path / "store", sparse=sparse)
        with no_space():
            while True:
                store.extend(rows(range(len(store), len(store) + 50)))
        with no_space():
            while True:
                store.append(row(len(store)))
        length = len(store)
        store.close()
        assert length * 1200 > SIZE // 3
        assert numbers_in(load(disk.path / "store")) == list(range(length))
        assert len(np.load(disk.path / "store" / "id.npy")) == length
        md.verify(disk.path / "store")

    assert disk.run(work) == 0


def test_changes_on_a_full_disk(disk):
    def work():
        path = disk.path / "store"
        store = make(path, 4)
        store.append(row(4))
        before = names(disk.path)
        disk.fill()
        store.set_at_("id", 1, 0)
        with no_space():
            store[[1]] = {**rows([9]), "text": ["x" * 50_000]}
        with no_space():
            store["group", "new"] = np.ones((5, 9000))
        for change in (lambda: store.attrs.update(a="x" * 5000), store.seal) if disk.real else ():
            with no_space():
                change()
        store.flush()
        assert names(disk.path) == before
        assert numbers_in(load(path)) == list(range(5))
        disk.make_room()
        store.close()
        assert md.Schema.from_yaml(path / "schema.yaml").batch_size == (5,)

    assert disk.run(work) == 0


def test_writing_to_a_sparse_store(disk):
    def work():
        store = md.create(disk.path / "store", {"x": "uint8[8192]"}, 200, sparse=True, backend="numpy")
        store[[0]] = 1
        disk.fill()
        store[[0]] = 2
        for index in (7, [9, 150], slice(20, None)):
            with disk.hole_fails():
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
        with disk.hole_fails() if disk.real else contextlib.suppress(OSError):
            store[50] = {"x": 1}
        disk.make_room()
        store[50] = {"x": 2}
        disk.fill()
        store["x"][...] = 3
        assert (load(path)["x"] == 3).all()

    assert disk.run(work) == 0
