"""A pytest plugin under which part of the main suite runs on Windows."""

import pytest
from platforms.windows import rules

FILES = [
    "project/test_frozen_stores.py",
    "container/test_keys.py",
    "container/test_read_only.py",
    "kernels/test_system_calls.py",
    "kernels/test_layout.py",
]
LEFT_OUT = {
    "test_a_torchrl_storage": "TorchRL is not installed",
    "test_a_view_costs_the_same_at_any_size": "wine cannot map a terabyte",
    "test_saving_part_of_a_store_over_it": "it replaces an open store",
    "test_a_member_that_was_replaced_before_it_was_touched": "it replaces an open store",
    "test_repr_shows_the_tree_and_keeps_text_as_text": "its path has < and >",
    "test_a_store_that_cannot_be_written": "it needs Linux's mounts or modes",
}


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if item.originalname not in LEFT_OUT]


@pytest.fixture(autouse=True)
def rules_of_windows():
    with rules.enforced():
        yield
