"""Where tasks that may be repeated put their shards: a shared folder, or a bucket.

Each attempt at a task writes under a hidden name of its own, and only the driver writes where readers look. So an
attempt that was given up on can do no harm, however late it ends.
"""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from memmapdict import system
from memmapdict.api.copy import copy
from memmapdict.disk import names
from memmapdict.remote.access import Access
from memmapdict.remote.bucket import Bucket
from memmapdict.remote.errors import ChangedError
from memmapdict.system import removal
from memmapdict.system.paths import PathLike, absolute, is_url
from memmapdict.system.publish import publish
from memmapdict.workers.prefetch import side_by_side


def target_at(path: PathLike, storage_options: Mapping[str, Any] | None) -> FolderTarget | BucketTarget:
    return BucketTarget(path, storage_options) if is_url(path) else FolderTarget(path)


class FolderTarget:
    """A directory that all nodes see at the same path. The shards appear in one rename."""

    #: A shard that has this many bytes takes no more rows.
    full = float("inf")
    options = None

    def __init__(self, path: PathLike) -> None:
        self.path = os.path.realpath(absolute(path))
        parent, name = os.path.split(self.path)
        self.stage = os.path.join(parent, f".{name[:40]}.{uuid.uuid4().hex}.partial")

    def check_free(self) -> bool:
        if os.path.lexists(self.path) and (not os.path.isdir(self.path) or removal.entries(self.path)):
            raise _taken(self.path)
        return False

    @contextlib.contextmanager
    def staging(self, name: str) -> Iterator[str]:
        """The path at which to make a store. If the block ends well, the store is in the stage under this name."""
        yield f"{self.stage}/{name}"

    def publish(self, staged: list[str]) -> None:
        """Make these stores of the stage the shards, in this order."""

        def collect(draft: str) -> None:
            os.mkdir(draft)
            for number, name in enumerate(staged):
                system.rename(f"{self.stage}/{name}", f"{draft}/{_shard(number)}")

        publish(self.path, collect, self.check_free)

    def drop_stage(self) -> None:
        with contextlib.suppress(OSError):  # a task that was given up on may still be writing there
            removal.remove(self.stage)


class BucketTarget:
    """A folder in a bucket. It has the methods of a `FolderTarget`, and its pickle has the options."""

    #: This bounds a task's use of its disk, and keeps each file under the 5 GiB that S3 copies in one request.
    full = 1 << 30

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None) -> None:
        self.options = storage_options
        bucket, key = Access(storage_options).locate(url)
        self.path = bucket.url_of(key)
        if not isinstance(bucket, Bucket):
            raise PermissionError(f"{self.path} is on a web server, which cannot be written. Give a bucket or a path.")
        # The stage is inside the folder, since the right to write may end there.
        self._bucket, self._key, hidden = bucket, key, f".{uuid.uuid4().hex}.partial"
        self._stage_key, self.stage = self._key_of(hidden), f"{self.path}/{hidden}"

    def check_free(self, but_for: str = "") -> None:
        folders, files = self._bucket.children(self._key)
        others = (key for key in folders if not re.search(r"(^|/)\.[^/]*\.partial/?$", key))
        if any(file.key != but_for for file in files) or any(map(self._has_files, others)):
            raise _taken(self.path)

    @contextlib.contextmanager
    def staging(self, name: str) -> Iterator[str]:
        with removal.temporary_folder("memmapdict-") as folder:
            yield f"{folder}/{name}"
            copy(f"{folder}/{name}", f"{self.stage}/{name}", storage_options=self.options)

    def publish(self, staged: list[str]) -> None:
        """No bucket renames, so the server copies each file.

        All schemas come first and all states last. A shard with no state does not open, so a reader who comes
        meanwhile, or after a kill, gets an error. One who lists the shards early and opens them late is warned by
        their names, which have their count.
        """
        shards = {name: self._key_of(f"{_shard(number)}-of-{len(staged):06}") for number, name in enumerate(staged)}
        schemas, leaves, states = rounds = list[dict[str, str]]([{}, {}, {}])  # each file's new key, by its old one
        for file in self._bucket.files(self._stage_key):
            name, _, part = file.key.removeprefix(f"{self._stage_key}/").partition("/")
            if name in shards:
                {names.SCHEMA: schemas, names.STATE: states}.get(part, leaves)[file.key] = f"{shards[name]}/{part}"
        with self._claimed():
            try:
                for keys in rounds:
                    side_by_side(lambda pair: self._bucket.copy(*pair), list(keys.items()))  # no copy outlasts it
            except BaseException:
                with contextlib.suppress(OSError):
                    for keys in reversed(rounds):
                        self._bucket.delete(list(keys.values()))
                raise

    def drop_stage(self) -> None:
        with contextlib.suppress(OSError):  # it would hide the job's own result
            self._bucket.delete([file.key for file in self._bucket.files(self._stage_key)])

    @contextlib.contextmanager
    def _claimed(self) -> Iterator[None]:
        """Of two jobs that end at once, one goes on."""
        try:
            claim = self._bucket.put(self._key_of(".claimed"), b"", replaces="nothing").key
        except ChangedError:
            raise _taken(self.path) from None
        try:
            self.check_free(but_for=claim)
            yield
        finally:
            with contextlib.suppress(OSError):
                self._bucket.delete([claim])

    def _has_files(self, folder: str) -> bool:
        """Some services go on listing a folder that was emptied."""
        folders, files = self._bucket.children(folder)
        return bool(files) or any(map(self._has_files, folders))

    def _key_of(self, name: str) -> str:
        return posixpath.join(self._key, name)


def _shard(number: int) -> str:
    return f"shard_{number:06}"


def _taken(path: str) -> FileExistsError:
    return FileExistsError(f"{path} exists, so it is left alone. Choose another path.")
