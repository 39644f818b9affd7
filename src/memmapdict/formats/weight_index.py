"""A checkpoint in several files, with an index that says which has each tensor: `model.safetensors.index.json`."""

from __future__ import annotations

import os

from memmapdict.errors import FormatError
from memmapdict.formats import folder, notes, pt, safetensors
from memmapdict.formats.blobs import Blob, FileVersion, parsing
from memmapdict.formats.entries import Contents


def read(contents: Contents) -> None:
    if os.path.isdir(contents.path):
        names = folder.indexes_in(contents.path)
        if len(names) > 1:
            raise FormatError(f"{contents.path} holds several checkpoints. Open one index: {', '.join(names)}.")
        contents.files.append(FileVersion.of(f"{contents.path}/{names[0]}"))
    index = contents.files[0]
    with parsing(index.path):
        found = notes.parse_json(Blob.whole(index).read())
        owners = found["weight_map"]
    shards = {name: _shard(contents, index.path, name) for name in sorted(set(owners.values()))}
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


def _shard(contents: Contents, index: str, name: str) -> Contents:
    """A shard lies beside the index, and may be a link to anywhere, as in Hugging Face's cache."""
    if os.path.isabs(name) or ".." in name.split("/"):
        raise FormatError(f"{index} names {name!r:.200}, which is outside its folder")
    path = os.path.join(os.path.dirname(index), name)
    if not os.path.exists(path):
        raise FormatError(f"{path} is missing, and {os.path.basename(index)} has tensors in it")
    contents.files.append(FileVersion.of(path))
    shard = Contents(path, files=contents.files[-1:], closing=contents.closing)
    with parsing(path):
        (safetensors if name.endswith(".safetensors") else pt).read(shard)
    return shard
