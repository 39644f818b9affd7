"""Each message that gives advice is provoked, and the advice is followed."""

import contextlib

import pytest
import torch
from torch import nn

import memmapdict as md

X, MASK = torch.arange(24.0).reshape(2, 3, 4), torch.tensor([[1, 1, 0], [1, 0, 0]])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Identity()])
        self.turned, self.total, self.square, self.flat = (nn.Identity() for _ in range(4))
        self.twice = nn.Sequential(same := nn.Identity(), same)

    def forward(self, x):
        self.turned(x.transpose(0, 1)), self.total(x.sum()), self.square(x[..., :3]), self.flat(x.flatten(0, 1))
        return self.twice(self.blocks[0](x))


def recorded(path, modules="blocks.0", x=X, call=nn.Module.__call__, attach=None, **options):
    model = Model()
    with md.record(model, path, modules, **options) as recorder:
        len(recorder)
        if attach:
            recorder.attach(**attach)
        call(model, x)
    store = md.open(path)
    return [row.tolist() for row in store[next(key for key in store.keys() if key != "label")]]  # noqa: SIM118


def changed(change):
    return {"transform": lambda key, value: change(value)}


#: What goes wrong, its message, the changes that the message advises, and the rows that then result.
ADVICE = [
    ({"modules": ()}, "choose what to record", {"modules": ["blocks.*"]}, X),
    ({"modules": "block.0"}, "Did you mean 'blocks.0'", {"modules": "blocks.0"}, X),
    ({"modules": "blocks"}, r"Choose those: 'blocks\.\*'", {"modules": "blocks.*"}, X),
    ({"modules": "twice.0"}, "such as its parent", {"modules": "twice"}, X),
    ({"call": Model.forward}, r"Call model\(...\) itself", {"call": nn.Module.__call__}, X),
    ({"dtype": torch.int8}, "use transform=", {"dtype": None, **changed(torch.Tensor.char)}, X),
    ({"x": X * 1024, "dtype": torch.float8_e4m3fn}, "Choose a wider dtype", {"dtype": torch.bfloat16}, X * 1024),
    ({"x": X * 4096, "dtype": torch.float16}, "scale or clamp", changed(lambda x: x / 4096), X),
    ({"modules": "turned"}, r"value.transpose\(0, 1\)", changed(lambda x: x.transpose(0, 1)), X),
    ({"modules": ["blocks.0", "turned"]}, "reshape it", changed(lambda x: x if len(x) == 2 else x.transpose(0, 1)), X),
    ({"modules": ["blocks.0", "total"]}, "leave it out", {"modules": "blocks.0"}, X),
    ({"attach": {"extras": {"label": 1}}}, "a list that repeats it", {"attach": {"extras": {"label": [1, 1]}}}, X),
    ({"masked": "blocks.0"}, r"attach\(mask=...\)", {"attach": {"mask": MASK}}, [X[0, :2], X[1, :1]]),
    ({"modules": "square", "attach": {"mask": MASK}}, "masked=", {"masked": "square"}, [X[0, :2, :3], X[1, :1, :3]]),
]


@pytest.mark.parametrize(("wrong", "message", "advised", "expected"), ADVICE, ids=[case[1] for case in ADVICE])
def test_advice_of_a_recording(tmp_path, wrong, message, advised, expected):
    with pytest.raises((ValueError, RuntimeError, RuntimeWarning), match=message):
        recorded(tmp_path / "acts", **wrong)
    assert recorded(tmp_path / "acts", **wrong | advised) == [row.tolist() for row in expected]


def test_a_resume_is_by_samples_once_the_values_are_reshaped(tmp_path):
    with pytest.raises(RuntimeWarning, match="Reshape the values with transform="):
        for _ in range(2):
            recorded(tmp_path / "tokens", "flat")
    for _ in range(2):
        found = recorded(tmp_path / "samples", "flat", **changed(lambda x: x.view(X.shape)))
    assert found == X.tolist() * 2


def buffer_at(path):
    with md.ReplayBuffer(path, 4) as buffer:
        buffer.extend({"x": X})


OTHER_DATA = {
    "weights": lambda path: md.save(path, nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 4)).state_dict()),
    "weights that look like rows": lambda path: md.save(path, nn.Linear(2, 3).state_dict()),
    "a replay buffer": buffer_at,
    "another recording": lambda path: recorded(path, "square"),
}


@pytest.mark.parametrize("kind", OTHER_DATA)
def test_other_data_is_kept_and_another_path_advised(tmp_path, kind):
    OTHER_DATA[kind](tmp_path / "p")
    before = md.open(tmp_path / "p").read()
    with pytest.raises(md.SchemaError, match="Record to another path, since overwrite=True would delete") as caught:
        recorded(tmp_path / "p")
    assert ("replay buffer" in str(caught.value)) == (kind == "a replay buffer")
    assert recorded(tmp_path / "another") == X.tolist()
    assert (md.open(tmp_path / "p").read() == before).all()


def test_each_recorder_gets_a_store_and_concat_reads_them(tmp_path):
    with contextlib.ExitStack() as stack:
        stack.enter_context(md.record(model := Model(), tmp_path / "rank_0", "blocks.0"))
        model(X)
        with pytest.raises(RuntimeError, match=r"a store of its own, and read them with md\.concat"):
            recorded(tmp_path / "rank_0")
        recorded(tmp_path / "rank_1")
    assert md.concat(tmp_path / "rank_").read()["blocks.0"].tolist() == X.tolist() * 2
