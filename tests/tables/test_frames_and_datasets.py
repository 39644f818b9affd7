"""pandas' and Hugging Face's tables, through `save` and `build`."""

import os
from datetime import UTC, date, datetime, time
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support.tables import fields_of, image_file, pixels_of, rows_of

import memmapdict as md


@pytest.fixture(params=[md.save, md.build])
def store_of(request):
    return lambda table, **options: request.param("store", table, overwrite=True, backend="numpy", **options)


def test_the_columns_of_a_frame(store_of):
    frame = pd.DataFrame(
        {
            0: np.float32([1, np.nan]),
            "count": pd.array([None, 2**60 + 1], "Int64"),
            "text": pd.Series(["a", np.nan], dtype=object),
            "size": pd.Categorical(["s", "l"], ["s", "m", "l"], ordered=True),
            "bin": pd.cut([1, 3], [0, 2, 4]),
            "when": pd.to_datetime([1, 2], unit="s", utc=True).as_unit("s"),
            "month": pd.period_range("1970-02", periods=2, freq="M"),
            "lists": [[np.nan], [1.0, 2.0]],
            "grids": [None, np.ones((1, 2), np.uint8)],
        }
    )
    with pytest.warns(UserWarning, match="1 in 'count', 1 in 'grids'"):
        store = store_of(frame)
    assert list(zip(fields_of(store).values(), rows_of(store).values(), strict=True))[:9] == [
        ("float32", [1, "nan"]),
        ("int64", [0, 2**60 + 1]),
        ("json", ["a", None]),
        ("int8", [0, 2]),
        ("int8", [0, 1]),
        ("int64", [1, 2]),
        ("int64", [1, 2]),
        ("float64[null]", [["nan"], [1, 2]]),
        ("uint8[1, 2]", [[[0, 0]], [[1, 1]]]),
    ]
    assert store.attrs["/bin"]["classes"][1] == {"left": 2, "right": 4} and store.attrs["/month"] == {"period": "M"}
    assert store.attrs["/when"] == {"type": "timestamp", "unit": "s", "timezone": "UTC"}


FRAME = pd.DataFrame({"a": [5, 6], "b": ["x", "y"]})


@pytest.mark.parametrize(
    ("frame", "index"),
    [
        (FRAME, {}),
        (FRAME.set_axis([0, 1]), {}),
        (FRAME.set_axis(range(3, 5)), {"index": [3, 4]}),
        (FRAME.set_axis([7, 1]), {"index": [7, 1]}),
        (FRAME.rename_axis("id"), {"id": [0, 1]}),
        (FRAME.set_index("a", drop=False), {}),
        (FRAME.set_index(["b", "a"]), {}),
        (FRAME.set_index([[1, 1], ["p", "q"]]), {"level_0": [1, 1], "level_1": ["p", "q"]}),
    ],
)
def test_an_index_is_kept_unless_it_only_counts(frame, index):
    assert rows_of(md.save("store", frame, backend="numpy")) == index | FRAME.to_dict("list")
    if frame.index.name not in frame:
        frame.to_parquet("a.parquet")
        for other in (md.convert("a.parquet", "a", backend="numpy"), md.save("b", pa.table(frame), backend="numpy")):
            assert list(rows_of(other).items()) == list(rows_of(md.open("store", backend="numpy")).items())


@pytest.mark.parametrize(
    ("second", "index"), [(range(2), None), (range(2, 4), None), (range(5, 7), [0, 1, 5, 6]), ([9, 3], [0, 1, 9, 3])]
)
def test_the_index_of_shards(second, index):
    FRAME.to_parquet("part-0.parquet")
    FRAME.set_axis(second).to_parquet("part-1.parquet")
    assert rows_of(md.convert("part-", "a", backend="numpy")).get("index") == index


@pytest.mark.parametrize(
    ("cells", "why"),
    [
        ([date(2020, 1, 1), datetime(2020, 1, 1, 12, 30)], "mixes date and datetime"),
        (["x", None, b"y"], "mixes bytes and str"),
        ([[{"a": "x"}, None], [{"a": b"y"}, {}]], "mixes bytes and str"),
        ([datetime(2020, 1, 1), 5], "mixes datetime and int"),
        ([datetime(2020, 1, 1), datetime(2020, 1, 1, tzinfo=UTC)], "time zone"),
        ([time(1, tzinfo=UTC)], "time zone"),
        ([pd.Timestamp(1)], "nanoseconds"),
        ([np.full((1, 1), 2**53 + 1), np.ones((1, 1))], "not in range"),
    ],
)
def test_objects_that_one_type_would_change_are_refused(cells, why):
    with pytest.raises(md.SchemaError, match=f"'c' has the dtype object.*{why}"):
        md.save("a", pd.DataFrame({"c": pd.Series(cells, dtype=object)}))


def test_objects_of_one_kind_are_taken():
    cells = {"at": [datetime(1970, 1, 1), pd.Timestamp(1000), pd.NaT], "data": [b"a", bytearray(b"b"), np.bytes_(b"c")]}
    with pytest.warns(UserWarning, match="1 in 'at'"):
        assert md.save("a", pd.DataFrame(cells, dtype=object))["at"].tolist() == [0, 1, 0]


def test_a_named_index_that_has_no_column_in_the_file_is_kept():
    (frame := FRAME.set_axis(pd.RangeIndex(4, 0, -2, name="id"))).to_parquet("a.parquet")
    assert md.convert("a.parquet", "a")["id"].tolist() == md.save("b", pa.table(frame))["id"].tolist() == [4, 2]


def test_levels_of_names_are_groups_and_a_frame_that_cannot_be_stored_says_why():
    frame = pd.DataFrame({("obs", "x"): [1], ("obs", "y"): ["a"], ("reward", ""): [0.5]})
    assert rows_of(md.save("store", frame, backend="numpy")) == {"obs/x": [1], "obs/y": ["a"], "reward": [0.5]}
    with pytest.raises(md.SchemaError, match=r"'a' twice.*reset_index"):
        md.save("b", FRAME.rename_axis("a"))
    with pytest.raises(md.SchemaError, match=r"'c' has the dtype object.*astype\(str\)"):
        md.save("b", FRAME.assign(c=[1, "x"]))


def test_the_other_arguments_of_save():
    assert md.save("store", FRAME, 2, sync=False, attrs={"seed": 1}).attrs == {"seed": 1}
    with pytest.raises(md.SchemaError, match=r"batch_size is \[3\], but the table has 2 rows"):
        md.save("b", FRAME, 3)
    with pytest.raises(FileExistsError):
        md.save("store", FRAME)


NAMES = {"classes": ["cat", "dog"]}
FEATURES = {
    "label": datasets.ClassLabel(names=NAMES["classes"]),
    "tags": datasets.List(datasets.ClassLabel(names=NAMES["classes"])),
    "grid": datasets.Array2D((None, 2), "float16"),
    "note": datasets.Value("string"),
}
COLUMNS = {
    "label": [0, 1, -1, 1, 0, 0],
    "tags": [[n % 2] * n for n in range(6)],
    "grid": [[[n, 0.5]] * (1 + n % 2) for n in range(6)],
    "note": [None, *"abcde"],
}


@pytest.fixture(scope="module")
def dataset():
    whole = datasets.Dataset.from_dict(COLUMNS, datasets.Features(FEATURES))
    return datasets.concatenate_datasets([whole.select(range(2)), whole.select(range(2, 6))])


@pytest.mark.parametrize(
    ("form", "rows", "names"),
    [
        (lambda dataset: dataset.with_format("pandas"), range(6), list(COLUMNS)),
        (lambda dataset: dataset.select([5, 0, 3, 3, 1, 2]), [5, 0, 3, 3, 1, 2], list(COLUMNS)),
        (lambda dataset: dataset.select([4, 1]).with_format("torch", ["tags", "label"]), [4, 1], ["label", "tags"]),
    ],
)
def test_a_dataset_has_the_rows_and_columns_that_it_shows(store_of, dataset, form, rows, names, monkeypatch):
    monkeypatch.setattr("memmapdict.tables.table.PIECE_BYTES", 64)
    monkeypatch.setattr(datasets.Dataset, "_getitem", None)  # it is not read by row
    store = store_of(form(dataset))
    assert rows_of(store) == {name: [COLUMNS[name][row] for row in rows] for name in names}
    assert store.attrs["/label"] == store.attrs["/tags"] == NAMES
    assert fields_of(store).get("grid") in (None, "float16[null, 2]")


def test_a_transform_goes_by_row_and_so_does_a_stream(store_of, dataset):
    doubled = dataset.with_transform(lambda batch: {"twice": [2 * label for label in batch["label"]]})
    assert rows_of(store_of(doubled)) == {"twice": [0, 2, -2, 2, 0, 0]} and os.listdir() == ["store"]
    assert md.build("stream", dataset.select_columns("label").to_iterable_dataset()).attrs == {"/label": NAMES}


def test_a_saved_dataset_converts_without_what_was_cached_in_it(dataset):
    datasets.DatasetDict(train=dataset).save_to_disk("saved", num_shards={"train": 2})
    Path("saved/train/cache-1.arrow").write_bytes(Path("saved/train/data-00000-of-00002.arrow").read_bytes())
    store = md.convert("saved/train", "store", backend="numpy")
    assert rows_of(store) == COLUMNS and store.attrs["/tags"] == NAMES
    with pytest.raises(md.FormatError, match=r"several datasets.*saved/train"):
        md.convert("saved", "all")
    os.remove("saved/dataset_dict.json")
    assert len(md.convert("saved", "all")) == len(dataset)


def photos(files, **options):
    return datasets.Dataset.from_dict({"photo": files}, datasets.Features({"photo": datasets.Image(**options)}))


@pytest.mark.parametrize("codec", [None, "png", {"photo": {"name": "jpeg", "quality": 30}}])
def test_images_stay_the_files_that_they_are(codec):
    files = [image_file("jpeg"), None, image_file("png", 10)]
    photos(files).to_parquet("a.parquet")
    calls = [lambda: md.save("a", photos(files), codec=codec), lambda: md.convert("a.parquet", "b", codec=codec)]
    for call in [*calls, lambda: md.build("c", photos(files), codec=codec or "jpeg")]:
        with pytest.warns(UserWarning, match="1 in 'photo'"):
            store = call()
        assert store.encoded("photo").tolist() == [files[0], b"", files[2]]
        assert store["is_null", "photo"].tolist() == [False, True, False] and store.attrs["/photo"] == {"type": "image"}


def test_lists_of_images_are_exported_as_such():
    features = datasets.Features({"photos": datasets.List(datasets.Image())})
    md.export(md.save("a", datasets.Dataset.from_dict({"photos": [[image_file("png")], []]}, features)), "a.arrows")
    found = datasets.Dataset.from_file("a.arrows")
    assert found.features == features and found[0]["photos"][0].size == (9, 8)


def test_images_become_pixels_in_a_build_with_no_codec_and_with_the_codec_none():
    files = [image_file("jpeg"), image_file("png"), image_file("bmp")]
    for store in (md.build("a", photos(files)), md.save("b", photos(files), codec="none")):
        assert fields_of(store) == {"photo": "uint8[8, 9, 3]"} and not store.schema["photo"].codec
        assert store["photo"].tolist() == list(map(pixels_of, files))
    assert md.build("c", photos(files).with_format("torch"))["photo"].shape == (3, 3, 8, 9)


def test_images_that_lie_in_files_of_their_own_or_are_damaged():
    Path("a.jpg").write_bytes(file := image_file("jpeg"))
    store = md.save("store", dataset := photos(["a.jpg"]))
    assert store.encoded("photo").tolist() == [file] and store.schema["photo"].codec.name == "jpeg"
    dataset.to_parquet("a.parquet")
    with pytest.raises(md.FormatError, match=r"row 0.*only the path 'a.jpg'.*md.save"):
        md.convert("a.parquet", "b")
    with pytest.raises(md.SchemaError, match=r"'photo'.*row 1.*damaged"):
        md.save("b", photos([file, b"no image"]))


TABLE = pa.table(
    {"n": [1, 2, 300, 4], "boxes": [[], [[1, 2]], [], []], "tag": pa.array(list("abab")).dictionary_encode()}
)
SCHEMA = {"n": "int16", "boxes": "float32[null, 2]", "tag": "str"}


def test_a_schema_and_keys_in_a_build():
    store = md.build("a", TABLE, schema=SCHEMA | {"is_null": {"n": "bool"}}, codec="zstd", backend="numpy")
    assert fields_of(store) == SCHEMA | {"is_null/n": "bool"}
    assert rows_of(store) == TABLE.to_pydict() | {"is_null/n": [False] * 4}
    store = md.build("b", TABLE, schema={"boxes": "json"}, keys=["boxes"], backend="numpy")
    assert rows_of(store) == {"boxes": TABLE["boxes"].to_pylist()}
    for table, options, message in [
        (TABLE, {"keys": ["box"]}, "no column 'box'.*Did you mean 'boxes'"),
        (TABLE, {"schema": {"n": "int16"}}, "has 'boxes', which the schema lacks"),
        (TABLE, {"schema": SCHEMA | {"m": "bool"}}, "lacks 'm'"),
        (TABLE, {"schema": SCHEMA | {"boxes": "float32[null, 3]"}}, r"sample 0: 'boxes' is float32\[null, 3\]"),
        (pa.table({"n": [1, None]}), {"schema": {"n": "int8"}}, r"nulls in 'n'.*\('is_null', 'n'\)"),
    ]:
        with pytest.raises(md.SchemaError, match=message):
            md.build("c", table, overwrite=True, **options)


def test_a_build_keeps_the_rows_before_one_that_does_not_fit_and_resumes():
    with pytest.raises(md.SchemaError, match=r"sample 2: .*300"):
        md.build("store", TABLE, schema=(schema := SCHEMA | {"n": "int8"}))
    with pytest.raises(md.SchemaError, match="another dataset"):
        md.build("store", TABLE[:3], schema=schema)
    mended = TABLE.set_column(0, "n", pa.array([1, 9, 3, 4]))
    with pytest.warns(RuntimeWarning, match="'n' of sample 1 has changed"):
        assert md.build("store", mended, schema=schema)["n"].tolist() == [1, 2, 3, 4]
