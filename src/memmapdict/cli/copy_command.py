"""The command `copy`."""

from __future__ import annotations

import click

from memmapdict.api.copy import copy_stores
from memmapdict.cli import arguments, url_options
from memmapdict.cli.terminal import counted, say
from memmapdict.container.display import human_bytes


@click.command()
@arguments.source_argument
@click.argument("destination", type=arguments.PATH)
@click.option("--overwrite", is_flag=True, help="Replace another store, or rows and changes that SOURCE lacks.")
@url_options.storage_option
def copy(source: str, destination: str, overwrite: bool) -> None:
    """Copy stores to or from a bucket, sending only the files that differ.

    Several stores go into the folder DESTINATION. Run it again to resume.
    """
    copies = copy_stores(source, destination, url_options.access(), overwrite)
    changed = [item.size for each in copies for item in each.changed]
    files = counted(sum(len(each.original.items) for each in copies), "file")
    stores = f" of {counted(len(copies), 'store')}" * (len(copies) > 1)
    done = f"copied {len(changed):,} of {files}{stores}, {human_bytes(sum(changed))}" if changed else "up to date"
    say(f"{arguments.shown(destination)}: {done}")
