"""Hugging Face's Trainer, in one process and on two ranks over gloo on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

from support.pages import ROOT, blocks


def test_a_store_trains_as_a_list_of_dicts_does(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    (example,) = [block for block in blocks(ROOT / "docs/reference/training.md", "py") if "transformers" in block]
    job = [sys.executable, Path(__file__).with_name("trainer_job.py"), port, example]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(job, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(name in done.stdout for name in ("the manual's example", "rank 0 resumes", "rank 1 resumes"))
