"""How many of our own Python functions an everyday call runs, once warm, on the native kernels.

It needs no clock, and keeps every view about as fast as the whole store. Lower a limit when a call gets cheaper.
"""

import gc
import sys

import numpy as np
import pytest
import torch
from support.disk import without_syncs
from support.tracer import PACKAGE

import memmapdict as md

FIELDS = {
    "obs": "float32[17]",
    "action": "float32[6]",
    "reward": "float32",
    "next": {"obs": "float32[17]", "value": "float32"},
}


class Data:
    """Stores of 20 times as many rows as a batch has."""

    def __init__(self, folder, batch):
        rng, rows = np.random.default_rng(0), 20 * batch
        self.store = md.create(folder / "dense", FIELDS, rows)
        self.read_only = md.open(folder / "dense")
        self.subset = self.store.subset(rng.permutation(rows))
        self.index = rng.integers(rows, size=batch)
        self.list, self.tensor = self.index.tolist(), torch.from_numpy(self.index)
        self.out, self.row = self.store[self.index], self.store.read(0)
        self.leaf = self.read_only["obs"][5]
        self.plain_row = md.open(folder / "dense", backend="numpy").read(0)
        self.growing = md.create(folder / "growing", FIELDS)
        self.growing.extend(self.out)
        self.buffer = md.ReplayBuffer(folder / "buffer", rows, FIELDS)
        self.full = md.ReplayBuffer(folder / "full", rows, FIELDS)
        self.full.extend(self.store)

        tokens = [np.ones(size, np.int32) for size in rng.integers(20, 400, rows)]
        self.ragged = md.save(folder / "ragged", {"tokens": tokens})
        self.ragged_rows, self.flat = iter(self.ragged["tokens"]), self.ragged.flatten(0, 1)
        self.texts = md.save(folder / "texts", {"text": [f"é{number}" for number in range(rows)]})
        self.windows = self.store.episodes(ends=[rows // 2]).windows({"obs": [-1, 0], "action": 16}, edge="repeat")

        obs, no = np.ones((batch, 17), np.float32), np.zeros(batch, bool)
        self.steps = {"obs": obs, "reward": obs[:, 0].copy(), "next_obs": obs, "terminated": no, "truncated": no}
        self.step = {"obs": obs[0], "reward": 0.5, "next_obs": obs[0], "terminated": False, "truncated": False}
        self.episodes = md.EpisodeBuffer(folder / "episodes", rows)
        self.envs = md.EpisodeBuffer(folder / "envs", rows, envs=batch)


#: Each call, and the most functions that it may run. Those that use the pool may have to try a few of its blocks.
CALLS = {
    "store[index]": (8, lambda d: d.store[d.index]),
    "store[tensor]": (8, lambda d: d.store[d.tensor]),
    "store[list]": (8, lambda d: d.store[d.list]),
    "read(index, out=)": (10, lambda d: d.store.read(d.index, out=d.out)),
    "subset[index]": (8, lambda d: d.subset[d.index]),
    "select(...)[index]": (11, lambda d: d.store.select("obs", "action")[d.index]),
    "store[group][index]": (9, lambda d: d.store["next"][d.index]),
    "store[key][index]": (15, lambda d: d.store["obs"][d.tensor]),
    "read_only[key][index]": (18, lambda d: d.read_only["obs"][d.tensor]),
    "read_only[key][i]": (14, lambda d: d.read_only["obs"][5]),
    "read_only[i].to_dict()": (111, lambda d: d.read_only[5].to_dict()),
    "store[key][i] = 1": (19, lambda d: d.store["reward"].__setitem__(5, 1)),
    "store[i] = row": (13, lambda d: d.store.__setitem__(5, d.row)),
    "store[index] = batch": (9, lambda d: d.store.__setitem__(d.index, d.out)),
    "append": (12, lambda d: d.growing.append(d.plain_row)),
    "ragged": (19, lambda d: d.ragged[d.index]),
    "padded": (42, lambda d: d.ragged.read(d.index, pad=0)),
    "text": (18, lambda d: d.texts[d.index]),
    "flatten()[index]": (16, lambda d: d.flat[d.index]),
    "windows[index]": (26, lambda d: d.windows[d.index]),
    "one ragged row of a loop": (23, lambda d: next(d.ragged_rows)),
    "leaf + leaf": (3, lambda d: d.leaf + d.leaf),
    "ReplayBuffer.add": (5, lambda d: d.buffer.add(d.plain_row)),
    "ReplayBuffer.sample": (21, lambda d: d.full.sample(len(d.list))),
    "ReplayBuffer.read": (20, lambda d: d.full.read(d.index)),
    "ReplayBuffer.update": (70, lambda d: d.full.update(d.index, {"reward": d.out["reward"]})),
    "EpisodeBuffer.add": (8, lambda d: d.episodes.add(d.step)),
    "EpisodeBuffer.extend": (9, lambda d: d.envs.extend(d.steps)),
}


@pytest.fixture(scope="module")
def sizes(tmp_path_factory):
    assert md.native, "the limits are those of the native kernels"
    with without_syncs():
        return [Data(tmp_path_factory.mktemp("calls"), batch) for batch in (16, 256)]


def functions_run(call):
    """The names of the package's functions, in the order that they are entered."""
    names = []

    def note(frame, event, argument):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            names.append(frame.f_code.co_qualname)

    gc.disable()  # a collection would run the finalizers of other tests' objects
    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
        gc.enable()
    return names


def when_warm(name, data):
    """The median of nine: the first call prepares, and one now and then grows a file or checks a block."""
    return sorted((functions_run(lambda: CALLS[name][1](data)) for _ in range(9)), key=len)[4]


@pytest.mark.parametrize("name", CALLS)
def test_a_call_runs_few_functions(sizes, name):
    names = when_warm(name, sizes[1])
    assert 0 < len(names) <= CALLS[name][0], f"{len(names)} calls: {' '.join(names[:200])}"


@pytest.mark.parametrize("name", CALLS)
def test_more_rows_take_no_more_functions(sizes, name):
    few, many = (len(when_warm(name, data)) for data in sizes)
    assert many <= few + 4  # a larger batch may take its memory from the pool
