"""Two errors that only some mounts give, in words that name their cause."""

from __future__ import annotations

import errno
import os

from memmapdict.errors import FormatError

#: What a path or a descriptor gives once its file has gone. NFS says ESTALE if another host has removed it.
GONE = (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)


def replaced(path: str) -> FormatError:
    """The error for a file or a store that has gone since it was opened."""
    return FormatError(f"{path} was replaced, moved or removed after it was opened. Open it again.")


def no_locks(path: str, error: OSError) -> OSError:
    """The error for a lock on `path` that was refused with one of `NO_LOCKS`. It keeps the number."""
    problem = (
        f"this mount has no file locks ({os.strerror(error.errno or errno.ENOLCK)}), and this needs them. Mount it "
        "with locks (Lustre: -o flock), or work on a local disk and copy the finished store there"
    )
    return OSError(error.errno, problem, path)
