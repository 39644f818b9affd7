"""Where a loader is in its epochs, and how that is written in its state."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from memmapdict.batch.arguments import check_int
from memmapdict.loading.order import Progress

#: A state has these only where they apply.
_OPTIONAL = {"bucket", "max_tokens", "earlier", "lightning"}


@dataclass
class Place:
    """An epoch, and how many of its batches the caller has had."""

    epoch: int
    batch: int = 0
    #: Whether a loop has taken this place, so that the next must start another epoch.
    taken: bool = False
    #: The number of ranks that `batch` counts for, once a loop or a state has said.
    world_size: int | None = None
    #: What other numbers of ranks had of this epoch before that.
    earlier: tuple[Progress, ...] = ()

    def on(self, world_size: int) -> Place:
        """The same place, not taken, for this number of ranks."""
        if self.batch and self.world_size and self.world_size != world_size:
            return Place(self.epoch, 0, False, world_size, (*self.earlier, Progress(self.world_size, self.batch)))
        return Place(self.epoch, self.batch, False, world_size, self.earlier)

    def state(self, world_size: int) -> dict[str, Any]:
        state: dict[str, Any] = {"epoch": self.epoch, "batch": self.batch, "world_size": self.world_size or world_size}
        return {**state, "earlier": [*map(list, self.earlier)]} if self.earlier else state


def check_state(state: Any, settings: Mapping[str, Any]) -> None:
    """Raise unless this is the state of a loader with these settings."""
    if not _is_state(state, settings):
        raise ValueError(f"this is not what Loader.state_dict() returns: {state!r:.80}")
    for name in (*settings, "bucket", "max_tokens"):
        if (saved := state.get(name)) != (own := settings.get(name)):
            raise ValueError(
                f"the state was saved with {name}={saved!r}, and this loader has {name}={own!r}, so its batches are "
                "other ones. To start an epoch afresh, call set_epoch instead."
            )


def places_of(state: Mapping[str, Any]) -> list[Place]:
    """Where each number of ranks stopped in a state's epoch. The last is its place."""
    epoch = check_int("epoch", state["epoch"], 0)
    turns = [
        Progress(check_int("world_size", ranks, 1), check_int("batch", done, 0))
        for ranks, done in [*state.get("earlier", ()), (state["world_size"], state["batch"])]
    ]
    return [Place(epoch, done, False, ranks, tuple(turns[:turn])) for turn, (ranks, done) in enumerate(turns)]


def _is_state(state: Any, settings: Iterable[str]) -> bool:
    known = {"seed", "epoch", "batch", "world_size", *settings, *_OPTIONAL}
    if not isinstance(state, Mapping) or {*state, *_OPTIONAL} != known:
        return False
    earlier = state.get("earlier", [])
    return isinstance(earlier, Sequence) and all(isinstance(turn, Sequence) and len(turn) == 2 for turn in earlier)
