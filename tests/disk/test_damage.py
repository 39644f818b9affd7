"""Damage is named at open or by `verify`, and `repair` keeps all that it can be sure of."""

import io
import os
import shutil
import sys
import tracemalloc

import numpy as np
import pytest
import tqdm
from support.disk import contents, flip, load, make, numbers_in, patch_file, picture, row, rows, without_syncs

import memmapdict as md
from memmapdict.disk import state

FILES = {
    "id.npy": "'id'",
    "obs/wide.npy": "'wide'",
    "boxes@entries.npy": "'boxes'",
    "boxes@values.npy": "'boxes'",
    "text@values.npy": "'text'",
}
KEPT = " The originals are kept in repair@1/."


@pytest.fixture
def path(tmp_path):
    """A store of 100 rows, with no spare room."""
    with without_syncs():
        md.save(tmp_path / "store", make(tmp_path / "model", 100), backend="numpy")
        yield tmp_path / "store"


def halve(file):
    os.truncate(file, 4096 + (os.path.getsize(file) - 4096) // 2)


def refused(path, match, *calls):
    before = contents(path)
    for call in calls or (load, lambda path: load(path, "r+"), md.verify):
        with pytest.raises(md.FormatError, match=match):
            call(path)
    assert contents(path) == before


def repaired(path, **options):
    """What a repair and its dry run say. It leaves nothing for a second one, and a store that takes rows."""
    before, foretold = contents(path), md.repair(path, dry_run=True, **options)
    assert contents(path) == before
    notes = md.repair(path, **options)
    assert notes == foretold
    assert md.repair(path) == []
    copy = shutil.copytree(path, path.parent / "copy")
    with load(copy, "r+") as store:
        store.unseal()
        length = len(store)
        store.extend(store[[0] * min(length, 1)])
    assert len(load(copy)) == length + min(length, 1)
    md.verify(copy)
    shutil.rmtree(copy)
    assert notes[-1].endswith(KEPT)
    return [note.removesuffix(KEPT) for note in notes]


def test_looking_at_a_sound_store_changes_nothing(path):
    before = contents(path)
    load(path).read()
    load(path, "r+").close()
    md.verify(path)
    assert md.repair(path) == md.repair(path, drop_unflushed=True) == []
    assert contents(path) == before


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("harm", [os.unlink, lambda file: os.truncate(file, 100)], ids=["deleted", "emptied"])
def test_a_leaf_with_nothing_left_is_named_and_dropped(path, name, harm):
    harm(path / name)
    refused(path, name)
    [note] = repaired(path)
    assert note.startswith("Dropped leaf")
    assert FILES[name] in note
    assert (len(load(path)), len(load(path).schema.fields)) == (100, 4)


@pytest.mark.parametrize(("name", "kept"), list(zip(FILES, [50, 50, 50, 50, 51], strict=True)))
def test_a_file_cut_to_half_is_named_and_its_whole_rows_kept(path, name, kept):
    reader, writer, sizes = load(path), load(path, "r+"), {name: len(v[0]) for name, v in contents(path).items() if v}
    halve(path / name)
    refused(path, f"{name}: leaf .*{FILES[name]}")
    [note] = repaired(path)
    assert note.startswith(f"Dropped rows {kept} to 99")
    assert numbers_in(load(path)) == list(range(kept))
    assert len(np.load(path / "id.npy")) == kept
    assert all(os.path.getsize(path / other) >= sizes[other] for other in FILES if other != name)
    assert reader["obs", "odd"].all()
    for write in (lambda: writer.append(row(1)), lambda: writer.set_at_("id", 0, 0)):
        with pytest.raises(md.FormatError, match="was replaced"):
            write()


@pytest.mark.parametrize("name", ["id.npy", "text@values.npy"])
@pytest.mark.parametrize("count", [1, 300])
def test_a_file_cut_after_opening_is_not_padded_by_growth(path, name, count):
    store = load(path, "r+")
    halve(path / name)
    with pytest.raises(md.FormatError, match=name):
        store.extend(rows(range(count)))
    refused(path, name)


@pytest.mark.parametrize(
    "harm",
    [
        os.unlink,
        lambda file: os.truncate(file, 100),
        lambda file: patch_file(file, 0, bytes(256)),
        lambda file: flip(file, 8 * state.COMMITTED, 3),
        lambda file: flip(file, 12),
        lambda file: shutil.copy(file.parent.parent / "model" / "state", file),
    ],
    ids=["deleted", "cut", "zeroed", "length", "version", "another store's"],
)
def test_a_lost_state_is_rebuilt(path, harm):
    before = picture(path)
    harm(path / "state")
    refused(path, "state")
    [note] = repaired(path)
    assert "Rebuilt state, with the 100 rows" in note
    assert picture(path) == before


def test_an_unfinished_build_is_not_made_to_look_complete(path):
    (path / "@build").touch()
    flip(path / "state", 8 * state.UNFINISHED)
    refused(path, "has not finished", md.repair)
    os.unlink(path / "state")
    refused(path, "has not finished", md.repair)


def test_what_a_later_version_wrote_is_left_alone(path):
    patch_file(path / "state", 8, b"\x02")
    refused(path, "newer", load, md.repair)


@pytest.mark.parametrize(
    "harm", [os.unlink, lambda file: file.write_text("fields: {"), lambda file: file.write_text("")]
)
def test_a_lost_schema_cannot_be_repaired(path, harm):
    harm(path / "schema.yaml")
    refused(path, "schema.yaml", load, md.verify, md.repair)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("sealed", [False, True])
def test_a_damaged_header_is_rebuilt(path, name, sealed):
    if sealed:
        load(path, "r+").seal()
    before = picture(path)
    patch_file(path / name, 0, bytes(512))
    refused(path, name)
    assert repaired(path) == [f"Rebuilt the header of {name}."]
    assert picture(path) == before


@pytest.mark.parametrize("other", [np.arange(2000), np.arange(2000.0), np.zeros((100, 50))])
def test_another_array_in_a_leafs_place_is_not_passed_off_as_rows(path, other):
    np.save(path / "id.npy", other)
    refused(path, "Was the file replaced", load, md.repair)


@pytest.mark.parametrize(("name", "kept"), [("id.npy", 101), ("state", 105)])
def test_files_copied_at_different_times(path, name, kept):
    with load(path, "r+") as store:
        store.append(row(100))
        store.flush()
        old = (path / name).read_bytes()
        store.extend(rows(range(101, 105)))
    (path / name).write_bytes(old)
    refused(path, "copied at different times")
    assert len(repaired(path)) == 1
    assert numbers_in(load(path)) == list(range(kept))


def test_losing_only_spare_room_loses_no_row(path):
    load(path, "r+").append(row(100))
    os.truncate(path / "id.npy", 4096 + 8 * 101)
    refused(path, "id.npy")
    assert "No row was in it" in repaired(path)[0]
    assert numbers_in(load(path)) == list(range(101))


def test_unflushed_rows_are_dropped_only_when_asked(path):
    load(path, "r+").extend(rows(range(100, 110)))
    assert md.repair(path) == []
    assert repaired(path, drop_unflushed=True) == ["Dropped rows 100 to 109, which were added after the last flush."]


@pytest.mark.parametrize(
    ("name", "offset", "data", "cause"),
    [
        ("boxes@entries.npy", 16 * 7, (1 << 40).to_bytes(8, "little"), "points outside"),
        ("boxes@entries.npy", 16 * 7 + 8, b"\xff" * 8, "points outside"),
        ("boxes@entries.npy", 16 * 7 + 8, (1 << 62).to_bytes(8, "little"), "points outside"),
        ("text@values.npy", 3 * 7, b"\xff", "not UTF-8"),
        ("obs/odd.npy", 7, b"\x03", "bool above 1"),
    ],
)
def test_a_row_that_cannot_be_right_is_named_and_costs_no_other(path, name, offset, data, cause):
    patch_file(path / name, 4096 + offset, data)
    refused(path, f"{cause}.* in row 7$", md.verify, lambda path: md.verify(md.concat([path], backend="numpy")))
    [note] = repaired(path)
    assert "row 7 of leaf" in note
    assert numbers_in(load(path)[8:]) == list(range(8, 100))


@pytest.mark.parametrize(
    ("name", "offset", "named"),
    [
        ("obs/wide.npy", 1200 * 41 + 5, r"\('obs', 'wide'\) does not match its checksums in row 41$"),
        ("id.npy", 8 * 41, "'id' does not match its checksums in rows 32 to 63$"),
        ("boxes@values.npy", 1591, "'boxes' does not match its checksums in rows 96 to 99$"),
    ],
)
def test_one_flipped_bit_in_a_sealed_store(path, name, offset, named):
    store = load(path, "r+")
    store.seal()
    flip(path / name, 4096 + offset)
    store.seal()
    refused(path, named, md.verify, lambda path: md.verify(store[:1]))
    refused(path, "checksums cannot restore it", md.repair)
    os.unlink(path / "@checksums")
    refused(path, "@checksums is missing", md.verify)
    assert repaired(path) == ["Unsealed the store, because @checksums was missing or damaged."]


def test_no_flipped_bit_changes_what_a_sealed_store_holds_unseen(tmp_path):
    path = tmp_path / "store"
    md.save(path, {"x": np.arange(12, dtype=np.uint8), "t": ["ab"] * 12}, attrs={"a": 1}, backend="numpy").seal()
    before = picture(path)[:2]
    for file in path.iterdir():
        size = file.stat().st_size
        for offset in [*range(0, min(size, 130), 3), *range(4096, size, 5)]:
            flip(file, offset, offset % 8)
            try:
                md.verify(path)
                assert picture(path)[:2] == before, (file.name, offset)
            except (md.FormatError, RuntimeWarning):
                pass
            flip(file, offset, offset % 8)


def test_a_sealed_store_refuses_every_write_until_unsealed(path):
    store, other = load(path, "r+"), load(path, "r+")
    other.set_at_("id", 1, 0)
    store.seal()
    writes = [
        lambda: other.set_at_("text", "x", 0),
        lambda: other.set_at_("id", 1, 0),
        lambda: other.append(row(0)),
        lambda: other.attrs.update(a=1),
        lambda: other.rename_key_("id", "number"),
    ]
    before = contents(path)
    for write in writes:
        with pytest.raises(PermissionError, match="sealed"):
            write()
    assert not other["id"].flags.writeable
    other.flush()
    assert contents(path) == before
    with pytest.raises(PermissionError, match="read-only"):
        load(path).unseal()
    store.unseal()
    for write in writes:
        write()
    assert not (path / "@checksums").exists()


def test_a_sealed_store_that_is_cut_back_is_unsealed(path):
    load(path, "r+").seal()
    halve(path / "id.npy")
    assert [note.split()[0] for note in repaired(path)] == ["Dropped", "Unsealed"]
    assert numbers_in(load(path)) == list(range(50))


@pytest.mark.parametrize("batch", [(), (0,), (3, 2), (3, 0)])
def test_every_kind_of_batch_size(tmp_path, batch):
    path = tmp_path / "store"
    md.create(path, {"x": "bool[2]", "none": "int8[0]", "t": "str", "v": "bool[null]"}, batch, backend="numpy").seal()
    md.verify(path)
    os.unlink(path / "state")
    assert len(md.repair(path)) == 1
    assert load(path).batch_size == batch
    assert (path / "@checksums").exists()


def test_a_ring_is_checked_by_position_and_never_cut(tmp_path):
    path = tmp_path / "ring"
    with md.ReplayBuffer(path, 4, backend="numpy") as ring:
        ring.extend({"b": np.zeros((6, 300), bool)})
    load(path, "r+").seal()
    patch_file(path / "b.npy", 0, b"?")
    assert md.repair(path) == [f"Rebuilt the header of b.npy.{KEPT}"]
    patch_file(path / "b.npy", 4096, b"\x02")
    refused(path, "(?s)checksums in row 2\n.*bool above 1 in row 2$", md.verify)
    halve(path / "b.npy")
    refused(path, "A ring cannot be cut back", md.repair)
    os.unlink(path / "state")
    refused(path, "slot order", md.repair)


@pytest.mark.parametrize("name", ["id.npy", "obs", "state", "text@values.npy"])
def test_a_link_out_of_the_directory_is_refused(path, name):
    shutil.move(path / name, path.parent / "outside")
    os.symlink(path.parent / "outside", path / name)
    refused(path, "leads out of the directory")


@pytest.mark.parametrize("name", ["id.npy", "state", "schema.yaml"])
@pytest.mark.parametrize("put", [os.mkfifo, os.mkdir, lambda file: os.symlink(file, file)], ids=["fifo", "dir", "loop"])
def test_what_is_no_file_is_refused_without_waiting(path, name, put):
    os.unlink(path / name)
    put(path / name)
    refused(path, name)


@pytest.mark.parametrize("terminal", [False, True])
def test_sealing_takes_little_memory_and_shows_a_bar_only_on_a_terminal(tmp_path, monkeypatch, terminal):
    store = md.create(tmp_path / "store", {"x": "bool[32000000]"}, 1, sparse=True, backend="numpy")
    screen, bar = io.StringIO(), tqdm.tqdm
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(bar, "monitor_interval", 0)
    monkeypatch.setattr(tqdm, "tqdm", lambda **options: bar(**{**options, "delay": 0}))
    tracemalloc.start()
    store.seal()
    md.verify(store)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8_000_000
    assert ("sealing" in screen.getvalue(), "verifying" in screen.getvalue()) == (terminal, terminal)


def test_a_schema_that_is_cut_short_never_loses_a_leaf(path):
    whole, keys = (path / "schema.yaml").read_bytes(), list(load(path).schema.fields)
    end = whole.rindex(b"\n...")
    for size in range(end):
        (path / "schema.yaml").write_bytes(whole[:size])
        with pytest.raises(md.FormatError):
            load(path)
    (path / "schema.yaml").write_bytes(whole[: whole.rindex(b"\n", 0, end) + 1])
    refused(path, "cut short: it has no field for .*npy", load, md.verify, md.repair)
    (path / "schema.yaml").write_bytes(whole[:end])
    assert list(load(path).schema.fields) == keys


def test_a_file_that_is_cut_inside_its_header_names_its_leaf(path):
    os.truncate(path / "text@values.npy", 2000)
    refused(path, "leaf 'text'")


def test_np_save_over_a_leaf_is_not_taken_for_a_short_copy(path):
    np.save(path / "id.npy", np.load(path / "id.npy"))
    refused(path, "leaf 'id'.*Was the file replaced")
