"""The buffer's arrays, `pos` and `full`, beside those of SB3's own buffers that were given the same steps."""

import copy

import numpy as np
import pytest
from gymnasium.spaces import Box
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from support.sb3 import SPACES, assert_same_samples, random_step

import memmapdict as md
from memmapdict.compression import zstd
from memmapdict.integrations.sb3 import MemmapDictReplayBuffer

NAMES = ["observations", "next_observations", "actions", "rewards", "dones", "timeouts"]
INDICES = [
    *(2, -1, (1, 0), slice(None), slice(4, 0, -2), slice(0), (slice(None), 1), (..., 0), (None, 1, None), (True, 2)),
    *([3, 0, 3], ([4, 1], [0, 2]), ([[0], [2]], [1, 0]), (1, [0, 2]), ([0, 1], ..., [0, 1]), (0, slice(None), ...)),
    *(np.arange(5) % 2 == 0, np.eye(5, 3, dtype=bool), np.array([], int), np.int64(3)),
]
ZSTD = {"obs": "zstd"}


def pair(path, name="image", steps=7, codec=None):
    """Ours and SB3's, of 5 slots and 3 envs."""
    arguments = (15, *SPACES[name], "cpu", 3)
    ours = MemmapDictReplayBuffer(*arguments, path=path, codec=codec)
    return fed((ours, (DictReplayBuffer if name == "dict" else ReplayBuffer)(*arguments)), steps)


def fed(buffers, steps, seed=0):
    rng = np.random.default_rng(seed)
    for _ in range(steps):
        step = random_step(buffers[0].observation_space, buffers[0].action_space, 3, rng)
        for buffer in buffers:
            buffer.add(*step)
    return buffers


def arrays(buffer):
    for found in (getattr(buffer, name) for name in NAMES):
        yield from found.values() if isinstance(found, dict) else [found]


def assert_same(ours, theirs, index=...):
    assert (ours.pos, ours.full, ours.size()) == (theirs.pos, theirs.full, theirs.size())
    for mine, peer in zip(arrays(ours), arrays(theirs), strict=True):
        assert (mine.shape, mine.dtype, mine.ndim, mine.nbytes) == (peer.shape, peer.dtype, peer.ndim, peer.nbytes)
        np.testing.assert_array_equal(mine[index], peer[index], strict=True)


@pytest.mark.parametrize(("name", "codec"), [*((name, None) for name in SPACES), ("image", ZSTD), ("dict", ZSTD)])
def test_the_arrays_are_sb3s_at_every_step(tmp_path, name, codec):
    buffers = pair(tmp_path / "a", name, 0, codec)
    for seed in range(12):
        assert_same(*buffers)
        fed(buffers, 1, seed)
    assert_same(pair(tmp_path / "a", name, 0)[0], buffers[1])


def test_every_kind_of_index_reads_and_writes_as_in_numpy(tmp_path):
    ours, theirs = pair(tmp_path / "a", codec=ZSTD)
    rng = np.random.default_rng(0)
    for index in INDICES:
        for mine, peer in zip(arrays(ours), arrays(theirs), strict=True):
            if mine.shape[2:] != (1,):
                np.testing.assert_array_equal(mine[index], peer[index], strict=True)
                mine[index] = peer[index] = rng.integers(2, size=np.shape(peer[index]))
        assert_same(ours, theirs)
    assert_same_samples(pair(tmp_path / "a", steps=0)[0], theirs)
    with pytest.raises(IndexError):
        ours.dones[5]


def test_only_what_is_indexed_is_read(tmp_path, monkeypatch):
    decode, counts = zstd.decode, []
    monkeypatch.setattr(zstd, "decode", lambda parts: (counts.append(len(parts[0].entries)), decode(parts)))
    ours = pair(tmp_path / "a", codec=ZSTD)[0]
    frames = ours.observations
    assert (frames.size, len(frames), frames[[4, 1], [0, 2]].shape, frames[:, 1].ndim) == (480, 5, (2, 2, 4, 4), 4)
    assert counts == [2, 5]
    assert type(ours.actions) is np.ndarray and np.shares_memory(ours.actions, ours.actions)


def test_a_write_lands_or_raises(tmp_path):
    ours, theirs = pair(tmp_path / "a", "dict", codec={("obs", "a/b"): "zstd"})
    kept = copy.deepcopy((ours.dones, ours.observations)), theirs.dones.copy(), theirs.observations["a/b"].copy()
    for buffer in (ours, theirs):
        buffer.rewards *= 2
        buffer.rewards[1][0] = 7
        buffer.actions[:] = 1 - buffer.actions
        buffer.timeouts *= buffer.rewards > 0
        np.subtract(1, buffer.dones, out=buffer.dones)
        buffer.observations["a/b"] //= 2
        buffer.observations["dtype"] += 1
        buffer.next_observations = buffer.next_observations
        buffer.next_observations["a/b"].fill(3)
        buffer.dones[:3] = 1 - buffer.dones[:3]
    for write, error, message in [
        (lambda: ours.dones[0].__setitem__(0, 1), ValueError, "read-only"),
        (lambda: ours.dones.sort(), ValueError, "read-only"),
        (lambda: setattr(ours.dones, "flat", 0), AttributeError, "flat"),
        (lambda: ours.observations["a/b"].fill(np.nan), md.SchemaError, "nan"),
        (lambda: ours.dones.__setitem__(0, np.ma.masked_all(3, bool)), md.SchemaError, "masked"),
        (lambda: np.asarray(ours.observations["a/b"]).fill(0), ValueError, "read-only"),
        (lambda: np.add.at(ours.dones, 0, 1), TypeError, "NotImplemented"),
        (lambda: ours.dones.__setitem__(0, 0.5), md.SchemaError, "0.5"),
        (lambda: setattr(ours, "observations", {}), TypeError, r"buffer.observations\[name\]\[:\] = value"),
        (lambda: setattr(ours, "observations", ours.next_observations), TypeError, "cannot be replaced"),
        (lambda: ours.observations.update(dtype=np.ones((5, 3, 3))), TypeError, r"observations\['dtype'\]\[:\] = "),
    ]:
        with pytest.raises(error, match=message):
            write()
    assert_same(ours, theirs)
    assert_same_samples(ours, theirs)
    assert ours.dones.sum() == theirs.dones.sum() and np.allclose(ours.dones, theirs.dones)
    assert np.array_equal(kept[0][0], kept[1]) and np.array_equal(kept[0][1]["a/b"], kept[2])


@pytest.mark.parametrize("codec", [None, ZSTD])
def test_an_array_cannot_be_replaced(tmp_path, codec):
    (ours, theirs), other = pair(tmp_path / "a", codec=codec), pair(tmp_path / "b", steps=9, codec=codec)[0]
    for name, twin in zip(NAMES, [NAMES[at] for at in (1, 0, 3, 4, 5, 4)], strict=True):
        old = getattr(ours, name)
        for value in (old * 0.5, old * np.nan, old.copy(), old[::-1], getattr(ours, twin), getattr(other, name), None):
            with pytest.raises(TypeError, match=rf"buffer.{name}\[:\] = value"):
                setattr(ours, name, value)
        setattr(ours, name, old)
    assert_same(ours, theirs)


def test_a_sealed_buffer_is_read_only(tmp_path):
    ours, theirs = pair(tmp_path / "a")
    md.open(tmp_path / "a", "r+").seal()
    for name in ("rewards", "dones"):
        with pytest.raises((ValueError, PermissionError), match=r"read-only|sealed"):
            getattr(ours, name)[0] = 1
    assert_same(ours, theirs)


def test_pos_and_full_can_be_set_as_when_a_data_set_is_put_in(tmp_path):
    buffers, source = pair(tmp_path / "a", steps=0), pair(tmp_path / "b")[1]
    for buffer in buffers:
        for target, values in zip(arrays(buffer), arrays(source), strict=True):
            target[:4] = values[:4]
    changes = [("pos", 4), ("pos", 2), ("full", True), ("pos", 1), ("full", False), ("full", True), ("pos", 0)]
    for seed, change in enumerate(changes):
        for buffer in buffers:
            setattr(buffer, *change)
        assert_same_samples(*buffers)
        assert_same(*fed(buffers, seed % 2, seed))
    assert_same_samples(pair(tmp_path / "a", steps=0)[0], buffers[1])
    md.verify(tmp_path / "a")
    with pytest.raises(ValueError, match="pos must be below 5"):
        buffers[0].pos = 5


@pytest.mark.parametrize("codec", [None, ZSTD])
def test_after_a_reset_steps_go_to_slot_zero(tmp_path, codec):
    buffers = pair(tmp_path / "a", codec=codec)
    for steps in (0, 3, 8):
        for buffer in buffers:
            buffer.reset()
        assert_same(*fed(buffers, steps, steps), slice(steps))
    assert_same_samples(*buffers)


def test_compressed_slots_with_no_step_cannot_be_written_or_counted(tmp_path):
    ours, theirs = pair(tmp_path / "a", steps=2, codec=ZSTD)
    with pytest.raises(IndexError, match="slot 2 needs a step"):
        ours.observations[:3] = 1
    with pytest.raises(ValueError, match="compressed, so pos and full cannot be set"):
        ours.full = True
    assert_same(ours, theirs)


def test_a_part_of_a_lossy_image_cannot_be_written(tmp_path):
    space = Box(0, 255, (8, 8, 3), np.uint8)
    ours = MemmapDictReplayBuffer(3, space, SPACES["image"][1], "cpu", 3, path=tmp_path / "a", codec={"obs": "jpeg"})
    fed([ours], 1)[0].observations[0, 1] = 128
    with pytest.raises(PermissionError, match="jpeg"):
        ours.observations[0, 1, 0] = 0
    assert (ours.observations[0, 1] == 128).all()
