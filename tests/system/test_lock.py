"""Lock files: how long they are held, and that no forked child keeps one."""

import fcntl
import gc
import os
import signal
from unittest import mock

import pytest
from support.disk import finish, start

import memmapdict as md
from memmapdict.disk import names
from memmapdict.system import lock


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "lock")


def test_a_lock_is_held_until_it_is_released_or_dropped(path):
    assert not lock.is_held(path) and not os.path.exists(path)
    held = lock.hold(path)
    assert lock.is_held(path)
    with pytest.raises(BlockingIOError):
        lock.hold(path, wait=False)
    held.release()
    held.release()
    assert not lock.is_held(path)
    held = lock.hold(path, wait=False)
    del held
    gc.collect()
    assert not lock.is_held(path)


def test_a_thread_may_run_under_a_lock_that_it_holds_by_any_path(path, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    assert lock.run(path, lock.run, str(tmp_path / "link" / "lock"), lock.is_held, path)
    assert lock.held_here(path) is None and not lock.is_held(path)


@pytest.mark.parametrize("create", [True, False])
def test_a_file_that_was_removed_during_the_wait_is_not_the_one_held(path, create):
    lock.hold(path).release()
    removals = [path]

    def flock(file, operation, real=fcntl.flock):
        while removals:
            os.unlink(removals.pop())
        real(file, operation)

    with mock.patch.object(fcntl, "flock", flock):
        if create:
            with lock.hold(path):
                assert lock.is_held(path)
        else:
            with pytest.raises(FileNotFoundError):
                lock.hold(path, create=False)


def test_a_child_does_not_free_the_lock_of_its_parent(path):
    with lock.hold(path) as held:
        assert finish(start(held.release)) == 0
        assert lock.is_held(path)


def test_a_child_of_a_dataset_does_not_keep_the_lock_of_a_killed_build(tmp_path):
    (report, ready), (wait, release) = os.pipe(), os.pipe()

    def orphan():
        os.write(ready, b"!")
        os.read(wait, 1)

    def samples():
        for number in range(100_000):
            if (tmp_path / "store").exists():
                start(orphan)
                os.read(report, 1)
                os.kill(os.getpid(), signal.SIGKILL)
            yield {"x": number}

    status = finish(start(lambda: md.build(tmp_path / "store", samples(), backend="numpy")))
    held = lock.is_held(f"{tmp_path}/store/{names.BUILD}")
    os.write(release, b"!")
    for fd in (report, ready, wait, release):
        os.close(fd)
    assert status == -signal.SIGKILL and (tmp_path / "store" / names.BUILD).exists() and not held
