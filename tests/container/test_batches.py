"""Batches: real TensorDicts, padding, and the caller's own buffers."""

import copy
import pickle

import numpy as np
import pytest
import torch
from support import container as c
from tensordict import NonTensorStack, TensorDict

import memmapdict as md


def model_of(store, rows):
    batch = md.open(store.path, backend="numpy")[rows]
    return {key: batch[key[0]] if len(key) == 1 else batch[key[0]][key[1]] for key in store.schema.fields}


def test_the_kinds_of_leaf_in_a_batch(mixed, tmp_path):
    batch = mixed[[0, 0]]
    assert type(batch) is TensorDict and batch.batch_size == batch["g"].batch_size == (2,)
    assert batch["tokens"].layout == torch.jagged
    assert type(batch.get("mask")) is type(batch.get(("g", "text"))) is NonTensorStack
    assert type(mixed[np.zeros((2, 2), int)].get("tokens")) is NonTensorStack
    plain = md.open(mixed.path, backend="numpy")[[0, 0]]
    assert type(plain["tokens"]) is type(plain["mask"]) is type(plain["g"]["text"]) is list
    assert md.save(tmp_path / "again", batch).schema == mixed[:2].schema


USES = {
    "clone": (lambda batch: batch.clone(), [3, 0, 2]),
    "to": (lambda batch: batch.to("cpu"), [3, 0, 2]),
    "pickle": (lambda batch: pickle.loads(pickle.dumps(batch)), [3, 0, 2]),
    "deepcopy": (copy.deepcopy, [3, 0, 2]),
    "row": (lambda batch: batch[1], 0),
    "unbind": (lambda batch: batch.unbind(0)[2], 2),
    "slice": (lambda batch: batch[1:], [0, 2]),
    "index": (lambda batch: batch[torch.tensor([2, 0])], [2, 3]),
    "cat": (lambda batch: torch.cat([batch, batch]), [3, 0, 2] * 2),
    "stack": (lambda batch: torch.stack([batch, batch]), [[3, 0, 2]] * 2),
}


@pytest.mark.parametrize(
    ("key", "name"),  # torch cannot stack jagged tensors
    [(key, name) for key in ("n", "tokens", "mask", "g") for name in USES if (key, name) != ("tokens", "stack")],
)
def test_a_batch_is_a_real_tensordict(mixed, key, name):
    use, rows = USES[name]
    view = mixed.select(key)
    expected = model_of(mixed, np.array(rows))
    c.assert_holds(use(view[[3, 0, 2]]), {key: expected[key] for key in view.schema.fields})


def test_batches_share_nothing(store):
    first, second = store[[0]], store[[0]]
    first["new"], first["g", "new"] = torch.ones(1), torch.ones(1)
    first.names = ["rows"]
    first.lock_()
    assert "new" not in second and "new" not in second["g"] and not second.is_locked and second.names == [None]
    with pytest.raises(RuntimeError, match="batch"):
        second["wrong"] = torch.ones(2)


def test_empty_batches(mixed):
    batch = mixed[[]]
    for same in (batch, batch.clone(), batch.to("cpu"), pickle.loads(pickle.dumps(batch)), mixed[:0].to("cpu")):
        assert same.batch_size == (0,) and same["n"].shape == (0,)
        mixed.extend(same)
        mixed[[]] = same
    assert len(mixed) == 4 and mixed.read([], pad=0)["mask"].shape == (0, 0, 0)
    assert mixed.select()[[1, 2]].batch_size == (2,)


def test_a_batch_can_be_written_back(mixed):
    expected = model_of(mixed, [1, 0, 2, 3, 3, 2, 0])
    mixed[[0, 1]] = mixed[[1, 0]]
    mixed.extend(mixed[[3, 2]])
    mixed.append(mixed.read(1))
    c.assert_holds(mixed, expected)


def test_to_moves_variable_leaves_too(mixed):
    batch = mixed.exclude("tokens").to("meta")
    assert batch["n"].is_meta and batch.get("mask").tolist()[0].is_meta and batch["g", "text"][2] == "né"


def test_padding(mixed, backend):
    batch = md.open(mixed.path, backend=backend).read([1, 2, 0], pad={"tokens": -1, "mask": 9})
    assert batch["tokens"].tolist() == [[-1, -1, -1], [20, 21, 22], [0, 1, -1]]
    assert batch["mask"][0].tolist() == [[1, 1, 1, 9], [1, 1, 1, 9], [9, 9, 9, 9]]
    assert batch["sizes"]["tokens"].tolist() == [[0], [3], [2]]
    assert batch["sizes"]["mask"].tolist() == [[2, 3], [3, 2], [1, 4]]
    assert list(batch["g"]["text"]) == ["", "né", "a"]
    assert mixed.read(np.array([[0], [3]]), pad=0)["tokens"].tolist() == [[[0, 1]], [[30, 0]]]
    assert mixed.read(2, pad=0)["sizes", "tokens"].tolist() == [3]


def test_padding_that_cannot_be(mixed):
    with pytest.raises(md.SchemaError, match="'mask' holds uint8"):
        mixed.read([0], pad=-1)
    with pytest.raises(KeyError, match="'mask'"):
        mixed.read([0], pad={"tokens": 0})
    with pytest.raises(md.SchemaError, match="in the way"):
        mixed.rename_key_("n", "sizes").read([0], pad=0)


def test_out_is_filled_where_it_lies(store):
    out = {"x": torch.zeros(3, 2).T, "n": np.zeros(2, ">i8"), "g": store[[0, 0]]["g"]}
    before = dict(out)
    assert store.read([4, 1], out=out) is out and all(out[key] is before[key] for key in out)
    assert (out["x"].tolist(), out["n"].tolist()) == ([[12, 13, 14], [3, 4, 5]], [4, 1])


def test_out_may_hold_the_index_or_the_rows(tmp_path, backend):
    store = md.save(tmp_path / "s", {"next": np.roll(np.arange(99), -1), "n": np.arange(99)}, backend=backend)
    out = store[np.arange(98)]
    store.read(out["next"], out=out)
    assert out["n"].tolist() == list(range(1, 99))
    store[::-1].read(out=store.to_dict())
    assert store["n"].tolist() == list(range(99))[::-1]


def test_out_with_padding(mixed):
    out = mixed.read([2, 0], pad=0)
    address = out["tokens"].data_ptr()
    mixed.read([0, 1], out=out, pad=5)
    assert out["tokens"].tolist() == [[0, 1, 5], [5, 5, 5]] and out["tokens"].data_ptr() == address
    assert out["sizes", "tokens"].tolist() == [[2], [0]] and list(out["g", "text"]) == ["a", ""]
    with pytest.raises(md.SchemaError, match="this batch needs"):
        mixed.read([3, 3], out=out, pad=0)
    with pytest.raises(md.SchemaError, match="needs `pad`"):
        mixed.read([0, 1], out=out)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"n": torch.zeros(2)}, md.SchemaError),
        ({"n": torch.zeros(3, dtype=torch.int64)}, md.SchemaError),
        ({"n": [0, 0]}, md.SchemaError),
        ({"n": np.broadcast_to(0, 2)}, ValueError),
        ({"more": torch.zeros(2)}, KeyError),
        ({"g": {}}, KeyError),
    ],
)
def test_a_wrong_out_is_left_untouched(store, change, error):
    out = {**store[[0, 0]].to_dict(), **change}
    with pytest.raises(error):
        store.read([1, 2], out=out)
    assert out["x"][:, 0].tolist() == [0, 0]
