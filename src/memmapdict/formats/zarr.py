"""Zarr 2 and 3, as a folder or a zip, through zarr. Groups are groups, arrays are leaves, attributes go to attrs."""

from __future__ import annotations

import contextlib
import importlib
import operator
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from memmapdict.errors import FormatError, warn
from memmapdict.formats import npy, zarr_export, zarr_times
from memmapdict.formats.arrangement import Arrangement
from memmapdict.formats.blobs import Scratch
from memmapdict.formats.derived_entries import computed, of_items
from memmapdict.formats.entries import Box, Contents, Dense, Refused, as_shape, is_number
from memmapdict.formats.entry_copier import EntryCopier, items_in_order, read_by_chunks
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
_Times = dict[Key, np.dtype[Any]]

check = zarr_export.check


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
    times: _Times = {}
    _add_node(contents, Tree(contents), store, (), times)
    zarr_times.add_times(contents, times)
    zarr_export.restore(contents)
    videos = os.path.join(os.path.dirname(contents.path), "videos")
    if os.path.basename(contents.path) == "replay_buffer.zarr" and os.path.isdir(videos):
        warn(
            f"{contents.path}: the images of this recording are videos in {videos}, which are not read. To have them, "
            "convert the Zarr that Diffusion Policy's real_data_to_replay_buffer makes of both.",
            UserWarning,
        )


def write(arranged: Arrangement, path: str, copier: EntryCopier) -> None:
    zarr_export.write_into(zarr.create_group(LocalStore(path), zarr_format=3), arranged, copier)


def _add_node(contents: Contents, tree: Tree, store: Any, key: Key, times: _Times) -> None:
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
        _add_array(contents, tree, store, key, meta, times)
        return
    contents.add_group(key)
    for name in tree.folders(key):
        _add_node(contents, tree, store, (*key, name), times)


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


def _add_array(contents: Contents, tree: Tree, store: Any, key: Key, meta: dict[str, Any], times: _Times) -> None:
    codecs = _codecs(meta)
    chunks = _Chunks(store, blosc=codecs[-1:] == ["blosc"] and "sharding_indexed" not in codecs)
    if isinstance(array := _opened(chunks, tree.place(key), meta["zarr_format"], codecs), Refused):
        contents.add(key, array)
        return
    read = _reader(f"{contents.path}: {show(key or ('data',))}", array, chunks)
    source = Dense(as_shape(array.shape), "uint8", read, (), array.chunks)
    _add_values(contents, key, source, array.dtype, "vlen-bytes" in codecs, times)


def _opened(chunks: _Chunks, place: str, version: Any, codecs: list[str]) -> Any:
    if "pickle" in codecs:
        return Refused("holds pickled Python objects, which are never loaded")
    for codec in codecs:
        if codec.startswith("imagecodecs_") and codec not in numcodecs.registry.codec_registry:
            try:
                importlib.import_module("imagecodecs.numcodecs").register_codecs([codec], verbose=False)
            except ImportError:
                return Refused(f"needs the codec {codec!r:.80} (pip install imagecodecs)")
    try:
        return zarr.open_array(chunks, path=place, mode="r", zarr_format=version)
    except (LookupError, TypeError, ValueError) as error:
        return Refused(f"cannot be opened by zarr ({printable(str(error)[:200])})")


def _add_values(contents: Contents, key: Key, source: Dense, dtype: Any, are_bytes: bool, times: _Times) -> None:
    """`source` reads arrays of `dtype`, whatever it says itself. Of records, each field is a leaf."""
    if dtype.names:
        contents.enter(key)
        for name in dtype.names:
            part = computed(source, operator.itemgetter(name), "uint8", "is a field of records")
            _add_values(contents, (*key, name), part, dtype[name], are_bytes, times)
    elif is_number(dtype):
        contents.add(key, replace(source, dtype=dtype.name))
    elif dtype.kind in "Mm" and (usual := zarr_times.usual_dtype(dtype)):
        contents.add(key, computed(source, lambda block: block.astype(usual).view(np.int64), "int64", "holds times"))
        times[key or ("data",)] = usual
    elif dtype.kind in "USTO":
        field, size = Field("bytes" if dtype.kind == "S" or are_bytes else "str"), source.nbytes * dtype.itemsize
        contents.add(key, of_items(source.shape, field, lambda _: items_in_order(source), size))
    else:
        contents.add(key, npy.refusal(dtype))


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
