"""Zarr 2 and 3, as a folder or a zip, through zarr. Groups are groups, arrays are leaves, attributes go to attrs."""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from memmapdict.errors import FormatError, warn
from memmapdict.formats import npy
from memmapdict.formats.blobs import Scratch
from memmapdict.formats.derived_entries import of_items
from memmapdict.formats.entries import Box, Contents, Dense, Entry, Refused, as_shape, is_number
from memmapdict.formats.entry_copier import items_in_order, read_by_chunks
from memmapdict.formats.zarr_tree import MARKS, Tree
from memmapdict.kernels.types import Array
from memmapdict.schema import Field, Key
from memmapdict.schema.keys import printable, show

try:
    import numcodecs
    import zarr
    from zarr.core.sync import sync
    from zarr.storage import LocalStore, WrapperStore, ZipStore
except ImportError as error:
    raise ImportError("Zarr needs zarr 3 or later: pip install 'memmapdict[zarr]'") from error

#: How many chunks one call may read. zarr has a task for each, however small it is.
_MOST_CHUNKS = 1024


class _Chunks(WrapperStore):  # type: ignore[type-arg, misc, unused-ignore]
    """The chunks of one array. zarr takes an absent one for the fill value, and Blosc reads past a short one's end."""

    def __init__(self, store: Any, blosc: bool = False) -> None:
        super().__init__(store)
        self.blosc = blosc
        self.absent: str | None = None

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        data = await super().get(key, prototype, byte_range)
        if key.rpartition("/")[2] in (*MARKS, ".zattrs"):
            return data
        if data is None:
            self.absent = self.absent or key
        elif not len(data) or (self.blosc and len(data) != int.from_bytes(data[12:16].to_bytes(), "little")):
            raise EOFError(f"the chunk {key} is cut off")
        return data


def read(contents: Contents) -> None:
    if os.path.isdir(contents.path):
        store: Any = LocalStore(contents.path, read_only=True)
    else:
        store = contents.closing.enter_context(sync(ZipStore.open(contents.path, mode="r")))
    _add_node(contents, Tree(contents), store, ())
    videos = os.path.join(os.path.dirname(contents.path), "videos")
    if os.path.basename(contents.path) == "replay_buffer.zarr" and os.path.isdir(videos):
        warn(
            f"{contents.path}: the images of this recording are videos in {videos}, which are not read. To have them, "
            "convert the Zarr that Diffusion Policy's real_data_to_replay_buffer makes of both.",
            UserWarning,
        )


def _add_node(contents: Contents, tree: Tree, store: Any, key: Key) -> None:
    meta = tree.json(key, "zarr.json") or tree.json(key, ".zarray") or tree.json(key, ".zgroup")
    if meta is None:
        if not key:
            raise ValueError("its metadata is empty")
        if not key[-1].startswith("."):
            contents.add(key, Refused("has no Zarr metadata, as after an interrupted copy", minor=True))
        return
    new = meta.get("zarr_format") == 3
    contents.add_attributes(key, dict(meta.get("attributes") or {}) if new else tree.json(key, ".zattrs") or {})
    if "shape" in meta:
        contents.add(key, _array(contents.path, tree, store, key, meta))
        return
    contents.add_group(key)
    for name in tree.folders(key):
        _add_node(contents, tree, store, (*key, name))


def _codecs(meta: Any) -> list[str]:
    """The names of an array's codecs in the order of writing, each before those inside it."""
    if "codecs" not in meta:
        return [codec["id"] for codec in (*(meta.get("filters") or ()), meta.get("compressor")) if codec]
    names = []
    for codec in meta["codecs"]:
        settings = codec.get("configuration", {})
        inner = [*settings.get("codecs", ()), *settings.get("index_codecs", ())]
        names += [codec["name"].removeprefix("numcodecs."), *_codecs({"codecs": inner})]
    return names


def _array(path: str, tree: Tree, store: Any, key: Key, meta: dict[str, Any]) -> Entry:
    codecs = _codecs(meta)
    if "pickle" in codecs:
        return Refused("holds pickled Python objects, which are never loaded")
    for codec in codecs:
        if codec.startswith("imagecodecs_") and codec not in numcodecs.registry.codec_registry:
            try:
                importlib.import_module("imagecodecs.numcodecs").register_codecs([codec], verbose=False)
            except ImportError:
                return Refused(f"needs the codec {codec!r:.80} (pip install imagecodecs)")
    chunks = _Chunks(store, blosc=codecs[-1:] == ["blosc"] and "sharding_indexed" not in codecs)
    try:
        array = zarr.open_array(chunks, path=tree.place(key), mode="r", zarr_format=meta["zarr_format"])
    except (LookupError, TypeError, ValueError) as error:
        return Refused(f"cannot be opened by zarr ({printable(str(error)[:200])})")
    shape, dtype = as_shape(array.shape), array.dtype
    read = _reader(f"{path}: {show(key or ('data',))}", array, chunks)
    if is_number(dtype):
        return Dense(shape, dtype.name, read, (), array.chunks)
    if dtype.kind not in "USTO":
        return npy.refusal(dtype)
    field = Field("bytes" if dtype.kind == "S" or "vlen-bytes" in codecs else "str")

    def items(_: Scratch) -> Iterator[Any]:
        return items_in_order(Dense(shape, "uint8", read))

    return of_items(shape, field, items, array.size * dtype.itemsize)


def _reader(place: str, array: Any, chunks: _Chunks) -> Callable[[Box, Scratch], Array]:
    warned = False

    def read(box: Box, _: Scratch) -> Array:
        nonlocal warned
        with _decoding(place):
            block = read_by_chunks(lambda part: np.asarray(array[part or ...]), box, array.chunks, _MOST_CHUNKS)
        if chunks.absent and not warned:
            warned = True
            warn(
                f"{place} has no chunk {chunks.absent}, so that part is read as {array.fill_value or 0}. zarr leaves "
                "out a chunk that has only the fill value, and so does an interrupted copy.",
                UserWarning,
            )
        return block

    return read


@contextlib.contextmanager
def _decoding(place: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each codec has errors of its own
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        raise FormatError(f"{place} is damaged or cut off: {printable(str(error)[:300])}") from error
