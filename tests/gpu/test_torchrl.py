import pytest
import torch
from tensordict import TensorDict
from torchrl.data import SliceSampler, TensorDictReplayBuffer

from memmapdict.integrations.torchrl import MemmapDictStorage, MemmapDictWriter


@pytest.fixture
def buffer(tmp_path):
    sampler = SliceSampler(slice_len=2, traj_key="episode", use_gpu=True)
    made = TensorDictReplayBuffer(
        storage=MemmapDictStorage(tmp_path / "b", 8), writer=MemmapDictWriter(), sampler=sampler
    )
    steps = torch.arange(8, device="cuda")
    made.extend(TensorDict({"x": steps, "episode": steps // 4}, [8], device="cuda"))
    return made


def test_rows_of_a_collector_on_the_gpu_are_sampled(buffer):
    x = buffer.sample(32)["x"]
    assert (x[1::2] - x[::2]).unique().tolist() == [1]


@pytest.mark.parametrize("index", [[5, 2], 3, [True, False] * 4], ids=str)
def test_an_index_on_the_gpu_reads_and_overwrites(buffer, index):
    storage, index, expected = buffer.storage, torch.tensor(index, device="cuda"), torch.arange(8, device="cuda")
    found = storage.get(index)["x"]
    assert found.tolist() == expected[index].tolist()
    storage.set(index, {"x": -found.cuda()}, set_cursor=False)
    expected[index] *= -1
    assert storage.get(slice(None))["x"].tolist() == expected.tolist()


def test_torchs_default_device_changes_nothing(tmp_path):
    storage = MemmapDictStorage(tmp_path / "b", 8)
    with torch.device("cuda"):
        storage.set(slice(0, 3), torch.arange(3))
        storage.set(torch.tensor([1]), torch.tensor([7]), set_cursor=False)
        assert storage.get(torch.arange(3)).tolist() == [0, 7, 2]
