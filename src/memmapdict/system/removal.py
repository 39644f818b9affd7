"""Removing files and folders that someone may still have open or mapped.

On a local disk such a file just loses its name. NFS and FUSE give it a hidden one in the same folder until it is
closed, and on Windows this module does so. Such a *remnant* would keep its folder from being removed, so it is moved
out, to a folder that stays. There it goes by itself once it is closed.
"""

from __future__ import annotations

import atexit
import contextlib
import errno
import os
import re
import stat
import tempfile
import zlib
from collections.abc import Iterator

from memmapdict import system
from memmapdict.system.files import remove_when_closed

_OURS = ".removed-"
_REMNANT = re.compile(rf"(\.nfs|\.fuse_hidden|{re.escape(_OURS)})[0-9a-f]{{8,}}")
#: Windows may refuse to delete a file that is in use, or keep its name taken. It does let the file be renamed.
SETS_ASIDE = os.name == "nt"
#: The folders in which this process has set files aside, and those of them where some could not be removed yet.
_used: set[str] = set()
_waiting: set[str] = set()


def remove(path: str, top: str | None = None) -> bool:
    """Remove a file, or a folder with all that is in it. A link is not followed, and what is missing is no fault.

    Remnants are put beside `top`, a folder above `path`, or else beside `path`. False if a folder has had to stay,
    as it must for a remnant that NFS made earlier: the system lets no one move that.
    """
    if _waiting:
        _sweep(_waiting)
    try:
        found = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return True
    # NFS does not let us find out by trying which files are open, so there each one is moved out first.
    moves_first = bool(top or _is_folder(found)) and not system.filesystem(os.path.dirname(path)).is_local()
    return _remove(path, top or path, moves_first)


def remove_file(path: str, top: str | None = None) -> None:
    """As `remove`, for a name that we gave to a file. A folder that has the name is someone else's, and stays."""
    if os.path.islink(path) or not os.path.isdir(path):
        remove(path, top)


def remove_if_empty(folder: str, top: str | None = None) -> bool:
    """Remove a folder that holds nothing but remnants, which are put beside `top`. Returns whether it is gone."""
    with contextlib.suppress(FileNotFoundError):
        try:
            os.rmdir(folder)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            for name in filter(is_remnant, os.listdir(folder)):
                _move_out_and_unlink(f"{folder}/{name}", top or folder)
            with contextlib.suppress(OSError):
                os.rmdir(folder)
            return not os.path.lexists(folder)
    return True


def is_remnant(name: str) -> bool:
    """Whether a name in a folder is that of a file that has been removed, and is still open somewhere."""
    return bool(_REMNANT.fullmatch(name))


def entries(folder: str) -> list[str]:
    """The names in a folder, but for remnants."""
    return [name for name in os.listdir(folder) if not is_remnant(name)]


@contextlib.contextmanager
def temporary_folder(prefix: str, suffix: str = "", parent: str | None = None) -> Iterator[str]:
    """A new private folder, which is removed after the block even if its files are still in use."""
    folder = tempfile.mkdtemp(suffix, prefix, parent)
    try:
        yield folder
    finally:
        remove(folder)


def _remove(path: str, top: str, moves_first: bool) -> bool:
    with contextlib.suppress(FileNotFoundError):
        if _is_folder(os.lstat(path)):
            for name in os.listdir(path):
                _remove(f"{path}/{name}", top, moves_first)
            return remove_if_empty(path, top)
        if moves_first:
            _move_out_and_unlink(path, top)
        else:
            _unlink(path, top)
    return True


def _is_folder(found: os.stat_result) -> bool:
    return stat.S_ISDIR(found.st_mode) and getattr(found, "st_reparse_tag", 0) != 0xA0000003  # a junction is a link


def _move_out_and_unlink(path: str, top: str) -> None:
    """The name on the way depends on `top` alone, so the next removal clears what a kill leaves there."""
    parent, name = os.path.split(top)
    outside = f"{parent}/{_OURS}{zlib.crc32(os.fsencode(name)):08x}"
    with contextlib.suppress(OSError):  # the folder above is not ours to write, or is on another disk
        if _keep_private(path, top):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(outside)  # if it were a hard link to this file, the rename would do nothing
            os.replace(path, outside)
            path = outside
    with contextlib.suppress(FileNotFoundError):
        _unlink(path, top)


def _keep_private(path: str, top: str) -> bool:
    """Make sure that whoever its folders keep out cannot read the file outside them. False if that cannot be done."""
    found, folder, mode = os.lstat(path), path, 0o777
    while len(folder) > len(top):
        mode &= os.stat(folder := os.path.dirname(folder)).st_mode
    denied = (0 if mode & stat.S_IXGRP else stat.S_IRWXG) | (0 if mode & stat.S_IXOTH else stat.S_IRWXO)
    if found.st_mode & denied and stat.S_ISREG(found.st_mode):
        if found.st_nlink > 1:  # its other names must keep their mode
            return False
        os.chmod(path, stat.S_IMODE(found.st_mode) & ~denied)
    return True


def _unlink(path: str, top: str) -> None:
    if SETS_ASIDE and (_set_aside(path, os.path.dirname(top)) or _set_aside(path, os.path.dirname(path))):
        return
    try:
        os.unlink(path)
    except OSError as error:
        if error.errno != errno.EBUSY or not is_remnant(os.path.basename(path)):
            raise


def _set_aside(path: str, folder: str) -> bool:
    """Give a file a name that nobody needs, and then remove it, or mark it to go when it is closed."""
    try:
        os.replace(path, aside := f"{folder}/{_OURS}{os.urandom(8).hex()}")
    except OSError:
        return False
    _used.add(folder)
    try:
        os.unlink(aside)
    except OSError:
        _waiting.add(folder)
        with contextlib.suppress(OSError):
            remove_when_closed(aside)
    return True


def _sweep(folders: set[str]) -> None:
    """Remove what is set aside there and free by now: that mark may have had no effect, or a process been killed."""
    for folder in list(folders):
        _waiting.discard(folder)
        with contextlib.suppress(OSError):
            for name in [name for name in os.listdir(folder) if name.startswith(_OURS) and is_remnant(name)]:
                try:
                    os.unlink(f"{folder}/{name}")
                except OSError:
                    _waiting.add(folder)


atexit.register(_sweep, _used)
