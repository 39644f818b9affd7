import io
import math
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.formats import assert_holds

import memmapdict as md
from memmapdict import system
from memmapdict.formats import entry_copier
from memmapdict.formats.entries import held

X = np.arange(210, dtype=np.float32).reshape(5, 6, 7)


@settings(derandomize=True, deadline=None, max_examples=80, suppress_health_check=list(HealthCheck), database=None)
@given(st.data(), st.lists(st.integers(1, 9), max_size=4))
def test_any_order_and_chunks_are_copied_exactly(small_blocks, data, shape):
    order = data.draw(st.permutations(range(len(shape))))
    array = np.arange(math.prod(shape), dtype=">i2").reshape(shape).transpose(order)
    unit = tuple(data.draw(st.integers(1, 4)) for _ in shape)
    entry = type(held(array))(array.shape, "int16", held(array).read, held(array).order, unit)
    copier = entry_copier.EntryCopier("source", ".")
    assert b"".join(map(bytes, copier.stream(entry))) == array.astype("<i2").tobytes()
    with system.File("out", os.O_RDWR | os.O_CREAT | os.O_TRUNC) as file:
        copier.write(entry, file, 0)
    assert np.array_equal(np.fromfile("out", "<i2").reshape(array.shape), array)


@pytest.mark.parametrize("shape", [(1_000_000, 1000), (1000, 1_000_000), (60000, 224, 224, 3), (4, 10**9)])
def test_a_transposition_reads_and_writes_long_runs(shape):
    tile = entry_copier.tile_for(shape, tuple(range(len(shape)))[::-1], (), 1 << 23)
    assert math.prod(tile) <= 1 << 23
    for sizes in (list(zip(tile, shape, strict=True)), list(zip(tile, shape, strict=True))[::-1]):
        cut = next(dim for dim, (part, size) in enumerate(sizes) if part < size)
        assert math.prod(part for part, _ in sizes[: cut + 1]) >= 1024


def test_keys_and_paths():
    md.save("a", {"a": {"b": X, "c": X + 1}, "a/b": X + 2, "x": {"y/z": X}, "x/y": {"z": X}}, attrs={"k": 1})
    assert_holds(md.convert("a", "1", keys=["a"]), {"a": {"b": X, "c": X + 1}})
    assert_holds(md.convert("a", "2", keys=["a/c", "a/b"]), {"a": {"c": X + 1}, "a/b": X + 2})
    assert_holds(md.convert("a", "3", keys=[("a", "b")]), {"a": {"b": X}})
    assert md.open("3").attrs == {"k": 1}
    for keys, error, text in (
        (["x/y/z"], KeyError, "may mean"),
        (["a/cc"], KeyError, "mean"),
        ([], ValueError, "empty"),
    ):
        with pytest.raises(error, match=text):
            md.convert("a", "4", keys=keys)


def test_axes():
    np.savez("a.npz", x=X, y=X[0].T)
    assert md.convert("a.npz", "0").batch_size == ()
    assert_holds(md.convert("a.npz", "1", axis={"x": 2}), {"x": np.moveaxis(X, 2, 0), "y": X[0].T})
    assert md.convert("a.npz", "2", axis=1).batch_size == (6,)
    for axis, error, text in (
        (2, md.SchemaError, "no axis 2"),
        (0, md.SchemaError, "disagree"),
        ("1", TypeError, "int"),
    ):
        with pytest.raises(error, match=text):
            md.convert("a.npz", "3", axis=axis)
    with pytest.raises(KeyError, match="'z'"):
        md.convert("a.npz", "3", axis={"z": 0})


@pytest.mark.parametrize("index", [slice(None), slice(None, None, -2), slice(0, 0)])
def test_a_store_or_a_view_keeps_its_schema(index, small_blocks):
    fields = {"x": {"dtype": "float32", "shape": [6, 7], "dims": ["H", "W"]}, "y": "int8", "text": "str"}
    store = md.create("a", md.Schema(fields, 5, {"k": [1]}), backend="numpy")
    store[:] = {"x": X, "y": np.arange(5), "text": list("abcde")}
    copy = md.convert(store[index], "b", backend="numpy")
    assert copy.schema == store[index].schema
    assert_holds(copy, store[index].read())
    assert_holds(md.convert(store[index], "c", keys="x", axis=2), {"x": np.moveaxis(X[index], 2, 0)})


def test_the_result_is_an_ordinary_store_and_replaces_only_a_store():
    np.save("a.npy", X)
    md.convert("a.npy", "a").append({"data": X[0]})
    md.verify("a")
    with pytest.raises(FileExistsError):
        md.convert("a.npy", "a")
    with pytest.raises(FileExistsError):
        md.convert("a.npy", "a.npy", overwrite=True)
    assert len(md.convert("a", "a", axis=2, overwrite=True)) == 7


@pytest.mark.parametrize("call", ['md.convert("a.npy", "out")', 'md.export("a.npy", "out")'])
def test_a_killed_copy_leaves_nothing_and_the_next_clears_up(call):
    np.save("a.npy", X)
    code = "import os, memmapdict as md, memmapdict.api.output as c, memmapdict.api.export as e\n"
    kill = "c.check_unchanged = e.check_unchanged = lambda _: os.kill(os.getpid(), 9)\n"
    assert subprocess.run([sys.executable, "-c", code + kill + call]).returncode == -signal.SIGKILL
    assert not os.path.exists("out")
    eval(call)
    assert sorted(os.listdir()) == ["a.npy", "out"]
    assert_holds(md.open("out"), {"data": X})


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_progress_shows_only_on_a_terminal(monkeypatch, capsys):
    np.save("a.npy", X)
    md.convert("a.npy", "a")
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(sys, "stderr", Terminal())
    md.convert("a.npy", "b")
    assert "840/840" in sys.stderr.getvalue()


def test_a_source_that_changes_meanwhile_is_an_error(monkeypatch):
    class Meddling(Terminal):
        def flush(self):
            os.utime("a.npy", (0, 0))

    np.save("a.npy", X)
    monkeypatch.setattr(sys, "stderr", Meddling())
    with pytest.raises(md.FormatError, match="was changed"):
        md.convert("a.npy", "a")
    assert os.listdir() == ["a.npy"]


def test_common_mistakes_are_told_what_to_do():
    np.save("a.npy", X)
    with pytest.raises(ValueError, match=r"use md\.export"):
        md.convert("a.npy", "b.safetensors")
    with pytest.raises(TypeError, match=r"md\.save"):
        md.convert([X, X], "b")
    with pytest.raises(ValueError, match="gives each leaf a key"):
        md.open("a.npy", schema="float32[6, 7]")
    assert os.listdir() == ["a.npy"]
    for data, advice in {b"version https://git-lfs": "git lfs pull", pickle.dumps([1, 2], 4): "is a pickle"}.items():
        Path("c.pt").write_bytes(data)
        with pytest.raises(md.FormatError, match=advice):
            md.open("c.pt")
