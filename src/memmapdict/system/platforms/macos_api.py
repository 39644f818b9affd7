"""The numbers and structures of macOS, by the names in its headers. A test compiles them against those.

`fcntl` is variadic, which ctypes gets wrong on arm64, so its structures go as bytes through Python's own module.
"""

from __future__ import annotations

import ctypes
from ctypes import c_char, c_int, c_int16, c_int64, c_uint32, c_uint64

F_PREALLOCATE, F_RDADVISE, F_RDAHEAD, F_FULLFSYNC, F_OFD_SETLK, F_PUNCHHOLE = 42, 44, 45, 51, 90, 99
F_ALLOCATEALL, F_PEOFPOSMODE = 4, 3
F_UNLCK, F_WRLCK = 2, 3
MNT_LOCAL = 0x1000
MS_INVALIDATE, MS_SYNC = 0x2, 0x10
PROC_PIDREGIONPATHINFO = 8
RENAME_SWAP = 2
RUSAGE_INFO_V2 = 2
VM_INHERIT_SHARE = 0
#: In the kernel's source, and not in the headers.
PROC_PIDREGIONPATHINFO2 = 22


class Allocation(ctypes.Structure):
    C_NAME = "fstore_t"
    _fields_ = (
        ("fst_flags", c_uint32),
        ("fst_posmode", c_int),
        ("fst_offset", c_int64),
        ("fst_length", c_int64),
        ("fst_bytesalloc", c_int64),
    )


class Hole(ctypes.Structure):
    C_NAME = "fpunchhole_t"
    _fields_ = (("fp_flags", c_uint32), ("fp_offset", c_int64), ("fp_length", c_int64))


class Advice(ctypes.Structure):
    C_NAME = "struct radvisory"
    _fields_ = (("ra_offset", c_int64), ("ra_count", c_int))


class RangeLock(ctypes.Structure):
    C_NAME = "struct flock"
    _fields_ = (("l_start", c_int64), ("l_len", c_int64), ("l_pid", c_int), ("l_type", c_int16), ("l_whence", c_int16))


class Volume(ctypes.Structure):
    C_NAME = "struct statfs"
    _fields_ = (
        ("f_bsize", c_uint32),
        ("f_blocks", c_uint64),
        ("f_bfree", c_uint64),
        ("f_bavail", c_uint64),
        ("_counts", c_char * 32),
        ("f_flags", c_uint32),
        ("_names", c_char * 2100),
    )


class Usage(ctypes.Structure):
    C_NAME = "struct rusage_info_v2"
    _fields_ = (("_others", c_char * 144), ("ri_diskio_bytesread", c_uint64), ("ri_diskio_byteswritten", c_uint64))


class Region(ctypes.Structure):
    """A run of mapped addresses, and its file. The header spreads these fields over four nested structures."""

    C_NAME = "struct proc_regionwithpathinfo"
    _fields_ = (
        ("_protections", c_char * 8),
        ("pri_inheritance", c_uint32),
        ("_counts", c_char * 68),
        ("pri_address", c_uint64),
        ("pri_size", c_uint64),
        ("_device", c_char * 8),
        ("vst_ino", c_uint64),
        ("_status", c_char * 136),
        ("vip_path", c_char * 1024),
    )
