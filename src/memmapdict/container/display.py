"""A handle as text and as HTML. Neither reads any data."""

from __future__ import annotations

import html
import itertools
import math
from collections.abc import Iterator

from memmapdict.batch.batch_type import BatchType
from memmapdict.engine.plan import Plan
from memmapdict.engine.selection import Selection
from memmapdict.kernels.interface import Tree
from memmapdict.kernels.types import Shape
from memmapdict.schema import Field
from memmapdict.schema.codec import RAW
from memmapdict.schema.keys import printable

_MOST_LINES = 60


def human_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024:
            return f"{count:,.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:,.1f} PiB"


def described(field: Field, batch: Shape) -> str:
    """Some rows of a field, such as `uint8[1000, 84, 84] zstd`."""
    codec = f" {field.codec.name}" if field.codec and field.codec != RAW else ""
    return f"{Field(field.dtype, batch + field.shape)}{codec}"


def as_text(plan: Plan, rows: Selection) -> str:
    shown = list(itertools.islice(outline(plan, rows.shape), _MOST_LINES))
    names = ["  " * depth + name for depth, name, _, _ in shown]
    left = min(max(map(len, names), default=0), 40)
    middle = max((len(kind) for _, _, kind, _ in shown), default=0)
    right = max((len(size) for _, _, _, size in shown), default=0)
    lines = [
        f"{name:<{left}}  {kind:<{middle}}  {size:>{right}}".rstrip()
        for name, (_, _, kind, size) in zip(names, shown, strict=True)
    ]
    if hidden := len(plan.fields) + len(plan.groups) - len(shown):
        lines.append(f"  ... {hidden:,} more")
    return "\n".join([_title(plan, rows), *lines])


def as_html(plan: Plan, rows: Selection) -> str:
    shown = list(itertools.islice(outline(plan, rows.shape), 10 * _MOST_LINES))
    parts, level = [f"<details open><summary><b>{html.escape(_title(plan, rows))}</b></summary>"], 1
    for depth, name, kind, size in shown:
        parts.append("</details>" * (level - depth))
        level = depth if kind else depth + 1
        if kind:
            parts.append(
                f'<div style="margin-left:1.5em"><b>{html.escape(name)}</b> '
                f"<code>{html.escape(kind)}</code> {size}</div>"
            )
        else:
            parts.append(f'<details open style="margin-left:1.5em"><summary><b>{html.escape(name)}</b></summary>')
    hidden = len(plan.fields) + len(plan.groups) - len(shown)
    return "".join(parts) + "</details>" * (level - 1) + (f"... {hidden:,} more" if hidden else "") + "</details>"


def _title(plan: Plan, rows: Selection) -> str:
    source = plan.source
    tables = {table.path: table.writable for table in source.tables()}
    where = repr(source.path) if source.path else f"{len(tables):,} store{'s' * (len(tables) != 1)}"
    size = human_bytes(plan.row_bytes * rows.size)
    if any(field.varying_dims for field in plan.fields.values()):
        size = f"{size} besides variable leaves" if plan.row_bytes else "size varies"
    mode = "writable" if all(tables.values()) and not source.read_only else "read-only"
    return f"MemmapDict({where}, batch_size={list(rows.shape)}, {size}, {mode})"


def outline(batch: BatchType, shape: Shape) -> Iterator[tuple[int, str, str, str]]:
    """The depth, name, type and size of each leaf and group. A group has no type."""
    return _outline(batch.tree, list(batch.fields.values()), shape, 1)


def _outline(tree: Tree, fields: list[Field], shape: Shape, depth: int) -> Iterator[tuple[int, str, str, str]]:
    for name, at in tree.items():
        if isinstance(at, int):
            field = fields[at]
            size = (
                "varies" if field.varying_dims else human_bytes(math.prod(shape) * field.fixed_items * field._itemsize)
            )
            yield depth, printable(name), described(field, shape), size
        else:
            yield depth, f"{printable(name)}/", "", ""
            yield from _outline(at, fields, shape, depth + 1)
