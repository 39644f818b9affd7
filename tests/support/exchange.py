"""Stores that one kind of machine writes and another reads: `python -m support.exchange write FOLDER go_on FOLDER`."""

import platform
import sys
from pathlib import Path

import numpy as np

import memmapdict as md

NUMPY = {"backend": "numpy"}
SCHEMA = {
    "id": "int64",
    "half": "float16[3]",
    "odd": "bool",
    "tokens": "int32[?]",
    "text": "str",
    "image": "uint8[4, 4]",
}
CODECS = {"text": "zstd", "image": "png"}


def rows(ids):
    return {
        "id": ids,
        "half": (ids[:, None] / [2, 4, -8]).astype(np.float16),
        "odd": ids % 2 == 1,
        "tokens": [np.arange(number % 5, dtype=np.int32) - number for number in ids.tolist()],
        "text": [f"é{number}" * 9 for number in ids.tolist()],
        "image": (ids[:, None, None] + np.arange(16).reshape(4, 4)).astype(np.uint8),
    }


def steps(ids):
    ends = ids % 7 == 6
    return {
        "obs": ids,
        "next_obs": np.where(ends, -ids, ids + 1),
        "reward": 1.0,
        "terminated": ends,
        "truncated": False,
    }


def draws(folder):
    """The same seed must draw the same rows on every machine."""
    with md.ReplayBuffer(folder / "replay", seed=0, **NUMPY) as buffer:
        return buffer.sample(50)


def write(folder):
    ids = np.arange(40)
    with md.create(folder / "store", SCHEMA, codec=CODECS, **NUMPY) as store:
        store.extend(rows(ids))
        store.seal()
    with md.ReplayBuffer(folder / "replay", 32, SCHEMA, prioritized=True, codec=CODECS, **NUMPY) as buffer:
        buffer.extend(rows(ids), priority=ids + 1.0)
    with md.EpisodeBuffer(folder / "episodes", 32, **NUMPY) as buffer:
        buffer.extend(steps(ids))
    md.save(folder / "drawn", {key: draws(folder)[key] for key in ("id", "priority_weight")}, **NUMPY)


def go_on(folder):
    """Check what `write` left, and add to it."""
    drawn, again = md.open(folder / "drawn", **NUMPY), draws(folder)
    np.testing.assert_array_equal(again["id"], drawn["id"])
    np.testing.assert_allclose(again["priority_weight"], drawn["priority_weight"], 1e-6)
    check(folder, 40)
    more = np.arange(40, 50)
    with md.open(folder / "store", "r+", **NUMPY) as store:
        store.unseal()
        store.extend(rows(more))
        store.seal()
    with md.ReplayBuffer(folder / "replay", **NUMPY) as buffer:
        buffer.extend(rows(more))
    with md.EpisodeBuffer(folder / "episodes", **NUMPY) as buffer:
        buffer.extend(steps(more))


def check(folder, count):
    for name in "store", "replay", "episodes":
        md.verify(folder / name)
    ids, live = np.arange(count), np.arange(count - 32, count)
    np.testing.assert_equal(md.open(folder / "store", **NUMPY)[ids], rows(ids))
    with md.ReplayBuffer(folder / "replay", **NUMPY) as buffer:
        found = buffer.read(live)
        np.testing.assert_equal({key: found[key] for key in SCHEMA}, rows(live))
    with md.EpisodeBuffer(folder / "episodes", **NUMPY) as buffer:
        np.testing.assert_array_equal(buffer.read(live)["next_obs"], steps(live)["next_obs"])


if __name__ == "__main__":
    print(platform.machine(), "native" if md.native else "numpy", Path(md.__file__).parents[1].name)
    for job, folder in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
        {"write": write, "go_on": go_on}[job](Path(folder))
