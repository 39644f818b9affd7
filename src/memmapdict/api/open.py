"""`open`, `stack`, `concat` and `zip`: from paths, in whatever format, to handles."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterable
from typing import Any, Literal

from memmapdict import system
from memmapdict.batch.backends import BackendName, check_backend
from memmapdict.container.members import member_of
from memmapdict.container.memmapdict import MemmapDict
from memmapdict.container.view import tables_of
from memmapdict.disk import names, state, store_stage
from memmapdict.disk.directory import read_with_identity
from memmapdict.disk.discovery import Pattern, is_native
from memmapdict.disk.external_files import ExternalFiles
from memmapdict.disk.mapped_table import MappedTable
from memmapdict.disk.store import Store
from memmapdict.engine.join import Joined, Member, join
from memmapdict.engine.plan import Plan
from memmapdict.engine.source import Source
from memmapdict.engine.zipped import zipped
from memmapdict.errors import FormatError, UnmappableError, reworded, warn
from memmapdict.schema import as_schema
from memmapdict.schema.meaning import meanings
from memmapdict.system.paths import PathLike, absolute

Mode = Literal["r", "r+"]
Io = Literal["mmap", "pread"]
Members = PathLike | Iterable[PathLike | MemmapDict]


def open(
    path: PathLike, mode: Mode = "r", *, backend: BackendName = "torch", io: Io = "mmap", schema: Any = None
) -> MemmapDict:
    """Open a store, or map a file of another format where it lies. It is checked whole, and nothing on disk changes.

    `.pt` and `.safetensors` files, sharded checkpoints, and tensordict's directories and archives open read-only. A
    `.npy` file, or a folder of them, can be overwritten too.

    Args:
        path: A store's directory, or a file or a directory of another format.
        mode: `"r"` to read, or `"r+"` to write too.
        backend: What batches are made of: `"torch"` for TensorDicts, or `"numpy"` for dicts of arrays.
        io: `"mmap"`, or `"pread"` to read batches by system calls, as suits a network file system.
        schema: Describes `path` as raw bytes: one file, or a directory of the files that the schema names.

    Returns:
        A handle on the rows that are there now. `refresh()` takes in later ones.

    Raises:
        FileNotFoundError: Nothing is at `path`.
        FormatError: It is damaged, unfinished, or cannot be mapped. The message says what to do.
        PermissionError: `mode` is `"r+"`, and it cannot be written or is in a format that is read-only.

    Example:
        >>> md.save("digits", {"label": [7, 0, 4]}).close()
        >>> md.open("digits")["label"].tolist()
        [7, 0, 4]
        >>> np.save("plain.npy", np.eye(2))
        >>> md.open("plain.npy", backend="numpy")[1]["data"]
        array([0., 1.])
    """
    check_backend(backend)
    if schema is None:
        source = open_table(absolute(path), _writes(mode))
    else:
        source = _open_raw(absolute(path), _writes(mode), schema)
    for table in _mapped(_read_by(io, source)):
        table.map_all()
    return MemmapDict(Plan(source, backend))


def stack(
    source: Members, dim: int = 0, mode: Mode = "r", *, backend: BackendName | None = None, io: Io = "mmap"
) -> MemmapDict:
    """Join stores of one batch size along a new batch dim. Nothing is copied.

    Args:
        source: A path prefix, a folder of stores or a glob, whose matches are taken in natural order; or a list of
            paths and handles.
        dim: Where the new dim goes among the batch dims.
        mode: `"r"` or `"r+"`, for the paths. A handle keeps its own.
        backend: `"torch"` or `"numpy"`. By default that of the first handle, or else torch.
        io: `"mmap"` or `"pread"`, as in `open`, for the paths. A handle keeps its own.

    Returns:
        One handle on all the stores.

    Raises:
        FileNotFoundError: No store matches.
        SchemaError: The stores differ in their fields, or in their batch size.
        FormatError: A store is damaged.

    Example:
        >>> md.save("ep_0", {"reward": [1, 2]}).close()
        >>> md.save("ep_1", {"reward": [3, 4]}).close()
        >>> md.stack("ep_").read()["reward"].tolist()
        [[1, 2], [3, 4]]
    """
    return _join(source, dim, mode, backend, io)


def concat(source: Members, mode: Mode = "r", *, backend: BackendName | None = None, io: Io = "mmap") -> MemmapDict:
    """Join stores end to end along their first batch dim. Nothing is copied.

    Args:
        source: A path prefix, a folder of stores or a glob, whose matches are taken in natural order; or a list of
            paths and handles.
        mode: `"r"` or `"r+"`, for the paths. A handle keeps its own.
        backend: `"torch"` or `"numpy"`. By default that of the first handle, or else torch.
        io: `"mmap"` or `"pread"`, as in `open`, for the paths. A handle keeps its own.

    Returns:
        One handle on all the stores.

    Raises:
        FileNotFoundError: No store matches.
        SchemaError: The stores differ in their fields, or in their other batch dims.
        FormatError: A store is damaged.

    Example:
        >>> md.save("ep_0", {"reward": [1, 2]}).close()
        >>> md.save("ep_1", {"reward": [3, 4]}).close()
        >>> md.concat("ep_")[[3, 0]]["reward"].tolist()
        [4, 1]
    """
    return _join(source, None, mode, backend, io)


def zip(
    *stores: PathLike | MemmapDict, mode: Mode = "r", backend: BackendName | None = None, io: Io = "mmap"
) -> MemmapDict:
    """Put the keys of several stores side by side, over the same rows. Nothing is copied.

    Groups of one name are merged. Episodes end where they do in the first store.

    Args:
        *stores: Paths and handles of one batch size. A handle may be any view or join.
        mode: `"r"` or `"r+"`, for the paths. A handle keeps its own.
        backend: `"torch"` or `"numpy"`. By default that of the first handle, or else torch.
        io: `"mmap"` or `"pread"`, as in `open`, for the paths. A handle keeps its own.

    Returns:
        One handle on all the keys.

    Raises:
        FileNotFoundError: Nothing is at a path.
        SchemaError: The stores differ in their batch size, or two have the same key.
        FormatError: A store is damaged.

    Example:
        >>> md.save("images", {"image": np.zeros((3, 8, 8))}).close()
        >>> md.save("labels", {"label": [7, 0, 4]}).close()
        >>> batch = md.zip("images", "labels")[[2, 0]]
        >>> batch["image"].shape, batch["label"].tolist()
        (torch.Size([2, 8, 8]), [4, 7])
    """
    write = _writes(mode)
    if backend is not None:
        check_backend(backend)
    listed = stores[0] if len(stores) == 1 and isinstance(stores[0], list | tuple) else stores  # as `concat` takes them
    members, name = _members(listed, write, backend, lambda path: _whole(path, _read_by(io, open_table(path, write))))
    return MemmapDict(Plan(zipped(members), name))


def _mapped(source: Source) -> list[MappedTable]:
    return [table for table in source.tables() if isinstance(table, MappedTable)]


def _read_by(io: str, source: Source) -> Source:
    if io not in ("mmap", "pread"):
        raise ValueError(f'io must be "mmap" or "pread", not {io!r}')
    for table in _mapped(source) if io == "pread" else ():
        table.use_pread()
    return source


def _writes(mode: str) -> bool:
    if mode not in ("r", "r+"):
        raise ValueError(f'mode must be "r" or "r+", not {mode!r}. A new store comes from md.create or md.save.')
    return mode == "r+"


def open_table(path: str, write: bool) -> Source:
    if not is_native(path):
        if store_stage.set_aside(path):
            raise FormatError(f"{path} is being replaced, or a save over it was killed. md.repair puts it back.")
        from memmapdict.formats.table import open_foreign

        return open_foreign(path, write)
    if not os.path.exists(f"{path}/{names.SCHEMA}"):
        if _has_state(path):
            raise FormatError(f"{path}/{names.SCHEMA} is missing. Was the copy interrupted?")
        raise FormatError(
            f"{path} has no {names.SCHEMA}, but a file named `{names.LOCK}` or `{names.STATE}`, as a store has",
            advice="If it is a store, copy all of it again. If not, give that file another name.",
        )
    schema, identity = read_with_identity(path)
    if identity is None and not os.path.isfile(f"{path}/{names.STATE}"):
        return ExternalFiles(path, write, schema)
    return Store(path, write, None if identity is None or schema.batch_size is None else (schema, identity))


def _has_state(path: str) -> bool:
    if not os.path.isfile(f"{path}/{names.STATE}"):
        return False
    with system.File(f"{path}/{names.STATE}") as file:
        return file.read(len(state.MAGIC)) == state.MAGIC


def _open_raw(path: str, write: bool, schema: Any) -> Source:
    from memmapdict.formats.raw import open_raw

    if store_stage.is_store(path):
        raise ValueError(f"{path} is a store, with a schema of its own. Open it without one.")
    if isinstance(schema, str) and re.fullmatch(r"[a-z]+[0-9]\w*(\[.*\])?", schema) and not os.path.exists(schema):
        raise ValueError(f'a schema gives each leaf a key, as in schema={{"data": "{schema}"}}')
    return open_raw(path, write, as_schema(schema))


def _members_of(pattern: Pattern) -> list[str]:
    from memmapdict.formats.registry import members_of

    return members_of(pattern)


def _join(source: Members, dim: int | None, mode: str, backend: str | None, io: str) -> MemmapDict:
    write = _writes(mode)
    if backend is not None:
        check_backend(backend)

    opened = functools.partial(_opened, write=write, io=io, dim=dim)
    if isinstance(source, str | os.PathLike):
        pattern = Pattern.of(source)

        def find(known: list[Member]) -> list[Member]:
            by_path = {member.name: member for member in known}
            paths = _members_of(pattern)
            return [by_path[path].refreshed() if path in by_path else opened(path) for path in paths]

        return MemmapDict(Plan(Joined(_alike(find([])), dim, find), backend or "torch"))
    if isinstance(source, MemmapDict):
        raise TypeError("give a list of stores to join, not one store")
    if isinstance(source, set | frozenset):
        raise TypeError("a set has no order. Give a list of the stores to join.")
    members, backend = _members(source, write, backend, opened)
    return MemmapDict(Plan(join(_alike(members), dim), backend))


def _alike(members: list[Member]) -> list[Member]:
    """Warns if equal numbers stand for other classes, or are in other units, from one member to the next."""
    for name, first in meanings(members[0].schema._attrs).items():
        for member in members[1:]:
            own = member.schema._attrs.get(name)
            if isinstance(own, dict) and any(own.get(part) != first.get(part) for part in ("classes", "unit")):
                warn(
                    f"the numbers of {name[1:]!r} do not mean the same in {members[0].name} and {member.name}: compare "
                    f"their attrs[{name!r}]. Tables that go to md.convert together get the same classes and units."
                )
                break
    return members


def _opened(path: str, write: bool, io: str, dim: int | None) -> Member:
    try:
        table = _read_by(io, open_table(path, write))
    except UnmappableError as error:
        command = f"memmapdict merge SOURCE... -o STORE{' --stack' * (dim is not None)}"
        route = f"`{command}`{', or md.convert(source, store_path)' * (dim is None)}"
        raise reworded(error, advice=f"Copy them all into one store with {route}.") from None
    return _whole(path, table)


def _whole(path: str, table: Source) -> Member:
    return Member(path, table, table.schema, None, table.rows, True)


def _members(
    items: Iterable[PathLike | MemmapDict], write: bool, backend: str | None, opened: Callable[[str], Member]
) -> tuple[list[Member], str]:
    """Also returns the backend: the one that is given, or else that of the first handle."""
    members = []
    for position, item in enumerate(items):
        if isinstance(item, MemmapDict):
            name = f"member {position} ({item.path or 'a join'})"
            if write and not all(table.writable for table in tables_of(item)):
                raise PermissionError(f'{name} cannot be written, and mode is "r+"')
            members.append(member_of(name, item._plan, item._rows))
            backend = backend or item._plan.backend_name
        else:
            members.append(opened(absolute(item)))
    if not members:
        raise ValueError("there are no stores to join: the list is empty")
    return members, backend or "torch"
