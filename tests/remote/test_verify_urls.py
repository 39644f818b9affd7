"""`verify` finds at a URL what it finds on a disk, in the server's own bytes."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.disk import flip, load, make, rows
from support.replay import episodes, step

import memmapdict as md
from memmapdict.disk import scan
from memmapdict.remote import folder
from memmapdict.remote.errors import ChangedError
from memmapdict.remote.urls import locate

FROZEN = Path(__file__).parents[1] / "stores"


def verdict(place):
    try:
        md.verify(place)
    except md.FormatError as error:
        return [finding.replace(str(place), "") for finding in error.findings or [error.problem]]
    return []


def same_verdict(web):
    found = verdict(web.folder / "s")
    assert verdict(f"{web.url}/s") == found
    return found


@pytest.mark.parametrize("name", ["v1/sealed", "v2/trained"])
def test_a_flip_in_any_file_is_found_alike(web, name):
    path = shutil.copytree(FROZEN / name, web.folder / "s")
    if not (path / "@checksums").exists():
        load(path, "r+").seal()
    assert same_verdict(web) == []
    files = [file for file in sorted(path.rglob("*.npy")) if file.stat().st_size > 4096]
    for file in files[:: len(files) // 2 + 1]:
        flip(file, 4096)
        assert file.name in same_verdict(web)[0]
        flip(file, 4096)


def test_rows_that_cannot_be_right_are_named(web):
    make(path := web.folder / "s", 5).close()
    flip(path / "obs/odd.npy", 4096 + 3, 1)
    flip(path / "text@values.npy", 4096 + 3, 7)
    flip(path / "boxes@entries.npy", 4096 + 7, 5)
    assert [finding[-5:] for finding in same_verdict(web)] == ["row 3", "row 0", "row 1"]


@pytest.mark.parametrize("name", ["settings.json", "owners.npy"])
def test_a_buffer_needs_its_files(web, name):
    with episodes(web.folder / "s", 20, prioritized=True) as buffer:
        buffer.extend(step(range(3)))
    os.unlink(web.folder / "s/@replay" / name)
    assert name in same_verdict(web)[0]


def test_the_cache_is_not_believed(web, tmp_path):
    md.save(path := web.folder / "s", {"x": np.arange(9)}, sync=False, backend="numpy").seal()
    store = md.open(f"{web.url}/s", backend="numpy", cache=tmp_path / "cache")
    tags = {}
    web.tag_of = lambda file: tags.setdefault(file.name, f'"{len(tags)}"')  # as when a disk rots
    store.refresh()
    assert store.read()["x"][2] == 2
    flip(path / "x.npy", 4096 + 16)
    assert store.read()["x"][2] == 2
    with pytest.raises(md.FormatError, match="does not match its checksums in rows 0 to 8"):
        md.verify(store)


def test_an_append_that_is_half_copied_is_no_damage(web):
    with make(path := web.folder / "s", 2) as store:
        old = {name: (path / name).read_bytes() for name in ("state", "schema.yaml")}
        store.extend(rows([2]))
    for name, data in old.items():
        (path / name).write_bytes(data)
    assert "different times" in verdict(path)[0]
    assert verdict(f"{web.url}/s") == []


def test_raw_files_are_checked_for_bools(web):
    (path := web.folder / "s").mkdir()
    (path / "schema.yaml").write_text("batch_size: [4]\nfields:\n  odd: {dtype: bool, file: odd.bin}\n")
    (path / "odd.bin").write_bytes(b"\0\1\2\1")
    assert same_verdict(web) == [": leaf 'odd' has a bool above 1 in row 2"]


@pytest.fixture
def small_reads(web, monkeypatch):
    """A file of 200 KB, whose reader holds 32 KiB. Gives its bytes, and its folder."""
    for name, size in {"HEAD": 100, "HELD": 1 << 15, "PIECE": 1 << 13, "GAP": 200}.items():
        monkeypatch.setattr(folder, f"_{name}_BYTES", size)
    (web.folder / "file").write_bytes(data := np.random.default_rng(0).bytes(200_000))
    return data, folder.RemoteFolder(*locate(web.url))


def test_a_pass_reads_ahead_within_a_limit(web, small_reads):
    data, remote = small_reads
    with remote.open("file") as file:
        web.totals()
        web.delay = 0.002
        for at in range(0, len(data) + 700, 700):
            assert file.read(700, at) == data[at : at + 700]
            assert sum(request.sent for request in web.requests) <= at + 700 + (1 << 15)
        totals = web.totals()
        assert (totals.sent, totals.requests <= 30, totals.most_in_flight > 1) == (len(data) - 100, True, True)
        assert file.read(50_000, 10) == data[10:50_010]
        flip(web.folder / "file", 0)
        with pytest.raises(ChangedError):
            file.read(10, 150_000)


def test_scattered_spans_are_fetched_together_and_alone(web, small_reads, monkeypatch):
    data, remote = small_reads
    monkeypatch.setattr(scan, "WINDOW_BYTES", 1000)
    starts = np.array([190_000, 5, 90_000, 90_050, 90_020, 100_000, 30_000, 20])
    stops = starts + np.array([50, 50, 50, 50, 10, 40_000, 1, 50])
    with remote.open("file") as file:
        web.totals()
        found = [b"".join(span) for span in scan.spans(file, starts, stops)]
    assert found == [data[4096 + start : 4096 + stop] for start, stop in zip(starts, stops, strict=True)]
    totals = web.totals()
    assert totals.sent < 41_000 and totals.requests <= 11
