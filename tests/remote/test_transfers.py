"""Ranges from a web server: what is retried, what is an error, and that no secret is shown."""

import contextlib
import itertools
import os
import pickle
import random
import socket
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.server import PASSING, Response, refusal
from support.web import WebServer, read_range

from memmapdict.errors import FormatError
from memmapdict.remote import transfers
from memmapdict.remote.errors import ChangedError
from memmapdict.remote.options import Patience
from memmapdict.remote.service import Range
from memmapdict.remote.transfers import get_ranges
from memmapdict.remote.urls import locate
from memmapdict.system.paths import without_secrets

DATA = random.Random(0).randbytes(100_000)
SECRET = "MadeUpSecret"


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(Patience, "pause", staticmethod(lambda failures: 0.001))


def opened(url, **options):
    service, key = locate(url, options)
    return service.read(key, 0)[0]._replace(about="leaf 'obs'")


def served(web, **options):
    (web.folder / "a+b%.npy").write_bytes(DATA)
    file = opened(f"{web.url}/a%2Bb%25.npy", **options)
    web.totals()
    return file


def check_ranges(file, count=20):
    ranges = [Range(file, 97 * number, 99 * number + 10) for number in range(count)]
    found = sorted(itertools.chain.from_iterable(get_ranges(ranges)))
    assert found == [(number, DATA[start:stop]) for number, (_, start, stop) in enumerate(ranges)]


def all_that_shows(error):
    assert error.__context__ is None
    return "".join(traceback.format_exception_only(error)) + repr(error)


def test_ranges_carry_the_version_and_reuse_connections(web):
    file = served(web)
    check_ranges(file)
    check_ranges(file)
    assert len({request.port for request in web.requests}) <= 20  # no more than were needed at once
    assert [request.headers["if-match"] for request in web.requests] == [file.version] * 40


def test_ranges_are_taken_lazily_and_closing_drops_them(web, monkeypatch):
    monkeypatch.setattr(transfers, "MOST_BYTES", 50)
    file, taken = served(web), itertools.count()
    web.rule = lambda request: "stall"
    with contextlib.closing(get_ranges(Range(file, 0, 10) for _ in taken)) as bunches:
        while len(web.requests) < 5:
            assert next(bunches) == []
    assert next(taken) == 5
    web.calm()
    check_ranges(file)


def test_read_and_find(web):
    file = served(web)
    (web.folder / "empty").touch()
    assert file.service.read(file.key, 7) == (file._replace(about=""), DATA[:7])
    assert file.service.read(file.key, 1 << 20)[1] == DATA
    assert file.service.read("empty", 7)[1] == b""
    assert [each and each.size for each in file.service.find(["empty", "gone", file.key])] == [0, None, len(DATA)]
    with pytest.raises(FileNotFoundError, match=f"{web.url}/gone"):
        file.service.read("gone", 1)
    with pytest.raises(ValueError, match="no range"):
        read_range(file, 5, len(DATA) + 1)


@pytest.mark.parametrize("fault", PASSING)
def test_a_passing_fault_is_retried_within_a_limit(web, fault):
    file = served(web, retries=1, timeout=0.1 if "stall" in str(fault) else 60)
    if "stall" in str(fault):
        file.service.patience = Patience(50, 0.1)  # a busy machine may stall too
    web.script(fault)
    assert read_range(file, 5, 5000) == DATA[5:5000]
    file.service.patience = file.service.patience._replace(retries=1)
    web.rule = lambda request: fault
    kind, words = (
        (PermissionError, "have expired") if fault == "expired" else (ConnectionError, "gave up after 2 tries")
    )
    with pytest.raises(kind, match=f"leaf 'obs'.*{words}"):
        read_range(file, 5, 5000)


def test_retry_after_is_waited_for(web):
    file = served(web)
    web.script(Response(429, {"retry-after": "30"}))
    with contextlib.closing(get_ranges([Range(file, 0, 1)])) as bunches:
        while not web.requests:
            next(bunches)
        assert list(itertools.islice(bunches, 4)) == [[]] * 4
    assert len(web.requests) == 1


def test_an_address_that_never_answered_is_given_up_early():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionError, match="gave up after 4 tries"):
            opened(f"http://127.0.0.1:{closed.getsockname()[1]}/x")


@pytest.mark.parametrize(("said", "body"), [("1-10", DATA[1:11]), ("0-4", DATA[:5]), ("0-9", DATA[:5])], ids=range(3))
def test_other_bytes_than_were_asked_for_are_never_given(web, said, body):
    file = served(web, retries=0)
    web.script(Response(206, {"etag": file.version, "content-range": f"bytes {said}/{file.size}"}, body))
    with pytest.raises(ConnectionError, match="did not send bytes 0 to 10"):
        read_range(file, 0, 10)


def test_a_server_that_ignores_ranges(web):
    file = served(web)
    web.rule = lambda request: "whole"
    assert read_range(file, 0, file.size) == DATA
    for stop in (10, file.size - 1):
        with pytest.raises(OSError, match="must serve ranges"):
            read_range(file, 0, stop)


class Lax(WebServer):
    """It ignores If-Match, and gives the version in its own way."""

    async def answer(self, request, body):
        request.headers.pop("if-match", None)
        response = await super().answer(request, body)
        if tag := response.headers.pop("etag", None):
            response.headers |= self.version(tag)
        return response


VERSIONS = {
    "strong": lambda tag: {"etag": tag},
    "weak": lambda tag: {"etag": f"W/{tag}"},
    "date": lambda tag: {"last-modified": tag.strip('"')},
}


@pytest.mark.parametrize("kind", ["matched", *VERSIONS])
def test_a_file_that_changes_under_a_reader(tmp_path, kind):
    with (WebServer if kind == "matched" else Lax)(tmp_path) as web:
        web.version = VERSIONS.get(kind)
        file = served(web)
        check_ranges(file, 2)
        for data in (DATA[::-1], DATA + b"more", b"x"):
            (tmp_path / file.key).write_bytes(data)
            with pytest.raises(ChangedError, match=r"leaf 'obs'\): it has changed.*refresh\(\)"):
                read_range(file, 5, 10)
        (tmp_path / file.key).unlink()
        with pytest.raises(ChangedError, match=r"leaf 'obs'\): it has been removed.*refresh\(\)"):
            read_range(file, 5, 10)


@pytest.mark.parametrize(
    ("headers", "words"), [({}, "no ETag or Last-Modified"), ({"etag": "x", "content-encoding": "gzip"}, "compressed")]
)
def test_a_server_whose_ranges_cannot_be_trusted(tmp_path, headers, words):
    with Lax(tmp_path) as web:
        web.version = lambda tag: headers
        with pytest.raises(OSError, match=words):
            served(web)


@pytest.mark.parametrize(("headers", "size"), [({}, 10), ({"etag": '"x"'}, 100_000)])
def test_a_page_in_place_of_the_file(web, headers, size):
    web.script(Response(200, {"content-type": "text/html; charset=utf-8", **headers}, bytes(size)))
    with pytest.raises(FormatError, match=r"is a web page.*/resolve/"):
        opened(f"{web.url}/x")


class Hub(WebServer):
    """It redirects within itself, and then to a signed URL on another site, which has another ETag."""

    signature = 0

    async def answer(self, request, body):
        if request.headers.get("authorization") != f"Bearer {SECRET}":
            return refusal(401)
        if "if-match" in request.headers:
            return refusal(412)
        if request.target.startswith("/datasets/old/resolve/refs%2Fpr%2F1/"):
            return Response(307, {"location": request.target.replace("/old/", "/new/")})
        location = f"{self.cdn.url}/{self.blob}?Signature={SECRET}{self.signature}"
        return Response(302, {"location": location, "etag": '"hub"', "x-linked-etag": '"sha"'}, b"Found")


@pytest.fixture
def hub(web):
    with Hub(web.folder) as hub:
        hub.cdn, hub.blob = web, "blob"
        hub.file_url = f"{hub.url}/datasets/old/resolve/refs%2Fpr%2F1/obs.npy"
        (web.folder / "blob").write_bytes(DATA)
        web.rule = lambda request: None if request.query.endswith(str(hub.signature)) else 403
        yield hub


def test_the_hub_is_asked_once_for_each_signature(hub):
    file = opened(hub.file_url, token=SECRET, headers={"X-Api-Key": SECRET})
    assert file.url == hub.file_url
    for reader in (file, file, pickle.loads(pickle.dumps(file))):
        check_ranges(reader)
        assert hub.totals().requests == 2
        hub.signature += 1
    assert not any(SECRET in str(request.headers) for request in hub.cdn.requests)


def test_a_new_commit_on_the_hub_is_never_mixed_in(hub):
    file = opened(hub.file_url, token=SECRET)
    (hub.folder / "other").write_bytes(DATA[::-1])
    hub.blob = "other"
    assert file.service.read(file.key, 5)[1] == DATA[::-1][:5]
    check_ranges(file, 2)
    hub.signature += 1
    with pytest.raises(ChangedError, match="has changed"):
        read_range(file, 0, 5)


def test_the_token_in_the_environment_goes_to_the_hub_alone(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    monkeypatch.delenv("HF_ENDPOINT", raising=False)
    with pytest.raises(PermissionError, match=r"denied.*401.*'token'"):
        opened(hub.file_url)
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    assert opened(hub.file_url).size == len(DATA)


@pytest.mark.parametrize(("location", "words"), [("/again", "more than 10 times"), ("file:///x", "not https")])
def test_a_redirect_that_is_not_followed(web, location, words):
    web.rule = lambda request: Response(302, {"location": location})
    with pytest.raises(OSError, match=words):
        opened(f"{web.url}/x")


@pytest.mark.parametrize("fault", [400, 403, 404, 503, "reset"])
def test_no_secret_is_shown(web, fault):
    (web.folder / "a+b").write_bytes(DATA)
    file = opened(web.url.replace("//", f"//me:{SECRET}@") + f"/a+b?sig={SECRET}", retries=0)
    assert web.requests[0].target == f"/a+b?sig={SECRET}"
    assert web.requests[0].headers["authorization"] == "Basic bWU6TWFkZVVwU2VjcmV0"
    web.rule = lambda request: fault if fault == "reset" else refusal(fault, message=request.target)
    with pytest.raises((OSError, ChangedError)) as caught:
        read_range(file, 0, 5)
    assert SECRET not in all_that_shows(caught.value) + repr(file) + file.service.origin + repr(file.service.links)


def test_a_query_may_choose_the_file():
    assert len({locate(f"http://127.0.0.1/get?id={number}")[0].origin for number in (1, 2)}) == 2


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:pw@host:1/a@b/c?sig=x#y", "https://host:1/a@b/c"),
        ("https://me:p/w?@host/a", "https://host/a"),
        ("https://token@host", "https://host"),
        ("https://host?mail=a@b", "https://host"),
        ("s3://key:se/cret@bucket/a#b?sig=x", "s3://bucket/a#b"),
        ("a/b?c", "a/b?c"),
    ],
)
def test_without_secrets(url, shown):
    assert without_secrets(url) == shown


@pytest.mark.parametrize(
    ("url", "options", "words"),
    [
        (f"ftp://me:{SECRET}@127.0.0.1/x", {}, "must start with s3://"),
        ("hf://datasets/x", {}, "resolve/main"),
        (f"http://me:{SECRET}/@127.0.0.1/x", {}, "In a password, escape"),
        (f"s3://key:{SECRET}@bucket/x", {}, "no login"),
        ("s3:///x", {}, "name of a bucket"),
        ("s3://bucket/a//b", {}, "no part of a key"),
        ("s3://bucket/a", {"endpoint": f"http://me:{SECRET}@127.0.0.1"}, "no login"),
        ("s3://bucket/a", {"secret": SECRET}, "give both"),
        ("http://127.0.0.1/x", {"tokn": SECRET}, "'tokn' is no option"),
        ("http://127.0.0.1/x", {"token": f"{SECRET}\r\nHost: x"}, "one line"),
        ("http://127.0.0.1/x", {"headers": {f"Authorization: {SECRET}": ""}}, "one word"),
        ("http://127.0.0.1/x", {"retries": SECRET}, "'retries' must be"),
        ("http://127.0.0.1/x", {"timeout": 0}, "'timeout' must be"),
    ],
)
def test_a_wrong_url_or_option(url, options, words):
    with pytest.raises(ValueError, match=words) as caught:
        locate(url, options)
    assert SECRET not in all_that_shows(caught.value)


def test_threads_read_at_once(web):
    file, together = served(web), threading.Barrier(3)

    def ranges():
        together.wait()
        yield Range(file, 3, 9)

    with ThreadPoolExecutor(3) as pool:
        found = pool.map(lambda _: [each for bunch in get_ranges(ranges()) for each in bunch], range(3))
        assert list(found) == [[(0, DATA[3:9])]] * 3


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_connections_of_its_own(web):
    file = served(web)
    check_ranges(file, 1)
    if not (child := os.fork()):
        with contextlib.suppress(BaseException):
            check_ranges(file, 1)
            os._exit(0)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    check_ranges(file, 1)
    before, of_child, after = (request.port for request in web.requests)
    assert before == after != of_child


def test_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pycurl", None)
    monkeypatch.setattr("memmapdict.remote.connections._all", [])
    with pytest.raises(ImportError, match=r"memmapdict\[remote\]"):
        opened("http://127.0.0.1:1/x")
