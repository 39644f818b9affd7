"""Compressed stores and rings whose rows can be checked by their number, and ways to damage them."""

import random
from pathlib import Path
from unittest import mock

import numpy as np
from support.disk import flip, load, patch_file, plain

import memmapdict as md
from memmapdict.compression import zstd_training

#: All frames share it, and it does not compress by itself. So a dictionary pays.
_SCENERY = np.frombuffer(random.Random(0).randbytes(512), np.int32)
FIELDS = {
    "id": "int64",
    "frame": {"dtype": "int32", "shape": [128], "codec": "zstd"},
    "text": {"dtype": "str", "codec": "zstd"},
    # In a ring its codec is `raw`.
    "boxes": "int16[null, 2]",
}
#: A store that is given this many rows, some at a time, has rows from before and after its dictionary.
TRAINED = 300


def rows(numbers):
    """No part of a row is zero or empty."""
    ids = np.array(numbers, np.int64) + 1
    frames = np.tile(_SCENERY, (len(ids), 1))
    frames[np.arange(len(ids)), ids % 128] = ids
    return {
        "id": ids,
        "frame": frames,
        "text": [f"é{number}" for number in numbers],
        "boxes": [np.full((number % 3 + 1, 2), number % 1000 + 1, np.int16) for number in numbers],
    }


def writer(path, capacity=None):
    """A new store, or with a capacity a new buffer; or the one that is there."""
    if capacity:
        return md.ReplayBuffer(path, capacity, FIELDS, backend="numpy")
    return load(path, "r+") if Path(path).exists() else md.create(path, FIELDS, backend="numpy")


def training_after(count):
    """Writers train a dictionary once they have written this many rows, and not thousands."""
    return mock.patch.multiple(zstd_training, _ENOUGH_ROWS=count, _ENOUGH_BYTES=0)


def fill(handle, numbers):
    with training_after(TRAINED // 2):
        for first in range(0, len(numbers), 100):
            handle.extend(rows(numbers[first : first + 100]))


def make(path, length, capacity=None):
    with writer(path, capacity) as handle:
        fill(handle, range(length))
    return path


def emptied(path):
    """The positions of the rows that are zeros or empty, for each leaf that has any. All others must be right."""
    batch, found = load(path).read(), {}
    wanted = rows((batch["id"] - 1).tolist())
    for key in batch:
        for place, (row, right) in enumerate(zip(batch[key], wanted[key], strict=True)):
            if plain(row) != plain(right):
                assert not (row.any() if key == "frame" else len(row)), (key, place)
                found.setdefault(key, []).append(place)
    return found


def entries(path, stem):
    """Those of all slots, mapped for writing."""
    width = np.load(path / f"{stem}@entries.npy").shape[-1]
    return np.memmap(path / f"{stem}@entries.npy", np.int64, "r+", 4096).reshape(-1, width)


def spoil(path, stem, slot):
    """Flip a bit in the last of a row's bytes."""
    flip(path / f"{stem}@values.npy", 4096 + int(entries(path, stem)[slot, :2].sum()) - 1)


def lose(path, stem, slot):
    """Leave a row as a page that never reached the disk does."""
    start, size = entries(path, stem)[slot, :2].tolist()
    patch_file(path / f"{stem}@values.npy", 4096 + start, bytes(size))


def using_dictionary(path, stem="frame"):
    """The slots whose zstd frames name one."""
    values, found = np.fromfile(path / f"{stem}@values.npy", np.uint8, offset=4096), entries(path, stem)
    return np.flatnonzero((found[:, 1] > 0) & (values[found[:, 0] + 4] & 3 > 0)).tolist()
