"""Fill an EpisodeBuffer from an Atari game, and show what a step takes on disk.

    pip install "memmapdict[zstd]" ale-py gymnasium
    python examples/atari_buffer.py runs/breakout

Each 84x84 frame is compressed, exactly, and stored once. Stacks of four, for `obs` and for `next_obs`, are put together
when they are sampled.
"""

import argparse
import collections
from pathlib import Path

import numpy as np
from ale_py.vector_env import AtariVectorEnv

import memmapdict as md

ENVS, STACK = 4, 4
SCHEMA = {"obs": "uint8[84, 84]", "action": "int64", "reward": "float32", "terminated": "bool", "truncated": "bool"}


def fill(buffer, game):
    """Play at random. Returns the stack of frames that an agent would have seen at some of the steps, by row id."""
    envs = AtariVectorEnv(game, ENVS, stack_num=1, num_threads=1, use_fire_reset=False)
    obs, ended, seen = envs.reset()[0][:, 0].copy(), np.zeros(ENVS, bool), {}
    stacks = [collections.deque([np.zeros_like(frame)] * STACK + [frame], STACK) for frame in obs]
    while len(buffer) < buffer.capacity:
        action = envs.action_space.sample()
        frames, reward, terminated, truncated, _ = envs.step(action)
        step = {"obs": obs, "action": action, "reward": reward, "next_obs": frames[:, 0]}
        # The call after an env's episode ends only resets it, and is no step.
        ids = buffer.extend({**step, "terminated": terminated, "truncated": truncated}, mask=~ended)
        for row_id, env in zip(ids, np.flatnonzero(~ended), strict=True):
            if row_id % 7 == 0 and len(seen) < 2000:
                seen[row_id] = np.stack(stacks[env])
        obs = frames[:, 0].copy()
        for stack, frame, reset in zip(stacks, obs, ended, strict=True):
            stack.extend([np.zeros_like(frame)] * STACK * int(reset) + [frame])
        ended = terminated | truncated
    return seen


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the buffer is made; one that is there is emptied")
    parser.add_argument("--game", default="breakout")
    parser.add_argument("--steps", type=int, default=10_000)
    options = parser.parse_args()
    buffer = md.EpisodeBuffer(options.folder, options.steps, SCHEMA, envs=ENVS, codec={"obs": "zstd"}, backend="numpy")
    with buffer:
        buffer.clear()
        seen = fill(buffer, options.game)
        batch = buffer.sample(1024, n_step=3, frame_stack=STACK)
        pairs = [(stack, seen[n]) for n, stack in zip(batch["row_id"], batch["obs"], strict=True) if n in seen]
        episodes = int(md.open(options.folder, backend="numpy")["terminated"][:].sum())
    on_disk = sum(file.stat().st_blocks * 512 for file in options.folder.rglob("*"))
    print(f"{options.steps:,} steps of {options.game}, in which {episodes} games ended")
    print(f"on disk: {on_disk / options.steps:,.0f} bytes a step")
    print(f"one frame, not compressed: {batch['obs'][0, 0].nbytes:,} bytes")
    print(f"stacked obs and next_obs: {batch['obs'][0].nbytes + batch['next_obs'][0].nbytes:,} bytes a step")
    print(f"{sum(np.array_equal(*pair) for pair in pairs)} of {len(pairs)} sampled stacks are what the agent saw")


if __name__ == "__main__":
    main()
