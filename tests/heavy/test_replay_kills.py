"""Kills writers, updaters and limited samplers of both buffers at random moments. KILLS says how many times."""

import itertools
import mmap
import os
import random
import shutil
import signal
import time

import numpy as np
import pytest
from support import replay as made
from support.disk import finish, start, without_syncs

import memmapdict as md
from memmapdict import system
from memmapdict.disk import compressor
from memmapdict.replay import files

KILLS = int(os.environ.get("KILLS", 40))
#: Those of a ring with heaps take longer.
FEWER_KILLS = int(os.environ.get("KILLS", 12))
WRITERS = 2


def massacre(write, sample, check, fewer=False):
    """`write(writer, life, done)` runs for ever, and puts in `done[writer]` the id after each write that returned."""
    rng, done = random.Random(0), np.frombuffer(mmap.mmap(-1, 8 * WRITERS), np.int64)
    for life in range(-(-(FEWER_KILLS if fewer else KILLS) // WRITERS)):
        before = done.copy()
        pids = [start(write, writer, life, done) for writer in range(WRITERS)]
        try:
            deadline = time.monotonic() + 60
            while (done == before).any():
                assert time.monotonic() < deadline, "a writer is blocked"
                time.sleep(0.001)
            for pid in pids:
                until = time.monotonic() + rng.uniform(0, 0.01)
                while time.monotonic() < until:
                    sample()
                os.kill(pid, signal.SIGKILL)
        finally:
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
            codes = [finish(pid) for pid in pids]
        assert codes == [-signal.SIGKILL] * WRITERS
        check(int(done.max()))


@pytest.mark.parametrize(("prioritized", "varied"), [(False, False), (True, False), (True, True), (True, "packed")])
def test_rows(tmp_path, prioritized, varied):
    path = tmp_path / "buffer"
    learner = made.replay(path, 600, made.SCHEMAS[varied], prioritized)
    learner.extend(made.rows(range(600), varied))

    def write(writer, life, done):
        buffer, rng = made.replay(path), random.Random(life * WRITERS + writer)
        batches = [made.rows(range(1000 * count, 1001 * count), varied) for count in (7, 40, 500)]
        one, ones = made.row(1000, varied), np.ones(600)
        while True:
            done[writer] = buffer.add(one) + 1
            done[writer] = buffer.extend(rng.choice(batches)).stop
            if prioritized:
                buffer.update_priority(np.arange(done[writer] - 600, done[writer]), ones * rng.uniform(1, 9))

    def check(stop):
        reopened = made.replay(path)
        numbers = made.numbers_in(reopened[:])
        assert reopened.row_ids.stop >= stop, "a write that had returned is lost"
        assert numbers == made.numbers_in(md.open(path, backend="numpy").read())
        for n, following in zip(numbers, [*numbers[1:], None], strict=True):
            assert n < 1000 or n % 1000 == n // 1000 - 1 or following == n + 1, "part of a batch shows"
        assert set(made.numbers_in(reopened.sample(50))) <= set(numbers)
        if prioritized:
            made.check_tree(reopened)

    massacre(write, lambda: made.numbers_in(learner.sample(32)), check, varied == "packed")
    learner.close()
    md.verify(path)


@pytest.mark.parametrize(("prioritized", "codec"), [(False, None), (True, None), (False, "zstd"), (True, "png")])
def test_steps(tmp_path, prioritized, codec):
    def counted(n):
        return made.framed(made.counted(n)) if codec else made.counted(n)

    path = tmp_path / "buffer"
    learner = made.episodes(path, 100, made.framed_steps(codec) if codec else made.STEPS, 2 * WRITERS, prioritized)
    with made.episodes(path) as first:
        first.extend(counted(list(itertools.islice(made.counting(0), 100))), env=0)

    def write(writer, life, done):
        buffer, base = made.episodes(path), (life * WRITERS + writer + 1) * (10**8 + 70)
        single, many = made.counting(base), made.counting(base + 10**7)
        while True:
            done[writer] = buffer.add(counted(next(single)), 2 * writer) + 1
            done[writer] = buffer.extend(counted(list(itertools.islice(many, 13))), 2 * writer + 1).stop

    def check(stop):
        reopened = made.episodes(path)
        assert reopened.row_ids.stop >= stop, "a write that had returned is lost"
        made.check_counted(reopened[:])
        made.check_counted(reopened.sample_windows(50, 3, 2, 0.5, 2), 2)
        if prioritized:
            made.check_tree(reopened)

    massacre(write, lambda: made.check_counted(learner.sample(32, 3, 0.5, 3), 3), check, bool(codec))
    learner.close()
    md.verify(path)


@pytest.mark.parametrize("varied", [False, True, "packed"])
def test_updates(tmp_path, monkeypatch, varied):
    """Each writer has half of the rows, and gives them all one number at a time."""
    path, half = tmp_path / "buffer", 300
    learner = made.replay(path, WRITERS * half, made.SCHEMAS[varied])
    learner.extend(made.rows([0] * WRITERS * half, varied))
    reader, returned = made.read_only(monkeypatch, path), np.frombuffer(mmap.mmap(-1, 8 * WRITERS), np.int64)

    def write(writer, life, done):
        buffer = made.replay(path)
        for number in itertools.count(returned[writer] + 2):
            buffer.update(np.arange(half) * WRITERS + writer, made.row(number, varied))
            done[writer] = returned[writer] = number

    def numbers_of_writers(batch, ids):
        numbers = np.array(made.numbers_in(batch))
        found = [set(numbers[np.asarray(ids) % WRITERS == writer]) for writer in range(WRITERS)]
        assert all(len(each) <= 1 for each in found), "part of an update shows"
        return found

    def sample():
        for handle in (reader, learner):
            numbers_of_writers(batch := handle.sample(32), batch["row_id"])

    def check(_):
        md.verify(path)
        seen = [md.open(path, backend="numpy").read(), reader[:], made.replay(path)[:]]
        found = [numbers_of_writers(batch, learner.row_ids) for batch in seen]
        assert found[0] == found[1] == found[2]
        assert (np.array([min(each) for each in found[0]]) >= returned).all(), "an update that had returned is lost"

    massacre(write, sample, check, varied == "packed")
    learner.close()


@pytest.mark.parametrize("make", [made.replay, made.episodes])
def test_dictionaries(tmp_path, monkeypatch, make):
    """Each life has a new buffer. Both writers train a dictionary, and are killed once one starts to store it."""
    publish, write_bytes, paths = compressor.Compressor._publish, system.write, []
    latest = np.frombuffer(mmap.mmap(-1, 8 * WRITERS), np.int64)

    def extend(buffer, numbers, count, env):
        steps = made.framed(made.counted(list(itertools.islice(numbers, count))))
        return buffer.extend(steps, env) if make is made.episodes else buffer.extend(steps)

    def slowly(*arguments):
        time.sleep(0.002)
        write_bytes(*arguments)
        time.sleep(0.002)

    def write(writer, life, done):
        def announced(*arguments):
            done[:] = life + 1
            with monkeypatch.context() as patch:
                patch.setattr(system, "write", slowly)
                publish(*arguments)

        monkeypatch.setattr(compressor.Compressor, "_publish", announced)
        buffer, numbers = make(paths[-1]), made.counting(writer * 10**6 + life * 70)
        while True:
            latest[writer] = extend(buffer, numbers, 9, writer).stop

    def renew():
        envs = {"envs": WRITERS} if make is made.episodes else {}
        paths.append(tmp_path / str(len(paths)))
        make(paths[-1], 60, codec={("obs", "frame"): "zstd"}, **envs).close()
        latest.fill(0)

    def check(_):
        buffer = make(paths[-1])
        assert buffer.row_ids.stop >= latest.max(), "a write that had returned is lost"
        made.check_counted(buffer[:])
        md.verify(paths[-1])
        extend(buffer, made.counting(0), 60, 0)
        made.check_counted(make(paths[-1])[:])
        assert len(np.load(paths[-1] / "obs/frame@dictionary.npy"))
        buffer.close()
        shutil.rmtree(paths[-1])
        renew()

    with without_syncs():
        renew()
        massacre(write, lambda: time.sleep(0.0005), check, True)


def test_limits(tmp_path):
    """One writer adds and the other samples. Each new pair must get going, whichever of the last was ahead."""
    path, ratio, slack, drawn = tmp_path / "buffer", 4, 10, 16
    made.replay(path, 50, made.DENSE, samples_per_insert=ratio, min_size=45, slack=slack).close()
    lives = []

    def write(writer, life, done):
        buffer = made.replay(path)
        while True:
            if writer:
                done[writer] += len(made.numbers_in(buffer.sample(drawn)))
            else:
                done[writer] = buffer.extend(made.rows(range(7))).stop

    def check(_):
        buffer = made.replay(path, timeout=0)
        added, sampled = buffer.row_ids.stop - 45, int(buffer._ring.arrays["counters"][files.SAMPLED])
        lives.append(added)
        assert -slack - drawn / ratio <= added - sampled / ratio <= slack + 7 * (1 + len(lives))
        try:
            buffer.sample(drawn)
        except TimeoutError:
            buffer.add(made.row(0))

    massacre(write, lambda: time.sleep(0.001), check)
    assert lives[-1] > lives[0]
