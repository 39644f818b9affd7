import multiprocessing

import pytest

pytest.register_assert_rewrite("support")


@pytest.fixture(autouse=True)
def fork_by_default():
    """Importing torchrl sets the start method to spawn for the whole process. Tests that want spawn ask for it."""
    multiprocessing.set_start_method("fork", force=True)
