"""Several sources of one copy: which they are, and their schema by the rules of a join, with no need to map them."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Iterable, Sequence

from memmapdict.disk.discovery import Pattern, is_native
from memmapdict.engine.join import Joined, Member
from memmapdict.engine.selection import Selection
from memmapdict.engine.source import Segment, Source, Table
from memmapdict.errors import SchemaError
from memmapdict.formats import registry
from memmapdict.schema import Key, Schema
from memmapdict.system.paths import absolute


class _Unread(Source):
    """Rows that are only counted."""

    def segments(self, key: Key) -> Sequence[Segment]:
        return ()

    def tables(self) -> Iterable[Table]:
        return ()


def paths_of(source: object) -> list[str]:
    """The paths that a source stands for: none if it is one thing, or nothing that can be read."""
    if isinstance(source, list | tuple) and all(isinstance(one, str | os.PathLike) for one in source):
        return [absolute(one) for one in source]
    if not isinstance(source, str | os.PathLike):
        return []
    path, pattern = absolute(source), Pattern.of(source)
    if os.path.exists(path) and (not os.path.isdir(path) or is_native(path) or registry.is_foreign(path)):
        return []
    try:
        found = registry.members_of(pattern)
    except FileNotFoundError:
        if os.path.exists(path) or not pattern.matches():
            return []
        raise
    # A missing `train` must not become `train_old`: what follows a prefix is a shard's number.
    prefix = not pattern.glob and not os.path.isdir(path)
    if prefix and not all(re.match(r"[-_.]?[0-9]", one.removeprefix(pattern.path)) for one in found):
        raise FileNotFoundError(errno.ENOENT, "no such store or file (for names that start so, end it with *)", path)
    return found


def episode_files(source: object) -> list[str]:
    """The paths that a source stands for, when each is one episode."""
    if not isinstance(source, str | os.PathLike | list | tuple):
        raise TypeError("episodes=True is for a path or a list of paths. A join's members are its episodes() already.")
    paths = paths_of(source)
    if paths or not isinstance(source, str | os.PathLike):
        return paths
    if os.path.isdir(path := absolute(source)) and not is_native(path) and registry.detect(path) is registry.FOLDER:
        paths = registry.members_of(Pattern.of(source))
        if len({re.sub(r"[0-9]+", "0", os.path.basename(one)) for one in paths}) > 1:
            raise ValueError(
                f"{path} holds {', '.join(map(os.path.basename, paths[:3]))}, which are not named alike. "
                "Give the episodes as a glob or a list."
            )
    return paths


def joined(paths: Sequence[str], schemas: Sequence[Schema], stack: bool) -> Joined:
    """Raises `SchemaError` if they do not fit together."""
    members = []
    for path, schema in zip(paths, schemas, strict=True):
        if not (stack or schema.batch_size):
            raise SchemaError(f"{path} has no rows to join: its arrays share no first dim. Choose keys that do.")
        members.append(Member(path, _Unread(), schema, None, Selection.run(schema.batch_size or ()), False))
    return Joined(members, 0 if stack else None)
