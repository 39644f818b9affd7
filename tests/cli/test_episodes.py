import os
import tracemalloc

import h5py
import ml_dtypes
import numpy as np
import pytest
from PIL import Image
from support.cli import error, load, output, parsed, run, save

import memmapdict as md
from memmapdict.cli import curves

BLUE, MAGENTA = (36, 104, 190), (255, 0, 255)


def figures(*arguments):
    found = parsed("info", *arguments)["episodes"]
    return found and [found[name] for name in ("count", "shortest", "median", "longest")]


def strip(data, *options, episode=0):
    save("data", data, overwrite=True)
    done = run("preview", "data", "strip.png", "--overwrite", "--episode", episode, *options)
    assert done.status == 0, done.err
    with Image.open("strip.png") as image:
        return np.asarray(image).astype(int), done


def where(pixels, colour, within=0):
    """The rows and the columns that have it."""
    return np.nonzero((abs(pixels - colour) <= within).all(axis=2))


def test_info_gives_the_lengths_of_episodes():
    save("data", {"x": np.zeros(10), "episode": [7, 7, 7, 2, 7, 7, 9, 9, 9, 9]})
    assert output("info", "data").splitlines()[-1] == "episodes: 4, of 1 to 4 steps, median 2.5"
    assert figures("data") == figures("data", "-k", "x") == [4, 1, 2.5, 4]


def test_info_ends_an_episode_with_its_store_and_counts_none_without_the_key(shards):
    assert figures(shards) is None and "episodes" not in output("info", shards)
    for number in range(2):
        save(f"part{number}", {"episode": [0, 0, 0]})
    assert output("info", "part").splitlines()[-1] == "episodes: 2, of 3 steps"


def test_a_buffer_has_its_envs_episodes_apart():
    buffer = md.EpisodeBuffer("buffer", 20, envs=2, backend="numpy")
    for step in range(8):
        row = {"obs": step, "action": 0, "reward": 0.0, "next_obs": step + 2, "truncated": False}
        buffer.add(row | {"terminated": step == 4}, env=step % 2)
    assert figures("buffer") == [3, 1, 3, 4]
    assert "steps of obs" in output("preview", "buffer", "strip.png", "--episode", 0)


@pytest.mark.parametrize(
    ("episode", "expected"),
    [
        (["a", "a", "b"], [2, 1, 1.5, 2]),
        ([np.nan, np.nan, 0.5], [2, 1, 1.5, 2]),
        ([[1], [2], [3, 3]], [3, 1, 1, 2]),  # saved episodes
        (np.ones((3, 2, 2), ml_dtypes.bfloat16), [1, 3, 3, 3]),
        (np.ones((3, 0)), [1, 3, 3, 3]),
        (np.ones(0, int), [0, None, None, None]),
        ({"return": [1, 2, 3]}, None),
        (5, None),
    ],
)
def test_info_takes_any_key_named_episode(episode, expected):
    assert figures(save("data", {"episode": episode})) == expected
    assert ("episodes: " in output("info", "data")) == bool(expected)


def test_info_does_not_pass_over_a_huge_store():
    md.create("huge", {"episode": "int64"}, 10**9, sparse=True, backend="numpy")
    assert figures("huge") == [None] * 4
    done = run("info", "huge")
    assert done.out.endswith("episodes: not counted\n") and "too many steps" in done.err


def test_info_goes_on_if_steps_are_evicted_while_it_counts(monkeypatch):
    ring = md.ReplayBuffer("ring", 2, backend="numpy")
    ring.extend({"episode": [0, 0]})
    episodes = md.MemmapDict.episodes
    monkeypatch.setattr(md.MemmapDict, "episodes", lambda steps: (ring.add({"episode": 1}), episodes(steps))[1])
    done = run("info", "ring")
    assert done.out.endswith("episodes: not counted\n") and "evicted" in done.err


def test_info_says_how_to_convert_a_file_of_demonstrations():
    with h5py.File("demos.hdf5", "w") as file:
        file.update({f"data/demo_{n}/{key}": np.zeros(2 + n) for n in range(2) for key in ("actions", "rewards")})
    assert "end to end, pass `--episodes data/demo_`." in run("info", "demos.hdf5").err


def test_frames_are_evenly_spaced_with_a_row_for_each_camera_and_curves_line_up():
    front = np.zeros((30, 16, 16, 3), np.uint8)
    front[..., 0] = np.arange(100, 130)[:, None, None]
    wrist = np.roll(front, 1, axis=3).transpose(0, 3, 1, 2)
    data = {"front": front, "wrist": wrist, "reward": np.arange(30) == 19, "episode": np.arange(30) >= 9}
    pixels, done = strip(data, "--columns", 3, "--size", 32, episode=-1)
    assert done.out == "strip.png: episode 1, 21 steps of front, wrist, reward, episode\n"
    shown = [step for step in range(30) if len(where(pixels, (100 + step, 0, 0))[0]) == 32 * 32]
    assert shown == [9, 19, 29]
    (top, middle), (below, same) = (np.mean(where(pixels, colour), axis=1) for colour in ((119, 0, 0), (0, 119, 0)))
    rows, columns = where(pixels, BLUE, 30)
    assert top < below < rows.min() and middle == same
    assert abs(columns[rows == rows.min()].mean() - middle) <= 2


def test_nan_breaks_a_curve_and_is_marked():
    values = np.arange(101.0)
    values[40:61] = [np.nan] * 20 + [np.inf]
    pixels, _ = strip({"x": values, "episode": np.zeros(101)})
    curve, marked = set(where(pixels, BLUE, 60)[1]), where(pixels, MAGENTA)[1]
    assert min(curve) < marked.min() < marked.max() < max(curve)
    assert curve.isdisjoint(range(marked.min(), marked.max()))


@pytest.mark.parametrize("length", [1, 2, 40])
def test_every_kind_of_leaf_is_drawn_or_named(length):
    wave = np.cos(np.arange(length))
    data = {"huge": wave * 1.7e308, "tiny": wave * 5e-324, "nan": wave * np.nan, "z": wave * 1j, "b": wave > 0}
    data |= {
        "half": wave.astype(ml_dtypes.bfloat16),
        "some": np.outer(wave, range(9)),
        "text": ["a\x1b漢" * 99] * length,
    }
    data |= {"many": np.outer(wave, [*range(300), np.nan]), "episode": np.zeros(length), "next": {"b": wave > 0}}
    pixels, done = strip(data | {"boxes": [np.ones(step % 2) for step in range(length)], "none": np.ones((length, 0))})
    assert "huge, tiny, nan, z, b, half, some, text, many, episode" in done.out and "next" not in done.out
    assert done.err.startswith("note: not drawn: ") and "none" in done.err
    assert len(where(pixels, BLUE, 30)[0]) and len(where(pixels, MAGENTA)[0])


def test_keys_choose_what_is_drawn(shards):
    data = {"a": np.zeros((2, 8, 8)), "b": np.zeros((2, 8, 8)), "x": [1, 2], "next_x": [2, 3], "episode": [0, 0]}
    assert strip(data, "-k", "next_x", "-k", "b")[1].out.endswith(" of b, next_x\n")
    assert strip(data, "--image", "b")[1].out.endswith(" of b, x, episode\n")
    assert output("preview", "data", "rows.png", "-k", "b") == "rows.png: 2 rows of b\n"
    assert "episode 2, 2 steps of x, y" in output("preview", shards, "joined.png", "--episode", 2)


def test_a_long_episode_keeps_its_extremes_in_little_memory():
    values = np.random.default_rng(0).standard_normal((2_000_000, 2), np.float32)
    values[1_234_567, 1] = np.nan
    steps = load(save("data", {"x": values}))
    tracemalloc.start()
    try:
        (panel,) = curves.outline_of(steps, [], [("x",)], 8, 128).panels
        assert tracemalloc.get_traced_memory()[1] < values.nbytes / 2
    finally:
        tracemalloc.stop()
    runs = values.reshape(1000, -1, 2).astype(np.float64)
    assert np.array_equal(panel.low, np.nanmin(runs, axis=1)) and np.array_equal(panel.high, np.nanmax(runs, axis=1))
    assert np.allclose(panel.mean, np.nanmean(runs, axis=1)) and np.flatnonzero(panel.odd).tolist() == [617]


def test_refusals_leave_no_file(store):
    assert 'no key "episode"' in (message := error("preview", store, "strip.png", "--episode", 0))
    assert "by=" not in message
    save("steps", {"episode": [0, 1]})
    assert "no episode 2 in 2 episodes" in error("preview", "steps", "strip.png", "--episode", 2)
    assert "does not go with" in error("preview", "steps", "strip.png", "--episode", 0, "-r", "1", status=2)
    assert "no steps" in error("preview", save("one", {"episode": 1}), "strip.png", "--episode", 0)
    assert not os.path.exists("strip.png")
