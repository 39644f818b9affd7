"""Making a store appear at a path all at once: it is built in a hidden folder, and then renamed.

The folder's name depends on the path alone. So makers of one path take turns, and each clears up after the last.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
from collections.abc import Callable

from memmapdict import system
from memmapdict.disk import names, state
from memmapdict.disk.leaves import files_of
from memmapdict.errors import FormatError, SchemaError
from memmapdict.schema import read_schema
from memmapdict.system import lock

#: The hidden folder's name when it lies inside an empty directory, which may be a mount point or someone's cwd.
_INSIDE = ".partial"
_IGNORED = {_INSIDE, "lost+found", ".DS_Store"}


def is_store(path: str) -> bool:
    """Whether we made this directory, whatever has happened to it since."""
    with contextlib.suppress(OSError, FormatError), system.File(f"{path}/{names.STATE}") as file:
        if os.pread(file.fd, len(state.MAGIC), 0) == state.MAGIC:
            return not os.path.exists(f"{path}/{_INSIDE}/store/{names.SCHEMA}")
    with contextlib.suppress(OSError, SchemaError):
        return read_schema(f"{path}/{names.SCHEMA}")[1] is not None
    return False


def publish(path: str, build: Callable[[str], None], overwrite: bool, sync: bool) -> None:
    """Have `build` fill an empty directory, and put that at `path`. With `sync`, `build` has synced what it wrote."""
    path = os.path.realpath(path)
    parent = os.path.dirname(path)
    _check_free(path, overwrite)
    inside = os.path.isdir(path) and not is_store(path)
    stage = f"{path}/{_INSIDE}" if inside else _beside(path)
    while True:
        _make_folders(parent, sync)
        try:
            with contextlib.suppress(FileExistsError):
                os.mkdir(stage)
            # Kept open, so that its inode cannot pass to a new lock file while we wait.
            mine = system.File(f"{stage}/{names.LOCK}", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW)
        except FileNotFoundError:
            continue
        started: list[bool] = []
        try:
            with mine:
                lock.run(mine.path, _in_turn, mine, started, path, build, overwrite, sync)
        except FileNotFoundError:
            if started:
                raise
        if started:
            return


def set_aside(path: str) -> bool:
    """Whether the store at `path` is in the hidden folder: between the two renames that stand in for an exchange."""
    return not os.path.lexists(path) and os.path.isdir(f"{_beside(os.path.realpath(path))}/old")


def restore(path: str) -> bool:
    """Put back a store that a killed save had set aside."""
    if not set_aside(path):
        return False
    with contextlib.suppress(FileExistsError):  # every maker clears up first, and this one then finds the store
        publish(path, _never, overwrite=False, sync=True)
    return True


def clear_up(path: str) -> None:
    """Remove what a killed replacement of the store at `path` left beside it."""
    if os.path.isdir(_beside(os.path.realpath(path))):
        with contextlib.suppress(FileExistsError):
            publish(path, _never, overwrite=True, sync=False)


def _never(draft: str) -> None:
    raise FileExistsError(draft)


def _beside(path: str) -> str:
    parent, name = os.path.split(path)
    if len(os.fsencode(name)) > 200:
        name = hashlib.sha256(os.fsencode(name)).hexdigest()
    return f"{parent}/.{name}.partial"


def _in_turn(
    mine: system.File, started: list[bool], path: str, build: Callable[[str], None], overwrite: bool, sync: bool
) -> None:
    if not system.is_at(mine.fd, mine.path):
        return  # the maker before us has removed the folder
    started.append(True)
    stage = os.path.dirname(mine.path)
    draft = f"{stage}/store"
    try:
        _clear(stage, path)
        _check_free(path, overwrite)
        os.mkdir(draft)
        build(draft)
        if stage == f"{path}/{_INSIDE}":
            if is_store(path):
                raise FileExistsError(f"{path}: another process has just made a store here")
            _move_up(stage, path, sync)
        elif is_store(path):
            _check_free(path, overwrite)
            lock.run(f"{path}/{names.LOCK}", _replace, stage, path)
        else:
            system.rename(draft, path)
        if sync:
            with contextlib.suppress(PermissionError):
                system.sync(os.path.dirname(stage))
    finally:
        _clear(stage, path)
        os.unlink(mine.path)
        with contextlib.suppress(OSError):  # the next maker is already in it
            os.rmdir(stage)


def _check_free(path: str, overwrite: bool) -> None:
    if is_store(path):
        if not overwrite:
            raise FileExistsError(f"{path} is a store already. Open it with md.open, or pass overwrite=True.")
        with contextlib.suppress(FormatError):  # a store that is damaged so badly may be replaced
            if state.read(path).sealed:
                raise PermissionError(f"{path} is sealed, so it is not replaced. Call unseal() first, or delete it.")
    elif os.path.lexists(path):
        ours = _IGNORED.union(_listed(f"{path}/{_INSIDE}"))
        if not os.path.isdir(path) or (set(os.listdir(path)) - ours and not is_store(path)):
            raise FileExistsError(f"{path} exists and is not a store, so it is left alone. Choose another path.")
        if is_store(path):  # made while we looked
            _check_free(path, overwrite)


def _make_folders(path: str, sync: bool) -> None:
    if not os.path.isdir(path):
        _make_folders(os.path.dirname(path), sync)
        os.makedirs(path, exist_ok=True)
        if sync:
            system.sync(os.path.dirname(path))


def _replace(stage: str, path: str) -> None:
    """Swap the new store for the old one, whose lock is held, and tell the old one's writers."""
    # First, because a kill may follow. The mark only sends writers to the lock, where they find out the truth.
    with contextlib.suppress(FormatError):
        state.State(path, True).store(state.REPLACED, 1)
    if not system.exchange(f"{stage}/store", path):
        system.rename(path, f"{stage}/old")
        system.rename(f"{stage}/store", path)


def _move_up(stage: str, path: str, sync: bool) -> None:
    """Move the new store's files into the empty directory, the schema last."""
    entries = [entry for entry in os.listdir(f"{stage}/store") if entry != names.SCHEMA]
    with system.File(f"{stage}/moved", os.O_WRONLY | os.O_CREAT | os.O_EXCL) as file:
        system.write(file, "".join(f"{entry}\n" for entry in entries).encode(), 0)
    if sync:
        system.sync(f"{stage}/moved")
        system.sync(stage)
    for entry in entries:
        system.rename(f"{stage}/store/{entry}", f"{path}/{entry}")
    if sync:
        system.sync(path)
    system.rename(f"{stage}/store/{names.SCHEMA}", f"{path}/{names.SCHEMA}")


def _listed(stage: str) -> list[str]:
    try:
        with open(f"{stage}/moved", encoding="ascii", errors="replace") as file:
            return [entry for entry in file.read().splitlines() if entry.strip(".") and "/" not in entry]
    except (FileNotFoundError, NotADirectoryError):
        return []


def _clear(stage: str, path: str) -> None:
    """Finish or undo whatever the hidden folder shows was under way, and empty it."""
    if os.path.exists(f"{stage}/moved"):
        if not os.path.exists(f"{path}/{names.SCHEMA}"):
            for entry in _listed(stage):
                with contextlib.suppress(FileNotFoundError):
                    system.rename(f"{path}/{entry}", f"{stage}/store/{entry}")
        os.unlink(f"{stage}/moved")
    if os.path.exists(f"{stage}/old") and not os.path.exists(path):
        system.rename(f"{stage}/old", path)
    for folder in (f"{stage}/old", f"{stage}/store"):
        if os.path.exists(folder):
            with contextlib.suppress(PermissionError):  # the swap must outlast a power loss if the removal does
                system.sync(os.path.dirname(stage))
            _rescue_strangers(folder, path)
            shutil.rmtree(folder)


def _rescue_strangers(old: str, path: str) -> None:
    """Keep what the user put beside a replaced store's own files, such as a README."""
    entries = {entry for entry in os.listdir(old) if not entry.startswith(names.OWN)}
    try:
        schema, _ = read_schema(f"{old}/{names.SCHEMA}")
        own = {file.name for leaf in files_of(schema).values() for file in leaf}
        with contextlib.suppress(FileNotFoundError), open(f"{old}/{names.PENDING}", errors="replace") as pending:
            own.update(pending.read().splitlines())
        own = {name.partition("/")[0] for name in own}
    except (OSError, SchemaError):
        own = {entry for entry in entries if _holds_only_leaves(f"{old}/{entry}")}
    for entry in entries - own - {names.SCHEMA, names.STATE, names.LOCK, _INSIDE}:
        if os.path.isdir(path) and not os.path.lexists(f"{path}/{entry}"):
            system.rename(f"{old}/{entry}", f"{path}/{entry}")


def _holds_only_leaves(path: str) -> bool:
    if not os.path.isdir(path):
        return path.endswith(".npy")
    return all(name.endswith(".npy") for _, _, files in os.walk(path) for name in files)
