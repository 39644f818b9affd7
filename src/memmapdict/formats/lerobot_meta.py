"""What the folder `meta` of a LeRobot dataset says: its episodes, where their files are, its tasks and statistics."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from memmapdict.errors import FormatError
from memmapdict.formats import lookalikes
from memmapdict.formats.blobs import FileVersion, parsing
from memmapdict.formats.entries import Contents
from memmapdict.formats.json_files import parse_json, read_json
from memmapdict.formats.lerobot_columns import parquet
from memmapdict.schema.keys import natural
from memmapdict.system.paths import leaves_folder, with_slashes

_VERSIONS = ("v2.0", "v2.1", "v3.0")
#: Text, and names such as {episode_index:06d}. `str.format` alone would also follow attributes.
_TEMPLATE = re.compile(r"([^{}]|\{[a-z_]+(:\d{0,2}d)?\})+")
_INCOMPLETE = "Was only a part of the dataset downloaded?"

Episode = dict[str, Any]


class Meta:
    """In v2 each episode has files of its own. In v3 episodes share them, and each says where its part is."""

    def __init__(self, contents: Contents) -> None:
        self.root, self._seen = contents.path, contents.files
        self._files: dict[str, FileVersion] = {}
        self.info = self._json("meta/info.json")
        self.place = f"{self.root}/meta/info.json"
        if (version := self.info.get("codebase_version")) not in _VERSIONS:
            raise FormatError(
                f"{self.place}: the codebase_version is {version!r:.40}, and only {', '.join(_VERSIONS)} can be read"
            )
        self.is_v3 = version == "v3.0"
        with parsing(self.place):
            self.fps, self.features = float(self.info["fps"]), dict(self.info["features"])
            if not 0 < self.fps < np.inf:
                raise ValueError(f"fps is {self.fps}")
        self.episodes = self._episodes()

    def file(self, name: str) -> FileVersion:
        """A file of the dataset. It may be a link to anywhere, as in Hugging Face's cache."""
        if name not in self._files:
            path = f"{self.root}/{name}"
            if not os.path.exists(path):
                raise FormatError(f"{path} is missing", advice=_INCOMPLETE)
            lookalikes.refuse_stand_in(path)
            self._files[name] = FileVersion.of(path)
            self._seen.append(self._files[name])
        return self._files[name]

    def file_of(self, episode: Episode, camera: str | None = None) -> FileVersion:
        """The Parquet file that has an episode's steps, or the video that has a camera's frames of it."""
        setting, part = ("data_path", "data") if camera is None else ("video_path", f"videos/{camera}")
        if self.is_v3:
            with parsing(f"{self.root}/meta/episodes"):
                numbers = {name: int(episode[f"{part}/{name}"]) for name in ("chunk_index", "file_index")}
        with parsing(self.place):
            if not self.is_v3:
                index = episode["episode_index"]
                numbers = {"episode_index": index, "episode_chunk": index // self.info["chunks_size"]}
            if not _TEMPLATE.fullmatch(template := str(self.info[setting])):
                raise ValueError(f"{setting} is not a template of a path")
            name = template.format(video_key=camera, **numbers)
        if leaves_folder(name):
            raise FormatError(f"{self.place} names {name!r:.200}, which is outside the dataset's folder")
        return self.file(name)

    def texts(self, kind: str) -> dict[int, str]:
        """The text of each "task" or "subtask", by its index."""
        name = f"meta/{kind}s.{'parquet' if self.is_v3 else 'jsonl'}"
        with parsing(f"{self.root}/{name}"):
            rows = self._table(name) if self.is_v3 else self._lines(name)
            # In v3 the text is pandas' index, which as a rule has no name.
            return {int(row[f"{kind}_index"]): str(row[kind if kind in row else "__index_level_0__"]) for row in rows}

    def stats(self) -> dict[str, Any] | None:
        """Of all steps. v2.1 has them for each episode."""
        each = "meta/episodes_stats.jsonl"
        if self.info["codebase_version"] == "v2.1" and os.path.exists(f"{self.root}/{each}"):
            wanted = {episode["episode_index"] for episode in self.episodes}
            with parsing(f"{self.root}/{each}"):
                return _pooled(row["stats"] for row in self._lines(each) if row["episode_index"] in wanted)
        return self._json("meta/stats.json") if os.path.exists(f"{self.root}/meta/stats.json") else None

    def _episodes(self) -> list[Episode]:
        place = f"{self.root}/meta/episodes{'' if self.is_v3 else '.jsonl'}"
        if self.info.get("total_episodes") == 0:
            raise FormatError(f"{self.root} has no episode with a step in it")
        with parsing(place):
            if self.is_v3:
                found = glob.glob("meta/episodes/*/*.parquet", root_dir=self.root)
                names = sorted(map(with_slashes, found), key=natural)
                episodes = [row for name in names for row in self._table(name)]
            else:
                episodes = list(self._lines("meta/episodes.jsonl"))
            seen = set()
            for episode in episodes:
                index, length = episode["episode_index"], episode["length"]
                if type(index) is not int or type(length) is not int or length < 0:
                    raise ValueError(f"episode {index!r} has the length {length!r}")
                if index in seen:
                    raise ValueError(f"it lists episode {index} twice")
                seen.add(index)
            if len(episodes) < (total := self.info.get("total_episodes", 0)):
                raise FormatError(
                    f"{place} lists {len(episodes):,} of the {total:,} episodes that info.json counts",
                    advice=_INCOMPLETE + " Or did the recording end without finalize()?" * self.is_v3,
                )
        return sorted(episodes, key=lambda episode: episode["episode_index"])

    def _json(self, name: str) -> dict[str, Any]:
        return read_json(self.file(name))

    def _lines(self, name: str) -> Iterator[dict[str, Any]]:
        with open(self.file(name).path, "rb") as lines:
            yield from map(parse_json, filter(bytes.strip, lines))

    def _table(self, name: str) -> list[dict[str, Any]]:
        with parquet(self.file(name).path) as file:
            wanted = [column for column in file.schema_arrow.names if not column.startswith("stats/")]
            return file.read(wanted, use_threads=False).to_pylist()


def _pooled(parts: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """The statistics of several episodes together, from those of each."""
    totals: dict[str, dict[str, Any]] = {}
    for part in parts:
        for key, given in part.items():
            new = {name: np.array(given[name]) for name in ("min", "max", "mean", "std", "count")}
            if old := totals.get(key):
                count, shift = old["count"] + new["count"], new["mean"] - old["mean"]
                share = new["count"].item() / count.item()
                variance = (1 - share) * (old["std"] ** 2 + share * shift**2) + share * new["std"] ** 2
                ends = {"min": np.minimum(old["min"], new["min"]), "max": np.maximum(old["max"], new["max"])}
                new = ends | {"mean": old["mean"] + share * shift, "std": np.sqrt(variance), "count": count}
            totals[key] = new
    return {key: {name: value.tolist() for name, value in found.items()} for key, found in totals.items()}
