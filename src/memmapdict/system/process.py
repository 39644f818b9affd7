"""This process and its machine: forks, the limits on CPUs and memory, and what is mapped where."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import math
import os
import resource
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from memmapdict.system.libc import MACOS, libc


def after_fork(work: Callable[[], object]) -> None:
    """Have every forked child run `work` first. Those that were registered earlier run earlier."""
    os.register_at_fork(after_in_child=work)


def usable_cpus() -> int:
    """The CPUs that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu_quota(membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> float:
    """The CPUs' worth of time that this process's control groups allow: infinite where there is no limit."""
    try:
        lines = os.fsdecode(membership.read_bytes()).splitlines()
    except OSError:
        return math.inf
    quota = math.inf
    for line in lines:
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers:
            top, names = mount, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            top, names = mount / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        inner = Path(group.lstrip("/"))
        for folder in (inner, *inner.parents):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                allowed, period = map(int, b" ".join((top / folder / name).read_bytes() for name in names).split())
                if allowed > 0 and period > 0:
                    quota = min(quota, allowed / period)
    return quota


def memory_bytes() -> int:
    """The size of the machine's memory."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def private_memory_left() -> float:
    """What `ulimit -d` still allows. A writable private mapping counts against that in full, written to or not."""
    limit = resource.getrlimit(resource.RLIMIT_DATA)[0]
    if limit == resource.RLIM_INFINITY:
        return math.inf
    pages = _proc("/proc/self/statm").split()
    return limit - (int(pages[5]) * resource.getpagesize() if pages else 0)


def trim_memory() -> None:
    """Have glibc give the system back what has been freed. Other allocators need no telling."""
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(ctypes.c_size_t(0))


@functools.cache
def boot_id() -> bytes:
    """16 bytes that change when the machine restarts."""
    if MACOS:
        text, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
        libc.sysctlbyname(b"kern.bootsessionuuid", text, ctypes.byref(size), None, ctypes.c_size_t(0))
        name = text.value
    else:
        name = _proc("/proc/sys/kernel/random/boot_id")
    return hashlib.sha256(name).digest()[:16]


@functools.cache
def most_mappings() -> int:
    """How many mappings this process may have."""
    return int(_proc("/proc/sys/vm/max_map_count") or 65530)


def most_open_files() -> int:
    """How many files and sockets this process may have open."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 1 << 20 if limit == resource.RLIM_INFINITY else limit


class MappedFile(NamedTuple):
    """Plain memory has neither."""

    #: Its real path by now, unless that name was removed.
    path: str
    inode: int


def file_at(address: int) -> MappedFile | None:
    """The file that is mapped at an address, or None if that cannot be told."""
    if not (found := _mapping_of(address, address + 1)):
        return None
    _, _, _, _, inode, *name = found
    path = os.fsdecode(name[0].replace(b"\\012", b"\n")) if int(inode) and name else ""
    try:
        return MappedFile(path, os.stat(path).st_ino)  # on overlayfs the list has another number
    except OSError:
        return MappedFile("", int(inode))


def is_shared(start: int, stop: int) -> bool:
    """Whether these addresses are known to lie in one mapping that forked children share."""
    found = _mapping_of(start, stop)
    return bool(found) and found[1].endswith(b"s")


def _mapping_of(start: int, stop: int) -> list[bytes]:
    """The span, permissions, offset, device, inode and any name of the mapping that holds these addresses."""
    for line in _proc("/proc/self/maps").splitlines():
        columns = line.split(None, 5)
        low, high = columns[0].split(b"-")
        if int(low, 16) <= start and stop <= int(high, 16):
            return columns
    return []


def _proc(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read().strip()
    except OSError:
        return b""
