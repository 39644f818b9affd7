import math
import statistics
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.cli import error, output, parsed, run, save

import memmapdict as md
from memmapdict.schema.dtypes import EXTENDED, PLAIN


def test_info_prints_the_tree_with_true_sizes(store):
    assert output("info", store).splitlines() == [
        "data: batch_size [10], 610 B",
        "  x         float32[10, 2]       80 B",
        "  next/",
        "    reward  int64[10]            80 B",
        "  boxes     int16[10, null, 4]  360 B",
        "  text      str[10]              90 B",
        "attrs:",
        "  split: 'train'",
    ]


def test_info_knows_the_size_of_every_dtype():
    md.create("all", {name: name for name in (*PLAIN, *EXTENDED)}, 1, backend="numpy")
    sizes = {leaf["dtype"]: leaf["nbytes"] for leaf in parsed("info", "all")["leaves"]}
    assert sizes == {name: np.dtype(name).itemsize for name in (*PLAIN, *EXTENDED)}


def sizes(nbytes):
    return {"nbytes": nbytes, "stored_nbytes": nbytes, "ratio": 1, "estimated": False}


def test_info_as_json(store):
    with md.open(store, "r+", backend="numpy") as opened:
        opened.attrs["best"] = math.inf
        opened.seal()
    plain = {"dims": None, "doc": None, "codec": None}
    assert parsed("info", store, "-k", "next", "-k", "boxes") == {
        "paths": [str(Path(store).absolute())],
        "batch_size": [10],
        **sizes(440),
        "sealed": True,
        "capacity": None,
        "episodes": None,
        "attrs": {"split": "train", "best": "inf"},
        "leaves": [
            {"key": ["next", "reward"], "dtype": "int64", "shape": [10], **plain, **sizes(80)},
            {"key": ["boxes"], "dtype": "int16", "shape": [10, None, 4], **plain, **sizes(360)},
        ],
    }


def test_info_and_show_do_not_pass_over_a_huge_store():
    md.create("huge", {"x": "float32[8]", "text": "str"}, 10**9, sparse=True, backend="numpy")
    assert output("info", "huge").startswith("huge: batch_size [1000000000], over 29.8 GiB")
    assert parsed("info", "huge")["nbytes"] is None
    assert output("show", "huge", "-r", "-1", "-k", "text") == "row 999999999\n  text: ''\n"


def test_a_ring_is_shown_oldest_first():
    ring = md.ReplayBuffer("ring", 3, backend="numpy")
    for value in range(5):
        ring.add({"x": value})
    assert "a ring of capacity 3" in output("info", "ring")
    assert output("show", "ring", "-k", "x").split()[3::4] == ["2", "3", "4"]
    assert parsed("stats", "ring", "-k", "x")["leaves"][0]["mean"] == 3


@pytest.mark.parametrize("source", ["runs/ep_", "runs", "runs/e*_[0-9]*"])
def test_a_prefix_a_folder_or_a_glob_is_joined_and_says_so(shards, source):
    done = run("show", source, "-k", "x", "-r", "::2")
    assert (done.out.split()[3::4], done.err) == (["1", "2", "10"], f"note: {source} stands for 3 stores\n")
    assert parsed("info", source, "--stack")["batch_size"] == [3, 2]


def test_foreign_files_and_folders():
    Path("arrays").mkdir()
    for number in range(2):
        np.save(f"arrays/part{number}.npy", np.full((3, 2), number))
    assert parsed("info", "arrays/part0.npy")["leaves"][0]["key"] == ["data"]
    assert [leaf["key"] for leaf in parsed("info", "arrays")["leaves"]] == [["part0"], ["part1"]]
    assert parsed("stats", "arrays/part")["leaves"][0]["mean"] == 0.5
    np.savez("packed.npz", x=np.ones(2))
    assert "memmapdict convert" in error("info", "packed.npz", "--json")


def test_show_prints_the_rows_in_the_order_asked(store):
    assert output("show", store, "--rows", "-8,0:1").splitlines() == [
        "row 2",
        "  x: float32[2] [4. 5.]",
        "  next/reward: 2",
        "  boxes: int16[2, 4]",
        "    [[2 2 2 2]",
        "     [2 2 2 2]]",
        "  text: 'éé'",
        "row 0",
        "  x: float32[2] [0. 1.]",
        "  next/reward: 0",
        "  boxes: int16[0, 4] []",
        "  text: ''",
    ]
    assert output("show", store).count("row") == 5


def test_show_gives_the_edges_of_large_values_unless_full():
    save("flat", {"a": np.arange(100).astype(ml_dtypes.bfloat16), "b": np.float64(1 / 3), "c": "x" * 300})
    lines = output("show", "flat").splitlines()
    assert lines[:2] == ["  a: bfloat16[100] [ 0.  1.  2. ... 97. 98. 99.]", "  b: 0.333333"]
    assert lines[2].endswith("x...")
    full = output("show", "flat", "--full")
    assert "50." in full and repr(1 / 3) in full and "x" * 300 in full
    assert "no rows to choose from" in error("show", "flat", "-r", "0")


def test_show_with_two_batch_dims():
    save("grid", {"text": [list("abcdefgh")] * 2, "n": np.arange(16).reshape(2, 8)}, batch_size=[2, 8])
    lines = output("show", "grid", "-r", "1").splitlines()
    assert lines[6:] == ["  text[5]: 'f'", "  ... 2 more", "  n: int64[8] [ 8  9 10 11 12 13 14 15]"]


def test_stats_of_every_kind_of_leaf(store):
    assert [line.split() for line in output("stats", store, "-r", "1,3").splitlines()] == [
        ["key", "dtype", "count", "min", "max", "mean", "std", "nan", "inf"],
        ["x", "float32", "4", "2", "7", "4.5", "2.06155", "0", "0"],
        ["next/reward", "int64", "2", "1", "3", "2", "1", "0", "0"],
        ["boxes", "int16", "16", "1", "3", "2.5", "0.866025", "0", "0"],
        ["text", "str", "(lengths)", "2", "2", "6", "4", "2", "0", "0"],
    ]
    assert output("stats", store, "-r", "0:0", "-k", "x").split()[-7:] == ["0", "-", "-", "-", "-", "0", "0"]


NOISE = np.random.default_rng(0).standard_normal(700)


@pytest.mark.parametrize(
    "values",
    [
        1e15 + NOISE,
        NOISE * 4e307,
        NOISE * 1e-300,
        np.full(700, 0.1),
        (NOISE * 1e4).astype(np.float16),
        NOISE.astype(ml_dtypes.bfloat16),
        NOISE.astype(ml_dtypes.float8_e4m3fn),
        (NOISE * 9).astype(np.int64) - (2**63 - 100),
        np.uint64(2**64 - 1) - np.abs(NOISE * 9).astype(np.uint64),
        np.array([-(2**63), 2**63 - 1, 2**62]),
        (NOISE * 30).astype(np.int8),
        NOISE > 0,
    ],
    ids=lambda values: values.dtype.name,
)
def test_stats_equal_exact_arithmetic(values):
    exact = [int(value) if values.dtype.kind in "biu" else float(value) for value in values]
    save("numbers", np.repeat(np.sort(values), 200))  # several chunks, each with another mean
    (found,) = parsed("stats", "numbers")["leaves"]
    assert (found["min"], found["max"], found["count"]) == (min(exact), max(exact), 200 * len(exact))
    assert found["mean"] == pytest.approx(statistics.mean(exact), rel=1e-13, abs=0)
    assert found["std"] == pytest.approx(statistics.pstdev(exact), rel=1e-13, abs=0)


def test_stats_count_what_is_not_finite_and_leave_it_out():
    data = {"some": [1, np.nan, np.inf, 3, -np.inf], "all": [np.nan] * 5, "z": [3 + 4j, 5j, -5, np.nan, np.inf]}
    leaves = parsed("stats", save("odd", data))["leaves"]
    assert [[leaf[name] for name in ("of", "min", "max", "mean", "std", "nan", "inf")] for leaf in leaves] == [
        ["values", 1, 3, 2, 1, 1, 2],
        ["values", None, None, None, None, 5, 0],
        ["magnitudes", 5, 5, 5, 0, 1, 1],
    ]


def test_stats_hold_little_of_a_large_leaf():
    md.create("large", {"x": f"uint8[{1 << 26}]"}, 1, sparse=True, backend="numpy")
    tracemalloc.start()
    try:
        assert parsed("stats", "large")["leaves"][0]["count"] == 1 << 26
        assert tracemalloc.get_traced_memory()[1] < 1 << 23
    finally:
        tracemalloc.stop()
