"""Reading rows by id."""

import numpy as np
import pytest
import torch
from support.replay import DENSE, STEPS, VARIED, check_counted, counted, episodes, numbers_in, replay, rows

import memmapdict as md


@pytest.mark.parametrize("schema", [DENSE, VARIED])
def test_rows_come_by_id_in_a_ring_that_has_wrapped(path, schema):
    rb = replay(path, 8, schema)
    rb.extend(rows(range(100, 120), schema is VARIED))
    assert numbers_in(rb.read([19, 12, 15, 15])) == [119, 112, 115, 115]
    assert numbers_in(rb.read(rb.row_ids)) == list(range(112, 120))
    assert numbers_in(rb.read([])) == []
    assert rb.read(13)["n"] == 113
    assert rb.read(13).keys() == schema.keys()


@pytest.mark.parametrize("backend", ["numpy", "torch"])
@pytest.mark.parametrize("shape", [(), (4,), (2, 2), (0, 3)])
def test_steps_come_in_the_shape_of_their_ids(path, backend, shape):
    eb = md.EpisodeBuffer(path, 8, STEPS, backend=backend)
    eb.extend(counted([1, 2, 3, 4, 5, 11, 12, 13, 14, 15]))
    ids = np.array([4, 9, 2, 7])[: np.prod(shape, dtype=int)].reshape(shape)
    numbers = ids + 1 + 5 * (ids > 4)
    batch = eb.read(torch.from_numpy(ids))
    assert np.array_equal(batch["next_obs"]["n"], numbers + 1)
    assert batch["obs"]["wide"].shape == (*shape, 64)
    out = eb.read(np.full(shape, 3))
    assert eb.read(ids, out=out) is out
    for key in ("action", "terminated", "reward"):
        assert np.array_equal(out[key], counted(numbers)[key])
    assert np.array_equal(out["next_obs"]["n"], numbers + 1)


def test_the_ids_of_a_sample_give_its_steps_again(path):
    eb = episodes(path, 8, STEPS)
    eb.extend(counted([1, 2, 3, 4, 5, 11, 12]))
    windows = eb.sample_windows(6, 2)
    check_counted(again := eb.read(windows["row_id"]))
    assert np.array_equal(again["action"], windows["action"])


def test_padding_and_a_device(path):
    rb = md.ReplayBuffer(path, 8, VARIED)
    rb.extend(rows(range(4), True))
    assert rb.read([[1, 3]], pad=-1)["boxes"][0, :, :, 0].tolist() == [[2, -1, -1], [4, 4, 4]]
    assert rb.read([1], pad=0, device="meta")["n"].is_meta
    with pytest.raises(KeyError, match="give an earlier read"):
        rb.read([1], out={"n": torch.zeros(1, dtype=torch.int64)}, pad=0)


@pytest.mark.parametrize(
    ("ids", "error", "words"),
    [
        ([6, 1, 7], IndexError, r"id 1 was evicted. The live ids are range\(2, 10\)"),
        ([6, 10], IndexError, "never had a row with the id 10"),
        (-1, IndexError, "never had a row with the id -1"),
        ([2.0], TypeError, "must be integers"),
        ([True], TypeError, "must be integers"),
    ],
)
def test_an_id_that_is_not_live_is_named(path, ids, error, words):
    rb = replay(path, 8, DENSE)
    rb.extend(rows(range(10)))
    with pytest.raises(error, match=words):
        rb.read(ids)
