"""`md.Loader` beside torch's DataLoader, on Fashion-MNIST (Debian's dataset-fashion-mnist) with a computed mask."""

from __future__ import annotations

import gzip
import multiprocessing
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import memmapdict as md
from benchmarks.harness import OURS, Result, Target, compare, row

SOURCE = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
BATCH = 256
BY_ROW, OVER_TENSORDICT = "DataLoader by row", "DataLoader over a tensordict"


def fashion_mnist() -> dict[str, torch.Tensor]:
    def read(name: str, offset: int) -> torch.Tensor:
        if not (SOURCE / name).is_file():
            raise FileNotFoundError(f"{SOURCE / name}: install dataset-fashion-mnist, or set FASHION_MNIST to a folder")
        return torch.tensor(np.frombuffer(gzip.decompress((SOURCE / name).read_bytes()), np.uint8, offset=offset))

    image = read("train-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
    return {"image": image, "mask": image > 0, "label": read("train-labels-idx1-ubyte.gz", 8).long()}


def loaders(folder: Path, data: dict[str, torch.Tensor]) -> dict[str, Iterable[Any]]:
    md.save(folder / "store", data).close()
    store = md.open(folder / "store")
    mapped = TensorDict(data, batch_size=[len(store)]).memmap(str(folder / "tensordict"))
    return {
        OURS: md.Loader(store, BATCH, shuffle=True),
        "DataLoader over a store": DataLoader(store, BATCH, shuffle=True),
        OVER_TENSORDICT: DataLoader(mapped, BATCH, shuffle=True, collate_fn=lambda batch: batch),
        BY_ROW: DataLoader(TensorDataset(*data.values()), BATCH, shuffle=True),
    }


def epoch_of(loader: Iterable[Any], step: Callable[..., object]) -> Callable[[Any], None]:
    def epoch(_: Any) -> None:
        for batch in loader:
            step(*(batch if isinstance(batch, list) else (batch["image"], batch["mask"], batch["label"])))

    return epoch


@row("loading", "epoch")
def epoch(folder: Path) -> Result:
    """A shuffled epoch of 60,000 rows, with nothing done to the batches."""
    contenders = {
        name: epoch_of(loader, lambda *leaves: None) for name, loader in loaders(folder, fashion_mnist()).items()
    }
    result = compare(contenders, rounds=5)
    return result.faster_than(min(BY_ROW, OVER_TENSORDICT, key=result.seconds.__getitem__), 4)


@row("loading", "training-step")
def training_step(folder: Path) -> Result:
    """The time of one step, loading included: forward, backward and Adam for a two-layer perceptron on the CPU."""
    data = fashion_mnist()
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters())

    def step(image: torch.Tensor, mask: torch.Tensor, label: torch.Tensor) -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(image * mask / 255), label).backward()
        optimizer.step()

    steps = -(-len(data["label"]) // BATCH)
    contenders = loaders(folder, data)
    contenders["no loading"] = [[leaf[:BATCH].clone() for leaf in data.values()]] * steps
    epochs = compare({name: epoch_of(loader, step) for name, loader in contenders.items()}, rounds=21).seconds
    result = Result({name: seconds / steps for name, seconds in epochs.items()})
    return result.faster_than(min(BY_ROW, OVER_TENSORDICT, key=epochs.__getitem__), 1)


def scaled(batch: TensorDict) -> TensorDict:
    return batch.set("image", batch["image"] / 255)


def anonymous_bytes(pid: int | None) -> int:
    """A process's share of memory that no file backs. Summed, a page counts once until a worker copies it."""
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("Pss_Anon:"))


@row("loading", "loader-memory")
def loader_memory(folder: Path) -> Result:
    """Private memory of the process and its two workers, late in each of ten epochs with a transform."""
    loader = md.Loader(md.save(folder / "store", fashion_mnist()), BATCH, shuffle=True, transform=scaled, workers=2)
    sizes = []

    def epoch(_: Any) -> None:
        for number, _ in enumerate(loader):
            if number == len(loader) - 10:
                pids = [os.getpid(), *(worker.pid for worker in multiprocessing.active_children())]
                sizes.append(sum(map(anonymous_bytes, pids)))

    method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("fork", force=True)  # importing torchrl has made it spawn
    try:
        result = compare({OURS: epoch}, rounds=9, seconds=0)
    finally:
        multiprocessing.set_start_method(method, force=True)
    result.targets.append(Target("private memory, most of any epoch over the first", max(sizes) / sizes[0], 1.05, True))
    result.notes["private MB by epoch"] = ", ".join(f"{n / 1e6:.0f}" for n in sizes)
    return result
