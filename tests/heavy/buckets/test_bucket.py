"""A bucket on a real S3 server: listing, writing, credentials, faults and forks."""

import itertools
import multiprocessing
import os
import pickle
import random
import socket
import sys
import time
import traceback
import uuid

import pytest
from support.seaweed import KEY, READER_KEY, SECRET
from support.server import Response, refusal
from support.web import read_range

from memmapdict.remote import bucket as bucket_module
from memmapdict.remote import obstore_calls
from memmapdict.remote.errors import ChangedError
from memmapdict.remote.service import Range
from memmapdict.remote.transfers import get_ranges
from memmapdict.remote.urls import locate

DATA = random.Random(0).randbytes(100_000)
#: Enough for two parts.
PIECES = [DATA] * 90
forks = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture(autouse=True)
def no_credentials(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture
def place(s3, proxy):
    return locate(s3.new_url(), proxy.options)


def in_a_fork(work):
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=lambda: theirs.send(work()))
    child.start()
    theirs.close()
    try:
        assert ours.poll(60), "the child hangs"
        return ours.recv()
    finally:
        child.kill()
        child.join()


def raises_without_secrets(kind, words, work):
    with pytest.raises(kind, match=words) as caught:
        work()
    assert caught.value.__context__ is None
    shown = "".join(traceback.format_exception_only(caught.value))
    assert not [secret for secret in (SECRET, KEY, "X-Amz", "wrong-secret") if secret in shown]


def test_files_are_written_listed_read_and_deleted(place):
    bucket, top = place
    keys = [f"{top}/{name}" for name in ("a+b %41@#~é.npy", "empty", "in/side")]
    files = [bucket.put(key, data, metadata={"digest": "7"}) for key, data in zip(keys, [DATA, b"", b"x"], strict=True)]
    assert bucket.files(top) == files
    assert bucket.children(top) == ([f"{top}/in"], files[:2])
    assert bucket.find([*keys, f"{top}/gone", f"{top}/in", ""]) == [*files, None, None, None]
    assert [bucket.head(key) for key in keys] == [(file, {"digest": "7"}) for file in files]
    assert bucket.read(keys[0], 9) == (files[0], DATA[:9])
    assert bucket.read(keys[1], 9) == (files[1], b"")
    assert read_range(pickle.loads(pickle.dumps(files[0])), 5, 99) == DATA[5:99]
    bucket.copy(keys[0], f"{top}/twin")
    assert bucket.head(f"{top}/twin")[1] == {"digest": "7"}
    bucket.delete([*keys, f"{top}/twin", f"{top}/gone"])
    assert bucket.files(top) == []
    assert bucket.head(keys[0]) is None


def test_a_put_with_a_condition(place, proxy):
    bucket, key = place
    first = bucket.put(key, b"1", replaces="nothing")
    proxy.script("lost", when=lambda request: request.method == "PUT")
    second = bucket.put(key, b"2", replaces=first)
    for replaces in ("nothing", first):
        with pytest.raises(ChangedError, match="another writer"):
            bucket.put(key, b"2", replaces=replaces)
    assert bucket.head(key) == (second, {})
    with pytest.raises(ChangedError, match=r"leaf 'x'.*has changed.*refresh"):
        read_range(first._replace(about="leaf 'x'"), 0, 1)
    bucket.delete([key])
    with pytest.raises(ChangedError, match="since it was opened"):
        read_range(second, 0, 1)
    with pytest.raises(ChangedError, match="another writer"):
        bucket.put(key, b"3", replaces=second)


@forks
@pytest.mark.parametrize("run", [lambda work: work(), in_a_fork], ids=["here", "forked"])
def test_an_upload_in_parts_is_all_or_nothing(place, proxy, run):
    bucket, key = place
    size = len(DATA) * len(PIECES)
    old = bucket.put(key, b"old")

    def broken():
        yield from PIECES
        raise LookupError("ours")

    def work():
        with pytest.raises(LookupError, match="ours"):
            bucket.put(key, broken(), size=size)
        with pytest.raises(ValueError, match="was to have"):
            bucket.put(key, iter(PIECES), size=size + 1)
        assert bucket.find([key]) == [old]
        return bucket.put(key, iter(PIECES), size=size, metadata={"digest": "7"})[1:]

    proxy.script(503, "reset", when=lambda request: "partNumber" in request.query)
    written = run(work)
    file, metadata = bucket.head(key)
    assert (file[1:], metadata) == (written, {"digest": "7"})
    assert read_range(file, 0, size) == b"".join(PIECES)
    assert sum(request.method == "DELETE" for request in proxy.requests) == 2, "the parts are left behind"


@pytest.mark.parametrize("fault", [503, 429, "reset", "cut", "stall", "stall_body", "expired"])
def test_every_call_gets_over_a_fault_and_gives_up_in_the_end(s3, proxy, fault):
    options = {**proxy.options, "timeout": 0.3} if "stall" in str(fault) else proxy.options
    bucket, top = locate(s3.new_url(), options)
    key = f"{top}/x"
    for call, expected in [
        (lambda: bucket.put(key, b"123").size, 3),
        (lambda: bucket.read(key, 9)[1], b"123"),
        (lambda: len(bucket.files(top)), 1),
        (lambda: bucket.delete([key]), None),
    ]:
        proxy.script(fault)
        assert call() == expected
        assert proxy.totals().faults == 1
    bucket, _ = locate(s3.new_url(), {**options, "retries": 1})
    proxy.rule = lambda request: fault
    kind, words = (PermissionError, "expired") if fault == "expired" else (ConnectionError, "gave up after 2 tries")
    raises_without_secrets(kind, words, lambda: bucket.files(top))


def test_an_endpoint_that_never_answered_is_given_up_early(s3):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        bucket, top = locate(s3.new_url(), {**s3.options, "endpoint": f"http://127.0.0.1:{closed.getsockname()[1]}"})
        raises_without_secrets(ConnectionError, "after 4 tries: the connection was refused", lambda: bucket.files(top))


def test_a_storm_of_faults(s3, proxy):
    bucket, key = locate(s3.new_url(), {**proxy.options, "timeout": 1})
    file = bucket.put(key, DATA)
    proxy.storm(0.2, in_a_row=3)
    ranges = [Range(file, 100 * number, 101 * number + 2) for number in range(600)]
    found = sorted(itertools.chain.from_iterable(get_ranges(ranges)))
    assert [data for _, data in found] == [DATA[start:stop] for _, start, stop in ranges]
    totals = proxy.totals()
    assert totals.faults > 50


def test_a_file_is_signed_for_once_and_again_when_that_expires(place, proxy, monkeypatch):
    bucket, key = place
    file = bucket.put(key, DATA)
    with monkeypatch.context() as patch:
        patch.setattr(bucket_module, "SIGNED_SECONDS", 1)
        bucket.links[key, file.version] = bucket.new_link(key)
    time.sleep(2.1)
    proxy.totals()
    assert sum(map(len, get_ranges([Range(file, 0, 5)] * 8))) == 8
    assert sorted(request.status for request in proxy.requests) == [206] * 8 + [403] * 8
    assert len({request.query for request in proxy.requests}) == 2


@pytest.mark.parametrize("wrong", [{"secret_access_key": "wrong-secret"}, {"access_key_id": "nobody"}])
def test_wrong_credentials(s3, proxy, wrong):
    bucket, key = locate(s3.new_url(), {**proxy.options, **wrong})
    for call in (bucket.files, bucket.children, bucket.head, lambda key: bucket.put(key, b"")):
        raises_without_secrets(PermissionError, f"s3://stores/{key}: access is denied", lambda: call(key))  # noqa: B023
        assert proxy.totals().requests <= 2
    assert SECRET not in repr(bucket) + bucket.origin


def test_a_reader_cannot_write(s3, place):
    file = place[0].put(place[1], b"x")
    bucket, _ = locate(file.url, {**s3.options, "access_key_id": READER_KEY})
    assert bucket.read(file.key, 1)[1] == b"x"
    raises_without_secrets(PermissionError, "denied", lambda: bucket.put(file.key, b""))
    raises_without_secrets(PermissionError, "denied", lambda: bucket.delete([file.key]))


def test_a_missing_bucket_a_wrong_region_and_a_wrong_option(proxy):
    bucket, key = locate(f"s3://{uuid.uuid4().hex}/x", proxy.options)
    for call in (bucket.head, bucket.files):
        raises_without_secrets(FileNotFoundError, "No such bucket", lambda: call(key))  # noqa: B023
    proxy.rule = lambda request: Response(301, {"x-amz-bucket-region": "eu-west-1"})
    raises_without_secrets(OSError, "in the region eu-west-1", lambda: bucket.head(key))
    raises_without_secrets(OSError, "in another region", lambda: bucket.files(key))
    proxy.rule = lambda request: refusal(400, "InvalidArgument", f"{request.headers} {request.target}")
    for call in (bucket.head, bucket.files):
        raises_without_secrets(OSError, r"400 \(InvalidArgument\)", lambda: call(key))  # noqa: B023
    bucket, key = locate("s3://stores/x", {**proxy.options, "secrte": SECRET})
    raises_without_secrets(ValueError, "'secrte' is no option", lambda: bucket.head(key))


def test_the_ways_to_give_keys(s3, place, monkeypatch, web):
    file = place[0].put(place[1], b"x")

    def works(options):
        bucket, key = locate(file.url, options)
        return bucket.read(key, 1)[1] == b"x" and bucket.files(f"{key}/none") == []

    assert works({"key": KEY, "secret": SECRET, "anon": False, "client_kwargs": {"endpoint_url": s3.endpoint}})
    assert works({"AWS_ACCESS_KEY_ID": KEY, "aws_secret_access_key": SECRET, "endpoint_url": f"{s3.endpoint}/"})
    keys = {"access_key_id": KEY, "secret_access_key": SECRET, "token": None, "expires_at": None}
    assert works({"endpoint": s3.endpoint, "credential_provider": lambda: keys})
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    assert works(None)
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", web.url)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "of-other-keys")
    assert works(s3.options)
    assert not web.requests


def test_a_public_bucket_and_the_metadata_service(s3, web, monkeypatch):
    owner, top = locate(s3.new_url(s3.public_bucket), s3.options)
    file = owner.put(f"{top}/a+b", b"x")
    options = {"endpoint": s3.endpoint, "metadata_endpoint": web.url, "retries": 0}
    bucket, _ = locate(file.url, {**options, "anon": True})
    assert read_range(bucket.files(top)[0], 0, 1) == b"x"
    bucket, _ = locate(file.url, options)
    raises_without_secrets(PermissionError, "no credentials.*'anon'", lambda: bucket.read(file.key, 1))
    assert not web.requests
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    for call in (bucket.head, bucket.files):
        raises_without_secrets(PermissionError, "no credentials could be had", lambda: call(top))  # noqa: B023
    assert web.requests


def test_a_profile_gives_the_endpoint_and_needs_boto3(s3, tmp_path, monkeypatch):
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/config").write_text(f"[profile lab]\nendpoint_url = {s3.endpoint}\n")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.setitem(sys.modules, "boto3", None)
    bucket, key = locate(s3.new_url())
    assert bucket.origin == f"{s3.endpoint}/{s3.bucket}"
    with pytest.raises(ImportError, match="profile 'lab' needs boto3"):
        bucket.head(key)


@forks
def test_forks_and_their_forks_use_the_bucket(s3):
    bucket, top = locate(s3.new_url(), s3.options)

    def work(name):
        bucket.put(f"{top}/{name}", name.encode())
        fresh, _ = locate(bucket.url_of(top), s3.options)
        return [read_range(file, 0, file.size) for file in fresh.files(top)]

    assert work("a") == [b"a"]
    found = in_a_fork(lambda: [work("b"), in_a_fork(lambda: work("c")), work("d")][-1])
    assert found == [b"a", b"b", b"c", b"d"]
    assert len(work("e")) == 5


@forks
def test_a_fork_while_another_thread_makes_the_first_client(s3, monkeypatch):
    bucket, top = locate(s3.new_url(), s3.options)
    monkeypatch.delitem(sys.modules, "obstore", raising=False)
    with obstore_calls.making_store:
        assert in_a_fork(lambda: bucket.files(top)) == []
