"""`md.copy` to a directory, from another and from a web server. Buckets are in tests/heavy/buckets."""

import os
import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from support import cli
from support.copies import FROZEN, append, change, contents, files_in, make, rows, writing

import memmapdict as md
from memmapdict.cli import main
from memmapdict.remote.copying import original
from memmapdict.system.publish import Stage


@pytest.fixture
def source(web):
    return make(web.folder / "run")


@pytest.fixture
def target(tmp_path):
    return tmp_path / "copies" / "run"


def inodes(path):
    return {str(file.relative_to(path)): file.stat().st_ino for file in path.rglob("*.npy")}


@pytest.mark.parametrize("name", ["v1/episodes", "v1/sealed", "v2/checkpoint", "v2/episodes-zstd", "v2/trained"])
def test_all_that_belongs_to_a_store_is_found_without_a_listing(web, target, name):
    (frozen,) = (path for path in FROZEN if path.match(name))
    shutil.copytree(frozen, web.folder / "run")
    md.copy(f"{web.url}/run", target)
    assert contents(target) == contents(frozen)
    assert {name for name, data in files_in(frozen).items() if data} <= files_in(target).keys()
    md.verify(target)


def test_a_copy_of_a_buffer_is_a_buffer(tmp_path, target):
    with md.ReplayBuffer(tmp_path / "buffer", 4, prioritized=True, backend="numpy") as buffer:
        buffer.extend({"x": np.arange(6)})
    md.copy(tmp_path / "buffer", target)
    with md.ReplayBuffer(target, backend="numpy") as buffer:
        buffer.extend({"x": np.arange(6, 8)})
    assert md.open(target, backend="numpy")["x"][:].tolist() == [4, 5, 6, 7]
    md.verify(target)


def test_spare_capacity_drafts_and_other_files_stay_behind_and_the_copy_can_grow(tmp_path, target):
    append(source := make(tmp_path / "run", 1000))
    (source / "@map").mkdir()
    for name in ("@map/x.npy", "@draft", "README.md"):
        (source / name).write_text("not the store's")
    assert (source / "x.npy").stat().st_size > 4096 + 1003 * 8
    md.copy(source, target)
    assert (target / "x.npy").stat().st_size == 4096 + 1003 * 8
    assert not {"@map", "@draft", "README.md"} & set(os.listdir(target))
    append(target)
    assert md.open(target, backend="numpy")["x"].tolist() == list(range(1006))


def test_only_what_changed_is_fetched_and_old_handles_and_own_files_stay(web, source, target):
    md.copy(url := f"{web.url}/run", target)
    (target / "README.md").write_text("mine")
    before, old = inodes(target), md.open(target, backend="numpy")
    assert md.copy(url, target) == 0
    with writing(source) as store:
        store["x"][0] = -1
    assert md.copy(url, target) == 4096 + 5 * 8
    assert [name for name, inode in inodes(target).items() if inode != before[name]] == ["x.npy"]
    assert (old["x"][0], contents(target), (target / "README.md").read_text()) == (0, contents(source), "mine")
    assert os.listdir(target.parent) == ["run"]


def test_a_failed_download_leaves_the_old_store_and_goes_on_inside_the_file(web, target, monkeypatch):
    md.save(source := web.folder / "run", {"x": np.zeros((3, 1 << 20), "u1")}, backend="numpy").close()
    md.copy(url := f"{web.url}/run", target)
    old = contents(target)
    with writing(source) as store:
        store["x"][:] = np.arange(3 << 20).reshape(3, -1) % 251
    monkeypatch.setattr(original, "PIECE_BYTES", 1 << 17)
    web.rule = lambda request: 400 if request.range and request.range[0] > 2 << 20 else None
    with pytest.raises(OSError, match="400"):
        md.copy(url, target)
    assert contents(target) == old
    web.calm()
    web.totals()
    md.copy(url, target)
    assert web.totals().sent < 2 << 20
    assert (contents(target), os.listdir(target.parent)) == (contents(source), ["run"])


def test_a_part_that_a_power_loss_has_damaged_is_fetched_again(tmp_path, target, monkeypatch):
    source = make(tmp_path / "run")
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", lambda *paths: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            md.copy(source, target)
    parts = sorted(target.parent.glob(".run.partial/arrivals/*"))
    assert len(parts) == 5
    for at, part in enumerate(parts):
        part.write_bytes(b"?" * (part.stat().st_size - at % 2))
    md.copy(source, target)
    assert contents(target) == contents(source)


def test_a_source_that_is_not_flushed_or_is_cut_short_is_refused(tmp_path, target):
    with writing(source := make(tmp_path / "run")) as store:
        store.extend(rows(5, 6))
        with pytest.raises(md.FormatError, match=r"not flushed.*flush\(\)"):
            md.copy(source, target)
    schema = (source / "schema.yaml").read_text()
    (source / "schema.yaml").write_text(schema[: schema.index("  text")])
    with pytest.raises(md.FormatError, match="cut short"):
        md.copy(source, target)
    assert not target.parent.exists()


@pytest.mark.parametrize("write", [change, append])
def test_a_source_that_changes_meanwhile_is_noticed(web, source, target, write):
    def rule(request):
        if request.path.endswith("x.npy") and list(target.parent.glob(".run.partial/arrivals")):
            web.calm()
            write(source)

    md.save(source, rows(0, 10_000), overwrite=True, backend="numpy").close()
    web.rule = rule
    with pytest.raises(md.FormatError, match="changed while it was being copied"):
        md.copy(f"{web.url}/run", target)
    assert not target.exists()


def drop_a_key(path):
    with writing(path) as store:
        del store["text"]


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (append, "3 later rows"),
        (change, "changes of its own"),
        (drop_a_key, "later changes"),
        (lambda path: (shutil.rmtree(path), make(path)), "another store"),
        (lambda path: os.truncate(path / "x.npy", 4100), "damaged"),
    ],
)
def test_work_at_the_destination_is_lost_only_with_overwrite(tmp_path, target, work, message):
    md.copy(source := make(tmp_path / "run"), target)
    work(target)
    before = files_in(target)
    with pytest.raises(FileExistsError, match=f"{message}.*overwrite=True"):
        md.copy(source, target)
    assert files_in(target) == before
    md.copy(source, target, overwrite=True)
    assert contents(target) == contents(source)


def test_rows_that_are_added_to_the_destination_just_before_the_swap_are_kept(tmp_path, target, monkeypatch):
    md.copy(source := make(tmp_path / "run"), target)
    change(source)
    commit, kept = Stage.commit, []
    monkeypatch.setattr(Stage, "commit", lambda self: (append(target), kept.append(contents(target)), commit(self)))
    with pytest.raises(md.FormatError, match="changed"):
        md.copy(source, target)
    assert [contents(target)] == kept


def test_braces_name_shards_on_a_web_server(web, target):
    shards = [make(web.folder / f"ep_{number}") for number in range(2)]
    with pytest.raises(FileNotFoundError, match="ep_2 is not a store"):
        md.copy(web.url + "/ep_{0..2}", target)
    md.copy(web.url + "/ep_{0..1}", target)
    assert [contents(target / shard.name) for shard in shards] == list(map(contents, shards))


def test_a_secret_that_lacks_its_flag_is_not_shown():
    shown = CliRunner().invoke(
        main, ["copy", "a", "b", "--storage-option", "key=K", "secret=hush", "https://me:hush@x"]
    )
    assert "secret=" in shown.output
    assert "hush" not in shown.output


def test_the_first_store_takes_back_rows_that_were_added_to_its_copy_but_no_other_change(tmp_path, target):
    md.copy(source := make(tmp_path / "run"), target)
    append(target)
    md.copy(target, source)
    assert contents(source) == contents(target)
    change(source)
    append(target)
    with pytest.raises(FileExistsError, match="changes of its own"):
        md.copy(target, source)


def test_what_cannot_be_copied_or_replaced(web, source, tmp_path):
    np.save(tmp_path / "plain.npy", [1])
    for arguments, kind, message in [
        ((source, tmp_path / "plain.npy"), FileExistsError, "left alone"),
        ((source, source), ValueError, "lies in"),
        ((source, source / "inner"), ValueError, "lies in"),
        ((source, f"{web.url}/new"), ValueError, "can only be read"),
        ((tmp_path / "plain.npy", tmp_path / "new"), ValueError, "md.convert"),
        ((tmp_path / "nothing", tmp_path / "new"), FileNotFoundError, "nothing"),
        ((f"{web.url}/nothing", tmp_path / "new"), FileNotFoundError, "nothing"),
    ]:
        with pytest.raises(kind, match=message):
            md.copy(*arguments, overwrite=True)
    assert sorted(os.listdir(tmp_path)) == ["plain.npy", "web"]


def test_an_empty_directory_is_filled_where_it_is_and_a_sparse_store_keeps_its_holes(tmp_path, target):
    with md.create(source := tmp_path / "run", {"x": "uint8[1048576]"}, [8], sparse=True, backend="numpy") as store:
        store["x"][3] = 7
    target.mkdir(parents=True)
    inode = target.stat().st_ino
    md.copy(source, target)
    assert (target.stat().st_ino, contents(target)) == (inode, contents(source))
    assert (target / "x.npy").stat().st_blocks * 512 < 2 << 20
    assert ".partial" not in os.listdir(target)


def test_the_command_copies_shards_and_looks_at_all_before_it_writes(tmp_path, target):
    for name in ("ep_2", "ep_10", "other"):
        make(tmp_path / name, len(name))
    make(target / "ep_2")
    assert "--overwrite" in cli.error("copy", tmp_path / "ep_", target)
    assert os.listdir(target) == ["ep_2"]
    assert "copied 10 of 10 files of 2 stores" in cli.output("copy", tmp_path / "ep_", target, "--overwrite")
    assert md.concat(target, backend="numpy")["x"].tolist() == [*range(4), *range(5)]
    assert cli.output("copy", tmp_path / "ep_", target) == f"{target}: up to date\n"
    assert "several need a folder" in cli.error("copy", tmp_path / "ep_", tmp_path / "other")
