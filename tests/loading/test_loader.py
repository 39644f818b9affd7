import dataclasses
import gc
import json
import multiprocessing
import os
import pickle
import signal
import threading
import time

import numpy as np
import pytest
import support.loading
import torch
from support.loading import features, flat, ids_of, numbered, run, start, wait_until_gone
from tensordict import TensorDict

import memmapdict as md
from memmapdict.engine.plan import Plan

WAYS = pytest.mark.parametrize(
    "way",
    [{"prefetch": 0}, {}, {"transform": lambda batch: batch}, {"workers": 2}],
    ids=["0", "2", "threads", "workers"],
)


@pytest.fixture
def store(tmp_path):
    return numbered(tmp_path / "store", 103)


@pytest.fixture(autouse=True, scope="module")
def no_garbage():
    """Or collecting that of earlier tests would close files between two counts."""
    gc.collect()


def running():
    return threading.active_count(), multiprocessing.active_children(), len(os.listdir("/proc/self/fd"))


@WAYS
@pytest.mark.parametrize("backend", ["torch", "numpy"])
def test_kept_batches_are_distinct_and_right_and_have_each_row_once(tmp_path, way, backend):
    """Rows are large enough for pooled memory."""
    ids = np.arange(53)
    wide = np.repeat(ids[:, None], 30_000, axis=1)
    store = md.save(tmp_path / "s", {"id": ids, "next": {"x": features(ids)}, "wide": wide}, backend=backend)
    loader = md.Loader(store, 5, shuffle=True, **way)
    batches = list(loader)
    assert len(batches) == len(loader) == 11
    assert {type(batch) for batch in batches} == {TensorDict if backend == "torch" else dict}
    assert sorted(flat(ids_of(batches))) == list(range(53)) != flat(ids_of(batches))
    assert all((batch["wide"] == batch["id"][:, None]).all() for batch in batches)


@WAYS
def test_the_order_depends_on_seed_and_epoch_alone(store, way):
    loader, other = md.Loader(store, 10, True, 7), md.Loader(store, 25, True, 7, **way)
    epochs = [flat(ids_of(loader)) for _ in range(3)]
    assert len(set(map(tuple, epochs))) == 3
    other.set_epoch(1)
    assert [flat(ids_of(other)) for _ in range(2)] == epochs[1:]
    assert flat(ids_of(md.Loader(store, 10, True, 8))) not in epochs


def test_in_order_drop_last_and_empty(store):
    assert flat(ids_of(md.Loader(store, 10))) == list(range(103))
    assert flat(ids_of(md.Loader(store, 10, drop_last=True))) == list(range(100))
    assert list(md.Loader(store[:0], 10, True, block=4)) == list(md.Loader(store, 200, drop_last=True)) == []


def test_a_loop_that_is_left_counts_as_an_epoch(store):
    loader, whole = md.Loader(store, 10, True, 1), md.Loader(store, 10, True, 1)
    epochs = [ids_of(whole) for _ in range(2)]
    next(iter(loader))
    assert ids_of(loader) == epochs[1]
    next(iter(loader))
    loader.set_epoch(0)
    assert ids_of(pickle.loads(pickle.dumps(loader))) == ids_of(loader) == epochs[0]


def test_without_a_seed_the_order_is_random_or_follows_torchs(store):
    assert ids_of(md.Loader(store, 103, True)) != ids_of(md.Loader(store, 103, True))
    orders = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        orders.append(ids_of(md.Loader(md.open(store.path), 103, True)))
    assert orders[0] == orders[1] != orders[2]


@pytest.mark.parametrize("workers", [0, 1])
def test_views_and_joins(store, tmp_path, workers):
    def rows(view):
        return flat(ids_of(md.Loader(view, 8, workers=workers)))

    other = numbered(tmp_path / "other", 103)
    assert rows(store[50:10:-3]) == list(range(50, 10, -3))
    assert rows(store.subset([5, 5, 1])) == [5, 5, 1]
    assert rows(md.concat([store[100:], other[:2]])) == [100, 101, 102, 0, 1]
    assert rows(md.stack([store, other], dim=1)) == [[row, row] for row in range(103)]
    assert rows(md.stack([store, other]).flatten()) == list(range(103)) * 2
    np.save(tmp_path / "foreign.npy", np.arange(20))
    foreign = md.Loader(md.open(tmp_path / "foreign.npy", backend="numpy"), 8, True, workers=workers)
    assert sorted(flat(batch["data"].tolist() for batch in foreign)) == list(range(20))
    tokens = md.Loader(store["next"].flatten(0, 1), 8, workers=workers)
    assert flat(batch["x"].tolist() for batch in tokens) == features(np.arange(103)).ravel().tolist()


def test_torchs_subsets_are_views(store):
    data = torch.utils.data
    for part in data.random_split(store, [100, 3, 0]):
        assert flat(ids_of(md.Loader(part, 10))) == list(part.indices)
    nested = data.Subset(data.Subset(store, range(50, 60)), torch.tensor([3, -1]))
    assert ids_of(md.Loader(nested, 10)) == [[53, 59]]
    with pytest.raises(TypeError, match="not a Augmented"):
        md.Loader(type("Augmented", (data.Subset,), {})(store, [0]), 10)
    with pytest.raises(TypeError, match=r"md\.concat"):
        md.Loader(data.ConcatDataset([store, store]), 10)


@pytest.mark.parametrize("pad", [True, False])
def test_pad_is_not_a_switch(tmp_path, pad):
    store = md.save(tmp_path / "s", {"tokens": [[5, 6], [7]], "mask": [[True, False], [True]]}, backend="numpy")
    with pytest.raises(TypeError, match=f"would fill 'tokens' with {pad:d}"):
        md.Loader(store, 2, pad=pad)
    assert next(iter(md.Loader(store.select("mask"), 2, pad=pad)))["mask"].tolist() == [[True, False], [True, pad]]


def test_a_transform_that_does_not_pickle_is_explained(store, monkeypatch):
    monkeypatch.setattr("memmapdict.workers.processes.start_method", lambda: "spawn")
    with pytest.raises((AttributeError, pickle.PicklingError), match="Workers start by spawn"):
        list(md.Loader(store, 10, workers=1, transform=lambda batch: batch))


def test_each_epoch_takes_in_new_rows(store):
    loader = md.Loader(store, 50)
    loop = iter(loader)
    store.append({"id": 103, "next": {"x": features(103)}})
    assert (len(flat(ids_of(loop))), len(flat(ids_of(loader)))) == (103, 104)


@pytest.mark.parametrize("options", [{}, {"workers": 2}, {"device": "cpu"}])
def test_variable_leaves_text_and_unusual_dtypes(tmp_path, options):
    data = {
        "half": torch.arange(9).bfloat16(),
        "boxes": [torch.full((row % 3, 2), row) for row in range(9)],
        "image": [torch.full((row, row + 1), row) for row in range(9)],
        "name": [f"é{row}" for row in range(9)],
    }
    store = md.save(tmp_path / "s", data)
    for batch in list(md.Loader(store, 4, True, **options)):
        rows = batch["half"].long().tolist()
        assert list(batch["name"]) == [data["name"][row] for row in rows]
        assert batch["boxes"].layout == torch.jagged
        for key, found in (("boxes", batch["boxes"].unbind()), ("image", batch["image"])):
            assert [item.tolist() for item in found] == [data[key][row].tolist() for row in rows]
    batch = next(iter(md.Loader(store, 3, pad=-1, **options)))
    assert batch["boxes"][:, :, 0].tolist() == [[-1, -1], [1, -1], [2, 2]]
    assert batch["sizes", "boxes"].tolist() == [[0], [1], [2]]


def test_device_reaches_every_tensor_of_whatever_the_transform_returns(tmp_path):
    store = md.save(tmp_path / "s", {"x": torch.ones(2), "g": {"image": [torch.ones(1, 2), torch.ones(2, 1)]}})
    record = dataclasses.make_dataclass("Record", ["items"], frozen=True)
    loader = md.Loader(store, 2, device="meta", transform=lambda b: (b, [record({"x": b["x"]}), "a"]))
    batch, (x, text) = next(iter(loader))
    assert {item.device.type for item in (batch, batch["x"], *batch["g", "image"], x.items["x"])} == {"meta"}
    assert text == "a"


def test_an_object_with_its_own_to_moves_in_the_thread_that_loops(tmp_path):
    @dataclasses.dataclass
    class Graph:
        batch: object

        def to(self, device):
            return device.type, threading.current_thread()

    loader = md.Loader(md.save(tmp_path / "s", {"x": torch.ones(4)}), 2, device="meta", transform=Graph)
    assert list(loader) == [("meta", threading.current_thread())] * 2


@pytest.mark.parametrize("options", ["transform=noisy", "transform=globally_noisy, workers=2", "block=4"])
def test_a_new_process_resumes_with_the_batches_of_a_run_that_never_stopped(store, options):
    def plain(batches):
        return [[batch["id"].tolist(), list(batch.get("own", []))] for batch in batches]

    loader = eval(f"md.Loader(store, 10, True, {options})", {**vars(support.loading), "store": store})
    list(loader)
    loop = iter(loader)
    for _ in range(3):
        next(loop)
    state = json.dumps(loader.state_dict())
    code = f"""
        import json
        loader = md.Loader(md.open(sys.argv[1], backend="numpy"), 10, True, {options.replace("2", "1")})
        loader.load_state_dict(json.loads(sys.argv[2]))
        print(json.dumps([[b["id"].tolist(), list(b.get("own", []))] for _ in range(2) for b in loader]))
    """
    expected = plain(loop) + plain(loader)
    assert json.loads(run(code, store.path, state)) == expected
    noise = flat(own for _, own in expected)
    assert len(expected) == 19 and len(set(noise)) == len(noise)


@pytest.mark.parametrize("set_epoch", [False, True])
def test_a_resume_from_every_place(store, set_epoch):
    def train(loader, first):
        for number in range(first, 3):
            if set_epoch:
                loader.set_epoch(number)
            for batch in loader:
                yield batch["id"].tolist(), number, loader.state_dict()
            yield None, number + 1, loader.state_dict()

    steps = list(train(md.Loader(store, 40, True), 0))
    for place, (_, number, state) in enumerate(steps):
        loader = md.Loader(store, 40, True)
        loader.load_state_dict(state)
        assert list(train(loader, number)) == steps[place + 1 :]


@pytest.mark.parametrize("other", [{"batch_size": 9}, {"shuffle": False}, {"weights": [1] * 103}, {"block": 2}])
def test_a_state_of_another_loader_is_refused(store, other):
    state = md.Loader(store, 10, True).state_dict()
    with pytest.raises(ValueError, match=f"saved with {list(other)[-1]}="):
        md.Loader(store, **{"batch_size": 10, "shuffle": True, **other}).load_state_dict(state)


def test_a_state_that_cannot_be_right_is_refused(store):
    loader = md.Loader(store, 10)
    for state in ({}, None, {**loader.state_dict(), "batch": 12}, md.Loader(store[1:], 10).state_dict()):
        with pytest.raises(ValueError, match="state"):
            loader.load_state_dict(state)


def test_ranks_agree_without_a_seed_and_never_repeat_a_row(store):
    ranks = [ids_of(md.Loader(store, 17, True, rank=rank, world_size=3)) for rank in range(3)]
    assert [len(batches) for batches in ranks] == [3, 3, 3]
    assert sorted(flat(flat(ranks))) == list(range(103))
    with pytest.warns(RuntimeWarning, match="leaves out 1"):
        assert len(list(md.Loader(store, 1, rank=0, world_size=3))) == 34


def test_ranks_come_from_torch_distributed(store):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    try:
        found, alone = md.Loader(store, 10, True), md.Loader(store, 10, world_size=1)
    finally:
        torch.distributed.destroy_process_group()
    assert ids_of(found) == ids_of(md.Loader(store, 10, True, 0, rank=1, world_size=2))
    assert len(alone) == 11


def test_weights(store):
    rows = flat(ids_of(md.Loader(store, 10, weights=torch.arange(103) >= 101, seed=0)))
    assert (len(rows), set(rows)) == (103, {101, 102})


def test_the_disk_is_asked_one_batch_ahead(store, monkeypatch):
    asked = []
    monkeypatch.setattr(Plan, "prefetch", lambda self, numbers: asked.append(numbers.tolist()))
    batches = ids_of(md.Loader(store[3:], 10, True))
    assert asked == batches[1:]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_slow_reads_move_to_a_thread(store, monkeypatch, prefetch):
    threads = []
    monkeypatch.setattr(Plan, "prefetch", lambda *_: time.sleep(0.02) or threads.append(threading.current_thread()))
    buffers = [store.read(slice(20)) for _ in range(2)]
    assert flat(ids_of(md.Loader(store, 20, prefetch=prefetch, buffers=buffers))) == list(range(103))
    assert [thread is threading.current_thread() for thread in threads] == [True] + [not prefetch] * 4


def test_batches_are_made_ahead_and_no_further(store):
    made = threading.Semaphore(0)
    loop = iter(md.Loader(store, 10, prefetch=3, transform=lambda batch: made.release() or batch))
    next(loop)
    assert all(made.acquire(timeout=30) for _ in range(4))
    loop.close()
    assert not made.acquire(blocking=False)


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


@pytest.mark.parametrize(
    ("workers", "fault", "error", "message"),
    [
        (0, lambda: 1 / 0, ZeroDivisionError, "division"),
        (2, lambda: 1 / 0, ZeroDivisionError, "(?s)division.*In worker process.*in transform"),
        (2, lambda: (_ for _ in ()).throw(Unpicklable(1, 2)), RuntimeError, "Unpicklable: 1 and 2"),
        (2, lambda: os.kill(os.getpid(), signal.SIGKILL), RuntimeError, "killed by signal 9"),
        (2, lambda: os._exit(3), RuntimeError, "exited with code 3"),
        (2, lambda: threading.Lock(), TypeError, "pickle"),
        (0, lambda: None, TypeError, "returned None"),
        (0, lambda: next(iter(())), RuntimeError, "StopIteration"),
    ],
)
def test_a_failure_reaches_the_caller_at_its_batch(store, workers, fault, error, message):
    def transform(batch):
        return fault() if batch["id"][0] == 10 else batch

    before = running()
    loader = md.Loader(store, 10, transform=transform, workers=workers)
    with pytest.raises(error, match=message):
        list(loader)
    assert (loader.state_dict()["batch"], running()) == (1, before)


@WAYS
def test_leaving_the_loop_leaks_nothing(store, way):
    before = running()
    loader = md.Loader(store, 10, **way)
    for _ in loader:
        break
    assert running() == before


def test_leaving_the_loop_does_not_wait_for_a_stuck_worker(store):
    loop = iter(md.Loader(store, 10, workers=2, transform=lambda b: time.sleep(3600) if b["id"][0] else b))
    next(loop)
    del loop
    assert multiprocessing.active_children() == []


def test_workers_use_one_thread(store):
    md.set_threads(2)
    try:
        loader = md.Loader(store, 103, workers=1, transform=lambda batch: (md.get_threads(), torch.get_num_threads()))
        assert list(loader) == [(1, 1)]
    finally:
        md.set_threads(None)


@pytest.mark.parametrize("killed", [True, False])
def test_workers_end_with_their_parent(store, killed):
    code = """
        loop = iter(md.Loader(md.open(sys.argv[1], backend="numpy"), 10, workers=2, transform=stuck_after_the_first))
        next(loop)
        print(*(child.pid for child in multiprocessing.active_children()), flush=True)
        if sys.argv[2] == "True":
            os.kill(os.getpid(), signal.SIGKILL)
    """
    with start(code, store.path, killed) as process:
        pids = [int(pid) for pid in process.stdout.readline().split()]
        try:
            assert (len(pids), process.wait(15)) == (2, -signal.SIGKILL if killed else 0)
        finally:
            process.kill()
    wait_until_gone(pids)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"store": {"x": [1]}}, TypeError, "MemmapDict"),
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"batch_size": 2.0}, TypeError, "batch_size"),
        ({"prefetch": -1}, ValueError, "prefetch"),
        ({"workers": True}, TypeError, "workers"),
        ({"seed": "a"}, TypeError, "seed"),
        ({"transform": 5}, TypeError, "callable"),
        ({"rank": 1}, ValueError, "both"),
        ({"world_size": 2}, ValueError, "both"),
        ({"rank": 2, "world_size": 2}, ValueError, "less than"),
        ({"block": 8}, ValueError, "shuffle=True"),
        ({"weights": [1, 2]}, ValueError, "103 numbers"),
        ({"weights": [0] * 103}, ValueError, "zero"),
        ({"weights": [1] * 102 + [float("nan")]}, ValueError, "row 102"),
        ({"weights": [-1] * 103}, ValueError, "negative"),
        ({"device": "cuda"}, ValueError, "NumPy"),
    ],
)
def test_bad_arguments_are_refused_at_once(store, options, error, message):
    with pytest.raises(error, match=message):
        md.Loader(**{"store": store, "batch_size": 10, **options})
