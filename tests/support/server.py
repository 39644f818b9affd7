"""An HTTP/1.1 server that logs, delays and breaks requests. `WebServer` and `Proxy` differ in how they answer."""

import asyncio
import collections
import contextlib
import dataclasses
import random
import socket
import struct
import threading
from typing import NamedTuple
from urllib.parse import unquote

#: What a client should get over by trying again. `Server` says what each does.
PASSING = (500, 503, 429, "reset", "cut", "stall", "stall_body", "expired")
CODES = {403: "AccessDenied", 404: "NoSuchKey", 412: "PreconditionFailed", 429: "SlowDown", 503: "SlowDown"}
BUFFER = 1 << 20


@dataclasses.dataclass
class Request:
    method: str
    #: The path and the query, as they were sent.
    target: str
    #: By names in lower case.
    headers: dict
    #: The client's port, which tells connections apart.
    port: int
    fault: object = None
    status: int | None = None
    #: The bytes of the request's body, and those of the answer's body that went out.
    received: int = 0
    sent: int = 0

    @property
    def path(self):
        return unquote(self.target.partition("?")[0])

    @property
    def query(self):
        return self.target.partition("?")[2]

    @property
    def range(self):
        """The start and the stop that were asked for, or None."""
        first, _, last = self.headers.get("range", "").removeprefix("bytes=").partition("-")
        return (int(first), int(last) + 1) if first.isdigit() and last.isdigit() else None


@dataclasses.dataclass
class Response:
    status: int
    #: By names in lower case. The length is added unless it is here.
    headers: dict = dataclasses.field(default_factory=dict)
    #: Bytes, or an asynchronous generator of them.
    body: object = b""


class Totals(NamedTuple):
    requests: int
    #: The bytes of bodies, to clients and from them.
    sent: int
    received: int
    faults: int
    connections: int
    most_in_flight: int


def refusal(status, code=None, message=""):
    """An error as S3 words it."""
    text = f"<Error><Code>{code or CODES.get(status, 'InternalError')}</Code><Message>{message}</Message></Error>"
    return Response(status, {"content-type": "application/xml"}, text.encode())


async def read_head(reader):
    """The words of the first line, and the headers."""
    first, *lines = (await reader.readuntil(b"\r\n\r\n"))[:-4].decode("latin-1").split("\r\n")
    pairs = (line.partition(":") for line in lines)
    return first.split(" "), {name.lower(): value.strip() for name, _, value in pairs}


async def read_body(reader, headers):
    if headers.pop("transfer-encoding", None) is None:
        return await reader.readexactly(int(headers.get("content-length", 0)))
    chunks = []
    while not chunks or chunks[-1]:
        chunks.append((await reader.readexactly(int(await reader.readline(), 16) + 2))[:-2])
    headers["content-length"] = sum(map(len, chunks))
    return b"".join(chunks)


def head_of(first, headers):
    return "\r\n".join([first, *(f"{name}: {value}" for name, value in headers.items()), "", ""]).encode("latin-1")


async def at_once(body):
    yield body


class Server:
    """A context manager that serves from a thread.

    `rule(request)` gives the fault that a request meets; `script` and `storm` set it. A fault is one of:

    - None, for the right answer;
    - a status, or a `Response`, which is sent instead;
    - "expired": S3's refusal of an old signature;
    - "reset": the connection is reset. With "lost" it is too, but after the request has had its effect;
    - "cut": the connection is closed after half of the body;
    - "stall": nothing is sent until the client leaves. With "stall_body", half of the body is;
    - "whole": the range is ignored.
    """

    def __init__(self, *, delay=0.0, host="127.0.0.1", port=0, tls=None):
        #: Seconds that are added to each request.
        self.delay = delay
        self.rule = None
        self.requests = []
        self._in_flight = self._most_in_flight = 0
        self._tls = tls
        self._socket = socket.create_server((host, port))
        self.url = f"{'https' if tls else 'http'}://{host}:{self._socket.getsockname()[1]}"

    async def answer(self, request, body):
        raise NotImplementedError

    def script(self, *faults, when=None):
        """Gives these faults, in turn, to the next requests for which `when` holds."""
        left = collections.deque(faults)
        self.rule = lambda request: left.popleft() if left and (when is None or when(request)) else None

    def storm(self, rate, faults=PASSING, *, seed=0, when=None, in_a_row=None):
        """Gives a share of the requests one of these faults. The same request meets at most `in_a_row` on end."""
        draws, streaks = random.Random(seed), collections.Counter()

        def rule(request):
            same = request.method, request.path, request.range
            if (when is None or when(request)) and draws.random() < rate and streaks[same] != in_a_row:
                streaks[same] += 1
                return draws.choice(faults)
            del streaks[same]

        self.rule = rule

    def calm(self):
        self.rule = None

    def totals(self):
        """What has happened since the last call, or the start. It empties the log."""
        requests, self.requests = self.requests, []
        most, self._most_in_flight = self._most_in_flight, 0
        return Totals(
            len(requests),
            sum(request.sent for request in requests),
            sum(request.received for request in requests),
            sum(request.fault is not None for request in requests),
            len({request.port for request in requests}),
            most,
        )

    def __enter__(self):
        self._loop, self._stop = asyncio.new_event_loop(), asyncio.Event()
        self._writers, self._errors = set(), []
        self._socket.listen(4096)
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=[self._serve()], daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()
        self._loop.close()
        if self._errors:
            raise self._errors[0]

    async def _serve(self):
        server = await asyncio.start_server(self._talk, sock=self._socket, backlog=4096, limit=BUFFER, ssl=self._tls)
        await self._stop.wait()
        self._loop.remove_reader(self._socket)
        for _ in range(5):  # The steps that it takes a connection that was just accepted to reach `_talk`.
            await asyncio.sleep(0)
        server.close()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for writer in self._writers:
            writer.transport.abort()
        await asyncio.sleep(0)

    async def _talk(self, reader, writer):
        self._writers.add(writer)
        connection = writer.get_extra_info("socket")
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            port = connection.getpeername()[1]
            while await self._exchange(reader, writer, port):
                pass
            writer.transport.set_write_buffer_limits(0)
            await writer.drain()
        except (OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            pass
        except Exception as error:
            self._errors.append(error)
        finally:
            writer.transport.abort()
            self._writers.remove(writer)

    async def _exchange(self, reader, writer, port):
        """Serves one request, and says whether the connection lives on."""
        (method, target, _), headers = await read_head(reader)
        if headers.pop("expect", None):
            writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = await read_body(reader, headers)
        request = Request(method, target, headers, port, received=len(body))
        self.requests.append(request)
        fault = request.fault = self.rule and self.rule(request)
        self._in_flight += 1
        self._most_in_flight = max(self._most_in_flight, self._in_flight)
        try:
            if self.delay:
                await asyncio.sleep(self.delay)
            if fault not in ("reset", "stall"):
                await self._send(request, await self._response(request, body), writer)
            if fault in ("stall", "stall_body"):
                await reader.read(1)
        finally:
            self._in_flight -= 1
        if fault in ("reset", "lost"):
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            return False
        return fault not in ("cut", "stall", "stall_body") and headers.get("connection") != "close"

    async def _response(self, request, body):
        match request.fault:
            case Response():
                return request.fault
            case int():
                return refusal(request.fault)
            case "expired":
                return refusal(403, "AccessDenied", "Request has expired")
            case "whole":
                headers = {name: value for name, value in request.headers.items() if name != "range"}
                return await self.answer(dataclasses.replace(request, headers=headers), body)
            case None | "lost" | "cut" | "stall_body":
                return await self.answer(request, body)
        raise ValueError(f"{request.fault!r} is no fault")

    async def _send(self, request, response, writer):
        headers, body = response.headers, response.body
        if isinstance(body, bytes):
            headers, body = {"content-length": len(body), **headers}, at_once(body)
        left = 0 if request.method == "HEAD" else int(headers["content-length"])
        head = head_of(f"HTTP/1.1 {response.status} -", headers)
        if request.fault in ("cut", "stall_body", "lost"):
            if request.fault == "lost" or not left:
                head, left = b"", 0
            left //= 2
        request.status = response.status
        async with contextlib.aclosing(body):
            async for piece in body:
                piece = piece[: left - request.sent]
                request.sent += len(piece)
                writer.write(head + piece)
                head = b""
                await writer.drain()
