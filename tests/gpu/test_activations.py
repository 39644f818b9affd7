"""Recording and offloading a model on the GPU."""

import pytest
import torch
from support.activations import Model, tokens
from torch import nn

import memmapdict as md


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("masked", [False, True])
def test_a_recording_has_the_hidden_states(tmp_path, dtype, masked):
    model, states, kept = Model().cuda(), [], []
    with md.record(model, tmp_path / "acts", "transformer.h.*", dtype=dtype) as recorder:
        for length in (5, 7):
            ids = tokens(3, length).cuda()
            mask = ids >= (20 if masked else 0)
            recorder.attach({"id": ids}, mask=mask if masked else None)
            states.append(model(ids)[2][mask].to(dtype or torch.float32))
            kept += ids[mask].tolist()
    found = md.open(tmp_path / "acts").flatten(0, 1).read()
    assert found["id"].tolist() == kept
    assert found["transformer.h.2"].tolist() == torch.cat(states).tolist()


def test_a_value_beyond_the_dtype_is_refused(tmp_path):
    model = nn.Identity()
    with md.record(model, tmp_path / "acts", "", dtype=torch.float16), pytest.raises(md.SchemaError, match="ends at"):
        model(torch.tensor([[1, 1e6]], device="cuda"))
    assert not len(md.open(tmp_path / "acts"))


def test_checkpointing_records_each_pass_once(tmp_path):
    """On a GPU the backward pass runs in a thread of autograd's."""

    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(self[0], x, use_reentrant=True)

    model, x = Checkpointed(nn.Linear(3, 3)).cuda(), torch.randn(2, 3, device="cuda", requires_grad=True)
    with md.record(model, tmp_path / "acts", "0"):
        (y := model(x)).sum().backward()
    assert md.open(tmp_path / "acts")["0"].tolist() == y.tolist()


CASES = {
    "transformer": lambda: (model := Model(), lambda x: model(x)[-1], tokens(3, 7)),
    "autocast": lambda: (model := Model(), torch.autocast("cuda")(lambda x: model(x)[-1]), tokens(3, 7)),
    "channels last": lambda: (
        model := nn.Sequential(nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.ReLU(inplace=True), nn.Dropout()),
        model,
        torch.randn(2, 3, 9, 9).contiguous(memory_format=torch.channels_last),
    ),
    "lstm": lambda: (model := nn.LSTM(8, 8), lambda x: model(x)[0], torch.randn(3, 4, 8)),
    "large views": lambda: (model := nn.Linear(8, 4096), lambda x: model(x)[1:, 3::2].sin(), torch.randn(5000, 8)),
}


@pytest.mark.filterwarnings("ignore:Attempting to run cuBLAS")
@pytest.mark.parametrize("case", CASES)
def test_offloaded_gradients_are_equal_bit_for_bit(tmp_path, monkeypatch, case):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    model, run, x = CASES[case]()
    parameters, x = list(model.cuda().parameters()), x.cuda()
    torch.manual_seed(1)
    expected = torch.autograd.grad(run(x).square().sum(), parameters)
    torch.manual_seed(1)
    with md.offload(tmp_path, min_bytes=0):
        loss = run(x).square().sum()
    assert all(map(torch.equal, torch.autograd.grad(loss, parameters), expected))


def test_offload_frees_the_gpus_memory(tmp_path):
    y = x = torch.randn(1 << 20, device="cuda", requires_grad=True)
    before = torch.cuda.memory_allocated()
    with md.offload(tmp_path):
        for _ in range(20):
            y = y.sin()
    assert torch.cuda.memory_allocated() - before <= x.nbytes
