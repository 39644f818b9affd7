"""The refusals of Windows that wine lacks, for what this process itself holds: to rename a folder in which a file is
open or mapped, and to remove a mapped file or cut it short. On Windows itself nothing is put in the way.
"""

import contextlib
import ctypes
import msvcrt
import os
from unittest import mock

from memmapdict import system
from memmapdict.system.memory_map import _Addresses
from memmapdict.system.paths import is_within
from memmapdict.system.platforms.windows import api, files

UNDER_WINE = hasattr(api.ntdll, "wine_get_version")


def path_of(handle):
    name = ctypes.create_unicode_buffer(api.LONGEST_PATH)
    api.kernel32.GetFinalPathNameByHandleW(handle, name, len(name), 0)
    return files.plain_path(name.value)


def mapped_files():
    return filter(None, map(system.file_at, _Addresses.live.copy()))


def mapped_paths():
    return [file.path for file in mapped_files()]


def open_files():
    for fd in range(3, 100):
        with contextlib.suppress(OSError):
            yield path_of(msvcrt.get_osfhandle(fd))


def is_busy(path):
    return os.path.isdir(path) and any(
        is_within(file, os.path.realpath(path)) for file in (*mapped_paths(), *open_files())
    )


def cuts_mapping(handle, size):
    path = path_of(handle)
    return bool(path) and size < os.path.getsize(path) and path in mapped_paths()


def fail(code):
    ctypes.set_last_error(code)
    return 0


@contextlib.contextmanager
def enforced():
    def move(source, target, flags, real=api.kernel32.MoveFileExW):
        return fail(api.ACCESS_DENIED) if is_busy(source) else real(source, target, flags)

    def set_size(handle, kind, end, length, real=api.kernel32.SetFileInformationByHandle):
        return fail(api.USER_MAPPED_FILE) if cuts_mapping(handle, end._obj.value) else real(handle, kind, end, length)

    def ftruncate(fd, size, real=os.ftruncate):
        if cuts_mapping(msvcrt.get_osfhandle(fd), size):
            raise ctypes.WinError(api.ACCESS_DENIED)
        real(fd, size)

    def unlink(path, real=os.unlink):
        if os.path.exists(path) and files.status(os.fspath(path)).st_ino in {file.inode for file in mapped_files()}:
            raise ctypes.WinError(api.ACCESS_DENIED)
        real(path)

    def renaming(real):
        def rename(source, target):
            if is_busy(source):
                raise ctypes.WinError(api.ACCESS_DENIED)
            real(source, target)

        return rename

    renames = {"rename": renaming(os.rename), "replace": renaming(os.replace)}
    with contextlib.ExitStack() as stack:
        if UNDER_WINE:
            stack.enter_context(
                mock.patch.multiple(api.kernel32, MoveFileExW=move, SetFileInformationByHandle=set_size)
            )
            stack.enter_context(mock.patch.multiple(os, ftruncate=ftruncate, unlink=unlink, **renames))
        yield
