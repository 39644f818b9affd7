"""A Loader under the real Lightning and accelerate, on two ranks over loopback. Each runs all its cases in one job."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys

import numpy as np
import pytest
from support.loading import flat
from support.pages import ROOT, blocks

import memmapdict as md

ROWS = list(range(15))


def job(folder, library, environments):
    """What each of the two ranks found. They also run the manual's example."""
    (example,) = [block for block in blocks(ROOT / "docs" / "reference" / "training.md", "py") if library in block]
    (folder / "manual.txt").write_text(example)
    md.save(folder / "store", {"id": np.array(ROWS), "tokens": [np.ones(1 + row * 4 % 11, np.uint8) for row in ROWS]})
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-P", ROOT / "tests" / "support" / f"{library}_runs.py"]
    with contextlib.ExitStack() as stack:
        ranks = [subprocess.Popen(command, cwd=folder, env={**os.environ, **meeting, **own}) for own in environments]
        for rank in ranks:
            stack.enter_context(rank)
            stack.callback(rank.kill)
        assert [rank.wait(280) for rank in ranks] == [0] * len(ranks)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.fixture(scope="module")
def lightning(tmp_path_factory):
    return job(tmp_path_factory.mktemp("lightning"), "lightning", [{"PYTHONSAFEPATH": "1"}])


@pytest.fixture(scope="module")
def accelerate(tmp_path_factory):
    ranks = [{"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"} for rank in "01"]
    ranks = [{**rank, "ACCELERATE_USE_CPU": "1"} for rank in ranks]
    return job(tmp_path_factory.mktemp("accelerate"), "accelerate", ranks)


def check_resumed(run, steps_before=0):
    """From every checkpoint come the batches and the weight of the run that never stopped."""
    assert len(run["resumed"]) > len(run["trained"])
    for name, resumed in run["resumed"].items():
        step = int(re.search(r"\d+", name)[0]) - steps_before
        assert (name, resumed["trained"], resumed["weight"]) == (name, run["trained"][step:], run["weight"])
        assert not resumed.get("warned")


def rows_of(*runs):
    """Step by step."""
    return flat(flat(zip(*(run["trained"] for run in runs), strict=True)))


def check_epochs(rows, count):
    epochs = np.reshape(rows, (count, len(ROWS))).tolist()
    assert [sorted(epoch) for epoch in epochs] == [ROWS] * count
    assert len({*map(tuple, epochs)}) == count


@pytest.mark.parametrize("name", ["epochs", "limited", "validated", "steps", "steps, limited and validated"])
def test_lightning_resumes_from_every_checkpoint_with_no_seed_given(lightning, name):
    run = lightning[0][name]
    check_resumed(run)
    assert run["trained"][:2] != run["trained"][2:4]


@pytest.mark.parametrize(("name", "step"), [("steps", 4), ("steps, limited and validated", 2)])
def test_lightning_resumes_a_run_that_it_has_resumed_with_a_short_epoch(lightning, name, step):
    check_resumed(lightning[0][f"{name} again"], step)


def test_the_manuals_fit_goes_on_from_its_last_checkpoint(lightning):
    assert [rank["manual"] for rank in lightning] == [[8, 0]] * 2


def test_a_resume_that_lightning_does_not_let_be_exact_warns(lightning):
    (message,) = lightning[0]["cut"]["warned"]
    assert "every_n_train_steps" in message


@pytest.mark.parametrize("name", ["2 epochs", "2 buckets"])
def test_lightnings_ranks_share_each_epoch(lightning, name):
    check_epochs(rows_of(*(rank[name] for rank in lightning)), 2)


def test_lightnings_ranks_validate_each_row_once(lightning):
    assert flat(flat(rank["2 epochs"]["validated"] for rank in lightning)) == ROWS
    assert flat(lightning[0]["validated"]["validated"]) == ROWS


@pytest.mark.parametrize("name", ["2 epochs", "2 buckets", "2 limited"])
def test_lightning_resumes_on_two_ranks(lightning, name):
    for rank in lightning:
        check_resumed(rank[name])


def test_lightning_resumes_on_another_number_of_ranks_with_each_row_once(lightning):
    alone, together = rows_of(lightning[0]["epochs"]), rows_of(*(rank["2 epochs"] for rank in lightning))
    check_epochs(alone[:4] + rows_of(*(rank["1 to 2"] for rank in lightning)), 2)
    check_epochs(together[:6] + rows_of(lightning[0]["2 to 1 at 1"]), 3)
    check_epochs(together[:15] + rows_of(lightning[0]["2 to 1 at 3"]), 2)


@pytest.mark.parametrize("made", ["early", "late"])
def test_accelerates_ranks_share_each_epoch_and_resume(accelerate, made):
    check_epochs(rows_of(*(rank[made] for rank in accelerate)), 2)
    for rank in accelerate:
        check_resumed(rank[made])


def test_accelerate_gathers_in_the_ways_of_the_manual(accelerate):
    for rank in accelerate:
        assert sorted(rank["objects"]) == ROWS
        assert sorted(rank["padded"]) == [-1, *ROWS]
        assert [len(set(batch)) for batch in rank["full"]] == [6, 6]
