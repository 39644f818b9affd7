"""A tracer cannot stop C. So the extension is built to kill itself before its nth store to a file, for every n."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import replay as made
from support.disk import finish, start, without_syncs

import memmapdict as md

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def mortal_build(tmp_path_factory):
    copy = tmp_path_factory.mktemp("mortal")
    for name in ("src", "schemas"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("*.so", "*.egg-info"))
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    build = [sys.executable, "setup.py", "-q", "build_ext", "--inplace"]
    subprocess.run(build, cwd=copy, env={**os.environ, "CFLAGS": "-DMEMMAPDICT_MORTAL"}, check=True)
    return copy / "src"


def deaths(prepare):
    """Kill a writer at each store of a write, and yield after each. `prepare` warms it up, and returns the write."""

    def writer(stores):
        write = prepare()
        os.environ["MEMMAPDICT_STORES"] = str(stores)
        write()

    for stores in itertools.count():
        status = finish(start(writer, stores))
        assert status in (0, -signal.SIGKILL)
        yield
        if not status:
            return


def a_store(path):
    def prepare():
        store = md.create(path, made.DENSE, overwrite=True, backend="numpy")
        for number in range(3):
            store.append(made.row(number))
        return lambda: store.extend(made.rows([3, 4]))

    outcomes = []
    for _ in deaths(prepare):
        with md.open(path, "r+", backend="numpy") as store:
            outcomes.append(left := made.numbers_in(store.read()))
            store.append(made.row(9))
            assert made.numbers_in(store.read()) == [*left, 9]
        md.verify(path)
    assert outcomes == [[0, 1, 2]] * 4 + [[0, 1, 2, 3, 4]]  # three leaves, and the counter


def a_ring(path):
    def prepare():
        buffer = made.replay(path)
        for first in (0, 4):
            buffer.extend(made.rows(range(first, first + 4)))
        return lambda: buffer.extend(made.rows(range(100, 106)), priority=3)

    learner, outcomes = made.replay(path, 8, made.DENSE, prioritized=True, seed=0), set()
    for _ in deaths(prepare):
        outcomes.add(left := tuple(made.numbers_in(learner[:])))
        assert set(made.numbers_in(learner.sample(20))) <= set(left)
        made.check_tree(learner)
        learner.add(made.row(50))
        assert made.numbers_in(learner[:]) == [*left, 50][-8:]
    assert outcomes == {tuple(range(8)), (6, 7), (6, 7, *range(100, 106))}


def episodes(path):
    def prepare():
        actor = made.episodes(path)
        for numbers in ([1, 21], [2, 22]):
            actor.extend(made.counted(numbers), [0, 1])
        return lambda: actor.extend(made.counted([3, 4, 5, 31]), [0, 0, 0, 1])

    learner = made.episodes(path, 9, made.STEPS, envs=2, prioritized=True, seed=0)
    stop, outcomes = 0, set()
    for _ in deaths(prepare):
        outcomes.add(learner.row_ids.stop - stop)
        with made.episodes(path) as successor:
            stop = successor.extend(made.counted([51, 61])).stop
        made.check_counted(learner.sample(30, 3, 0.5, 3), 3)
        made.check_tree(learner)
        steps = learner[:]
        ended = ~np.isin(steps["next_obs"]["n"], steps["obs"]["n"]) & (steps["obs"]["n"] < 50)
        assert (steps["terminated"] | steps["truncated"])[ended].all()
    assert outcomes == {4, 8}


@pytest.mark.parametrize("kind", [a_store, a_ring, episodes])
def test_a_writer_killed_at_any_store_of_the_native_append(mortal_build, tmp_path, kind):
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (mortal_build, ROOT / "tests")))}
    subprocess.run([sys.executable, __file__, kind.__name__, tmp_path / "store"], env=env, check=True, timeout=120)


if __name__ == "__main__":
    with without_syncs():
        globals()[sys.argv[1]](Path(sys.argv[2]))
