"""Steps that lie end to end already, with stop offsets or flags that mark where each episode ends."""

from __future__ import annotations

import collections
import difflib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from memmapdict.errors import FormatError, SchemaError, warn
from memmapdict.formats.arrangement import (
    Axis,
    Keys,
    _chosen_attrs,
    axis_first,
    chosen_entries,
    find_key,
    listing,
    passing,
    put_in_attrs,
    some_of,
)
from memmapdict.formats.blobs import Scratch
from memmapdict.formats.derived_entries import numbered
from memmapdict.formats.entries import Contents, Dense, Entry, Plain, Refused, leading
from memmapdict.formats.entry_copier import EntryCopier
from memmapdict.formats.episodes import ACTIONS, ATTRS, renamed_own_key
from memmapdict.kernels.types import INT64, Array
from memmapdict.schema import Key
from memmapdict.schema.keys import KeyLike, as_key, show
from memmapdict.schema.step_keys import EPISODE
from memmapdict.system.paths import relative

#: Groups that describe the data and have no rows, in Diffusion Policy's files and in D4RL's.
_DESCRIPTIONS = ("meta", "metadata")
#: The most elements of an array that has a row for each episode, and goes to attrs.
_MOST_BY_EPISODE = 50_000
_BY_NUMBER = "If it numbers the episodes, convert without `episodes`, and then use store.episodes(by=key)."


def marked_steps(source: Contents, marks: Sequence[KeyLike], keys: Keys, axis: Axis) -> Contents:
    """The chosen keys as steps, with the entry `episode`. What has no rows goes to attrs."""
    for mark in marks:
        if not any(f"{'/'.join(key)}/".startswith(f"{_path(mark)}/") for key in (*source.entries, *source.groups)):
            raise KeyError(f"{source.path} has no key {show(as_key(mark))}. {advice_on_mark(source, mark, marks)}")
    found = {key: source.entries.get(key) for key in (find_key(source, mark) for mark in marks)}
    arrays = {key: _column(source.path, key, entry) for key, entry in found.items()}
    # Diffusion Policy keeps all its steps in one group, whose name is no part of their keys.
    tops = {key[0] for key, entry in source.entries.items() if not isinstance(entry, Refused)}
    if tops.difference(_DESCRIPTIONS) == {"data"} and ("data",) not in source.entries:
        source, keys = _without_top(source, keys)
        arrays = {_lifted(key): entry for key, entry in arrays.items()}
    chosen, groups = chosen_entries(source, keys, besides=EPISODE)
    chosen = chosen | axis_first(source, _with_rows(chosen), axis)
    rows = _count_steps(source.entries if axis is None else chosen, arrays)
    stops = _stops(source.path, arrays, rows)

    # A group of descriptions may have an array of as many rows by chance, and so is steps only as a whole.
    others = {key: entry for key, entry in source.entries.items() if key not in arrays}
    described = {key[0] for key, entry in others.items() if key[0] in _DESCRIPTIONS and leading(entry)[:1] != (rows,)}
    contents = replace(source, entries={}, attrs=dict(source.attrs), batch_size=(rows,), episodic=True)
    own = renamed_own_key(source.path, chosen) if any(key[:1] == EPISODE for key in chosen) else ""
    whole: dict[Key, Entry] = {}
    each: dict[Key, Entry] = {}
    for key, entry in chosen.items():
        count, name = leading(entry)[:1], (own, *key[1:]) if key[:1] == EPISODE else key
        if key in arrays and (count != (rows,) or key[0] in _DESCRIPTIONS):
            continue  # the offsets, which `episode` replaces
        if key[0] not in described and (count == (rows,) or isinstance(entry, Refused)):
            contents.add(name, entry)
        elif count == (len(stops),):
            each[ATTRS, "/".join(name)] = entry
        elif key[0] in described or not count or isinstance(entry, Plain):
            whole[name] = entry
        else:
            contents.add(name, Refused(f"has {count[0]:,} rows, and there are {rows:,} steps"))
    put_in_attrs(contents, whole)
    put_in_attrs(contents, each, _MOST_BY_EPISODE)
    contents.add(EPISODE, numbered(stops))
    kept = {key[:depth] for key in contents.entries for depth in range(len(key))}
    contents.groups = {key: doc for key, doc in groups.items() if key in kept}
    contents.attr_owners = {name: key for name, key in source.attr_owners.items() if key not in (*chosen, *groups)}
    return contents


def steps_by_file(source: Contents, keys: Keys) -> Contents:
    """The chosen keys of a table as steps, with each of its files as one episode."""
    chosen, groups = chosen_entries(source, keys, besides=EPISODE)
    folder = os.path.commonpath([os.path.dirname(file.path) for file in source.files])
    files = [(relative(file.path, folder), n) for file, n in zip(source.files, source.lengths, strict=True)]
    if not any(source.lengths):
        raise FormatError(f"{source.path} has no episode with a step in it")
    if empty := [name for name, length in files if not length]:
        warn(f"{source.path}: episodes with no steps are left out: {listing(empty)}", UserWarning)
    attrs = _chosen_attrs(source, [*chosen, *groups]) | {ATTRS: {"source": [name for name, n in files if n]}}
    contents = replace(source, entries={}, groups=groups, attrs=attrs, attr_owners={}, episodic=True)
    own = renamed_own_key(source.path, chosen) if any(key[:1] == EPISODE for key in chosen) else ""
    for key, entry in chosen.items():
        contents.add((own, *key[1:]) if key[:1] == EPISODE else key, entry)
    contents.add(EPISODE, numbered(np.cumsum([length for _, length in files if length])))
    return contents


def advice_on_mark(source: Contents, mark: KeyLike, marks: Sequence[KeyLike] = ()) -> str:
    """For one of `marks` that names nothing. Only a near miss is a slip, since a wrong key may give wrong episodes."""
    paths = {_path(key): key for key in source.entries}
    others = [path for path in map(_path, marks) if path in paths]
    parts = re.findall(r"[^,\s]+", ",".join(as_key(mark)))
    if len(parts) > 1 and paths.keys() & parts:
        return f"To give several keys, {passing(others + parts)}."
    if nearest := difflib.get_close_matches(_path(mark).lower(), paths.keys() - others, n=1, cutoff=0.7):
        return f"Did you mean {nearest[0]!r}?"
    return f"To go by the others, {passing(others)}." if others else f"The keys are {some_of(paths.values())}."


def _path(key: KeyLike) -> str:
    return "/".join(as_key(key)).strip("/")


def _with_rows(entries: Mapping[Key, Entry]) -> dict[Key, Entry]:
    return {key: entry for key, entry in entries.items() if key[0] not in _DESCRIPTIONS and leading(entry)}


def _count_steps(entries: Mapping[Key, Entry], marks: Mapping[Key, Entry]) -> int:
    """The rows of the actions, or else of most keys."""
    others = {key: entry for key, entry in _with_rows(entries).items() if key not in marks}
    actions = {key: entry for key, entry in others.items() if key[0] in ACTIONS}
    counts = collections.Counter(leading(entry)[0] for entry in (actions or others or marks).values())
    return max(counts, key=lambda count: (counts[count], count))


def _lifted(key: Key) -> Key:
    return key[1:] if key[:1] == ("data",) else key


def _without_top(source: Contents, keys: Keys) -> tuple[Contents, Keys]:
    """The source with the keys of its group `data` at the top. `keys` may be spelt either way."""
    inner = replace(
        source,
        entries={_lifted(key): entry for key, entry in source.entries.items()},
        groups={_lifted(key): doc for key, doc in source.groups.items() if _lifted(key)},
        attr_owners={name: _lifted(key) for name, key in source.attr_owners.items()},
        fields={},
    )
    if keys is None:
        return inner, None
    spelt: list[KeyLike] = []
    for key in [keys] if isinstance(keys, str) else keys:
        try:
            spelt += [_lifted(one) for one in chosen_entries(source, [key])[0]]
        except KeyError:
            spelt.append(key)
    return inner, spelt


def _column(path: str, key: Key, entry: Entry | None) -> Dense:
    if isinstance(entry, Dense) and entry.shape[1:] in ((), (1,)) and entry.shape and "complex" not in entry.dtype:
        return entry
    if isinstance(entry, Refused):
        raise FormatError(f"{path}: {show(key)} {entry.why}")
    what = "is a group" if entry is None else f"has shape {list(leading(entry))}" if isinstance(entry, Dense) else ""
    raise SchemaError(f"{path}: {show(key)} {what or 'is no array of numbers'}, so it cannot mark the ends of episodes")


def _stops(path: str, marks: dict[Key, Dense], rows: int) -> Array:
    """Where each episode stops. They rise, and the last is `rows`."""
    if not rows:
        raise FormatError(f"{path} has no episode with a step in it")
    flagged = {key: _flagged(path, key, entry) if entry.shape[0] == rows else None for key, entry in marks.items()}
    if all(stops is not None for stops in flagged.values()):
        return np.unique(np.concatenate([*flagged.values(), [rows]]))  # type: ignore[list-item, unused-ignore]
    key = next(key for key, stops in flagged.items() if stops is None)
    if len(marks) > 1 or marks[key].dtype == "bool":
        raise SchemaError(f"{path}: {show(key)} is not a flag, 0 or 1, for each of the {rows:,} steps")
    return _offsets(f"{path}: {show(key)}", marks[key].whole(Scratch()).ravel(), rows)


def _flagged(path: str, key: Key, flags: Dense) -> Array | None:
    """The stops that flags mark, or None if they are not all 0 or 1."""
    parts = []
    for box, block in EntryCopier(path, None).tiles(flags):
        if not ((block == 0) | (block == 1)).all():
            return None
        parts.append(np.flatnonzero(block) + box[0].start + 1)
    stops = np.concatenate(parts)
    if "int" in flags.dtype and "episode" in key[-1] and 1 < len(stops) == flags.shape[0] - stops[0] + 1:
        raise SchemaError(f"{path}: {show(key)} is 0 and then 1, and so hardly a flag", advice=_BY_NUMBER)
    return stops


def _offsets(place: str, ends: Array, rows: int) -> Array:
    if (odd := np.flatnonzero((ends != np.floor(ends)) | (ends < 0) | (ends > rows))).size:
        problem = f"has {ends[odd[0]]} at {odd[0]:,}, which is neither a flag nor a stop within the {rows:,} steps"
        raise SchemaError(f"{place} {problem}")
    stops = ends.astype(INT64)
    lengths = np.diff(stops, prepend=0)
    if len(stops) == rows and (lengths <= 0).any():
        raise SchemaError(f"{place} has a value for each step, and is no flag", advice=_BY_NUMBER)
    if (fallen := np.flatnonzero(lengths < 0)).size:
        at = fallen[0]
        raise SchemaError(
            f"{place} must rise, but has {stops[at]:,} after {stops[at - 1]:,}, at {at:,}",
            advice="Stop offsets count from the first step of all; they are not lengths.",
        )
    if (empty := np.flatnonzero(lengths == 0)).size:
        warn(f"{place}: episodes with no steps are left out: {len(empty):,}, the first at {empty[0]:,}", UserWarning)
    if (last := int(stops.max(initial=0))) < rows:
        warn(f"{place} ends at {last:,} of {rows:,} steps. The rest are one more episode.", UserWarning)
    return np.unique(np.append(stops[lengths > 0], rows))
