"""The commands that look after stores: `check`, `seal`, `unseal` and `repair`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import click

import memmapdict as md
from memmapdict.api.sources import opened
from memmapdict.cli import arguments, terminal, url_options
from memmapdict.cli.arguments import PATH
from memmapdict.container.view import tables_of
from memmapdict.disk.discovery import is_native
from memmapdict.schema.codec import RAW
from memmapdict.system.paths import is_url, read_only

sources_argument = click.argument("sources", nargs=-1, required=True, type=PATH, metavar="SOURCE...")


def _each(paths: Sequence[str], work: Callable[[str], Sequence[str]]) -> None:
    """Go on past a store that fails, with a line for each, and fail at the end."""
    failed = False
    for path in paths:
        try:
            lines = work(path)
        except (OSError, ValueError, md.FormatError) as error:
            failed = True
            terminal.complain(error)
        else:
            for line in lines:
                terminal.say(f"{path}: {line}")
    if failed:
        click.get_current_context().exit(1)


def _members(sources: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(path for source in sources for path in arguments.members(source)))


def _on_this_machine(sources: Sequence[str]) -> Sequence[str]:
    """Raises before any store is changed, or any request is made."""
    for url in filter(is_url, sources):
        raise read_only(arguments.shown(url))
    return sources


def _change(sources: Sequence[str], change: Callable[[md.MemmapDict], object], done: str) -> None:
    def work(path: str) -> list[str]:
        if not is_native(path):
            md.open(path, backend="numpy")
            raise PermissionError(f"{path} is not in memmapdict's own format. Copy it with `memmapdict convert` first.")
        with md.open(path, "r+", backend="numpy") as store:
            change(store)
        return [done]

    _each(_members(_on_this_machine(sources)), work)


@click.command()
@sources_argument
@url_options.all_options
def check(sources: tuple[str, ...]) -> None:
    """Read everything, and name what is damaged."""

    def work(path: str) -> list[str]:
        store = opened(path)
        md.verify(store)
        if all(table.checksummed for table in tables_of(store)):
            return ["ok, and its checksums match"]
        if any(field.codec not in (None, RAW) for field in store.schema.fields.values()):
            return ["ok, and its compressed rows match their checksums; it is not sealed"]
        return ["ok, but it has no checksums to compare"]

    _each(_members(sources), work)


@click.command()
@sources_argument
def seal(sources: tuple[str, ...]) -> None:
    """Record checksums, and refuse writes from now on."""
    _change(sources, md.MemmapDict.seal, "sealed")


@click.command()
@sources_argument
def unseal(sources: tuple[str, ...]) -> None:
    """Allow writes again, and drop the checksums."""
    _change(sources, md.MemmapDict.unseal, "unsealed")


@click.command()
@click.argument("stores", nargs=-1, required=True, type=PATH, metavar="STORE...")
@click.option("--drop-unflushed", is_flag=True, help="Also drop the rows that were added after the last flush.")
@click.option("--dry-run", is_flag=True, help="Say what a repair would do, and change nothing.")
def repair(stores: tuple[str, ...], drop_unflushed: bool, dry_run: bool) -> None:
    """Make a damaged store open again, and say what was dropped.

    What is dropped or changed is kept in a folder of the store. This takes exact paths and no prefix.
    """

    def work(path: str) -> list[str]:
        notes = md.repair(path, drop_unflushed=drop_unflushed, dry_run=dry_run)
        heading = ["dry run, so nothing was changed. A repair would report:"] if dry_run else []
        return heading + notes if notes else ["nothing to repair"]

    _each(_on_this_machine(stores), work)


COMMANDS = (check, seal, unseal, repair)
