"""Which paths a prefix, a folder or a glob stands for."""

from __future__ import annotations

import glob
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from memmapdict.disk import names
from memmapdict.errors import warn
from memmapdict.schema.keys import natural
from memmapdict.system.paths import PathLike, absolute, with_slashes


def is_native(path: str) -> bool:
    """Whether this is a store's directory, or what is left of one."""
    return any(os.path.isfile(f"{path}/{name}") for name in (names.SCHEMA, names.STATE, names.LOCK))


class Pattern(NamedTuple):
    """What a user typed, tied to the working directory of that moment, whose own name is never read as a glob."""

    #: All of it as one absolute path.
    path: str
    #: Whether its last name is whole, as in `train/` or `.`, and so no prefix.
    whole: bool
    #: The glob as it was typed, or "" if there is none, and the absolute folder that it starts from.
    glob: str
    root: str

    @classmethod
    def of(cls, source: PathLike) -> Pattern:
        path, typed = absolute(source), os.fspath(source)
        folder, last = os.path.split(typed)
        whole = last in ("", ".", "..") or (not folder and os.path.expanduser(last) != last)
        if not whole:  # a link that has just this name must not lead the prefix elsewhere
            path = os.path.join(absolute(folder or "."), last)
        if special := re.search(r"[^/]*[*?[]", with_slashes(typed)):
            return cls(path, whole, typed[special.start() :], absolute(typed[: special.start()] or "."))
        return cls(path, whole, "", "")

    def matches(self) -> list[str]:
        if os.path.isdir(self.path) and not is_native(self.path):
            return _starting(self.path, "")
        found = [self.path] * os.path.lexists(self.path) if self.whole else _starting(*os.path.split(self.path))
        if found or not self.glob:
            return found
        return [absolute(os.path.join(self.root, name)) for name in glob.glob(self.glob, root_dir=self.root)]


def find_members(pattern: Pattern, is_foreign: Callable[[str], bool]) -> list[str]:
    """The stores that a pattern matches, in natural order; failing any, the files of other formats."""
    found, glob = pattern.matches(), bool(pattern.glob)
    members = choose_members(pattern.path, found, is_native, is_foreign, os.path.isfile, whole=pattern.whole, glob=glob)
    _check_distinct(pattern.path, members)
    return members


def choose_members(
    pattern: str,
    found: list[str],
    is_store: Callable[[str], bool],
    is_foreign: Callable[[str], bool],
    is_file: Callable[[str], bool],
    *,
    whole: bool,
    glob: bool,
) -> list[str]:
    """Of the paths or URLs that were found, those to join.

    A directory or a link that is numbered like the stores counts as one, so that opening it reports what is wrong.
    """
    stores = {path for path in found if is_store(path)} or {path for path in found if is_foreign(path)}
    if not stores:
        ways = "a store, a folder of stores" if whole else "a path prefix, a folder of stores"
        raise FileNotFoundError(f"no store matches {pattern!r} as {ways} or a glob")
    if others := [path for path in found if path not in stores and not is_file(path)]:
        forms = {_unnumbered(path) for path in stores}
        stores.update(path for path in others if _unnumbered(path) in forms)
    members = sorted(stores, key=natural)
    if ignored := [path for path in found if path not in stores]:
        _check_none_hidden(pattern, members, ignored, is_foreign, is_store(members[0]))
    if not glob:
        _warn_of_missing(pattern, members)
    return members


def warn_of_series(source: str, left_out: Iterable[str], is_data: Callable[[str], bool]) -> None:
    """Numbered files may well be the shards that were meant, and not the `mean.npy` or the store beside them."""
    series: dict[str, list[str]] = {}
    for path in left_out:
        folder, name = os.path.split(path)
        series.setdefault(os.path.join(glob.escape(folder), re.sub(r"[0-9]+", "*", glob.escape(name))), []).append(path)
    for form, paths in series.items():
        if len(paths) > 1 and is_data(first := min(paths, key=natural)):
            warn(f"{source}: {len(paths):,} files such as {first} are left out. To take those, give the glob {form!r}.")


def _warn_of_missing(pattern: str, members: list[str]) -> None:
    """Names such as `data-00001-of-00003` say how many there should be."""
    names = (re.search(r"(.*?)[0-9]+-of-([0-9]+)", os.path.basename(path)) for path in members if "-of-" in path)
    for (start, total), count in Counter(name.groups() for name in names if name).items():
        if count < int(total):
            warn(f"{pattern!r} matches only {count:,} of the {int(total):,} shards that start with {start!r}")


def _check_none_hidden(
    pattern: str, members: list[str], others: list[str], is_foreign: Callable[[str], bool], are_stores: bool
) -> None:
    """Where only some of `shard_0.pt`, `shard_1.pt`, ... were converted, the stores must not pass for all of them."""
    stems = {os.path.splitext(path)[0] for path in members}
    forms = set(map(_unnumbered, stems))
    converted = {suffix for stem, suffix in map(os.path.splitext, others) if stem in stems}
    for path in sorted(others, key=natural):
        stem, suffix = os.path.splitext(path)
        if stem not in stems and (_unnumbered(stem) in forms or suffix in converted) and is_foreign(path):
            raise ValueError(
                f"{pattern!r} matches stores, such as {members[0]}, and also {path}, which has no store. Convert it "
                "too, or choose one kind with a glob."
            )
    if are_stores:
        warn_of_series(pattern, (path for path in others if os.path.splitext(path)[0] not in stems), is_foreign)


def _check_distinct(pattern: str, members: list[str]) -> None:
    """A link such as `ep_latest` would give a store's rows a second time."""
    links = dict.fromkeys(filter(os.path.islink, members))
    seen = {os.path.realpath(path): path for path in members if path not in links} if links else {}
    for link in links:
        if (first := seen.setdefault(os.path.realpath(link), link)) != link:
            raise ValueError(
                f"{pattern!r} matches one store twice, as {first} and through the link {link}. Use a narrower glob, "
                "or a list."
            )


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
