"""What a write accepts, what it refuses, and what it leaves behind."""

import operator
import sys
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from support import container as c

import memmapdict as md
from memmapdict.batch.blocks import BLOCK_BYTES
from memmapdict.schema.dtypes import EXTENDED, numpy_dtype


@pytest.fixture(params=["at once", "in blocks"])
def size(request, monkeypatch):
    if request.param == "in blocks":
        c.lower(monkeypatch, BLOCK_BYTES=16, BLOCK_ROWS=2, _CHEAP_TO_COPY=0)


@pytest.mark.parametrize(
    ("index", "batch", "error"),
    [
        (slice(None), {"n": 9, "x": np.ones((6, 2))}, md.SchemaError),
        (slice(None), {"n": 9, "x": np.ones((6, 1))}, md.SchemaError),
        (slice(None), {"n": 9, "g": {"u": [1, 1, 1, 1, 1, 256]}}, md.SchemaError),
        (slice(None), {"n": 9, "g": 1}, md.SchemaError),
        (slice(None), {"n": 9, "y": 1}, KeyError),
        ([0, 1, 2, 6], {"n": 9}, IndexError),
        (0, np.ones(3), TypeError),
    ],
)
def test_a_refused_write_changes_nothing(store, size, index, batch, error):
    before = store.read()
    with pytest.raises(error):
        store[index] = batch
    assert (store.read() == before).all()


def test_a_refused_write_adds_no_key(store):
    with pytest.raises(md.SchemaError):
        store["g"] = {"new": np.ones(6), "u": np.full(6, 300)}
    with pytest.raises(md.SchemaError, match="batch size"):
        store["g"] = {"u": 1, "new": np.ones(5)}
    assert list(store["g"].keys()) == ["u"] and not store["g", "u"].any()


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        *[(0.7, "int64"), (300, "uint8"), (1e5, "float16"), (-1, "uint64"), (2, "bool"), (1j, "float32")],
        *[(np.nan, "int32"), (np.inf, "int8"), (2.0**63, "int64"), (2**63, "int64"), (2**70, "uint64")],
        *[(1e39, "bfloat16"), (1e3, "float8_e4m3fn"), (np.inf, "float8_e4m3fn"), (1e300, "complex64")],
        *[("1", "int64"), (None, "float32")],
    ],
)
def test_casts_that_change_a_value_are_refused(tmp_path, value, dtype):
    store = md.create(tmp_path / "s", {"leaf": dtype}, 2)
    for write in (
        lambda: store.set_("leaf", value),
        lambda: store.update_at_({"leaf": [0, value]}, [1, 0]),
        lambda: store.append({"leaf": value}),
        lambda: store.extend({"leaf": np.array([value])}),
        lambda: store["leaf"].__setitem__(0, value),
        lambda: store[::-1]["leaf"].__setitem__(0, value),
    ):
        with pytest.raises(md.SchemaError, match="'leaf'"):
            write()
    c.assert_leaf(store["leaf"], np.zeros(2, numpy_dtype(dtype)))


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        *[([3.0, -0.0], "uint8"), ([1, 0], "bool"), ([0.1, np.inf], "float16"), ([np.nan, 1e-60], "float32")],
        *[([2**53 + 1, 1.0], "int64"), ([2**64 - 1, 1], "uint64"), ([True, 2], "int8"), ([0.1, -np.inf], "bfloat16")],
    ],
)
def test_casts_that_keep_a_value(tmp_path, value, dtype):
    store = md.create(tmp_path / "s", {"leaf": dtype}, 2).set_("leaf", value)
    c.assert_leaf(store["leaf"], np.array([numpy_dtype(dtype).type(item) for item in value]))


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64", *EXTENDED])
def test_writes_by_index_array_are_bit_exact(tmp_path, dtype):
    bits = np.arange(256 * numpy_dtype(dtype).itemsize).astype("uint8")
    value = torch.from_numpy(bits).view(getattr(torch, dtype))
    store = md.create(tmp_path / "s", {"a": dtype, "b": dtype, "c": dtype}, 256)
    order = torch.arange(256)
    store[order] = {"a": value}
    store["b"][order] = value
    store["c"][order, ...] = value
    for key in "abc":
        c.assert_leaf(store[order][key], bits.view(numpy_dtype(dtype)))


@pytest.mark.parametrize(
    "value",
    [
        torch.full((6, 3), 2.0, requires_grad=True) * 1,
        torch.full((3, 6), 2.0).T,
        torch.tensor(2.0).expand(6, 3),
        torch.full((6, 3), 2.0, dtype=torch.bfloat16),
        torch.full((6, 3), 2.0).to_sparse(),
        torch.full((6, 3), -2j).conj().imag,
        np.full((6, 3), 2, ">f4"),
        [torch.full((3,), 2.0, requires_grad=True)] * 6,
        [2, 2, 2],
    ],
)
def test_values_in_any_layout(store, size, value):
    store["x"] = value
    assert store["x"].tolist() == [[2] * 3] * 6 and not store["x"].requires_grad


def test_no_graph_is_attached_to_a_leaf(store):
    leaf, value = store["x"], torch.ones(3, requires_grad=True)
    leaf[0], leaf[[1]] = value, value
    leaf.add_(value)
    assert leaf.grad_fn is None and leaf[:2].tolist() == [[2] * 3] * 2


SOURCES = {
    "the same handle": lambda store: store["n"],
    "another handle": lambda store: md.open(store.path, "r+")["n"],
    "a read-only handle": lambda store: md.open(store.path)["n"],
    "a lazy leaf": lambda store: md.open(store.path).subset(np.arange(len(store)))["n"],
    "np.load": lambda store: np.load(store.path / "n.npy", mmap_mode="r"),
    "a tensor over np.load": lambda store: torch.from_numpy(np.load(store.path / "n.npy", mmap_mode="r+")),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("route", ["rows", "tensor"])
def test_a_value_may_overlap_its_destination(store, size, source, route):
    def write(index, value):
        if route == "rows":
            store[index] = {"n": value}
        else:
            store["n"][index] = value

    write(slice(1, None), SOURCES[source](store)[:-1])
    assert store["n"].tolist() == [0, 0, 1, 2, 3, 4]
    write([5, 4, 3, 2, 1, 0], SOURCES[source](store))
    assert store["n"].tolist() == [4, 3, 2, 1, 0, 0]


def test_overlap_past_the_real_block_size(tmp_path):
    count = BLOCK_BYTES // 8 + 1000
    with md.save(tmp_path / "s", {"n": np.arange(count)}, sync=False, backend="numpy") as store:
        store[1:] = {"n": np.load(store.path / "n.npy", mmap_mode="r")[:-1]}
        assert np.array_equal(store["n"][1:], np.arange(count - 1))


def test_leaves_can_swap_and_an_index_can_be_overwritten(tmp_path, size):
    store = md.save(tmp_path / "s", {"a": [1, 2, 3, 0], "b": [5, 6, 7, 8]})
    store.update_({"a": store["b"], "b": store["a"]})
    store[store["b"]] = {"b": [9, 8, 7, 6], "a": [1, 2, 3, 4]}
    assert (store["a"].tolist(), store["b"].tolist()) == ([4, 1, 2, 3], [6, 9, 8, 7])


def test_in_place_operations_on_a_tensor_see_overlap(store):
    store["n"].index_copy_(0, torch.arange(5, -1, -1), store["n"])
    assert store["n"].tolist() == [5, 4, 3, 2, 1, 0]
    store["n"][1:].add_(store["n"][:-1])
    assert store["n"].tolist() == [5, 9, 7, 5, 3, 1]


@pytest.mark.parametrize("index", [[0, 1, 6], torch.tensor([0, 1, 6]), ([0, 1, 6], [0, 0, 0])])
def test_a_tensor_checks_its_last_index_first(store, index):
    with pytest.raises(IndexError):
        store["x"][index] = -1
    assert store["x"].min() == 0


def test_the_last_repeat_wins_in_a_large_write(tmp_path):
    store = md.create(tmp_path / "s", {"x": "int32[1024]"}, 4)
    rng = np.random.default_rng(0)
    (tmp_path / "link").symlink_to(store.path)
    for target in (store, md.concat([store, store]), md.concat([tmp_path / "link", store[:]], "r+")):
        for write in (lambda index, value, to=target: to.set_at_("x", value, index), target["x"].__setitem__):
            index, value = rng.integers(0, len(target), 2000), rng.integers(0, 99, (2000, 1024), "int32")
            write(index, value)
            expected = np.empty((4, 1024), "int32")
            expected[index % 4] = value
            c.assert_leaf(store["x"], expected)


def test_the_tensordict_methods(store, mixed):
    store.fill_("g", 3).set_at_("n", 9, slice(2)).update_at_({"x": [1, 2, 3]}, [5])
    assert (store["g", "u"].sum(), store["n"][:3].tolist(), store["x"][5].tolist()) == (18, [9, 9, 2], [1, 2, 3])
    with pytest.raises(KeyError):
        store.set_("new", 1)
    row = mixed.zero_().read(3)
    assert (row["n"], row["tokens"].shape, row["mask"].shape, row["g", "text"]) == (0, (0,), (0, 0), "")


@pytest.mark.parametrize(
    "batch",
    [
        {"tokens": [[1], [2]]},
        {"tokens": [[1], [2], [3], [0.5]]},
        {"mask": [np.ones((2, 2, 2))] * 4},
        {"g": {"text": ["a", "b", "c", b"d"]}},
        {"g": {"text": ["a", "b", "c", "\ud800"]}},
    ],
)
def test_refused_variable_rows_change_nothing(mixed, size, batch):
    with pytest.raises(md.SchemaError):
        mixed[...] = {"n": 7, **batch}
    assert (mixed["n"].tolist(), mixed["g", "text"].tolist()) == ([0, 1, 2, 3], ["a", "", "né", "d"])


def test_part_of_a_variable_row_is_written_in_place(mixed):
    row, length = mixed["tokens"][2], (mixed.path / "tokens@values.npy").stat().st_size
    mixed["tokens"][2, 1:] = 7
    assert row.tolist() == [20, 7, 7] and mixed["tokens"][2, 0] == 20
    assert (mixed.path / "tokens@values.npy").stat().st_size == length
    for key, index in [("tokens", (..., 0)), ("tokens", (slice(None), 0)), ("tokens", (2, 3)), (("g", "text"), (0, 0))]:
        with pytest.raises(IndexError):
            mixed[key][index]
        with pytest.raises(IndexError):
            mixed[key][index] = 0


def test_a_lazy_leaf_acts_as_a_tensor_but_never_writes_to_a_copy(store):
    leaf = store[::-1]["n"]
    assert (leaf.shape, leaf.dtype, len(leaf), leaf.size(0), leaf.sum()) == ((6,), torch.int64, 6, 6, 15)
    assert torch.cat([leaf, leaf]).tolist() == 2 * np.asarray(leaf).tolist() == 2 * [5, 4, 3, 2, 1, 0]
    store[::-1]["n"] += torch.arange(6)
    assert store["n"].tolist() == [5] * 6
    array = md.open(store.path, "r+", backend="numpy")[::-1]["n"]
    for write in (lambda: leaf.add_(1), lambda: torch.add(leaf, 1, out=leaf), lambda: array.sort(), lambda: array.fill):
        with pytest.raises((AttributeError, TypeError, ValueError)):
            write()


@pytest.mark.parametrize(
    "view",
    [
        lambda leaf: leaf.numpy(),
        lambda leaf: leaf.T,
        lambda leaf: leaf.view(-1),
        lambda leaf: leaf.detach(),
        lambda leaf: leaf.float(),
        lambda leaf: leaf.unbind(0)[1],
        lambda leaf: torch.flatten(leaf),
    ],
)
def test_a_write_through_a_view_of_a_lazy_leaf_is_refused_and_not_lost(store, view):
    leaf = store[::-1]["x"]
    assert view(leaf).tolist() == view(store["x"].flip(0)).tolist()
    with pytest.raises((PermissionError, ValueError), match=r"view of a copy of 'x'|read-only"):
        view(leaf)[...] = 0
    with pytest.raises((PermissionError, ValueError)):
        operator.iadd(view(leaf), 1)
    with pytest.raises(AttributeError):
        leaf.requires_grad = True
    for own in (leaf.clone(), leaf.double(), leaf + 0, torch.abs(leaf), leaf[[0]]):
        assert type(own) is torch.Tensor and not own.zero_().any()
    assert store["x"].sum() == 153


def test_operators_on_variable_leaves_work_row_by_row_or_raise(mixed):
    assert mixed[mixed["g", "text"] == "né"]["n"].tolist() == [2]
    mixed["g", "text"] += "!"
    mixed["tokens"] *= 2
    assert (mixed["g", "text"][0], mixed["tokens"][2].tolist()) == ("a!", [40, 42, 44])
    for leaf in (mixed["mask"], md.open(mixed.path, backend="numpy")["tokens"]):
        with pytest.raises(TypeError, match="differ in size"):
            leaf * 2


OPERATIONS = {
    "fill": lambda store, path: store[::-1].fill_("x", 1),
    "zero": lambda store, path: store.zero_(),
    "one text for all": lambda store, path: store.set_("t", "x" * 500),
    "cast": lambda store, path: store.set_("x", np.broadcast_to(1.0, (4096, 256))),
    "shift": lambda store, path: store[1:].update_(store[:-1]),
    "reverse": lambda store, path: store.update_(store[::-1]),
    "column": lambda store, path: store[::-1]["x"][:, 1:].fill_(2),
    "read a column": lambda store, path: np.asarray(store[::-1]["x"][:, 0]),
    "new leaf": lambda store, path: store.__setitem__("y", store[::-1]["x"]),
    "extend": lambda store, path: store.extend(store[::-1]),
    "save": lambda store, path: md.save(path, md.concat([store, store]), sync=False),
    "save a leaf": lambda store, path: md.save(path, {"x": store[::-1]["x"]}, sync=False),
    "blocks": lambda store, path: [block.select("x").read().batch_size for block in store.blocks()],
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_memory_is_bounded(tmp_path, monkeypatch, name):
    data = {"x": np.ones((4096, 256), "float32"), "t": ["x" * 1000] * 4096}
    first, store = (md.save(tmp_path / place, data, sync=False) for place in ("first", "s"))
    c.lower(monkeypatch, BLOCK_BYTES=1 << 16, BLOCK_ROWS=1 << 12, POOLED_BYTES=1 << 30)
    OPERATIONS[name](first, tmp_path / "first copy")  # so that what it imports is not counted
    tracemalloc.start()
    try:
        OPERATIONS[name](store, tmp_path / "copy")
        assert tracemalloc.get_traced_memory()[1] < 1 << 20  # a quarter of either leaf
    finally:
        tracemalloc.stop()


def test_augmented_assignment_sets_nothing_aside(store, monkeypatch):
    c.lower(monkeypatch, BLOCK_BYTES=16, _CHEAP_TO_COPY=0, set_aside=None)
    store["n"] += 1
    store["n"] = store["n"]
    backwards = store[::-1]
    backwards["n"] += 1
    assert store["n"].tolist() == [2, 3, 4, 5, 6, 7]


def test_threads_read_while_another_appends(tmp_path, monkeypatch):
    c.lower(monkeypatch, _LEAST_SPARE=1)
    store = md.create(tmp_path / "s", {"n": "int64", "t": "str"}, backend="numpy")
    store.append({"n": 0, "t": "0"})
    done, errors = threading.Event(), []

    def read():
        try:
            while not done.is_set():
                last = len(store) - 1
                batch = store[[0, last]]
                assert (batch["n"].tolist(), batch["t"]) == ([0, last], ["0", str(last)])
                assert (store["n"][last], store["t"][last]) == (last, str(last))
        except Exception as error:
            errors.append(error)

    readers, interval = [threading.Thread(target=read) for _ in range(3)], sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for reader in readers:
            reader.start()
        for row in range(1, 300):
            store.append({"n": row, "t": str(row)})
    finally:
        done.set()
        sys.setswitchinterval(interval)
        for reader in readers:
            reader.join()
    assert errors == []


@pytest.mark.parametrize(
    "value", [[2**53 + 1, np.nan], [0.5, -(2**53) - 1], [[1, 2**53 + 1], [0.5]], [range(2**53, 2**53 + 2), [1j]]]
)
def test_inference_never_rounds_an_int(tmp_path, value):
    store = md.save(tmp_path / "s", {"n": [2**60, 0.5]}, sync=False)
    assert store["n"].tolist() == [2**60, 0.5]
    for write in (lambda: md.save(tmp_path / "t", {"t": value}), lambda: store.__setitem__("t", value)):
        with pytest.raises(md.SchemaError, match=r"'t': .*cannot represent -?9007199254740993"):
            write()


def test_a_list_of_unlike_tensors_keeps_its_ints(store):
    store[:2] = {"n": [torch.tensor(2**53 + 1), torch.tensor(1.0)]}
    assert store["n"][:2].tolist() == [2**53 + 1, 1]


@pytest.mark.parametrize("index", [0, slice(2), [0, 1], (0, ...), np.arange(6) < 2])
def test_a_tensor_names_its_key_when_a_value_has_the_wrong_shape(store, index):
    for value in (torch.ones(4), [1, 2]):
        with pytest.raises(md.SchemaError, match=r"'x': the value has shape \[\d\], which does not broadcast to .*3\]"):
            store["x"][index] = value
    assert store["x"].sum() == 153


def test_padding_is_never_written_to_a_variable_leaf(tmp_path):
    store = md.save(tmp_path / "s", {"g": {"h": {"t": [[1], [2, 3]]}}}, sync=False)
    whole, group, inner = (view.read(pad=-1) for view in (store, store["g"], store["g", "h"]))
    for write in (
        lambda: store.__setitem__(slice(None), whole),
        lambda: store.__setitem__("g", group),
        lambda: store.__setitem__("g", {"h": inner}),
        lambda: store["g"].__setitem__("h", inner),
        lambda: store.set_("g", group),
        lambda: store.extend(whole),
        lambda: store.append({"g": group[0]}),
    ):
        with pytest.raises(KeyError, match="A padded batch cannot be written back"):
            write()
    assert list(store.schema.fields) == [("g", "h", "t")]
    assert [row.tolist() for row in store["g", "h", "t"]] == [[1], [2, 3]]


def test_a_padded_batch_is_saved_as_dense_leaves_with_their_sizes(tmp_path, mixed):
    batch = mixed.select("tokens").read(pad=-1)
    mixed["padded"] = mixed["padded"] = batch
    for copy in (mixed["padded"], md.save(tmp_path / "s", batch, sync=False)):
        assert (copy.read() == batch).all()


@pytest.mark.parametrize("index", [(slice(None), 0), ([0, 2], slice(1)), (None, 2, 0)])
def test_an_index_across_variable_rows_says_that_they_differ(mixed, index):
    with pytest.raises(IndexError, match=r"rows of Leaf\('tokens'.* differ in size"):
        mixed["tokens"][index]
