"""The servers do what the other tests count on. Python's own client is the judge."""

import http.client
import os
from contextlib import closing

import obstore
import pytest
from support.server import Response
from support.web import WebServer

DATA = os.urandom(3 << 20)


def get(server, path, timeout=30, **headers):
    with closing(http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=timeout)) as connection:
        connection.request("GET", path, headers={name.replace("_", "-"): value for name, value in headers.items()})
        with connection.getresponse() as response:
            return response.status, response.read()


@pytest.fixture(params=["web", "proxy", "proxy process"])
def served(request, s3, tmp_path):
    """A server, and the path of a file on it."""
    (tmp_path / "data").write_bytes(DATA)
    if request.param == "web":
        server, folder = WebServer(tmp_path), ""
    else:
        folder = s3.upload(tmp_path, s3.new_url(s3.public_bucket)).removeprefix("s3:/")
        server = s3.proxy(process=request.param == "proxy process")
    with server:
        yield server, f"{folder}/data"


def test_ranges_are_served_and_counted(served):
    server, path = served
    assert get(server, path) == (200, DATA)
    assert get(server, path, range="bytes=5-14") == (206, DATA[5:15])
    assert server.totals()[:2] == (2, len(DATA) + 10)
    assert get(server, path, if_match='"other"')[0] == 412
    assert get(server, path + "2")[0] == 404


def test_each_fault_does_what_it_says(served):
    server, path = served
    server.script(503, "expired", Response(302, body=b"moved"), "whole", "reset", "lost", "cut", "stall", "stall_body")
    assert [get(server, path)[0] for _ in range(3)] == [503, 403, 302]
    assert get(server, path, range="bytes=5-14") == (200, DATA)
    for error in (ConnectionResetError, ConnectionResetError, http.client.IncompleteRead, TimeoutError, TimeoutError):
        with pytest.raises(error):
            get(server, path, timeout=0.05 if error is TimeoutError else 30)
    assert get(server, path) == (200, DATA)


def test_signatures_hold_through_the_proxy(s3, proxy):
    url = s3.new_url()
    objects = obstore.store.from_url(url, client_options={"allow_http": True}, **proxy.options)
    objects.put("a+b@c", DATA)
    assert [entry["path"] for entry in objects.list().collect()] == ["a+b@c"]
    assert s3.objects(url).get("a+b@c").bytes() == DATA
    assert proxy.totals().received == len(DATA)
