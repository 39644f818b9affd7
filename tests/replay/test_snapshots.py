"""A snapshot is of one moment, and a handle knows when its buffer is gone."""

import itertools
import shutil
import time

import pytest
from support import replay as made
from support.replay import episodes, numbers_in, read_only, replay, rows, step

import memmapdict as md
from memmapdict import system
from memmapdict.system import lock


def between_writes(monkeypatch, path, happen, name=""):
    """Call `happen` after each write to a path that ends in `name`, if a writer could get the lock then."""
    write, busy = system.write, []

    def watched(file, *arguments):
        write(file, *arguments)
        if not busy and file.path.endswith(name):
            busy.append(True)
            try:
                lock.hold(f"{path}/lock", wait=False).release()
                happen()
            except BlockingIOError:
                pass
            busy.clear()

    monkeypatch.setattr(system, "write", watched)


def test_a_process_that_may_not_write_copies_one_moment(path, monkeypatch):
    writer = replay(path, 8, made.DENSE)

    def add():
        writer.extend(rows(range(writer.row_ids.stop, writer.row_ids.stop + 5)))

    add()
    reader = read_only(monkeypatch, path)
    between_writes(monkeypatch, path, add)
    copy = reader.snapshot(path.parent / "copy")
    assert numbers_in(copy[:]) == list(copy.row_ids) and copy.row_ids.start > 5


def test_a_buffer_that_may_not_be_written_needs_no_lock_file(path, monkeypatch):
    replay(path, 8).extend(rows(range(3)))
    (path / "lock").unlink()
    assert numbers_in(read_only(monkeypatch, path).snapshot(path.parent / "copy")[:]) == [0, 1, 2]
    assert not (path / "lock").exists()


def test_episodes_that_are_cut_short_during_a_snapshot_end_in_the_copy(path, monkeypatch):
    writer, numbers = episodes(path, 200, made.STEPS), itertools.count(step=10)
    writer.add(step(next(numbers)))
    between_writes(monkeypatch, path, lambda: writer.add(step(next(numbers))), "truncated.npy")
    monkeypatch.setattr("memmapdict.replay.snapshots._FEW_BYTES", 0)
    truncated = writer.snapshot(path.parent / "copy")[:]["truncated"]
    assert len(truncated) > 10 and truncated[:-1].all()


READS = {
    "sample": lambda buffer: buffer.sample(1),
    "batches": lambda buffer: next(buffer.batches(1)),
    "by position": lambda buffer: buffer[0],
    "len": len,
    "row_ids": lambda buffer: buffer.row_ids,
    "schema": lambda buffer: buffer.schema,
    "wait": lambda buffer: buffer.wait(1),
    "snapshot": lambda buffer: buffer.snapshot(buffer.path.parent / "copy", overwrite=True),
    "windows": lambda buffer: buffer.sample_windows(1, 2),
}


@pytest.mark.parametrize(
    ("make", "read"),
    [(make, read) for make in (replay, episodes) for read in READS if (make, read) != (replay, "windows")],
)
def test_a_learner_notices_that_its_buffer_was_deleted(path, monkeypatch, make, read):
    learner = make(path, 8)
    learner.extend(step(range(3)))
    READS[read](learner)
    shutil.rmtree(path)
    make(path, 8)
    later = time.monotonic() + 1
    monkeypatch.setattr(time, "monotonic", lambda: later)
    for _ in range(2):
        with pytest.raises(md.FormatError, match=r"was replaced.* Open it again"):
            READS[read](learner)
    assert "3 of 8 rows" in repr(learner) and len(make(path)) == 0
