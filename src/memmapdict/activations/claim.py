"""One recorder to a store. It holds the lock of a file in the store, which the kernel frees if it is killed."""

from __future__ import annotations

import io
import os
import weakref

from memmapdict import system
from memmapdict.disk import names
from memmapdict.system import lock

_NAME = f"{names.OWN}record"
_claims: weakref.WeakSet[Claim] = weakref.WeakSet()


class Claim:
    def __init__(self, path: str) -> None:
        self._path = path
        self._files: list[io.FileIO] = []
        _claims.add(self)

    def take(self, directory: str) -> None:
        """Lock the store, or the directory that is about to replace it."""
        while True:
            self._files.append(file := io.FileIO(f"{directory}/{_NAME}", "a", opener=lock.opener))
            try:
                system.lock_at_once(file.fileno())
            except BlockingIOError:
                self._files.pop().close()
                raise RuntimeError(
                    f"{self._path} is being recorded into. Give each recorder a store of its own, and read them with "
                    "md.concat."
                ) from None
            if system.is_at(
                file.fileno(), f"{directory}/{_NAME}"
            ):  # or the recorder before this one has just removed it
                return

    def release(self) -> None:
        while self._files:
            with self._files.pop() as file:
                if system.is_at(file.fileno(), f"{self._path}/{_NAME}"):
                    os.unlink(f"{self._path}/{_NAME}")


def _close_in_child() -> None:
    """A data loader's worker would keep the lock of a recorder that was killed."""
    for claim in _claims:
        while claim._files:
            claim._files.pop().close()


os.register_at_fork(after_in_child=_close_in_child)
