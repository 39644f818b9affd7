"""This host's cached pages of a store that hosts share: dropping them once another host has written, and only then.

A data set that nobody writes must stay cached however often it is opened. So the host's processes note in a local file
which version of each store its cache has. Where that note is lost, the pages are only dropped once more.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterator

from memmapdict import system
from memmapdict.disk import names
from memmapdict.errors import FormatError
from memmapdict.system import mounts

#: The notes are a sparse table of digests, in which a store's slot follows from its name.
_SLOTS, _DIGEST_BYTES = 1 << 20, 16


def files_written_in_place(directory: str) -> Iterator[str]:
    """The paths of a store's files that change without getting a new inode, but for `state`."""
    for folder, inner, found in os.walk(directory):
        is_replay = folder.startswith(f"{directory}/{names.REPLAY}")
        inner[:] = [name for name in inner if name == names.REPLAY or names.may_hold_leaves(name)]
        for name in found:
            if not name.startswith((".", "writer-")) if is_replay else name.endswith(".npy"):
                yield f"{folder}/{name}"


def renew(directory: str, store: bytes, version: bytes) -> None:
    """Drop the pages, unless they are of this `version`, which was read first. `store` names it and its mount."""
    with contextlib.suppress(OSError, FormatError), _notes() as notes:
        if notes.read(_DIGEST_BYTES, _place(store)) == _digest(store + version):
            return
    drop(directory)
    note(store, version)


def drop(directory: str) -> None:
    for path in files_written_in_place(directory):
        with contextlib.suppress(FileNotFoundError, PermissionError, FormatError):  # whoever needs the file says so
            mounts.renew(path)


def note(store: bytes, version: bytes) -> None:
    """Record that this host's pages are of this version."""
    with contextlib.suppress(OSError, FormatError), _notes() as notes:
        system.write(notes, _digest(store + version), _place(store))


def _notes() -> system.File:
    folder = system.private_folder(f"{tempfile.gettempdir()}/memmapdict-hosts")
    return system.File(f"{folder}/cached", os.O_RDWR | os.O_CREAT, follow_link=False)


def _place(store: bytes) -> int:
    return int.from_bytes(_digest(store)) % _SLOTS * _DIGEST_BYTES


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=_DIGEST_BYTES).digest()
