"""ReplayBuffer, as one process sees it."""

import json
import os
import pickle
import shutil
import threading

import numpy as np
import pytest
import torch
from support.disk import another_boot, contents
from support.replay import DENSE, VARIED, check_tree, episodes, numbers_in, replay, row, rows
from tensordict import TensorDict

import memmapdict as md


def filled(path, count=8, capacity=5, **options):
    buffer = replay(path, capacity, seed=0, **options)
    buffer.extend(rows(range(count)))
    return buffer


def test_a_ring_keeps_the_last_rows(path):
    buffer = filled(path)
    assert (len(buffer), buffer.row_ids, buffer[-1]["n"], buffer[0]["n"]) == (5, range(3, 8), 7, 3)
    assert numbers_in(buffer[:]) == numbers_in(md.open(path, backend="numpy").read()) == [3, 4, 5, 6, 7]
    assert [one["n"] for one in buffer] == [3, 4, 5, 6, 7]
    assert buffer[[[0, -1], [2, 2]]]["n"].tolist() == [[3, 7], [5, 5]]
    assert numbers_in(buffer[::-2]) == numbers_in(buffer[np.arange(5) % 2 == 0])[::-1] == [7, 5, 3]
    assert numbers_in(buffer[[]]) == []
    buffer[0]["obs"]["wide"][:] = 0
    assert numbers_in(buffer[:1]) == [3]


@pytest.mark.parametrize("index", [5, -6, [0, 5], 2**70, [0.5], [True, False], np.array([2**63], np.uint64)])
def test_bad_positions(path, index):
    with pytest.raises(IndexError):
        filled(path)[index]


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda one: one.pop("n"), md.SchemaError, "lack 'n'"),
        (lambda one: one.update(extra=1), KeyError, "no key 'extra'"),
        (lambda one: one.update(m=one.pop("n")), KeyError, "no key 'm'"),
        (lambda one: one.update(n=0.5), md.SchemaError, "cannot represent 0.5"),
        (lambda one: one.update(n=2**63), md.SchemaError, "cannot represent"),
        (lambda one: one.update(n=np.ma.masked_all((), np.int64)), md.SchemaError, "masked"),
        (lambda one: one.update(obs=1), md.SchemaError, "is a group"),
        (lambda one: one["obs"].update(odd=2), md.SchemaError, "cannot represent 2"),
        (lambda one: one["obs"].update(wide=np.ones((2, 150), np.int32)), md.SchemaError, "shape"),
        (lambda one: one["obs"].update(wide=np.full(300, 0.5, np.float32)), md.SchemaError, "cannot represent"),
    ],
)
def test_a_bad_row_changes_nothing(path, change, error, words):
    buffer, bad = filled(path), row(8)
    change(bad)
    with pytest.raises(error, match=words):
        buffer.add(bad)
    assert numbers_in(buffer[:]) == [3, 4, 5, 6, 7]


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint8", "int32", "int64", "uint64", "float16", "float32", "bfloat16"]
)
def test_numbers_are_added_as_a_store_takes_them(path, dtype):
    buffer, store = replay(path, 4, {"x": dtype}), md.create(path.parent / "store", {"x": dtype}, 1, backend="numpy")
    edges = [sign * 2**bits + shift for sign in (1, -1) for bits in (0, 7, 8, 31, 63, 64) for shift in (-1, 0)]
    floats = [0.1, 1.0, -0.0, 1e39, 3.4028235e38, 1e-50, float("nan"), float("inf")]
    others = [True, np.True_, np.int8(-3), np.float32(0.1), np.float64(0.1), np.array(1, ">i4"), np.ones(1), "1", None]
    for value in [0, *edges, *floats, *others]:
        try:
            store[0] = {"x": value}
        except md.SchemaError:
            with pytest.raises(md.SchemaError):
                buffer.add({"x": value})
        else:
            buffer.add({"x": value})
        assert buffer[-1]["x"].tobytes() == store["x"].tobytes(), value


def test_strided_and_repeated_values(path):
    buffer = replay(path, 3, {"a": "int64[2, 2]", "b": "int8"})
    square = np.arange(4).reshape(2, 2)
    for _ in range(2):
        buffer.add({"a": square.T, "b": 1})
    assert buffer[1]["a"].tolist() == [[0, 2], [1, 3]]
    for count in (2, 5):
        buffer.extend({"a": square, "b": np.arange(count)})
        assert (buffer[-2:]["a"] == square).all() and buffer[-2:]["b"].tolist() == [count - 2, count - 1]
    with pytest.raises(md.SchemaError, match=r"One row goes to .* add\(\)"):
        buffer.extend({"a": square, "b": 1})


def test_an_overwritten_row_keeps_its_own_priority(path):
    buffer = filled(path, 4, 4, prioritized=True, alpha=1, beta=1)
    buffer.add(row(4))
    buffer.update_priority([0, 1], [1000, 0.5])
    buffer.add(row(5), priority=0.25)
    batch = replay(path, beta=1, seed=0).sample(200)
    assert dict(zip(batch["n"], batch["priority_weight"], strict=True)) == {2: 0.25, 3: 0.25, 4: 0.25, 5: 1}


@pytest.mark.parametrize(
    ("ids", "priority", "error"),
    [
        ([4], [-1], ValueError),
        ([4, 5], [2, np.nan], ValueError),
        ([4], np.inf, ValueError),
        ([4, 5], [1, 2, 3], ValueError),
        ([4], ["1"], TypeError),
        ([4.0], [1], TypeError),
        ([4, 8], [2, 2], IndexError),
        ([4, -1], [2, 2], IndexError),
    ],
)
def test_bad_priorities_change_nothing(path, ids, priority, error):
    buffer = filled(path, prioritized=True)
    with pytest.raises(error):
        buffer.update_priority(ids, priority)
    assert (buffer.sample(100)["priority_weight"] == 1).all()


@pytest.mark.parametrize("alpha", [0, 0.6])
def test_priority_zero_is_never_drawn(path, alpha):
    buffer = filled(path, prioritized=True, alpha=alpha)
    buffer.update_priority(range(3, 7), -0.0)
    assert set(buffer.sample(50)["n"]) == {7}
    buffer.update_priority(7, 0)
    with pytest.raises(ValueError, match="priority 0"):
        buffer.sample(1)


def test_a_snapshot_stays_as_it_was(path):
    buffer = filled(path, prioritized=True)
    buffer.update_priority([3, 4, 5, 6], 0)
    copy = buffer.snapshot(path.parent / "copy")
    buffer.extend(rows(range(8, 20)))
    assert numbers_in(copy[:]) == numbers_in(md.open(copy.path, backend="numpy").read()) == [3, 4, 5, 6, 7]
    assert set(copy.sample(20)["row_id"]) == {7}
    md.verify(copy.path)
    with pytest.raises(FileExistsError):
        buffer.snapshot(copy.path)
    with pytest.raises(ValueError, match="cannot lie"):
        buffer.snapshot(path, overwrite=True)
    assert buffer.snapshot(copy.path, overwrite=True).row_ids == range(15, 20)


@pytest.mark.parametrize(
    "given",
    [
        {"capacity": 6},
        {"prioritized": False},
        {"alpha": 0.5},
        {"schema": {"n": "int64"}},
        {"schema": {**DENSE, "n": "int8"}},
    ],
)
def test_arguments_that_contradict_the_buffer(path, given):
    filled(path, prioritized=True).close()
    before = contents(path)
    with pytest.raises(ValueError, match=f"has (another )?{next(iter(given))}"):
        replay(path, **given)
    assert replay(path, 5, DENSE, True, 0.6).alpha == 0.6
    assert contents(path) == before


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        ({"capacity": None}, FileNotFoundError, "needs a `capacity`"),
        ({"capacity": 0}, ValueError, "at least 1"),
        ({"capacity": 1e6}, TypeError, "must be an int"),
        ({"capacity": 2**45, "schema": DENSE}, OSError, "bytes are needed"),
        ({"capacity": 2**45, "prioritized": True}, OSError, "bytes are needed"),
        ({"alpha": 0.5}, ValueError, "prioritized=True"),
        ({"prioritized": True, "alpha": float("nan")}, ValueError, "alpha"),
        ({"beta": -1}, ValueError, "beta"),
        ({"backend": "jax"}, ValueError, "backend"),
        ({"sampler": "fifo"}, TypeError, "sampler"),
        ({"schema": {}}, md.SchemaError, "field"),
        ({"schema": {"row_id": "int64"}}, md.SchemaError, "Rename the field"),
        ({"schema": {"priority_weight": {"a": "int64"}}}, md.SchemaError, "Rename the field"),
        ({"codec": "zip"}, md.SchemaError, "unknown codec"),
        ({"schema": {"x": "int8"}, "codec": {"y": "zstd"}}, md.SchemaError, "no key 'y'"),
    ],
)
def test_bad_arguments_make_nothing(path, given, error, words):
    with pytest.raises(error, match=words):
        md.ReplayBuffer(path, **{"capacity": 4, **given})
    assert not os.listdir(path.parent)


def test_other_things_at_the_path(path):
    md.save(path.parent / "store", {"x": np.ones(3)}, backend="numpy")
    with pytest.raises(FileExistsError, match="not a buffer"):
        replay(path.parent / "store", 4)
    with pytest.raises(FileExistsError, match="left alone"):
        replay(path.parent, 4)
    replay(path, 4)
    with pytest.raises(ValueError, match="is a ReplayBuffer"):
        episodes(path)


def test_a_learner_attaches_before_there_is_a_schema(path):
    actor, learner, late = replay(path, 4, prioritized=True), replay(path), replay(path)
    assert (learner.schema, learner.capacity, len(learner), len(md.open(path))) == (None, 4, 0, 0)
    with pytest.raises(ValueError, match=r"empty.*wait\(n\)"):
        learner.sample(1)
    with pytest.raises(TimeoutError, match="has 0 rows"):
        learner.wait(1, timeout=0.01)
    with pytest.raises(ValueError, match="can never hold 5"):
        learner.wait(5)
    for bad in ({"row_id": 1}, {"n": 2**70}, {"text": None}):
        with pytest.raises(md.SchemaError):
            actor.add(bad)
    assert actor.schema is None
    thread = threading.Thread(target=actor.extend, args=(rows(range(3)),))
    thread.start()
    learner.wait(3, timeout=60)
    thread.join()
    assert set(numbers_in(learner.sample(40))) == {0, 1, 2}
    assert late.add(row(3)) == 3
    assert learner.schema == md.Schema(DENSE)


def test_variable_leaves(path):
    buffer = replay(path, 4)
    replay(path, schema=VARIED).extend(rows(range(6), True))
    with pytest.raises(md.SchemaError, match="max_shape"):
        buffer.add({**row(6, True), "text": "x" * 25})
    assert numbers_in(buffer[:]) == [2, 3, 4, 5]
    assert buffer[0]["text"] == "é2"
    batch = buffer.sample(30, pad=-1)
    assert np.array_equal(batch["sizes"]["boxes"][:, 0], batch["n"] % 4)
    assert np.array_equal((batch["boxes"][..., 0] != -1).sum(1), batch["n"] % 4)
    assert md.ReplayBuffer(path).sample(3)["boxes"].is_nested


def test_torch_batches(path):
    buffer = md.ReplayBuffer(path, 8, prioritized=True, seed=0)
    values = torch.arange(6.0, requires_grad=True)
    buffer.extend(TensorDict({"x": values, "next": {"y": values.bfloat16()}}, [6]))
    buffer.add(buffer[2])
    batch = buffer.sample(16, device="cpu")
    assert (batch.batch_size, batch.device, batch["next", "y"].dtype) == ((16,), torch.device("cpu"), torch.bfloat16)
    buffer.update_priority(torch.arange(7), torch.eye(7, requires_grad=True)[:, 3:4])
    memory = batch["x"].data_ptr()
    assert buffer.sample(16, out=batch) is batch and batch["x"].data_ptr() == memory
    assert (batch["x"] == 3).all() and (batch["next", "y"] == 3).all() and (batch["row_id"] == 3).all()
    assert buffer.sample(2, device="meta")["x"].is_meta
    with pytest.raises(md.SchemaError, match="in `out`"):
        buffer.sample(15, out=batch)


@pytest.mark.parametrize("prioritized", [False, True])
def test_saved_state_gives_the_same_draws(path, prioritized):
    buffer = filled(path, prioritized=prioritized, beta=0.7)
    assert numbers_in(buffer.sample(40)) == numbers_in(replay(path, seed=0).sample(40))
    state, resumed = json.loads(json.dumps(buffer.state_dict())), replay(path)
    resumed.load_state_dict(state)
    assert numbers_in(buffer.sample(40)) == numbers_in(resumed.sample(40)) and resumed.beta == 0.7
    for bad in ({}, {**state, "rng": {"bit_generator": "seed"}}, {**state, "sampler": 1}):
        with pytest.raises(ValueError, match="state"):
            resumed.load_state_dict(bad)


def test_a_pickled_handle(path):
    buffer = filled(path, beta=0.7)
    data = pickle.dumps(buffer)
    copies = [buffer, pickle.loads(data), pickle.loads(data)]
    assert len(data) < 1000 and copies[1].beta == 0.7
    assert len({tuple(numbers_in(each.sample(64))) for each in copies}) == 3
    buffer.snapshot(path.parent / "copy").snapshot(path, overwrite=True)
    for stale in (lambda: pickle.loads(data), lambda: buffer.add(row(1)), lambda: buffer.clear()):
        with pytest.raises(md.FormatError, match="replaced"):
            stale()


@pytest.mark.parametrize("prefetch", [0, 2])
def test_batches_are_the_draws_in_order(path, prefetch):
    batches, twin = filled(path).batches(8, prefetch=prefetch), replay(path, seed=0)
    assert [numbers_in(next(batches)) for _ in range(5)] == [numbers_in(twin.sample(8)) for _ in range(5)]
    batches.close()
    with pytest.raises(ValueError, match="empty"):
        next(replay(path.parent / "empty", 2).batches(8, prefetch=prefetch))


class InTurn:
    weighted, drawn = True, 0

    def __call__(self, row_ids, count, rng):
        self.drawn += count
        return [row_ids[at % len(row_ids)] for at in range(self.drawn - count, self.drawn)], np.full(count, 0.5)

    def state_dict(self):
        return self.drawn

    def load_state_dict(self, state):
        self.drawn = state


def test_a_sampler_of_ones_own(path):
    buffer, resumed = filled(path, sampler=InTurn()), replay(path, sampler=InTurn())
    assert numbers_in(buffer.sample(3)) == [3, 4, 5]
    resumed.load_state_dict(buffer.state_dict())
    batch = resumed.sample(3)
    assert numbers_in(batch) == [6, 7, 3] and (batch["priority_weight"] == 0.5).all()
    assert numbers_in(replay(path, sampler=lambda ids, count, rng: ids[-count:]).sample(2)) == [6, 7]
    for answer, error in (([2], IndexError), ([8], IndexError), ([3, 4], ValueError), ([3.0], ValueError)):
        with pytest.raises(error, match="the sampler"):
            replay(path, sampler=lambda *_, answer=answer: answer).sample(1)


def test_repair_keeps_a_buffer(path):
    filled(path, prioritized=True).close()
    md.repair(path)
    assert set(numbers_in(replay(path, seed=0).sample(60))) == {3, 4, 5, 6, 7}


def test_closing_lets_go(path):
    with filled(path, prioritized=True) as buffer:
        buffer.sample(2)
    buffer.close()
    with open("/proc/self/maps") as maps:
        assert str(path) not in maps.read()
    assert np.load(path / "n.npy").tolist() == [5, 6, 7, 3, 4] and "closed" in repr(buffer)
    for use in (len, lambda closed: closed.add(row(1)), lambda closed: closed.sample(1)):
        with pytest.raises(ValueError, match="closed"):
            use(buffer)


def test_a_sealed_buffer_is_only_sampled(path):
    buffer = filled(path, prioritized=True)
    md.open(path, "r+").seal()
    for write in (lambda: buffer.add(row(9)), lambda: buffer.update_priority(7, 2), buffer.clear):
        with pytest.raises(PermissionError, match="sealed"):
            write()
    assert set(numbers_in(replay(path, seed=0).sample(60))) == {3, 4, 5, 6, 7}


@pytest.mark.parametrize("write", [lambda buffer: buffer.add(row(8)), lambda buffer: buffer.update_priority(7, 2)])
def test_power_loss_after_a_write_is_noticed(path, write):
    buffer = filled(path, prioritized=True)
    replay(path).flush()
    with another_boot():
        assert len(replay(path)) == 5
    shutil.copy(path / "@replay/tree.npy", path.parent / "old.npy")
    buffer.update_priority(6, 5)
    write(buffer)
    (path / "@replay/tree.npy").write_bytes((path.parent / "old.npy").read_bytes())
    with another_boot():
        with pytest.warns(RuntimeWarning, match="in doubt"):
            survivor = replay(path)
        survivor.sample(1)
        check_tree(survivor)


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("settings.json", lambda data: None, "is missing"),
        ("settings.json", lambda data: data[:20], "is damaged"),
        ("settings.json", lambda data: data.replace(b"0.6", b"-1"), "is damaged"),
        ("settings.json", lambda data: data.replace(b": 1", b": 4"), "newer"),
        ("tree.npy", lambda data: None, "is missing"),
        ("priorities.npy", lambda data: data[:-8], "copy interrupted"),
        ("priorities.npy", lambda data: data.replace(b"<f8", b"<i8"), "header"),
    ],
)
def test_damage_is_named(path, name, damage, words):
    filled(path, prioritized=True).close()
    file = path / "@replay" / name
    data = damage(file.read_bytes())
    file.unlink() if data is None else file.write_bytes(data)
    with pytest.raises(md.FormatError, match=f"{name}.*{words}"):
        replay(path)
    assert len(md.open(path)) == 5
