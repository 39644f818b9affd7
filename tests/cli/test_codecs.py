"""The commands on compressed leaves."""

from pathlib import Path

import numpy as np
import pytest
from support.cli import error, load, output, parsed, save

import memmapdict as md

IMAGES = np.arange(6, dtype=np.uint8).repeat(16 * 16 * 3).reshape(6, 16, 16, 3)


@pytest.fixture
def small():
    data = {"obs": {"image": IMAGES}, "x": np.ones((6, 256), np.float32), "text": ["a" * 500] * 6}
    save("plain", data | {"episode": np.arange(6) // 3})
    said = output("convert", "plain", "small", "--codec", "zstd:level=5,shuffle=false", "--codec", "obs/image=png")
    assert " stored (" in said
    return "small"


def test_info_gives_codecs_and_both_sizes(small):
    found = parsed("info", small)
    image, x, text, episode = found["leaves"]
    assert (image["codec"], x["codec"]) == ({"name": "png"}, {"name": "zstd", "level": 5, "shuffle": False})
    assert (episode["codec"], episode["stored_nbytes"], episode["ratio"]) == (None, 48, 1)
    for leaf, raw in [(image, IMAGES.nbytes), (x, 6144), (text, 3000)]:
        stored = sum(np.load(f"small/{'/'.join(leaf['key'])}@{part}.npy").nbytes for part in ("entries", "values"))
        assert (leaf["nbytes"], leaf["stored_nbytes"], leaf["ratio"]) == (raw, stored, raw / stored)
    assert found["nbytes"] == parsed("info", "plain")["nbytes"] and not found["estimated"]
    assert found["stored_nbytes"] == sum(leaf["stored_nbytes"] for leaf in found["leaves"])
    lines = output("info", small).splitlines()
    assert lines[2].split().count("png") == 1
    assert lines[0].endswith(f" stored ({found['ratio']:.1f}x)")
    assert (
        lines[3].split()[-5:] == f"zstd:level=5,shuffle=false {x['stored_nbytes']} B stored {x['ratio']:.1f}x".split()
    )


def test_info_of_a_join_whose_members_differ(small):
    x = parsed("info", "[ps]*", "-k", "x")["leaves"][0]
    assert (x["codec"]["name"], x["codec"]["members"][0], x["nbytes"]) == ("mixed", None, 2 * 6144)
    assert 6144 < x["stored_nbytes"] < 7000 and "none and png" in output("info", "[ps]*")


def test_info_of_a_buffer_counts_its_live_rows():
    schema = {"x": {"dtype": "uint8", "shape": [500], "codec": "zstd"}, "tokens": "int64[null]"}
    with md.ReplayBuffer("buffer", 4, schema=schema, backend="numpy") as buffer:
        assert parsed("info", "buffer")["ratio"] is None and "zstd" in output("info", "buffer")
        for _ in range(7):
            buffer.add({"x": np.ones(500, np.uint8), "tokens": [1, 2]})
    x, tokens = parsed("info", "buffer")["leaves"]
    assert x["nbytes"] == 2000 and x["ratio"] > 5
    assert (tokens["codec"], tokens["nbytes"]) == (None, 64)


def test_info_of_a_buffer_that_is_being_written(monkeypatch):
    row = {"x": np.ones(500, np.uint8), "tokens": [1, 2]}
    schema = {"x": {"dtype": "uint8", "shape": [500], "codec": "zstd"}, "tokens": "int64[null]"}
    with md.ReplayBuffer("buffer", 4, schema=schema, backend="numpy") as buffer:
        for _ in range(4):
            buffer.add(row)
        still = parsed("info", "buffer")["leaves"][0]
        monkeypatch.setattr("memmapdict.cli.read_commands.episode_figures", lambda _: (buffer.add(row), None)[1])
        x, tokens = parsed("info", "buffer")["leaves"]
    assert x == still | {"estimated": True} and tokens["nbytes"] is None


def test_info_estimates_for_a_huge_store():
    md.create("huge", {"x": {"dtype": "uint8", "shape": [240], "codec": "zstd"}}, 10**9, sparse=True, backend="numpy")
    assert output("info", "huge").startswith("huge: batch_size [1000000000], 223.5 GiB, about 22.4 GiB stored (10.0x)")
    assert parsed("info", "huge")["estimated"]


def test_the_other_commands_see_no_difference(small):
    for command in ("show", "stats"):
        assert output(command, small) == output(command, "plain")
    for options in ([], ["--episode", 1]):
        for source in (small, "plain"):
            output("preview", source, f"{source}.png", "--overwrite", *options)
        assert Path("small.png").read_bytes() == Path("plain.png").read_bytes()
    assert "its compressed rows match their checksums" in output("check", small)
    output("merge", small, small, "-o", "twice")
    assert load("twice").schema.fields == load(small).schema.fields
    output("convert", "twice", "large", "--codec", "none")
    assert load("large").schema.fields == load("plain").schema.fields
    output("export", small, "small.npz")
    assert np.array_equal(np.load("small.npz")["obs/image"], IMAGES)


@pytest.mark.parametrize(
    ("words", "problem", "status"),
    [
        (["zsdt"], "Did you mean zstd?", 2),
        (["jpeg:80"], "image=jpeg:quality=80", 2),
        (["x=zstd:quality=3"], "zstd has no quality", 2),
        (["jpeg:quality=101"], "from 1 to 100", 2),
        (["zstd", "png"], "the whole store is given two codecs", 2),
        (["txet=zstd"], "Did you mean 'text'", 1),
        (["x=jpeg"], "codec for 'x'", 1),
        (["jpeg"], "--codec image=jpeg", 1),
    ],
)
def test_a_wrong_codec_is_explained(store, words, problem, status):
    assert problem in error("convert", store, "out", *(f"--codec={word}" for word in words), status=status)
    assert not Path("out").exists()
