"""The commands that make a store or a file: `create`, `convert`, `export` and `merge`."""

from __future__ import annotations

import os
import re
import warnings
from typing import Any, get_args

import click

import memmapdict as md
from memmapdict.api.convert import check_apart, convert_shards
from memmapdict.api.export import ExportFormat, export_keys
from memmapdict.api.output import Output
from memmapdict.cli import arguments, url_options
from memmapdict.cli.arguments import PATH
from memmapdict.cli.sizes import sizes_of, total_text
from memmapdict.cli.terminal import Note, say
from memmapdict.container import display
from memmapdict.container.new_store import handle, save_store
from memmapdict.disk import scan
from memmapdict.formats.places import is_native
from memmapdict.formats.registry import is_foreign, series_of
from memmapdict.formats.shards import without_strays
from memmapdict.system.paths import absolute, is_url

_Axis = int | dict[str, int] | None
#: What `--episodes` is with no value, as `episodes=True`.
_EACH_FILE = "true"


def _episodes(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> bool | str | list[str] | None:
    if len(values) == 1:
        return values[0].lower() == _EACH_FILE or values[0]
    return list(values) or None


def _axes(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> _Axis:
    if len(values) == 1 and re.fullmatch(r"-?[0-9]{1,9}", values[0]):
        return int(values[0])
    axes = {}
    for value in values:
        found = re.fullmatch(r"(.+)=(-?[0-9]{1,9})", value, re.DOTALL)
        if not found:
            raise click.BadParameter(f"give one number for all keys, or KEY=N for each, not {value!r}")
        axes[found[1]] = int(found[2])
    return axes or None


def _sizes(ctx: click.Context, param: click.Parameter, value: str | None) -> list[int] | None:
    if value is None:
        return None
    text = value.replace(" ", "").removeprefix("[").removesuffix("]")
    if not re.fullmatch(r"([0-9]{1,19}(,[0-9]{1,19})*)?", text):
        raise click.BadParameter(f"{value!r} is not a list of sizes, such as 60000 or 100,50")
    return [int(size) for size in text.split(",") if size]


def _report(output: str, store: md.MemmapDict) -> None:
    is_compressed = any(field.codec for field in store.schema.fields.values())
    size = total_text(sizes_of(store)) if is_compressed else display.human_bytes(store.nbytes)
    line = f"{output}: batch_size {list(store.batch_size)}, {size}"
    store.close()
    say(line)


@click.command()
@click.argument("schema", type=PATH)
@click.argument("output", type=PATH)
@click.option("--batch-size", callback=_sizes, metavar="SIZES", help="As in 100,50.  [default: the schema's, or 0]")
@click.option("--sparse", is_flag=True, help="Do not reserve disk space now.")
@arguments.overwrite_option
def create(schema: str, output: str, batch_size: list[int] | None, sparse: bool, overwrite: bool) -> None:
    """Make a store of zeros from a YAML schema."""
    if is_url(schema):
        raise ValueError(f"{arguments.shown(schema)} is a URL, and the schema must be a file on this machine")
    store = md.create(output, md.Schema.from_yaml(schema), batch_size, overwrite, sparse, backend="numpy")
    with store:
        store.flush()
        say(f"{output}: batch_size {list(store.batch_size)}")


@click.command()
@click.argument("file", type=PATH)
@click.argument("output", type=PATH)
@arguments.keys_option
@click.option(
    "--axis",
    multiple=True,
    callback=_axes,
    metavar="N|KEY=N",
    help="The axis that holds the rows, as in -1 for the last; or, repeatable, that of one key.",
)
@click.option(
    "--episodes",
    multiple=True,
    is_flag=False,
    flag_value=_EACH_FILE,
    callback=_episodes,
    metavar="[PREFIX|KEY]",
    help="Lay episodes end to end: the groups that start so, as in data/demo_; or by a key of stop offsets, or, "
    "repeatable, of flags. With no value, each file is one.",
)
@click.option(
    "--codec",
    multiple=True,
    callback=arguments.codecs,
    metavar="[KEY=]CODEC",
    help="Compress with zstd, jpeg or png, or expand with none: every leaf that it suits or, repeatable, one leaf or "
    "group. Options follow a colon, as in image=jpeg:quality=80.  [default: a store's own]",
)
@arguments.overwrite_option
@url_options.all_options
def convert(file: str, output: str, keys: tuple[str, ...], episodes: Any, **options: Any) -> None:
    """Copy Parquet, HDF5, .pt, tar or other files into a store, or compress one."""
    paths = [file] if os.path.exists(file) and is_foreign(file) else arguments.members(file)
    if len(paths) > 1 or (not is_url(file) and absolute(paths[0]) != absolute(file)):
        check_apart(paths, output)
        paths = paths if episodes is None or is_url(file) else without_strays(file, paths)
    source = paths[0] if len(paths) == 1 else paths
    store = md.convert(source, output, keys=list(keys) or None, backend="numpy", episodes=episodes, **options)
    if not store.batch_size:
        advice = "To get rows, choose leaves with --key, or say where their rows lie with --axis"
        warnings.warn(f"the leaves share no first dim, so {output} has no rows. {advice}.", Note, stacklevel=1)
    _report(output, store)


@click.command()
@arguments.source_argument
@click.argument("output", type=PATH)
@click.option(
    "--format",
    "kind",
    type=click.Choice(get_args(ExportFormat)),
    help="[default: by the ending of OUTPUT]",
)
@arguments.keys_option
@arguments.stack_option
@arguments.overwrite_option
@url_options.all_options
def export(source: str, output: str, kind: Any, keys: tuple[str, ...], stack: bool, overwrite: bool) -> None:
    """Copy a store into another library's format."""
    paths = arguments.members(source)
    check_apart(paths, output)
    if not stack and (series := series_of(paths)):
        export_keys(series, output, keys or None, kind, overwrite)
    elif len(paths) == 1 and not stack and not (keys and is_native(paths[0])):  # it need not be one that can be mapped
        export_keys(paths[0], output, keys or None, kind, overwrite)
    else:
        store = arguments.open_paths(paths, stack, ())
        chosen = [key for text in keys for key in arguments.find_keys(store, text)]
        export_keys(store, output, chosen or None, kind, overwrite)
    say(f"{output}: exported")


@click.command()
@click.argument("sources", nargs=-1, required=True, type=PATH, metavar="SOURCE...")
@click.option("--output", "-o", required=True, type=PATH, help="The new store.")
@arguments.keys_option
@arguments.stack_option
@arguments.overwrite_option
@url_options.all_options
def merge(sources: tuple[str, ...], output: str, keys: tuple[str, ...], stack: bool, overwrite: bool) -> None:
    """Copy several stores or files into one, in the order given."""
    paths = [path for source in sources for path in arguments.members(source)]
    check_apart(paths, output)
    if all(map(is_native, paths)):
        joined = arguments.open_paths(paths, stack, keys)
        with scan.progress("merging", joined.nbytes) as advance:
            store = save_store(absolute(output), joined, None, overwrite, True, None, advance)
    elif not stack and series_of(paths):
        _report(output, md.convert(paths, output, keys=keys or None, overwrite=overwrite, backend="numpy"))
        return
    else:  # they need not be ones that can be mapped
        store = convert_shards(paths, Output(absolute(output), overwrite), keys or None, None, stack)
    _report(output, handle(store, "numpy"))


COMMANDS = (create, convert, export, merge)
