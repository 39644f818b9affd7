"""Values and indices that lie on the GPU."""

import pytest
import torch
from support.devices import ROWS, episodes, replay, rows, store
from tensordict import TensorDict

import memmapdict as md

DTYPES = [torch.float32, torch.bfloat16, torch.float8_e5m2, torch.complex64, torch.int64, torch.uint8, torch.bool]


def saved(path, x):
    return md.save(path, {"x": x})


def zeros(path, x):
    return md.save(path, {"x": torch.zeros(x.shape, dtype=x.dtype)})


def appended(path, x):
    target = zeros(path, x[:0])
    target.append({"x": x[0]})
    target.extend(TensorDict({"x": x[1:]}, [len(x) - 1], device=x.device))
    return target


def assigned(assign):
    def write(path, x):
        assign(target := zeros(path, x), x)
        return target

    return write


def added(path, x):
    buffer = md.ReplayBuffer(path, len(x))
    buffer.add({"x": x[0]})
    buffer.extend({"x": x[1:]})
    return md.open(path)


def every(x):
    return torch.arange(len(x), device=x.device)


WRITERS = {
    "save": saved,
    "save_step": lambda path, x: md.open(md.save_step(path, {"x": x})),
    "build": lambda path, x: md.build(path, [{"x": row} for row in x]),
    "append": appended,
    "store[index]": assigned(lambda target, x: target.__setitem__(every(x), {"x": x})),
    "store[key]": assigned(lambda target, x: target.__setitem__("x", x)),
    "store[key][index]": assigned(lambda target, x: target["x"].__setitem__(every(x), x)),
    "store[key][:]": assigned(lambda target, x: target["x"].__setitem__(slice(None), x)),
    "copy_": assigned(lambda target, x: target["x"].copy_(x)),
    "ReplayBuffer": added,
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("writer", WRITERS)
def test_a_value_is_stored_as_from_the_cpu(tmp_path, writer, dtype):
    x = (torch.arange(12).view(3, 4) % 5).to(dtype)
    found = WRITERS[writer](tmp_path / "s", x.cuda().T)["x"]
    assert (found.dtype, found.tolist()) == (dtype, x.T.tolist())


def test_unusual_values(tmp_path):
    x = torch.randn(3, 4, device="cuda")
    data = {
        "grad": x.clone().requires_grad_() * 1,
        "conjugate": (x * 1j).conj(),
        "sparse": x.to_sparse(),
        "jagged": torch.nested.nested_tensor([x[0], x[1, :2], x[2]], layout=torch.jagged),
        "list": [x[0], x[1, :2], x[2]],
        "large": torch.randn(3, 1 << 23, device="cuda"),
    }
    found = md.save(tmp_path / "s", data)
    for key, value in data.items():
        expected = value.to_dense() if key == "sparse" else value
        assert all(torch.equal(row.cuda(), wanted) for row, wanted in zip(found[key], expected, strict=True)), key


def test_a_cast_that_would_change_a_value_is_refused(tmp_path):
    target = md.save(tmp_path / "s", {"n": torch.ones(2, dtype=torch.uint8)})
    with pytest.raises(md.SchemaError, match="cannot represent 300"):
        target[:] = {"n": torch.tensor([2, 300], device="cuda")}
    assert target["n"].tolist() == [1, 1]


INDICES = {
    "int64": torch.tensor([5, -1, 5]),
    "int32": torch.tensor([5, 2], dtype=torch.int32),
    "two dims": torch.tensor([[1, 2], [3, 4]]),
    "scalar": torch.tensor(7),
    "mask": torch.arange(ROWS) % 3 == 0,
}
READERS = {
    "store[index]": lambda data, index: data[index]["x"],
    "read": lambda data, index: data.read(index)["x"],
    "store[key][index]": lambda data, index: data["x"][index],
    "join": lambda data, index: md.concat([data[:3], data[3:]])["x"][index],
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("kind", INDICES)
def test_an_index_picks_the_same_rows(tmp_path, reader, kind):
    found = READERS[reader](store(tmp_path / "s"), INDICES[kind].cuda())
    assert found.tolist() == rows(4)[INDICES[kind]].tolist()


def test_subsets_and_weights(tmp_path):
    data = store(tmp_path / "s")
    assert data.subset(torch.tensor([9, 2], device="cuda")).read()["x"][:, 0].tolist() == [9, 2]
    batches = md.Loader(data, ROWS, weights=(torch.arange(ROWS, device="cuda") == 7).float())
    assert next(iter(batches))["x"].unique().tolist() == [7]


def test_priorities_come_from_a_loss(tmp_path):
    buffer = replay(tmp_path / "b", prioritized=True)
    ids = torch.arange(ROWS, device="cuda")
    buffer.update_priority(ids, (ids == 7) * torch.tensor(1e30, device="cuda", requires_grad=True))
    assert buffer.sample(16, device="cuda")["x"].unique().tolist() == [7]


def test_a_sampler_draws_on_the_gpu(tmp_path):
    buffer = replay(tmp_path / "b", sampler=lambda ids, count, rng: torch.full((count,), 7, device="cuda"))
    assert next(buffer.batches(4, device="cuda"))["x"].unique().tolist() == [7]


def test_steps_of_an_environment_on_the_gpu(tmp_path):
    expected = episodes(tmp_path / "cpu").sample(32, n_step=3, gamma=0.9)
    with torch.device("cuda"):
        buffer = episodes(tmp_path / "gpu")
    assert (buffer.sample(32, n_step=3, gamma=0.9) == expected).all()
