"""Rings whose rows lie in heaps: torn rows, snapshots beside writers, kills at every line, and disk use."""

import itertools
import os
import signal

import numpy as np
import pytest
import torch
from support import replay as made
from support.disk import finish, start, without_syncs
from support.replay import check_counted, counted, counting, episodes, framed, numbers_in, replay, rows
from support.torchrl import ours, rl
from support.tracer import at_line, die, killed

import memmapdict as md
from memmapdict.compression import images, pixels
from memmapdict.compression.rows import BadRow
from memmapdict.disk import heap
from memmapdict.integrations.torchrl import MemmapDictStorage
from memmapdict.replay import snapshots


@pytest.fixture
def path(tmp_path, monkeypatch):
    """Heaps keep nothing to spare, so that the space of an evicted row is soon written over."""
    monkeypatch.setattr(heap, "_LEAST_SPARE", 0)
    with without_syncs():
        yield tmp_path / "buffer"


def size_of(path):
    return sum(file.stat().st_size for file in path.rglob("*@values.npy"))


@pytest.mark.parametrize("make", [replay, episodes])
def test_no_decoder_is_given_a_row_that_is_torn_at_any_line_of_a_read(path, monkeypatch, make):
    whole, decoded, refused = set(), [], []
    encode, decode, decode_rows = pixels.encode, pixels.decode, images.decode

    def encoding(*arguments):
        whole.add(bytes(data := encode(*arguments)))
        return data

    def refusing(decodings):
        try:
            decode_rows(decodings)
        except BadRow as bad:
            refused.append(bad)
            raise

    monkeypatch.setattr(pixels, "encode", encoding)
    monkeypatch.setattr(pixels, "decode", lambda data, *rest: (decoded.append(bytes(data)), decode(data, *rest)))
    monkeypatch.setattr(images, "decode", refusing)
    writer, numbers = make(path, 3, codec={"obs": {"frame": "png"}}), counting(0)

    def write():
        for _ in range(3):
            writer.extend(framed(counted(list(itertools.islice(numbers, 2)))))

    write()
    reader = make(path, seed=0)
    for line in itertools.count(step=3):
        reached, batch = at_line(line, write, lambda: reader.sample(2))
        check_counted(batch if make is replay else {key: batch[key] for key in batch if key != "discount"})
        if not reached:
            break
    assert refused and set(decoded) <= whole


@pytest.mark.parametrize("codec", ["zstd", "png"])
def test_sampling_and_snapshots_beside_busy_writers(path, monkeypatch, codec):
    monkeypatch.setattr(snapshots, "_FEW_BYTES", 0)
    buffer = replay(path, 24, made.PACKED, True)
    steps = episodes(path.parent / "steps", 24, made.framed_steps(codec), 2)

    def act(env):
        for n in counting(env * 10**6):
            buffer.update(buffer.extend(rows(range(n, n + 1 + n % 7), "packed"))[::9], made.row(n + 400, "packed"))
            steps.add(framed(counted(n)), env)

    writers = [start(act, env) for env in range(2)]
    try:
        steps.wait(24, timeout=60)
        for number in range(100):
            numbers_in(buffer.sample(16))
            check_counted(steps.sample(4, 3, 0.5, 2), 2)
            if number % 25 == 0:
                assert len(numbers_in(buffer.snapshot(path.parent / f"rows{number}")[:])) == 24
                check_counted(steps.snapshot(path.parent / f"steps{number}")[:])
                md.verify(path.parent / f"rows{number}")
                md.verify(path.parent / f"steps{number}")
    finally:
        for writer in writers:
            os.kill(writer, signal.SIGKILL)
        assert [finish(writer) for writer in writers] == [-signal.SIGKILL] * 2


def test_rows_added_or_updated_at_any_line_of_a_copy_of_a_heap(path, monkeypatch):
    buffer, numbers = replay(path, 4, {"frame": made.PACKED["frame"], "n": "int64"}), itertools.count(1, 37)
    other, copy, reached = replay(path), snapshots._HeapCopy.copy, []

    def some(count):
        return {"n": (n := list(itertools.islice(numbers, count))), "frame": made.frames(n)}

    def write():
        for _ in range(3):
            other.extend(some(1))
        if line % 2:  # as one that had passed the gate
            other._ring.under_lock(other.update, other.row_ids, some(4))

    def watched(*arguments):
        if reached:
            return copy(*arguments)
        reached.append(at_line(line, write, lambda: copy(*arguments))[0])

    monkeypatch.setattr(snapshots._HeapCopy, "copy", watched)
    for line in itertools.count():  # noqa: B007
        buffer.extend(some(4 + -buffer.row_ids.stop % 4))  # so that the slots are one run
        reached.clear()
        found = buffer.snapshot(path.parent / "copy", overwrite=True)[:]
        assert np.array_equal(found["frame"], made.frames(found["n"])) and np.array_equal(found["n"], buffer[:]["n"])
        if not reached[0]:
            break
    assert line > 20


def test_an_actor_killed_at_any_line_leaves_whole_tails(path):
    def act(line):
        actor = episodes(path)
        actor.extend(framed(counted([1, 2, 321, 322])), [0, 0, 1, 1])
        at_line(line, die, lambda: actor.extend(framed(counted([3, 4, 5, 731])), [0, 0, 0, 1]))

    learner, outcomes = episodes(path, 9, made.framed_steps("png"), envs=2, seed=0), set()
    for line in itertools.count(step=17):
        stop = learner.row_ids.stop
        stopped = killed(start(act, line))
        outcomes.add(learner.row_ids.stop - stop)
        check_counted(learner[:])
        if not stopped:
            break
    assert outcomes == {4, 8}


@pytest.mark.parametrize(("make", "codec"), [(replay, "zstd"), (episodes, "zstd"), (episodes, None)])
def test_disk_use_stays_flat_over_100_wraps_with_sizes_that_drift(tmp_path, make, codec):
    """Sizes swing between 1 and 8 times the least, every 20 wraps."""
    capacity, rng, path = 200, np.random.default_rng(0), tmp_path / "buffer"
    obs = {"dtype": "bytes", "codec": codec}
    buffer = make(path, capacity, {**made.STEPS, "obs": obs, "next_obs": obs})
    sizes, most, last = [], 0, b""
    for wrap in range(100):
        scale = 200 + 140 * abs(wrap % 20 - 10)
        seen = [last, *(rng.bytes(size) for size in rng.integers(scale // 2, scale * 3 // 2, capacity))]
        for first in range(0, capacity, 25):
            steps = {"obs": seen[first : first + 25], "next_obs": seen[first + 1 : first + 26], "action": 0}
            buffer.extend({**steps, "reward": 0.0, "terminated": rng.random(25) < 0.1, "truncated": False})
        last, most = seen[-1], max(most, sum(map(len, seen)))
        sizes.append(size_of(path))
    assert buffer[:]["next_obs"] == seen[1:]
    assert sizes[-1] <= 1.15 * sizes[20] and sizes[-1] <= 1.7 * most * (2 if make is replay else 1.1), (sizes, most)


def test_a_torchrl_writer_killed_at_any_line_leaves_all_of_a_write_or_none(path, monkeypatch):
    """Every other time, it is killed while a checkpoint is being made, after the rows were first copied."""

    def some(start, stop):
        return {"t": torch.arange(start, stop), "frame": torch.from_numpy(made.frames(np.arange(start, stop) * 97))}

    def stop_of(storage):
        found = storage[:]
        stop = int(found["t"].max()) + 1
        assert found["t"].tolist() == sorted(range(stop - 6, stop), key=lambda t: t % 6)
        assert np.array_equal(found["frame"].clone(), made.frames(found["t"].numpy() * 97))
        return stop

    def write(line, rows):
        writer = ours(path, kind=rl.ReplayBuffer)
        at_line(line, die, lambda: writer.extend(rows))

    buffer, outcomes = ours(path, 6, kind=rl.ReplayBuffer, codec={"frame": "zstd"}), set()
    buffer.extend(some(0, 8))
    copy = snapshots._HeapCopy.copy
    for line in itertools.count(step=19):
        before, stopped = stop_of(buffer.storage), []

        def kill(line=line, before=before, stopped=stopped):
            if not stopped:
                stopped.append(killed(start(write, line, some(before, before + 4))))

        if line % 2:
            monkeypatch.setattr(snapshots._HeapCopy, "copy", lambda *arguments, kill=kill: (copy(*arguments), kill()))
            buffer.storage.dumps(path.parent / "copy")
            assert stop_of(MemmapDictStorage(path.parent / "copy")) == stop_of(buffer.storage)
        kill()
        outcomes.add(stop_of(buffer.storage) - before)
        if not stopped[0]:
            break
    assert outcomes == {0, 4}
