"""A file system on a loop device whose power can be cut, and a writer that is cut off at a chosen step.

A cut shuts the file system down without a flush of its log, so it loses all that has not reached the device.
"""

import contextlib
import ctypes
import fcntl
import functools
import itertools
import os
import pickle
import struct
import subprocess
import traceback
import uuid
from pathlib import Path

import numpy as np

_SHUTDOWN, _NO_LOG_FLUSH = 0x8004587D, 2
_WRITE_AND_WAIT = 7
_BOOT_ID = "/proc/sys/kernel/random/boot_id"
_PAGE = 4096
#: The least that mkfs.xfs takes. The image is sparse.
_IMAGE_BYTES = 300 << 20
_MKFS = {"ext4": ["mkfs.ext4", "-q", "-b", "4096", "-E", "lazy_itable_init=0"], "xfs": ["mkfs.xfs", "-q"]}
#: A writer can be cut off before each of these calls, which is also after the one before.
_STEPS = "fsync", "fdatasync", "replace", "rename", "link", "unlink"
#: What the kernel has written of its own accord by the time of a cut, beyond what was synced. With "names" that is
#: its journal, which has names and sizes. With "pages" it is also some of the dirty pages, in no order.
WRITTEN_BACK = "nothing", "names", "pages"
FILE_SYSTEMS = tuple(_MKFS)

_libc = ctypes.CDLL(None, use_errno=True)
_libc.sync_file_range.argtypes = ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint
_fsync = os.fsync


@contextlib.contextmanager
def machine(folder):
    """A disk for each of FILE_SYSTEMS, in an empty folder, and a boot id that each of their cuts renews."""
    assert os.getppid() == 1, "Run this by .ci/platforms/power, which keeps its mounts from the rest of the machine."
    with contextlib.ExitStack() as mounts:
        _run("mount", "-t", "tmpfs", "tmpfs", folder)
        mounts.callback(_run, "umount", "--lazy", folder)
        (boot_id := folder / "boot_id").touch()
        _run("mount", "--bind", boot_id, _BOOT_ID)
        mounts.callback(_run, "umount", _BOOT_ID)
        yield [Disk(folder / kind, kind, boot_id) for kind in FILE_SYSTEMS]


class Disk:
    """A new file system, mounted at `root`."""

    def __init__(self, root, kind, boot_id):
        self.root, self._image, self._boot_id = root, root.with_suffix(".image"), boot_id
        root.mkdir()
        self._image.touch()
        os.truncate(self._image, _IMAGE_BYTES)
        _run(*_MKFS[kind], self._image)
        self._boot()

    def run(self, writer, step=None, written_back="nothing", seed=0):
        """Run a generator in a new process, cut the power before that step or else at its end, and boot again.

        Each `yield` is a step too. Returns all that was yielded, by the number of its step.
        """
        (self.root / "control").write_bytes(b"synced")
        _sync(self.root / "control")
        cut = functools.partial(self._cut, written_back, np.random.default_rng(seed))
        yielded = in_new_process(functools.partial(_write_until, writer, step, cut))
        _run("umount", self.root)
        self._boot()
        assert (self.root / "control").read_bytes() == b"synced", "a write that was never synced outlived the cut"
        return yielded

    def settle(self):
        """Put everything on the disk."""
        fd = os.open(self.root, os.O_RDONLY)
        assert _libc.syncfs(fd) == 0
        os.close(fd)

    def _boot(self):
        _run("mount", "-o", "loop", self._image, self.root)
        self._boot_id.write_text(f"{uuid.uuid4()}\n")

    def _cut(self, written_back, rng):
        if written_back == "pages":
            for path in sorted(path for path in self.root.rglob("*") if path.is_file()):
                _write_some_pages(path, rng)
        if written_back != "nothing":
            bystander = self.root / "bystander"
            bystander.write_bytes(b"Syncing a file that has changed size commits the journal up to here.")
            _sync(bystander)
        with open(self.root / "control", "r+b") as control:
            control.write(b"unsafe")
        fd = os.open(self.root, os.O_RDONLY)
        device = os.fstat(fd).st_dev
        backing = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/loop/backing_file")
        if not os.path.samefile(backing.read_text().strip(), self._image):
            raise RuntimeError(f"{self.root} is not on our own loop device")
        fcntl.ioctl(fd, _SHUTDOWN, struct.pack("I", _NO_LOG_FLUSH))


def in_new_process(work):
    """Call `work(end)` in a fork, which learns the boot id anew. `end(result)` returns that, and tidies nothing up."""
    reading, writing = os.pipe()
    if not (pid := os.fork()):

        def end(result=None, error=None):
            with open(writing, "wb") as pipe:
                pickle.dump((result, error), pipe)
            os._exit(0)

        try:
            end(work(end))
        except BaseException:
            end(error=traceback.format_exc())
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read()
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0
    result, error = pickle.loads(answer)
    if error:
        raise AssertionError(error)
    return result


def _write_until(writer, last, cut, end):
    steps, yielded = itertools.count(), {}

    def stop():
        cut()
        end(yielded)

    def counted(function, *args, **kwargs):
        if next(steps) == last:
            stop()
        return function(*args, **kwargs)

    for name in _STEPS:
        setattr(os, name, functools.partial(counted, getattr(os, name)))
    for value in writer:
        yielded[step := next(steps)] = value
        if step == last:
            break
    stop()


def _write_some_pages(path, rng):
    """None of a file, all of it, or about half."""
    share, fd = rng.choice([0, 0.5, 1]), os.open(path, os.O_RDONLY)
    for page in np.flatnonzero(rng.random(-(-os.fstat(fd).st_size // _PAGE)) < share).tolist():
        assert _libc.sync_file_range(fd, page * _PAGE, _PAGE, _WRITE_AND_WAIT) == 0
    os.close(fd)


def _sync(path):
    fd = os.open(path, os.O_RDONLY)
    _fsync(fd)
    os.close(fd)


def _run(*command):
    subprocess.run(command, check=True)
