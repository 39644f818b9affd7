"""Images that are given as files: as bytes, as a path, or in the dict that Hugging Face has for one."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from memmapdict.batch.casts import to_numpy
from memmapdict.compression import pixels
from memmapdict.compression.image_headers import BadImage, Header, codec_of, read_header
from memmapdict.errors import BatchDimsError, SchemaError
from memmapdict.kernels.types import Shape
from memmapdict.schema.dtypes import dtype_name
from memmapdict.schema.image_layout import ImageLayout, image_layout
from memmapdict.schema.keys import Key, show
from memmapdict.schema.series import is_series, items_of_series, lineage
from memmapdict.schema.tree import is_non_tensor

_DICT_KEYS = frozenset({"bytes", "path"})
#: The header of nearly any JPEG lies within so many bytes.
_HEAD_BYTES = 1 << 16


def is_picture(item: Any) -> bool:
    """Whether this is one of Pillow's images. Those of int32 or float32 are arrays like any other."""
    return "PIL.Image" in lineage(item.__class__) and item.mode not in ("I", "F")


def is_image_file(item: Any) -> bool:
    """Whether this would be taken for a file, as a row of an image leaf. A picture is read as its file would be."""
    if is_picture(item):
        return True
    if isinstance(item, Mapping):
        return bool(item) and item.keys() <= _DICT_KEYS
    return isinstance(item, bytes | bytearray | os.PathLike) or (isinstance(item, memoryview) and item.ndim == 1)


def stands_for_file(item: Any) -> bool:
    """A `str` is meant as one, and `read_file` says what to do."""
    return is_image_file(item) or isinstance(item, str)


def listed(value: Any, key: Key = ()) -> Any:
    """Lists in place of any other container that files may come in."""
    if is_series(value.__class__):
        return items_of_series(value, key)
    objects = isinstance(value, np.ndarray) and value.dtype.kind in "OSU"
    return value.tolist() if objects or is_non_tensor(value) else value


def has_files(value: Any, batch_dims: int) -> bool:
    """Whether a value is a file or has one. It looks one level too deep, so that an error can say so."""
    value = listed(value)
    if isinstance(value, list | tuple):
        return batch_dims >= 0 and any(has_files(item, batch_dims - 1) for item in value)
    return stands_for_file(value)


def read_file(item: Any, most: int = -1) -> bytes:
    """The bytes of a file. Of one on disk, at most so many, and only if it starts as an image does."""
    if isinstance(item, str):
        raise BadImage(f"it is a str, {item!r:.80}", advice="To store the file of that name, pass a pathlib.Path.")
    data = item.get("bytes") if isinstance(item, Mapping) else item
    if isinstance(data, bytes | bytearray | memoryview):
        return bytes(data)
    if not (path := _path_of(item)):
        raise BadImage("it has neither bytes nor a path")
    with open(path, "rb") as file:
        codec_of(file.peek())
        return file.read(most)


def place_of(key: Key, name: str, item: Any) -> str:
    path = _path_of(item)
    return f"{show(key)}: {name} ({path!r})" if path else f"{show(key)}: {name}"


@contextlib.contextmanager
def naming(key: Key, name: str, item: Any) -> Iterator[None]:
    """Have the errors in reading an item say which it is."""
    try:
        yield
    except BadImage as error:
        raise SchemaError(error.problem, place=place_of(key, name, item), advice=error.advice) from None
    except OSError as error:
        raise OSError(error.errno, f"{show(key)}: {name}: {error.strerror}", _path_of(item)) from None


def join_image_dicts(leaves: Mapping[Key, Any], wants_image: Callable[[Key], bool]) -> dict[Key, Any]:
    """Flat leaves, in which Hugging Face's dicts were taken for groups, with those of image keys whole again."""
    groups = {key[:-1] for key in leaves if len(key) > 1 and key[-1] in _DICT_KEYS and wants_image(key[:-1])}
    for key, value in leaves.items() if groups else ():
        is_part = key[-1] in _DICT_KEYS and not hasattr(listed(value), "dtype")
        groups -= {key[:depth] for depth in range(len(key) + 1) if not (is_part and depth == len(key) - 1)}
    joined = {key[:-1] if key[:-1] in groups else key: value for key, value in leaves.items()}
    for key in groups:
        joined[key] = _zipped(key, leaves.get((*key, "bytes")), leaves.get((*key, "path")))
    return joined


def with_image_fields(leaves: Mapping[Key, Any], wants_image: Callable[[Key], bool], batch_dims: int) -> dict[Key, Any]:
    """The leaves to infer a schema from: `image_stand_in` of those that are to have an image codec."""
    return {
        key: image_stand_in(key, value, batch_dims) if wants_image(key) else value
        for key, value in join_image_dicts(leaves, wants_image).items()
    }


def image_stand_in(key: Key, value: Any, batch_dims: int) -> Any:
    """For a value with files or Pillow's images, the `shape` and `dtype` of their pixels. Any other is returned.

    If any sizes differ, both vary. Files are read as the arrays among them are, or else so that none loses a channel.
    """
    if not has_files(value, batch_dims):
        return value
    batch, items = _batch_and_items(key, value, batch_dims)
    headers: set[Header] = set()
    sides: set[Shape] = set()
    array_form = None
    for row, item in enumerate(items):
        with naming(key, f"item {row}" if batch else "the value", item):
            if stands_for_file(item):
                headers.add((header := _header_of(item))._replace(height=0, width=0))
                sides.add((header.height, header.width))
                continue
            if item is None:
                raise BadImage("it is None", advice="Leave that row out, or give it an image.")
            array = to_numpy(item, key)
            dtype = dtype_name(array.dtype)
            if not (layout := image_layout("png", dtype, array.shape)):
                raise BadImage(f"it is {dtype}{list(array.shape)}, which is no image")
            sides.add(array.shape[1:] if layout.channel_dim == 0 else array.shape[:2])
            array_form = array_form or (dtype, layout)
    dtype, layout = array_form or _common_form(headers)
    height, width = sides.pop() if len(sides) == 1 and not hasattr(value, "tensordicts") else (None, None)
    return SimpleNamespace(shape=(*batch, *layout.shape(height, width)), dtype=np.dtype(dtype))


def _path_of(item: Any) -> str | None:
    path = item.get("path") if isinstance(item, Mapping) else item if isinstance(item, os.PathLike) else None
    return os.fsdecode(path) if isinstance(path, str | os.PathLike) else None


def _zipped(key: Key, data: Any, path: Any) -> Any:
    """From the two columns of a batch of dicts, the dicts."""
    parts = listed(data), listed(path)
    counts = {len(part) for part in parts if isinstance(part, list | tuple)}
    if not counts:
        return {"bytes": parts[0], "path": parts[1]}
    if len(counts) > 1:
        raise SchemaError(f"{show(key)} has {len(parts[0]):,} items in 'bytes', and {len(parts[1]):,} in 'path'")
    columns = [part if isinstance(part, list | tuple) else [part] * max(counts) for part in parts]
    return [_zipped(key, *pair) for pair in zip(*columns, strict=True)]


def _batch_and_items(key: Key, value: Any, batch_dims: int) -> tuple[Shape, list[Any]]:
    batch, items = [], [listed(value, key)]
    for dim in range(batch_dims):
        if not all(isinstance(item, list | tuple | np.ndarray) for item in items):
            raise BatchDimsError(f"it has an image where batch dim {dim} needs a list of them", place=show(key))
        if len(sizes := set(map(len, items))) > 1:
            raise SchemaError(f"its size varies in dim {dim}, which is a batch dim", place=show(key))
        batch.append(max(sizes, default=0))
        items = [listed(inner, key) for item in items for inner in item]
    if any(isinstance(item, list | tuple) and has_files(item, 0) for item in items):
        raise SchemaError("a row is one image, and these rows are lists of them", place=show(key))
    return tuple(batch), items


def _header_of(item: Any) -> Header:
    if is_picture(item):
        return pixels.header_of(pixels.upright(item))
    try:
        return read_header(read_file(item, _HEAD_BYTES))
    except BadImage:
        return read_header(read_file(item))


def _common_form(headers: set[Header]) -> tuple[str, ImageLayout]:
    """Palettes give their indices, as masks need, but not among colour or JPEGs. Among JPEGs, alpha has no channel."""
    modes, dtypes = {header.mode for header in headers}, {header.dtype for header in headers}
    jpegs = any(header.codec == "jpeg" for header in headers)
    alpha = bool(modes & {"LA", "RGBA"}) and not jpegs
    colour = bool(modes & {"RGB", "RGBA", "CMYK"}) or ("P" in modes and (jpegs or "LA" in modes))
    channels = 1 + 2 * colour + alpha
    if channels > 1:
        return "uint8", ImageLayout(channels, 2)
    return "uint16" if "uint16" in dtypes else "uint8" if "uint8" in dtypes else "bool", ImageLayout(1, None)
