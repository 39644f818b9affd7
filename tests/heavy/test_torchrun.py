"""Two real ranks, over gloo on loopback."""

import os
import re
import runpy
import socket
import subprocess
import sys

import torch
from support.pages import ROOT

import memmapdict as md

EXAMPLE = ROOT / "examples" / "torchrun_shards.py"
#: The example, with each rank keeping the batches that it loaded.
RECORDING = """
import os, runpy, sys, torch, memmapdict as md

class Loader(md.Loader):
    def __iter__(self):
        epochs.append([])
        for batch in super().__iter__():
            tokens = [row.tolist() for row in batch["obs", "tokens"].unbind()]
            features = batch["obs", "features"].view(torch.int16).tolist()
            epochs[-1].append(list(zip(batch["id"].tolist(), features, tokens, batch.get("note").tolist())))
            yield batch

epochs, md.Loader = [], Loader
runpy.run_path(sys.argv.pop(1), run_name="__main__")
torch.save(epochs, f"loaded_{os.environ['RANK']}.pt")
"""


def test_each_rank_writes_a_shard_and_all_read_the_prefix(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    (tmp_path / "job.py").write_text(RECORDING)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-port", port]
    loopback = ["--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1"]
    # Shared out naively, 101 rows make 6 batches of 10 for one rank and 5 for the other.
    job = ["job.py", EXAMPLE, "data", "--rows", "101", "--batch-size", "10"]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(torchrun + loopback + job, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stderr
    assert len(re.findall(r"of 101 rows", done.stdout)) == 4
    assert md.concat(tmp_path / "data" / "shard_").read()["id"].tolist() == [*range(0, 101, 2), *range(1, 101, 2)]

    make_row, orders = runpy.run_path(EXAMPLE)["make_row"], []
    for first, second in zip(*(torch.load(tmp_path / f"loaded_{rank}.pt") for rank in range(2)), strict=True):
        assert len(first) == len(second)
        rows = [row for batch in first + second for row in batch]
        orders.append([row[0] for row in rows])
        assert len(set(orders[-1])) == len(rows) >= 100
        assert {row[0] % 2 for batch in first for row in batch} == {0, 1}
        for number, features, tokens, note in rows:
            made = make_row(number)
            assert features == made["obs"]["features"].view(torch.int16).tolist()
            assert (tokens, note) == (made["obs"]["tokens"].tolist(), made["note"])
    assert orders[0] != orders[1]
