"""Paths as users give them."""

from __future__ import annotations

import os
import re
from typing import TypeGuard

from memmapdict.system.platforms import current

PathLike = str | os.PathLike[str]
#: Each with its usual spelling.
BUCKET_SCHEMES = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "az": "az"}
HOST = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[\w.-]+)(:[0-9]{1,5})?")


def is_url(path: object) -> TypeGuard[str]:
    return isinstance(path, str) and bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", path))


def without_secrets(url: str) -> str:
    """With no user, password or query. It takes any text, and leaves a path as it is."""
    scheme, separator, rest = url.partition("://")
    if not separator:
        return url
    authority = re.split(r"[/?#]", rest)[0]
    if not HOST.fullmatch(authority.rpartition("@")[2]) and "@" in rest:
        rest = rest.rpartition("@")[2]  # a password that was not escaped may have a slash
    else:
        rest = rest[authority.rfind("@") + 1 :]
    end = "[?]" if scheme.lower() in BUCKET_SCHEMES else "[?#]"
    return f"{scheme}://{re.split(end, rest)[0]}"


def read_only(url: str, is_store: bool = True) -> PermissionError:
    """For any write to what is at a URL, which has no secret."""
    advice = (
        "Fetch it with md.copy(url, path), change that store, and send it back with md.copy(path, url)."
        if is_store
        else "For a store of its data that you can change, use md.convert(url, path)."
    )
    return PermissionError(f"{url} is read-only, as all that is opened by a URL is. {advice}")


def absolute(path: PathLike) -> str:
    """The path that a handle keeps, so that it does not depend on the working directory."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"a path is a str or a Path, not {type(path).__name__}")
    text = os.path.expanduser(os.fspath(path))
    if not text:
        raise FileNotFoundError("the path is empty")
    if is_url(text):
        raise ValueError(
            f"{without_secrets(text)!r} is a URL, and this needs a path. Work on a store on this machine, and move it "
            "either way with md.copy(source, destination). md.open reads a URL."
        )
    start, slash, _ = text.partition(":/")
    if slash and start in (*BUCKET_SCHEMES, "http", "https") and not os.path.isdir(f"{start}:"):
        raise ValueError(
            f"'{start}:/' lacks the second slash of a URL. Give a str that starts with '{start}://': a Path cannot "
            f"hold a URL. For a folder of that name, write './{start}:/'."
        )
    # What `..` means depends on the links before it. Those after it stay, as a name in a download cache must.
    if found := re.fullmatch(r"((?:.*/)?\.\.)(?:/+(.*))?", text, re.DOTALL):
        text = os.path.join(os.path.realpath(found[1]), found[2] or "")
    return current.plain_path(os.path.abspath(text))


def with_slashes(path: str) -> str:
    """As names in a store, an archive or a bucket are spelt on every system."""
    return path.replace(os.sep, "/")


def relative(path: str, folder: str) -> str:
    """The way from a folder to a path, with slashes."""
    return with_slashes(os.path.relpath(path, folder))


def leaves_folder(name: str) -> bool:
    """Whether a name that a file gives for another could lead out of their folder."""
    spelt = with_slashes(name)
    return spelt.startswith("/") or bool(os.path.splitdrive(name)[0]) or ".." in spelt.split("/")


def is_within(path: str, folder: str) -> bool:
    """Whether a real path is that of a folder, or lies under it. They may be on different drives."""
    path, folder = os.path.normcase(path), os.path.normcase(folder)
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)
