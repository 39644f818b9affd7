"""The two kernels that add rows leave the same files."""

import numpy as np
import pytest
from support import replay as made
from support.disk import without_syncs

import memmapdict as md
from memmapdict import kernels
from memmapdict.disk.store import Store
from memmapdict.kernels import _native, appender


def play(path, kind, seed):
    """What the leaves, the priorities and the counters hold after each of some random writes."""
    rng = np.random.default_rng(seed)
    if kind == "store":
        target = md.create(path, made.DENSE, backend="numpy")
    else:
        target = made.replay(path, int(rng.choice([1, 5, 40])), made.DENSE, kind == "prioritized")
    for _ in range(60):
        numbers = rng.integers(1000, size=rng.choice([0, 1, 1, 3, 20, 50]))
        given = {"priority": rng.uniform(1, 9, len(numbers))} if kind == "prioritized" and rng.random() < 0.5 else {}
        target.extend(made.rows(numbers), **given)
        if kind == "prioritized" and target.row_ids.stop:
            target.update_priority(rng.integers(target.row_ids.stop, size=3), rng.uniform(1, 20, 3))
        if rng.random() < 0.05:
            target.flush() if kind == "store" else target.clear()
        files = {str(file.relative_to(path)): file.read_bytes()[4096:] for file in path.rglob("*.npy")}
        yield {**files, "ids": range(len(target)) if kind == "store" else target.row_ids}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["store", "ring", "prioritized"])
def test_both_kernels_leave_the_same_bytes(tmp_path, monkeypatch, kind, seed):
    histories, at_once, real = [], [], Store.append_at_once
    monkeypatch.setattr(Store, "append_at_once", lambda *given: at_once.append(real(*given)) or at_once[-1])
    for kernel in (_native.Appender, appender.Appender):
        monkeypatch.setattr(kernels, "Appender", kernel)
        with without_syncs():
            histories.append(list(play(tmp_path / kernel.__module__, kind, seed)))
    assert len(at_once) >= 10, "the native kernel must have taken the lock itself"
    for ours, theirs in zip(*histories, strict=True):
        assert [name for name in ours if ours[name] != theirs[name]] == []
