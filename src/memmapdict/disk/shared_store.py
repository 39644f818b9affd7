"""A handle's part where hosts share a store: its share in their turns, and catching up with what others wrote."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import Any, TypeVar

from memmapdict.disk import exit_flush, hosts, names, state
from memmapdict.disk.directory import read_directory
from memmapdict.disk.mapped_store import MappedStore
from memmapdict.disk.state import DIRTY, State
from memmapdict.errors import SchemaError
from memmapdict.kernels.types import Array
from memmapdict.schema.keys import Key
from memmapdict.system import mounts
from memmapdict.system.mount_errors import replaced

T = TypeVar("T")


class SharedStore(MappedStore):
    """On a local disk, where `shared` is false, it has no turn and adds nothing."""

    #: Has a ring's tree of priorities rebuilt before it is used again.
    distrust_tree: Callable[[], None] | None = None
    #: This handle's share in its host's turn, and whether that outlasts the lock.
    _turn: hosts.Turn | None = None
    _keeps_turn = False

    def keep_turn(self) -> None:
        """Under the lock: keep other hosts from writing until this handle is closed, and not only for now."""
        if self._turn and not self._keeps_turn:
            self._turn.outlast(*self._arrays.copy().values())
            self._keeps_turn = True
            exit_flush.arm()

    def note_new_files(self) -> None:
        if self._turn and self._turn.lasts:
            self._turn.open_files()

    def version_elsewhere(self) -> bytes:
        """Of a ring that hosts share: catch up, and return what changes when another host writes. Raises if one is."""
        if self._has_turn():
            return b""
        sight = hosts.look(self.path)
        if not self._is_current():  # nobody can write to it any more
            return b""
        if sight.writer:
            raise hosts.OtherHostError(
                f"{self.path} is being written by {sight.writer}, so its rows cannot be read here. Close the buffer "
                f"there first, or read a snapshot() of it.{sight.writer.advice_if_unsure(self.path)}"
            )
        if sight.counters is None and self.read_write and self.state.words[DIRTY]:
            with contextlib.suppress(SchemaError, hosts.OtherHostError):
                self.locked(self.keep_turn)  # a learner beside its actors, who then need not ask the server
        elif sight.counters and sight.counters.unclean_shutdown and not self._unclean:
            self._take_in_doubts(read_directory(self.path))
        return sight.version

    def check_current(self) -> None:
        """Raise if the path no longer leads to the store that was opened."""
        if self.shared and self.capacity and not self._has_turn():
            hosts.look(self.path)  # whoever asks is about to read the counters
        self._check_same(self.state)

    def refresh_values(self, key: Key) -> Array:
        if self.shared and not self._has_turn() and (values := self.files[key].values):
            with contextlib.suppress(FileNotFoundError):  # mapping it says why
                mounts.renew(f"{self.path}/{values.name}")
        return super().refresh_values(key)

    def set_keys(self, *news: Any) -> None:
        super().set_keys(*news)
        self.note_new_files()

    def _has_turn(self) -> bool:
        return self._turn is not None and self._turn.lasts

    def _in_turn(self, counters: State, work: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        """Once the turn is this host's, what the last one wrote is as if another process here had."""
        if self._has_turn():
            return work(*arguments)
        for folder in (os.path.dirname(self.path), self.path):
            mounts.renew_names(folder)
        self._check_same(counters)
        try:
            self._keeps_turn, self._turn = False, hosts.Turn(self.path)
            if self._unclean or state.read(self.path).unclean_shutdown:
                found = read_directory(self.path)
                if self.stop > found.counters.committed:
                    raise replaced(self.path)
                self.reserved = min(self.reserved, found.counters.reserved)
                self._take_in_doubts(found)
                if self._unclean and self.distrust_tree:
                    self.distrust_tree()
            return work(*arguments)
        finally:
            if not self._keeps_turn:
                self._end_turn()

    def _check_turn(self) -> None:
        if self._turn and not self._turn.is_in_place():
            self._end_turn()
            raise hosts.OtherHostError(
                f"{self.path}/{names.WRITER} was removed while this host was writing, so another may have written "
                "too, and the rows of either may be lost. Check the store, and open it again."
            )

    def _end_turn(self) -> None:
        turn, self._turn = self._turn, None
        if turn:
            turn.close()

    def _map(self, key: Key, values: bool) -> Array:
        array = super()._map(key, values)
        if self._turn:
            self._turn.outlast(array)
        return array
