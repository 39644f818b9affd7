"""A folder of `.npy` files. Each is a leaf, each folder with some in it is a group, and other files do not count."""

from __future__ import annotations

import collections
import contextlib

from memmapdict.disk import names
from memmapdict.errors import FormatError
from memmapdict.formats import npy, places
from memmapdict.formats.blobs import Blob, FileVersion
from memmapdict.formats.entries import Contents, Refused
from memmapdict.schema import Key
from memmapdict.schema.keys import natural
from memmapdict.system.paths import with_slashes

#: How many folders are looked into for a first array, so that opening the wrong directory fails at once.
_MOST_SEARCHED = 200
#: How the name of a sharded checkpoint's index ends, the preferred first. A folder that has one is that checkpoint.
INDEX_ENDINGS = (".safetensors.index.json", ".bin.index.json")
_USUAL_INDEXES = (
    "model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors.index.json",
    "pytorch_model.bin.index.json",
)


def indexes_in(path: str) -> list[str]:
    """Their paths. A web server is asked for the usual names."""
    try:
        paths = [item.path for item in places.listing(path)]
    except PermissionError:
        if isinstance(path, places.Url):
            raise
        paths = []
    if not places.can_list(path):
        paths = list(filter(places.is_file, places.inside(path, _USUAL_INDEXES)))
    found = (sorted(one for one in paths if one.endswith(ending)) for ending in INDEX_ENDINGS)
    return next(filter(None, found), [])


def has_arrays(path: str) -> bool:
    waiting = collections.deque([path])
    for _ in range(_MOST_SEARCHED):
        if not waiting:
            break
        with contextlib.suppress(PermissionError if isinstance(path, places.Url) else OSError):
            for item in _listing(waiting.popleft()):
                if not item.is_folder:
                    return True
                if len(waiting) < _MOST_SEARCHED and not places.is_native(item.path):
                    waiting.append(item.path)
    return False


def read(contents: Contents) -> None:
    _walk(contents, (), [places.real(contents.path)], contents.path)
    if store := store_around(contents):
        raise FormatError(f"{contents.path} is a group of the store {store}, which has its true length. Open that.")


def store_around(contents: Contents) -> str | None:
    """The store whose leaves these files are."""
    if not all(map(_is_leaf_file, contents.files)):
        return None
    parent = places.parent(path := places.real(contents.path))
    while parent != places.parent(parent) and not _has(parent, names.SCHEMA):
        parent = places.parent(parent)
    if with_slashes(path.removeprefix(parent)).lstrip("/").startswith(names.REPAIR):
        return None
    return parent if _has(parent, names.STATE) else None


def _has(folder: str, name: str) -> bool:
    return places.is_file(places.inside(folder, [name])[0])


def _is_leaf_file(file: FileVersion) -> bool:
    """Whether its data starts at byte 4,096, as in a store."""
    return Blob.whole(file).read(2, 8) == (4096 - 10).to_bytes(2, "little")


def _listing(path: str) -> list[places.Item]:
    return [item for item in places.listing(path) if item.name.endswith(".npy") or item.is_folder]


def _walk(contents: Contents, key: Key, within: list[str], path: str) -> None:
    contents.enter(key)
    items = sorted(_listing(path), key=lambda item: natural(item.name))
    places.fetch_headers(item.path for item in items)
    for name, inner, is_folder in items:
        if not is_folder:
            try:
                contents.files.append(places.version_of(inner))
            except FileNotFoundError:
                raise FormatError(f"{inner} is a link to nothing") from None
            npy.add_file(contents, (*key, name.removesuffix(".npy")), Blob.whole(contents.files[-1]))
        elif places.is_native(inner):
            contents.add((*key, name), Refused("is a store of its own"))
        elif (real := places.real(inner)) not in within and name != "lost+found":
            _walk(contents, (*key, name), [*within, real], inner)
