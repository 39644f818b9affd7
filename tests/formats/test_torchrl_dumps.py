from pathlib import Path

import pytest
import torch
from support.formats import assert_holds
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage, LazyTensorStorage, ReplayBuffer, TensorDictReplayBuffer

import memmapdict as md

X = torch.arange(24.0).view(2, 3, 4)


@pytest.mark.parametrize("written", [3, 8, 11, 16])
@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage])
def test_a_torchrl_dump_gives_its_valid_rows_oldest_first(written, storage, small_blocks):
    buffer = TensorDictReplayBuffer(storage=storage(8))
    for at in range(written):
        buffer.add(TensorDict(step=at, next={"obs": X[0] + at}))
    buffer.dumps("dump")
    rows = buffer[:][buffer[:]["step"].argsort()]
    assert rows["step"].tolist() == list(range(written))[-8:]
    assert_holds(md.convert("dump", "a"), rows)
    assert_holds(md.convert("dump/storage", "b"), rows)
    with pytest.raises(md.FormatError, match="memmapdict convert"):
        md.open("dump/storage")


@pytest.mark.parametrize("written", [1, 2, 4, 6])
@pytest.mark.parametrize("ndim", [1, 2])
def test_the_ndim_of_a_torchrl_storage_is_worked_out(written, ndim):
    buffer = ReplayBuffer(storage=LazyTensorStorage(4 * ndim, ndim=ndim))
    steps = torch.arange(2 * written).view(written, 2)
    for step in steps:
        buffer.extend(
            TensorDict(x=step[:, None], batch_size=[2, 1]) if ndim == 2 else TensorDict(x=step[None], batch_size=[1, 2])
        )
    buffer.dumps("dump")
    store = md.convert("dump", "a")
    assert store.batch_size == (min(written, 4), 2)
    assert_holds(store, {"x": steps[-4:]})


def test_torchrl_pytrees_and_lone_tensors():
    steps = torch.arange(6)
    for name, wrap in {"tree": lambda x: {"a.b": x, "c": {"d": x[:, None]}}, "lone": lambda x: x}.items():
        buffer = ReplayBuffer(storage=LazyTensorStorage(4))
        buffer.extend(wrap(steps[:3]))
        buffer.extend(wrap(steps[3:]))
        buffer.dumps(name)
        assert_holds(md.convert(name, f"{name}.store"), wrap(steps[2:]) if name == "tree" else {"data": steps[2:]})


def test_torchrl_priorities_are_left_out_with_a_warning():
    buffer = ReplayBuffer(storage=LazyTensorStorage(4))
    buffer.extend(torch.arange(3))
    buffer.dumps("dump")
    # A prioritized sampler loads only on the torch that TorchRL was built for. This is the file that it would add.
    Path("dump/sampler").mkdir(exist_ok=True)
    Path("dump/sampler/sumtree.memmap").write_bytes(bytes(32))
    with pytest.warns(UserWarning, match="priorities .* are left out") as caught:
        assert_holds(md.convert("dump", "a"), {"data": torch.arange(3)})
    assert [each.filename for each in caught] == [__file__]
