"""A zstd leaf gets its dictionary while handles are open, and damage to its rows is named."""

import os
import shutil

import numpy as np
import pytest

import memmapdict as md

FIELDS = {"obs": {"dtype": "uint8", "shape": [1024], "codec": "zstd"}}


def frames(count, seed=0):
    """Noise that all rows share, which only a dictionary can take out."""
    rows = np.tile(np.random.default_rng(seed).integers(0, 256, 1024, np.uint8), (count, 1))
    rows[:, :8] = np.arange(count, dtype=np.int64)[:, None].view(np.uint8)
    return rows


def dictionary(path):
    return np.load(path / "obs@dictionary.npy").tobytes()


def stored_sizes(path):
    return np.load(path / "obs@entries.npy")[:, 1]


def test_handles_that_were_open_before_the_dictionary_go_on_reading_and_writing(tmp_path):
    path, rows = tmp_path / "store", frames(8000)
    writer = md.create(path, FIELDS, backend="numpy")
    writer.extend({"obs": rows[:3]})
    reader, other = md.open(path, backend="numpy"), md.open(path, "r+", backend="numpy")
    assert (reader[:]["obs"][:] == rows[:3]).all() and not dictionary(path)
    other.extend({"obs": rows[3:5]})
    writer.extend({"obs": rows[5:4000]})
    first = dictionary(path)
    other.extend({"obs": rows[4000:]})
    other.close()
    reader.refresh()
    assert (reader[np.arange(8000)]["obs"] == rows).all() and dictionary(path) == first != b""
    assert stored_sizes(path)[:5].min() > 1000 and stored_sizes(path)[5:].max() < 100


def test_a_handle_keeps_its_dictionary_when_the_store_is_replaced(tmp_path):
    md.save(tmp_path / "store", {"obs": frames(4000)}, codec="zstd")
    old = md.open(tmp_path / "store", backend="numpy")
    md.save(tmp_path / "store", {"obs": frames(4000, 1)}, codec="zstd", overwrite=True)
    assert (old[np.arange(9)]["obs"] == frames(9)).all()


def test_a_sealed_store_gets_no_dictionary_from_a_write_that_it_refuses(tmp_path):
    store = md.save(tmp_path / "store", {"obs": frames(2)}, codec="zstd")
    store.seal()
    for _ in range(20):
        with pytest.raises(PermissionError, match="sealed"):
            store.extend({"obs": frames(200)})
    assert not dictionary(tmp_path / "store")


@pytest.mark.parametrize(
    "name, error", [("values", "row 0 of 'obs' is damaged"), ("dictionary", "dictionary of 'obs'")]
)
def test_a_flipped_bit_is_named(tmp_path, name, error):
    md.save(tmp_path / "store", {"obs": frames(4000)}, codec="zstd").close()
    with open(tmp_path / f"store/obs@{name}.npy", "r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, 4096 + 12)[0] ^ 1]), 4096 + 12)
    with pytest.raises(md.FormatError, match=error):
        md.open(tmp_path / "store")[np.array([0])]


def test_the_dictionary_of_another_store_gives_no_values(tmp_path):
    for seed in range(2):
        md.save(tmp_path / f"{seed}", {"obs": frames(4000, seed)}, codec="zstd").close()
    shutil.copy(tmp_path / "1/obs@dictionary.npy", tmp_path / "0")
    with pytest.raises(md.FormatError, match="row 7 of 'obs' is damaged"):
        md.open(tmp_path / "0")[np.array([7])]
