"""Writing episodes as a Minari dataset, in its HDF5 layout and with no JPEG."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from memmapdict.batch.blocks import BLOCK_BYTES
from memmapdict.errors import SchemaError, warn
from memmapdict.formats import hdf5, minari_metadata, minari_spaces
from memmapdict.formats.arrangement import Arrangement, enumerated, some_of
from memmapdict.formats.hdf5 import h5py  # type: ignore[attr-defined]  # which says how to install it
from memmapdict.formats.minari_folder import HDF5_FILE, METADATA, SCALARS
from memmapdict.formats.minari_spaces import Space
from memmapdict.kernels.types import Array
from memmapdict.schema import Field, Key, Schema
from memmapdict.schema.keys import nest, show, suggestion
from memmapdict.schema.step_keys import EPISODE, step_keys

#: The most steps that are read at a time. The size of a text is not known beforehand.
_MOST_STEPS = 4096


class Steps(NamedTuple):
    """Episodes end to end. `read(start, stop)` gives each leaf of some steps, as an array or a list of texts."""

    place: str
    schema: Schema
    lengths: Array
    read: Callable[[int, int], Mapping[Key, Any]]
    #: How many episodes the leaf `episode` marks in the whole store under them, if that is one store with their attrs.
    numbered: int | None


class _Column(NamedTuple):
    """What one dataset of each episode is made from."""

    key: Key
    #: The leaf whose last row is the dataset's one row more. It is `key` itself if there is nothing better.
    following: Key | None = None
    space: Space | None = None


class Writer:
    """Making one checks the keys, and warns of what Minari needs and the steps lack."""

    def __init__(self, steps: Steps, target: str) -> None:
        self.steps, self.fields, self.attrs = steps, steps.schema.fields, steps.schema.attrs
        self.parts = step_keys(self.fields)
        self.columns: dict[Key, _Column] = {}
        self._check_fields()
        self.spaces = {
            "observation_space": self._add_space("observations", "obs", self.attrs.get("observation_space")),
            "action_space": self._add_space("actions", "action", self.attrs.get("action_space")),
        }
        self.columns |= {(name,): _Column(key) for part, name in SCALARS.items() if (key := self.parts[part])}
        self._add_infos()
        self._check_lengths()
        self._warn_of_gaps()
        self.target = target
        row_bytes = {key: field.fixed_items * field.numpy.itemsize for key, field in self.fields.items()}
        self.block_steps = max(min(BLOCK_BYTES // max(sum(row_bytes.values()), 1), _MOST_STEPS), 1)
        #: About how large the dataset is. A text counts as one byte.
        self.nbytes = int(steps.lengths.sum()) * sum(row_bytes[column.key] for column in self.columns.values())
        self._least_action, self._greatest_action = 0, 0

    def write(self, path: str, progress: Callable[[int], object]) -> None:
        os.makedirs(f"{path}/data")
        place, lengths, start = self.steps.place, self.steps.lengths.tolist(), 0
        metadata = minari_metadata.of_dataset(place, self.attrs, self.target)
        total, nbytes, ids = sum(lengths), self.nbytes, []
        with h5py.File(f"{path}/data/{HDF5_FILE}", "x", track_order=True) as file:
            for number, length in enumerate(lengths):
                group = file.create_group(f"episode_{number}")
                ids.append(self._write_episode(group, number, start, length))
                group.attrs.update(id=number, total_steps=length)
                progress(nbytes * (start + length) // total - nbytes * start // total)
                start += length
            rows = minari_metadata.of_episodes(place, self.attrs, ids, lengths, self.steps.numbered)
            minari_metadata.write_attributes(place, file, rows)
        size = round(os.path.getsize(f"{path}/data/{HDF5_FILE}") / 1e6, 1)
        totals = {"total_episodes": len(lengths), "total_steps": total, "dataset_size": size}
        with open(f"{path}/data/{METADATA}", "x") as text:
            json.dump(metadata | self._final_spaces() | totals, text)

    def _under(self, prefix: Key | None) -> dict[Key, Field]:
        """The fields of a leaf or a group, by the rest of their keys."""
        return {key[len(prefix) :]: one for key, one in self.fields.items() if prefix and key[: len(prefix)] == prefix}

    def _check_fields(self) -> None:
        place, parts = self.steps.place, self.parts
        for part in ("obs", "action"):
            if not parts[part]:
                raise SchemaError(
                    f"Minari needs the key {part!r}", place=place, advice=suggestion((part,), self.fields)
                )
        obs, next_obs = self._under(parts["obs"]), self._under(parts["next_obs"])
        if odd := [key for key in obs | next_obs if next_obs and not _alike(obs.get(key), next_obs.get(key))]:
            raise SchemaError(
                f"the observations and the next ones differ in {some_of(('obs', *key) for key in odd)}",
                place=place,
                advice="Minari keeps both in one array, so they need the same keys, dtypes and shapes.",
            )
        refused = hdf5.check(Arrangement(self.steps.schema, {}, {}))
        for key, field in self.fields.items():
            if field.dtype in ("bytes", "json") or field.numpy.kind == "c":
                refused[key] = f"is {field.dtype}"
            elif field.varying_dims and not field.text:
                refused[key] = "varies in size"
        for key in filter(None, map(parts.get, SCALARS)):
            if key not in self.fields or self.fields[key].text:
                refused[key] = "is not an array of numbers"
            elif key != parts["reward"] and self.fields[key].fixed_items != 1:
                refused[key] = "is not one flag a step"
        self._refuse(refused)

    def _refuse(self, refused: Mapping[Key, str]) -> None:
        if refused:
            raise SchemaError(f"minari cannot hold all the leaves: {enumerated(refused)}. Export the others.")

    def _check_lengths(self) -> None:
        place, lengths = self.steps.place, self.steps.lengths
        if not lengths.all():
            raise ValueError(
                f"{place}: episode {lengths.argmin()} has no steps, and Minari needs its first observation. Export a "
                "subset without it."
            )

    def _warn_of_gaps(self) -> None:
        made_up = {
            "next_obs": "each episode's last observation is written twice, the second time in place of the true one",
            "reward": "all rewards are 0",
            "terminated": "no step is terminated",
            "truncated": "each episode that is not terminated ends as truncated",
        }
        if gaps := [f"there is no {part!r}, so {effect}" for part, effect in made_up.items() if not self.parts[part]]:
            warn(f"{self.steps.place}: Minari needs more than these steps have: {'; '.join(gaps)}.", UserWarning)

    def _add_space(self, name: str, part: str, known: Any) -> Space:
        prefix = self.parts[part] or ()
        following = (self.parts["next_obs"] or prefix) if part == "obs" else None
        fields = self._under(prefix)
        if isinstance(known, str):
            with contextlib.suppress(LookupError, TypeError, ValueError):
                known = minari_spaces.parsed(known)
        space = minari_spaces.describing(fields.get(()) or nest(fields.items()), known)
        for key, path, leaf in minari_spaces.leaves(space):
            self.columns[name, *path] = _Column(prefix + key, following and following + key, leaf)
        return space

    def _add_infos(self) -> None:
        """All other leaves. Those in `infos` lose that name, and get a row more from their twins in `next_infos`."""
        taken = {key for column in self.columns.values() for key in (column.key, column.following)} | {EPISODE}
        twins = {
            ("infos", *key): ("next_infos", *key)
            for key, field in self._under(("infos",)).items()
            if _alike(field, self.fields.get(("next_infos", *key)))
        }
        taken |= set(twins.values())
        paths = {key: key if key[0] == "infos" and key[1:] else ("infos", *key) for key in self.fields.keys() - taken}
        for key in filter(paths.__contains__, self.fields):
            path = paths[key]
            if other := next((one for at, one in self.columns.items() if at[: len(path)] == path[: len(at)]), None):
                self._refuse({key: f"would have the same name in infos as {show(other.key)}"})
            self.columns[path] = _Column(key, twins.get(key))

    def _write_episode(self, group: Any, number: int, start: int, length: int) -> Any:
        """Returns the value of the leaf `episode` at its first step, if there is that leaf."""
        own_id, terminated = None, False
        for done in range(0, length, self.block_steps):
            count = min(self.block_steps, length - done)
            is_last = done + count == length
            block = self.steps.read(start + done, start + done + count + (not is_last))  # one more, to compare
            if not done and EPISODE in self.fields:
                own_id = np.asarray(block[EPISODE][0]).tolist()
            for path, column in self.columns.items():
                values = self._array(block, column.key, column.space)
                if column.following:
                    following = self._array(block, column.following, column.space)
                    self._check_follows(column, values, following, number, done)
                    values = np.concatenate([values, following[-1:]]) if is_last else values
                if path[0] in SCALARS.values():
                    values = values.reshape(-1) if values.size == len(values) else values
                    values = values if path == ("rewards",) else values != 0
                    terminated = values[-1] if path == ("terminations",) else terminated
                elif path == ("actions",) and values.dtype.kind in "iu" and values.ndim == 1:
                    self._least_action = min(self._least_action, int(values.min()))
                    self._greatest_action = max(self._greatest_action, int(values.max()))
                rows = length + bool(column.following)
                _put(group, "/".join(path), rows, done, values if is_last else values[:count])
        if not self.parts["reward"]:
            group["rewards"] = np.zeros(length)
        if not self.parts["terminated"]:
            group["terminations"] = np.zeros(length, bool)
        if not self.parts["truncated"]:
            group["truncations"] = (np.arange(length) == length - 1) & (not terminated)
        return own_id

    def _array(self, block: Mapping[Key, Any], key: Key, space: Space | None) -> Array:
        values = block[key]
        if not self.fields[key].text:
            return values
        if any("\0" in text for text in values):
            raise SchemaError(f"minari cannot hold {show(key)}: a row has a zero character in it")
        if space:
            minari_spaces.admit(space, values)
        return np.array(values, h5py.string_dtype())

    def _check_follows(self, column: _Column, values: Array, following: Array, number: int, done: int) -> None:
        """Minari keeps each value once, so what follows a step must be what the next one starts with."""
        if column.following == column.key:
            return
        left, right = following[:-1], values[1:]
        differs = left != right
        if differs.any() and values.dtype.kind == "f":
            differs &= ~(np.isnan(left) & np.isnan(right))
        if differs.any():
            step = done + int(differs.reshape(len(differs), -1).any(axis=1).argmax())
            raise ValueError(
                f"{self.steps.place}: in episode {number}, {show(column.following or ())} of step {step} is not "
                f"{show(column.key)} of step {step + 1}, and Minari keeps only one of them. Are the steps in order, "
                "and do the episodes end where they should?"
            )

    def _final_spaces(self) -> dict[str, str]:
        """As JSON. Actions that turned out to be counted from 0 are a choice, unless the attrs say what they are."""
        spaces, action = dict(self.spaces), self.spaces["action_space"]
        counted = action["type"] == "Box" and not action["shape"] and np.dtype(action["dtype"]).kind in "iu"
        if counted and "action_space" not in self.attrs and self._least_action >= 0:
            spaces["action_space"] = {"type": "Discrete", "dtype": "int64", "start": 0, "n": self._greatest_action + 1}
        return {name: json.dumps(space) for name, space in spaces.items()}


def _alike(first: Field | None, second: Field | None) -> bool:
    return first is not None and second is not None and (first.dtype, first.shape) == (second.dtype, second.shape)


def _put(group: Any, name: str, rows: int, start: int, values: Array) -> None:
    if len(values) == rows:
        group.create_dataset(name, data=values)
    else:
        dataset = group[name] if start else group.create_dataset(name, (rows, *values.shape[1:]), values.dtype)
        dataset[start : start + len(values)] = values
