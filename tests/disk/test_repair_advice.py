"""What the errors of a repair advise, and those that advise a repair, works and destroys nothing."""

import os
import shutil

import numpy as np
import pytest
from support.disk import flip, load, patch_file, without_syncs

import memmapdict as md

X, Y = np.arange(4), np.arange(4.0)


def store(path):
    return md.save(path, {"x": X, "y": Y}, backend="numpy")


def ring(path):
    with md.ReplayBuffer(path, 4, backend="numpy") as buffer:
        buffer.extend({"x": X, "y": Y})


def sealed(path):
    store(path).seal()


def repaired(path):
    md.repair(path)
    return load(path)["x"]


def moved_out(name):
    def follow(path):
        shutil.move(path / name, path.parent)
        return repaired(path)

    return follow


#: A store, what happens to it, the call that fails, its advice, and what follows that and so finds `x`.
ADVICE = [
    (sealed, lambda p: os.unlink(p / "@checksums"), md.verify, "md.repair unseals it", repaired),
    (sealed, lambda p: flip(p / "@checksums", 20), md.verify, "md.repair unseals it", repaired),
    (sealed, lambda p: flip(p / "y.npy", 4096), md.repair, "move @checksums out", moved_out("@checksums")),
    (
        sealed,
        lambda p: patch_file(p / "schema.yaml", os.path.getsize(p / "schema.yaml"), b"#\n"),
        md.repair,
        "move @checksums out",
        moved_out("@checksums"),
    ),
    (store, lambda p: np.save(p / "y.npy", X), md.repair, "move this one out of the store", moved_out("y.npy")),
    (store, lambda p: os.unlink(p / "state"), load, "md.repair rebuilds it", repaired),
    (ring, lambda p: os.unlink(p / "state"), md.repair, "np.load still reads", lambda p: np.load(p / "x.npy")),
    (
        ring,
        lambda p: os.truncate(p / "x.npy", 4096 + 8 * 3),
        md.repair,
        r"np.fromfile\(file, dtype, offset=4096\) reads",
        lambda p: [*np.fromfile(p / "x.npy", "int64", offset=4096), 3],
    ),
]


@pytest.mark.parametrize(("make", "harm", "call", "advice", "follow"), ADVICE, ids=[row[3] for row in ADVICE])
def test_advice_works(tmp_path, make, harm, call, advice, follow):
    path = tmp_path / "store"
    with without_syncs():
        make(path)
        harm(path)
        with pytest.raises(md.FormatError, match=advice):
            call(path)
        assert np.array_equal(follow(path), X)


def test_a_build_that_has_not_finished_is_run_again(tmp_path):
    class Samples(list):
        failing = True

        def __getitem__(self, index):
            if self.failing and index == 299:
                raise KeyboardInterrupt
            return super().__getitem__(index)

    path, samples = tmp_path / "store", Samples({"x": n} for n in range(300))
    with pytest.raises(KeyboardInterrupt):
        md.build(path, samples, backend="numpy")
    with pytest.raises(md.FormatError, match="Run it again to resume"):
        md.repair(path)
    samples.failing = False
    assert md.build(path, samples, backend="numpy")["x"].tolist() == list(range(300))
