"""Parquet and Arrow, as pyarrow and pandas read an export. tests/heavy has the round trips of random tables."""

import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.cli import output
from support.images import jpeg, png

import memmapdict as md

pytestmark = pytest.mark.filterwarnings("ignore:.* has nulls")


@pytest.mark.parametrize(("path", "read"), [("a.parquet", pandas.read_parquet), ("a.feather", pandas.read_feather)])
def test_a_data_frame_comes_back(path, read):
    columns = {"n": pandas.array([2**60 + 1, None], "Int64"), "at": pandas.to_datetime(["2024-01-01", None], utc=True)}
    frame = pandas.DataFrame(columns | {"size": pandas.Categorical(["l", None], ["s", "l"], True), "by": ["é", None]})
    frame.to_parquet("in.parquet")
    store = md.convert("in.parquet", "a")
    md.export(store, path)
    pandas.testing.assert_frame_equal(read(path), frame)
    assert md.convert(path, "b").schema == store.schema
    output("export", "a", path, "--key", "n", "--overwrite")
    pandas.testing.assert_frame_equal(read(path), frame[["n"]])


def test_a_join_of_groups_json_and_images_of_both_kinds():
    files = {"jpeg": jpeg(), "png": png()}
    for codec, data in files.items():
        schema = {"obs": {"image": {"dtype": "uint8", "shape": [20, 28, 3], "codec": codec}}, "meta": "json"}
        md.create(codec, schema, 0).extend({"obs": {"image": [data]}, "meta": [{"a": 1} if codec == "png" else None]})
    md.export(md.concat(list(files)), "a.arrows")
    table = pa.ipc.open_stream("a.arrows").read_all()
    assert table["meta"].type == pa.json_() and table["meta"].to_pylist() == [None, '{"a":1}']
    assert table["obs"].to_pylist() == [{"image": {"bytes": data, "path": None}} for data in files.values()]
    assert list(md.convert("a.arrows", "b").encoded(("obs", "image"))[:]) == list(files.values())


def test_what_another_program_changed_is_read_as_it_is_now():
    half = np.ones((2, 2, 3), ml_dtypes.bfloat16)
    attrs = {"by": "me", "/at": {"type": "timestamp", "unit": "s"}, "/gone": {"unit": "m"}}
    md.export(md.save("a", dict.fromkeys("xy", half) | {"at": [[1, 2]] * 2, "gone": half}, [2, 2], attrs=attrs), "a.pq")
    table = pq.read_table("a.pq").slice(1).drop_columns(["gone", "at", "y"])
    table = table.append_column("y", pa.array([[0.1] * 3] * 3, table["x"].type)).append_column("at", [list("abc")])
    pq.write_table(table, "b.parquet")
    assert md.convert("b.parquet", "b").schema == md.Schema(
        {"x": "bfloat16[3]", "y": "float32[3]", "at": "str"}, batch_size=[3], attrs={"by": "me"}
    )


@pytest.mark.parametrize(
    ("rows", "meaning"),
    [
        ([0, 5], {"type": "category", "classes": ["a"]}),
        ([0, 2**40], {"type": "date", "unit": "D"}),
        ([{"a": 1}, None], {"arrow": "string"}),
    ],
)
def test_values_that_belie_their_attrs_are_refused_and_the_old_file_stays(rows, meaning):
    store = md.create("a", md.Schema({"x": "json" if "arrow" in meaning else "int64"}, attrs={"/x": meaning}), 0)
    store.extend({"x": rows})
    Path("a.parquet").write_text("old")
    with pytest.raises(md.SchemaError, match=r"'x' does not hold what attrs\['/x'\] says"):
        md.export(store, "a.parquet", overwrite=True)
    assert sorted(os.listdir()) == ["a", "a.parquet"] and Path("a.parquet").read_text() == "old"


def masked(**columns):
    return md.save("a", pa.table(columns), backend="numpy", sync=False)


def test_a_mask_is_taken_with_its_key_and_removed_with_it():
    store = masked(a=[1, None], g=[{"b": None}, {"b": 2}], c=[1, 2])
    assert list(md.convert("a", "b", keys=["a"]).schema.fields) == [("a",), ("is_null", "a")]
    del store["g", "b"]
    assert list(store["is_null"].keys()) == ["a"]
    del store["a"]
    assert set(md.open("a").keys()) == {"g", "c"}


@pytest.mark.parametrize(
    ("column", "written", "found"),
    [
        ([1, None, None], -1, -1),
        ([0.5, None, None], 0, 0),
        (pa.array(["x", None, None]).dictionary_encode(), 0, "x"),
        ([[1, 2], None, None], [0, 5], [0, 5]),
        ([b"x", None, None], b"y", b"y"),
    ],
)
def test_a_value_that_was_written_over_a_null_is_exported(column, written, found, monkeypatch):
    monkeypatch.setattr("memmapdict.formats.table_export.rows_in_block", lambda _: 1)
    store = masked(a=column, b=column)
    store[1] = {"a": written}
    with pytest.warns(RuntimeWarning, match="null in 'a' hold") as warned:
        md.export(store, "a.parquet")
    table = pq.read_table("a.parquet")
    assert table["a"].to_pylist()[1:] == [found, None] and table["b"].null_count == 2 and len(warned) == 1


def test_a_build_that_makes_floats_of_ints_keeps_their_nulls():
    md.export(md.build("a", pa.table({"a": [1, None]}), schema={"a": "float32", "is_null": {"a": "bool"}}), "a.pq")
    assert pq.read_table("a.pq")["a"].to_pylist() == [1, None]


def test_bins_and_periods_keep_their_meaning():
    frame = pandas.DataFrame({"bin": pandas.cut([1, 9], [0, 2]), "at": pandas.PeriodIndex(["2020-01", None], freq="M")})
    md.export(store := md.save("a", frame).rename_key_("at", "month"), "a.parquet")
    found = pandas.read_parquet("a.parquet")
    assert found["month"].equals(frame["at"]) and list(found["bin"].cat.categories) == ['{"left": 0, "right": 2}']
    again = md.convert("a.parquet", "b")
    assert again.schema == store.schema and again["bin"].tolist() == [0, -1]
