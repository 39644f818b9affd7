"""More seeds of threads, forks and second handles against the model."""

import pytest
from support.interleaving import trial


@pytest.mark.parametrize("seed", range(100, 130))
def test_threads_forks_and_second_handles(seed):
    assert {"append", "assign", "read"} <= set(trial(seed, 40))
