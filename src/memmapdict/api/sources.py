"""What `convert` and `export` read: any file, directory or handle, as entries."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from memmapdict.api.open import open as open_store
from memmapdict.api.urls import open_version
from memmapdict.container.episodes import warn_of_fused_episodes
from memmapdict.container.memmapdict import MemmapDict
from memmapdict.container.new_store import warn_of_lost_attrs, warn_of_lost_next_obs
from memmapdict.disk import scan
from memmapdict.engine.plan import Plan
from memmapdict.errors import FormatError
from memmapdict.formats import arrangement, native, places, registry, remote
from memmapdict.formats.arrangement import (
    Arrangement,
    Axis,
    Unstorable,
    arrange,
    chosen_entries,
    some_of,
)
from memmapdict.formats.entries import Contents
from memmapdict.remote.access import Access
from memmapdict.remote.version import read_version
from memmapdict.schema.keys import KeyLike, printable
from memmapdict.schema.step_keys import EPISODE
from memmapdict.system.paths import PathLike, is_url, without_secrets

Keys = arrangement.Keys


@contextlib.contextmanager
def reading(source: object, keys: Keys) -> Iterator[Contents]:
    if isinstance(source, MemmapDict):
        contents = native.contents_of(source, choosing=keys is not None)
        warn_of_lost_attrs(source)
        warn_of_lost_next_obs(source, chosen := chosen_entries(contents, keys)[0])
        if EPISODE in chosen:
            warn_of_fused_episodes(source._plan, source._selection)
        yield contents
    elif isinstance(source, registry.Series):
        with registry.reading(source.paths[0], source.kind, source.paths[1:], keys) as contents:
            yield contents
    elif not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"the source is a path or a store, not a {type(source).__name__}. Join several stores with md.concat, "
            "and put data that is in memory in a store with md.save."
        )
    elif places.is_native(path := places.whole_path(source)):
        with opened(path) as store, reading(store, keys) as contents:
            yield contents
    else:
        with registry.reading(path, registry.detect(path), keys=keys) as contents:
            yield contents


def located(source: Any, storage_options: Mapping[str, Any] | None) -> Any:
    """A source that has URLs must come through here first. What stands for each then knows how to reach it."""
    return remote.located(source, Access(storage_options))


def opened(path: PathLike) -> MemmapDict:
    if not isinstance(path, places.Url):
        return open_store(path, backend="numpy")
    version = None if path.file else read_version(path.service, path.key)
    return MemmapDict(Plan(open_version(version, path.access) if version else remote.open_found(path), "numpy"))


def refuse_url(path: PathLike, advice: str) -> None:
    if is_url(path):
        raise ValueError(f"{without_secrets(path)} is a URL, and the output must be a path. {advice}")


def check_unchanged(contents: Contents) -> None:
    for file in contents.files:
        file.check_in_place()


def progress_bar(path: str, total: int) -> contextlib.AbstractContextManager[scan.Advance]:
    return scan.progress(printable(os.path.basename(path)), total, always=True)


def arranged_for_copy(contents: Contents, keys: Iterable[KeyLike] | str | None, axis: Axis, advice: str) -> Arrangement:
    try:
        return arrange(contents, keys, axis)
    except Unstorable as error:
        advice = advice.replace("{others}", some_of(error.others))
        raise FormatError(error.problem, place=error.place, advice=advice) from None
