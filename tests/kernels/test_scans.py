"""`io="pread"`, and passes that leave nothing in the page cache."""

import ctypes
import mmap
import os
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import memmapdict as md


def rows(start, stop):
    numbers = np.arange(start, stop)
    return {
        "x": numbers[:, None, None] * np.ones((2, 3), "f4"),
        "none": np.zeros((len(numbers), 0)),
        "group": {"text": [f"é{number}" * (number % 3) for number in numbers]},
    }


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pread")
    for number, (start, stop) in enumerate([(0, 7), (7, 8), (8, 30)]):
        md.save(folder / f"shard_{number}", rows(start, stop), backend="numpy", sync=False)
    return md.concat(folder, backend="numpy", io="pread")


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.integers(-30, 29)))
def test_pread_gives_the_rows(shards, index):
    every, batch = rows(0, 30), shards[index]
    np.testing.assert_array_equal(batch["x"], every["x"][index])
    assert batch["none"].shape == (len(index), 0)
    assert batch["group"]["text"] == [every["group"]["text"][row] for row in index]


@pytest.mark.parametrize("through", [lambda store: store, lambda store: pickle.loads(pickle.dumps(store))])
def test_with_pread_a_file_cut_short_is_an_error_and_no_crash(tmp_path, through):
    md.save(tmp_path / "store", {"x": np.arange(100_000)}, backend="numpy")
    store = through(md.open(tmp_path / "store", backend="numpy", io="pread"))
    assert store[[99_999, 1]]["x"].tolist() == [99_999, 1]
    os.truncate(tmp_path / "store" / "x.npy", 8192)
    with pytest.raises(md.FormatError, match=r"x\.npy was cut short"):
        store[[99_999, 1]]


def test_pread_sees_writes_appends_and_flattened_rows(tmp_path):
    md.save(tmp_path / "store", rows(0, 4), backend="numpy")
    store = md.open(tmp_path / "store", "r+", backend="numpy", io="pread")
    assert store[[1]]["group"]["text"] == ["é1"]
    store[[1]] = rows(50, 51)
    store.extend(rows(4, 6))
    assert store[[1, 5]]["group"]["text"] == ["é50é50", "é5é5"]
    assert store.select("x").flatten(0, 1)[[3, 10]]["x"].tolist() == [[50] * 3, [5] * 3]


def test_an_unknown_io_is_refused(tmp_path):
    md.save(tmp_path / "store", rows(0, 4), backend="numpy")
    with pytest.raises(ValueError, match="mmap"):
        md.open(tmp_path / "store", io="direct")


def cached_share(path):
    array = np.memmap(path, np.uint8, "r")
    pages = (ctypes.c_ubyte * -(-array.size // mmap.PAGESIZE))()
    assert ctypes.CDLL(None).mincore(ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.size), pages) == 0
    return np.mean(np.frombuffer(pages, np.uint8) & 1)


@pytest.mark.parametrize("evict", [False, True])
def test_a_pass_can_drop_its_pages(tmp_path, evict):
    data = {"x": np.arange(4 << 20).reshape(32, -1), "varied": [np.ones((1 << 17) + row) for row in range(32)]}
    store = md.save(tmp_path / "store", data, backend="numpy")
    assert sum(int(block.read()["x"].sum()) for block in store.blocks(5, evict=evict)) == data["x"].sum()
    for name in ("x.npy", "varied@values.npy"):
        share = cached_share(tmp_path / "store" / name)
        assert share < 0.2 if evict else share > 0.9
