"""What Linux tells in `/proc` and `/sys`: the limits on this process, and what is mapped where."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from memmapdict.system.platforms.common import PAGE, MappedFile

if sys.platform == "win32":
    raise ImportError("this module is not for Windows")

#: The top three bits of a page's entry in the page map are: present, swapped, and of a file or shared.
_PRESENT_AND_PRIVATE = 0b100


def boot_name() -> bytes:
    """It changes when the machine restarts."""
    return _first_line("/proc/sys/kernel/random/boot_id")


def mount_table() -> dict[int, tuple[str, str]]:
    """The kind and the options of each mount, by its `st_dev`. It is empty where the system does not say."""
    found = {}
    for line in _lines("/proc/self/mountinfo"):
        mount, _, source = os.fsdecode(line).partition(" - ")
        major, minor = mount.split()[2].split(":")
        found[os.makedev(int(major), int(minor))] = source.split()[0], source.split()[-1]
    return found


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


def private_memory_left() -> float:
    """What `ulimit -d` still allows. A writable private mapping counts against that in full, written to or not."""
    limit = resource.getrlimit(resource.RLIMIT_DATA)[0]
    if limit == resource.RLIM_INFINITY:
        return math.inf
    pages = _first_line("/proc/self/statm").split()
    return limit - (int(pages[5]) * resource.getpagesize() if pages else 0)


@functools.cache
def most_mappings() -> int:
    """How many mappings this process may have."""
    return int(_first_line("/proc/sys/vm/max_map_count") or 65530)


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


def is_shared_memory(start: int, stop: int) -> bool:
    """Whether these addresses are known to lie in one mapping that forked children share."""
    found = _mapping_of(start, stop)
    return bool(found) and found[1].endswith(b"s")


def is_private(start: int, size: int) -> bool:
    """Whether these bytes are known to be this process's alone, so that no write to a file can change them.

    The list of all mappings says so too, and takes a millisecond to read.
    """
    first, count = start // PAGE, (start % PAGE + size + PAGE - 1) // PAGE
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as file:
            entries = np.frombuffer(os.pread(file.fileno(), 8 * count, 8 * first), np.uint64)
    except OSError:
        return False
    return len(entries) == count and bool((entries >> 61 == _PRESENT_AND_PRIVATE).all())


def _mapping_of(start: int, stop: int) -> list[bytes]:
    """The span, permissions, offset, device, inode and any name of the mapping that holds these addresses."""
    for line in _lines("/proc/self/maps"):
        columns = line.split(None, 5)
        low, high = columns[0].split(b"-")
        if int(low, 16) <= start and stop <= int(high, 16):
            return columns
    return []


def _lines(path: str) -> Iterator[bytes]:
    """One at a time, as a list of mappings can take megabytes. There are none if the file cannot be read."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        for line in file:
            yield line.removesuffix(b"\n")


def _first_line(path: str) -> bytes:
    return next(_lines(path), b"")
