"""Power loss: the order of writes and syncs, and what a store is like on a disk that kept only some of them."""

import contextlib
import os
import random
import re
import shutil
import stat
import warnings
from unittest import mock

import numpy as np
import pytest
from support import compressed_stores
from support.disk import (
    FIELDS,
    another_boot,
    appending_in_python,
    load,
    make,
    numbers_in,
    patch_file,
    picture,
    row,
    rows,
    stepping,
    stopped_at,
)

import memmapdict as md
from memmapdict import system
from memmapdict.container import draft
from memmapdict.disk import state
from memmapdict.kernels import appender


class Disk:
    """What each file and folder under a root held when it was last synced, and when it was last seen."""

    def __init__(self, root):
        self.root, self.synced, self.seen, self.pins = root, {}, {}, {}
        self.top = self.look(root)
        self.synced.update(self.seen)

    def look(self, path):
        found = os.stat(path)
        if found.st_ino not in self.pins:
            self.pins[found.st_ino] = os.open(path, os.O_RDONLY)  # so that the number is not used again
        if stat.S_ISDIR(found.st_mode):
            self.seen[found.st_ino] = {name: self.look(f"{path}/{name}") for name in os.listdir(path)}
        else:
            self.seen[found.st_ino] = os.pread(self.pins[found.st_ino], found.st_size, 0)
        return found.st_ino

    def fsync(self, fd):
        self.look(self.root)
        if (inode := os.fstat(fd).st_ino) in self.seen:
            self.synced[inode] = self.seen[inode]

    def image(self, written_back, inode=None, name=""):
        """The tree after a power loss, if just the files and folders that `written_back` picks had reached the disk."""
        seen = self.seen[inode or self.top]
        held = seen if written_back(name, isinstance(seen, dict)) else self.synced.get(inode or self.top, type(seen)())
        if isinstance(held, bytes):
            return held
        return tuple((name, self.image(written_back, inode, name)) for name, inode in sorted(held.items()))


def unpack(image, path):
    if isinstance(image, bytes):
        return path.write_bytes(image)
    path.mkdir()
    for name, inner in image:
        unpack(inner, path / name)


def crashes(tmp_path, work):
    """Each store that a power loss during `work` could leave, with whether `work` had returned by then."""
    disk, chance, images = Disk(tmp_path / "live"), random.Random(0), {}
    policies = [
        lambda name, folder: False,
        lambda name, folder: True,
        lambda name, folder: folder,
        lambda name, folder: not folder,
        lambda name, folder: name == "state",
        lambda name, folder: name != "state",
        lambda name, folder: "@values" not in name,
        lambda name, folder: chance.random() < 0.5,
    ]

    def note(returned=False):
        disk.look(disk.root)
        for policy in policies:
            images[dict(disk.image(policy)).get("store")] = returned

    with mock.patch.object(os, "fsync", lambda fd: (note(), disk.fsync(fd))), stepping(note):
        work()
    note(returned=True)
    for fd in disk.pins.values():
        os.close(fd)
    path = tmp_path / "after"
    with another_boot(), mock.patch.object(os, "fsync", lambda fd: None):
        for image, returned in images.items():
            shutil.rmtree(path, ignore_errors=True)
            if image is not None:
                unpack(image, path)
            yield path, returned


@pytest.fixture
def live(tmp_path):
    (tmp_path / "live").mkdir()
    return tmp_path / "live" / "store"


@contextlib.contextmanager
def warned():
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield caught


def test_flushed_rows_survive_and_the_others_are_right_or_named(tmp_path, live):
    store = make(live, 3)

    def work():
        store.append(row(3))
        store.extend(rows(range(4, 60)))
        store.flush()

    doubts = 0
    for path, returned in crashes(tmp_path, work):
        with warned() as caught:
            found = load(path)
        assert len(found) >= (60 if returned else 3)
        named = caught and re.search(r"its (\d+) rows are safe|rows? (\d+) (to \d+ )?may be", str(caught[0].message))
        safe = int(named[1] or named[2]) if caught else len(found)
        assert safe in (3, 60)
        assert numbers_in(found[:safe]) == list(range(safe))
        if caught:
            doubts += 1
            assert not returned
            md.repair(path, drop_unflushed=True)
        with warned(), load(path, "r+") as found:
            found.append(row(safe))
        assert numbers_in(load(path)) == list(range(safe + 1))
    assert doubts > 10


@pytest.mark.parametrize("capacity", [None, 40], ids=["store", "ring"])
def test_compressed_rows_are_whole_or_zeros_and_the_store_goes_on(tmp_path, live, capacity):
    """The unflushed rows bring the dictionary."""
    handle = compressed_stores.writer(live, capacity)
    handle.extend(compressed_stores.rows(range(3)))
    handle.flush()

    def work():
        with compressed_stores.training_after(30):
            handle.extend(compressed_stores.rows(range(3, 43)))

    for path, _ in crashes(tmp_path, work):
        with warned(), compressed_stores.writer(path, capacity) as found:
            found.extend(compressed_stores.rows([50]))
        md.verify(path)
        texts = load(path).read()["text"]
        assert set(texts) <= {"", *(f"é{number}" for number in range(51))}
        assert texts[-1] == "é50"
        assert capacity or texts[:3] == ["é0", "é1", "é2"]
    assert compressed_stores.using_dictionary(live)


def test_overwritten_rows_are_never_changed_without_a_warning(tmp_path, live):
    store = make(live, 3)
    before = picture(live)

    def work():
        store[[1]] = rows([7])
        store.flush()

    for path, returned in crashes(tmp_path, work):
        with warned() as caught:
            load(path)
        if caught:
            assert "all rows are in doubt" in str(caught[0].message)
            assert not returned
        else:
            assert picture(path) in ([picture(live)] if returned else [before, picture(live)])


@pytest.mark.parametrize(
    "change",
    [
        lambda store: store.__setitem__(("new", "text"), ["a", "b", "c"]),
        lambda store: store.__delitem__("obs"),
        lambda store: store.rename_key_("obs", "seen"),
        lambda store: store.attrs.update(epoch=2),
        lambda store: store.seal(),
        lambda store: md.save(store.path, {"a": {"x": np.arange(1, 5)}}, overwrite=True, backend="numpy"),
    ],
    ids=["add", "drop", "rename", "attrs", "seal", "save"],
)
def test_a_change_is_all_or_nothing_and_durable_once_it_returns(tmp_path, live, change):
    store = make(live, 3)
    before = picture(live)
    for path, returned in crashes(tmp_path, lambda: change(store)):
        assert picture(path) in ([picture(live)] if returned else [before, picture(live)])
        md.verify(path)


@pytest.mark.parametrize("empty_directory", [False, True])
@pytest.mark.parametrize("sync", [False, True])
def test_a_new_store_is_durable_after_its_sync_or_its_first_flush(tmp_path, live, empty_directory, sync):
    if empty_directory:
        live.mkdir()

    def work():
        store = md.save(live, {"a": {"text": ["a", "b"]}}, sync=sync, backend="numpy")
        if not sync:
            store.flush()

    for path, returned in crashes(tmp_path, work):
        if sync or returned:
            assert picture(path) in ([picture(live)] if returned else [None, picture(live)])


def test_a_flush_covers_an_array_that_was_handed_out_before_the_last_one(tmp_path, live):
    store = make(live, 3)
    ids = store["id"]
    store.flush()

    def work():
        ids[0] = 9
        store.close()

    assert {int(load(path)["id"][0]) for path, returned in crashes(tmp_path, work) if returned} == {9}


@contextlib.contextmanager
def recording(path):
    events, words = (
        [],
        {value: name for name, value in vars(state).items() if name in ("DIRTY", "COMMITTED", "DURABLE")},
    )

    def spy(owner, name, describe):
        real = getattr(owner, name)

        def call(*arguments):
            if (event := describe(*arguments)) and event not in events[-1:]:
                events.append(event)
            return real(*arguments)

        return mock.patch.object(owner, name, call)

    with (
        spy(system, "sync", lambda file: f"sync {os.path.relpath(file, path)}"),
        spy(system, "write", lambda file, _, at: f"{'data' if at else 'head'} {os.path.relpath(file.path, path)}"),
        spy(system, "rename", lambda old, new: f"rename {os.path.relpath(new, path)}"),
        spy(state.State, "store", lambda _, word, value: word in words and f"{words[word]}={value}"),
        spy(appender, "store", lambda _, word, value: word in words and f"{words[word]}={value}"),
        appending_in_python(),
    ):
        yield events


def test_the_order_of_writes_syncs_and_renames(live):
    store = md.save(live, {"x": np.zeros(2)}, backend="numpy")
    with recording(live) as events:
        store.extend({"x": np.ones(100_000)})
        store.append({"x": 1.0})
        store.flush()
    assert events == [
        *["DIRTY=1", "sync state"],
        *["data x.npy", "COMMITTED=100002", "COMMITTED=100003"],
        *["sync x.npy", "sync .", "DURABLE=100003", "DIRTY=0", "sync state"],
        *["head x.npy", "sync x.npy"],
        *["head @draft", "sync @draft", "rename schema.yaml", "sync ."],
    ]


@pytest.mark.parametrize(("victim", "heir"), [("write", "write"), ("flush", "close")])
def test_a_sync_that_a_killed_writer_left_undone_is_done_by_the_next(live, victim, heir):
    store = make(live, 3)
    store.append(row(3))
    actions = {"write": lambda: store.set_at_("id", 1, 0), "flush": store.flush, "close": load(live, "r+").close}

    def die_in_sync():
        with mock.patch.object(system, "sync", lambda path: path.endswith("state") and os._exit(77)):
            actions[victim]()

    assert stopped_at(10_000, die_in_sync)
    with recording(live) as events:
        actions[heir]()
    assert "sync state" in events


def test_closing_a_handle_that_wrote_nothing_syncs_nothing(live):
    make(live, 3).close()
    with recording(live) as events:
        load(live, "r+").close()
    assert events == []


def test_accepted_rows_keep_their_values_when_more_are_added(live):
    store = make(live, 3)
    header = (live / "text@values.npy").read_bytes()[:4096]
    store.extend(rows(range(3, 9)))
    with open(live / "text@values.npy", "r+b") as file:
        file.write(header)
        file.truncate(4096 + 3 * 7 + 1)
    with another_boot():
        with pytest.warns(RuntimeWarning, match="rows 3 to 6 may be wrong"):
            store = load(live, "r+")
        store["extra"] = 1
        del store["extra"]
        store.extend(rows([20, 21]))
        assert numbers_in(load(live)) == [*range(7), 20, 21]


def test_going_back_to_the_last_flush_ends_the_warning_though_no_later_row_is_left(live):
    make(live, 3).append(row(3))
    state.State(str(live), True).store(state.COMMITTED, 3)
    with another_boot():
        assert md.repair(live) == []
        assert md.repair(live, drop_unflushed=True)[0].startswith("Went back to the last flush.")
        assert numbers_in(load(live)) == [0, 1, 2]


def test_a_build_resumes_though_unflushed_rows_have_lost_their_values(live):
    samples = [row(number) for number in range(6)]
    with mock.patch.object(draft, "_FLUSH_SECONDS", 0), pytest.raises(md.SchemaError):
        md.build(live, [*samples[:2], *[{}] * 4], schema=FIELDS, backend="numpy")
    flushed = (live / "text@values.npy").read_bytes()
    with pytest.raises(md.SchemaError):
        md.build(live, [*samples[:5], {}], schema=FIELDS, backend="numpy")
    (live / "text@values.npy").write_bytes(flushed)
    with another_boot():
        assert numbers_in(md.build(live, samples, schema=FIELDS, backend="numpy")) == list(range(6))


@pytest.mark.parametrize("keeps_sizes", [False, True])
def test_a_store_whose_files_never_got_their_bytes_can_be_replaced(live, keeps_sizes):
    md.save(live, rows(range(3)), backend="numpy").close()
    for file in filter(os.path.isfile, list(live.rglob("*"))):
        file.write_bytes(bytes(file.stat().st_size * keeps_sizes))
    with pytest.raises(md.FormatError):
        load(live)
    assert numbers_in(md.save(live, rows([7, 8]), overwrite=True, backend="numpy")) == [7, 8]


def test_a_last_observation_that_lost_its_bytes_and_its_owner_is_emptied(live):
    buffer = md.EpisodeBuffer(live, 8, codec={"obs": "png"}, backend="numpy")
    image = np.ones((2, 2), np.uint8)
    for ends in False, True:
        buffer.add({"obs": image, "next_obs": image, "reward": 0.0, "terminated": ends, "truncated": False})
    for name in "owners.npy", "tails/obs@values.npy":
        file = live / "@replay" / name
        patch_file(file, 4096, bytes(file.stat().st_size - 4096))
    with another_boot(), warned() as caught:
        md.EpisodeBuffer(live, backend="numpy").flush()
    assert "now zeros or empty: some last observations of 'obs'" in str(caught[-1].message)


def test_an_overwritten_row_that_lost_its_values_cannot_be_accepted(live):
    store = make(live, 3)
    store[[1]] = rows([7])
    os.truncate(live / "text@values.npy", 4096 + 9)
    with another_boot(), warned() as caught:
        with pytest.raises(md.FormatError, match="'text' never reached the disk"):
            load(live, "r+").append(row(3))
        assert "Emptied row 1 of leaf 'text'" in md.repair(live)[0]
        caught.clear()
        load(live, "r+").flush()
        assert len(caught) == 1  # the repair did not vouch for the other rows
        assert load(live).read()["text"] == ["é0", "", "é2"]
        assert len(caught) == 1
