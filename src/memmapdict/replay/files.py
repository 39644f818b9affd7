"""The folder that makes a ring a buffer: its settings, and its arrays. docs/reference/replay.md has the format."""

from __future__ import annotations

import json
import math
import os
from typing import Any, NamedTuple

import numpy as np

from memmapdict import system
from memmapdict.batch.arguments import check_float, check_int
from memmapdict.disk import names, npy
from memmapdict.disk.buffer_arrays import LINKS, array_file
from memmapdict.disk.folder import Folder, LocalFolder, Readable
from memmapdict.disk.leaves import LeafFile
from memmapdict.errors import FormatError
from memmapdict.kernels import sumtree
from memmapdict.kernels.types import Array
from memmapdict.replay import codecs
from memmapdict.system.memory_map import map_bytes

FOLDER, SETTINGS = names.REPLAY, names.SETTINGS
#: The formats after 1. A buffer has one only if it needs to, so that a release that would ignore that part refuses it.
WITH_LIMIT, WITH_CODECS = 2, 3
_MOST_BYTES = 1 << 20
MOST_ENVS = 1 << 20
#: The words of `counters`. HIGHEST is a float64.
BUSY, HIGHEST, TAILS, SAMPLED = range(4)


class Limit(NamedTuple):
    """The ratio that a buffer keeps to, once it has `min_size` rows. Either side may be `slack` rows ahead."""

    samples_per_insert: float
    min_size: int = 1
    slack: int = 256

    @staticmethod
    def checked(samples_per_insert: Any, min_size: Any, slack: Any) -> dict[str, Any]:
        """Those of the arguments that are not None."""
        given: dict[str, Any] = {}
        if samples_per_insert is not None:
            ratio = given["samples_per_insert"] = check_float("samples_per_insert", samples_per_insert)
            if not 1e-6 <= ratio <= 1e6:
                raise ValueError(f"samples_per_insert must be from 0.000001 to 1,000,000, not {samples_per_insert}")
        if min_size is not None:
            given["min_size"] = check_int("min_size", min_size)
        if slack is not None:
            given["slack"] = check_int("slack", slack, least=0)
        return given


class Settings(NamedTuple):
    """What is fixed when a buffer is made. Only a prioritized buffer has `alpha`, and only one of episodes `envs`."""

    alpha: float | None
    envs: int | None
    limit: Limit | None = None
    #: For the schema that is still to come, if the buffer was made with none.
    choices: codecs.Choices | None = None

    def write(self, directory: str) -> None:
        limit = self.limit._asdict() if self.limit else {}
        chosen = {"codecs": codecs.to_json(self.choices)} if self.choices else {}
        version = WITH_CODECS if chosen else WITH_LIMIT if limit else 1
        text = json.dumps({"format": version, "alpha": self.alpha, "envs": self.envs, **limit, **chosen}) + "\n"
        with system.File(f"{directory}/{SETTINGS}", os.O_WRONLY | os.O_CREAT | os.O_EXCL) as file:
            system.write(file, text.encode(), 0)

    @classmethod
    def read(cls, folder: Folder, capacity: int) -> Settings:
        path = f"{folder.path}/{SETTINGS}"
        folder.check_inside(FOLDER)
        try:
            with folder.open(SETTINGS) as file:
                found = json.loads(file.read(min(file.size, _MOST_BYTES)))
            version = found["format"]
            if type(version) is int and version > WITH_CODECS:
                raise FormatError(
                    f"{path} has format {version}, which is newer than this memmapdict", advice="Upgrade."
                )
            alpha, envs = found["alpha"], found["envs"]
            given = Limit.checked(*map(found.get, Limit._fields))
            limited = version == WITH_LIMIT or (version == WITH_CODECS and given)
            limit = Limit(*(given[name] for name in Limit._fields)) if limited else None
            chosen = codecs.from_json(found["codecs"]) if version == WITH_CODECS else None
        except (FileNotFoundError, NotADirectoryError):
            raise FormatError(f"{path} is missing. Was the copy interrupted? md.open still reads the rows.") from None
        except (ValueError, OverflowError, RecursionError, KeyError, TypeError):
            version = alpha = envs = limit = chosen = None
        if (
            version not in (1, WITH_LIMIT, WITH_CODECS)
            or not (alpha is None or (type(alpha) in (int, float) and 0 <= alpha < math.inf))
            or not (envs is None or (type(envs) is int and 1 <= envs <= MOST_ENVS))
            or (limit and limit.min_size > capacity)
        ):
            raise FormatError(f"{path} is damaged. md.open still reads the rows.")
        return cls(alpha, envs, limit, chosen)


def fixed_arrays(settings: Settings, capacity: int) -> dict[str, tuple[LeafFile, int]]:
    """The arrays whose size never changes, each with its number of rows."""
    found = [(array_file("counters", "int64"), 8)]
    if settings.alpha is not None:
        leaves = sumtree.padded(capacity)
        found += [(array_file("priorities", "float64"), leaves)]
        found += [(array_file("tree", "float64"), sumtree.node_count(leaves))]
    if settings.envs is not None:
        found += [(LINKS, capacity), (array_file("envs", "int64", 3), settings.envs)]
    return {file.key[0]: (file, rows) for file, rows in found}


def create_files(directory: str, settings: Settings, capacity: int) -> None:
    for file, rows in fixed_arrays(settings, capacity).values():
        file.create(directory, rows, rows, sparse=False)
    settings.write(directory)


def check_rows(file: LeafFile, opened: Readable, rows: int) -> int:
    """Raise unless it is this kind of file, and has room for so many rows. Returns the rows that its header states."""
    if opened.size < file.size(rows):
        raise FormatError(
            f"{opened.path}: the buffer needs {file.size(rows):,} bytes, the file has {opened.size:,}. "
            "Was the copy interrupted?"
        )
    try:
        return file.rows_in_header(opened)
    except FormatError:  # once may be a header that a writer was in the middle of
        return file.rows_in_header(opened)


def check_array(folder: Folder, file: LeafFile, rows: int) -> None:
    """Raise unless one of the `fixed_arrays` has just its number of rows."""
    with file.open_in(folder) as opened:
        if (stated := check_rows(file, opened, rows)) != rows:
            raise FormatError(f"{opened.path} has {stated:,} rows, not {rows:,}. Is it another buffer's?")


def map_rows(directory: str, file: LeafFile, rows: int, writable: bool) -> Array:
    """The bytes of a file's first rows."""
    with file.open(directory, os.O_RDWR if writable else os.O_RDONLY) as opened:
        check_rows(file, opened, rows)
        size = file.size(rows)
        if writable and opened.used_bytes() < size:  # as after `cp --sparse`
            system.allocate(opened, 0, size)
        return map_bytes(opened, size, writable)[npy.DATA_OFFSET :][: rows * file.row_bytes]


def map_array(directory: str, file: LeafFile, rows: int, writable: bool) -> Array:
    check_array(LocalFolder(directory), file, rows)
    return map_rows(directory, file, rows, writable).view(np.dtype(file.descr)).reshape(rows, *file.shape)


def map_arrays(directory: str, settings: Settings, capacity: int, writable: bool) -> dict[str, Array]:
    return {name: map_array(directory, *each, writable) for name, each in fixed_arrays(settings, capacity).items()}
