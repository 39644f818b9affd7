"""A store written by any release opens, whole, and can be written to. The files in tests/stores are never rewritten."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support import frozen
from support.compressed_stores import using_dictionary
from support.frozen import ATTRS, DATA, POWERS, ZSTD, images, line, packed, record, seen, step, transition

import memmapdict as md


@pytest.fixture
def stores(tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "stores/v1", tmp_path / "stores")


def exactly(value):
    if isinstance(value, dict):
        return {key: exactly(item) for key, item in value.items()}
    if isinstance(value, list):
        return [exactly(item) for item in value]
    return (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value


@pytest.mark.parametrize("name", DATA)
def test_saved_stores(stores, name):
    md.verify(stores / name)
    store = md.open(stores / name, backend="numpy")
    assert exactly(store.read()) == exactly(DATA[name])
    assert store.attrs == ATTRS


def test_a_sealed_store_stays_sealed_until_it_is_unsealed(stores):
    with md.open(stores / "varied", "r+", backend="numpy") as store:
        with pytest.raises(PermissionError, match="sealed"):
            store.extend(DATA["varied"])
        store.unseal()
        store.extend(DATA["varied"])
        assert exactly(store[3:].read()) == exactly(store[:3].read()) == exactly(DATA["varied"])


def test_a_grown_store_grows_on(stores):
    with md.open(stores / "grown", "r+", backend="numpy") as store:
        store.append({"next": {"new": [64, 128]}})
    assert np.load(stores / "grown" / "next" / "new.npy").tolist() == [*POWERS.tolist(), [64, 128]]


def test_described_bytes(stores):
    assert md.open(stores / "described", backend="numpy")["x"].tolist() == POWERS.tolist()


@pytest.mark.parametrize("name", ["uniform", "prioritized"])
def test_replay_buffers(stores, name):
    with md.ReplayBuffer(stores / name, seed=0, backend="numpy") as buffer:
        batch = buffer.sample(500)
        assert set(batch["id"].tolist()) == ({5, 7} if name == "prioritized" else {3, 4, 5, 6, 7})
        if name == "prioritized":
            np.testing.assert_allclose(batch["priority_weight"], np.where(batch["id"] == 5, 1, 8**-0.4), rtol=1e-6)
        assert buffer.add(transition(8)) == 8
        assert buffer[:]["id"].tolist() == [4, 5, 6, 7, 8]
        assert [row.tolist() for row in buffer[:]["tokens"]] == [[0], [0, 1], [], [0], [0, 1]]


def test_an_episode_buffer(stores):
    with md.EpisodeBuffer(stores / "episodes", backend="numpy") as buffer:
        assert buffer.add(step(14), env=0) == 14
        rows = buffer[:]
    for key in ("obs", "reward", "next_obs", "terminated"):
        assert rows[key].tolist() == [step(number)[key] for number in range(7, 15)]
    assert rows["obs"][rows["truncated"]].tolist() == [12]  # a new handle ends the episode that it finds open


def test_a_torchrl_storage(stores):
    from support.torchrl import rl

    from memmapdict.integrations.torchrl import MemmapDictStorage, MemmapDictWriter

    buffer = rl.TensorDictReplayBuffer(storage=MemmapDictStorage(stores / "torchrl"), writer=MemmapDictWriter())
    assert buffer.write_count == 8
    assert buffer[:]["id"].tolist() == [5, 6, 7, 3, 4]


def test_a_sealed_buffer_is_checked_to_its_last_observations(stores):
    md.verify(stores / "sealed")
    tails = stores / "sealed/@replay/tails/obs.npy"
    tails.write_bytes(tails.read_bytes()[:-1] + b"\x01")
    with pytest.raises(md.FormatError, match="tails/obs"):
        md.verify(stores / "sealed")


def test_a_masked_recording_goes_on_masked(stores):
    with pytest.raises(md.SchemaError, match="was masked"):
        record(stores / "recorded", None)
    record(stores / "recorded", [[0, 1]])
    assert md.open(stores / "recorded").flatten(0, 1)["0"].tolist() == [[4, 8, 0], [16, 32, 0]]


@pytest.fixture
def buffers(tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "stores/replay-2", tmp_path / "buffers")


def test_a_buffer_keeps_its_limit_and_its_count(buffers):
    with md.ReplayBuffer(buffers / "limited", timeout=0, backend="numpy") as buffer:
        assert (buffer.samples_per_insert, buffer.add(transition(4))) == (2, 4)
        with pytest.raises(TimeoutError, match="slack=1"):
            buffer.add(transition(5))


def test_an_update_that_was_cut_short_is_finished(buffers):
    assert np.load(buffers / "updating/id.npy").tolist() == [5, 6, 7, 3, 4]
    for opened in (md.open, md.ReplayBuffer):
        rows = opened(buffers / "updating", backend="numpy")[np.arange(5)]
        assert rows["id"].tolist() == [30, 4, 5, 6, 70]
        assert [row.tolist() for row in rows["tokens"]] == [[8, 9], [0], [0, 1], [], []]


@pytest.fixture
def compressed(tmp_path):
    """Gives a copy of one of the stores of format 2, which is verified before and after."""

    def copy(name):
        md.verify(path := shutil.copytree(Path(__file__).parents[1] / "stores/v2" / name, tmp_path / "store"))
        assert (path / "schema.yaml").read_text().startswith("format: memmapdict/2\n")
        return path

    yield copy
    md.verify(tmp_path / "store")


def test_zstd_leaves(compressed):
    with md.open(compressed("zstd"), "r+", backend="numpy") as store:
        store.extend(ZSTD)
        assert exactly(store[:3].read()) == exactly(store[3:].read()) == exactly(ZSTD)


def test_rows_from_before_and_after_a_dictionary(compressed):
    with md.open(path := compressed("trained"), "r+", backend="numpy") as store:
        store.append({"line": line(40)})
        assert store.read()["line"] == [line(number) for number in range(41)]
    assert using_dictionary(path, "line") == list(range(25, 41))


def test_sealed_images(compressed):
    with md.open(compressed("images"), "r+", backend="numpy") as store:
        with pytest.raises(PermissionError, match="sealed"):
            store.extend(images())
        store.unseal()
        store.extend(images())
        assert exactly(store[:3].read()) == exactly(store[3:].read()) == exactly(images())


def test_a_ring_with_heaps(compressed):
    with md.ReplayBuffer(compressed("ring"), backend="numpy") as buffer:
        for number in range(8, 14):
            wanted = [packed(each) for each in range(number - 5, number)]
            assert [row.tolist() for row in buffer[:]["tokens"]] == [row["tokens"].tolist() for row in wanted]
            assert buffer[:]["frame"].tolist() == [row["frame"].tolist() for row in wanted]
            assert buffer.add(packed(number)) == number


@pytest.mark.parametrize("codec", ["zstd", "png"])
def test_compressed_episodes(compressed, codec):
    with md.EpisodeBuffer(compressed(f"episodes-{codec}"), backend="numpy") as buffer:
        assert buffer.add(seen(14), env=0) == 14
        rows = buffer[:]
    for key in ("obs", "next_obs", "terminated"):
        assert np.array_equal(rows[key], [seen(number)[key] for number in range(7, 15)])


def test_a_sealed_checkpoint_with_tied_leaves(compressed):
    from support import checkpoints

    state = md.load(compressed("checkpoint"))
    assert checkpoints.exactly(state) == checkpoints.exactly(frozen.checkpoint())
    assert state["model"]["head.weight"] is state["model"]["embed.weight"]


def test_json_leaves(compressed):
    with md.open(compressed("json"), "r+", backend="numpy") as store:
        store.extend({"plain": frozen.JSON, "packed": frozen.JSON})
        assert repr(store.read()) == repr({"plain": frozen.JSON * 2, "packed": frozen.JSON * 2})
