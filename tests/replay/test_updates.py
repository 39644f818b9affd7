"""Updates in place: what they write, and that no reader and no kill finds a part of one."""

import functools
import itertools
import mmap
import os
import shutil
import signal

import numpy as np
import pytest
import torch
from support.disk import contents, finish, patch_file, plain, replica, start
from support.full_disk import SizeLimit, no_space
from support.replay import (
    STEPS,
    VARIED,
    check_counted,
    counted,
    episodes,
    numbers_in,
    read_only,
    replay,
    row,
    rows,
)
from support.tracer import at_line, die, interrupt, killed

import memmapdict as md
from memmapdict.disk import state, store
from memmapdict.disk.updates import Update

LATENT = {**STEPS, "latent": "int64[50]", "mark": "int64"}


def filled(path, count=6):
    buffer = replay(path, 6, VARIED, seed=0)
    buffer.extend(rows(range(count), True))
    return buffer


def cut_short(buffer, ids, numbers):
    """Kill an updater when one array has its new rows, and the others do not."""

    def update():
        real = Update.apply
        Update.apply = lambda *arguments: (real(*arguments), die())
        buffer.update(ids, dict(reversed(rows(numbers, True).items())))

    assert killed(start(update))
    assert state.read(str(buffer.path)).updates >= state.UNDER_WAY


def test_evicted_ids_are_ignored_and_the_last_of_repeats_wins(path):
    rb = filled(path, 9)
    rb.update([8, 1, 4, 8, 4, 2, 8], rows([10, 11, 12, 13, 14, 15, 17], True))
    assert numbers_in(rb[:]) == [3, 14, 5, 6, 7, 17]
    rb.update([0, 1], rows([20, 21], True))
    rb.update([], rows([], True))
    rb.update([3], {})
    rb.clear()
    rb.update([8], rows([22], True))
    rb.extend(rows([1], True))
    assert numbers_in(rb[:]) == [1]


def test_only_the_given_keys_change(path):
    rb, wanted = filled(path), rows(range(6), True)
    rb.update(4, {"obs": {"odd": True}, "text": "one"})
    rb.update([0, 5], {("obs", "wide"): np.arange(300), "n": 7, "text": "all"})
    wanted["obs"]["odd"][4], wanted["obs"]["wide"][[0, 5]], wanted["n"][[0, 5]] = True, np.arange(300), 7
    wanted["text"] = ["all", "é1", "é2", "é3", "one", "all"]
    assert plain(rb[:]) == plain(wanted)


def test_latents_go_back_to_the_windows_that_they_came_from(path):
    eb = md.EpisodeBuffer(path, 8, LATENT, prioritized=True, seed=0)
    eb.extend({**counted([1, 2, 3, 4, 5, 11, 12, 13, 14]), "latent": 0, "mark": 0})
    batch = eb.sample_windows(40, 3)
    eb.update(batch["row_id"], {"latent": batch["action"][..., None].expand(40, 3, 50)})
    assert torch.equal(eb[:]["latent"][:, 7], eb[:]["action"])
    eb.update(batch["row_id"], batch.select("reward").apply(lambda reward: 2 * reward.requires_grad_()))
    assert eb.read(2)["reward"] == 8


def test_values_may_be_views_of_the_rows_that_they_replace(path):
    rb = replay(path, 4)
    rb.extend({"a": np.arange(4), "b": np.arange(4) + 10})
    rb.flush()
    a, b = (np.load(path / f"{key}.npy", mmap_mode="r") for key in "ab")
    rb.update([3, 2, 1, 0], {"a": b, "b": a})
    assert (rb[:]["a"].tolist(), rb[:]["b"].tolist()) == ([13, 12, 11, 10], [3, 2, 1, 0])


@pytest.mark.parametrize(
    ("ids", "values", "error", "words"),
    [
        ([1, 6], {"n": 9}, IndexError, "never had a row with the id 6"),
        ([1, -1], {"n": 9}, IndexError, "never had a row with the id -1"),
        ([1.0], {"n": 9}, TypeError, "row_ids must be integers"),
        ([1], 9, TypeError, "a batch is a dict"),
        ([1], {"n": 9, "txet": "a"}, KeyError, "no key 'txet'"),
        ([1], {"n": 9, "row_id": [1]}, KeyError, "Sampling adds it"),
        ([1, 2], {"text": "a", "n": [1, 2, 3]}, md.SchemaError, r"'n'.*shape \[3\]"),
        ([1, 2], {"text": "a", "n": [1, 2.5]}, md.SchemaError, "'n'"),
        ([1, 2], {"n": 9, "text": ["a", "b" * 25]}, md.SchemaError, "past its max_shape"),
    ],
)
def test_a_bad_update_changes_nothing(path, ids, values, error, words):
    rb = filled(path)
    with pytest.raises(error, match=words):
        rb.update(ids, values)
    assert numbers_in(rb[:]) == list(range(6))


@pytest.mark.parametrize("key", [("obs", "n"), ("next_obs", "n"), "terminated", "truncated"])
def test_the_keys_that_make_episodes_are_refused(path, key):
    eb = episodes(path, 8, STEPS)
    eb.extend(counted([1, 2]))
    with pytest.raises(md.SchemaError, match=r"cannot be updated.*another key"):
        eb.update([0], {"action": 5, key: True})
    check_counted(eb[:])


def test_buffers_that_take_no_update(path, monkeypatch):
    with pytest.raises(IndexError, match="never had"):
        replay(path.parent / "new", 4).update([0], {"n": 1})
    rb = filled(path)
    with pytest.raises(PermissionError, match="read-only"):
        read_only(monkeypatch, path).update([0], {"n": 1})
    md.open(path, "r+").seal()
    with pytest.raises(PermissionError, match="sealed"):
        rb.update([0], {"n": 1})
    shutil.rmtree(path)
    with pytest.raises(md.FormatError, match="removed"):
        rb.update([0], {"n": 1})


@pytest.mark.filterwarnings("ignore:unclosed file:ResourceWarning")  # see test_processes.py
@pytest.mark.parametrize("fault", [die, interrupt])
def test_an_update_stopped_at_any_line_is_there_whole_or_not_at_all(path, monkeypatch, fault):
    rb, outcomes = filled(path), set()
    reader = read_only(monkeypatch, path)
    update = functools.partial(rb.update, [4, 1], rows([103, 102], True))

    def interrupted(line):
        try:
            return at_line(line, fault, update)[0]
        except KeyboardInterrupt:
            return True

    for line in itertools.count(step=9 if fault is die else 1):
        rb.update([1, 4], rows([1, 4], True))
        if not (killed(start(at_line, line, die, update)) if fault is die else interrupted(line)):
            break
        left = numbers_in(reader[:])
        assert numbers_in(rb[:]) == left
        outcomes.add(tuple(left))
    assert outcomes == {(0, 1, 2, 3, 4, 5), (0, 102, 2, 3, 103, 5)}


def test_whoever_cannot_write_sees_a_killed_update_whole_and_changes_nothing(path, monkeypatch):
    rb, wanted = filled(path), [0, 1002, 2, 3, 103, 5]
    cut_short(rb, [1, 4], [1002, 103])
    before, reader, opened = contents(path), read_only(monkeypatch, path), md.open(path, backend="numpy")
    assert numbers_in(reader[:]) == numbers_in(opened.read()) == md.open(path)["n"].tolist() == wanted
    opened.release()
    assert numbers_in(md.open(path, backend="numpy", io="pread").read()) == wanted
    assert set(numbers_in(reader.sample(99))) == set(numbers_in(opened.read())) == set(wanted)
    assert numbers_in(reader.snapshot(path.parent / "copy")[:]) == wanted
    md.verify(path)
    assert contents(path) == before
    rb.add(row(7, True))
    assert numbers_in(reader[:]) == numbers_in(opened.refresh().read()) == [*wanted[1:], 7]


@pytest.mark.parametrize(
    "finisher",
    [
        lambda rb: rb.sample(1),
        lambda rb: rb.flush(),
        lambda rb: replay(rb.path),
        lambda rb: md.open(rb.path, "r+").seal(),
        lambda rb: md.repair(rb.path) == [] or pytest.fail("there was no damage"),
    ],
)
def test_whoever_can_write_finishes_a_killed_update(path, finisher):
    rb = filled(path)
    rb.flush()
    cut_short(rb, [1, 4], [1002, 103])
    finisher(rb)
    assert np.load(path / "n.npy").tolist() == [0, 1002, 2, 3, 103, 5]
    assert state.read(str(path)).updates == 1
    md.verify(path)


def test_a_row_that_replaced_one_of_a_killed_update_is_left_alone(path):
    """As a release that knows no updates would add it."""
    rb = filled(path)
    cut_short(rb, [0, 4], [100, 103])
    rb._ring.state.store(state.UPDATES, 0)
    rb.add(row(6, True))
    rb._ring.state.store(state.UPDATES, state.UNDER_WAY + 1)
    assert numbers_in(rb[:]) == [1, 2, 3, 103, 5, 6]


def test_a_damaged_journal_is_named_and_blocks_nobody(path):
    cut_short(filled(path), [1, 4], [102, 103])
    for at in [None, 0, 15, 23, 47, 55, 63, 71, 87]:
        journal = replica(path, path.parent / str(at)) / "@replay" / "journal"
        journal.unlink() if at is None else patch_file(journal, at, b"\x7f")
        with pytest.warns(RuntimeWarning, match="journal is .* part old and part new"):
            rb = replay(journal.parent.parent)
        rb.update([1, 4], rows([1, 4], True))
        assert numbers_in(rb[:]) == list(range(6))


def test_any_value_of_the_counter_lets_updates_go_on(path):
    rb = filled(path)
    rb._ring.state.store(state.UPDATES, 2**64 - 1)
    with pytest.warns(RuntimeWarning, match="journal is cut short or missing"):
        rb.update([0], rows([7], True))
    assert numbers_in(rb[:2]) == [7, 1]


def test_an_update_that_the_disk_has_no_room_for_changes_nothing(path):
    rb, disk = filled(path), SizeLimit(path)

    def work():
        disk.fill()
        with no_space():
            rb.update(range(6), rows(range(10, 16), True))

    assert disk.run(work) == 0
    assert numbers_in(rb[:]) == list(range(6))
    assert not (path / "@replay" / "journal").stat().st_size


def test_a_large_journal_gives_its_space_back(path, monkeypatch):
    monkeypatch.setattr(store, "_MOST_JOURNAL_BYTES", 1000)
    rb = filled(path)
    rb.update([0], rows([9], True))
    assert (numbers_in(rb[:1]), (path / "@replay" / "journal").stat().st_size) == ([9], 0)


def marked(eb, mark):
    eb.update(eb.row_ids, {"latent": mark, "reward": mark, "mark": mark})


def check_marks(batch):
    """Every step of each window has the same update, in every key and in the rewards that are summed."""
    marks = batch["mark"][:, :1]
    assert (batch["mark"] == marks).all() and (batch["latent"] == marks[..., None]).all()
    assert (batch["reward"] == marks * (batch["next_obs"]["n"] - batch["obs"]["n"])[..., -1]).all()
    return set(marks.ravel().tolist())


def of_marks(path):
    eb = episodes(path, 10, LATENT, seed=0)
    eb.extend({**counted([1, 2, 3, 4, 5, 11, 12, 13, 14, 15]), "latent": 1, "reward": 1, "mark": 1})
    return eb, lambda reader=eb: reader.sample_windows(8, 2, 3, 1.0, 2)


def test_an_update_at_any_line_of_a_sample(path):
    (eb, sample), seen = of_marks(path), set()
    sample()
    for line in itertools.count():
        marked(eb, 1)
        reached, batch = at_line(line, functools.partial(marked, eb, 2), sample)
        if not reached:
            break
        seen |= check_marks(batch)
    assert seen == {1, 2}


def test_a_signal_handler_that_reads_at_any_line_of_an_update(path):
    (eb, sample), seen = of_marks(path), set()
    for line in itertools.count():
        marked(eb, 1)
        if not at_line(line, lambda: seen.update(check_marks(sample())), functools.partial(marked, eb, 2))[0]:
            break
    assert seen == {1, 2}


def test_samplers_and_snapshots_get_on_beside_a_steady_updater(path, monkeypatch):
    (eb, sample), seen = of_marks(path), set()
    reader, done = read_only(monkeypatch, path, episodes), np.frombuffer(mmap.mmap(-1, 8), np.int64)

    def update():
        for done[0] in itertools.count(2):
            marked(eb, done[0])

    pid = start(update)
    try:
        while len(seen) < 40:
            seen |= check_marks(sample()) | check_marks(sample(reader))
        for handle in (eb, reader):
            with handle.snapshot(path.parent / "copy", overwrite=True) as copy:
                assert len(check_marks(sample(copy))) == 1
                assert not (copy.path / "@replay" / "journal").exists()
    finally:
        os.kill(pid, signal.SIGKILL)
    assert finish(pid) == -signal.SIGKILL
    assert min(check_marks(sample(reader))) >= done[0] - 1


def test_an_update_that_gets_into_a_snapshot_starts_it_again(path, monkeypatch):
    (eb, sample), marks, real = of_marks(path), [2], md.system.write

    def write(file, data, offset):
        real(file, data, offset)
        if file.path.endswith("latent.npy") and offset and marks:
            marked(eb, marks.pop())

    monkeypatch.setattr(md.system, "write", write)
    assert check_marks(sample(eb.snapshot(path.parent / "copy"))) == {2}
