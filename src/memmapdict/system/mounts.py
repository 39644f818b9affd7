"""Mounts that other hosts may have too: telling them from local disks, whose locks they share, and their caches."""

from __future__ import annotations

import contextlib
import hashlib
import os
import platform
from pathlib import Path

from memmapdict import system
from memmapdict.system.platforms import current

#: The kinds of mount whose `flock` reaches other hosts; and the options that keep it from doing so.
_SHARING_LOCKS = {"nfs", "nfs4", "cifs", "smb3", "ceph", "lustre"}
_LOCAL_LOCKS = {"nolock", "local_lock=all", "local_lock=flock", "nobrl", "localflock", "noflock"}


def is_shared(directory: str) -> bool:
    """Whether another host may have this directory too."""
    with contextlib.suppress(OSError):  # whoever opens it next says why
        return current.may_be_shared(directory)
    return False


def shares_locks(device: int) -> bool:
    """Whether a lock on the mount with this `st_dev` is known to keep out other hosts."""
    kind, options = current.mount_table().get(device, ("", ""))
    return kind in _SHARING_LOCKS and _LOCAL_LOCKS.isdisjoint(options.split(","))


def is_gone(device: int) -> bool:
    """Whether it is known that no mount has this `st_dev` now."""
    return bool(mounts := current.mount_table()) and device not in mounts


def host_name() -> str:
    return platform.node()


def machine_id() -> str:
    """What tells this machine from others, and outlasts a restart."""
    secret = b""
    with contextlib.suppress(OSError):
        secret = Path("/etc/machine-id").read_bytes()
    return hashlib.sha256(os.fsencode(host_name()) + b"\0memmapdict\0" + secret).hexdigest()[:32]


def renew_names(folder: str) -> None:
    """Make the names in a folder those that the server has. An NFS client asks about a folder when it is opened."""
    with contextlib.suppress(OSError):
        os.scandir(folder).close()


def renew(path: str) -> None:
    """Make this host's pages of a file, in any process, those that the server has. Unwritten ones are sent first.

    Opening it is not enough while this host has it open for writing, and advice leaves the pages that are mapped. But
    Linux's NFS client drops them all when the file is locked.
    """
    with system.File(path) as file:
        with contextlib.suppress(OSError):  # a mount with no locks
            current.lock_file(file.fd, shared=True, wait=False)
            current.unlock_file(file.fd)
        system.uncache(file, 0, 0)
