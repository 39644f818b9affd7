"""`verify`, `seal` and `repair` of leaves with a codec, and opening them after a power loss."""

import itertools
import os
import shutil
import tracemalloc

import numpy as np
import pytest
from support.compressed_stores import TRAINED, emptied, entries, fill, lose, make, rows, spoil, using_dictionary, writer
from support.disk import contents, flip, load, patch_file, without_syncs

import memmapdict as md
from memmapdict.compression.rows import checksum
from memmapdict.disk import npy, scan

RING = 16
both = pytest.mark.parametrize("capacity", [None, RING], ids=["store", "ring"])
DICTIONARY = "frame@dictionary.npy"


@pytest.fixture(autouse=True)
def _quick():
    with without_syncs():
        yield


@pytest.fixture
def path(tmp_path, capacity):
    """Of 20 rows, a ring has those from 4 on."""
    return make(tmp_path / "store", 20, capacity)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with without_syncs():
        return make(tmp_path_factory.mktemp("model") / "store", TRAINED)


@pytest.fixture
def trained(tmp_path, model):
    assert 0 < using_dictionary(model)[0] < TRAINED - 10
    return shutil.copytree(model, tmp_path / "store")


def repair(path, capacity=None, **options):
    """What a repair says, and so its dry run. It leaves a store that verifies, and takes rows."""
    before, foretold = contents(path), md.repair(path, dry_run=True, **options)
    assert contents(path) == before
    assert md.repair(path, **options) == foretold
    assert md.repair(path) == []
    copy = shutil.copytree(path, path.parent / "copy")
    with writer(copy, capacity) as handle:
        handle.extend({key: value for key, value in rows([70, 71]).items() if (key,) in handle.schema.fields})
    md.verify(copy)
    assert load(copy)[-2:].read()["text"] == ["é70", "é71"]
    shutil.rmtree(copy)
    return " ".join(foretold)


def findings(path):
    with pytest.raises(md.FormatError) as caught:
        md.verify(path)
    return [finding.partition(": leaf ")[2] for finding in caught.value.findings]


@both
@pytest.mark.parametrize("key", ["frame", "text"])
def test_a_flipped_bit_is_named_and_its_row_is_kept_and_emptied(path, capacity, key):
    spoil(path, key, 7)
    start, size = entries(path, key)[7, :2]
    damaged, row = np.load(path / f"{key}@values.npy")[start : start + size], 3 if capacity else 7
    assert findings(path) == [f"'{key}' has bytes that do not match their checksum in row {row}"]
    assert repair(path, capacity).startswith(f"{'Zeroed' if key == 'frame' else 'Emptied'} row {row} of leaf '{key}'")
    assert emptied(path) == {key: [row]}
    assert np.array_equal(np.load(path / f"repair@1/changed/{key}@values.npy"), damaged)


@pytest.mark.parametrize("capacity", [RING])
@pytest.mark.parametrize("key", ["text", "boxes"])
@pytest.mark.parametrize("column", range(4))
def test_any_wrong_number_in_an_entry_is_found(path, capacity, key, column):
    for slot, number in zip(range(4, 8), [0, -1, 1 << 40, entries(path, key)[7, column] + 1], strict=True):
        entries(path, key)[slot, column] = number
    assert findings(path)
    repair(path, capacity)
    assert emptied(path) == {key: [0, 1, 2, 3]}


@pytest.mark.parametrize("capacity", [None])
def test_a_row_with_the_right_checksum_must_decode_too(path):
    lose(path, "frame", 2)
    entries(path, "frame")[2, 2] = checksum(bytes(int(entries(path, "frame")[2, 1])))
    assert findings(path) == ["'frame' has bytes that do not decode in row 2"]
    repair(path)
    assert emptied(path) == {"frame": [2]}


@both
def test_an_edited_schema_is_not_taken_for_damage_to_every_row(path):
    (path / "schema.yaml").write_text((path / "schema.yaml").read_text().replace("[128]", "[127]"))
    with pytest.raises(md.FormatError, match=r"none decodes as int32\[127\].*Nothing was changed"):
        md.repair(path)


@pytest.mark.parametrize("capacity", [None])
def test_values_that_are_cut_end_a_store(path):
    os.truncate(path / "frame@values.npy", 4096 + entries(path, "frame")[12, 0] + 5)
    assert repair(path).startswith("Dropped rows 12 to 19, which frame@values.npy")
    assert (len(load(path)), emptied(path)) == (12, {})
    assert len(np.load(path / "repair@1/dropped/frame@values.npy")) == 5
    os.unlink(path / "frame@values.npy")
    assert repair(path).startswith("Dropped leaf 'frame'")
    assert (path / "repair@2/files" / DICTIONARY).exists()
    assert not (path / DICTIONARY).exists()


@pytest.mark.parametrize("capacity", [RING])
@pytest.mark.parametrize("size", [None, 100, 4096 + 3, 4096 + 60])
def test_a_ring_keeps_the_rows_that_its_values_still_have(path, capacity, size):
    stops = np.roll(entries(path, "boxes")[:, :2].sum(axis=1), -4)
    os.truncate(path / "boxes@values.npy", size) if size else os.unlink(path / "boxes@values.npy")
    with pytest.raises(md.FormatError, match="boxes@values"):
        md.verify(path)
    repair(path, capacity)
    assert emptied(path) == {"boxes": np.flatnonzero(4096 + stops > (size or 0)).tolist()}


@both
@pytest.mark.parametrize("name", ["frame@entries.npy", "frame@values.npy"])
def test_a_damaged_header_costs_no_row(path, capacity, name):
    patch_file(path / name, 0, bytes(40))
    assert repair(path, capacity).startswith(f"Rebuilt the header of {name}.")
    assert emptied(path) == {}


@both
def test_nor_does_a_header_that_is_behind_the_values(path, capacity):
    patch_file(path / "frame@values.npy", 0, npy.header("|u1", (100,)))
    assert repair(path, capacity).startswith("Rebuilt the header of frame@values.npy.")
    assert emptied(path) == {}


@pytest.mark.parametrize("header", [bytes(40), npy.header("|u1", (0,)), npy.header("|u1", (99,))], ids=range(3))
def test_nor_does_the_header_of_a_dictionary(trained, header):
    patch_file(trained / DICTIONARY, 0, header)
    assert findings(trained)
    assert repair(trained).startswith(f"Rebuilt the header of {DICTIONARY}.")
    assert emptied(trained) == {}


@pytest.mark.parametrize(
    "harm",
    [os.unlink, lambda file: flip(file, 4200), lambda file: os.truncate(file, 4200), lambda file: os.truncate(file, 9)],
    ids=["deleted", "flipped", "cut", "emptied"],
)
def test_rows_that_never_used_a_lost_dictionary_stay(trained, harm):
    needing = using_dictionary(trained)
    harm(trained / DICTIONARY)
    left = (trained / DICTIONARY).read_bytes() if harm is not os.unlink else None
    with pytest.raises(md.FormatError, match=DICTIONARY):
        md.verify(trained)
    said = repair(trained)
    assert f"Zeroed rows {needing[0]:,} to {TRAINED - 1:,} of leaf 'frame'" in said
    assert "Dropped the dictionary of leaf 'frame'" in said
    assert emptied(trained) == {"frame": needing}
    assert left is None or (trained / "repair@1/files" / DICTIONARY).read_bytes() == left


def test_a_seal_covers_the_dictionary(trained):
    load(trained, "r+").seal()
    assert md.repair(trained) == []
    flip(trained / DICTIONARY, 4200)
    assert findings(trained)[0] == "'frame' does not match its checksums in its dictionary"
    with pytest.raises(md.FormatError, match="Nothing was changed"):
        md.repair(trained)
    os.unlink(trained / DICTIONARY)
    assert "Unsealed the store" in repair(trained)


@both
def test_a_seal_does_not_bless_a_damaged_row(path):
    spoil(path, "text", 7)
    load(path, "r+").seal()
    assert len(findings(path)) == 1


def test_memory_is_bounded_whatever_rows_expand_to_or_entries_claim(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "WINDOW_BYTES", 1 << 18)
    monkeypatch.setattr(scan, "CHUNK_BYTES", 1 << 18)
    data = np.zeros((200, 1 << 16), np.uint8)
    data[100:] = np.random.default_rng(0).integers(0, 256, (100, 1 << 16), np.uint8)
    with md.create(tmp_path / "store", {"x": {"dtype": "uint8", "shape": [1 << 16], "codec": "zstd"}}) as store:
        store.extend({"x": data})
    entries(tmp_path / "store", "x")[0, 1] = 100 << 16
    tracemalloc.start()
    try:
        assert findings(tmp_path / "store") == ["'x' has bytes that do not match their checksum in row 0"]
        assert tracemalloc.get_traced_memory()[1] < 1 << 21
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("capacity", [RING])
def test_a_writer_causes_no_false_alarm(path, capacity, monkeypatch):
    """Between each look at the entries and at their values, rows are rewritten until their space has been reused."""
    buffer, real, numbers = writer(path, capacity), scan.spans, itertools.count(20)

    def overtaken(file, starts, stops):
        before = list(real(file, starts, stops))
        while file.path.endswith("frame@values.npy") and list(real(file, starts, stops)) == before:
            buffer.update(range(4, 20), {"frame": rows([next(numbers) for _ in range(RING)])["frame"]})
        return real(file, starts, stops)

    monkeypatch.setattr(scan, "spans", overtaken)
    md.verify(path)
    assert next(numbers) > 20


def episodes(path):
    """Steps 2, 5 and 8 end episodes."""
    schema = {"obs": "int16[null]", "reward": "float32", "terminated": "bool", "truncated": "bool"}
    buffer = md.EpisodeBuffer(path, 8, schema, codec={"obs": "zstd"}, backend="numpy")
    for step in range(9):
        ends = {"terminated": step % 3 == 2, "truncated": False}
        buffer.add({"obs": [step + 1], "reward": 0, "next_obs": [step + 2], **ends})
    return buffer


def last_observations(path):
    with md.EpisodeBuffer(path, backend="numpy") as buffer:
        return [row.tolist() for row in buffer[:]["next_obs"][1::3]]


def test_last_observations_are_checked_if_a_step_uses_them(tmp_path):
    episodes(path := tmp_path / "buffer").close()
    used = np.load(path / "@replay/links.npy")[[2, 5, 0], 2]
    tails = entries(path, "@replay/tails/obs")
    tails[np.setdiff1d(range(1, len(tails)), used), 1] = 3
    md.verify(path)
    spoil(path, "@replay/tails/obs", used[1])
    assert findings(path) == ["'obs' has bytes that do not match their checksum in last observations"]
    assert md.repair(path)[0].startswith("Emptied last observations of leaf 'obs'")
    assert last_observations(path) == [[4], [], [10]]


def unflushed(tmp_path, flushed, length, capacity=None):
    """A copy of a store that was being written."""
    with writer(tmp_path / "live", capacity) as handle:
        fill(handle, range(flushed))
        handle.flush()
        fill(handle, range(flushed, length))
        return shutil.copytree(tmp_path / "live", tmp_path / "store")


def goes_on(path, kept):
    with pytest.warns(RuntimeWarning, match="was not flushed"), writer(path) as store:
        assert len(store) == kept
        fill(store, range(kept, kept + 30))
    md.verify(path)
    assert (len(load(path)), emptied(path)) == (kept + 30, {})


@pytest.mark.parametrize("repaired", [False, True])
@pytest.mark.parametrize("cut", [False, True])
def test_unflushed_rows_end_where_their_values_were_lost(tmp_path, cut, repaired):
    path = unflushed(tmp_path, 5, 20)
    os.truncate(path / "text@values.npy", 4096 + entries(path, "text")[9, 0] + 1) if cut else lose(path, "text", 9)
    if repaired:
        assert md.repair(path)[0].startswith("Dropped rows 9 to 19, which text@values.npy")
    goes_on(path, 9)


@pytest.mark.parametrize("lost", ["data", "header", "end"])
def test_unflushed_rows_end_where_they_need_a_dictionary_that_was_lost(tmp_path, lost):
    path = unflushed(tmp_path, 5, TRAINED)
    if lost == "end":
        os.truncate(path / DICTIONARY, 4097)
    else:
        patch_file(path / DICTIONARY, *((4096, bytes(100)) if lost == "data" else (0, npy.header("|u1", (0,)))))
    goes_on(path, using_dictionary(path)[0])


@pytest.mark.parametrize("capacity", [None, 2 * TRAINED], ids=["store", "ring"])
def test_accepting_never_drops_a_dictionary_that_flushed_rows_need(tmp_path, capacity):
    path = unflushed(tmp_path, TRAINED, TRAINED + 1, capacity)
    flip(path / DICTIONARY, 4200)
    with pytest.warns(RuntimeWarning, match="was not flushed"), pytest.raises(md.FormatError, match="never reached"):
        writer(path, capacity).flush()
    flip(path / DICTIONARY, 4200)
    with pytest.warns(RuntimeWarning, match="was not flushed"):
        md.verify(path)


def test_accepting_a_ring_empties_the_rows_that_were_lost_and_names_them(tmp_path):
    path = unflushed(tmp_path, 10, 20, RING)
    lose(path, "frame", 5)
    lose(path, "frame", 2)
    os.truncate(path / "boxes@values.npy", 4096 + entries(path, "boxes")[:, :2].sum(axis=1).max() - 1)
    with pytest.warns(RuntimeWarning, match="all rows are in doubt"):
        buffer = writer(path, RING)
    with pytest.warns(RuntimeWarning, match="rows 1 and 14 of 'frame'; row 15 of 'boxes'"):
        buffer.flush()
    md.verify(path)
    assert emptied(path) == {"frame": [1, 14], "boxes": [15]}
    with buffer:
        fill(buffer, range(200))
    assert emptied(path) == {}


def test_and_its_last_observations(tmp_path):
    with episodes(tmp_path / "live"):
        path = shutil.copytree(tmp_path / "live", tmp_path / "buffer")
    lose(path, "@replay/tails/obs", np.load(path / "@replay/links.npy")[5, 2])
    with pytest.warns(RuntimeWarning) as caught:
        md.EpisodeBuffer(path).flush()
    assert "some last observations of 'obs'" in str(caught[-1].message)
    assert last_observations(path) == [[4], [], [10]]
