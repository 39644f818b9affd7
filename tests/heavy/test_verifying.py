"""Checking compressed rows with a second process: one that writes meanwhile, or one that lacks the codec."""

import itertools
import os
import signal
import subprocess
import sys

import pytest
from support.compressed_stores import TRAINED, emptied, make, rows, spoil, using_dictionary, writer
from support.disk import finish, flip, start

import memmapdict as md


def overwriting(path):
    store = writer(path)
    store.extend(rows(range(20)))
    return lambda number: store[:3].update_(rows(range(number, number + 3)))


def updating(path):
    buffer = writer(path, 16)
    return lambda number: buffer.update([buffer.extend(rows(range(3)))[0]], rows([number]))


def stepping(path):
    schema = {"obs": "int32[null]", "reward": "float32", "terminated": "bool", "truncated": "bool"}
    buffer = md.EpisodeBuffer(path, 16, schema, codec={"obs": "zstd"})
    rest = {"reward": 0, "truncated": False}
    return lambda number: buffer.add({"obs": [number], "next_obs": [number + 1], "terminated": number % 3 == 0, **rest})


@pytest.mark.parametrize("begin", [overwriting, updating, stepping])
def test_a_writer_causes_no_false_alarm_and_nor_does_its_death(tmp_path, begin):
    ready, pipe = os.pipe()

    def work():
        write = begin(tmp_path / "store")
        os.write(pipe, b"!")
        for number in itertools.count():
            write(number)

    pid = start(work)
    try:
        os.close(pipe)
        with open(ready, "rb", 0) as stream:
            assert stream.read(1)
        for _ in range(100):
            md.verify(tmp_path / "store")
    finally:
        os.kill(pid, signal.SIGKILL)
    assert finish(pid) == -signal.SIGKILL
    md.verify(tmp_path / "store")


def test_checksums_and_dictionaries_need_no_package(tmp_path):
    path = make(tmp_path / "store", TRAINED)
    needing = using_dictionary(path)
    spoil(path, "text", 7)
    flip(path / "frame@dictionary.npy", 4200)
    code = "import sys; sys.modules['zstandard'] = None; import memmapdict as md; md.repair(sys.argv[1])"
    subprocess.run([sys.executable, "-c", code, path], check=True)
    assert emptied(path) == {"frame": needing, "text": [7]}
