"""Adapters for other libraries: `torchrl`, `sb3` and `ray`. Each needs the extra of its name."""
