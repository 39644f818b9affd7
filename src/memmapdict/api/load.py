"""`load`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from memmapdict.api.open import open as open_store
from memmapdict.batch.backends import BackendName, check_backend
from memmapdict.container.checkpoint.restore import restore
from memmapdict.errors import FormatError, warn
from memmapdict.remote.errors import ChangedError
from memmapdict.system.paths import PathLike, absolute, is_url

#: How often to start on a store at a URL, if a copy keeps replacing it meanwhile.
_TRIES = 3


def load(
    path: PathLike,
    *,
    backend: BackendName = "torch",
    cache: PathLike | None = None,
    cache_size: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Give back what `save` was given, with its tensors and arrays mapped. No pickle is involved.

    They are copy-on-write: changing one never changes the files, and they stay good when the store is overwritten or
    removed. Leaves that were saved with `tied=True` come back as one tensor. From a URL, all is read into memory.

    Args:
        path: A store's directory, or whatever else `open` takes. What was not saved from Python's own dicts and lists
            gives nested dicts of tensors, with lists for text and for rows of several sizes.
        backend: `"torch"`, or `"numpy"` to have arrays in the place of tensors.
        cache: For a URL, as in `open`.
        cache_size: For a URL, as in `open`.
        storage_options: For a URL, as in `open`.

    Returns:
        Dicts, lists, tuples, None, numbers, text and bytes around tensors and NumPy arrays, each of the kind that it
        had. Tensors are on the CPU.

    Raises:
        FileNotFoundError: Nothing is at `path`.
        FormatError: It is damaged or unfinished.
        SchemaError: A key has since been added to what was a list or a tuple, or removed from one.

    Example:
        >>> md.save("ckpt", {"step": 3, "state": {0: torch.ones(2)}, "betas": (0.9, 0.99), "best": None}).close()
        >>> md.load("ckpt")
        {'step': 3, 'state': {0: tensor([1., 1.])}, 'betas': (0.9, 0.99), 'best': None}
    """
    check_backend(backend)
    location, tries = path if is_url(path) else absolute(path), _TRIES
    while True:
        before = _version(location)
        try:
            with open_store(
                location, backend="numpy", cache=cache, cache_size=cache_size, storage_options=storage_options
            ) as store:
                if plain := getattr(store._plan.source, "plain", None):
                    left = f"{len(plain):,} plain values are left in md.open's attrs"
                    warn(f"{store.path} is in another format, so {left}")
                return restore(store, backend)
        except ChangedError:
            if not (tries := tries - 1):
                raise
        except (FormatError, FileNotFoundError):
            if _version(location) == before:  # or else a save has replaced it meanwhile
                raise


def _version(path: str) -> tuple[int, int] | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_ctime_ns
