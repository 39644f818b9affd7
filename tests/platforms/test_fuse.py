"""On a real FUSE mount, where a removed file that is still open stays in its folder under a hidden name.

Also a mount without locks, for which the kernel is told to refuse `flock`, to Python and to the C kernels alike.
"""

import ctypes
import errno
import itertools
import os
import platform
import struct
import subprocess
import time

import pytest
from platforms import scenarios
from platforms.scenarios import NEW, OLD, X, is_new, save, values
from support.disk import finish, start, stopped_at

import memmapdict as md
from memmapdict.system import removal


@pytest.fixture
def mount(tmp_path):
    """A folder on bindfs, and the folder on the disk that it shows."""
    folder, disk = tmp_path / "fuse", tmp_path / "disk"
    folder.mkdir()
    disk.mkdir()
    with subprocess.Popen(["bindfs", "-f", disk, folder]) as daemon:
        try:
            while not os.path.ismount(folder):
                assert daemon.poll() is None
                time.sleep(0.005)
            yield folder, disk
        finally:
            subprocess.run(["umount", "--lazy", folder], check=False)
            daemon.kill()


def test_this_mount_does_keep_an_open_file(mount):
    folder, disk = mount
    with open(folder / "file", "w"):
        os.unlink(folder / "file")
        assert [name[:12] for name in os.listdir(disk)] == [".fuse_hidden"]
    scenarios.assert_only(disk, [])


@pytest.mark.parametrize("scenario", scenarios.ALL + scenarios.WITH_TORCH)
def test_under_readers(mount, scenario):
    scenarios.run(scenario, mount[0], disk=mount[1])


def test_a_temporary_folder_goes_while_its_store_is_mapped(mount):
    with removal.temporary_folder(".", parent=str(mount[0])) as folder:
        held = md.save(f"{folder}/store", NEW, backend="numpy")["x"]
    assert not os.path.exists(folder) and held.tolist() == NEW["x"].tolist()
    del held
    scenarios.assert_only(mount[1], [])


def test_an_overwrite_under_a_reader_may_be_killed_at_any_step(mount):
    def scenario(folder, hold):
        nonlocal stopped
        save(folder / "store", {"g": {"y": X}}, overwrite=True, sync=False)
        hold(folder / "store")
        stopped = stopped_at(step, lambda: save(folder / "store", NEW, overwrite=True, sync=False))
        if not (folder / "store").exists():  # bindfs has no exchange, so there are two renames
            md.repair(folder / "store")
        assert values(folder / "store") == {("g", "y"): X.tolist()} or is_new(folder / "store")
        save(folder / "store", NEW, overwrite=True, sync=False)
        return {"store"}

    stopped = True
    for step in itertools.takewhile(lambda step: stopped, itertools.count()):  # noqa: B007
        scenarios.run(scenario, mount[0], disk=mount[1])
    assert step > 15


def refuse_flock(number):
    """A seccomp filter for this process: load the call's number; if it is flock's, give the error; else allow it."""
    flock = {"x86_64": 73, "aarch64": 32}[platform.machine()]
    steps = [(0x20, 0, 0, 0), (0x15, 0, 1, flock), (6, 0, 0, 0x50000 | number), (6, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    libc, word = ctypes.CDLL(None), ctypes.c_ulong
    assert not libc.prctl(38, word(1), word(0), word(0), word(0))  # PR_SET_NO_NEW_PRIVS
    assert not libc.prctl(22, word(2), struct.pack("HP", len(steps), ctypes.addressof(code)))  # PR_SET_SECCOMP


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK], ids=errno.errorcode.get)
def test_without_locks_every_writer_says_so_and_leaves_nothing(mount, number):
    folder, disk = mount
    save(folder / "store", {"x": X})
    (folder / "empty").mkdir()
    md.ReplayBuffer(folder / "ring", 4, {"x": "int64"}, backend="numpy").close()

    def child():
        store = md.open(folder / "store", "r+", backend="numpy")
        ring = md.ReplayBuffer(folder / "ring", backend="numpy")
        for _ in range(2):  # from the second on, the C kernels take the lock
            store.append({"x": 6})
            ring.add({"x": 6})
        refuse_flock(number)
        for name, write in [
            ("store", lambda: store.append({"x": 7})),
            ("store", store.flush),
            ("store", lambda: store.map(lambda batch: {"y": batch["x"]}, progress=False)),
            ("store", lambda: store.rename_key_("x", "y")),
            ("store", lambda: save(folder / "store", OLD, overwrite=True)),
            ("store", lambda: md.repair(folder / "store")),
            ("ring", lambda: ring.add({"x": 7})),
            ("new", lambda: save(folder / "new", OLD)),
            ("new", lambda: md.build(folder / "new", [{"x": 1}], backend="numpy", progress=False)),
            ("new", lambda: md.ReplayBuffer(folder / "new", 4, backend="numpy")),
            ("empty", lambda: save(folder / "empty", OLD)),
        ]:
            with pytest.raises(OSError, match="this mount has no file locks") as caught:
                write()
            assert caught.value.errno == number and caught.value.filename.startswith(str(folder / name))
        assert values(folder / "store") == {"x": [*X, 6, 6]} and ring.sample(2)["x"].tolist() == [6, 6]

    assert finish(start(child)) == 0
    (folder / "empty").joinpath("mine").touch()
    scenarios.assert_only(disk, ["store", "ring", "empty"])
    assert os.listdir(disk / "empty") == ["mine"]
