"""Datasets that LeRobot writes, and its own windows. It is in the benchmarks' environment, so run this by name."""

import functools
import os
import subprocess
import sys
import warnings

import av
import numpy as np
import pytest
import torch
from support import recording
from support.formats import WATCH_MEMORY, assert_holds
from support.lerobot import CAMERA, numbers_on, write_dataset
from support.recording import FPS, LENGTHS, STEPS, VIDEOS

import memmapdict as md
from benchmarks import peers

pytestmark = pytest.mark.filterwarnings("ignore:::datasets", "ignore:::lerobot")


@pytest.fixture(scope="module")
def v2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("v2") / "set"
    command = [sys.executable, "-m", "support.recording", "0.3.3", folder]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, check=True)
    return folder


@pytest.fixture(scope="module")
def v3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("v3") / "set"
    with warnings.catch_warnings(action="ignore"):
        recording.record("0.4.4", folder)
    files = [len(list(folder.glob(f"{part}/*/*"))) for part in ("data", *(f"videos/{key}" for key in VIDEOS))]
    assert 1 < files[0] < len(LENGTHS) and files[1] != files[2], "files are to be shared, and unlike for each camera"
    return folder


@functools.cache
def decoded(path):
    with av.open(str(path)) as container:
        return {frame.time: frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)}


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_what_was_recorded_is_what_is_read(version, request, tmp_path):
    folder, recorded = request.getfixturevalue(version), recording.steps()
    store = md.convert(folder, tmp_path / "store", backend="numpy")
    episode, frame = np.repeat(range(len(LENGTHS)), LENGTHS), np.concatenate([range(length) for length in LENGTHS])
    expected = recorded | {key: recorded[key][:, 0] for key in ("next.reward", "next.done")}
    expected |= {"episode": episode, "episode_index": episode, "frame_index": frame, "index": np.arange(STEPS)}
    expected |= {"timestamp": np.float32(frame / FPS), "task_index": store["task_index"]}
    for key in VIDEOS:
        files = sorted(path for path in folder.rglob("*.mp4") if key in path.parts)
        expected[key] = np.stack([pixels for path in files for pixels in decoded(path).values()])
        distances = np.abs(store[key][:, None].astype(np.int16) - recorded[key]).mean((2, 3, 4))
        assert distances.argmin(1).tolist() == list(range(STEPS))
        assert distances.diagonal().max() < 8
    assert_holds(store, expected)

    attrs, state = store.attrs, recorded["observation.state"]
    assert (attrs["fps"], attrs["robot_type"], attrs["codebase_version"][:2]) == (FPS, "arm", version)
    assert attrs["features"]["observation.state"]["names"] == ["x", "y", "z"]
    for name in ("min", "max", "mean", "std"):
        assert attrs["stats"]["observation.state"][name] == pytest.approx(getattr(state, name)(0), rel=1e-4)
    assert "episodes" not in attrs


def frames_near(path, times, tolerance, backend):
    """In place of LeRobot's decoders, which need torchcodec or an old torchvision. It still chooses the times."""
    frames = [next(pixels for at, pixels in decoded(path).items() if abs(at - time) < tolerance) for time in times]
    return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2) / 255


@pytest.mark.parametrize(
    "offsets",
    [
        {"observation.state": [-1, 0], "observation.images.top": [-1, 0], "action": range(-1, 15)},
        {"action": [20, -20, 3, 3], "next.done": [1], "observation.grid": [-2], "observation.images.still": [0, 2]},
    ],
    ids=["diffusion policy", "odd"],
)
def test_windows_equal_those_of_delta_timestamps(v3, offsets, tmp_path, monkeypatch):
    theirs = peers.lerobot_windows(v3, offsets)
    monkeypatch.setattr("lerobot.datasets.lerobot_dataset.decode_video_frames", frames_near)
    ours = md.convert(v3, tmp_path / "store").episodes().windows(offsets, edge="repeat")
    assert len(ours) == len(theirs) == STEPS
    order = np.random.default_rng(0).permutation(STEPS)
    expected, batch = torch.utils.data.default_collate([theirs[at] for at in order.tolist()]), ours[order]
    found = {f"{key}_is_pad": mask for key, mask in batch["is_pad"].items()}
    for key, values in batch.exclude("is_pad", "episode").items():
        found[key] = values.movedim(-1, -3) / 255 if ".images." in key else values
    # LeRobot passes numbers through Python, and torch makes those float32 or int64.
    found |= {"action.gripper": found["action.gripper"].float(), "observation.grid": found["observation.grid"].long()}
    assert_holds(found | {key: list(batch[key]) for key in ("task", "remark")}, expected)


def test_a_long_video_converts_in_bounded_memory(tmp_path):
    write_dataset(tmp_path / "set", "v3.0", lengths=(500, 100), size=(480, 640))
    code = f"import memmapdict as md\n{WATCH_MEMORY}\nmd.convert('set', 'store', backend='numpy')\nprint(peak())"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, stdout=subprocess.PIPE, check=True)
    frames = md.open(tmp_path / "store", backend="numpy")[CAMERA]
    assert int(done.stdout) < 250e6 < frames.nbytes / 2
    assert numbers_on(frames) == list(range(600))
