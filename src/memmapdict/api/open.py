"""`open`, `stack`, `concat` and `zip`: from paths and URLs, in whatever format, to handles."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from memmapdict import system
from memmapdict.api.urls import members_at, open_url, open_urls, refreshed
from memmapdict.batch.backends import BackendName, check_backend
from memmapdict.container.members import member_of, whole_member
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
from memmapdict.remote.access import Access
from memmapdict.schema import Schema, as_schema
from memmapdict.schema.meaning import meanings
from memmapdict.system.paths import PathLike, absolute, is_url

Mode = Literal["r", "r+"]
Io = Literal["mmap", "pread"]
Members = PathLike | Iterable[PathLike | MemmapDict]


def open(
    path: PathLike,
    mode: Mode = "r",
    *,
    backend: BackendName = "torch",
    io: Io = "mmap",
    schema: Any = None,
    cache: PathLike | None = None,
    cache_size: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> MemmapDict:
    """Open a store, or map a file of another format where it lies. It is checked whole, and nothing on disk changes.

    `.pt` and `.safetensors` files, sharded checkpoints, and tensordict's directories and archives open read-only. A
    `.npy` file, or a folder of them, can be overwritten too.

    A store, a `.npy` file or a `.safetensors` file at a URL opens read-only. Each read fetches the bytes that it needs
    into a cache on this machine, and gives a copy.

    Args:
        path: A store's directory, or a file or a directory of another format; or a URL that starts with `s3://`,
            `gs://`, `az://`, `http://` or `https://`.
        mode: `"r"` to read, or `"r+"` to write too.
        backend: What batches are made of: `"torch"` for TensorDicts, or `"numpy"` for dicts of arrays.
        io: `"mmap"`, or `"pread"` to read batches by system calls, as suits a network file system.
        schema: Describes `path` as raw bytes: one file, or a directory of the files that the schema names.
        cache: For a URL, the cache's directory. By default `$MEMMAPDICT_CACHE`, or `~/.cache/memmapdict`.
        cache_size: For a URL, the most that the cache may hold: bytes, or a text such as `"20GB"`.
        storage_options: For a URL, the service's settings, such as its endpoint, its keys or a token.

    Returns:
        A handle on the rows that are there now. `refresh()` takes in later ones.

    Raises:
        FileNotFoundError: Nothing is at `path`.
        FormatError: It is damaged, unfinished, or cannot be mapped. The message says what to do.
        PermissionError: `mode` is `"r+"`, and it cannot be written or is in a format that is read-only. Or the
            service refuses the credentials.
        ConnectionError: The service did not answer, though it was asked several times.

    Example:
        >>> md.save("digits", {"label": [7, 0, 4]}).close()
        >>> md.open("digits")["label"].tolist()
        [7, 0, 4]
        >>> np.save("plain.npy", np.eye(2))
        >>> md.open("plain.npy", backend="numpy")[1]["data"]
        array([0., 1.])
    """
    check_backend(backend)
    _check_io(io)
    if is_url(path):
        described = None if schema is None else _raw_schema(schema)
        source = open_url(path, _writes(mode), Access(storage_options, cache, cache_size), described)
    elif schema is None:
        source = open_table(absolute(path), _writes(mode))
    else:
        source = _open_raw(absolute(path), _writes(mode), schema)
    for table in _mapped(_read_by(io, source)):
        table.map_all()
    return MemmapDict(Plan(source, backend))


def stack(
    source: Members,
    dim: int = 0,
    mode: Mode = "r",
    *,
    backend: BackendName | None = None,
    io: Io = "mmap",
    cache: PathLike | None = None,
    cache_size: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> MemmapDict:
    """Join stores of one batch size along a new batch dim. Nothing is copied.

    Args:
        source: A path prefix, a folder of stores or a glob, whose matches are taken in natural order; or a list of
            paths and handles. Each path may be a URL, and one in a bucket may be a prefix, a folder or a glob too.
        dim: Where the new dim goes among the batch dims.
        mode: `"r"` or `"r+"`, for the paths. A handle keeps its own.
        backend: `"torch"` or `"numpy"`. By default that of the first handle, or else torch.
        io: `"mmap"` or `"pread"`, as in `open`, for the paths. A handle keeps its own.
        cache: For URLs, as in `open`.
        cache_size: For URLs, as in `open`.
        storage_options: For URLs, as in `open`.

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
    return _join(source, dim, mode, backend, io, Access(storage_options, cache, cache_size))


def concat(
    source: Members,
    mode: Mode = "r",
    *,
    backend: BackendName | None = None,
    io: Io = "mmap",
    cache: PathLike | None = None,
    cache_size: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> MemmapDict:
    """Join stores end to end along their first batch dim. Nothing is copied.

    Args:
        source: A path prefix, a folder of stores or a glob, whose matches are taken in natural order; or a list of
            paths and handles. Each path may be a URL, and one in a bucket may be a prefix, a folder or a glob too.
        mode: `"r"` or `"r+"`, for the paths. A handle keeps its own.
        backend: `"torch"` or `"numpy"`. By default that of the first handle, or else torch.
        io: `"mmap"` or `"pread"`, as in `open`, for the paths. A handle keeps its own.
        cache: For URLs, as in `open`.
        cache_size: For URLs, as in `open`.
        storage_options: For URLs, as in `open`.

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
    return _join(source, None, mode, backend, io, Access(storage_options, cache, cache_size))


def zip(
    *stores: PathLike | MemmapDict,
    mode: Mode = "r",
    backend: BackendName | None = None,
    io: Io = "mmap",
    cache: PathLike | None = None,
    cache_size: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> MemmapDict:
    """Put the keys of several stores side by side, over the same rows. Nothing is copied.

    Groups of one name are merged. Episodes end where they do in the first store.

    Args:
        *stores: Paths, URLs and handles of one batch size. A handle may be any view or join.
        mode: `"r"` or `"r+"`, for the paths. A handle keeps its own.
        backend: `"torch"` or `"numpy"`. By default that of the first handle, or else torch.
        io: `"mmap"` or `"pread"`, as in `open`, for the paths. A handle keeps its own.
        cache: For URLs, as in `open`.
        cache_size: For URLs, as in `open`.
        storage_options: For URLs, as in `open`.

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
    _check_io(io)
    members, name = _members(listed, write, backend, io, Access(storage_options, cache, cache_size))
    return MemmapDict(Plan(zipped(members), name))


def _mapped(source: Source) -> list[MappedTable]:
    """Those on files of their own. The cache is on a local disk, and is mapped when it is first needed."""
    return [table for table in source.tables() if isinstance(table, MappedTable) and not is_url(table.path)]


def _check_io(io: str) -> None:
    if io not in ("mmap", "pread"):
        raise ValueError(f'io must be "mmap" or "pread", not {io!r}')


def _read_by(io: str, source: Source) -> Source:
    for table in _mapped(source) if io == "pread" else ():
        table.use_pread()
    return source


def _writes(mode: str) -> bool:
    if mode not in ("r", "r+"):
        raise ValueError(f'mode must be "r" or "r+", not {mode!r}. A new store comes from md.create or md.save.')
    return mode == "r+"


def open_table(path: str, write: bool, access: Access | None = None) -> Source:
    """`path` is absolute, or a URL."""
    if is_url(path):
        return open_url(path, write, access or Access())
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
    return open_raw(path, write, _raw_schema(schema))


def _raw_schema(schema: Any) -> Schema:
    if isinstance(schema, str) and re.fullmatch(r"[a-z]+[0-9]\w*(\[.*\])?", schema) and not os.path.exists(schema):
        raise ValueError(f'a schema gives each leaf a key, as in schema={{"data": "{schema}"}}')
    return as_schema(schema)


def _members_of(pattern: Pattern) -> list[str]:
    from memmapdict.formats.registry import members_of

    return members_of(pattern)


def _join(source: Members, dim: int | None, mode: str, backend: str | None, io: str, access: Access) -> MemmapDict:
    write = _writes(mode)
    if backend is not None:
        check_backend(backend)
    _check_io(io)
    if isinstance(source, str | os.PathLike):
        pattern = source if is_url(source) else Pattern.of(source)

        def find(known: list[Member]) -> list[Member]:
            by_path = {member.name: member for member in known}
            with _advising_merge(dim):
                if isinstance(pattern, str):
                    return members_at(pattern, write, access, by_path)
                paths = _members_of(pattern)
                return [by_path[path].refreshed() if path in by_path else _opened(path, write, io) for path in paths]

        return MemmapDict(Plan(Joined(_alike(find([])), dim, find), backend or "torch"))
    if isinstance(source, MemmapDict):
        raise TypeError("give a list of stores to join, not one store")
    if isinstance(source, set | frozenset):
        raise TypeError("a set has no order. Give a list of the stores to join.")
    with _advising_merge(dim):
        members, backend = _members(source, write, backend, io, access)
    return MemmapDict(Plan(join(_alike(members), dim, refreshed), backend))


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


@contextlib.contextmanager
def _advising_merge(dim: int | None) -> Iterator[None]:
    try:
        yield
    except UnmappableError as error:
        command = f"memmapdict merge SOURCE... -o STORE{' --stack' * (dim is not None)}"
        route = f"`{command}`{', or md.convert(source, store_path)' * (dim is None)}"
        raise reworded(error, advice=f"Copy them all into one store with {route}.") from None


def _opened(path: str, write: bool, io: str) -> Member:
    return whole_member(path, _read_by(io, open_table(path, write)))


def _members(
    items: Iterable[PathLike | MemmapDict], write: bool, backend: str | None, io: str, access: Access
) -> tuple[list[Member], str]:
    """Also returns the backend: the one that is given, or else that of the first handle."""
    members, items = [], list(items)
    remote = open_urls(list(filter(is_url, items)), write, access)
    for position, item in enumerate(items):
        if isinstance(item, MemmapDict):
            name = f"member {position} ({item.path or 'a join'})"
            if write and not all(table.writable for table in tables_of(item)):
                raise PermissionError(f'{name} cannot be written, and mode is "r+"')
            members.append(member_of(name, item._plan, item._rows))
            backend = backend or item._plan.backend_name
        elif is_url(item):
            members.append(whole_member(str(remote[item].path), remote[item]))
        else:
            members.append(_opened(absolute(item), write, io))
    if not members:
        raise ValueError("there are no stores to join: the list is empty")
    return members, backend or "torch"
