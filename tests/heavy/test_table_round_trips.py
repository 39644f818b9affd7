"""Random tables and random stores, through Parquet, Arrow and Zarr and back. Each case is made from its seed."""

import decimal
import random
import subprocess
import sys
import warnings

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from support.formats import WATCH_MEMORY, assert_holds
from support.images import jpeg, png

import memmapdict as md
from memmapdict.formats import derived_entries, streamed_entries, table_export
from memmapdict.schema.dtypes import EXTENDED, PLAIN

NAMES = ["a", "b.c", "é ü", "0", "__key__", "null"]
TEXTS = ["", "é", 'a "b"\n\\', "\0", "null", "x" * 70]
VALUES = {
    pa.bool_(): [True, False],
    pa.int8(): [-128, 0, 127],
    pa.int64(): [-(2**63), 2**53 + 1],
    pa.uint64(): [0, 2**64 - 1],
    pa.float32(): [0.5, -1e10, float("inf")],
    pa.float64(): [0.1, 1e300],
    pa.string(): TEXTS,
    pa.binary(): [b"", b"\0\xff", b"a\0"],
    pa.timestamp("s"): [0, 1_700_000_000],
    pa.timestamp("us", "Europe/Paris"): [-1, 2**53 + 1],
    pa.duration("ms"): [-5, 7],
    pa.date32(): [0, 19_000],
    pa.date64(): [0, 86_400_000],
    pa.time32("s"): [0, 86_399],
    pa.time64("us"): [1, 2],
    pa.decimal128(7, 2): [decimal.Decimal("0.10"), decimal.Decimal("-99999.99")],
    pa.decimal128(30, 10): [decimal.Decimal("12345678901234567890.0123456789")],
}


@pytest.fixture(autouse=True)
def in_small_blocks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for module in (derived_entries, streamed_entries):
        monkeypatch.setattr(module, "BLOCK_BYTES", 600)
    monkeypatch.setattr(table_export, "_MOST_NUMBERS", 20)
    warnings.filterwarnings("ignore", ".* has nulls")


def some_type(rng, depth=0):
    match rng.randrange(7) if depth < 3 else None:
        case 0:
            return pa.list_(some_type(rng, depth + 1))
        case 1:
            return pa.struct([(name, some_type(rng, depth + 1)) for name in rng.sample(NAMES, rng.randint(1, 2))])
        case 2 if not depth:
            return pa.map_(rng.choice([pa.string(), pa.int8()]), some_type(rng, 2))
    return rng.choice(list(VALUES))


def some_value(rng, kind, nulls):
    if rng.random() < nulls:
        return None
    if pa.types.is_map(kind):
        return [(key, some_value(rng, kind.item_type, nulls)) for key in VALUES[kind.key_type][: rng.randrange(3)]]
    if pa.types.is_list(kind):
        return [some_value(rng, kind.value_type, nulls) for _ in range(rng.randrange(3))]
    if pa.types.is_struct(kind):
        return {part.name: some_value(rng, part.type, nulls) for part in kind}
    return rng.choice(VALUES[kind])


def some_table(rng):
    rows, columns = rng.choice([1, 2, 9]), {}
    for name in rng.sample(NAMES, 4):
        kind, nulls = some_type(rng), rng.choice([0, 0.3])
        columns[name] = pa.array([some_value(rng, kind, nulls) for _ in range(rows)], kind)
    codes = pa.array([rng.choice([0, 2, None]) for _ in range(rows)], rng.choice([pa.int8(), pa.int32()]))
    classes = rng.choice([["z", "unused", "a"], [5, 4, 3]])
    return pa.table(columns | {"kind": pa.DictionaryArray.from_arrays(codes, classes, ordered=rng.random() < 0.5)})


def unsized(kind):
    """Lists whose rows all have one length come back with that length in their type."""
    if pa.types.is_struct(kind):
        return pa.struct([(part.name, unsized(part.type)) for part in kind])
    is_list = pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind)
    return pa.list_(unsized(kind.value_type)) if is_list else kind


def convert(source, path, **options):
    return md.convert(source, path, backend="numpy", overwrite=True, **options)


def assert_comes_back(store, path):
    md.export(store, path, overwrite=True)
    with warnings.catch_warnings(action="error"):
        back = convert(path, "back")
    assert back.schema == store.schema and list(back.schema.fields) == list(store.schema.fields)
    for key, field in store.schema.fields.items():
        found, expected = (
            one.encoded(key) if field._has_image_codec else one[key] for one in (back[None], store[None])
        )
        for index in np.ndindex(1, *store.batch_size):
            if field.dtype == "json":
                assert found[index] == expected[index], key
            else:
                assert_holds({key: found[index]}, {key: expected[index]})


@pytest.mark.parametrize("seed", range(32))
def test_a_table_comes_back_from_a_store(seed):
    table = some_table(random.Random(seed))
    pyarrow.feather.write_feather(table, "in.arrow")
    store = convert("in.arrow", "store")
    for path in ("out.arrow", "out.parquet", *["out.zarr"] * (seed % 8 == 0)):
        assert_comes_back(store, path)
    found = pyarrow.feather.read_table("out.arrow")
    assert list(map(unsized, found.schema.types)) == table.schema.types
    assert found.to_pylist() == table.to_pylist() == pq.read_table("out.parquet").to_pylist()


def some_leaf(rng):
    """A field, and a function that makes a row of it."""
    numbers = np.random.default_rng(rng.randrange(1000))
    match rng.randrange(8):
        case 0:
            return {"dtype": "str", "doc": "a: b"}, lambda: rng.choice(TEXTS)
        case 1:
            return {"dtype": "bytes", "codec": rng.choice(["zstd", None])}, lambda: rng.choice(TEXTS).encode()
        case 2:
            return {"dtype": "json"}, lambda: rng.choice([None, "", 1.5, [1, "a"], {"a": {"b": None}}])
        case 3:
            shape = rng.choice([[8, 8, 3], [None, None, 3], [3, 8, 8]])
            field = {"dtype": "uint8", "shape": shape, "codec": rng.choice(["jpeg", "png"])}
            return field, lambda: rng.choice([jpeg, png])(8, 8, seed=rng.randrange(9))
    dtype = rng.choice([*PLAIN, *EXTENDED])
    shape = rng.choice([[], [], [2], [0], [2, 1, 3], [None], [None, 2], [2, None], [None, None]])
    least = int(shape == [None, None])  # an empty list does not say how long its items would be
    field = {
        "dtype": dtype,
        "shape": shape,
        "codec": rng.choice(["zstd", None, None]) if shape and 0 not in shape else None,
    }

    def row():
        values = 2 ** numbers.integers(0, 4, [rng.randint(least, 2) if size is None else size for size in shape])
        return values > 2 if dtype == "bool" else values * (1 - 2j) if "complex" in dtype else values

    return field, row


@pytest.mark.parametrize("seed", range(32))
def test_a_store_comes_back_from_a_file(seed):
    rng = random.Random(seed)
    batch = rng.choice([(), (0,), (1,), (7,), (3, 2)])
    leaves = {key: some_leaf(rng) for key in [("b.c",), ("é", "a"), ("é", "b", "0"), ("a",)]}
    leaves["label",] = {"dtype": rng.choice(["uint8", "int64"])}, lambda: rng.randrange(2)
    leaves["is_null", "label"] = {"dtype": "bool"}, lambda: False
    leaves["is_null", "gone"] = {"dtype": "bool"}, lambda: rng.random() < 0.5
    attrs = {"/label": {"classes": ["cat", "dog"]}, "/é": {"by": "me"}, "memmapdict": [1], "rate": float("inf")}
    schema = md.Schema({key: field for key, (field, _) in leaves.items()} | {"none": {}}, attrs=attrs)
    store = md.create("store", schema, batch, backend="numpy")
    for index in np.ndindex(*batch):
        store[index] = {key: row() for key, (_, row) in leaves.items()}
    if batch and batch[0] and seed % 3 == 0:
        store = md.concat([store[::-1], store.subset([0])], backend="numpy")
    for path in ("out.feather", "out.parquet", *["out.zarr"] * (seed % 4 == 0)):
        assert_comes_back(store, path)


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_a_hugging_face_dataset_comes_back(kind):
    label, files = datasets.ClassLabel(names=["cat", "dog"]), [jpeg(), png(), None]
    box = {"label": label, "corner": datasets.List(datasets.Value("float32"), 2)}
    features = {"image": datasets.Image(), "label": label, "tags": datasets.List(label), "boxes": datasets.List(box)}
    features |= {"crop": {"image": datasets.Image(), "label": label, "at": datasets.Value("timestamp[us]")}}
    images = [data and {"bytes": data, "path": None} for data in files]
    columns = {"image": images, "label": [1, -1, None], "tags": [[0, 1], [], [1]]}
    columns["boxes"] = [[{"label": 1, "corner": [0.5, 1.0]}], [], []]
    columns["crop"] = [{"image": images[0], "label": 0, "at": 5}] * 3
    dataset = datasets.Dataset.from_dict(columns, datasets.Features(features))
    dataset.to_parquet("in.parquet")
    md.export(convert("in.parquet", "store"), f"out.{kind}")
    found = datasets.load_dataset(kind, data_files=f"out.{kind}", split="train", cache_dir="cache")
    assert found.data.to_pylist() == dataset.data.to_pylist()
    assert found.features["boxes"].feature["label"] == label and found[0]["image"].size == (28, 20)
    assert all(found.features[name] == features[name] for name in ("image", "label", "tags", "crop"))


def test_exports_take_bounded_memory():
    md.create("store", {"x": "float64[1024]", "text": "str"}, 80_000, sparse=True).close()
    code = (
        f"import memmapdict as md, pyarrow.parquet, zarr\n{WATCH_MEMORY}\n"
        "for path in ('a.parquet', 'a.zarr'): md.export('store', path)\nprint(peak())"
    )
    assert int(subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, check=True).stdout) < 300e6
    assert pq.read_metadata("a.parquet").num_rows == 80_000
