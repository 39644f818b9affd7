"""A repair keeps in the store all that it can, and beside it all that it cannot."""

import errno
import itertools
import os
import shutil

import numpy as np
import pytest
from support.cli import output
from support.disk import (
    contents,
    load,
    make,
    numbers_in,
    patch_file,
    picture,
    plain,
    rows,
    without_syncs,
)

import memmapdict as md
from memmapdict import system
from memmapdict.disk import npy


@pytest.fixture(autouse=True)
def _quick():
    with without_syncs():
        yield


@pytest.fixture
def path(tmp_path):
    """A store of 20 rows."""
    make(tmp_path / "store", 20).close()
    return tmp_path / "store"


def repair(path, **options):
    """What a repair says, and so its dry run, which changes nothing."""
    before, foretold = contents(path.parent), md.repair(path, dry_run=True, **options)
    assert contents(path.parent) == before
    assert md.repair(path, **options) == foretold
    assert md.repair(path) == []
    return " ".join(foretold)


def kept_rows(folder, stem):
    values, offsets = (np.load(folder / f"{stem}@{part}.npy") for part in ("values", "offsets"))
    return [values[start:stop] for start, stop in itertools.pairwise(offsets)]


def kept_text(folder):
    return [row.tobytes() for row in kept_rows(folder, "text")]


def check_dropped(folder, numbers, but=None):
    wanted = rows(numbers)
    found = {
        "id": wanted["id"] if but == "id" else np.load(folder / "id.npy"),
        "obs": {name: np.load(folder / f"obs/{name}.npy") for name in ("wide", "odd")},
        "boxes": [row.reshape(-1, 2) for row in kept_rows(folder, "boxes")],
        "text": wanted["text"] if but == "text" else [row.decode() for row in kept_text(folder)],
    }
    assert plain(found) == plain(wanted)


def test_rows_that_are_cut_off_are_kept_and_outlast_appends_and_more_repairs(path):
    old = {name: (path / name).read_bytes() for name in ("state", "schema.yaml")}
    os.truncate(path / "id.npy", 4096 + 8 * 12 + 3)
    said = repair(path)
    assert said.startswith("Dropped rows 12 to 19") and said.endswith("kept in repair@1/.")
    with load(path, "r+") as store:
        store.extend(rows(range(100, 103)))
    os.truncate(path / "id.npy", 4096 + 8 * 13)
    assert repair(path).endswith("kept in repair@2/.")
    check_dropped(path / "repair@1/dropped", range(12, 20), but="id")
    check_dropped(path / "repair@2/dropped", [101, 102], but="id")
    assert np.load(path / "repair@1/dropped/id@rest.npy").tolist() == [13, 0, 0]
    assert {name: (path / "repair@1/files" / name).read_bytes() for name in old} == old
    assert (path / "repair@1/notes.txt").read_text() == f"{said}\n"


def test_what_is_left_of_values_that_were_cut_is_kept(path):
    os.truncate(path / "text@values.npy", os.path.getsize(path / "text@values.npy") - 5)
    assert "rows 18 to 19, which text@values.npy" in repair(path)
    check_dropped(path / "repair@1/dropped", [18, 19], but="text")
    assert kept_text(path / "repair@1/dropped") == ["é1".encode(), b""]


def test_an_older_copy_of_the_values_ends_the_store(path):
    old = (path / "text@values.npy").read_bytes()
    with load(path, "r+") as store:
        store.extend(rows([20]))
    (path / "text@values.npy").write_bytes(old)
    assert "Dropped row 20" in repair(path)
    check_dropped(path / "repair@1/dropped", [20], but="text")


@pytest.mark.parametrize("lost_state", [False, True])
def test_unflushed_rows_are_kept(path, lost_state):
    load(path, "r+").extend(rows(range(20, 25)))
    if lost_state:
        os.unlink(path / "state")
    repair(path, drop_unflushed=not lost_state)
    assert len(load(path)) == 20
    check_dropped(path / "repair@1/dropped", range(20, 25))


@pytest.mark.parametrize("older", [["state", "schema.yaml"], ["state", "schema.yaml", "id.npy"]])
def test_leaves_that_were_copied_later_than_the_rest_lose_no_row(path, older):
    old = {name: (path / name).read_bytes() for name in older}
    with load(path, "r+") as store:
        store.extend(rows(range(20, 25)))
    for name, data in old.items():
        (path / name).write_bytes(data)
    said = repair(path)
    if "id.npy" in older:
        assert "stated 25 rows where the store had 20" in said
        check_dropped(path / "repair@1/dropped", range(20, 25), but="id")
    else:
        assert numbers_in(load(path)) == list(range(25))


@pytest.mark.parametrize("links", [True, False])
def test_what_is_left_of_a_dropped_leaf_is_kept(path, monkeypatch, links):
    def refuse(*paths):
        raise PermissionError

    if not links:
        monkeypatch.setattr(os, "link", refuse)
    values = np.load(path / "text@values.npy")
    os.unlink(path / "text@entries.npy")
    os.truncate(path / "obs/wide.npy", 4096 + 8)
    repair(path)
    assert np.array_equal(np.load(path / "repair@1/files/text@values.npy"), values)
    assert np.fromfile(path / "repair@1/files/obs/wide.npy", "int32", offset=4096).tolist() == [1, 1]


def test_values_with_no_whole_row_cost_their_leaf_and_not_every_row(path):
    os.truncate(path / "text@values.npy", 4096 + 1)
    assert "Dropped leaf 'text'" in repair(path)
    assert load(path)["id"].tolist() == list(range(1, 21))


def test_a_header_that_counts_too_few_values_costs_no_row(path):
    patch_file(path / "text@values.npy", 0, header := npy.header("|u1", (30,)))
    assert repair(path).startswith("Rebuilt the header of text@values.npy.")
    assert numbers_in(load(path)) == list(range(20))
    assert (path / "repair@1/files/text@values.npy.header").read_bytes() == header


@pytest.mark.parametrize("row", [3, 19])
@pytest.mark.parametrize("word", [0, 1])
def test_a_bad_entry_costs_no_row(path, row, word):
    np.load(path / "text@entries.npy", mmap_mode="r+")[row, word] = 1 << 40
    assert f"Emptied row {row} of leaf 'text'" in repair(path)
    assert load(path).read()["text"] == ["" if n == row else f"é{n}" for n in range(20)]
    assert np.load(path / "repair@1/changed/text@entries.npy")[0, word] == 1 << 40


def test_bad_text_costs_only_its_bad_bytes(path):
    np.load(path / "text@values.npy", mmap_mode="r+")[-1] = 255
    np.load(path / "text@entries.npy", mmap_mode="r+")[4, 0] = 1  # into the middle of the first row's first letter
    assert "`?` for the bad bytes in rows 4 and 19" in repair(path)
    assert load(path).read()["text"] == [{4: "?0?", 19: "é1?"}.get(n, f"é{n}") for n in range(20)]
    assert kept_text(path / "repair@1/changed") == [b"\xa90\xc3", b"\xc3\xa91\xff"]
    assert np.load(path / "repair@1/changed/text@slots.npy").tolist() == [4, 19]


MASKS = {"mask": "bool[3]", "varied": {"dtype": "bool", "shape": [None], "max_shape": [3]}}


def masks(count):
    """Rows with a true bit each, but for the third."""
    dense = (np.arange(count)[:, None] % 3 == np.arange(3)) & (np.arange(count) != 2)[:, None]
    return {"mask": dense, "varied": [row[: n % 3 + 1] for n, row in enumerate(dense)]}


def as_pil_has_them(path):
    for file in [*path.rglob("mask.npy"), *path.rglob("varied@values.npy")]:
        np.memmap(file, np.uint8, offset=4096)[:] *= 255


@pytest.mark.parametrize("sealed", [False, True])
def test_bools_of_255_become_true(tmp_path, sealed):
    path, wanted = tmp_path / "store", masks(5)
    store = md.create(path, MASKS, backend="numpy")
    store.extend(wanted)
    as_pil_has_them(path)
    store.seal() if sealed else store.close()
    assert "Set to True the bad bytes in rows 0 to 1 and 3 to 4 of leaf 'mask'" in repair(path)
    assert picture(path) == (plain(wanted), {}, sealed)
    assert np.array_equal(np.load(path / "repair@1/changed/mask.npy").view("u1"), wanted["mask"][[0, 1, 3, 4]] * 255)
    assert kept_rows(path / "repair@1/changed", "varied")[1].view("u1").tolist() == [0, 255]


@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_bools_of_255_with_any_batch_dims(tmp_path, batch):
    path = tmp_path / "store"
    with md.create(path, {"mask": "bool[4]"}, batch, backend="numpy") as store:
        store["mask"] = True
    as_pil_has_them(path)
    repair(path)
    assert plain(load(path)["mask"]) == plain(np.ones((*batch, 4), bool))


@pytest.mark.parametrize("episodes", [False, True])
def test_bools_of_255_in_a_buffer_that_has_wrapped(tmp_path, episodes):
    path, kind = tmp_path / "buffer", md.EpisodeBuffer if episodes else md.ReplayBuffer
    flags = {"terminated": True, "truncated": False}
    schema = {"obs": MASKS, "next_obs": MASKS, "reward": "float32", **dict.fromkeys(flags, "bool")}
    with kind(path, 5, schema, prioritized=True, backend="numpy") as buffer:
        buffer.extend({"obs": masks(7), "next_obs": masks(7), "reward": np.arange(7), **flags})
        wanted = plain(buffer[:])
    as_pil_has_them(path)
    with pytest.raises(md.FormatError, match="tails/obs/mask.npy.* bool above 1" if episodes else "bool above 1"):
        md.verify(path)
    assert "rows 1 to 4 of leaf ('obs', 'mask')" in repair(path)
    with kind(path, backend="numpy") as buffer:
        assert plain(buffer[:]) == wanted
        assert buffer.add(buffer[0]) == 7
        assert not (buffer.snapshot(tmp_path / "copy").path / "repair@1").exists()


def test_bad_text_and_entries_in_a_buffer_cost_no_row(tmp_path):
    path = tmp_path / "buffer"
    with md.ReplayBuffer(path, 3, {"text": {"dtype": "str", "max_shape": [4]}}, backend="numpy") as buffer:
        buffer.extend({"text": ["aa", "bb", "cc", "dd"]})
    patch_file(path / "text@values.npy", 4096, b"\xff")
    np.load(path / "text@entries.npy", mmap_mode="r+")[1, 1] = 99
    repair(path)
    assert md.ReplayBuffer(path, backend="numpy")[:]["text"] == ["", "cc", "?d"]


def test_a_repair_does_not_seal_in_damage_to_a_buffers_own_files(tmp_path):
    path = tmp_path / "buffer"
    with md.ReplayBuffer(path, 3, prioritized=True, backend="numpy") as buffer:
        buffer.add({"x": 1})
    load(path, "r+").seal()
    patch_file(path / "x.npy", 0, b"?")
    patch_file(path / "@replay/priorities.npy", 4096, b"?")
    with pytest.raises(md.FormatError, match=r"priorities\.npy does not match"):
        md.repair(path)


def test_the_folder_is_private_is_the_users_and_is_no_part_of_the_store(path):
    os.truncate(path / "id.npy", 4096 + 8 * 12)
    (path / "obs/wide.npy").chmod(0o600)
    repair(path)
    assert (path / "repair@1/dropped/obs/wide.npy").stat().st_mode & 0o777 == 0o600
    kept = contents(path / "repair@1")
    store = md.save(path, {"repair@1": {"x": [1]}}, overwrite=True, backend="numpy")
    store.seal()
    assert contents(path / "repair@1") == kept
    shutil.rmtree(path / "repair@1")
    md.verify(path)


def test_without_room_for_the_originals_nothing_is_changed(path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    os.truncate(path / "id.npy", 4096 + 8 * 12)
    before = contents(path)
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"nothing was changed\. Free some space"):
        patch.setattr(system, "write", full)
        md.repair(path)
    assert contents(path) == before
    repair(path)


def test_a_dry_run_needs_no_lock_file_and_no_right_to_write(path, monkeypatch):
    os.unlink(path / "lock")
    os.unlink(path / "id.npy")
    before = contents(path)
    monkeypatch.setattr(os, "access", lambda *arguments: False)
    assert output("repair", str(path), "--dry-run").splitlines() == [
        f"{path}: dry run, so nothing was changed. A repair would report:",
        f"{path}: Dropped leaf 'id', whose file was missing. The originals are kept in repair@1/.",
    ]
    with pytest.raises(PermissionError, match="needs repair"):
        md.repair(path)
    assert contents(path) == before


def test_a_dry_run_of_a_store_that_a_killed_save_set_aside(path):
    os.unlink(path / "id.npy")
    (path.parent / ".store.partial").mkdir()
    path.rename(path.parent / ".store.partial/old")
    assert repair(path).startswith("Put back the store that an interrupted save was replacing. Dropped leaf 'id'")
