"""Which symbolic links in a store are followed: a store from a stranger must not reach the reader's other files.

A link may stay inside the directory. And in a download cache such as Hugging Face's, every file is a link into one
folder of blobs. The schema's own link shows which folder, and its files can be read, but never written.
"""

from __future__ import annotations

import errno
import os

from memmapdict import system
from memmapdict.disk import names
from memmapdict.errors import FormatError
from memmapdict.kernels.types import Array
from memmapdict.system.paths import is_within


class LocalFile(system.File):
    """An open file of a store. It is `Readable`."""

    def __enter__(self) -> LocalFile:
        return self

    @property
    def size(self) -> int:
        return self.stat.st_size

    def expect(self, starts: Array, stops: Array) -> None:
        """A read costs too little for that to matter."""


def open_inside(directory: str, name: str, flags: int = os.O_RDONLY) -> LocalFile:
    """Open a file of a store. Check its folders separately."""
    path = f"{directory}/{name}"
    try:
        return LocalFile(path, flags, follow_link=False)
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:
            raise FileNotFoundError(errno.ENOENT, "no file can have so long a name", path) from None
        if not os.path.islink(path):
            raise
    if not is_blob(directory, name):
        check_inside(directory, name)
    elif flags != os.O_RDONLY:
        raise cached_error(directory)
    if not os.path.exists(path):
        raise FileNotFoundError(errno.ENOENT, "the link leads nowhere", path)
    return LocalFile(path, flags)


def check_inside(directory: str, name: str) -> None:
    if target := outside(directory, name):
        raise FormatError(f"{directory}/{name} is a link that leads out of the directory, to {target!r}")


def is_cached(directory: str) -> bool:
    """Whether this store's state, and not only its schema, lies in a folder of blobs."""
    return os.path.islink(f"{directory}/{names.STATE}") and is_blob(directory, names.STATE)


def cached_error(directory: str) -> PermissionError:
    blobs = os.path.dirname(os.path.realpath(f"{directory}/{names.SCHEMA}"))
    return PermissionError(
        f"{directory} cannot be written: its files are links to {blobs}, which others may share. Copy it with "
        "md.convert first."
    )


def is_blob(directory: str, name: str, description: str = names.SCHEMA) -> bool:
    """Whether a file lies in the same folder outside the directory as the file that describes it."""
    schema, target = outside(directory, description), os.path.realpath(f"{directory}/{name}")
    return schema is not None and os.path.dirname(schema) == os.path.dirname(target)


def outside(directory: str, name: str) -> str | None:
    """Where a name leads, if that is out of the directory."""
    root, target = os.path.realpath(directory), os.path.realpath(f"{directory}/{name}")
    return None if is_within(target, root) else target
