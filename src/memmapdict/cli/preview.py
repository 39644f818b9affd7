"""The `preview` command: a sheet of rows, or a strip of one episode."""

from __future__ import annotations

import importlib
import itertools
import warnings
from types import ModuleType
from typing import Any

import click
import numpy as np

from memmapdict.cli import arguments, url_options
from memmapdict.cli.arguments import PATH, RowList, spelt
from memmapdict.cli.boxes import FORMATS, BoxKeys, box_keys, find_boxes, with_format
from memmapdict.cli.classes import class_names
from memmapdict.cli.curves import outline_of, without_next
from memmapdict.cli.episodes import open_steps, steps_of_episode
from memmapdict.cli.pictures import Keys, camera_keys, choose_keys, find_leaf, image_of, images_in, tile_of
from memmapdict.cli.terminal import Note, counted, say
from memmapdict.container.memmapdict import MemmapDict
from memmapdict.schema import Key

_MOST_TILES = 1024
#: The format of boxes is guessed from so many of the images that have some.
_JUDGED = 64
#: The frames of a strip, and the most steps that are all shown.
_FRAMES, _FEW_STEPS = 8, 12


@click.command()
@arguments.source_argument
@click.argument("output", type=PATH)
@click.option("--rows", "-r", type=RowList(), help="Numbers and slices.  [default: :32]")
@click.option("--episode", type=int, metavar="N", help="Draw this episode as a strip of frames, with its curves.")
@arguments.keys_option
@click.option("--image", metavar="KEY", help="The images.  [default: found by name and shape]")
@click.option("--mask", metavar="KEY", help="Masks, drawn over a copy of each image.  [default: found likewise]")
@click.option("--boxes", metavar="KEY", help="Bounding boxes, drawn on each image.  [default: found likewise]")
@click.option("--box-format", type=click.Choice(list(FORMATS), case_sensitive=False), help="[default: guessed]")
@click.option("--label", "labels", multiple=True, metavar="KEY", help="Captions. Repeatable.  [default: found by name]")
@click.option("--layout", type=click.Choice(["chw", "hwc"], case_sensitive=False), help="Where the channels are.")
@click.option("--size", type=click.IntRange(16, 2048), default=128, show_default=True, help="Pixels for an image.")
@click.option("--columns", type=click.IntRange(1), help="Images across the sheet.")
@arguments.stack_option
@arguments.overwrite_option
@url_options.all_options
def preview(
    source: str,
    output: str,
    rows: list[int | slice] | None,
    episode: int | None,
    keys: tuple[str, ...],
    mask: str | None,
    boxes: str | None,
    box_format: str | None,
    labels: tuple[str, ...],
    stack: bool,
    overwrite: bool,
    **look: Any,
) -> None:
    """Draw images with their masks, boxes and labels, or one episode, in a PNG file."""
    if episode is not None and (rows or mask or boxes or box_format or labels):
        problem = "--episode does not go with --rows, --mask, --boxes, --box-format or --label"
        raise click.UsageError(f"{problem}. Choose its leaves with --key")
    sheet = _drawing("sheet")
    sheet.check_output(output, overwrite)
    if episode is None:
        whole = arguments.open_source(source, stack)
        image, shown = _draw_rows(whole, keys, rows or [slice(32)], mask, boxes, box_format, labels, **look)
    else:
        image, shown = _draw_episode(open_steps(source, stack), episode, keys, **look)
    sheet.save(image, output, overwrite)
    say(f"{output}: {shown}")


def _drawing(module: str) -> ModuleType:
    try:
        return importlib.import_module(f"memmapdict.cli.{module}")
    except ImportError as error:
        raise ImportError(f'preview needs Pillow: pip install "memmapdict[images]" ({error})') from None


def _draw_rows(
    store: MemmapDict,
    selected: tuple[str, ...],
    rows: list[int | slice],
    mask: str | None,
    boxes: str | None,
    box_format: str | None,
    labels: tuple[str, ...],
    image: str | None,
    layout: str | None,
    size: int,
    columns: int | None,
) -> tuple[Any, str]:
    flat = arguments.select_keys(store, selected).flatten()
    chosen = arguments.ranges(rows, len(flat))
    count = sum(map(len, chosen))
    if not 0 < count <= _MOST_TILES:
        raise ValueError(f"a sheet takes 1 to {_MOST_TILES:,} rows, and {count:,} of {len(flat):,} are chosen")
    keys = choose_keys(flat, image, mask, labels, layout)
    keys = keys._replace(names=class_names(store.schema, next(iter(keys.labels), None)))
    numbers = list(itertools.chain.from_iterable(chosen))
    shown = [flat[number] for number in numbers]
    keys = keys._replace(boxes=_choose_boxes(shown, keys, boxes, box_format, keys.labels if labels else []))
    grid = _drawing("sheet").Sheet(count, columns, size, keys)
    for number, row in zip(numbers, shown, strict=True):
        position = ", ".join(map(str, np.unravel_index(number, store.batch_size or (1,))))
        grid.add(tile_of(row, position, keys, size))
    others = dict.fromkeys([keys.boxes and keys.boxes.classes, *keys.labels])
    drawn = [spelt(key) for key in (keys.image, keys.mask) if key] + [str(keys.boxes)] * bool(keys.boxes)
    drawn += [spelt(key) for key in others if key]
    return grid.with_legend(), f"{counted(count, 'row')} of {', '.join(drawn)}"


def _choose_boxes(
    rows: list[MemmapDict], keys: Keys, boxes: str | None, box_format: str | None, labels: list[Key]
) -> BoxKeys | None:
    key = find_boxes(rows, [keys.image, keys.mask]) if boxes is None else find_leaf(rows[0], boxes)
    if key is None:
        if box_format:
            raise ValueError("no leaf looks like boxes, with rows of [N, 4]. Name one with --boxes.")
        return None
    found = box_keys(rows, key, labels, keys.names)
    sized: Any = ((own, *image_of(row, keys).shape[1::-1]) for row in rows if len(own := found.read(row).numbers))
    return with_format(found, rows[0].schema, box_format, list(itertools.islice(sized, _JUDGED)))


def _draw_episode(
    store: MemmapDict,
    number: int,
    keys: tuple[str, ...],
    image: str | None,
    layout: str | None,
    size: int,
    columns: int | None,
) -> tuple[Any, str]:
    whole, title = steps_of_episode(store, number)
    count = min(columns or (_FRAMES if len(whole) > _FEW_STEPS else _FEW_STEPS), len(whole))
    if count > _MOST_TILES:
        raise ValueError(f"a strip takes up to {_MOST_TILES:,} frames of a camera. Choose fewer --columns.")
    steps = arguments.select_keys(whole, keys) if keys else without_next(whole)
    images = images_in(steps) if image is None else [choose_keys(whole, image, None, (), layout).image]
    others = [key for key in steps.schema.fields if key not in {*images, *images_in(steps)}]
    outline = outline_of(whole, [camera_keys(whole, key, layout) for key in images], others, count, size)
    if left := [spelt(key) for key in (*images, *others) if key not in outline.drawn]:
        warnings.warn(f"not drawn: {', '.join(left[:10])}{', ...' * (len(left) > 10)}", Note, stacklevel=1)
    drawn = ", ".join(map(spelt, outline.drawn))
    return _drawing("strip").Strip(title, outline, size).image, f"{title} of {drawn or 'nothing'}"
