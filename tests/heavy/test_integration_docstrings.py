"""tests/project/test_docstrings.py, for the integrations that need heavy extras."""

import importlib
import os

import pytest
from support.docstrings import HEAVY, callables, classes_in, examples, faults, run_example

# No example starts Ray: see test_ray.py.
os.environ.update(RAY_ENABLE_AUTO_CONNECT="0", RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")

# Ray warns about the defaults of its own DataContext.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray.data.context")


@pytest.mark.parametrize("path", HEAVY, ids=lambda path: path.name)
def test_docstrings_are_complete(path):
    public = callables(classes_in(importlib.import_module(f"memmapdict.integrations.{path.stem}")))
    assert public
    assert {name: faults(value) for name, value in public.items() if faults(value)} == {}


@pytest.mark.parametrize("example", list(examples(HEAVY)), ids=lambda test: test.name)
def test_an_example_runs(example, tmp_path):
    run_example(example, tmp_path)
