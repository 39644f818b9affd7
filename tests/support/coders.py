"""What the tests of the exact codecs share."""

import numpy as np

from memmapdict.schema import Field
from memmapdict.schema.codec import Codec


def coded(dtype, shape, name="zstd", **options):
    return Field(dtype, shape, codec=Codec(name, **options))


def no_sizes(rows):
    return np.empty((rows, 0), np.int64)


def game_frames(count, seed=0, side=32):
    """A sprite that moves over a busy background."""
    frames = np.tile(np.random.default_rng(seed).integers(0, 8, (side, side), np.uint8), (count, 1, 1))
    for frame, (y, x) in zip(frames, np.random.default_rng(count).integers(0, side - 3, (count, 2)), strict=True):
        frame[y : y + 3, x : x + 3] = 255
    return frames
