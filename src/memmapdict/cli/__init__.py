"""The `memmapdict` command. It uses the NumPy backend throughout, so it starts without torch."""

import click

from memmapdict.cli import integrity_commands, read_commands, write_commands
from memmapdict.cli.cache_command import cache
from memmapdict.cli.copy_command import copy
from memmapdict.cli.preview import preview
from memmapdict.cli.terminal import Commands

__all__ = ["main"]


@click.group("memmapdict", cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="memmapdict", message="%(package)s %(version)s")
def main() -> None:
    """Look inside, make and check stores of memory-mapped tensors.

    A SOURCE is a store or a file that can be mapped; or a path prefix, a folder or a glob that stands for several.
    It may be a URL: s3://, gs://, az://, https:// or http://.
    """


for _command in (*read_commands.COMMANDS, preview, *write_commands.COMMANDS, copy, *integrity_commands.COMMANDS, cache):
    main.add_command(_command)
