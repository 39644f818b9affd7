"""`verify` and the command line, on a bucket."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support.cli import error, load, output, parsed, run, save
from support.disk import flip
from support.replay import episodes, step

import memmapdict as md


def flags(options):
    return [word for name, value in options.items() for word in ("--storage-option", f"{name}={value}")]


def test_a_large_store_is_verified_through_faults(s3, proxy, tmp_path):
    text = [f"é{row}" * 300 for row in range(12_000)]
    path = save(tmp_path / "s", {"x": np.arange(6_000_000).reshape(12_000, -1), "text": text})
    output("seal", path)
    flip(path / "x.npy", 4096 + 4000 * 11_999)
    url = s3.upload(path)
    proxy.storm(0.1, (500, 503, "reset", "cut"), in_a_row=1)
    with pytest.raises(md.FormatError) as caught:
        md.verify(url, storage_options=proxy.options)
    assert caught.value.findings == (f"{url}/x.npy: leaf 'x' does not match its checksums in rows 11,990 to 11,999",)
    totals = proxy.totals()
    assert totals.faults and totals.most_in_flight > 4 and totals.requests < 120


def test_a_sealed_buffer_is_verified(s3, tmp_path):
    with episodes(path := tmp_path / "s", 20, prioritized=True) as buffer:
        buffer.extend(step(range(3)))
    output("seal", path)
    md.verify(url := s3.upload(path), storage_options=s3.options)
    s3.objects(url).delete("@replay/links.npy")
    with pytest.raises(md.FormatError, match=r"links\.npy is missing or empty"):
        md.verify(url, storage_options=s3.options)


def test_a_flip_in_any_file_of_a_buffer_is_found_alike(s3, tmp_path):
    path = shutil.copytree(Path(__file__).parents[2] / "stores/v2/episodes-zstd", tmp_path / "s")
    output("seal", path)
    url = s3.upload(path)
    files = [file for file in path.rglob("*.npy") if file.stat().st_size > 4097]  # an empty one has a spare byte
    assert len(files) > 8
    for file in files:
        for status in (1, 0):
            flip(file, 4096)
            s3.objects(url).put(str(file.relative_to(path)), file)
            here = run("check", path)
            assert here.status == status
            assert run("check", url, *flags(s3.options)).err == here.err.replace(str(path), url)


def test_a_prefix_a_folder_and_a_glob_stand_for_stores(s3, tmp_path):
    for number in (10, 2, 1):
        save(tmp_path / f"runs/ep_{number}", {"x": [number]})
    url, given = s3.upload(tmp_path / "runs"), flags(s3.options)
    for source in (f"{url}/ep_", url, f"{url}/ep_*"):
        assert parsed("info", source, *given)["paths"] == [f"{url}/ep_{number}" for number in (1, 2, 10)]
    assert parsed("info", f"{url}/ep_1", *given)["batch_size"] == [1]
    output("merge", f"{url}/ep_", "-o", tmp_path / "merged", *given)
    output("convert", f"{url}/ep_", tmp_path / "converted", *given)
    assert [load(tmp_path / name)["x"].tolist() for name in ("merged", "converted")] == [[1, 2, 10]] * 2
    assert "no store matches" in error("info", f"{url}/none", *given)

    s3.objects(url).delete("ep_2/x.npy")
    done = run("check", f"{url}/ep_", *given)
    assert (done.status, [line.partition(": ")[0] for line in done.out.splitlines()]) == (
        1, [f"{url}/ep_1", f"{url}/ep_10"],
    )  # fmt: skip
    assert "ep_2/x.npy: the file of leaf 'x' is missing" in done.err


def test_a_folder_of_npy_files_is_one_store(s3, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(3))
    np.save(tmp_path / "b.npy", np.ones(3))
    url = s3.upload(tmp_path)
    assert output("show", url, *flags(s3.options)) == output("show", tmp_path)


def test_a_wrong_key_is_not_shown(s3):
    name = next(name for name in s3.options if "secret" in name)
    message = error("info", s3.new_url(), *flags(s3.options | {name: "hunter2"}))
    assert "hunter2" not in message and "403" in message
