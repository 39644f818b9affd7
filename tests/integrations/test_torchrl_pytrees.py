"""Samples that are no TensorDicts come back as they were added, as from TorchRL's own storage."""

import collections
import dataclasses
import pickle
import sys
import typing

import numpy as np
import pytest
import torch
from support.torchrl import assert_same, ours, rl, theirs
from tensordict import TensorDict, is_tensor_collection, is_tensorclass, lazy_stack, tensorclass
from torch.utils import _pytree as pytree

import memmapdict as md
from memmapdict.integrations.torchrl import MemmapDictStorage


@tensorclass
class Outcome:
    reward: torch.Tensor


@tensorclass
class Transition:
    t: torch.Tensor
    next: Outcome
    task: str
    unused: torch.Tensor | None = None


class Pair(typing.NamedTuple):
    t: torch.Tensor
    twice: torch.Tensor


@dataclasses.dataclass
class Scaled:
    t: torch.Tensor
    unit: typing.Any


pytree.register_pytree_node(
    Scaled,
    lambda node: ([node.t], node.unit),
    lambda children, unit: Scaled(*children, unit),
    flatten_with_keys_fn=lambda node: ([(pytree.GetAttrKey("t"), node.t)], node.unit),
)

FORMS = {
    "tensor": lambda t: t,
    "tuple": lambda t: (t, t[..., None] / 2),
    "long tuple": lambda t: tuple(t + n for n in range(12)),
    "nested": lambda t: {"b": [t, (t + 1,), ()], 30: t + 2, "a": collections.OrderedDict(z=t + 3, y=t + 4)},
    "named tuple": lambda t: Pair(t, t * 2),
    "registered": lambda t: (Scaled(t, ("m", 2)), collections.deque([t + 1], 3)),
    "tensorclass": lambda t: Transition(t, Outcome(t / 2, batch_size=t.shape), "lift", batch_size=t.shape),
    "class in a tensordict": lambda t: TensorDict(t=t, next=Outcome(t / 2, batch_size=t.shape), batch_size=t.shape),
}


def plain(path, max_size=None, **options):
    return ours(path, max_size, kind=rl.ReplayBuffer, **options)


def assert_alike(found, expected):
    """The same classes, keys and values."""
    if is_tensor_collection(expected):
        assert (type(found), found.shape, set(found.keys())) == (type(expected), expected.shape, set(expected.keys()))
        for name in expected.keys():  # noqa: SIM118
            assert_alike(*(getattr(each, name) if is_tensorclass(each) else each[name] for each in (found, expected)))
    elif isinstance(expected, torch.Tensor):
        assert found.dtype == expected.dtype and torch.equal(found, expected)
    elif type(expected).__name__ in ("str", "LinkedList"):
        assert set(np.ravel(found)) == set(np.ravel(expected))
    else:
        (leaves, form), (others, other) = (
            pytree.tree_flatten(each, is_tensor_collection) for each in (found, expected)
        )
        assert form == other
        for pair in zip(leaves, others, strict=True):
            assert_alike(*pair)


@pytest.mark.parametrize(("form", "envs"), [*((name, ()) for name in FORMS), ("tuple", (2,)), ("tensorclass", (2,))])
def test_samples_are_those_of_lazy_memmap_storage(tmp_path, form, envs):
    def rows(*t):
        return FORMS[form](torch.tensor(t).expand(*envs, -1) + 0)

    size, ndim = (10, 2) if envs else (5, 1)
    mine, peer = plain(tmp_path / "a", size, ndim=ndim), theirs(tmp_path / "b", size, ndim, rl.ReplayBuffer)
    if form in ("named tuple", "registered"):  # which TorchRL can keep only in memory
        peer = rl.ReplayBuffer(storage=rl.LazyTensorStorage(size))
    for buffer in (mine, peer):
        buffer.extend(rows(0, 1, 2, 3))
        if not envs:
            buffer.add(FORMS[form](torch.tensor(4)))
            buffer.extend([FORMS[form](torch.tensor(t)) for t in (5, 6)])
            buffer[torch.tensor([3, 0])] = rows(7, 8)
    batches = []
    for buffer in (mine, peer):
        torch.manual_seed(0)
        batches.append(buffer.sample(6))
    assert_alike(*batches)
    assert form != "tensorclass" or batches[0].task == batches[1].task == ["lift"] * 6
    for index in (1, slice(1, 3), slice(None, None, 2), [3, 1]):
        assert_alike(mine.storage[index], peer.storage[index])


@pytest.mark.parametrize("codec", [None, "zstd"])
@pytest.mark.parametrize("form", ["nested", "named tuple", "registered", "tensorclass"])
def test_the_form_outlives_the_handle(tmp_path, form, codec):
    rows, index = FORMS[form](torch.arange(3)), torch.arange(3)
    (buffer := plain(tmp_path / "a", 4, codec=codec)).extend(rows)
    buffer.dumps(tmp_path / "dump")
    (loaded := plain(tmp_path / "b", 4)).loads(tmp_path / "dump")
    (restored := plain(tmp_path / "c", 4)).load_state_dict(pickle.loads(pickle.dumps(buffer.state_dict())))
    for other in (plain(tmp_path / "a"), pickle.loads(pickle.dumps(buffer)), loaded, restored):
        assert_alike(other[index], rows)


def test_a_class_is_never_imported_and_is_found_once_it_is_defined(tmp_path, monkeypatch):
    def define(module, *fields):
        return collections.namedtuple("Rare", fields, module=module)

    (tmp_path / "trap.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    first, twin = define("trap", "x"), define("trap", "x")
    (buffer := plain(tmp_path / "a", 4)).extend(first(torch.arange(3)))
    assert type(buffer[:]) is first and type(plain(tmp_path / "a")[:]) is twin

    schema = tmp_path / "a" / "schema.yaml"
    text = schema.read_text()
    for name in ("Popen", "Rarer"):  # a class of another kind, and none
        schema.write_text(text.replace("Rare", name))
        storage, other_fields = MemmapDictStorage(tmp_path / "a"), collections.namedtuple(name, "y")
        with pytest.raises(TypeError, match=rf"'{name}' of the module 'trap', with the fields \['x'\].*define it"):
            storage[:]
    assert len(storage) == 3 and md.open(tmp_path / "a").read()["x"].tolist() == [0, 1, 2]
    moved = collections.namedtuple("Rarer", "x", module="elsewhere")
    assert type(storage[:]) is moved is not other_fields and "trap" not in sys.modules


def test_a_tensorclass_writes_through_or_raises(tmp_path):
    (buffer := plain(tmp_path / "a", 4)).extend(FORMS["tensorclass"](torch.arange(3)))
    buffer[:].next.reward[1] = 9
    with pytest.raises(RuntimeError, match="locked"):
        buffer[:].t = torch.zeros(3)
    assert buffer[1].next.reward == 9 and buffer[1].unused is None


def test_what_is_stored_once_may_not_change(tmp_path):
    def noted(*notes):
        return lazy_stack([TensorDict(t=torch.tensor(1), note=note) for note in notes])

    t = torch.arange(2)
    (notes := plain(tmp_path / "a", 4)).extend(noted("a", "a"))
    (scaled := plain(tmp_path / "b", 4)).extend(Scaled(t, "m"))
    for write, error, message in [
        (lambda: notes.extend(noted("a", "b")), TypeError, "'note' is no tensor.*differs"),
        (lambda: notes.extend(noted("b")), TypeError, "It is 'b', and the storage's rows have 'a'"),
        (lambda: notes.__setitem__(slice(1), noted("b")), TypeError, "It is 'b'"),
        (lambda: notes.extend(TensorDict(t=t, batch_size=[2])), md.SchemaError, "lack 'note'"),
        (lambda: scaled.extend(Scaled(t, "km")), md.SchemaError, "has 'km', and the storage's rows have 'm'"),
        (lambda: plain(tmp_path / "c", 4).extend(Scaled(t, len)), TypeError, "nor plain Python data"),
        (lambda: plain(tmp_path / "c", 4).extend({1: t, "1": t}), md.SchemaError, "given twice"),
    ]:
        with pytest.raises(error, match=message):
            write()
    assert (len(notes), len(scaled), notes[:]["note"]) == (2, 2, "a") and not (tmp_path / "c").exists()


def test_a_refusal_names_the_leaves_and_says_what_to_do(tmp_path):
    t, new, used = torch.arange(2), plain(tmp_path / "a", 4), plain(tmp_path / "b", 4)
    used.extend((t, t))
    for buffer in (new, used):
        for value in (1, 0.1, True, np.ones(2), np.float32(1)):
            for write, rows in [(buffer.add, (t[0], value)), (buffer.extend, [(t[0], t[0]), (t[0], value)])]:
                with pytest.raises(TypeError, match=rf"'1' is of type {type(value).__name__}\. .*torch.as_tensor"):
                    write(rows)
        with pytest.raises(md.SchemaError, match=r"'0' has the shape \[3\] and '1' has the shape \[2\]"):
            buffer.extend((torch.arange(3), t))
    with pytest.raises(md.SchemaError, match=r"'1' has the shape \[\]"):
        new.extend((t, t[0]))
    assert (len(new), len(used)) == (0, 2)


def test_a_tensorclass_reopens_with_an_added_optional_field(tmp_path):
    def define(**more):
        hints = dict.fromkeys(["x", *more], torch.Tensor)
        return tensorclass(type("Grown", (), {"__annotations__": hints, **more}))

    plain(tmp_path / "a", 4).extend(define()(torch.arange(3), batch_size=[3]))
    newer = define(y=None)
    (buffer := plain(tmp_path / "a")).add(newer(torch.tensor(3)))
    assert (type(buffer[:]), buffer[:].x.tolist(), buffer[:].y) == (newer, [0, 1, 2, 3], None)
    with pytest.raises(KeyError, match="no key 'y'"):
        buffer.add(newer(torch.tensor(4), torch.tensor(5)))


def test_a_tuple_of_names_is_still_a_nested_key(tmp_path):
    (buffer := plain(tmp_path / "a", 4)).extend({("next", "t"): torch.arange(2), "empty": {}})
    assert_alike(buffer[:], {"next": {"t": torch.arange(2)}, "empty": {}})


def test_other_mappings_come_back_as_dicts(tmp_path):
    (buffer := plain(tmp_path / "a", 4)).extend(collections.defaultdict(list, {1: torch.arange(2)}))
    assert_alike(buffer[:], {1: torch.arange(2)})


def test_init_makes_the_directory_with_no_rows(tmp_path):
    storage, row = MemmapDictStorage(tmp_path / "a", 4), TensorDict(t=torch.ones(3), batch_size=[3])
    storage._init(row)
    assert (storage.initialized, len(storage), storage._storage.shape) == (True, 0, (4, 3))
    storage.set(0, row)
    assert_same(storage[0], row)
