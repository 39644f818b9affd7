"""Values, indices and buffers whose bytes are not what their dtype and shape say."""

import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from support import container as c
from support.disk import without_syncs
from torch._subclasses.fake_tensor import FakeTensorMode

import memmapdict as md
from memmapdict.schema import dtype_name


@pytest.fixture
def path():
    with c.scratch() as folder, without_syncs():
        yield folder / "store"


def made(path, value, rows=1, varying=False):
    shape = [None if varying else len(value), *value.shape[1:]]
    return md.create(path, {"w": {"dtype": dtype_name(value.dtype), "shape": shape}}, rows)


def written(write, **options):
    def way(path, value):
        write(store := made(path, value, **options), value)
        return store

    return way


def in_a_buffer(path, value):
    schema = {"w": {"dtype": dtype_name(value.dtype), "shape": list(value.shape)}}
    with md.ReplayBuffer(path, 1, schema) as buffer:
        buffer.add({"w": value})
    return md.open(path)


def in_an_episode(path, value):
    with md.EpisodeBuffer(path, 2) as buffer:
        buffer.add({"obs": 0, "w": value, "reward": 0.0, "next_obs": 1, "terminated": False, "truncated": False})
    return md.open(path)


def as_a_new_key(path, value):
    store = md.create(path, {"n": "int8"}, 1)
    store["w"] = [value]
    return store


#: Each leaves a store whose leaf "w" has the value as its one row.
WAYS = {
    "save": lambda path, value: md.save(path, {"w": value}, batch_size=()),
    "save a list": lambda path, value: md.save(path, {"w": [value]}),
    "build": lambda path, value: md.build(path, [{"w": value}]),
    "new key": as_a_new_key,
    "append": written(lambda store, value: store.append({"w": value}), rows=0),
    "extend": written(lambda store, value: store.extend({"w": [value]}), rows=0),
    "row": written(lambda store, value: store.__setitem__(0, {"w": value})),
    "mask": written(lambda store, value: store.__setitem__([True], {"w": value})),
    "key": written(lambda store, value: store.__setitem__("w", value)),
    "lazy leaf": written(lambda store, value: store.subset([0])["w"].__setitem__((0, ...), value)),
    "tensor row": written(lambda store, value: store["w"].__setitem__(0, value)),
    "tensor slice": written(lambda store, value: store["w"].__setitem__(slice(None), value)),
    "tensor view": written(lambda store, value: store["w"][:].__setitem__([0], value)),
    "variable": written(lambda store, value: store.append({"w": value}), rows=0, varying=True),
    "ReplayBuffer": in_a_buffer,
    "EpisodeBuffer": in_an_episode,
}
every_way = pytest.mark.parametrize("way", WAYS)


def stored(store):
    leaf = store.select("w").read()["w"]
    return (leaf.values() if leaf.is_nested else leaf).flatten()


def one_bit_image():
    array = np.array(Image.fromarray(np.array([[0, 255], [255, 255]], np.uint8)).convert("1"))
    assert array.dtype == bool and array.view(np.uint8).max() == 255
    return array


def shrunk(keep, start=0, step=1, dtype=torch.float32):
    whole = torch.zeros(start + 4 * step, dtype=dtype)
    view = whole[start::step]
    whole.untyped_storage().resize_(keep)
    return view


def fake():
    with FakeTensorMode():
        return torch.zeros(4)


def unaligned():
    return np.frombuffer(b"\0" + np.arange(4, dtype="f4").tobytes(), "f4", offset=1)


@every_way
def test_bools_are_stored_as_0_and_1(path, way):
    for number, value in enumerate([one_bit_image(), torch.tensor(one_bit_image().view(np.uint8)).view(torch.bool)]):
        assert stored(WAYS[way](path / str(number), value)).view(torch.uint8).tolist() == [0, 1, 1, 1]


def test_bools_in_images_large_writes_copies_and_records_are_0_and_1(path, monkeypatch):
    array, image = one_bit_image(), Image.fromarray(one_bit_image())
    store = md.build(path / "built", [{"w": image}])
    store.append({"w": image})
    store["w"][1].copy_(torch.tensor(array.view(np.uint8)).view(torch.bool))
    with md.record(model := torch.nn.Sequential(torch.nn.Identity()), path / "recorded", "0"):
        model(torch.from_numpy(array)[None])
    md.open(path / "recorded", "r+").rename_key_("0", "w")
    c.lower(monkeypatch, BLOCK_BYTES=2, BLOCK_ROWS=1)
    store.extend({"w": np.stack([array] * 200)})
    store[2:4] = {"w": np.stack([array] * 2)}
    np.save(path / "file.npy", array[None])
    copy = md.save(path / "copy", {"w": md.open(path / "file.npy")["data"]})
    for found in (store, copy, md.save(path / "image", {"w": image}), md.open(path / "recorded")):
        assert np.unique(stored(found).view(torch.uint8).reshape(-1, 4), axis=0).tolist() == [[0, 1, 1, 1]]


@every_way
def test_the_values_are_stored_whatever_the_bytes(path, way):
    values = {
        "zeros": (torch._efficientzerotensor(5)[1:], [0] * 4),
        "negated": (torch.arange(4.0)._neg_view(), [0, -1, -2, -3]),
        "conjugated": (torch.tensor([1j, 2j]).conj(), [-1j, -2j]),
        "sparse": (torch.arange(4.0).to_sparse(), [0, 1, 2, 3]),
        "swapped": (np.arange(4, dtype=">f4"), [0, 1, 2, 3]),
        "unaligned": (unaligned(), [0, 1, 2, 3]),
    }
    for name, (value, expected) in values.items():
        assert stored(WAYS[way](path / name, value)).tolist() == expected, name


@every_way
def test_a_value_without_its_elements_is_refused(path, way):
    values = [shrunk(0), shrunk(12), shrunk(0, start=2), shrunk(16, start=1), shrunk(16, step=2)]
    cases = [(value, "storage was freed or shrunk") for value in values]
    cases += [(torch.zeros(4, device="meta"), "meta"), (fake(), "fake"), (np.ma.array([1.0, 2], mask=[0, 1]), "masked")]
    for number, (value, cause) in enumerate(cases):
        with pytest.raises(md.SchemaError, match=f"'w'.*: .*{cause}"):
            WAYS[way](path / str(number), value)


def test_a_refused_tensor_changes_nothing_and_can_get_its_storage_back(store):
    (value := torch.zeros(3)).untyped_storage().resize_(0)
    for write in (store["x"].copy_, store["x"].add_, lambda value: store.__setitem__(0, {"n": 9, "x": value})):
        with pytest.raises(md.SchemaError, match=r"'x': .*has 0 of 12 bytes"):
            write(value)
    assert store.read(0)["x"].tolist() == [0, 1, 2] and store["n"][0] == 0
    value.untyped_storage().resize_(12)
    store[0] = {"x": value.fill_(7)}
    assert store["x"][0].tolist() == [7] * 3


def test_a_view_under_functionalize_is_refused(store):
    with pytest.raises(md.SchemaError, match=r"'x': .*functionalize"):
        torch.func.functionalize(lambda value: store.set_at_("x", value[1:], 0))(torch.ones(4))


def test_an_out_without_memory_is_refused(path):
    store = md.save(path, {"w": np.ones(4, "f4")})
    with warnings.catch_warnings(action="ignore"):
        hollow = [torch.zeros(4).to_sparse(), torch.zeros(4, device="meta"), torch._efficientzerotensor(4), fake()]
    for out in (shrunk(0), shrunk(12), shrunk(0, start=2), shrunk(16, step=2), *hollow):
        with pytest.raises(md.SchemaError, match=r"'w'.*(freed or shrunk|no memory)"):
            store.read(out={"w": out})


ROUTES = {
    "store": lambda store, index: store[index]["n"],
    "subset": lambda store, index: store.subset(index).read()["n"],
    "tensor": lambda store, index: store["n"][index],
    "tensor view": lambda store, index: store["n"][:][index],
    "tensor by a tuple": lambda store, index: store["n"][index, ...],
    "lazy leaf": lambda store, index: store.subset(range(6))["n"][index],
}


@pytest.mark.parametrize("route", ROUTES)
def test_an_index_without_its_elements_is_refused(store, route):
    for keep, start in [(0, 0), (24, 0), (0, 2)]:
        with pytest.raises(IndexError, match="freed or shrunk"):
            ROUTES[route](store, shrunk(keep, start, dtype=torch.int64))


@pytest.mark.parametrize("route", ROUTES)
def test_uint8_is_positions_and_is_refused_in_a_tensor(store, route):
    index = np.array([1, 0, 1, 0, 1, 0], np.uint8)
    for positions in (index, list(index), torch.from_numpy(index).long()):
        assert ROUTES[route](store, positions).tolist() == index.tolist()
    assert ROUTES[route](store, torch.from_numpy(index)[0]).tolist() == 1
    assert ROUTES[route](store, torch.from_numpy(index).bool()).tolist() == [0, 2, 4]
    with pytest.raises(IndexError, match=r"uint8.*index.bool\(\) or index.long\(\)"):
        ROUTES[route](store, torch.from_numpy(index))


def test_a_write_takes_uint8_as_a_read_does(store):
    index = np.array([1, 0, 1, 0, 1, 0], np.uint8)
    with pytest.raises(IndexError, match="uint8"):
        store["n"][torch.from_numpy(index)] = 9
    store["n"][index] = 7
    assert store["n"].tolist() == [7, 7, 2, 3, 4, 5]


def test_bools_in_a_file_are_converted_to_0_and_1(path):
    path.mkdir()
    array = one_bit_image()
    tensor = torch.tensor(array.view(np.uint8)).view(torch.bool)
    np.save(path / "a.npy", array)
    np.savez_compressed(path / "b.npz", w=array)
    torch.save({"w": torch.nested.nested_tensor_from_jagged(tensor.flatten(), torch.tensor([0, 1, 4]))}, path / "c.pt")
    for number, source in enumerate([path / "a.npy", path / "b.npz", path / "c.pt", md.open(path / "a.npy")]):
        store = md.convert(source, path / str(number))
        assert stored(store.rename_key_(*store.keys(), "w")).view(torch.uint8).tolist() == [0, 1, 1, 1]


def test_a_recorded_output_without_its_elements_is_refused(path):
    model = torch.nn.Sequential(torch.nn.Identity())
    with pytest.raises(md.SchemaError, match=r"'0': .*freed or shrunk"), md.record(model, path, "0"):
        model(shrunk(12))


def test_a_buffer_takes_a_tensor_index_as_a_store_does(path):
    with md.ReplayBuffer(path, 4) as buffer:
        buffer.extend({"n": np.arange(4)})
        for index, cause in [(torch.ones(4, dtype=torch.uint8), "uint8"), (shrunk(8, dtype=torch.int64), "shrunk")]:
            with pytest.raises(IndexError, match=cause):
                buffer[index]
