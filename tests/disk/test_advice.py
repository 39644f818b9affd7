"""What a message about a store or a view advises is followed, and works."""

import os
import pickle
import shutil

import numpy as np
import pytest
import torch
from support.disk import contents, without_syncs

import memmapdict as md

DATA = {"a": [1, 2, 3], "g": {"t": [[4], [5, 6], [7]]}}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with without_syncs():
        yield


def save(path="s", data=DATA, **options):
    return md.save(path, data, backend="numpy", **options)


def load(path="s", mode="r"):
    return md.open(path, mode, backend="numpy")


def refused(kind, advice, work, *arguments, **options):
    with pytest.raises(kind, match=advice):
        work(*arguments, **options)


def buffer(path="b"):
    made = md.ReplayBuffer(path, 2, {"t": {"dtype": "int64", "shape": [None], "max_shape": [2]}}, backend="numpy")
    made.extend({"t": [[1], [2, 3]]})
    return made


VIEWS = {
    "store": lambda store: store,
    "rows": lambda store: store[:2],
    "chosen": lambda store: store.select("a"),
    "join": lambda store: md.concat([store]),
    "join of rows": lambda store: md.concat([store[:1], store[1:]]),
    "rows of a join": lambda store: md.concat([store])[:2],
    "flattened": lambda store: md.stack([store]).flatten(),
}


@pytest.mark.parametrize("name", VIEWS)
def test_refresh_then_write_again(name):
    view = VIEWS[name](save())
    load(mode="r+")["new"] = 0
    refused(md.SchemaError, r"Call refresh\(\), then write again", view.set_at_, "a", 9, 0)
    view.refresh().set_at_("a", 9, 0)
    assert load()["a"].tolist() == [9, 2, 3]


def test_refresh_before_pickling_or_adding_a_leaf():
    store, other = save(), load(mode="r+")
    del other["g"]
    refused(md.SchemaError, r"Call refresh\(\) before pickling", pickle.dumps, store)
    assert list(pickle.loads(pickle.dumps(store.refresh())).keys()) == ["a"]
    other.append({"a": 4})
    refused(md.SchemaError, r"Call refresh\(\) first", store.__setitem__, "b", 0)
    store.refresh()["b"] = 0
    assert load()["b"].tolist() == [0] * 4


@pytest.mark.parametrize("rows", [[0], []])
def test_open_it_for_writing(rows):
    save()
    for opener in (md.open, lambda path, mode: md.concat([path, path], mode)):
        refused(PermissionError, 'Open it with mode="r\\+"', opener("s", "r").set_at_, "a", 9, rows)
        opener("s", "r+").set_at_("a", 9, rows)
    assert load()["a"].tolist() == [9 if rows else 1, 2, 3]


def test_a_key_that_is_taken_is_not_to_be_deleted():
    """It may be the group that holds the leaf."""
    store = save()
    refused(KeyError, "Choose another key, or rename that one first", store.rename_key_, ("g", "t"), "g")
    assert store.rename_key_("g", "h").rename_key_(("h", "t"), "g")["g"][1].tolist() == [5, 6]


def test_a_ring_is_copied_to_change_its_keys():
    buffer()
    refused(md.SchemaError, "Copy it with md.save", load("b", "r+").rename_key_, "t", "u")
    assert save(data=load("b")).rename_key_("t", "u").flatten(0, 1).read()["u"].tolist() == [1, 2, 3]


def test_a_reader_of_a_ring_refreshes_or_takes_a_snapshot():
    ring, reader = buffer(), load("b")
    ring.snapshot("copy")
    ring.add({"t": [4]})
    refused(IndexError, r"Call refresh\(\), or read a snapshot", reader.read)
    assert [reader.refresh()["t"][-1].tolist(), load("copy")["t"][0].tolist()] == [[4], [1]]


def test_what_cannot_be_flattened_or_joined():
    store = save()
    refused(md.SchemaError, r"Choose the leaves with select\(\)", store.flatten, 0, 1)
    tokens = store.select("g").flatten(0, 1)
    store.set_at_(("g", "t"), [8], 1)
    refused(md.SchemaError, "Call flatten again", tokens.read)
    assert store.select("g").flatten(0, 1).read()["g"]["t"].tolist() == [4, 8, 7]
    refused(md.SchemaError, "Use md.stack", md.concat, [store[0], store[1]])
    refused(md.SchemaError, "md.concat takes any lengths", md.stack, [store, store[:1]])
    assert [len(md.stack([store[0], store[1]])), len(md.concat([store, store[:1]]))] == [2, 4]


def test_a_file_of_another_format_is_copied_to_be_changed():
    torch.save({"data": torch.arange(12).reshape(2, 3, 2).transpose(0, 1).contiguous().transpose(0, 1)}, "f.pt")
    file = load("f.pt")
    refused(md.SchemaError, "Copy it with md.save", file.flatten(0, 1).read)
    refused(PermissionError, "Copy it with md.save", file.seal)
    refused(PermissionError, "with md.save first", file.rename_key_, "data", "x")
    copy = save(data=file).rename_key_("data", "x")
    copy.seal()
    assert copy.flatten(0, 1).read()["x"].tolist() == np.arange(12).reshape(6, 2).tolist()


def test_a_schema_that_was_cut_short_gets_its_end_back():
    save().close()
    with open("s/schema.yaml", "r+") as file:
        whole = file.read()
        file.truncate(whole.index("  g:"))
    refused(md.FormatError, "type its end back in", load)
    with open("s/schema.yaml", "a") as file:
        file.write(whole[whole.index("  g:") :])
    assert load()["g", "t"][1].tolist() == [5, 6]


@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 100)])
def test_repair_rebuilds_the_state(damage):
    save().close()
    damage("s/state")
    refused(md.FormatError, "md.repair rebuilds it", load)
    md.repair("s")
    assert load()["a"].tolist() == [1, 2, 3]


def test_repair_keeps_the_rows_that_are_whole():
    store = save(data={"a": [1, 2]})
    shutil.copy("s/a.npy", "older.npy")
    store.append({"a": 3})
    store.close()
    shutil.copy("older.npy", "s/a.npy")
    refused(md.FormatError, "md.repair keeps the rows that are whole", load)
    md.repair("s")
    assert load()["a"].tolist() == [1, 2]


MAKERS = {
    "save": lambda **options: md.save("s", {"n": [5]}, **options),
    "create": lambda **options: md.create("s", {"n": "int64"}, 1, **options),
    "convert": lambda **options: md.convert(save("source", {"n": [5]}, overwrite=True), "s", **options),
    "build": lambda **options: md.build("s", [{"n": 5}], progress=False, **options),
}


@pytest.mark.parametrize("maker", MAKERS)
@pytest.mark.parametrize("kind", ["buffer", "snapshot"])
def test_a_maker_says_what_would_be_lost_of_a_buffer(maker, kind):
    buffer("s").close() if kind == "buffer" else buffer().snapshot("s")
    before = contents("s")
    advice = "is a replay buffer. Choose another path: overwrite=True would delete its rows, and any priorities and ep"
    refused(FileExistsError, advice, MAKERS[maker], backend="numpy")
    assert contents("s") == before


@pytest.mark.parametrize("maker", MAKERS)
def test_a_maker_says_that_overwriting_deletes_and_how_to_unseal(maker):
    save().close()
    refused(FileExistsError, "Open it with md.open, or pass overwrite=True to delete it", MAKERS[maker])
    load(mode="r+").seal()
    for overwrite, kind in ((False, FileExistsError), (True, PermissionError)):
        advice = r'Choose another path, or unseal it first: md.open\(path, "r\+"\).unseal\(\)'
        refused(kind, advice, MAKERS[maker], overwrite=overwrite)
    load(mode="r+").unseal()
    assert list(MAKERS[maker](overwrite=True, backend="numpy").keys()) == ["n"]


def test_an_unfinished_build_is_not_to_be_opened():
    def samples(stop):
        yield from ({"n": number} for number in range(3000))
        if stop:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        md.build("s", samples(True), progress=False)
    refused(FileExistsError, "md.build has not finished. Run it again to resume, or pass overwrite=True to del", save)
    refused(md.FormatError, "Run it again to resume", load)
    assert len(md.build("s", samples(False), progress=False, backend="numpy")) == 3000
