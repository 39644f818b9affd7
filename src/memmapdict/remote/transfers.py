"""Ranges of remote files, many at once: what an answer must be, and what is tried again."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import re
import string
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast
from urllib.parse import quote, urljoin

from memmapdict.remote import errors
from memmapdict.remote.connections import Answer, borrowed
from memmapdict.remote.links import Link, LinkedService, site_of
from memmapdict.remote.service import Range, RemoteFile

#: No range is begun while so many bytes are on their way.
MOST_BYTES = 128 << 20
_MOST_REDIRECTS = 10
_LONGEST_PAUSE = 60.0


class Look(NamedTuple):
    """A file as it is now."""

    file: RemoteFile
    #: Its first bytes.
    data: bytes
    headers: dict[str, str]


def get_ranges(ranges: Iterable[Range]) -> Generator[list[tuple[int, bytes]], None, None]:
    """Yields bunches of (position in `ranges`, its bytes) as they come, and an empty one when none has for 0.05 s.

    It takes ranges as it has room for them. Closing it drops the requests that are under way.
    """
    scouts: dict[tuple[int, str, str], _Job] = {}
    return _run(_RangeJob(position, *each, scouts) for position, each in enumerate(ranges))


def read_ranges(ranges: Sequence[Range]) -> list[bytes]:
    """The bytes of each, all asked for at once. A range may be empty."""
    found, wanted = [b""] * len(ranges), [at for at, each in enumerate(ranges) if each.start < each.stop]
    for position, data in itertools.chain.from_iterable(get_ranges(ranges[at] for at in wanted)):
        found[wanted[position]] = data
    return found


def look_at(service: LinkedService, keys: Sequence[str], most: int = 0) -> list[Look | None]:
    """None for a file that is not there. It asks by GET, since a URL is signed for one method."""
    found = _results(_run(_LookJob(position, service, key, most) for position, key in enumerate(keys)))
    return [found[position] for position in range(len(keys))]


def read_start(service: LinkedService, key: str, most: int) -> tuple[RemoteFile, bytes]:
    [look] = look_at(service, [key], most)
    if look is None:
        raise errors.missing(service.url_of(key))
    return look.file, look.data


def as_version(etag: str) -> str:
    """Some listings leave out the quotes that the header has."""
    return etag if etag.endswith('"') else f'"{etag}"'


def _version_in(headers: dict[str, str]) -> str:
    etag = headers.get("etag")
    return as_version(etag) if etag else headers.get("last-modified", "")


def _results(bunches: Iterable[list[tuple[int, Any]]]) -> dict[int, Any]:
    return dict(itertools.chain.from_iterable(bunches))


def _run(jobs: Iterator[_Job]) -> Generator[list[tuple[int, Any]], None, None]:
    """A job that waits for its next try keeps its place, so a server that throttles gets fewer requests."""
    waiting: list[tuple[float, int, _Job]] = []
    count = size = 0
    with borrowed() as connections:

        def send(job: _Job) -> None:
            if link := job.link or job.find_link():
                service = job.service
                timeout = service.patience.timeout
                connections.start(job, link.url, link.headers, job.start, job.stop, timeout, service.ca_bundle)
            else:
                heapq.heappush(waiting, (time.monotonic() + 0.005, job.position, job))

        while True:
            now = time.monotonic()
            while waiting and waiting[0][0] <= now:
                send(heapq.heappop(waiting)[2])
            while count < connections.width and size < MOST_BYTES and (job := next(jobs, None)):
                count, size = count + 1, size + job.size
                send(job)
            if not count:
                return
            bunch = []
            for ended, answer in connections.wait(max(0, waiting[0][0] - time.monotonic()) if waiting else 1):
                pause = ended.take(answer)
                if pause is None:
                    count, size = count - 1, size - ended.size
                    bunch.append((ended.position, ended.result))
                else:
                    heapq.heappush(waiting, (time.monotonic() + pause, ended.position, ended))
            yield bunch


class _Job:
    """One range, through all its redirects and tries."""

    service: LinkedService
    key: str
    position: int
    start: int
    stop: int
    #: The bytes that it may bring.
    size: int
    result: object = None
    #: For the next request. Without one, `find_link` is asked.
    link: Link | None = None
    failures = hops = 0
    #: What a link that has expired may be answered with. Not every server says why, so a new one is tried once.
    stale: tuple[int, ...] = (400, 401, 403)
    was_refused = False

    @property
    def place(self) -> str:
        return self.service.url_of(self.key)

    def find_link(self) -> Link | None:
        """Sets `link`, unless the job must wait."""
        self.link = self.service.new_link(self.key)
        return self.link

    def drop_link(self) -> None:
        self.link, self.hops = None, 0

    def accept(self, answer: Answer) -> bool:
        """Sets `result`, if the answer has it."""
        raise NotImplementedError

    def reject(self, answer: Answer) -> None:
        """Raises for a refusal that is final, unless that is a result too."""
        raise self.refusal(answer)

    def refusal(self, answer: Answer) -> OSError:
        region = answer.headers.get("x-amz-bucket-region", "")
        return errors.refused(self.place, answer.status, answer.body.decode("latin-1"), self.service.advice, region)

    def take(self, answer: Answer) -> float | None:
        """The seconds until its next request, or None if it is done."""
        status = answer.status
        if status:
            self.service.has_answered = True
        if not answer.failure and self.accept(answer):
            return None
        if answer.kind == "lasting":
            advice = " Give the server's authority as 'ca_bundle' in storage_options." * ("cert" in answer.failure)
            raise ConnectionError(f"{self.place}: {answer.failure.rstrip('.')}.{advice}")
        if status == 200 and answer.kind in ("", "too long"):
            raise OSError(f"{self.place}: the server sent the whole file for a range of it. It must serve ranges.")
        if status == 206 and answer.kind in ("", "too long"):
            return self._again(answer, f"the server did not send bytes {self.start} to {self.stop}, as it was asked to")
        if answer.kind not in ("", "too long"):
            return self._again(answer, answer.failure)
        if status in (301, 302, 303, 307, 308) and "location" in answer.headers and self.service.redirects:
            self._follow(answer.headers["location"])
            return 0
        body = answer.body.decode("latin-1")
        if status in errors.PASSING or errors.code_in(body) == "RequestTimeout":
            return self._again(answer, errors.answered(status, body))
        if errors.has_expired(status, body) and self.failures < self.service.patience.retries:
            self.failures += 1
        elif status in self.stale and cast(Link, self.link).may_expire and not self.was_refused:
            self.was_refused = True
        else:
            self.reject(answer)
            return None
        self.drop_link()
        return 0

    def _again(self, answer: Answer, cause: str) -> float:
        self.failures += 1
        patience = self.service.patience
        if self.failures > (self.service.first_retries if answer.kind == "unreachable" else patience.retries):
            raise errors.gave_up(self.place, self.failures, cause)
        asked = answer.headers.get("retry-after", "")
        return patience.pause(self.failures) + (min(float(asked), _LONGEST_PAUSE) if asked.isdecimal() else 0)

    def _follow(self, location: str) -> None:
        """By hand: libcurl would send a header such as X-Api-Key on to any host."""
        link, url = cast(Link, self.link), ""
        with contextlib.suppress(ValueError):
            url = urljoin(link.url, quote(location, safe=string.punctuation, encoding="latin-1"))
        self.hops += 1
        if self.hops > _MOST_REDIRECTS:
            raise OSError(f"{self.place}: the server redirects more than {_MOST_REDIRECTS} times")
        if not url.startswith(("https://", f"{site_of(link.url)[0]}://")):
            raise OSError(f"{self.place}: the server redirects to an address that is not https")
        headers = link.headers if site_of(url) == site_of(link.url) else []
        self.link = Link(url, [each for each in headers if not each.startswith("If-Match:")], may_expire=True)


class _RangeJob(_Job):
    stale = (*_Job.stale, 404, 410)
    is_scout = False

    def __init__(
        self, position: int, file: RemoteFile, start: int, stop: int, scouts: dict[tuple[int, str, str], _Job]
    ) -> None:
        self.position, self.file, self.scouts = position, file, scouts
        self.service, self.key = cast(LinkedService, file.service), file.key
        self.start, self.stop, self.size = int(start), int(stop), int(stop - start)
        if not 0 <= start < stop <= file.size:
            raise ValueError(f"{self.place}: bytes {start} to {stop} are no range of its {file.size}")

    @property
    def place(self) -> str:
        return errors.place_of(self.file)

    def find_link(self) -> Link | None:
        """Where links redirect, one job for each file finds out where to, and the others wait for it.

        That one goes without If-Match, since the version is the ETag at the far end.
        """
        service, name = self.service, (self.key, self.file.version)
        self.link = service.links.get(name)
        if self.link is None:
            if not service.redirects:
                self.link = service.links[name] = service.new_link(self.key).only_for(self.file.version)
            elif self.scouts.setdefault((id(service), *name), self) is self:
                self.link, self.is_scout = service.new_link(self.key), True
        return self.link

    def drop_link(self) -> None:
        name = self.key, self.file.version
        if self.link and self.link.may_expire and self.service.links.get(name) is self.link:
            self.service.links.pop(name, None)
        super().drop_link()

    def accept(self, answer: Answer) -> bool:
        status, headers, body, _, _ = answer
        file, start, stop = self.file, self.start, self.stop
        if status != 206 and status != 200:
            return False
        if _version_in(headers) != file.version:
            raise errors.changed(file)
        if status == 206 and headers.get("content-range") != f"bytes {start}-{stop - 1}/{file.size}":
            if _size_in(headers) not in (None, file.size):
                raise errors.changed(file)
            return False
        if len(body) != stop - start or (status == 200 and len(body) != file.size):
            return False
        if self.is_scout:
            self.service.links[self.key, file.version] = cast(Link, self.link).only_for(file.version)
            del self.scouts[id(self.service), self.key, file.version]
        self.result = body
        return True

    def reject(self, answer: Answer) -> None:
        if answer.status in (412, 416):
            raise errors.changed(self.file)
        error = self.refusal(answer)
        raise errors.changed(self.file, "has been removed") if isinstance(error, FileNotFoundError) else error


class _LookJob(_Job):
    def __init__(self, position: int, service: LinkedService, key: str, most: int) -> None:
        self.position, self.service, self.key, self.most = position, service, key, most
        self.start = 0
        self.stop = self.size = max(most, 1)

    def take(self, answer: Answer) -> float | None:
        """An empty file has no first byte, so it is asked for again with no range. It may have grown by then."""
        is_page = answer.status == 200 and answer.headers.get("content-type", "").startswith("text/html")
        if is_page and (answer.kind == "too long" or not _version_in(answer.headers)):
            raise errors.web_page(self.place)
        if answer.status == 416 and self.stop:
            self.stop = 0
        elif answer.kind == "too long" and not self.stop:
            self.stop = self.size
            return self._again(answer, "the server refuses ranges of it")
        else:
            return super().take(answer)
        return 0

    def accept(self, answer: Answer) -> bool:
        status, headers, body, _, _ = answer
        if status == 200:
            size = len(body)
        elif status == 206 and (size := _size_in(headers) or 0):
            stop = min(self.stop, size)
            if headers["content-range"] != f"bytes 0-{stop - 1}/{size}" or len(body) != stop:
                return False
        else:
            return False
        if size and headers.get("content-encoding", "identity") not in ("identity", "aws-chunked", ""):
            raise OSError(f"{self.place}: the server sends it compressed, so its ranges are not those of the file")
        version = _version_in(headers)
        if size and not version:
            raise OSError(f"{self.place}: the server gives no ETag or Last-Modified, so a change could not be noticed")
        self.service.links[self.key, version] = cast(Link, self.link).only_for(version)
        self.result = Look(RemoteFile(self.service, self.key, size, version), body[: self.most], headers)
        return True

    def reject(self, answer: Answer) -> None:
        error = self.refusal(answer)
        if not errors.is_missing_file(error):
            raise error


def _size_in(headers: dict[str, str]) -> int | None:
    found = re.fullmatch(r"bytes [0-9]+-[0-9]+/([0-9]{1,19})", headers.get("content-range", ""))
    return int(found[1]) if found else None
