"""These tests need CUDA. Some files need more, and are collected only where that is."""

from importlib.util import find_spec

import pytest
import torch

if not torch.cuda.is_available():
    raise pytest.UsageError(f"tests/gpu needs a GPU, and torch {torch.__version__} finds none")

NEEDS = {
    "test_second_gpu.py": ("a second GPU", torch.cuda.device_count() > 1),
    "test_torchrl.py": ("TorchRL", find_spec("torchrl")),
    "test_sb3.py": ("Stable-Baselines3", find_spec("stable_baselines3")),
}
collect_ignore = [name for name, (_, found) in NEEDS.items() if not found]


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"On {torch.cuda.get_device_name()}, with torch {torch.__version__}.")
    for name in collect_ignore:
        terminalreporter.write_line(f"{name} did not run: it needs {NEEDS[name][0]}.")
