"""Stores of JPEGs beside Pillow and ImageFolder, and of masks and activations beside the same with no codec."""

from __future__ import annotations

import functools
import io
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import memmapdict as md
from benchmarks import real_data
from benchmarks.harness import OURS, Result, compare, disk_bytes, row
from benchmarks.rows.cold import evict
from benchmarks.workloads import random

IMAGES, BATCH = 5120, 256
PILLOW, RAW = "a Pillow loop", "memmapdict, no codec"


def jpegs(folder: Path) -> tuple[list[Path], md.MemmapDict]:
    """A folder of JPEGs, and a store that has been given their paths."""
    paths = real_data.jpeg_files(folder, IMAGES)
    data = {"image": paths, "label": np.array([int(path.parent.name) for path in paths])}
    md.save(folder / "ours", data, codec={"image": "jpeg"}).close()
    store, index = md.open(folder / "ours"), draw()
    if not np.array_equal(store[index]["image"].numpy(), pillow_loop(paths[at] for at in index)):
        raise RuntimeError("Pillow gives other pixels")
    return paths, store


def expanded(store: md.MemmapDict, path: Path) -> md.MemmapDict:
    md.save(path, store.read()).close()
    return md.open(path)


def pillow_loop(files: Iterable[Any]) -> np.ndarray:
    return np.stack([np.asarray(Image.open(file)) for file in files])


def draw() -> np.ndarray:
    """No row comes twice: it would be decoded once, which would flatter a store as small as these."""
    return random.choice(IMAGES, BATCH, replace=False)


@row("compression", "jpeg-batch")
def jpeg_batch(folder: Path) -> Result:
    """Pillow has the files' bytes in RAM."""
    paths, store = jpegs(folder)
    files = [path.read_bytes() for path in paths]
    contenders = {
        OURS: store.__getitem__,
        RAW: expanded(store, folder / "raw").__getitem__,
        PILLOW: lambda index: pillow_loop(io.BytesIO(files[at]) for at in index),
    }
    result = compare(contenders, draw, seconds=0.3).faster_than(PILLOW, 3)
    sizes = {"the store": disk_bytes(folder / "ours"), "the files' bytes": sum(map(len, files))}
    sizes |= {"the files on disk": disk_bytes(folder / "files"), "no codec": disk_bytes(folder / "raw")}
    result.notes["MB"] = "; ".join(f"{name} {size / 1e6:.1f}" for name, size in sizes.items())
    return result


@row("compression", "jpeg-loader")
def jpeg_loader(folder: Path) -> Result:
    """A shuffled epoch is timed whole, since workers load ahead, and is divided by its batches."""
    import torch
    from torch.utils.data import DataLoader
    from torchvision.datasets import ImageFolder
    from torchvision.io import decode_image
    from torchvision.transforms import PILToTensor

    _, store = jpegs(folder)
    loaders: dict[str, Iterable[Any]] = {OURS: md.Loader(store, BATCH, shuffle=True)}
    forms = {"ImageFolder": {"transform": PILToTensor()}, "ImageFolder with decode_image": {"loader": decode_image}}
    for name, options in forms.items():
        dataset = ImageFolder(folder / "files", **options)
        for at in draw().tolist():
            image, label = dataset[at]
            if not torch.equal(image.permute(1, 2, 0), store[at]["image"]) or label != store[at]["label"]:
                raise RuntimeError(f"{name} gives other images")
        loaders[name] = DataLoader(
            dataset, BATCH, shuffle=True, num_workers=2, persistent_workers=True, multiprocessing_context="fork"
        )
    contenders = {name: lambda _, loader=loader: sum(1 for _ in loader) for name, loader in loaders.items()}
    epochs = compare(contenders, rounds=5).seconds
    result = Result({name: seconds / (IMAGES // BATCH) for name, seconds in epochs.items()})
    return result.faster_than(min(forms, key=epochs.__getitem__), 2)


@row("codecs", "jpeg-cold")
def jpeg_cold(folder: Path) -> Result:
    paths, store = jpegs(folder)
    contenders = {
        OURS: store.__getitem__,
        RAW: expanded(store, folder / "raw").__getitem__,
        PILLOW: lambda index: pillow_loop(paths[at] for at in index),
    }
    os.sync()
    return compare(contenders, draw, rounds=9, seconds=0, before=lambda _: evict(folder))


def beside_no_codec(folder: Path, data: Any, batch: int, codecs: dict[str, Any]) -> Result:
    """The size of a store of `data` with each codec, and the time to read a batch and to write all of it."""
    import torch

    codecs = {"no codec": None} | codecs

    def write(name: str, _: Any = None) -> None:
        md.save(folder / name, {"data": data}, codec=codecs[name] and {"data": codecs[name]}, sync=False)

    def remove(name: str) -> None:
        shutil.rmtree(folder / name, ignore_errors=True)

    writes = compare({name: functools.partial(write, name) for name in codecs}, rounds=3, seconds=0, before=remove)
    os.sync()
    stores = {name: md.open(folder / name) for name in codecs}
    for name, store in stores.items():
        if not torch.equal(store.read()["data"], data):
            raise RuntimeError(f"{name} gives other values")
    readers = {name: store.__getitem__ for name, store in stores.items()}
    result = compare(readers, lambda: random.choice(len(data), batch, replace=False))
    for name in codecs:
        size, read = disk_bytes(folder / name), batch * data[0].nbytes / result.seconds[name]
        speeds = f"reads {read / 1e6:,.0f} MB/s; writes {data.nbytes / writes.seconds[name] / 1e6:,.0f} MB/s"
        result.notes[name] = f"{size / len(data):,.0f} bytes a row, {size / data.nbytes:.1%} of raw; {speeds}"
    return result


@row("codecs", "masks")
def masks(folder: Path) -> Result:
    import torch

    data = torch.from_numpy(real_data.masks(folder, IMAGES)["masks"])
    return beside_no_codec(folder, data, BATCH, {"zstd": "zstd", "png": "png"})


def activations(shape: tuple[int, ...], batch: int, folder: Path) -> Result:
    import torch

    data = torch.from_numpy(real_data.hidden_states(folder, "gpt2")["bits"]).view(torch.bfloat16).view(-1, *shape)
    codecs = {
        "zstd, shuffled": {"name": "zstd", "shuffle": True},
        "zstd, not shuffled": {"name": "zstd", "shuffle": False},
    }
    return beside_no_codec(folder, data, batch, codecs)


row("codecs", "gpt2-sequences")(functools.partial(activations, (128, 768), 32))
row("codecs", "gpt2-tokens")(functools.partial(activations, (768,), 4096))
