"""A read-only leaf lies on a mapping of its own, which may have served another before."""

import errno
import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch

import memmapdict as md
from memmapdict import system
from memmapdict.system import private_map

DATA = np.arange(6 * 700).reshape(6, 700)  # rows share pages


@pytest.fixture
def store(tmp_path):
    md.save(tmp_path / "store", {"x": DATA}, sync=False).close()
    return md.open(tmp_path / "store")


def alias(view):
    """Memory that nothing guards."""
    return torch.from_dlpack(torch.utils.dlpack.to_dlpack(view["x"])).numpy()


def in_child(check):
    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join()
    return child.exitcode


def test_no_later_or_simultaneous_view_sees_a_stray_write(store):
    rng = np.random.default_rng(0)
    indices = [slice(None), slice(1, 3), slice(None, None, 2), 0, 1, 5]
    held = {}
    for mark in range(1, 300):
        index = indices[rng.integers(len(indices))]
        array = alias(store[index])
        assert np.array_equal(array, DATA[index])
        array[...] = -mark
        held[mark] = array[1:]
        del array
        assert all((held[own] == -own).all() for own in held)
        held = {own: held[own] for own in held if rng.random() < 0.5}
    assert np.array_equal(np.load(store.path / "x.npy"), DATA)


def test_a_mapping_that_was_written_to_follows_the_file_again(store):
    alias(store)[...] = -1
    md.open(store.path, "r+")["x"] = 7
    assert (alias(store) == 7).all()


@pytest.mark.parametrize("has_gil", [True, False])
def test_a_mapping_is_used_again_only_under_the_gil(store, monkeypatch, has_gil):
    monkeypatch.setattr(private_map, "has_gil", lambda: has_gil)
    first, second = (alias(store).ctypes.data for _ in range(2))
    assert (first == second) == has_gil


def test_a_copy_of_its_own_is_a_plain_one_where_no_private_mapping_fits(store, monkeypatch):
    view = md.open(store.path, backend="numpy")["x"][::2]
    monkeypatch.setattr(system, "map_file", mock.Mock(side_effect=OSError(errno.ENOMEM, "no room")))
    copy = private_map.own_copy(view)
    assert copy.flags.writeable and np.array_equal(copy, DATA[::2])


def test_threads_never_share_a_mapping(store):
    together = threading.Barrier(4)

    def work(mark):
        right = True
        for _ in range(100):
            array = alias(store)
            right &= np.array_equal(array, DATA)
            array[...] = mark
            together.wait(60)
            right &= (array == mark).all()
            del array
        return right

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(-4, 0)))


def test_a_stray_write_does_not_cross_a_fork(store):
    held = alias(store)
    alias(store)[...] = -1

    def child():
        assert np.array_equal(alias(store), DATA)
        held[...] = alias(store)[...] = -2
        assert np.array_equal(alias(store), DATA)

    assert in_child(child) == 0
    assert np.array_equal(held, DATA)
    assert np.array_equal(alias(store), DATA)


@pytest.mark.parametrize("mappings", ["idle", "held", "used up"])
@pytest.mark.parametrize("damage", ["cut", "replaced", "removed"])
def test_a_damaged_file_gives_an_error_or_the_values_it_had(store, tmp_path, monkeypatch, mappings, damage):
    def child():
        held = [alias(store) for _ in range(3)]
        for number in range(3):
            held[number][...] = -1
        if mappings == "idle":
            held.clear()
        if mappings == "used up":
            monkeypatch.setattr(system, "most_mappings", lambda: 1)
        if damage == "cut":
            os.truncate(store.path / "x.npy", 4096)
            with pytest.raises(md.FormatError, match="was cut"):
                alias(store)
            return
        np.save(tmp_path / "other.npy", DATA[:1] + 1)
        os.replace(tmp_path / "other.npy", store.path / "x.npy")
        if damage == "removed":
            os.remove(store.path / "x.npy")
        assert np.array_equal(alias(store), DATA)

    assert in_child(child) == 0
