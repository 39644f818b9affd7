"""Every call that takes a device, on rows that say which they are."""

import itertools

import torch

import memmapdict as md

ROWS, BATCH = 64, 8


def rows(width):
    return torch.arange(ROWS, dtype=torch.float32)[:, None].repeat(1, width)


def store(path, width=4):
    return md.save(path, {"x": rows(width)}, sync=False)


def replay(path, width=4, **options):
    buffer = md.ReplayBuffer(path, ROWS, seed=0, **options)
    buffer.extend({"x": rows(width)})
    return buffer


def episodes(path, width=4):
    buffer, x = md.EpisodeBuffer(path, ROWS, seed=0), rows(width)
    outcome = {"reward": 0.0, "terminated": False, "truncated": False}
    buffer.extend({"x": x, "obs": x[:, 0], "next_obs": x[:, 0] + 1, **outcome})
    return buffer


def loader(path, width, device, own_buffers=0, **options):
    data = store(path, width)
    buffers = [data.read(slice(BATCH)).share_memory_() for _ in range(own_buffers)] or None
    return md.Loader(data, BATCH, True, 0, device=device, buffers=buffers, **options)


def unchanged(batch):
    return batch


#: Each gives an iterable of batches that another thread makes, from a path, the width of a row, and a device.
AHEAD = {
    "ReplayBuffer.batches": lambda path, width, device: replay(path, width).batches(BATCH, device=device),
    "EpisodeBuffer.batches": lambda path, width, device: episodes(path, width).batches(BATCH, device=device),
    "Loader": loader,
    "Loader, transform": lambda *given: loader(*given, transform=unchanged),
    "Loader, workers": lambda *given: loader(*given, workers=1),
    "Loader, buffers": lambda *given: loader(*given, own_buffers=2),
}
#: Likewise, made in the caller's thread.
AT_ONCE = {
    "to": lambda path, width, device: [store(path, width).to(device)],
    "ReplayBuffer.sample": lambda path, width, device: [replay(path, width).sample(BATCH, device=device)],
    "EpisodeBuffer.sample": lambda path, width, device: [episodes(path, width).sample(BATCH, device=device)],
    "batches, no prefetch": lambda path, width, device: replay(path, width).batches(BATCH, prefetch=0, device=device),
    "Loader, no prefetch": lambda *given: loader(*given, prefetch=0),
}
ROUTES = AHEAD | AT_ONCE


def first(batches, count=ROWS // BATCH):
    return itertools.islice(batches, count)
