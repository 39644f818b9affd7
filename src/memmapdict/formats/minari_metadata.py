"""A store's attrs as the metadata of a Minari dataset, and of its episodes."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any, TypeGuard

from memmapdict.errors import warn
from memmapdict.formats.arrangement import listing
from memmapdict.formats.episodes import ATTRS
from memmapdict.system.paths import relative

#: The oldest Minari that can be told to take images as they are.
_VERSION = "0.5.4"


def of_dataset(place: str, attrs: Mapping[str, Any], target: str) -> dict[str, Any]:
    """All but the spaces and the totals, for a dataset at `target`. Minari's reader relies on the form of some."""
    metadata = {name: value for name, value in attrs.items() if name != ATTRS or not _is_table(value)}
    for name in metadata.keys() & {"author", "author_email"}:
        value = metadata[name] or []
        metadata[name] = list(map(str, value if isinstance(value, list) else [value]))
    for name in metadata.keys() & {"env_spec", "eval_env_spec"}:
        if not re.match(r'\s*\{.*"entry_point"', str(metadata[name]), re.DOTALL):
            warn(f"{place}: the attr {name!r} is not the JSON of an EnvSpec, and is left out", UserWarning)
            del metadata[name]
    own = {"dataset_id": _dataset_id(target), "data_format": "hdf5", "jpeg_encoding": False, "minari_version": _VERSION}
    return metadata | own


def of_episodes(
    place: str, attrs: Mapping[str, Any], ids: list[Any], lengths: list[int], numbered: int | None
) -> list[dict[str, Any]]:
    """The seeds and the like that an import left in attrs, if these are still the episodes that they describe.

    `ids` are their values of the leaf `episode`, which marks `numbered` episodes in the whole store.
    """
    if not _is_table(table := attrs.get(ATTRS)):
        return []
    count = min(map(len, table.values()))
    if numbered is not None and numbered <= count and all(type(at) is int and 0 <= at < count for at in ids):
        rows = [{name: values[at] for name, values in table.items() if values[at] is not None} for at in ids]
        if all(row.pop("total_steps", length) == length for row, length in zip(rows, lengths, strict=True)):
            return [{name: value for name, value in row.items() if name not in ("id", "source")} for row in rows]
    warn(f"{place}: the attr {ATTRS!r} is left out, since it may describe other episodes than these", UserWarning)
    return []


def write_attributes(place: str, file: Any, rows: list[dict[str, Any]]) -> None:
    """Give each episode's group in HDF5 its metadata."""
    lost = set()
    for number, row in enumerate(rows):
        attributes = file[f"episode_{number}"].attrs
        for name, value in row.items():
            try:
                attributes[name] = value
            except (OSError, RuntimeError, TypeError, ValueError):
                lost.add(repr(name))
    if lost:
        warn(f"{place}: HDF5 cannot hold the episodes' {listing(sorted(lost))}, which is left out", UserWarning)


def _is_table(value: Any) -> TypeGuard[dict[str, list[Any]]]:
    return isinstance(value, dict) and {type(column) for column in value.values()} == {list}


def _dataset_id(target: str) -> str:
    """Minari wants the path from its own folder of datasets on, and a version at the end."""
    root = os.path.realpath(os.environ.get("MINARI_DATASETS_PATH") or os.path.expanduser("~/.minari/datasets"))
    listed = target.startswith(root + os.sep)
    name = relative(target, root) if listed else os.path.basename(target)
    valid = re.sub(r"[^-\w/]", "_", name) + ("" if re.search(r".-v\d+$", name) else "-v0")
    if listed and valid != name:
        harm = f"minari.list_local_datasets() will fail for all of {root}"
        warn(f"Minari can load {name!r}, but {harm} until you rename it to {valid!r}", UserWarning)
    return valid
