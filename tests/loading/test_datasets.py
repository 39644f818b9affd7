"""Building from the datasets of other libraries, and from buffers."""

import collections

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from tensordict import TensorDict

import memmapdict as md

FEATURES = {
    "label": datasets.Value("int8"),
    "score": datasets.Value("float32"),
    "tokens": datasets.List(datasets.Value("uint16")),
    "grid": datasets.Array2D((1, 2), "uint8"),
    "meta": {"id": datasets.Value("uint32"), "name": datasets.Value("string")},
}
ROWS = [
    {"label": -n, "score": n / 4, "tokens": [60_000] * n, "grid": [[n, 255]], "meta": {"id": n, "name": str(n)}}
    for n in range(3)
]
SCHEMA = {
    "label": "int8",
    "score": "float32",
    "tokens": "uint16[null]",
    "grid": "uint8[1, 2]",
    "meta": {"id": "uint32", "name": "str"},
}


@pytest.fixture(scope="module")
def table():
    return datasets.Dataset.from_list(ROWS, datasets.Features(FEATURES))


def build(tmp_path, dataset, workers=0):
    return md.build(tmp_path / "store", dataset, workers, backend="numpy")


@pytest.mark.parametrize(
    "form",
    [
        lambda table: table,
        lambda table: table.with_format("numpy"),
        lambda table: table.to_iterable_dataset(),
        lambda table: torch.utils.data.Subset(table, range(3)),
    ],
)
def test_a_hugging_face_dataset_keeps_the_dtypes_of_its_features(tmp_path, table, form):
    store = build(tmp_path, form(table))
    assert store.schema == md.Schema(SCHEMA, 3)
    for key in ("label", "score", "tokens", "grid"):
        assert [row.tolist() for row in store[key]] == [row[key] for row in ROWS]


def test_a_column_has_its_feature_and_a_transform_its_own_dtypes(tmp_path, table):
    assert build(tmp_path / "column", table["label"]).schema == md.Schema({"data": "int8"}, 3)
    halved = table.with_transform(lambda batch: {"label": [label / 2 for label in batch["label"]]})
    assert build(tmp_path, halved)["label"].tolist() == [0, -0.5, -1]


@pytest.mark.parametrize(
    "dataset",
    [
        pd.Series([10, 20, 30]).iloc[[2, 0, 1]],
        pd.Series([0, 30, 10, 20], dtype="Int8")[1:],
        pd.Series([{"data": n} for n in (30, 10, 20)], index=list("abc")),
        pa.chunked_array([[30], [10, 20]]),
        collections.UserDict({2: 20, 0: 30, 1: 10}),
        TensorDict({"data": [30, 10, 20]}, 3),
    ],
)
def test_sample_i_is_the_item_at_position_i(tmp_path, dataset):
    assert build(tmp_path, dataset)["data"].tolist() == [30, 10, 20]


def test_the_rows_of_a_matrix_have_one_dim(tmp_path):
    assert build(tmp_path, np.eye(2).view(np.matrix))["data"].tolist() == [[1, 0], [0, 1]]


def filled(kind, path):
    """A buffer that has wrapped, and has the rewards 2 to 5."""
    buffer = kind(path, 4)
    for n in range(6):
        buffer.add({"obs": n, "reward": float(n), "next_obs": n + 1, "terminated": False, "truncated": False})
    return buffer


@pytest.mark.parametrize("kind", [md.ReplayBuffer, md.EpisodeBuffer])
def test_a_buffer_is_built_oldest_first_and_is_saved_as_advised(tmp_path, kind):
    buffer = filled(kind, tmp_path / "buffer")
    store = build(tmp_path, buffer)
    for write in (
        lambda: md.save(tmp_path / "saved", buffer),
        lambda: md.save(tmp_path / "saved", {"a": buffer}),
        lambda: md.save(tmp_path / "saved", kind(tmp_path / "empty", 4)),
        lambda: store.__setitem__("new", buffer),
    ):
        with pytest.raises(md.SchemaError, match=rf"{kind.__name__} is .*buffer.snapshot\(path\).*buffer\[:\]"):
            write()
    for copy in (store, md.save(tmp_path / "saved", buffer[:]), buffer.snapshot(tmp_path / "snapshot")[:]):
        assert (copy["reward"].tolist(), copy["next_obs"].tolist()) == ([2, 3, 4, 5], [3, 4, 5, 6])


def test_a_build_notices_that_its_buffer_lost_rows(tmp_path):
    class Busy(md.ReplayBuffer):
        def __getitem__(self, index):
            self.add(row := super().__getitem__(index))
            return row

    with pytest.raises(RuntimeError, match=r"lost rows.*snapshot"):
        build(tmp_path, buffer := filled(Busy, tmp_path / "buffer"))
    buffer.snapshot(tmp_path / "snapshot")
    store = md.build(tmp_path / "store", md.ReplayBuffer(tmp_path / "snapshot"), overwrite=True)
    assert store["reward"].tolist() == [3, 4, 5, 2]


COLUMNS = {"a": [1, 2, 3], "b": [4, 5, 6]}
ARROW, FRAME = pa.table(COLUMNS), pd.DataFrame(COLUMNS)
RECORDS = FRAME.to_dict("records")
HUB = datasets.Dataset.from_dict(COLUMNS)


@pytest.mark.parametrize(
    ("call", "given", "advice", "follow"),
    [
        (md.build, ARROW.to_batches(2), "to_pylist()", lambda p, d: md.build(p, (r for b in d for r in b.to_pylist()))),
        (md.build, COLUMNS, "md.save", md.save),
        (md.build, collections.UserDict(COLUMNS), "md.save", md.save),
        (md.build, dict(enumerate(RECORDS)), "dataset.values()", lambda path, by: md.build(path, by.values())),
        (md.build, datasets.DatasetDict(train=HUB), "dataset['train']", lambda path, d: md.build(path, d["train"])),
        (md.save, datasets.DatasetDict(train=HUB), "dataset['train']", lambda path, d: md.save(path, d["train"])),
        (md.build, torch.utils.data.DataLoader(RECORDS, 2), "its dataset", lambda path, d: md.build(path, d.dataset)),
        (md.build, lambda: RECORDS, "Call it", lambda path, function: md.build(path, function())),
    ],
)
def test_what_is_no_dataset_is_refused_with_a_way_that_works(tmp_path, call, given, advice, follow):
    with pytest.raises((TypeError, md.SchemaError)) as caught:
        call(tmp_path / "store", given)
    assert advice in str(caught.value)
    assert {key: leaf.tolist() for key, leaf in follow(tmp_path / "store", given).items()} == COLUMNS


def test_floats_that_a_format_has_rounded_do_not_pass_for_exact(tmp_path):
    table = datasets.Dataset.from_dict({"t": [1600000000.123]})
    assert md.build(tmp_path / "plain", table)["t"].tolist() == [1600000000.123]
    assert md.build(tmp_path / "rounded", table.with_format("torch"))["t"].dtype == torch.float32
