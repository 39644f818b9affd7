"""What the frozen stores hold. `python -m support.frozen FOLDER` writes them, once for each new format version."""

import sys
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np

import memmapdict as md
from memmapdict.disk.state import UNDER_WAY, UPDATES, State
from memmapdict.disk.updates import Update

PLAIN = [
    "bool",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "float16",
    "float32",
    "float64",
    "complex64",
    "complex128",
]
EXTENDED = ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]
KEYS = ["a/b", "..", "", "Obs", "obs", "naïve", "CON", "schema.yaml", "dtype", "long" * 50]
POWERS = np.array([[1, 2], [4, 8], [16, 32]])
ATTRS = {"split": "train", "rate": 1e-05, "on": [1, None, "08"]}

DATA = {
    "dtypes": {
        name: POWERS.astype(getattr(ml_dtypes, name) if name in EXTENDED else name) for name in PLAIN + EXTENDED
    },
    "keys": {"state": {key: np.array([number]) for number, key in enumerate(KEYS)}, "lock": np.array([7]), "none": {}},
    "tree": {"scalar": np.array(2.5), "empty": np.zeros((0, 3), "int8"), "matrix": POWERS},
    "varied": {
        "boxes": [np.full((row, 4), row, "float32") for row in range(3)],
        "grid": [np.full((row, 3 - row), row, "uint8") for row in range(3)],
        "caption": ["", "é\0", "🙂"],
        "blob": [b"\xff", b"", b"ab"],
    },
}


def transition(number):
    return {"id": number, "tokens": np.arange(number % 3)}


def step(number):
    """Two envs take turns. Env 0 ends an episode at every third step of its own, and env 1 never does."""
    ended = number % 6 == 4
    following = -number if ended else number + 2
    return {"obs": number, "reward": number / 2, "next_obs": following, "terminated": ended, "truncated": False}


def record(path, mask):
    """One pass of one row, whose activations are the last two rows of POWERS and a column of zeros."""
    import torch

    model = torch.nn.Sequential(torch.nn.ZeroPad1d((0, 1)))
    with md.record(model, path, ["0"]) as recorder:
        recorder.attach(mask=mask)
        model(torch.tensor(POWERS[None, 1:]))


def write(folder):
    for name, data in DATA.items():
        with md.save(folder / name, data, attrs=ATTRS, backend="numpy") as store:
            if name == "varied":
                store[1] = store[1].read()  # leaves values that no row points at
                store.seal()
    with md.create(folder / "grown", {"old": "int16"}, (0, 2), sparse=True, backend="numpy") as store:
        for row in POWERS:
            store.append({"old": row})
        store.rename_key_("old", ("next", "new"))
    (folder / "described").mkdir()
    (folder / "described" / "raw.bin").write_bytes(b"head" + POWERS.astype("<i4").tobytes())
    (folder / "described" / "schema.yaml").write_text(
        "fields:\n  x: {dtype: int32, shape: [2], file: raw.bin, offset: 4}\n"
    )

    schema = {"id": "int64", "tokens": {"dtype": "int64", "shape": [None], "max_shape": [2]}}
    for name, prioritized in (("uniform", False), ("prioritized", True)):
        with md.ReplayBuffer(folder / name, 5, schema, prioritized, backend="numpy") as buffer:
            for number in range(8):
                buffer.add(transition(number))
            if prioritized:
                buffer.update_priority([3, 4, 5, 6, 7], [0, 0, 1, 0, 32])
    with md.EpisodeBuffer(folder / "episodes", 8, envs=2, backend="numpy") as buffer:
        for number in range(14):
            buffer.add(step(number), env=number % 2)
        buffer.snapshot(folder / "sealed").close()
    md.open(folder / "sealed", "r+", backend="numpy").seal()

    import torch
    from tensordict import TensorDict
    from torchrl.data import TensorDictReplayBuffer

    from memmapdict.integrations.torchrl import MemmapDictStorage, MemmapDictWriter

    theirs = TensorDictReplayBuffer(storage=MemmapDictStorage(folder / "torchrl", 5), writer=MemmapDictWriter())
    for start in (0, 4):
        theirs.extend(TensorDict({"id": torch.arange(start, start + 4)}, [4]))
    theirs.storage.flush()
    record(folder / "recorded", [[1, 0]])


def write_buffers(folder):
    """A buffer with a limit, and one whose writer stopped after it had journaled an update."""
    schema = {"id": "int64", "tokens": {"dtype": "int64", "shape": [None], "max_shape": [2]}}
    with md.ReplayBuffer(folder / "limited", 5, schema, samples_per_insert=2, min_size=2, slack=1) as buffer:
        buffer.extend({"id": np.arange(4), "tokens": [7]})
        buffer.sample(3)
    with md.ReplayBuffer(folder / "updating", 5, schema) as buffer:
        for number in range(8):
            buffer.add(transition(number))
        with mock.patch.object(Update, "apply"):
            buffer.update([7, 3], {"id": [70, 30], "tokens": [[], [8, 9]]})
    State(str(folder / "updating"), True).store(UPDATES, 1 + UNDER_WAY)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
    write_buffers(Path(sys.argv[1]))
