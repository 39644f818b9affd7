"""One episode as a picture: a row of frames for each camera, above curves on the same axis of time."""

from __future__ import annotations

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from memmapdict.cli.curves import Outline, Panel
from memmapdict.cli.pictures import NOT_FINITE
from memmapdict.cli.sheet import INK, blank, fitted_picture, fitted_size, fitted_text
from memmapdict.cli.terminal import escaped
from memmapdict.kernels.types import Array

_MARGIN, _GAP, _LINE, _PANEL, _LOW_PANEL = 16, 6, 18, 80, 48
#: The room for a range left of the curves and for a legend right of them, and the least width of the curves.
_SIDE, _LEAST_WIDTH = 64, 420
#: Pillow does not smooth lines, so curves are drawn this many times larger and then reduced.
_FINE = 3
_WHITE, _RULE, _FAINT = (255, 255, 255), (218, 218, 222), (105, 105, 112)
_COLOURS = (
    *((36, 104, 190), (232, 126, 20), (30, 150, 90), (208, 50, 56)),
    *((126, 88, 190), (20, 170, 190), (140, 96, 56), (90, 90, 96)),
)
#: A map's colours, from its least value to its greatest.
_RAMP = np.array([(30, 30, 90), (36, 104, 190), (40, 175, 160), (170, 215, 90), (255, 240, 150)])


class Strip:
    """The first step lies under the middle of the first frame, and the last under that of the last."""

    def __init__(self, title: str, outline: Outline, size: int) -> None:
        self._font, self._outline = ImageFont.load_default(12), outline
        sizes = [[fitted_size(pixels, size) for pixels in frames] for _, frames in outline.frames]
        widest = max((width for row in sizes for width, _ in row), default=size)
        heights = [max(height for _, height in row) for row in sizes]
        pitch = max(widest, round(self._font.getlength(f"{outline.length:,}"))) + _GAP
        labels = [label for panel in outline.panels for label in _figures(*_range_of(panel))]
        self._left = _MARGIN + max(widest // 2, _SIDE, *(round(self._font.getlength(label)) + 4 for label in labels))
        self._span = max(pitch * (len(outline.marks) - 1), _LEAST_WIDTH)
        self._width = 2 * self._left + self._span
        captions = self._wrapped(outline.captions)
        height = 2 * _MARGIN + _LINE * (2 + len(captions)) + 2 * _GAP + sum(heights) + len(heights) * (_LINE + _GAP)
        height += sum(_height_of(panel) + _LINE + _GAP for panel in outline.panels)
        height += _LINE * bool(outline.panels and heights)
        self.image = blank(self._width, height, "Choose fewer --columns or a smaller --size.")
        self._draw, self._top = ImageDraw.Draw(self.image), _MARGIN
        self._line(title, ImageFont.load_default(16), INK)
        self._top += _GAP
        for caption in captions:
            self._line(caption, self._font, _FAINT)
        self._top += _GAP
        for (name, frames), tallest in zip(outline.frames, heights, strict=True):
            self._frames(name, frames, size, tallest)
        if heights:
            self._steps(self._middles())
        for panel in outline.panels:
            self._panel(panel)
        if outline.panels:
            self._steps(self._across(np.array(outline.marks)))

    def _across(self, steps: Array) -> Array:
        """Pixels from the left edge of the curves."""
        last = self._outline.length - 1
        return (steps / last if last else steps + 0.5) * self._span

    def _middles(self) -> Array:
        count = len(self._outline.marks)
        return np.linspace(0, self._span, count) if count > 1 else self._across(np.zeros(1))

    def _wrapped(self, captions: list[str]) -> list[str]:
        lines: list[str] = []
        for caption in map(escaped, captions):
            if lines and self._font.getlength(joined := f"{lines[-1]}      {caption}") <= self._width - 2 * _MARGIN:
                lines[-1] = joined
            else:
                lines.append(caption)
        return lines

    def _line(self, text: str, font: ImageFont.FreeTypeFont | ImageFont.ImageFont, ink: tuple[int, ...]) -> None:
        self._draw.text((_MARGIN, self._top), fitted_text(escaped(text), font, self._width - 2 * _MARGIN), ink, font)
        self._top += _LINE

    def _frames(self, name: str, frames: list[Array], size: int, height: int) -> None:
        self._line(name, self._font, INK)
        for middle, pixels in zip(self._middles(), frames, strict=True):
            if pixels.size:
                picture = fitted_picture(pixels, size)
                corner = round(self._left + middle) - picture.width // 2, self._top + height - picture.height
                self.image.paste(picture, corner)
        self._top += height + _GAP

    def _steps(self, places: Array) -> None:
        for place, mark in zip(places, self._outline.marks, strict=True):
            self._draw.text((self._left + place, self._top - 2), f"{mark:,}", _FAINT, self._font, "ma")
        self._draw.text((_MARGIN, self._top - 2), "step", _FAINT, self._font)
        self._top += _LINE

    def _panel(self, panel: Panel) -> None:
        (low, high), height = _range_of(panel), _height_of(panel)
        self._line(panel.title, self._font, INK)
        left, right, top, bottom = self._left, self._left + self._span, self._top, self._top + height - 1
        self.image.paste((self._map if panel.is_map else self._curves)(panel, low, high), (left - _GAP, top))
        for place in left + self._across(panel.steps[panel.odd]):
            self._draw.rectangle((place - 1, bottom - 2, place + 1, bottom + 2), NOT_FINITE)
        if panel.is_map:
            ends = [f"[{panel.columns[0]}]", f"[{panel.columns[-1]}]"]
            self.image.paste(
                _coloured(np.linspace(1, 0, _PANEL - 32)[:, None].repeat(10, axis=1)), (right + 12, top + 16)
            )
            self._ends(right + 12, "l", _figures(low, high), height)
        else:
            ends = _figures(low, high)
            for at, column in enumerate(panel.columns if len(panel.columns) > 1 else ()):
                x, y = right + 12 + at // 4 * 31, top + 12 + at % 4 * 16
                self._draw.rectangle((x, y - 1, x + 8, y + 1), _COLOURS[at])
                self._draw.text((x + 12, y), str(column), _FAINT, self._font, "lm")
        self._ends(left - 12, "r", ends, height)
        self._top += height + _GAP

    def _ends(self, x: int, side: str, labels: list[str], height: int) -> None:
        """Two labels at the top and the bottom of a panel, or one in its middle."""
        places = [_GAP, height - _GAP] if len(labels) == 2 else [height // 2]
        for y, label in zip(places, labels, strict=True):
            self._draw.text((x, self._top + y), label, _FAINT, self._font, f"{side}m")

    def _curves(self, panel: Panel, low: float, high: float) -> Image.Image:
        """A line through the means, in a pale band from the least values to the greatest. It breaks at NaN."""
        height = _height_of(panel)
        image = Image.new("RGB", ((self._span + 2 * _GAP) * _FINE, height * _FINE), _WHITE)
        draw = ImageDraw.Draw(image, "RGBA")

        def down(values: Array) -> Array:
            return (height - _GAP - _shares(values, low, high) * (height - 2 * _GAP)) * _FINE

        for x in (self._across(np.array(self._outline.marks)).round() + _GAP) * _FINE:
            draw.rectangle((x, 0, x + _FINE - 1, image.height), _RULE)
        if low < 0 < high:
            draw.line([(x, float(down(np.zeros(())))) for x in (0, image.width)], _RULE, _FINE)
        xs = (self._across(panel.steps) + _GAP + 0.5) * _FINE
        for colour, *ys in zip(_COLOURS, down(panel.low).T, down(panel.mean).T, down(panel.high).T, strict=False):
            edges = np.flatnonzero(np.diff(~np.isnan(ys[1]), prepend=False, append=False))
            for start, stop in edges.reshape(-1, 2):
                under, line, over = (list(zip(xs[start:stop], y[start:stop], strict=True)) for y in ys)
                if under != over:
                    draw.polygon(under + over[::-1], (*colour, 56))
                draw.line(line, colour, 4)
                for x, y in line if len(line) == 1 or len(xs) <= 32 else ():
                    draw.ellipse((x - 7, y - 7, x + 7, y + 7), colour)
        return image.reduce(_FINE)

    def _map(self, panel: Panel, low: float, high: float) -> Image.Image:
        """A row of colours for each column."""
        places = self._across(panel.steps)
        nearest = ((places[1:] + places[:-1]) / 2).searchsorted(np.arange(-_GAP, self._span + _GAP))
        rows = np.arange(_PANEL) * len(panel.columns) // _PANEL
        return _coloured(_shares(panel.mean, low, high)[np.ix_(nearest, rows)].T)


def _height_of(panel: Panel) -> int:
    return _PANEL if len(panel.columns) > 1 else _LOW_PANEL


def _range_of(panel: Panel) -> tuple[float, float]:
    """NaN if no value is finite."""
    return np.fmin.reduce(panel.low, axis=None), np.fmax.reduce(panel.high, axis=None)


def _shares(values: Array, low: float, high: float) -> Array:
    """From 0 at `low` to 1 at `high`, whose distance may overflow."""
    with np.errstate(all="ignore"):
        return (values / 2 - low / 2) / (high / 2 - low / 2) if high / 2 > low / 2 else values * 0 + 0.5


def _coloured(shares: Array) -> Image.Image:
    pixels = np.stack([np.interp(shares, np.linspace(0, 1, len(_RAMP)), channel) for channel in _RAMP.T], axis=2)
    return Image.fromarray(np.where(np.isnan(pixels), NOT_FINITE, pixels).astype(np.uint8))


def _figures(low: float, high: float) -> list[str]:
    """The top and the bottom of a range, with the digits that tell them apart."""
    if not high > low:
        return [f"{high:.4g}"]
    spelt = ([f"{end:.{digits}g}" for end in (high, low)] for digits in range(4, 18))
    return next(ends for ends in spelt if ends[0] != ends[1])
