"""Paths as users give them."""

from __future__ import annotations

import os
import re
from typing import TypeGuard

PathLike = str | os.PathLike[str]


def is_url(path: object) -> TypeGuard[str]:
    return isinstance(path, str) and bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", path))


def absolute(path: PathLike) -> str:
    """The path that a handle keeps, so that it does not depend on the working directory."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"a path is a str or a Path, not {type(path).__name__}")
    text = os.path.expanduser(os.fspath(path))
    if not text:
        raise FileNotFoundError("the path is empty")
    if is_url(text):
        raise ValueError(f"{text!r} is a URL, and files can be mapped only from a file system. Give a path.")
    # What `..` means depends on the links before it. Those after it stay, as a name in a download cache must.
    if found := re.fullmatch(r"((?:.*/)?\.\.)(?:/+(.*))?", text, re.DOTALL):
        text = os.path.join(os.path.realpath(found[1]), found[2] or "")
    return os.path.abspath(text)
