"""What `state_dict` saves of a buffer's handle: its random generator, `beta`, and a custom sampler's own state."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from memmapdict.batch.arguments import check_float


def state_of(rng: np.random.Generator, beta: float, choose: Any) -> dict[str, Any]:
    """`choose` is the user's sampler, or None."""
    state = {"rng": _plain(rng.bit_generator.state), "beta": beta}
    if hasattr(choose, "state_dict"):
        state["sampler"] = choose.state_dict()
    return state


def restored(state: Mapping[str, Any], choose: Any) -> tuple[np.random.Generator, float]:
    """The generator and `beta` of a state. The sampler is given its part."""
    try:
        generator = getattr(np.random, state["rng"]["bit_generator"])
        if not issubclass(generator, np.random.BitGenerator):
            raise TypeError(f"{generator.__name__} is not a bit generator")
        bits = generator()
        bits.state, beta = state["rng"], check_float("beta", state["beta"])
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
        raise ValueError(f"this is not what a buffer's state_dict() gives: {error!r}") from None
    if ("sampler" in state) != hasattr(choose, "state_dict"):
        raise ValueError("the state is of a handle with another kind of sampler")
    if "sampler" in state:
        choose.load_state_dict(state["sampler"])
    return np.random.Generator(bits), beta


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _plain(value) for name, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
