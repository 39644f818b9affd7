"""A user's program, for mypy to check. It is never run."""

from typing import Any, assert_type

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDict, TensorDictBase
from torch.utils.data import ConcatDataset, DataLoader, Dataset, DistributedSampler, Subset, random_split

import memmapdict as md


def as_a_dataset(store: md.MemmapDict) -> Dataset[dict[str, Any]]:
    training, validation = random_split(store, [0.9, 0.1])
    DataLoader(store, 4, sampler=DistributedSampler(store))
    DataLoader(ConcatDataset([store, store[1:], training, validation]))
    DataLoader(Subset(md.concat([store, store]).episodes(), [0]))
    return store


def results_follow_the_index(store: md.MemmapDict, unknown: Any) -> None:
    assert_type(store[0], md.MemmapDict)
    assert_type(store[np.int64(0)], md.MemmapDict)
    assert_type(store[1:], md.MemmapDict)
    assert_type(store[..., 0], md.MemmapDict)
    assert_type(store[:, None][0].batch_size, tuple[int, ...])
    assert_type(store["x"], Any)
    assert_type(store["next", "x"], Any)
    assert_type(store[unknown], Any)
    assert_type(store[[1, 2]].batch_size, torch.Size | Any)
    assert_type(store[np.arange(2)].batch_size, torch.Size | Any)
    assert_type(store[torch.arange(2)].batch_size, torch.Size | Any)
    assert_type(store.read(pad=0, padding_side="left").batch_size, torch.Size | Any)
    store[0].selct("x")  # type: ignore[attr-defined]


def augment(batch: TensorDictBase) -> TensorDictBase:
    return batch


def with_torch(store: md.MemmapDict, model: torch.nn.Module) -> TensorDict:
    batch = store[torch.randperm(4)]
    model(batch["x"].float(), torch.cat([batch["next", "x"], batch.get("x")]))
    batch["y"] = store["g"]["y"][[0, 1]].mean(0) + store[0]["text"].count("a")
    batch = augment(batch.to("cpu"))
    row = store[0]
    row = row.read()
    store[[0, 1]] = store[store["x"] > 0][:2]
    store[[0], [1]].clone()
    torch.stack([store[[0]]["x"], store.to("cpu")["x"]])
    return store[[0]]


def with_numpy(path: str) -> dict[str, NDArray[np.float32]]:
    store = md.open(path, backend="numpy")
    halves = {key: value.astype("float16") for key, value in store.read().items()}
    store[:2] = halves | dict(store[[0, 1]])
    return store[np.arange(3)]
