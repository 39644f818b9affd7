"""Open connections, and GET requests on them side by side, by libcurl. Nothing here judges an answer or retries."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from memmapdict import system
from memmapdict.remote.options import usual_ca_bundle
from memmapdict.system import sockets

MOST_IN_FLIGHT = 256
#: The longest that `Connections.wait` takes, in milliseconds.
_TICK = 50
#: A body may be this much longer than was asked for, as that of an error is.
_SPARE = 1 << 16


class Answer(NamedTuple):
    #: 0 if none came.
    status: int
    #: By names in lower case.
    headers: dict[str, str]
    body: bytes
    #: Why it is not complete, in libcurl's words, which have no more of a URL than its host.
    failure: str = ""
    #: The kind of that failure: "too long", "unreachable", "lasting" or "passing".
    kind: str = ""


class _Line:
    """A libcurl handle, and the request that is on it."""

    __slots__ = ("body", "ca_bundle", "curl", "head", "headers", "heard", "heard_at", "job", "timeout", "url")

    def __init__(self, curl: Any) -> None:
        self.curl = curl
        self.head: list[bytes] = []
        self.body: list[bytes] = []
        self.url = ""
        self.headers: list[str] = []
        self.ca_bundle: str | None = None
        self.job: object = None
        self.heard, self.heard_at, self.timeout = 0, 0.0, 0.0


class Connections:
    """For one thread at a time. It goes by `poll`, since `select` cannot see descriptors above 1,023."""

    def __init__(self, width: int) -> None:
        try:
            import pycurl
        except ImportError as error:
            raise ImportError("URLs need pycurl: pip install 'memmapdict[remote]'") from error
        self._pycurl: Any = pycurl
        #: The most requests at once, and the most sockets.
        self.width = width
        self.is_lent = self.is_inherited = False
        self._multi: Any = pycurl.CurlMulti()
        self._multi.setopt(pycurl.M_MAXCONNECTS, width)
        self._multi.setopt(pycurl.M_MAX_TOTAL_CONNECTIONS, width)
        self._multi.setopt(pycurl.M_SOCKETFUNCTION, self._watch)
        self._poll = sockets.new_poll()
        self._events = {
            pycurl.POLL_IN: sockets.READABLE,
            pycurl.POLL_OUT: sockets.WRITABLE,
            pycurl.POLL_INOUT: sockets.READABLE | sockets.WRITABLE,
        }
        self._idle: list[_Line] = []
        self._busy: dict[Any, _Line] = {}
        #: The inode of each socket, which tells whether its number has since gone to another file.
        self._sockets: dict[int, int] = {}
        #: The seconds spent in `wait`. The time that a caller spends elsewhere is no server's fault.
        self._clock = self._checked = 0.0
        self._usual_ca_bundle = usual_ca_bundle()

    def start(
        self, job: object, url: str, headers: list[str], start: int, stop: int, timeout: float, ca_bundle: str | None
    ) -> None:
        """A `stop` of 0 asks for no range."""
        pycurl = self._pycurl
        line = self._idle.pop() if self._idle else self._new_line()
        curl = line.curl
        if url is not line.url or headers is not line.headers:
            curl.setopt(pycurl.URL, url)
            # Never empty: pycurl would then keep the headers of the request before, and send them to another host.
            curl.setopt(pycurl.HTTPHEADER, ["Accept-Encoding: identity", *headers])
            line.url, line.headers = url, headers
        ca_bundle = ca_bundle or self._usual_ca_bundle
        if ca_bundle != line.ca_bundle:
            if ca_bundle:
                curl.setopt(pycurl.CAINFO, os.fsencode(ca_bundle))
                with contextlib.suppress(pycurl.error):  # Windows' own TLS has no such setting
                    curl.unsetopt(pycurl.CAPATH)  # with one, libcurl parses the file anew for each connection
            else:
                curl.unsetopt(pycurl.CAINFO)
            line.ca_bundle = ca_bundle
        curl.setopt(pycurl.RANGE, f"{start}-{stop - 1}" if stop else None)
        curl.setopt(pycurl.MAXFILESIZE_LARGE, stop - start + _SPARE)
        line.job, line.timeout, line.heard, line.heard_at = job, timeout, 0, self._clock
        self._busy[curl] = line
        self._multi.add_handle(curl)

    def wait(self, most: float) -> list[tuple[Any, Answer]]:
        """The jobs that have ended, after at most so many seconds."""
        if self.is_inherited:
            raise RuntimeError("a download that began before a fork cannot go on in the child")
        multi, began = self._multi, time.monotonic()
        due = multi.timeout()
        for socket, _ in self._poll.poll(min(_TICK, most * 1000, due if due >= 0 else _TICK)):
            multi.socket_action(socket, 0)
        multi.socket_action(self._pycurl.SOCKET_TIMEOUT, 0)
        _, complete, failed = multi.info_read()
        ended = [self._end(curl) for curl in complete]
        ended += [self._end(curl, text or f"libcurl's error {code}", self._kind(code)) for curl, code, text in failed]
        self._clock += time.monotonic() - began
        if self._clock - self._checked > _TICK / 1000:
            ended += self._end_stalled()
        return ended

    def cancel(self) -> None:
        while self._busy:
            with contextlib.suppress(self._pycurl.error):  # a Ctrl-C may have come just before or after it was in there
                self._multi.remove_handle(self._busy.popitem()[0])

    def disown(self) -> None:
        """In a forked child. libcurl must never tidy up here: it would say goodbye on the parent's connections."""
        self.is_inherited = True
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        for socket, inode in self._sockets.items():
            with contextlib.suppress(OSError):
                if os.fstat(socket).st_ino == inode:
                    os.close(socket)

    def _new_line(self) -> _Line:
        pycurl = self._pycurl
        line = _Line(pycurl.Curl())
        for option, value in [
            (pycurl.WRITEFUNCTION, line.body.append),
            (pycurl.HEADERFUNCTION, line.head.append),
            (pycurl.SOCKOPTFUNCTION, self._note),
            (pycurl.PROTOCOLS, pycurl.PROTO_HTTP | pycurl.PROTO_HTTPS),
            (pycurl.HTTP_VERSION, pycurl.CURL_HTTP_VERSION_1_1),
            (pycurl.USERAGENT, "memmapdict"),
            (pycurl.BUFFERSIZE, 1 << 18),
            (pycurl.NOSIGNAL, 1),
        ]:
            line.curl.setopt(option, value)
        return line

    def _note(self, socket: int, purpose: int) -> int:
        self._sockets[socket] = sockets.keep_socket(socket)
        return 0

    def _watch(self, what: int, socket: int, multi: object, data: object) -> None:
        if events := self._events.get(what):
            self._poll.register(socket, events)
        else:
            try:
                self._poll.unregister(socket)
            except KeyError:
                return

    def _end(self, curl: Any, failure: str = "", kind: str = "") -> tuple[Any, Answer]:
        self._multi.remove_handle(curl)
        line = self._busy.pop(curl)
        status, headers = 0, {}
        for text in b"".join(line.head).decode("latin-1").split("\n"):
            name, colon, value = text.partition(":")
            if colon:
                headers[name.lower()] = value.strip()
        if line.head:
            status = curl.getinfo(self._pycurl.RESPONSE_CODE)
        ended = line.job, Answer(status, headers, b"".join(line.body), failure, kind)
        line.job = None
        line.head.clear()
        line.body.clear()
        self._idle.append(line)
        return ended

    def _end_stalled(self) -> list[tuple[Any, Answer]]:
        now = self._checked = self._clock
        ended = []
        for curl, line in list(self._busy.items()):
            if (heard := len(line.head) + len(line.body)) != line.heard:
                line.heard, line.heard_at = heard, now
            elif now - line.heard_at > line.timeout:
                ended.append(self._end(curl, f"the server sent nothing for {line.timeout:g} s", "passing"))
        return ended

    def _kind(self, code: int) -> str:
        curl = self._pycurl
        if code == curl.E_FILESIZE_EXCEEDED:
            return "too long"
        if code in (curl.E_COULDNT_RESOLVE_HOST, curl.E_COULDNT_RESOLVE_PROXY, curl.E_COULDNT_CONNECT):
            return "unreachable"
        lasting = curl.E_UNSUPPORTED_PROTOCOL, curl.E_URL_MALFORMAT, curl.E_SSL_CACERT, curl.E_SSL_CACERT_BADFILE
        return "lasting" if code in lasting else "passing"


_all: list[Connections] = []
_lock = threading.Lock()


@contextlib.contextmanager
def borrowed() -> Iterator[Connections]:
    """Connections that nobody else is using. They stay open for the next borrower.

    Each new set gets at most half of the sockets that are left, of half of what the process may have open.
    """
    with _lock:
        connections = next((each for each in _all if not each.is_lent), None)
        if connections is None:
            left = system.most_open_files() // 2 - sum(each.width for each in _all)
            _all.append(connections := Connections(max(2, min(MOST_IN_FLIGHT, left // 2))))
        connections.is_lent = True
    try:
        yield connections
    finally:
        if not connections.is_inherited:
            connections.cancel()
            connections.is_lent = False


def _start_afresh() -> None:
    global _lock
    _lock = threading.Lock()
    while _all:
        _all.pop().disown()


system.after_fork(_start_afresh)
