"""LeRobot's and robomimic's own datasets, made from arrays, for the benchmarks and the heavy tests."""

import contextlib
import importlib
import io
import json
import os
import sys

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FPS = 10


def imported(peer, module):
    """A module of a peer that the Makefile has installed, such as "lerobot-0.4.4". A process can have one version."""
    folder = f"{sys.prefix}/peers/{peer}"
    if folder not in sys.path:
        sys.path.insert(0, folder)
    return importlib.import_module(module)


def lerobot_class(cache, version="0.4.4"):
    """LeRobotDataset, kept from the Hub, and with its Arrow files in the folder `cache`."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    # Either library may have been imported, and have read the environment, already.
    importlib.import_module("huggingface_hub.constants").HF_HUB_OFFLINE = True
    config = importlib.import_module("datasets.config")
    config.HF_HUB_OFFLINE, config.HF_DATASETS_CACHE = True, str(cache)
    return imported(f"lerobot-{version}", "lerobot.datasets.lerobot_dataset").LeRobotDataset


def lerobot_windows(folder, offsets):
    """A LeRobotDataset on a v3.0 folder, with offsets in steps for each key."""
    with open(f"{folder}/meta/info.json") as file:
        fps = json.load(file)["fps"]
    seconds = {key: [offset / fps for offset in steps] for key, steps in offsets.items()}
    return lerobot_class(f"{folder}-cache")("local/data", root=folder, delta_timestamps=seconds)


def write_lerobot(folder, arrays, lengths):
    """A v3.0 folder of `[steps, width]` arrays. The tables are written whole, as `save_episode` would take minutes."""
    features = {key: {"dtype": array.dtype.name, "shape": array.shape[1:]} for key, array in arrays.items()}
    meta = lerobot_class(f"{folder}-cache").create("local/data", FPS, features, root=folder, use_videos=False).meta
    meta.save_episode_tasks(["move"])
    stops, numbers = np.cumsum(lengths), np.arange(len(lengths))
    index, episode = np.arange(stops[-1]), np.repeat(numbers, lengths)
    frame = index - (stops - lengths)[episode]
    steps = {key: pa.FixedSizeListArray.from_arrays(array.ravel(), array.shape[1]) for key, array in arrays.items()}
    steps |= {"timestamp": np.float32(frame / FPS), "frame_index": frame, "episode_index": episode}
    steps |= {"index": index, "task_index": 0 * index}
    episodes = {"episode_index": numbers, "length": lengths, "data/chunk_index": 0 * numbers}
    episodes |= {"data/file_index": 0 * numbers, "dataset_from_index": stops - lengths, "dataset_to_index": stops}
    for part, columns in {"data": steps, "meta/episodes": episodes}.items():
        os.makedirs(f"{folder}/{part}/chunk-000")
        pq.write_table(pa.table(columns), f"{folder}/{part}/chunk-000/file-000.parquet")
    with open(f"{folder}/meta/info.json", "w") as file:
        json.dump(meta.info | {"total_episodes": len(lengths), "total_frames": len(index), "total_tasks": 1}, file)


def write_robomimic(path, arrays, lengths):
    """An HDF5 file in robomimic's layout, of arrays by paths such as "obs/state" and "actions"."""
    with h5py.File(path, "w") as file:
        for number, (stop, length) in enumerate(zip(np.cumsum(lengths), lengths, strict=True)):
            demo = file.create_group(f"data/demo_{number}")
            demo.attrs["num_samples"] = length
            for key, array in arrays.items():
                demo[key] = array[stop - length : stop]
        file["data"].attrs["total"] = sum(lengths)


def robomimic_windows(path, obs_keys, dataset_keys, **options):
    """A SequenceDataset with its masks, and with all its data cached in RAM. `options` are its own."""
    observations = imported("robomimic-0.3.0", "robomimic.utils.obs_utils")
    dataset = imported("robomimic-0.3.0", "robomimic.utils.dataset").SequenceDataset
    options = {"hdf5_cache_mode": "low_dim", "get_pad_mask": True, "load_next_obs": False} | options
    with contextlib.redirect_stdout(io.StringIO()):
        observations.initialize_obs_utils_with_obs_specs({"obs": {"low_dim": list(obs_keys)}})
        return dataset(str(path), obs_keys, dataset_keys, **options)
