"""Files of other formats in a bucket, which unlike a web server can be listed."""

import json
import pickle

import numpy as np
import pytest
from safetensors.numpy import save_file

import memmapdict as md

ROWS = np.arange(72, dtype="f4").reshape(12, 2, 3)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.mark.parametrize("suffix", ["npy", "safetensors"])
def test_shards_join_and_convert_in_natural_order(s3, folder, suffix):
    for at in range(12):
        if suffix == "npy":
            np.save(folder / f"part_{at}.npy", ROWS[at : at + 1])
        else:
            save_file({"data": ROWS[at : at + 1]}, folder / f"part_{at}.safetensors")
    (folder / "README.md").write_text("Twelve parts.")
    url, options = s3.upload(folder), {"storage_options": s3.options, "backend": "numpy"}
    for source in (f"{url}/part_", f"{url}/*.{suffix}"):
        assert np.array_equal(md.concat(source, **options).read()["data"], ROWS)
        assert np.array_equal(md.convert(source, "out", overwrite=True, **options)["data"], ROWS)
    assert np.array_equal(pickle.loads(pickle.dumps(md.stack(url, **options)))[[11, 2]]["data"], ROWS[[11, 2], None])
    assert md.convert(url, "steps", episodes=True, **options)["episode"].tolist() == list(range(12))
    with pytest.raises(FileNotFoundError, match="end it with"):
        md.convert(f"{url}/pa", "other", **options)
    with pytest.raises(FileNotFoundError, match="gone"):
        md.convert(f"{url}/gone", "other", **options)


def test_a_folder_of_arrays_is_one_table(s3, folder):
    (folder / "obs").mkdir()
    np.save(folder / "obs/a+b %.npy", ROWS)
    np.save(folder / "label.npy", np.arange(12))
    url, options = s3.upload(folder), {"storage_options": s3.options, "backend": "numpy"}
    for store in (md.open(url, **options), md.convert(f"{url}/", "out", **options)):
        assert store.schema == md.open(folder).schema
        assert np.array_equal(store[[7, 1]]["obs"]["a+b %"], ROWS[[7, 1]])


def test_stores_convert_and_their_groups_do_not_open(s3, folder):
    for at in range(2):
        md.save(folder / f"run_{at}", {"obs": {"x": ROWS[at * 6 :][:6]}}).close()
    url, options = s3.upload(folder), {"storage_options": s3.options, "backend": "numpy"}
    for source in (url, f"{url}/run_", f"{url}/run_{{0,1}}"):
        assert np.array_equal(md.convert(source, "out", overwrite=True, **options)["obs", "x"], ROWS)
    with pytest.raises(md.FormatError, match="is a group of the store"):
        md.open(f"{url}/run_0/obs", **options)
    with pytest.raises(md.FormatError, match=r"md\.concat"):
        md.open(url, **options)


def test_a_checkpoint_is_found_by_any_index_and_exported_through_faults(s3, proxy, folder):
    tensors = {"a": np.arange(400_000), "b": ROWS}
    for name, tensor in tensors.items():
        save_file({name: tensor}, folder / f"{name}.safetensors")
    index = {"weight_map": {name: f"{name}.safetensors" for name in tensors}}
    (folder / "vae.safetensors.index.json").write_text(json.dumps(index))
    url = s3.upload(folder)
    proxy.script(503, "cut", when=lambda request: request.range and request.range[0] >= 1 << 20)
    md.export(url, "all.npz", storage_options=proxy.options)
    assert proxy.totals().faults == 2
    with np.load("all.npz") as arrays:
        assert all(np.array_equal(arrays[name], tensor) for name, tensor in tensors.items())
