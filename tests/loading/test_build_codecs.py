"""`codec=` for the calls that make a store: `save`, `create` and `build`."""

import io
import os

import numpy as np
import pytest
from PIL import Image
from support.loading import Samples, check_built

import memmapdict as md
from memmapdict.disk.compressor import Compressor


def codecs(store):
    return {key[-1]: str(field.codec) for key, field in store.schema.fields.items() if field.codec}


def picture(seed, shape=(16, 24, 3)):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def file_of(pixels, kind="JPEG"):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, quality=60)
    return file.getvalue()


def paths_of(folder, files):
    paths = [folder / f"{number}.jpg" for number in range(len(files))]
    for path, data in zip(paths, files, strict=True):
        path.write_bytes(data)
    return paths


def saved(path, columns, **options):
    return md.save(path, columns, sync=False, backend="numpy", **options)


def built(path, columns, **options):
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return md.build(path, rows, backend="numpy", **options)


WRITERS = pytest.mark.parametrize("write", [saved, built])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store"


@WRITERS
@pytest.mark.parametrize("form", ["path", "bytes", "dict"])
@pytest.mark.parametrize("codec", ["jpeg", {"image": "jpeg"}])
def test_files_are_stored_as_they_are(tmp_path, path, write, form, codec):
    files = [file_of(picture(0, (9, 9))), file_of(picture(1)), file_of(picture(2), "PNG")]
    given = {"path": paths_of(tmp_path, files), "bytes": files, "dict": [{"bytes": one, "path": None} for one in files]}
    store = write(path, {"image": given[form], "name": ["a", "b", "c"], "sound": [b"RIFF"] * 3}, codec=codec)
    assert codecs(store) == {"image": "jpeg"} and str(store.schema["image"]) == "uint8[null, null, 3]"
    assert store.encoded("image").tolist() == files
    assert np.array_equal(store["image"][2], picture(2))


@WRITERS
def test_jpeg_for_all_leaves_masks_exact(path, write):
    masks = [picture(seed, (16, 24)) for seed in range(2)]
    columns = {"image": [picture(0), picture(1)], "mask": masks, "file": [file_of(mask, "PNG") for mask in masks]}
    store = write(path, columns, codec="jpeg")
    assert codecs(store) == {"image": "jpeg", "file": "png"}
    assert np.array_equal(store[:].read()["file"], masks) and np.array_equal(store["mask"], masks)


@WRITERS
def test_what_is_wrong_with_a_file_is_said(tmp_path, path, write):
    good, bad = paths_of(tmp_path, [file_of(picture(0)), b"GIF89a"])
    with pytest.raises(md.SchemaError, match=r"'image'.*1\.jpg"):
        write(path, {"image": [good, bad]}, codec="jpeg")
    with pytest.raises(md.SchemaError, match=r"pathlib\.Path"):
        write(path, {"image": [str(good)]}, codec={"image": "jpeg"})
    with pytest.raises(md.SchemaError, match=r'the codec "jpeg" or "png"'):
        write(path, {"image": [good]})
    with pytest.raises(md.SchemaError, match=r"no key 'imag'\. Did you mean 'image'"):
        write(path, {"image": [good]}, codec={"imag": "jpeg"})
    assert not path.exists()


@WRITERS
def test_pillow_images_are_encoded(path, write):
    store = write(path, {"image": [Image.fromarray(picture(seed)) for seed in range(2)]}, codec="png")
    assert codecs(store) == {"image": "png"} and np.array_equal(store["image"], [picture(0), picture(1)])


@WRITERS
def test_pillow_images_are_read_as_their_files_would_be(path, write):
    images = [Image.fromarray(picture(1)).convert(mode) for mode in ("RGB", "CMYK", "P", "L", "YCbCr", "RGB")]
    wanted = [np.asarray(image.convert("RGB")) for image in images]
    images[-1].getexif()[0x0112], wanted[-1] = 3, wanted[-1][::-1, ::-1]
    assert np.array_equal(write(path, {"image": images}, codec="png")["image"], wanted)


@WRITERS
def test_a_palette_among_jpegs_is_no_mask(path, write):
    palette = Image.fromarray(picture(1)).convert("P")
    palette.save(file := io.BytesIO(), "PNG")
    store = write(path, {"image": [file_of(picture(0, (16, 24))), file.getvalue()]}, codec={"image": "jpeg"})
    assert np.array_equal(store["image"][1], palette.convert("RGB"))


def test_the_default_quality_by_name_keeps_the_files(path):
    store = saved(path, {"image": (files := [file_of(picture(0))])}, codec="jpeg")
    copy = saved(path.parent / "copy", store, codec={"image": {"name": "jpeg", "quality": 90}})
    assert copy.encoded("image").tolist() == files


def test_a_missing_image_is_named(path):
    with pytest.raises(md.SchemaError, match=r"'image': item 1: it is None"):
        saved(path, {"image": [file_of(picture(0)), None]}, codec={"image": "jpeg"})


def test_save_of_files_checks_the_batch_size(path):
    files = [file_of(picture(seed)) for seed in range(4)]
    with pytest.raises(md.SchemaError, match=r"'image' has \[4\] and 'label' has \[3\]"):
        saved(path, {"image": files, "label": [1, 2, 3]}, codec="jpeg")
    store = saved(path, {"image": [files[:2], files[2:]]}, batch_size=(2, 2), codec="jpeg")
    assert store["image"].shape == (2, 2, 16, 24, 3) and store[1].encoded("image").tolist() == files[2:]


def test_a_copy_keeps_codecs_and_files_unless_told_otherwise(tmp_path, path):
    files = [file_of(picture(0, (9, 9))), file_of(picture(1))]
    plain = saved(tmp_path / "plain", {"image": files, "x": np.ones((2, 40))}, attrs={"a": 1})
    first = saved(path, plain, codec={"image": "jpeg", "x": "zstd"})
    first["again"] = first["image"]
    assert first.attrs == {"a": 1} and str(first.schema["image"]) == "uint8[null, null, 3]"
    for number, data in enumerate((first, {key: first[key] for key in ("image", "x", "again")})):
        copy = saved(tmp_path / str(number), data)
        assert codecs(copy) == {"image": "jpeg", "again": "jpeg", "x": "zstd"}
        assert copy.encoded("image").tolist() == copy.encoded("again").tolist() == files
    expanded = saved(tmp_path / "expanded", first, codec="none")
    assert (expanded.path / "schema.yaml").read_text().startswith("format: memmapdict/1")
    assert np.array_equal(expanded["image"][1], first["image"][1])


def test_create_takes_a_codec_over_that_of_its_schema(path):
    store = md.create(path, {"a": {"dtype": "uint8[8, 8]", "codec": "png"}, "b": "str"}, 2, codec={"b": "zstd"})
    assert codecs(store) == {"a": "png", "b": "zstd"} and not store[:].read()["a"].any()


def test_workers_compress_without_the_lock(path, tmp_path, monkeypatch):
    def encode(self, column, *arguments, encode=Compressor.encode):
        if isinstance(column, np.ndarray):
            (tmp_path / f"{os.getpid()}.{arguments[1:] == ()}").touch()
        return encode(self, column, *arguments)

    monkeypatch.setattr(Compressor, "encode", encode)
    store = md.build(path, Samples(300), 2, codec={"image": "zstd", "boxes": "zstd", "meta": "zstd"}, backend="numpy")
    check_built(store, 300)
    assert set(codecs(store)) == {"image", "boxes", "name"}
    assert len(list(tmp_path.glob("*.False"))) == 3 and not list(tmp_path.glob("*.True"))


@pytest.mark.parametrize("schema", [None, {"x": "float64[40]"}])
def test_a_resume_needs_the_same_codec(path, schema):
    rows = [{"x": np.full(40, float(number))} for number in range(30)]
    with pytest.raises(md.SchemaError, match="sample 20"):
        md.build(path, [*rows[:20], {}, *rows[21:]], schema=schema, codec="zstd")
    for other in (None, "none", {"name": "zstd", "level": 9}):
        with pytest.raises(md.SchemaError, match=r"20 rows .* with the codec zstd, and not"):
            md.build(path, rows, schema=schema, codec=other)
    assert md.build(path, rows, schema=schema, codec={"x": "zstd"})["x"][:, 0].tolist() == list(range(30))


@pytest.mark.parametrize("as_file", [file_of, np.asarray])
def test_a_resume_notices_another_first_image_and_only_that(path, as_file):
    images = [as_file(picture(seed)) for seed in range(20)]
    stopped = [*images[:18], None, None]
    for _ in range(2):
        with pytest.raises(md.SchemaError, match="sample 18"):
            md.build(path, stopped, codec="jpeg")
    with pytest.warns(RuntimeWarning, match="sample 0 has changed"):
        md.build(path, images[::-1], codec="jpeg")


@pytest.mark.parametrize(("late", "field"), [((9, 9), "uint8[null, null]"), ((16, 24, 3), "uint8[16, 24, 3]")])
def test_a_late_size_or_colour_widens_the_field_and_keeps_the_files(path, late, field):
    files = [file_of(picture(seed, (16, 24) if seed != 20 else late)) for seed in range(24)]
    rows = [{"image": file, "x": np.ones(4 + (number > 19))} for number, file in enumerate(files)]
    with pytest.warns(RuntimeWarning, match="sample 20 is unlike"):
        store = md.build(path, rows, codec={"image": "jpeg", "x": "zstd"})
    assert str(store.schema["image"]) == field and codecs(store) == {"image": "jpeg", "x": "zstd"}
    assert store.encoded("image").tolist() == files
    assert [len(x) for x in store["x"].tolist()] == [4] * 20 + [5] * 4


@pytest.mark.parametrize("workers", [0, 2])
def test_a_schema_takes_files_and_arrays_mixed(tmp_path, path, workers):
    files = [file_of(picture(seed), "PNG") for seed in range(30)]
    rows = [(one if number % 3 else picture(number), number) for number, one in enumerate(paths_of(tmp_path, files))]
    schema = {"image": {"dtype": "uint8[3, 16, 24]", "codec": "png"}, "label": "int64"}
    rows = [(np.moveaxis(image, 2, 0) if isinstance(image, np.ndarray) else image, label) for image, label in rows]
    store = md.build(path, rows, workers, schema=schema, backend="numpy")
    assert np.array_equal(np.moveaxis(store.read()["image"], 1, 3), [picture(seed) for seed in range(30)])


@pytest.mark.parametrize(("name", "option", "small", "large"), [("png", "level", 9, 0), ("jpeg", "quality", 10, 99)])
def test_an_option_changes_the_size(tmp_path, name, option, small, large):
    data = {"image": picture(0)[None] // 64 * 64}
    stores = [saved(tmp_path / str(value), data, codec={"name": name, option: value}) for value in (small, large)]
    assert len(stores[0].encoded("image")[0]) < len(stores[1].encoded("image")[0])
