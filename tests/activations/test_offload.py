import errno
import gc
import resource
from pathlib import Path

import pytest
import torch
from support.activations import Model, tokens
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import memmapdict as md


def held(folder):
    """The number of files in the folder, named or not, that this process has mapped."""
    return Path("/proc/self/maps").read_text().count(f"{folder}/")


def unrolled(cell):
    def run(x):
        state = None
        for step in x:
            state = cell(step, state)
        return state[0]

    return cell, run, torch.randn(3, 4, 8)


def plain(model, x):
    return model, model, x


CASES = {
    "transformer": lambda: (model := Model(), lambda x: model(x)[-1], tokens(3, 7)),
    "channels last": lambda: plain(
        nn.Sequential(nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Dropout()),
        torch.randn(2, 3, 9, 9).contiguous(memory_format=torch.channels_last),
    ),
    # The cells change chunks of one storage in place, each under a version counter of its own.
    "lstm cell": lambda: unrolled(nn.LSTMCell(8, 8)),
    "gru cell": lambda: unrolled(nn.GRUCell(8, 8)),
    "lstm": lambda: (model := nn.LSTM(8, 8), lambda x: model(x)[0], torch.randn(3, 4, 8)),
    "rrelu": lambda: plain(nn.Sequential(nn.Linear(8, 8), nn.RReLU()), torch.randn(5, 8)),
    "autocast": lambda: (m := Model(), torch.autocast("cpu")(lambda x: m(x)[-1]), tokens(3, 7)),
    "views": lambda: (
        m := nn.Linear(8, 40),
        lambda x: (y := m(x))[1:2, 3:11].expand(8, 8).sin() @ y[-8:, 5::5].cos() * y[17, 1],
        torch.randn(100, 8),
    ),
    "complex": lambda: (
        m := nn.Linear(8, 8),
        lambda x: ((z := torch.fft.fft(m(x))).conj() * z.sin()).real * z.conj().imag,
        torch.randn(5, 8),
    ),
    "sparse": lambda: (m := nn.Linear(8, 8), lambda x: torch.eye(5).to_sparse() @ m(x), torch.randn(5, 8)),
}


@pytest.mark.parametrize("case", CASES)
def test_gradients_are_equal_bit_for_bit(tmp_path, case):
    model, run, x = CASES[case]()
    torch.manual_seed(1)
    expected = torch.autograd.grad(run(x).square().sum(), list(model.parameters()))
    torch.manual_seed(1)
    with md.offload(tmp_path, min_bytes=0):
        loss = run(x).square().sum()
    assert held(tmp_path) > 0
    for retain in (True, False):
        found = torch.autograd.grad(loss, list(model.parameters()), retain_graph=retain)
        assert all(map(torch.equal, found, expected))
    assert held(tmp_path) == 0
    assert not list(tmp_path.iterdir())


def test_second_derivatives(tmp_path):
    x = torch.randn(50, requires_grad=True)

    def second():
        (first,) = torch.autograd.grad((x * 2).sin().exp().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    with md.offload(tmp_path, min_bytes=0):
        found = second()
    assert torch.equal(found, second())


def test_memory_is_let_go_and_shared_storage_is_written_once(tmp_path):
    x = torch.randn(64, 96, requires_grad=True)
    with md.offload(tmp_path, min_bytes=1024):
        hidden = x * 2
        memory = StorageWeakRef(hidden.untyped_storage())
        loss = hidden.sin().sum() + hidden.T.cos().sum() + sum(part.sin().sum() for part in hidden.chunk(3))
        assert hidden.untyped_storage().resizable()
        del hidden
    assert (held(tmp_path), memory.expired()) == (1, True)
    del loss
    assert held(tmp_path) == 0


def test_parameters_and_small_tensors_stay(tmp_path):
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 64))
    model[2].requires_grad_(False)
    with md.offload(tmp_path, min_bytes=1024):
        loss = model(torch.randn(1, 64)).sum()
    assert held(tmp_path) == 0 and loss.requires_grad


def test_a_batch_does_not_take_its_data_set_along(tmp_path):
    data, weight = torch.randn(1000, 1024), torch.ones(1024, requires_grad=True)
    with md.offload(tmp_path, min_bytes=0):
        loss = (data[501] * weight).sum()
    assert loss.grad_fn.next_functions[0][0]._saved_self.untyped_storage().nbytes() == 4096
    loss.backward()
    assert torch.equal(weight.grad, data[501])


def test_a_tensor_that_changes_between_two_uses_is_written_again(tmp_path):
    buffer, weight = torch.ones(10), torch.ones(10, requires_grad=True)
    with md.offload(tmp_path, min_bytes=0):
        loss = (buffer * weight).sum().relu() + (buffer.fill_(5) * weight).sum()
    loss.backward()
    assert weight.grad.tolist() == [6] * 10


@pytest.mark.parametrize("min_bytes", [0, 1000])
def test_changing_a_tensor_before_it_moves_raises_as_in_autograd(tmp_path, min_bytes):
    with md.offload(tmp_path, min_bytes=min_bytes):
        result = torch.ones(3, requires_grad=True).exp().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_errors_leave_no_files_and_no_hooks(tmp_path):
    x, limit = torch.ones(1 << 21, requires_grad=True), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 22, limit[1]))
    try:
        with pytest.raises(OSError, match="8,388,608 bytes are needed") as caught, md.offload(tmp_path / "new"):
            x[: 1 << 19].exp().repeat(4).exp().sin()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert caught.value.errno == errno.EFBIG
    del caught
    gc.collect()  # on Python 3.13 the traceback, which holds the graph, is part of a cycle
    result = x.exp()
    assert result.requires_grad and held(tmp_path) == 0
    assert not list((tmp_path / "new").iterdir())


def test_bad_arguments(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FileExistsError), md.offload(tmp_path / "file"):
        pass
    with pytest.raises(ValueError, match="negative"), md.offload(tmp_path, min_bytes=-1):
        pass


def test_one_offload_serves_every_step_and_decorates(tmp_path):
    block, x = md.offload(tmp_path, min_bytes=0), torch.randn(8, requires_grad=True)
    for _ in range(2):
        with block:
            loss = (x * 2).sin().sum()
        assert held(tmp_path) == 1
        assert torch.equal(torch.autograd.grad(loss, x)[0], (x * 2).cos() * 2)
    loss = block(lambda: (x * 2).sin().sum())()
    assert held(tmp_path) == 1
