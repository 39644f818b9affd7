"""Hindsight experience replay on bit flipping, beside the same DQN without it.

    python examples/hindsight.py runs/bits

An agent has as many moves as there are bits to turn a random string into a random goal, a flip at a time, and is
rewarded only when they are equal. By chance that almost never happens. Hindsight replay pretends that the goal was a
string which the episode did reach later, so every episode has something to teach.
"""

import argparse
from pathlib import Path

import torch
from torch import nn

import memmapdict as md

#: In each round `ENVS` episodes are played, and then the learner takes `UPDATES` gradient steps.
ENVS, UPDATES, BATCH = 64, 40, 256
GAMMA, EXPLORING, RELABELLED = 0.9, 0.2, 0.8


def values(network, obs, goal):
    return network(torch.cat([obs, goal], 1) * 2.0 - 1)


@torch.no_grad()
def play(network, bits, count, exploring, buffer=None):
    """Play `count` episodes side by side, and return the share that reach their goal."""
    obs, goal = torch.rand(2, count, bits) < 0.5
    playing = torch.ones(count, dtype=torch.bool)
    for move in range(bits):
        greedy = values(network, obs, goal).argmax(1)
        action = torch.where(torch.rand(count) < exploring, torch.randint(bits, (count,)), greedy)
        next_obs = obs ^ (torch.arange(bits) == action[:, None])
        solved = (next_obs == goal).all(1)
        if buffer is not None:
            step = {"obs": obs, "goal": goal, "action": action, "reward": solved.float(), "next_obs": next_obs}
            buffer.extend({**step, "terminated": solved, "truncated": move == bits - 1}, mask=playing)
        obs, playing = next_obs, playing & ~solved
    return 1 - playing.float().mean().item()


def goals_in_hindsight(buffer, batch):
    """For most steps, the string that was reached by that step or a later one of its episode."""
    ids = batch["row_id"]
    ahead = (torch.rand(len(ids)) * (buffer.steps_left(ids) + 1)).long()
    reached = buffer.read(buffer.shift(ids, ahead))["next_obs"]
    return torch.where(torch.rand(len(ids), 1) < RELABELLED, reached, batch["goal"])


def learn(path, hindsight, bits, rounds, seed):
    """Train a network, and return its share of successes in 1,000 new episodes."""

    def network():
        return nn.Sequential(nn.Linear(2 * bits, 256), nn.ReLU(), nn.Linear(256, bits))

    torch.manual_seed(seed)
    online, target = network(), network().requires_grad_(False)
    optimiser = torch.optim.Adam(online.parameters(), 3e-3, fused=True)
    with md.EpisodeBuffer(path, 50_000, envs=ENVS, seed=seed) as buffer:
        buffer.clear()  # of an earlier run's steps
        for _ in range(rounds):
            play(online, bits, ENVS, EXPLORING, buffer)
            target.load_state_dict(online.state_dict())
            for _ in range(UPDATES):
                batch = buffer.sample(BATCH)
                goal = goals_in_hindsight(buffer, batch) if hindsight else batch["goal"]
                solved = (batch["next_obs"] == goal).all(1)  # the reward and the end depend on the goal
                wanted = torch.where(solved, 1.0, GAMMA * values(target, batch["next_obs"], goal).amax(1).clamp(0, 1))
                found = values(online, batch["obs"], goal).gather(1, batch["action"][:, None])[:, 0]
                optimiser.zero_grad()
                nn.functional.mse_loss(found, wanted).backward()
                optimiser.step()
    return play(online, bits, 1000, 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the buffers are kept")
    parser.add_argument("--bits", type=int, default=15, help="the length of a string")
    parser.add_argument("--rounds", type=int, default=120, help=f"of {ENVS} episodes and {UPDATES} gradient steps each")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in ("with", "without"):
        path = options.folder / f"{options.bits}-bits-{name}"
        rate = learn(path, name == "with", options.bits, options.rounds, options.seed)
        print(f"{name} hindsight: {rate:.1%} of 1,000 goals reached", flush=True)
