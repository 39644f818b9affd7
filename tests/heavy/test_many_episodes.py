"""Converting more episodes than a process can have open, and more data than it may hold."""

import shutil
import subprocess
import sys

import h5py
import numpy as np
import torch
from support.formats import WATCH_MEMORY

import memmapdict as md


def peak_of_converting(folder, source, episodes):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))"
    call = f"md.convert({source!r}, 'store', episodes={episodes!r}, backend='numpy')"
    code = f"import h5py, memmapdict as md\n{limit}\n{WATCH_MEMORY}\n{call}\nprint(peak())"
    return int(subprocess.run([sys.executable, "-c", code], cwd=folder, stdout=subprocess.PIPE, check=True).stdout)


def test_two_thousand_files_whose_arrays_lie_in_their_pickles(tmp_path):
    for number in range(2000):
        torch.save({"action": np.full((2, 10_000), number, np.float32)}, tmp_path / f"episode_{number}.pt")
    peak = peak_of_converting(tmp_path, "episode_", True)
    with md.open(tmp_path / "store", backend="numpy") as store:
        assert peak < 60e6 < store.nbytes / 2
        assert store["action"][:, -1].tolist() == store["episode"].tolist() == np.arange(2000).repeat(2).tolist()
    shutil.rmtree(tmp_path)


def test_groups_of_images(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number in range(3):
            frames = {"shape": (201, 480, 640, 3), "chunks": (1, 480, 640, 3), "fillvalue": number}
            file.create_dataset(f"demo_{number}/obs", dtype="u1", **frames)
            file[f"demo_{number}/action"] = np.ones(200)
    peak = peak_of_converting(tmp_path, "a.h5", "demo_")
    with md.open(tmp_path / "store", backend="numpy") as store:
        assert peak < 250e6 < store.nbytes / 4
        assert store["next_obs"][:, -1, -1, -1].tolist() == store["episode"].tolist()
    shutil.rmtree(tmp_path)
