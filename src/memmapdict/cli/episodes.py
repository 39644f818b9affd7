"""The episodes that a store has without being told where they end."""

from __future__ import annotations

import math
import os
import shlex
import warnings
from typing import Any

import numpy as np

from memmapdict.cli import arguments
from memmapdict.cli.terminal import Note, counted
from memmapdict.container.episodes import lengths_of
from memmapdict.container.memmapdict import MemmapDict
from memmapdict.container.view import tables_of
from memmapdict.disk.discovery import is_native
from memmapdict.errors import FormatError, SchemaError, UnmappableError, reworded
from memmapdict.formats import registry
from memmapdict.formats.arrangement import options_for
from memmapdict.formats.demonstrations import best_argument
from memmapdict.formats.minari_folder import dataset_around
from memmapdict.schema.step_keys import EPISODE
from memmapdict.system.paths import is_url

_FIGURES = ("count", "shortest", "median", "longest")
#: Counting episodes takes a pass over the key. `info` spends this many bytes on it, and takes a step for 8 at least.
_MOST_BYTES = 1 << 27
#: What a step costs, in those bytes, where the key is text or varies, and in a buffer.
_VARIABLE_STEP, _BUFFER_STEP = 256, 64


def episode_figures(store: MemmapDict) -> dict[str, Any] | None:
    """None if there are no episodes. The figures are None where they cannot be had quickly."""
    field = store.schema.fields.get(EPISODE)
    buffer = any(table.holds_episodes() for table in tables_of(store))
    if not store.batch_size or not (field or buffer):
        return None
    cost = _BUFFER_STEP * buffer
    if field:
        cost += _VARIABLE_STEP if field.varying_dims else max(field.fixed_items * field.numpy.itemsize, 8)
    if math.prod(store.batch_size) * cost > _MOST_BYTES:
        return _uncounted("there are too many steps to do that quickly")
    try:
        lengths = lengths_of(store.episodes())
    except IndexError:
        return _uncounted("a writer evicted steps meanwhile")
    except (FormatError, SchemaError) as error:
        return _uncounted(str(error))
    if lengths is None or not len(lengths):
        return dict.fromkeys(_FIGURES) | {"count": 0}
    median = float(np.median(lengths))
    figures = len(lengths), int(lengths.min()), int(median) if median.is_integer() else median, int(lengths.max())
    return dict(zip(_FIGURES, figures, strict=True))


def _uncounted(reason: str) -> dict[str, Any]:
    warnings.warn(f"episodes were not counted: {reason}", Note, stacklevel=1)
    return dict.fromkeys(_FIGURES)


def episode_line(figures: dict[str, Any]) -> str:
    count, shortest, median, longest = figures.values()
    if not count:
        return f"episodes: {'not counted' if count is None else 0}"
    if shortest == longest:
        return f"episodes: {count:,}, of {counted(longest, 'step')}"
    return f"episodes: {count:,}, of {shortest:,} to {longest:,} steps, median {median:,}"


def open_steps(source: str, stack: bool) -> MemmapDict:
    """A source of episodes. If it has to be converted, the error gives a command that keeps them."""
    paths = arguments.members(source)
    try:
        return arguments.open_paths(paths, stack, ())
    except UnmappableError as error:
        if is_url(first := paths[0]) or is_native(first):
            raise
        options: list[str] = []
        if dataset := dataset_around(first):
            source = dataset
        elif (kind := registry.detect(first)) not in (registry.MINARI, registry.LEROBOT):
            with registry.reading(first, kind) as contents:
                options = options_for(best_argument(contents))
        stem = dataset or (os.path.splitext(first)[0] if len(paths) == 1 else os.path.commonpath(paths))
        command = shlex.join(["memmapdict", "convert", source, f"{stem}.store", *options])
        raise reworded(error, advice=f"Convert it: {command}") from None


def steps_of_episode(store: MemmapDict, number: int) -> tuple[MemmapDict, str]:
    """A view with a row for each of its steps, and a title."""
    if not store.batch_size:
        raise ValueError("there are no steps, and so no episodes: the leaves share no batch dim")
    episodes = store.episodes()
    if not -len(episodes) <= number < len(episodes):
        raise IndexError(f"there is no episode {number} in {counted(len(episodes), 'episode')}")
    number %= len(episodes)
    steps = episodes[number : number + 1].flatten(0, 1)
    if not steps:
        raise ValueError(f"episode {number} has no steps")
    return steps, f"episode {number}, {counted(len(steps), 'step')}"
