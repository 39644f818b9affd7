"""Several sources of one copy: which they are, and their schema by the rules of a join, with no need to map them."""

from __future__ import annotations

import errno
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from memmapdict.disk.discovery import Pattern
from memmapdict.engine.join import Joined, Member
from memmapdict.engine.selection import Selection
from memmapdict.engine.source import Segment, Source, Table
from memmapdict.errors import SchemaError, warn
from memmapdict.formats import braces, places, registry, remote
from memmapdict.formats.arrangement import listing
from memmapdict.formats.places import Url
from memmapdict.schema import Key, Schema
from memmapdict.schema.keys import show
from memmapdict.schema.meaning import classes_of
from memmapdict.system.paths import PathLike, with_slashes


class _Unread(Source):
    """Rows that are only counted."""

    def segments(self, key: Key) -> Sequence[Segment]:
        return ()

    def tables(self) -> Iterable[Table]:
        return ()


def paths_of(source: object) -> list[str]:
    """The paths that a source stands for: none if it is one thing, or nothing that can be read."""
    if isinstance(source, list | tuple) and all(isinstance(one, str | os.PathLike) for one in source):
        return list(map(places.whole_path, source))
    if not isinstance(source, str | os.PathLike):
        return []
    if not isinstance(source, Url) and (listed := braces.expanded(source)):
        return listed
    path = places.whole_path(source)
    if _is_one_thing(path):
        return []
    try:
        found = _members_of(source)
    except FileNotFoundError:
        if isinstance(path, Url) or os.path.exists(path) or not Pattern.of(source).matches():
            return []
        raise
    # A missing `train` must not become `train_old`: what follows a prefix is a shard's number.
    start = path if isinstance(path, Url) else Pattern.of(source).path
    prefix = not _is_glob(source) and not with_slashes(found[0]).startswith(f"{with_slashes(path).rstrip('/')}/")
    if prefix and not all(re.match(r"[-_.]?[0-9]", one.removeprefix(start)) for one in found):
        raise FileNotFoundError(
            errno.ENOENT, "no such store or file (for names that start so, end it with *)", str(path)
        )
    return found


def _is_one_thing(path: str) -> bool:
    if isinstance(path, Url) and not (path.typed and places.can_list(path)):
        return True
    if not isinstance(path, Url) and not os.path.exists(path):
        return False
    return not places.is_folder(path) or places.is_native(path) or registry.is_foreign(path)


def _members_of(source: PathLike) -> list[str]:
    return remote.members_of(source) if isinstance(source, Url) else registry.members_of(Pattern.of(source))


def _is_glob(source: PathLike) -> bool:
    return bool(re.search(r"[*?[]", source.key) if isinstance(source, Url) else Pattern.of(source).glob)


def episode_files(source: object) -> list[str]:
    """The paths that a source stands for, when each is one episode."""
    if not isinstance(source, str | os.PathLike | list | tuple):
        raise TypeError("episodes=True is for a path or a list of paths. A join's members are its episodes() already.")
    paths = paths_of(source)
    if paths or not isinstance(source, str | os.PathLike):
        return paths
    path = places.whole_path(source)
    if places.is_folder(path) and not places.is_native(path) and registry.detect(path) is registry.FOLDER:
        paths = _members_of(source)
        if len(set(map(_form, paths))) > 1:
            raise ValueError(
                f"{path} holds {', '.join(map(os.path.basename, paths[:3]))}, which are not named alike. "
                "Give the episodes as a glob or a list."
            )
    return paths


def without_strays(source: PathLike, paths: list[str]) -> list[str]:
    """The files of episodes that a pattern matched, less those that look like backups. A glob keeps even those."""
    forms, present = Counter(map(_form, paths)), set(paths)
    usual = max(forms, key=lambda form: (forms[form], -len(form)))
    stem = os.path.splitext(usual)[0]

    def is_stray(path: str) -> bool:
        form, is_alone = _form(path), forms[_form(path)] == 1 and 2 * forms[usual] > len(paths)
        is_backup = (original := re.sub(r"(~|\.[a-zA-Z]+)$", "", path)) != path and original in present
        return is_backup or ("0" in stem and form != usual and (form.startswith(stem) or is_alone))

    strays, is_glob = dict.fromkeys(filter(is_stray, paths)), _is_glob(source)
    others = [path for path in paths if path not in strays]
    if strays:
        names = listing(list(map(os.path.basename, strays)))
        fate = f"taken too: {names}" if is_glob else f"left out: {names}. To take them, give a glob."
        warn(f"{source}: files that are not named like the rest are {fate}", UserWarning)
    _warn_of_gaps(source, others)
    return paths if is_glob else others


def _form(path: str) -> str:
    return re.sub(r"[0-9]+", "0", os.path.basename(path))


def _warn_of_gaps(source: PathLike, paths: Iterable[str]) -> None:
    """Only names with one number count, and only if that runs from the start or densely, as a time does not."""
    series: dict[tuple[str, str], dict[int, str]] = {}
    for folder, name in map(os.path.split, paths):
        if len(found := re.findall(r"[0-9]+", os.path.splitext(name)[0])) == 1:
            series.setdefault((folder, _form(name)), {})[int(found[0])] = name
    for names in series.values():
        first, last = min(names), max(names)
        if (missing := last - first + 1 - len(names)) and (first <= 1 or missing <= len(names)):
            before = next(name for number, name in sorted(names.items()) if number + 1 not in names)
            gap = f"lacks {missing:,} of the numbers from {first} to {last}, the first after {before}"
            warn(f"{source} {gap}. The episodes are numbered on without a gap.", UserWarning)


def joined(paths: Sequence[str], schemas: Sequence[Schema], stack: bool) -> Joined:
    """Raises `SchemaError` if they do not fit together."""
    members = []
    for path, schema in zip(paths, schemas, strict=True):
        if not (stack or schema.batch_size):
            raise SchemaError(f"{path} has no rows to join: its arrays share no first dim. Choose keys that do.")
        for key in schema.fields.keys() & schemas[0].fields.keys():
            if classes_of(schema.attrs, key) != classes_of(schemas[0].attrs, key):
                problem = f"the numbers in {show(key)} stand for other classes in {path} than in {paths[0]}"
                raise SchemaError(problem, advice="Convert tables of one kind end to end, which renumbers them.")
        members.append(Member(path, _Unread(), schema, None, Selection.run(schema.batch_size or ()), False))
    return Joined(members, 0 if stack else None)
