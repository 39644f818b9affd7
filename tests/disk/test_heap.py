"""The values of a ring whose rows have no bound: space is used again, and never while an entry points to it."""

import os

import numpy as np
import pytest

import memmapdict as md
from memmapdict.disk import heap

FIELDS = {"data": "bytes", "n": "int64"}


def ring(path, capacity=None):
    return md.ReplayBuffer(path, capacity, FIELDS, backend="numpy")


def values_bytes(path):
    return os.path.getsize(path / "data@values.npy") - 4096


def assert_holds(buffer, model):
    assert list(buffer[:]["data"]) == [model[id] for id in buffer.row_ids]


@pytest.mark.parametrize("seed", range(3))
def test_writers_that_take_turns_never_overwrite_a_live_row(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(heap, "_LEAST_SPARE", 64)
    monkeypatch.setattr(heap, "_ENTRIES", 5)
    rng, model = np.random.default_rng(seed), {}
    writers = [ring(tmp_path / "ring", 12) for _ in range(3)]
    store = md.open(tmp_path / "ring", "r+", backend="numpy")
    for _ in range(400):
        writer, action = writers[rng.integers(3)], rng.random()
        rows = [rng.bytes(int(rng.choice([0, 5, 40, 300]) * rng.random())) for _ in range(rng.choice([1, 1, 1, 3, 20]))]
        if action < 0.7 or not model:
            model.update(zip(writer.extend({"data": rows, "n": np.arange(len(rows))}), rows, strict=True))
        elif action < 0.9:
            ids = rng.choice(writer.row_ids, len(rows))
            writer.update(ids, {"data": rows})
            model.update(zip(ids.tolist(), rows, strict=True))
        else:
            store.refresh()
            store[0] = {"data": rows[0]}
            model[writer.row_ids[0]] = rows[0]
        assert_holds(writer, model)
    assert values_bytes(tmp_path / "ring") < 12 * 300 * 2


def test_the_file_stays_near_the_size_of_the_live_rows(tmp_path):
    rng, buffer, sizes = np.random.default_rng(0), ring(tmp_path / "ring", 400), []
    for lap in range(100):
        mean = 1000 + 500 * np.sin(lap / 3)
        for _ in range(4):
            buffer.extend({"data": [bytes(size) for size in rng.integers(mean / 2, mean * 1.5, 100)], "n": [0] * 100})
        sizes.append(values_bytes(tmp_path / "ring"))
    assert sizes[-1] <= sizes[10] * 1.1 and sizes[-1] < (400 + 100) * 1500 * 1.25


def test_rows_that_are_updated_at_random_do_not_make_it_grow_for_ever(tmp_path):
    rng, buffer = np.random.default_rng(0), ring(tmp_path / "ring", 300)
    buffer.extend({"data": [bytes(1000)] * 300, "n": [0] * 300})
    for _ in range(300):
        buffer.update(rng.choice(300, 20), {"data": [bytes(size) for size in rng.integers(500, 1500, 20)]})
    assert values_bytes(tmp_path / "ring") < 300 * 1000 * 2


@pytest.mark.parametrize("cursor", [(0, 0), (-1, -1), (2**62 - 1, 20), (2**63 - 1, 2**63 - 1), (1, 10**9), (7, 100)])
def test_any_cursor_will_do_to_start_from(tmp_path, cursor):
    rng, model = np.random.default_rng(0), {}
    for _ in range(2):
        with ring(tmp_path / "ring", 10) as buffer:
            for _ in range(60):
                row = rng.bytes(2000)
                model[buffer.add({"data": row, "n": 0})] = row
                assert_holds(buffer, model)
        with open(tmp_path / "ring/data@values.npy", "r+b") as file:
            os.pwrite(file.fileno(), np.array(cursor, np.int64).tobytes(), 4096)


def test_a_ring_that_is_joined_with_itself_can_be_overwritten(tmp_path, monkeypatch):
    monkeypatch.setattr(heap, "_LEAST_SPARE", 1)
    ring(tmp_path / "ring", 2).extend({"data": [b"a", b"b"], "n": [0, 1]})
    twice = md.concat([tmp_path / "ring"] * 2, mode="r+", backend="numpy")
    for size in range(200, 150, -1):
        twice[np.array([0, 3])] = {"data": [b"x" * size, b"y" * size]}
        assert list(twice[np.array([2, 1])]["data"]) == [b"x" * size, b"y" * size]
