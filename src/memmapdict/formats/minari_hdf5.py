"""Minari's HDF5 layout: one file, with a group for each episode."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from memmapdict.errors import FormatError, warn
from memmapdict.formats import hdf5, minari_spaces
from memmapdict.formats.arrangement import some_of
from memmapdict.formats.blobs import Scratch, parsing
from memmapdict.formats.entries import Contents, Dense, Refused, Varying
from memmapdict.formats.episodes import Episode
from memmapdict.formats.hdf5 import h5py  # type: ignore[attr-defined]  # which says how to install it
from memmapdict.formats.minari_folder import HDF5_FILE, Folder, decoded, image_shape
from memmapdict.kernels.types import Shape


def episodes_in(folder: Folder) -> Iterator[Episode]:
    path = folder.file(HDF5_FILE).path
    leaves = [leaf for name, space in folder.spaces.items() for leaf in minari_spaces.leaves(space, (name,), (name,))]
    if not folder.total("episodes") and not folder.contents.files[-1].size:  # Minari starts with an empty file
        return
    with parsing(path):
        file = hdf5.opened(Contents(path, closing=folder.contents.closing))
        folder.episode_names("episode_", set(file))
        if others := [(name,) for name in file.attrs if name not in folder.metadata]:
            warn(f"{path}: its attributes {some_of(others)} are left out", UserWarning)
        found = {name: _episode(path, name, group, leaves) for name, group in hdf5.children(file)}
    yield from map(found.__getitem__, folder.episode_names("episode_", found))


def _episode(path: str, name: str, group: Any, leaves: list[minari_spaces.Leaf]) -> Episode:
    if not isinstance(group, h5py.Group):
        raise FormatError(f"{name} {group.why if isinstance(group, Refused) else 'is not a group'}", place=path)
    contents = hdf5.contents_of(path, group)
    entries = dict(contents.entries)
    for key, inner, space in leaves:
        if entry := entries.pop(inner, None):
            # The JPEGs of an episode are one array if they happen to be equally long.
            is_runs = isinstance(entry, Varying) or (isinstance(entry, Dense) and len(entry.shape) == 2)
            if is_runs and (shape := image_shape(space)):
                dataset = group["/".join(inner)]
                entry = _frames(f"{path}: {dataset.name}", hdf5.dense(dataset, "uint8"), shape)
            entries[key] = entry
    return Episode(name, entries, contents.attrs)


def _frames(place: str, jpegs: Dense, shape: Shape) -> Dense:
    rest = tuple(slice(0, size) for size in jpegs.shape[1:])
    return decoded(place, jpegs.shape[0], shape, lambda rows: jpegs.read((rows, *rest), Scratch()))
