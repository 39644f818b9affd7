"""The way that files are removed on a network file system, here on a local disk. tests/platforms has real mounts."""

import errno
import itertools
import os
import stat
from pathlib import Path

import pytest
from platforms import scenarios
from platforms.scenarios import NEW, OLD, is_new, save
from support.disk import stopped_at, without_syncs

import memmapdict as md
from memmapdict import system
from memmapdict.system import removal


@pytest.fixture(autouse=True)
def _moving_first(monkeypatch):
    """Only removal is told so, since writers take other steps on such a mount."""

    class Shared(system.FileSystem):
        def is_local(self):
            return False

    monkeypatch.setattr(removal, "system", type("system", (), {"filesystem": Shared}))
    with without_syncs():
        yield


@pytest.fixture
def unlinked(monkeypatch):
    """The folder and the mode of each file as it is unlinked."""
    found = []

    def unlink(path, real=os.unlink):
        found.append((Path(path).parent, stat.S_IMODE(os.lstat(path).st_mode)))
        real(path)

    monkeypatch.setattr(os, "unlink", unlink)
    return found


def drop_group(path):
    with md.open(path, "r+", backend="numpy") as store:
        store["mark"] = scenarios.X
        del store["mark"]
        if "g" in store:
            del store["g"]


@pytest.mark.parametrize("work", [lambda path: save(path, NEW, overwrite=True), drop_group], ids=["save", "del"])
def test_what_a_kill_at_any_step_leaves_is_cleared_by_the_next_call(work, tmp_path):
    path = tmp_path / "store"
    for step in itertools.count():
        save(path, {"x": scenarios.X, "g": {"y": scenarios.X}}, overwrite=True)
        if not stopped_at(step, lambda: work(path)):
            break
        work(path)
        assert os.listdir(tmp_path) == ["store"] and not scenarios.litter(tmp_path), step
        assert not (path / "g").exists() and len(md.open(path, backend="numpy")) == 6
    assert step > 10


def test_no_file_is_unlinked_inside_the_folder_and_no_link_is_followed(tmp_path, unlinked):
    (tmp_path / "top/deep").mkdir(parents=True)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/file").touch()
    (tmp_path / "top/deep/file").touch()
    (tmp_path / "top/link").symlink_to("../mine")
    assert removal.remove(f"{tmp_path}/top") and removal.remove(f"{tmp_path}/top")
    assert [folder for folder, _ in unlinked] == [tmp_path] * 2
    assert os.listdir(tmp_path) == ["mine"] and os.listdir(tmp_path / "mine") == ["file"]


def test_a_file_of_a_private_folder_is_not_shown_to_others_on_its_way(tmp_path, unlinked):
    inner = tmp_path / "top/private"
    inner.mkdir(0o700, parents=True)
    for file in (inner / "file", tmp_path / "kept"):
        file.touch()
        file.chmod(0o644)
    os.link(tmp_path / "kept", inner / "hard link")
    assert removal.remove(f"{tmp_path}/top")
    assert set(unlinked) == {(tmp_path, 0o600), (inner, 0o644)}
    assert stat.S_IMODE((tmp_path / "kept").stat().st_mode) == 0o644


def test_a_remnant_that_cannot_be_moved_stops_no_save_and_goes_with_a_later_one(tmp_path, monkeypatch):
    def busy(real):
        def call(path, *others):
            if os.path.basename(path).startswith(".nfs"):
                raise OSError(errno.EBUSY, "busy")
            real(path, *others)

        return call

    save(tmp_path / "store", OLD)
    (tmp_path / "store/g/.nfs000000000123456700000001").touch()
    with monkeypatch.context() as patch:
        patch.setattr(system.FileSystem, "exchange", lambda first, second: False)
        for owner, name in ((os, "unlink"), (os, "replace"), (system, "rename")):
            patch.setattr(owner, name, busy(getattr(owner, name)))
        for data in (OLD, OLD, NEW):
            save(tmp_path / "store", data, overwrite=True)
        assert is_new(tmp_path / "store") and len(list(tmp_path.glob(".store.partial/**/.nfs*"))) == 1
    save(tmp_path / "store", NEW, overwrite=True)
    scenarios.assert_only(tmp_path, ["store"])


def repair_without_y(path):
    (path / "y.npy").unlink()
    md.repair(path)


@pytest.mark.parametrize(
    "call", [lambda path: md.open(path, "r+").unseal(), repair_without_y], ids=["unseal", "repair"]
)
def test_a_folder_under_the_name_of_a_file_of_ours_is_kept(call, tmp_path):
    save(path := tmp_path / "store", {"x": scenarios.X, "y": scenarios.X})
    (path / "@checksums").mkdir()
    (path / "@checksums" / "notes.txt").write_text("mine")
    call(path)
    assert (path / "@checksums" / "notes.txt").read_text() == "mine"
    assert scenarios.values(path)["x"] == scenarios.X.tolist()
