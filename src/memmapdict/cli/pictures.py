"""Which leaves are images, masks and labels, and their rows as pixels and captions."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from memmapdict.cli.arguments import find_keys, spelt
from memmapdict.cli.boxes import Boxes, BoxKeys
from memmapdict.cli.classes import Names, class_names, listed, numbered
from memmapdict.cli.terminal import escaped
from memmapdict.container.memmapdict import MemmapDict
from memmapdict.kernels.types import Array
from memmapdict.schema import Field, Key
from memmapdict.schema.dtypes import EXTENDED

_IMAGE = re.compile(r"image|img|pixel|rgb|frame|obs", re.IGNORECASE)
_MASK = re.compile(r"mask|seg|annotation$", re.IGNORECASE)
_LABEL = re.compile(r"label|target|class|caption|name|(^|/)y$", re.IGNORECASE)
NOT_FINITE = (255, 0, 255)
#: Of an image that is not grey or colour, this many channels are drawn.
_MOST_CHANNELS = 16


class Keys(NamedTuple):
    image: Key
    mask: Key | None
    labels: list[Key]
    channels_first: bool
    names: Names
    boxes: BoxKeys | None = None


class Tile(NamedTuple):
    #: uint8 `[H, W, 3]`.
    pixels: Array
    #: Whole numbers, `[H, W]`, with 0 for the background.
    mask: Array | None
    captions: list[str]
    #: By their corners, as fractions of `pixels`.
    boxes: Boxes | None


def choose_keys(
    store: MemmapDict, image: str | None, mask: str | None, labels: Sequence[str], layout: str | None
) -> Keys:
    fields = store.schema.fields

    def rank(key: Key) -> tuple[bool, bool, bool]:
        return bool(_MASK.search(spelt(key))), not _IMAGE.search(spelt(key)), fields[key].dtype != "uint8"

    mask_key = None if mask is None else find_leaf(store, mask)
    likely = (key for key in images_in(store) if key != mask_key)
    image_key = min(likely, key=rank, default=None) if image is None else find_leaf(store, image)
    if image_key is None:
        raise ValueError(
            "no leaf looks like images, with rows of [H, W], [C, H, W] or [H, W, C]. Name one with --image."
        )
    if not _is_image(fields[image_key]):
        raise ValueError(f"a row of {image!r} is {fields[image_key]}, and an image is [H, W], [C, H, W] or [H, W, C]")
    if mask_key is None:
        masks = [key for key, field in fields.items() if key != image_key and _is_mask(field) and _is_large(field)]
        named = [key for key in masks if _MASK.search(spelt(key))]
        mask_key = next(iter(named or [key for key in masks if _LABEL.search(spelt(key))]), None)
    elif not _is_mask(fields[mask_key]):
        raise ValueError(f"a row of {mask!r} is {fields[mask_key]}, and a mask is [H, W], [1, H, W] or [H, W, 1]")
    found = [key for key, field in fields.items() if len(field.shape) < 2 and _LABEL.search(spelt(key))]
    found += [key for key in class_names(store.schema) if not fields[key].shape and key not in found]
    label_keys = [find_leaf(store, text) for text in labels] or found[:3]
    return camera_keys(store, image_key, layout)._replace(mask=mask_key, labels=label_keys)


def find_leaf(store: MemmapDict, text: str) -> Key:
    key = find_keys(store, text)[0]
    if key not in store.schema.fields:
        raise KeyError(f"{text!r} is a group. Choose one of its leaves.")
    return key


def images_in(store: MemmapDict) -> list[Key]:
    """The leaves that look like images."""
    return [key for key, field in store.schema.fields.items() if _is_image(field) and _is_large(field)]


def camera_keys(store: MemmapDict, key: Key, layout: str | None) -> Keys:
    """For these images alone."""
    return Keys(key, None, [], layout == "chw" if layout else _channels_first(store.schema.fields[key]), {})


def _is_image(field: Field) -> bool:
    return len(field.shape) in (2, 3) and field.numpy.kind != "c"


def _is_mask(field: Field) -> bool:
    return _is_image(field) and (len(field.shape) == 2 or 1 in (field.shape[0], field.shape[2]))


def _is_large(field: Field) -> bool:
    """Unlike boxes, `[null, 4]`."""
    return sum(size is None or size >= 8 for size in field.shape) >= 2


def _channels_first(field: Field) -> bool:
    if len(field.shape) == 2:
        return False
    names = [name.lower() for name in field.dims or ("", "", "")]
    for dim in (0, 2):
        if names[dim] in ("c", "channel", "channels"):
            return dim == 0
    first, last = (math.inf if size is None else size for size in field.shape[::2])
    return first <= last


def tile_of(row: MemmapDict, position: str, keys: Keys, size: int) -> Tile:
    """Large images are thinned first, to no less than four times `size`."""
    image, mask, boxes = image_of(row, keys), None, None
    if keys.mask is not None:
        mask = np.asarray(row[keys.mask])
        mask = _classes(_thinned(mask if mask.ndim == 2 else mask[0] if len(mask) == 1 else mask[..., 0], size))
    captions = [f"row {position}", *(_caption(key, row, keys) for key in keys.labels)]
    thinned = _thinned(image, size)
    pixels = _pixels(thinned[..., :_MOST_CHANNELS], keys.channels_first)
    if keys.boxes is not None and pixels.size:
        numbers, classes = keys.boxes.read(row)
        first_frame = np.divide(thinned.shape[1::-1] * 2, pixels.shape[1::-1] * 2)  # of several side by side
        boxes = Boxes(keys.boxes.corners(numbers, *image.shape[1::-1]).clip(0, 1) * first_frame, classes)
    return Tile(pixels, mask, [escaped(caption) for caption in captions], boxes)


def image_of(row: MemmapDict, keys: Keys) -> Array:
    """As `[H, W, C]`."""
    image = np.asarray(row[keys.image])
    return image[..., None] if image.ndim == 2 else np.moveaxis(image, 0, 2) if keys.channels_first else image


def _thinned(image: Array, size: int) -> Array:
    step = max(max(image.shape[:2]) // (4 * size), 1)
    return image[::step, ::step]


def _pixels(image: Array, channels_first: bool) -> Array:
    """uint8 as it is, floats from 0 to 1 as they are meant, and anything else stretched from its least to its most."""
    if not image.size:
        return np.zeros((0, 0, 3), np.uint8)
    with np.errstate(all="ignore"):
        values = image.astype(np.float64)
        finite = np.isfinite(values)
        low, high = (values[finite].min(), values[finite].max()) if finite.any() else (0, 1)
        if image.dtype == np.uint8:
            low, high = 0, 255
        elif low >= 0 and high <= 1:
            low, high = 0, 1
        values = np.where(finite, (values / 2 - low / 2) / (high / 2 - low / 2) if high > low else 0.5, np.nan)
    if values.shape[2] == 4 and not channels_first:  # RGBA; four channels in front are usually stacked frames
        values = values[..., :3] * values[..., 3:] + 0.5 * (1 - values[..., 3:])
    elif values.shape[2] != 3:
        values = _side_by_side(values)
    pixels = np.broadcast_to(np.nan_to_num(values) * 255 + 0.5, (*values.shape[:2], 3)).astype(np.uint8)
    pixels[np.isnan(values).any(axis=2)] = NOT_FINITE
    return pixels


def _side_by_side(values: Array) -> Array:
    height, width, channels = values.shape
    across = math.ceil(math.sqrt(channels))
    down = math.ceil(channels / across)
    grid = np.pad(values, ((0, 0), (0, 0), (0, across * down - channels))).reshape(height, width, down, across)
    return grid.transpose(2, 0, 3, 1).reshape(down * height, across * width, 1)


def _classes(mask: Array) -> Array:
    """A mask of probabilities is cut at a half."""
    if mask.dtype.kind in "biu":
        return mask.astype(np.int64)
    with np.errstate(all="ignore"):
        return np.nan_to_num(mask.astype(np.float64), posinf=0, neginf=0).clip(-(2**31), 2**31).round().astype(np.int64)


def _caption(key: Key, row: MemmapDict, keys: Keys) -> str:
    field = row.schema.fields[key]
    if names := keys.names.get(key):
        numbers = np.asarray(row[key]).flat[:32].tolist()
        if key == keys.labels[0] and not field.shape and 0 <= numbers[0] < len(names):
            return numbered(numbers[0], names)
        return f"{key[-1]}: {listed(numbers, names)}"
    return caption_of(row, key) if field.text else f"{key[-1]}: {caption_of(row, key)}"


def caption_of(row: MemmapDict, key: Key) -> str:
    """The start of a value, as text."""
    value, field = row[key], row.schema.fields[key]
    if field.dtype == "json" and not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)[:200]
    if field.text:
        return value[:200] if isinstance(value, str) else repr(value[:200])
    array = np.asarray(value).flat[:32]
    items: list[Any] = (array.astype(np.float32) if field.dtype in EXTENDED else array).tolist()
    return " ".join(f"{item:.4g}" if isinstance(item, float) else str(item) for item in items)
