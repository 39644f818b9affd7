"""The keys of the parts of a step, and what other libraries call them."""

from __future__ import annotations

from collections.abc import Collection

from memmapdict.schema.keys import Key

#: The leaf that numbers the episodes.
EPISODE = ("episode",)
#: The keys that each part may have: ours first, then those of Minari, D4RL, robomimic and TorchRL.
_SPELLINGS = {
    "obs": "obs observations observation",
    "next_obs": "next_obs next_observations next_observation next/obs next/observation",
    "action": "action actions",
    "reward": "reward rewards next/reward",
    "terminated": "terminated terminations terminals next/terminated",
    "truncated": "truncated truncations timeouts next/truncated",
}


def step_keys(leaves: Collection[Key]) -> dict[str, Key | None]:
    """For each part of a step, by our name for it, the leaf or group that holds it."""
    known = {key[:depth] for key in leaves for depth in (1, 2)}
    spellings = {part: [tuple(key.split("/")) for key in keys.split()] for part, keys in _SPELLINGS.items()}
    return {part: next((key for key in keys if key in known), None) for part, keys in spellings.items()}
