"""A job for test_two_nodes.py. Its model counts how often each row was trained on, and is saved with the loader."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import memmapdict as md

url, hang_at = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo")
rank = dist.get_rank()
data = md.concat(url, storage_options=json.loads(Path("options.json").read_text()))
loader = md.Loader(data, 8, shuffle=True)

# Only the first node has the checkpoint.
saved = [torch.load("checkpoint.pt") if os.path.exists("checkpoint.pt") else None]
dist.broadcast_object_list(saved)
step, counts = 0, torch.zeros(len(data), dtype=torch.int64)
if saved[0]:
    step, counts = saved[0]["step"], saved[0]["counts"]
    loader.load_state_dict(saved[0]["loader"])

for batch in loader:
    if step == hang_at:
        Path("arrived").touch()
        if rank == 1:
            signal.pause()
    update = torch.bincount(batch["id"], minlength=len(data))
    dist.all_reduce(update)
    counts += update
    tokens = [row.tolist() for row in batch["tokens"].unbind()]
    rows = zip(batch["id"].tolist(), batch["pixels"].sum(1).tolist(), tokens, strict=True)
    with open("steps.jsonl", "a") as log:
        print(json.dumps([step, list(rows)]), file=log)
    step += 1
    if rank == 0 and step % 4 == 0:
        torch.save({"step": step, "counts": counts, "loader": loader.state_dict()}, "checkpoint.pt")

Path("counts.json").write_text(json.dumps(counts.tolist()))
dist.destroy_process_group()
