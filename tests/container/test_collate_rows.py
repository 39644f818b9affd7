"""The rows that a `collate_fn` gets: a list of dicts that are its own, and views of the store as well."""

import copy
import json
import pickle
from collections.abc import Mapping

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import memmapdict as md
from memmapdict.container import rows as rows_module
from memmapdict.engine.row_map import RowMap


def picked(store, *indices):
    return next(iter(DataLoader(store, batch_sampler=[indices], collate_fn=lambda rows: rows)))


@pytest.fixture(params=["copied", "mapped"])
def either_way(request, monkeypatch):
    if request.param == "mapped":
        monkeypatch.setattr(rows_module, "_MOST_COPIED", -1)


def test_rows_are_a_list_of_dicts(mixed, either_way):
    rows = picked(mixed, 2, 0)
    assert isinstance(rows, list) and all(isinstance(row, dict) and isinstance(row, Mapping) for row in rows)
    row = rows[0]
    assert list(row) == list(row.keys()) == ["n", "tokens", "mask", "g"] and len(row) == 4
    for plain in (dict(row), {**row}, dict(row.items()), row | {}, {} | row, row.copy(), row.to_dict()):
        assert plain["tokens"].tolist() == [20, 21, 22] and plain["n"] == 2 and plain["g"] == {"text": "né"}
    assert json.dumps(rows[1]["g"]) == '{"text": "a"}' and not rows[1]["g"] != {"text": "a"}  # noqa: SIM202
    assert "tokens" in row and ("g", "text") in row and ("n", "text") not in row and [] not in row
    assert row.get("other", 5) == 5 and "tensor([20, 21, 22])" in repr(row)
    with pytest.raises(KeyError, match="tokens"):
        row["token"]
    rows.append(rows.pop(0))
    rows[0], extra = rows[0].to_dict(), {"n": 9}
    assert [int(row["n"]) for row in [extra] + rows + [extra]] == [9, 0, 2, 9]  # noqa: RUF005


def test_rows_are_views_too(store, backend, either_way):
    store = md.open(store.path, "r+", backend=backend)
    rows = picked(store, 4, 1)
    row, view = rows[0], store[4]
    assert isinstance(row, md.MemmapDict) and isinstance(row["g"], md.MemmapDict)
    for name in ("batch_size", "shape", "schema", "attrs", "path", "paths", "nbytes"):
        assert getattr(row, name) == getattr(view, name)
    for options in [(True, False), (True, True), (False, True)]:
        assert list(row.keys(*options)) == list(view.keys(*options)) == [key for key, _ in row.items(*options)]
    assert isinstance(view["n"], type(row["n"])) and row["g", "u"].shape == ()
    assert row.read()["n"] == row.to("cpu")["n"] == row.select("n")["n"] == row.as_tensordict()["n"] == 4
    assert torch.stack(list(rows))["n"].tolist() == md.stack(list(rows)).read()["n"].tolist() == [4, 1]
    assert default_collate(rows[::-1])["n"].tolist() == default_collate([store[1], row])["n"].tolist() == [1, 4]
    assert [int(own["n"]) for own in pickle.loads(pickle.dumps(rows))] == [4, 1]
    store.append(row)
    row.set_("n", 40)
    assert row["n"] == 40 and store["n"].tolist() == [0, 1, 2, 3, 40, 5, 4]


def test_a_row_with_a_batch_dim_keeps_it(tmp_path, either_way):
    store = md.save(
        tmp_path / "s", {"x": np.arange(6).reshape(2, 3), "t": [list("abc"), list("def")]}, batch_size=(2, 3)
    )
    (row,) = picked(store, 1)
    assert len(row) == 3 and [step["t"] for step in row] == row["t"].tolist() == list("def")
    assert row[1:]["x"].tolist() == row[[1, 2]]["x"].tolist() == [4, 5] and list(dict(row)) == ["x", "t"]
    row[0]["x"] += 1
    assert store["x"].sum() == 15


def test_no_change_to_a_row_reaches_the_store(mixed, backend, either_way, tmp_path):
    packed = md.save(tmp_path / "packed", mixed, codec="zstd", sync=False)
    for path in (mixed.path, packed.path):
        store = md.open(path, "r+", backend=backend)
        first, twin = picked(store, 2, 2)
        first["n"] += 5
        first["tokens"][0] = -1
        twin.select("mask")["mask"][...] = 9
        first["labels"] = first.pop("mask")
        first["g", "text"] = "changed"
        first |= {"more": 1}
        assert list(first) == ["n", "tokens", "g", "labels", "more"] and first["g"] == {"text": "changed"}
        assert (first["n"], first["tokens"][0], twin["n"], twin["tokens"][0]) == (7, -1, 2, 20)
        with pytest.raises(KeyError, match="no longer"):
            first["mask"]
        stored = store[2]
        assert (stored["n"], stored["tokens"][0], stored["mask"].max(), stored["g", "text"]) == (2, 20, 2, "né")


def test_a_lazy_leaf_of_a_row_refuses_writes(mixed, either_way):
    (episode,) = picked(mixed.episodes(ends=[4]), 0)
    episode["n"][:] = 9
    episode["tokens"][0][:] = 9
    for write in (lambda leaf: leaf.__setitem__(0, [1]), lambda leaf: leaf[1:].zero_()):
        with pytest.raises(PermissionError, match="may not write"):
            write(episode["tokens"])
    assert mixed["n"].tolist() == [0, 1, 2, 3] and mixed["tokens"][0].tolist() == [0, 1]
    assert episode["g", "text"].tolist() == ["a", "", "né", "d"]


CHANGES = {
    "assigned": lambda row: row.update(n=row["n"] * 0),
    "in place": lambda row: row["n"].zero_(),
    "through NumPy": lambda row: row["n"].numpy().fill(0),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_never_lost(store, either_way, name):
    rows = picked(store, 3, 5)
    CHANGES[name](rows[0])
    for same in (rows, list(rows), pickle.loads(pickle.dumps(rows)), copy.deepcopy(rows), copy.copy(rows)):
        assert default_collate(same)["n"].tolist() == [0, 5]
    for use in (lambda: rows[0].read(), lambda: torch.stack(list(rows))):
        with pytest.raises(TypeError, match="was changed"):
            use()
    store.append(rows[0])
    assert store[-1]["n"] == 0 and store[-1]["x"].tolist() == [9, 10, 11]


@pytest.mark.parametrize("change", [dict.clear, lambda row: row.popitem(), lambda row: row["g"].setdefault("new", 1)])
def test_a_row_whose_keys_changed_gives_no_more_views(store, change):
    (row,) = picked(store, 3)
    change(row)
    with pytest.raises(TypeError, match="was changed"):
        row.select("n")
    assert row.batch_size == ()


def test_rows_of_any_kind_that_were_only_read_are_still_one_batch(mixed, either_way):
    for view in (mixed, mixed.windows(2), mixed.episodes(ends=[3]), md.stack([mixed, mixed])):
        rows = picked(view, 1, 0)
        assert all(row.to_dict() for row in rows)
        assert default_collate(rows).batch_size == view[[1, 0]].batch_size


def test_only_the_leaves_that_are_used_are_gathered_and_each_once(store, monkeypatch):
    calls, gather = [], RowMap.gather
    monkeypatch.setattr(RowMap, "gather", lambda self, *rest: calls.append(self.keys) or gather(self, *rest))
    assert [int(row["g", "u"] + row["n"]) for row in picked(store, 5, 0, 2)] == [5, 0, 2]
    assert calls == [[("g", "u")], [("n",)]]


def test_a_view_of_one_row_is_no_mapping_to_torch(store):
    (row,) = DataLoader(store[2:3], batch_size=None)
    assert type(row) is md.MemmapDict and not isinstance(row, Mapping)
