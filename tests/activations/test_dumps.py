import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

import memmapdict as md

ABORTS = """
import os, resource, sys
import numpy as np
import memmapdict as md

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
for step in range(12):
    md.save_step("steps", {"step": step, "x": np.full((step, 2), step), "grads": {"w": np.ones(3)}}, keep=3)
md.save("dump", {"x": np.arange(3), "y": np.eye(2)}, sync=False)
print("torch" in sys.modules, flush=True)
os.abort()
"""


def test_plain_numpy_reads_the_dumps_after_an_abort(tmp_path):
    child = subprocess.run([sys.executable, "-c", ABORTS], cwd=tmp_path, capture_output=True, text=True)
    assert (child.returncode, child.stdout) == (-signal.SIGABRT, "False\n")
    assert sorted(os.listdir(tmp_path / "steps")) == ["step_00000009", "step_00000010", "step_00000011"]
    for step in (9, 10, 11):
        assert np.load(tmp_path / f"steps/step_{step:08d}/step.npy") == step
        assert np.array_equal(np.load(tmp_path / f"steps/step_{step:08d}/x.npy"), np.full((step, 2), step))
    assert np.array_equal(np.load(tmp_path / "dump/y.npy"), np.eye(2))


@pytest.mark.parametrize("save", [lambda path, data: md.save(path, data).path, md.save_step])
def test_any_tensors_can_be_dumped(tmp_path, save):
    weight = torch.nn.Parameter(torch.randn(3, 4))
    data = {
        "weight": weight,
        "transposed": (weight * 2).T,
        "loss": weight.sum() * float("nan"),
        "expanded": torch.arange(2).expand(5, 2),
        "empty": torch.ones(0, 7),
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "sparse": torch.eye(2).to_sparse(),
    }
    path = save(tmp_path / "dump", data | {"half": weight.bfloat16()})
    for name, tensor in data.items():
        np.testing.assert_array_equal(np.load(path / f"{name}.npy"), tensor.to_dense().numpy(force=True), strict=True)
    half = (np.load(path / "half.npy").view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    assert np.array_equal(half, weight.detach().bfloat16().float())


def test_only_our_own_steps_are_removed(tmp_path):
    for name in ("step_00000004", "notes", ".step_00000001.dropped"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").touch()
    md.save(tmp_path / "step_1", np.ones(1))
    paths = [md.save_step(tmp_path, np.ones(step), keep=1) for step in range(3)]
    assert sorted(os.listdir(tmp_path)) == ["notes", "step_00000004", "step_00000007", "step_1"]
    assert len(md.open(paths[-1])) == 2


def test_a_refused_step_removes_nothing(tmp_path):
    md.save_step(tmp_path, {"x": 1}, keep=1)
    with pytest.raises(md.SchemaError):
        md.save_step(tmp_path, {"x": object()}, keep=1)
    with pytest.raises(ValueError, match="at least 1"):
        md.save_step(tmp_path, {"x": 1}, keep=0)
    assert os.listdir(tmp_path) == ["step_00000000"]


def test_every_step_can_be_kept(tmp_path):
    paths = [md.save_step(tmp_path, {"step": step}, keep=None) for step in range(12)]
    assert sorted(tmp_path.iterdir()) == paths
