"""The files of a Zarr store, in a folder or a zip. They are found and read without zarr."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import Any

from memmapdict.formats.blobs import Archive, FileVersion
from memmapdict.formats.entries import Contents
from memmapdict.formats.json_files import parse_json, read_json
from memmapdict.schema import Key
from memmapdict.schema.keys import natural

#: The files of which a group or an array has one.
MARKS = ("zarr.json", ".zarray", ".zgroup")


def root_of(members: Iterable[str]) -> str | None:
    """The folder of a zip archive that is a Zarr store: the top, or the one that was zipped whole."""
    marked = {folder for folder, _, name in (member.rpartition("/") for member in members) if name in MARKS}
    root = min(marked, key=len, default=None)
    return root if root == "" or all(f"{folder}/".startswith(f"{root}/") for folder in marked) else None


def is_only_zarr(path: str) -> bool:
    """Whether replacing this folder would lose nothing but metadata and chunks."""
    names = (name for _, _, files in os.walk(path) for name in files)
    is_marked = any(os.path.isfile(f"{path}/{name}") for name in MARKS)
    return is_marked and all(name in MARKS or re.fullmatch(r"\.zattrs|\.zmetadata|c?[0-9.]*", name) for name in names)


class Tree:
    """The files of a folder or of a zip, by their paths from the root of the hierarchy."""

    def __init__(self, contents: Contents) -> None:
        self.root, self._path, self._archive = "", contents.path, None
        self._inside: dict[str, set[str]] = {}
        if os.path.isdir(contents.path):
            return
        self._archive = Archive(contents.files[0], contents.closing)
        self.root = root_of(self._archive.members) or ""
        for member in self._archive.members:
            while member:
                member, _, name = member.rpartition("/")
                self._inside.setdefault(member, set()).add(name)

    def place(self, key: Key) -> str:
        return "/".join(filter(None, (self.root, *key)))

    def folders(self, key: Key) -> list[str]:
        if self._archive:
            names = [name for name in self._inside[self.place(key)] if self.place((*key, name)) in self._inside]
        else:
            names = [entry.name for entry in os.scandir(os.path.join(self._path, *key)) if entry.is_dir()]
        return sorted(names, key=natural)

    def json(self, key: Key, name: str) -> dict[str, Any] | None:
        member = self.place((*key, name))
        if self._archive:
            return parse_json(self._archive.read(member)) if member in self._archive.members else None
        path = f"{self._path}/{member}"
        return read_json(FileVersion.of(path)) if os.path.isfile(path) else None
