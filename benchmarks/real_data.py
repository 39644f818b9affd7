"""Data for the rows on compression, where noise would say nothing: Atari games, photographs and GPT-2's activations."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

Arrays = dict[str, np.ndarray]
GAMES = ("breakout", "pong", "seaquest", "space_invaders", "qbert", "ms_pacman")
STEPS = 120_000
SIDE, QUALITY = 224, 90


def cached(make: Callable[[Any], Arrays]) -> Callable[[Path, Any], Arrays]:
    """Keep what `make(argument)` gives beside the row's folder, for other rows and later runs."""

    @functools.wraps(make)
    def load(folder: Path, argument: Any) -> Arrays:
        path = folder.parent / "cache" / f"{make.__name__}-{argument}.npz"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            np.savez_compressed(folder / path.name, **make(argument))
            (folder / path.name).replace(path)
        with np.load(path) as arrays:
            return dict(arrays)

    return load


@cached
def play(game: str) -> Arrays:
    """Random play. `frames` has each observation once, and `at` is where a step's is: the next one follows it."""
    from ale_py.vector_env import AtariVectorEnv

    env = AtariVectorEnv(game, 1, stack_num=1, num_threads=1)  # by default: skip 4, the max of two, grey, 84 x 84
    rng, frames, steps = np.random.default_rng(0), [env.reset(seed=0)[0][0, 0].copy()], []
    while len(steps) < STEPS:
        action = rng.integers(env.single_action_space.n, size=1)
        frame, reward, terminated, truncated, _ = env.step(action)
        steps.append((len(frames) - 1, action[0], np.float32(reward[0]), terminated[0], truncated[0]))
        frames.append(frame[0, 0].copy())
        if terminated[0] or truncated[0]:  # the next call only resets
            frames.append(env.step(action)[0][0, 0].copy())
    keys = ("at", "action", "reward", "terminated", "truncated")
    arrays = dict(zip(keys, map(np.array, zip(*steps, strict=True)), strict=True))
    arrays["truncated"][-1] = True
    return arrays | {"frames": np.stack(frames)}


def photographs() -> list[np.ndarray]:
    """The everyday colour photographs that come with scikit-image. docs/performance.md credits them."""
    from skimage import data

    return [data.astronaut(), data.chelsea(), data.coffee(), data.rocket(), data.stereo_motorcycle()[0]]


def crops(pictures: Sequence[np.ndarray], count: int, resample: Image.Resampling) -> Iterator[Image.Image]:
    """Random parts of the pictures, half of them mirrored. None is enlarged, which would make it smoother."""
    rng, images = np.random.default_rng(0), [Image.fromarray(picture) for picture in pictures]
    for number in range(count):
        image = images[number % len(images)]
        size = rng.integers(SIDE, image.size, endpoint=True)
        corner = rng.integers(image.size - size, endpoint=True)
        crop = image.resize((SIDE, SIDE), resample, (*corner.tolist(), *(corner + size).tolist()))
        yield crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if rng.integers(2) else crop


@cached
def encoded_crops(count: int) -> Arrays:
    """JPEG files end to end, and where each ends."""
    data, ends = io.BytesIO(), []
    for crop in crops(photographs(), count, Image.Resampling.BICUBIC):
        crop.save(data, "JPEG", quality=QUALITY)
        ends.append(data.tell())
    return {"data": np.frombuffer(data.getvalue(), np.uint8), "ends": np.array(ends)}


def jpeg_files(folder: Path, count: int) -> list[Path]:
    """Crops in `folder / "files"`, in the order and the layout of torchvision's ImageFolder, with five classes."""
    files = encoded_crops(folder, count)
    paths = [folder / "files" / str(number % 5) / f"{number:05}.jpg" for number in range(count)]
    for path, data in zip(paths, np.split(files["data"], files["ends"][:-1]), strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return sorted(paths)


@cached
def masks(count: int) -> Arrays:
    """Crops of the photographs' SLIC regions. An algorithm drew them, and their classes mean nothing."""
    from skimage.segmentation import slic

    regions = [slic(picture, n_segments=40, sigma=2).astype(np.uint8) for picture in photographs()]
    return {"masks": np.stack(list(crops(regions, count, Image.Resampling.NEAREST)))}


@cached
def hidden_states(model: str) -> Arrays:
    """The middle block's output for 16,384 tokens of Python's reference manual, as the bits of bfloat16."""
    from pydoc_data.topics import topics

    import torch
    from transformers import AutoModel, AutoTokenizer

    name = f"openai-community/{model}"
    network = AutoModel.from_pretrained(name).eval()
    tokens = AutoTokenizer.from_pretrained(name)(" ".join(" ".join(topics.values()).split()), verbose=False)
    with torch.inference_mode():
        batches = torch.tensor(tokens["input_ids"][:16_384]).view(-1, 4, 128)
        states = [network(batch, output_hidden_states=True).hidden_states[len(network.h) // 2] for batch in batches]
    return {"bits": torch.cat(states).bfloat16().view(torch.int16).numpy()}
