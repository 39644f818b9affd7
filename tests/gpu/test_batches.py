"""Batches on their way to the GPU."""

import dataclasses

import pytest
import torch
from support.devices import BATCH, ROUTES, ROWS, first, loader, replay, rows, store

import memmapdict as md

GPU = torch.device("cuda", 0)


@pytest.mark.parametrize("width", [4, 1 << 15])
@pytest.mark.parametrize("route", ROUTES)
def test_a_batch_arrives_as_it_would_on_the_cpu(tmp_path, route, width):
    expected = [batch["x"].clone() for batch in first(ROUTES[route](tmp_path / "cpu", width, "cpu"))]
    found = list(first(ROUTES[route](tmp_path / "gpu", width, "cuda")))
    assert {(batch.device, batch["x"].device) for batch in found} == {(GPU, GPU)}
    assert torch.equal(torch.cat([batch["x"] for batch in found]).cpu(), torch.cat(expected))


@pytest.mark.parametrize("route", ROUTES)
def test_torchs_default_device_changes_nothing(tmp_path, route):
    expected = [batch["x"].clone() for batch in first(ROUTES[route](tmp_path / "cpu", 4, "cpu"))]
    with torch.device("cuda"):
        found = [batch["x"] for batch in first(ROUTES[route](tmp_path / "gpu", 4, "cuda"))]
    assert torch.equal(torch.cat(found).cpu(), torch.cat(expected))


@pytest.mark.parametrize("options", [None, {}, {"workers": 1}, {"pad": 0}], ids=str)
def test_every_kind_of_leaf(tmp_path, options):
    data = {
        "half": torch.arange(5).bfloat16(),
        "eighth": torch.arange(5).to(torch.float8_e4m3fn),
        "unsigned": torch.arange(5).to(torch.uint16),
        "empty": torch.ones(5, 0),
        "g": {"boxes": [torch.full((row % 3, 2), row) for row in range(5)]},
        "image": [torch.full((row, row + 1), row) for row in range(5)],
        "name": [f"é{row}" for row in range(5)],
    }
    saved = md.save(tmp_path / "s", data)
    batch = saved.to("cuda") if options is None else next(iter(md.Loader(saved, 5, device="cuda", **options)))
    expected = saved.read(pad=(options or {}).get("pad"))
    assert list(batch["name"]) == data["name"]
    for key in ("half", "eighth", "unsigned", "empty", ("g", "boxes"), "image"):
        assert [(row.device, row.tolist()) for row in batch[key]] == [(GPU, row.tolist()) for row in expected[key]]


@dataclasses.dataclass
class Graph:
    x: torch.Tensor

    def to(self, device):
        return self.x.to(device)


RESULTS = {
    "expanded": lambda x: x[:1].expand(BATCH, -1),
    "transposed": lambda x: x.T,
    "strided": lambda x: x[:, ::2],
    "conjugate": lambda x: (x * 1j).conj(),
    "sparse": lambda x: x.to_sparse(),
    "nested": lambda x: torch.nested.nested_tensor([x[0], x[1, :5]]),
    "jagged with gaps": lambda x: torch.nested.narrow(x[:2], 1, 0, torch.tensor([3, 5]), torch.jagged),
    "needing grad": lambda x: x.requires_grad_(),
    "on the GPU": lambda x: x.cuda(),
    "pinned": lambda x: x.pin_memory(),
    "with its own to": Graph,
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors", "ignore:Sparse")
@pytest.mark.parametrize("kind", RESULTS)
def test_whatever_a_transform_returns(tmp_path, kind):
    def values(tensor):
        return [row.tolist() for row in (tensor.to_dense() if tensor.is_sparse else tensor).unbind()]

    data = store(tmp_path / "s", 1 << 13)
    found = next(iter(md.Loader(data, BATCH, device="cuda", transform=lambda batch: RESULTS[kind](batch["x"]))))
    assert found.device == GPU
    assert values(found) == values(RESULTS[kind](rows(1 << 13)[:BATCH]).to("cpu"))


def own_buffer(kind, width=4):
    x = torch.empty(BATCH, width)
    return {"x": x.pin_memory() if kind == "pinned" else x.cuda()}


@pytest.mark.parametrize("kind", ["pinned", "cuda"])
def test_out_is_filled_in_place(tmp_path, kind):
    out, buffer = own_buffer(kind), replay(tmp_path / "b")
    address = out["x"].data_ptr()
    store(tmp_path / "s").read(slice(BATCH, 2 * BATCH), out=out)
    assert torch.equal(out["x"].cpu(), rows(4)[BATCH : 2 * BATCH])
    buffer.sample(BATCH, out := out | {"row_id": torch.empty(BATCH, dtype=torch.int64, device="cuda")})
    assert torch.equal(out["x"].cpu(), rows(4)[out["row_id"].cpu()]) and out["x"].data_ptr() == address


@pytest.mark.parametrize("transform", [None, lambda batch: batch.cuda()], ids=["plain", "transform"])
@pytest.mark.parametrize("device", [None, "cuda"])
@pytest.mark.parametrize("kind", ["pinned", "cuda"])
def test_a_loader_fills_the_callers_buffers(tmp_path, kind, device, transform):
    buffers = [own_buffer(kind, 1 << 15) for _ in range(2)]
    batches = md.Loader(store(tmp_path / "s", 1 << 15), BATCH, buffers=buffers, device=device, transform=transform)
    assert torch.equal(torch.cat([batch["x"].to("cpu", copy=True) for batch in batches]), rows(1 << 15))


def test_workers_fill_pinned_buffers_or_are_refused_them(tmp_path):
    """Whether a forked process shares pinned memory is up to the driver."""
    try:
        batches = md.Loader(store(tmp_path / "s"), BATCH, buffers=[own_buffer("pinned") for _ in range(2)], workers=1)
    except ValueError as error:
        assert "must be in shared memory" in str(error)
    else:
        assert torch.equal(torch.cat([batch["x"].clone() for batch in batches]), rows(4))


def test_workers_are_refused_buffers_on_the_gpu(tmp_path):
    data = store(tmp_path / "s")
    with pytest.raises(ValueError, match=r"workers cannot fill buffers\[0\].*device="):
        md.Loader(data, BATCH, buffers=[own_buffer("cuda")], workers=1)
    found = [batch["x"] for batch in md.Loader(data, BATCH, device="cuda", workers=1)]
    assert torch.equal(torch.cat(found).cpu(), rows(4))


def test_gpu_memory_does_not_grow_with_the_epochs(tmp_path):
    batches, reserved = loader(tmp_path / "s", 1 << 19, "cuda"), []
    torch.cuda.empty_cache()
    for _ in range(12):
        for _ in batches:
            torch.cuda.synchronize()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] - reserved[0] <= ROWS * 4 << 19
