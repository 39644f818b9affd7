"""`stop=True`: a pass ends once every chosen module has run."""

import copy

import pytest
import torch
from support.activations import Calls, Model, state_of, tokens
from torch import nn
from torch.utils.checkpoint import checkpoint

import memmapdict as md

FIRST, SECOND, THIRD = (f"transformer.h.{number}" for number in range(3))
X = torch.arange(6.0).view(2, 3)


def watched(model):
    """The names of the modules whose forward starts from now on."""
    started = []
    for name, module in model.named_modules():
        module.register_forward_pre_hook(lambda *_, name=name: started.append(name))
    return started


@pytest.mark.parametrize(
    ("options", "last"),
    [
        ({"modules": [SECOND, FIRST]}, f"{SECOND}.mlp.2"),
        ({"modules": "embed", "inputs": SECOND}, SECOND),
        ({"modules": FIRST, "inputs": FIRST}, f"{FIRST}.mlp.2"),
        ({"modules": [f"{FIRST}.mlp", f"{FIRST}.norm"], "dtype": "bfloat16"}, f"{FIRST}.mlp.2"),
        ({"inputs": ""}, ""),
        ({"modules": ""}, f"{THIRD}.mlp.2"),
    ],
)
def test_the_rows_are_those_of_whole_passes_and_no_later_module_runs(tmp_path, options, last):
    model, ids = Model(), tokens(3, 5)
    started, before = watched(model), state_of(model)
    for stop in (False, True):
        with md.record(model, tmp_path / str(stop), stop=stop, **options) as recorder:
            for _ in range(2):
                recorder.attach({"ids": ids}, mask=ids > 15)
                assert (model(ids) is None) == stop
    assert started[-1] == last and state_of(model) == before
    whole, stopped = (md.open(tmp_path / name).flatten(0, 1).read() for name in ("False", "True"))
    assert len(stopped) == 2 * (ids > 15).sum() and (whole == stopped).all()
    assert len(model(ids)) == 3


def test_the_order_of_each_pass_decides_and_a_module_counts_at_its_first_run(tmp_path):
    model = Calls(None, a=nn.Identity(), b=nn.Identity())
    with md.record(model, tmp_path, ["a", "b"], stop=True):
        for model.function in (
            lambda self, x: self.b(self.a(x) + 1) + 1 / 0,
            lambda self, x: self.a(self.b(x + 1) - 1) + 1 / 0,
            lambda self, x: self.a(self.b(self.a(x) + 1)),
        ):
            model(X)
        for model.function, message in (
            (lambda self, x: self.b(self.a(self.a(x))), "'a' ran twice"),
            (lambda self, x: self.a(x), "'b' did not run"),
        ):
            with pytest.raises(RuntimeError, match=message):
                model(X)
    store = md.open(tmp_path)
    assert torch.equal(store["a"], X.repeat(3, 1)) and torch.equal(store["b"], X.repeat(3, 1) + 1)


def test_an_error_drops_its_pass_and_leaves_the_model_as_it_was(tmp_path):
    model = Model()
    before = state_of(model)
    with pytest.raises(ZeroDivisionError), md.record(model, tmp_path, SECOND, stop=True):
        model(tokens(2, 4), fail_after=1)
        assert len(copy.deepcopy(model)(tokens(1, 4))) == 3
        model(tokens(3, 4), fail_after=0)
    assert len(md.open(tmp_path)) == 2 and state_of(model) == before


@pytest.mark.parametrize("fallback", [lambda self, x: self.a(x + 1), lambda self, x: x])
def test_a_model_that_catches_every_exception_is_recorded_once(tmp_path, fallback):
    def function(self, x):
        try:
            return self.a(x)
        except Exception:
            return fallback(self, x)

    model = Calls(function, a=nn.Identity())
    with md.record(model, tmp_path, "a", stop=True):
        assert model(X) is None
    assert torch.equal(md.open(tmp_path)["a"], X)


def test_what_the_model_had_entered_is_left(tmp_path):
    def function(self, x):
        with torch.autocast("cpu"):
            return checkpoint(self.a, x, use_reentrant=False)

    model, ended = Calls(function, a=nn.Linear(3, 3)), []
    model.register_forward_hook(lambda *_: ended.append(True), always_call=True)
    with md.record(model, tmp_path, "a", stop=True):
        model(X)
        assert ended and not torch.is_autocast_enabled("cpu")
        with torch.autograd.graph.disable_saved_tensors_hooks("the checkpoint's hooks are still on"):
            pass
    assert len(md.open(tmp_path)) == 2


@pytest.mark.parametrize("stops", [(True, False), (False, True)])
def test_a_recording_that_stops_shares_its_model_with_no_other(tmp_path, stops):
    model = Model()
    with md.record(model, tmp_path / "one", FIRST, stop=stops[0]):
        with (
            pytest.raises(RuntimeError, match="being recorded already"),
            md.record(model, tmp_path / "two", THIRD, stop=stops[1]),
        ):
            pass
        model(tokens(2, 4))
    assert len(md.open(tmp_path / "one")) == 2 and not (tmp_path / "two").exists()
