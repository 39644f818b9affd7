"""Worker processes that run one function, and that outlive neither their owner's interest nor its process."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
import pickle
import queue
import random
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing import connection
from typing import Any

import numpy as np

from memmapdict import system
from memmapdict.kernels import set_threads
from memmapdict.system.children import InheritedFile, how_it_ended
from memmapdict.workers import transport

_WATCH_SECONDS = 0.2


def start_method() -> str:
    """The method that the user has set, or else the default, which is not fixed by asking."""
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


def seed_globals(seed: int) -> None:
    """Seed the generators that a transform or a dataset is likely to use."""
    random.seed(seed)
    np.random.seed([seed & 0xFFFFFFFF, seed >> 32])
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


class Workers:
    """`count` processes. Calling this, from as many threads, runs `work` in one that is free."""

    def __init__(self, work: Callable[[Any], Any], count: int) -> None:
        self._owner = os.getpid()
        self._all: list[_Worker] = []
        self._free: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        try:
            for _ in range(count):
                self._all.append(_Worker(work))
                self._free.put(self._all[-1])
        except BaseException:
            self.close()
            raise

    def __call__(self, job: Any) -> Any:
        worker = self._free.get()
        try:
            return worker.run(job)
        finally:
            self._free.put(worker)

    def close(self) -> None:
        if os.getpid() == self._owner:
            self.kill()
            while self._all:
                self._all.pop().close()

    def kill(self) -> None:
        """Workers hold nothing worth a clean exit. Calls under way raise."""
        for worker in self._all:
            worker.process.kill()


class _Worker:
    def __init__(self, work: Callable[[Any], Any]) -> None:
        context: Any = multiprocessing.get_context(start_method())
        self._has_answered = False
        with contextlib.ExitStack() as undo:
            self._file = system.nameless_file()
            undo.callback(os.close, self._file)
            self._pipe, theirs = context.Pipe()
            undo.callback(self._pipe.close)
            with theirs:
                arguments = (work, theirs, InheritedFile(self._file))
                self.process = context.Process(target=_serve, args=arguments, name="memmapdict", daemon=True)
                try:
                    self.process.start()
                except (pickle.PicklingError, AttributeError, TypeError) as error:
                    error.add_note(
                        f"Workers start by {start_method()}, so the dataset or transform must pickle. Define it at the "
                        "top level of a module, or use workers=0."
                    )
                    raise
            self._release = undo.pop_all()

    def run(self, job: Any) -> Any:
        try:
            self._pipe.send_bytes(pickle.dumps(job))
            # A child of the worker may keep the pipe open after the worker has died.
            while not self._pipe.poll(_WATCH_SECONDS):
                if not self.process.is_alive():
                    raise EOFError
            message = self._pipe.recv_bytes()
        except (EOFError, OSError):
            raise self._death() from None
        self._has_answered = True
        result, error = transport.unpack(message, self._file)
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        self.process.join()
        self._release.close()
        with contextlib.suppress(ValueError):  # another thread's wait took the exit code and has yet to record it
            self.process.close()

    def _death(self) -> RuntimeError:
        self.process.join(1)
        code, advice = self.process.exitcode, ""
        if code == 1 and not self._has_answered and start_method() != "fork":
            advice = ' It imports your script again: is the code that starts it under `if __name__ == "__main__":`?'
        return RuntimeError(f"worker process {self.process.pid} {how_it_ended(code)}{advice}")


def _serve(work: Callable[[Any], Any], pipe: connection.Connection, file: InheritedFile) -> None:
    gc.freeze()  # a collection would write to every inherited object, and so copy the parent's heap
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent, which ends its workers
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # not a handler that was inherited
    threading.Thread(target=_die_with_parent, args=(os.getppid(),), daemon=True).start()
    set_threads(1)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    seed_globals(int.from_bytes(os.urandom(8)))  # or forked workers would all draw the same numbers
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            job = pickle.loads(pipe.recv_bytes())
            try:
                message = transport.pack((work(job), None), file.fd)
            except Exception as error:
                message = transport.pack((None, transport.portable(error)), file.fd)
            pipe.send_bytes(message)


def _die_with_parent(first_parent: int) -> None:
    """The sentinel says so at once, unless another child of the parent has inherited its other end."""
    parent = multiprocessing.parent_process()
    while parent and not connection.wait([parent.sentinel], _WATCH_SECONDS) and os.getppid() == first_parent:
        pass
    os._exit(1)
