"""What the commands' arguments stand for: sources, keys, codecs and rows."""

from __future__ import annotations

import errno
import os
import re
import warnings
from collections.abc import Sequence
from typing import Any

import click
import numpy as np

from memmapdict.api.open import concat, open_table
from memmapdict.api.open import stack as stack_stores
from memmapdict.api.sources import opened
from memmapdict.cli import url_options
from memmapdict.cli.terminal import Note, counted
from memmapdict.container.memmapdict import MemmapDict
from memmapdict.disk.discovery import Pattern, is_native
from memmapdict.engine.plan import Plan
from memmapdict.errors import SchemaError
from memmapdict.formats import braces, places, remote
from memmapdict.formats.registry import is_foreign, members_of
from memmapdict.remote.discovery import member_urls
from memmapdict.schema import CodecLike, Key
from memmapdict.schema.codec import Codec, as_codec
from memmapdict.schema.keys import suggestion
from memmapdict.system.paths import absolute, is_url, without_secrets
from memmapdict.workers.prefetch import side_by_side

PATH = click.Path(readable=False)

source_argument = click.argument("source", type=PATH)
keys_option = click.option(
    "--key", "-k", "keys", multiple=True, metavar="KEY", help="Only this leaf or group, as in next/reward. Repeatable."
)
stack_option = click.option("--stack", is_flag=True, help="Join several stores along a new dim, not end to end.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace the output if it exists.")


def members(source: str) -> list[str]:
    """The paths that a source stands for: itself, unless it is a prefix, a glob or a folder of stores.

    A URL comes back as a `Url`, which knows how to reach it, and whose text has no secret.
    """
    if is_url(source):
        return _members_at(source)
    if listed := braces.expanded(source):
        return listed
    path = absolute(source)
    if os.path.exists(path) and (not os.path.isdir(path) or is_native(path)):
        return [path]
    try:
        found = members_of(pattern := Pattern.of(source))
    except FileNotFoundError:
        if os.path.exists(path):
            return [path]
        if pattern.matches():
            raise
        raise FileNotFoundError(errno.ENOENT, "no such store or file, and no store starts so", source) from None
    if os.path.isdir(path) and is_foreign(path) and not is_native(found[0]):
        return [path]  # one store in another format, such as a folder of .npy files
    return _noted(source, found)


def _members_at(source: str) -> list[str]:
    access = url_options.access()
    url = remote.located(source, access)
    if isinstance(url, list):  # by braces
        return url
    if not places.can_list(url) or places.is_file(url) or places.is_native(url):
        return [url]
    try:
        found = remote.located(member_urls(source, access, remote.is_file_name), access)
    except FileNotFoundError:
        if is_foreign(url):
            return [url]
        raise
    return [url] if places.is_file(found[0]) and is_foreign(url) else _noted(source, found)


def _noted(source: str, found: list[str]) -> list[str]:
    warnings.warn(f"{shown(source)} stands for {counted(len(found), 'store')}", Note, stacklevel=1)
    return found


def shown(source: str) -> str:
    """As it was typed, less the login and the query of a URL."""
    return without_secrets(source) if is_url(source) else source


def open_source(source: str, stack: bool = False, keys: Sequence[str] = ()) -> MemmapDict:
    return open_paths(members(source), stack, keys)


def open_paths(paths: list[str], stack: bool, keys: Sequence[str]) -> MemmapDict:
    urls = list(filter(is_url, paths))
    handles = dict(zip(urls, side_by_side(opened, urls), strict=True))
    if stack or len(paths) > 1:
        store = (stack_stores if stack else concat)([handles.get(path, path) for path in paths], backend="numpy")
    elif urls:
        store = handles[urls[0]]
    else:  # unlike md.open, this maps a leaf only if it is read
        store = MemmapDict(Plan(open_table(paths[0], False), "numpy"))
    return select_keys(store, keys)


def select_keys(store: MemmapDict, keys: Sequence[str]) -> MemmapDict:
    return store.select(*(key for text in keys for key in find_keys(store, text))) if keys else store


def spelt(key: Key) -> str:
    return "/".join(key)


def spelt_codec(codec: Codec | None) -> str:
    """As `--codec` takes it."""
    if codec is None:
        return "none"
    options = ",".join(f"{name}={value}".lower() for name, value in codec.options.items())
    return f"{codec.name}:{options}" if options else codec.name


def codecs(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> CodecLike:
    """`[KEY=]NAME[:OPTION=VALUE,...]`, each. A key may have any characters in it."""
    chosen: dict[Any, Codec | None] = {}
    for value in values:
        found = re.fullmatch(r"(?:(.+?)=)??([a-zA-Z]\w*)(?::(\w+=[-\w.]+(?:[,:]\w+=[-\w.]+)*))?", value, re.DOTALL)
        if not found:
            raise click.BadParameter(f"{value!r} is not written as zstd, obs=zstd or image=jpeg:quality=80 are")
        try:
            codec = as_codec({**dict(re.findall(r"(\w+)=([^,:]+)", found[3] or "")), "name": found[2]})
        except SchemaError as error:
            raise click.BadParameter(str(error)) from None
        if chosen.setdefault(found[1] or (), codec) != codec:
            raise click.BadParameter(f"{repr(found[1]) if found[1] else 'the whole store'} is given two codecs")
    return (chosen[()] or "none") if list(chosen) == [()] else (chosen or None)


def find_keys(store: MemmapDict, text: str) -> list[Key]:
    """The keys that are spelt so. There can be several, since a name may have a slash in it."""
    schema = store.schema
    found = [key for key in schema.fields if spelt(key) == text]
    found += [key for key in schema.groups if text in (spelt(key), f"{spelt(key)}/")]
    if not found:
        known = [(spelt(key),) for key in (*schema.fields, *schema.groups)]
        raise KeyError(f"no key {text!r}. {suggestion((text,), known)}")
    return found


class RowList(click.ParamType):  # type: ignore[type-arg, unused-ignore]  # generic only in later versions of click
    """Numbers and Python slices, with commas between."""

    name = "rows"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> list[int | slice]:
        parts: list[int | slice] = []
        for part in value.replace(" ", "").split(","):
            if not re.fullmatch(r"-?[0-9]{1,19}|(-?[0-9]{1,19})?(:(-?[0-9]{1,19})?){1,2}", part):
                self.fail(f"{value!r} is not a list of rows, such as 1,55555,10:20,-1", param, ctx)
            numbers = [int(number) if number else None for number in part.split(":")]
            if numbers[2:] == [0]:
                self.fail("a step cannot be zero", param, ctx)
            parts.append(int(part) if len(numbers) == 1 else slice(*numbers))
        return parts


def ranges(parts: Sequence[int | slice], length: int) -> list[range]:
    for part in parts:
        if isinstance(part, int) and not -length <= part < length:
            raise IndexError(f"there is no row {part} in {counted(length, 'row')}")
    every = range(length)
    return [every[part] if isinstance(part, slice) else every[part:][:1] for part in parts]


def rows_of(store: MemmapDict, parts: Sequence[int | slice]) -> MemmapDict:
    """A view of these rows. One slice costs nothing, however long."""
    require_rows(store)
    chosen = ranges(parts, len(store))
    if len(parts) == 1 and isinstance(parts[0], slice):
        return store[parts[0]]
    return store.subset(np.concatenate([np.arange(each.start, each.stop, each.step) for each in chosen]))


def require_rows(store: MemmapDict) -> None:
    if not store.batch_size:
        raise IndexError("there are no rows to choose from: the leaves share no batch dim. Choose leaves with --key.")
