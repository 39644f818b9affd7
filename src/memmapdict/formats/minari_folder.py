"""What the layouts of a Minari dataset share: the `data` folder with its metadata, and frames in JPEG."""

from __future__ import annotations

import io
import itertools
import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np

from memmapdict.batch.blocks import BLOCK_BYTES
from memmapdict.disk.links import check_inside, is_blob
from memmapdict.errors import FormatError
from memmapdict.formats import minari_spaces
from memmapdict.formats.arrangement import listing
from memmapdict.formats.blobs import FileVersion, Scratch, parsing
from memmapdict.formats.derived_entries import of_items
from memmapdict.formats.entries import Box, Contents, Dense
from memmapdict.formats.json_files import read_json
from memmapdict.kernels.types import Array, Shape
from memmapdict.schema import Field
from memmapdict.schema.keys import natural, printable

METADATA, HDF5_FILE = "metadata.json", "main_data.hdf5"
#: Minari's names for what has a space, and for the space.
SPACES = {"observations": "observation_space", "actions": "action_space"}
#: Our names for the rest of a step, and Minari's.
SCALARS = {"reward": "rewards", "terminated": "terminations", "truncated": "truncations"}
_LAYOUTS = ("hdf5", "arrow", "parquet")


class Folder:
    """A dataset's `data` folder. `contents` is that, or the folder around it."""

    def __init__(self, contents: Contents) -> None:
        self.contents, self.path = contents, contents.path
        if os.path.isfile(f"{self.path}/data/{METADATA}"):
            check_inside(self.path, "data")
            self.path += "/data"
        self._metadata_path = f"{self.path}/{METADATA}"
        self._is_cached = os.path.basename(os.path.dirname(os.path.realpath(self._metadata_path))) == "blobs"
        self.metadata = self.json(METADATA)
        self.layout = self.metadata.get("data_format", "hdf5")
        if self.layout not in _LAYOUTS:
            problem = f"data_format is {self.layout!r:.80}, and the known ones are {', '.join(_LAYOUTS)}"
            raise FormatError(problem, place=self._metadata_path)
        #: By Minari's name for what they describe. Old datasets leave them to the environment.
        self.spaces = {}
        for name, attr in SPACES.items():
            if attr in self.metadata:
                with parsing(f"{self._metadata_path}: {attr}"):
                    self.spaces[name] = minari_spaces.parsed(self.metadata[attr])

    def file(self, name: str) -> FileVersion:
        """A file that lies inside, or among the blobs of a download cache."""
        if not (self._is_cached and is_blob(self.path, name, METADATA)):
            check_inside(self.path, name)
        if not os.path.isfile(path := f"{self.path}/{name}"):
            raise FormatError(f"{path} is missing. Was the copy interrupted?")
        self.contents.files.append(FileVersion.of(path))
        return self.contents.files[-1]

    def json(self, name: str) -> dict[str, Any]:
        return read_json(self.file(name))

    def total(self, what: str) -> int:
        if type(count := self.metadata.get(f"total_{what}")) is not int or count < 0:
            raise FormatError(f"total_{what} is {count!r:.80}, which is no count", place=self._metadata_path)
        return count

    def episode_names(self, prefix: str, found: Collection[str]) -> list[str]:
        """The episodes in order, if those that were found are the ones that the metadata counts."""
        count = self.total("episodes")
        wanted = (f"{prefix}{number}" for number in range(count))
        if missing := list(itertools.islice((name for name in wanted if name not in found), 1)):
            raise self.incomplete(f"counts {count:,} episodes, and {missing[0]!r} is missing")
        names = [f"{prefix}{number}" for number in range(count)]
        if extra := sorted(set(found).difference(names), key=natural):
            raise self.incomplete(f"counts {count:,} episodes, and leaves out {listing(list(map(printable, extra)))}")
        return names

    def incomplete(self, problem: str) -> FormatError:
        return FormatError(f"{self._metadata_path} {problem}", advice="Was its writing or its copy interrupted?")


def dataset_around(path: str) -> str | None:
    """The folder of the dataset whose HDF5 file this is."""
    folder, name = os.path.split(path)
    if name != HDF5_FILE or not os.path.isfile(f"{folder}/{METADATA}"):
        return None
    return os.path.dirname(folder) if os.path.basename(folder) == "data" else folder


def image_shape(space: minari_spaces.Space | None) -> Shape | None:
    """The shape of a space whose values some release of Minari may have encoded as JPEG."""
    if space and space["type"] == "Box" and space.get("dtype") == "uint8" and len(space["shape"]) in (2, 3):
        return minari_spaces.shape_of(space)
    return None


def decoded(place: str, count: int, shape: Shape, jpegs: Callable[[slice], Iterable[Any]]) -> Dense:
    """Frames as Pillow decodes them, which is what Minari gives. `jpegs` has the bytes of some."""
    try:
        from PIL import Image
    except ImportError as error:
        raise ImportError(
            "the JPEG frames of a Minari dataset need Pillow: pip install 'memmapdict[minari]'"
        ) from error

    def frame(number: int, data: Any) -> Array:
        try:
            with Image.open(io.BytesIO(data), formats=["JPEG"]) as image:
                found = (image.height, image.width, len(image.getbands()))
                if found != (*shape, 1)[:3]:
                    raise FormatError(f"frame {number} is {list(found)}, and its space {list(shape)}", place=place)
                return np.asarray(image).reshape(shape)
        except (OSError, Image.DecompressionBombError) as error:
            raise FormatError(f"frame {number} is not a whole JPEG", place=place) from error

    def read(box: Box, _: Scratch) -> Array:
        frames = np.empty((box[0].stop - box[0].start, *shape), np.uint8)
        for at, data in zip(range(len(frames)), jpegs(box[0]), strict=True):
            frames[at] = frame(box[0].start + at, data)
        return frames[:, *box[1:]]

    def items(_: Scratch) -> Iterator[Any]:
        step = max(BLOCK_BYTES // max(math.prod(shape), 1), 1)
        return (data for start in range(0, count, step) for data in jpegs(slice(start, min(start + step, count))))

    return Dense((count, *shape), "uint8", read, (), (1, *shape), files=of_items((count,), Field("bytes"), items, 0))
