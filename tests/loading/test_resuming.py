"""Ranks that are found late, the calls that Lightning makes, and resuming on another number of ranks."""

import contextlib
import itertools
import json
import pickle
import warnings

import numpy as np
import pytest
import torch
from support.loading import flat, noisy
from torch.testing._internal.distributed.fake_pg import FakeStore

import memmapdict as md
from memmapdict.loading.order import Progress, RankShare, Shuffle, order_of

LENGTH = 211


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    data = {"id": np.arange(LENGTH), "tokens": [np.ones(1 + row * 7 % 30, np.uint8) for row in range(LENGTH)]}
    return md.save(tmp_path_factory.mktemp("resuming") / "s", data, sync=False, backend="numpy")


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


@contextlib.contextmanager
def group(rank, world_size):
    torch.distributed.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


def run(store, ranks, state, steps=None, **options):
    """Each rank's batches of so many steps, and the state that all of them then give."""
    loaders = [md.Loader(store, rank=rank, world_size=ranks, **options) for rank in range(ranks)]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(state))
    shares = [list(itertools.islice(loader, steps)) for loader in loaders]
    (state,) = {json.dumps(loader.state_dict()) for loader in loaders}
    assert len({*map(len, shares)}) == 1
    return shares, state


@pytest.mark.parametrize("options", [{}, {"bucket": "tokens"}])
@pytest.mark.parametrize("seed", [None, 5])
def test_a_loader_that_is_older_than_the_group_finds_its_rank_and_seed(store, seed, options):
    loader, alone = md.Loader(store, 10, True, seed, **options), md.Loader(store, 10, world_size=1)
    copy, loop = pickle.loads(pickle.dumps(loader)), iter(loader)
    assert len(loader) == 22
    expected = ids(md.Loader(store, 10, True, seed or 0, rank=1, world_size=2, **options))
    with group(1, 2):
        assert (len(copy), len(alone)) == (11, 22)
        assert ids(loop) == ids(copy) == expected


def test_a_loop_gets_its_epoch_at_its_first_batch(store):
    loader, whole = md.Loader(store, 50, True, 1), md.Loader(store, 50, True, 1)
    epochs = [ids(whole) for _ in range(3)]
    iter(loader)
    assert ids(loader) == epochs[0]
    loop = iter(loader)
    loader.sampler.set_epoch(2)
    assert ids(loop) == epochs[2]


@pytest.mark.parametrize("everything", [None, 7])
def test_under_lightning_a_new_run_finds_the_default_seed(store, monkeypatch, everything):
    def order(**options):
        loader = md.Loader(store, 50, True, **options)
        loader.sampler.set_epoch(0)
        return ids(loader)

    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    if everything:
        monkeypatch.setenv("PL_GLOBAL_SEED", str(everything))
    assert order() == ids(md.Loader(store, 50, True, everything or 0)) != order(seed=3)
    assert order(rank=1, world_size=2) == ids(md.Loader(store, 50, True, 0, rank=1, world_size=2))


WAYS = {
    "in order": {"shuffle": False},
    "shuffled": {},
    "block": {"block": 2},
    "bucket": {"bucket": "tokens"},
    "sorted": {"bucket": "tokens", "shuffle": False},
    "max_tokens": {"bucket": "tokens", "max_tokens": 90, "batch_size": None},
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "turns", [[(1, 9), (3, None)], [(4, 3), (1, None)], [(2, 4), (5, 1), (5, 1), (4, 0), (2, None)]]
)
def test_each_row_comes_once_however_the_number_of_ranks_changes(store, way, turns):
    options, state, rows = {"batch_size": 6, "shuffle": True, "seed": 4, **WAYS[way]}, None, []
    for ranks, steps in turns:
        shares, state = run(store, ranks, state, steps, **options)
        rows += flat(ids(flat(shares)))
    assert sorted(rows) == list(range(LENGTH))
    fresh = md.Loader(store, rank=0, world_size=ranks, **options)
    fresh.set_epoch(1)
    assert json.loads(state) == fresh.state_dict()


@pytest.mark.parametrize("way", ["block", "max_tokens"])
def test_after_a_change_of_ranks_resuming_is_exact_again(store, way):
    options = {"batch_size": 6, "shuffle": True, "seed": 4, "transform": noisy, "prefetch": 0, **WAYS[way]}
    before, state = run(store, 2, None, 4, **options)
    whole = run(store, 3, state, **options)[0]
    first, state = run(store, 3, state, 2, **options)
    for share, *parts in zip(whole, first, run(store, 3, state, **options)[0], strict=True):
        assert ids(share) == ids(flat(parts))
        assert [list(batch["own"]) for batch in share] == [list(batch["own"]) for batch in flat(parts)]
    assert len({row for batch in flat(before + whole) for row in batch["own"]}) == LENGTH


@pytest.mark.parametrize("options", [{}, {"bucket": "tokens"}])
@pytest.mark.parametrize("drop_last", [False, True])
def test_at_every_step_no_row_repeats_and_those_left_out_are_told(store, options, drop_last):
    options = {"batch_size": 3, "shuffle": True, "seed": 0, "drop_last": drop_last, **options}
    for steps in range(4):
        before, state = run(store[:20], 2, None, steps, **options)
        with warnings.catch_warnings(record=True, action="always") as told:
            after = run(store[:20], 5, state, **options)[0]
        rows = flat(ids(flat(before + after)))
        missing = 20 - len(rows)
        assert len(rows) == len(set(rows))
        assert missing < (15 if drop_last else 5)
        assert [f"leaves out {missing}." in str(one.message) for one in told] == [True] * 5 * (
            missing and not drop_last
        )


def test_weights_make_the_draws_that_were_left(store):
    options = {"batch_size": 6, "seed": 1, "weights": np.arange(LENGTH)}
    before, state = run(store, 2, None, 5, **options)
    rows = flat(ids(flat(before + run(store, 3, state, **options)[0])))
    assert sorted(rows) == sorted(flat(ids(md.Loader(store, **options))))


def test_a_state_may_be_loaded_before_the_group_starts(store):
    state = run(store, 2, None, 4, batch_size=6, shuffle=True, seed=8)[1]
    loader = md.Loader(store, 6, True)
    loader.load_state_dict(json.loads(state))
    assert loader.state_dict() == json.loads(state)
    with group(1, 2):
        assert ids(loader) == ids(md.Loader(store, 6, True, 8))[4:]


def test_a_state_has_the_keys_that_it_was_released_with(store):
    settings = {"batch_size": 6, "shuffle": True, "drop_last": False, "world_size": 1, "block": None, "weights": None}
    assert md.Loader(store, 6, True, 2).state_dict() == {"seed": 2, "epoch": 0, "batch": 0, "length": 211, **settings}


@pytest.mark.parametrize("earlier", [[[2, 99]], [[0, 1]], [[2]], 5, [["2", 1]]])
def test_a_damaged_state_is_refused(store, earlier):
    loader = md.Loader(store, 6)
    with pytest.raises((ValueError, TypeError), match=r"state|world_size"):
        loader.load_state_dict({**loader.state_dict(), "earlier": earlier})


def test_the_disk_is_still_asked_ahead_after_a_change_of_ranks():
    order = order_of(RankShare(20_000, 10, False, 1, 3), Shuffle(1, True, 4, None), [Progress(2, 100)])
    asked, late = set(), 0
    for batch in range(order.batches):
        late += len(set(order.rows(batch).tolist()) - asked)
        asked.update(order.wanted_soon(batch, 1, batch == 0).tolist())
    assert late < 3 * 4 * 32


@pytest.mark.parametrize(("limit", "cut"), [(None, 0), (None, 1), (3, 0)])
def test_an_epoch_that_lightning_cuts_short_after_resuming_is_finished_in_its_next(store, limit, cut):
    def epoch(loader, number, batches):
        loader.sampler.set_epoch(number)
        return ids(itertools.islice(loader, 5 if batches is None else batches))

    whole, loader = md.Loader(store, 50, True), md.Loader(store, 50, True)
    epoch(whole, 0, limit)
    loader.load_state_dict(whole.state_dict())
    found = epoch(loader, 1, cut)
    again = md.Loader(store, 50, True)
    again.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    expected = epoch(whole, 1, limit) + epoch(whole, 2, limit)
    for resumed in (loader, again):
        assert found + epoch(resumed, 2, limit) + epoch(resumed, 3, limit) == expected


def test_a_loaded_loader_can_be_sent_to_lightnings_processes(store):
    loader = md.Loader(store, None, True, bucket="tokens", max_tokens=900)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    sent = pickle.loads(pickle.dumps(loader))
    sent.sampler.set_epoch(1)
    loader.set_epoch(1)
    assert ids(sent) == ids(loader)
