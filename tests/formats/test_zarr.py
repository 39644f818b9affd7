"""Zarr, as zarr writes it."""

import json
import os
import shutil
import sys
from pathlib import Path

import imagecodecs.numcodecs
import ml_dtypes
import numcodecs
import numpy as np
import pytest
import zarr
from support.cli import load, output
from support.formats import assert_holds
from support.images import jpeg

import memmapdict as md

X = np.random.default_rng(0).integers(1, 200, (10, 3, 4)).astype("f4")
IMAGES = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)


def convert(source, **options):
    return md.convert(source, "store", backend="numpy", overwrite=True, **options)


def zipped(folder, whole=False):
    return shutil.make_archive(folder, "zip", "." if whole else folder, folder if whole else None)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("packed", [str, zipped, lambda folder: zipped(folder, whole=True)])
def test_groups_arrays_and_attributes(version, packed, small_blocks):
    root = zarr.open_group("a.zarr", zarr_format=version, attributes={"fps": 10})
    root.create_array("obs/x", data=X, chunks=(4, 2, 4), attributes={"unit": "m"})
    root.create_array("big", data=X[:, 0, 0].astype(">i4"))
    root.create_array("text", shape=(10,), dtype=str, chunks=(3,))[:] = np.array(list("abcdéfghij"))
    store = convert(packed("a.zarr"))
    assert_holds(store, {"obs": {"x": X}, "big": X[:, 0, 0].astype("i4"), "text": list("abcdéfghij")})
    assert store.attrs == {"fps": 10, "/obs/x": {"unit": "m"}}


@pytest.mark.parametrize(
    "options", [{"zarr_format": 2, "order": "F", "chunks": (3, 3, 2)}, {"chunks": (2, 3, 4), "shards": (4, 3, 4)}]
)
def test_a_lone_array(options):
    zarr.create_array("a.zarr", data=X, **options)
    assert_holds(convert("a.zarr"), {"data": X})
    assert_holds(convert("a.zarr", axis=2), {"data": X.transpose(2, 0, 1)})
    with pytest.raises(md.FormatError, match=r"cannot be mapped: Zarr .* memmapdict convert"):
        md.open("a.zarr")


def diffusion_policy(path, codec=None):
    root = zarr.open_group(path, zarr_format=2)
    blosc = numcodecs.Blosc("zstd", shuffle=numcodecs.Blosc.BITSHUFFLE)
    root.create_array("data/action", data=X[:3], chunks=(2, 3, 4), compressors=blosc)
    root.create_array("data/img", data=IMAGES, chunks=(1, 32, 32, 3), compressors=codec or blosc)
    root.create_array("meta/episode_ends", data=np.array([2, 3]), compressors=None)
    return {"action": X[:3], "img": IMAGES, "episode": np.array([0, 0, 1])}


def test_diffusion_policy():
    expected = diffusion_policy("pusht.zarr")
    assert_holds(convert("pusht.zarr", episodes="meta/episode_ends"), expected)
    output("convert", zipped("pusht.zarr"), "b", "--episodes", "meta/episode_ends")
    assert_holds(load("b"), expected)


def test_the_videos_of_a_raw_recording_are_named():
    expected = diffusion_policy("raw/replay_buffer.zarr")
    os.makedirs("raw/videos/0")
    for source in ("raw", "raw/replay_buffer.zarr"):
        with pytest.warns(UserWarning, match="raw/videos, which are not read"):
            assert_holds(convert(source, episodes="meta/episode_ends"), expected)


@pytest.mark.parametrize(
    "codec", [imagecodecs.numcodecs.Jpegxl(lossless=True), imagecodecs.numcodecs.Jpeg2k(reversible=True)]
)
def test_image_codecs(codec, monkeypatch):
    monkeypatch.setitem(numcodecs.registry.codec_registry, codec.codec_id, type(codec))
    expected = diffusion_policy("umi.zarr", codec)
    del numcodecs.registry.codec_registry[codec.codec_id]
    with monkeypatch.context() as without:
        without.setitem(sys.modules, "imagecodecs.numcodecs", None)
        with pytest.raises(md.FormatError, match=r"'img' needs the codec .* \(pip install imagecodecs\)"):
            convert("umi.zarr", episodes="meta/episode_ends")
        assert len(convert("umi.zarr", episodes="meta/episode_ends", keys="action")) == 3
    assert_holds(convert(zipped("umi.zarr"), episodes="meta/episode_ends"), expected)
    os.truncate(chunk := "umi.zarr/data/img/1.0.0.0", os.path.getsize(chunk) // 2)
    with pytest.raises(md.FormatError, match="is damaged or cut off"):
        convert("umi.zarr", episodes="meta/episode_ends")


@pytest.mark.parametrize(
    "options",
    [
        {"zarr_format": 2, "compressors": numcodecs.Blosc()},
        {"zarr_format": 2, "compressors": numcodecs.Zlib()},
        {"zarr_format": 2, "compressors": numcodecs.LZ4()},
        {"zarr_format": 2, "compressors": None},
        {"compressors": zarr.codecs.BloscCodec()},
        {"compressors": zarr.codecs.GzipCodec()},
        {"shards": (10, 3, 4)},
        {},
    ],
)
def test_a_chunk_that_is_cut_or_absent(options):
    zarr.create_array("a.zarr", data=X, chunks=(5, 3, 4), **options)
    chunk = max(path for path in Path("a.zarr").rglob("*") if path.is_file() and path.name[0].isdigit())
    for size in (chunk.stat().st_size - 4, 10, 0):
        os.truncate(chunk, size)
        with pytest.raises(md.FormatError, match="'data' is damaged or cut off"):
            convert("a.zarr")
    assert not os.path.exists("store")
    chunk.unlink()
    with pytest.warns(UserWarning, match="'data' has no chunk .* is read as 0"):
        assert not convert("a.zarr")["data"][5:].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"compressor": {"id": "pickle"}}, "pickled Python objects, which are never loaded"),
        ({"compressor": {"id": "nothing"}}, "cannot be opened by zarr .*nothing"),
        ({"dtype": "<m8[M]", "fill_value": 0}, "has the dtype timedelta64"),
    ],
)
def test_an_array_that_cannot_be_read_is_named(change, message):
    root = zarr.open_group("a.zarr", zarr_format=2)
    for name in "xy":
        root.create_array(name, data=X)
    meta = Path("a.zarr/y/.zarray")
    meta.write_text(json.dumps(json.loads(meta.read_text()) | change))
    with pytest.raises(md.FormatError, match=f"'y' .*{message}"):
        convert("a.zarr")
    assert_holds(convert("a.zarr", keys="x"), {"x": X})


def test_a_folder_that_has_no_metadata_is_named():
    expected = diffusion_policy("a.zarr")
    os.remove("a.zarr/data/img/.zarray")
    with pytest.warns(UserWarning, match="'img' has no Zarr metadata"):
        store = convert("a.zarr", episodes="meta/episode_ends")
    assert_holds(store, {key: expected[key] for key in ("action", "episode")})


def test_the_extra_is_named(monkeypatch):
    zarr.create_array("a.zarr", data=X)
    monkeypatch.setitem(sys.modules, "zarr", None)
    monkeypatch.delitem(sys.modules, "memmapdict.formats.zarr", raising=False)
    with pytest.raises(ImportError, match=r"pip install 'memmapdict\[zarr\]'"):
        convert("a.zarr")


@pytest.mark.filterwarnings("ignore:The data type .* does not have a Zarr V3 specification")
@pytest.mark.parametrize("version", [2, 3])
def test_times_records_and_fixed_text(version):
    root = zarr.open_group("a.zarr", zarr_format=version)
    root.create_array("at", data=np.array(["2024-01-02T03", "NaT"], "M8[h]"), attributes={"by": "me"})
    root.create_array("day", data=np.array(["1970-02", "1971-01"], "M8[M]"))
    root.create_array("took", data=np.array([5, 6], ">m8[ms]"))
    root.create_array("pair", data=np.array([(1, "é"), (2, "")], [("n", "i2"), ("name", "U3")]))
    with pytest.warns(UserWarning, match="NaT in 'at'"):
        store = convert("a.zarr")
    times = {"at": np.array([1704164400, 0]), "day": np.array([31, 365]), "took": np.array([5, 6])}
    pair = {"n": np.array([1, 2], "i2"), "name": ["é", ""]}
    assert_holds(store, {**times, "pair": pair, "is_null": {"at": np.array([False, True])}})
    assert store.attrs == {
        "/at": {"by": "me", "type": "timestamp", "unit": "s"},
        "/day": {"type": "date", "unit": "D"},
        "/took": {"type": "duration", "unit": "ms"},
    }
    md.export(store, "b.zarr")
    for name in times:
        assert np.array_equal(zarr.open_array(f"b.zarr/{name}")[:], root[name][:], equal_nan=True)
    assert md.convert("b.zarr", "back").schema == store.schema


@pytest.mark.filterwarnings("ignore:The data type .* does not have a Zarr V3 specification")
def test_zarr_reads_an_export():
    files, tokens = [jpeg(seed=seed) for seed in range(2)], [np.arange(3), np.arange(1)]
    data = {"obs": {"x": X[:2], "image": files}, "tokens": tokens, "text": ["é", ""], "meta": [{"a": 1}, None]}
    fields = {"obs": {"x": "bfloat16[3, 4]", "image": "uint8[20, 28, 3]"}, "tokens": "int16[null]"}
    schema = md.Schema(fields | {"text": "str", "meta": "json"}, attrs={"fps": 10, "/obs/x": {"unit": "m"}})
    md.create("a", schema, 0, codec={("obs", "image"): "jpeg"}).extend(data)
    output("export", "a", "a.zarr")
    root = zarr.open_group("a.zarr", mode="r")
    assert root.attrs["fps"] == 10 and root["obs/x"].attrs["unit"] == "m"
    assert np.array_equal(root["obs/x"][:], X[:2].astype(ml_dtypes.bfloat16))
    found = [root[name][:].tolist() for name in ("obs/image", "text", "meta", "tokens/values", "tokens/offsets")]
    assert found == [files, ["é", ""], ['{"a":1}', "null"], [0, 1, 2, 0], [0, 3, 4]]
    zarr.open_array("a.zarr/obs/x", mode="r+")[0] = 1.001
    with pytest.raises(md.FormatError, match="exported from bfloat16, and now has values that this cannot hold"):
        convert("a.zarr")


def test_an_export_replaces_only_zarr():
    store = md.save("a", {"x": X})
    for _ in range(2):
        md.export(store, "a.zarr", overwrite=True)
    Path("a.zarr/notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="not a Zarr folder and nothing else"):
        md.export(store, "a.zarr", overwrite=True)
    with pytest.raises(md.SchemaError, match=r"each of '\.\.', 'a/b' has a name"):
        md.export(md.save("b", {"..": X, "a/b": X}), "b.zarr")


def test_a_time_that_was_written_over_a_null_is_exported():
    data = {"at": [[0, 0], [0, 42], [0, 0]], "is_null": {"at": [False, True, True]}}
    with pytest.warns(RuntimeWarning, match="null in 'at' hold"):
        md.export(md.save("a", data, attrs={"/at": {"type": "duration", "unit": "s"}}), "a.zarr")
    assert zarr.open("a.zarr")["at"][:].astype(str).tolist() == [
        ["0 seconds", "0 seconds"],
        ["0 seconds", "42 seconds"],
        ["NaT", "NaT"],
    ]


def test_text_with_nulls_is_exported_by_the_block(monkeypatch):
    store = md.create("a", {"text": "json"}, 0)
    store.extend({"text": [None, None, "é", None]})
    monkeypatch.setattr("memmapdict.batch.ragged.Ragged.rows", None)
    md.export(store, "a.zarr")
    assert zarr.open("a.zarr")["text"][:].tolist() == ["null", "null", '"é"', "null"]
