"""A folder of `.npy` files. Each is a leaf, each folder with some in it is a group, and other files do not count."""

from __future__ import annotations

import collections
import contextlib
import glob
import os

from memmapdict.disk import names
from memmapdict.disk.discovery import is_native
from memmapdict.errors import FormatError
from memmapdict.formats import npy
from memmapdict.formats.blobs import Blob, FileVersion
from memmapdict.formats.entries import Contents, Refused
from memmapdict.schema import Key
from memmapdict.schema.keys import natural

#: How many folders are looked into for a first array, so that opening the wrong directory fails at once.
_MOST_SEARCHED = 200
#: How the name of a sharded checkpoint's index ends, the preferred first. A folder that has one is that checkpoint.
INDEX_ENDINGS = (".safetensors.index.json", ".bin.index.json")


def indexes_in(path: str) -> list[str]:
    found = (sorted(glob.glob(f"*{ending}", root_dir=path)) for ending in INDEX_ENDINGS)
    return next(filter(None, found), [])


def has_arrays(path: str) -> bool:
    waiting = collections.deque([path])
    for _ in range(_MOST_SEARCHED):
        if not waiting:
            break
        with contextlib.suppress(OSError):
            for entry in _listing(waiting.popleft()):
                if not entry.is_dir():
                    return True
                if len(waiting) < _MOST_SEARCHED and not is_native(entry.path):
                    waiting.append(entry.path)
    return False


def read(contents: Contents) -> None:
    _walk(contents, (), [os.path.realpath(contents.path)], contents.path)
    if store := store_around(contents):
        raise FormatError(f"{contents.path} is a group of the store {store}, which has its true length. Open that.")


def store_around(contents: Contents) -> str | None:
    """The store whose leaves these files are."""
    parent = os.path.dirname(path := os.path.realpath(contents.path))
    while parent != os.path.dirname(parent) and not os.path.isfile(f"{parent}/{names.SCHEMA}"):
        parent = os.path.dirname(parent)
    if os.path.relpath(path, parent).startswith(names.REPAIR):
        return None
    return parent if os.path.isfile(f"{parent}/{names.STATE}") and all(map(_is_leaf_file, contents.files)) else None


def _is_leaf_file(file: FileVersion) -> bool:
    """Whether its data starts at byte 4,096, as in a store."""
    return Blob.whole(file).read(2, 8) == (4096 - 10).to_bytes(2, "little")


def _listing(path: str) -> list[os.DirEntry[str]]:
    with os.scandir(path) as entries:
        return [one for one in entries if not one.name.startswith(".") and (one.name.endswith(".npy") or one.is_dir())]


def _walk(contents: Contents, key: Key, within: list[str], path: str) -> None:
    contents.enter(key)
    for entry in sorted(_listing(path), key=lambda entry: natural(entry.name)):
        if not entry.is_dir():
            try:
                contents.files.append(FileVersion.of(entry.path))
            except FileNotFoundError:
                raise FormatError(f"{entry.path} is a link to nothing") from None
            npy.add_file(contents, (*key, entry.name.removesuffix(".npy")), Blob.whole(contents.files[-1]))
        elif is_native(entry.path):
            contents.add((*key, entry.name), Refused("is a store of its own"))
        elif (real := os.path.realpath(entry.path)) not in within and entry.name != "lost+found":
            _walk(contents, (*key, entry.name), [*within, real], entry.path)
