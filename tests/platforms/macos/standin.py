"""The calls of macOS, made of Linux's, with its known refusals: so that `platforms/macos.py` can be run here.

It shows that module's own logic. It is written from the same reading of macOS, so it cannot show that to be right.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import struct
import sys
from unittest import mock

import numpy  # noqa: F401 (it must not take this for macOS)

PAGE = 16384
REGION = 1 << 20
#: `(call, path)` for each call that orders writes or gives advice.
calls = []
real = ctypes.CDLL(None, use_errno=True)
real.mmap.restype = ctypes.c_ssize_t
real.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
real.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
real.msync.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
real.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]
real_fcntl, real_fsync = fcntl.fcntl, os.fsync
_FIXED = 0x10


def api():
    return sys.modules["memmapdict.system.platforms.macos_api"]


def refuse(number):
    ctypes.set_errno(number)
    return -1


def path_of(fd):
    return os.readlink(f"/proc/self/fd/{fd}")


def regions():
    with open("/proc/self/maps") as lines:
        for line in lines:
            span, rights, _, _, inode, *name = line.split(None, 5)
            path = name[0].rstrip("\n") if name and int(inode) else ""
            number = os.stat(path).st_ino if os.path.exists(path) else int(inode)
            yield *(int(end, 16) for end in span.split("-")), rights[3] == "s", number, path.removesuffix(" (deleted)")


def map_file(_, size, protection, flags, fd, offset):
    """Pages are of 16 KiB, and a private mapping is a snapshot."""
    if offset % PAGE:
        return refuse(errno.EINVAL)
    anonymous = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    room = real.mmap(None, size + PAGE, 0, anonymous, -1, 0)
    real.munmap(room, size + PAGE)
    start = room + -room % PAGE
    if not flags & mmap.MAP_PRIVATE:
        return real.mmap(start, size, protection, flags | _FIXED, fd, offset)
    real.mmap(start, size, protection, anonymous | _FIXED, -1, 0)
    ctypes.memmove(start, data := os.pread(fd, size, offset), len(data))
    return start


def msync(address, size, flags):
    if address % PAGE or not size:
        return refuse(errno.EINVAL)
    path = next(path for low, high, _, _, path in regions() if low <= address < high)
    calls.append(("invalidate" if flags & api().MS_INVALIDATE else "msync", path))
    return real.msync(address, size, 4)


def add(amount, address):
    ctypes.c_int32.from_address(address).value += amount


def statfs(path, pointer):
    found, volume = os.statvfs(path), pointer._obj
    volume.f_bsize, volume.f_bfree, volume.f_bavail = found.f_frsize, found.f_bfree, found.f_bavail
    volume.f_flags = api().MNT_LOCAL
    return 0


def proc_pidinfo(pid, question, address, pointer, size):
    """It gives the next region if none holds the address, and lists a large mapping in parts."""
    files_only, region = question == api().PROC_PIDREGIONPATHINFO2, pointer._obj
    for low, high, shared, inode, path in regions():
        if address < high and (path or not files_only):
            low += max(address - low, 0) // REGION * REGION
            region.pri_address, region.pri_size = low, min(high - low, REGION)
            region.pri_inheritance, region.vst_ino, region.vip_path = int(not shared), inode, os.fsencode(path)
            return size
    return 0


def proc_pid_rusage(pid, flavor, pointer):
    with open("/proc/self/io") as lines:
        pointer._obj.ri_diskio_bytesread = next(int(line.split()[1]) for line in lines if line.startswith("read_bytes"))
    return 0


def sysctlbyname(name, text, *_):
    text.value = {b"kern.bootsessionuuid": b"one boot"}[name]
    return 0


def control(fd, command, argument=0):
    darwin, fd = api(), fd if isinstance(fd, int) else fd.fileno()
    if command == darwin.F_PREALLOCATE:
        length = darwin.Allocation.from_buffer_copy(argument).fst_length
        assert not real.fallocate(fd, 1, os.fstat(fd).st_size, length)
    elif command == darwin.F_PUNCHHOLE:
        hole = darwin.Hole.from_buffer_copy(argument)
        if hole.fp_offset % 4096 or hole.fp_length % 4096:
            raise OSError(errno.EINVAL, "not whole blocks")
        assert not real.fallocate(fd, 3, hole.fp_offset, hole.fp_length)
    elif command == darwin.F_OFD_SETLK:
        lock = darwin.RangeLock.from_buffer_copy(argument)
        kind = {darwin.F_WRLCK: fcntl.F_WRLCK, darwin.F_UNLCK: fcntl.F_UNLCK}[lock.l_type]
        real_fcntl(fd, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, lock.l_whence, lock.l_start, lock.l_len, 0))
    elif command == darwin.F_RDADVISE:
        calls.append(("advise", path_of(fd)))
    elif command == darwin.F_FULLFSYNC:
        calls.append(("drive", path_of(fd)))
    elif command != darwin.F_RDAHEAD:
        return real_fcntl(fd, command, argument)
    return 0


def fsync(fd):
    calls.append(("fsync", path_of(fd)))
    real_fsync(fd)


class Library:
    """Only what macOS has, so that a call of Linux's alone fails."""

    def __init__(self):
        for name in ("munmap", "madvise", "pread"):
            setattr(self, name, real[name])
        self.mmap, self.msync, self.OSAtomicAdd32 = map_file, msync, add
        setattr(self, "statfs$INODE64", statfs)
        self.proc_pidinfo, self.proc_pid_rusage, self.sysctlbyname = proc_pidinfo, proc_pid_rusage, sysctlbyname
        self.renamex_np = lambda source, target, flags: real.renameat2(-100, source, -100, target, flags)
        self.malloc_zone_pressure_relief = lambda zone, goal: 0


class _Import:
    """While `memmapdict.system.platforms` is imported, and only then, this is macOS."""

    def find_spec(self, name, path, target=None):
        if name != "memmapdict.system.platforms":
            return None
        sys.meta_path.remove(self)
        spec = next(filter(None, (finder.find_spec(name, path) for finder in sys.meta_path)))
        run = spec.loader.exec_module

        def run_as_macos(module):
            with (
                mock.patch.object(sys, "platform", "darwin"),
                mock.patch.object(mmap, "PAGESIZE", PAGE),
                mock.patch.object(ctypes, "CDLL", lambda *_, **__: Library()),
            ):
                run(module)

        spec.loader.exec_module = run_as_macos
        return spec


fcntl.fcntl, os.fsync = control, fsync
sys.meta_path.insert(0, _Import())
