"""A store in a download cache such as Hugging Face's, where each file is a link to a blob named for its contents."""

import hashlib
import os
import subprocess

import numpy as np
import pytest
from support.cli import output
from support.disk import contents, load, make, numbers_in
from tensordict import TensorDict

import memmapdict as md


def cached(path):
    """Turn a directory into links to `../../blobs`, and return its new path."""
    blobs, snapshot = path.parent / "blobs", path.parent / "snapshots" / "main"
    blobs.mkdir()
    os.renames(path, snapshot)
    for file in [found for found in snapshot.rglob("*") if found.is_file()]:
        blob = file.replace(blobs / hashlib.sha256(file.read_bytes()).hexdigest())
        file.symlink_to(os.path.relpath(blob, file.parent))
    return snapshot


@pytest.fixture
def path(tmp_path):
    with make(tmp_path / "store", 5) as store:
        store.seal()
    return cached(tmp_path / "store")


def test_it_is_read_in_every_way(path, tmp_path):
    md.verify(path)
    for store in (load(path), md.concat([path], backend="numpy"), md.convert(path, tmp_path / "new", backend="numpy")):
        assert numbers_in(store) == [0, 1, 2, 3, 4]
    assert md.open(path, io="pread")[[4]]["id"] == 5 and "int64" in output("info", str(path))


def test_it_is_copied_to_be_written(path, tmp_path):
    (tmp_path / "blobs" / os.path.basename(os.readlink(path / "@checksums"))).write_bytes(b"")
    before = contents(tmp_path / "blobs")
    with pytest.raises(PermissionError, match=r"links to .*blobs.* Copy it with md\.convert"):
        load(path, "r+")
    md.convert(path, tmp_path / "mine").set_at_("id", 9, 0)
    assert contents(tmp_path / "blobs") == before


def test_it_is_copied_to_be_repaired(path, tmp_path):
    os.truncate(path / "id.npy", 4096 + 8 * 3)
    before = contents(tmp_path / "blobs")
    with pytest.raises(PermissionError, match=r"Fetch it again.*`cp -rL`, and repair the copy"):
        md.repair(path)
    subprocess.run(["cp", "-rL", path, tmp_path / "mine"], check=True)
    md.repair(tmp_path / "mine")
    assert numbers_in(load(tmp_path / "mine")) == [0, 1, 2] and contents(tmp_path / "blobs") == before


@pytest.mark.parametrize("name", ["id.npy", "obs", "state"])
@pytest.mark.parametrize("folder", ["elsewhere", "blobs/deeper"])
def test_any_other_link_out_is_refused(path, tmp_path, name, folder):
    (tmp_path / folder).mkdir()
    target = (path / name).resolve().rename(tmp_path / folder / name)
    (path / name).unlink(missing_ok=True)
    (path / name).symlink_to(target)
    with pytest.raises(md.FormatError, match="leads out of the directory"):
        load(path)


def test_a_buffer_is_sampled_and_copied(tmp_path):
    with md.EpisodeBuffer(tmp_path / "buffer", 4, prioritized=True) as buffer:
        buffer.extend({"obs": [1, 2], "next_obs": [2, 3], "reward": 1.0, "terminated": False, "truncated": False})
    buffer = md.EpisodeBuffer(cached(tmp_path / "buffer"), backend="numpy")
    step = buffer[0]
    for write in (buffer.clear, lambda: buffer.add(step), lambda: buffer.update_priority([0], 1)):
        with pytest.raises(PermissionError, match=r"snapshot\(\)"):
            write()
    buffer.snapshot(tmp_path / "mine").add(step)
    for batch in (buffer.sample(8), md.EpisodeBuffer(tmp_path / "mine", backend="numpy").sample(8)):
        assert (batch["next_obs"] == batch["obs"] + 1).all()


def test_files_that_a_schema_describes_are_read(tmp_path):
    (tmp_path / "raw").mkdir()
    np.arange(3).tofile(tmp_path / "raw" / "x.bin")
    (tmp_path / "raw" / "schema.yaml").write_text("fields: {x: {dtype: int64, file: x.bin}}")
    path = cached(tmp_path / "raw")
    assert load(path)["x"].tolist() == [0, 1, 2]
    with pytest.raises(PermissionError, match="links to"):
        load(path, "r+")


def test_a_path_that_goes_up_keeps_the_links_after_that(tmp_path, monkeypatch):
    (tmp_path / "deep" / "here").mkdir(parents=True)
    (tmp_path / "here").symlink_to("deep/here")
    np.save(tmp_path / "blob.npy", [1, 2])
    (tmp_path / "deep" / "name.npy").symlink_to("../blob.npy")
    monkeypatch.chdir(tmp_path / "here")
    for spelling in ("../name.npy", "../../deep//name.npy", tmp_path / "here" / ".." / "name.npy"):
        assert load(spelling).path == tmp_path / "deep" / "name.npy"


def test_a_folder_of_arrays_is_not_written_through_its_links(tmp_path):
    (tmp_path / "arrays").mkdir()
    for name in "ab":
        np.save(tmp_path / "arrays" / f"{name}.npy", [0])
    path = cached(tmp_path / "arrays")
    with pytest.raises(PermissionError, match=r"a\.npy is a link .* Convert it"):
        load(path, "r+")
    assert load(path)["b"].tolist() == [0]


def test_a_tensordict_directory_is_read(tmp_path):
    TensorDict({"g": {"x": [1, 2]}}, [2]).memmap(tmp_path / "td")
    assert load(cached(tmp_path / "td"))["g", "x"].tolist() == [1, 2]
