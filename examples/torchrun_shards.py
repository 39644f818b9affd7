"""Each rank writes a shard of its own, and then all ranks load from the prefix.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/torchrun_shards.py FOLDER

Across machines, every one must see FOLDER at the same path.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist

import memmapdict as md

SCHEMA = {"id": "int64", "obs": {"features": "bfloat16[8]", "tokens": "int32[null]"}, "note": "str"}


def make_row(number):
    """Stands for the costly work that the ranks share out."""
    features = torch.randn(8, generator=torch.Generator().manual_seed(number)).bfloat16()
    tokens = torch.arange(number % 5, dtype=torch.int32) + number
    return {"id": number, "obs": {"features": features, "tokens": tokens}, "note": f"row {number}"}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="a new folder for the shards")
    parser.add_argument("--rows", type=int, default=1001)
    parser.add_argument("--batch-size", type=int, default=50)
    options = parser.parse_args()

    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()

    with md.create(options.folder / f"shard_{rank}", SCHEMA) as shard:
        for number in range(rank, options.rows, world_size):
            shard.append(make_row(number))
    dist.barrier()  # every shard is closed, and so complete, before any rank looks for them

    data = md.concat(options.folder / "shard_")
    loader = md.Loader(data, options.batch_size, shuffle=True)  # takes its rank from the process group
    for epoch in range(2):
        loader.set_epoch(epoch)
        seen = []
        for batch in loader:
            mean = batch["obs", "features"].float().mean()
            dist.all_reduce(mean)  # as of gradients: it would hang if the ranks had unequal numbers of batches
            seen.append(batch["id"])
        print(f"rank {rank}, epoch {epoch}: {len(seen)} batches, {len(torch.cat(seen))} of {len(data)} rows\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
