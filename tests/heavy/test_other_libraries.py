"""Advice about the files of libraries that are slow to import."""

import datasets
import pytest
import torch
import torchrl.data
from support.formats import assert_holds
from tensordict import TensorDict

import memmapdict as md


def test_a_saved_hugging_face_dataset_is_named_with_a_route(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    columns = {"n": [1, 2], "text": ["a", "é"]}
    datasets.Dataset.from_dict(columns).save_to_disk("saved")
    with pytest.raises(md.FormatError, match="Convert it: memmapdict convert"):
        md.open("saved")
    store = md.convert("saved", "store")
    assert {name: store.read()[name].tolist() for name in columns} == columns


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["FlatStorageCheckpointer", "NestedStorageCheckpointer"])
def test_a_torchrl_dump_that_rearranges_its_rows_is_named(tmp_path, kind):
    def buffer():
        made = torchrl.data.ReplayBuffer(storage=torchrl.data.LazyTensorStorage(8))
        made.storage.checkpointer = getattr(torchrl.data, kind)()
        return made

    seen, ends = torch.arange(5.0)[:, None], torch.tensor([[False]] * 3 + [[True]])
    flags = dict.fromkeys(("done", "terminated", "truncated"), ends & False)
    after = flags | {"done": ends, "terminated": ends, "observation": seen[1:], "reward": seen[1:]}
    rows = TensorDict(flags | {"observation": seen[:4], "next": after}, [4])
    first, second = buffer(), buffer()
    first.extend(rows)
    first.dumps(tmp_path / "dump")
    with pytest.raises(md.FormatError, match=r"flat or nested checkpointer.*buffer\[:\]"):
        md.convert(tmp_path / "dump", tmp_path / "a")
    second.extend(rows.clone().zero_())
    second.loads(tmp_path / "dump")
    assert_holds(md.save(tmp_path / "a", second[:]), rows)
