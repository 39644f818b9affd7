"""A writer is stopped at every step of each protocol: by its death, and by Ctrl-C."""

import functools
import itertools
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.disk import (
    FIELDS,
    kill_writers,
    load,
    lock_is_free,
    make,
    numbers_in,
    picture,
    replica,
    row,
    rows,
    stopped_at,
    without_syncs,
)
from support.tracer import at_line, interrupt

import memmapdict as md
from memmapdict import system

CHANGES = {
    "append": lambda store: store.append(row(4)),
    "growth": lambda store: store.extend(rows(range(4, 80))),
    "streamed": lambda store: store.extend(rows(range(4, 230))),
    "values": lambda store: store.set_at_("text", "a longer text than it was", 1),
    "flush": lambda store: store.flush(),
    "add": lambda store: store.__setitem__(("new", "deep"), ["a", "b", "c", "d"]),
    "drop": lambda store: store.__delitem__("obs"),
    "rename": lambda store: store.rename_key_("boxes", ("moved", "boxes")),
    "attrs": lambda store: store.attrs.update(epoch=2),
    "seal": lambda store: store.seal(),
    "unseal": lambda store: store.unseal(),
}


@pytest.fixture(autouse=True)
def _quick():
    with without_syncs():
        yield


@pytest.fixture
def thread():
    """A tracer that raises inside an `except` block leaves that exception current for the rest of its thread's life."""
    with ThreadPoolExecutor(1) as pool:
        yield pool


def prepared(tmp_path, name):
    """A function that puts a fresh store at the path, with an unflushed row; and the store before and after."""
    model, path = tmp_path / "model", tmp_path / "store"
    store = make(model, 3)
    store.append(row(3))
    if name == "unseal":
        store.seal()

    def reset():
        shutil.rmtree(path, ignore_errors=True)
        return replica(model, path)

    CHANGES[name](load(reset(), "r+"))
    return reset, picture(model), picture(path)


def carry_on(store, path):
    """A handle can add a row, change the keys and flush, and leaves no litter."""
    store.unseal()
    length = len(store)
    store.extend(store[[0]])
    store["extra"] = 1
    store.close()
    fresh = load(path)
    assert len(fresh) == len(np.load(path / "id.npy")) == length + 1
    assert fresh[-1]["text"] == fresh[0]["text"] == "é0"
    leaves = {"/".join(key) for key in fresh.schema.fields}
    found = {str(file.relative_to(path)) for file in path.rglob("*") if file.is_file()}
    assert {name.partition("@")[0].removesuffix(".npy") for name in found} == {*leaves, "schema.yaml", "state", "lock"}


@pytest.mark.parametrize("name", CHANGES)
def test_a_killed_change_is_all_or_nothing(tmp_path, name):
    reset, before, after = prepared(tmp_path, name)
    for step in itertools.count():
        path = reset()
        victim, bystander = load(path, "r+"), load(path, "r+")
        stopped = stopped_at(step, lambda: CHANGES[name](victim))  # noqa: B023
        assert picture(path) in ([before, after] if stopped else [after]), step
        assert len(np.load(path / "id.npy", mmap_mode="r")) <= len(load(path))
        md.verify(path)
        carry_on(bystander.refresh(), path)
        if not stopped:
            break
    assert step > 2


# A tracer can raise on a bare `try:` line, where no signal can, and where Python 3.11 skips the `with` around it.
@pytest.mark.filterwarnings("ignore:unclosed file:ResourceWarning")
@pytest.mark.parametrize("name", CHANGES)
def test_ctrl_c_at_any_line_leaves_the_handle_usable_and_the_lock_free(tmp_path, thread, name):
    reset, before, after = prepared(tmp_path, name)
    outcomes = []
    for line in itertools.count():
        path = reset()
        store = load(path, "r+")
        store[[0]]  # so that it has plans for the old mappings
        stopped = thread.submit(at_line, line, interrupt, functools.partial(CHANGES[name], store))
        if (error := stopped.exception()) is None:
            assert stopped.result()[0] is None, "the interrupt was swallowed"
            break
        if not isinstance(error, KeyboardInterrupt):
            raise error
        assert lock_is_free(path), error.__notes__
        outcomes.append(picture(path))
        assert outcomes[-1] in (before, after), error.__notes__
        if name in ("append", "growth", "streamed", "flush"):
            assert numbers_in(store) == list(range(len(store)))
            thread.submit(store.append, row(999)).result()
            assert numbers_in(store) == [*range(len(store) - 1), 999]
        else:
            thread.submit(carry_on, store.refresh(), path).result()
    assert before in outcomes and after in outcomes


SMALL = {"x": np.arange(1, 4), "group": {"text": ["a", "bb", "c"]}}
MAKERS = {
    "create": lambda path: md.create(path, {"x": "int64"}, 2, overwrite=True, backend="numpy"),
    "save": lambda path: md.save(path, SMALL, overwrite=True, backend="numpy"),
}


@pytest.mark.parametrize("maker", MAKERS)
@pytest.mark.parametrize("target", ["new path", "empty directory", "store", "store without exchange"])
def test_a_killed_maker_is_all_or_nothing_and_the_next_clears_up(tmp_path, monkeypatch, maker, target):
    if target == "store without exchange":
        monkeypatch.setattr(system.FileSystem, "exchange", lambda first, second: False)
    parent = tmp_path / "parent"
    path = parent / "store"
    MAKERS[maker](tmp_path / "model")
    after, set_aside = picture(tmp_path / "model"), 0
    for step in itertools.count():
        shutil.rmtree(parent, ignore_errors=True)
        (path if target == "empty directory" else parent).mkdir(parents=True)
        old = None
        if target.startswith("store"):
            old = md.save(path, {"old": np.arange(5)}, backend="numpy")
            old[0] = 0
            (path / "README").write_text("mine")
        before = picture(path)
        stopped = stopped_at(step, lambda: MAKERS[maker](path))
        if old is not None and not path.exists():
            with pytest.raises(md.FormatError, match=r"md\.repair puts it back"):
                load(path)
            assert len(md.repair(path)) == 1
            set_aside += 1
        found = picture(path)
        assert found in ([before, after] if stopped else [after]), step
        if old is not None and found == after:
            with pytest.raises(md.FormatError, match="replaced"):
                old[0] = 1
        elif old is not None:
            old.append({"old": 5})
        md.save(path, {"last": np.arange(2)}, overwrite=found is not None, backend="numpy")
        assert os.listdir(parent) == ["store"]
        assert set(os.listdir(path)) == {"last.npy", "lock", "schema.yaml", "state", *["README"] * (old is not None)}
        if not stopped:
            break
    assert step > 8
    assert set_aside == (target == "store without exchange")


def test_a_killed_repair_can_be_run_again(tmp_path):
    model, path = tmp_path / "model", tmp_path / "store"
    make(model, 20).close()
    os.truncate(model / "id.npy", 4096 + 8 * 11)
    os.unlink(model / "obs" / "odd.npy")
    md.repair(shutil.copytree(model, path))
    after = picture(path)
    for step in itertools.count():
        shutil.rmtree(path)
        shutil.copytree(model, path)
        stopped = stopped_at(step, lambda: md.repair(path))
        md.repair(path)
        assert picture(path) == after, step
        if not stopped:
            break
    assert len(load(path)) == 11


def test_writers_killed_at_random_moments(tmp_path):
    assert kill_writers(tmp_path / "store", 0, 24) > 0


def test_rows_outlive_a_writer_that_never_flushed(tmp_path):
    def write():
        md.create(tmp_path / "store", FIELDS, backend="numpy").extend(rows(range(30)))

    assert not stopped_at(10_000, write)
    assert numbers_in(load(tmp_path / "store")) == list(range(30))
