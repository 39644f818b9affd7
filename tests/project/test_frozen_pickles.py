"""A pickle made by any release loads, and shows the same rows. The files in tests/stores are never rewritten."""

import pickle

import numpy as np
import pytest
import torch
from support import frozen_pickles as frozen
from support.frozen import step, transition

import memmapdict as md


@pytest.fixture(scope="module")
def shared_root(tmp_path_factory):
    frozen.lay_out(root := tmp_path_factory.mktemp("pickles"))
    return root


@pytest.fixture
def load(shared_root):
    """For tests that change no file."""
    return lambda name: frozen.load(name, shared_root)


@pytest.fixture
def load_to_write(tmp_path):
    frozen.lay_out(tmp_path)
    return lambda name: frozen.load(name, tmp_path)


def plain(value):
    if hasattr(value, "items"):
        return {name: plain(item) for name, item in value.items()}
    if getattr(value, "is_nested", False):
        return plain(value.unbind())
    value = value.tolist() if hasattr(value, "tolist") else value
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def batch_of(handle, index):
    batch = handle.read(index)
    return plain(batch if isinstance(batch, dict) else batch.to_dict())


def test_every_pickle_has_a_test():
    assert set(frozen.FROZEN) == {*frozen.HANDLES, *frozen.LEAVES, *frozen.OTHERS}


@pytest.mark.parametrize("name", frozen.HANDLES)
def test_handles(load, name):
    handle, expected = load(name), plain(frozen.HANDLES[name][1])
    for each in (handle, pickle.loads(pickle.dumps(handle))):
        assert isinstance(each, md.MemmapDict)
        assert plain(each) == batch_of(each, ...) == expected
        assert isinstance(each.read(), dict) == (name == "numpy")
        if each.batch_size:
            assert batch_of(each, np.arange(len(each))) == batch_of(each[::-1], slice(None, None, -1)) == expected


@pytest.mark.parametrize("name", frozen.LEAVES)
def test_leaves(load, name):
    leaf, expected = load(name), plain(frozen.LEAVES[name][1])
    assert isinstance(leaf, md.Leaf if name.startswith("leaf") else torch.Tensor)
    assert isinstance(leaf, torch.nn.Parameter) == (name == "tensor-parameter")
    assert plain(leaf) == plain(pickle.loads(pickle.dumps(leaf))) == expected
    assert plain(leaf[-1]) == expected[-1]


def test_what_was_writable_writes_to_the_file_and_nothing_else_does(load_to_write):
    load_to_write("writable")[[0]] = {"x": -1}
    load_to_write("tensor-view")[0] = -2
    assert load_to_write("handle")["x"][:2, 0].tolist() == [[-1, -1], [6, -2]]
    for name in ("handle", "tensor", "leaf-subset"):
        with pytest.raises(PermissionError):
            load_to_write(name)[0] = 0


@pytest.mark.parametrize(("name", "file"), [("npy", "files/array.npy"), ("raw", "v1/described/raw.bin")])
def test_a_replaced_file_is_noticed(load_to_write, tmp_path, name, file):
    pickled = pickle.dumps(load_to_write(name))
    (tmp_path / "copy").write_bytes((tmp_path / file).read_bytes())
    (tmp_path / "copy").replace(tmp_path / file)
    with pytest.raises(md.FormatError, match="replaced"):
        pickle.loads(pickled)


def test_schemas(load):
    schema = md.Schema(frozen.SPEC, (6,), {"split": "train"})
    assert load("schema") == schema and load("schema").to_yaml() == schema.to_yaml()
    assert (dict(load("layout").fields), set(load("layout").groups)) == (dict(schema.fields), set(schema.groups))
    field = load("field")
    assert field == schema.fields["g", "tokens"] and hash(field) == hash(schema.fields["g", "tokens"])
    assert (field.dtype, field.shape, field.max_shape) == ("int64", (None,), (3,))
    for name in (name for name in dir(field) if not name.startswith("_") and not callable(getattr(field, name))):
        assert getattr(field, name) == getattr(schema.fields["g", "tokens"], name)


def test_a_schema_keeps_its_codec(load):
    assert load("schema-codec") == load("zstd").schema and "zstd" in load("schema-codec").to_yaml()


def test_a_replay_buffer(load_to_write):
    with load_to_write("replay-buffer") as buffer:
        assert (type(buffer), buffer.beta) == (md.ReplayBuffer, 0.5)
        assert set(buffer.sample(500)["id"].tolist()) == {5, 7}
        assert buffer.add(transition(8)) == 8


def test_an_episode_buffer(load_to_write):
    with load_to_write("episode-buffer") as buffer:
        assert buffer.add(step(14), env=0) == 14
        assert buffer[:]["next_obs"].tolist() == [step(number)["next_obs"] for number in range(7, 15)]


def test_loaders_go_on_where_they_were(load):
    fresh = md.Loader(load("handle")["g"].select("n"), 2, shuffle=True, seed=3)
    first, second = ([batch["n"].tolist() for batch in fresh] for _ in range(2))
    assert first != second
    assert [batch["g", "n"].tolist() for batch in load("loader")] == second
    assert [batch["n"].tolist() for batch in load("loader-resumed")] == first[1:]


def test_loaders_keep_their_options(load):
    assert [batch["g", "tokens"].tolist() for batch in load("loader-weights")] == [[[20, 21, 22]] * 2] * 3
    assert [batch["n"].tolist() for batch in load("loader-buffers")] == frozen.N.reshape(3, 2).tolist()
    fresh = md.Loader(load("handle").select("g"), 2, bucket=("g", "tokens"), pad=-1, padding_side="left")
    assert list(map(plain, load("loader-bucket"))) == list(map(plain, fresh))


def test_a_torchrl_storage_and_writer(load_to_write):
    from support.torchrl import rl
    from tensordict import TensorDict

    storage, writer = load_to_write("torchrl")
    buffer = rl.TensorDictReplayBuffer(storage=storage, writer=writer)
    assert buffer[:]["id"].tolist() == [5, 6, 7, 3, 4]
    buffer.extend(TensorDict({"id": torch.tensor([8])}, [1]))
    assert (buffer.write_count, buffer[:]["id"].tolist()) == (9, [5, 6, 7, 8, 4])
