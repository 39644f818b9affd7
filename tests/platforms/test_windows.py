"""Runs on Windows, or under wine by `.ci/platforms/wine`. The quick tests need neither torch nor tensordict."""

import errno
import functools
import http.server
import multiprocessing
import os
import shutil
import string
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from platforms import scenarios
from platforms.windows import children, rules, suite
from support import cli, frozen
from support.disk import FIELDS, contents, load, make, numbers_in, plain, row, rows

import memmapdict as md
from memmapdict import system
from memmapdict.system import lock, paths
from memmapdict.system.memory_map import MemoryMap, address_of
from memmapdict.system.private_map import PrivateViews

TESTS = Path(__file__).parents[1]
IN_USE = "it is in use"


@pytest.fixture(autouse=True)
def rules_of_windows():
    with rules.enforced():
        yield


def save(path, data, **options):
    return md.save(path, data, backend="numpy", **options)


def started(work, *arguments):
    process = multiprocessing.Process(target=work, args=arguments, daemon=True)
    process.start()
    return process


def test_the_rules_hold(tmp_path):
    with save(tmp_path / "store", {"x": np.arange(9999)}), system.File(f"{tmp_path}/store/x.npy", os.O_RDWR) as file:
        for refused in (
            lambda: os.rename(tmp_path / "store", tmp_path / "moved"),
            lambda: os.ftruncate(file.fd, 0),
            lambda: os.unlink(file.path),
        ):
            with pytest.raises(OSError):
                refused()


@pytest.mark.parametrize("name", frozen.DATA)
def test_a_store_is_the_same_as_on_linux(tmp_path, name):
    theirs = shutil.copytree(TESTS / "stores/v1" / name, tmp_path / name)
    md.verify(theirs)
    assert plain(load(theirs).read()) == plain(frozen.DATA[name])
    # `.ci/platforms/wine` verifies these on Linux.
    ours = Path(os.environ.get("STORES_FOR_LINUX", tmp_path / "ours"), name)
    with md.convert(theirs, ours, backend="numpy") as store:
        store.seal()
    assert b"\r" not in (ours / "schema.yaml").read_bytes()
    assert {file.relative_to(ours) for file in ours.rglob("*.npy")} == {
        file.relative_to(theirs) for file in theirs.rglob("*.npy")
    }
    assert plain(load(ours).read()) == plain(frozen.DATA[name])


def test_buffers_and_compressed_stores_from_linux_go_on(tmp_path):
    for name in ("v1/prioritized", "v1/episodes", "v2/zstd", "v2/images"):
        md.verify(shutil.copytree(TESTS / "stores" / name, tmp_path / name))
    with md.ReplayBuffer(tmp_path / "v1/prioritized", seed=0, backend="numpy") as ring:
        assert set(ring.sample(200)["id"].tolist()) == {5, 7}
        assert ring.add(frozen.transition(8)) == 8
    with md.EpisodeBuffer(tmp_path / "v1/episodes", backend="numpy") as episodes:
        assert episodes.add(frozen.step(14), env=0) == 14
        assert episodes[:]["next_obs"].tolist() == [frozen.step(number)["next_obs"] for number in range(7, 15)]
    with load(tmp_path / "v2/zstd", "r+") as store:
        store.extend(frozen.ZSTD)
        assert plain(store[3:].read()) == plain(frozen.ZSTD)
    assert plain(load(tmp_path / "v2/images").read()) == plain(frozen.images())


@pytest.mark.parametrize("sparse", [False, True])
def test_a_store_grows_and_is_written_under_a_reader(tmp_path, sparse):
    path = tmp_path / "naïve 🙂" / "store"
    with make(path, 3, sparse=sparse) as store:
        reader = load(path)
        held = reader["obs", "wide"]
        store.extend(rows(range(3, 2000)))
        store.append(row(2000))
        store["obs", "wide"][1] = 7
        assert held[1, 0] == 7
        store["obs", "wide"][1] = 2
        store.flush()
        assert np.load(path / "id.npy").tolist() == list(range(1, 2002))
    assert numbers_in(load(path)) == list(range(2001))
    assert plain(md.open(path, backend="numpy", io="pread")[[1999, 4]]) == plain(rows([1999, 4]))
    md.verify(path)


def test_a_batch_that_fails_is_undone_in_mapped_files(tmp_path, monkeypatch):
    def write(file, data, offset, real=system.write):
        if "text@entries" in file.path:
            raise OSError(errno.ENOSPC, "full")
        real(file, data, offset)

    with make(tmp_path / "store", 3) as store:
        assert numbers_in(store) == [0, 1, 2]
        with monkeypatch.context() as patch, pytest.raises(OSError, match="are needed"):
            patch.setattr(system, "write", write)
            store.extend(rows(range(100, 9000)))
        store.extend(rows([3, 4]))
    assert numbers_in(load(tmp_path / "store")) == [0, 1, 2, 3, 4]


def test_a_mapping_may_start_at_any_page_and_beyond_4_gib(tmp_path):
    offset = (1 << 32) + 3 * system.PAGE
    with system.File(f"{tmp_path}/file", os.O_RDWR | os.O_CREAT) as file:
        file.lengthen(offset + 9)
        system.write(file, b"a\r\n\x1ab", offset)
        assert file.read(99, offset) == b"a\r\n\x1ab\0\0\0\0"
        shared = np.asarray(MemoryMap(file, offset, 5, writable=True))
    assert system.file_at(address_of(shared)) == (os.path.realpath(file.path), file.stat.st_ino)
    assert not system.is_private(address_of(shared), 5) and system.is_private(address_of(own := np.ones(9)), own.nbytes)
    private = PrivateViews(shared).take()
    shared[0] = ord("c")
    private[4] = ord("d")
    assert (shared.tobytes(), private.tobytes()) == (b"c\r\n\x1ab", b"c\r\n\x1ad")
    del shared, private
    os.unlink(file.path)  # which shows that both are unmapped


def test_a_large_value_may_overlap_the_rows_that_it_is_written_to(tmp_path):
    with save(tmp_path / "store", {"x": np.arange(1 << 18)}) as store:
        store[1:] = {"x": load(tmp_path / "store")["x"][:-1]}
        assert store["x"].tolist() == [0, *range((1 << 18) - 1)]


def test_a_lock_nests_excludes_and_leaves_its_file_readable(tmp_path):
    (path := tmp_path / "lock").write_bytes(b"progress")

    def nested():
        assert lock.run(str(path), path.read_bytes) == b"progress"
        assert lock.is_held(str(path))
        with pytest.raises(BlockingIOError):
            lock.hold(str(path), wait=False)

    lock.run(str(path), nested)
    lock.run(str(path), nested, shared=True)
    assert not lock.run(str(path), lock.is_held, str(path), shared=True)


def test_processes_append_at_once(tmp_path):
    path, start = tmp_path / "store", multiprocessing.Barrier(3)
    make(path).close()
    with md.ReplayBuffer(f"{path} ring", 1000, {"x": "int64"}, backend="numpy") as ring:
        others = [started(children.append, path, first, 45, start) for first in (45, 90)]
        children.append(path, 0, 45, start)
        assert [process.join() or process.exitcode for process in others] == [0, 0]
        assert sorted(ring[:]["x"].tolist()) == sorted(numbers_in(load(path))) == list(range(135))


def test_a_killed_writer_loses_no_row_and_keeps_no_lock(tmp_path):
    path, stuck = tmp_path / "store", multiprocessing.Event()
    make(path, 2).close()
    writer = started(children.append_until_stuck, path, stuck)
    assert stuck.wait(300) and lock.is_held(f"{path}/lock")
    writer.kill()
    with load(path, "r+") as store:  # with no warning: both processes know this boot by one name
        store.append(row(20))
        assert numbers_in(store) == list(range(21))
    md.verify(path)


def test_a_loader_with_threads_and_with_a_worker(tmp_path):
    with make(tmp_path / "store", 48) as store:
        shuffled = np.concatenate([batch["id"] for batch in md.Loader(store, 5, shuffle=True, seed=0)]).tolist()
        assert sorted(shuffled) == list(range(1, 49)) != shuffled
        batches = []
        with pytest.raises(RuntimeError, match="exited with code 3"):
            batches.extend(md.Loader(store, 8, transform=children.with_process, workers=1))
    assert np.concatenate([batch["wide"] for batch in batches])[:, -1].tolist() == list(range(1, 41))
    assert os.getpid() not in {batch["process"] for batch in batches}


@pytest.mark.slow
def test_a_script_with_workers_and_no_guard_is_told_so(tmp_path):
    make(tmp_path / "store", 2).close()
    (script := tmp_path / "script.py").write_text(
        "import memmapdict as md\nlist(md.Loader(md.open('store', backend='numpy'), 1, workers=1))"
    )
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, input="")
    assert "exited with code 1. It imports your script again" in done.stderr.splitlines()[-1]


def test_both_buffers_wrap_sample_and_reopen(tmp_path):
    with md.ReplayBuffer(tmp_path / "ring", 8, FIELDS, prioritized=True, backend="numpy") as ring:
        for number in range(30):
            ring.add(row(number))
        assert set(ring.sample(200)["text"]) == {f"é{number}" for number in range(22, 30)}
    with md.EpisodeBuffer(tmp_path / "episodes", 8, backend="numpy") as episodes:
        for step in range(30):
            ends = {"terminated": step % 5 == 4, "truncated": False}
            episodes.add({"obs": step, "next_obs": step + 1, "reward": 1.0, **ends})
        batch = episodes.sample(200)
        assert set(batch["obs"].tolist()) == set(range(22, 30)) and (batch["next_obs"] == batch["obs"] + 1).all()
    assert numbers_in(load(tmp_path / "ring")) == list(range(22, 30))
    md.verify(tmp_path / "episodes")


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "scenario",
    [
        *(slow(one) if one.__name__.endswith(("workers", "snapshots")) else one for one in scenarios.ALL),
        *map(slow, scenarios.WITH_TORCH),
    ],
)
def test_making_replacing_and_removing(tmp_path, scenario):
    scenarios.run(scenario, tmp_path, readers=False)


def test_keys_change_under_a_reader(tmp_path):
    with save(tmp_path / "store", {"x": np.arange(4), "y": np.arange(4)}) as store:
        held = load(tmp_path / "store")["x"]
        del store["x"]
        store.rename_key_("y", "x")
        store["x"][:] = 9
    assert (held.tolist(), scenarios.values(tmp_path / "store")) == ([0, 1, 2, 3], {"x": [9] * 4})
    md.verify(tmp_path / "store")


def test_an_open_store_is_not_replaced_and_goes_on(tmp_path):
    with make(path := tmp_path / "store", 2) as store:
        with pytest.raises(PermissionError, match=IN_USE) as refused:
            save(path, {"x": np.arange(3)}, overwrite=True)
        assert Path(refused.value.filename) == path and os.listdir(tmp_path) == ["store"]
        store.append(row(2))
    with load(path, "r+") as store:
        store.append(row(3))
        assert numbers_in(store) == [0, 1, 2, 3]
    assert save(path, {"x": np.arange(3)}, overwrite=True)["x"].tolist() == [0, 1, 2]


def test_a_checkpoint_is_saved_over_while_what_was_loaded_lives(tmp_path):
    save(tmp_path / "ckpt", {"moment": np.ones(5000), "step": 1}).close()
    state = md.load(tmp_path / "ckpt", backend="numpy")
    state["moment"] += 1
    save(tmp_path / "ckpt", state, overwrite=True).close()
    assert md.load(tmp_path / "ckpt", backend="numpy")["moment"].tolist() == [2] * 5000


def test_a_flush_waits_for_a_program_that_is_reading_the_schema(tmp_path, monkeypatch):
    with make(tmp_path / "store", 2) as store, open(tmp_path / "store/schema.yaml") as reading:
        store.append(row(2))
        monkeypatch.setattr(time, "sleep", lambda seconds: reading.close())
        store.flush()
        assert reading.closed
    assert "batch_size: [3]" in (tmp_path / "store/schema.yaml").read_text()


def test_paths_in_every_spelling(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in (10, 2):
        save(rf"runs\ep_{number}", {"g": {"x": np.full(1, number)}}).close()
    spellings = [r"runs\ep_", "runs/ep_*", r".\runs\ep_*", "runs\\", rf"{tmp_path}\runs\..\runs"]
    for source in [*spellings, rf"\\?\{tmp_path}\runs", f"{tmp_path.as_posix()}/runs".upper()]:
        assert md.concat(source, backend="numpy")["g", "x"][:].tolist() == [2, 10], source
    md.copy(r"runs\ep_*", "copies")
    assert sorted(os.listdir("copies")) == ["ep_10", "ep_2"]
    with pytest.raises(ValueError, match="lies in"):
        md.copy("runs/ep_2", r"runs\ep_2\inner")
    assert all(map(paths.leaves_folder, [r"..\x", r"\x", "/x", "D:x", r"\\host\share\x"]))
    assert not paths.is_within(r"D:\a\b", r"C:\a") and paths.is_within(r"c:\A\b", r"C:\a")


def test_a_drive_that_is_not_there():
    drive = next(f"{letter}:\\" for letter in string.ascii_uppercase[3:] if not os.path.exists(f"{letter}:\\"))
    for call in (load, make):
        with pytest.raises(FileNotFoundError):
            call(rf"{drive}runs\store")


def test_a_store_is_copied_from_a_url_and_not_read_there(tmp_path):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            if not (file := Path(self.translate_path(self.path))).is_file():
                return self.send_error(404)
            data = file.read_bytes()
            first, last = map(int, self.headers.get("range", f"bytes=0-{len(data)}")[6:].split("-"))
            self.send_response(206)
            self.send_header("content-range", f"bytes {first}-{min(last, len(data) - 1)}/{len(data)}")
            self.send_header("etag", '"same"')
            self.end_headers()
            self.wfile.write(data[first : last + 1] * (self.command == "GET"))

    make(tmp_path / "store", 5).close()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/store"
        try:
            md.copy(url, tmp_path / "copy")
            with pytest.raises(OSError, match=r"Reading rows from a URL does not work here: Windows .* md\.copy"):
                md.open(url, backend="numpy", cache=tmp_path / "cache")[[0]]
        finally:
            server.shutdown()
    assert numbers_in(load(tmp_path / "copy")) == list(range(5))
    assert sorted(os.listdir(tmp_path)) == ["copy", "store"]


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x=np.arange(5000), words=np.array(["🙂"] * 5000))
    cli.output("convert", "data.npz", r"out\store")
    before = contents("out")
    assert "5,000" in cli.output("info", r"out\store").replace("5000", "5,000")
    cli.output("check", r"out\store")
    assert "out" in cli.error("convert", "data.npz", r"out\store") and contents("out") == before


@pytest.mark.slow
def test_the_command_is_quiet_when_its_pipe_closes(tmp_path):
    save(tmp_path / "store", {"x": np.arange(5000)}).close()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    with subprocess.Popen([*cli.COMMAND, "show", tmp_path / "store", "-r", ":"], **pipes) as command:
        assert command.stdout.read(1)
        command.stdout.close()
        assert (command.stderr.read(), command.wait()) == (b"", 141)


@pytest.mark.slow
def test_part_of_the_main_suite():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "platforms.windows.suite"]
    files = [TESTS / name for name in suite.FILES]
    done = subprocess.run([*command, *files], capture_output=True, text=True, errors="replace", input="")
    assert done.returncode == 0, done.stdout + done.stderr
