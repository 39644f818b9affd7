"""The cache gives the object's bytes whatever happens to it, keeps to its size, and fetches little."""

import itertools
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import tracer
from support.disk import finish, start
from support.tracer import at_line, die, killed

from memmapdict import system
from memmapdict.engine.cached import Wanted
from memmapdict.remote import download, page_runs
from memmapdict.remote.cache import Cache, cache_at
from memmapdict.remote.urls import locate

MIB = 1 << 20
DATA = np.random.default_rng(0).integers(1, 256, 20 * MIB + 77, np.uint8)  # no zero, so a hole always shows


def serve(web, name="data", data=DATA):
    (web.folder / name).write_bytes(data)
    service, key = locate(f"{web.url}/{name}", None)
    return service.find([key])[0]


def check_spans(cache, file, starts, sizes):
    starts, sizes = np.broadcast_arrays(np.array(starts, np.int64), np.array(sizes, np.int64))
    out = np.zeros(sizes.sum(), np.uint8)
    cache.copy([Wanted(cache.map(file), starts.copy(), sizes.copy(), out, sizes.cumsum() - sizes)])
    assert out.tobytes() == b"".join(DATA[start : start + size] for start, size in zip(starts, sizes, strict=True))


def on_disk(folder):
    return sum(path.lstat().st_blocks * 512 for path in [folder, *folder.rglob("*")])


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


def test_any_spans_are_right_and_the_cache_keeps_to_its_size(web, folder):
    cache, rng = cache_at(folder, MIB), np.random.default_rng(0)
    files = [serve(web), *(serve(web, f"part{size}", DATA[:size]) for size in (0, 1, 4096, 4097, 70_000))]
    for file, longest in itertools.product(files, [1, 5000, 150_000]):
        starts = rng.integers(0, file.size + 1, 12)
        check_spans(cache, file, starts, np.minimum(rng.integers(0, longest + 1, 12), file.size - starts))
        assert on_disk(folder) <= MIB
    assert cache.read(files[0], len(DATA) - 2 * MIB, 3 * MIB) == DATA[-2 * MIB :].tobytes()
    assert MIB // 2 < on_disk(folder) <= MIB
    assert list(cache.usage()) == [files[0].url]


def test_near_rows_share_a_request_and_are_fetched_once(web, folder):
    cache, file = cache_at(folder, "1GB"), serve(web)
    starts = [*range(0, 500_000, 50_000), 10 * MIB, 15 * MIB]
    web.totals()
    check_spans(cache, file, starts, 100)
    assert (totals := web.totals()).requests == 3
    assert totals.sent < MIB
    check_spans(Cache(str(folder), str(folder), None), file, starts, 100)
    assert web.totals().requests == 0


def test_pages_that_arrive_while_requests_are_planned_need_none():
    assert page_runs.runs(page_runs.widened([np.ones(99, np.uint8)], [np.array([7])], 64, 1), 64) == []


def test_only_long_runs_are_cut_and_then_at_whole_huge_pages():
    pages = [np.r_[500:530, 600:1600], np.array([3, 9])]
    assert page_runs.runs(pages, 5) == [(0, 500, 30), (0, 600, 424), (0, 1024, 512), (0, 1536, 64), (1, 3, 7)]
    assert page_runs.runs(pages, 4)[-2:] == [(1, 3, 1), (1, 9, 1)]


def test_requests_widen_only_if_all_can_be_kept(web, folder):
    file, rows = serve(web), np.random.default_rng(0).permutation(len(DATA) // 1000).reshape(1, -1)[0, :320]
    sent = {}
    for size in ("1GB", "10MB"):
        cache = cache_at(folder / size, size)
        mapped = cache.map(file)
        for batch in rows.reshape(-1, 8):
            check_spans(cache, file, batch * 1000, 1000)
        sent[size] = web.totals().sent
        del mapped
    assert sent["1GB"] > 3 * sent["10MB"]


def test_no_thread_finds_a_mapping_that_is_being_unmapped(web, folder):
    cache, file, found = cache_at(folder), serve(web, data=DATA[:9]), []
    array = cache.map(file)
    sys.setprofile(lambda frame, *_: frame.f_code.co_name == "__del__" and found.append(len(cache._files)))
    del array
    sys.setprofile(None)
    assert set(found) == {0}


def test_two_versions_of_an_object_never_mix(web, folder):
    cache = cache_at(folder)
    assert cache.read(serve(web, data=b"old"), 0, 9) == b"old"
    assert cache.read(serve(web, data=b"new"), 0, 9) == b"new"


@pytest.mark.parametrize("how", ["clear", "remove", "unlock", "copy", "restart"])
def test_what_cannot_be_trusted_is_fetched_again(web, folder, how, monkeypatch):
    cache, file = cache_at(folder), serve(web)
    mapped = cache.map(file)
    check_spans(cache, file, [0], 9000)
    (folder / "mine").write_text("not the cache's")
    if how == "clear":
        assert cache.clear() > 9000
        assert cache.usage() == {}
    elif how == "remove":
        shutil.rmtree(folder)
    elif how == "unlock":  # whoever holds the old lock must not share files with those who take the new one
        (folder / "memmapdict.lock").rename(folder / "old.lock")
        cache.map(serve(web, "other", b"x"))
    else:
        if how == "copy":
            subprocess.run(["cp", "-a", folder, folder := folder.with_name("copy")], check=True)
        else:
            monkeypatch.setattr(system, "boot_id", lambda: bytes(16))
        cache = Cache(str(folder), str(folder), None)
    web.totals()
    check_spans(cache, file, [0], 9000)
    assert web.totals().requests == 1
    assert len(list(folder.glob("pages-*"))) == 1
    assert (folder / "mine").exists() == (how != "remove")
    assert cache.is_outdated(mapped) == (how in ("clear", "remove", "unlock"))


def test_work_that_began_in_a_removed_cache_stays_out_of_the_next(web, folder):
    cache, file, ledgers = cache_at(folder), serve(web), []
    check_spans(cache, file, [0], 9000)

    def evict(ledger):
        if not ledgers:
            ledgers.append(ledger)
            shutil.rmtree(folder)
            assert finish(start(lambda: check_spans(cache, file, [0], 9000))) == 0
            with pytest.raises(OSError, match="removed while it was in use"):
                cache._folder._evict(ledger, 0)

    cache._folder._locked(evict)
    web.totals()
    check_spans(cache, file, [0], 9000)
    assert web.totals().requests == 0


def test_pages_that_another_has_claimed_are_waited_for_but_not_for_ever(web, folder, monkeypatch):
    cache, file, web.delay = cache_at(folder), serve(web), 0.05
    web.totals()
    children = [start(lambda: check_spans(cache, file, [0], 9000)) for _ in range(3)]
    assert list(map(finish, children)) == [0, 0, 0]
    assert web.totals().requests == 1
    monkeypatch.setattr(download, "PATIENCE_SECONDS", 0.02)
    with cache._folder.claims() as stopped:
        assert stopped.take(0, 0)  # all places
        check_spans(cache, file, [MIB], 9000)


def test_a_kill_at_any_line_leaves_a_cache_that_is_right_and_within_its_size(web, folder, monkeypatch):
    keep_nothing = ("kernels", "remote/page_runs", "remote/file_spans", "remote/transfers", "remote/connections")
    monkeypatch.setattr(tracer, "PURE", tuple(tracer.PACKAGE + name for name in keep_nothing))
    cache, file, rng = cache_at(folder, MIB), serve(web), np.random.default_rng(0)
    small = serve(web, "small", DATA[:9000])
    for line in itertools.count():
        cache.clear()
        check_spans(cache, small, [0], 9000)
        check_spans(cache, file, [0], 800_000)
        starts = 14 * MIB + rng.integers(0, 100) + np.array([0, 300_000])

        def work(line=line, starts=starts):
            at_line(line, die, lambda: check_spans(cache, file, starts, 60_000))

        was_killed = killed(start(work))
        assert on_disk(folder) <= MIB
        check_spans(cache, small, [0], 9000)
        check_spans(cache, file, [0, *starts], 60_000)
        cache.clear()
        assert on_disk(folder) <= 32 << 10
        if not was_killed:
            break
    assert line > 150


@pytest.mark.parametrize(
    ("given", "size"),
    [
        (MIB, MIB),
        (2e9, 2 * 10**9),
        ("20GB", 20 * 10**9),
        (" 1.5 gib\n", 3 << 29),
        ("5M", 5 * 10**6),
        ("2e9", 2 * 10**9),
    ],
)
def test_sizes_as_people_write_them(given, size):
    assert cache_at(size=given).limit == size


@pytest.mark.parametrize(
    "given", [20, -MIB, "20", "1,5GB", "GB", "", "20 gigs", float("nan"), float("inf"), True, [MIB]]
)
def test_other_sizes_are_refused(given):
    with pytest.raises((ValueError, TypeError), match="cache_size must be"):
        cache_at(size=given)


def test_the_default_place_is_each_machines_own_and_never_a_shared_disk(web, tmp_path, monkeypatch):
    sent = pickle.dumps(cache_at())
    monkeypatch.delenv("MEMMAPDICT_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    cache = pickle.loads(sent)
    assert cache.directory == f"{tmp_path}/home/memmapdict"
    assert cache.limit == pytest.approx(shutil.disk_usage(tmp_path).free / 2, rel=0.3)
    assert (cache.usage(), cache.clear(), os.path.exists(cache.directory)) == ({}, 0, False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "nfs"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(system.FileSystem, "is_local", lambda self: "/nfs" not in self.path)
    assert cache_at().directory == f"{tmp_path}/memmapdict-{os.geteuid()}"
    with pytest.raises(OSError, match=r"network file system.*cache=.*/nfs"):
        cache_at(tmp_path / "nfs").map(serve(web, data=b"x"))
