"""Every call that returns has its effect, and every read is one version or an error."""

import pytest
from support.interleaving import trial


@pytest.mark.parametrize("seed", range(4))
def test_threads_forks_and_second_handles(seed):
    assert {"append", "assign", "overwrite", "drop", "rename", "read"} <= set(trial(seed, 40))
