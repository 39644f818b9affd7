"""DQN on CartPole, with actors in processes of their own and an EpisodeBuffer between them and the learner.

    python examples/dqn_cartpole.py runs/cartpole            # stop it at any time, and run it again to resume
    python examples/dqn_cartpole.py runs/cartpole --kill     # has itself killed with SIGKILL, and then resumes

The buffer needs no saving. Only the network and the optimiser are checkpointed. The actors never import torch.
"""

import argparse
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

import memmapdict as md

ACTORS, GOAL, WARM_UP = 2, 195, 1000
#: In each round the learner takes `UPDATES` gradient steps while the actors collect `STEPS` steps between them.
UPDATES, STEPS, MOST_ROUNDS = 128, 256, 300


def greedy(weights, obs):
    for layer in "024":
        obs = (obs if layer == "0" else np.maximum(obs, 0)) @ weights[f"{layer}.weight"].T + weights[f"{layer}.bias"]
    return int(obs.argmax())


def act(folder, number):
    """Play, always with the latest published network, and never more than a round ahead of the learner."""
    env, rng, learner = gym.make("CartPole-v1"), np.random.default_rng(), multiprocessing.parent_process()
    with md.EpisodeBuffer(folder / "buffer", backend="numpy") as buffer:
        obs, _ = env.reset()
        while learner.is_alive():
            try:
                policy = md.open(folder / "policy", backend="numpy")
                weights, allowed = policy.read(), policy.attrs["steps_allowed"]
            except md.FormatError:  # it was replaced while we were opening it
                continue
            while (steps := buffer.row_ids.stop) < allowed:
                exploring = rng.random() < max(0.05, 1 - steps / 4000)
                action = int(rng.integers(2)) if exploring else greedy(weights, obs)
                next_obs, reward, terminated, truncated, _ = env.step(action)
                step = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
                buffer.add({**step, "terminated": terminated, "truncated": truncated}, env=number)
                obs = env.reset()[0] if terminated or truncated else next_obs
            time.sleep(0.05)


def mean_return(weights, episodes):
    env, total = gym.make("CartPole-v1"), 0.0
    for seed in range(episodes):
        obs, ended = env.reset(seed=seed)[0], False
        while not ended:
            obs, reward, terminated, truncated, _ = env.step(greedy(weights, obs))
            total, ended = total + reward, terminated or truncated
    return total / episodes


def learn(folder):
    import torch  # here, so that the spawned actors do not load it
    from torch import nn

    def network():
        return nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))

    def publish(rounds):
        weights = {name: tensor.numpy() for name, tensor in online.state_dict().items()}
        attrs = {"steps_allowed": WARM_UP + (rounds + 1) * STEPS}
        md.save(folder / "policy", weights, batch_size=[], overwrite=True, sync=False, attrs=attrs)
        return weights

    torch.set_num_threads(1)
    torch.manual_seed(0)
    buffer = md.EpisodeBuffer(folder / "buffer", 50_000, gym.make("CartPole-v1"), envs=ACTORS, prioritized=True, seed=0)
    online, target, done = network(), network().requires_grad_(False), 0
    optimiser = torch.optim.Adam(online.parameters(), 2e-3, fused=True)
    if (checkpoint := folder / "learner.pt").exists():
        saved = torch.load(checkpoint)
        online.load_state_dict(saved["online"])
        optimiser.load_state_dict(saved["optimiser"])
        buffer.load_state_dict(saved["sampler"])
        done = saved["rounds"]
        print(f"resumed after round {done}, with {len(buffer):,} steps in the buffer", flush=True)
    publish(done)
    for number in range(ACTORS):
        multiprocessing.get_context("spawn").Process(target=act, args=(folder, number), daemon=True).start()

    for rounds in range(done + 1, MOST_ROUNDS + 1):
        buffer.wait(min(WARM_UP + (rounds - 1) * STEPS, buffer.capacity), timeout=120)
        buffer.beta = min(1.0, 0.4 + rounds / 100)
        target.load_state_dict(online.state_dict())
        for batch in itertools.islice(buffer.batches(64, n_step=5, gamma=0.99, prefetch=0), UPDATES):
            wanted = batch["reward"] + batch["discount"] * target(batch["next_obs"]).amax(1)
            values = online(batch["obs"]).gather(1, batch["action"][:, None])[:, 0]
            losses = nn.functional.smooth_l1_loss(values, wanted, reduction="none")
            optimiser.zero_grad()
            (batch["priority_weight"] * losses).mean().backward()
            optimiser.step()
            buffer.update_priority(batch["row_id"], (values - wanted).abs() + 0.01)
        weights = publish(rounds)
        saved = {"online": online.state_dict(), "optimiser": optimiser.state_dict(), "sampler": buffer.state_dict()}
        torch.save({**saved, "rounds": rounds}, folder / "learner.tmp")
        os.replace(folder / "learner.tmp", checkpoint)
        if rounds % 5 == 0:
            score = mean_return(weights, 5)
            print(f"round {rounds}: {buffer.row_ids.stop:,} steps, mean return {score:.0f}", flush=True)
            if score >= GOAL and (score := mean_return(weights, 100)) >= GOAL:
                print(f"solved: a mean return of {score:.1f} over 100 episodes")
                return
    sys.exit(f"the mean return did not reach {GOAL} in {MOST_ROUNDS} rounds")


def learn_until_killed(folder):
    """Train in another process, and kill it and its actors in the middle of their work."""
    with subprocess.Popen([sys.executable, __file__, str(folder)], start_new_session=True) as run:
        try:
            while run.poll() is None:
                time.sleep(0.1)
                if (folder / "learner.pt").exists() and len(md.open(folder / "buffer")) > WARM_UP + 4 * STEPS:
                    break
        finally:
            if run.poll() is None:
                os.killpg(run.pid, signal.SIGKILL)
                print("killed the learner and its actors", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the buffer, the policy and the checkpoint are kept")
    parser.add_argument("--kill", action="store_true", help="kill a first run part of the way, and resume from it")
    options = parser.parse_args()
    if options.kill:
        learn_until_killed(options.folder)
    learn(options.folder)
