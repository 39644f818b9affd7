"""Verifying and repairing a buffer, and what opening a damaged one advises."""

import os
import shutil

import numpy as np
import pytest
from support.disk import contents, flip, load
from support.replay import check_tree, episodes, replay, rows, step

import memmapdict as md

HARMS = {"missing": os.unlink, "cut": lambda file: os.truncate(file, os.path.getsize(file) - 8)}


def steps(path):
    with episodes(path, 20, prioritized=True) as buffer:
        buffer.extend(step(range(3)), priority=[0, 5, 0])
        buffer.update_priority([0, 2], 1e-30)


def refused(path, message):
    before = contents(path)
    for dry_run in (True, False):
        with pytest.raises(md.FormatError, match=f"{message}.*Nothing was changed"):
            md.repair(path, dry_run=dry_run)
    assert contents(path) == before


@pytest.mark.parametrize("harm", HARMS)
def test_each_file_that_a_buffer_needs_is_checked(path, harm):
    steps(path)
    flip(path / "action.npy", 0)  # which a repair would mend
    files = [file for file in (path / "@replay").rglob("*.*") if file.name != "tree.npy"]
    assert len(files) >= 7
    for file in files:
        whole = file.read_bytes()
        HARMS[harm](file)
        refused(path, f"{file.name}.*Put back the file or a snapshot")
        flip(path / "action.npy", 0)
        with pytest.raises(md.FormatError, match=file.name):
            md.verify(path)
        with pytest.raises(md.FormatError, match=file.name):
            load(path, "r+").seal()
        flip(path / "action.npy", 0)
        file.write_bytes(whole)
    md.repair(path)
    shutil.rmtree(path / "@replay")
    with pytest.raises(md.FormatError, match=r"settings\.json is missing"):
        md.verify(path)


@pytest.mark.parametrize("sealed", [False, True])
@pytest.mark.parametrize("harm", HARMS)
def test_the_tree_is_rebuilt(path, harm, sealed):
    steps(path)
    if sealed:
        load(path, "r+").seal()
    old, tree = episodes(path), path / "@replay/tree.npy"
    whole = tree.read_bytes()
    HARMS[harm](tree)
    for call in (md.verify, episodes):
        with pytest.raises(md.FormatError, match=r"tree\.npy"):
            call(path)
    before, notes = contents(path), md.repair(path, dry_run=True)
    assert contents(path) == before and "Rebuilt @replay/tree.npy" in notes[0]
    assert md.repair(path) == notes and tree.read_bytes() == whole
    assert (path / "repair@1/files/@replay/tree.npy").exists() == (harm == "cut")
    assert (path / "@checksums").exists() == sealed
    check_tree(buffer := episodes(path))
    assert set(buffer.sample(9)["row_id"]) == {1}
    with pytest.raises(md.FormatError, match="replaced"):
        old.sample(1)


@pytest.mark.parametrize("sealed", [False, True])
@pytest.mark.parametrize("name", ["n.npy", "text@entries.npy", "text@values.npy"])
@pytest.mark.parametrize("count", [4, 5, 9])
def test_a_ring_is_mended_if_it_has_lost_only_spare_room(path, name, count, sealed):
    def given(numbers):
        return {key: rows(numbers, True)[key] for key in ("n", "text")}

    with replay(path, 8, {"n": "int64", "text": {"dtype": "str", "max_shape": [8]}}) as buffer:
        buffer.extend(given(range(count)))
    if sealed:
        load(path, "r+").seal()
    os.truncate(path / name, (4096 + os.path.getsize(path / name)) // 2)
    with pytest.raises(md.FormatError, match=r"If no row lay in what is lost, md\.repair mends it. Otherwise put back"):
        replay(path)
    if count > 4:
        return refused(path, "Put back the file or a snapshot")
    assert "spare room" in md.repair(path)[0]
    assert (path / "@checksums").exists() == (sealed and "values" not in name)
    load(path, "r+").unseal()
    (buffer := replay(path)).extend(given(range(4, 8)))
    assert np.array_equal(buffer[:]["n"], range(8)) and buffer[:]["text"] == given(range(8))["text"]


@pytest.mark.parametrize("harm", [*HARMS.values(), lambda file: flip(file, 8 * 7), lambda file: flip(file, 8 * 10 + 1)])
def test_no_repair_is_advised_for_the_state_of_a_ring(path, harm):
    steps(path)
    whole = (path / "state").read_bytes()
    harm(path / "state")
    with pytest.raises(md.FormatError, match="Put back the file or a snapshot") as caught:
        episodes(path)
    assert "md.repair" not in str(caught.value)
    (path / "state").write_bytes(whole)
    assert len(episodes(path)) == 3


def test_the_snapshot_of_a_read_only_buffer_is_not_read_only(path):
    steps(path)
    for folder in ("@replay", "@replay/tails"):
        (path / folder).chmod(0o555)
    copy = episodes(path).snapshot(path.parent / "copy").path
    for folder in ("@replay", "@replay/tails"):
        (path / folder).chmod(0o755)
    assert all(file.stat().st_mode & 0o200 for file in copy.rglob("*"))
