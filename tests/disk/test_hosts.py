"""Hosts take turns at writing. Here they are told that a local folder is shared; tests/platforms/nfs has a real one."""

import contextlib
import errno
import json
import os
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.hosts import Cluster

import memmapdict as md
from memmapdict.disk import hosts
from memmapdict.system import mounts

REFUSED = "is being written by the host 'a'.*md.concat"
MAKE = "store = md.create(path, SCHEMA, **BACKEND); store.extend(rows(0, 10)); store.close()"
ALL_ROWS = "numbers_in(read(path)[np.arange(len(read(path)))])"
BUFFER = "md.ReplayBuffer(path, 16, prioritized=True, **BACKEND)"
STORE_WRITES = [
    "store.append({'x': 0, 'text': '', 'z': [0] * 8})",
    "store.extend(rows(0, 5))",
    "store[1:3] = rows(7, 9)",
    "store['x'] = 0",
    "store['text'][2] = 'other'",
    "store['z'][2] = np.zeros(8, int)",
    "store.attrs['note'] = 1",
    "store['new'] = np.arange(len(store))",
    "del store['x']",
    "store.rename_key_('x', 'y')",
    "store.map(lambda batch: {'new': batch['x']})",
    "store.flush()",
    "store.seal()",
    "store.unseal()",
    "pickle.loads(pickle.dumps(store)).extend(rows(0, 1))",
    "md.repair(path)",
    "md.repair(path, drop_unflushed=True)",
    "md.save(path, rows(0, 2), overwrite=True, **BACKEND)",
    "md.create(path, SCHEMA, overwrite=True, **BACKEND)",
    "md.build(path, [{'x': 1}], overwrite=True, **BACKEND)",
    "md.copy(path + '-other', path, overwrite=True)",
    "md.convert(path + '-other', path, overwrite=True)",
]


@pytest.fixture
def make_cluster(tmp_path):
    def make(locks):
        def become():
            mounts.is_shared, mounts.shares_locks = lambda path: True, lambda device: locks

        (shared := tmp_path / "shared").mkdir()
        return Cluster(dict.fromkeys("abc", shared), shared, tmp_path, locks, become)

    return make


@pytest.fixture
def cluster(request, make_cluster):
    with contextlib.closing(make_cluster(getattr(request, "param", True))) as made:
        yield made


with_and_without_locks = pytest.mark.parametrize("cluster", [True, False], ids=["locks", "lockless"], indirect=True)
#: For tests that open a store beside another host's appends. Without locks that warns, which has a test of its own.
beside_appends = pytest.mark.filterwarnings("ignore:.*and they are left out")
without_locks = pytest.mark.parametrize("cluster", [False], ids=["lockless"], indirect=True)


def check_refused(cluster, process, writes):
    before = cluster.contents()
    for code in writes:
        with pytest.raises(PermissionError, match=REFUSED):
            process(code)
            pytest.fail(f"{code} was not refused")
        assert cluster.contents() == before, code


def writing(cluster):
    """A process on `a` that has ten rows flushed, and two that are not."""
    a = cluster.on("a")
    a(f"{MAKE}; store = write(path); store.extend(rows(10, 12))")
    return a


@with_and_without_locks
def test_a_second_host_is_refused_before_it_writes(cluster):
    a, b = cluster.on("a"), cluster.on("b")
    a(f"{MAKE}; md.save(path + '-other', rows(0, 3), **BACKEND).close()")
    b("store = write(path)")
    a("store = write(path); store.extend(rows(10, 12)); store.flush()")
    b("store.refresh(); None")
    a("[system.sync(str(file)) for file in Path(path).iterdir()]")
    check_refused(cluster, b, STORE_WRITES)
    assert b("store['x'].tolist()") == list(range(12))
    with pytest.raises(ValueError, match="read-only"):
        b("store['x'][0] = 5")
    b("store.close()")
    a("store.extend(rows(12, 14)); store.close()")
    assert b(ALL_ROWS) == list(range(14))
    assert not (cluster.store / "@writer").exists()


@pytest.mark.parametrize(
    ("make", "add", "others"),
    [
        (BUFFER, "rb.extend(rows(0, 4))", ["rb.update_priority([0], 2)", "rb.update([0], {'x': 1})", "rb.clear()"]),
        ("md.ReplayBuffer(path, 16, samples_per_insert=9, **BACKEND)", "rb.extend(rows(0, 4))", ["rb.sample(1)"]),
        (
            "md.EpisodeBuffer(path, 16, **BACKEND)",
            "rb.add({'obs': 0, 'reward': 0, 'next_obs': 1, 'terminated': False, 'truncated': False})",
            [],
        ),
    ],
    ids=["prioritized", "limited", "episodes"],
)
def test_a_second_host_cannot_change_a_buffer(cluster, make, add, others):
    a, b = cluster.on("a"), cluster.on("b")
    a(f"rb = {make}; {add}; rb.close()")
    b(f"rb = {make}")
    a(f"rb = {make}; {add}; rb.flush(); system.sync(path + '/state')")
    check_refused(cluster, b, [add, *others])
    count = a("len(rb)")
    a("rb.close()")
    b(f"{add}; rb.close()")
    assert a(f"len({make})") == count * 3 // 2


def test_drawing_from_a_limited_buffer_keeps_the_turn(cluster):
    a, b = cluster.on("a"), cluster.on("b")
    b("md.ReplayBuffer(path, 16, samples_per_insert=9, **BACKEND).extend(rows(0, 4)); write(path).close()")
    a("rb = md.ReplayBuffer(path, **BACKEND); batch = rb.sample(2)")
    with pytest.raises(PermissionError, match=REFUSED):
        b("md.ReplayBuffer(path, **BACKEND).sample(2)")


@with_and_without_locks
def test_processes_of_one_host_share_its_turn_until_the_last_ends(cluster):
    first, second, b = writing(cluster), cluster.on("a"), cluster.on("b")
    second("store = write(path); store.extend(rows(12, 14))")
    first("store.extend(rows(14, 16)); store.close()")
    with pytest.raises(PermissionError, match=REFUSED):
        b("write(path).extend(rows(0, 1))")
    second.exit()
    b("write(path).extend(rows(16, 18))")
    assert b(ALL_ROWS) == list(range(18))


@with_and_without_locks
def test_a_forked_child_takes_a_share_of_its_own(cluster):
    a, b = writing(cluster), cluster.on("b")
    a("written, closed = multiprocessing.Event(), multiprocessing.Event()")
    a("def work(): store.extend(rows(12, 13)); written.set(); closed.wait(); store.extend(rows(13, 14))")
    a("child = multiprocessing.get_context('fork').Process(target=work); child.start(); written.wait(); store.close()")
    try:
        with pytest.raises(PermissionError, match=REFUSED):
            b("write(path).extend(rows(0, 1))")
    finally:
        a("closed.set(); child.join()")
    b("with write(path) as store: store.extend(rows(14, 15))")
    assert b(ALL_ROWS) == list(range(15))


@with_and_without_locks
def test_handles_that_stay_open_take_turns_and_see_every_row(cluster):
    hosts = [cluster.on(name) for name in "abc"]
    hosts[0](MAKE)
    for host in hosts:
        host("early = [write(path) for _ in range(2)]; [numbers_in(each[np.arange(10)]) for each in early]")
    for turn, host in enumerate(hosts * 2):
        host(f"with early.pop() as store: store.extend(rows({10 + turn}, {11 + turn})); store.attrs['{turn}'] = 1")
        assert [each(ALL_ROWS) for each in hosts] == [list(range(11 + turn))] * 3
    assert hosts[0]("md.verify(path), len(read(path).attrs)") == (None, 6)


def test_an_old_handle_does_not_write_back_what_another_host_overwrote(cluster):
    a, b = cluster.on("a"), cluster.on("b")
    a(f"{MAKE}; store = write(path); numbers_in(store[np.arange(10)])")
    b("with write(path) as store: store[1:2] = rows(71, 72)")
    a("store[2:3] = rows(72, 73); store.close()")
    assert b(ALL_ROWS) == [0, 71, 72, *range(3, 10)]


def test_an_array_that_outlives_its_handle_keeps_the_turn(cluster):
    a, b = cluster.on("a"), cluster.on("b")
    a(f"{MAKE}; x = write(path)['x']; x[0] = 7")
    with pytest.raises(PermissionError, match=REFUSED), pytest.warns(RuntimeWarning, match="part old and part new"):
        b("write(path).extend(rows(0, 1))")
    a("write(path).flush(); del x")
    b("with write(path) as store: store['x'][1] = 8")
    assert a("read(path)['x'][:3].tolist()") == [7, 8, 2]


def test_a_killed_writer_loses_its_turn_and_no_row(cluster):
    a, b = cluster.on("a"), cluster.on("b")
    b(f"{MAKE}; store = write(path)")
    a("store = write(path); [store.extend(rows(n, n + 1)) for n in range(10, 13)]")
    a.kill()
    with pytest.warns(RuntimeWarning, match="may be wrong"):
        b("store.extend(rows(13, 15)); store.close()")
    os.sync()  # whatever the killed process left in its host's cache
    assert cluster.on("c")(ALL_ROWS) == list(range(15))


@without_locks
@beside_appends
def test_without_locks_only_a_person_knows_that_another_host_has_ended(cluster):
    writing(cluster).kill()
    b = cluster.on("b")
    advice = f"If it has ended, delete {re.escape(b.path)}/@writer"
    with pytest.warns(RuntimeWarning, match=f"they are left out.*{advice}"):
        assert b("len(read(path))") == 10
    with pytest.raises(PermissionError, match=advice):
        b("write(path).extend(rows(12, 13))")
    b("os.unlink(path + '/@writer')")
    with pytest.warns(RuntimeWarning, match="may be wrong"):
        b("write(path).extend(rows(12, 13))")
    assert b(ALL_ROWS) == list(range(13))


@without_locks
@pytest.mark.parametrize("boot", [0, 1], ids=["killed", "restarted"])
def test_without_locks_a_host_goes_on_after_its_own_end(cluster, boot):
    writing(cluster).kill()
    with pytest.warns(RuntimeWarning, match="may be wrong") if boot else contextlib.nullcontext():
        cluster.on("a", boot)("with write(path) as store: store.extend(rows(12, 13))")
    b = cluster.on("b")
    b("write(path).extend(rows(13, 14))")
    assert b(ALL_ROWS) == list(range(14))


@without_locks
def test_a_mount_that_is_gone_has_no_writers(cluster):
    writing(cluster).kill()
    a = cluster.on("a")
    record = json.loads(a("Path(path, '@writer').read_text()")) | {"device": os.makedev(0, 99999)}
    a(f"Path(path, '@writer').write_text({json.dumps(record)!r})")
    a("with write(path) as store: store.extend(rows(12, 13))")
    assert a(ALL_ROWS) == list(range(13))


def test_a_damaged_record_is_a_dead_writers(cluster):
    a = cluster.on("a")
    a(MAKE)
    for row, record in enumerate([b"", b"[]", b'{"name": 1}', b"\xff"], 10):
        a(f"Path(path, '@writer').write_bytes({record!r})")
        a(f"with write(path) as store: store.extend(rows({row}, {row + 1}))")
    assert a(ALL_ROWS) == list(range(14))


@without_locks
def test_without_locks_a_host_goes_on_after_a_kill_that_left_its_record_empty(cluster):
    a = cluster.on("a")
    a(f"{MAKE}; system.write = lambda *_: os._exit(0)")
    with pytest.raises(EOFError):
        a("write(path).extend(rows(10, 11))")
    assert (cluster.store / "@writer").read_bytes() == b""
    with pytest.raises(PermissionError, match="is being written by another host"):
        cluster.on("b")("write(path).extend(rows(10, 11))")
    cluster.on("a")("with write(path) as store: store.extend(rows(10, 11))")
    assert not list(cluster.store.glob("@*"))


def test_a_writer_whose_turn_was_taken_away_is_told(cluster):
    a = writing(cluster)
    cluster.on("b")("os.unlink(path + '/@writer')")
    with pytest.raises(PermissionError, match="@writer was removed while this host was writing"):
        a("store.flush()")


@with_and_without_locks
@pytest.mark.parametrize("opening", ["read(path)", "write(path)", "read(path, io='pread')"])
@beside_appends
def test_a_reader_elsewhere_sees_the_rows_that_are_flushed(cluster, opening):
    a, b = writing(cluster), cluster.on("b")
    seen = "numbers_in(store[np.arange(len(store))])"
    a("system.sync(path + '/state')")  # the counter has reached the server, and the rows need not have
    b(f"store = {opening}")
    for stop in (12, 14):
        b("store.refresh(); None")
        assert b(seen) == list(range(stop - 2))
        a(f"store.flush(); store.extend(rows({stop}, {stop + 2})); system.sync(path + '/state')")
        assert b(seen) == list(range(stop - 2))
    with pytest.raises(PermissionError, match="has rows that the host 'a' has not flushed"):
        b(f"pickle.loads({a('pickle.dumps(store)')!r})")
    assert b("md.verify(path)") is None
    a("store[0:1] = rows(70, 71); store.close()")
    b("store.refresh(); None")
    assert b(seen) == [70, *range(1, 16)]


@with_and_without_locks
def test_a_buffer_is_read_elsewhere_only_while_it_is_flushed(cluster):
    a, b = cluster.on("a"), cluster.on("b")
    a(f"rb = {BUFFER}; rb.extend(rows(0, 16)); rb.flush()")
    b(f"rb, store = {BUFFER}, read(path)")
    assert b("numbers_in(rb[:])") == list(range(16))
    a("rb.extend(rows(16, 20))")
    for code in ("rb.sample(4)", "rb[:]", "rb.read([5])", "store[np.arange(4)]", "rb.snapshot(path + '-copy')"):
        with pytest.raises(PermissionError, match="is being written by the host 'a'"):
            b(code)
    a("rb.update_priority(np.arange(20), np.arange(20) == 18); rb.flush()")
    assert b("numbers_in(rb[:]), numbers_in(rb.sample(3))") == (list(range(4, 20)), [18] * 3)
    with pytest.raises(IndexError, match="overwritten"):
        b("store[np.arange(4)]")


def test_a_read_that_ends_under_the_lock_still_sees_another_hosts_turn(cluster):
    a, b = cluster.on("a"), cluster.on("b")
    a(f"rb = {BUFFER}; rb.extend(rows(0, 16)); rb.flush()")
    b("from memmapdict.disk.ring import read_live; os.access = lambda *_: False")  # as for another user
    b(f"rb = {BUFFER}")
    last_try = "read_live(rb._ring, lambda first, stop, torn: (stop, first, ()), tries=0)"
    assert b(last_try) == 16
    a("rb.extend(rows(16, 20))")
    with pytest.raises(PermissionError, match="is being written by the host 'a'"):
        b(last_try)


def test_the_record_is_no_part_of_a_copy_or_a_seal(cluster):
    a = writing(cluster)
    a("store.seal(); md.copy(path, path + '-copy'); md.verify(path)")
    assert (cluster.store / "@writer").exists()
    assert not (cluster.store.parent / "store-copy/@writer").exists()
    a("store.close(); md.verify(path); md.verify(path + '-copy')")


def test_threads_can_take_turns_at_their_own_stores_at_once(tmp_path):
    for name in "ab":
        md.create(tmp_path / name, {"x": "int64"}, backend="numpy").close()
    first, *others = [hosts.Turn(str(tmp_path / "a")) for _ in range(3)]
    lines = 0

    def at_every_line(frame, event, argument):
        nonlocal lines
        if frame.f_code.co_filename == hosts.__file__:
            if event == "line" and (lines := lines + 1) < 20:
                others.append(pool.submit(hosts.Turn, str(tmp_path / "b")).result())
            return at_every_line

    with ThreadPoolExecutor(1) as pool:
        before = sys.gettrace()
        sys.settrace(at_every_line)
        try:
            first.open_files()
        finally:
            sys.settrace(before)
            for turn in (first, *others):
                turn.close()
    assert lines and not list(tmp_path.glob("*/@writer"))


def test_a_turn_ends_beside_an_array_that_is_another_users(tmp_path, monkeypatch):
    monkeypatch.setattr(mounts, "is_shared", lambda path: True)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    store, real_open = md.create(tmp_path / "store", {"x": "int64"}, backend="numpy"), os.open
    (tmp_path / "store/notes").mkdir()
    (tmp_path / "store/notes/private.npy").touch()

    def refusing(path, *rest, **options):
        if str(path).endswith("private.npy"):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
        return real_open(path, *rest, **options)

    monkeypatch.setattr(os, "open", refusing)
    store.append({"x": 1})
    store.close()
    assert not (tmp_path / "store/@writer").exists()


def test_a_local_disk_has_no_turns(tmp_path):
    with md.create(tmp_path / "store", {"x": "int64"}, backend="numpy") as store:
        before = os.listdir("/proc/self/fd")
        store.append({"x": 1})
        assert os.listdir("/proc/self/fd") == before
        assert sorted(os.listdir(tmp_path / "store")) == ["lock", "schema.yaml", "state", "x.npy"]
    assert not any((tmp_path / "store/state").read_bytes()[19 * 8 :])
