"""LeRobot datasets that are unusual or damaged. tests/heavy/peer_lerobot.py has those that LeRobot writes."""

import io
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support import cli
from support.lerobot import CAMERA, FPS, numbers_on, write_dataset, write_lines, write_table, write_video

import memmapdict as md

VERSIONS = pytest.mark.parametrize("version", ["v2.1", "v3.0"])
EPISODES = "set/meta/episodes/chunk-000/file-000.parquet"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1000\n"


def convert(**options):
    return md.convert("set", "store", backend="numpy", **options)


def refused(pattern, path=""):
    with pytest.raises(md.FormatError, match=pattern) as caught:
        convert()
    assert str(path) in str(caught.value)
    assert not Path("store").exists()


def last(suffix):
    return max(Path("set/data" if suffix == "parquet" else "set/videos").rglob(f"*.{suffix}"))


def change_info(**changes):
    path = Path("set/meta/info.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_table(path, changes):
    table = pq.read_table(path)
    columns = dict(zip(table.column_names, table.columns, strict=True)) | changes
    write_table(path, {name: column for name, column in columns.items() if column is not None})


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    return {"bytes": file.getvalue(), "path": "frame.png"}


def assert_whole(store):
    assert store["action"].tolist() == [[step, -step] for step in range(8)]
    assert numbers_on(store[CAMERA]) == list(range(8))
    assert store["episode"].tolist() == [0, 0, 0, 1, 2, 2, 2, 2]
    assert list(store.read()["task"]) == ["even"] * 3 + ["odd"] + ["even"] * 4


@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
def test_a_dataset_is_recognised_and_read_in_pieces(version, small_blocks, monkeypatch):
    monkeypatch.setattr("memmapdict.formats.lerobot_columns._MOST_ROWS", 3)
    write_dataset("set", version)
    assert_whole(store := convert())
    assert (store.attrs["fps"], store.attrs["codebase_version"]) == (FPS, version)


def test_the_command_line_lists_and_converts_it():
    write_dataset("set", "v3.0")
    assert "uint8[8, 16, 32, 3]" in cli.run("info", "set").out
    cli.output("convert", "set", "store")
    assert_whole(md.open("store", backend="numpy"))
    with pytest.raises(md.FormatError, match="Convert it: memmapdict convert"):
        md.open("set")


@VERSIONS
def test_a_snapshot_of_links_into_a_cache(version):
    Path("blobs").mkdir()
    for number, path in enumerate(sorted(write_dataset("set", version).rglob("*.*"))):
        if path.is_file():
            path.symlink_to(path.rename(f"blobs/{number}").resolve())
    assert_whole(convert())


@VERSIONS
def test_other_keys_need_neither_the_videos_nor_av(version, monkeypatch):
    write_dataset("set", version)
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, "memmapdict.formats.video", raising=False)
    with pytest.raises(ImportError, match=re.escape("memmapdict[lerobot]")):
        convert()
    shutil.rmtree("set/videos")
    refused(r"\.mp4 is missing.*Choose the keys to take, from 'action'")
    assert list(convert(keys=["action"]).keys()) == ["action", "episode"]


@VERSIONS
@pytest.mark.parametrize("suffix", ["parquet", "mp4"])
@pytest.mark.parametrize("harm", ["removed", "pointer", "empty", "halved", "last bytes lost"])
def test_a_bad_file_is_named(version, suffix, harm):
    write_dataset("set", version)
    data = (path := last(suffix)).read_bytes()
    path.unlink()
    if harm != "removed":
        path.write_bytes(
            {"pointer": POINTER.encode(), "empty": b"", "halved": data[: len(data) // 2]}.get(harm, data[:-2])
        )
    cut = r"no Parquet footer.*finalize\(\)" if suffix == "parquet" else "cut off|no video"
    refused(
        {"removed": "is missing.*downloaded", "pointer": "git lfs pull", "empty": "0 bytes|no video"}.get(harm, cut),
        path,
    )


@VERSIONS
def test_a_video_that_lacks_frames(version):
    write_dataset("set", version)
    write_video(last("mp4"), range(3))
    refused("ends before frame 3", last("mp4"))
    write_video(last("mp4"), range(8), at=[0, 1, *range(3, 9)])
    refused("has no frame 2", last("mp4"))
    write_video(last("mp4"), range(8), size=(32, 16))
    refused(r"a frame of \[32, 16, 3\], and info.json says \[16, 32, 3\]", last("mp4"))


def test_an_episode_does_not_take_frames_from_the_next():
    write_dataset("set", "v3.0")
    change_table(EPISODES, {f"videos/{CAMERA}/to_timestamp": [0.2, 0.4, 0.8]})
    refused("too few frames of episode 0", last("mp4"))


def test_frames_are_found_out_of_order_far_apart_and_after_a_drift():
    write_dataset("set", "v3.0")
    write_video(last("mp4"), range(700))
    starts = np.array([650, 11, 407]) / FPS + [0.03, -0.03, 0.001]
    ends = starts + np.array([3, 1, 4]) / FPS
    change_table(EPISODES, {f"videos/{CAMERA}/from_timestamp": starts, f"videos/{CAMERA}/to_timestamp": ends})
    assert numbers_on(convert()[CAMERA]) == [650, 651, 652, 11, 407, 408, 409, 410]


def test_timestamps_between_frames_are_warned_of():
    write_dataset("set", "v2.1", timestamp=[0, 0.1, 0.2, 0, 0, 0.06, 0.14, 0.3])
    with pytest.warns(UserWarning, match="timestamps of episode 2 lie between frames"):
        assert numbers_on(convert()[CAMERA]) == [0, 1, 2, 3, 4, 5, 5, 7]


def test_a_video_that_is_faster_than_the_steps():
    write_dataset("set", "v3.0")
    write_video(last("mp4"), range(24), fps=3 * FPS)
    assert numbers_on(convert()[CAMERA]) == list(range(0, 24, 3))


@pytest.mark.parametrize(
    "feature", [{"shape": [3, 16, 32]}, {"shape": [9, 9, 3], "info": {"video.height": 16, "video.width": 32}}]
)
def test_the_size_of_frames_however_it_is_given(feature):
    write_dataset("set", "v3.0")
    change_info(features={CAMERA: {"dtype": "video", **feature}})
    assert_whole(convert())


@VERSIONS
@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"codebase_version": "v4.0"}, "info.json: the codebase_version is 'v4.0', and only v2.0, v2.1, v3.0"),
        ({"fps": 0}, "info.json cannot be read: fps is 0"),
        ({"total_episodes": 0}, "has no episode"),
        ({"total_episodes": 4}, "lists 3 of the 4 episodes"),
        ({"data_path": "../other/0.parquet"}, "info.json names '../other/0.parquet', which is outside"),
        ({"video_path": "/{video_key}.mp4"}, "which is outside"),
        ({"data_path": "{video_key.upper}"}, "data_path is not a template"),
        ({"data_path": "{part}"}, "info.json cannot be read: 'part' is missing"),
        ({"features": {CAMERA: {"dtype": "video", "info": {"video.is_depth_map": True}}}}, "a video of depths"),
    ],
)
def test_a_bad_info_is_named(version, changes, pattern):
    write_dataset("set", version)
    change_info(**changes)
    refused(pattern)


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"length": [3, 1, 5]}, "file-000.parquet has 8 steps, and its episodes in meta have 9"),
        ({"length": [2, 2, 4]}, "file-000.parquet has a step of episode 0 where meta puts one of episode 1"),
        ({"length": [3, -1, 4]}, "episode 1 has the length -1"),
        ({"episode_index": [0, 1, 1]}, "lists episode 1 twice"),
        ({"data/file_index": None}, "meta/episodes cannot be read: 'data/file_index' is missing"),
    ],
)
def test_episodes_that_disagree_with_the_steps(changes, pattern):
    write_dataset("set", "v3.0")
    change_table(EPISODES, changes)
    refused(pattern)


def test_an_empty_episode_is_left_out_and_notes_on_episodes_are_kept():
    write_dataset("set", "v2.1", lengths=(3, 0, 4))
    write_lines(
        "set/meta/episodes.jsonl", [{"episode_index": n, "length": t, "by": f"p{n}"} for n, t in enumerate((3, 0, 4))]
    )
    with pytest.warns(UserWarning, match="no steps are left out: 1"):
        store = convert()
    assert (store["episode"].tolist(), store["episode_index"].tolist()) == ([0] * 3 + [1] * 4, [0] * 3 + [2] * 4)
    assert store.attrs["episodes"] == {"by": ["p0", "p2"]}


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"action": None}, "'action' is not in"),
        ({"action": list(np.zeros((4, 3), "f"))}, r"has a row of float32\[3\], and its first is of float32\[2\]"),
        ({"action": list(np.zeros((4, 2)))}, r"'action' has a row of float64\[2\]"),
        ({"action": [np.zeros(size, "f") for size in (2, 1, 3, 2)]}, "'action' has lists of 2 and of 1 values"),
        ({"action": pa.array([[1, None]] * 4, pa.list_(pa.float32()))}, "'action' has a null"),
        ({"remark": ["a", None, "b", "c"]}, "'remark' has a null"),
        ({"still": [{"bytes": b"PNG", "path": ""}] * 4}, "'still' has an image that cannot be decoded"),
        ({"still": [{"bytes": None, "path": "a.png"}] * 4}, "'still' has a row with no image"),
    ],
)
def test_a_bad_column_is_named_with_its_file(changes, pattern):
    write_dataset("set", "v2.1", remark=["a"] * 8, still=[png(np.zeros((2, 2, 3), np.uint8))] * 8)
    change_table(last("parquet"), changes)
    refused(pattern, last("parquet"))


def test_a_task_that_meta_lacks():
    write_dataset("set", "v3.0", task_index=[0] * 7 + [2])
    refused("step 7 has task_index 2, which meta lacks")


def test_a_column_of_another_type_can_be_left_out():
    write_dataset("set", "v3.0", pose=[{"x": 1}] * 8)
    refused("'pose' has the type 'struct<x: int64>', which no leaf can have.*Choose the keys")


def test_depth_images_subtasks_and_a_key_named_episode():
    depths = np.arange(8 * 6, dtype=np.uint16).reshape(8, 2, 3) * 1000
    write_dataset("set", "v3.0", depth=list(map(png, depths)), subtask_index=[0] * 7 + [1], episode=[7] * 8)
    write_table("set/meta/subtasks.parquet", {"subtask_index": [0, 1], "subtask": ["reach", "grasp"]})
    with pytest.warns(UserWarning, match="source_episode"):
        assert_whole(store := convert())
    assert store["depth"].tolist() == depths[..., None].tolist()
    assert (store["source_episode"].tolist(), list(store[6:].read()["subtask"])) == ([7] * 8, ["reach", "grasp"])


def test_a_feature_with_no_column_is_warned_of():
    write_dataset("set", "v2.1")
    change_info(features={"effort": {"dtype": "float32", "shape": [2]}})
    with pytest.warns(UserWarning, match="'effort' is not in"):
        assert len(convert()) == 8
