"""Handles and tensors in pickles, in other processes, and in torch's DataLoader."""

import copy
import multiprocessing
import pickle
import shutil
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from support import container as c
from torch.utils.data import ConcatDataset, DataLoader, Subset, random_split

import memmapdict as md
from memmapdict.engine.row_map import RowMap

pytestmark = pytest.mark.filterwarnings("ignore:.*worker processes in total")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_handles_and_tensors_stay_on_their_files_in_another_process(tmp_path, method):
    store = md.save(tmp_path / "s", {"n": np.zeros(4, int), "wide": np.zeros((4, 10_000))})
    leaf = store["n"]
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    child = context.Process(target=c.write_through, args=(theirs,))
    child.start()
    theirs.close()
    with ours:
        for item in (store, leaf, leaf[2:], store[::-2], store.subset([3])["n"], md.stack([store[:1], store[1:2]])):
            ours.send(item)
            answer = ours.recv()
        ours.send(None)
    child.join()
    assert answer == [[3], [4]] and leaf.tolist() == [3, 4, 3, 5]
    leaf[0] = 2
    assert np.load(store.path / "n.npy")[0] == 2
    assert all(len(ForkingPickler.dumps(item)) < 1000 for item in (store, store[1:], store["wide"]))


def test_a_pickle_keeps_its_length_mode_and_store(store):
    data, leaf, frozen = pickle.dumps(store), pickle.dumps(store["n"]), pickle.dumps(md.open(store.path)["x"].T)
    store.append(store[0])
    assert (len(pickle.loads(data)), len(pickle.loads(data).refresh())) == (6, 7)
    assert pickle.loads(frozen).tolist() == store["x"][:6].T.tolist()
    with pytest.raises(PermissionError):
        pickle.loads(frozen).zero_()
    md.save(store.path, store, overwrite=True)
    for stale in (data, leaf):
        with pytest.raises(md.FormatError, match="replaced"):
            pickle.loads(stale)


def test_torch_save_writes_the_rows_themselves(tmp_path):
    data = torch.arange(40_000.0).reshape(-1, 4)
    store = md.save(tmp_path / "s", {"x": data})
    torch.save(store["x"][:2], tmp_path / "part.pt")
    torch.save({"x": store["x"], "column": store["x"][:, 1]}, tmp_path / "all.pt")
    copy.deepcopy(store["x"]).zero_()
    assert torch.equal(store["x"], data)
    store.close()
    shutil.rmtree(store.path)
    part, everything = (torch.load(tmp_path / name, weights_only=True) for name in ("part.pt", "all.pt"))
    assert type(part) is torch.Tensor and torch.equal(part, data[:2]) and (tmp_path / "part.pt").stat().st_size < 4000
    assert torch.equal(everything["x"], data) and torch.equal(everything["column"], data[:, 1])


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_dataloader_with_workers(mixed, method):
    dataset = md.concat([mixed, mixed.path])
    batches = list(DataLoader(dataset, 3, shuffle=True, num_workers=1, multiprocessing_context=method))
    assert sorted(row for batch in batches for row in batch["n"].tolist()) == [0, 0, 1, 1, 2, 2, 3, 3]
    for batch in batches:
        expected = mixed[batch["n"]]
        assert list(batch["g", "text"]) == list(expected["g", "text"])
        assert torch.equal(batch["tokens"].values(), expected["tokens"].values())
        assert torch.equal(batch.get("mask").tolist()[0], expected.get("mask").tolist()[0])


DATASETS = {
    "store": (lambda store: store, [0, 1, 2, 3, 4, 5]),
    "Subset": (lambda store: Subset(store, torch.tensor([5, 0, 0, 2])), [5, 0, 0, 2]),
    "random_split": (lambda store: random_split(store, [4, 2], torch.Generator().manual_seed(0))[0], [2, 5, 3, 0]),
    "ConcatDataset": (lambda store: ConcatDataset([store[4:], md.open(store.path)]), [4, 5, 0, 1, 2, 3, 4, 5]),
    "both": (lambda store: Subset(ConcatDataset([store, md.open(store.path)[::-1]]), [6, 1, 7, 2]), [5, 1, 4, 2]),
}


@pytest.mark.parametrize("name", DATASETS)
def test_a_dataloader_gathers_once_a_batch(store, backend, monkeypatch, name):
    make, rows = DATASETS[name]
    calls, gather = [], RowMap.gather
    monkeypatch.setattr(RowMap, "gather", lambda *arguments: calls.append(1) or gather(*arguments))
    batches = list(DataLoader(make(md.open(store.path, "r+", backend=backend)), batch_size=3))
    assert [row for batch in batches for row in batch["n"].tolist()] == rows
    assert len(calls) == len(batches) and store["n"].tolist() == list(range(6))


def test_a_collate_fn_gets_a_sequence_of_rows(mixed):
    def collate(rows):
        return len(rows), [row["g", "text"] for row in rows], rows[-1]["tokens"].tolist(), len(rows[1:])

    assert list(DataLoader(mixed, 3, collate_fn=collate)) == [
        (3, ["a", "", "né"], [20, 21, 22], 2),
        (1, ["d"], [30], 0),
    ]


def test_rows_collate_inside_a_dataset_of_the_users(store):
    rows, labels = next(iter(DataLoader([(store[row], row) for row in (4, 2)], batch_size=2)))
    assert rows["n"].tolist() == labels.tolist() == [4, 2]
