"""The files of a table that lies in a folder: shards, Hive's partitions, or a dataset that Hugging Face saved."""

from __future__ import annotations

import glob
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote_to_bytes

from memmapdict import system
from memmapdict.disk.discovery import _warn_of_missing, is_native
from memmapdict.errors import FormatError, warn
from memmapdict.formats.blobs import FileVersion
from memmapdict.formats.json_files import read_json
from memmapdict.schema.keys import natural

PARQUET_SUFFIXES, ARROW_SUFFIXES = (".parquet", ".pq", ".parq"), (".arrow", ".feather", ".arrows", ".ipc")
#: How many entries are looked at for a first file, so that opening the wrong directory fails at once.
_MOST_SEARCHED = 2000
#: Tables in which only a log says which files count, by what marks their folders.
_LOGGED = {"_delta_log": "a Delta", "metadata/*.metadata.json": "an Iceberg", ".hoodie": "a Hudi"}
#: Hidden files, Spark's own, and the results that Hugging Face's `map` leaves beside a dataset.
_IGNORED = re.compile(r"\..*|_[^=]*|cache-[0-9a-f]{16}.*\.arrow", re.DOTALL)
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def is_parquet(path: str) -> bool:
    with system.File(path) as file:
        return file.read(4) == b"PAR1"


def first_file(folder: str) -> str | None:
    """One of a table's files, if the folder has any."""
    return next(filter(_is_table, itertools.islice(_walk(folder), _MOST_SEARCHED)), None)


def files_of(sources: Sequence[str]) -> list[tuple[str, dict[str, str | None]]]:
    """The files in order, each with the values that its folders' names give to columns, as `year=2024` does."""
    paths = [path for source in sources for path in (_files_in(source) if os.path.isdir(source) else [source])]
    root = os.path.commonpath(sources)
    if len(sources) == 1:
        _warn_of_splits(root, paths)
    return [(path, dict(_partition(os.path.dirname(os.path.relpath(path, root))))) for path in paths]


def _files_in(folder: str) -> list[str]:
    if os.path.isfile(f"{folder}/dataset_dict.json"):
        split = _json(f"{folder}/dataset_dict.json")["splits"][0]
        raise FormatError(f"{folder} holds several datasets", advice=f"Convert one, such as {folder}/{split}.")
    for mark, what in _LOGGED.items():
        if glob.glob(mark, root_dir=folder):
            advice = "Load it with its own library, and give that table of pyarrow's to md.save."
            raise FormatError(f"{folder} is {what} table, whose files also hold rows that were deleted", advice=advice)
    paths = list(filter(_is_table, _walk(folder)))
    if 0 < sum(path.lower().endswith(ARROW_SUFFIXES) for path in paths) < len(paths):
        advice = f"Choose one kind with a glob, such as '{folder}/*.parquet'."
        raise FormatError(f"{folder} has both Parquet and Arrow files", advice=advice)
    for parent, inside in itertools.groupby(paths, os.path.dirname):
        _warn_of_missing(parent, list(inside))
    return paths


def _json(path: str) -> dict[str, Any]:
    return read_json(FileVersion.of(path))


def is_saved_dataset(folder: str) -> bool:
    return all(os.path.isfile(f"{folder}/{name}") for name in ("state.json", "dataset_info.json"))


def _walk(folder: str, within: tuple[str, ...] = ()) -> Iterator[str]:
    """All that is under a folder, in natural order, but for stores and what is ignored."""
    if (real := os.path.realpath(folder)) in within or is_native(folder):
        return
    if is_saved_dataset(folder):  # an earlier save may have left more files
        files = _json(f"{folder}/state.json").get("_data_files", ())
        yield from (os.path.join(folder, os.path.basename(one["filename"])) for one in files)
        return
    for name in sorted(os.listdir(folder), key=natural):
        if not _IGNORED.fullmatch(name):
            yield (path := os.path.join(folder, name))
            if os.path.isdir(path) and name != "lost+found":
                yield from _walk(path, (*within, real))


def _is_table(path: str) -> bool:
    """Hive gives its files no suffix. Spark names a folder of them as one."""
    if suffix := os.path.splitext(path)[1].lower():
        return suffix in PARQUET_SUFFIXES + ARROW_SUFFIXES and not os.path.isdir(path)
    return os.path.isfile(path) and is_parquet(path)


def _partition(folders: str) -> Iterator[tuple[str, str | None]]:
    for folder in folders.split(os.sep):
        if folder.find("=") > 0:
            try:
                name, value = (unquote_to_bytes(one).decode() for one in os.fsencode(folder).split(b"=", 1))
            except UnicodeDecodeError:
                raise FormatError(f"the name of the partition {folder!a} is not UTF-8", advice="Rename it.") from None
            yield name, None if value == _HIVE_NULL else value


def _warn_of_splits(folder: str, paths: Sequence[str]) -> None:
    """A dataset from the Hub has its test rows beside those for training."""
    found = (re.search(r"(?:^|[-/])(train|test|validation|valid|val)[-_./]", path[len(folder) :]) for path in paths)
    if len(splits := {one[1]: path for one, path in zip(found, paths, strict=True) if one}) > 1:
        example = splits.get("train") or next(iter(splits.values()))
        prefix = re.sub(r"[-_]?[0-9]+(-of-[0-9]+)?\.\w+$", "", example) if "-of-" in example else example
        message = f"{folder} has the splits {', '.join(splits)}, and all of them are taken"
        warn(f"{message}. To take one, give its files, as in {prefix!r}.", UserWarning)
