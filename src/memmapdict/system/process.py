"""This process and its machine: forks, the limits on CPUs and memory, and what is mapped where."""

from __future__ import annotations

import functools
import hashlib

from memmapdict.system.platforms import current

after_fork = current.after_fork
usable_cpus = current.usable_cpus
cpu_quota = current.cpu_quota
memory_bytes = current.memory_bytes
private_memory_left = current.private_memory_left
trim_memory = current.trim_memory
most_mappings = current.most_mappings
most_open_files = current.most_open_files
file_at = current.file_at
is_shared_memory = current.is_shared_memory
is_private = current.is_private


@functools.cache
def boot_id() -> bytes:
    """16 bytes that change when the machine restarts."""
    return hashlib.sha256(current.boot_name()).digest()[:16]
