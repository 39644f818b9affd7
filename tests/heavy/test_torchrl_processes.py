"""A storage that one script filled with its own classes, read by a process that has them in another module."""

import subprocess
import sys
import typing

import torch
from support.torchrl import ours, rl
from tensordict import TensorClass

ACTOR = """
import sys, typing, torch
from tensordict import tensorclass
from torchrl.data import ReplayBuffer
from memmapdict.integrations.torchrl import MemmapDictStorage, MemmapDictWriter

@tensorclass
class Sensed:
    joints: torch.Tensor

class Acted(typing.NamedTuple):
    sensed: Sensed
    action: tuple

t = torch.arange(3)
buffer = ReplayBuffer(storage=MemmapDictStorage(sys.argv[1], 4), writer=MemmapDictWriter())
buffer.extend(Acted(Sensed(t, batch_size=[3]), (t + 10, t + 20)))
"""


class Sensed(TensorClass):
    joints: torch.Tensor


class Acted(typing.NamedTuple):
    sensed: Sensed
    action: tuple


def test_samples_have_the_classes_of_the_reader(tmp_path):
    subprocess.run([sys.executable, "-c", ACTOR, tmp_path / "a"], check=True, capture_output=True)
    buffer = ours(tmp_path / "a", kind=rl.ReplayBuffer)
    buffer.extend(buffer.sample(2))
    batch = buffer.sample(8)
    assert (type(batch), type(batch.sensed), type(batch.action)) == (Acted, Sensed, tuple)
    assert torch.equal(batch.action[1], batch.sensed.joints + 20) and len(buffer) == 4
