"""Replay spread over Ray actors: a buffer in each, sampled in proportion to its length.

    python examples/ray_replay.py FOLDER

This starts a cluster on this machine, bound to loopback. On a real one the actors spread over the nodes, and FOLDER is
on each node's own disk. docs/reference/integrations.md says what Ray contacts when it starts.
"""

import argparse
import os
from pathlib import Path

import numpy as np

import memmapdict as md


class Shard:
    """One node's buffer, and the environment that fills it. An actor that Ray restarts there finds its rows again."""

    def __init__(self, folder, number, capacity):
        self.number, self.rng = number, np.random.default_rng()
        schema = {"obs": "float32[4]", "action": "int64", "reward": "float32"}
        self.buffer = md.ReplayBuffer(Path(folder) / f"shard_{number}", capacity, schema, backend="numpy")

    def collect(self, steps):
        """Random numbers stand for an environment."""
        obs = self.rng.standard_normal((steps, 4), np.float32)
        self.buffer.extend({"obs": obs, "action": self.rng.integers(2, size=steps), "reward": obs.sum(1)})

    def length(self):
        return len(self.buffer)

    def sample(self, count):
        """A row is known by its `shard` and its `row_id`."""
        return {**self.buffer.sample(count), "shard": np.full(count, self.number)}


def shares(lengths, batch_size, rng):
    """How many rows to ask of each shard, so that every row of every shard is equally likely."""
    return rng.multinomial(batch_size, np.divide(lengths, sum(lengths))).tolist()


def joined(parts):
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where each actor keeps its buffer")
    parser.add_argument("--actors", type=int, default=2)
    options = parser.parse_args()

    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on Linux too, or Ray swaps 127.0.0.1 for an outward address
    import ray  # which reads that variable when it is imported

    ray.init(address="local", num_cpus=options.actors, _node_ip_address="127.0.0.1", include_dashboard=False)
    try:
        actor = ray.remote(num_cpus=1, scheduling_strategy="SPREAD", max_restarts=-1)(Shard)
        shards = [actor.remote(options.folder.absolute(), number, 10_000) for number in range(options.actors)]
        rng, drawn = np.random.default_rng(0), np.zeros(len(shards), int)
        for _ in range(20):
            ray.get([shard.collect.remote(100 * (number + 1)) for number, shard in enumerate(shards)])
            lengths = ray.get([shard.length.remote() for shard in shards])
            asked = zip(shards, shares(lengths, 256, rng), strict=True)
            batch = joined(ray.get([shard.sample.remote(count) for shard, count in asked if count]))
            drawn += np.bincount(batch["shard"], minlength=len(shards))
        print(f"rows held: {lengths}, rows drawn: {drawn.tolist()}")
    finally:
        ray.shutdown()


if __name__ == "__main__":
    main()
