"""Making a file or a folder appear at a path all at once: it is built out of sight, and then renamed.

What takes the place of something else takes over its permissions.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import stat
from collections.abc import Callable
from typing import TypeVar

from memmapdict import system
from memmapdict.system import lock, removal
from memmapdict.system.files import set_owner
from memmapdict.system.mount_errors import no_locks

T = TypeVar("T")

#: Makes a file or a folder at the free path that it is given. Any scratch files go under names that start with that.
Build = Callable[[str], object]
#: The names in a hidden folder: what is being built, what has made way for it, and the lock file.
DRAFT, OLD, _LOCK = "store", "old", "lock"
#: Windows renames no folder while a file in it is open or mapped. There a maker first lets go of all that it holds
#: in its draft and in what that replaces. It can afford to: anyone who gets in meanwhile makes the rename fail.
_RENAMES_OPEN_FOLDERS = os.name != "nt"


def publish(path: str, build: Build, check: Callable[[], bool]) -> None:
    """Put what `build` makes at the absolute `path`, all or nothing, and durably. Its path has the same suffix.

    `check` raises if what is at `path` must stay, and otherwise returns whether there is anything to replace.
    """

    def build_and_sync(draft: str) -> None:
        build(draft)
        with system.syncs_as_one():
            for folder, _, files in os.walk(draft):
                for name in (*files, ""):
                    system.sync(f"{folder}/{name}")
        if not os.path.isdir(draft):
            system.sync(draft)

    stage = Stage(path, hidden_folder(path), check, suffix=os.path.splitext(path)[1][:16])
    stage.run(build_and_sync, needs_lock=False)


def replace_file(path: str, data: bytes, draft: str, like: str) -> None:
    """Give a small file new contents, all or nothing, and durably. The caller's lock keeps others from `draft`.

    If the file is new, it gets the permissions of `like`.
    """
    try:
        with system.File(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, follow_link=False) as file:
            copy_permissions(path if os.path.exists(path) else like, draft)
            system.write(file, data, 0)
        system.sync(draft)
        system.rename(draft, path)
    except OSError as error:
        with contextlib.suppress(OSError):
            removal.remove_file(draft)
        raise system.with_sizes(error, os.path.dirname(path), len(data)) from None
    system.sync(os.path.dirname(path))


def holding(make: Callable[[Build], T], take: Build, let_go: Callable[[], None], take_again: Callable[[], None]) -> T:
    """Have `make` publish a folder with a lock in it held. It is given a function to call with the complete draft.

    `take` locks the draft. Where the lock cannot be kept across the rename, `let_go` closes all that is open in the
    draft and in what it replaces, and `take_again` locks the folder at its path.
    """
    if _RENAMES_OPEN_FOLDERS:
        return make(take)

    def take_and_let_go(draft: str) -> None:
        take(draft)
        let_go()

    made = make(take_and_let_go)
    take_again()
    return made


def rename_unless_in_use(folder: str, target: str) -> bool:
    """False if the folder has had to stay, because a file in it is open."""
    try:
        system.rename(folder, target)
    except PermissionError:
        if _RENAMES_OPEN_FOLDERS:
            raise
        return False
    return True


def hidden_folder(path: str) -> str:
    """Its name depends on the path alone. So makers of one path wait for each other, and clear up after the last."""
    parent, name = os.path.split(path)
    if len(os.fsencode(name)) > 200:
        name = hashlib.sha256(os.fsencode(name)).hexdigest()
    return f"{parent}/.{name}.partial"


class Stage:
    """One use of the hidden `folder` in which something is built for `path`. A subclass adds to the steps."""

    def __init__(self, path: str, folder: str, check: Callable[[], bool], sync: bool = True, suffix: str = "") -> None:
        self.path, self.folder, self.check, self.sync = path, folder, check, sync
        self.draft, self.old = f"{folder}/{DRAFT}{suffix}", f"{folder}/{OLD}"
        self._lock, self._started = f"{folder}/{_LOCK}", False

    def run(self, build: Build, needs_lock: bool = True) -> None:
        """Without `needs_lock`, a file system that has no locks, as some network ones, is no obstacle."""
        self.check()
        found = _stat(self.path)
        mode = 0o700 if found and not found.st_mode & 0o077 else 0o777  # what is private is not built in the open
        while not self._started:
            self._make_folders(os.path.dirname(self.folder))
            try:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(self.folder, mode)
                if os.path.islink(self.folder):
                    raise FileExistsError(f"{self.folder} is a link, and its name is needed for a folder. Remove it.")
                lock.run(self._lock, self._publish_if_locked, build)
            except OSError as error:
                if not self._started and error.errno in system.NO_LOCKS:
                    self._without_lock(build, error if needs_lock else None)
                elif self._started or error.errno not in (errno.ENOENT, errno.ESTALE):
                    raise  # those two say that the maker before us has removed the folder
            finally:
                with contextlib.suppress(OSError):  # the next maker is already in it
                    removal.remove_if_empty(self.folder)

    def commit(self) -> None:
        """Put the complete draft at the path."""
        replaces = self.check()
        copy_permissions(self.path, self.draft)
        if not (replaces and os.path.isdir(self.path)):
            system.rename(self.draft, self.path)
        elif _RENAMES_OPEN_FOLDERS:
            self.keep_others_out(self._swap)
        else:
            self.keep_others_out(lambda: None)
            self._swap()

    def keep_others_out(self, swap: Callable[[], None]) -> None:
        """Call `swap` with whatever locks the folder that is being replaced has."""
        swap()

    def clear(self) -> None:
        """Finish or undo whatever the hidden folder shows was under way, and empty it."""
        if os.path.exists(self.old) and not os.path.lexists(self.path):
            system.rename(self.old, self.path)
        for entry in list(os.scandir(self.folder)):
            if entry.name == OLD or entry.name.startswith(DRAFT):
                if entry.is_dir(follow_symlinks=False):
                    self._sync_parent()  # the swap must outlast a power loss if the removal does
                    self.discard(entry.path)
                else:
                    removal.remove_file(entry.path, self.folder)

    def discard(self, folder: str) -> None:
        """Remove a folder that has been replaced, or a draft that was never put in place."""
        if not removal.remove(folder, self.folder):  # its name is needed, and a later maker will finish the job
            system.rename(folder, f"{self.folder}/{DRAFT}-{os.urandom(8).hex()}")

    def _swap(self) -> None:
        """Put the draft in the place of a folder that is not empty, which ends up in the hidden folder."""
        if not system.filesystem(self.path).exchange(self.draft):
            system.rename(self.path, self.old)
            system.rename(self.draft, self.path)

    def _publish_if_locked(self, build: Build) -> None:
        held = lock.held_here(self._lock)
        if held and held.is_at(self._lock):  # or the maker before us has removed it
            self._publish(build)

    def _without_lock(self, build: Build, refusal: OSError | None) -> None:
        if refusal is None:
            return self._publish(build)
        if removal.entries(self.folder) == [_LOCK]:  # or a maker on a host that has locks is at work
            removal.remove_file(self._lock, self.folder)
        raise no_locks(self.path, refusal) from None

    def _publish(self, build: Build) -> None:
        self._started = True
        try:
            self.clear()
            self.check()
            build(self.draft)
            self.commit()
            if self.sync:
                self._sync_parent()
        finally:
            self.clear()
            removal.remove_file(self._lock, self.folder)

    def _sync_parent(self) -> None:
        with contextlib.suppress(PermissionError):
            system.sync(os.path.dirname(self.folder))

    def _make_folders(self, path: str) -> None:
        if not os.path.isdir(path):
            if os.path.dirname(path) != path:  # or it is a drive that is not there
                self._make_folders(os.path.dirname(path))
            os.makedirs(path, exist_ok=True)
            if self.sync:
                system.sync(os.path.dirname(path))


def copy_permissions(old: str, new: str) -> None:
    """Give a file or a folder the permissions of the one that it is about to replace, if there is one.

    In a folder, a name that is new goes by the folder, or by the strictest of the files that both have at the top.
    The owner may always write there, as the handle that a maker returns does.
    """
    root = _stat(old)
    if root and not os.path.isdir(new):
        _set_permissions(new, root, root.st_mode & 0o777)
    elif root:
        common = filter(None, (_stat(f"{old}/{name}", stat.S_ISREG) for name in os.listdir(new)))
        strictest = min(common, key=lambda found: found.st_mode & 0o077, default=None)
        for folder, _, files in os.walk(new):
            before = old + folder.removeprefix(new)
            model = _stat(before, stat.S_ISDIR) or root
            _set_permissions(folder, model, stat.S_IMODE(model.st_mode) | 0o700)
            for name in files:
                if found := _stat(f"{before}/{name}", stat.S_ISREG) or strictest:
                    _set_permissions(f"{folder}/{name}", found, found.st_mode & 0o777 | 0o600)


def _set_permissions(path: str, model: os.stat_result, mode: int) -> None:
    """A mode means the same only with the same owner and group."""
    found = os.stat(path)
    if (found.st_uid, found.st_gid) != (model.st_uid, model.st_gid):
        with contextlib.suppress(OSError):  # a group that we are not in, or a file system without owners
            set_owner(path, model.st_uid, model.st_gid)
    if stat.S_IMODE(found.st_mode) != mode:
        with contextlib.suppress(PermissionError):  # a file system without modes
            os.chmod(path, mode)


def _stat(path: str, is_kind: Callable[[int], bool] = bool) -> os.stat_result | None:
    with contextlib.suppress(OSError):
        if is_kind((found := os.stat(path)).st_mode):
            return found
    return None
