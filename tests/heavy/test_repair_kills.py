"""A repair is killed before each of its steps."""

import itertools
import os
import shutil

import numpy as np
from support.disk import load, patch_file, plain, stopped_at

import memmapdict as md


def test_a_killed_repair_loses_nothing(tmp_path):
    model, path = tmp_path / "model", tmp_path / "store"
    md.save(model, {"x": np.arange(4), "text": ["a", "b", "c", "d"], "gone": ["e"] * 4}, backend="numpy").close()
    os.truncate(model / "x.npy", 4096 + 8 * 3)
    os.unlink(model / "gone@entries.npy")
    patch_file(model / "text@values.npy", 4096, b"\xff")
    for step in itertools.count():
        shutil.copytree(model, path)
        stopped = stopped_at(step, lambda: md.repair(path))
        md.repair(path)
        assert plain(load(path).read()) == plain({"x": np.arange(3), "text": ["?", "b", "c"]}), step
        folder = path / "repair@1"
        assert np.load(folder / "dropped/text@values.npy").tobytes() == b"d", step
        assert np.load(folder / "changed/text@values.npy").tobytes() == b"\xff", step
        assert np.load(folder / "files/gone@values.npy").tobytes() == b"eeee"
        shutil.rmtree(path)
        if not stopped:
            break
    assert step > 20
