"""A Minari dataset: its metadata, and episodes in HDF5, Arrow or Parquet, which are laid end to end."""

from __future__ import annotations

import os
import re

from memmapdict.errors import FormatError, warn
from memmapdict.formats import minari_spaces
from memmapdict.formats.entries import Contents, Dense, Entry, Refused, Varying
from memmapdict.formats.episodes import Episode, add_episodes
from memmapdict.formats.minari_folder import HDF5_FILE, METADATA, SCALARS, SPACES, Folder
from memmapdict.schema import Key
from memmapdict.schema.keys import show
from memmapdict.system.paths import relative

_OURS = {"observations": "obs", "actions": "action", **{theirs: ours for ours, theirs in SCALARS.items()}}


def read(contents: Contents) -> None:
    folder = Folder(contents)
    if folder.layout == "hdf5":
        from memmapdict.formats.minari_hdf5 import episodes_in
    else:
        from memmapdict.formats.minari_arrow import episodes_in

    episodes = [_checked(folder, episode) for episode in episodes_in(folder)]
    if (steps := sum(episode.length or 0 for episode in episodes)) != folder.total("steps"):
        raise folder.incomplete(f"says that there are {folder.total('steps'):,} steps, and the episodes have {steps:,}")
    contents.attrs.update(folder.metadata | {SPACES[name]: space for name, space in folder.spaces.items()})
    add_episodes(contents, episodes)
    contents.renamed = _OURS
    for key, entry in contents.entries.items():
        if isinstance(entry, Refused) and key[0].removeprefix("next_") not in _OURS.values():
            contents.entries[key] = entry._replace(minor=True)
    if not any(key[0] == "next_obs" or isinstance(entry, Refused) for key, entry in contents.entries.items()):
        warn(f"{contents.path}: the episodes lack their last observations, so there is no 'next_obs'", UserWarning)


def is_only_dataset(path: str) -> bool:
    """Whether replacing this directory would lose nothing but a Minari dataset."""
    own = re.compile(rf"data/({METADATA}|{HDF5_FILE}|\d+/({METADATA}|part-\d+\.(arrow|parquet)))")
    files = (relative(f"{folder}/{name}", path) for folder, _, names in os.walk(path) for name in names)
    if not os.path.isfile(f"{path}/data/{METADATA}") or os.listdir(path) != ["data"] or os.path.islink(f"{path}/data"):
        return False
    with open(f"{path}/data/{METADATA}", "rb") as file:
        return b'"total_episodes"' in file.read() and all(map(own.fullmatch, files))


def _checked(folder: Folder, episode: Episode) -> Episode:
    """The episode under our names, once it is seen to have all that the spaces promise, for each of its steps."""
    place, entries = f"{folder.path}: {episode.name}", episode.entries
    wanted: dict[Key, minari_spaces.Space | None] = {}
    for name in SPACES:
        if name in folder.spaces:
            wanted |= {key: space for key, _, space in minari_spaces.leaves(folder.spaces[name], (name,))}
        else:
            wanted |= dict.fromkeys([key for key in entries if key[0] == name] or [(name,)])
    wanted |= {(name,): None for name in SCALARS.values()}
    shapes = {key: _shape(place, key, entries.get(key)) for key in wanted}
    length = shapes["rewards",][0]
    for key, space in wanted.items():
        rows, row = shapes[key][0], shapes[key][1:]
        if rows != length and (key[0], rows) != ("observations", length + 1):
            raise FormatError(f"{show(key)} has {rows:,} rows, and there are {length:,} rewards", place=place)
        if space and (shape := minari_spaces.shape_of(space)) not in (None, row) and (shape, row) != ((), (1,)):
            raise FormatError(
                f"{show(key)} has rows of shape {list(row)}, and its space {list(shape or ())}", place=place
            )
    attrs = {name: value for name, value in episode.attrs.items() if name != "id"} | {"total_steps": length}
    renamed = {(_OURS.get(key[0], key[0]), *key[1:]): entries[key] for key in (*wanted, *entries)}
    if len(renamed) < len(entries):
        raise FormatError("it has keys both under Minari's names and under those that they would get", place=place)
    return Episode(episode.name, renamed, attrs, length)


def _shape(place: str, key: Key, entry: Entry | None) -> tuple[int, ...]:
    shape = entry.shape if isinstance(entry, Dense) else entry.lead if isinstance(entry, Varying) else ()
    if not shape:
        why = "is missing" if entry is None else entry.why if isinstance(entry, Refused) else "has no rows"
        raise FormatError(f"{show(key)} {why}", place=place)
    return shape
