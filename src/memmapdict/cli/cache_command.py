"""The `cache` command: what this machine keeps of the stores that it has read from URLs."""

from __future__ import annotations

from collections import Counter

import click

from memmapdict.cli import terminal, url_options
from memmapdict.cli.arguments import json_option
from memmapdict.cli.terminal import say
from memmapdict.container.display import human_bytes


@click.command()
@click.option("--clear", is_flag=True, help="Empty it. Programs that are reading fetch their rows again.")
@url_options.cache_options
@json_option
def cache(clear: bool, as_json: bool) -> None:
    """Show or clear the cache that URLs are read through."""
    found = url_options.access().cache
    freed = found.clear() if clear else None
    usage = Counter(found.usage())
    if as_json:
        stores = [{"url": url, "nbytes": size} for url, size in usage.most_common()]
        described = {"path": str(found.directory), "limit": found.limit, "nbytes": usage.total(), "stores": stores}
        terminal.say_json(described | {"freed": freed})
        return
    used = f"{human_bytes(usage.total())} of {human_bytes(found.limit)} in use"
    say(f"{found.directory}: {used}" if freed is None else f"{found.directory}: freed {human_bytes(freed)}, {used}")
    terminal.say_table([(f"  {url}", human_bytes(size)) for url, size in usage.most_common()], left=1)
