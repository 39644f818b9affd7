"""`convert` with codecs, and compressed stores as the source of a copy or an export."""

import io
import os
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
from gymnasium import spaces
from PIL import Image
from support import minari
from support.formats import assert_holds
from support.lerobot import write_dataset

import memmapdict as md

RNG = np.random.default_rng(0)
FRAMES = RNG.integers(0, 256, (6, 16, 24, 3), np.uint8)
DATA = {
    "frames": FRAMES,
    "g": {"wave": RNG.random((6, 40), np.float32)},
    "tokens": [np.arange(size) for size in range(6)],
    "text": ["é" * size for size in range(6)],
    "label": np.arange(6),
}


def convert(source, path="out", **options):
    return md.convert(source, path, backend="numpy", overwrite=True, **options)


def save(path, data, **options):
    return md.save(path, data, backend="numpy", sync=False, **options)


def codecs(store):
    return {"/".join(key): str(field.codec) for key, field in store.schema.fields.items() if field.codec}


def file_of(pixels, kind="jpeg", **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def pixels_of(files, mode="RGB"):
    return [np.asarray(Image.open(io.BytesIO(file)).convert(mode)) for file in files]


def test_a_store_is_compressed_keeps_its_codecs_and_is_expanded(small_blocks):
    plain = save("plain", DATA, attrs={"a": 1})
    small = convert("plain", "small", codec={(): "zstd", "frames": "png", "text": "none"})
    assert codecs(small) == {"frames": "png", "g/wave": "zstd", "tokens": "zstd"}
    assert convert("small", "kept").schema == small.schema
    assert codecs(convert("small", "some", codec={"g/wave": "none"})) == {"frames": "png", "tokens": "zstd"}
    assert convert("small", "large", codec="none").schema == plain.schema
    for path in ("small", "kept", "some", "large"):
        assert_holds(md.open(path, backend="numpy"), DATA)
    assert "memmapdict/1" in Path("large/schema.yaml").read_text()


@pytest.mark.parametrize("batch_size", [(), (0,), (2, 3)])
def test_any_batch_size_is_compressed_and_expanded(batch_size, small_blocks):
    frames = FRAMES[: np.prod(batch_size, dtype=int)].reshape(*batch_size, *FRAMES.shape[1:])
    save("plain", data := {"a": frames, "b": frames, "empty": frames[..., :0]}, batch_size=batch_size)
    convert("plain", "small", codec={"a": "png", "b": "zstd", "empty": "zstd"})
    assert_holds(convert("small", "kept"), data)
    assert_holds(convert("kept", codec="none"), data)


def test_columns_of_a_file_become_compressed_rows(small_blocks):
    scipy.io.savemat("frames.mat", {"X": np.moveaxis(FRAMES, 0, -1)}, do_compression=True)
    assert_holds(convert("frames.mat", axis=-1, codec="png"), {"X": FRAMES})


def test_a_leaf_whose_rows_are_no_longer_its_images_loses_only_an_image_codec():
    convert(save("plain", {"a": FRAMES, "b": FRAMES}), "small", codec={"a": "png", "b": "zstd"})
    moved = convert("small", axis=1)
    assert codecs(moved) == {"b": "zstd"}
    assert_holds(moved, dict.fromkeys("ab", FRAMES.swapaxes(0, 1)))


def test_small_shards_share_a_dictionary():
    rows = RNG.integers(0, 256, (8192, 256), np.uint8)
    rows[:, 16:] = rows[0, 16:]
    for number, part in enumerate(np.split(rows, 32)):
        np.savez(f"part_{number}.npz", x=part)
    assert_holds(convert("part_", codec="zstd"), {"x": rows})
    assert len(np.load("out/x@dictionary.npy")) and len(np.load("out/x@values.npy")) < rows.nbytes * 0.8


def test_memory_is_bounded(monkeypatch):
    for module in ("entry_copier", "native"):
        monkeypatch.setattr(f"memmapdict.formats.{module}.BLOCK_BYTES", 1 << 18)
    md.create("zeros", {"x": "uint8[256, 256]"}, 100, sparse=True, backend="numpy")
    convert(md.open("zeros")[:1], "small", codec="png")  # which imports what it needs
    tracemalloc.start()
    try:
        convert(convert("zeros", "small", codec="png"), codec="none")
        assert tracemalloc.get_traced_memory()[1] < 3 << 20
    finally:
        tracemalloc.stop()


def test_image_files_pass_through_every_copy_of_a_store():
    files = [file_of(frame, quality=40) for frame in FRAMES]
    data = {"image": files, "done": np.arange(6) % 3 == 2}
    store = convert(save("files", data), "a", codec="jpeg")
    assert store.schema["image"].shape == (16, 24, 3)
    assert_holds(store, data | {"image": np.stack(pixels_of(files))})
    convert("a", "b")
    convert("a", "c", codec="png")
    for source, options, expected in [
        ("a", {"codec": "zstd"}, files),
        ("a", {"codec": "png"}, files),
        ("a", {"codec": {"name": "jpeg", "quality": 90}}, files),
        ("a", {"episodes": "done"}, files),
        (store[::-2], {}, files[::-2]),
        (["a", "b"], {}, files * 2),
        (["a", "c"], {"codec": "jpeg"}, files * 2),
        (["a", "b"], {"axis": 0}, files * 2),
        (["a", "b"], {"episodes": True}, files * 2),
    ]:
        assert convert(source, **options).encoded("image").tolist() == expected, options


def test_a_store_that_is_asked_for_another_jpeg_is_encoded_again():
    convert(save("plain", {"image": FRAMES}), "png", codec="png")
    fine = convert("png", "fine", codec="jpeg").encoded("image").tolist()
    coarse = convert("fine", codec={"name": "jpeg", "quality": 10}).encoded("image").tolist()
    assert {file[:2] for file in fine + coarse} == {b"\xff\xd8"} and len(coarse[0]) < len(fine[0])


def test_the_field_of_image_files_holds_them_all(small_blocks):
    files = [file_of(FRAMES[0, :, :, 0]), file_of(FRAMES[1], "png"), file_of(FRAMES[2, :9])]
    for number, file in enumerate(files):
        save(f"part_{number}", {"image": [file], "blob": [b"no image"], "vector": np.ones((1, 9), np.uint8)})
    store = convert("part_", axis=0, codec="jpeg")
    assert codecs(store) == {"image": "jpeg"} and store.schema["image"].shape == (None, None, 3)
    assert store.encoded("image").tolist() == files
    assert_holds(store.select("image"), {"image": pixels_of(files)})


def test_a_missing_image_stays_empty():
    store = convert(save("files", {"image": (files := [b"", file_of(FRAMES[0])])}), codec="jpeg")
    assert [row.shape for row in store["image"]] == [(0, 0, 3), (16, 24, 3)]
    assert convert("out", "again").encoded("image").tolist() == files


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ([file_of(FRAMES[0], "bmp")], "row 0: it is in the BMP format"),
        ([file_of(FRAMES[0])] * 2 + [b"text"], "row 2: it is no JPEG or PNG file"),
        ([file_of(FRAMES[0])] * 2 + [file_of(FRAMES[0])[:-99]], "row 2: it "),
    ],
    ids=["another format", "no image", "cut off"],
)
def test_a_bad_image_is_named(files, problem, small_blocks):
    with pytest.raises(md.SchemaError, match=f"files: 'image', {problem}"):
        convert(save("files", {"image": files}), codec={"image": "jpeg"})
    assert os.listdir() == ["files"]


@pytest.mark.parametrize("as_strings", [False, True])
def test_aloha_keeps_its_jpegs_without_their_padding(as_strings, small_blocks):
    red = np.broadcast_to(np.uint8([250, 0, 0]), FRAMES[0].shape)
    files = [file_of(np.ascontiguousarray(frame[..., ::-1])) for frame in (red, *FRAMES)]  # as OpenCV writes them
    for number, own in enumerate([files[:3], files[3:]]):
        padded = np.array(own, f"S{max(map(len, own)) + 5}")
        with h5py.File(f"episode_{number}.hdf5", "w") as file:
            file["observations/images/top"] = padded if as_strings else padded.view("u1").reshape(len(own), -1)
            file["action"], file["compress_len"] = np.ones((len(own), 2)), np.float32([list(map(len, own))])
            file.attrs["compress"] = True
    with pytest.warns(UserWarning, match=r"the codec jpeg, whose frames need flip\(-1\)"):
        store = convert("episode_", episodes=True, codec="jpeg")
    key = ("observations", "images", "top")
    assert store.encoded(key).tolist() == files and store[key].shape == (7, 16, 24, 3)
    assert np.allclose(store[key][0][..., ::-1], red, atol=3)
    assert convert("episode_0.hdf5", keys=[key], codec="jpeg").encoded(key).tolist() == files[:3]


@pytest.mark.parametrize("layout", ["hdf5", "arrow", "parquet"])
def test_minari_keeps_its_jpegs_for_obs_and_next_obs(layout, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    obs = spaces.Dict({"rgb": minari.IMAGE, "grey": spaces.Box(0, 255, (33, 32), np.uint8)})
    still = {"observations": {name: np.full((2, *space.shape), 90, np.uint8) for name, space in obs.items()}}
    folder = minari.write(layout, obs, change=lambda _, length: still if length == 1 else {}, jpeg_encoding=True)
    store = convert(folder, codec={"obs/rgb": "jpeg", ("obs", "grey"): "jpeg"})
    assert codecs(store).keys() == {"obs/rgb", "obs/grey", "next_obs/rgb", "next_obs/grey"}
    assert_holds(store, minari.steps_in(folder))  # noise that was encoded again would differ
    assert codecs(convert(folder, "other", codec={"obs": "jpeg", "next_obs": "none"})) == {"obs/rgb": "jpeg"}
    md.export(store, "again-v0", format="minari")
    assert_holds(store, minari.steps_in("again-v0"))


def test_lerobot_keeps_the_files_of_an_image_column():
    files = [file_of(frame, "png", compress_level=0) for frame in FRAMES]
    columns = {"still": files, "other": [file_of(frame, "bmp") for frame in FRAMES]}
    rows = {name: [{"bytes": file, "path": ""} for file in own] for name, own in columns.items()}
    store = convert(write_dataset("set", "v2.1", (2, 4), **rows), codec="png")
    assert store.encoded("still").tolist() == files
    assert_holds(store, convert("set", "plain").read())


@pytest.mark.parametrize("name", ["a.npz", "a.safetensors", "a.h5", "a.tdz", "a"])
def test_an_export_has_the_values_and_no_codec(name, small_blocks):
    keys = {"a.safetensors": ["frames", "g"], "a.npz": ["frames", "g", "text"]}.get(name, list(DATA))
    plain = save("plain", data := {key: DATA[key] for key in keys}, attrs={"a": [1]})
    md.export(convert(plain, "small", codec={(): "zstd", "frames": "png"}), name)
    assert_holds(back := convert(name), data)
    assert back.schema == plain.schema
    assert not any(b"codec" in file.read_bytes() for file in [Path(name), *Path(name).rglob("*")] if file.is_file())


def test_files_that_are_described_by_hand_have_no_codec():
    os.mkdir("mine")
    np.save("mine/x.npy", FRAMES)
    with pytest.raises(md.SchemaError, match="'x' has the codec zstd, but its file is read as it lies"):
        md.open("mine", schema={"x": {"dtype": "uint8", "shape": [16, 24, 3], "codec": "zstd"}})
    with pytest.raises(md.SchemaError, match="codec"):
        md.open("mine/x.npy", schema={"x": {"dtype": "uint8", "shape": [16, 24, 3], "codec": "zstd"}})
    Path("mine/schema.yaml").write_text("fields:\n  x: {dtype: uint8, shape: [16, 24, 3], codec: png}\n")
    with pytest.raises(md.SchemaError, match="'x' has the codec png, but its file is read as it lies"):
        md.open("mine")
