"""Each of Arrow's types, by every way in."""

import warnings
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.tables import fields_of, rows_of

import memmapdict as md

CUBES = np.arange(24, dtype=np.int16).reshape(2, 2, 3, 2).transpose(0, 2, 3, 1)
TEXTS = ["".join(map(chr, range(40))), None, 'a "b" \\ é\n']
LONG = "1.000000000000000000001"
DECIMAL = {"type": "decimal", "precision": 38, "scale": 21}


def tensors(kind, rows):
    return pa.ExtensionArray.from_storage(kind, pa.array(rows, kind.storage_type))


#: Three rows of a column; and its field, its rows, which of them are masked, and its meaning.
COLUMNS = {
    "half": (pa.array(np.float16([1, 0.5, np.nan])), "float16", [1, 0.5, "nan"]),
    "unsigned": (pa.array([2**64 - 1, None, 1], pa.uint64()), "uint64", [2**64 - 1, 0, 1], [1]),
    "float": (pa.array([float("nan"), None, 1], pa.float32()), "float32", ["nan", "nan", 1], [1]),
    "a.bool": (pa.array([None, True, False]), "bool", [False, True, False], [0]),
    "text": (pa.array(["é", "", "c"], pa.large_string()), "str", ["é", "", "c"]),
    "view": (pa.array(["a" * 20, "b", "c"], pa.string_view()), "str", ["a" * 20, "b", "c"]),
    "null text": (pa.array(TEXTS), "json", TEXTS, [], {"arrow": "string"}),
    "bytes": (pa.array([b"ab", None, b"\0\0"], pa.binary(2)), "bytes", [b"ab", b"", b"\0\0"], [1]),
    "nothing": (pa.nulls(3), "json", [None] * 3, [], {"arrow": "null"}),
    "json": (pa.array(['{"a": [1]}', None, "2"], pa.json_()), "json", [{"a": [1]}, None, 2]),
    "even": (pa.array([[1, 2], None, [3, 4]], pa.list_(pa.int8())), "int8[2]", [[1, 2], [0, 0], [3, 4]], [1]),
    "fixed": (pa.array([[1], [2], [3]], pa.list_(pa.uint8(), 1)), "uint8[1]", [[1], [2], [3]]),
    "uneven": (pa.array([[1], None, [2, 3]], pa.large_list(pa.int64())), "int64[null]", [[1], [], [2, 3]], [1]),
    "empty": (pa.array([[]] * 3, pa.list_(pa.int8())), "int8[null]", [[]] * 3),
    "boxes": (pa.array(rows := [[], [[1, 2]], [[3, 4], [5, 6]]]), "int64[null, 2]", rows),
    "grids": (pa.array(rows := [[[1]], [], [[2, 3], [4, 5]]]), "int64[null, null]", rows),
    "jagged": (pa.array(rows := [[], None, [[1], []]]), "json", rows, [], {"arrow": {"list": {"list": "int64"}}}),
    "holes": (pa.array(rows := [[1], [2], [None]]), "json", rows, [], {"arrow": {"list": "int64"}}),
    "words": (pa.array(rows := [["a", None], None, []]), "json", rows, [], {"arrow": {"list": "string"}}),
    "records": (
        pa.array([[{"a": b"x", "t": 7}], [None], []], pa.list_(pa.struct({"a": pa.binary(), "t": pa.date32()}))),
        "json",
        [[{"a": "eA==", "t": 7}], [None], []],
        [],
        {"arrow": {"list": {"struct": {"a": "binary", "t": {"type": "date", "unit": "D"}}}}},
    ),
    "hollow": (
        pa.array(rows := [{"a": 1}, None, {"a": None}]),
        "json",
        rows,
        [],
        {"arrow": {"struct": {"a": "int64"}}},
    ),
    "map": (
        pa.array([[("a", 1)], None, [("b", None)]], pa.map_(pa.string(), pa.int8())),
        "json",
        [{"a": 1}, None, {"b": None}],
        [],
        {"arrow": {"map": ["string", "int8"]}},
    ),
    "pairs": (
        pa.array([[], [(1, 2), (1, 3)], []], pa.map_(pa.int8(), pa.int8())),
        "json",
        [[], [[1, 2], [1, 3]], []],
        [],
        {"arrow": {"map": ["int8", "int8"]}},
    ),
    "tensor": (tensors(pa.fixed_shape_tensor(pa.int8(), [2, 1]), [[1, 2]] * 3), "int8[2, 1]", [[[1], [2]]] * 3),
    "permuted": (
        tensors(pa.fixed_shape_tensor(pa.int16(), [2, 3, 2], permutation=[1, 2, 0]), [range(12), range(12, 24)] * 2)[
            :3
        ],
        "int16[3, 2, 2]",
        CUBES[[0, 1, 0]].tolist(),
    ),
    "stamp": (
        pa.array([2**62 + 1, None, -1], pa.timestamp("ns", "Asia/Tokyo")),
        "int64",
        [2**62 + 1, 0, -1],
        [1],
        {"type": "timestamp", "unit": "ns", "timezone": "Asia/Tokyo"},
    ),
    "clock": (pa.array([1, 2, 3], pa.time32("ms")), "int32", [1, 2, 3], [], {"type": "time", "unit": "ms"}),
    "waits": (
        pa.array([[1], [], [2]], pa.list_(pa.duration("s"))),
        "int64[null]",
        [[1], [], [2]],
        [],
        {"type": "duration", "unit": "s"},
    ),
    "price": (
        pa.array([Decimal("1.1"), None, 10**16], pa.decimal128(38, 21)),
        "float64",
        [1.1, "nan", 1e16],
        [1],
        DECIMAL,
    ),
    "digits": (pa.array([Decimal(LONG)] * 3, pa.decimal128(38, 21)), "str", [LONG] * 3, [], DECIMAL),
    "category": (
        pa.DictionaryArray.from_arrays(pa.array([2, None, 0], pa.int8()), ["low", "mid", "high"], ordered=True),
        "int8",
        [2, -1, 0],
        [1],
        {"type": "category", "classes": ["low", "mid", "high"], "ordered": True},
    ),
}
TABLE = pa.table({name: column[0] for name, column in COLUMNS.items()})


def through_arrow(path, table, new=pa.ipc.new_file, **options):
    with new("a.arrow", table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, 2)
    return md.convert("a.arrow", path, backend="numpy")


def through_parquet(path, table):
    pq.write_table(table, "a.parquet", 2)
    return md.convert("a.parquet", path, backend="numpy")


WAYS = {
    "parquet": through_parquet,
    "feather": lambda path, table: through_arrow(path, table, compression="zstd"),
    "stream": lambda path, table: through_arrow(path, table, pa.ipc.new_stream),
    "save": lambda path, table: md.save(path, pa.concat_tables([table, table]).combine_chunks()[3:], backend="numpy"),
    "build": lambda path, table: md.build(path, table.to_batches()[0], backend="numpy"),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_type_keeps_its_values_and_its_meaning(way, small_pieces):
    with pytest.warns(UserWarning, match="nulls: 1 in 'unsigned', 1 in 'float'") as caught:
        store = WAYS[way]("store", TABLE)
    fields, rows, attrs = {}, {}, {}
    for name, (_, fields[name], rows[name], *rest) in COLUMNS.items():
        if rest and rest[0]:
            fields[f"is_null/{name}"], rows[f"is_null/{name}"] = "bool", [row in rest[0] for row in range(3)]
        attrs.update({f"/{name}": rest[1]} if rest[1:] else {})
    assert (fields_of(store), rows_of(store), dict(store.attrs), len(caught)) == (fields, rows, attrs, 1)


@pytest.mark.parametrize("way", ["parquet", "save", "build"])
def test_a_table_of_no_rows_has_its_fields(way):
    table = TABLE.select(["unsigned", "text", "fixed", "uneven", "tensor"]).slice(0, 0)
    store = WAYS[way]("store", table) if way == "parquet" else getattr(md, way)("store", table)
    assert list(fields_of(store).values()) == ["uint64", "str", "uint8[1]", "int64[null]", "int8[2, 1]"]
    assert len(store) == 0


def test_a_struct_is_a_group_and_a_null_one_is_null_in_each_leaf():
    table = pa.table({"a": [{"n": 1, "b": {"text": "x"}}, None, {"n": None, "b": {"text": "y"}}]})
    with pytest.warns(UserWarning, match=r"2 in \('a', 'n'\)"):
        store = through_parquet("store", table)
    assert rows_of(store) == {"a/n": [1, 0, 0], "a/b/text": ["x", None, "y"], "is_null/a/n": [False, True, True]}
    assert store.attrs["/a"] == store.attrs["/a/b"] == {"nullable": True}


def test_layouts_that_only_arrow_has():
    kind = pa.struct({"data": pa.list_(pa.int8()), "shape": pa.list_(pa.int32(), 2)})
    note = {"ARROW:extension:name": "arrow.variable_shape_tensor", "ARROW:extension:metadata": '{"permutation":[1,0]}'}
    columns = {
        "runs": pa.RunEndEncodedArray.from_arrays([2], [7]),
        "views": pa.ListViewArray.from_arrays([1, 0], [2, 1], [1, 2, 3]),
        "flags": tensors(pa.bool8(), [0, 5]),
        "numbers": pa.array([2.5, 0.5]).dictionary_encode(),
        "arrays": pa.array([{"data": [1, 2], "shape": [2, 1]}, {"data": [1, 2, 3, 4], "shape": [2, 2]}], kind),
    }
    schema = pa.table(columns).schema.set(4, pa.field("arrays", kind, metadata=note))
    for store in (md.save("saved", table := pa.table(columns, schema), backend="numpy"), through_arrow("b", table)):
        arrays = [[[1, 2]], [[1, 3], [2, 4]]]
        assert list(rows_of(store).values()) == [[7, 7], [[2, 3], [1]], [False, True], [0, 1], arrays]
        assert store.attrs["/numbers"] == {"type": "category", "classes": [2.5, 0.5], "of": "double"}


def test_a_dictionary_of_very_many_classes_gives_its_values(monkeypatch):
    monkeypatch.setattr("memmapdict.tables.categories.MOST_CLASSES", 2)
    table = pa.table({"id": pa.array(list("abc")).dictionary_encode(), "n": pa.array([5, 6, 7]).dictionary_encode()})
    store = md.save("store", table, backend="numpy")
    assert rows_of(store) == {"id": list("abc"), "n": [5, 6, 7]} and not store.attrs


UNFIT = {
    "'x' has values of the type 'month_day_nano": pa.table({"x": pa.array([(1, 2, 3)], pa.month_day_nano_interval())}),
    "'x' is the name of several columns": pa.table([[1], [2]], ["x", "x"]),
    "'x' has nulls, and a column has the name 'is_null'": pa.table({"x": pa.nulls(1, pa.int8()), "is_null": [1]}),
}


@pytest.mark.parametrize("message", UNFIT)
def test_what_cannot_be_stored_is_named_and_can_be_left_out(message, tmp_path):
    table = UNFIT[message].append_column("y", pa.array([3]))
    for call in (md.save, md.build):
        with pytest.raises(md.SchemaError, match=message):
            call("store", table)
    with pytest.raises(md.FormatError, match=f"{message}.*Choose the keys to take, from .*'y'"):
        through_arrow("store", table)
    assert not (tmp_path / "store").exists()
    with warnings.catch_warnings(action="error"):
        assert md.convert("a.arrow", "store", keys="y")["y"].tolist() == [3]


@pytest.mark.parametrize(
    "column", [pa.array(["{"], pa.json_()), pa.array([[("a", 1), ("a", 2)]], pa.map_(pa.string(), pa.int8()))]
)
@pytest.mark.parametrize("call", [md.save, md.build])
def test_a_value_that_is_wrong_names_its_column(call, column):
    with pytest.raises(md.SchemaError, match="'x'"):
        call("store", pa.table({"x": column}))
