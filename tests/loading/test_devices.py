"""Which thread, GPU and stream move a batch, on a fake CUDA. `tests/gpu` has the real one."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.devices import AHEAD, BATCH, ROUTES, first, loader, replay, store
from support.fake_cuda import FakeCuda

import memmapdict as md
from memmapdict.batch import devices

SECOND = torch.device("cuda", 1)


@pytest.fixture
def cuda(monkeypatch):
    """With GPU 1 current."""
    fake = FakeCuda(monkeypatch)
    fake.set_device(1)
    yield fake
    for thread in threading.enumerate():  # a buffer's thread may still be at a batch that nobody will take
        if thread.name.startswith("memmapdict-replay"):
            thread.join(1)
    devices._copy_stream.cache_clear()


@pytest.mark.parametrize("route", ROUTES)
def test_cuda_is_the_callers_gpu_and_no_other_gets_a_context(cuda, tmp_path, route):
    found = list(first(ROUTES[route](tmp_path / "s", 4, "cuda")))
    assert {(batch.device, batch["x"].device) for batch in found} == {(SECOND, SECOND)}
    assert cuda.contexts == {1}


@pytest.mark.parametrize("route", AHEAD)
def test_cuda_is_settled_where_the_loop_is_made(cuda, tmp_path, route):
    loop = iter(AHEAD[route](tmp_path / "s", 4, "cuda"))
    with ThreadPoolExecutor(1) as other:
        assert other.submit(next, loop).result()["x"].device == SECOND
    loop.close()


@pytest.mark.parametrize("route", AHEAD)
def test_a_batch_is_copied_beside_the_step_and_kept_for_its_stream(cuda, tmp_path, route):
    with cuda.stream(step := cuda.Stream()):
        found = [batch["x"] for batch in first(AHEAD[route](tmp_path / "s", 4, "cuda"))]
    assert all(x.readers == [step] and x.stream not in (step, cuda.current_stream()) for x in found)
    assert threading.current_thread() not in {x.thread for x in found}


@pytest.mark.parametrize("route", ROUTES)
def test_another_kind_of_device_is_called_from_the_thread_that_loops(cuda, tmp_path, route):
    found = [batch["x"] for batch in first(ROUTES[route](tmp_path / "s", 4, "mps"))]
    assert {(x.device.type, x.thread) for x in found} == {("mps", threading.current_thread())}


def test_an_object_with_its_own_to_allocates_on_the_stream_that_reads_it(cuda, tmp_path):
    class Graph:
        def __init__(self, batch):
            self.x = batch["x"]

        def to(self, device):
            return self.x.to(device)

    with cuda.stream(step := cuda.Stream()):
        assert {x.stream for x in loader(tmp_path / "s", 4, "cuda", transform=Graph)} == {step}


def test_a_transform_and_a_sampler_have_the_callers_gpu_and_stream(cuda, tmp_path):
    seen = set()

    def sampler(ids, count, rng):
        seen.add(cuda.current_stream())
        return rng.integers(ids.start, ids.stop, count)

    with cuda.stream(step := cuda.Stream()):
        seen.update(md.Loader(store(tmp_path / "s"), BATCH, transform=lambda batch: cuda.current_stream()))
        list(first(replay(tmp_path / "b", sampler=sampler).batches(BATCH)))
    assert (seen, cuda.contexts) == ({step}, {1})


def test_every_epoch_copies_on_the_same_stream(cuda, tmp_path):
    batches = loader(tmp_path / "s", 4, "cuda")
    assert len({batch["x"].stream for _ in range(3) for batch in batches}) == 1


def test_a_recorder_waits_on_the_gpu_of_its_values(cuda, tmp_path):
    model = torch.nn.Identity()
    with md.record(model, tmp_path / "acts", ""):
        model(torch.arange(3).to("cuda"))
    assert (md.open(tmp_path / "acts")[""].tolist(), cuda.contexts) == ([0, 1, 2], {1})
