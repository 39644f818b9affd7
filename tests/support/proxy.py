"""A proxy that delays, breaks and counts the requests to another server. The benchmarks use it too."""

import asyncio
import contextlib
import os
import pickle
import resource
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

from .server import BUFFER, Response, Server, head_of, read_body, read_head


class Proxy(Server):
    """It passes the Host header on as it came, so signatures hold."""

    def __init__(self, upstream, **options):
        super().__init__(**options)
        self._upstream = urlsplit(upstream)
        self._idle = []

    async def answer(self, request, body):
        reader, writer = connection = await self._connection()
        headers = {name: value for name, value in request.headers.items() if name != "connection"}
        writer.write(head_of(f"{request.method} {request.target} HTTP/1.1", headers) + body)
        (_, status, *_), headers = await read_head(reader)
        if request.method == "HEAD":
            body = b""
        elif int(headers.get("content-length", 0)) <= BUFFER:
            body = await read_body(reader, headers)
        else:
            return Response(int(status), headers, self._stream(connection, int(headers["content-length"])))
        self._idle.append(connection)
        return Response(int(status), headers, body)

    async def _connection(self):
        while self._idle:
            reader, writer = self._idle.pop()
            if not (reader.at_eof() or writer.is_closing()):
                return reader, writer
            self._drop(writer)
        reader, writer = await asyncio.open_connection(self._upstream.hostname, self._upstream.port, limit=BUFFER)
        self._writers.add(writer)
        return reader, writer

    async def _stream(self, connection, left):
        reader, writer = connection
        try:
            while left:
                piece = await reader.read(min(left, BUFFER))
                if not piece:
                    raise ConnectionResetError
                left -= len(piece)
                yield piece
        finally:
            if left:
                self._drop(writer)
            else:
                self._idle.append(connection)

    def _drop(self, writer):
        writer.transport.abort()
        self._writers.remove(writer)


class ProxyProcess:
    """A `Proxy` in a process of its own, where it shares no interpreter lock and no fork copies its sockets.

    It has the same methods, whose arguments must pickle, and `url`, `delay` and `requests`.
    """

    def __init__(self, upstream, **options):
        root = Path(__file__).parents[__name__.count(".")]
        self._process = subprocess.Popen(
            ["setpriv", "--pdeathsig", "KILL", sys.executable, "-m", __name__],
            env={**os.environ, "PYTHONPATH": str(root)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.pid = self._process.pid
        self.url = self._ask(upstream, options)

    def _ask(self, *message):
        self._process.stdin.write(pickle.dumps(message))
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)

    def _method(name):
        return lambda self, *arguments, **keywords: self._ask(name, arguments, keywords)

    script, storm, calm, totals, _get, _set = map(
        _method, ["script", "storm", "calm", "totals", "__getattribute__", "__setattr__"]
    )
    requests = property(lambda self: self._get("requests"))
    delay = property(lambda self: self._get("delay"), lambda self, delay: self._set("delay", delay))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._process.kill()
        self._process.communicate()


def obey(orders, replies):
    """The other end of `ProxyProcess`."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    upstream, options = pickle.load(orders)
    with Proxy(upstream, **options) as proxy, contextlib.suppress(EOFError):
        reply = proxy.url
        while True:
            replies.write(pickle.dumps(reply))
            replies.flush()
            name, arguments, keywords = pickle.load(orders)
            reply = getattr(proxy, name)(*arguments, **keywords)


if __name__ == "__main__":
    obey(sys.stdin.buffer, sys.stdout.buffer)
