"""Reading datasets that Minari wrote, beside its own reader."""

import re
import shutil
import subprocess
import sys

import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from support.cli import error, run
from support.formats import assert_holds
from support.minari import IMAGE, LENGTHS, NESTED, edit_json, steps_in, write

import memmapdict as md

LAYOUTS = ["hdf5", "arrow", "parquet"]


@pytest.fixture(autouse=True)
def own_datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))


def converted(folder, **options):
    return md.convert(folder, "store", backend="numpy", **options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_kind_of_space_reads_as_in_minari(layout, small_blocks):
    action = spaces.Tuple([spaces.Text(3), spaces.Box(-1, 1, (2, 1), np.float16), spaces.MultiBinary(3)])
    folder = write(layout, NESTED, action)
    store = converted(folder)
    assert store.batch_size == (sum(LENGTHS),)
    assert_holds(store, steps_in(folder))


def test_episodes_come_in_the_order_of_their_numbers_from_the_data_folder_too():
    folder = write(lengths=range(1, 13))
    assert_holds(converted(folder / "data"), steps_in(folder))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("jpeg", [True, False])
def test_images_have_the_pixels_that_minari_gives(layout, jpeg, small_blocks):
    obs = spaces.Dict({"rgb": IMAGE, "grey": spaces.Box(0, 255, (33, 32), np.uint8)})
    still = {"observations": {name: np.full((2, *space.shape), 90, np.uint8) for name, space in obs.items()}}
    folder = write(layout, obs, change=lambda _, length: still if length == 1 else {}, jpeg_encoding=jpeg)
    if jpeg and layout == "hdf5":
        with h5py.File(folder / "data/main_data.hdf5") as file:
            assert [file[f"episode_{number}/observations/rgb"].ndim for number in (0, 1)] == [1, 2]
    assert_holds(converted(folder), steps_in(folder))


def test_raw_images_of_a_release_before_jpeg_are_read():
    folder = write(obs=IMAGE, jpeg_encoding=False)
    expected = steps_in(folder)
    edit_json(folder / "data/metadata.json", jpeg_encoding=None, observation_space=None)
    assert_holds(converted(folder), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_infos_with_a_row_for_each_observation_become_two_keys(layout):
    def infos(number, length):
        rows = range(number, number + length + 1)
        inner = {"qpos": np.ones((length + 1, 2, 3)).cumsum(0), "won": [row > 2 for row in rows]}
        return {"infos": {"sim": inner, "note": ["é" * row for row in rows], "xy": [[row, 1.5] for row in rows]}}

    if layout == "hdf5":  # Minari's own writer takes no lists of lists there
        folder = write(
            change=lambda *given: {"infos": (found := infos(*given)["infos"]) | {"xy": np.array(found["xy"])}}
        )
    else:
        folder = write(layout, change=infos)
    store = converted(folder)
    assert {"infos", "next_infos"} < set(store.keys())
    assert_holds(store, steps_in(folder))


def test_flat_infos_that_minari_cannot_read_back_from_arrow_are_read():
    store = converted(write("arrow", lengths=[2], change=lambda *_: {"infos": {"t": np.array([4, 5, 6])}}))
    assert (store["infos", "t"].tolist(), store["next_infos", "t"].tolist()) == ([4, 5], [5, 6])


def test_infos_of_other_lengths_are_repeated_or_named_in_a_warning():
    def infos(number, length):
        rare = {"rare": np.ones(length)} if number else {}
        return {"infos": {"step": np.arange(length), "task": number, "odd": np.ones(2 * length + 2), **rare}}

    with pytest.warns(UserWarning, match=r"'odd'\) has shape \[8\] in episode_0.*'rare'\) is missing from episode_0"):
        store = converted(write(change=infos))
    assert_holds(store["infos"], {"step": np.r_[0:3, 0:1, 0:5], "task": np.repeat([0, 1, 2], LENGTHS)})


def test_infos_with_holes_in_arrow_are_named_in_a_warning():
    infos = {"infos": {"maybe": [None, 1], "uneven": [[1], [2, 3]], "fine": [1, 2]}}
    with pytest.warns(UserWarning, match=r"'maybe'\) has None among.*'uneven'\) has lists of different lengths"):
        store = converted(write("arrow", lengths=[1], change=lambda *_: infos))
    assert list(store["infos"].keys()) == ["fine"]


@pytest.mark.parametrize("layout", ["hdf5", "parquet"])
def test_metadata_goes_to_attrs(layout):
    resets = [{"seed": 2**64 - 1, "options": {"goal": {"x": 1.5}}}, {}, {"seed": 0}]
    attrs = converted(write(layout, IMAGE, change=lambda number, _: resets[number], description="yes: no")).attrs
    assert attrs["episodes"]["seed"] == [2**64 - 1, None, 0]
    assert attrs["episodes"]["options/goal/x"] == [1.5, None, None]
    assert (attrs["dataset_id"], attrs["description"]) == ("made-v0", "yes: no")
    assert attrs["observation_space"] == {"type": "Box", "dtype": "uint8", "shape": [32, 40, 3], "low": 0, "high": 255}


def test_episodes_with_no_last_observation_are_read_with_a_warning():
    folder = write(change=lambda _, length: {"observations": np.ones((length, 2), np.float32)})
    with pytest.warns(UserWarning, match="no 'next_obs'"):
        assert_holds(converted(folder), steps_in(folder))


def test_keys_choose_and_opening_says_to_convert():
    folder = write()
    assert set(converted(folder, keys=["action"]).keys()) == {"action", "episode"}
    with pytest.raises(md.FormatError, match="convert"):
        md.open(folder)


def test_a_key_by_minaris_name_gets_ours():
    folder = write()
    with pytest.raises(KeyError, match="Did you mean 'obs'"):
        converted(folder, keys=["observations"])
    assert set(converted(folder, keys=["obs"]).keys()) == {"obs", "episode"}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_dataset_without_its_metadata_is_named(layout):
    folder = write(layout)
    (folder / "data/metadata.json").unlink()
    with pytest.raises(md.FormatError, match=r"Minari dataset, but has no metadata\.json"):
        converted(folder)
    assert "Minari dataset" in error("info", folder)


def test_the_file_of_a_dataset_points_to_its_folder():
    folder = write()
    file = folder / "data/main_data.hdf5"
    for episodes in (None, "episode_"):
        with pytest.warns(UserWarning, match=re.escape(f"convert the folder {folder} ")):
            converted(file, episodes=episodes, overwrite=True)
    assert f"convert the folder {folder} " in run("info", file).err
    assert error("preview", file, "x.png", "--episode", 0).endswith(f"convert {folder} {folder}.store\n")


def in_hdf5(change):
    def damage(data):
        with h5py.File(data / "main_data.hdf5", "a") as file:
            change(file)

    return damage


def replaced(name, value):
    def change(file):
        del file[name]
        file[name] = value

    return in_hdf5(change)


def cut(name, size):
    return lambda data: (data / name).write_bytes((data / name).read_bytes()[:size])


def moved_out(name):
    def damage(data):
        (data / name).symlink_to((data / name).rename(data.parent.parent / "elsewhere"))

    return damage


def edited(name="metadata.json", **changes):
    return lambda data: edit_json(data / name, **changes)


DAMAGE = [
    ("hdf5", cut("main_data.hdf5", 3000), r"main_data.hdf5 is damaged or cut off"),
    ("hdf5", cut("metadata.json", 60), r"metadata.json is damaged or cut off"),
    ("hdf5", lambda data: (data / "main_data.hdf5").unlink(), r"main_data.hdf5 is missing"),
    ("hdf5", edited(total_steps=8), r"metadata.json says that there are 8 steps, and the episodes have 9"),
    ("hdf5", edited(total_episodes=2), r"counts 2 episodes, and leaves out episode_2"),
    ("hdf5", edited(total_episodes=10**15), r"'episode_3' is missing"),
    ("hdf5", edited(total_episodes="3"), r"metadata.json: total_episodes is '3'"),
    ("hdf5", edited(data_format="../x"), r"data_format is '../x'"),
    ("hdf5", edited(action_space='{"type": "Box"}'), r"metadata.json: action_space cannot be read"),
    ("hdf5", in_hdf5(lambda file: file.pop("episode_1")), r"'episode_1' is missing"),
    ("hdf5", in_hdf5(lambda file: file.pop("episode_2/actions")), r"episode_2: 'actions' is missing"),
    ("hdf5", replaced("episode_2/actions", np.ones(6)), r"episode_2: 'actions' has 6 rows, and there are 5 rewards"),
    ("hdf5", replaced("episode_2/observations", np.ones((6, 3))), r"episode_2: .* shape \[3\], and its space \[2\]"),
    ("hdf5", replaced("episode_2/observations", np.ones((5, 2))), r"'obs' has shape \[5, 2\] in episode_2"),
    ("hdf5", replaced("episode_1", h5py.ExternalLink("other.h5", "/")), r"episode_1 lies in another file"),
    ("hdf5", moved_out("main_data.hdf5"), r"main_data.hdf5 is a link that leads out"),
    ("hdf5", moved_out("metadata.json"), r"metadata.json is a link that leads out"),
    ("arrow", cut("1/part-0.arrow", 500), r"1/part-0.arrow is damaged or cut off"),
    ("arrow", lambda data: shutil.rmtree(data / "1"), r"'1' is missing"),
    ("arrow", lambda data: (data / "2/metadata.json").unlink(), r"2/metadata.json is missing"),
    ("arrow", edited("2/metadata.json", total_steps=2), r"2/part-0.arrow has 6 rows, and its metadata.json says 2"),
    ("arrow", edited(action_space=None), r"has no action_space"),
    ("arrow", moved_out("1"), r"1/metadata.json is a link that leads out"),
    ("parquet", cut("0/part-0.parquet", 0), r"0/part-0.parquet is damaged or cut off"),
]


@pytest.mark.parametrize(("layout", "damage", "message"), DAMAGE)
def test_damage_is_named_and_leaves_no_store(layout, damage, message, tmp_path):
    folder = write(layout)
    damage(folder / "data")
    with pytest.raises(md.FormatError, match=message):
        converted(folder)
    assert not (tmp_path / "store").exists()


def test_a_frame_that_is_cut_off_or_of_another_size_is_named():
    folder = write(obs=IMAGE)
    with h5py.File(folder / "data/main_data.hdf5", "a") as file:
        file["episode_2/observations"][3] = file["episode_2/observations"][3][:900]
    with pytest.raises(md.FormatError, match="episode_2/observations: frame 3 is not a whole JPEG"):
        converted(folder)
    smaller = minari.serialization.serialize_space(spaces.Box(0, 255, (32, 32, 3), np.uint8))
    edit_json(folder / "data/metadata.json", observation_space=smaller)
    with pytest.raises(md.FormatError, match=r"frame 0 is \[32, 40, 3\], and its space \[32, 32, 3\]"):
        converted(folder)


def test_a_dataset_in_a_download_cache_is_read(tmp_path):
    folder = write("arrow")
    expected = steps_in(folder)
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate([path for path in folder.rglob("*") if path.is_file()]):
        path.symlink_to(path.rename(tmp_path / f"blobs/{number}"))
    assert_holds(converted(folder), expected)


def test_a_dataset_with_no_episodes_is_refused():
    with pytest.raises(md.FormatError, match="has no episode"):
        converted(write(lengths=[]))


def test_a_layout_imports_only_what_it_needs():
    folder = write()
    heavy = "{'minari', 'gymnasium', 'pyarrow', 'PIL'}"
    code = (
        f"import sys, memmapdict as md; store = md.convert({str(folder)!r}, 'store', backend='numpy'); "
        f"print(len(store), sorted({heavy} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "9 []\n"


def test_the_file_of_a_dataset_with_jpegs_is_refused_with_its_folder():
    folder = write(obs=IMAGE).rename("{walk}").absolute()
    assert f"convert the folder {folder} " in error("convert", folder / "data/main_data.hdf5", "a")
    assert len(converted(folder)) == sum(LENGTHS)
