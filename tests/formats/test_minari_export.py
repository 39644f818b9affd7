"""Exports to Minari, read by its own reader."""

import os
import shutil

import minari
import numpy as np
import pytest
from click.testing import CliRunner
from gymnasium import spaces
from support.formats import assert_holds
from support.minari import IMAGE, LENGTHS, NESTED, steps_in, write

import memmapdict as md
from memmapdict.cli import main
from memmapdict.formats import minari_export

EPISODE = np.repeat([0, 1, 2], LENGTHS)
LAST = np.r_[np.diff(EPISODE) > 0, True]
OBS = (np.arange(9) + EPISODE).astype(np.float32)[:, None] * np.float32([1, -1])
STEPS = {
    "obs": OBS,
    "next_obs": OBS + np.float32([1, -1]),
    "action": np.arange(9) % 4,
    "reward": np.arange(9, dtype=np.float32),
    "terminated": LAST & (EPISODE == 0),
    "truncated": LAST & (EPISODE > 0),
    "episode": EPISODE,
}


@pytest.fixture(autouse=True)
def own_datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))


def exported(source, **options):
    md.export(source, "out", format="minari", **options)
    return minari.MinariDataset("out/data")


def without(*names):
    return {name: value for name, value in STEPS.items() if name not in names}


@pytest.mark.parametrize("most_steps", [1, 2, 4096])
def test_minari_lists_loads_and_samples_an_export(most_steps, monkeypatch):
    monkeypatch.setattr(minari_export, "_MOST_STEPS", most_steps)
    others = {"task": ["é" * step for step in range(9)], "sim": {"qpos": OBS}}
    store = md.save("a", STEPS | others, attrs={"author": "Ada", "episodes": 3})
    md.export(store, "datasets/mine/walk-v2", format="minari")
    assert list(minari.list_local_datasets()) == ["mine/walk-v2"]
    dataset = minari.load_dataset("mine/walk-v2")
    assert (dataset.total_episodes, dataset.total_steps, dataset.spec.version) == (3, 9, 2)
    assert (dataset.observation_space, dataset.action_space) == (spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(4))
    assert sorted(map(len, dataset.sample_episodes(3))) == sorted(LENGTHS)
    assert dataset.filter_episodes(lambda episode: episode.truncations[-1]).total_steps == 6
    assert (dataset.storage.metadata["author"], dataset.storage.metadata["episodes"]) == ({"Ada"}, 3)
    assert_holds(steps_in("datasets/mine/walk-v2"), STEPS | {"infos": others})


def test_spaces_from_the_fields_hold_every_value_and_images_stay_exact():
    rng = np.random.default_rng(0)
    frames = rng.integers(0, 256, (4, 32, 32, 3), np.uint8)
    seen = {"rgb": frames, "on": frames[:, 0, 0] > 99, "id": np.arange(-2, 2), "say": ["", "go", "été", "x"]}
    obs, next_obs = ({name: values[part] for name, values in seen.items()} for part in (slice(3), slice(1, 4)))
    steps = {name: values[:3] for name, values in STEPS.items()} | {"obs": obs, "next_obs": next_obs}
    dataset = exported(md.save("a", steps | {"action": np.array([-1, 0, 1])}))
    assert_holds(dataset[0].observations, seen)
    for step in range(4):
        assert {name: np.asarray(one[step]) if name != "say" else one[step] for name, one in seen.items()} in (
            dataset.observation_space
        )
    assert np.array(-1) in dataset.action_space


@pytest.mark.parametrize("layout", ["hdf5", "arrow"])
def test_a_round_trip_keeps_values_spaces_seeds_and_the_environment(layout):
    def extras(number, length):
        infos = {"qpos": np.arange(2.0 * length + 2).reshape(-1, 2)}
        return {"seed": 2**64 - 1 - number, "options": {"goal": {"x": number}}, "infos": infos}

    obs = spaces.Dict({"all": NESTED, "rgb": IMAGE})
    folder = write(layout, obs, spaces.Discrete(50), change=extras, env="CartPole-v1")
    before, after = minari.load_dataset("made-v0"), exported(md.convert(folder, "a"))
    assert_holds(steps_in("out"), steps_in(folder))
    assert (after.observation_space, after.action_space) == (obs, spaces.Discrete(50))
    assert after.env_spec == before.env_spec
    assert list(after.storage.get_episode_metadata(range(3))) == list(before.storage.get_episode_metadata(range(3)))


def test_a_subset_keeps_its_order_and_its_seeds_and_a_selection_its_spaces():
    store = md.convert(write(obs=NESTED, change=lambda number, _: {"seed": 10 + number}), "a")
    dataset = exported(store.exclude(("obs", "grid"), ("next_obs", "grid")).episodes().subset([2, 0]))
    assert [episode.rewards[0] for episode in dataset] == [3.5, 1.5]
    assert [one["seed"] for one in dataset.storage.get_episode_metadata([0, 1])] == [12, 10]
    assert dataset.observation_space == spaces.Dict({name: one for name, one in NESTED.items() if name != "grid"})


@pytest.mark.parametrize("change", ["join", "merge", "cut"])
def test_seeds_are_not_given_to_other_episodes(change):
    store = md.convert(write(change=lambda number, _: {"seed": number}), "a")
    joined = md.concat([store, md.save("copy", store)])
    source = {"join": joined, "merge": md.save("b", joined), "cut": store[1:]}[change]
    with pytest.warns(UserWarning, match="'episodes' is left out"):
        dataset = exported(source)
    assert not any("seed" in one for one in dataset.storage.get_episode_metadata(range(len(dataset))))


def test_the_names_and_the_flags_of_d4rl_are_taken():
    theirs = {"observations": OBS, "next_observations": STEPS["next_obs"], "actions": STEPS["action"]}
    theirs |= {"rewards": STEPS["reward"][:, None], "terminals": STEPS["terminated"][:, None].astype(np.float32)}
    exported(md.save("a", theirs | {"timeouts": STEPS["truncated"]}).episodes(ends=["terminals", "timeouts"]))
    assert_holds(steps_in("out"), STEPS)


def test_what_the_steps_lack_is_made_up_with_a_warning():
    with pytest.warns(UserWarning, match="no 'next_obs'.*written twice.*no 'reward'.*no 'truncated'"):
        exported(md.save("a", without("next_obs", "reward", "truncated")))
    next_obs = np.where(LAST[:, None], OBS, STEPS["next_obs"])
    assert_holds(steps_in("out"), STEPS | {"next_obs": next_obs, "reward": np.zeros(9)})


def test_an_episode_buffer_gives_each_episode_whole_with_its_last_observation():
    buffer = md.EpisodeBuffer("buffer", 8, envs=2)
    for step in range(5):
        obs = np.array([step + (step > 2), 100 + step])
        ends = {"terminated": [step == 2, False], "truncated": False}
        buffer.extend({"obs": obs, "next_obs": obs + 1, "action": [0, 1], "reward": 1.0, **ends})
    dataset = exported(buffer)
    assert [one.observations.tolist() for one in dataset] == [[1, 2, 3], [101, 102, 103, 104, 105], [4, 5, 6]]
    assert [one.terminations[-1] for one in dataset] == [True, False, False]
    dataset = exported(md.open("buffer").episodes().subset([2, 0]), overwrite=True)
    assert [one.observations.tolist() for one in dataset] == [[4, 5, 6], [1, 2, 3]]


@pytest.mark.parametrize("most_steps", [1, 4096])
def test_a_next_obs_that_is_not_the_next_obs_is_named_and_nan_is_no_difference(most_steps, monkeypatch):
    monkeypatch.setattr(minari_export, "_MOST_STEPS", most_steps)
    store = md.save("a", STEPS)
    store["next_obs"][6, 1] = np.nan
    with pytest.raises(ValueError, match="in episode 2, 'next_obs' of step 2 is not 'obs' of step 3"):
        exported(store)
    assert os.listdir() == ["a"]
    store["obs"][7, 1] = np.nan
    assert np.isnan(exported(store)[2].observations[3, 1])


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (without("action") | {"act": OBS}, "Minari needs the key 'action'. Did you mean 'act'"),
        (STEPS | {"next_obs": OBS[:, :1]}, "the next ones differ in 'obs'"),
        (STEPS | {"x": [[1] * size for size in range(9)], "y": [b"a"] * 9}, "'x' varies in size; 'y' is bytes"),
        (STEPS | {"a/b": OBS}, "'a/b' has a name that is no name in HDF5"),
        (STEPS | {"terminated": OBS}, "'terminated' is not one flag a step"),
        (STEPS | {"x": OBS, "infos": {"x": {"y": OBS}}}, "would have the same name in infos as 'x'"),
        (STEPS | {"x": ["\0"] * 9}, "'x': a row has a zero character"),
    ],
)
def test_what_minari_cannot_hold_is_named(steps, message):
    with pytest.raises(md.SchemaError, match=message):
        exported(md.save("a", steps))
    assert os.listdir() == ["a"]


def test_a_source_with_no_episodes_is_refused():
    store = md.save("a", STEPS)
    for empty in (store.episodes()[:0], md.EpisodeBuffer("buffer", 8)):
        with pytest.raises(ValueError, match="no episodes"):
            exported(empty)
    with pytest.raises(ValueError, match=r"ends=.*arguments of episodes\(\)"):
        exported(store.exclude("episode"))


def test_a_saved_copy_of_episodes_is_taken():
    exported(md.save("b", md.save("a", STEPS).episodes().exclude("episode")))
    assert_holds(steps_in("out"), STEPS)


def test_the_command_exports_the_keys_that_are_chosen():
    md.save("a", STEPS | {"x": [b"a"] * 9})
    keys = [f"--key={name}" for name in without("episode")]
    assert CliRunner().invoke(main, ["export", "a", "out", "--format=minari", *keys]).exit_code == 0
    assert_holds(steps_in("out"), STEPS)


def test_attrs_may_give_a_space_and_cannot_break_the_reader():
    attrs = {"action_space": {"type": "Discrete", "n": 9}, "observation_space": "wide", "env_spec": "CartPole-v1"}
    with pytest.warns(UserWarning, match="'env_spec' is not the JSON of an EnvSpec"):
        dataset = exported(md.save("a", STEPS, attrs=attrs | {"total_steps": 1}))
    assert (dataset.action_space, dataset.observation_space.shape, dataset.total_steps) == (spaces.Discrete(9), (2,), 9)


def test_overwrite_replaces_only_a_minari_dataset():
    store, folder = md.save("a", STEPS), write("parquet")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        md.export(store, folder, format="minari")
    (folder / "data/1/notes.txt").write_text("mine")
    for path in (folder, folder / "data", "a"):
        with pytest.raises(FileExistsError, match="is not a Minari dataset"):
            md.export(store, path, format="minari", overwrite=True)
    (folder / "data/1/notes.txt").unlink()
    md.export(store, folder, format="minari", overwrite=True)
    assert_holds(steps_in(folder), STEPS)


def test_a_name_that_minari_cannot_list_is_warned_of():
    with pytest.warns(UserWarning, match=r"list_local_datasets\(\) will fail for all of .* rename it to 'walk-v0'"):
        md.export(md.save("a", STEPS), "datasets/walk", format="minari")
    assert minari.load_dataset("walk").spec.dataset_id == "walk-v0"
    with pytest.raises(TypeError):
        minari.list_local_datasets()
    shutil.move("datasets/walk", "datasets/walk-v0")
    assert list(minari.list_local_datasets()) == ["walk-v0"]
