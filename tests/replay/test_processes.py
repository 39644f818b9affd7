"""Many processes and threads; and writers that are killed, interrupted or overtaken at every line."""

import functools
import itertools
import os
import pickle
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import replay as made
from support.disk import finish, start
from support.replay import check_counted, check_tree, counted, counting, episodes, numbers_in, replay, row, rows
from support.tracer import at_line, die, interrupt, killed

import memmapdict as md


def test_a_writer_killed_at_any_line_of_a_large_extend(path):
    buffer, outcomes = replay(path, 8, made.VARIED, prioritized=True, seed=0), set()
    for line in itertools.count():
        buffer.extend(rows(range(8), True))

        def write():
            buffer.extend(rows(range(100, 106), True), priority=3)
            buffer.update_priority(buffer.row_ids, 2)

        if not killed(start(at_line, line, die, write)):
            break
        left = numbers_in(buffer[:])
        outcomes.add(tuple(left))
        assert set(numbers_in(buffer.sample(20))) <= set(left)
        check_tree(buffer)
        buffer.add(row(50, True))
        assert numbers_in(buffer[:]) == [*left, 50][-8:]
    assert outcomes == {tuple(range(8)), (6, 7), (6, 7, *range(100, 106))}


# A tracer can raise on a bare `try:` line, where no signal can, and where Python 3.11 skips the `with` around it.
@pytest.mark.filterwarnings("ignore:unclosed file:ResourceWarning")
@pytest.mark.parametrize("fault", [die, interrupt])
def test_an_actor_stopped_at_any_line_never_joins_episodes(path, fault):
    def act(line):
        with episodes(path) as actor:
            actor.extend(counted([1, 2, 21, 22]), [0, 0, 1, 1])
            try:
                return at_line(line, fault, lambda: actor.extend(counted([3, 4, 5, 31]), [0, 0, 0, 1]))[0]
            except KeyboardInterrupt:
                actor.add(counted(41))
                return True

    learner = episodes(path, 9, made.STEPS, envs=2, prioritized=True, seed=0)
    outcomes = set()
    for line in itertools.count(step=2 if fault is die else 1):
        stop = learner.row_ids.stop
        if not (killed(start(act, line)) if fault is die else act(line)):
            break
        outcomes.add(learner.row_ids.stop - stop - (fault is interrupt))
        with episodes(path) as successor:
            successor.extend(counted([51, 61]))
        check_counted(learner.sample(30, 3, 0.5, 3), 3)
        check_tree(learner)
        steps = learner[:]
        ended = ~np.isin(steps["next_obs"]["n"], steps["obs"]["n"]) & (steps["obs"]["n"] < 50)
        assert (steps["terminated"] | steps["truncated"])[ended].all()
    assert outcomes == {4, 8}


def test_a_first_write_killed_at_any_line(path):
    def write(line):
        actor = episodes(path)
        at_line(line, die, lambda: actor.add(counted(1)))

    episodes(path.parent / "empty", 4).close()
    outcomes = set()
    for line in itertools.count(step=11):
        shutil.rmtree(path, ignore_errors=True)
        shutil.copytree(path.parent / "empty", path)
        waiting = episodes(path)
        if not killed(start(write, line)):
            break
        outcomes.add(episodes(path).schema is not None)
        waiting.add(counted(11))
        check_counted(waiting.sample(4, 2, 0.5))
    assert outcomes == {False, True}


def overtaken(reader, sample, write):
    """A batch for each line of `sample`, with `write` at that line. Some must have been drawn again, and some not.

    A redraw shows in the random state, which goes further than in a quiet sample just before the write or after it.
    """
    start, redrawn = reader.state_dict(), set()

    def from_the_start(work):
        reader.load_state_dict(start)
        return work(), reader.state_dict()

    for line in itertools.count():
        before = from_the_start(sample)[1]
        (reached, batch), state = from_the_start(functools.partial(at_line, line, write, sample))
        if not reached:
            break
        redrawn.add(state not in (before, from_the_start(sample)[1]))
        yield batch
    assert redrawn == {False, True}


@pytest.mark.parametrize("prioritized", [False, True])
def test_rows_overwritten_at_any_line_of_a_read(path, prioritized):
    writer = replay(path, 6, made.VARIED, prioritized)
    reader = replay(path, seed=0)

    def write():
        writer.extend(rows(range(writer.row_ids.stop, writer.row_ids.stop + 4), True))

    write()
    write()
    for batch in overtaken(reader, lambda: reader.sample(12), write):
        assert numbers_in(batch) == batch["row_id"].tolist()
    outcomes = set()
    for line in itertools.count():
        oldest = numbers_in(reader[:4])[0]
        reached, batch = at_line(line, write, lambda: reader[:4])
        if not reached:
            break
        outcomes.add(tuple(number - oldest for number in numbers_in(batch)))
    assert outcomes - {(4, 5)} == {(0, 1, 2, 3), (4, 5, 6, 7)}  # between its eviction and its commit, two rows are live


@pytest.mark.parametrize("count", [1, 3, 14])
def test_steps_added_at_any_line_of_a_read(path, count):
    writer, numbers = episodes(path, 12, made.STEPS), counting(0)
    reader = episodes(path, seed=0)

    def write():
        for n in itertools.islice(numbers, count):
            writer.add(counted(n))

    writer.extend(counted(list(itertools.islice(numbers, 12))))
    for batch in overtaken(reader, lambda: reader.sample_windows(12, 2, 3, 0.5, 2), write):
        check_counted(batch, 2)


def test_a_stopped_writer_holds_up_no_reader(path):
    buffer = replay(path, 8, prioritized=True)
    buffer.extend(rows(range(8)))

    def write():
        buffer.flush()  # so that the next write takes the lock in Python
        buffer._ring.commit = lambda *rows: os.kill(os.getpid(), signal.SIGSTOP)
        buffer.extend(rows(range(8, 13)), priority=1)

    writer = start(write)
    os.waitpid(writer, os.WUNTRACED)
    try:
        assert set(numbers_in(buffer.sample(100))) == {5, 6, 7}
    finally:
        os.kill(writer, signal.SIGKILL)
        finish(writer)
    assert buffer.add(row(8)) == 8


def test_a_signal_handler_cannot_write_within_a_write(path):
    buffer = replay(path, 4, made.DENSE)
    with pytest.raises(RuntimeError, match="signal handler"):
        buffer._ring.write(buffer.add, row(1))
    assert buffer.add(row(2)) == 0


def test_racing_creators_lose_no_row(path):
    def act(number):
        buffer = replay(path, 900, prioritized=True)
        for n in range(number * 300, number * 300 + 300):
            buffer.add(row(n))

    assert [finish(pid) for pid in [start(act, number) for number in range(3)]] == [0, 0, 0]
    assert sorted(numbers_in(replay(path)[:])) == list(range(900))
    check_tree(replay(path))


def test_threads_share_a_handle(path):
    buffer = episodes(path, 40, envs=4)

    def act(env):
        for n in itertools.islice(counting(env * 1000), 60):
            buffer.add(counted(n), env)
            check_counted(buffer.sample(4, 2, 0.5))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(act, range(4)))
    assert buffer.row_ids == range(200, 240) and not buffer[:]["truncated"].any()


def test_sampling_and_snapshots_beside_busy_writers(path):
    buffer, steps = replay(path, 16, made.DENSE, True), episodes(path.parent / "steps", 24, made.STEPS, 2)

    def act(env):
        for n in counting(env * 10**8):
            buffer.extend(rows(range(n, n + 1 + n % 7)))
            steps.add(counted(n), env)

    writers = [start(act, env) for env in range(2)]
    try:
        buffer.wait(16, timeout=60)
        steps.wait(24, timeout=60)
        for number in range(200):
            numbers_in(buffer.sample(32))
            check_counted(steps.sample(16, 3, 0.5, 2), 2)
            if number % 50 == 0:
                assert len(numbers_in(buffer.snapshot(path.parent / f"rows{number}")[:])) == 16
                check_counted(steps.snapshot(path.parent / f"steps{number}")[:])
                md.verify(path.parent / f"steps{number}")
    finally:
        for writer in writers:
            os.kill(writer, signal.SIGKILL)
        assert [finish(writer) for writer in writers] == [-signal.SIGKILL] * 2


def test_a_forked_child_is_another_sampler_and_another_writer(path):
    buffer = episodes(path, 100, made.STEPS, envs=2, seed=0)
    buffer.extend(counted(list(itertools.islice(counting(0), 52))), env=0)
    parents = episodes(path, seed=0).sample(32)["row_id"].tolist()

    def child():
        assert buffer.sample(32)["row_id"].tolist() != parents
        with pytest.raises(PermissionError, match="live writer"):
            buffer.add(counted(103), env=0)
        buffer.close()

    assert finish(start(child)) == 0
    assert buffer.sample(32)["row_id"].tolist() == parents
    with pytest.raises(PermissionError, match="live writer"):
        episodes(path).add(counted(1), env=0)
    buffer.add(counted(103), env=0)
    assert not buffer[:]["truncated"].any()


def test_a_numpy_actor_loads_no_torch_and_flushes_at_exit(path):
    code = """
import pickle, sys
buffer = pickle.load(sys.stdin.buffer)
buffer.add({"obs": 1, "reward": 0.5, "next_obs": 2, "terminated": False, "truncated": False})
buffer.sample(2)
print(sorted({"torch", "tensordict", "gymnasium"} & sys.modules.keys()))
"""
    data = pickle.dumps(episodes(path, 4, prioritized=True))
    assert subprocess.run([sys.executable, "-c", code], input=data, capture_output=True, check=True).stdout == b"[]\n"
    assert np.load(path / "reward.npy").tolist() == [0.5]


def test_a_writer_that_outlives_the_modules_at_exit_says_nothing(path):
    code = f"""if True:
        import memmapdict as md
        from memmapdict.system import lock
        eb = md.EpisodeBuffer({str(path)!r}, 4, backend="numpy")
        eb.add({{"obs": 1, "next_obs": 2, "reward": 1.0, "terminated": False, "truncated": False}})
        lock.zz = eb, lock  # so that it goes after the module's other globals
    """
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert ran.stderr == ""


def test_an_iterator_that_is_open_at_exit_says_nothing(path):
    code = "import sys, torch, memmapdict as md; rb = md.ReplayBuffer(sys.argv[1], 9); rb.extend({'x': range(9)})\n"
    code += "batches = rb.batches(4); next(batches)\ndef keeps_the_globals(): pass"
    done = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
