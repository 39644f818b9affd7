"""Errors keep their parts."""

import copy
import pickle

import numpy as np
import pytest

import memmapdict as md


def parts(error):
    return type(error), str(error), error.place, error.problem, error.advice, error.findings


@pytest.mark.parametrize("kind", [md.SchemaError, md.FormatError])
def test_plain_arguments_work_as_for_a_built_in(kind):
    assert parts(kind("text")) == (kind, "text", "", "text", "", ())
    assert [(kind(*args).args, str(kind(*args))) for args in ((), ("a", 2))] == [((), ""), (("a", 2), "('a', 2)")]


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda error: pickle.loads(pickle.dumps(error))])
@pytest.mark.parametrize("kind", [md.SchemaError, md.FormatError])
def test_a_copy_has_the_same_parts(kind, clone):
    error = kind("it is cut", place="x.npy", advice="Copy it again.", findings=["a", "b"])
    assert parts(clone(error)) == (
        kind,
        "x.npy: it is cut. Copy it again.",
        "x.npy",
        "it is cut",
        error.advice,
        ("a", "b"),
    )


def test_a_mistake_in_a_file_gives_its_place_and_its_fix(tmp_path):
    (path := tmp_path / "s.yaml").write_text("fields:\n  label: flaot32\n")
    with pytest.raises(md.SchemaError) as caught:
        md.Schema.from_yaml(path)
    assert parts(caught.value)[2:5] == (
        f"{path}, line 2: field 'label'",
        "unknown dtype 'flaot32'",
        "Did you mean float32?",
    )


def test_verify_lists_its_findings(tmp_path):
    md.save(tmp_path / "s", {"a": np.ones(3, bool), "b": np.ones(3, bool)}, backend="numpy").close()
    for name in "ab":
        np.load(tmp_path / "s" / f"{name}.npy", mmap_mode="r+").view(np.uint8)[1] = 7
    with pytest.raises(md.FormatError) as caught:
        md.verify(tmp_path / "s")
    assert ["leaf 'a'" in line for line in caught.value.findings] == [True, False]


def test_a_users_subclass_may_have_another_base():
    class Missing(md.FormatError, OSError):
        pass

    assert Missing(2, "gone").errno == 2
