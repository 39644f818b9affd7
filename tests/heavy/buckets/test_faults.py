"""What a user sees when the way to a bucket fails: the right rows, or an error that says why."""

import collections
import logging
import threading

import numpy as np
import pytest
from support.buckets import LENGTH, batch_of, fails, numbers_in, open_through, save, secrets_in
from support.disk import plain
from support.seaweed import SECRET
from support.server import PASSING, refusal

import memmapdict as md

#: So that a stall ends soon.
HASTY = {"timeout": 0.2}
READS = {
    "a row": lambda store: store[LENGTH - 1].read(),
    "a batch": lambda store: store[np.random.default_rng(0).integers(LENGTH, size=40)],
    "a view": lambda store: store[100:900:7].exclude("noise").read(),
    "a leaf": lambda store: np.asarray(store["obs", "wide"][300:400]),
    "windows": lambda store: store.select("id", "noise").windows([-1, 0, 5], edge="repeat")[[0, 700]],
}


def test_reads_in_a_storm_equal_those_of_the_disk(numbered, proxy, tmp_path):
    local, url = numbered
    proxy.storm(0.3, in_a_row=2)
    store = open_through(proxy, url, tmp_path, **HASTY)
    for name, read in READS.items():
        assert plain(read(store)) == plain(read(local)), name
    assert proxy.totals().faults > 5


@pytest.mark.parametrize(("cache_size", "options"), [(None, {}), ("2MiB", {"block": 5})], ids=["roomy", "small"])
def test_an_epoch_in_a_storm_equals_that_of_the_disk(numbered, proxy, tmp_path, cache_size, options):
    local, url = numbered
    store = open_through(proxy, url, tmp_path, cache_size, **HASTY)
    proxy.script(*[each for fault in PASSING for each in (fault, None)])
    ours, theirs = (md.Loader(each, 50, shuffle=True, seed=0, **options) for each in (store, local))
    assert numbers_in(*ours) == numbers_in(*theirs)
    assert {request.fault for request in proxy.requests} == {None, *PASSING}


@pytest.mark.parametrize("fault", PASSING)
def test_a_fault_that_never_ends_is_an_error_and_leaves_the_store_usable(numbered, proxy, tmp_path, fault):
    url = numbered[1]
    store = open_through(proxy, url, tmp_path, retries=2, timeout=0.4 if "stall" in str(fault) else None)
    proxy.storm(1, [fault])
    kind, words = (PermissionError, "expired") if fault == "expired" else (ConnectionError, "gave up after 3 tries")
    with fails(kind, f"{url}/obs/wide.npy .leaf .*{words}", proxy):
        store.select(("obs", "wide"))[[600]]
    # After a reset, libcurl itself goes on to the next connection that was open before.
    assert 3 <= proxy.totals().faults <= (18 if fault == "reset" else 4)
    proxy.calm()
    assert numbers_in(store[[600]]) == [600]


def test_a_loader_raises_what_its_fetch_met_and_resumes(numbered, proxy, tmp_path):
    url = numbered[1]
    store = open_through(proxy, url, tmp_path, "2MiB", retries=1)
    loader, numbers, threads = md.Loader(store, 20, seed=0), [], set(threading.enumerate())
    with fails(ConnectionError, f"{url}.*503", proxy):
        for batch in loader:
            numbers += numbers_in(batch)
            proxy.storm(1, [503])
    assert set(threading.enumerate()) <= threads
    proxy.calm()
    resumed = md.Loader(store, 20, seed=0)
    resumed.load_state_dict(loader.state_dict())
    assert numbers + numbers_in(*resumed) == list(range(LENGTH))


@pytest.mark.parametrize("call", [md.open, md.concat, md.stack, md.verify])
@pytest.mark.parametrize("wrong", ["access_key_id", "secret_access_key"])
def test_wrong_keys(numbered, proxy, call, wrong):
    url = numbered[1]
    with fails(PermissionError, f"{url}.*access is denied", proxy):
        call(url, storage_options=proxy.options | {wrong: f"{SECRET}2"})
    assert max(collections.Counter((each.method, each.path, each.range) for each in proxy.requests).values()) <= 4


def test_keys_that_are_withdrawn_under_a_reader(numbered, proxy, tmp_path):
    store = open_through(proxy, numbered[1], tmp_path)
    # As S3 does, it repeats what it was sent.
    proxy.rule = lambda request: refusal(403, "InvalidAccessKeyId", f"{request.target} {request.headers}")
    for call in (lambda: store[[600]], store.refresh):
        with fails(PermissionError, "access is denied.*InvalidAccessKeyId", proxy):
            call()


def test_what_is_missing_is_named(s3, proxy, tmp_path):
    url = s3.new_url()
    with fails(FileNotFoundError, url, proxy):
        open_through(proxy, url, tmp_path / "cache")
    with fails(FileNotFoundError, "No such bucket", proxy):
        open_through(proxy, "s3://no-such-bucket/store", tmp_path / "cache")
    s3.upload(save(tmp_path / "store", range(50)).path, url)
    store = open_through(proxy, url, tmp_path / "cache")
    s3.objects(url).delete("id.npy")
    with fails(md.FormatError, f"{url}.*leaf 'id'.*since it was opened", proxy):
        store[[7]]
    with fails(md.FormatError, f"{url}/id.npy", proxy):
        open_through(proxy, url, tmp_path / "cache")


def test_rows_that_change_under_a_reader_are_never_mixed_in(s3, proxy, tmp_path):
    local = md.save(tmp_path / "store", batch_of(range(LENGTH))["obs"], backend="numpy")
    url = s3.upload(local.path)
    store, old = open_through(proxy, url, tmp_path / "cache"), plain(local[[0]])
    assert plain(store[[0]]) == old
    local["wide"] += 5
    local.flush()
    s3.upload(local.path, url)
    for read in (lambda: store[[0, 900]], lambda: list(md.Loader(store, 100))):
        with fails(md.FormatError, rf"{url}.*leaf 'wide'.*has changed.*refresh\(\)", proxy):
            read()
    assert plain(store[[0]]) == old
    store.refresh()
    assert plain(store[[0, 900]]) == plain(local[[0, 900]])


def test_no_secret_is_shown_logged_or_cached(numbered, proxy, tmp_path, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    proxy.script(503, "expired", "cut")
    store = open_through(proxy, numbered[1], tmp_path)
    loader = md.Loader(store[:100], 50)
    assert numbers_in(*loader) == list(range(100))
    things = [store, store[3:9], store["text"], md.concat([store, store]), store.schema, store.path, loader]
    shown = [f"{thing} {thing!r}" for thing in (*things, loader.state_dict(), store._repr_html_())]
    cached = [f"{path} {path.read_text('latin-1')}" for path in tmp_path.rglob("*") if path.is_file()]
    assert numbered[1] in shown[0] and any(numbered[1] in text for text in cached)
    assert not secrets_in("\n".join([*shown, *cached, caplog.text, *capfd.readouterr()]), proxy)
