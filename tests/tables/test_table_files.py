"""Shards and folders of Parquet and Arrow files."""

import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.cli import error, output
from support.tables import fields_of, image_file, rows_of

import memmapdict as md


def write(path, metadata=None, **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    table = pa.table(columns, metadata=metadata)
    if not path.endswith(".arrow"):
        return pq.write_table(table, path)
    with pa.ipc.new_file(path, table.schema) as writer:
        return writer.write_table(table)


def convert(source, path="store", **options):
    return md.convert(source, path, backend="numpy", overwrite=True, **options)


def category(codes, classes, ordered=False):
    return pa.DictionaryArray.from_arrays(pa.array(codes, pa.int8()), classes, ordered=ordered)


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_shards_that_differ_give_one_store(suffix, monkeypatch):
    monkeypatch.setattr("memmapdict.formats.table_files._MOST_FOOTER_BYTES", 1)  # only the first is kept
    first, last = f"data/part-2.{suffix}", f"data/part-10.{suffix}"
    write(first, n=pa.array([1], pa.int8()), l=[[1, 2]], c=category([0], ["b"]), t=[None], s=[{"a": 1}])
    write(f"data/part-3.{suffix}", other=pa.array([], pa.string()))
    write(last, c=category([1, 0], ["b", "a"]), n=[None, 300], l=[[3], []], t=["x", "y"], s=[{"a": 2, "b": "z"}] * 2)
    for stray in (
        "_SUCCESS",
        "README.md",
        f".part-2.{suffix}.crc",
        f"_temporary/part-4.{suffix}",
        f"cache-{0:016}.arrow",
    ):
        Path("data", stray).parent.mkdir(exist_ok=True)
        Path("data", stray).write_text("not, a table\n")
    expected = {"n": [1, 0, 300], "l": [[1, 2], [3], []], "c": [0, 1, 0], "t": [None, "x", "y"], "s/a": [1, 2, 2]}
    expected |= {"s/b": [None, "z", "z"], "is_null/n": [False, True, False]}
    for source in ("data", "data/part-", f"data/p*.{suffix}", [first, last]):
        with pytest.warns(UserWarning, match="1 in 'n'") as caught:
            store = convert(source)
        assert (rows_of(store), store.attrs["/c"]["classes"], len(caught)) == (expected, ["b", "a"], 1)
    output("merge", first, last, "-o", "merged")
    output("convert", "data", "converted")
    assert rows_of(md.open("merged", backend="numpy")) == rows_of(md.open("converted", backend="numpy")) == expected
    assert "int64[3]" in output("info", "data") and "memmapdict convert" in error("show", "data")
    for source in ("data", first):
        with pytest.raises(md.FormatError, match=f"cannot be mapped.*memmapdict convert .*{source}"):
            md.open(source)


def test_classes_are_joined_in_their_order_and_outgrow_their_codes():
    def joined(*dictionaries, ordered=True):
        for at, classes in enumerate(dictionaries):
            write(f"{at}.arrow", c=category(range(len(classes)), classes, ordered))
        store = convert([f"{at}.arrow" for at in range(len(dictionaries))])
        meaning = store.attrs["/c"]
        assert [meaning["classes"][code] for code in store["c"]] == [name for one in dictionaries for name in one]
        return "".join(meaning["classes"])[:3], meaning.get("ordered"), store.schema["c"].dtype

    assert joined(list("lh"), list("lmh")) == ("lmh", True, "int8")
    assert joined(list("lh"), list("hl")) == ("lh", None, "int8")
    assert joined(*([f"{side}{n}" for n in range(100)] for side in "ab"), ordered=False)[2] == "int16"
    write("1.arrow", c=category([0] * 100, ["z"]))
    assert "stand for other classes" in error("merge", "0.arrow", "1.arrow", "--stack", "-o", "stacked")


def labels(*names):
    return {
        "huggingface": f'{{"info":{{"features":{{"x":{{"_type":"ClassLabel","names":{list(names)}}}}}}}}}'.replace(
            "'", '"'
        )
    }


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"x": ["a"]}, "'x' is string in .*1.parquet, and int64 before it"),
        ({}, "'x' is not in .*1.parquet"),
        ({"x": [0], "metadata": labels("b", "a")}, "'x' has other class names in .*1.parquet"),
        ({"x": [0.5]}, "'x'.*9007199254740993"),
    ],
)
def test_shards_that_do_not_fit_together_are_named(second, message):
    write("data/0.parquet", labels("a", "b"), x=[2**53 + 1], y=[1])
    write("data/1.parquet", y=[2], **second)
    with pytest.raises(md.FormatError, match=message):
        convert("data")
    assert convert("data", keys="y")["y"].tolist() == [1, 2]


def test_the_folders_of_partitions_give_columns():
    write("a.parquet/year=10/code=a%2Fb/000000_0", n=[2])
    write("a.parquet/year=9/code=007/part.parquet", n=[0, 1])
    write("a.parquet/year=11/code=__HIVE_DEFAULT_PARTITION__/part.parquet", n=[3])
    for source in ("a.parquet", "a.parquet/*/*/*", "a.parquet/year=*"):
        assert rows_of(convert(source)) == {
            "n": [0, 1, 2, 3],
            "year": [9, 9, 10, 11],
            "code": ["007", "007", "a/b", None],
        }
    assert rows_of(convert("a.parquet/year=9")) == {"n": [0, 1], "code": ["007", "007"]}


def test_the_names_of_partitions_are_utf_8():
    write("a/city=S%C3%A3o/part.parquet", n=[0])
    assert rows_of(convert("a"))["city"] == ["São"]
    write("a/city=S%E3o/part.parquet", n=[0])
    with pytest.raises(md.FormatError, match=r"city=S%E3o.* not UTF-8"):
        convert("a")


def test_keys_bring_their_masks_and_the_others_are_not_read():
    write("a.parquet", a=[{"n": 1, "m": None}, {"n": None, "m": 2}], b=[None, 1], c=[1, 2])
    assert rows_of(convert("a.parquet", keys="c")) == {"c": [1, 2]}
    with pytest.warns(UserWarning, match=r"nulls: 1 in \('a', 'n'\)\."):
        assert rows_of(convert("a.parquet", keys=["a/n"])) == {"a/n": [1, 0], "is_null/a/n": [False, True]}
    with pytest.raises(KeyError, match="Did you mean 'c'"):
        convert("a.parquet", keys="cc")


def test_a_wide_file_is_not_opened_again_for_each_column(monkeypatch):
    write("a.parquet", **{f"c{n}": [n] for n in range(20)})
    opened, real = [], pq.ParquetFile
    monkeypatch.setattr(pq, "ParquetFile", lambda *file, **options: opened.append(1) or real(*file, **options))
    assert convert("a.parquet")["c19"].tolist() == [19] and len(opened) == 1


def test_episodes_by_file_and_by_flags():
    write("data/episode_0.parquet", task=category([0, 0], ["push"]), done=[True, False])
    write("data/episode_1.parquet", task=category([0], ["lift"]), done=[True])
    for source in ("data", "data/episode_"):
        store = convert(source, episodes=True, keys="task")
        assert rows_of(store) == {"task": [0, 0, 1], "episode": [0, 0, 1]}
        assert store.attrs["episodes"] == {"source": ["episode_0.parquet", "episode_1.parquet"]}
        assert store.attrs["/task"]["classes"] == ["push", "lift"]
        store = convert(source, episodes="done")
        assert store["episode"].tolist() == [0, 1, 1] and store.attrs["/task"]["classes"] == ["push", "lift"]
        with pytest.warns(UserWarning, match="named as an episode"):
            convert(source)


def test_codecs_compress_columns_and_take_files_as_they_are():
    files = [image_file("jpeg"), image_file("png", 10)]
    write("a.parquet", photo=files, x=[[0.5] * 64] * 2)
    store = convert("a.parquet", codec={"photo": "jpeg", "x": "zstd"})
    assert store.encoded("photo").tolist() == files and store.schema["x"].codec.name == "zstd"
    assert fields_of(store) == {"photo": "uint8[null, null, 3]", "x": "float64[64]"}


def test_a_table_beside_other_data_is_not_taken_for_it():
    write("data/index.parquet", n=[9])
    for n in range(2):
        np.savez(f"data/{n}.npz", x=[n])
    assert rows_of(convert("data")) == {"x": [0, 1]}


def test_what_may_be_the_wrong_files_is_warned_of_or_refused():
    write("hub/data/train-00000-of-00002.parquet", n=[0])
    write("hub/data/test-00000-of-00001.parquet", n=[1])
    with pytest.warns(RuntimeWarning, match="1 of the 2 shards"), pytest.warns(UserWarning, match="splits test, train"):
        assert len(convert("hub")) == 2
    write("hub/copy.arrow", n=[0])
    with pytest.raises(md.FormatError, match="both Parquet and Arrow"):
        convert("hub")
    os.mkdir("hub/_delta_log")
    with pytest.raises(md.FormatError, match="Delta table"):
        convert("hub")


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_a_damaged_shard_is_named(suffix):
    for n in range(3):
        write(f"data/{n}.{suffix}", text=["healthy"])
    path = Path(f"data/1.{suffix}")
    whole = path.read_bytes()
    for damaged, message in [
        (b"", "empty"),
        (whole[:-9], "interrupted"),
        (whole.replace(b"healthy", b"\xffealthy"), "UTF8"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ]:
        path.write_bytes(damaged)
        with pytest.raises(md.FormatError, match=f"1.{suffix}.*{message}"):
            convert("data")
    assert os.listdir() == ["data"]
