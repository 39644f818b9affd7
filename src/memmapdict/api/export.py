"""`export`: a store in another format."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, Literal, get_args

from memmapdict import system
from memmapdict.api.sources import Keys, arranged_for_copy, check_unchanged, located, progress_bar, reading, refuse_url
from memmapdict.container.memmapdict import MemmapDict
from memmapdict.disk.discovery import is_native
from memmapdict.errors import SchemaError
from memmapdict.formats import minari, registry, zarr_tree
from memmapdict.formats.arrangement import enumerated
from memmapdict.formats.entry_copier import EntryCopier
from memmapdict.replay.episodes import EpisodeBuffer
from memmapdict.schema.field import LISTS_ADVICE
from memmapdict.system.paths import PathLike, absolute
from memmapdict.system.publish import publish

ExportFormat = Literal["tensordict", "safetensors", "npz", "hdf5", "minari", "parquet", "arrow", "zarr"]
EXPORTS: dict[str, registry.Format] = {name: getattr(registry, name.upper()) for name in get_args(ExportFormat)}


def export(
    store_or_path: PathLike | MemmapDict | EpisodeBuffer,
    path: PathLike,
    *,
    format: ExportFormat | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Write a store in another format, all or nothing and in bounded memory.

    Parquet and Arrow get a row for each element of the batch. Groups are structs, the masks in `is_null` are nulls,
    times and categories have their own types, and class names and images are those of Hugging Face's `datasets`.
    A value that was written over a null is exported, with a warning.

    Minari takes episodes with the keys `obs`, `next_obs`, `action`, `reward`, `terminated` and `truncated`. Other keys
    go to its infos. The first and the third are needed; a warning says what stands in for any other that is missing.

    Args:
        store_or_path: A store, a view, a join, or any one file or directory that `convert` reads, by its path or
            its URL. For Minari: a view of episodes, an `EpisodeBuffer`, or a store whose `episodes()` needs no
            argument.
        path: The file to make, or for tensordict, Zarr and Minari the directory.
        format: `"tensordict"`, `"safetensors"`, `"npz"`, `"hdf5"`, `"parquet"`, `"arrow"`, `"zarr"` or `"minari"`. By
            default the suffix tells: `.safetensors`, `.npz`, `.h5` or `.hdf5`, `.parquet`, `.arrow` or `.feather`,
            `.zarr`, and `.tdz` or none for tensordict's archive or directory.
        overwrite: Replace a file at `path`, or a directory that holds only that format, with its modes kept.
        storage_options: How to reach a URL, as in `open`.

    Raises:
        SchemaError: The format cannot hold some leaves, which are named.
        FormatError: The source is damaged, or has entries that cannot be stored.
        ImportError: The format's extra is not installed.
        FileExistsError: Something is at `path` that may not be replaced.
        ValueError: The format is unknown, or the suffix names another. For Minari, also: an episode is empty, or
            a step's `next_obs` is not the next step's `obs`.

    Example:
        >>> store = md.save("digits", {"label": [7, 0, 4]})
        >>> md.export(store[:2], "first.npz")
        >>> with np.load("first.npz") as arrays:
        ...     arrays["label"]
        array([7, 0])
    """
    export_keys(store_or_path, path, None, format, overwrite, storage_options)


def export_keys(
    store_or_path: PathLike | MemmapDict | EpisodeBuffer | registry.Series,
    path: PathLike,
    keys: Keys,
    format: str | None,
    overwrite: bool,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """`export`, of the keys chosen as in `convert`."""
    refuse_url(path, "Export to a path, and upload the result. A store itself goes to a bucket with md.copy.")
    target = os.path.realpath(absolute(path))
    kind = _export_format(absolute(path), format)
    store_or_path = located(store_or_path, storage_options)
    if kind is registry.MINARI:
        return _export_minari(store_or_path, target, keys, overwrite)
    module = kind.load()
    with reading(store_or_path, keys) as contents:
        advice = LISTS_ADVICE if isinstance(store_or_path, MemmapDict) else "Convert the other keys to a store first."
        arranged = arranged_for_copy(contents, keys, None, advice)
        if refused := module.check(arranged):
            raise SchemaError(f"{kind.module} cannot hold all the leaves: {enumerated(refused)}. Export the others.")
        is_file = registry.by_suffix(target) is kind or kind not in (registry.TENSORDICT, registry.ZARR)
        directory = None if is_file else kind

        def write(draft: str) -> None:
            with (
                system.needing_space(os.path.dirname(target), arranged.nbytes),
                progress_bar(target, arranged.nbytes) as progress,
            ):
                module.write(arranged, draft, EntryCopier(contents.path, os.path.dirname(draft), progress))
            check_unchanged(contents)

        publish(target, write, lambda: _check_free(target, directory, overwrite))


def _export_minari(source: object, target: str, keys: Keys, overwrite: bool) -> None:
    from memmapdict.api.export_episodes import steps_of  # only now, since they import h5py
    from memmapdict.formats.minari_export import Writer

    with steps_of(source, keys) as steps:
        writer = Writer(steps, target)

        def write(draft: str) -> None:
            with (
                system.needing_space(os.path.dirname(target), writer.nbytes),
                progress_bar(target, writer.nbytes) as progress,
            ):
                writer.write(draft, progress)

        publish(target, write, lambda: _check_free(target, registry.MINARI, overwrite))


def _check_free(path: str, directory: registry.Format | None, overwrite: bool) -> bool:
    """Raise unless a file, or a `directory` of that format, may go to `path`. Returns whether it replaces one."""
    if not os.path.lexists(path) or (directory and os.path.isdir(path) and not os.listdir(path)):
        return False
    kind, is_replaceable = {
        None: ("file", os.path.isfile),
        registry.TENSORDICT: ("tensordict directory", _is_only_tensordict),
        registry.ZARR: ("Zarr folder and nothing else", zarr_tree.is_only_zarr),
        registry.MINARI: ("Minari dataset and nothing else", minari.is_only_dataset),
    }[directory]
    if not is_replaceable(path):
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
    choices = ", ".join(map(repr, EXPORTS))
    if name is None and suffix.lower() == ".zarr":  # which `by_suffix` does not know, since a store may be named so
        return registry.ZARR
    if name is None:
        if suffix and named not in EXPORTS.values():
            raise ValueError(f"the suffix {suffix!r} names no format that can be written. The formats are {choices}.")
        return named or registry.TENSORDICT
    if name not in EXPORTS:
        raise ValueError(f"format must be one of {choices}, not {name!r}")
    if name == "zarr" and suffix.lower() == ".zip":
        raise ValueError("Zarr is written as a folder, not as a zip archive. Leave the suffix '.zip' out.")
    if named not in (None, EXPORTS[name]):
        raise ValueError(f"the format is {name!r}, but the suffix {suffix!r} names another")
    return EXPORTS[name]
