"""Builds and recordings with a codec that are killed."""

import signal
import subprocess
import sys
from pathlib import Path

import torch
from support.activations import Model, tokens
from support.loading import Samples, check_built, logged, run, wait_until_gone

import memmapdict as md

KILLED = """
import os, signal, sys
import memmapdict as md
from support.activations import Model, tokens

model = Model(1)
with md.record(model, sys.argv[1], "transformer.h.0", dtype="bfloat16", codec="zstd") as recorder:
    for step in range(30):
        model(tokens(64, 5 + step // 10, step))
        if step == 5:
            recorder.flush()
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_recording_resumes_at_a_pass_boundary(tmp_path):
    path = tmp_path / "acts"
    child = subprocess.run([sys.executable, "-c", KILLED, path], cwd=Path(__file__).parents[1])
    assert child.returncode == -signal.SIGKILL
    model, batches = Model(1), [tokens(64, 5 + step // 10, step) for step in range(32)]
    with md.record(model, path, "transformer.h.0", dtype="bfloat16", codec="zstd") as recorder:
        assert len(recorder) % 64 == 0 and len(recorder) >= 6 * 64
        for batch in batches[len(recorder) // 64 :]:
            model(batch)
    expected = torch.cat([model(batch)[0].flatten(0, 1) for batch in batches]).bfloat16()
    assert torch.equal(torch.cat(md.open(path)["transformer.h.0"].tolist()), expected)


def test_a_build_that_is_killed_resumes(tmp_path):
    path, codec = tmp_path / "store", dict.fromkeys(["image", "boxes", "meta"], "zstd")
    code = f"""
        md.build(sys.argv[1], Samples(12000, {{11000: "kill parent"}}, sys.argv[2]), 2, codec={codec}, backend="numpy")
    """
    run(code, path, tmp_path / "first", status=-signal.SIGKILL)
    wait_until_gone(logged(tmp_path / "first")[1])
    store = md.build(path, Samples(12000, log=tmp_path / "second"), codec=codec, backend="numpy")
    check_built(store, 12000)
    assert len(logged(tmp_path / "second")[0]) < 8000
    md.verify(path)
