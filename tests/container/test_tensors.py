"""Tensors go straight to and from the extension. Nothing but the speed may differ."""

import contextlib
import gc
import pickle

import numpy as np
import pytest
import torch
from support import container as c
from tensordict import TensorDict

import memmapdict as md
from memmapdict import kernels
from memmapdict.kernels.pool import POOLED_BYTES
from memmapdict.kernels.reasons import NeedsChecking
from memmapdict.schema.dtypes import EXTENDED, PLAIN

SHAPES = {"scalar": [], "odd": [3, 5], "ones": [1, 1]}


def started(store):
    """The same handle, past its first batch."""
    store[np.arange(len(store))]
    return store


@pytest.fixture
def handle(store):
    return started(store)


@pytest.mark.parametrize("dtype", sorted({*PLAIN, *EXTENDED}))
def test_every_dtype_is_read_and_written_bit_for_bit(tmp_path, dtype):
    rng = np.random.default_rng(0)
    schema = md.Schema({name: {"dtype": dtype, "shape": shape} for name, shape in SHAPES.items()})
    store, model = c.make(tmp_path / "store", schema.fields, (9,), rng, "torch")
    started(store)
    for rows in (np.array([8, 0, 8]), np.array([[1, 2], [7, 1]]), rng.integers(9, size=700)):
        for index in (rows, torch.from_numpy(rows)):
            c.assert_holds(store[index], {key: leaf[rows] for key, leaf in model.items()})
    store[torch.tensor([4, 2, 4])] = store[torch.tensor([0, 1, 3])]
    for leaf in model.values():
        leaf[[4, 2, 4]] = leaf[[0, 1, 3]]
    c.assert_holds(store.read(), model)


def test_the_kernels_take_tensors_exactly_where_there_is_an_extension_and_a_table_of_torch(handle):
    index = torch.tensor([1, 0])
    calls = [
        lambda: kernels.pick(handle._selection, index),
        lambda: handle._plan.format.pack(handle[index], (2,), True),
    ]
    for call in calls:
        taken = md.native and hasattr(torch.Tensor, "__dlpack_c_exchange_api__")
        with contextlib.nullcontext() if taken else pytest.raises(NeedsChecking):
            assert len(call()) == 2


def test_small_and_pooled_leaves_in_one_batch_outlive_the_store(tmp_path):
    data = {"big": torch.rand(4, POOLED_BYTES // 4), "small": torch.arange(4)}
    store = started(md.save(tmp_path / "store", data, sync=False))
    kept = [store[torch.tensor([row, 0])] for row in range(4)]
    store.zero_().close()
    del store
    gc.collect()
    for row, batch in enumerate(kept):
        assert torch.equal(batch["big"], data["big"][[row, 0]]) and batch["small"].tolist() == [row, 0]


def test_its_tensors_are_ordinary(handle):
    batch = handle[torch.tensor([2, 1])]
    assert type(batch) is TensorDict and type(batch["x"]) is torch.Tensor and batch["x"].is_contiguous()
    batch["x"].mul_(2).requires_grad_().sum().backward()
    assert pickle.loads(pickle.dumps(batch.detach().share_memory_()))["x"][0].tolist() == [12, 14, 16]
    assert handle["x"][2].tolist() == [6, 7, 8]


@pytest.mark.parametrize(
    "index",
    [
        torch.tensor([-1, 0]),
        torch.tensor([3, 9, 1, 9])[::2],
        torch.tensor([1]).expand(3),
        torch.tensor([[0, 1], [2, 3]]).T,
        torch._neg_view(torch.tensor([1, 2])),
        torch.tensor([3, 1], dtype=torch.int32),
        torch.tensor([9, 2, 1])[1:],
        torch.tensor([], dtype=torch.int64),
        torch.tensor([True, False] * 2),
        np.array([3, 1], ">i8"),
        np.array([3, 1], "u8"),
        np.array([3, 2, 1])[::-1],
    ],
    ids=str,
)
def test_any_index_picks_among_a_views_own_rows(handle, index):
    view = handle[1:5]
    expected = np.arange(1, 5)[index.resolve_neg().numpy() if torch.is_tensor(index) else index]
    assert view[index]["n"].tolist() == expected.tolist()


@pytest.mark.parametrize("bad", [torch.tensor([0, 7]), np.array([-8]), torch.tensor([2**63 - 1]), torch.zeros(1)])
def test_room_that_is_reserved_past_the_end_is_out_of_range(handle, bad):
    handle.append(handle[0].read())
    batch = started(handle)[torch.zeros(len(bad), dtype=torch.int64)]
    with pytest.raises(IndexError):
        handle[bad]
    with pytest.raises(IndexError):
        handle[bad] = batch


def test_it_follows_growth_and_changes_of_keys(handle):
    handle.extend({"x": np.ones((9000, 3), "float32"), "n": np.arange(9000), "g": {"u": 1}})
    assert [handle[torch.tensor([9005])]["n"].item() for _ in range(2)] == [8999] * 2
    del handle["x"]
    handle.rename_key_("n", "x")
    for _ in range(2):
        assert handle[torch.tensor([5])].to_dict() == {"x": torch.tensor([5]), "g": {"u": torch.tensor([0])}}


ROWS = torch.arange(6.0).reshape(2, 3)


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        (torch._neg_view(ROWS), -ROWS),
        (ROWS.T.contiguous().T, ROWS),
        (ROWS[:1].expand(2, 3), ROWS[[0, 0]]),
        (ROWS.clone().requires_grad_(), ROWS),
        (ROWS.int(), ROWS),
        (ROWS.to_sparse(), ROWS),
        (ROWS[0], ROWS[[0, 0]]),
        (torch._efficientzerotensor(2, 3), ROWS * 0),
    ],
)
def test_a_value_whose_bytes_are_not_its_rows(handle, value, stored):
    handle[torch.tensor([1, 4])] = {"x": value, "n": torch.tensor([7, 8]), "g": {"u": torch.ones(2, dtype=torch.uint8)}}
    assert torch.equal(handle["x"][[1, 4]], stored)


def test_a_conjugate_is_stored_as_its_values(tmp_path):
    store = started(md.save(tmp_path / "store", {"z": torch.zeros(2, dtype=torch.complex64)}, sync=False))
    store[torch.tensor([0, 1])] = {"z": torch.tensor([1j, 2j]).conj()}
    assert store["z"].tolist() == [-1j, -2j]


@pytest.mark.parametrize("wrong", [ROWS.reshape(3, 2), ROWS.flatten(), ROWS.to("meta"), None])
def test_a_wrong_last_value_changes_nothing(handle, wrong):
    view = started(handle.select("n", "x"))
    with pytest.raises(md.SchemaError):
        view[torch.tensor([0, 1])] = {"n": torch.tensor([7, 8]), "x": wrong}
    assert handle["n"].tolist() == list(range(6))


def test_the_values_and_the_index_may_be_the_leaf_itself(tmp_path):
    store = started(md.save(tmp_path / "store", {"n": torch.tensor([1, 2, 3, 0])}, sync=False))
    alias = torch.from_numpy(np.asarray(np.load(store.path / "n.npy", mmap_mode="r+")))
    store[alias] = {"n": alias}
    assert store["n"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("view", [np.s_[:, ::2], np.s_[:, 1:3], np.s_[::2], np.s_[:, 1], np.s_[None]], ids=str)
@pytest.mark.parametrize("index", [0, [0], np.array([-1, 0])], ids=str)
def test_the_rows_of_a_strided_leaf_are_read_and_written(tmp_path, view, index):
    data = np.arange(40).reshape(5, 4, 2)
    store = md.create(tmp_path / "store", {"x": "int64[2]"}, (5, 4))
    store["x"] = data
    for value, leaf in enumerate([store[view]["x"], pickle.loads(pickle.dumps(store["x"][view]))]):
        leaf[index] = data[view][index] = -value
        assert leaf[index].tolist() == data[view][index].tolist()
        assert store["x"].tolist() == data.tolist()


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@pytest.mark.parametrize("second", [torch.tensor(1), slice(None), ..., None, [1, 0], torch.tensor([1, 2])], ids=str)
def test_a_list_that_torch_takes_for_a_tuple(tmp_path, second):
    plain = torch.arange(12.0).reshape(4, 3)
    leaf = md.save(tmp_path / "store", {"x": plain})["x"]
    assert torch.equal(leaf[[0, second]], plain[[0, second]])
    leaf[[0, second]] = plain[[0, second]] = -1
    assert torch.equal(leaf, plain)


def test_a_leaf_whose_storage_was_moved_reads_and_writes_one_memory(tmp_path):
    store = md.save(tmp_path / "store", {"x": torch.zeros(4)})
    leaf = store["x"]
    leaf.untyped_storage().share_memory_()
    leaf[0] = 7
    assert (leaf[0].item(), leaf[[0]].item(), store["x"][0].item()) == (7, 7, 0)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize(
    "use",
    [
        lambda x: torch.jit.trace(lambda i: x[i] + i, torch.tensor([1]), check_trace=False)(torch.tensor([2])),
        lambda x: torch.func.grad(lambda w: (x * w).sum())(torch.ones(2)),
        lambda x: torch.vmap(lambda w: x @ w)(torch.ones(3, 2)),
        lambda x: torch.vmap(lambda i: x[i])(torch.tensor([[1, 2], [0, 0]])),
    ],
)
def test_a_trace_or_a_transform_sees_a_leaf_as_a_plain_tensor(tmp_path, use):
    plain = torch.arange(8.0).reshape(4, 2)
    assert torch.equal(use(md.save(tmp_path / "store", {"x": plain})["x"]), use(plain))


def test_what_may_not_be_written_is_not(handle):
    index = torch.tensor([0])
    batch, reader = handle[torch.tensor([5])], started(md.open(handle.path))
    with pytest.raises(PermissionError, match="read-only"):
        reader[index] = batch
    handle.seal()
    with pytest.raises(PermissionError, match="sealed"):
        handle[index] = batch
    handle.unseal()
    md.open(handle.path, "r+")["new"] = 0
    with pytest.raises(md.SchemaError, match="changed the keys"):
        handle[index] = batch
    assert reader["n"][0] == 0
