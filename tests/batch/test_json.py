"""The dtype json. The test against NumPy has its indices, views and joins."""

import collections
import enum
import pickle

import ml_dtypes
import numpy as np
import pandas
import pytest
import tensordict
import torch
from torch.utils.data import DataLoader

import memmapdict as md

VALUES = [{"a": [1, {"é": None}]}, [1, 2], None, "", [], {}, 2**70, 0.1, True, "😀"]
ODD = {"a": 1}
backends = pytest.mark.parametrize("backend", ["numpy", "torch"])


def filled(path, values=VALUES, backend="torch", **options):
    store = md.create(path, {"x": "int64", "j": {"dtype": "json", **options}}, len(values), backend=backend)
    store[:] = {"x": range(len(values)), "j": values}
    return store


@backends
def test_values_come_back_as_they_were(tmp_path, backend):
    store = filled(tmp_path / "s", backend=backend)
    for found in (store["j"].tolist(), store.read()["j"], [row["j"] for row in store], list(store["j"])):
        assert repr(list(found)) == repr(VALUES)
    assert [store.read(row)["j"] for row in range(3)] == VALUES[:3]
    assert pickle.loads(pickle.dumps(store["j"])).tolist() == VALUES
    assert store["j"].dtype is object
    assert md.Schema.infer({"copy": store["j"]})["copy"].dtype == "json"
    assert store.zero_()["j"].tolist() == [None] * len(VALUES)


def test_rows_are_compact_utf8_and_none_is_empty(tmp_path):
    filled(tmp_path / "s", [{"é": [1, None]}, None, 2])
    assert '{"é":[1,null]}2'.encode() in {file.read_bytes()[-16:] for file in (tmp_path / "s").rglob("*.npy")}


def test_a_dict_is_a_value_and_a_list_is_the_rows(tmp_path):
    store = md.create(tmp_path / "s", {"g": {"j": "json"}}, 2)
    leaf = store["g", "j"]
    for write in (store.__setitem__, store.set_, store.fill_, lambda _, value: store.update_({"g": {"j": value}})):
        write(("g", "j"), {"k": [1, 2]})
        assert leaf.tolist() == [{"k": [1, 2]}] * 2
        write(("g", "j"), [1, 2])
        assert leaf.tolist() == [1, 2]
    leaf[0], store[1]["g", "j"] = [1, 2], {}
    store.append({"g": {"j": [3]}})
    store.append({"g": {"j": {}}})
    store.extend({"g": {"j": [[4], None]}})
    assert store["g", "j"].tolist() == [[1, 2], {}, [3], {}, [4], None]
    store[1:3] = store[0]
    store[3:5] = store.read(0)
    assert store["g", "j"].tolist() == [[1, 2]] * 5 + [None]
    with pytest.raises(md.SchemaError, match=r"has 2 rows where 6 rows are needed.*repeat it"):
        store["g", "j"] = [1, 2]


def test_a_tensordict_is_rows_of_dicts(tmp_path):
    store = md.create(tmp_path / "s", {"j": "json"}, 0)
    store.extend(tensordict.TensorDict({"j": {"n": torch.arange(2)}}, [2]))
    assert store["j"].tolist() == [{"n": 0}, {"n": 1}]


def test_what_stands_for_json(tmp_path):
    colour = enum.Enum("Colour", {"RED": "red"}, type=str).RED
    given = [
        (1, range(2)),
        np.float32(0.5),
        np.eye(1, dtype=bool),
        torch.ones(1, dtype=torch.bfloat16),
        {colour: colour},
    ]
    given += [collections.OrderedDict(a=np.str_("b")), np.array([None, ODD]), ml_dtypes.bfloat16(2), [np.nan, -np.inf]]
    expected = [[1, [0, 1]], 0.5, [[True]], [1.0], {"red": "red"}, {"a": "b"}, [None, ODD], 2.0, [np.nan, -np.inf]]
    assert repr(filled(tmp_path / "a", given)["j"].tolist()) == repr(expected)
    assert filled(tmp_path / "b", np.eye(2, dtype=int))["j"].tolist() == [[1, 0], [0, 1]]
    assert filled(tmp_path / "c", pandas.Series(["a", None], index=[1, 0]))["j"].tolist() == ["a", None]


def circle():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        ([{1: 2}], "has the key 1, and JSON's keys are text"),
        ({"a": b"x"}, "has bytes"),
        (["\ud800"], "has text that is not valid Unicode"),
        ({1}, "has a set"),
        (1j, "has a complex"),
        (np.zeros(1, "datetime64[ns]"), "has values of the dtype datetime64"),
        ([10**5000], "has an int with more digits"),
        (circle(), "contains itself"),
    ],
    ids=range(8),
)
def test_what_json_would_change_is_refused(tmp_path, value, problem):
    store = filled(tmp_path / "s", [1, 2])
    for write in (store.update_, store.extend):
        with pytest.raises(md.SchemaError, match=f"'j': item 1: it {problem}"):
            write({"x": [7, 7], "j": [None, value]})
    assert (store["x"].tolist(), store["j"].tolist()) == ([0, 1], [1, 2])


@pytest.mark.parametrize("damage", [b"[1,,", b"[\xff2]", b"1, 2"])
def test_damage_is_named_and_repaired(tmp_path, damage):
    filled(tmp_path / "s", [None, [1], [12], ODD]).close()
    (file,) = (file for file in (tmp_path / "s").rglob("*.npy") if b"[1][12]" in file.read_bytes())
    file.write_bytes(file.read_bytes().replace(b"[1][12]", b"[1]" + damage))
    store = md.open(tmp_path / "s")
    joined = md.concat([filled(tmp_path / "z", codec="zstd"), store[::-1]])
    for read in (store[1:].read, store["j"].tolist, joined.read, store.episodes(ends=[4]).read, store.windows(2).read):
        with pytest.raises(md.FormatError, match=r"s: row 2 of 'j' is damaged: .* is not JSON"):
            read()
    with pytest.raises(md.FormatError, match=r"not JSON.*row 2|row 2.*not JSON"):
        md.verify(tmp_path / "s")
    md.repair(tmp_path / "s")
    assert md.open(tmp_path / "s")["j"].tolist() == [None, [1], None, ODD]


@pytest.mark.parametrize(
    "rows", [[["a", "b"], []], [[ODD], [ODD, {}]], [ODD, {"b": [2]}], ["a", None], [None, np.float32(1)], [None, None]]
)
def test_plain_json_that_no_array_holds_is_inferred(tmp_path, rows):
    saved = md.save(tmp_path / "saved", {"j": rows})
    saved["new"] = rows
    buffer = md.ReplayBuffer(tmp_path / "buffer", 2)
    buffer.extend({"j": rows})
    copy = md.save(tmp_path / "copy", saved.read())
    built = md.build(tmp_path / "built", saved.select("j"))
    for leaf in (saved["j"], saved["new"], copy["j"], built["j"], md.open(buffer.path)["j"]):
        assert (leaf.dtype, leaf.tolist()) == (object, rows)


@pytest.mark.parametrize("value", [[1, "a"], [1, [2]], [np.zeros(3), None], [{"a": np.zeros(3)}] * 2, None])
def test_what_may_be_a_slip_is_not_inferred(tmp_path, value):
    with pytest.raises(md.SchemaError, match="the dtype json"):
        md.save(tmp_path / "s", {"x": [1, 2], "j": value}, batch_size=2)


def test_build(tmp_path):
    samples = [{"x": row, "j": value} for row, value in enumerate(VALUES)]
    assert md.build(tmp_path / "a", samples, schema={"x": "int64", "j": "json"})["j"].tolist() == VALUES
    texts = ["a"] * 20 + [None]
    with pytest.warns(RuntimeWarning, match="'j' from str to json"):
        assert md.build(tmp_path / "b", [{"j": text} for text in texts])["j"].tolist() == texts
    assert md.open(tmp_path / "b").schema.to_yaml().startswith("format: memmapdict/2")
    arrays = [np.zeros(3), None]
    for number, values in enumerate([arrays, arrays[::-1], [None] * 20 + arrays, [ODD, None], [ODD, ODD | {"b": 2}]]):
        with pytest.raises(md.SchemaError, match="the dtype json"):
            md.build(tmp_path / str(number), [{"j": value} for value in values])
    for sample in (None, [ODD, ODD]):
        with pytest.raises(md.SchemaError, match="name the leaf with keys="):
            md.build(tmp_path / "c", [sample])


@backends
def test_out_and_loaders(tmp_path, backend):
    store = filled(tmp_path / "s", backend=backend)
    out, row = store.read([5, 6]), store.read(0)
    assert list(store.read([0, 1], out=out)["j"]) == VALUES[:2]
    assert store.read(1, out=row)["j"] == VALUES[1]
    loaders = [
        md.Loader(store, 5, device="cpu"),
        md.Loader(store, 5, buffers=[store.read(slice(5))]),
        DataLoader(store, 5),
    ]
    for loader in (*loaders, md.Loader(store, 5, workers=1)):
        assert [value for batch in loader for value in batch["j"]] == VALUES


@pytest.mark.parametrize("field", ["json", {"dtype": "json", "max_shape": [64]}, {"dtype": "json", "codec": "zstd"}])
def test_buffers(tmp_path, field):
    buffer = md.ReplayBuffer(tmp_path / "r", 3, {"j": field})
    for value in VALUES[:4]:
        buffer.add({"j": value})
    buffer.update([2, 3], {"j": ODD})
    assert list(buffer[:]["j"]) == [VALUES[1], ODD, ODD]
    with pytest.raises(KeyError, match="Sampling adds it"):
        buffer.add({"j": {1: 2}, "row_id": 0})
    flags = {"terminated": "bool", "truncated": "bool"}
    steps = md.EpisodeBuffer(tmp_path / "e", 20, {"obs": field, "next_obs": field, "reward": "float32", **flags})
    for row in range(9):
        ends = {"terminated": row == 4, "truncated": row == 8}
        steps.add({"obs": VALUES[row], "next_obs": VALUES[row + 1], "reward": row, **ends})
    copy = md.EpisodeBuffer(tmp_path / "copy", 20)
    copy.extend(steps)
    for batch in (steps.sample(32), copy.sample(32)):
        for row, obs, following in zip(batch["reward"].int(), batch["obs"], batch["next_obs"], strict=True):
            assert [obs, following] == VALUES[row : row + 2]
    md.verify(steps.path)


@pytest.mark.parametrize("name", ["a.npz", "a.h5", "a.tdz"])
def test_an_export_comes_back_as_json(tmp_path, name):
    store = filled(tmp_path / "s")
    grid = md.stack([store, store])
    for number, (view, expected) in enumerate([(store, VALUES), (grid, [VALUES] * 2), (store[1], VALUES[1])]):
        md.export(view, tmp_path / f"{number}{name}")
        back = md.convert(tmp_path / f"{number}{name}", tmp_path / str(number))
        assert (back.schema, back.read()["j"]) == (view.schema, expected)
    with pytest.raises(md.SchemaError, match="'j' is json"):
        md.export(store, tmp_path / "a.safetensors")
