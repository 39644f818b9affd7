"""Windows renames no folder that has an open or mapped file, and deletes no mapped file. Here Linux is as strict."""

import errno
import os
from pathlib import Path

import pytest
from platforms import scenarios
from platforms.scenarios import NEW, OLD, X, is_new, save, values
from support.disk import without_syncs

import memmapdict as md
from memmapdict import system
from memmapdict.system import lock, private_map, publish, removal


def mapped():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split(maxsplit=5)[-1] for line in lines}


def opened():
    return {os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")}


@pytest.fixture(autouse=True)
def _as_on_windows(monkeypatch, tmp_path):
    def rename(source, target, real=system.rename):
        inside = [path for path in mapped() | opened() if path.startswith(f"{source}/")]
        if inside or target in mapped():
            raise PermissionError(errno.EACCES, f"it is in use: {inside}", source)
        real(source, target)

    def unlink(path, real=os.unlink, **options):
        if str(path) in mapped() and str(path).startswith(str(tmp_path)):
            raise PermissionError(errno.EACCES, "it is mapped", path)
        real(path, **options)

    monkeypatch.setattr(publish, "_RENAMES_OPEN_FOLDERS", False)
    monkeypatch.setattr(private_map, "_MAPPINGS_PIN_FILES", True)
    monkeypatch.setattr(removal, "SETS_ASIDE", True)
    monkeypatch.setattr(removal, "_used", set())
    monkeypatch.setattr(removal, "_waiting", set())
    monkeypatch.setattr(system.FileSystem, "exchange", lambda first, second: False)
    monkeypatch.setattr(system, "rename", rename)
    monkeypatch.setattr(os, "unlink", unlink)
    with without_syncs():
        yield


@pytest.mark.parametrize("scenario", [*scenarios.ALL, scenarios.record])
def test_a_maker_holds_nothing_in_a_folder_that_it_renames(scenario, tmp_path):
    scenarios.run(scenario, tmp_path, readers=False)


def test_a_store_that_is_open_is_not_replaced_and_can_still_be_written(tmp_path):
    with md.save(tmp_path / "store", {"x": X}, backend="numpy") as store:
        store["x"][0] = 9
        with pytest.raises(PermissionError, match="in use"):
            save(tmp_path / "store", NEW, overwrite=True)
        store.append({"x": 6})
    assert values(tmp_path / "store") == {"x": [9, 1, 2, 3, 4, 5, 6]}
    scenarios.assert_only(tmp_path, ["store"])
    save(tmp_path / "store", NEW, overwrite=True)
    assert is_new(tmp_path / "store")


def test_a_mapped_leaf_is_set_aside_until_a_later_removal(tmp_path):
    with md.save(tmp_path / "store", OLD, backend="numpy") as store:
        held = store["g", "deep", "y"]
        del store["g"]
        assert held.tolist() == (X * 2).tolist() and not scenarios.litter(tmp_path / "store")
        assert len(list(tmp_path.glob(".removed-*"))) == 1
        del held
        del store["x"]
    scenarios.assert_only(tmp_path, ["store"])


def test_a_step_that_is_open_is_dropped_later(tmp_path):
    held = md.open(md.save_step(tmp_path, {"x": X}, keep=1), backend="numpy")["x"]
    md.save_step(tmp_path, {"x": X}, keep=1)
    assert len(os.listdir(tmp_path)) == 2 and held.tolist() == X.tolist()
    del held
    md.save_step(tmp_path, {"x": X}, keep=1)
    assert os.listdir(tmp_path) == ["step_00000002"]


def test_a_build_gives_way_to_one_that_takes_its_store_as_it_appears(tmp_path, monkeypatch):
    others = []

    def rename(source, target, real=system.rename):
        real(source, target)
        if target == str(tmp_path / "store"):
            others.append(lock.hold(f"{target}/@build"))

    monkeypatch.setattr(system, "rename", rename)
    with pytest.raises(FileExistsError, match="taken over"):
        md.build(tmp_path / "store", [{"x": 1}], overwrite=True, backend="numpy", progress=False)
    others.pop().release()
