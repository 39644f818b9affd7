"""Leaves and handles in code that was written for plain tensors and TensorDicts."""

import copy
import io
import pickle

import pytest
import torch
from torch.utils.data import DataLoader

import memmapdict as md


def saved_and_loaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


def model_on(store, mode):
    model = torch.nn.Linear(3, 6, bias=False)
    model.load_state_dict({"weight": md.open(store.path, mode)["x"]}, assign=True)
    return model


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_an_element_is_a_number_to_torch_and_to_format(store, mode):
    store = md.open(store.path, mode)
    assert f"{store[1]['x'][1]:.2f} {store[2]['n']} {store['n'][:2]}" == "4.00 2 tensor([0, 1])"
    numbers = [row["n"] for row in store[1:3]]
    assert torch.tensor(numbers).tolist() == [1, 2]


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_model_on_a_store_can_be_converted(store, mode):
    model = model_on(store, mode)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    assert model.to("cpu").float().weight.is_shared()
    model.double()(torch.ones(3, dtype=torch.float64)).sum().backward()
    optimizer.step()
    assert type(model.weight) is torch.nn.Parameter
    assert (model.weight[0].tolist(), store["x"][0].tolist()) == ([-1, 0, 1], [0, 1, 2])


@pytest.mark.parametrize(
    "twin",
    [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), lambda m: saved_and_loaded(m, weights_only=False)],
)
def test_a_copy_of_a_model_on_a_store_still_learns(store, twin):
    weight = twin(model_on(store, "r+")).weight
    assert isinstance(weight, torch.nn.Parameter) and weight.requires_grad and torch.equal(weight, store["x"])


def test_torch_save_of_a_lazy_leaf_writes_its_data(store, mixed):
    loaded = saved_and_loaded(md.concat([store, store])["n"][5:7])
    assert type(loaded) is torch.Tensor and loaded.tolist() == [5, 0]
    assert saved_and_loaded(mixed["g", "text"], weights_only=False) == ["a", "", "né", "d"]
    masks = saved_and_loaded(mixed["mask"], weights_only=False)
    assert type(masks) is list and masks[3].tolist() == [[3]] * 4
    assert type(pickle.loads(pickle.dumps(mixed["mask"]))) is md.Leaf


def test_a_lazy_leaf_becomes_a_tensor(store, mixed):
    leaf = store.subset([2, 0])["x"]
    assert torch.equal(torch.as_tensor(leaf), store["x"][[2, 0]])
    assert torch.as_tensor(store[::-1]["g", "u"]).dtype == torch.uint8
    with pytest.raises(BufferError, match="pad="):
        torch.from_dlpack(mixed["tokens"])


def test_torch_stacks_and_cats_views(store, backend):
    store = md.open(store.path, backend=backend)
    assert torch.stack([store[4], store[1]])["n"].tolist() == [4, 1]
    assert torch.cat([store[:1], store[4:]], dim=0)["n"].tolist() == [0, 4, 5]
    with pytest.raises(TypeError, match=r"store\.read\(\)"):
        torch.nn.Linear(3, 1)(store[:2])


def test_an_identity_collate_fn_is_explained(store):
    rows = next(iter(DataLoader(store, batch_size=2, collate_fn=lambda rows: rows)))
    assert "2 rows" in repr(rows)
    with pytest.raises(TypeError, match="no collate_fn"):
        rows["x"]


def test_only_a_handle_with_no_rows_is_false(store):
    assert [bool(view) for view in (store, store[0], store[:0])] == [True, True, False]


def test_select_can_ignore_keys_that_are_not_there(store):
    assert list(store.select("n", "other", strict=False).keys()) == ["n"]


def test_create_with_its_arguments_swapped(tmp_path):
    with pytest.raises(TypeError, match="a path is"):
        md.create({"a": "int64"}, tmp_path / "store")


def test_a_collate_fn_can_sort_and_join_its_rows(store):
    def collate(rows):
        rows.sort(key=lambda row: int(row["n"]), reverse=True)
        return [int(row["n"]) for row in rows + rows[:1]], torch.utils.data.default_collate(rows)["n"].tolist()

    assert next(iter(DataLoader(store, batch_size=3, collate_fn=collate))) == ([2, 1, 0, 2], [2, 1, 0])


def test_a_store_collates_beside_another_kind_of_dataset(store):
    both = torch.utils.data.ConcatDataset([store.select("n")[:2], [{"n": torch.tensor(9)}]])
    assert next(iter(DataLoader(both, batch_size=3)))["n"].tolist() == [0, 1, 9]


@pytest.mark.parametrize("pad", [True, False])
def test_pad_is_no_switch(tmp_path, pad):
    with pytest.raises(TypeError, match="value to pad with"):
        md.save(tmp_path / "texts", {"tokens": [[5, 6], [7]]}).read(pad=pad)


def test_a_mode_in_the_place_of_dim_is_explained(store):
    with pytest.raises(TypeError, match="mode comes after"):
        md.stack([store, store], "r+")


def test_opening_a_prefix_points_to_concat(tmp_path):
    md.save(tmp_path / "ep_0", {"x": [1]})
    with pytest.raises(FileNotFoundError, match=r"md\.concat"):
        md.open(tmp_path / "ep_")


@pytest.mark.parametrize(
    "use",
    [
        lambda batch, view: batch.update_(view),
        lambda batch, view: batch.update(view),
        lambda batch, view: batch.set("g", view["g"]),
        lambda batch, view: view == view[:],
        lambda batch, view: view != batch,
    ],
)
def test_a_view_does_not_pass_for_a_tensordict_by_halves(store, use):
    with pytest.raises(TypeError, match=r"read\(\)"):
        use(store.read(), store[:])


def test_what_only_a_tensordict_has_says_how_to_get_one(store):
    with pytest.raises(AttributeError, match="as_tensordict"):
        store.apply  # noqa: B018
    assert store in [None, "text", store] and {store: 1}[store] == 1


def test_a_deep_copy_of_a_lazy_leaf_is_apart_from_the_store(store, mixed):
    own = copy.deepcopy(store[::-1]["n"])
    own += 100
    assert own[0] == 105 and store["n"][5] == 5
    assert copy.deepcopy(mixed["g", "text"]) == ["a", "", "né", "d"]


def test_a_pickle_never_stands_for_a_leaf_that_took_its_key(store):
    tensor, reader = store["n"], md.open(store.path)
    store["added"] = 0
    assert pickle.loads(pickle.dumps(reader))["n"].tolist() == pickle.loads(pickle.dumps(tensor)).tolist()
    del store["n"]
    store["n"] = torch.arange(100, 106)
    with pytest.raises(md.FormatError, match="replaced or removed"):
        pickle.dumps(tensor)
    with pytest.raises(md.SchemaError, match="refresh"):
        pickle.dumps(reader)
    assert pickle.loads(pickle.dumps(reader.refresh()))["n"][0] == 100


def test_a_tensor_that_has_no_values_is_no_index_and_no_value(store):
    batch, first = store[torch.tensor([1])], torch.tensor([0])

    def write(value):
        store[first] = {**batch.to_dict(), "x": value * 2}

    with pytest.raises(md.SchemaError, match="functionalize"):
        torch.func.functionalize(write)(torch.ones(1, 3))
    with pytest.raises(IndexError):
        torch.func.functionalize(lambda index: store[index + 1])(torch.tensor([0]))
    assert store["x"][0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("workers", [None, 0, 1])
def test_autograd_sees_that_a_buffer_was_filled_again(store, workers):
    buffer = store[[0, 0]].share_memory_()
    if workers is None:
        batches = (store.read([row, row], out=buffer) for row in range(2))
    else:
        batches = iter(md.Loader(store, 2, buffers=[buffer], workers=workers))
    weight = torch.ones(3, requires_grad=True)
    (next(batches)["x"] * weight).sum().backward(retain_graph=True)
    loss = (buffer["x"] * weight).sum()
    next(batches)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    batches.close()
