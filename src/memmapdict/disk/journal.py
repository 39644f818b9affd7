"""A redo journal: bytes that are about to replace others go to a file first, and a word then says that they are there.

Whoever finds that word set while holding the lock knows that the writer died, and writes the bytes again.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from memmapdict import system
from memmapdict.disk import names
from memmapdict.disk.links import check_inside, open_inside
from memmapdict.errors import FormatError, NoSpaceError
from memmapdict.kernels.types import Array
from memmapdict.lazy import lazy
from memmapdict.system.publish import copy_permissions

#: Up to this size, joining the parts costs less than a system call for each.
_JOINED_BYTES = 1 << 15


class Journal:
    """The file. It is made at its first use, and each write starts at its first byte. The lock must be held."""

    def __init__(self, directory: str, name: str) -> None:
        self._directory, self._name, self.path = directory, name, f"{directory}/{name}"

    def write(self, parts: Sequence[Any], size: int) -> None:
        """Write flat buffers of `size` bytes in all, end to end."""
        offset = 0
        try:
            for part in [b"".join(parts)] if size <= _JOINED_BYTES else parts:
                system.write(self._file, part, offset)
                offset += len(part)
        except OSError as error:
            if error.errno not in system.NO_SPACE or isinstance(error, NoSpaceError):
                raise
            if os.path.lexists(self.path):
                self.empty()
            raise system.no_space(self._directory, size, error.errno) from None

    def read(self, size: int, offset: int = 0) -> Array:
        check_inside(self._directory, os.path.dirname(self._name))
        try:
            with open_inside(self._directory, self._name) as file:
                if 0 <= size <= file.stat.st_size - offset:
                    data = np.empty(size, np.uint8)
                    if system.read_into(file, data.data, offset) == size:
                        return data
        except (FileNotFoundError, NotADirectoryError):
            pass
        raise FormatError(f"{self.path} is cut short or missing", advice="md.open still reads the rows.")

    def empty(self) -> None:
        """Give its disk space back."""
        self._file.trim(0)

    @lazy
    def _file(self) -> system.File:
        """Opening it for each row would take a tenth of the time of an `add`."""
        check_inside(self._directory, os.path.dirname(self._name))
        file = system.File(self.path, os.O_WRONLY | os.O_CREAT, follow_link=False)
        weakref.finalize(self, os.close, file.fd)
        if not file.stat.st_size:  # whoever may write the rows must be able to finish
            copy_permissions(f"{self._directory}/{names.STATE}", self.path)
        return file
