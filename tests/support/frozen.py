"""What the frozen stores hold. `python -m support.frozen 2 FOLDER` writes those of format 2, once and for all."""

import collections
import hashlib
import io
import math
import sys
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
from PIL import Image
from support.compressed_stores import training_after

import memmapdict as md
from memmapdict.disk import heap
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
ZSTD = {
    # Long enough for the bytes of each rank to have a block of their own.
    "floats": np.arange(3 * 130, dtype="float32").reshape(3, 130) % 17 / 4,
    "grid": [np.arange(row * 4, dtype="int16").reshape(row, 4) * 300 for row in range(3)],
    "caption": DATA["varied"]["caption"],
}
JSON = [None, {"a": [1, None, {"b": True}]}, ["é", "🙂"], math.nan, "", 2**70]


def images():
    """A JPEG keeps flat greys exactly. The last photo is stored on its side, and the last mask with a palette."""
    photos = [np.full((8, 16, 3), grey, "uint8") for grey in (0, 128, 200)]
    photos[2][:, 8:] = 40
    return {"photo": photos, "mask": np.arange(18, dtype="uint8").reshape(3, 2, 3)}


def line(number):
    """They have much in common, and little to compress alone."""
    return f"{number} {hashlib.shake_128().hexdigest(100)}"


def packed(number):
    return {"tokens": np.arange(number % 4), "frame": POWERS * number}


def seen(number):
    """`step`, with pictures for observations."""
    row = step(number)
    return row | {key: np.full((2, 3), row[key] % 256, "uint8") for key in ("obs", "next_obs")}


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


def as_file(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@mock.patch.object(heap, "_LEAST_SPARE", 16)
def write_compressed(folder):
    def field(dtype, shape, codec="zstd"):
        return {"dtype": dtype, "shape": shape, "codec": codec}

    schema = {"floats": field("float32", [130]), "grid": field("int16", [None, None]), "caption": field("str", [])}
    with md.create(folder / "zstd", schema, [3]) as store:
        store[:] = ZSTD
        store[1] = store[1].read()  # leaves values that no row points at
    with md.create(folder / "trained", {"line": field("str", [])}, [40]) as store, training_after(40):
        for start, stop in ((0, 25), (25, 40)):
            store[start:stop] = {"line": [line(number) for number in range(start, stop)]}

    schema = {"photo": field("uint8", [None, None, 3], "jpeg"), "mask": field("uint8", [2, 3], "png")}
    with md.create(folder / "images", schema, [3]) as store:
        store[:] = data = images()
        exif, mask = Image.Exif(), Image.fromarray(data["mask"][2])
        exif[0x0112] = 6
        mask.putpalette(range(54))
        photo = as_file(Image.fromarray(np.rot90(data["photo"][2])), "jpeg", quality=100, exif=exif)
        store[2] = {"photo": photo, "mask": as_file(mask, "png")}
        store.seal()

    with md.ReplayBuffer(folder / "ring", 5, {"tokens": "int64[null]", "frame": field("int64", [3, 2])}) as buffer:
        for number in range(8):
            buffer.add(packed(number))
    for codec in ("zstd", "png"):
        schema = {"obs": field("uint8", [2, 3], codec), "reward": "float32", "terminated": "bool", "truncated": "bool"}
        with md.EpisodeBuffer(folder / f"episodes-{codec}", 8, schema, envs=2) as buffer:
            for number in range(14):
                buffer.add(seen(number), env=number % 2)


def checkpoint():
    """It has every kind that a note can name."""
    import torch

    weight = torch.tensor(POWERS, dtype=torch.bfloat16)
    model = collections.OrderedDict([("embed.weight", weight), ("bias", torch.ones(2)), ("head.weight", weight)])
    model._metadata = collections.OrderedDict({"": {"version": 1}})
    plain = [None, True, 2**70, 0.1, math.inf, 1j, "é'", "\ud800", b"\xff", bytearray(b"a"), range(1, 7, 2), (), {}]
    return {
        "model": model,
        "state": {0: {"step": torch.tensor(3.0)}, "0": POWERS},
        "plain": [*plain, collections.Counter({30: 2}), torch.Size([2]), np.float32(0.5), np.array(["a", "bc"])],
        "learned": (torch.nn.Parameter(torch.ones(1)), torch.nn.Parameter(torch.ones(1), False), None),
        "alpha": torch.ones(1, requires_grad=True),
        "rows": np.array([np.ones(1), np.ones(2)], object),
        "betas": (0.9, 1),
        "epoch": 3,
        "best": np.float16(0.5),
        "name": "run",
    }


def write_checkpoint(folder):
    md.save(folder / "checkpoint", checkpoint(), tied=True).seal()


def write_json(folder):
    schema = {"plain": "json", "packed": {"dtype": "json", "codec": "zstd"}}
    with md.create(folder / "json", schema) as store:
        store.extend({"plain": JSON, "packed": JSON})


if __name__ == "__main__":
    for writer in {"1": (write, write_buffers), "2": (write_compressed, write_checkpoint, write_json)}[sys.argv[1]]:
        writer(Path(sys.argv[2]))
