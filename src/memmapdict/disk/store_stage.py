"""What publishing a store adds to `system.publish`.

Only a store that is not sealed is replaced, its writers are told, and the user's files in it are kept. An empty
directory, which may be a mount point or someone's cwd, is filled in place.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable

from memmapdict import system
from memmapdict.disk import hosts, names, state
from memmapdict.disk.leaves import files_of
from memmapdict.errors import FormatError, SchemaError
from memmapdict.schema import read_schema
from memmapdict.system import lock, removal
from memmapdict.system.publish import DRAFT, OLD, Stage, copy_permissions, hidden_folder

#: The hidden folder's name when it lies inside an empty directory.
_INSIDE = ".partial"
_UNSEAL = 'Choose another path, or unseal it first: md.open(path, "r+").unseal().'
_IGNORED = {_INSIDE, "lost+found", ".DS_Store"}


def is_store(path: str) -> bool:
    """Whether we made this directory, whatever has happened to it since."""
    with contextlib.suppress(OSError, FormatError), system.File(f"{path}/{names.STATE}") as file:
        if file.read(len(state.MAGIC)) == state.MAGIC or _lost_its_bytes(path, file):
            return not os.path.exists(f"{path}/{_INSIDE}/{DRAFT}/{names.SCHEMA}")
    with contextlib.suppress(OSError, SchemaError):
        return read_schema(f"{path}/{names.SCHEMA}")[1] is not None
    return False


def _lost_its_bytes(path: str, state_file: system.File) -> bool:
    """A power loss before the first flush can leave the names of a store's files, and nothing in them."""
    is_blank = state_file.read(state.SIZE + 1) in (b"", bytes(state.SIZE))
    return is_blank and all(os.path.isfile(f"{path}/{name}") for name in (names.LOCK, names.SCHEMA))


def publish_store(
    path: str, build: Callable[[str], None], overwrite: bool, sync: bool, check: Callable[[], None] | None = None
) -> None:
    """Have `build` fill an empty directory, and put that at `path`. With `sync`, `build` has synced what it wrote.

    `check` may raise to keep the store that is there. Its last call is under that store's lock, just before the swap.
    """

    def build_in_folder(draft: str) -> None:
        os.mkdir(draft)
        build(draft)

    def check_all() -> bool:
        if check:
            check()
        return check_free(path, overwrite)

    path = os.path.realpath(path)
    if os.path.isdir(path) and not is_store(path):
        _StageInside(path, f"{path}/{_INSIDE}", check_all, sync).run(build_in_folder)
    else:
        _StageBeside(path, hidden_folder(path), check_all, sync).run(build_in_folder)


def set_aside(path: str) -> bool:
    """Whether the store at `path` is in the hidden folder: between the two renames that stand in for an exchange."""
    return not os.path.lexists(path) and os.path.isdir(f"{hidden_folder(os.path.realpath(path))}/{OLD}")


def restore(path: str) -> bool:
    """Put back a store that a killed save had set aside."""
    if not set_aside(path):
        return False
    with contextlib.suppress(FileExistsError):  # every maker clears up first, and this one then finds the store
        publish_store(path, _never, overwrite=False, sync=True)
    return True


def clear_up(path: str) -> None:
    """Remove what a killed replacement of the store at `path` left beside it."""
    if os.path.isdir(hidden_folder(os.path.realpath(path))):
        with contextlib.suppress(FileExistsError):
            publish_store(path, _never, overwrite=True, sync=False)


class _StageBeside(Stage):
    def keep_others_out(self, swap: Callable[[], None]) -> None:
        lock.run(f"{self.path}/{names.LOCK}", self._tell_writers_and_swap, swap)

    def discard(self, folder: str) -> None:
        if os.path.isdir(self.path):
            _keep_user_files(folder, self.path)
        super().discard(folder)

    def _tell_writers_and_swap(self, swap: Callable[[], None]) -> None:
        self.check()
        with hosts.turn(self.path):
            # First, because a kill may follow. The mark only sends writers to the lock, where they find out the truth.
            with contextlib.suppress(FormatError):
                state.State(self.path, True).store(state.REPLACED, 1)
            swap()


class _StageInside(Stage):
    """The file `moved` lists what is being moved up, so that the next maker can take it back."""

    def commit(self) -> None:
        """Move the new store's files into the empty directory, the schema last."""
        if is_store(self.path):
            raise FileExistsError(f"{self.path}: another process has just made a store here")
        entries = [entry for entry in removal.entries(self.draft) if entry != names.SCHEMA]
        with system.File(f"{self.folder}/moved", os.O_WRONLY | os.O_CREAT | os.O_EXCL) as file:
            system.write(file, "".join(f"{entry}\n" for entry in entries).encode(), 0)
        if self.sync:
            system.sync(file.path)
            system.sync(self.folder)
        for entry in entries:
            system.rename(f"{self.draft}/{entry}", f"{self.path}/{entry}")
        if self.sync:
            system.sync(self.path)
        system.rename(f"{self.draft}/{names.SCHEMA}", f"{self.path}/{names.SCHEMA}")

    def clear(self) -> None:
        if os.path.exists(f"{self.folder}/moved"):
            if not os.path.exists(f"{self.path}/{names.SCHEMA}"):
                for entry in _moved_up(self.path):
                    with contextlib.suppress(FileNotFoundError):
                        system.rename(f"{self.path}/{entry}", f"{self.draft}/{entry}")
            removal.remove_file(f"{self.folder}/moved")
        super().clear()


def _never(draft: str) -> None:
    raise FileExistsError(draft)


def check_free(path: str, overwrite: bool) -> bool:
    """Raise unless a store may be put at `path`. Returns whether it replaces another."""
    if not is_store(path):
        ours = _IGNORED.union(_moved_up(path))
        free = not os.path.lexists(path) or (os.path.isdir(path) and ours.issuperset(removal.entries(path)))
        if not is_store(path):  # or it was made while we looked
            if not free:
                raise FileExistsError(f"{path} exists and is not a store, so it is left alone. Choose another path.")
            return False
    if not overwrite:
        raise taken(path)
    hosts.check_turn_is_free(path)
    if _counters(path).sealed:
        raise PermissionError(f"{path} is sealed, so it is not replaced. {_UNSEAL}")
    return True


def taken(path: str) -> FileExistsError:
    """For a maker that finds a store at its path. It says what overwriting would delete."""
    counters, overwrite = _counters(path), "pass overwrite=True to delete it and start anew"
    if os.path.isdir(f"{path}/{names.REPLAY}"):
        return FileExistsError(
            f"{path} is a replay buffer. Choose another path: overwrite=True would delete its rows, and any "
            "priorities and episodes."
        )
    if counters.sealed:
        return FileExistsError(f"{path} is a store already, and is sealed. {_UNSEAL}")
    if counters.unfinished:
        return FileExistsError(f"{path}: md.build has not finished. Run it again to resume, or {overwrite}.")
    return FileExistsError(f"{path} is a store already. Open it with md.open, or {overwrite}.")


def _counters(path: str) -> state.Snapshot:
    try:
        return state.read(path)
    except FormatError:  # a store that is damaged so badly may be replaced
        return state.Snapshot(b"")


def _moved_up(path: str) -> list[str]:
    try:
        with open(f"{path}/{_INSIDE}/moved", encoding="ascii", errors="replace") as file:
            return [entry for entry in file.read().splitlines() if entry.strip(".") and "/" not in entry]
    except (FileNotFoundError, NotADirectoryError):
        return []


def _keep_user_files(old: str, path: str) -> None:
    """Move what the user put among a replaced store's own files, such as a README, to the same place at `path`."""
    entries = removal.entries(old)
    try:
        schema, _ = read_schema(f"{old}/{names.SCHEMA}")
        own = {file.name for leaf in files_of(schema).values() for file in leaf}
        with contextlib.suppress(FileNotFoundError), open(f"{old}/{names.PENDING}", errors="replace") as pending:
            own.update(pending.read().splitlines())
    except (OSError, SchemaError):
        own = {entry for entry in entries if _holds_only_leaves(f"{old}/{entry}")}
    own.update([names.SCHEMA, names.STATE, names.LOCK, _INSIDE], (name for name in entries if name[0] == names.OWN))
    groups = {name[:at] for name in own for at, letter in enumerate(name) if letter == "/"}

    def keep(name: str) -> None:
        source, target = f"{old}/{name}", f"{path}/{name}"
        if _is_folder(source) and (name in groups or _is_folder(target)):
            for entry in removal.entries(source):
                if f"{name}/{entry}" not in own:
                    keep(f"{name}/{entry}")
        elif name not in groups:
            _make_like(old, path, os.path.dirname(name))
            while os.path.lexists(target):  # the new store has a leaf of that name
                target += ".kept"
            system.rename(source, target)
            system.sync(os.path.dirname(target))

    for entry in set(entries) - own:
        keep(entry)


def _make_like(old: str, path: str, group: str) -> None:
    """Make the folder of a group that only the replaced store had."""
    if not os.path.isdir(f"{path}/{group}"):
        _make_like(old, path, os.path.dirname(group))
        os.mkdir(f"{path}/{group}")
        copy_permissions(f"{old}/{group}", f"{path}/{group}")
        system.sync(os.path.dirname(f"{path}/{group}"))


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _holds_only_leaves(path: str) -> bool:
    if not os.path.isdir(path):
        return path.endswith(".npy")
    return all(name.endswith(".npy") or removal.is_remnant(name) for _, _, files in os.walk(path) for name in files)
