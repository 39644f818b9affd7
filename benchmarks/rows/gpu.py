"""To and from a GPU. Every call is timed until the GPU has finished. `make test-gpu` runs these."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict
from torch import nn
from torch.utils.data import DataLoader

import memmapdict as md
from benchmarks.harness import OURS, Result, Target, compare, row
from benchmarks.workloads import CONTROL, filled, tensordict_of

ATARI = {"obs": "uint8[4, 84, 84]", "action": "int64", "next": {"obs": "uint8[4, 84, 84]", "reward": "float32"}}
IMAGES = {"image": "uint8[3, 224, 224]", "label": "int64"}
PINNED, WITH_WORKERS = "DataLoader, pinned", "DataLoader, pinned, 4 workers"


def compare_finished(contenders: Mapping[str, Callable[[Any], object]], **options: Any) -> Result:
    def finished(call: Callable[[Any], object]) -> Callable[[Any], object]:
        return lambda given: (call(given), torch.cuda.synchronize())

    return compare({name: finished(call) for name, call in contenders.items()}, **options)


def _sample(folder: Path, fields: dict[str, Any], rows: int, batch: int) -> Result:
    store = filled(folder / "store", fields, rows)
    peer, buffer = tensordict_of(store, folder / "tensordict"), md.ReplayBuffer(folder / "buffer", rows, fields)
    buffer.extend(store.read())
    with contextlib.closing(buffer.batches(batch, device="cuda")) as batches:
        contenders = {
            OURS: lambda _: buffer.sample(batch, device="cuda"),
            "batches": lambda _: next(batches),
            "tensordict": lambda _: peer[torch.randint(rows, (batch,))].to("cuda"),
        }
        return compare_finished(contenders).faster_than("tensordict", 1)


@row("gpu", "gpu-control")
def control(folder: Path) -> Result:
    return _sample(folder, CONTROL, 1_000_000, 256)


@row("gpu", "gpu-atari")
def atari(folder: Path) -> Result:
    return _sample(folder, ATARI, 10_000, 32)


@row("gpu", "gpu-extend")
def extend(folder: Path) -> Result:
    """A step of 4,096 envs that are simulated on the GPU."""
    rows, envs = 1 << 18, 4096
    store = filled(folder / "store", CONTROL, rows)
    peer, buffer = tensordict_of(store, folder / "tensordict"), md.ReplayBuffer(folder / "buffer", rows, CONTROL)
    buffer.extend(store.read())
    step = store.read(slice(envs)).to("cuda")
    contenders = {
        OURS: lambda _: buffer.extend(step),
        "tensordict": lambda start: peer.__setitem__(slice(start, start + envs), step),
    }
    result = compare_finished(contenders, argument=lambda: int(torch.randint(rows - envs, ())))
    return result.faster_than("tensordict", 1)


def _as_dict(batch: TensorDict) -> dict[str, torch.Tensor]:
    return batch.to_dict()


def _epochs(folder: Path, step: Callable[[Any], object], alone: bool) -> Result:
    """The time for each batch of a shuffled epoch of 8,192 images. The DataLoaders gather each from a tensordict."""
    store = filled(folder / "store", IMAGES, 8192)
    peer = tensordict_of(store, folder / "tensordict")

    def theirs(**options: Any) -> Callable[[], Iterator[Any]]:
        loader = DataLoader(peer, 256, shuffle=True, collate_fn=_as_dict, pin_memory=True, **options)
        return lambda: ({name: leaf.to("cuda", non_blocking=True) for name, leaf in batch.items()} for batch in loader)

    def epoch(batches: Callable[[], Iterable[Any]]) -> Callable[[Any], None]:
        def run(_: Any) -> None:
            for batch in batches():
                step(batch)

        return run

    ours, ready = md.Loader(store, 256, shuffle=True, device="cuda"), store[:256].to("cuda")
    loaders = {
        OURS: lambda: ours,
        PINNED: theirs(),
        WITH_WORKERS: theirs(num_workers=4, persistent_workers=True, multiprocessing_context="fork"),
        **({"no loading": lambda: [ready] * len(ours)} if alone else {}),
    }
    epochs = compare_finished({name: epoch(batches) for name, batches in loaders.items()}, rounds=5).seconds
    result = Result({name: seconds / len(ours) for name, seconds in epochs.items()})
    return result.faster_than(min(PINNED, WITH_WORKERS, key=epochs.__getitem__), 1)


@row("gpu", "gpu-epoch")
def epoch(folder: Path) -> Result:
    result = _epochs(folder, lambda batch: None, alone=False)
    result.notes["speed"] = f"{256 * 3 * 224 * 224 / result.seconds[OURS] / 1e9:.1f} GB/s"
    return result


@row("gpu", "gpu-training-step")
def training_step(folder: Path) -> Result:
    """Forward, backward and Adam for a small vision transformer in bfloat16."""
    embed, blocks = nn.Conv2d(3, 256, 32, 32).cuda().bfloat16(), _transformer(4, 256)
    optimizer = torch.optim.Adam([*embed.parameters(), *blocks.parameters()])

    def step(batch: Any) -> None:
        optimizer.zero_grad()
        patches = embed(batch["image"].bfloat16() / 255).flatten(2).transpose(1, 2)
        nn.functional.cross_entropy(blocks(patches).mean(1), batch["label"]).backward()
        optimizer.step()

    return _epochs(folder, step, alone=True)


def _transformer(depth: int, width: int) -> nn.Module:
    blocks = [nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0, batch_first=True) for _ in range(depth)]
    return nn.Sequential(*blocks).cuda().bfloat16()


@row("gpu", "gpu-record")
def record(folder: Path) -> Result:
    """Every block of a model of GPT-2's size. Both recordings end with their files synced."""
    model = _transformer(12, 768).eval()

    @torch.inference_mode()
    def forward(batches: torch.Tensor) -> None:
        for batch in batches:
            model(batch)

    def recorded(batches: torch.Tensor) -> None:
        with md.record(model, folder / "acts", modules=["*"]):
            forward(batches)

    def by_hand(batches: torch.Tensor) -> None:
        outputs: list[torch.Tensor] = []
        with contextlib.ExitStack() as hooks:
            for block in model:
                hooks.enter_context(block.register_forward_hook(lambda _, __, output: outputs.append(output.cpu())))
            for number, batch in enumerate(batches):
                forward(batch[None])
                torch.save(outputs, folder / f"{number}.pt")
                outputs.clear()
        os.sync()

    def clear(_: str) -> None:
        shutil.rmtree(folder)
        folder.mkdir()
        os.sync()

    result = compare_finished(
        {OURS: recorded, "hooks and torch.save": by_hand, "forward alone": forward},
        argument=lambda: torch.randn(8, 8, 512, 768, dtype=torch.bfloat16, device="cuda"),
        rounds=5,
        seconds=0,
        before=clear,
    )
    result.notes["work"] = "8 passes of 8 x 512 tokens, 12 blocks in bfloat16: 604 MB"
    return result.faster_than("hooks and torch.save", 1)


@row("gpu", "gpu-offload")
def offload(folder: Path) -> Result:
    """A training step of a deep transformer."""
    model, batch, peaks = _transformer(24, 512), torch.randn(16, 512, 512, device="cuda").bfloat16(), {}
    blocks = {
        OURS: md.offload(folder),
        "save_on_cpu": torch.autograd.graph.save_on_cpu(),
        "save_on_cpu, pinned": torch.autograd.graph.save_on_cpu(pin_memory=True),
        "on the GPU": contextlib.nullcontext(),
    }

    def step_in(name: str) -> Callable[[Any], None]:
        def step(_: Any) -> None:
            model.zero_grad()
            torch.cuda.reset_peak_memory_stats()
            with blocks[name]:
                loss = (model(batch) - batch).square().mean()
            loss.backward()
            peaks[name] = torch.cuda.max_memory_allocated()

        return step

    result = compare_finished({name: step_in(name) for name in blocks}, rounds=5, seconds=0)
    result.targets.append(Target("peak GPU memory over on the GPU", peaks[OURS] / peaks["on the GPU"], 1 / 3, True))
    result.notes["peak GPU memory"] = ", ".join(f"{peak / 1e6:,.0f}" for peak in peaks.values()) + " MB, in that order"
    result.notes["work"] = "24 blocks of width 512 on 16 x 512 tokens in bfloat16; the files fit in the page cache"
    return result
