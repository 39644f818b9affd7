"""Processes that stand for hosts: each has a name, a boot and a temporary folder of its own, and runs lines of code."""

import contextlib
import hashlib
import multiprocessing
import os
import pickle
import signal
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np

import memmapdict as md
from memmapdict import system
from memmapdict.disk import exit_flush
from memmapdict.system import mounts

BACKEND = {"backend": "numpy"}


def rows(start, stop):
    """A leaf of each kind, whose values follow from the number of the row."""
    numbers = range(start, stop)
    return {
        "x": np.arange(start, stop),
        "text": [f"row {n}" for n in numbers],
        "z": np.array([[n] * 8 for n in numbers]),
    }


SCHEMA = {"x": "int64", "text": "str", "z": {"dtype": "int64", "shape": [8], "codec": "zstd"}}


def numbers_in(batch):
    """The numbers of these rows, each of which must be whole."""
    numbers = batch["x"].tolist()
    assert list(batch["text"]) == [f"row {n}" for n in numbers]
    assert batch["z"].tolist() == [[n] * 8 for n in numbers]
    return numbers


def write(path):
    return md.open(path, "r+", **BACKEND)


def read(path, **options):
    return md.open(path, **BACKEND, **options)


def fails(error):
    raise error


class Process:
    """Calling it runs a line with `path` set to the store, and returns its value or raises its error."""

    def __init__(self, become, path):
        self.path, (self._pipe, theirs) = path, multiprocessing.Pipe()
        self._pid = os.fork()
        if not self._pid:
            try:
                become()
                self._serve(theirs, {**globals(), "path": path, "pickle": pickle})
                exit_flush._flush_all()
            finally:
                os._exit(0)
        theirs.close()

    def __call__(self, code):
        self.start(code)
        return self.result()

    def start(self, code):
        self._pipe.send(code)

    def result(self):
        assert self._pipe.poll(120), "the process is stuck"
        value, error, warned = self._pipe.recv()
        for message in warned:
            warnings.warn(message, stacklevel=1)
        return fails(error) if error else value

    def exit(self):
        if self._pid:
            self._pipe.send(None)
            self._pid, _ = 0, os.waitpid(self._pid, 0)
            self._pipe.close()

    def kill(self):
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)
            self._pid, _ = 0, os.waitpid(self._pid, 0)
            self._pipe.close()

    @staticmethod
    def _serve(pipe, names):
        while code := pipe.recv():
            value = error = None
            with warnings.catch_warnings(record=True) as warned:
                warnings.simplefilter("always", RuntimeWarning)
                warnings.simplefilter("ignore", DeprecationWarning)
                try:
                    compiled = compile(code, "<host>", "exec")
                    with contextlib.suppress(SyntaxError):
                        compiled = compile(code, "<host>", "eval")
                    value = eval(compiled, names)
                except Exception as caught:
                    error = caught
                    error.add_note(traceback.format_exc())
            try:
                pipe.send((value, error, [each.message for each in warned]))
            finally:
                value = error = None


class Cluster:
    """`folders` has the shared folder as each host has it, and `server` is where its files really lie."""

    def __init__(self, folders, server, scratch, locks, become=None):
        self._folders, self._scratch, self._become, self._processes = folders, scratch, become, []
        self.store, self.locks = Path(server, "store"), locks

    def on(self, host, boot=0, mount=None):
        """A new process."""

        def become():
            boot_id = hashlib.sha256(f"{host} {boot}".encode()).digest()[:16]
            system.boot_id, mounts.host_name = lambda: boot_id, lambda: host
            (self._scratch / host).mkdir(exist_ok=True)
            tempfile.tempdir = str(self._scratch / host)
            if self._become:
                self._become()

        self._processes.append(Process(become, f"{self._folders[mount or host]}/store"))
        return self._processes[-1]

    def contents(self):
        """All that the server has, in the store and beside it."""
        return {path: path.is_file() and path.read_bytes() for path in self.store.parent.rglob("*")}

    def close(self):
        for process in self._processes:
            process.kill()
