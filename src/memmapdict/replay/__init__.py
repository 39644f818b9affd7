"""Replay buffers: rings on disk that any number of processes write to and sample from."""

from memmapdict.replay.buffer import ReplayBuffer
from memmapdict.replay.episodes import EpisodeBuffer

__all__ = ["EpisodeBuffer", "ReplayBuffer"]
