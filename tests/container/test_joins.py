"""Finding, checking and refreshing the members of stacks and concats."""

import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import container as c

import memmapdict as md
from memmapdict import system


def shard(path, number, rows=2):
    return md.save(path, {"n": np.full(rows, number), "t": [str(number)] * rows}, sync=False)


def mapped_under(directory):
    with open("/proc/self/maps") as maps:
        return [line for line in maps if str(directory) in line]


@pytest.mark.parametrize("source", ["shard_", "", "sh*_*"])
def test_members_come_in_natural_order(tmp_path, source):
    for number in range(12):
        shard(tmp_path / f"shard_{number}", number)
    (tmp_path / "shard_notes.txt").write_text("unrelated")
    (tmp_path / "shard_plots").mkdir()
    assert md.stack(tmp_path / source)["n"][:, 0].tolist() == list(range(12))
    assert md.stack(tmp_path / source, dim=-1).batch_size == (2, 12)
    assert md.concat(str(tmp_path / source))["t"][-3:].tolist() == ["10", "11", "11"]


def test_no_match_is_named(tmp_path, store):
    with pytest.raises(FileNotFoundError, match="ep_"):
        md.concat(tmp_path / "ep_")
    with pytest.raises(ValueError, match="empty"):
        md.stack([])
    with pytest.raises(KeyError, match="layer_"):
        store.stack_keys("layer_")


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"n": [1, 1]}, "ep_1 has no leaf 't'"),
        ({"n": [1, 1], "t": ["", ""], "more": [1, 1]}, "no leaf 'more', and .*ep_1 has"),
        ({"n": [1.0, 1.0], "t": ["", ""]}, "ep_1: 'n' is float64"),
        ({"n": [[1], [1]], "t": ["", ""]}, r"ep_1: 'n' is int64\[1\]"),
        ({"n": [1], "t": [""]}, r"ep_1 has batch size \[1\].*md.concat"),
    ],
)
def test_an_odd_member_is_named(tmp_path, odd, message):
    shard(tmp_path / "ep_0", 0)
    md.save(tmp_path / "ep_1", odd, sync=False)
    with pytest.raises(md.SchemaError, match=message):
        md.stack(tmp_path / "ep_")


@pytest.mark.parametrize("lost", [["n.npy"], ["schema.yaml"], ["schema.yaml", "state"]])
def test_a_damaged_member_is_named(tmp_path, lost):
    for number in range(2):
        shard(tmp_path / f"ep_{number}", number).close()
    for name in lost:
        (tmp_path / "ep_1" / name).unlink()
    with pytest.raises(md.FormatError, match="ep_1"):
        md.concat(tmp_path / "ep_")


def test_refresh_finds_members_and_rows_but_a_pickle_does_not(tmp_path):
    first = shard(tmp_path / "ep_1", 1)
    joined = md.concat(tmp_path / "ep_")
    view, nested, data = joined[:], md.concat([joined, first[:1]]), pickle.dumps(joined)
    first.append({"n": 5, "t": "5"})
    shard(tmp_path / "ep_0", 0, rows=1)
    assert len(joined) == len(pickle.loads(data)) == 2
    assert joined.refresh()["t"].tolist() == ["0", "1", "1", "5"]
    assert view.refresh()["t"].tolist() == ["1", "1"]
    assert nested.refresh()["t"].tolist() == ["0", "1", "1", "5", "1"]


def test_one_read_only_member_stops_the_whole_write(tmp_path):
    members = [shard(tmp_path / "a", 1), md.open(shard(tmp_path / "b", 2).path)]
    with pytest.raises(PermissionError, match="/b "):
        md.concat(members).set_("n", 0)
    with pytest.raises(PermissionError, match="member 1"):
        md.concat(members, "r+")
    assert members[0]["n"].tolist() == [1, 1]


@pytest.mark.parametrize("block_rows", [1, 100])
def test_each_member_keeps_its_own_max_shape(tmp_path, monkeypatch, block_rows):
    c.lower(monkeypatch, BLOCK_ROWS=block_rows)
    for number, most in enumerate([2, 4, 3]):
        md.create(tmp_path / f"s{number}", {"v": {"dtype": "int8", "shape": [None], "max_shape": [most]}}, 1)
    joined = md.concat(tmp_path / "s", "r+")
    joined["v"] = [[1], [1, 2, 3, 4], []]
    with pytest.raises(md.SchemaError, match=r"past its max_shape, \[3\]"):
        joined["v"] = [[2], [2], [1, 2, 3, 4]]
    saved = md.save(tmp_path / "all", joined)
    assert saved.schema["v"].max_shape == (4,) and [row.tolist() for row in saved["v"]] == [[1], [1, 2, 3, 4], []]
    assert md.concat([joined, md.create(tmp_path / "free", {"v": "int8[null]"})]).schema["v"].max_shape is None


def test_rows_of_one_member_are_a_real_tensor(tmp_path):
    joined = md.stack([shard(tmp_path / name, 1) for name in "ab"])
    assert isinstance(joined["n"], md.Leaf) and isinstance(joined["n"][1], torch.Tensor) and joined.path is None


def test_what_cannot_be_flattened(store, mixed):
    mixed["other"] = [[1], [], [1, 2, 3], [1]]
    for view, message in [(store, "all leaves share"), (mixed.select("mask"), "only a first dim")]:
        with pytest.raises(md.SchemaError, match=message):
            view.flatten(0, 1)
    with pytest.raises(md.SchemaError, match="differ in row 0"):
        mixed.select("tokens", "other").flatten(0, 1)
    with pytest.raises(IndexError):
        store.flatten(1)


@pytest.mark.parametrize("writer", ["the same handle", "another"])
@pytest.mark.parametrize("new", [[7, 8, 9], [7], []])
def test_a_token_view_refuses_a_row_that_has_moved(mixed, writer, new):
    mixed["copy"] = mixed["tokens"]
    tokens = mixed.select("tokens", "copy").flatten(0, 1)
    joined, sent = md.concat([tokens, tokens]), pickle.dumps(tokens)
    assert tokens[[2, 5]]["copy"].tolist() == [20, 30]
    (mixed if writer == "the same handle" else md.open(mixed.path, "r+"))[2] = {"copy": new, "tokens": new}
    for use in (
        lambda: tokens[[0, 2]],
        lambda: tokens[3]["copy"],
        lambda: tokens["tokens"].sum(),
        lambda: tokens.__setitem__([4], {"tokens": 1, "copy": 1}),
        lambda: joined[[8]],
    ):
        with pytest.raises(md.SchemaError, match=r"row 2 of .* was overwritten after this view was flattened"):
            use()
    assert tokens[[1, 5]]["tokens"].tolist() == [1, 30]
    if len(new) == 3:
        assert pickle.loads(sent).read()["tokens"].tolist() == [0, 1, 7, 8, 9, 30]
    else:
        with pytest.raises(md.SchemaError, match="flatten again"):
            pickle.loads(sent)


def test_members_are_mapped_when_touched_and_mappings_are_capped(tmp_path, monkeypatch):
    for number in range(60):
        shard(tmp_path / f"s{number}", number).close()
    joined = md.concat(tmp_path / "s", "r+")
    assert not mapped_under(tmp_path)
    assert joined[[5]]["n"] == 2 and {line.split("/")[-2] for line in mapped_under(tmp_path)} == {"s2"}
    monkeypatch.setattr(system, "most_mappings", lambda: 80)
    c.lower(monkeypatch, MOST_ARRAYS=12)
    order = np.random.default_rng(0).permutation(120)
    joined[order] = {"n": order, "t": [str(row) for row in order]}
    batch = joined[order[::-1]]
    assert batch["n"].tolist() == list(map(int, batch["t"])) == order[::-1].tolist()
    assert len(mapped_under(tmp_path)) < 80


def test_more_leaves_than_mappings(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "most_mappings", lambda: 80)
    c.lower(monkeypatch, MOST_ARRAYS=12, EAGER_LEAVES=10)
    store = md.create(tmp_path / "s", {f"k{number}": "int16" for number in range(150)})
    store.append({f"k{number}": number for number in range(150)})
    store.extend(store[[0, 0]])
    store[[2]] = store[[1]].apply(torch.neg)
    assert [leaf.tolist() for leaf in store[[0, 2]].values()] == [[number, -number] for number in range(150)]
    assert [len(block) for block in store.blocks(2, evict=True)] == [2, 1]
    assert len(mapped_under(tmp_path)) < 80


def test_500_shards_with_256_descriptors():
    program = """
import resource, numpy as np, memmapdict as md
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
held = [md.save(f"s{n}", dict.fromkeys("abcd", [n, n]), sync=False, backend="numpy") for n in range(500)]
rows = np.random.default_rng(0).permutation(1000)
print(all((leaf == rows // 2).all() for leaf in md.concat("s", backend="numpy")[rows].values()))
"""
    with c.scratch() as directory:
        done = subprocess.run([sys.executable, "-c", program], cwd=directory, capture_output=True, text=True)
        assert (done.stdout, done.stderr, len(os.listdir(directory))) == ("True\n", "", 500)


@pytest.mark.parametrize("names", [("part_0", "part_1"), ("part_a", "part_b")])
def test_stores_do_not_hide_the_files_that_were_not_converted(tmp_path, names):
    for name in names:
        np.save(tmp_path / f"{name}.npy", np.ones(2))
    md.convert(tmp_path / f"{names[0]}.npy", tmp_path / f"{names[0]}.store")
    with pytest.raises(ValueError, match=f"{names[1]}.npy, which has no store"):
        md.concat(tmp_path / "part_")
    assert len(md.concat(tmp_path / "part_*.npy")) == 4
    md.convert(tmp_path / f"{names[1]}.npy", tmp_path / f"{names[1]}.store")
    assert md.concat(tmp_path / "part_").paths == [tmp_path / f"{name}.store" for name in names]


def test_links_neither_drop_a_member_nor_double_one(tmp_path):
    shard(tmp_path / "ep_0", 0)
    (tmp_path / "ep_1").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(FileNotFoundError, match="ep_1"):
        md.concat(tmp_path / "ep_")
    shard(tmp_path / "elsewhere", 1)
    assert md.concat(tmp_path / "ep_")["n"].tolist() == [0, 0, 1, 1]
    (tmp_path / "ep_latest").symlink_to("ep_1")
    with pytest.raises(ValueError, match="matches one store twice"):
        md.concat(tmp_path / "ep_")
    with pytest.raises(TypeError, match="no order"):
        md.concat({tmp_path / "ep_0", tmp_path / "ep_1"})


def test_a_refresh_lets_go_of_members_that_were_deleted(tmp_path):
    for number in range(2):
        shard(tmp_path / f"ep_{number}", number, rows=1).close()
    joined = md.concat(tmp_path / "ep_")
    assert joined[[0, 1]]["n"].tolist() == [0, 1]
    shutil.rmtree(tmp_path / "ep_0")
    shard(tmp_path / "ep_2", 2, rows=1)
    assert joined.refresh()[[0, 1]]["n"].tolist() == [1, 2]


@pytest.mark.parametrize("copy", [lambda joined, path: md.save(path, joined), md.convert, md.export])
def test_a_copy_of_a_join_names_the_attrs_that_it_loses(tmp_path, copy):
    for number in range(2):
        torch.save({"x": torch.ones(2), "version": 1, "label": [number, None]}, tmp_path / f"part_{number}.pt")
    with pytest.warns(RuntimeWarning, match="differ in the attrs 'label'\\. "):
        copy(md.concat([md.concat(tmp_path / "part_")]), tmp_path / "out")
