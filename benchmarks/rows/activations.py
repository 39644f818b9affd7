"""Recording a model, saving a checkpoint's worth of tensors, and offloading what the backward pass needs."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import shutil
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import memmapdict as md
from benchmarks.harness import OURS, Result, Target, compare, private_bytes, row


@row("activations", "record")
def record(folder: Path) -> Result:
    """Every block of GPT-2, without its output layer. The time includes making the store and the final sync.

    `md.record` leaves glibc keeping more freed memory. Both contenders share the process, so both have that benefit.
    """
    import torch
    from transformers import AutoModel

    model = AutoModel.from_pretrained("openai-community/gpt2").eval()

    @torch.inference_mode()
    def forward(batches: torch.Tensor) -> None:
        for batch in batches:
            model(batch, use_cache=False)

    def recorded(batches: torch.Tensor) -> None:
        with md.record(model, folder / "acts", modules=["h.*"]):
            forward(batches)

    result = compare(
        {OURS: recorded, "forward alone": forward},
        lambda: torch.randint(model.config.vocab_size, (4, 4, 128)),
        rounds=5,
        seconds=0,
        before=lambda _: _empty(folder),
    )
    slowdown = result.seconds[OURS] / result.seconds["forward alone"]
    result.targets.append(Target("time over the forward pass alone", slowdown, 1.1, at_most=True))
    result.notes["work"] = "4 passes of 4 x 128 tokens, 12 blocks in float32"
    return result


@row("activations", "save")
def save(folder: Path) -> Result:
    return _save(folder, sync=False)


@row("activations", "save-synced")
def save_synced(folder: Path) -> Result:
    return _save(folder, sync=True)


def _save(folder: Path, sync: bool) -> Result:
    import torch
    from safetensors.torch import save_file

    data = {f"layer_{layer}": torch.randn(64, 128, 768) for layer in range(24)}
    path = folder / "saved"

    def peer(write):
        def run(_: None) -> None:
            write(data, path)
            for name in (path, folder) if sync else ():
                descriptor = os.open(name, os.O_RDONLY)
                os.fsync(descriptor)
                os.close(descriptor)

        return run

    result = compare(
        {
            OURS: lambda _: md.save(path, data, sync=sync),
            "safetensors": peer(save_file),
            "torch.save": peer(torch.save),
        },
        rounds=5,
        seconds=0,
        before=lambda _: _empty(folder),
    )
    size = sum(tensor.nbytes for tensor in data.values())
    result.notes["speed"] = f"{size / result.seconds[OURS] / 1e9:.1f} GB/s, for 24 leaves of {size / 1e6:.0f} MB in all"
    return result.faster_than("safetensors", 0.9)


def _empty(folder: Path) -> None:
    shutil.rmtree(folder)
    folder.mkdir()
    os.sync()


@row("activations", "offload")
def offload(folder: Path) -> Result:
    """A training step of a deep transformer. Each contender has its own process, whose memory is watched from here."""
    seconds, peaks, gradients = {}, {}, set()
    for name, directory in {OURS: folder, "in memory": None}.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            pid, peaks[name] = process.submit(os.getpid).result(), 0
            steps = process.submit(_train, directory)
            while not steps.done():
                peaks[name] = max(peaks[name], private_bytes(pid))
                time.sleep(0.005)
            seconds[name], gradient = steps.result()
            gradients.add(gradient)
    if len(gradients) != 1:
        raise RuntimeError("the gradients differ under offload")
    return Result(
        seconds,
        [Target("peak private memory over in memory", peaks[OURS] / peaks["in memory"], 1 / 3, at_most=True)],
        {
            "peak private memory": f"{peaks[OURS] / 1e6:,.0f} MB against {peaks['in memory'] / 1e6:,.0f} MB in all",
            "time over in memory": f"{seconds[OURS] / seconds['in memory']:.2f}x",
            "work": "32 blocks of width 128 on 32 x 256 tokens; the files fit in the page cache",
        },
    )


def _train(directory: Path | None) -> tuple[float, bytes]:
    """The median time of a step after the first, and the gradients."""
    import torch

    torch.manual_seed(0)
    blocks = (torch.nn.TransformerEncoderLayer(128, 4, 512, 0, "gelu", batch_first=True) for _ in range(32))
    model, batch, times = torch.nn.Sequential(*blocks), torch.randn(32, 256, 128), []
    for _ in range(3):
        model.zero_grad()
        start = time.perf_counter()
        with md.offload(directory) if directory else contextlib.nullcontext():
            loss = (model(batch) - batch).square().mean()
        loss.backward()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]), b"".join(each.grad.numpy().tobytes() for each in model.parameters())
