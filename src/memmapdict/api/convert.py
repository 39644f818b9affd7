"""`convert` and `export`: copying any file that can be read into a store, and a store out to other formats."""

from __future__ import annotations

import contextlib
import math
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from memmapdict import system
from memmapdict.api.open import concat
from memmapdict.api.open import open as open_store
from memmapdict.batch.backends import BackendName, check_backend
from memmapdict.container.memmapdict import MemmapDict
from memmapdict.container.new_store import handle, warn_of_lost_attrs, warn_of_lost_next_obs
from memmapdict.disk import npy, scan
from memmapdict.disk.creation import create_store
from memmapdict.disk.discovery import is_native
from memmapdict.disk.leaves import files_of
from memmapdict.disk.store import Store
from memmapdict.engine.plan import Plan
from memmapdict.errors import FormatError, SchemaError
from memmapdict.formats import native, registry, shards
from memmapdict.formats.arrangement import (
    Arrangement,
    Axis,
    Unstorable,
    arrange,
    chosen_entries,
    enumerated,
    some_of,
    warn_of_hidden_rows,
)
from memmapdict.formats.entries import Contents, Dense
from memmapdict.formats.entry_copier import EntryCopier
from memmapdict.schema import Schema
from memmapdict.schema.keys import KeyLike, printable
from memmapdict.system.paths import PathLike, absolute
from memmapdict.system.publish import publish

ExportFormat = Literal["tensordict", "safetensors", "npz", "hdf5"]
_EXPORTS = {kind.module: kind for kind in (registry.TENSORDICT, registry.SAFETENSORS, registry.NPZ, registry.HDF5)}
_Keys = Sequence[KeyLike] | str | None
_CHOOSE = "Choose the keys to take, from {others}."


def convert(
    source: PathLike | MemmapDict | Sequence[PathLike],
    path: PathLike,
    *,
    keys: Iterable[KeyLike] | str | None = None,
    axis: int | Mapping[Any, int] | None = None,
    overwrite: bool = False,
    backend: BackendName = "torch",
) -> MemmapDict:
    """Copy a file, a directory or a store into a new store, all or nothing and in bounded memory.

    Args:
        source: A path in any format that can be read, such as `.npz`, `.pt`, HDF5 or MATLAB; a store or a view; or
            shards to join end to end, as a list of paths, or a prefix, a folder or a glob in natural order.
        path: The new store's directory.
        keys: The leaves and groups to take, as keys or as paths such as "a/b". By default, all.
        axis: The axis that holds the rows: one for all the keys, or a dict by key, with 0 for those left out.
        overwrite: Replace a store at `path`, with its modes and your own files kept. Nothing else is replaced.
        backend: What batches are made of: `"torch"` for TensorDicts, or `"numpy"` for dicts of arrays.

    Returns:
        A writable handle on the new store.

    Raises:
        FormatError: The source is damaged, or has entries that cannot be stored, which are named.
        FileNotFoundError: Nothing is at `source`, and no shards match it.
        KeyError: The source lacks one of `keys`.
        SchemaError: An array has no such `axis`, or the arrays disagree on the number of rows.
        FileExistsError: Something is at `path` that may not be replaced.
        PermissionError: The store to be replaced is sealed.
        OSError: The disk is too full. The message says how much is needed.

    Example:
        >>> np.savez("scans.npz", frames=np.zeros((8, 8, 50)), gain=np.ones(3))
        >>> md.convert("scans.npz", "scans", keys=["frames"], axis=2)["frames"].shape
        torch.Size([50, 8, 8])
    """
    check_backend(backend)
    target = absolute(path)
    if (named := registry.by_suffix(target)) and not os.path.exists(target):
        advice = "To write that format, use md.export." if named in _EXPORTS.values() else "Leave the suffix out."
        raise ValueError(f"{target} is named as {named.title}, and a store is a directory. {advice}")
    chosen = keys if keys is None or isinstance(keys, str) else list(keys)
    if paths := shards.paths_of(source):
        check_apart(paths, target)
        if axis is not None or not all(map(is_native, paths)):
            return handle(convert_shards(paths, target, chosen, axis, False, overwrite), backend)
        source = concat(paths, backend="numpy")  # which keeps to one length of each store, though it may be growing
    with _reading(source, chosen) as contents:
        arranged = _arrange(contents, chosen, axis, _CHOOSE)
        if contents.batch_size is None:
            warn_of_hidden_rows(contents.path, arranged.schema)
        return handle(_store_of(target, arranged.schema, [(contents, arranged)], arranged.nbytes, overwrite), backend)


def export(
    store_or_path: PathLike | MemmapDict, path: PathLike, *, format: ExportFormat | None = None, overwrite: bool = False
) -> None:
    """Write a store in another format, all or nothing and in bounded memory.

    Args:
        store_or_path: A store, a view, a join, or any one file or directory that `convert` reads.
        path: The file to make, or for tensordict the directory.
        format: `"tensordict"`, `"safetensors"`, `"npz"` or `"hdf5"`. By default the suffix tells: `.safetensors`,
            `.npz`, `.h5` or `.hdf5`, and `.tdz` or none for tensordict's archive or directory.
        overwrite: Replace a file at `path`, or a directory that holds only a tensordict, with its modes kept.

    Raises:
        SchemaError: The format cannot hold some leaves, which are named.
        FormatError: The source is damaged, or has entries that cannot be stored.
        FileExistsError: Something is at `path` that may not be replaced.
        ValueError: The format is unknown, or the suffix names another.

    Example:
        >>> store = md.save("digits", {"label": [7, 0, 4]})
        >>> md.export(store[:2], "first.npz")
        >>> with np.load("first.npz") as arrays:
        ...     arrays["label"]
        array([7, 0])
    """
    export_keys(store_or_path, path, None, format, overwrite)


def export_keys(
    store_or_path: PathLike | MemmapDict,
    path: PathLike,
    keys: _Keys,
    format: str | None,
    overwrite: bool,
) -> None:
    """`export`, of the keys chosen as in `convert`."""
    target = os.path.realpath(absolute(path))
    kind = _export_format(absolute(path), format)
    module = kind.load()
    with _reading(store_or_path, keys) as contents:
        arranged = _arrange(contents, keys, None, "Convert the other keys to a store first.")
        if refused := module.check(arranged):
            raise SchemaError(f"{kind.module} cannot hold all the leaves: {enumerated(refused)}. Export the others.")
        directory = kind is registry.TENSORDICT and registry.by_suffix(target) is not kind

        def write(draft: str) -> None:
            with (
                system.needing_space(os.path.dirname(target), arranged.nbytes),
                _progress(target, arranged.nbytes) as progress,
            ):
                module.write(arranged, draft, EntryCopier(contents.path, os.path.dirname(draft), progress))
            _check_unchanged(contents)

        publish(target, write, lambda: _check_free(target, directory, overwrite))


def check_apart(paths: Iterable[PathLike], output: PathLike) -> None:
    """A prefix may match the output of an earlier run, whose rows would then be there twice."""
    if os.path.realpath(absolute(output)) in map(os.path.realpath, paths):
        raise ValueError(f"{output} is one of the sources. Choose another path, or leave it out of them.")


def convert_shards(paths: Sequence[str], target: str, keys: _Keys, axis: Axis, stack: bool, overwrite: bool) -> Store:
    """Copy sources into one store. One is open at a time: each is looked at, and then opened again to be copied."""
    schemas, nbytes = [], 0
    for path in paths:
        with _reading(path, keys) as contents:
            arranged = _arrange(contents, keys, axis, _CHOOSE)
        schemas.append(arranged.schema)
        nbytes += arranged.nbytes
    joined = shards.joined(paths, schemas, stack)
    warn_of_lost_attrs(MemmapDict(Plan(joined, "numpy")))

    def parts() -> Iterator[tuple[Contents, Arrangement]]:
        for path, schema in zip(paths, schemas, strict=True):
            with contextlib.ExitStack() as closing:
                with warnings.catch_warnings(action="ignore"):  # they were given above
                    contents = closing.enter_context(_reading(path, keys))
                    arranged = _arrange(contents, keys, axis, _CHOOSE)
                if (arranged.schema.fields, arranged.schema.batch_size) != (schema.fields, schema.batch_size):
                    raise FormatError(f"{path} was changed while the shards were being copied")
                yield contents, arranged

    schema = joined.schema._with(joined.rows.shape, joined.schema.attrs)
    return _store_of(target, schema, parts(), nbytes, overwrite)


def _store_of(
    target: str, schema: Schema, parts: Iterable[tuple[Contents, Arrangement]], nbytes: int, overwrite: bool
) -> Store:
    """Make a store of the rows of each part, one after another."""

    def fill(directory: str) -> None:
        done, inner = 0, math.prod((schema.batch_size or ())[1:])
        with _progress(target, nbytes) as progress:
            for contents, arranged in parts:
                copier, first = EntryCopier(contents.path, directory, progress), done // (inner or 1)
                for key, files in files_of(schema).items():
                    leaf = arranged.leaves[key]
                    if isinstance(leaf, Dense):
                        with files.rows.open(directory, os.O_RDWR) as file:
                            copier.write(leaf, file, npy.DATA_OFFSET + first * files.rows.row_bytes)
                    else:
                        files.write(directory, first, copier.blocks(leaf))
                _check_unchanged(contents)
                done += math.prod(arranged.schema.batch_size or ())

    return create_store(target, schema, overwrite=overwrite, sync=True, finish=fill)


def _arrange(contents: Contents, keys: Iterable[KeyLike] | str | None, axis: Axis, advice: str) -> Arrangement:
    try:
        return arrange(contents, keys, axis)
    except Unstorable as error:
        advice = advice.format(others=some_of(error.others))
        raise FormatError(error.problem, place=error.place, advice=advice) from None


def _check_free(path: str, directory: bool, overwrite: bool) -> bool:
    """Raise unless an export may be put at `path`. Returns whether it replaces another."""
    if not os.path.lexists(path) or (directory and os.path.isdir(path) and not os.listdir(path)):
        return False
    if not (_is_only_tensordict(path) if directory else os.path.isfile(path)):
        kind = "tensordict directory" if directory else "file"
        raise FileExistsError(f"{path} exists and is not a {kind}, so it is left alone. Choose another path.")
    if not overwrite:
        raise FileExistsError(f"{path} exists. Choose another path, or pass overwrite=True.")
    return True


def _is_only_tensordict(path: str) -> bool:
    """Whether replacing this directory would lose nothing but a tensordict."""
    if not os.path.isfile(f"{path}/meta.json") or is_native(path):
        return False
    own = ("meta.json", "other.pickle", "pickle.pkl")
    if not all(name in own or name.endswith(".memmap") for _, _, files in os.walk(path) for name in files):
        return False
    with open(f"{path}/meta.json", "rb") as file:
        return b'"_type"' in file.read()


def _export_format(path: str, name: str | None) -> registry.Format:
    named, suffix = registry.by_suffix(path), os.path.splitext(path)[1]
    choices = ", ".join(map(repr, _EXPORTS))
    if name is None:
        if suffix and named not in _EXPORTS.values():
            raise ValueError(f"the suffix {suffix!r} names no format that can be written. The formats are {choices}.")
        return named or registry.TENSORDICT
    if name not in _EXPORTS:
        raise ValueError(f"format must be one of {choices}, not {name!r}")
    if named not in (None, _EXPORTS[name]):
        raise ValueError(f"the format is {name!r}, but the suffix {suffix!r} names another")
    return _EXPORTS[name]


@contextlib.contextmanager
def _reading(source: object, keys: _Keys) -> Iterator[Contents]:
    if isinstance(source, MemmapDict):
        contents = native.contents_of(source, choosing=keys is not None)
        warn_of_lost_attrs(source)
        warn_of_lost_next_obs(source, chosen_entries(contents, keys)[0])
        yield contents
    elif not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"the source is a path or a store, not a {type(source).__name__}. Join several stores with md.concat, "
            "and put data that is in memory in a store with md.save."
        )
    elif is_native(path := absolute(source)):
        with open_store(path, backend="numpy") as store, _reading(store, keys) as contents:
            yield contents
    else:
        with registry.reading(path, registry.detect(path)) as contents:
            yield contents


def _check_unchanged(contents: Contents) -> None:
    for file in contents.files:
        file.check_in_place()


def _progress(path: str, total: int) -> contextlib.AbstractContextManager[scan.Advance]:
    return scan.progress(printable(os.path.basename(path)), total, always=True)
