"""A checkpoint in several files, with an index that says which has each tensor: `model.safetensors.index.json`."""

from __future__ import annotations

import os
from collections.abc import Sequence

from memmapdict.errors import FormatError
from memmapdict.formats import folder, places, pt, safetensors
from memmapdict.formats.blobs import Blob, parsing
from memmapdict.formats.entries import Contents
from memmapdict.formats.json_files import parse_json
from memmapdict.system.paths import leaves_folder


def read(contents: Contents) -> None:
    if places.is_folder(contents.path):
        paths = folder.indexes_in(contents.path)
        if len(paths) > 1:
            names = ", ".join(map(os.path.basename, paths))
            raise FormatError(f"{contents.path} holds several checkpoints. Open one index: {names}.")
        contents.files.append(places.version_of(paths[0]))
    index = contents.files[0]
    with parsing(index.path):
        found = parse_json(Blob.whole(index).read())
        owners = found["weight_map"]
    shards = {name: _shard(contents, path) for name, path in _paths(index.path, sorted(set(owners.values()))).items()}
    held = {(name, ".".join(key)) for name, shard in shards.items() for key in shard.entries}
    for tensor, name in owners.items():
        if (name, tensor) not in held:
            raise FormatError(f"{index.path} puts {tensor!r:.200} in {name}, which does not have it")
    for name, shard in shards.items():
        contents.attrs.update(shard.attrs)
        for key, entry in shard.entries.items():
            if owners.get(".".join(key), name) == name:
                contents.add(key, entry)
    contents.attrs.update(found.get("metadata") or {})


def _paths(index: str, names: Sequence[str]) -> dict[str, str]:
    """A shard lies beside the index, and may be a link to anywhere, as in Hugging Face's cache."""
    for name in names:
        if leaves_folder(name):
            raise FormatError(f"{index} names {name!r:.200}, which is outside its folder")
        if isinstance(index, places.Url) and not name.endswith(".safetensors"):
            raise FormatError(f"{index} names {name!r:.200}, which is no safetensors file", advice=places.DOWNLOAD)
    paths = places.inside(places.parent(index), names)
    for path in paths:
        if not places.is_file(path):
            raise FormatError(f"{path} is missing, and {os.path.basename(index)} has tensors in it")
    places.fetch_headers(paths)
    return dict(zip(names, paths, strict=True))


def _shard(contents: Contents, path: str) -> Contents:
    contents.files.append(places.version_of(path))
    shard = Contents(path, files=contents.files[-1:], closing=contents.closing)
    with parsing(path):
        (safetensors if path.endswith(".safetensors") else pt).read(shard)
    return shard
