"""Run by test_standin.py, in a process where `standin` was loaded before memmapdict."""

import mmap
import os
from unittest import mock

import numpy as np
import pytest
import standin

import memmapdict as md
from memmapdict import system
from memmapdict.system import lock, memory_map
from memmapdict.system.platforms import current
from memmapdict.system.private_map import PrivateViews, own_copy

ROWS = np.arange(40 * 700).reshape(40, 700)


@pytest.fixture
def calls():
    standin.calls.clear()
    return standin.calls


@pytest.fixture
def file(tmp_path):
    with system.File(str(tmp_path / "file"), os.O_RDWR | os.O_CREAT) as opened:
        yield opened


def test_this_is_the_module_for_macos():
    assert (current.__name__.rpartition(".")[2], system.PAGE) == ("macos", 16384)


@pytest.mark.parametrize("io", ["mmap", "pread"])
def test_a_store_is_saved_replaced_grown_and_read(tmp_path, calls, io):
    md.save(tmp_path / "s", {"x": ROWS[::-1]}, backend="numpy").close()
    with md.save(tmp_path / "s", {"x": ROWS}, backend="numpy", overwrite=True) as store:
        for _ in range(5):
            store.extend({"x": ROWS})
    found = md.open(tmp_path / "s", backend="numpy", io=io)[[3, 239, 41]]["x"]
    assert np.array_equal(found, ROWS[[3, 39, 1]])
    assert (("advise", str(tmp_path / "s/x.npy")) in calls) == (io == "pread")
    assert os.listdir(tmp_path) == ["s"]


def test_a_store_that_is_renamed_is_found_and_flushed(tmp_path, calls):
    store = md.save(tmp_path / "s", {"x": ROWS}, backend="numpy")
    store.extend({"x": ROWS})
    os.rename(tmp_path / "s", tmp_path / "t")
    store.close()
    assert ("msync", str(tmp_path / "t/x.npy")) in calls
    assert len(np.load(tmp_path / "t/x.npy")) == 80


def test_keys_that_differ_in_case_or_in_normal_form_get_files_that_apfs_tells_apart(tmp_path):
    keys = ["obs", "Obs", "OBS", "\u00e9", "e\u0301", "\u00c9"]
    md.save(tmp_path / "s", dict.fromkeys(keys, ROWS[:1]), backend="numpy", sync=False).close()
    names = [file.name for file in (tmp_path / "s").glob("*.npy")]
    assert all(map(str.isascii, names)) and len(set(map(str.lower, names))) == len(keys)


def test_a_sync_covers_mapped_pages_and_ends_at_the_drive(file, calls):
    system.write(file, b"rows", 0)
    system.sync(file.path)
    assert calls == [("msync", file.path), ("fsync", file.path), ("drive", file.path)]


def test_syncs_as_one_empty_the_drive_once_and_last_and_keep_no_descriptor(file, calls):
    before = os.listdir("/proc/self/fd")
    with system.syncs_as_one():
        system.sync(file.path)
        system.sync(os.path.dirname(file.path))
    assert [call for call, _ in calls] == ["fsync", "fsync", "drive"]
    assert os.listdir("/proc/self/fd") == before


def test_the_drive_is_emptied_as_often_for_many_leaves_as_for_one_and_before_the_state_vouches(tmp_path, calls):
    counts = []
    for leaves in (1, 12):
        calls.clear()
        data = {f"x{number}": ROWS for number in range(leaves)}
        with md.save(tmp_path / str(leaves), data, backend="numpy") as store:
            store.extend(data)
            start = len(calls)
        counts.append(sum(call == "drive" for call, _ in calls))
        vouched = calls.index(("msync", f"{store.path}/state"), start)
        assert calls[vouched - 1][0] == "drive"
        assert {("msync", f"{store.path}/{key}.npy") for key in data} <= set(calls[start:vouched])
    assert counts[0] == counts[1]


def test_holes_get_space_and_what_was_stored_in_them_stays(file):
    size = 64 * system.PAGE
    file.lengthen(size)
    system.write(file, b"header", 5000)
    memory = memory_map.map_bytes(file, size, writable=True)
    memory[:: system.PAGE] = 7
    expected = memory.copy()
    # A page that has not been written back may pass for a hole.
    with mock.patch.object(os, "lseek", lambda fd, at, kind: at if kind == os.SEEK_HOLE else size):
        system.allocate(file, 100, size)
    assert np.array_equal(memory, expected)


def test_every_page_of_a_span_gets_space(file):
    file.lengthen(size := 64 * system.PAGE)
    system.write(file, b"rows", size // 2)
    system.allocate(file, system.PAGE, size + 100)
    holes = [at for at in range(0, size, system.PAGE) if os.lseek(file.fd, at, os.SEEK_HOLE) == at]
    assert holes == [0] and os.fstat(file.fd).st_size == size + 100


def test_a_hole_that_cannot_fit_is_refused(file):
    file.lengthen(size := 4 * system.PAGE)
    nearly_full = os.statvfs_result((4096, 4096, 100, 1, 1, 0, 0, 0, 0, 255))
    with mock.patch.object(os, "fstatvfs", lambda fd: nearly_full), pytest.raises(OSError, match="No space"):
        system.allocate(file, 0, size)


def test_only_whole_blocks_are_punched(file):
    system.write(file, b"\1" * 20000, 0)
    assert system.punch(file, 100, 1 << 20)
    assert file.read(1 << 20) == b"\1" * 4096 + bytes(3 * 4096) + b"\1" * (20000 - 4 * 4096)


def test_large_reads_and_writes_go_in_pieces(file, monkeypatch):
    sizes = []
    monkeypatch.setattr(current, "_MOST_BYTES", 1000)
    for owner, name, size in [(os, "pwrite", len), (os, "pread", int), (current.libc, "pread", len)]:
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, real=real, size=size: sizes.append(size(a[1])) or real(*a))
    data, target = os.urandom(3500), bytearray(4000)
    system.write(file, data, 10)
    assert file.read(4000, 10) == data
    assert system.read_into(file, memoryview(target), 10) == 3500 and target[:3500] == data
    assert max(sizes) == 1000


def test_every_view_for_torch_follows_later_writes(file):
    system.write(file, ROWS.tobytes(), 0)
    rows = memory_map.map_bytes(file, ROWS.nbytes, writable=True).view(ROWS.dtype).reshape(ROWS.shape)
    views = []
    for number in range(1, 8):
        views.append(PrivateViews(rows[number]).take())
        rows[:] = -number
        assert all((view == -number).all() for view in views)


def test_a_copy_of_its_own_may_start_anywhere(file):
    system.write(file, ROWS.tobytes(), 0)
    rows = memory_map.map_bytes(file, ROWS.nbytes, writable=False).view(ROWS.dtype).reshape(ROWS.shape)
    copy = own_copy(rows[4:])
    assert memory_map.MemoryMap.of_array(copy) and np.array_equal(copy, ROWS[4:])


@pytest.mark.parametrize(("start", "size"), [(0, 0), (5000, 100), (20000, 1 << 30)])
def test_any_span_can_be_dropped_from_the_cache(file, calls, start, size):
    system.write(file, bytes(50000), 0)
    system.uncache(file, start, size)
    assert calls == [("invalidate", file.path)]


def test_the_file_at_an_address_is_known_after_it_is_removed(file):
    file.lengthen(3 << 20)
    memory = memory_map.map_bytes(file, 3 << 20, writable=False)
    address, plain = memory_map.address_of(memory) + (2 << 20), np.ones(1 << 20)
    assert system.file_at(address) == (file.path, file.stat.st_ino)
    assert system.file_at(memory_map.address_of(plain)) == ("", 0)
    os.unlink(file.path)
    assert system.file_at(address) == ("", file.stat.st_ino)


@pytest.mark.parametrize("flags", [mmap.MAP_SHARED, mmap.MAP_PRIVATE])
def test_memory_is_shared_only_if_all_of_its_regions_are(flags):
    memory = np.frombuffer(mmap.mmap(-1, 3 * standin.REGION, flags), np.uint8)
    start = memory_map.address_of(memory)
    assert system.is_shared_memory(start + 1, start + memory.size) == (flags == mmap.MAP_SHARED)
    assert not system.is_shared_memory(start, start + (1 << 44))


def test_range_locks_keep_out_another_open_file(file):
    with lock.RangeLocks(file.path, create=False) as ours, lock.RangeLocks(file.path, create=False) as theirs:
        assert ours.take(10, 5) and not theirs.take(14, 2) and theirs.take(15, 2)
        ours.give(10, 5)
        assert theirs.take(14, 1)


def test_the_machine_is_described(tmp_path):
    found = system.filesystem(str(tmp_path))
    assert found.is_local() and 0 < found.free_bytes(False) <= found.free_bytes() * 2
    assert len(system.boot_id()) == 16 and system.blocks_read() >= 0
