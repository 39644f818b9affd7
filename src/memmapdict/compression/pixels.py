"""One picture, to a file and back. simplejpeg does the usual JPEGs, and Pillow the rest, with the same pixels."""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from memmapdict.compression.image_headers import BadImage, Bytes, Header, check_sides, layout_of, shape_in
from memmapdict.kernels.types import Array
from memmapdict.schema import Field
from memmapdict.schema.codec import Codec
from memmapdict.schema.image_layout import ImageLayout

DEFAULT_QUALITY = 90
#: Up to here colour is kept at half the resolution, as is usual. Above, that would be the larger part of the error.
_LAST_SUBSAMPLED_QUALITY = 90
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
#: libjpeg's warnings that it has made pixels up. Pillow would not pass them on.
_LOST_PIXELS = re.compile(r"[Pp]remature end|bad \w+ code|instead of RST")
#: For each EXIF orientation: the steps through a file's rows and columns. From 5 on, the two then change places.
_STEPS = {1: (1, 1), 2: (1, -1), 3: (-1, -1), 4: (-1, 1), 5: (1, 1), 6: (-1, 1), 7: (-1, -1), 8: (1, -1)}


@functools.cache
def _library(name: str) -> Any:
    """None if it is not installed."""
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def require(codec: str) -> None:
    """Pillow alone serves a png leaf, even for its JPEG rows."""
    needed = {"PIL.JpegImagePlugin": "Pillow", "PIL.PngImagePlugin": "Pillow"}
    for module, name in (needed | {"simplejpeg": "simplejpeg"} if codec == "jpeg" else needed).items():
        if _library(module) is None:
            _library.cache_clear()  # it may be installed before the next try
            raise ImportError(f"the codec {codec} needs {name}: pip install 'memmapdict[{codec}]'")


def keeps_files(codec: Codec, source: Codec) -> bool:
    """Whether a copy with an image codec takes the source's files. Whoever asks for another JPEG wants it smaller."""
    return codec.name == "png" or (source.name == "jpeg" and codec.quality in (None, source.quality or DEFAULT_QUALITY))


def encode(codec: Codec, row: Array, layout: ImageLayout) -> bytes:
    """A row with no elements has no bytes."""
    if not row.size:
        return b""
    picture = np.ascontiguousarray(_channels_last(row, layout))
    check_sides(codec.name, *picture.shape[:2])
    grey = layout.channels == 1
    if codec.name == "jpeg":
        quality = codec.quality or DEFAULT_QUALITY
        subsampling = "Gray" if grey else "420" if quality <= _LAST_SUBSAMPLED_QUALITY else "444"
        return _library("simplejpeg").encode_jpeg(picture, quality, "GRAY" if grey else "RGB", subsampling, False)
    file, level = io.BytesIO(), 6 if codec.level is None else codec.level
    _library("PIL.Image").fromarray(picture[..., 0] if grey else picture).save(file, "PNG", compress_level=level)
    return file.getvalue()


def decode(data: Bytes, header: Header, row: Array, layout: ImageLayout) -> None:
    """Fill a contiguous row, whose shape is that which `shape_in` gives."""
    target = _channels_last(row, layout)
    if header.orientation != 1:
        down, across = _STEPS[header.orientation]
        target = (target.swapaxes(0, 1) if header.orientation > 4 else target)[::down, ::across]
    if _is_usual_jpeg(header) and layout.channels in (1, 3) and row.itemsize == 1:
        buffer = target if target.flags.c_contiguous else np.empty(target.shape, np.uint8)
        if _turbo_decode(data, buffer):
            if buffer is not target:
                target[...] = buffer
            return
    with _opened(data, header) as image:
        target[...] = _pixels(image, header, layout.channels, row.dtype == bool).reshape(target.shape)


def check_decodes(data: Bytes, header: Header, layout: ImageLayout) -> None:
    """Raise `BadImage` unless `decode` will give the whole picture."""
    if header.codec == "jpeg":
        eighth = np.empty([-(-side // 8) for side in _file_sides(header)] + [1], np.uint8)
        if _library("simplejpeg") and _turbo_decode(data, eighth, 1) and _is_usual_jpeg(header):
            return
    else:
        with _opened(data, header) as image:
            image.verify()  # the chunks' CRCs, which decoding passes over
    with _opened(data, header) as image:
        image.load()
    _check_opaque(image, header, layout)


def upright(image: Any) -> Any:
    """A copy of one of Pillow's images, turned as its EXIF says, in a mode that a file of ours could have."""
    image = _library("PIL.ImageOps").exif_transpose(image)
    known = image.mode in ("1", "P", *_MODES.values()) or image.mode.startswith("I;16")
    return image if known else image.convert("RGBA" if image.has_transparency_data else "RGB")


def header_of(image: Any) -> Header:
    """That which an `upright` image would have as a PNG."""
    bits = 1 if image.mode == "1" else 16 if image.mode.startswith("I;16") else 8
    return Header("png", image.height, image.width, image.mode if bits == 8 else "L", bits, 1)


def row_of(image: Any, field: Field) -> Array:
    """An `upright` image as its file would be read."""
    header, layout = header_of(image), layout_of(field)
    row = np.empty(shape_in(header, field.dtype, layout), field.numpy)
    _check_opaque(image, header, layout)
    target = _channels_last(row, layout)
    target[...] = _pixels(image, header, layout.channels, row.dtype == bool).reshape(target.shape)
    return row


def _check_opaque(image: Any, header: Header, layout: ImageLayout) -> None:
    # In a mask, a value that is marked as transparent is a value like any other.
    has_alpha = header.mode.endswith("A") or (layout.channels == 3 and "transparency" in image.info)
    if has_alpha and layout.channels not in (2, 4) and image.convert("RGBA").getextrema()[3][0] < 255:
        advice = f"Give it png and {layout.channels + 1} channels in a schema, or put the image on a background."
        raise BadImage("it has transparent pixels, and the field has no alpha channel", advice=advice)


def _channels_last(row: Array, layout: ImageLayout) -> Array:
    return row if layout.channel_dim == 2 else row[..., None] if layout.channel_dim is None else row.transpose(1, 2, 0)


def _file_sides(header: Header) -> tuple[int, int]:
    return (header.width, header.height) if header.orientation > 4 else (header.height, header.width)


def _is_usual_jpeg(header: Header) -> bool:
    """simplejpeg rounds CMYK otherwise than Pillow."""
    return header.codec == "jpeg" and header.mode != "CMYK" and _library("simplejpeg") is not None


def _turbo_decode(data: Bytes, buffer: Array, least_side: int = 0) -> bool:
    """False for a file that is only unusual, with stray bytes or odd subsampling. simplejpeg keeps within `buffer`."""
    colours = "RGB" if buffer.shape[2] == 3 else "GRAY"
    try:
        done = _library("simplejpeg").decode_jpeg(data, colours, False, False, least_side, least_side, buffer=buffer)
    except ValueError as error:
        if _LOST_PIXELS.search(str(error)):
            raise BadImage(f"it is cut off or damaged ({error})") from None
        return False
    return done.shape == buffer.shape


class _WholeFile(io.BytesIO):
    """A read at its end fails, so that Pillow makes nothing up even where `LOAD_TRUNCATED_IMAGES` is set."""

    def read(self, size: int | None = -1, /) -> bytes:
        if not (data := super().read(size)) and size:
            raise ValueError("it ends too soon")
        return data


@contextlib.contextmanager
def _opened(data: Bytes, header: Header) -> Iterator[Any]:
    """Not by `Image.open`, which has a limit of its own on the size, and warns."""
    jpeg = header.codec == "jpeg"
    kind = _library("PIL.JpegImagePlugin").JpegImageFile if jpeg else _library("PIL.PngImagePlugin").PngImageFile
    try:
        with kind(_WholeFile(data)) as image:
            if image.size[::-1] != _file_sides(header):
                raise ValueError("it gives two sizes")
            yield image
    except MemoryError:
        raise
    except Exception as error:  # Pillow's parsers raise many kinds
        raise BadImage(f"it is cut off or damaged ({error})") from None


def _pixels(image: Any, header: Header, channels: int, as_bool: bool) -> Array:
    if channels == 1 and (as_bool or header.mode == "P" or header.bits == 16):
        pixels = np.asarray(image)
        return pixels.view(np.uint8) != 0 if as_bool else pixels  # Pillow's true is 255
    if channels in (1, 3):
        image.info.pop("transparency", None)  # or Pillow warns that it is lost
    return np.asarray(image if image.mode == _MODES[channels] else image.convert(_MODES[channels]))
