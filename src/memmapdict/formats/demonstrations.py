"""Finding the episodes in a source, by what `convert` was told of them: a prefix, marks, or a file for each."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from memmapdict.errors import FormatError, warn
from memmapdict.formats.arrangement import FLAGS, Axis, Keys, axis_first, chosen_entries, listing, passing, put_in_attrs
from memmapdict.formats.derived_entries import permuted
from memmapdict.formats.encoded_images import unpadded
from memmapdict.formats.entries import Contents, Dense, Entry, Varying, leading
from memmapdict.formats.episode_marks import advice_on_mark, marked_steps, steps_by_file
from memmapdict.formats.episodes import ATTRS, Episode, add_episodes, steps_in
from memmapdict.formats.minari_folder import dataset_around
from memmapdict.schema import Key
from memmapdict.schema.keys import KeyLike, natural
from memmapdict.schema.meaning import attr_name
from memmapdict.schema.step_keys import EPISODE
from memmapdict.system.paths import relative

Episodes = bool | KeyLike | list[KeyLike] | None
_NUMBERED = r"(?:demo|episode|ep|traj|trajectory|rollout)[-_]?(?=[0-9]+(?:/|\.|$))"
#: How DrQ-v2 names an episode's file: the time, its number and its length.
_TIMED = r"[0-9]{8}T[0-9]{6}_[0-9]+_[0-9]+\.npz"


def checked(episodes: Episodes) -> Episodes:
    """The argument as None, True, or a str or a list of keys."""
    if episodes is None or isinstance(episodes, bool | str):
        return None if episodes is False else episodes
    marks: Any = [episodes] if isinstance(episodes, tuple) else episodes
    if not isinstance(marks, list) or not marks or not all(isinstance(mark, str | tuple) for mark in marks):
        raise TypeError(f"episodes is True, a prefix of keys, a key or a list of keys, not {episodes!r:.80}")
    return marks


def lie_apart(source: Contents, episodes: Episodes) -> bool:
    """Whether the argument stands for whole sources or groups, and not for marks among the steps."""
    if isinstance(episodes, str):
        return not source.episodic and all("/".join(key) != episodes.strip("/") for key in source.entries)
    return episodes is True and not source.episodic


def steps_of(source: Contents, episodes: Episodes, keys: Keys, axis: Axis) -> Contents:
    """One source as steps, of the chosen keys only."""
    if source.episodic:
        raise ValueError(f"{source.path} says where its episodes are. Leave `episodes` out.")
    if episodes is True and source.lengths and axis is None:
        return steps_by_file(source, keys)
    if not lie_apart(source, episodes):
        marks: Any = [episodes] if isinstance(episodes, str) else episodes
        return marked_steps(source, marks, keys, axis)
    if isinstance(episodes, str) and dataset_around(source.path):
        warn(f"{source.path} is read as plain HDF5, with any JPEGs undecoded. {hint(source)}", UserWarning)
    search = Search(episodes, keys, axis)
    contents = replace(source, entries={}, groups={}, attrs={}, attr_owners={}, fields={})
    add_episodes(contents, search.episodes_in(source), only_chosen=keys is not None)
    search.add_attrs(contents)
    return contents


class Search:
    """Finds the episodes of one source after another, and keeps what the sources say besides."""

    def __init__(self, episodes: Episodes, keys: Keys, axis: Axis, root: str | None = None) -> None:
        """With `root`, there are several sources, and they are named by their paths from there."""
        self._prefix = episodes if isinstance(episodes, str) else None
        self._keys, self._axis, self._root = keys, axis, root
        self._attrs: dict[str, dict[str, Any]] = {}
        #: Of each episode that has steps, its source, and the names of the masks that list it.
        self._found: list[tuple[str, list[str]]] = []
        self._said_jpeg = False

    def episodes_in(self, source: Contents) -> Iterator[Episode]:
        name = relative(source.path, self._root) if self._root else os.path.basename(source.path)
        if self._prefix is None:
            _check_is_one_episode(source)
            self._attrs[name] = source.attrs
            yield self._episode(name, source)
            return
        members, outside = _split(source, self._prefix)
        self._attrs[name] = outside.attrs
        masks = _masks(outside, [member.rpartition("/")[2] for member in members])
        for member, contents in members.items():
            episode = self._episode(f"{name}: {member}" if self._root else member, contents)
            if episode.length:
                listed = [mask for mask, names in masks.items() if member.rpartition("/")[2] in names]
                self._found.append((name, listed))
            yield episode

    def add_attrs(self, contents: Contents) -> None:
        """What all the sources agree on goes to the top. Of groups in several sources, the rest goes by source."""
        every = list(self._attrs.values())
        attrs: dict[str, Any] = {}
        for name in dict.fromkeys(name for one in every for name in one):
            values = [one.get(name) for one in every]
            if len(set(map(repr, values))) == 1:
                attrs[name] = values[0]
            elif self._prefix is not None:
                attrs.setdefault("files", {"source": list(self._attrs)})[name] = values
        if self._prefix is not None and self._root:
            numbers = {name: number for number, name in enumerate(self._attrs)}
            contents.attrs[ATTRS]["file"] = [numbers[name] for name, _ in self._found]
        named = [mask for one in every for mask in _name_lists(one)] if self._prefix is not None else []
        splits: dict[str, list[int]] = {mask: [] for mask in named}
        for number, (_, masks) in enumerate(self._found):
            for mask in masks:
                splits[mask].append(number)
        contents.attrs.update({"splits": splits} if splits else {})
        for name, value in attrs.items():
            contents.attrs[f"source_{name}" if name in (ATTRS, "splits") and name in contents.attrs else name] = value

    def _episode(self, name: str, source: Contents) -> Episode:
        if not source.entries:
            return Episode(name, {}, source.attrs, 0)
        chosen = chosen_entries(source, self._keys, besides=EPISODE)[0]
        arrays = {key: entry for key, entry in chosen.items() if leading(entry)}
        entries = chosen | axis_first(source, arrays, self._axis)
        if source.attrs.get("compress") and ("compress_len",) in source.entries:
            entries = {key: self._unpadded(source, key, entry) for key, entry in entries.items()}
        length = steps_in(source.path, entries if self._axis is not None else source.entries | entries)
        return Episode(name, entries, source.attrs, length)

    def _unpadded(self, source: Contents, key: Key, entry: Entry) -> Entry:
        """An entry of ALOHA's compressed files: JPEGs without their padding, and their sizes with time first."""
        if key == ("compress_len",) and entry is source.entries[key] and isinstance(entry, Dense):
            return permuted(entry, (1, 0)) if len(entry.shape) == 2 else entry
        padded = isinstance(entry, Dense) and entry.dtype == "uint8" and len(entry.shape) == 2
        if "images" not in key or not (padded or isinstance(entry, Varying)):
            return entry
        if not self._said_jpeg:
            self._said_jpeg = True
            message = "the images are JPEGs, and are kept as their bytes. cv2.imdecode gives the recorder's colours"
            others = "other decoders exchange red and blue. So does the codec jpeg, whose frames need flip(-1)."
            warn(f"{source.path}: {message}; {others}", UserWarning)
        return unpadded(source.path, entry) if isinstance(entry, Dense) else entry


def _split(source: Contents, prefix: str) -> tuple[dict[str, Contents], Contents]:
    """The groups whose paths start with a prefix, in natural order; and the rest of the source, as attrs."""
    paths = {key: "/".join(key) for key in (*source.entries, *source.groups)}
    start = prefix.lstrip("/")
    start += "/" * any(path.startswith(f"{start}/") for path in paths.values())
    if (usual := argument_for(source.entries)) and re.fullmatch(rf"{re.escape(usual)}[0-9]+/", start):
        raise ValueError(f"{source.path}: {prefix!r} names one episode. {hint(source)}")

    def parted(path: str) -> tuple[str, Key]:
        name, *inner = path.removeprefix(start).split("/")
        return (start + name, tuple(inner)) if path.startswith(start) else ("", ())

    parts = {key: parted(path) for key, path in paths.items()}
    names = {name for key, (name, inner) in parts.items() if name and (inner or key not in source.entries)}
    numbers = {name for name, _ in parts.values() if re.fullmatch(r"[-_]?[0-9]+", name.removeprefix(start))}
    names = names or numbers  # each episode is one array
    if not names or not (numbers or len(names) > 1 or start.endswith("/")):  # as after a slip in a key
        advice = hint(source) or advice_on_mark(source, prefix)
        raise KeyError(f"{source.path} has no key {prefix!r}, and no episodes whose keys start so. {advice}")
    members = {name: Contents(f"{source.path}: {name}") for name in sorted(names, key=natural)}
    outside = Contents(source.path)
    for key, entry in source.entries.items():
        name, inner = parts[key]
        (members[name].add(inner, entry) if name in members else outside.add(key, entry))
    for attr, value in source.attrs.items():
        owner = "/".join(source.attr_owners.get(attr, ()))
        name, inner = parted(owner) if owner else ("", ())
        if name in members:
            members[name].attrs.update({attr_name(inner): value} if inner else value)
        elif owner and start.startswith(f"{owner}/") and not value.keys() & {*source.attrs, *outside.attrs}:
            outside.attrs.update(value)  # the group around the episodes is now the whole
        else:
            outside.attrs[attr] = value
    put_in_attrs(outside, outside.entries)
    return members, outside


def _name_lists(attrs: dict[str, Any]) -> dict[str, list[str]]:
    masks = attrs.get("mask")
    lists = {name: one for name, one in masks.items() if isinstance(one, list)} if isinstance(masks, dict) else {}
    return {name: one for name, one in lists.items() if all(isinstance(item, str) for item in one)}


def _masks(outside: Contents, names: Sequence[str]) -> dict[str, set[str]]:
    """robomimic's `mask/NAME`, each a list of the names of episodes."""
    masks = {mask: set(listed) for mask, listed in _name_lists(outside.attrs).items()}
    for mask, listed in masks.items():
        if unknown := sorted(listed.difference(names), key=natural):
            warn(f"{outside.path}: the mask {mask!r} lists episodes that are not here: {listing(unknown)}", UserWarning)
    return masks


def _check_is_one_episode(source: Contents) -> None:
    if advice := hint(source):
        raise FormatError(f"{source.path} is not one episode", advice=advice)
    if {("is_first",), ("is_last",), ("stepid",)} <= source.entries.keys():
        raise FormatError(
            f"{source.path} is a chunk of DreamerV3's replay, whose episodes cross files",
            advice="Convert the chunks of one env as a list, in their order, and use store.episodes(ends='is_last').",
        )


def argument_for(keys: Iterable[Key]) -> str | None:
    """The `episodes` that a source with these keys looks to need."""
    groups: set[str] = set()
    for path in map("/".join, keys):
        if path.rpartition("/")[2] == "episode_ends":
            return path
        if found := re.match(rf"((?:[^/]+/)*?{_NUMBERED})[0-9]+/", path):
            if found[0] in groups:  # an episode has several keys
                return found[1]
            groups.add(found[0])
    return None


def best_argument(source: Contents) -> bool | str | list[str]:
    """The `episodes` for a source that is known to be of episodes: if nothing marks them, it is one."""
    return argument_for(source.entries) or [name for name in FLAGS if (name,) in source.entries] or True


def hint(source: Contents) -> str:
    """Advice for a source that looks to hold episodes, or else nothing."""
    if dataset := dataset_around(source.path):
        return f"It is part of a Minari dataset, so convert the folder {dataset} instead."
    found = argument_for(source.entries)
    return "" if found is None else _advice(found)


def _advice(episodes: bool | str) -> str:
    return f"To lay the episodes end to end, {passing(episodes)}."


def warn_of_episodes(source: Contents, keys: Keys) -> None:
    """Warn of a source that is converted as it lies, though it looks to hold episodes."""
    if keys is None and not source.batch_size and (advice := hint(source)):
        warn(f"{source.path} is copied as it lies, with no row for each step. {advice}", UserWarning)
    if len(source.lengths) > 1:
        warn_of_episode_files([file.path for file in source.files])


def warn_of_episode_files(paths: Sequence[str]) -> None:
    names = map(os.path.basename, paths)
    if all(map(os.path.isfile, paths)) and all(re.match(rf"{_NUMBERED}|{_TIMED}", name) for name in names):
        lost = "is named as an episode, and the copy will not know where each one ends"
        warn(f"{paths[0]} {lost}. {_advice(True)}", UserWarning)
