"""Hosts take turns at writing a store that they share. docs/format.md has the protocol.

They share locks at best, and never a mapped page, so two that wrote at once would each count from their own copy of
`state`. A *host* here is a page cache: one mount, during one boot. None of this happens on a local disk.
"""

from __future__ import annotations

import contextlib
import json
import os
import weakref
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

from memmapdict import system
from memmapdict.disk import host_cache, names, state
from memmapdict.errors import FormatError
from memmapdict.system import lock, mounts, removal
from memmapdict.system.memory_map import Array, MemoryMap
from memmapdict.system.mount_errors import GONE
from memmapdict.system.publish import copy_permissions

_MOST_RECORD_BYTES = 1 << 12


class OtherHostError(PermissionError):
    """It is another host's turn."""


class Host(NamedTuple):
    """What `@writer` says. The defaults stand for one that was cut short."""

    name: str = ""
    machine: str = ""
    boot: str = ""
    device: int = 0
    #: Whether its locks reach other hosts.
    locks: bool = True

    @classmethod
    def here(cls, directory: str) -> Host:
        device = os.stat(directory).st_dev
        return cls(mounts.host_name(), mounts.machine_id(), system.boot_id().hex(), device, mounts.shares_locks(device))

    @classmethod
    def writing(cls, directory: str) -> Host | None:
        """The host whose turn it is, or was when it was killed."""
        mounts.renew_names(directory)
        try:
            with system.File(f"{directory}/{names.WRITER}", follow_link=False) as file:
                record = json.loads(file.read(_MOST_RECORD_BYTES))
            return cls(*(type(default)(record[name]) for name, default in cls._field_defaults.items()))
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError, PermissionError):
            return cls(machine=mounts.machine_id() if os.path.exists(_notice(directory)) else "")
        except OSError as error:
            if error.errno not in GONE:
                raise
            return None

    def is_here(self, directory: str) -> bool:
        return self.boot == system.boot_id().hex() and self.device == os.stat(directory).st_dev

    def may_be_writing(self, directory: str) -> bool:
        """Of another host: false only if it is sure that its writers have ended."""
        here = Host.here(directory)
        if not (self.locks and here.locks):
            return self.machine != here.machine or (self.boot == here.boot and not mounts.is_gone(self.device))
        try:
            lock.hold(f"{directory}/{names.WRITER}", wait=False, create=False).release()
        except OSError as error:  # it is held, or a reader has no right to ask
            return error.errno not in GONE
        return False

    def __str__(self) -> str:
        if self.boot == system.boot_id().hex():
            return "another mount of this host"
        return f"the host {self.name!r:.70}" if self.name else "another host"

    def refusal(self, directory: str) -> OtherHostError:
        problem = (
            f"{directory} is being written by {self}, and hosts cannot write one store at the same time. Close it "
            "there first; or give each host a store of its own, and read them with md.concat."
        )
        return OtherHostError(problem + self.advice_if_unsure(directory))

    def advice_if_unsure(self, directory: str) -> str:
        """The end of a message, if this process could not tell that the host's writers have ended."""
        if not (self.locks and Host.here(directory).locks):
            why = "The locks of this file system do not show"
        elif not os.access(f"{directory}/{names.WRITER}", os.W_OK):
            why = "Only a user who may write there can tell"
        else:
            return ""
        return f" {why} whether that writer still runs. If it has ended, delete {directory}/{names.WRITER}."


class Sight(NamedTuple):
    """What the server had when this host's cache last caught up with it."""

    #: None while it is this host's turn, whose cache is then ahead of the server.
    counters: state.Snapshot | None = None
    #: Another host, if that has writes which it has not flushed, and may be going on.
    writer: Host | None = None
    #: It changes whenever more can be read.
    version: bytes = b""


def look(directory: str) -> Sight:
    """Make all that other hosts have flushed readable here."""
    host = Host.writing(directory)
    return Sight() if host and host.is_here(directory) else _catch_up(directory)


def check_turn_is_free(directory: str) -> None:
    """Raise if another host is writing the store."""
    host = Host.writing(directory) if mounts.is_shared(directory) else None
    if host and not host.is_here(directory) and host.may_be_writing(directory):
        raise host.refusal(directory)


@contextlib.contextmanager
def turn(directory: str) -> Iterator[None]:
    """For a writer that has no handle. The store's lock must be held."""
    with contextlib.closing(Turn(directory)) if mounts.is_shared(directory) else contextlib.nullcontext():
        yield


class Turn:
    """A share in this host's turn, until `close`, the end of this object, or a fork. The last share ends the turn.

    It keeps the store's files open. The kernel then sends their pages to the server when the process is killed, before
    it frees the lock. Pages that were only mapped would follow half a minute later, over the next host's rows.
    """

    _by_id: ClassVar[weakref.WeakValueDictionary[int, Turn]] = weakref.WeakValueDictionary()
    _by_mapping: ClassVar[weakref.WeakKeyDictionary[MemoryMap, Turn]] = weakref.WeakKeyDictionary()
    _share: lock.HeldLock | None = None

    def __init__(self, directory: str) -> None:
        """Raises `OtherHostError`, having written nothing. The store's lock must be held."""
        self._directory, self._path = directory, f"{directory}/{names.WRITER}"
        self._files: list[system.File] = []
        self._by_id[id(self)] = self
        while not self._share:
            host = Host.writing(directory)
            with contextlib.suppress(FileNotFoundError, FileExistsError):  # the turn has just ended, or begun
                if host is None:
                    self._begin()
                elif host.is_here(directory):
                    self._share = lock.hold(self._path, create=False, shared=True)
                elif host.may_be_writing(directory):
                    raise host.refusal(directory)
                else:
                    removal.remove_file(self._path)
            os.stat(directory)  # there is nothing to wait for if it is gone
        self.open_files()

    @property
    def lasts(self) -> bool:
        return self._share is not None and not self._share.closed

    def outlast(self, *arrays: Array) -> None:
        """Live as long as the mappings behind these do. Their holder may write to them when the handle is gone."""
        for mapping in filter(None, map(MemoryMap.of_array, arrays)):
            self._by_mapping[mapping] = self

    def open_files(self) -> None:
        """Call this again when there are new ones. All turns together take a quarter of the process's descriptors."""
        room = system.most_open_files() // 4 - sum(len(turn._files) for turn in self._all() if turn is not self)
        files = []
        for path in self._paths()[: max(room, 0)]:
            with contextlib.suppress(OSError, FormatError):
                files.append(system.File(path, os.O_RDWR, follow_link=False))
        old, self._files = self._files, files
        _close(old)

    def is_in_place(self) -> bool:
        """False if the turn was taken away, as when this host could not reach the server for minutes."""
        if self._share and self.lasts:
            mounts.renew_names(self._directory)
            with contextlib.suppress(OSError):
                return self._share.is_at(self._path)
        return False

    def close(self) -> None:
        """No page of ours may reach the server after this."""
        is_ours = self.is_in_place()
        try:
            for path in self._paths() if is_ours else ():
                with contextlib.suppress(FileNotFoundError, PermissionError):  # what we cannot read, we did not write
                    system.sync(path)
        finally:
            _close(self._files)
            share, self._share = self._share, None
            if share:
                share.release()
        if is_ours:
            self._end_if_last()

    def __del__(self) -> None:
        if self._share:
            with contextlib.suppress(OSError):
                self.close()

    @classmethod
    def close_all(cls) -> None:
        for turn in cls._all():
            turn.__del__()

    @classmethod
    def _all(cls) -> list[Turn]:
        """`valuerefs` copies them in one step, during which no other thread can add one."""
        return [turn for reference in cls._by_id.valuerefs() if (turn := reference())]

    def _begin(self) -> None:
        """The cache catches up first too, since this host's readers trust it from when `@writer` is there."""
        directory, record = self._directory, json.dumps(Host.here(self._directory)._asdict()).encode() + b"\n"
        _catch_up(directory)
        with system.File(_notice(directory), os.O_WRONLY | os.O_CREAT, follow_link=False):
            pass
        try:
            self._make_record(record)
        finally:
            removal.remove_file(_notice(directory))

    def _make_record(self, record: bytes) -> None:
        directory = self._directory
        with system.File(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, follow_link=False) as file:
            try:
                system.write(file, record, 0)
                copy_permissions(f"{directory}/{names.STATE}", self._path)
                system.sync(self._path)
                _catch_up(directory)
                state.renew_token(directory)
                self._share = lock.hold(self._path, create=False, shared=True)
            except BaseException:
                removal.remove_file(self._path)
                raise

    def _end_if_last(self) -> None:
        directory = self._directory
        with contextlib.suppress(BlockingIOError, FileNotFoundError), lock.hold(self._path, wait=False, create=False):
            if (host := Host.writing(directory)) and host.is_here(directory):
                state.renew_token(directory)
                with contextlib.suppress(FormatError):
                    counters = state.read(directory)
                    host_cache.note(_name(directory, counters), _version(counters, None))
                removal.remove_file(_notice(directory))
                removal.remove_file(self._path)

    def _paths(self) -> list[str]:
        return [f"{self._directory}/{names.STATE}", *host_cache.files_written_in_place(self._directory)]


def _notice(directory: str) -> str:
    """An empty file that is there while this machine makes `@writer`. After a kill, it says whose an empty one is."""
    return f"{directory}/{names.WRITER}.{mounts.machine_id()}"


def _close(files: list[system.File]) -> None:
    while files:
        with contextlib.suppress(OSError):  # syncing says so, unless the file is gone
            os.close(files.pop().fd)


def _catch_up(directory: str) -> Sight:
    """The counters are read before the pages are dropped, so that no page is older than they are."""
    try:
        mounts.renew(f"{directory}/{names.STATE}")
        counters = state.read(directory)
    except (FileNotFoundError, NotADirectoryError, FormatError):  # the caller says what is wrong, or repairs it
        host_cache.drop(directory)
        return Sight()
    writer = Host.writing(directory) if counters.dirty != state.CLEAN else None
    if writer and (writer.is_here(directory) or not writer.may_be_writing(directory)):
        writer = None
    version = _version(counters, writer)
    if counters.token:  # or no host has ever had a turn
        host_cache.renew(directory, _name(directory, counters), version)
    return Sight(counters, writer, version)


def _name(directory: str, counters: state.Snapshot) -> bytes:
    return system.boot_id() + counters.id + os.stat(directory).st_dev.to_bytes(8)


def _version(counters: state.Snapshot, writer: Host | None) -> bytes:
    return repr((counters.token, counters.dirty, counters.durable, None if writer else counters.committed)).encode()
