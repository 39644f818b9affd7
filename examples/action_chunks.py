"""Imitation learning: a policy that predicts chunks of actions, from demonstrations imported from HDF5.

    python examples/action_chunks.py runs/chunks

A scripted expert picks a block up and puts it on a goal, and is recorded in robomimic's layout. The file is converted,
split by episode and normalised. The policy sees two observations, and predicts the next 16 actions. It needs h5py.
"""

import argparse
import itertools
from pathlib import Path

import h5py
import numpy as np
import torch
from torch import nn

import memmapdict as md

#: The policy predicts `CHUNK` actions, and takes `TAKEN` of them before it looks again.
CHUNK, TAKEN = 16, 4
#: A demonstration goes on for `LINGER` steps once the block is down.
REACH, LINGER, MOST_STEPS = 0.1, 8, 120
OBSERVED = ("hand", "to_block", "to_goal", "held")


class Tables:
    """Many tables at once, each with a hand, a block and a goal. An action is a force on the hand, and a grip.

    The hand has momentum and its speed is not observed, so one observation is not enough.
    """

    def __init__(self, count, seed):
        self.hand, self.block, self.goal = np.random.default_rng(seed).uniform(-1, 1, (3, count, 2))
        self.speed, self.held = np.zeros((count, 2)), np.zeros((count, 1), bool)

    def observe(self):
        values = self.hand, self.block - self.hand, self.goal - self.hand, self.held
        return {name: value.astype(np.float32) for name, value in zip(OBSERVED, values, strict=True)}

    def step(self, action):
        self.speed = 0.8 * self.speed + 0.02 * action[:, :2].clip(-1, 1)
        self.hand = self.hand + self.speed
        self.held = (action[:, 2:] > 0) & (self.held | near(self.hand, self.block, REACH))
        self.block = np.where(self.held, self.hand, self.block)

    def solved(self):
        return ~self.held & near(self.block, self.goal, REACH)

    def expert(self):
        target = np.where(self.held, self.goal, self.block)
        force = (3 * (target - self.hand) - 12 * self.speed).clip(-1, 1)
        grip = np.where(self.held, ~near(self.hand, target, REACH / 2), near(self.hand, target, 2 * REACH))
        return np.hstack([force, np.where(grip & ~self.solved(), 1, -1)]).astype(np.float32)


def near(a, b, distance):
    return np.linalg.norm(a - b, axis=1, keepdims=True) < distance


def record(path, count):
    """A group for each demonstration, as robomimic has them. The hand is jostled, to show how to recover."""
    tables, rng, steps = Tables(count, seed=0), np.random.default_rng(0), []
    for _ in range(MOST_STEPS):
        obs, action = tables.observe(), tables.expert()
        tables.step(action + rng.normal(0, [0.2, 0.2, 0], action.shape))
        steps.append(
            {f"obs/{name}": obs[name] for name in OBSERVED} | {"actions": action, "dones": tables.solved()[:, 0]}
        )
    columns = {name: np.stack([step[name] for step in steps], axis=1) for name in steps[0]}
    with h5py.File(path, "w") as file:
        for table, dones in enumerate(columns["dones"]):
            demo, length = file.create_group(f"data/demo_{table}"), dones.argmax() + LINGER
            demo.attrs["num_samples"] = length
            for name, column in columns.items():
                demo[name] = column[table, :length]


class Policy(nn.Module):
    """Observations are scaled by their mean and spread, and actions by their 1st and 99th percentiles."""

    def __init__(self, stats):
        super().__init__()
        self.mean, self.std = (
            torch.tensor([value for name in OBSERVED for value in stats["obs"][name][figure]])
            for figure in ("mean", "std")
        )
        low, high = (torch.tensor(stats["actions"]["quantiles"][share]) for share in ("0.01", "0.99"))
        self.middle, self.radius = (high + low) / 2, (high - low) / 2
        hidden = nn.Linear(2 * len(self.mean), 256), nn.GELU(), nn.Linear(256, 256), nn.GELU()
        self.layers = nn.Sequential(*hidden, nn.Linear(256, CHUNK * len(low)), nn.Unflatten(1, (CHUNK, -1)))

    def forward(self, obs):
        """From `[batch, 2, ...]` for each observed key to `[batch, CHUNK, 3]`."""
        before, now = ((torch.cat([obs[name] for name in OBSERVED], dim=2) - self.mean) / self.std).unbind(1)
        return self.middle + self.radius * self.layers(torch.cat([now, 10 * (now - before)], dim=1))

    def loss(self, batch):
        """Actions past the end of an episode are padding, and do not count."""
        errors = ((self(batch["obs"]) - batch["actions"]) / self.radius).abs().mean(dim=2)
        return errors[~batch["is_pad", "actions"]].mean()


@torch.no_grad()
def success_rate(policy, count=500):
    """On tables that no demonstration had. At the start the first observation repeats, as it does in the windows."""
    tables, solved = Tables(count, seed=1), np.zeros((count, 1), bool)
    before = now = tables.observe()
    for _ in range(MOST_STEPS // TAKEN):
        chunk = policy({name: torch.from_numpy(np.stack([before[name], now[name]], axis=1)) for name in OBSERVED})
        for action in chunk[:, :TAKEN].unbind(1):
            tables.step(action.numpy())
            solved |= tables.solved()
            before, now = now, tables.observe()
    return solved.mean()


def main(folder, demos, updates):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    record(folder / "demos.hdf5", demos)
    md.convert(folder / "demos.hdf5", folder / "steps", episodes="data/demo_", overwrite=True)

    steps = md.open(folder / "steps", "r+")
    episodes = steps.episodes().select("obs", "actions")
    held_out, train = map(episodes.subset, np.split(np.random.default_rng(0).permutation(len(episodes)), [demos // 10]))
    steps.attrs["stats"] = md.stats(train)
    offsets = {"obs": [-1, 0], "actions": range(CHUNK)}
    windows, unseen = train.windows(offsets, edge="repeat"), held_out.windows(offsets, edge="repeat").read()
    print(f"{len(episodes):,} demonstrations of {len(steps):,} steps; {len(windows):,} windows to train on")

    policy = Policy(steps.attrs["stats"])
    print(f"success before training: {success_rate(policy):.1%}", flush=True)
    optimiser = torch.optim.Adam(policy.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=updates)
    loader = md.Loader(windows, 256, shuffle=True, seed=0)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for update, batch in zip(range(1, updates + 1), batches, strict=False):
        loss = policy.loss(batch)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        if update % 1000 == 0:
            print(f"update {update:,}: loss {loss.item():.3f}, held out {policy.loss(unseen).item():.3f}", flush=True)
    print(f"success after training: {success_rate(policy):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the HDF5 file and the store are written")
    parser.add_argument("--demos", type=int, default=500, help="how many demonstrations to record")
    parser.add_argument("--updates", type=int, default=4000, help="how many gradient steps to take")
    options = parser.parse_args()
    main(options.folder, options.demos, options.updates)
