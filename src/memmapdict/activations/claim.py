"""One recorder to a store. It holds the lock of a file in the store, which the kernel frees if it is killed."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from memmapdict.disk import names
from memmapdict.disk.store import Store
from memmapdict.engine.source import Table
from memmapdict.system import lock, publish, removal

_NAME = f"{names.OWN}record"


class Claim:
    def __init__(self, path: str) -> None:
        self._path = path
        self._locks: list[lock.HeldLock] = []

    def take(self, directory: str) -> None:
        """Lock the store, or the directory that is about to replace it."""
        try:
            self._locks.append(lock.hold(f"{directory}/{_NAME}", wait=False))
        except BlockingIOError:
            raise RuntimeError(
                f"{self._path} is being recorded into. Give each recorder a store of its own, and read them with "
                "md.concat."
            ) from None

    def carry_over(self, make: Callable[[publish.Build], Store], old: Iterable[Table] = ()) -> Store:
        """Have `make` put a store at the path, and hold that too. `old` are our handles on the one that it replaces.

        `make` is given a function, to call with the complete draft's directory.
        """

        def let_go() -> None:
            self.release()
            for table in old:
                table.unmap()

        return publish.holding(make, self.take, let_go, lambda: self.take(self._path))

    def release(self) -> None:
        while self._locks:
            with self._locks.pop() as held:
                if held.is_at(f"{self._path}/{_NAME}"):
                    removal.remove_file(f"{self._path}/{_NAME}")
