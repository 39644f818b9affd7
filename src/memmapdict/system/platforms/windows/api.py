"""The Windows API by ctypes: its functions, its structures and its errors."""

from __future__ import annotations

import ctypes
import errno
import sys
from ctypes import c_int, c_size_t, c_uint32, c_uint64, c_void_p, c_wchar_p
from typing import Any

if sys.platform != "win32":
    raise ImportError("this module is for Windows")

ACCESS_DENIED, SHARING_VIOLATION, LOCK_VIOLATION, END_OF_FILE = 5, 32, 33, 38
FILE_INVALID, USER_MAPPED_FILE = 1006, 1224
#: Python gives EINVAL for the codes that it does not know, which would pass for "not supported". The rest get EIO.
_ERRNO = {
    1: errno.ENOTSUP,
    39: errno.ENOSPC,
    50: errno.ENOTSUP,
    87: errno.EINVAL,
    123: errno.ENOENT,  # a name that no file can have
    223: errno.EFBIG,
    1295: errno.EDQUOT,
    1455: errno.ENOMEM,
    1921: errno.ELOOP,
    USER_MAPPED_FILE: errno.EACCES,
}

kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
ntdll = ctypes.WinDLL("ntdll")


class Overlapped(ctypes.Structure):
    """The place in a file that a call is about."""

    _fields_ = (("status", c_size_t), ("count", c_size_t), ("offset", c_uint64), ("event", c_void_p))


class Region(ctypes.Structure):
    """`MEMORY_BASIC_INFORMATION`, on a 64-bit system."""

    _fields_ = (
        ("start", c_size_t),
        ("allocation", c_size_t),
        ("first_protection", c_uint32),
        ("size", c_size_t),
        ("state", c_uint32),
        ("protection", c_uint32),
        ("kind", c_uint32),
    )


def _declare(name: str, result: Any, *arguments: Any) -> None:
    function = getattr(kernel32, name)
    function.restype, function.argtypes = result, arguments


_Handle = ctypes.c_ssize_t
_declare("CloseHandle", c_int, _Handle)
_declare("CreateFileMappingW", _Handle, _Handle, c_void_p, c_uint32, c_uint32, c_uint32, c_wchar_p)
_declare("CreateFileW", _Handle, c_wchar_p, c_uint32, c_uint32, c_void_p, c_uint32, c_uint32, _Handle)
_declare("DeviceIoControl", c_int, _Handle, c_uint32, c_void_p, c_uint32, c_void_p, c_uint32, c_void_p, c_void_p)
_declare("FlushFileBuffers", c_int, _Handle)
_declare("FlushViewOfFile", c_int, c_void_p, c_size_t)
_declare("GetDriveTypeW", c_uint32, c_wchar_p)
_declare("GetFileInformationByHandleEx", c_int, _Handle, c_int, c_void_p, c_uint32)
_declare("GetFinalPathNameByHandleW", c_uint32, _Handle, c_wchar_p, c_uint32, c_uint32)
_declare("GetVolumePathNameW", c_int, c_wchar_p, c_wchar_p, c_uint32)
_declare("GlobalMemoryStatusEx", c_int, c_void_p)
_declare("K32GetMappedFileNameW", c_uint32, _Handle, c_void_p, c_wchar_p, c_uint32)
_declare("K32GetProcessMemoryInfo", c_int, _Handle, c_void_p, c_uint32)
_declare("LockFileEx", c_int, _Handle, c_uint32, c_uint32, c_uint32, c_uint32, c_void_p)
_declare("MapViewOfFile", c_void_p, _Handle, c_uint32, c_uint32, c_uint32, c_size_t)
_declare("MoveFileExW", c_int, c_wchar_p, c_wchar_p, c_uint32)
_declare("PrefetchVirtualMemory", c_int, _Handle, c_size_t, c_void_p, c_uint32)
_declare("ReadFile", c_int, _Handle, c_void_p, c_uint32, c_void_p, c_void_p)
_declare("SetFileInformationByHandle", c_int, _Handle, c_int, c_void_p, c_uint32)
_declare("SetFileTime", c_int, _Handle, c_void_p, c_void_p, c_void_p)
_declare("UnlockFileEx", c_int, _Handle, c_uint32, c_uint32, c_uint32, c_void_p)
_declare("UnmapViewOfFile", c_int, c_void_p)
_declare("VirtualQuery", c_size_t, c_void_p, c_void_p, c_size_t)
_declare("VirtualUnlock", c_int, c_void_p, c_size_t)
_declare("WriteFile", c_int, _Handle, c_void_p, c_uint32, c_void_p, c_void_p)

THIS_PROCESS = NO_HANDLE = -1
LONGEST_PATH = 1 << 15


def at(offset: int) -> Any:
    return ctypes.byref(Overlapped(offset=offset))


def last_error(path: str | None = None) -> OSError:
    code = ctypes.get_last_error()
    error = ctypes.WinError(code)
    number = _ERRNO.get(code, errno.EIO if error.errno == errno.EINVAL else error.errno)
    return OSError(number, error.strerror, *filter(None, [path]))
