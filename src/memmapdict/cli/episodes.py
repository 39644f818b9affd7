"""The episodes that a store has without being told where they end."""

from __future__ import annotations

import math
import warnings
from typing import Any

import numpy as np

from memmapdict.cli.terminal import Note, counted
from memmapdict.container.episodes import EPISODE, lengths_of
from memmapdict.container.memmapdict import MemmapDict
from memmapdict.container.view import tables_of
from memmapdict.errors import FormatError, SchemaError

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
