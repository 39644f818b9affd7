"""What a picture of one episode shows: some frames of each camera, and the other leaves over time."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

import numpy as np

from memmapdict.cli.arguments import spelt
from memmapdict.cli.pictures import Keys, caption_of, tile_of
from memmapdict.container.memmapdict import MemmapDict
from memmapdict.kernels.types import Array
from memmapdict.schema import Key

#: A panel has up to this many curves, and a leaf up to this many. A wider one is drawn as a map of some of its columns.
_CURVES, _MOST_CURVES, _MOST_COLUMNS = 8, 32, 80
_MOST_CAMERAS, _MOST_LEAVES = 8, 24
#: Longer episodes are read and drawn as this many runs of steps.
_MOST_POINTS = 1000
_BLOCK_VALUES = 1 << 17


class Panel(NamedTuple):
    """Some columns of a leaf, with a point for each step or run of steps."""

    title: str
    columns: list[int]
    #: The step in the middle of each point.
    steps: Array
    #: float64 `[points, columns]`, of the finite values, and NaN where there is none.
    low: Array
    mean: Array
    high: Array
    #: For each point, whether any value is not finite.
    odd: Array

    @property
    def is_map(self) -> bool:
        return len(self.columns) > _CURVES


class Outline(NamedTuple):
    length: int
    #: The steps whose frames are shown.
    marks: list[int]
    #: uint8 `[H, W, 3]` for each mark, by the camera's name.
    frames: list[tuple[str, list[Array]]]
    panels: list[Panel]
    #: The first step's text, and the numbers that never change.
    captions: list[str]
    drawn: list[Key]


def without_next(steps: MemmapDict) -> MemmapDict:
    """Without the leaves that are others a step later, such as `next_obs` and `next/obs` beside `obs`."""
    names = {key: spelt(key) for key in steps.schema.fields}
    known = {*names.values()}
    return steps.exclude(*(key for key, name in names.items() if re.match("next[_/]", name) and name[5:] in known))


def outline_of(steps: MemmapDict, cameras: list[Keys], others: list[Key], count: int, size: int) -> Outline:
    marks = np.linspace(0, len(steps) - 1, count).round().astype(int).tolist()
    found = Outline(len(steps), marks, [], [], [], [])
    for keys in cameras[:_MOST_CAMERAS]:
        found.frames.append((spelt(keys.image), [tile_of(steps[mark], "", keys, size).pixels for mark in marks]))
        found.drawn.append(keys.image)
    fields = steps.schema.fields
    readable = [key for key in others if fields[key].text or (not fields[key].varying_dims and fields[key].fixed_items)]
    for key in readable[:_MOST_LEAVES]:
        panels = [] if fields[key].text else _panels(steps, key)
        if fields[key].text or (fields[key].fixed_items == 1 and _is_constant(panels[0])):
            found.captions.append(f"{spelt(key)}: {caption_of(steps[0], key)}")
        else:
            found.panels.extend(panels)
        found.drawn.append(key)
    return found


def _is_constant(panel: Panel) -> bool:
    return bool(not panel.odd.any() and panel.low.min() == panel.high.max())


def _panels(steps: MemmapDict, key: Key) -> list[Panel]:
    field = steps.schema.fields[key]
    width, name = field.fixed_items, f"|{spelt(key)}|" if field.numpy.kind == "c" else spelt(key)
    columns = np.linspace(0, width - 1, min(width, _MOST_COLUMNS)).round().astype(int)
    middles, low, mean, high, odd = _runs(steps.select(key), key, columns)
    parts = np.array_split(np.arange(len(columns)), 1 if width > _MOST_CURVES else math.ceil(width / _CURVES))
    return [
        Panel(
            name if len(parts) == 1 else f"{name}[{part[0]}:{part[-1] + 1}]",
            columns[part].tolist(),
            middles,
            low[:, part],
            mean[:, part],
            high[:, part],
            np.logical_or.reduce(odd[:, part], axis=1),
        )
        for part in parts
    ]


def _runs(steps: MemmapDict, key: Key, columns: Array) -> tuple[Array, Array, Array, Array, Array]:
    """Each run's middle step; its least, mean and greatest values; and where it has some that are not finite."""
    points, rows = min(len(steps), _MOST_POINTS), max(_BLOCK_VALUES // steps.schema.fields[key].fixed_items, 1)
    bounds = np.arange(points + 1) * len(steps) // points
    lengths = np.diff(bounds)[:, None]
    low, high = np.full((2, points, len(columns)), np.nan)
    shares, counts = np.zeros((2, points, len(columns)))
    with np.errstate(all="ignore"):
        for number, block in enumerate(steps.blocks(rows)):
            values = np.asarray(block[key]).reshape(len(block), -1)[:, columns]
            values = (np.abs(values) if values.dtype.kind == "c" else values).astype(np.float64)
            finite = np.isfinite(values)
            values[~finite] = np.nan
            runs = bounds.searchsorted(number * rows + np.arange(len(block)), "right") - 1
            at, starts = np.unique(runs, return_index=True)
            low[at] = np.fmin(low[at], np.fmin.reduceat(values, starts))
            high[at] = np.fmax(high[at], np.fmax.reduceat(values, starts))
            shares[at] += np.add.reduceat(np.where(finite, values / lengths[runs], 0), starts)
            counts[at] += np.add.reduceat(finite, starts, dtype=np.int64)
        mean = (shares * (lengths / counts)).clip(low, high)
    return (bounds[:-1] + bounds[1:] - 1) / 2, low, mean, high, counts < lengths
