"""LeRobot datasets, v2 and v3: steps in Parquet files, and each camera's frames in videos."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from memmapdict.batch.ragged import Ragged
from memmapdict.errors import FormatError, SchemaError, warn
from memmapdict.formats.arrangement import listing
from memmapdict.formats.blobs import Scratch, parsing
from memmapdict.formats.derived_entries import numbered
from memmapdict.formats.entries import Contents, Dense, Entry, Refused, Varying, as_shape
from memmapdict.formats.entry_copier import EntryCopier
from memmapdict.formats.episodes import ATTRS, renamed_own_key
from memmapdict.formats.lerobot_columns import Blocks, Columns, rows_at_once, streamed
from memmapdict.formats.lerobot_meta import Episode, Meta
from memmapdict.kernels.types import INT64, Array, Shape
from memmapdict.schema import Field, plain_attrs
from memmapdict.schema.step_keys import EPISODE

#: What `info.json` and each episode say of the files alone, or of what the steps show too.
_OF_FILES = re.compile(r"(data|video)_(path|files_size_in_mb)|chunks_size|total_(chunks|videos)")
_OF_STEPS = re.compile(r"episode_index|length|tasks|dataset_(from|to)_index|(data|videos|meta)/.*")


def read(contents: Contents) -> None:
    meta = Meta(contents)
    episodes = [episode for episode in meta.episodes if episode["length"]]
    if not episodes:
        raise FormatError(f"{contents.path} has no episode with a step in it")
    if empty := [str(episode["episode_index"]) for episode in meta.episodes if not episode["length"]]:
        warn(f"{contents.path}: episodes with no steps are left out: {listing(empty)}", UserWarning)
    columns = Columns(list(dict.fromkeys(map(meta.file_of, episodes))), contents.closing)
    entries = {name: columns.entry(name) for name in {**meta.features, **columns.names}}
    numbers = _episode_numbers(meta, episodes, columns, _scalars(meta, entries, "episode_index"))
    for name, feature in meta.features.items():
        if feature["dtype"] == "video":
            entries[name] = _camera(meta, name, episodes, _scalars(meta, entries, "timestamp"), contents.closing)
    for kind in ("task", "subtask"):
        if f"{kind}_index" in columns.names and kind not in columns.names:
            entries[kind] = _texts(meta, kind, _scalars(meta, entries, f"{kind}_index"))
    for name, entry in entries.items():
        taken = (name,) == EPISODE
        contents.add((renamed_own_key(contents.path, [(one,) for one in entries]) if taken else name,), entry)
    contents.add(EPISODE, numbers)
    contents.batch_size, contents.episodic = numbers.shape, True
    _add_attrs(contents, meta, episodes)


def _scalars(meta: Meta, entries: dict[str, Entry], name: str) -> Dense:
    """One of the columns that LeRobot adds to every dataset."""
    entry = entries.get(name, Refused("is missing"))
    if isinstance(entry, Dense) and entry.shape[1:] in ((), (1,)):
        return entry
    raise FormatError(f"{meta.root}: {name!r} {entry.why if isinstance(entry, Refused) else 'is not a number a step'}")


def _runs(meta: Meta, entry: Dense) -> Iterator[tuple[int, Array]]:
    """All of a column of numbers, a piece at a time, each with its first row."""
    return ((box[0].start, block.ravel()) for box, block in EntryCopier(meta.root, None).tiles(entry))


def _episode_numbers(meta: Meta, episodes: Sequence[Episode], columns: Columns, indices: Dense) -> Dense:
    """0, 1, 2, ... Each file must have the very steps that `meta` puts in it, or they would get others' frames."""
    listed = dict.fromkeys(columns.files, 0)
    for episode in episodes:
        listed[meta.file_of(episode)] += episode["length"]
    for (file, wanted), rows in zip(listed.items(), columns.rows, strict=True):
        if rows != wanted:
            raise FormatError(f"{file.path} has {rows:,} steps, and its episodes in meta have {wanted:,}")
    stops = np.cumsum([episode["length"] for episode in episodes])
    own = np.array([episode["episode_index"] for episode in episodes])
    entry = numbered(stops)
    for first, found in _runs(meta, indices):
        numbers = entry.read((slice(first, first + len(found)),), Scratch())
        if (is_odd := found != own[numbers]).any():
            at = is_odd.argmax()
            raise FormatError(
                f"{meta.file_of(episodes[numbers[at]]).path} has a step of episode {found[at]} where meta puts one of "
                f"episode {own[numbers[at]]}"
            )
    return entry


def _texts(meta: Meta, kind: str, indices: Dense) -> Entry:
    """Each step's task or subtask, in words."""
    try:
        texts = {index: text.encode() for index, text in sorted(meta.texts(kind).items())}
    except FormatError as error:  # LeRobot, too, does without the texts of subtasks
        return Refused(f"cannot be read ({error})", minor=kind == "subtask")

    known, sizes = np.array(list(texts), INT64), np.array([len(text) for text in texts.values()], INT64)
    table = Ragged(Field("str"), np.frombuffer(b"".join(texts.values()), np.uint8), sizes[:, None])
    step = rows_at_once(int(sizes.max(initial=0)))

    def blocks(_: Scratch) -> Iterator[Ragged]:
        for first, found in _runs(meta, indices):
            if not (is_known := np.isin(found, known)).all():
                at = is_known.argmin()
                raise FormatError(f"{meta.root}: step {first + at:,} has {kind}_index {found[at]}, which meta lacks")
            yield from (table.take(known.searchsorted(found[at : at + step])) for at in range(0, len(found), step))

    return Varying(indices.shape[:1], table.field, blocks, len(table.values) * indices.shape[0] // max(len(table), 1))


def _camera(
    meta: Meta, name: str, episodes: Sequence[Episode], timestamps: Dense, closing: contextlib.ExitStack
) -> Entry:
    """No video is decoded, and av is not needed, until the entry is read."""
    feature = meta.features[name]
    details = feature.get("info") or feature.get("video_info") or {}
    if details.get("video.is_depth_map") or details.get("is_depth_map"):
        return Refused("is a video of depths, which would be decoded as colours")
    try:
        with parsing(meta.place):
            shape = _frame_shape(feature, details)
        videos = [meta.file_of(episode, name).path for episode in episodes]
    except FormatError as error:
        return Refused(f"cannot be read ({error})")

    def times() -> Iterator[tuple[str, float]]:
        stop, warned = 0, False
        for video, episode in zip(videos, episodes, strict=True):
            start, stop = stop, stop + episode["length"]
            seconds = timestamps.read((slice(start, stop),), Scratch()).ravel().astype(float)
            if not warned and (warned := bool(np.abs((seconds * meta.fps + 0.5) % 1 - 0.5).max() > 0.25)):
                problem = f"the timestamps of episode {episode['episode_index']} lie between frames"
                warn(f"{video}: {problem}, so each step gets the nearest frame", UserWarning)
            if meta.is_v3:
                seconds += episode[f"videos/{name}/from_timestamp"]
                if seconds.max() > (end := episode[f"videos/{name}/to_timestamp"]) - 0.5 / meta.fps:
                    raise FormatError(
                        f"{video} has too few frames of episode {episode['episode_index']}: they end at {end:.3f} s, "
                        f"and its last step starts at {seconds.max():.3f} s"
                    )
            yield from zip(itertools.repeat(video), seconds.tolist())

    def blocks() -> Blocks:
        frames_at = importlib.import_module("memmapdict.formats.video").frames_at
        for video, steps in itertools.groupby(times(), key=lambda step: step[0]):
            for frame in frames_at(video, (time for _, time in steps), meta.fps):
                if frame.shape != shape:
                    raise FormatError(f"{video} has a frame of {list(frame.shape)}, and info.json says {list(shape)}")
                yield frame[None]

    return streamed((timestamps.shape[0], *shape), "uint8", blocks, closing)


def _frame_shape(feature: dict[str, Any], details: dict[str, Any]) -> Shape:
    """`details` were measured on a video. The feature's shape was typed in, with the channels first or last."""
    if "video.height" in details:
        return as_shape([details["video.height"], details["video.width"], 3])
    first, second, third = as_shape(feature["shape"])
    return (first, second, 3) if third in (1, 3, 4) else (second, third, 3)


def _add_attrs(contents: Contents, meta: Meta, episodes: Sequence[Episode]) -> None:
    contents.attrs.update({name: value for name, value in meta.info.items() if not _OF_FILES.fullmatch(name)})
    names = dict.fromkeys(name for episode in episodes for name in episode if not _OF_STEPS.fullmatch(name))
    extras = {ATTRS: {name: [episode.get(name) for episode in episodes] for name in names}, "stats": meta.stats()}
    for name, value in extras.items():
        try:
            contents.attrs = plain_attrs(contents.attrs | {name: value}) if value else contents.attrs
        except SchemaError as error:
            warn(f"{contents.path}: the attr {name!r} is left out: {error.problem}", UserWarning)
