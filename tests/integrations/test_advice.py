"""Each message of the TorchRL storage's that gives advice is provoked, and the advice is followed."""

import importlib.util
import re

import pytest
import torch
from support.torchrl import ours, rl, steps, theirs
from tensordict import TensorDict, lazy_stack

from memmapdict.integrations import torchrl as integration


def filled(buffer, rows=None):
    buffer.extend(steps(0, 3) if rows is None else rows)
    return buffer


def with_text():
    return lazy_stack([TensorDict(t=torch.tensor(t), note=str(t)) for t in range(3)])


def dumped(folder):
    filled(theirs(folder / "scratch", 4)).dumps(folder / "dump")
    return folder / "dump"


def from_their_dump(folder):
    (other := theirs(folder / "again", 4)).loads(folder / "dump")
    return filled(ours(folder / "s", 4), other[:])


def with_default_writer(folder):
    return rl.TensorDictReplayBuffer(storage=filled(ours(folder / "s", 4), steps(0, 1)).storage)


#: What goes wrong in a folder, its message, and what the message advises, which gives a buffer of steps 0 to 2.
ADVICE = [
    (lambda at: ours(at / "s"), "needs `max_size`", lambda at: filled(ours(at / "s", 4))),
    (lambda at: (filled(ours(at / "s", 4)), ours(at / "s", 5)), "Leave it out", lambda at: ours(at / "s")),
    (lambda at: ours(at / "s", 4).storage.get(0), "Add rows first", lambda at: filled(ours(at / "s", 4))),
    (
        lambda at: filled(ours(at / "s", 4), with_text()),
        "Exclude it",
        lambda at: filled(ours(at / "s", 4), with_text().exclude("note")),
    ),
    (
        lambda at: filled(with_default_writer(at), steps(1, 3)),
        r"writer=MemmapDictWriter\(\)",
        lambda at: filled(ours(at / "s"), steps(1, 3)),
    ),
    (lambda at: ours(at / "s", 4).loads(dumped(at)), r"extend\(other\[:\]\)", from_their_dump),
    (
        lambda at: ours(at / "s", 4).load_state_dict(filled(theirs(at / "scratch", 4)).state_dict()),
        r"Copy another's rows with extend\(other\[:\]\)",
        lambda at: filled(ours(at / "s", 4), filled(theirs(at / "again", 4))[:]),
    ),
]


@pytest.mark.parametrize(("wrong", "message", "advised"), ADVICE, ids=[case[1] for case in ADVICE])
def test_advice(tmp_path, wrong, message, advised):
    with pytest.raises((TypeError, ValueError, RuntimeError, FileNotFoundError), match=message):
        wrong(tmp_path)
    assert advised(tmp_path)[:]["t"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("kind", integration._PRIVATE)
def test_a_torchrl_without_a_private_name_is_refused_by_its_version(monkeypatch, kind):
    spec = importlib.util.spec_from_file_location("again", integration.__file__)
    version = importlib.import_module("torchrl").__version__
    for name in integration._PRIVATE[kind].split():
        with monkeypatch.context() as without:
            for base in getattr(rl, kind).__mro__:
                if name in vars(base):
                    without.delattr(base, name)
            with pytest.raises(ImportError, match=re.escape(f"{kind}.{name}, which torchrl {version} lacks")):
                spec.loader.exec_module(importlib.util.module_from_spec(spec))
