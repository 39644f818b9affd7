"""The episodes of a store, a view or an `EpisodeBuffer`, as the steps that an export to Minari reads."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

import numpy as np

from memmapdict.api.sources import Keys, opened
from memmapdict.batch.leaves import leaves_of
from memmapdict.container.episodes import lengths_of
from memmapdict.container.memmapdict import MemmapDict
from memmapdict.container.new_store import warn_of_lost_attrs, warn_of_lost_next_obs
from memmapdict.container.view import tables_of
from memmapdict.engine.episodes import Episodes
from memmapdict.engine.plan import Plan
from memmapdict.formats.arrangement import chosen_entries
from memmapdict.formats.entries import Contents, Plain
from memmapdict.formats.episodes import ATTRS
from memmapdict.formats.minari_export import Steps
from memmapdict.kernels.types import Array
from memmapdict.replay import schemas
from memmapdict.replay.episodes import EpisodeBuffer
from memmapdict.schema import Schema
from memmapdict.schema.step_keys import EPISODE


@contextlib.contextmanager
def steps_of(source: object, keys: Keys) -> Iterator[Steps]:
    with contextlib.ExitStack() as closing:
        if isinstance(source, EpisodeBuffer | str | os.PathLike):
            source = closing.enter_context(opened(source.path if isinstance(source, EpisodeBuffer) else source))
        if not isinstance(source, MemmapDict):
            raise TypeError(
                f"Minari takes a store, episodes, an EpisodeBuffer or a path, not a {type(source).__name__}"
            )
        warn_of_lost_attrs(source)
        place = str(source.path or "the joined stores")
        episodes = _episodes_in(source, place)
        flat = episodes.flatten(0, len(episodes.batch_size))
        steps = Steps(
            place,
            flat.schema,
            np.ravel(lengths_of(episodes)),  # type: ignore[arg-type]
            lambda start, stop: leaves_of(flat.read(slice(start, stop)))[0],
            _numbered(source),
        )
        if (ids := _ids_in_buffer(episodes)) is None:
            warn_of_lost_next_obs(flat)
        else:
            buffer = closing.enter_context(EpisodeBuffer(tables_of(source)[0].path, backend="numpy"))
            steps = steps._replace(
                schema=schemas.with_next_obs(flat.schema),
                read=lambda start, stop: leaves_of(buffer.read(ids[start:stop]))[0],
            )
        yield _chosen(steps, keys)


def _episodes_in(view: MemmapDict, place: str) -> MemmapDict:
    view, fields = MemmapDict(view._plan.with_backend("numpy"), view._selection), view.schema.fields
    if not fields or 0 in view.batch_size:
        raise ValueError(f"{place}: there are no episodes to export")
    if lengths_of(view) is not None:
        return view
    if all(field.shape[:1] == (None,) for field in fields.values()):  # a saved copy of episodes
        view = view.flatten(0, len(view.batch_size))
    try:
        return view.episodes()
    except ValueError as error:
        raise ValueError(f"{error} Those are arguments of episodes(), whose result can be exported.") from None


def _chosen(steps: Steps, keys: Keys) -> Steps:
    fields = steps.schema.fields
    entries, _ = chosen_entries(Contents(steps.place, dict.fromkeys(fields, Plain(None)), episodic=True), keys)
    return steps._replace(schema=Schema._of({key: fields[key] for key in entries}, {}, None, steps.schema.attrs))


def _numbered(view: MemmapDict) -> int | None:
    whole, *others = (MemmapDict(Plan(table, "numpy")) for table in tables_of(view))
    is_numbered = ATTRS in view.attrs and not others and EPISODE in whole.schema.fields and whole.batch_size
    return len(whole.episodes(EPISODE)) if is_numbered else None


def _ids_in_buffer(episodes: MemmapDict) -> Array | None:
    """The ids of their steps, if they are episodes of one `EpisodeBuffer`. Only the buffer has their `next_obs`."""
    source, table = episodes._plan.source, tables_of(episodes)[0]
    if not (isinstance(source, Episodes) and source.inner.source is table and table.observations):
        return None
    if episodes._plan.prefix or source.inner.prefix:
        return None
    return source.timeline.take(episodes._selection.pick()).end_to_end().pick()
