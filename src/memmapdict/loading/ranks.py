"""Which of a job's processes this one is."""

from __future__ import annotations

import sys

from memmapdict.batch.arguments import check_int


def group_ranks() -> tuple[int, int] | None:
    """The rank and world size of `torch.distributed`, while it is running."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def checked_ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """What a user gave, and for the rest that of `torch.distributed`."""
    if world_size is not None:
        world_size = check_int("world_size", world_size, 1)
    if group := group_ranks():
        world_size = world_size or group[1]
        if rank is None and world_size == group[1]:
            rank = group[0]
    if rank is None and world_size in (None, 1):
        return 0, 1
    if rank is None or world_size is None:
        raise ValueError("give both rank and world_size, or neither to use those of torch.distributed")
    if (rank := check_int("rank", rank, 0)) >= world_size:
        raise ValueError(f"rank must be less than world_size, {world_size}, not {rank}")
    return rank, world_size
