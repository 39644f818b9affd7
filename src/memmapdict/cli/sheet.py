"""A contact sheet: tiles in a grid and a legend, as a PNG file. Only this module and `strip` need Pillow."""

from __future__ import annotations

import colorsys
import errno
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from memmapdict.cli.arguments import spelt
from memmapdict.cli.boxes import Boxes
from memmapdict.cli.classes import name_of, numbered
from memmapdict.cli.pictures import Keys, Tile
from memmapdict.cli.terminal import escaped
from memmapdict.kernels.types import Array
from memmapdict.system.paths import absolute
from memmapdict.system.publish import publish

_GAP, _LINE = 8, 15
_PAPER, INK = (245, 245, 245), (20, 20, 20)
_MOST_PIXELS = 1 << 26
#: Hues a golden angle apart, so that classes with neighbouring numbers differ most.
_PALETTE = np.array([colorsys.hsv_to_rgb((number - 1) * 0.381966 % 1, 0.9, 1) for number in range(251)]) * 255
#: For a box with no class.
_PLAIN = (255, 220, 0)
#: From this `size` on, a box has room for the name of its class.
_TAGGED = 192
_MOST_IN_LEGEND, _MOST_BOXES, _SWATCH = 100, 1000, 10
Colour = tuple[int, ...]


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
    def __init__(self, count: int, columns: int | None, size: int, keys: Keys) -> None:
        self._size, self._placed, self._keys = size, 0, keys
        masks, lines = keys.mask is not None, 1 + len(keys.labels)
        self._in_masks: set[int] = set()
        #: The number of the colour of each class of the boxes so far. Texts get theirs in the order of appearance.
        self._in_boxes: dict[int | str, int] = {}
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
            if tile.mask is not None and tile.mask.size:
                self.image.paste(_tinted(picture, tile.mask), (left + size + 2, top + size - picture.height))
                self._in_masks.update(np.unique(tile.mask).tolist())
            if tile.boxes is not None:
                self._outline(picture, tile.boxes)
            self.image.paste(picture, (left, top + size - picture.height))
        for line, caption in enumerate(tile.captions):
            text = fitted_text(caption, self._font, self._width - _GAP)
            self._draw.text((left, top + size + 1 + line * _LINE), text, INK, self._font)

    def with_legend(self) -> Image.Image:
        """The sheet, and below it the colour of each class that its masks and boxes have."""
        room, placed, y = self.image.width - 2 * _GAP, [], self.image.height
        for items, filled in self._legends():
            x = 0.0
            for colour, whole in items:
                indent = _SWATCH + 4 if colour else 0
                text = fitted_text(escaped(whole), self._font, max(room - indent, 1))
                width = indent + self._font.getlength(text)
                if x and x + width > room:
                    x, y = 0, y + _LINE
                placed.append((_GAP + round(x), y, indent, text, colour, filled))
                x += width + 12
            y += _LINE + _GAP
        if not placed:
            return self.image
        image = blank(self.image.width, y, "Choose fewer --rows or a smaller --size.")
        image.paste(self.image)
        draw = ImageDraw.Draw(image)
        for x, y, indent, text, colour, filled in placed:
            if colour:
                draw.rectangle((x, y + 3, x + _SWATCH, y + 3 + _SWATCH), colour if filled else None, colour, 3)
            draw.text((x + indent, y), text, INK, self._font)
        return image

    def _legends(self) -> Iterator[tuple[list[tuple[Colour | None, str]], bool]]:
        """For the masks and for the boxes: texts with their colours, and whether those fill their squares."""
        mask, boxes = self._keys.mask, self._keys.boxes
        if mask is not None and (numbers := sorted(self._in_masks - {0})):
            names = self._keys.names.get(mask, ())
            yield _legend(spelt(mask), {number: number for number in numbers}, names), True
        if boxes is not None:
            order = sorted(self._in_boxes, key=lambda own: (isinstance(own, str), own))
            yield _legend(str(boxes), {own: self._in_boxes[own] for own in order}, boxes.names), False

    def _outline(self, picture: Image.Image, boxes: Boxes) -> None:
        draw, (width, height) = ImageDraw.Draw(picture), picture.size
        names = self._keys.boxes.names if self._keys.boxes else ()
        corners = np.nan_to_num(boxes.numbers[:_MOST_BOXES] * (picture.size * 2)).round().astype(int).reshape(-1, 2, 2)
        for ((left, top), (right, bottom)), own in zip(np.sort(corners, axis=1).tolist(), boxes.classes, strict=False):
            colour: Colour = _PLAIN
            if own is not None:
                colour = _colour(self._in_boxes.setdefault(own, own if isinstance(own, int) else len(self._in_boxes)))
            left, top = min(left, width - 1), min(top, height - 1)
            draw.rectangle((left, top, max(right - 1, left), max(bottom - 1, top)), None, colour, 1 + self._size // 100)
            if own is not None and self._size >= _TAGGED:
                name = own[:200] if isinstance(own, str) else name_of(own, names) or str(own)
                text = fitted_text(escaped(name), self._font, width // 2)
                length = self._font.getlength(text) + 4
                left, top = min(left, width - length), max(top - _LINE + 1, 0)
                draw.rectangle((left, top, left + length, top + _LINE - 1), colour)
                light = np.dot(colour, (0.3, 0.6, 0.1)) > 110
                draw.text((left + 2, top), text, INK if light else _PAPER, self._font)


def _legend(title: str, colours: dict[Any, int], names: Sequence[Any]) -> list[tuple[Colour | None, str]]:
    items: list[tuple[Colour | None, str]] = [(None, title)]
    for own, number in list(colours.items())[:_MOST_IN_LEGEND]:
        items.append((_colour(number), own[:200] if isinstance(own, str) else numbered(own, names)))
    return items + [(None, f"and {len(colours) - _MOST_IN_LEGEND:,} more")] * (len(colours) > _MOST_IN_LEGEND)


def _colour(number: int) -> Colour:
    """As in `_tinted`, where 0 has none."""
    return tuple(_PALETTE[number and (number - 1) % (len(_PALETTE) - 1) + 1].astype(int).tolist())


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
