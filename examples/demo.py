"""Collect CartPole episodes as stores, open them as one, sample, and write returns back in place."""

import statistics
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDict

import memmapdict as md

EPISODES, BATCH, GAMMA = 200, 256, 0.99


def collect(folder: Path, random: np.random.Generator) -> None:
    env = gym.make("CartPole-v1")
    for number in range(EPISODES):
        obs, _ = env.reset(seed=number)
        with md.create(folder / f"ep_{number}", Path(__file__).with_name("episode.yaml")) as episode:
            done = False
            while not done:
                action = int(obs[2] + obs[3] > 0) if random.random() < 0.6 else int(random.integers(2))
                next_obs, reward, terminated, truncated, _ = env.step(action)
                after = {"obs": next_obs, "reward": reward, "terminated": terminated}
                episode.append({"obs": obs, "action": action, "return": 0.0, "next": after})
                obs, done = next_obs, terminated or truncated


def write_returns(steps: md.MemmapDict, lengths: list[int]) -> None:
    start = 0
    for length in lengths:
        episode = steps[start : start + length]  # a view: nothing is read yet
        returns = episode["next", "reward"].numpy().copy()
        for step in range(length - 2, -1, -1):
            returns[step] += GAMMA * returns[step + 1]
        episode["return"] = returns
        start += length


def time_gathers(contenders: dict, length: int) -> dict[str, float]:
    times = {name: [] for name in contenders}
    for _ in range(10):
        indices = [torch.randint(length, (BATCH,)) for _ in range(100)]
        for name, data in contenders.items():
            for index in indices:
                start = time.perf_counter()
                data[index]
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(own) for name, own in times.items()}


def main(folder: Path) -> None:
    random = np.random.default_rng(0)
    collect(folder, random)
    lengths = [len(md.open(folder / f"ep_{number}")) for number in range(EPISODES)]
    print(f"Collected {EPISODES} episodes of {min(lengths)} to {max(lengths)} steps into {folder}/ep_0, ep_1, ...\n")

    with md.concat(folder / "ep_", mode="r+") as steps:
        print(f"Opened by prefix:\n{steps}\n")
        write_returns(steps, lengths)
        batch = steps[random.integers(len(steps), size=BATCH)]
        print(f"Wrote returns in place. A random batch has a mean return of {batch['return'].mean():.1f}:\n{batch}\n")

    returns = np.load(folder / "ep_0" / "return.npy", mmap_mode="r")
    print(f"np.load('ep_0/return.npy') gives {len(returns)} returns, which end with {returns[-3:]}\n")

    steps = md.concat(folder / "ep_")
    steps.read().memmap(folder / "tensordict")
    peer = TensorDict.load_memmap(folder / "tensordict")
    index = torch.randint(len(steps), (BATCH,))
    if not (steps[index] == peer[index]).all():
        raise SystemExit("memmapdict and tensordict disagree")
    contenders = {
        "tensordict, one memmap": peer,
        f"memmapdict, across {EPISODES} stores": steps,
        "memmapdict, one store": md.save(folder / "merged", steps),
    }
    seconds = time_gathers(contenders, len(steps))
    print(f"Gathering the same {BATCH} random rows ({'C extension' if md.native else 'NumPy kernels'}):")
    for name, own in seconds.items():
        print(f"  {name:<32}{own * 1e6:6.0f} µs  {seconds['tensordict, one memmap'] / own:5.1f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
