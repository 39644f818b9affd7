"""The arm64 wheel under emulation, with NumPy's backend. Run it by .ci/platforms/arm64.

qemu shows the instructions that the compiler chose. It shows neither weak memory ordering nor pages above 4 KiB.
"""

import os
import subprocess
from pathlib import Path

import pytest
from support import exchange

ROOT = Path(__file__).parents[2]
#: Parts of the names of the tests that import torch, which is not installed there.
NEED_TORCH = "new_leaves_have", "a_tensor_is_filled", "torchrl", "masked_recording", "sealed_checkpoint"
PARTS = {
    "copies": ["kernels/test_kernels"],
    "appends": ["kernels/test_appender", "kernels/test_steps"],
    "searches": [f"kernels/test_{name}" for name in ("layout", "presence", "scans", "walk", "windows")],
    "disk": ["disk/test_format", "disk/test_damage"],
    "replay": ["replay/test_models"],
}


def emulated(*arguments):
    done = subprocess.run([os.environ["ARM64_PYTHON"], *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def assert_pass(files, only="test"):
    chosen = " and not ".join([f"({only})", *NEED_TORCH])
    quick_start = "--assert=plain", "-p", "no:cacheprovider", "-p", "no:hypothesispytest"
    print(emulated("-m", "pytest", "-q", *quick_start, "-k", chosen, *(f"tests/{file}.py" for file in files)))


def test_stores_go_from_arm64_to_this_machine_and_back(tmp_path):
    here, there = tmp_path / "here", tmp_path / "there"
    exchange.write(here)
    said = emulated("-m", "support.exchange", "write", there, "go_on", here)
    assert said.split() == ["aarch64", "native", "wheel"]
    exchange.check(here, 50)
    exchange.go_on(there)


def test_frozen_stores_and_some_of_each_kernel():
    files = "project/test_frozen_stores", "kernels/test_kernels", "kernels/test_appender", "kernels/test_steps"
    copies = "native and (every_small_row_size or out_of_range)"
    assert_pass(files, f"frozen_stores or ({copies}) or same_bytes[prioritized-1] or same_bytes[0]")


@pytest.mark.slow
@pytest.mark.parametrize("part", PARTS)
def test_whole_parts(part):
    assert_pass(PARTS[part])
