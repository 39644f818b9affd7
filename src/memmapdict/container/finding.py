"""Which paths a prefix, a folder or a glob stands for."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable

from memmapdict.container.members import natural
from memmapdict.disk import names


def is_native(path: str) -> bool:
    """Whether this is a store's directory, or what is left of one."""
    return any(os.path.isfile(f"{path}/{name}") for name in (names.SCHEMA, names.STATE, names.LOCK))


def find_members(pattern: str, is_foreign: Callable[[str], bool]) -> list[str]:
    """The stores that an absolute pattern matches, in natural order; failing any, the files of other formats.

    A directory that is numbered like the stores beside it counts as one, so that opening it reports what is wrong.
    """
    if os.path.isdir(pattern) and not is_native(pattern):
        found = _starting(pattern, "")
    else:
        found = _starting(*os.path.split(pattern)) or glob.glob(pattern)
    stores = {path for path in found if is_native(path)} or {path for path in found if is_foreign(path)}
    if not stores:
        raise FileNotFoundError(f"no store matches {pattern!r} as a path prefix, a folder of stores or a glob")
    others = [path for path in found if path not in stores and os.path.isdir(path)]
    if others:
        forms = {_unnumbered(path) for path in stores}
        stores.update(path for path in others if _unnumbered(path) in forms)
    return sorted(stores, key=natural)


def _starting(folder: str, start: str) -> list[str]:
    try:
        entries = os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
    shown = (entry for entry in entries if entry.startswith(start) and (start or not entry.startswith(".")))
    return [
        os.path.join(folder, entry) for entry in shown if not (entry.startswith(".") and entry.endswith(".partial"))
    ]


def _unnumbered(path: str) -> str:
    return re.sub(r"[0-9]+", "0", path)
