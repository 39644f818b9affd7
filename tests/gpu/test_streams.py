"""A stream is kept busy while the library goes on, so that a missing wait or an early reuse gives wrong data."""

import pytest
import torch
from support.devices import AHEAD, BATCH, ROWS, first, rows, store

import memmapdict as md
from memmapdict.activations.capture import Pass

WIDTH = 1 << 15


def keep_busy():
    """For about a quarter of a second."""
    torch.cuda._sleep(500_000_000)


@pytest.fixture(params=["default stream", "side stream"])
def stream(request):
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if request.param == "side stream" else None):
        yield
    torch.cuda.synchronize()


def read_late(batches):
    """What a step that lags behind the loop sees. All memory is allocated first, since that may wait for the GPU."""
    seen = torch.zeros(ROWS // BATCH, BATCH, WIDTH, device="cuda")
    for number, batch in enumerate(first(batches)):
        if not number:
            keep_busy()
        seen[number] = batch["x"]
    return seen.cpu()


def arrives_whole(route, folder):
    expected = torch.stack([batch["x"].clone() for batch in first(AHEAD[route](folder / "cpu", WIDTH, "cpu"))])
    return all(torch.equal(read_late(AHEAD[route](folder / name, WIDTH, "cuda")), expected) for name in "ab")


@pytest.mark.parametrize("route", AHEAD)
def test_a_batch_is_not_reused_while_the_step_has_yet_to_read_it(stream, tmp_path, route):
    assert arrives_whole(route, tmp_path)


@pytest.mark.parametrize("route", AHEAD)
def test_that_would_be_noticed(tmp_path, monkeypatch, route):
    torch.cuda.empty_cache()
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    assert not arrives_whole(route, tmp_path)


def test_jagged_leaves_are_not_reused_either(stream, tmp_path):
    data = md.create(tmp_path / "s", {"x": "float32[null]"})
    data.extend({"x": list(rows(WIDTH))})
    for _ in range(2):
        batches = ({"x": batch["x"].values().view(BATCH, -1)} for batch in md.Loader(data, BATCH, device="cuda"))
        assert torch.equal(read_late(batches).flatten(0, 1), rows(WIDTH))


@pytest.mark.parametrize("place", [{"device": "cuda"}, {"pin_memory": True}], ids=["cuda", "pinned"])
def test_the_callers_buffers_are_not_refilled_too_soon(stream, tmp_path, place):
    buffers = [{"x": torch.empty(BATCH, WIDTH, **place)} for _ in range(2)]
    batches = md.Loader(store(tmp_path / "s", WIDTH), BATCH, buffers=buffers, device="cuda")
    for _ in range(2):
        assert torch.equal(read_late(batches).flatten(0, 1), rows(WIDTH))


def test_the_step_waits_for_what_a_transform_left_to_the_gpu(stream, tmp_path):
    def negated(batch):
        x = batch["x"].cuda()
        torch.cuda._sleep(50_000_000)
        return x.neg_()

    batches = md.Loader(store(tmp_path / "s"), BATCH, transform=negated, device="cuda")
    for _ in range(2):
        assert torch.equal(torch.cat([x.clone() for x in batches]).cpu(), -rows(4))


def late(value):
    """A tensor that has its value only once the stream gets there."""
    tensor = torch.zeros(BATCH, WIDTH, device="cuda")
    keep_busy()
    return tensor.fill_(value)


def test_a_write_waits_for_its_value(stream, tmp_path):
    with md.save(tmp_path / "s", {"x": late(1)}) as saved:
        saved.extend({"x": late(2)})
        saved["x"][: BATCH // 2] = late(3)[: BATCH // 2]
        assert saved["x"][:: BATCH // 2, -1].tolist() == [3, 1, 2, 2]


def recorded(path):
    model = torch.nn.Identity()
    with md.record(model, path, ""):
        for value in (1, 2, 3):
            model(late(value)).zero_()
    return md.open(path)[""][::BATCH, -1].tolist()


def test_a_recorder_waits_for_its_copies_and_later_changes_do_not_reach_them(stream, tmp_path):
    assert recorded(tmp_path / "acts") == [1, 2, 3]


def test_a_recorder_that_did_not_wait_would_be_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(Pass, "wait", lambda rows: None)
    assert recorded(tmp_path / "acts") != [1, 2, 3]


def test_offload_waits_for_the_stream_that_fills_a_tensor(tmp_path):
    weight, side = torch.ones(BATCH, WIDTH, device="cuda", requires_grad=True), torch.cuda.Stream()
    for value in (1, 2, 3):
        torch.cuda.synchronize()
        with md.offload(tmp_path, min_bytes=0), torch.cuda.stream(side):
            loss = (late(value) * weight).sum()
        with torch.cuda.stream(side):
            assert torch.autograd.grad(loss, weight)[0].unique().tolist() == [value]
