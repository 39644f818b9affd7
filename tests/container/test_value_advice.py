"""Each piece of advice about a value, a buffer or a leaf is followed, and gives what was meant."""

import operator
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from support import container as c
from support.disk import without_syncs
from tensordict import lazy_stack

import memmapdict as md

MASKED, NULLS, ARROW = np.ma.array([7, 8], mask=[0, 1]), pd.Series([7, None], dtype="Int64"), pa.array([7, None])
PADDED = [[1, -1], [2, 3]]


@pytest.fixture
def small():
    with c.scratch() as folder, without_syncs():
        yield md.save(folder / "store", {"n": [0, 1], "t": [[1], [2, 3]]})


def set_n(value):
    return lambda s: s.set_("n", value)["n"]


def put(key, value):
    return lambda s: (operator.setitem(s, key, value), s[key])[1]


def roomy():
    return {"n": torch.zeros(2, dtype=int), "t": torch.zeros(2, 2, dtype=int)}


def stacked(s):
    return lazy_stack([s.select("n").read(0), s.select("n").read(0)])


def with_sizes(s):
    s["sizes"] = 0
    return s


def replaced(s):
    tensor = s["n"]
    del s["n"]
    return tensor


def taken_while_sealed(s):
    s.seal()
    tensor = s["n"]
    s.unseal()
    return tensor


#: Some words of the advice, the mistake, the advice followed, and what that gives.
ADVICE = [
    ("Convert the value first", set_n([7.5, 8]), set_n(np.array([7.5, 8]).astype(int)), [7, 8]),
    ("Fill them first", set_n(MASKED), set_n(MASKED.filled(0)), [7, 0]),
    ("fillna()", set_n(NULLS), set_n(NULLS.fillna(0)), [7, 0]),
    ("fill_null()", set_n(ARROW), set_n(ARROW.fill_null(0)), [7, 0]),
    ("start with the store's batch size, [2]", put("m", [7]), put("m", [7, 8]), [7, 8]),
    (
        "must start with the batch size",
        lambda s: md.save(s.path.parent / "new", {"a": [7], "b": 8}, 1),
        lambda s: md.save(s.path.parent / "new", {"a": [7], "b": [8]}, 1)["b"],
        [8],
    ),
    (
        "goes to append()",
        lambda s: s.extend({"n": 7, "t": [8]}),
        lambda s: s.append({"n": 7, "t": [8]}) or s["n"],
        [0, 1, 7],
    ),
    ("without `pad`", lambda s: s.extend(s.read(pad=0)), lambda s: s.extend(s.read()) or s["t"][2], [1]),
    ("Give a number", lambda s: s.read(pad=True), lambda s: s.read(pad=-1)["t"], PADDED),
    ("may be a dict", lambda s: s.read(pad=0.5), lambda s: s.read(pad={"t": -1})["t"], PADDED),
    (
        "Rename or exclude it",
        lambda s: with_sizes(s).read(pad=-1),
        lambda s: s.exclude("sizes").read(pad=-1)["t"],
        PADDED,
    ),
    (
        "Rename or exclude it",
        lambda s: with_sizes(s).read(pad=-1),
        lambda s: s.rename_key_("sizes", "m").read(pad=-1)["t"],
        PADDED,
    ),
    ("needs `pad`", lambda s: s.read(out=roomy()), lambda s: s.read(out=roomy(), pad=-1)["t"], PADDED),
    (
        "select() them",
        lambda s: s.read(out={"t": roomy()["t"]}, pad=-1),
        lambda s: s.select("t").read(out={"t": roomy()["t"]}, pad=-1)["t"],
        PADDED,
    ),
    (
        "out.contiguous()",
        lambda s: s.select("n").read(out=stacked(s)),
        lambda s: s.select("n").read(out=stacked(s).contiguous())["n"],
        [0, 1],
    ),
    ("leaf[row][...]", lambda s: s["t"][:, 0], lambda s: s["t"][1][0], 2),
    (
        "read it with pad=",
        lambda s: torch.from_dlpack(s["t"]),
        lambda s: torch.from_dlpack(s.read(pad=-1)["t"]),
        PADDED,
    ),
    (
        "leaf[...] = value",
        lambda s: s[::-1]["n"].add_(1),
        lambda s: operator.setitem(s[::-1]["n"], ..., [7, 8]) or s["n"],
        [8, 7],
    ),
    ("Use clone() first", lambda s: s["n"].resize_(1), lambda s: s["n"].clone().resize_(1), [0]),
    ("Take it from the store again", lambda s: taken_while_sealed(s).add_(1), lambda s: s["n"].add_(1), [1, 2]),
]


@pytest.mark.parametrize(("advice", "mistake", "followed", "meant"), ADVICE, ids=[case[0] for case in ADVICE])
def test_advice_works(small, advice, mistake, followed, meant):
    with pytest.raises(
        (ValueError, LookupError, TypeError, AttributeError, BufferError, RuntimeError, OSError)
    ) as caught:
        mistake(small)
    assert advice in str(caught.value)
    assert followed(small).tolist() == meant


def test_a_clone_of_a_removed_leaf_can_be_sent(small):
    with pytest.raises(md.FormatError, match=r"Send a clone\(\)"):
        pickle.dumps(tensor := replaced(small))
    assert pickle.loads(pickle.dumps(tensor.clone())).tolist() == [0, 1]
