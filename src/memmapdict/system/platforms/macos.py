"""macOS. `linux.py`, `posix.py` and `procfs.py` say what each function must do."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import math
import os
import stat
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence

from memmapdict.system.platforms import macos_api as api
from memmapdict.system.platforms.common import PAGE, UNSUPPORTED, MappedFile
from memmapdict.system.platforms.posix import *  # noqa: F403
from memmapdict.system.platforms.posix import last_error, libc, map_file, unmap

if sys.platform == "win32":
    raise ImportError("this module is not for Windows")

#: One read or write of 2 GiB is refused, where Linux would do a part of it.
_MOST_BYTES = 1 << 30
#: That of APFS, whatever the size of a page. It punches only whole blocks.
_BLOCK = 4096

#: On x86-64 the plain name is kept for old programs, and fills another structure.
_statfs = getattr(libc, "statfs$INODE64", None) or libc.statfs

libc.pread.restype = ctypes.c_ssize_t
libc.pread.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int64]
libc.proc_pidinfo.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_uint64, ctypes.c_void_p, ctypes.c_int]
libc.malloc_zone_pressure_relief.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.OSAtomicAdd32.argtypes = [ctypes.c_int, ctypes.c_void_p]


def read(fd: int, size: int, offset: int) -> bytes:  # type: ignore[no-redef]
    return b"".join(os.pread(fd, count, at) for at, count in _pieces(offset, offset + size))


def read_some(fd: int, target: memoryview, offset: int) -> int:  # type: ignore[no-redef]
    """A Python that was built for macOS 10 has no `os.preadv`."""
    room = (ctypes.c_char * min(target.nbytes, _MOST_BYTES)).from_buffer(target)
    while (count := libc.pread(fd, room, len(room), offset)) < 0:
        if ctypes.get_errno() != errno.EINTR:
            raise last_error()
    return count


def write_some(fd: int, data: memoryview, offset: int) -> int:  # type: ignore[no-redef]
    return os.pwrite(fd, data[:_MOST_BYTES], offset)


def _pieces(start: int, stop: int) -> Iterator[tuple[int, int]]:
    return ((at, min(stop - at, _MOST_BYTES)) for at in range(start, stop, _MOST_BYTES))


def _volume(path: str) -> api.Volume:
    if _statfs(os.fsencode(path), ctypes.byref(found := api.Volume())):
        raise last_error(path)
    return found


def may_be_shared(path: str) -> bool:
    return not is_local(path)


def mount_table() -> dict[int, tuple[str, str]]:
    return {}


def is_local(path: str) -> bool:
    return bool(_volume(path).f_flags & api.MNT_LOCAL)


def free_bytes(path: str, with_reserve: bool) -> int:  # type: ignore[no-redef]
    """`statvfs` counts blocks in 32 bits, which wrap at 16 TiB."""
    found = _volume(path)
    return (found.f_bfree if with_reserve and os.geteuid() == 0 else found.f_bavail) * found.f_bsize


def exchange(path: str, other: str) -> bool:
    failed = libc.renamex_np(os.fsencode(other), os.fsencode(path), api.RENAME_SWAP)
    if failed and ctypes.get_errno() not in UNSUPPORTED:
        raise last_error(path)
    return not failed


def generation(fd: int) -> bytes:
    """APFS never uses an inode number twice."""
    return b""


def allocate(fd: int, start: int, stop: int) -> None:
    """`F_PREALLOCATE` only adds space at the end."""
    size = os.fstat(fd).st_size
    for hole in _holes(fd, start, min(stop, size)):
        _fill(fd, *hole)
    if stop > size:
        request = api.Allocation(api.F_ALLOCATEALL, api.F_PEOFPOSMODE, fst_length=stop - size)
        fcntl.fcntl(fd, api.F_PREALLOCATE, bytes(request))
        os.ftruncate(fd, stop)


def _holes(fd: int, start: int, stop: int) -> Iterator[tuple[int, int]]:
    while start < stop and (start := _seek(fd, start, os.SEEK_HOLE, stop)) < stop:
        end = _seek(fd, start, os.SEEK_DATA, stop)
        if end > start:
            yield start, end
        start = max(end, start + 1)


def _seek(fd: int, start: int, kind: int, stop: int) -> int:
    """The next hole or data, or else `stop`. A file system that cannot tell has no holes."""
    try:
        return min(os.lseek(fd, start, kind), stop)
    except OSError as error:
        if error.errno not in (errno.ENXIO, errno.ENOTTY, *UNSUPPORTED):
            raise
        return stop


def _fill(fd: int, start: int, stop: int) -> None:
    """Have a hole's pages written as they are, by adding 0 to a word of each.

    Writing zeros would lose rows: another process may be storing there, and its pages are a hole until written back.
    """
    if stop - start > (volume := os.fstatvfs(fd)).f_bavail * volume.f_frsize:  # `msync` would not say so
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    for at, size in _pieces(start - start % PAGE, stop):
        with _mapped(fd, at, size, writable=True) as address:
            for page in range(address, address + size, PAGE):
                libc.OSAtomicAdd32(0, page)
            _msync(address, size, api.MS_SYNC)


@contextlib.contextmanager
def _mapped(fd: int, start: int, size: int, writable: bool = False) -> Iterator[int]:
    address = map_file(fd, start, size, writable, False)
    try:
        yield address
    finally:
        unmap(address, size)


def _msync(address: int, size: int, flags: int) -> None:
    """It acts on the file's pages, whichever mapping or process they were changed through."""
    if libc.msync(address, size, flags):
        raise last_error()


def punch(fd: int, start: int, size: int) -> None:
    first, stop = start + -start % _BLOCK, min(start + size, os.fstat(fd).st_size) // _BLOCK * _BLOCK
    if first < stop:
        fcntl.fcntl(fd, api.F_PUNCHHOLE, bytes(api.Hole(fp_offset=first, fp_length=stop - first)))


def announce(fd: int, spans: Iterable[Sequence[int]]) -> None:
    with contextlib.suppress(OSError):  # not every file system takes advice
        fcntl.fcntl(fd, api.F_RDAHEAD, 0)
        for start, size in spans:
            for at, count in _pieces(start, start + size):
                fcntl.fcntl(fd, api.F_RDADVISE, bytes(api.Advice(at, count)))


def uncache(fd: int, start: int, size: int) -> None:
    end = os.fstat(fd).st_size
    first, stop = start - start % PAGE, min(start + size, end) if size else end
    if first < stop:
        with contextlib.suppress(OSError), _mapped(fd, first, stop - first) as address:
            _msync(address, stop - first, api.MS_SYNC | api.MS_INVALIDATE)


class _Syncs(threading.local):
    #: Inside `syncs_as_one`, a descriptor on each drive whose cache is still to be emptied.
    drives: dict[int, int] | None = None


_syncs = _Syncs()


def sync(path: str) -> None:
    """It takes three calls. `fsync` may miss what was stored through a mapping, and stops at the drive's cache."""
    with syncs_as_one() if _syncs.drives is None else contextlib.nullcontext():
        fd = os.open(path, os.O_RDONLY)
        try:
            found = os.fstat(fd)
            if stat.S_ISREG(found.st_mode) and found.st_size:
                with _if_supported(errno.ENODEV), _mapped(fd, 0, found.st_size) as address:
                    _msync(address, found.st_size, api.MS_SYNC)
            with _if_supported():
                os.fsync(fd)
            if (drives := _syncs.drives) is not None and found.st_dev not in drives:
                drives[found.st_dev] = os.dup(fd)
        finally:
            os.close(fd)


@contextlib.contextmanager
def syncs_as_one() -> Iterator[None]:
    """Emptying a drive's cache takes milliseconds, and serves every file that was synced before."""
    drives: dict[int, int] = {}
    outer = _syncs.drives
    try:
        _syncs.drives = drives
        yield
    finally:
        _syncs.drives = outer
        with contextlib.ExitStack() as closing:
            for fd in drives.values():
                closing.callback(os.close, fd)
            for fd in drives.values():
                with _if_supported(errno.ENOTTY):
                    fcntl.fcntl(fd, api.F_FULLFSYNC)


@contextlib.contextmanager
def _if_supported(*other_refusals: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (*UNSUPPORTED, *other_refusals):
            raise


def nameless_file() -> int:
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def lock_range(fd: int, start: int, count: int) -> None:
    with _if_supported():
        fcntl.fcntl(fd, api.F_OFD_SETLK, bytes(api.RangeLock(start, count, l_type=api.F_WRLCK)))


def unlock_range(fd: int, start: int, count: int) -> None:
    with _if_supported():
        fcntl.fcntl(fd, api.F_OFD_SETLK, bytes(api.RangeLock(start, count, l_type=api.F_UNLCK)))


def discard_pages(address: int, size: int) -> bool:
    return False


def claim_pages(address: int, size: int) -> bool:
    return False


def push_pages(address: int, size: int) -> None:
    """Nothing: `sync` maps the file itself."""


def blocks_read() -> int:
    """That of the whole process, in bytes. `ru_inblock` leaves out what is read into mapped pages."""
    libc.proc_pid_rusage(os.getpid(), api.RUSAGE_INFO_V2, ctypes.byref(usage := api.Usage()))
    return usage.ri_diskio_bytesread


def usable_cpus() -> int:
    return os.cpu_count() or 1


def trim_memory() -> None:
    libc.malloc_zone_pressure_relief(None, 0)


def boot_name() -> bytes:
    text, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
    libc.sysctlbyname(b"kern.bootsessionuuid", text, ctypes.byref(size), None, ctypes.c_size_t(0))
    return text.value


def cpu_quota() -> float:
    return math.inf


def private_memory_left() -> float:
    """None, so that no view is put on a private mapping. Here that is a snapshot, and would miss later writes."""
    return 0


def most_mappings() -> int:
    """There is no fixed limit, so Linux's usual one serves."""
    return 65530


def file_at(address: int) -> MappedFile | None:
    # The first kind of question skips memory that is no file's. The second visits every page of the region.
    region = _region_from(address, api.PROC_PIDREGIONPATHINFO2) or _region_from(address, api.PROC_PIDREGIONPATHINFO)
    if region is None:
        return None
    if region.pri_address > address:
        return MappedFile("", 0)
    path = os.fsdecode(region.vip_path)
    with contextlib.suppress(OSError):
        if os.stat(path).st_ino == region.vst_ino:
            return MappedFile(path, region.vst_ino)
    return MappedFile("", region.vst_ino)


def is_shared_memory(start: int, stop: int) -> bool:
    """A large mapping may be listed as several regions."""
    while region := _region_from(start, api.PROC_PIDREGIONPATHINFO):
        if region.pri_address > start or region.pri_inheritance != api.VM_INHERIT_SHARE:
            return False
        if (start := region.pri_address + region.pri_size) >= stop:
            return True
    return False


def is_private(start: int, size: int) -> bool:
    """`file_at` is quick enough."""
    return False


def _region_from(address: int, question: int) -> api.Region | None:
    """The region that holds an address, or else the next."""
    region, size = api.Region(), ctypes.sizeof(api.Region)
    return region if libc.proc_pidinfo(os.getpid(), question, address, ctypes.byref(region), size) == size else None
