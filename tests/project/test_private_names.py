"""Each private name of torch and tensordict is taken away. A public way then serves, or an error names the version."""

import importlib.util
import operator
import re
import sys

import pytest
import tensordict
import torch
from torch.nested._internal import nested_tensor

import memmapdict as md
from memmapdict.batch import tensordict_compat, torch_backend, torch_compat
from memmapdict.container import tensor
from memmapdict.schema import tree


class Gone:
    """Hides an attribute of a base class that is written in C."""

    def __get__(self, instance, owner):
        raise AttributeError


def take_away(monkeypatch, name):
    parent, _, last = name.rpartition(".")
    owner = operator.attrgetter(parent)(torch) if parent else torch
    assert hasattr(owner, last)
    if isinstance(owner, type):
        monkeypatch.setattr(owner, last, Gone())
    else:
        monkeypatch.delattr(owner, last)


def imported_again(module):
    spec = importlib.util.spec_from_file_location("again", module.__file__)
    spec.loader.exec_module(copy := importlib.util.module_from_spec(spec))
    return copy


def use(monkeypatch, compat):
    for module in (tensor, torch_backend):
        for name in vars(module).keys() & {name for name in vars(compat) if not name.startswith("_")}:
            monkeypatch.setattr(module, name, getattr(compat, name))


def check_batches(path):
    data = {"x": torch.arange(4.0), "g": {"rows": [torch.ones(size) for size in (1, 2, 3, 4)]}, "text": list("abcd")}
    batch = md.save(path, data, sync=False)[[2, 0]]
    assert (batch["x"].tolist(), list(batch["text"]), batch["g"].batch_size) == ([2, 0], ["c", "a"], (2,))
    assert batch["g", "rows"].to_padded_tensor(0).tolist() == [[1, 1, 1], [1, 0, 0]]


def check_leaves(path):
    x = md.open(path, "r+")["x"]
    loss = (x * torch.ones(4, requires_grad=True)).sum()
    x[[0]] = 5
    x[1:].view(3, 1).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    x = md.open(path)["x"]
    assert (x[torch.tensor([3, 0])].tolist(), type(x + 1), x.numpy().tolist()) == ([6, 5], torch.Tensor, [5, 2, 4, 6])
    assert torch.vmap(lambda row: x * row)(torch.ones(1)).tolist() == [[5, 2, 4, 6]]
    with pytest.raises(PermissionError):
        x[1:].view(3, 1).zero_()


REPLACED = [
    "_C.DisableTorchFunctionSubclass",
    "_C._increment_version",
    "_C._functorch.is_functorch_wrapped_tensor",
    "_C._is_tracing",
    "_C._are_functorch_transforms_active",
    "nested._internal.nested_tensor.NestedTensor",
]


@pytest.mark.parametrize("name", REPLACED)
def test_a_public_way_serves(tmp_path, monkeypatch, name):
    """The name is gone only while our module looks for it, since torch's own code uses it too."""
    with monkeypatch.context() as without:
        take_away(without, name)
        compat = imported_again(torch_compat)
    use(monkeypatch, compat)
    check_batches(tmp_path / "s")
    check_leaves(tmp_path / "s")


@pytest.mark.parametrize("name", ["_is_functional_tensor", "Tensor._is_zerotensor", "_C._has_storage"])
def test_tensors_with_no_memory_are_told_in_a_public_way(tmp_path, monkeypatch, name):
    zeros, x = torch._efficientzerotensor(2), torch.ones(2, requires_grad=True)
    take_away(monkeypatch, name)
    assert md.save(tmp_path / "s", {"x": zeros}, sync=False)[torch.tensor([True, False])]["x"].tolist() == [0]
    with md.offload(tmp_path, min_bytes=0):
        loss = (x * zeros + x.square()).sum()
    assert torch.autograd.grad(loss, x)[0].tolist() == [2, 2]


def test_jagged_tensors_that_keep_their_lengths_in_another_way(tmp_path, monkeypatch):
    assert torch_compat.jagged_maker() is torch_compat._own_jagged
    with monkeypatch.context() as changed:
        changed.setattr(nested_tensor.NestedTensor, "_min_seqlen_tensor", None)
        compat = imported_again(torch_compat)
        assert compat.jagged_maker() is compat._public_jagged
    use(monkeypatch, compat)
    check_batches(tmp_path / "s")


def test_tensordicts_that_hold_something_more(tmp_path, monkeypatch):
    assert tensordict_compat.new_tensordict is tensordict_compat._own_tensordict
    made = tensordict.TensorDict.__init__

    def with_more(self, *arguments, **options):
        made(self, *arguments, **options)
        self._more = True

    monkeypatch.setattr(tensordict.TensorDict, "__init__", with_more)
    use(monkeypatch, compat := imported_again(tensordict_compat))
    check_batches(tmp_path / "s")
    assert compat.new_tensordict({}, torch.Size())._more


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("Tensor._base", md.offload),
        ("Tensor._version", md.offload),
        ("_C._autograd._get_sequence_nr", md.offload),
        ("nn.Module._compiled_call_impl", lambda path: md.record(torch.nn.Identity(), path, "")),
        ("nn.Module._call_impl", lambda path: md.record(torch.nn.Identity(), path, "")),
        ("_C._current_autograd_node", lambda path: md.record(torch.nn.Identity(), path, "", grads=True)),
        ("Tensor._version", lambda path: imported_again(torch_compat).version_of(torch.ones(1))),
    ],
)
def test_an_error_names_the_version(tmp_path, monkeypatch, name, call):
    take_away(monkeypatch, name)
    with pytest.raises(ImportError, match=re.escape(f"torch.{name}, which torch {torch.__version__} lacks")):
        call(tmp_path)


def test_a_dataloader_needs_no_table_of_collate_functions(tmp_path, monkeypatch):
    """The module is gone only by its name, since torch's own code holds on to it."""
    collate = sys.modules["torch.utils.data._utils.collate"]
    monkeypatch.delitem(collate.default_collate_fn_map, md.MemmapDict, raising=False)
    monkeypatch.delitem(sys.modules, collate.__name__)
    store = md.save(tmp_path / "s", {"g": {"x": [1, 2, 3]}}, sync=False)
    assert [batch["g"]["x"].tolist() for batch in torch.utils.data.DataLoader(store, 2)] == [[1, 2], [3]]


def test_the_classes_of_tensordict_are_told_in_a_public_way(monkeypatch):
    @tensordict.tensorclass
    class Pair:
        x: torch.Tensor

    monkeypatch.setattr(tensordict.NonTensorData, "_is_non_tensor", Gone())
    tree._kind.cache_clear()
    assert tree.is_non_tensor(object.__new__(tensordict.NonTensorData))
    assert tree._kind(Pair) & tree.TENSORCLASS
