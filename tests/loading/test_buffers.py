import mmap
import time
import tracemalloc

import numpy as np
import pytest
import torch
from support.loading import flat, ids_of, numbered
from tensordict import TensorDict

import memmapdict as md


@pytest.fixture
def store(tmp_path):
    return numbered(tmp_path / "store", 97, "torch")


def shared(store, count, rows=10):
    return [store.read(slice(rows)).zero_().share_memory_() for _ in range(count)]


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("transform", [None, lambda batch: batch])
def test_each_batch_lies_in_a_buffer_and_is_right_while_it_is_current(store, count, workers, transform):
    buffers = shared(store, count)
    loader = md.Loader(store, 10, True, buffers=buffers, workers=workers, transform=transform, prefetch=4)
    for _ in range(2):
        seen = []
        for number, batch in enumerate(loader):
            first = ids_of([batch])
            time.sleep(0.003)  # time for a wrong refill
            assert ids_of([batch]) == first
            assert isinstance(batch, TensorDict) and batch.batch_size == (len(first[0]),)
            for key in ("id", ("next", "x")):
                assert batch[key].data_ptr() == buffers[number % count][key].data_ptr()
            batch["id"] = batch["id"].float()  # does not reach the buffer
            seen += first
        assert (len(seen), sorted(flat(seen))) == (10, list(range(97)))


def test_no_batch_memory_is_allocated(tmp_path):
    store = md.save(tmp_path / "s", {"x": np.ones((20, 777_777), np.uint8)}, backend="numpy")
    loader = md.Loader(store, 4, True, buffers=[{"x": np.zeros((4, 777_777), np.uint8)} for _ in range(2)])
    tracemalloc.start()
    try:
        assert all(batch["x"].min() == 1 for batch in loader)
        assert tracemalloc.get_traced_memory()[1] < 777_777
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("workers", [0, 2])
def test_padding_and_text(tmp_path, workers):
    store = md.save(tmp_path / "s", {"v": [torch.full((n,), n) for n in range(5)], "t": list("abcde")})
    buffers = [{"v": torch.zeros(2, 4, dtype=torch.int64).share_memory_()} for _ in range(2)]
    loader = md.Loader(store, 2, buffers=buffers, pad=9, workers=workers)
    assert [(b["v"].tolist(), b["sizes", "v"].ravel().tolist(), list(b["t"])) for b in loader] == [
        ([[9, 9, 9, 9], [1, 9, 9, 9]], [0, 1], ["a", "b"]),
        ([[2, 2, 9, 9], [3, 3, 3, 9]], [2, 3], ["c", "d"]),
        ([[4, 4, 4, 4]], [4], ["e"]),
    ]


@pytest.mark.parametrize("workers", [0, 2])
def test_buffers_hold_what_the_transform_returns(store, workers):
    def loader(transform):
        buffers = [{"half": torch.zeros(10).share_memory_()} for _ in range(2)]
        return md.Loader(store, 10, buffers=buffers, workers=workers, transform=transform)

    assert flat(b["half"].tolist() for b in loader(lambda b: {"half": b["id"] / 2})) == [n / 2 for n in range(97)]
    for wrong in (lambda b: {"half": b["id"]}, lambda b: {"half": torch.ones(1)}, lambda b: {}, lambda b: b):
        with pytest.raises(md.SchemaError, match="buffers hold what transform returns"):
            list(loader(wrong))


def test_workers_fill_numpy_arrays_in_a_shared_mapping(store):
    store = md.open(store.path, backend="numpy").select("id")
    buffers = [{"id": np.frombuffer(mmap.mmap(-1, 80), np.int64)} for _ in range(2)]
    assert flat(b["id"].tolist() for b in md.Loader(store, 10, buffers=buffers, workers=2)) == list(range(97))
    with pytest.raises(ValueError, match="shared memory"):
        md.Loader(store, 10, buffers=[{"id": np.zeros(10, np.int64)}], workers=1)


def test_a_later_loop_takes_the_buffers(store):
    loader = md.Loader(store, 10, buffers=shared(store, 2), workers=1)
    first = iter(loader)
    next(first)
    assert flat(ids_of(loader)) == list(range(97))
    with pytest.raises(RuntimeError, match="later loop"):
        next(first)
    unstarted, _ = iter(loader), iter(loader)
    with pytest.raises(RuntimeError, match="later loop"):
        next(unstarted)


@pytest.mark.parametrize("backend", ["torch", "numpy"])
@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("transform", [None, lambda batch: batch])
def test_a_view_of_a_store_is_no_buffer(store, backend, mode, transform):
    store = md.open(store.path, mode, backend=backend).select("id")
    views = [store[:10], store[:10].to_dict(), {"id": store["id"][:10]}]
    for view in [*views, store[:10].as_tensordict()] if backend == "torch" else views:
        with pytest.raises((TypeError, ValueError), match=r"view of a store.*read\(slice\(10\)\)"):
            list(md.Loader(store, 10, buffers=[view], transform=transform))
    assert store["id"].tolist() == list(range(97))


def test_buffers_may_be_parts_of_one_allocation(store):
    whole = torch.zeros(10, 2, dtype=torch.int64)
    loader = md.Loader(store.select("id"), 10, buffers=[{"id": whole[:, 0]}, {"id": whole[:, 1]}])
    assert flat(batch["id"].tolist() for batch in loader) == list(range(97))


@pytest.mark.parametrize(
    ("make", "workers", "error", "message"),
    [
        (lambda store: [store.read(slice(10))], 1, ValueError, r"share_memory_\(\)"),
        (lambda store: shared(store, 1) * 2, 0, ValueError, "share memory"),
        (lambda store: shared(store, 1)[0], 0, TypeError, "list of batches"),
        (lambda store: [], 0, ValueError, "empty"),
        (lambda store: [torch.zeros(10)], 0, TypeError, r"buffers\[0\]"),
        (lambda store: shared(store, 1, 11), 0, md.SchemaError, "batch_size is 10"),
        (lambda store: shared(store.select("id"), 1), 0, KeyError, r"buffers\[0\] has no"),
        (lambda store: [store.read(slice(10)).float()], 0, md.SchemaError, r"'id' in buffers\[0\] is float32"),
    ],
)
def test_wrong_buffers_are_refused_at_once(store, make, workers, error, message):
    with pytest.raises(error, match=message):
        md.Loader(store, 10, buffers=make(store), workers=workers)
