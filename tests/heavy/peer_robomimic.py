"""Windows against robomimic's own. It is in the benchmarks' environment, so run this by name."""

import numpy as np
import pytest
import torch
from support.formats import assert_holds

import memmapdict as md
from benchmarks import peers

#: More than ten, so that HDF5 lists them out of order.
LENGTHS = [9, 6, 20, 7, 6, 11, 8, 13, 6, 10, 17, 12]
OBS, OTHERS = ["state", "image"], ["actions", "rewards", "dones"]


def demos(tmp_path, lengths):
    rng, count = np.random.default_rng(0), sum(lengths)
    arrays = {"actions": rng.random((count, 7)), "rewards": rng.random(count), "dones": rng.integers(0, 2, count)}
    arrays = {key: np.float32(array) for key, array in arrays.items()}  # as robomimic casts them
    for group in ("obs", "next_obs"):
        arrays[f"{group}/state"] = rng.random((count, 5))
        arrays[f"{group}/image"] = rng.integers(0, 256, (count, 4, 6, 3), np.uint8)
    peers.write_robomimic(path := tmp_path / "demos.hdf5", arrays, lengths)
    return path, md.convert(path, tmp_path / "store", episodes="data/demo_")


@pytest.mark.parametrize(
    ("frame_stack", "seq_length", "edge"),
    [
        (1, 1, "repeat"),
        (1, 10, "repeat"),
        (2, 16, "repeat"),
        (25, 25, "repeat"),
        (1, 1, None),
        (3, 4, None),
        (6, 1, None),
    ],
)
def test_windows_equal_those_of_a_sequence_dataset(tmp_path, frame_stack, seq_length, edge):
    padded = edge is not None
    path, store = demos(tmp_path, LENGTHS + [1, 2] * padded)  # unpadded, robomimic refuses episodes that are too short
    options = {"frame_stack": frame_stack, "seq_length": seq_length, "load_next_obs": True}
    theirs = peers.robomimic_windows(path, OBS, OTHERS, pad_frame_stack=padded, pad_seq_length=padded, **options)
    ours = store.episodes().windows(range(1 - frame_stack, seq_length), edge=edge)
    assert len(ours) == len(theirs)
    order = np.random.default_rng(0).permutation(len(ours))
    expected, found = torch.utils.data.default_collate([theirs[at] for at in order.tolist()]), ours[order].to_dict()
    real = ~found.pop("is_pad") if padded else torch.ones_like(found["episode"], dtype=torch.bool)
    for group in (found, found["obs"], found["next_obs"]):
        group["pad_mask"] = real[..., None]
    del found["episode"]
    assert_holds(found, expected)
