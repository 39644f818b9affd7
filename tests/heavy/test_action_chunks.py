import re
import runpy
from pathlib import Path

import torch

import memmapdict as md


def test_the_example_learns_from_imported_demonstrations(tmp_path, capsys):
    example, threads = (
        runpy.run_path(Path(__file__).parents[2] / "examples" / "action_chunks.py"),
        torch.get_num_threads(),
    )
    try:
        example["main"](tmp_path, demos=200, updates=1000)
    finally:
        torch.set_num_threads(threads)
    before, after = map(float, re.findall(r"success \w+ training: ([\d.]+)%", capsys.readouterr().out))
    assert before < 5 and after > 70
    steps = md.open(tmp_path / "steps")
    assert len(steps.episodes()) == 200
    assert 0.8 < steps.attrs["stats"]["actions"]["count"] / len(steps) < 1  # of the training episodes only
