"""Waiting for sockets on Windows, which has no `select.poll`."""

from __future__ import annotations

import os
import select
import sys
import time

if sys.platform != "win32":
    raise ImportError("this module is for Windows")

READABLE, WRITABLE = 1, 2


class _Poll:
    """What is used of `select.poll`, for up to 512 sockets."""

    def __init__(self) -> None:
        self._events: dict[int, int] = {}

    def register(self, socket: int, events: int) -> None:
        self._events[socket] = events

    def unregister(self, socket: int) -> None:
        del self._events[socket]

    def poll(self, milliseconds: float) -> list[tuple[int, int]]:
        if not self._events:
            time.sleep(milliseconds / 1000)
            return []
        reading = [socket for socket, events in self._events.items() if events & READABLE]
        writing = [socket for socket, events in self._events.items() if events & WRITABLE]
        ready = select.select(reading, writing, writing, milliseconds / 1000)  # the third: connecting has failed
        return [(socket, self._events[socket]) for socket in set().union(*ready)]


new_poll = _Poll


def keep_socket(socket: int) -> int:
    os.set_handle_inheritable(socket, False)
    return 0
