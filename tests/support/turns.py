"""Runs threads and forked children one at a time, and switches between them at seeded lines of the package.

So a seed stands for one interleaving, on any machine. Waiting for a lock is a switch too.
"""

import contextlib
import fcntl
import multiprocessing
import sys
import threading
from unittest import mock

from support.disk import finish, start
from support.tracer import PACKAGE, PURE, in_a_finalizer

from memmapdict.disk import mapped_store


class Turns:
    def __init__(self, rng):
        self.rng, self.waiting, self.over = rng, [], threading.Semaphore(0)
        self.odds = rng.choice([0.01, 0.05, 0.2])

    def run(self, works):
        """What each returns. All start at once."""
        results, failures = [None] * len(works), []

        def thread(number, turn):
            turn.acquire()
            try:
                with self.traced():
                    results[number] = works[number]()
            except BaseException as error:
                failures.append(error)
            self.next()

        self.waiting = [threading.Semaphore(0) for _ in works]
        with mock.patch.object(fcntl, "flock", self.flock):
            for entry in enumerate(list(self.waiting)):
                threading.Thread(target=thread, args=entry, daemon=True).start()
            self.next()
            assert self.over.acquire(timeout=100), "they hang"
        if failures:
            raise failures[0]
        return results

    def in_child(self, work):
        """What `work` returns in a fork of this thread, which takes its turns through it."""
        ours, theirs = multiprocessing.Pipe()

        def child():
            self.switch = lambda: (theirs.send(None), theirs.recv())
            with self.traced():
                result = work()
            theirs.send([result])

        sys.settrace(None)
        with ours:
            with theirs:
                pid = start(child)
            while (message := ours.recv()) is None:
                self.switch()
                ours.send(None)
        assert finish(pid) == 0
        return message[0]

    def next(self):
        (self.waiting.pop(self.rng.randrange(len(self.waiting))) if self.waiting else self.over).release()

    def switch(self):
        self.waiting.append(turn := threading.Semaphore(0))
        self.next()
        turn.acquire()

    def flock(self, file, operation, real=fcntl.flock):
        while True:
            try:
                return real(file, operation | fcntl.LOCK_NB)
            except BlockingIOError:
                if operation & fcntl.LOCK_NB:
                    raise
                self.switch()

    @contextlib.contextmanager
    def traced(self):
        seen = set()

        def trace(frame, event, argument):
            file = frame.f_code.co_filename
            if not file.startswith(PACKAGE) or file.startswith(PURE) or file.endswith(("names.py", "npy.py")):
                return None
            if event == "line" and (file, frame.f_lineno) not in seen and not in_a_finalizer(frame):
                seen.add((file, frame.f_lineno))
                if self.rng.random() < self.odds and not mapped_store._resizing._is_owned():
                    self.switch()
            return trace

        sys.settrace(trace)
        try:
            yield
        finally:
            sys.settrace(None)
