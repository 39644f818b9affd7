"""The two kernels that link steps leave the same files."""

import itertools
import warnings

import numpy as np
import pytest
from support.disk import without_syncs

import memmapdict as md
from memmapdict import kernels
from memmapdict.kernels import _native, appender, steps

OBS = {"a": "int16[3]", "none": "int8[0]", "b": "uint8"}
FLAGS = [("bool", "bool"), ("float32[1]", "int16"), ("bfloat16", "float64")]


def observations(numbers, text):
    dense = {"a": np.outer(numbers // 2, [1, 2, 3]), "none": np.zeros((len(numbers), 0), np.int8), "b": numbers % 2}
    return {**dense, "say": ["x" * (n % 5) for n in numbers]} if text else dense


def play(path, seed):
    """Two writers that share out the envs, and jump, end episodes, restart and clear at random."""
    rng = np.random.default_rng(seed)
    capacity, envs, text = int(rng.choice([1, 5, 40, 300])), int(rng.choice([2, 7])), seed % 4 == 3
    obs = {**OBS, "say": {"dtype": "str", "max_shape": [4]}} if text else OBS
    terminated, truncated = FLAGS[seed % 3]
    schema = {"obs": obs, "reward": "float32", "terminated": terminated, "truncated": truncated}
    writers = [md.EpisodeBuffer(path, capacity, schema, envs, backend="numpy") for _ in range(2)]
    last, fresh = np.zeros(envs, int), itertools.count(1)
    for _ in range(60):
        who, count = rng.integers(2), rng.choice([1, 1, 3, 20])
        chosen, pairs = rng.choice(np.arange(who, envs, 2), count), []
        for env in chosen:
            pairs.append((last[env] + (rng.random() < 0.1), next(fresh)))
            last[env] = pairs[-1][1]
        seen, following = (observations(numbers, text) for numbers in np.transpose(pairs))
        ends = rng.random((2, count)) < 0.1
        zero = False if terminated == "bool" else -0.0
        flags = {"terminated": np.where(ends[0], True, zero), "truncated": ends[1] if rng.random() < 0.5 else False}
        if terminated.endswith("[1]"):
            flags["terminated"] = flags["terminated"][:, None]
        writers[who].extend({"obs": seen, "next_obs": following, "reward": 1.0, **flags}, chosen)
        if rng.random() < 0.05:
            writers[who].close()
            writers[who] = md.EpisodeBuffer(path, backend="numpy")
        elif rng.random() < 0.03:
            writers[who].clear()
        yield {str(file.relative_to(path)): file.read_bytes()[4096:] for file in path.rglob("*.npy")}


@pytest.mark.parametrize("seed", range(12))
def test_both_kernels_leave_the_same_bytes(tmp_path, monkeypatch, seed):
    histories = []
    for kind in (_native.StepLinker, steps.StepLinker):
        monkeypatch.setattr(kernels, "StepLinker", kind)
        monkeypatch.setattr(kernels, "Appender", _native.Appender if kind is _native.StepLinker else appender.Appender)
        with without_syncs(), warnings.catch_warnings(action="error"):
            histories.append(list(play(tmp_path / kind.__module__, seed)))
    for ours, theirs in zip(*histories, strict=True):
        assert [name for name in ours if ours[name] != theirs[name]] == []


def arguments():
    words = [np.zeros(shape, np.int64) for shape in ((4, 5), (2, 3), (2, 4), 3, 3, 3)]
    flags, leaves = ((0, b"\xff"), (1, b"\xff")), ((2, 3, 8, np.zeros(3)),)
    return [*words, np.zeros((2, 8), np.uint8), np.zeros(4, bool), b"\1", flags, leaves]


@pytest.mark.parametrize("short", range(8))
def test_the_native_kernel_refuses_arrays_that_do_not_fit(short):
    given = arguments()
    _native.StepLinker(*given)
    given[short] = given[short][:-1]
    with pytest.raises(ValueError, match="do not fit"):
        _native.StepLinker(*given)


def test_the_native_kernel_refuses_columns_that_do_not_fit():
    linker, flags = _native.StepLinker(*arguments()), [np.zeros(3, bool)] * 2
    with pytest.raises(ValueError, match="do not fit"):
        linker.plan([*flags, np.zeros(3), np.zeros(2)], np.zeros(3, np.int64), False, 0, 0)
    with pytest.raises(IndexError):
        linker.plan(flags, np.zeros(3, np.int64), False, 0, 0)
