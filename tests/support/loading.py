"""Datasets and transforms that worker processes can import, and a way to run a script in a new process."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np

import memmapdict as md


def numbered(path, length, backend="numpy"):
    """A store whose every row says which it is."""
    ids = np.arange(length)
    return md.save(path, {"id": ids, "next": {"x": features(ids)}}, sync=False, backend=backend)


def features(ids):
    return (np.asarray(ids)[..., None] * 10 + np.arange(3)).astype(np.float32)


def ids_of(batches):
    """The rows of each batch, checked as it comes."""
    found = []
    for batch in batches:
        np.testing.assert_array_equal(batch["next"]["x"], features(batch["id"]))
        found.append(batch["id"].tolist())
    return found


def flat(lists):
    return [item for items in lists for item in items]


def sample(index):
    return {
        "id": index,
        "image": np.full((2, 3), index % 251, np.uint8),
        "boxes": np.full((index % 3, 4), index, np.float32),
        "meta": {"name": f"é{index}"},
    }


def check_built(store, length):
    batch = store.read()
    assert batch["id"].tolist() == list(range(length))
    assert batch["meta"]["name"] == [f"é{index}" for index in range(length)]
    for key in ("image", "boxes"):
        assert [row.tolist() for row in batch[key]] == [sample(index)[key].tolist() for index in range(length)]
    assert [path.name for path in store.path.glob("@*")] == []


class Samples:
    """`faults` say what becomes of some samples: an error to raise, "die", "kill parent", or items to change."""

    def __init__(self, length, faults=None, log=None, delay=0):
        self.length, self.faults, self.log, self.delay = length, faults or {}, log, delay

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.delay)
        if self.log:
            with open(self.log, "a") as file:
                file.write(f"{index} {os.getpid()}\n")
        fault = self.faults.get(index, {})
        if isinstance(fault, BaseException):
            raise fault
        if isinstance(fault, str):
            os.kill(os.getpid() if fault == "die" else multiprocessing.parent_process().pid, signal.SIGKILL)
            time.sleep(60)
        return {key: value for key, value in {**sample(index), **fault}.items() if value is not ...}


def logged(log):
    """The indices that a `Samples` was asked for, and the processes that asked."""
    pairs = [line.split() for line in Path(log).read_text().splitlines()]
    return [int(index) for index, _ in pairs], {int(pid) for _, pid in pairs}


def noisy(batch, rng):
    return {**batch, "own": rng.random(len(batch["id"]))}


def globally_noisy(batch):
    return {**batch, "own": np.random.random(len(batch["id"])) + random.random()}


def stuck_after_the_first(batch):
    return time.sleep(3600) if batch["id"][0] else batch


def start(code, *arguments):
    """Run code in a new process that has `md`, `np`, `sys` and the names of this module."""
    script = f"import sys\nfrom support.loading import *\n{textwrap.dedent(code)}"
    folders = (Path(__file__).parents[1], Path(md.__file__).parents[1])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders))}
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def run(code, *arguments, status=0):
    with start(code, *arguments) as process:
        output = process.communicate(timeout=120)[0]
    assert process.returncode == status
    return output


def wait_until_gone(pids):
    def alive(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        except (FileNotFoundError, ProcessLookupError):
            return False

    deadline = time.monotonic() + 20
    while any(map(alive, pids)):
        assert time.monotonic() < deadline, f"some of {pids} are still running"
        time.sleep(0.01)
