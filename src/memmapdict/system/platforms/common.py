"""What the platforms' modules share."""

from __future__ import annotations

import errno
import mmap
from typing import Literal, NamedTuple

PAGE = mmap.PAGESIZE
#: What a system or a file system answers to a call that it does not have.
UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP)
#: What not every system can do.
Ability = Literal["free mapped pages"]


class MappedFile(NamedTuple):
    """Plain memory has neither."""

    #: Its real path by now, unless that name was removed.
    path: str
    inode: int
