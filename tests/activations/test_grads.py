"""`grads=True`: the gradient of each output, against autograd's own."""

import collections
import dataclasses

import pytest
import tensordict
import torch
from support.activations import Calls, Model, state_of, tokens
from torch import nn
from torch.utils.checkpoint import checkpoint

import memmapdict as md

BLOCKS, FIRST = "transformer.h.*", "transformer.h.0"
X = torch.linspace(-1, 1, 30).view(2, 5, 3)


def loss_of(states):
    return states[-1].square().sum()


def expected(ids, block=0):
    states = Model()(ids)
    return torch.autograd.grad(loss_of(states), states[block])[0]


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("order", ["f0 b0 f1 b1 f2 b2", "f0 f1 f2 b2 b0 b1", "f0 f1 b0 f2 b12", "f0 f1 f2 b012"])
def test_each_row_has_its_own_gradient_whatever_the_order(tmp_path, order, frozen):
    model, batches, losses = Model().requires_grad_(not frozen), [tokens(n, 4, n) for n in (2, 3, 1)], {}
    before = state_of(model)
    with md.record(model, tmp_path, BLOCKS, inputs=FIRST, grads=True) as recorder:
        for kind, *numbers in order.split():
            if kind == "f":
                recorder.attach({"ids": batches[int(numbers[0])]})
                losses[numbers[0]] = loss_of(model(batches[int(numbers[0])]))
            else:
                sum(losses.pop(number) for number in numbers).backward()
        assert len(recorder) == 6
    store = md.open(tmp_path)
    assert torch.equal(store["ids"], torch.cat(batches)) and state_of(model) == before
    assert list(store["grads"].keys()) == [f"transformer.h.{block}" for block in range(3)]
    for block in range(3):
        wanted = torch.cat([expected(ids, block) for ids in batches])
        assert torch.equal(store["grads", f"transformer.h.{block}"], wanted)


@pytest.mark.parametrize("x", [X, X[0]], ids=["a view", "no view"])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_later_change_in_place_reaches_neither_value_nor_gradient(tmp_path, x, frozen):
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(inplace=True), nn.Linear(4, 2))
    value = model[0](x)
    wanted, weight = torch.autograd.grad(model[2](value.relu()).square().sum(), [value, model[0].weight])
    with md.record(model.requires_grad_(not frozen), tmp_path, "0", grads=True):
        model(x).square().sum().backward()
    store = md.open(tmp_path)
    assert torch.equal(store["0"], value) and torch.equal(store["grads", "0"], wanted)
    assert model[0].weight.grad is None if frozen else torch.equal(model[0].weight.grad, weight)


def test_containers_keep_their_types_and_an_unused_item_has_zeros(tmp_path):
    pair, box = collections.namedtuple("pair", "used unused"), dataclasses.make_dataclass("box", ["x"], frozen=True)

    def use(self, x):
        first, _, rest = self.split(x)
        assert isinstance(rest, collections.OrderedDict)
        return first.used + 2 * rest["box"].x + 3 * rest["top"].values.sum()

    def split(self, x):
        return pair(x + 1, x + 2), None, collections.OrderedDict(box=box(x + 3), top=x.topk(1))

    model = Calls(use, split=Calls(split))
    with md.record(model, tmp_path, "split", grads=True):
        model(X).sum().backward()
    found = {key: leaf.unique().tolist() for key, leaf in md.open(tmp_path)["grads", "split"].read().items(True, True)}
    assert found == {("0", "used"): [1], ("0", "unused"): [0], ("2", "box", "x"): [2], ("2", "top", "values"): [90]}


@tensordict.tensorclass
class Named:
    x: torch.Tensor


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: tensordict.TensorDict(x=x, batch_size=[2]), lambda output: output.get("x")),
        (lambda x: Named(x, batch_size=[2]), lambda output: output.to_dict()["x"]),
        (lambda x: collections.UserDict(x=x, shape=x.shape), lambda output: output.data["x"]),
    ],
)
def test_containers_of_other_libraries(tmp_path, wrap, unwrap):
    model = Calls(lambda self, x: unwrap(self.wrap(x)), wrap=Calls(lambda self, x: wrap(x)))
    with md.record(model, tmp_path, "wrap", grads=True):
        model(X).square().sum().backward()
    assert torch.equal(md.open(tmp_path)["grads", "wrap", "x"], 2 * X)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_checkpoints_with_two_forward_passes_before_one_backward(tmp_path, reentrant, frozen):
    inner = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)).requires_grad_(not frozen)
    model = Calls(lambda self, x: checkpoint(self.inner, x, use_reentrant=reentrant), inner=inner)
    batches = [(X * scale).requires_grad_(reentrant) for scale in (1, 2)]
    with md.record(model, tmp_path, "inner.0", grads=True):
        sum(model(x).square().sum() for x in batches).backward()
    value = inner[0](torch.cat(batches).detach().requires_grad_())
    wanted = torch.autograd.grad(inner[1:](value).square().sum(), value)[0]
    torch.testing.assert_close(md.open(tmp_path)["grads", "inner.0"], wanted)


def test_several_backward_passes_are_summed_and_a_late_one_raises(tmp_path):
    model, x = nn.Identity(), X.clone().requires_grad_()
    with md.record(model, tmp_path, "", grads=True) as recorder:
        output = model(x)
        output.backward(given := torch.ones_like(X), retain_graph=True)
        output.backward(given.mul_(2), retain_graph=True)
        recorder.flush()
        assert torch.equal(md.open(tmp_path)["grads", ""], torch.full_like(X, 3))
        model(x).sum().backward()
        with pytest.raises(RuntimeError, match="already stored"):
            output.backward(given, retain_graph=True)
    output.backward(given)
    assert torch.equal(md.open(tmp_path)["grads", ""][2:], torch.ones_like(X))


@pytest.mark.parametrize("masked", [None, BLOCKS])
def test_a_mask_a_dtype_and_a_codec_apply_to_gradients_too_and_a_run_resumes(tmp_path, masked):
    model, ids = Model(), tokens(3, 5)
    for _ in range(2):
        with md.record(model, tmp_path, FIRST, grads=True, dtype="bfloat16", codec="zstd", masked=masked) as recorder:
            recorder.attach(mask=ids > 15)
            loss_of(model(ids)).backward()
    store = md.open(tmp_path)
    assert store.schema["grads", FIRST].codec
    assert torch.equal(torch.cat(list(store["grads", FIRST])), expected(ids)[ids > 15].bfloat16().repeat(2, 1))


def test_a_transform_gets_the_gradient_under_its_key(tmp_path):
    model, ids, keys = Model(), tokens(3, 5), []
    with md.record(model, tmp_path, FIRST, grads=True, transform=lambda key, x: keys.append(key) or x[:, -1]):
        loss_of(model(ids)).backward()
    assert keys == [FIRST, ("grads", FIRST)]
    assert torch.equal(md.open(tmp_path)["grads", FIRST], expected(ids)[:, -1])


def test_gradients_that_the_dtype_rounds_to_zero_are_warned_of(tmp_path):
    model = nn.Identity()
    with pytest.warns(RuntimeWarning, match="bfloat16"), md.record(model, tmp_path, "", grads=True, dtype="float16"):
        (model(X).sum() * 1e-9).backward()


def never(model, ids):
    return model(ids)


def graph_freed(model, ids):
    model(ids)
    model(ids)
    pytest.fail("passes that can have no backward pass pile up")


def overtaken(model, ids):
    kept = model(ids)
    loss_of(model(ids)).backward()
    model(ids)
    pytest.fail(f"passes pile up behind that of {len(kept)} states")


def partly(model, ids):
    model(ids)[0].sum().backward()


@pytest.mark.parametrize("misuse", [never, graph_freed, overtaken, partly])
def test_a_pass_with_no_backward_raises_and_the_store_has_no_gap(tmp_path, misuse):
    model, ids = Model(), tokens(2, 4)
    with (
        pytest.raises(RuntimeError, match=r"no gradient reached .*'transformer\.h\.2'"),
        md.record(model, tmp_path, BLOCKS, grads=True) as recorder,
    ):
        loss_of(model(ids)).backward()
        misuse(model, tokens(3, 4))
    assert len(recorder) == 2 and torch.equal(md.open(tmp_path)["grads", FIRST], expected(ids))


def test_an_error_keeps_the_passes_that_had_their_backward(tmp_path):
    model, ids = Model(), tokens(2, 4)
    with pytest.raises(ZeroDivisionError) as caught, md.record(model, tmp_path, FIRST, grads=True):
        with torch.no_grad(), pytest.raises(RuntimeError, match="autograd off"):
            model(ids)
        losses = [loss_of(model(ids)) for _ in range(2)]
        losses[0].backward()
        raise ZeroDivisionError
    assert not hasattr(caught.value, "__notes__")
    assert torch.equal(md.open(tmp_path)["grads", FIRST], expected(ids))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"modules": "a", "stop": True}, "Leave stop out"),
        ({"inputs": "a"}, "modules="),
        ({"modules": "*"}, "a module's"),
    ],
)
def test_what_can_have_no_gradients_makes_no_store(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        md.record(Calls(None, a=nn.Identity(), grads=nn.Identity()), tmp_path / "acts", grads=True, **options)
    assert not (tmp_path / "acts").exists()
