"""A small dataset that LeRobot itself records. As a program: its version, and the folder."""

import sys

import numpy as np

from benchmarks import peers

LENGTHS = [5, 2, 12, 7, 3]
STEPS = sum(LENGTHS)
FPS = 30
FEATURES = {
    "observation.state": {"dtype": "float32", "shape": (3,), "names": ["x", "y", "z"]},
    "observation.grid": {"dtype": "int32", "shape": (2, 3), "names": None},
    "action": {"dtype": "float32", "shape": (2,), "names": None},
    "action.gripper": {"dtype": "float64", "shape": (4,), "names": None},
    "next.reward": {"dtype": "float32", "shape": (1,), "names": None},
    "next.done": {"dtype": "bool", "shape": (1,), "names": None},
    "remark": {"dtype": "string", "shape": (1,), "names": None},
    "observation.images.still": {"dtype": "image", "shape": (3, 6, 8), "names": ["channels", "height", "width"]},
    "observation.images.top": {"dtype": "video", "shape": (64, 96, 3), "names": ["height", "width", "channels"]},
    "observation.images.wrist": {"dtype": "video", "shape": (3, 64, 64), "names": ["channels", "height", "width"]},
}
VIDEOS = [key for key, feature in FEATURES.items() if feature["dtype"] == "video"]


def steps():
    """Each key's values at all steps. Every frame has colours of its own, so that a wrong one shows."""
    rng = np.random.default_rng(0)
    found = {
        key: rng.integers(0, 2 if feature["dtype"] == "bool" else 999, (STEPS, *feature["shape"])).astype(
            feature["dtype"]
        )
        for key, feature in FEATURES.items()
        if feature["dtype"] not in ("string", "image", "video")
    }
    found["observation.images.still"] = rng.integers(0, 256, (STEPS, 6, 8, 3), np.uint8)
    for key, width in zip(VIDEOS, (96, 64), strict=True):
        found[key] = rng.integers(30, 220, (STEPS, 2, 2, 3), np.uint8).repeat(32, 1).repeat(width // 2, 2)
    found["observation.images.top"] += rng.integers(0, 9, (STEPS, 64, 96, 1), np.uint8)  # so its files fill sooner
    found["remark"] = ["", *(f"étape {step}" for step in range(1, STEPS))]
    found["task"] = [("pick up", "no", "wave: 👋")[step // 4 % 3] for step in range(STEPS)]
    return found


def record(version, folder):
    dataset = peers.lerobot_class(f"{folder}-cache", version).create("local/data", FPS, FEATURES, folder, "arm")
    is_v3, values, start = version == "0.4.4", steps(), 0
    # Files and chunks fill up within a few episodes, and the cameras' at different ones.
    dataset.meta.info["chunks_size"] = 2
    if is_v3:
        dataset.meta.update_chunk_settings(data_files_size_in_mb=0.006, video_files_size_in_mb=0.0035)
    for length in LENGTHS:
        for step in range(start, start + length):
            frame = {key: column[step] for key, column in values.items()}
            dataset.add_frame(frame) if is_v3 else dataset.add_frame(frame, frame.pop("task"))
        for key in ("next.reward", "next.done"):  # LeRobot would call float() on arrays of [1], which NumPy refuses
            dataset.episode_buffer[key] = [value[0] for value in dataset.episode_buffer[key]]
        dataset.save_episode(**{"parallel_encoding": False} if is_v3 else {})
        start += length
    if is_v3:
        dataset.finalize()


if __name__ == "__main__":
    record(*sys.argv[1:])
