import collections
import contextlib
import copy
import dataclasses
import errno
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from support.activations import WIDTH, Calls, Model, tokens
from torch import nn

import memmapdict as md
from memmapdict.system import lock

BLOCKS = ["transformer.h.*"]
FIRST = "transformer.h.0"


def hooks(model):
    return sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "acts"


def test_blocks_are_dense_leaves_equal_to_the_hidden_states(path):
    model = Model(depth=12)
    with md.record(model, path, modules=BLOCKS) as recorder:
        passes = [torch.stack(model(tokens(rows, 5, rows))) for rows in (3, 4, 1)]
        assert len(recorder) == 8
    expected, store = torch.cat(passes, dim=1), md.open(path)
    assert list(store.keys()) == [f"transformer.h.{number}" for number in range(12)]
    assert torch.equal(store["transformer.h.10"], expected[10])
    assert np.array_equal(np.load(path / f"{FIRST}.npy"), expected[0].detach())
    assert torch.equal(store.stack_keys("transformer.h.").read()["data"], expected)
    assert torch.equal(store.stack_keys("transformer.h.", dim=1)[[7, 2]]["data"], expected.transpose(0, 1)[[7, 2]])
    assert hooks(model) == 0


@pytest.mark.parametrize("lengths", [(5, 5, 7, 2), (5, 3), (4, 0, 4)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_another_length_makes_that_dim_vary_and_loses_no_row(path, lengths, dtype):
    model, expected = Model(), []
    with md.record(model, path, BLOCKS, dtype=dtype) as recorder:
        for length in lengths:
            recorder.attach({"label": [length] * 2, "text": ["a", "é"]})
            expected += model(tokens(2, length, length))[0].to(dtype)
    store = md.open(path)
    assert store.schema[FIRST].shape == (None, WIDTH)
    assert all(torch.equal(found, row) for found, row in zip(store[FIRST], expected, strict=True))
    assert store["label"].tolist() == [len(row) for row in expected]
    assert store["text"].tolist() == ["a", "é"] * len(lengths)
    assert torch.equal(store.select(FIRST).flatten(0, 1).read()[FIRST], torch.cat(expected))


def test_dims_may_start_to_vary_one_after_another_across_runs(path):
    model, images = nn.Identity(), [torch.randn(2, 3, *size) for size in ((4, 4), (5, 4), (5, 6), (4, 4))]
    for image in images:
        with md.record(model, path, ""):
            model(image)
        with md.open(path, "r+") as store:
            store.attrs["runs"] = store.attrs.get("runs", 0) + 1
    store = md.open(path)
    assert (store.schema[""].shape, store.attrs) == ((3, None, None), {"runs": 4})
    assert all(torch.equal(store[""][row], images[row // 2][row % 2]) for row in range(8))


@pytest.mark.parametrize("lengths", [(6, 6), (6, 4)])
def test_loader_shuffles_tokens_with_their_ids_and_all_layers(path, lengths):
    model, states, start = Model(), [], 0
    with md.record(model, path, BLOCKS) as recorder:
        for length in lengths:
            recorder.attach({"id": torch.arange(start, start := start + 3 * length).view(3, length)})
            states.append(torch.stack(model(tokens(3, length)), dim=2).flatten(0, 1))
    expected, flat, seen = torch.cat(states), md.open(path).flatten(0, 1), []
    for batch in md.Loader(flat, 7, shuffle=True, seed=0):
        assert torch.equal(batch["transformer.h.2"], expected[batch["id"], 2])
        seen += batch["id"].tolist()
    assert seen != sorted(seen) == list(range(start))
    layers = flat.stack_keys("transformer.h.", dim=1)
    assert torch.equal(torch.cat([batch["data"] for batch in md.Loader(layers, 7)]), expected)


def test_a_mask_keeps_the_real_tokens_of_activations_and_extras(path):
    model, ids = Model(), tokens(3, 4)
    mask = torch.tensor([[1, 1, 0, 0], [0, 0, 0, 0], [0, 1, 1, 1]])
    with md.record(model, path, BLOCKS, dtype="bfloat16") as recorder:
        recorder.attach({"ids": ids.numpy(), "scores": torch.ones(3, 2)}, mask=mask)
        states = model(ids)
        recorder.attach({"ids": ids[:, :2].tolist(), "scores": torch.ones(3, 2)}, mask=mask[:, :2].bool())
        model(ids[:, :2])
    store = md.open(path)
    assert [len(row) for row in store[FIRST]] == [2, 0, 3, 2, 0, 1]
    assert torch.equal(store["scores"], torch.ones(6, 2))  # its shape matched the second mask by chance
    flat = store.exclude("scores")[:3].flatten(0, 1).read()
    assert torch.equal(flat[FIRST], states[0][mask.bool()].bfloat16())
    assert torch.equal(flat["ids"], ids[mask.bool()])


@pytest.mark.parametrize(
    ("mask", "message"),
    [(torch.ones(2), "has shape"), (torch.full((2, 4), -1e9), "other values"), (torch.ones(2, 5), "no leaf")],
)
def test_a_wrong_mask_is_refused(path, mask, message):
    model = Model()
    with md.record(model, path, BLOCKS) as recorder, pytest.raises(md.SchemaError, match=message):
        recorder.attach(mask=mask)
        model(tokens(2, 4))
    assert len(md.open(path)) == 0


def test_containers_become_groups_and_inputs_go_by_argument_name(path):
    pair = collections.namedtuple("pair", "low high")
    box = dataclasses.make_dataclass("box", ["inside"])
    model = Calls(
        lambda self, x: self.split(self.mix(x, input2=x + 1)),
        mix=nn.Bilinear(2, 2, 2),
        split=Calls(lambda self, x: (x, None, {"pair": pair(x - 1, x + 1), "box": box(x.long()), "flag": True})),
    )
    x = torch.randn(3, 2)
    with md.record(model, path, "split", inputs=["mix", "split"]):
        mixed = model(x)[0]
    store = md.open(path)
    expected = {
        ("inputs", "mix", "input1"): x,
        ("inputs", "mix", "input2"): x + 1,
        ("inputs", "split"): mixed,
        ("split", "0"): mixed,
        ("split", "2", "pair", "low"): mixed - 1,
        ("split", "2", "pair", "high"): mixed + 1,
        ("split", "2", "box", "inside"): mixed.long(),
    }
    assert set(store.keys(True, True)) == set(expected)
    assert all(torch.equal(store[key], value) for key, value in expected.items())


def test_a_transform_reduces_before_storing(path):
    model, keys = Model(), []
    with md.record(model, path, FIRST, inputs=FIRST, transform=lambda key, x: keys.append(key) or x[:, -1]):
        states = [model(tokens(2, length))[0][:, -1] for length in (3, 5)]
    assert keys == [("inputs", FIRST), FIRST] * 2
    assert torch.equal(md.open(path)[FIRST], torch.cat(states))


def test_jagged_outputs_and_ragged_extras(path):
    model, rows = nn.Identity(), [torch.randn(2, 3), torch.randn(4, 3)]
    with md.record(model, path, "") as recorder:
        recorder.attach({"words": [[1], [2, 3]]})
        model(torch.nested.nested_tensor(rows, layout=torch.jagged))
    store = md.open(path)
    assert torch.equal(store[""][1], rows[1])
    assert [row.tolist() for row in store["words"]] == [[1], [2, 3]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_casts_round_as_torch_does_and_refuse_what_would_overflow(path, dtype):
    model, x = nn.Identity(), torch.randn(4, 3)
    with md.record(model, path, "", dtype=dtype) as recorder:
        recorder.attach({"exact": x})
        model(x)
        recorder.attach({"exact": x[:1]})
        with pytest.raises(md.SchemaError, match="ends at"):
            model(torch.tensor([[float("nan"), 1, -3.4e38]]))
        recorder.attach({"exact": x[:1]})
        model(torch.tensor([[float("nan"), 1, 2]]))
    store = md.open(path)
    assert (len(store), store[""].dtype) == (5, dtype)
    assert torch.equal(store[""][:4].float(), x.to(dtype).float())
    assert torch.equal(store["exact"][:4], x)


def test_later_in_place_changes_do_not_reach_rows_that_wait(path):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True))
    x, label = torch.randn(5, 4), np.arange(5)
    with torch.inference_mode(), md.record(model, path, "0") as recorder:
        recorder.attach({"label": label})
        label[:] = 0
        model(x).zero_()
    store = md.open(path)
    assert torch.equal(store["0"], model[0](x))
    assert store["label"].tolist() == [0, 1, 2, 3, 4]


def test_a_pass_that_raises_leaves_nothing_and_the_next_one_is_recorded(path):
    model = Model()
    with pytest.raises(ZeroDivisionError), md.record(model, path, BLOCKS) as recorder:
        recorder.attach({"label": [0, 0]})
        with pytest.raises(ZeroDivisionError):
            model(tokens(2, 9), fail_after=1)
        recorder.attach({"label": [1, 1, 1]})
        states = model(tokens(3, 4))
        model(tokens(2, 4), fail_after=0)
    store = md.open(path)
    assert store["label"].tolist() == [1, 1, 1]
    assert torch.equal(store[FIRST], states[0])
    assert hooks(model) == 0


def test_training_with_checkpoints_records_each_pass_once(path):
    inner = nn.Linear(3, 3)
    model = Calls(lambda self, x: torch.utils.checkpoint.checkpoint(self.inner, x, use_reentrant=True), inner=inner)
    x = torch.randn(2, 3, requires_grad=True)
    with md.record(model, path, "inner"):
        model(x).sum().backward()
        copy.deepcopy(model)(x)
    assert torch.equal(md.open(path)["inner"], inner(x))
    assert torch.equal(inner.bias.grad, torch.full((3,), 2.0))


def test_threads_keep_their_own_passes_and_extras(path):
    barrier = threading.Barrier(2)
    model = Calls(lambda self, x: (self.one(x), barrier.wait(), self.two(x)), one=nn.Identity(), two=nn.Identity())

    def run(value):
        recorder.attach({"label": [value]})
        model(torch.tensor([value]))

    with md.record(model, path, "*") as recorder:
        other = threading.Thread(target=run, args=(1,))
        other.start()
        run(2)
        other.join()
    store = md.open(path)
    assert store["one"].tolist() == store["two"].tolist() == store["label"].tolist() in ([1, 2], [2, 1])


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda self, x: self.a(self.a(self.b(x))), RuntimeError, "'a' ran twice"),
        (lambda self, x: self.a(x), RuntimeError, "'b' did not run"),
        (lambda self, x: (self.a(x), self.b(x[:1])), md.SchemaError, "'b' has 1 rows.*'a' has 2"),
        (lambda self, x: (self.a(x), self.b(x.sum())), md.SchemaError, "'b' is a scalar"),
        (lambda self, x: (self.a(x), self.b(None)), md.SchemaError, "'b' is a NoneType with no tensor"),
        (lambda self, x: (self.a(x), self.b(x.double())), md.SchemaError, r"is float32\[3\].* float64\[3\]"),
        (lambda self, x: (self.a(x), self.b(x[:, 0])), md.SchemaError, r"is float32\[3\].* float32$"),
        (lambda self, x: (self.a(x), self.b((x,))), md.SchemaError, r"lacks 'b' and adds \('b', '0'\)"),
    ],
)
def test_a_pass_that_does_not_fit_is_named_and_leaves_the_store_alone(path, function, error, message):
    model = Calls(lambda self, x: self.a(self.b(x)), a=nn.Identity(), b=nn.Identity())
    with md.record(model, path, "*") as recorder:
        model(torch.ones(2, 3))
        model.function = function
        with pytest.raises(error, match=message):
            model(torch.ones(2, 3))
        assert len(recorder) == 2
    assert len(md.open(path)) == 2


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"modules": ["embed", "transformer.hh.0"]}, ValueError, "Did you mean 'transformer.h.0'"),
        ({"modules": "h.*"}, ValueError, r"Did you mean 'transformer\.h\.\*'"),
        ({"modules": "zzz"}, ValueError, "children are 'embed', 'transformer'"),
        ({"modules": "transformer.h"}, ValueError, "never runs"),
        ({"modules": [nn.ReLU()]}, TypeError, "by its name"),
        ({}, ValueError, "choose what to record"),
        ({"modules": "embed", "dtype": torch.int8}, ValueError, "floating-point"),
        ({"modules": "embed", "dtype": "str"}, ValueError, "floating-point"),
        ({"modules": "embed", "transform": 3}, TypeError, "function"),
        ({"modules": "embed", "buffer_bytes": -1}, ValueError, "negative"),
    ],
)
def test_bad_arguments_make_no_store(path, options, error, message):
    with pytest.raises(error, match=message), md.record(Model(), path, **options):
        pass
    assert not path.exists()


def test_a_compiled_part_is_refused(path):
    model = nn.Sequential(torch.compile(nn.Identity(), backend="eager"))
    with pytest.raises(ValueError, match="'0' is compiled"), md.record(model, path, "*"):
        pass


def test_misuse_is_not_silent(path):
    model = Model()
    with pytest.raises(RuntimeError, match="no pass after it"), md.record(model, path, BLOCKS) as recorder:
        with pytest.raises(RuntimeError, match="outside a call of the model"):
            model.forward(tokens(1, 2))
        with pytest.raises(md.SchemaError, match="'label' must have a value for each row"):
            recorder.attach({"label": 3})
        recorder.attach({"label": [1]})
        with pytest.raises(RuntimeError, match="twice"):
            recorder.attach({"label": [1]})
    with pytest.raises(ValueError, match="has ended"):
        recorder.attach()


def test_only_a_growing_store_is_continued_and_overwrite_starts_afresh(path):
    model = nn.Identity()
    md.save(path, {"x": torch.ones(2), "y": torch.ones(3)})
    with pytest.raises(md.SchemaError, match="overwrite=True"), md.record(model, path, ""):
        pass
    with md.record(model, path, "", overwrite=True) as recorder:
        assert recorder and len(recorder) == 0
        model(torch.ones(4))
        recorder.flush()
        assert len(md.open(path)) == 4
    with pytest.raises(FileExistsError), md.record(model, path.parent, "", overwrite=True):
        pass


def test_a_second_writer_is_noticed(path):
    model = nn.Identity()
    with pytest.raises(RuntimeError, match="something else is writing"), md.record(model, path, "") as recorder:
        model(torch.ones(1, 2))
        recorder.flush()
        md.open(path, "r+").append({"": [5, 5]})
        model(torch.ones(1, 3))
    assert md.open(path)[""].tolist() == [[1, 1], [5, 5]]


def test_the_writers_error_reaches_the_caller_and_leaves_no_gap(path):
    model, limit = nn.Identity(), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError) as caught, md.record(model, path, "") as recorder:
        model(torch.ones(1, 1000))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 22, limit[1]))
        try:
            model(torch.ones(2000, 1000))
            with pytest.raises(OSError):
                recorder.flush()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limit)
        with pytest.raises(OSError):
            model(torch.ones(1, 1000))
    assert caught.value.errno == errno.EFBIG
    assert len(md.open(path)) == len(recorder) == 1


def test_passes_go_on_while_the_disk_is_busy_until_the_buffer_is_full(path):
    model, done = nn.Identity(), []
    two_done = threading.Event()

    def run():
        for number in range(4):
            done.append(model(torch.full((1, 100), float(number))))
            if number == 1:
                two_done.set()

    def while_locked():
        passes.start()
        assert two_done.wait(30)
        passes.join(0.2)
        return len(done)

    passes = threading.Thread(target=run)
    with md.record(model, path, "", buffer_bytes=800) as recorder:
        model(torch.full((1, 100), -1.0))
        recorder.flush()
        assert lock.run(str(path / "lock"), while_locked) == 2
        passes.join()
    assert md.open(path)[""][:, 0].tolist() == [-1, 0, 1, 2, 3]


KILLED = """
import os, signal, sys
import memmapdict as md
from support.activations import Model, tokens

model = Model()
with md.record(model, sys.argv[1], "transformer.h.*") as recorder:
    for step in range(30):
        model(tokens(4, 5 + step // 10, step))
        if step == 5:
            recorder.flush()
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_run_resumes_at_a_batch_boundary(path):
    child = subprocess.run([sys.executable, "-c", KILLED, path], cwd=Path(__file__).parents[1])
    assert child.returncode == -signal.SIGKILL
    model, batches = Model(), [tokens(4, 5 + step // 10, step) for step in range(32)]
    with md.record(model, path, BLOCKS) as recorder:
        assert len(recorder) % 4 == 0 and 24 <= len(recorder) <= 120
        for batch in batches[len(recorder) // 4 :]:
            model(batch)
    expected = torch.cat([model(batch)[2].flatten(0, 1) for batch in batches])
    assert torch.equal(md.open(path).flatten(0, 1).read()["transformer.h.2"], expected)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("first", [0, 1])
def test_a_mask_applies_to_the_nested_tensors_inside_a_transformer_encoder(path, first):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 4, 4), torch.arange(4) >= torch.tensor([[2], [3]])
    mask = ~padding & (torch.arange(4) >= first)
    with torch.no_grad(), md.record(model, path, "layers.0") as recorder:
        recorder.attach({"x": x}, mask=mask)
        y = model(x, src_key_padding_mask=padding)
        recorder.attach({"x": x}, mask=padding)
        with pytest.raises(md.SchemaError, match="opposite of a key_padding_mask"):
            model(x, src_key_padding_mask=padding)
    by_token = md.open(path).flatten(0, 1).read()
    assert torch.equal(by_token["layers.0"], y[mask])
    assert torch.equal(by_token["x"], x[mask])


def test_the_results_of_topk_keep_their_names(path):
    model, x = nn.Identity(), torch.randn(3, 5)
    with md.record(model, path, "", transform=lambda key, value: value.topk(2)) as recorder:
        with pytest.raises(md.SchemaError, match="a list that repeats it"):
            recorder.attach({"source": "wiki"})
        model(x)
    assert torch.equal(md.open(path)[:3]["", "indices"], x.topk(2).indices)


def test_a_pattern_that_matches_a_list_of_modules_names_its_other_matches(path):
    model = nn.Sequential(nn.ModuleList(), nn.Identity())
    with pytest.raises(ValueError, match="name the rest that you want: '1'"), md.record(model, path, "*"):
        pass


def test_a_recording_that_is_never_entered_says_so(path):
    model = Model()
    with pytest.warns(RuntimeWarning, match="nothing was recorded"):
        md.record(model, path, BLOCKS)
    assert not path.exists() and not hooks(model)
    once = md.record(model, path, BLOCKS)
    with once:
        pass
    with pytest.raises(RuntimeError, match="runs once"), once:
        pass


def pooled_and_tokens():
    """`pool` gives [batch, 4] and `wide` [batch, position, 4]."""
    return Calls(lambda self, x: (self.pool(x.mean(1)), self.wide(x)), pool=nn.Identity(), wide=nn.Identity())


KEPT = torch.tensor([[1, 1, 0, 0], [1, 1, 1, 0]])


@pytest.mark.parametrize("module", ["pool", "wide"])
def test_a_mask_is_not_put_on_a_dim_that_may_have_its_size_by_chance(path, module):
    model = pooled_and_tokens()
    with md.record(model, path, [module]) as recorder:
        recorder.attach(mask=KEPT)
        with pytest.raises(md.SchemaError, match="does not tell"):
            model(torch.ones(2, 4, 4))
    assert not len(md.open(path))


def test_masked_names_the_leaves(path):
    model, x = pooled_and_tokens(), torch.rand(2, 4, 4)
    with md.record(model, path, ["pool", "wide"], masked=["w*", "ids"]) as recorder:
        with pytest.raises(md.SchemaError, match="this pass has no mask"):
            model(x)
        recorder.attach(mask=KEPT)
        with pytest.raises(md.SchemaError, match="'ids', which names no leaf"):
            model(x)
        recorder.attach({"ids": KEPT * 7, "scores": KEPT}, mask=KEPT)
        model(x)
    store = md.open(path)
    assert torch.equal(store["pool"], x.mean(1)) and torch.equal(store["scores"], KEPT)
    assert torch.equal(store["wide"][1], x[1, :3]) and store["ids"][0].tolist() == [7, 7]
    assert store.attrs == {"masked_keys": [["ids"], ["wide"]]}


def test_a_mask_that_fits_only_the_extras_is_refused(path):
    model = pooled_and_tokens()
    with md.record(model, path, ["wide"]) as recorder:
        recorder.attach({"ids": KEPT}, mask=KEPT)
        with pytest.raises(md.SchemaError, match="fits only extras: 'wide' has shape"):
            model(torch.ones(2, 3, 5))


def test_later_passes_and_runs_must_be_masked_as_the_first_was(path):
    model = pooled_and_tokens()
    with md.record(model, path, ["wide"]) as recorder:
        recorder.attach(mask=KEPT)
        model(torch.ones(2, 4, 5))
    with md.record(model, path, ["wide"]) as recorder:
        with pytest.raises(md.SchemaError, match="'wide' was masked in earlier passes"):
            model(torch.ones(2, 4, 5))
        recorder.attach(mask=KEPT)
        with pytest.raises(md.SchemaError, match=r"has shape \[2, 3, 5\], and its mask has \[2, 4\]"):
            model(torch.ones(2, 3, 5))
        recorder.attach(mask=torch.ones(2, 5))
        model(torch.ones(2, 5, 5))  # no guess is needed by now
    assert [len(row) for row in md.open(path)["wide"]] == [2, 3, 5, 5]


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_second_recorder_is_refused_before_it_writes(path, overwrite):
    model, other = pooled_and_tokens(), pooled_and_tokens()
    with md.record(model, path, ["wide"], buffer_bytes=0):
        for length in (2, 3):  # the second makes the first recorder replace its store
            model(torch.ones(1, length, 4))
            with (
                pytest.raises(RuntimeError, match="is being recorded into"),
                md.record(other, path, ["wide"], overwrite=overwrite),
            ):
                pass
    assert len(md.open(path)) == 2 and not list(path.glob("@*"))


def test_a_resume_clears_what_a_killed_rewrite_left(path):
    model = pooled_and_tokens()
    with md.record(model, path, ["wide"]):
        model(torch.ones(1, 2, 4))
    (path.parent / ".acts.partial/store").mkdir(parents=True)
    (path / "@record").touch()
    with md.record(model, path, ["wide"]) as recorder:
        assert len(recorder) == 1
    assert [each.name for each in path.parent.iterdir()] == ["acts"]


def test_a_resume_by_rows_warns_where_rows_are_not_samples(path):
    model = Calls(lambda self, x: self.router(x.flatten(0, 1)), router=nn.Identity())
    with md.record(model, path, ["router"]) as recorder:
        assert len(recorder) == 0
        model(torch.ones(2, 3, 4))
    with md.record(model, path, ["router"]) as recorder, pytest.warns(RuntimeWarning, match="made 6 rows"):
        assert len(recorder) == 6
        model(torch.ones(2, 3, 4))


@pytest.mark.parametrize(("dtype", "fits"), [(torch.float8_e4m3fn, False), (torch.float8_e5m2, True)])
def test_an_infinity_is_kept_or_refused(path, dtype, fits):
    model, x = pooled_and_tokens(), torch.full((1, 2, 4), -torch.inf)
    outcome = contextlib.nullcontext() if fits else pytest.raises(md.SchemaError, match="size inf")
    with md.record(model, path, ["wide"], dtype=dtype), outcome:
        model(x)
    assert md.open(path)["wide"].float().isinf().all() if fits else not len(md.open(path))


def sequence_first():
    return Calls(lambda self, x: self.block(x.transpose(0, 1)), block=nn.Identity())


@pytest.mark.parametrize(
    ("model", "name", "shapes", "message"),
    [
        (sequence_first, "block", [(8, 5, 4), (8, 5, 4), (3, 5, 4)], r"'block' has shape \[5, 8, 4\].* batch of 8"),
        (sequence_first, "block", [(5, 5, 4), (3, 5, 4)], "'block'.* batch of 3"),
        (sequence_first, "block", [(2, 6, 4)], "'block'.* batch of 2"),
        (lambda: Calls(lambda self, x: self.shared(x[:1]), shared=nn.Identity()), "shared", [(3, 4)], "'shared'"),
        (lambda: nn.Sequential(nn.TransformerEncoderLayer(4, 2, 8)), "0", [(5, 3, 4)], "'0'.*batch_first=False"),
    ],
)
def test_a_module_whose_first_dim_is_not_the_batch_is_named_once(path, model, name, shapes, message):
    model = model()
    with pytest.warns(RuntimeWarning, match=message) as caught, md.record(model, path, name, transform=lambda _, x: x):
        for shape in shapes:
            model(torch.ones(shape))
    assert len(caught) == 1


def test_rows_that_a_transform_makes_on_purpose_are_not_warned_of(path):
    model = Calls(lambda self, x: self.block(x["x"]), block=nn.Identity())
    with md.record(model, path, "block", transform=lambda _, x: x[x > 0]):
        model({"x": torch.eye(3)[:, :2], "too many to walk": list(range(70_000))})
        model({"x": torch.eye(3)[:, :2]})
    assert len(md.open(path)) == 4
