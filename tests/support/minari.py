"""Datasets that Minari itself writes, and what its own reader finds in one, as steps end to end."""

import json
import warnings
from pathlib import Path

import minari
import numpy as np
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

from memmapdict.schema.keys import nest

LENGTHS = (3, 1, 5)
VECTOR, CHOICE = spaces.Box(-1, 1, (2,)), spaces.Discrete(3)
IMAGE = spaces.Box(0, 255, (32, 40, 3), np.uint8)
NESTED = spaces.Dict(
    {
        "grid": spaces.Box(np.zeros((2, 3)), np.arange(1.0, 7).reshape(2, 3), dtype=np.float64),
        "mission": spaces.Text(6, charset="abé"),
        "pair": spaces.Tuple([spaces.Discrete(4, start=-1), spaces.Dict({"bits": spaces.MultiBinary([2, 2])})]),
        "counts": spaces.MultiDiscrete([3, 9]),
        "level": spaces.Box(-np.inf, np.inf, ()),
    }
)


def sampled(space, count):
    if isinstance(space, spaces.Dict):
        return {name: sampled(member, count) for name, member in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(sampled(member, count) for member in space)
    values = [space.sample() for _ in range(count)]
    return values if isinstance(space, spaces.Text) else np.stack(values)


def write(layout="hdf5", obs=VECTOR, action=CHOICE, lengths=LENGTHS, change=lambda number, length: {}, **options):
    """Returns the dataset's folder. `change` gives an episode other values than random ones."""
    obs.seed(0), action.seed(1)
    buffers = []
    for number, length in enumerate(lengths):
        last = np.arange(length) == length - 1
        values = {
            "observations": sampled(obs, length + 1),
            "actions": sampled(action, length),
            "rewards": np.arange(length) + 1.5 + number,
            "terminations": last & (number % 2 == 0),
            "truncations": last & (number % 2 == 1),
        }
        buffers.append(EpisodeBuffer(**values | change(number, length)))
    with warnings.catch_warnings(action="ignore"):  # of a missing author and the like
        dataset = minari.create_dataset_from_buffers(
            "made-v0", buffers, observation_space=obs, action_space=action, data_format=layout, **options
        )
    return Path(dataset.storage.data_path).parent


def leaves(value, key):
    if not isinstance(value, dict | tuple):
        return {key: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {inner: leaf for name, item in items for inner, leaf in leaves(item, (*key, str(name))).items()}


def steps_in(folder):
    """What Minari's reader gives, under the keys of a store."""
    parts = {}
    for episode in minari.MinariDataset(Path(folder, "data")).iterate_episodes():
        length = len(episode)
        found = {
            "obs": episode.observations,
            "action": episode.actions,
            "reward": episode.rewards,
            "terminated": episode.terminations,
            "truncated": episode.truncations,
            "infos": episode.infos or {},
            "episode": np.full(length, episode.id, np.int64),
        }
        for (name, *rest), values in leaves(found, ()).items():
            if isinstance(values, np.ndarray) and values.dtype.kind in "OU":
                values = [text.decode() if isinstance(text, bytes) else str(text) for text in values]
            parts.setdefault((name, *rest), []).append(values[:length])
            if len(values) > length:
                parts.setdefault((f"next_{name}", *rest), []).append(values[1:])
    return nest(
        (key, [text for part in own for text in part] if isinstance(own[0], list) else np.concatenate(own))
        for key, own in parts.items()
    )


def edit_json(path, **changes):
    """A value of None removes the name."""
    found = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({name: value for name, value in found.items() if value is not None}))
