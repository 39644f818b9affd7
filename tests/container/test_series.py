"""The columns of pandas and Arrow as values."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import memmapdict as md

LONG = 2**53 + 1
COLUMNS = {
    "text": (pd.Series(["é", "b"], dtype="string"), "str", ["é", "b"]),
    "default text": (pd.Series(["a", ""]), "str", ["a", ""]),
    "labels": (pd.Series(["y", "x"], dtype="category"), "str", ["y", "x"]),
    "numbered labels": (pd.Series([7, 5], dtype="category"), "int64", [7, 5]),
    "Int64": (pd.Series([LONG, 2], dtype="Int64"), "int64", [LONG, 2]),
    "UInt8": (pd.array([1, 2], "UInt8"), "uint8", [1, 2]),
    "boolean": (pd.Series([True, False], dtype="boolean"), "bool", [True, False]),
    "reordered": (pd.Series([10, 20]).iloc[::-1], "int64", [20, 10]),
    "index": (pd.Index(["a", "b"]), "str", ["a", "b"]),
    "vectors": (pd.Series([np.ones(2, "f4")] * 2), "float32[2]", [[1, 1], [1, 1]]),
    "tokens": (pd.Series([[1], [2, 3]]), "int64[null]", [[1], [2, 3]]),
    "backed by Arrow": (pd.Series([1, 2], dtype="int16[pyarrow]"), "int16", [1, 2]),
    "Arrow": (pa.chunked_array([[1], [2]], pa.int8()), "int8", [1, 2]),
    "Arrow text": (pa.array(["a", "b"]).dictionary_encode(), "str", ["a", "b"]),
    "Arrow lists": (pa.array([[1], [2, 3]], pa.list_(pa.int32())), "int32[null]", [[1], [2, 3]]),
}


def listed(leaf):
    return [row.tolist() if hasattr(row, "tolist") else row for row in leaf]


def test_columns_are_saved_added_and_written_by_position(tmp_path):
    columns = {name: column for name, (column, _, _) in COLUMNS.items()}
    store = md.save(tmp_path / "s", columns, sync=False, backend="numpy")
    store["new"] = columns
    store["last"] = columns["Int64"]
    store.extend({**columns, "new": columns, "last": columns["Int64"]})
    for name, (column, _, expected) in COLUMNS.items():
        store.zero_()[2:].set_(name, column)
        assert listed(store[name][2:]) == expected
    store[:2] = columns
    assert {name: str(md.Schema.infer(columns)[name]) for name in columns} == {n: c[1] for n, c in COLUMNS.items()}
    for name, (_, field, expected) in COLUMNS.items():
        assert (str(store.schema[name]), str(store.schema["new", name])) == (field, field)
        assert listed(store[name][:2]) == expected


def test_a_frame_is_saved_as_a_dict_of_its_columns(tmp_path):
    frame = pd.DataFrame({name: COLUMNS[name][0] for name in ("default text", "labels", "Int64")})
    store = md.save(tmp_path / "s", dict(frame), sync=False)
    assert {name: leaf.tolist() for name, leaf in store.items()} == frame.to_dict("list")
    assert md.Schema.infer(dict(frame[["default text", "Int64"]][:0]))["default text"].dtype == "str"


@pytest.mark.parametrize(
    "column",
    [
        *[pd.Series([1, None], dtype=dtype) for dtype in ("Int64", "boolean", "int64[pyarrow]", "category")],
        pd.Series(["a", None]),
        pd.Series([[1], [None]], dtype=pd.ArrowDtype(pa.list_(pa.int64()))),
        *[pa.array(items) for items in ([1, None], ["a", None], [[1], [None]], [[1.0], None])],
    ],
)
def test_a_null_never_becomes_a_number(tmp_path, store, column):
    for write in (
        lambda: md.save(tmp_path / "s", {"x": column}),
        lambda: md.save(tmp_path / "s", {"x": [column]}),
        lambda: store.__setitem__(("new", "x"), column),
        lambda: store[:2].set_("x", column),
        lambda: store["x"].__setitem__((slice(2), 0), column),
    ):
        with pytest.raises(md.SchemaError, match=r"'x'.*cannot hold nulls, and this column has 1\."):
            write()


def test_a_null_among_floats_is_nan(tmp_path):
    columns = {"a": pd.Series([0.5, None], dtype="Float32"), "b": pa.array([0.5, None], pa.float32())}
    for leaf in md.save(tmp_path / "s", columns, sync=False, backend="numpy").values():
        np.testing.assert_array_equal(leaf, np.array([0.5, np.nan], "f4"), strict=True)


def test_a_frame_of_ints_and_floats_keeps_its_ints(tmp_path):
    store = md.create(tmp_path / "s", {"x": "int64[2]"}, 1).set_("x", pd.DataFrame({"a": [LONG], "b": [1.0]}))
    assert store["x"].tolist() == [[LONG, 1]]
