"""Paths with braces, as a shell and WebDataset read them: `shard-{000..009}.tar` and `{train,test}.tar`."""

from __future__ import annotations

import errno
import glob
import os
import re
from collections.abc import Iterator

from memmapdict.system.paths import PathLike, absolute

_BRACES = re.compile(r"\{(?:([0-9]{1,18})\.\.([0-9]{1,18})|([^{}]*,[^{}]*))\}")


def expanded(source: PathLike) -> list[str]:
    """The paths in the order given, each of which must exist. There are none if the braces are part of a name."""
    typed, paths = os.fsdecode(source), []
    last = max((found.end() for found in _BRACES.finditer(typed)), default=0)
    if not last or glob.glob(f"{glob.escape(absolute(typed[:last]))}*"):
        return []
    for path in map(absolute, spelt_out(typed)):
        if not os.path.exists(path):
            raise FileNotFoundError(errno.ENOENT, f"no such shard of {typed}", path)
        paths.append(path)
    return paths


def spelt_out(typed: str) -> Iterator[str]:
    if not (found := _BRACES.search(typed)):
        yield typed
        return
    first, last, words = found.groups()
    if words is None:
        width = max(len(first), len(last)) if re.match("0.", first) or re.match("0.", last) else 0
        step = 1 if int(first) <= int(last) else -1
        names: Iterator[str] = (str(number).zfill(width) for number in range(int(first), int(last) + step, step))
    else:
        names = iter(words.split(","))
    for name in names:
        yield from (typed[: found.start()] + name + rest for rest in spelt_out(typed[found.end() :]))
