"""The operating system: every call whose form or meaning depends on the platform.

The plain calls are named here. `lock`, `memory_map` and `publish` are built on them, and are imported by name.
What differs between systems is in `platforms/`.
"""

from memmapdict.system.capabilities import (
    NO_LOCKS,
    NO_SPACE,
    FileSystem,
    filesystem,
    needing_space,
    no_space,
    with_sizes,
)
from memmapdict.system.files import (
    File,
    Stamp,
    allocate,
    announce,
    nameless_file,
    private_folder,
    punch,
    read_into,
    rename,
    sync,
    syncs_as_one,
    uncache,
    write,
)
from memmapdict.system.pages import (
    PAGE,
    blocks_read,
    bytes_at,
    claim_pages,
    discard_pages,
    drop_pages,
    map_file,
    push_pages,
    unmap,
    want_pages,
)
from memmapdict.system.process import (
    after_fork,
    boot_id,
    cpu_quota,
    file_at,
    is_private,
    is_shared_memory,
    memory_bytes,
    most_mappings,
    most_open_files,
    private_memory_left,
    trim_memory,
    usable_cpus,
)
