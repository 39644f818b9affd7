"""Files, and the rows of other image leaves, are stored as they are."""

import re

import numpy as np
import pytest
from support.images import file_of, jpeg, picture, png, seen
from tensordict import NonTensorStack, TensorDict

import memmapdict as md
from memmapdict.batch import image_value
from memmapdict.batch.image_files import join_image_dicts, with_image_fields
from memmapdict.batch.values import value_for
from memmapdict.container.leaf import Leaf

FILES = [jpeg(seed=0), png(seed=1), jpeg(seed=2, mode="L"), jpeg(28, 20, seed=3, orientation=6)]
FIXED, VARIABLE = [20, 28, 3], [None, None, 3]


@pytest.fixture
def paths(tmp_path):
    found = [tmp_path / f"{number}.jpg" for number in range(len(FILES))]
    for path, file in zip(found, FILES, strict=True):
        path.write_bytes(file)
    return found


@pytest.fixture(params=[FIXED, VARIABLE], ids=["fixed", "variable"])
def shape(request):
    return request.param


def new(path, shape, batch_size=4, codec="jpeg", **options):
    schema = {"image": {"dtype": "uint8", "shape": shape, "codec": codec, **options}}
    return md.create(path, schema, batch_size, backend="numpy")


def files_in(store):
    return [row.tobytes() for block in store["image"]._encoded_blocks() for row in block.rows()]


def objects(items):
    array = np.empty(len(items), object)
    array[:] = items
    return array


FORMS = {
    "bytes": lambda paths: FILES,
    "buffers": lambda paths: (bytearray(FILES[0]), *map(memoryview, FILES[1:])),
    "paths": lambda paths: paths,
    "object array": objects,
    "NonTensorStack": lambda paths: NonTensorStack(*paths),
    "dicts with bytes": lambda paths: [{"bytes": file, "path": "gone.jpg"} for file in FILES],
    "dicts with paths": lambda paths: [{"bytes": None, "path": str(path)} for path in paths],
    "a dict of columns": lambda paths: {"bytes": [*FILES[:2], None, None], "path": list(map(str, paths))},
    "a leaf of bytes": lambda paths: md.save(paths[0].with_name("bytes"), {"x": FILES}, sync=False)["x"],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_stored_as_it_is(tmp_path, paths, shape, form):
    store, value = new(tmp_path / "store", shape), FORMS[form](paths)
    store[:] = {"image": value}
    store.extend({"image": value})
    assert files_in(store) == FILES * 2
    assert np.array_equal([store[row].read()["image"] for row in range(4)], [seen(file) for file in FILES])


def test_one_row_and_one_for_all(tmp_path, paths, shape):
    store = new(tmp_path / "store", shape)
    store[:] = {"image": paths[0]}
    store[1] = {"image": {"bytes": FILES[1], "path": None}}
    store["image"][2] = FILES[2]
    store.append({"image": paths[3]})
    assert files_in(store) == [*FILES[:3], FILES[0], FILES[3]]


def test_several_batch_dims(tmp_path, paths, shape):
    store = new(tmp_path / "store", shape, (2, 2))
    store[:] = {"image": [paths[:2], FILES[2:]]}
    store.extend({"image": objects(paths).reshape(2, 2)})
    store.extend(TensorDict({"image": NonTensorStack(NonTensorStack(*paths[:2]))}, (1, 2)))
    assert files_in(store) == FILES * 2 + FILES[:2]


def test_files_among_arrays_and_pillow_images(tmp_path, paths, shape):
    store = new(tmp_path / "store", shape, 0, "png")
    store.extend({"image": [picture(seed=5), paths[0], np.asarray(picture(seed=6)).astype(int), FILES[2]]})
    assert files_in(store)[1::2] == [FILES[0], FILES[2]]
    assert np.array_equal([store[0].read()["image"], store[2].read()["image"]], [picture(seed=5), picture(seed=6)])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (jpeg()[:-50], "it is cut off"),
        (b"", "it is empty"),
        (file_of(picture(), "WEBP"), "it is in the WebP format.*pass the array"),
        (jpeg(21, 28), r"it has shape \[21, 28, 3\]"),
    ],
    ids=["cut", "empty", "WebP", "too large"],
)
def test_an_error_names_key_item_and_file_and_nothing_is_written(tmp_path, paths, shape, content, message, monkeypatch):
    monkeypatch.setattr(image_value, "_MOST_FILES", 2)
    store = new(tmp_path / "store", shape, **({} if shape == FIXED else {"max_shape": FIXED}))
    paths[3].write_bytes(content)
    for write in (store.update_, store.extend):
        with pytest.raises(md.SchemaError, match=re.escape(f"'image': item 3 ('{paths[3]}'): ") + message):
            write({"image": paths})
    assert files_in(store) == [b""] * 4


def test_what_is_no_file(tmp_path, paths, shape):
    store = new(tmp_path / "store", shape)
    for value, message in [
        (list(map(str, paths)), "item 0: it is a str.*pathlib.Path"),
        (str(paths[0]), "it is a str.*pathlib.Path"),
        ([*paths[:3], {"bytes": None, "path": None}], "item 3: it has neither bytes nor a path"),
        ([*paths[:3], None], "item 3"),
        (paths[:3], "has 3 rows where 4"),
        ([paths] * 4, "a list of images, where one is needed"),
    ]:
        with pytest.raises(md.SchemaError, match=message):
            store[:] = {"image": value}
    paths[2].unlink()
    with pytest.raises(FileNotFoundError, match=r"'image': item 2: No such file.*2\.jpg"):
        store[:] = {"image": paths}


def test_many_files_are_read_a_block_at_a_time(tmp_path, paths, shape, monkeypatch):
    store, sizes, pack = new(tmp_path / "store", shape, 0), [], image_value.images.pack
    monkeypatch.setattr(image_value, "BLOCK_BYTES", 5000)
    monkeypatch.setattr(image_value.images, "pack", lambda field, items: sizes.append(len(items)) or pack(field, items))
    assert isinstance(store._plan.check({"image": paths * 25}, (-1,), 1 << 25)[0][0], image_value.ImageValue)
    store.extend({"image": paths * 25})
    assert files_in(store) == FILES * 25
    assert max(sizes) < 10
    field = store.schema["image"]
    blocks = list(value_for(("image",), field, paths[0], (30,)).stream())
    assert len(blocks) > 1
    assert [row.tobytes() for block in blocks for row in block.rows()] == FILES[:1] * 30


@pytest.mark.parametrize(
    ("source", "target", "kept"),
    [
        ("jpeg", "jpeg", True),
        ("jpeg", "png", True),
        ("png", "png", True),
        ({"name": "jpeg", "quality": 60}, "jpeg", True),
        ("png", "jpeg", False),
        ("jpeg", {"name": "jpeg", "quality": 60}, False),
    ],
)
def test_a_copy_keeps_the_bytes_unless_it_is_asked_to_shrink(tmp_path, shape, source, target, kept):
    first, second = new(tmp_path / "a", shape, 0, source), new(tmp_path / "b", shape, 4, target)
    first.extend({"image": FILES})
    second[:] = first
    second.extend(first[::-1])
    assert [ours == theirs for ours, theirs in zip(files_in(second), FILES + FILES[::-1], strict=True)] == [kept] * 8


def test_a_copy_between_fixed_and_variable_leaves_keeps_the_bytes(tmp_path):
    fixed, variable = new(tmp_path / "a", FIXED, 1), new(tmp_path / "b", VARIABLE, 0)
    fixed.extend({"image": FILES})
    variable.extend(fixed)
    fixed.extend(variable[1:])
    assert files_in(fixed) == [b"", *FILES, *FILES]
    assert np.array_equal(variable[0].read()["image"], np.zeros(FIXED))
    with pytest.raises(md.SchemaError, match="max_shape"):
        new(tmp_path / "c", VARIABLE, 0, max_shape=[9, 9, 3]).extend(variable)


def test_a_leaf_can_be_written_over_itself(tmp_path, shape):
    store = new(tmp_path / "store", shape, 0)
    store.extend({"image": FILES})
    assert isinstance(store["image"], Leaf)
    store[:] = store[::-1]
    assert files_in(store) == FILES[::-1]


def inferred(value, batch_dims=1):
    leaves = with_image_fields({("image",): value}, lambda key: True, batch_dims)
    return str(md.Schema.infer(leaves, batch_dims)["image"])


@pytest.mark.parametrize(
    ("value", "field"),
    [
        (FILES, "uint8[20, 28, 3]"),
        ([jpeg(mode="L"), jpeg(21, 28, "CMYK")], "uint8[null, null, 3]"),
        (NonTensorStack(*FILES), "uint8[null, null, 3]"),
        ([jpeg(mode="L"), png(mode="1")], "uint8[20, 28]"),
        ([png(mode="P"), png(9, 9, "L")], "uint8[null, null]"),
        ([png(mode="P"), png()], "uint8[20, 28, 3]"),
        ([png(mode="1")], "bool[20, 28]"),
        ([png(mode="I;16"), png(mode="L")], "uint16[20, 28]"),
        ([png(mode="RGBA"), png(mode="L")], "uint8[20, 28, 4]"),
        ([png(mode="RGBA"), jpeg()], "uint8[20, 28, 3]"),
        ([jpeg(), np.zeros((3, 20, 28), np.uint8)], "uint8[3, 20, 28]"),
        ([picture(), picture(9, 9)], "uint8[null, null, 3]"),
        ([np.zeros((5, 6), np.uint8)], "uint8[5, 6]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_field_is_inferred_from_headers(value, field):
    assert inferred(value) == field


def test_inference_from_paths(tmp_path, paths):
    paths[0].write_bytes(jpeg(icc_profile=bytes(100_000)))
    assert inferred(paths[0], 0) == inferred([paths[:2], paths[2:]], 2) == "uint8[20, 28, 3]"
    paths[1].write_text("Not found")
    for value, batch_dims, message in [
        (paths, 1, r"'image': item 1 \(.*1\.jpg'\): it is no JPEG or PNG"),
        (paths[0], 1, "needs a list"),
        ([FILES], 1, "a row is one image"),
        ([FILES, FILES[1:]], 2, "varies in dim 1"),
        (["a.jpg"], 1, "pathlib.Path"),
    ]:
        with pytest.raises(md.SchemaError, match=message):
            inferred(value, batch_dims)


def test_a_path_with_no_codec_is_told_of_one(tmp_path, paths):
    with pytest.raises(md.SchemaError, match='the key has the codec "jpeg"'):
        md.save(tmp_path / "store", {"image": paths})


def test_only_the_dict_of_an_image_is_joined():
    leaves = {
        ("a", "bytes"): b"1",
        ("a", "path"): None,
        ("b", "path"): "x",
        ("b", "size"): 1,
        ("c", "path"): np.ones(2),
    }
    joined = join_image_dicts(leaves, lambda key: True)
    assert joined.pop(("a",)) == {"bytes": b"1", "path": None}
    assert list(joined) == list(leaves)[2:]
    assert list(join_image_dicts(leaves, lambda key: False)) == list(leaves)
