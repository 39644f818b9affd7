"""`samples_per_insert`: who waits, when, and that nobody waits for a process that is gone."""

import itertools
import json
import mmap
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.disk import finish, start
from support.replay import DENSE, STEPS, counted, episodes, numbers_in, read_only, replay, row, rows, step

import memmapdict as md
from memmapdict.replay import limiter


def how_often(call):
    """How many times a handle with no patience can make this call."""
    for count in range(1000):
        try:
            call()
        except TimeoutError:
            return count
    pytest.fail("it was never held back")


def limited(path, ratio=4, min_size=3, slack=2, timeout=0):
    return replay(path, 8, samples_per_insert=ratio, min_size=min_size, slack=slack, timeout=timeout)


@pytest.mark.parametrize(("ratio", "samples", "adds"), [(4, 17, 5), (0.5, 3, 6), (2.5, 11, 5)])
def test_each_side_waits_once_it_is_ahead_by_the_slack(path, ratio, samples, adds):
    actor, learner = limited(path, ratio), replay(path, timeout=0)
    assert learner.samples_per_insert == ratio
    for count in range(3):
        with pytest.raises(TimeoutError, match=f"sampling has waited 0 s.* has {count} rows, and its min_size is 3"):
            learner.sample(1)
        actor.add(row(count))
    assert how_often(lambda: actor.add(row(0))) == 2
    with pytest.raises(TimeoutError, match=r"adding has waited.* 2 rows ahead, with samples_per_insert=.* slack=2"):
        actor.extend(rows([1]))
    assert (len(actor), actor.extend(rows([])), numbers_in(learner.read([1]))) == (5, range(5, 5), [1])
    assert how_often(lambda: learner.sample(1)) == samples
    assert how_often(lambda: actor.add(row(0))) == adds


@pytest.mark.parametrize("slack", [0, 3])
@pytest.mark.parametrize("ratio", [0.3, 1, 64])
def test_calls_of_any_size_never_deadlock(path, ratio, slack):
    rb, rng, sampled = limited(path, ratio, 1, slack), np.random.default_rng(0), 0
    for added, drawn in rng.choice([1, 2, 40], (60, 2)):
        lead = rb.row_ids.stop - 1 - sampled / ratio
        assert min(-slack - 40 / ratio, -1) <= lead < slack + 40
        if lead < slack:
            rb.extend(rows(range(added)))
        else:
            sampled += len(rb.sample(drawn)["n"])


def test_each_step_of_a_window_counts_and_a_failed_sample_does_not(path):
    eb = episodes(path, 20, samples_per_insert=3, min_size=5, slack=4, timeout=0)
    with pytest.raises(TimeoutError, match="has 0 rows"):
        eb.sample_windows(2, 3)
    eb.extend(counted([1, 2, 3, 4, 5]))
    for _ in range(9):
        with pytest.raises(ValueError, match="no episode has 6"):
            eb.sample_windows(2, 6)
    assert how_often(lambda: eb.sample_windows(2, 3)) == 3
    numbers = itertools.count(11)
    assert how_often(lambda: eb.add(step(next(numbers)))) == 10
    with pytest.raises(TimeoutError):
        eb.extend(step([30, 31]))


def test_the_count_is_kept_by_copies_and_forgotten_by_clear(path):
    rb = limited(path)
    rb.extend(rows(range(20)))
    rb.sample(70)
    for copy in (rb.snapshot(path.parent / "copy"), pickle.loads(pickle.dumps(rb))):
        assert how_often(lambda: copy.sample(1)) == 7  # noqa: B023
    rb.clear()
    assert how_often(lambda: rb.sample(1)) == 0
    assert how_often(lambda: rb.add(row(0))) == 5
    assert how_often(lambda: rb.sample(1)) == 17


def test_a_ring_that_a_killed_writer_left_too_small_is_filled_again(path):
    rb = limited(path)
    rb.extend(rows(range(50)))
    rb._ring.write(rb._ring.fill, 50, 7, rb._row_type.check(rows(range(7)), (-1,))[0])
    assert (len(rb), how_often(lambda: rb.sample(1))) == (1, 0)
    assert how_often(lambda: rb.add(row(0))) == 2
    assert len(rb.sample(1)["n"]) == 1


def test_what_cannot_be_written_is_sampled_freely(path, monkeypatch):
    rb = limited(path)
    rb.extend(rows(range(9)))
    assert len(read_only(monkeypatch, path).sample(500)["n"]) == 500
    md.open(path, "r+").seal()
    assert [len(rb.sample(500)["n"]) for _ in range(2)] == [500, 500]
    with pytest.raises(PermissionError, match="sealed"):
        rb.add(row(0))
    md.verify(path)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"samples_per_insert": 0}, ValueError, "samples_per_insert must be from"),
        ({"samples_per_insert": np.inf}, ValueError, "samples_per_insert must be finite"),
        ({"samples_per_insert": "8"}, TypeError, "must be a number"),
        ({"samples_per_insert": 8, "min_size": 9}, ValueError, "above the capacity, 8: sampling would wait for ever"),
        ({"samples_per_insert": 8, "min_size": 0}, ValueError, "min_size must be at least 1"),
        ({"samples_per_insert": 8, "slack": -1}, ValueError, "slack must be at least 0"),
        ({"samples_per_insert": 8, "timeout": -1}, ValueError, "timeout must be"),
        ({"slack": 5}, ValueError, "slack has no meaning without samples_per_insert"),
    ],
)
def test_settings_that_cannot_work_make_no_buffer(path, options, error, words):
    with pytest.raises(error, match=words):
        replay(path, 8, **options)
    assert not path.exists()


def test_the_settings_are_the_directorys(path):
    plain, settings = replay(path.parent / "plain", 8), limited(path).path / "@replay" / "settings.json"
    assert plain.samples_per_insert is None
    for where, given in ((plain.path, "samples_per_insert"), (path, "samples_per_insert"), (path, "slack")):
        with pytest.raises(ValueError, match=f"has {given}=.*, not 7"):
            replay(where, **{given: 7})
    assert json.loads((plain.path / "@replay" / "settings.json").read_text())["format"] == 1
    found = json.loads(settings.read_text())
    assert found["format"] == 2
    for damage in ({"samples_per_insert": None}, {"slack": -1}, {"slack": None}, {"min_size": 9}, {"min_size": "1"}):
        settings.write_text(json.dumps(found | damage))
        with pytest.raises(md.FormatError, match="is damaged"):
            replay(path)


def test_a_wait_that_the_limit_would_never_end_is_refused(path):
    rb = limited(path)
    with pytest.raises(ValueError, match=r"holds back adding at 5 rows.*min_size=6"):
        rb.wait(6)
    rb.extend(rows(range(7)))
    rb.wait(7)


def test_a_long_wait_says_why_and_closing_ends_it(path, monkeypatch):
    rb, warned = limited(path, timeout=None), threading.Event()
    monkeypatch.setattr(limiter, "_PATIENCE", 0)
    monkeypatch.setattr(
        limiter, "warn", lambda message: re.search("min_size is 3.* It goes on", message) and warned.set()
    )
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(rb.sample, 1)
        said = warned.wait(30)
        rb.close()
        with pytest.raises(ValueError, match="is closed"):
            waiting.result()
    assert said


@pytest.mark.parametrize("kind", ["ReplayBuffer", "EpisodeBuffer"])
def test_batches_made_ahead_do_not_keep_python_from_exiting(path, kind):
    code = f"""if True:
        import memmapdict as md
        buffer = md.{kind}({str(path)!r}, 8, samples_per_insert=1, slack=0, backend="numpy")
        buffer.add({{"obs": 1, "next_obs": 2, "reward": 1.0, "terminated": False, "truncated": False}})
        batches = buffer.batches(4, prefetch=3)
        next(batches)
        buffer.timeout = 0
        try:
            next(batches)
        except TimeoutError:
            print("held back")
    """
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=60).stdout == b"held back\n"


@pytest.mark.parametrize("prefetch", [0, 3])
def test_batches_call_the_sample_of_a_subclass_and_only_next_waits(path, prefetch):
    class Pairs(md.ReplayBuffer):
        def sample(self, batch_size, *, device=None, pad=None):
            first, second = super().sample(batch_size, device=device, pad=pad), super().sample(batch_size)
            return first["x"].device.type, second["x"].tolist()

    buffer = Pairs(path, 8, samples_per_insert=1, slack=0, timeout=0)
    buffer.add({"x": 7})
    before = threading.enumerate()
    batches = buffer.batches(2, prefetch=prefetch, device="meta")
    assert next(batches) == ("meta", [7, 7])
    for call in (lambda: next(batches), lambda: buffer.sample(1)):
        with pytest.raises(TimeoutError):
            call()
    for thread in threading.enumerate():  # it may still be counting a batch, in files that are about to be removed
        if thread.name.startswith("memmapdict-replay") and thread not in before:
            thread.join()


def test_processes_keep_the_ratio_and_outlive_each_other(path):
    learner = episodes(path, 50, STEPS, envs=2, samples_per_insert=6, min_size=10, slack=8)
    sampled = np.frombuffer(mmap.mmap(-1, 8), np.int64)

    def act(env):
        actor = episodes(path)
        for number in itertools.count():
            actor.add(step(number), env)

    def learn():
        for batch in episodes(path).batches(12, prefetch=0):
            sampled[0] += len(batch["action"])

    pids, own = [start(act, 0), start(act, 1), start(learn)], 0
    try:
        for victim in (2, 1, None):
            for _ in range(20):
                own += len(learner.sample(12)["action"])
                before, added, after = own + int(sampled[0]), learner.row_ids.stop - 10, own + int(sampled[0])
                assert before / 6 - 8 - 2 * 2 <= added <= after / 6 + 8 + 2 + 2
            if victim:
                os.kill(pids[victim], signal.SIGKILL)
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
    assert [finish(pid) for pid in pids] == [-signal.SIGKILL] * 3


def test_a_buffer_with_no_limit_never_waits(path):
    rb = replay(path, 8, DENSE, timeout=0)
    rb.extend(rows(range(999)))
    assert [len(rb.sample(999)["n"]) for _ in range(3)] == [999] * 3


@pytest.mark.parametrize(("across", "slack", "adds"), [(False, 6, 2), (True, 6, 2), (False, 0, 1)])
def test_adding_goes_on_while_no_window_can_be_drawn(path, across, slack, adds):
    eb = md.EpisodeBuffer(path, 1000, envs=4, samples_per_insert=8, slack=slack, timeout=0)

    def add():
        obs = np.full(4, eb.row_ids.stop // 4)
        eb.extend({"obs": obs, "next_obs": obs + 1, "reward": 0.0, "terminated": False, "truncated": False})

    with pytest.raises(TimeoutError, match=r"another process or thread.*its min_size"):
        for _ in range(3):
            add()
    while len(eb) < 32:
        with pytest.raises(ValueError, match="add more steps first"):
            eb.sample_windows(1, 8, across=across)
        assert how_often(add) == adds
    assert eb.sample_windows(1, 8, across=across)["obs"].tolist() == [[*range(8)]]
