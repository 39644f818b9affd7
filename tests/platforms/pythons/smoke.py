"""A program that uses each part of the installed package that depends on the interpreter. It needs no torch.

It runs the checks that its arguments name, or all of them. Workers start as they do by default on that Python.
"""

import contextlib
import gc
import io
import multiprocessing
import os
import pickle
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.testing import assert_array_equal

import memmapdict as md

ROWS = np.arange(512 * 1024, dtype=np.float32).reshape(512, 1024)


def saved():
    md.save("rows", {"x": ROWS, "text": {"name": [f"row {row}" for row in range(len(ROWS))]}}, backend="numpy").close()
    return md.open("rows", backend="numpy")


def stores():
    assert md.native
    with saved() as store, md.concat(["rows", "rows"], backend="numpy") as twice:
        batch = twice[np.array([515, 7])]
        assert_array_equal(batch["x"], ROWS[[3, 7]])
        assert list(batch["text"]["name"]) == ["row 3", "row 7"]
        for protocol in range(2, pickle.HIGHEST_PROTOCOL + 1):
            assert_array_equal(pickle.loads(pickle.dumps(store[5:9], protocol)).read()["x"], ROWS[5:9])
    with md.create("log", {"step": "int64"}, backend="numpy") as log:
        for step in range(100):
            log.append({"step": step})
    assert np.load("log/step.npy").tolist() == list(range(100))
    md.verify("log")


def pooled_memory():
    """The pool tells idle memory by its count of references, and each Python counts in its own way."""
    with saved() as store:
        held = [store[np.arange(start, start + 64)]["x"][1:] for start in range(8)]
        for start, view in enumerate(held):
            assert_array_equal(view, ROWS[start + 1 : start + 64])
        addresses = {view.ctypes.data for view in held}
        del held, view
        again = [store[np.arange(64)]["x"][1:] for _ in range(8)]
        assert {view.ctypes.data for view in again} == addresses


def threads():
    md.set_threads(2)
    log = md.create("log", {"thread": "int64", "x": "float32[1024]"}, backend="numpy")

    def work(thread):
        random, held = np.random.default_rng(thread), []
        for step in range(50):
            rows = random.integers(len(ROWS), size=256)
            held = [*held[-2:], (store[rows]["x"], rows)]
            assert np.array_equal(held[0][0], ROWS[held[0][1]])
            log.append({"thread": thread, "x": ROWS[step]})

    with saved() as store, log, ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
        rows = log.read()
        for thread in range(4):
            assert_array_equal(rows["x"][rows["thread"] == thread], ROWS[:50])


def doubled(batch):
    return {"x": 2 * batch["x"], "process": os.getpid()}


def loader():
    with saved() as store:
        batches = list(md.Loader(store, 64, transform=doubled, workers=2))
    assert_array_equal(np.concatenate([batch["x"] for batch in batches]), 2 * ROWS)
    assert os.getpid() not in {batch["process"] for batch in batches}


@dataclass
class Sample:
    tokens: np.ndarray
    process: int


class Samples:
    def __len__(self):
        return 300

    def __getitem__(self, index):
        return Sample(np.arange(index % 7), os.getpid())


def build():
    with md.build("built", Samples(), workers=2, backend="numpy", progress=False) as store:
        rows = store.read()
    assert [row.tolist() for row in rows["tokens"]] == [list(range(index % 7)) for index in range(300)]
    assert set(rows["process"].tolist()) - {os.getpid()}


def act(buffer, first):
    with buffer:
        for number in range(first, first + 100):
            buffer.add({"number": number, "obs": ROWS[number, :4]})


def buffers():
    with md.ReplayBuffer("ring", 256, {"number": "int64", "obs": "float32[4]"}, True, backend="numpy") as ring:
        actors = [multiprocessing.Process(target=act, args=(ring, first)) for first in (0, 100)]
        for actor in actors:
            actor.start()
        for actor in actors:
            actor.join()
        assert sorted(ring[:]["number"]) == list(range(200))
        batch = ring.sample(64)
        assert_array_equal(batch["obs"], ROWS[batch["number"], :4])
    with md.EpisodeBuffer("episodes", 64, backend="numpy") as episodes:
        for time in range(100):
            step = {"obs": time, "next_obs": time + 1, "action": 0, "reward": 1.0}
            episodes.add({**step, "terminated": time % 10 == 9, "truncated": False})
        batch = episodes.sample(64, n_step=3, gamma=1.0)
        assert_array_equal(batch["reward"], np.minimum(3, 10 - batch["obs"] % 10))
        assert_array_equal(batch["next_obs"], batch["obs"] + batch["reward"])


def codecs():
    images = np.random.default_rng(0).integers(4, size=(40, 32, 32, 3), dtype=np.uint8)
    for codec in ("zstd", "png"):
        with md.save(codec, {"image": images}, codec=codec, backend="numpy") as store:
            assert_array_equal(store[np.arange(40)[::-1]]["image"], images[::-1])
            assert store.schema["image"].codec


def tar_shards():
    with tarfile.open("shard.tar.gz", "w:gz") as archive:
        for number in range(3):
            member = tarfile.TarInfo(f"{number}.cls")
            member.size = 1
            archive.addfile(member, io.BytesIO(b"%d" % number))
    with md.convert("shard.tar.gz", "converted", backend="numpy") as store:
        assert store.read()["cls"].tolist() == [0, 1, 2]


CHECKS = {one.__name__: one for one in (stores, pooled_memory, threads, loader, build, buffers, codecs, tar_shards)}

if __name__ == "__main__":
    for name in sys.argv[1:] or CHECKS:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            CHECKS[name]()
            gc.collect()  # Windows removes no file that is still mapped
        print(name, "passed")
