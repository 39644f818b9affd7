"""Every public callable explains its arguments and its result, and has an example. Every example runs."""

import inspect

import pytest
from support.api import PUBLIC, returned_types
from support.docstrings import HEAVY, PACKAGE, callables, classes_in, examples, faults, run_example
from support.torchrl import MemmapDictStorage

import memmapdict as md

EXPORTED = {f"md.{name}": getattr(md, name) for name in PUBLIC}
PUBLIC = callables(EXPORTED | returned_types() | classes_in(inspect.getmodule(MemmapDictStorage)))
#: The library makes these, so their constructors' arguments are not public.
RETURNED = {"md.MemmapDict", "md.Leaf", *returned_types()}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_is_complete(name):
    lacking = faults(PUBLIC[name], made_by_users=name not in RETURNED)
    assert not lacking, f"{name} lacks {', '.join(lacking)}"


@pytest.mark.parametrize(
    "example", list(examples(sorted({*PACKAGE.rglob("*.py")} - {*HEAVY}))), ids=lambda test: test.name
)
def test_an_example_runs(example, tmp_path):
    run_example(example, tmp_path)
