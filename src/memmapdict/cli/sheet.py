"""A contact sheet: tiles in a grid, as a PNG file. Only this module and `strip` need Pillow."""

from __future__ import annotations

import colorsys
import errno
import math
import os

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from memmapdict.cli.pictures import Tile
from memmapdict.kernels.types import Array
from memmapdict.system.paths import absolute
from memmapdict.system.publish import publish

_GAP, _LINE = 8, 15
_PAPER, INK = (245, 245, 245), (20, 20, 20)
_MOST_PIXELS = 1 << 26
#: Hues a golden angle apart, so that classes with neighbouring numbers differ most.
_PALETTE = np.array([colorsys.hsv_to_rgb((number - 1) * 0.381966 % 1, 0.9, 1) for number in range(251)]) * 255


def check_output(output: str, overwrite: bool) -> bool:
    """Raise unless a sheet may be put at this path. Returns whether it replaces a file."""
    path = absolute(output)
    if not path.lower().endswith(".png"):
        raise ValueError(f"{output}: the sheet is a PNG file, so its name must end in .png")
    if os.path.lexists(path) and not (overwrite and os.path.isfile(path)):
        advice = "Pass --overwrite to replace it." if os.path.isfile(path) else "Choose another path."
        raise FileExistsError(f"{output} exists. {advice}")
    if not os.path.isdir(os.path.dirname(path)):
        raise FileNotFoundError(errno.ENOENT, "no such directory", os.path.dirname(path))
    return os.path.lexists(path)


class Sheet:
    def __init__(self, count: int, columns: int | None, size: int, masks: bool, lines: int) -> None:
        self._size, self._placed = size, 0
        self._width, self._height = size * (1 + masks) + 2 * masks + _GAP, size + lines * _LINE + _GAP
        self._columns = min(columns or math.ceil(math.sqrt(1.5 * count * self._height / self._width)), count)
        width, height = self._columns * self._width + _GAP, math.ceil(count / self._columns) * self._height + _GAP
        self.image = blank(width, height, "Choose fewer --rows or a smaller --size.")
        self._draw, self._font = ImageDraw.Draw(self.image), ImageFont.load_default(12)

    def add(self, tile: Tile) -> None:
        down, across = divmod(self._placed, self._columns)
        left, top, size = _GAP + across * self._width, _GAP + down * self._height, self._size
        self._placed += 1
        if tile.pixels.size:
            picture = fitted_picture(tile.pixels, size)
            self.image.paste(picture, (left, top + size - picture.height))
            if tile.mask is not None and tile.mask.size:
                self.image.paste(_tinted(picture, tile.mask), (left + size + 2, top + size - picture.height))
        for line, caption in enumerate(tile.captions):
            text = fitted_text(caption, self._font, self._width - _GAP)
            self._draw.text((left, top + size + 1 + line * _LINE), text, INK, self._font)


def blank(width: int, height: int, advice: str) -> Image.Image:
    if width * height > _MOST_PIXELS:
        raise ValueError(f"the sheet would be {width:,} x {height:,} pixels. {advice}")
    return Image.new("RGB", (width, height), _PAPER)


def save(image: Image.Image, output: str, overwrite: bool) -> None:
    """All or nothing."""

    def write(draft: str) -> None:
        try:
            image.save(draft, "PNG", compress_level=3)
        except OSError as error:
            raise OSError(error.errno, error.strerror or str(error), absolute(output)) from None

    publish(absolute(output), write, lambda: check_output(output, overwrite))


def fitted_size(pixels: Array, size: int) -> tuple[int, int]:
    """The width and height that make the longer side `size`."""
    height, width = pixels.shape[:2]
    scale = size / max(height, width, 1)
    return max(round(width * scale), 1), max(round(height * scale), 1)


def fitted_picture(pixels: Array, size: int) -> Image.Image:
    method = Image.Resampling.NEAREST if size >= max(pixels.shape[:2]) else Image.Resampling.BOX
    return Image.fromarray(np.ascontiguousarray(pixels)).resize(fitted_size(pixels, size), method)


def fitted_text(text: str, font: ImageFont.FreeTypeFont | ImageFont.ImageFont, room: int) -> str:
    if (length := font.getlength(text)) <= room:
        return text
    text = text[: int(len(text) * room / length)]
    while text and font.getlength(f"{text}...") > room:
        text = text[:-1]
    return f"{text}..."


def _tinted(picture: Image.Image, mask: Array) -> Image.Image:
    """The picture with a colour for each class but 0. The mask is stretched to fit."""
    colours = np.where(mask == 0, 0, (mask - 1) % (len(_PALETTE) - 1) + 1).astype(np.uint8)
    fitted = np.asarray(Image.fromarray(colours).resize(picture.size, Image.Resampling.NEAREST))
    pixels = np.asarray(picture)
    mixed = np.where(fitted[..., None] == 0, pixels, 0.4 * pixels + 0.6 * _PALETTE[fitted])
    return Image.fromarray(mixed.astype(np.uint8))
