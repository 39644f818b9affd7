"""`convert(..., episodes=...)`, on each layout as its project writes it."""

import io
import json
import os
import re
import shlex
from pathlib import Path

import h5py
import numpy as np
import PIL.Image
import pytest
import torch
from support.cli import error, load, output, run
from support.formats import assert_holds
from support.lerobot import write_dataset

import memmapdict as md
from memmapdict.formats import episodes as laying

LENGTHS = [3, 1, 4, 2, 5, 3, 2, 6, 1, 2, 4]


def convert(source, episodes, **options):
    return md.convert(source, "steps", episodes=episodes, backend="numpy", overwrite=True, **options)


def steps_of(episodes, lengths=None):
    """What NumPy makes of these nested dicts, end to end."""

    def joined(parts):
        if isinstance(parts[0], dict):
            return {name: joined([part[name] for part in parts]) for name in parts[0]}
        return np.concatenate(parts)

    lengths = lengths or [len(episode.get("actions", episode.get("action"))) for episode in episodes]
    return joined(episodes) | {"episode": np.repeat(np.arange(len(lengths)), lengths)}


def put(group, data):
    for name, value in data.items():
        if isinstance(value, dict):
            put(group.create_group(name), value)
        else:
            group[name] = value


def write(path, data, **attrs):
    with h5py.File(path, "w") as file:
        put(file, data)
        file.attrs.update(attrs)


def demos(*episodes, path="a.h5"):
    write(path, {"data": {f"demo_{number}": episode for number, episode in enumerate(episodes)}})
    return path


def demo(length, seed=0):
    rng = np.random.default_rng([length, seed])
    return {
        "actions": rng.normal(size=(length, 7)),
        "dones": rng.integers(0, 2, length),
        "obs": {"image": rng.integers(0, 256, (length, 4, 4, 3), np.uint8), "pos": rng.random((length, 3), "f4")},
    }


def robomimic(path="a.h5", lengths=LENGTHS, task="Lift"):
    episodes = [demo(length, number) for number, length in enumerate(lengths)]
    with h5py.File(demos(*episodes, path=path), "a") as file:
        file["data"].attrs.update(total=sum(lengths), env_args=json.dumps({"env_name": task}), version=1)
        for number, length in enumerate(lengths):
            file[f"data/demo_{number}"].attrs.update(num_samples=length, model_file=f"<mujoco {number}/>")
            file[f"data/demo_{number}/states"] = np.array([])
        file["mask/train"] = np.array([f"demo_{number}" for number in range(1, len(lengths))], "S")
        file["mask/valid"], file["mask/none"] = np.array(["demo_0"], "S"), np.array([], "S")
    return episodes


def test_robomimic(small_blocks):
    episodes = robomimic()
    store = convert("a.h5", "data/demo_")
    assert_holds(store, steps_of(episodes))
    assert json.loads(store.attrs["env_args"]) == {"env_name": "Lift"}
    assert store.attrs["mask"]["valid"] == ["demo_0"]
    assert store.attrs["splits"] == {"none": [], "train": list(range(1, 11)), "valid": [0]}
    each = store.attrs["episodes"]
    assert (each["num_samples"], each["source"][10], each["model_file"][2]) == (LENGTHS, "data/demo_10", "<mujoco 2/>")
    assert each["states"] == [[]] * 11


@pytest.mark.parametrize("prefix", ["data", "/data/", "data/demo"])
@pytest.mark.parametrize("keys", [["actions", "obs/pos"], ["actions", ("obs", "pos"), "episode"]])
def test_keys_name_what_is_inside_an_episode(prefix, keys):
    episodes = [{"actions": one["actions"], "obs": {"pos": one["obs"]["pos"]}} for one in robomimic(lengths=[2, 3])]
    assert_holds(convert("a.h5", prefix, keys=keys), steps_of(episodes))
    with pytest.raises(KeyError, match=r"data/demo_0 has no key 'action'. Did you mean 'actions'"):
        convert("a.h5", prefix, keys="action")


def test_libero_has_a_file_for_each_task():
    os.mkdir("suite")
    episodes = robomimic("suite/open_demo.hdf5", [2, 3], "Open") + robomimic("suite/put_demo.hdf5", [4, 1, 2], "Put")
    store = convert("suite", "data/demo_")
    assert_holds(store, steps_of(episodes))
    assert store.attrs["episodes"]["file"] == [0, 0, 1, 1, 1] and store.attrs["version"] == 1
    assert [json.loads(one)["env_name"] for one in store.attrs["files"]["env_args"]] == ["Open", "Put"]
    assert store.attrs["splits"] == {"none": [], "train": [1, 3, 4], "valid": [0, 2]}


def test_attrs_that_are_too_large_become_leaves(monkeypatch):
    monkeypatch.setattr(laying, "_MOST_LISTED", 100)
    with h5py.File(demos(demo(2), demo(1)), "a") as file:
        for number in range(2):
            file[f"data/demo_{number}"].attrs.update(xml=str(number) * 99, state=np.full(30, number), same="x" * 99)
    with pytest.warns(UserWarning, match="'(xml|state)' is too large for attrs, and is a"):
        store = convert("a.h5", "data/demo_")
    assert store.read()["xml"] == ["0" * 99, "", "1" * 99] and store["state"][:, 0].tolist() == [0, 0, 1]
    assert store.attrs["same"] == "x" * 99
    with pytest.warns(UserWarning, match="is too large for attrs, and is left out"):
        assert list(convert("a.h5", "data/demo_", keys="actions").keys()) == ["actions", "episode"]


def test_a_last_observation_makes_next_obs(small_blocks):
    seen = [np.arange(40.0 * count).reshape(count, 40) for count in (4, 2)]
    texts = [list("abcd"), list("xy")]
    parts = zip(seen, texts, strict=True)
    demos(*({"observations": {"x": x, "t": t}, "states": x[:, 0], "actions": x[1:, 1]} for x, t in parts))
    first, later = (np.concatenate([x[part] for x in seen]) for part in (slice(-1), slice(1, None)))
    expected = {"obs": {"x": first, "t": list("abcx")}, "next_obs": {"x": later, "t": list("bcdy")}}
    expected |= {"states": first[:, 0], "next_states": later[:, 0], "episode": np.array([0, 0, 0, 1])}
    assert_holds(convert("a.h5", "data/demo_"), expected | {"actions": later[:, 1]})
    assert_holds(convert("a.h5", "data/demo_", keys=["observations", "states"]), expected)


def test_a_last_observation_cannot_replace_next_obs():
    demos({"obs": np.ones(3), "next_obs": np.ones(2), "actions": np.ones(2)})
    with pytest.raises(md.FormatError, match="'next_obs' would come from two keys"):
        convert("a.h5", "data/demo_")


def test_one_value_an_episode_is_repeated():
    demos(*({"actions": np.ones(n), "goal": np.full(3, n), "won": n > 2, "task": f"é{n}"} for n in (3, 2)))
    found = convert("a.h5", "data/demo_").read()
    assert found["goal"].tolist() == [[3] * 3] * 3 + [[2] * 3] * 2
    assert (found["won"].tolist(), found["task"]) == ([True] * 3 + [False] * 2, ["é3"] * 3 + ["é2"] * 2)
    demos({"actions": np.ones(9), "goal": np.ones(4)})
    with pytest.warns(UserWarning, match=r"'goal' has shape \[4\] in episodes of 9 steps"):
        assert convert("a.h5", "data/demo_")["goal"].shape == (9, 4)


@pytest.mark.parametrize(("lengths", "rows"), [([400] * 3, 399), ([400] * 3, 402), ([400, 399], 399), ([5], 4)])
def test_steps_that_are_a_few_rows_off_are_not_one_value(lengths, rows):
    demos(*({"actions": np.ones(length), "rewards": np.ones(rows)} for length in lengths))
    with pytest.raises(md.FormatError, match=rf"'rewards' has shape \[{rows}\] in data/demo_0, .* from 'actions'"):
        convert("a.h5", "data/demo_")
    assert len(convert("a.h5", "data/demo_", keys="actions")) == sum(lengths)


def test_a_list_of_episodes_that_torch_saved():
    saved = [{"action": torch.ones(n), "reward": [0.5] * n, "seed": n, "tags": {"a": None}} for n in (2, 1)]
    torch.save(saved, "a.pt")
    store = convert("a.pt", "")
    assert (store["reward"].tolist(), store["seed"].tolist()) == ([0.5] * 3, [2, 2, 1])
    assert store["episode"].tolist() == [0, 0, 1]


def test_an_empty_episode_is_left_out():
    with h5py.File(demos(demo(2), demo(0), {}, demo(3)), "a") as file:
        file["mask/all"] = np.array(["demo_0", "demo_1", "demo_3"], "S")
    with pytest.warns(UserWarning, match="no steps are left out: data/demo_1, data/demo_2"):
        store = convert("a.h5", "data/demo_")
    assert_holds(store, steps_of([demo(2), demo(3)]))
    assert store.attrs["splits"] == {"all": [0, 1]}
    with pytest.raises(md.FormatError, match="has no episode with a step"):
        convert(demos(demo(0)), "data/demo_")


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({}, "'x' is missing from data/demo_1"),
        ({"x": np.ones((1, 2))}, r"'x' has shape \[1, 2\] in data/demo_1, which has 3 steps"),
        ({"x": np.ones(3)}, r"float64 \[2\] in data/demo_0, and of float64 \[\] in data/demo_1"),
        ({"x": list("abc")}, r"and of str \[\] in data/demo_1"),
    ],
)
def test_a_key_that_does_not_fit_is_named_and_can_be_left_out(odd, message):
    demos({"actions": np.ones(2), "x": np.ones((2, 2))}, {"actions": np.ones(3), **odd})
    with pytest.raises(md.FormatError, match=f"{message}.* Choose the keys to take, from 'actions', 'episode'"):
        convert("a.h5", "data/demo_")
    assert not os.path.exists("steps") and len(convert("a.h5", "data/demo_", keys=["actions", "episode"])) == 5


def test_rows_that_differ_between_episodes(small_blocks):
    narrow, wide = np.arange(40, dtype="i2").reshape(2, 2, 10), np.arange(30, dtype="f4").reshape(1, 3, 10) / 2
    demos({"actions": np.arange(2), "x": narrow}, {"actions": np.full(1, 0.5), "x": wide})
    with pytest.warns(UserWarning, match="so its leaf varies in size"):
        store = convert("a.h5", "data/demo_")
    assert_holds(
        store, {"actions": np.array([0, 1, 0.5]), "x": [*narrow.astype("f4"), *wide], "episode": np.arange(3) // 2}
    )
    with pytest.raises(md.FormatError, match="too large for float64"):
        convert(demos({"actions": np.array([2**60 + 1])}, {"actions": np.ones(1)}), "data/demo_")


def test_a_key_named_episode_is_kept():
    demos({"actions": np.ones(2), "episode": np.full(2, 7)})
    np.savez("a.npz", done=[False, True], episode=[7, 7])
    for source, episodes in (("a.h5", "data/demo_"), ("a.npz", "done")):
        with pytest.warns(UserWarning, match="kept as 'source_episode'"):
            store = convert(source, episodes)
        assert (store["episode"].tolist(), store["source_episode"].tolist()) == ([0, 0], [7, 7])


def aloha(length):
    rng = np.random.default_rng(length)
    images = {camera: rng.integers(0, 256, (length, 8, 8, 3), np.uint8) for camera in ("top", "wrist")}
    return {"action": rng.random((length, 14), "f4"), "observations": {"qpos": rng.random(length), "images": images}}


@pytest.mark.parametrize("source", ["run", "run/episode_", "run/*.hdf5", "list"])
def test_aloha_has_a_file_for_each_episode(source):
    os.mkdir("run")
    paths, episodes = [f"run/episode_{number}.hdf5" for number in (8, 9, 10)], [aloha(n) for n in (3, 3, 2)]
    for number, (path, episode) in enumerate(zip(paths, episodes, strict=True)):
        write(path, episode, sim=True, seed=number)
    Path("run/episode_0_video.mp4").write_bytes(b"\0video")
    store = convert(paths if source == "list" else source, True)
    assert_holds(store, steps_of(episodes))
    assert store.attrs["sim"] is True and store.attrs["episodes"]["seed"] == [0, 1, 2]
    assert store.attrs["episodes"]["source"][2] == "episode_10.hdf5"
    assert_holds(convert(paths[0], True), steps_of(episodes[:1]))


def recorded(*names):
    os.mkdir("run")
    for name in names:
        write(f"run/{name}", {"action": np.ones(2)})
    return list(names)


@pytest.mark.parametrize(
    ("count", "stray"), [(1, "ep_0.h5.bak"), (2, "ep_1 (1).h5"), (2, "ep_2.h5.part"), (2, "ep_stats.h5")]
)
def test_a_stray_file_is_no_episode_unless_it_is_asked_for(count, stray):
    names = recorded(*(f"ep_{number}.h5" for number in range(count)), stray)
    with pytest.warns(UserWarning, match=f"are left out: {re.escape(stray)}. To take them, give a glob"):
        assert convert("run", True).attrs["episodes"]["source"] == names[:-1]
    assert f"are left out: {stray}" in run("convert", "run", "b", "--episodes").err and len(load("b")) == 2 * count
    with pytest.warns(UserWarning, match=f"are taken too: {re.escape(stray)}"):
        assert len(convert("run/*", True)) == 2 * len(names)
    assert len(convert([f"run/{name}" for name in names], True)) == 2 * len(names)


def test_a_backup_of_a_file_of_episodes_is_left_out():
    os.mkdir("suite")
    for name in ("open.h5", "put.h5", "put.h5.bak", "put.h5~"):
        demos(demo(2), path=f"suite/{name}")
    with pytest.warns(UserWarning, match=r"are left out: put.h5.bak, put.h5~\."):
        assert len(convert("suite", "data/demo_")) == 4


@pytest.mark.parametrize("source", ["run", "run/ep_", "run/*.h5"])
def test_a_gap_in_numbered_files_is_warned_of(source):
    recorded("ep_00.h5", "ep_01.h5", "ep_04.h5")
    Path("run/ep_02.h5.part").touch()
    with pytest.warns(UserWarning, match=r"lacks 2 of the numbers from 0 to 4, the first after ep_01\.h5"):
        assert len(convert(source, True)) == 6
    assert "lacks 2 of the numbers" in run("convert", source, "b", "--episodes").err


@pytest.mark.parametrize(
    "names",
    [
        ["20240101T120000_3_2.h5", "20240101T120000_7_2.h5"],
        ["1700000000.h5", "1700000060.h5"],
        ["a3f.h5", "b41c.h5", "pick.h5", "pick_up.h5"],
        ["bad_0.h5", "bad_1.h5", "good_0.h5", "good_1.h5", "good_2.h5"],
    ],
)
def test_other_names_are_neither_strays_nor_gaps(names):
    recorded(*names)
    assert convert("run", True).attrs["episodes"]["source"] == names


def jpeg(image):
    PIL.Image.fromarray(image).save(file := io.BytesIO(), "jpeg")
    return file.getvalue()


@pytest.mark.parametrize("as_strings", [False, True])
def test_aloha_with_padded_jpegs(as_strings, small_blocks):
    expected = {"top": [], "wrist": []}
    for number, length in enumerate([2, 3]):  # the first has as many steps as cameras
        episode = aloha(length)
        images = episode["observations"]["images"]
        encoded = {camera: list(map(jpeg, frames)) for camera, frames in images.items()}
        sizes = np.array([list(map(len, frames)) for frames in encoded.values()], "f4")
        for camera, frames in encoded.items():
            padded = np.array(frames, f"S{int(sizes.max())}")
            images[camera] = padded if as_strings else padded.view("u1").reshape(length, -1)
            expected[camera] += frames
        write(f"episode_{number}.hdf5", episode | {"compress_len": sizes}, compress=True)
    with pytest.warns(UserWarning, match="JPEGs, and are kept as their bytes") as warned:
        found = convert("episode_", True).read()
    assert len(warned) == 1
    assert {name: list(map(bytes, rows)) for name, rows in found["observations"]["images"].items()} == expected
    assert found["compress_len"].T.tolist() == [list(map(len, frames)) for frames in expected.values()]


def test_drq_keeps_its_reset_rows():
    episodes = [
        {name: np.random.default_rng(n).random((n + 1, 1)) for name in ("observation", "action")} for n in (2, 3)
    ]
    os.mkdir("buffer")
    for number, episode in zip((9, 10), episodes, strict=True):
        np.savez_compressed(f"buffer/20240101T120000_{number}_{len(episode['action']) - 1}.npz", **episode)
    assert_holds(convert("buffer", True), steps_of(episodes))
    with pytest.warns(UserWarning, match="pass episodes=True"):
        assert len(convert("buffer", None)) == 7


def test_stores_and_folders_as_episodes():
    episodes = [{"action": np.arange(n), "x": np.arange(2 * n).reshape(2, n)} for n in (3, 4)]
    for number, episode in enumerate(episodes):
        md.save(f"stores/{number}", episode, sync=False)
        os.makedirs(f"folders/run_{number}")
        for name, array in episode.items():
            np.save(f"folders/run_{number}/{name}.npy", array)
    for source in ("stores", "folders"):
        assert_holds(convert(source, True, axis={"x": 1}), steps_of([one | {"x": one["x"].T} for one in episodes]))
    with pytest.raises(ValueError, match="not named alike"):
        convert("folders/run_0", True)
    with pytest.raises(TypeError, match="is for a path"):
        convert(md.open("stores/0"), True)


def test_files_that_are_not_one_episode_each():
    with pytest.raises(md.FormatError, match=r"is not one episode.* episodes='data/demo_'"):
        convert(demos(demo(2)), True)
    np.savez("a.npz", is_first=[True], is_last=[False], stepid=np.zeros((1, 20), "u1"))
    with pytest.raises(md.FormatError, match="DreamerV3's replay, whose episodes cross files"):
        convert("a.npz", True)


def test_a_file_that_changes_between_the_passes(monkeypatch):
    for number in range(2):
        np.savez(f"{number}.npz", action=np.ones(2))
    name = laying.Steps._name
    monkeypatch.setattr(laying.Steps, "_name", lambda *given: (name(*given), np.savez("1.npz", action=np.ones(3))))
    with pytest.raises(md.FormatError, match=r"1\.npz was changed"):
        convert("*.npz", True)


def d4rl():
    rng = np.random.default_rng(0)
    flags = np.isin(np.arange(9), [1, 2]).astype("f4")[:, None], np.isin(np.arange(9), [2, 5])
    steps = {"observations": rng.random((9, 3)), "infos": {"qpos": rng.random(9)}}
    steps |= {"terminals": flags[0], "timeouts": flags[1]}
    write("a.h5", steps | {"metadata": {"algorithm": "SAC", "iteration": 5, "bias": np.ones(9)}})
    return steps


@pytest.mark.parametrize(
    ("marks", "lengths"),
    [(["terminals", "timeouts"], [2, 1, 3, 3]), ("terminals", [2, 1, 6]), (["timeouts"], [3, 3, 3])],
)
def test_d4rl(marks, lengths, small_blocks):
    steps = d4rl()
    store = convert("a.h5", marks)
    assert_holds(store, steps_of([steps], lengths))
    assert store.attrs == {"metadata": {"algorithm": "SAC", "iteration": 5, "bias": [1] * 9}}
    assert_holds(convert("a.h5", marks, keys="infos"), steps_of([{"infos": steps["infos"]}], lengths))


def test_what_has_no_rows_and_is_large_is_left_out_with_a_warning():
    d4rl()
    with h5py.File("a.h5", "a") as file:
        file["metadata/weight"] = np.ones((256, 256))
    with pytest.warns(UserWarning, match=r"\('metadata', 'weight'\) has no row for each step"):
        assert len(convert("a.h5", "terminals")) == 9
    with h5py.File("a.h5", "a") as file:
        file["rewards"] = np.ones(8)
    with pytest.raises(md.FormatError, match="'rewards' has 8 rows, and there are 9 steps"):
        convert("a.h5", "terminals", keys=["rewards", "infos"])


def test_flat_steps_with_values_by_episode():
    data = {"action": torch.ones(3), "ends": torch.tensor([1, 3]), "return": torch.arange(2), "size": [64] * 4}
    torch.save(data | {"meta": {"time": torch.arange(3)}}, "a.pt")
    store = convert("a.pt", "ends")
    assert store.attrs == {"size": [64] * 4, "episodes": {"return": [0, 1]}}
    assert_holds(store, {"action": data["action"], "meta": {"time": np.arange(3)}, "episode": np.array([0, 1, 1])})


def test_the_episodes_of_flat_shards_are_numbered_on():
    for number, terminals in enumerate([[0.0, 1.0], [0.0, 0.0], [1.0, 1.0]]):
        np.savez(f"maze_{number}.npz", observations=np.ones((2, 2)), terminals=terminals)
    assert convert("maze_", "terminals")["episode"].tolist() == [0, 0, 1, 1, 2, 3]
    assert convert(convert("maze_", None), "terminals")["episode"].tolist() == [0, 0, 1, 1, 1, 2]


@pytest.mark.parametrize(
    ("ends", "numbers", "warning"),
    [
        ([2, 5], [0, 0, 1, 1, 1], None),
        ([1, 2, 3, 4, 5], [0, 1, 2, 3, 4], None),
        ([2.0, 5.0], [0, 0, 1, 1, 1], None),
        ([0, 2, 2, 5], [0, 0, 1, 1, 1], "no steps are left out: 2, the first at 0"),
        ([1, 3], [0, 1, 1, 2, 2], "ends at 3 of 5 steps"),
    ],
)
def test_stop_offsets(ends, numbers, warning, recwarn):
    write("a.h5", {"data": {"action": np.arange(5), "x": np.ones(5)}, "meta": {"episode_ends": ends}})
    expected = {"action": np.arange(5), "episode": np.array(numbers)}
    for key in ("action", "data/action", ("data", "action")):
        assert_holds(convert("a.h5", "meta/episode_ends", keys=[key]), expected)
    assert_holds(convert("a.h5", ("meta", "episode_ends")), expected | {"x": np.ones(5)})
    assert all(warning in str(one.message) for one in recwarn) and bool(recwarn.list) == bool(warning)


@pytest.mark.parametrize(
    ("ends", "message"),
    [
        ([3, 2, 5], "must rise, but has 2 after 3, at 1"),
        (np.array([3, 2, 5], "u1"), "must rise"),
        ([2, 6], "has 6 at 1, which is neither a flag nor a stop within the 5 steps"),
        ([-1, 5], "has -1 at 0"),
        ([np.nan, 5], "has nan at 0"),
        ([True, False], "is not a flag, 0 or 1, for each of the 5 steps"),
        ([0, 0, 1, 2, 2], r"use store.episodes\(by=key\)"),
        ([0, 0, 1, 1, 1], r"use store.episodes\(by=key\)"),
        ([[2, 5]], r"has shape \[1, 2\], so it cannot mark"),
    ],
)
def test_marks_that_are_wrong(ends, message):
    np.savez("a.npz", action=np.arange(5), episode_mark=ends)
    with pytest.raises(md.SchemaError, match=message):
        convert("a.npz", "episode_mark")


def test_datasets_that_know_their_episodes():
    for name in "ab":
        write_dataset(Path(name), "v3.0", lengths=(2,))
    assert convert(["a", "b"], None, keys="task")["episode"].tolist() == [0, 0, 1, 1]
    for source, episodes in (("a", True), ("a", "episode_index"), (["a", "b"], True)):
        with pytest.raises(ValueError, match="says where its episodes are"):
            convert(source, episodes)


def test_an_argument_that_names_nothing():
    with pytest.raises(KeyError, match=r"no key 'demo_', and no episodes whose keys start so.* episodes='data/demo_'"):
        convert(demos(demo(2)), "demo_")
    d4rl()
    for wrong in ("terminal", ["terminal"]):
        with pytest.raises(KeyError, match="Did you mean 'terminals'"):
            convert("a.h5", wrong)
    for wrong in ("info", "infos"):
        with pytest.raises(KeyError, match="no episodes whose keys start so"):
            convert("a.h5", wrong)
    for wrong in (3, [], [2, 5], np.array([2, 5])):
        with pytest.raises(TypeError, match="episodes is True, a prefix"):
            convert("a.h5", wrong)


@pytest.mark.parametrize(
    "make", [lambda: demos(demo(2), demo(3)), lambda: write("a.h5", {"x": np.ones(5), "episode_ends": [2, 5]})]
)
def test_without_the_argument_a_warning_gives_it(make):
    make()
    with pytest.warns(UserWarning, match="is copied as it lies") as warned:
        convert("a.h5", None)
    argument, option = re.search(r"episodes='(.*)' \(`(.*)`", str(warned[0].message)).groups()
    output("convert", "a.h5", "b", *shlex.split(option))
    assert convert("a.h5", argument)["episode"].tolist() == load("b")["episode"].tolist() == [0, 0, 1, 1, 1]


def test_the_command():
    steps = d4rl()
    option = re.search("rows, pass `(.*)`, or choose", run("convert", "a.h5", "plain").err)[1]
    assert f"pass `{option}`" in error("convert", "a.h5", "flags", "--episodes", "terminals,timeouts")
    output("convert", "a.h5", "flags", *shlex.split(option))
    assert_holds(load("flags"), steps_of([steps], [2, 1, 3, 3]))
    for number in range(2):
        write(f"episode_{number}.hdf5", aloha(number + 2))
    output("convert", "episode_", "files", "--episodes", "-k", "action")
    assert_holds(load("files"), steps_of([{"action": aloha(length)["action"]} for length in (2, 3)]))
    assert "Did you mean" in error("convert", "a.h5", "b", "--episodes", "timeout")


@pytest.mark.parametrize("wrong", [("terminals", "timeouts"), "terminals,timeouts", "terminals, timeouts"])
def test_several_marks_in_one_key_get_the_list(wrong):
    d4rl()
    with pytest.raises(KeyError, match=re.escape("pass episodes=['terminals', 'timeouts']")):
        convert("a.h5", wrong)


def test_a_mark_that_is_missing_is_not_taken_for_a_slip():
    write("a.h5", {"actions": np.ones((3, 1)), "terminals": [False, True, False]})
    with pytest.raises(KeyError, match=r"no key 'timeouts'. To go by the others, pass episodes=.*'terminals'.* \("):
        convert("a.h5", ["terminals", "timeouts"])
    for wrong in ("timeouts", ["timeouts"]):
        with pytest.raises(KeyError, match="The keys are 'actions', 'terminals'"):
            convert("a.h5", wrong)
    assert convert("a.h5", ["terminals"])["episode"].tolist() == [0, 0, 1]


@pytest.mark.parametrize("prefix", ["data/demo_1", "data/demo_1/"])
def test_the_name_of_one_episode_is_no_prefix(prefix):
    robomimic()
    message = error("convert", "a.h5", "b", "--episodes", prefix)
    assert "names one episode. To lay the episodes end to end, pass `--episodes data/demo_`" in message


def test_a_warning_of_many_long_keys_is_short():
    others = {f"camera_{number}": {"calibration_of_the_left_lens": np.ones(2000)} for number in range(30)}
    write("a.h5", {"data": {"demo_0": demo(2)}, "rig": others})
    warning = run("convert", "a.h5", "b", "--episodes", "data/demo_").err
    assert "camera_0" in warning and "and 26 more" in warning and len(warning) < 400


@pytest.mark.parametrize(
    ("make", "source", "steps"),
    [
        (robomimic, "a.h5", 4),
        (d4rl, "a.h5", 3),
        (lambda: recorded("ep_0.h5", "ep_1.h5"), "run", 2),
        (lambda: recorded("ep_0.h5", "ep_1.h5"), "run/*.h5", 2),
        (lambda: recorded("ep_0.h5"), "run/ep_0.h5", 2),
        (lambda: write_dataset(Path("a"), "v3.0", lengths=(2,)), "a", 2),
    ],
)
def test_a_preview_of_an_episode_says_how_to_convert_for_it(make, source, steps):
    make()
    words = shlex.split(error("preview", source, "x.png", "--episode", -1).partition(": memmapdict ")[2])
    output(*words)
    assert f", {steps} steps of" in output("preview", words[2], "x.png", "--episode", -1)
