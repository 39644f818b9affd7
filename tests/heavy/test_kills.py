"""SIGKILL at random moments, as many times as `KILLS` says."""

import os

import pytest
from support.disk import kill_writers

KILLS, EACH = int(os.environ.get("KILLS", "100")), 20


@pytest.mark.parametrize("seed", range(1, 1 + -(-KILLS // EACH)))
def test_killed_writers_lose_no_row_tear_none_and_block_nobody(tmp_path_factory, seed):
    assert kill_writers(tmp_path_factory.getbasetemp() / "killed", seed, EACH) > 0
