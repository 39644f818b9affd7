"""`load` gives back what `save` was given."""

import collections
import math
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import container as c
from support.checkpoints import exactly
from support.disk import contents, without_syncs
from tensordict import TensorDict

import memmapdict as md
from memmapdict.api import load as load_module
from memmapdict.container.checkpoint import kinds
from memmapdict.schema.structure import STRUCTURE


@pytest.fixture
def path():
    with c.scratch() as folder, without_syncs():
        yield folder / "ckpt"


def again(path, state, **options):
    md.save(path, state, overwrite=True, **options).close()
    return md.load(path)


def leaves(path):
    return list(md.open(path).keys(True, True))


W = torch.arange(6.0).reshape(2, 3)
ARRAYS = [
    W,
    W.T,
    torch.tensor(2.5),
    torch.zeros(0, 3),
    W.bfloat16(),
    torch.arange(3000.0),
    torch.nn.Parameter(W),
    torch.nn.Parameter(W, requires_grad=False),
    W.clone().requires_grad_(),
    np.arange(4, dtype="uint32"),
    np.array(2.5),
    np.float32(0.1),
    np.float64("nan"),
    np.bool_(True),
    np.uint64(2**64 - 1),
    np.str_("a"),
    np.array(["a", "bc"]),
]
SCALARS = [
    None,
    True,
    0,
    -(2**63),
    2**63,
    -(7**900),
    0.1,
    -0.0,
    math.nan,
    -math.inf,
    1j,
    "",
    "é'\"\n🙂\x7f",
    "\ud83d\ude00",
]
SCALARS += [b"", b"\xff\0", bytearray(b"a"), range(2, 9, 3), torch.Size([2, 3]), "x" * 5000]
NESTINGS = [
    [],
    (),
    {},
    [[], []],
    [0.9, 0.99],
    (0.9, 0.99),
    [0, 0.5, True, math.nan, 2j],
    [2**63, 1],
    [(1, 2), [3, 4]],
    [[1], ()],
    ["a", "b"],
    [1, "a", None],
    [W, W + 1],
    (W, W.numpy(), torch.nn.Parameter(W)),
    [W[0], [1.0, 2.0, 3.0]],
    [W, W[:1]],
    [np.float32(1), np.float32(2)],
    np.array([np.zeros(1), np.ones(2)], object),
    [{"betas": (0.9, 0.99), "lr": np.float32(0.1)}, {"n": np.array(3, "int8"), "none": None}],
    [["a"], ("b", "c")],
    [{1: 2}],
    {1: W, "1": W + 1, None: 0, 2.5: [W], (1, "a"): W, b"k": W, np.int64(7): W},
    {"empty": {}, "b": W, ("a", "b"): W, "a": {"c": 1}},
    collections.Counter({30: 1, 80: 2}),
    collections.OrderedDict(b=1, a=W),
]


@pytest.mark.parametrize("value", ARRAYS + SCALARS + NESTINGS, ids=lambda value: type(value).__name__)
def test_a_value_comes_back_as_it_was_wherever_it_is(path, value):
    for state in (value, {"value": value, "w": W}, {"w": W, "step": 3, 0: [{"value": value}, value]}):
        assert exactly(again(path, state)) == exactly(state)


def random_state(rng, depth=3):
    kind = rng.choice([list, tuple, dict, None] if depth else [None])
    if kind is None:
        return rng.choice(ARRAYS + SCALARS)
    items = [random_state(rng, depth - 1) for _ in range(rng.randrange(4))]
    keys = rng.sample(["a", "b", "0", "", 0, 1, None, ("a", 0)], len(items))
    return dict(zip(keys, items, strict=True)) if kind is dict else kind(items)


def test_any_nesting(path):
    for seed in range(40):
        state = random_state(random.Random(seed))
        assert exactly(again(path, state, batch_size=())) == exactly(state), seed


def test_what_was_a_store_before_is_the_same_store(path):
    state = {"step": 3, "betas": [0.9, 0.99], "w": W}
    assert exactly(again(path, state)) == exactly(state)
    store = md.open(path)
    assert store.schema == md.Schema({"step": "int64", "betas": "float64[2]", "w": "float32[2, 3]"}, ())
    assert (path / "schema.yaml").read_text().startswith("format: memmapdict/1\n")


def test_tensors_need_no_note_and_long_lists_a_short_one(path):
    md.save(path, {"a": W, "b": {"c": W}, "text": ["a", "b"]})
    assert STRUCTURE not in (path / "schema.yaml").read_text()
    mixed = [0.5, 1] * kinds.MOST_MIXED
    for extra in ({}, {0: None}):
        state = {"log": {"loss": [0.5] * 5000, "mixed": mixed, "blob": bytes(5000)}, **extra}
        assert again(path, state) == state
        assert (path / "schema.yaml").stat().st_size < 800


def test_open_shows_the_tensors_of_a_checkpoint(path):
    store = md.save(
        path, {"state": {0: {"step": W}}, "groups": [{"lr": 0.1}], "pair": (W, None), "step": 3, "no": None}
    )
    assert leaves(path) == [("state", "0", "step"), ("pair", "0"), "step"]
    assert (store.batch_size, store.attrs) == ((), {})


def test_any_other_store_gives_its_tensors(path):
    store = md.create(path, {"x": "float32[3]", "g": {"t": "int8[null]", "s": "str"}, "none": {}}, codec={"x": "zstd"})
    store.extend({"x": W, "g": {"t": [[1], [2, 3]], "s": ["a", "b"]}})
    rows = [torch.tensor(row, dtype=torch.int8) for row in ([1], [2, 3])]
    assert exactly(md.load(path)) == exactly({"x": W, "g": {"t": rows, "s": ["a", "b"]}, "none": {}})
    assert exactly(again(path, TensorDict(w=W, batch_size=[2]))) == exactly({"w": W})
    assert exactly(md.load(path, backend="numpy")) == exactly({"w": W.numpy()})


def test_sparse_and_nested_tensors_come_back_plain(path):
    rows = [torch.ones(1), torch.ones(2)]
    state = {0: W.to_sparse(), 1: torch.nested.nested_tensor(rows, layout=torch.jagged)}
    assert exactly(again(path, state, tied=True)) == exactly({0: W, 1: rows})


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_a_quantized_tensor_comes_back_as_a_tensor(path):
    state = {"w": torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)}
    assert exactly(again(path, state)) == exactly({"w": torch.ones(2)})


def test_a_lone_column_with_a_mistake_is_no_checkpoint_unasked(path):
    data = {"tokens": [torch.ones(2)] * 9 + [torch.ones(2, 2)]}
    with pytest.raises(md.SchemaError, match=r"1 dims and some have 2.*batch_size=\(\)"):
        md.save(path, data)
    assert exactly(again(path, data, batch_size=())) == exactly(data)


def test_what_has_a_state_is_advised_to_give_that(path):
    with pytest.raises(md.SchemaError, match=r"'model'.*state_dict\(\)"):
        md.save(path, {"model": torch.nn.Linear(1, 1), "step": 1})


def test_a_file_of_another_format_says_what_is_left_out(path):
    torch.save({"w": torch.arange(3000.0), "note": None}, file := path.with_suffix(".pt"))
    with pytest.warns(RuntimeWarning, match="left in md.open's attrs"):
        assert exactly(md.load(file)) == exactly({"w": torch.arange(3000.0)})


def test_tensors_are_copy_on_write_and_outlast_the_store(path):
    state = {"big": torch.ones(5000), "array": np.ones(5000), "small": torch.ones(1), 0: None}
    first, before = again(path, state), contents(path)
    second = md.load(path)
    for key in ("big", "array", "small"):
        first[key] += 1
    assert contents(path) == before
    assert str(path / "big.npy") in Path("/proc/self/maps").read_text()
    md.save(path, {"big": torch.zeros(5000)}, overwrite=True).close()
    shutil.rmtree(path)
    assert exactly(second) == exactly(state)
    assert first["big"].tolist() == first["array"].tolist() == [2] * 5000


def test_what_was_loaded_is_saved_over_itself(path):
    state = again(path, {"w": torch.ones(5000), 0: None})
    state["w"][0] = 2
    assert again(path, state)["w"][:2].tolist() == [2, 1]


def test_a_load_that_a_save_overtakes_starts_again(path, monkeypatch):
    md.save(path, {"w": torch.zeros(5000), "step": 0}).close()
    restore = load_module.restore

    def overtaken(*arguments):
        monkeypatch.undo()
        md.save(path, {"w": torch.ones(5000), "step": 1}, overwrite=True).close()
        return restore(*arguments)

    monkeypatch.setattr(load_module, "restore", overtaken)
    assert exactly(md.load(path)) == exactly({"w": torch.ones(5000), "step": 1})


def cycle():
    found = [W]
    found.append(found)
    return found


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([{"fn": len}], r"key \('bad', '0', 'fn'\): a builtin_function_or_method cannot be stored"),
        ({1: {2}}, r"key \('bad', '1'\): a set cannot"),
        ([None, torch.float32], r"key \('bad', '1'\): a dtype cannot"),
        ({0: np.datetime64("2020")}, r"key \('bad', '0'\): the dtype datetime64"),
        ({0: torch.empty(2, device="meta")}, r"\('bad', '0'\)"),
        ({W: 1}, "key 'bad': a Tensor cannot be a key"),
        (cycle(), "'bad' contains itself"),
    ],
)
def test_what_cannot_be_stored_is_named_and_the_last_checkpoint_stays(path, value, message):
    md.save(path, {0: W}).close()
    with pytest.raises(md.SchemaError, match=message):
        md.save(path, {"w": W, "bad": value}, overwrite=True)
    assert exactly(md.load(path)) == exactly({0: W})


@pytest.mark.parametrize("bad", [["a"] * 11, [2**63] * 12, [W] * 11 + [None]])
def test_a_table_with_a_mistake_is_not_taken_for_a_checkpoint(path, bad):
    table = {"x": np.zeros(12), "bad": bad}
    with pytest.raises(md.SchemaError, match=r"'bad'.*For a checkpoint, pass batch_size=\(\)"):
        md.save(path, table)
    assert exactly(again(path, table, batch_size=())) == exactly(table)
    with pytest.raises(md.SchemaError, match="'bad'"):
        md.save(path, table, 12, overwrite=True)


@pytest.mark.parametrize(
    "note",
    [
        "[",
        '[[[],["os.system","ls"]]]',
        '[[[],["dict","w",["eval","1"]]]]',
        '[[["w"],["dict"]]]',
        '[[[],["dict","w",["at"]]]]',
    ],
)
def test_a_damaged_note_is_named_and_runs_nothing(path, note):
    md.save(path, {"w": W}).close()
    schema = path / "schema.yaml"
    schema.write_text(schema.read_text().replace("fields:", f"{STRUCTURE}: '{note}'\nfields:"))
    for call in (md.load, md.verify):
        with pytest.raises(md.FormatError, match=f"{STRUCTURE}.*md.open still reads"):
            call(path)
    assert leaves(path) == ["w"]


def test_keys_that_change_take_their_notes_along(path):
    store = md.save(path, {"opt": {0: np.ones(2), "lr": None}, "old": {1: W}, "step": 3, "n": 4, "no": None})
    store.rename_key_("opt", ("run", "opt"))
    store.rename_key_("n", "m")
    del store["old"], store["step"]
    store["step"], store["extra"] = 0.5, W
    store.attrs["note"] = "kept"
    store["m"] = 5
    store.close()
    step = torch.tensor(0.5, dtype=torch.float64)
    wanted = {"step": step, "no": None, "run": {"opt": {0: np.ones(2), "lr": None}}, "m": 5, "extra": W}
    assert exactly(md.load(path)) == exactly(wanted)


def test_rows_that_were_written_since_are_loaded(path):
    store = md.save(path, {"x": [1, 2.5], "r": range(2), "t": (np.ones(1), np.ones(2))})
    store.append({"x": 3.5, "r": 7, "t": [2.0]})
    store["x"][0] = 0.5
    wanted = {"x": [0.5, 2.5, 3.5], "r": [0, 1, 7], "t": (np.ones(1), np.ones(2), np.array([2.0]))}
    assert exactly(md.load(path)) == exactly(wanted)


@pytest.mark.parametrize("change", ["added", "removed"])
def test_a_list_that_has_changed_is_refused(path, change):
    store = md.save(path, {"pair": [W, None, W]})
    if change == "added":
        store["pair", "3"] = W
    else:
        del store["pair", "0"]
    with pytest.raises(md.SchemaError, match=f"'pair' was saved as a list, and .* has been {change}"):
        md.load(path)


def test_a_copy_of_the_leaves_says_what_it_lacks(path):
    state = {"model": torch.nn.Linear(1, 1).state_dict(), "opt": {0: W, "lr": None}}
    store, new = md.save(path, state), path.with_name("new")
    for copy in (
        lambda: md.save(new, store, overwrite=True),
        lambda: md.save(new, store["opt"], overwrite=True),
        lambda: md.save(new, md.stack([path, path]), overwrite=True),
        lambda: md.convert(path, new, overwrite=True),
        lambda: md.export(store, new.with_suffix(".safetensors")),
    ):
        with pytest.warns(RuntimeWarning, match=r"only its leaves.*md.save\(path, md.load\(source\)\)"):
            copy()
    assert list(again(new, store["model"])) == ["weight", "bias"]
    assert exactly(again(new, md.load(path))) == exactly(state)
    assert exactly(md.load(shutil.copytree(path, path.with_name("cp")))) == exactly(state)


class Run:
    """All that a training loop has to keep."""

    def __init__(self, folder, optimizer, options):
        layers = [torch.nn.Linear(4, 300), torch.nn.BatchNorm1d(300), torch.nn.Dropout(), torch.nn.Linear(300, 4)]
        self.model = torch.nn.Sequential(*layers)
        groups = [{"params": self.model[:2].parameters()}, {"params": self.model[3].parameters(), "lr": 0.02}]
        self.optimizer = optimizer(groups, lr=0.01, **options)
        self.steps = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, np.array([1, 4]))
        self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(self.optimizer)
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        self.loader = md.Loader(md.open(folder / "data"), 4, shuffle=True)
        self.buffer = md.ReplayBuffer(folder / "buffer")
        self.parts = dict(vars(self))
        self.batches = None

    def step(self):
        self.batches = self.batches or iter(self.loader)
        x = next(self.batches)["x"] + self.buffer.sample(4)["x"] + random.gauss(0, 1) + np.random.randn()
        self.optimizer.zero_grad()
        self.scaler.scale(self.model(x).square().mean()).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.steps.step()

    def state(self):
        generators = [torch.get_rng_state(), np.random.get_state(), random.getstate()]
        state = {name: part.state_dict() for name, part in self.parts.items()}
        return state | {"rng": generators, "pcg": np.random.default_rng(0).bit_generator.state}

    def resume(self, state):
        for name, part in self.parts.items():
            part.load_state_dict(state[name])
        for restore, saved in zip(
            (torch.set_rng_state, np.random.set_state, random.setstate), state["rng"], strict=True
        ):
            restore(saved)


@pytest.mark.parametrize(("optimizer", "options"), [(torch.optim.AdamW, {}), (torch.optim.SGD, {"momentum": 0.9})])
def test_a_resumed_run_takes_the_same_steps(path, optimizer, options):
    data = md.save(path.parent / "data", {"x": torch.randn(40, 4)})
    md.ReplayBuffer(path.parent / "buffer", 40).extend(data.read())
    run = Run(path.parent, optimizer, options)
    assert exactly(again(path, run.optimizer.state_dict())) == exactly(run.optimizer.state_dict())
    for _ in range(2):
        run.step()
        assert exactly(again(path, state := run.state())) == exactly(state)
    run.step()
    wanted, before = exactly(run.state()), contents(path)
    resumed = Run(path.parent, optimizer, options)
    resumed.resume(md.load(path))
    resumed.step()
    assert exactly(resumed.state()) == wanted
    assert contents(path) == before
