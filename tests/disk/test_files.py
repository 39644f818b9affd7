"""The files themselves: their names, and schemas written by hand over files that were there before."""

import os
import pickle
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.disk import contents, load

import memmapdict as md
from memmapdict.disk import names

HOSTILE = [
    *[
        "a/b",
        "..",
        ".",
        "/etc",
        "a\\b",
        "c:",
        "x.npy",
        "x",
        "x@values",
        "@checksums",
        "@draft",
        ".partial",
        "%2E",
        "+A",
    ],
    *["state", "State", "lock", "schema.yaml", "Obs", "obs", "CON", "nul.txt", "com1", "end.", "end ", " ", "a\nb"],
    *["naïve", "nai\u0308ve", "\x1b[2J", "é" * 500, "é" * 499 + "e"],
]
DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


def is_portable(name):
    return bool(re.fullmatch(r"[\w%+~@-]([\w%+~@.-]{0,140}[\w%+~@-])?", name, re.ASCII)) and not DEVICE.match(name)


@pytest.mark.parametrize("as_groups", [False, True])
def test_hostile_keys_reopen_distinct_and_stay_inside(tmp_path, as_groups):
    keys = [(name, name) if as_groups else (name,) for name in HOSTILE] + [("a", "b")]
    md.save(tmp_path / "store", {key: np.full(2, place) for place, key in enumerate(keys)}, sync=False, backend="numpy")
    store = load(tmp_path / "store")
    assert [int(store[key][0]) for key in keys] == list(range(len(keys)))
    assert os.listdir(tmp_path) == ["store"]
    found = list((tmp_path / "store").rglob("*"))
    assert all(is_portable(path.name) for path in found)
    assert len({str(path).lower() for path in found}) == len(found)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.sets(st.text("aA.%+~@2Enpy/ é", max_size=5) | st.text(max_size=150), min_size=2, max_size=12))
def test_no_two_names_meet_on_any_file_system(keys):
    found = [names.SCHEMA, names.STATE, names.LOCK]
    for key in keys:
        found += [names.folder((key,)), *(names.stem((key,)) + end for end in (".npy", "@values.npy"))]
    assert len({name.lower() for name in found}) == len(found)
    assert all(is_portable(name) and not name.startswith(names.OWN) for name in found)


def test_a_save_keeps_the_users_files_even_beside_a_damaged_schema(tmp_path):
    path = tmp_path / "store"
    md.save(path, {"a": {"x": np.ones(2)}}, backend="numpy")
    (path / "notes.txt").write_text("mine")
    (path / "schema.yaml").write_text("{")
    md.save(path, {"y": np.ones(2)}, overwrite=True, backend="numpy")
    assert set(os.listdir(path)) == {"notes.txt", "y.npy", "schema.yaml", "state", "lock"}


@pytest.fixture
def raw(tmp_path):
    """Writes a schema over `raw.bin`, which has three bytes and then twelve int16s."""
    path = tmp_path / "data"
    path.mkdir()
    (path / "raw.bin").write_bytes(b"abc" + np.arange(12, dtype="<i2").tobytes())
    (tmp_path / "outside.bin").write_bytes(bytes(27))

    def describe(field, head=""):
        (path / "schema.yaml").write_text(f"{head}\nfields:\n  x: {field}\n")
        return path

    return describe


RAW = "{dtype: int16, shape: [3], file: raw.bin, offset: 3}"


def test_raw_bytes_are_read_and_written_where_they_lie(raw):
    path = raw(RAW)
    before = contents(path)
    assert pickle.loads(pickle.dumps(load(path)))[[3, 0]]["x"].tolist() == [[9, 10, 11], [0, 1, 2]]
    md.verify(path)
    assert md.repair(path) == []
    assert contents(path) == before
    with load(path, "r+") as store:
        store[[0]] = {"x": -1}
        with pytest.raises(PermissionError, match=r"md\.save"):
            store.append({"x": 0})
    assert (path / "raw.bin").read_bytes()[:11] == b"abc" + b"\xff" * 6 + b"\3\0"
    assert contents(path).keys() == before.keys()
    assert load(raw(RAW, "batch_size: [2, 2]"))["x"].shape == (2, 2, 3)


def test_npy_files_need_no_file_option(raw):
    path = raw("bool[2]")
    np.save(path / "x.npy", np.array([[0, 1], [0, 5], [1, 1]], np.uint8).view(bool))
    assert load(path).batch_size == (3,)
    with pytest.raises(md.FormatError, match=r"bool above 1 in row 1$"):
        md.verify(path)
    with pytest.raises(md.FormatError, match="the file has"):
        load(raw("uint8[2]"))


@pytest.mark.parametrize(
    ("field", "head", "message"),
    [
        (RAW, "batch_size: 5", "needs 33 bytes, the file has 27"),
        ("{dtype: int16, file: raw.bin}", "", "not a whole number"),
        ("{dtype: int16, file: raw.bin, offset: 99}", "", "needs 99 bytes"),
        ("{dtype: int16, file: none.bin}", "", "leaf 'x' is missing"),
        ("{dtype: int16, file: raw.bin/x}", "", "leaf 'x' is missing"),
        ("{dtype: int16, file: " + "n" * 300 + "}", "", "leaf 'x' is missing"),
    ],
)
def test_a_schema_that_the_files_do_not_bear_out(raw, field, head, message):
    path = raw(field, head)
    before = contents(path)
    for mode in ("r", "r+"):
        with pytest.raises(md.FormatError, match=message):
            load(path, mode)
    assert contents(path) == before


@pytest.mark.parametrize("name", ["{outside}", "../outside.bin", "sub/../../outside.bin", "link", "up/outside.bin"])
def test_no_file_option_leaves_the_directory(raw, tmp_path, name):
    path = raw(f"{{dtype: uint8, file: '{name.format(outside=tmp_path / 'outside.bin')}'}}")
    os.symlink(tmp_path / "outside.bin", path / "link")
    os.symlink("..", path / "up")
    with pytest.raises((md.SchemaError, md.FormatError), match="directory"):
        load(path, "r+")


def test_links_that_stay_inside_are_followed(raw, tmp_path):
    path = raw("{dtype: uint8, file: link}")
    os.symlink("raw.bin", path / "link")
    os.symlink(path, tmp_path / "alias")
    assert len(load(tmp_path / "alias")) == 27
