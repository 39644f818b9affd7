"""Files on Windows. A descriptor is the C runtime's, around a handle that lets others rename or remove the file."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import gc
import msvcrt
import os
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from memmapdict.system.platforms.windows import api, locks
from memmapdict.system.platforms.windows.api import kernel32

if sys.platform != "win32":
    raise ImportError("this module is for Windows")

_READ, _WRITE, _DELETE, _READ_ATTRIBUTES, _WRITE_ATTRIBUTES = 0x80000000, 0x40000000, 0x10000, 0x80, 0x100
_SHARE_ALL = 7
_CREATE_NEW, _OPEN_EXISTING, _OPEN_ALWAYS = 1, 3, 4
_NOT_ITS_TARGET, _FOLDERS_TOO, _DELETE_ON_CLOSE = 0x00200000, 0x02000000, 0x04000000
_REPLACE, _WRITE_THROUGH = 1, 8
_STANDARD_INFO, _END_OF_FILE_INFO, _ATTRIBUTE_TAG_INFO = 1, 6, 9
#: In the tag of a reparse point, it marks a symbolic link or a junction. Other kinds are files: OneDrive's, say.
_NAMES_ANOTHER = 0x20000000
_SET_SPARSE = 0x900C4
_DELETE_PENDING = ctypes.c_int32(0xC0000056).value
_REMOTE_DRIVE = 4
#: Windows counts time in steps of 100 ns from 1601.
_STEPS_BEFORE_1970 = 116_444_736 * 10**9
#: For one call. Large writes to a share fail for want of buffers.
_MOST_BYTES = 1 << 24
#: How long to wait for a file that another program has open for a moment: a reader, an indexer, a virus scanner.
_PATIENCE_SECONDS = 2.0


def open_file(path: str, flags: int, follow_link: bool) -> int:
    access = {os.O_RDONLY: _READ, os.O_WRONLY: _WRITE, os.O_RDWR: _READ | _WRITE}[flags & (os.O_WRONLY | os.O_RDWR)]
    making = _OPEN_EXISTING if not flags & os.O_CREAT else _CREATE_NEW if flags & os.O_EXCL else _OPEN_ALWAYS
    with contextlib.ExitStack() as failure:
        fd = _open(path, access | _READ_ATTRIBUTES, making, 0 if follow_link else _NOT_ITS_TARGET)
        failure.callback(os.close, fd)
        attributes, tag = _attributes(fd)
        if attributes & stat.FILE_ATTRIBUTE_REPARSE_POINT and not follow_link:
            if tag & _NAMES_ANOTHER:
                raise OSError(errno.ELOOP, "it is a link", path)
            return open_file(path, flags, follow_link=True)
        if attributes & stat.FILE_ATTRIBUTE_DIRECTORY and access & _WRITE:
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        if flags & os.O_TRUNC:
            os.ftruncate(fd, 0)
        failure.pop_all()
    locks.forget_lock(fd)
    return fd


def _open(path: str, access: int, making: int, options: int) -> int:
    if "\0" in path:
        raise ValueError("embedded null character")
    for _ in _tries():
        handle = kernel32.CreateFileW(path, access, _SHARE_ALL, None, making, options | _FOLDERS_TOO, 0)
        if handle != api.NO_HANDLE:
            try:
                return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)
            except OSError:
                kernel32.CloseHandle(handle)
                raise
        code, status = ctypes.get_last_error(), api.ntdll.RtlGetLastNtStatus()
        error = api.last_error(path)
        if code == api.ACCESS_DENIED and status == _DELETE_PENDING:  # its name stays until its last handle is closed
            error = FileNotFoundError(errno.ENOENT, "it is being removed", path)
        elif code != api.SHARING_VIOLATION:
            break
    raise error


@contextlib.contextmanager
def _opened(path: str, access: int, options: int = 0) -> Iterator[int]:
    fd = _open(path, access, _OPEN_EXISTING, options)
    try:
        yield fd
    finally:
        os.close(fd)


def _tries() -> Iterator[None]:
    deadline, pause = time.monotonic() + _PATIENCE_SECONDS, 0.001
    yield
    while time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, 0.02)
        yield


def _attributes(fd: int) -> tuple[int, int]:
    """And the tag of a reparse point. Both stay 0 for what has none, such as a device."""
    found = (ctypes.c_uint32 * 2)()
    kernel32.GetFileInformationByHandleEx(msvcrt.get_osfhandle(fd), _ATTRIBUTE_TAG_INFO, found, ctypes.sizeof(found))
    return found[0], found[1]


def status(path: str) -> os.stat_result:
    """Where `os.stat` is refused the file, it reads the folder, and gives 0 for the file's number."""
    with _opened(path, _READ_ATTRIBUTES) as fd:
        return os.fstat(fd)


def real_path(path: str) -> str:
    """With a drive's letter, also for a path that starts with the name of a device."""
    name = ctypes.create_unicode_buffer(api.LONGEST_PATH)
    with _opened(path, _READ_ATTRIBUTES) as fd:
        if not kernel32.GetFinalPathNameByHandleW(msvcrt.get_osfhandle(fd), name, len(name), 0):
            raise api.last_error(path)
    return plain_path(name.value)


def plain_path(path: str) -> str:
    """Without the prefix for long paths, behind which a forward slash is no separator."""
    if path.upper().startswith("\\\\?\\UNC\\"):
        return "\\" + path[7:]
    return path[4:] if path.startswith("\\\\?\\") and path[5:6] == ":" else path


def touch(path: str) -> None:
    now = ctypes.byref(ctypes.c_int64(time.time_ns() // 100 + _STEPS_BEFORE_1970))
    with _opened(path, _WRITE_ATTRIBUTES) as fd:
        if not kernel32.SetFileTime(msvcrt.get_osfhandle(fd), None, now, now):
            raise api.last_error(path)


def remove_when_closed(path: str) -> None:
    with _opened(path, _DELETE, _DELETE_ON_CLOSE | _NOT_ITS_TARGET):
        pass


def read(fd: int, size: int, offset: int) -> bytes:
    target, done = memoryview(bytearray(size)), 0
    while done < size and (count := read_some(fd, target[done:], offset + done)):
        done += count
    return bytes(target[:done])


def read_some(fd: int, target: memoryview, offset: int) -> int:
    done, size = ctypes.c_uint32(), min(target.nbytes, _MOST_BYTES)
    succeeded = kernel32.ReadFile(msvcrt.get_osfhandle(fd), _address(target), size, ctypes.byref(done), api.at(offset))
    if not succeeded and ctypes.get_last_error() != api.END_OF_FILE:
        raise api.last_error()
    return done.value


def write_some(fd: int, data: memoryview, offset: int) -> int:
    done, size = ctypes.c_uint32(), min(data.nbytes, _MOST_BYTES)
    if not kernel32.WriteFile(msvcrt.get_osfhandle(fd), _address(data), size, ctypes.byref(done), api.at(offset)):
        raise api.last_error()
    return done.value


def _address(data: memoryview) -> int:
    """ctypes takes no read-only buffer."""
    return np.frombuffer(data, np.uint8).__array_interface__["data"][0]


def allocate(fd: int, start: int, stop: int) -> None:
    """A file that is not marked as sparse has space for its whole length. Holes in one that is are left as they are."""
    if stop > os.fstat(fd).st_size and not _set_size(fd, stop):
        raise api.last_error()


def lengthen(fd: int, size: int) -> None:
    """`os.ftruncate` would write the zeros. Where the mark is refused, as on FAT, they take space."""
    returned = ctypes.byref(ctypes.c_uint32())
    kernel32.DeviceIoControl(msvcrt.get_osfhandle(fd), _SET_SPARSE, None, 0, None, 0, returned, None)
    if not _set_size(fd, size):
        raise api.last_error()


def trim(fd: int, size: int) -> None:
    if not _set_size(fd, size) and ctypes.get_last_error() != api.USER_MAPPED_FILE:
        raise api.last_error()


def _set_size(fd: int, size: int) -> bool:
    end = ctypes.byref(ctypes.c_int64(size))
    return bool(kernel32.SetFileInformationByHandle(msvcrt.get_osfhandle(fd), _END_OF_FILE_INFO, end, 8))


def used_bytes(fd: int, found: os.stat_result) -> int:
    if not found.st_file_attributes & stat.FILE_ATTRIBUTE_SPARSE_FILE:
        return found.st_size
    sizes = (ctypes.c_int64 * 3)()
    if not kernel32.GetFileInformationByHandleEx(msvcrt.get_osfhandle(fd), _STANDARD_INFO, sizes, ctypes.sizeof(sizes)):
        raise api.last_error()
    return sizes[0]


def punch(fd: int, start: int, size: int) -> None:
    """NTFS frees no less than 64 KiB, and nothing that is mapped."""
    raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))


def announce(fd: int, spans: Iterable[Sequence[int]]) -> None:
    pass


def uncache(fd: int, start: int, size: int) -> None:
    pass


syncs_as_one = contextlib.nullcontext


def sync(path: str) -> None:
    """It takes the right to write. What lacks that holds no write of ours, and not every system syncs a folder."""
    try:
        fd = _open(path, _WRITE, _OPEN_EXISTING, 0)
    except PermissionError:
        if os.path.isdir(path) or ctypes.get_last_error() != api.SHARING_VIOLATION:
            return
        raise
    try:
        if not kernel32.FlushFileBuffers(msvcrt.get_osfhandle(fd)):
            error = api.last_error(path)
            if not (error.errno in (errno.ENOTSUP, errno.EINVAL, errno.EACCES) and os.path.isdir(path)):
                raise error
    finally:
        os.close(fd)


def rename(source: str, target: str) -> None:
    """A folder takes the place of an empty one in two steps."""
    was_empty = os.path.isdir(source) and os.path.isdir(target) and not os.path.islink(target)
    if was_empty:
        os.rmdir(target)
    for turn, _ in enumerate(_tries()):
        if turn == 1:
            gc.collect()  # what holds it may be a store of ours that nothing refers to
        if kernel32.MoveFileExW(source, target, _REPLACE | _WRITE_THROUGH):
            return
        code, error = ctypes.get_last_error(), api.last_error(source)
        if code not in (api.ACCESS_DENIED, api.SHARING_VIOLATION, api.USER_MAPPED_FILE):
            break
    else:
        place = target if os.path.lexists(target) else source
        problem = (
            "it is in use, or read-only. Windows cannot move or replace what is open: close every store, tensor and "
            "array on it, in all processes, or write to another path"
        )
        error = PermissionError(errno.EACCES, problem, place)
    if was_empty:
        os.mkdir(target)
    raise error


def exchange(path: str, other: str) -> bool:
    return False


def generation(fd: int) -> bytes:
    """NTFS has that count in the file's number."""
    return b""


def nameless_file() -> int:
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def user_id() -> int:
    """What `stat` gives as the owner of any file."""
    return 0


def set_owner(path: str, user: int, group: int) -> None:
    """A new file gets the access list of its folder."""


def free_bytes(path: str, with_reserve: bool) -> int:
    return shutil.disk_usage(path).free


def may_be_shared(path: str) -> bool:
    return not is_local(path)


def mount_table() -> dict[int, tuple[str, str]]:
    return {}


def is_local(path: str) -> bool:
    root = ctypes.create_unicode_buffer(api.LONGEST_PATH)
    if not kernel32.GetVolumePathNameW(path, root, len(root)):
        raise api.last_error(path)
    return kernel32.GetDriveTypeW(root) != _REMOTE_DRIVE
