"""A change of keys that comes at any line of another call, or between a handle's opening and its first read."""

import itertools
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.container import scratch
from support.disk import finish, load, start, without_syncs
from support.tracer import at_line

import memmapdict as md
from memmapdict.disk import mapped_store
from memmapdict.system import lock

OLD, NEW = ["aa", "bb"], ["0123456789", "xyz"]


@pytest.fixture
def path(tmp_path):
    with without_syncs():
        yield tmp_path / "store"


def make(path):
    return md.save(path, {"a": [1, 2], "b": [3, 4], "t": OLD}, sync=False, overwrite=True, backend="numpy")


def lists(store):
    return {key: list(leaf) for key, leaf in store.read().items()}


def at_once(monkeypatch, *works):
    """Each thread gets as far as asking for the lock before any of them has it."""
    barrier, run, arrived = threading.Barrier(len(works)), lock.run, threading.local()

    def run_together(*arguments, **options):
        if not vars(arrived):
            arrived.once = barrier.wait(60)
        return run(*arguments, **options)

    with monkeypatch.context() as patch, ThreadPoolExecutor(len(works)) as threads:
        patch.setattr(lock, "run", run_together)
        return [future.exception() for future in [threads.submit(work) for work in works]]


def test_threads_add_keys_at_once(path, monkeypatch):
    store = make(path)
    assert at_once(monkeypatch, *(lambda key=key: store.__setitem__(key, [5, 6]) for key in "xyz")) == [None] * 3
    assert [lists(load(path))[key] for key in "xyz"] == [[5, 6]] * 3


def test_threads_add_one_key_with_two_dtypes(path, monkeypatch):
    store = make(path)
    errors = at_once(monkeypatch, lambda: store.__setitem__("x", [5, 6]), lambda: store.__setitem__("x", [0.5, 1.5]))
    assert errors[0] is None and isinstance(errors[1], md.SchemaError | None)
    assert lists(load(path))["x"] == [5, 6]


def test_threads_drop_and_rename_keys_at_once(path, monkeypatch):
    store = make(path)
    works = lambda: store.__delitem__("a"), lambda: store.__delitem__("b"), lambda: store.rename_key_("t", "u")
    assert at_once(monkeypatch, *works) == [None] * 3
    assert lists(load(path)) == {"u": OLD}


def test_of_two_threads_that_drop_one_key_the_second_is_told(path, monkeypatch):
    store = make(path)
    errors = at_once(monkeypatch, *[lambda: store.__delitem__("a")] * 2)
    assert {type(error) for error in errors} == {type(None), KeyError}


def new_text(store):
    store.set_at_("t", "cc", 0)
    store.rename_key_("t", "u")
    store["t"] = NEW


def swap(store):
    store.rename_key_("a", "c").rename_key_("b", "a").rename_key_("c", "b")


def test_a_reader_does_not_put_old_entries_on_new_values(path):
    writer, reader = make(path), load(path)
    writer.set_at_("t", "cc", 0)
    del writer["t"]
    writer["t"] = NEW
    for read in (reader.read, lambda: reader["t"][0], lambda: reader[[0]]):
        with pytest.raises(md.FormatError, match=r"leaf 't' was removed, renamed or replaced .* Open it again"):
            read()
    assert lists(reader.refresh())["t"] == NEW


def test_a_join_does_not_mix_swapped_names(path):
    writer, joined = make(path), md.concat([path], backend="numpy")
    assert joined["a"].tolist() == [1, 2]
    swap(writer)
    with pytest.raises(md.FormatError, match="leaf 'b' was removed, renamed or replaced"):
        joined["b"].tolist()


@pytest.mark.parametrize("again", [False, True])
def test_a_join_that_has_mapped_nothing_tells_a_new_file_from_the_old(path, again):
    """Most file systems give a new file the number of the one that was just removed."""
    writer, joined = make(path), md.concat([path], backend="numpy")
    del writer["a"]
    if again:
        writer["a"] = [7, 8]
    assert joined["b"].tolist() == [3, 4]
    with pytest.raises(md.FormatError, match="leaf 'a' was removed, renamed or replaced"):
        joined["a"].tolist()


def test_a_join_does_not_read_what_another_program_put_in_a_leafs_place(path):
    make(path).close()
    joined = md.concat([path], backend="numpy")
    np.save(path / "other.npy", np.arange(1000.0))
    os.replace(path / "other.npy", path / "a.npy")
    with pytest.raises(md.FormatError, match="Was the file replaced"):
        joined["a"].tolist()


def test_a_join_reads_no_file_that_was_saved_over(path, tmp_path):
    md.save(path, np.arange(4), backend="numpy").close()
    np.save(file := tmp_path / "f.npy", np.arange(4))
    joins = [
        md.concat(both, io=io, backend="numpy") for both in ([path, file], [file, path]) for io in ("pread", "mmap")
    ]
    assert all(joined.read()["data"].tolist() == [0, 1, 2, 3] * 2 for joined in joins)
    np.save(file, np.ones(40))
    for joined in joins:
        with pytest.raises(md.FormatError, match=r"f\.npy"):
            joined.read()


def test_each_member_keeps_its_io(path, tmp_path):
    md.save(path, np.arange(4000), backend="numpy").close()
    np.save(tmp_path / "f.npy", np.arange(4))
    joined = md.concat([tmp_path / "f.npy", md.open(path, io="pread", backend="numpy")])
    os.truncate(path / "data.npy", 4096)

    def read():
        with pytest.raises(md.FormatError, match="cut short"):
            joined.read()

    assert finish(start(read)) == 0


def grow(store):
    store.append({"a": 5, "b": 6, "t": "c"})


REFUSED = "refused"
#: A call; what another thread does to its handle meanwhile; and what the call may return and the store then hold.
MEANWHILE = {
    "text": (lambda store: lists(store)["t"], new_text, lambda got, now: got in (OLD, ["cc", "bb"], NEW)),
    "one text": (lambda store: store["t"][1], new_text, lambda got, now: got in ("bb", "xyz")),
    "two keys": (lists, swap, lambda got, now: {got["a"][0], got["b"][0]} == {1, 3}),
    "write text": (
        lambda store: store.set_at_("t", "dd", 1),
        new_text,
        lambda got, now: (now["u"], now["t"]) in ((["cc", "dd"], NEW), (["cc", "bb"], [NEW[0], "dd"])),
    ),
    "append": (
        grow,
        lambda store: store.__setitem__("x", 9),
        lambda got, now: now["x"] == [9] * (2 if got is REFUSED else 3),
    ),
    "add": (
        lambda store: store.__setitem__("x", [7, 8]),
        grow,
        lambda got, now: now.get("x") == (None if got is REFUSED else [7, 8]),
    ),
}


@pytest.mark.parametrize("name", MEANWHILE)
def test_a_call_sees_one_version_of_the_keys(name):
    call, change, is_right = MEANWHILE[name]

    def attempt(work):
        try:
            return work(store)
        except md.SchemaError:
            return REFUSED

    def happen():
        if not lock._running and not mapped_store._resizing._is_owned():  # or the other thread would have to wait
            happened.append(attempt(change) is not REFUSED)

    compared = 0
    with scratch() as directory, without_syncs():
        for line in itertools.count(0, 5 if name == "add" else 2):
            store, happened = make(directory / "store"), []
            store._plan.source.unmap()
            place, got = at_line(line, happen, lambda: attempt(call))
            if not place:
                break
            if any(happened):
                assert is_right(got, lists(load(store.path))), place
                compared += 1
            shutil.rmtree(store.path)
    assert compared > 5


def test_a_refresh_does_not_undo_what_another_thread_has_changed(path):
    def change():
        if not mapped_store._resizing._is_owned():
            store.refresh()[f"k{line}"] = store.attrs["line"] = line
            assert f"k{line}" in store
            changed.append(line)

    for line in itertools.count():
        store, changed = md.save(path, {"a": [1]}, overwrite=True, sync=False, backend="numpy"), []
        load(path, "r+")["b"] = 1
        if not at_line(line, change, store.refresh)[0]:
            break
        assert not changed or (f"k{line}" in store and store.attrs == {"line": line})
    assert line > 20


def test_a_new_leaf_does_not_pass_for_the_rows_that_a_refresh_brings_meanwhile(path, monkeypatch):
    store, infer = make(path), md.Schema.infer
    grow(load(path, "r+"))
    monkeypatch.setattr(md.Schema, "infer", lambda *arguments: (store.refresh(), infer(*arguments))[1])
    with pytest.raises(md.SchemaError, match="3 rows by now, not 2"):
        store["x"] = [7, 8]


def test_a_child_that_is_forked_at_any_line_of_another_threads_read_can_read(path):
    store = make(path)

    def read():
        assert store.exclude("a")[[0]]["b"] == 3

    def fork_from_another_thread():
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(lambda: finish(start(read))).result() == 0

    for line in itertools.count(0, 4):
        store = load(path)
        if not at_line(line, fork_from_another_thread, read)[0]:
            break
    assert line > 40
