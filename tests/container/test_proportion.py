"""Memory and work are in proportion to the result. Work is counted in lines of Python, so nothing is timed."""

import gc
import mmap
import resource
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from support import container as c
from support.disk import finish, start, without_syncs

import memmapdict as md
from memmapdict import system
from memmapdict.disk.store import Store
from memmapdict.engine.row_map import MOST_ARRAYS
from memmapdict.system.memory_map import MemoryMap

ROWS = 1 << 20
VIEWS = {
    "store": lambda store: store,
    "reversed": lambda store: store[::-1],
    "concat": lambda store: md.concat([store[: ROWS // 2], store[ROWS // 2 :]]),
    "stack": lambda store: md.stack([store[::2], store[1::2]], dim=1),
}
READS = {
    "read": lambda view, out: view.read()["x"],
    "out": lambda view, out: view.read(out={"x": out})["x"],
    "to": lambda view, out: view.to("cpu")["x"],
    "leaf": lambda view, out: np.asarray(view["x"]),
    "evict": lambda view, out: np.concatenate([block["x"] for block in view.blocks(evict=True)]),
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("name", VIEWS)
def test_a_large_read_takes_the_result_and_a_block(tmp_path, monkeypatch, name, read):
    data = np.arange(ROWS).astype("int8")
    view = VIEWS[name](md.save(tmp_path / "s", {"x": data}, sync=False, backend="numpy"))
    out = np.empty(view.batch_size, "int8")
    c.lower(monkeypatch, BLOCK_ROWS=ROWS // 128)
    tracemalloc.start()
    try:
        found, peak = READS[read](view, out), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.array_equal(found.ravel(), data[::-1] if name == "reversed" else data)
    assert peak < 3 * ROWS


def lines_run(work):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


def views_of_a_concat(index):
    def prepare(path, count):
        store = md.save(path, {"x": np.arange(4)}, sync=False, backend="numpy")
        inner = md.concat([store] * count)
        views = [inner[index(at)] for at in range(0, 4 * count, 4)]

        def work():
            joined = md.concat(views)
            assert joined.read()["x"].tolist() == np.arange(4)[index(0)].tolist() * count
            assert joined.paths == [path] and not joined.refresh()._plan.source.odd_attrs()

        return work

    return prepare


def groups(use):
    def prepare(path, count):
        data = {f"{kind}{at}": {"x": [at]} if kind == "g" else [at] for at in range(count) for kind in "gk"}
        store = md.save(path, data, sync=False, backend="numpy")
        return lambda: use(store, [f"g{at}" for at in range(count)])

    return prepare


def views_of_a_store(path, count):
    view = md.save(path, [1, 2, 3], sync=False, backend="numpy")[::2]
    return lambda: md.concat([view] * count).read()


LINEAR = {
    "strided views of a store": views_of_a_store,
    "strided views of a concat": views_of_a_concat(lambda at: slice(at, at + 4, 2)),
    "slices of a concat": views_of_a_concat(lambda at: slice(at, at + 3)),
    "stack_keys of groups": groups(lambda store, names: store.stack_keys("g").read()),
    "stack_keys of leaves": groups(lambda store, names: store.stack_keys("k").read()),
    "keys of each group": groups(lambda store, names: [store[name].keys() for name in names]),
    "select of each group": groups(lambda store, names: [store.select(name).keys() for name in names]),
}


@pytest.mark.parametrize("name", LINEAR)
def test_four_times_the_members_or_keys_take_four_times_the_work(name):
    with c.scratch() as directory, without_syncs():
        small, large = (lines_run(LINEAR[name](directory / str(count), count)) for count in (40, 160))
    assert large < 4.2 * small


def test_members_stay_mapped_while_the_mappings_fit(tmp_path, monkeypatch):
    """In the proportion of 12,000 stores of two leaves to Linux's 65,530 mappings."""
    for number in range(24):
        md.save(tmp_path / f"s{number}", {"a": [number], "b": [number]}, sync=False, backend="numpy")
    monkeypatch.setattr(Store.__base__, "_holders", {})
    monkeypatch.setattr(Store.__base__, "_count", 0)
    monkeypatch.setattr(system, "most_mappings", lambda: 131)
    joined = md.concat(tmp_path / "s", backend="numpy")
    joined.read()
    monkeypatch.setattr(Store, "_map", None)
    assert joined.read()["b"].tolist() == list(range(24))


@pytest.mark.parametrize("shape", ["int64", "int64[?]"])
def test_mappings_that_are_let_go_do_not_last_until_the_call_ends(tmp_path, monkeypatch, shape):
    """In the proportion of 38,000 stores of four leaves to Linux's 65,530 mappings."""
    rows, most, counts, map_file = np.arange(150), 256, [], system.map_file
    for number in rows:
        md.create(tmp_path / f"s{number}", {**dict.fromkeys("abc", "int64"), "d": shape}, 1, backend="numpy").close()
    joined = md.concat(tmp_path / "s", "r+", backend="numpy")
    value = {**dict.fromkeys("abc", rows), "d": rows if shape == "int64" else list(rows[:, None])}
    calls = {
        "gather": lambda: joined[rows[::-1]],
        "read": joined.read,
        "blocks": lambda: list(joined.blocks(len(rows), evict=True)),
        "scatter": lambda: joined.__setitem__(rows[::-1], value),
        "slice": lambda: joined.__setitem__(slice(None), value),
    }
    monkeypatch.setattr(Store.__base__, "_holders", {})
    monkeypatch.setattr(Store.__base__, "_count", 0)
    monkeypatch.setattr(system, "most_mappings", lambda: most)
    c.lower(monkeypatch, MOST_ARRAYS=MOST_ARRAYS * most // 65_536)
    monkeypatch.setattr(system, "map_file", lambda *how: counts.append(MemoryMap.count()) or map_file(*how))
    gc.collect()
    others, peaks = MemoryMap.count(), {}
    for name, call in calls.items():
        joined[rows[:36]]
        call()
        peaks[name], counts[:] = max(counts) - others, []
    assert {name: peak for name, peak in peaks.items() if peak > most * 15 // 16} == {}
    assert joined[rows]["c"].tolist() == rows.tolist()


@pytest.mark.parametrize("order", ["forward", "shuffled"])
def test_rows_that_are_kept_share_a_mapping_and_follow_the_file(tmp_path, backend, order):
    writer = md.save(tmp_path / "s", {"x": np.zeros((500, 3))}, sync=False)
    reader = md.open(writer.path, backend=backend)
    rows = range(500) if order == "forward" else np.random.default_rng(0).permutation(500)
    kept = [reader[row]["x"] for row in rows]
    assert Path("/proc/self/maps").read_text().count(f"{writer.path}/x.npy") <= 5
    writer["x"] = 7
    assert all(row.tolist() == [7] * 3 for row in kept)


def test_one_row_that_is_kept_many_times_follows_the_file(tmp_path, backend, monkeypatch):
    writer = md.save(tmp_path / "s", {"x": np.zeros((2, 3))}, sync=False)
    reader, most = md.open(writer.path, backend=backend), 2 * MemoryMap.count() + 100
    monkeypatch.setattr(system, "most_mappings", lambda: most)
    kept = [reader[0]["x"] for _ in range(most)]
    writer["x"] = 7
    assert MemoryMap.count() < most and all(row.tolist() == [7] * 3 for row in kept)


@pytest.mark.parametrize(("gigabytes", "in_use"), [(4, 0), (0.75, 0), (0.75, 64)])
def test_a_read_only_leaf_does_not_count_against_a_limit_on_memory(tmp_path, backend, gigabytes, in_use):
    writer = md.create(tmp_path / "s", {"x": "uint8[1024]"}, int(gigabytes * 2**20), sparse=True, backend=backend)

    def read():
        _held = [mmap.mmap(-1, 2**30, flags=mmap.MAP_PRIVATE) for _ in range(in_use)]
        with open("/proc/self/status") as status:
            used = next(int(line.split()[1]) << 10 for line in status if line.startswith("VmData"))
        resource.setrlimit(resource.RLIMIT_DATA, (used + 2**30, -1))
        reader = md.open(writer.path, backend=backend)
        leaf, row = reader["x"], reader[-1]["x"]
        writer[[-1]] = {"x": 7}
        assert leaf[-1, 0] == row[0] == 7 and np.empty(2**29, "uint8").size
        with pytest.raises(PermissionError if backend == "torch" else ValueError, match="read-only"):
            leaf[0] = 1

    assert finish(start(read)) == 0
