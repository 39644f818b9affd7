"""Clients of one NFS server, which `guest` has mounted. All of tests/disk/test_hosts.py runs here, and then some."""

import os
import tempfile
from pathlib import Path

import pytest
from disk.test_hosts import *  # noqa: F403
from disk.test_hosts import ALL_ROWS, MAKE, REFUSED, check_refused, with_and_without_locks, without_locks, writing
from platforms import scenarios
from support.hosts import Cluster

import memmapdict as md
from memmapdict.system import mounts

SERVER = "/srv/shared"


@pytest.fixture
def make_cluster(tmp_path):
    def make(locks):
        name = os.path.basename(tempfile.mkdtemp(dir=SERVER))
        folders = {host: f"/mnt/{host}{'' if locks else '-lockless'}/{name}" for host in "abc"}
        return Cluster(folders | {"lockless": f"/mnt/b-lockless/{name}"}, f"{SERVER}/{name}", tmp_path, locks)

    return make


def test_the_mounts_are_different_clients_with_locks_and_without():
    assert len(os.listdir("/proc/fs/nfsd/clients")) == 3
    assert [mounts.shares_locks(os.stat(path).st_dev) for path in ("/mnt/a", "/mnt/a-lockless")] == [True, False]


@with_and_without_locks
def test_of_hosts_that_start_at_once_one_writes_and_keeps_its_rows(cluster):
    hosts = [cluster.on(name) for name in "abc"]
    hosts[0](MAKE)
    for host in hosts:
        host("store = write(path)")
    for host in hosts:
        host.start("for n in range(10, 40): store.extend(rows(n, n + 1))")
    refused = 0
    for host in hosts:
        try:
            host.result()
        except PermissionError:
            refused += 1
    assert refused == 2
    for host in hosts:
        host.exit()
    assert cluster.on("a")(ALL_ROWS) == list(range(40))


def test_two_mounts_of_one_host_are_two_hosts(cluster):
    writing(cluster)
    with pytest.raises(PermissionError, match="being written by another mount of this host"):
        cluster.on("a", mount="b")("write(path).extend(rows(0, 1))")


@pytest.mark.parametrize("used", [("a", "lockless"), ("lockless", "a")], ids="-then-".join)
def test_a_mount_with_locks_and_one_without_refuse_each_other(cluster, used):
    cluster.on("a", mount=used[0])(f"{MAKE}; store = write(path); store.extend(rows(10, 12))")
    with pytest.raises(PermissionError, match=f"{REFUSED}.*If it has ended"):
        cluster.on("b", mount=used[1])("write(path).extend(rows(0, 1))")


@without_locks
def test_a_build_is_not_resumed_while_another_host_is_at_it(cluster):
    a, b = cluster.on("a"), cluster.on("b")
    a("import threading; begun, go_on = threading.Event(), threading.Event()")
    a("def pause(): return os.path.exists(path + '/@writer') and (begun.set() or go_on.wait())")
    a("samples = ({'x': np.ones(2**16)} for _ in iter(pause, True))")
    a("job = threading.Thread(target=md.build, args=(path, samples), kwargs=BACKEND); job.start()")
    a("begun.wait(); system.sync(path + '/state'); system.sync(path + '/@build')")
    with pytest.raises(PermissionError, match=REFUSED):
        b("md.build(path, iter([{'x': np.ones(2**16)}] * 999), **BACKEND)")
    a("go_on.set(); job.join()")
    b("with write(path) as store: store['x'][0] = 2")
    assert a("read(path)['x'][:2, 0].tolist()") == [2, 1]


def test_a_tensor_that_was_kept_does_not_hide_new_rows(cluster):
    """While a host has a file open for writing, it takes every change of that file for its own."""
    a = cluster.on("a")
    a(f"{MAKE}; store = write(path); x = store['x']; x.sum(); store.close()")
    cluster.on("b")("with write(path) as store: store.extend(rows(10, 12))")
    assert cluster.on("a")(ALL_ROWS) == list(range(12))


def test_a_store_that_nobody_writes_stays_cached(cluster):
    def bytes_read():
        return int(Path("/proc/net/rpc/nfsd").read_text().partition("\nio ")[2].split()[0])

    scan = "int(read(path)['x'].sum())"
    cluster.on("a")(
        "with md.create(path, {'x': 'int64'}, **BACKEND) as store: store.extend({'x': np.ones(2**18, int)})"
    )
    start = bytes_read()
    assert cluster.on("b")(scan) == 2**18
    cold = bytes_read()
    assert cluster.on("b")(scan) == 2**18
    assert bytes_read() - cold < 2**16 < 2**21 <= cold - start


def test_a_variable_row_that_another_host_rewrites_is_old_or_new(cluster):
    a, b = cluster.on("a"), cluster.on("b")
    b(f"{MAKE}; store = write(path); numbers_in(store[np.arange(10)])")
    a("with write(path) as store: store['text'][3] = 'another'")
    b("mounts.renew(path + '/text@entries.npy')")  # as when memory is short
    assert b("store[np.array([3])]['text'][0]") == "another"


@pytest.mark.parametrize(
    ("opening", "use"),
    [
        ("read(path, io='pread')", "store[np.arange(10)]"),
        ("md.concat([path], **BACKEND)", "store[np.arange(10)]"),
        ("read(path)", "store.refresh(); None"),
        ("write(path)", "store.extend(rows(10, 11))"),
        ("write(path)", "store['x'] = 0"),
    ],
    ids=["pread", "mapped late", "refresh", "append", "overwrite"],
)
def test_a_store_that_another_host_has_replaced_says_so(cluster, opening, use):
    a, b = cluster.on("a"), cluster.on("b")
    b(MAKE)
    a(f"store = {opening}")
    b("md.save(path, rows(50, 70), overwrite=True, **BACKEND).close()")
    with pytest.raises(md.FormatError, match=r"was replaced.*Open it again"):
        a(use)
    assert a(ALL_ROWS) == list(range(50, 70))


@pytest.mark.parametrize("scenario", [*scenarios.ALL, *scenarios.WITH_TORCH])
def test_making_and_removing_files_leaves_no_litter(scenario):
    folder = tempfile.mkdtemp(dir="/mnt/a")
    scenarios.run(scenario, folder, disk=f"{SERVER}/{os.path.basename(folder)}")


@pytest.mark.parametrize(
    ("start", "writes"),
    [
        (
            "import torch; store = md.open(path, 'r+')",
            ["store['x'].add_(1)", "store['x'][0] = 1", "torch.add(x, 1, out=x)"],
        ),
        ("import torch", ["with md.record(torch.nn.Linear(1, 1), path, modules=['']): pass"]),
    ],
    ids=["tensors", "record"],
)
def test_torch_is_refused_too(cluster, start, writes):
    a, b = cluster.on("a"), cluster.on("b")
    b(f"{MAKE}; {start}; x = (old := md.open(path, 'r+'))['x']; old.close()")
    a("store = write(path); store.extend(rows(10, 12)); system.sync(path + '/state')")
    check_refused(cluster, b, writes)


@pytest.mark.parametrize(
    ("start", "make", "add", "count"),
    [
        (
            "import torch; from torchrl.data import ReplayBuffer; from memmapdict.integrations.torchrl import *",
            "ReplayBuffer(storage=(own := MemmapDictStorage(path, 16)), writer=MemmapDictWriter())",
            "rb.extend(torch.arange(2)); None",
            "len(rb)",
        ),
        (
            "from gymnasium.spaces import Box; from memmapdict.integrations.sb3 import *; v = np.zeros((1, 1))",
            "(own := MemmapDictReplayBuffer(16, Box(0, 1, (1,)), Box(0, 1, (1,)), path=path))",
            "for _ in range(2): rb.add(v, v, v, v[0], v[0], [{}])",
            "rb.size()",
        ),
    ],
    ids=["torchrl", "sb3"],
)
def test_the_storages_of_other_libraries_take_turns(cluster, start, make, add, count):
    a, b = cluster.on("a"), cluster.on("b")
    for host in (a, b):
        host.start(start)
    for host in (a, b):
        host.result()
        host(f"rb = {make}")
    a(add)
    a("own.flush(); system.sync(path + '/state')")
    check_refused(cluster, b, [add])
    a.exit()
    b(add)
    assert b(count) == 4
