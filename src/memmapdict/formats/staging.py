"""Making an exported file or directory appear all at once. It is built in a hidden folder, and then renamed."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterator

from memmapdict import system
from memmapdict.disk.discovery import is_native


@contextlib.contextmanager
def staged(path: str, directory: bool, overwrite: bool) -> Iterator[str]:
    """Gives a free path to build at. What is there when the block ends without an error takes the place of `path`."""
    _check_free(path, directory, overwrite)
    parent, name = os.path.split(path)
    os.makedirs(parent, exist_ok=True)
    stage = f"{parent}/.{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}.partial"
    with _alone_in(stage):
        try:
            _clear(stage, path)
            _check_free(path, directory, overwrite)
            draft = f"{stage}/draft{os.path.splitext(name)[1][:16]}"
            yield draft
            for folder, _, files in os.walk(draft):
                for entry in (*files, ""):
                    system.sync(f"{folder}/{entry}")
            system.sync(draft)
            _check_free(path, directory, overwrite)
            if not (os.path.isdir(path) and os.listdir(path)):
                system.rename(draft, path)
            elif not system.exchange(draft, path):
                system.rename(path, f"{stage}/old")
                system.rename(draft, path)
            system.sync(parent)
        finally:
            _clear(stage, path)
            os.rmdir(stage)


@contextlib.contextmanager
def _alone_in(stage: str) -> Iterator[None]:
    """Make the folder and lock it. Exports to one path take turns, and each clears up after one that was killed."""
    while True:
        with contextlib.suppress(FileExistsError):
            os.mkdir(stage)
        try:
            fd = os.open(stage, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except FileNotFoundError:
            continue
        try:
            with contextlib.suppress(OSError):  # some network file systems cannot lock a directory
                system.lock_file(fd)
            if system.is_at(fd, stage):
                yield
                return
        finally:
            os.close(fd)


def _clear(stage: str, path: str) -> None:
    if os.path.exists(f"{stage}/old") and not os.path.lexists(path):
        system.rename(f"{stage}/old", path)
    for entry in os.listdir(stage):
        (shutil.rmtree if os.path.isdir(f"{stage}/{entry}") else os.unlink)(f"{stage}/{entry}")


def _check_free(path: str, directory: bool, overwrite: bool) -> None:
    if not os.path.lexists(path) or (directory and os.path.isdir(path) and not os.listdir(path)):
        return
    if not (_is_tensordict(path) if directory else os.path.isfile(path)):
        kind = "tensordict directory" if directory else "file"
        raise FileExistsError(f"{path} exists and is not a {kind}, so it is left alone. Choose another path.")
    if not overwrite:
        raise FileExistsError(f"{path} exists. Choose another path, or pass overwrite=True.")


def _is_tensordict(path: str) -> bool:
    """Whether replacing this directory would lose nothing but a tensordict."""
    if not os.path.isfile(f"{path}/meta.json") or is_native(path):
        return False
    own = ("meta.json", "other.pickle", "pickle.pkl")
    if not all(name in own or name.endswith(".memmap") for _, _, files in os.walk(path) for name in files):
        return False
    with open(f"{path}/meta.json", "rb") as file:
        return b'"_type"' in file.read()
