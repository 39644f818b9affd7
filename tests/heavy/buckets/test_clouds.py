"""Google's and Azure's addresses and credentials, TLS, and a process under strain. The servers are stand-ins."""

import gc
import os
import signal
import ssl
import subprocess
import sys

import pytest
from support.server import Response
from support.web import WebServer, read_range

from memmapdict.remote.clouds import Google
from memmapdict.remote.errors import ChangedError
from memmapdict.remote.service import Range
from memmapdict.remote.transfers import get_ranges
from memmapdict.remote.urls import locate

ACCOUNT_KEY = "bWFkZS11cA=="


@pytest.fixture(autouse=True)
def no_credentials(monkeypatch, tmp_path, web):
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
        monkeypatch.setenv(name, web.url.removeprefix("http://"))
    monkeypatch.setenv("AZURE_MSI_ENDPOINT", web.url)
    (web.folder / "bucket/run").mkdir(parents=True)
    (web.folder / "bucket/run/a+b").write_bytes(b"0123456789")


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out certificate -subj /CN=test"
    extensions = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=critical,CA:FALSE"]
    subprocess.run([*command.split(), *extensions], cwd=folder, check=True, capture_output=True)
    return folder


def asked_with(web, url, options):
    """The query and the headers of a range's request."""
    bucket, key = locate(url, {"endpoint": web.url, "retries": 0, **options})
    assert read_range(bucket.read(key, 0)[0], 2, 5) == b"234"
    assert len(web.requests) == 2
    return f"{web.requests[-1].query} {web.requests[-1].headers}"


@pytest.mark.parametrize(
    ("scheme", "options", "sent"),
    [
        ("gs", {"token": "anon"}, "if-match"),
        ("gs", {"token": "made-up", "project": "p"}, "Bearer made-up"),
        ("gcs", {"credential_provider": lambda: {"token": "made-up", "expires_at": None}}, "Bearer made-up"),
        ("az", {"account_name": "a", "anon": "true"}, "x-ms-version"),
        ("az", {"account_name": "a", "account_key": ACCOUNT_KEY}, "&sig="),
        ("az", {"connection_string": f"AccountName=a;AccountKey={ACCOUNT_KEY}"}, "&sig="),
        ("az", {"azure_storage_account_name": "a", "sas_token": "?sv=1&sig=a%2Bb"}, "sv=1&sig=a%2Bb "),
        ("az", {"account_name": "a", "token": "made-up"}, "Bearer made-up"),
    ],
)
def test_credentials(web, scheme, options, sent):
    assert sent in asked_with(web, f"{scheme}://bucket/run/a+b", options)


@pytest.mark.parametrize(
    ("token", "option"), [({"client_email": "a"}, "service_account_key"), ("account.json", "application_credentials")]
)
def test_a_service_account_goes_to_obstore(token, option):
    """Nothing is signed here: obstore may ask Google's own host for that, whatever the endpoint is."""
    assert Google("bucket", {"token": token}).config.keys() == {option, "base_url"}


def test_a_condition_on_google_goes_by_generation(web):
    bucket, key = locate("gs://bucket/state", {"endpoint": web.url, "token": "made-up"})
    headers = {"etag": '"old"', "x-goog-generation": "7", "x-goog-meta-digest": "d"}
    web.rule = lambda request: Response(200, headers if request.method == "GET" else {"etag": '"new"'}, b"x")
    file, metadata = bucket.head(key)
    assert metadata == {"digest": "d"}
    assert bucket.put(key, b"y", replaces=file).version == '"new"'
    assert web.requests[-1].headers["x-goog-if-generation-match"] == "7"
    with pytest.raises(ChangedError, match="another writer"):
        bucket.put(key, b"y", replaces=file._replace(version='"older"'))


def test_azure_lists_etags_without_their_quotes(web):
    bucket, key = locate("az://bucket/run/a+b", {"endpoint": web.url, "account_name": "a", "account_key": ACCOUNT_KEY})
    [file] = bucket.find([key])
    blob = (
        f"<Name>{key}</Name><Properties><Last-Modified>Thu, 01 Jul 2021 10:44:59 GMT</Last-Modified>"
        f"<Etag>{file.version[1:-1]}</Etag><Content-Length>10</Content-Length><Content-Type>a/b</Content-Type>"
        "</Properties>"
    )
    web.script(
        Response(200, {}, f"<EnumerationResults><Blobs><Blob>{blob}</Blob></Blobs></EnumerationResults>".encode())
    )
    assert bucket.files("run") == [file]


def test_tls(web, certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate / "certificate", certificate / "key")
    trust = {"ca_bundle": certificate / "certificate"}
    with WebServer(web.folder, tls=context) as secure:
        keys = {"endpoint": secure.url, "key": "made-up", "secret": "made-up"}
        for url, options in [(f"{secure.url}/bucket/run/a+b", {}), ("s3://bucket/run/a+b", keys)]:
            service, key = locate(url, options | trust)
            assert service.read(key, 3)[1] == b"012"
            with pytest.raises(ConnectionError, match=r"certificate.*'ca_bundle'"):
                locate(url, options)[0].read(key, 3)
        secure.script(Response(200, {}, b"<ListBucketResult></ListBucketResult>"))
        assert service.files("run") == []
        with pytest.raises(ConnectionError, match="certificate is not trusted"):
            locate(url, keys | {"retries": 0})[0].files("run")
        secure.script(Response(302, {"location": f"{web.url}/bucket/run/a+b"}))
        with pytest.raises(OSError, match="not https"):
            locate(f"{secure.url}/x", trust)[0].read("x", 3)
    assert not web.requests


def test_an_interrupt_at_any_moment_comes_out_and_leaves_the_connections_usable(web):
    service, key = locate(f"{web.url}/bucket/run/a+b", {"retries": 0})
    [file] = service.find([key])
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    gc.disable()  # Python drops an interrupt that lands in a finalizer
    try:
        for step in range(1, 60):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, step * 0.0004)
                for _ in range(500):
                    list(get_ranges([Range(file, 0, 5)] * 30))
            assert read_range(file, 2, 5) == b"234"
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
        gc.enable()


def test_an_interrupt_just_after_a_request_has_left_libcurl_comes_out(web, monkeypatch):
    service, key = locate(f"{web.url}/bucket/run/a+b", {"retries": 0})
    [file] = service.find([key])

    def end(self, curl):
        self._multi.remove_handle(curl)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("memmapdict.remote.connections.Connections._end", end)
        read_range(file, 2, 5)
    assert read_range(file, 2, 5) == b"234"


@pytest.mark.parametrize(("limit", "taken"), [(64, 0), (2000, 1100)])
def test_few_descriptors_and_high_ones(web, limit, taken):
    code = f"""
import os, resource
from concurrent.futures import ThreadPoolExecutor
from memmapdict.remote.service import Range
from memmapdict.remote.transfers import get_ranges
from memmapdict.remote.urls import locate

resource.setrlimit(resource.RLIMIT_NOFILE, ({limit}, {limit}))
held = [os.dup(0) for _ in range({taken})]
service, key = locate("{web.url}/bucket/run/a+b", {{"retries": 0}})
ranges = [Range(service.find([key])[0], 0, 5)] * 100
print(sum(ThreadPoolExecutor(3).map(lambda _: sum(map(len, get_ranges(ranges))), range(3))))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert (done.stdout, done.stderr) == ("300\n", "")
