"""The options for reaching URLs. A command does not get them as arguments: it asks for `access()`."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from memmapdict.remote.access import Access
from memmapdict.remote.cache_settings import checked_size

Command = TypeVar("Command", bound=Callable[..., Any])
#: Their names in the context of the command.
_GIVEN, _ACCESS = "memmapdict.url_options", "memmapdict.access"


def _keep(ctx: click.Context, param: click.Parameter, value: Any) -> None:
    ctx.meta.setdefault(_GIVEN, {})[param.name] = value


def _storage_options(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> None:
    """No message repeats a value, nor what may be one."""
    options: dict[str, Any] = {}
    for text in values:
        if not (found := re.fullmatch(r"(\w+)(?:\.([\w-]+))?=(.*)", text, re.DOTALL)):
            raise click.BadParameter("write each as KEY=VALUE, as in region=eu-west-1")
        outer, inner, value = found.groups()
        group = options.setdefault(outer, {}) if inner else options
        if not isinstance(group, dict) or (inner or outer) in group:
            raise click.BadParameter("a key is given twice")
        is_flag = value.lower() in ("true", "false") and outer != "headers"
        group[inner or outer] = value.lower() == "true" if is_flag else value
    _keep(ctx, param, options or None)


def _cache_size(ctx: click.Context, param: click.Parameter, value: str | None) -> None:
    try:
        _keep(ctx, param, None if value is None else checked_size(value))
    except ValueError as error:
        raise click.BadParameter(str(error).replace("cache_size", "it", 1)) from None


storage_option = click.option(
    "--storage-option",
    "storage_options",
    multiple=True,
    callback=_storage_options,
    expose_value=False,
    metavar="KEY=VALUE",
    help="For a URL: an endpoint, a region, a key or a token. Repeatable.",
)
_cache_option = click.option(
    "--cache",
    type=click.Path(readable=False),
    callback=_keep,
    expose_value=False,
    metavar="FOLDER",
    help="Where bytes from URLs are kept.  [default: $MEMMAPDICT_CACHE, or ~/.cache/memmapdict]",
)
_cache_size_option = click.option(
    "--cache-size", callback=_cache_size, expose_value=False, metavar="SIZE", help="The most to keep, as in 20GB."
)


def cache_options(command: Command) -> Command:
    return _cache_option(_cache_size_option(command))


def all_options(command: Command) -> Command:
    return storage_option(cache_options(command))


def access() -> Access:
    """That of the command which is running."""
    meta = click.get_current_context().meta
    if _ACCESS not in meta:
        meta[_ACCESS] = Access(**meta.get(_GIVEN, {}))
    found: Access = meta[_ACCESS]
    return found
