"""The bytes behind a leaf: how many there are, and the files of its images."""

from __future__ import annotations

from typing import Any

from memmapdict.container.leaf import (
    Leaf,
    leaf_of,
)
from memmapdict.engine.plan import LeafPlan, Plan
from memmapdict.engine.selection import Selection
from memmapdict.engine.stored_rows import ImageFiles, stored_fields, stored_sizes
from memmapdict.schema import Key
from memmapdict.schema.keys import show


def encoded_of(plan: Plan, name: Key, rows: Selection) -> Any:
    """What `MemmapDict.encoded` gives."""
    if not isinstance(leaf := plan.child(name), LeafPlan):
        raise TypeError(f"{show(name)} is a group. Ask for one of its leaves.")
    if plan.source.assembled:
        raise TypeError(
            f"the rows of {show(name)} are {getattr(plan.source, 'title', '')}, and not stored images. Ask the steps "
            "or rows that they are made of: those of episodes are flatten(0, 1)."
        )
    for codec in (field.codec for field in stored_fields(leaf)):
        if not (codec and codec.for_images):
            where = " in a member of this join" * (leaf.key in plan.source.mixed)
            why = "its zstd frames need the store's dictionary" if codec and codec.name == "zstd" else "it has no codec"
            raise TypeError(f"only a jpeg or png leaf has files to give, and {show(name)} is neither{where}: {why}")
    files = ImageFiles(leaf)
    return leaf_of(LeafPlan(files, plan.backend_name, leaf.key, name, files.schema.fields[leaf.key]), rows)


def nbytes_of(leaf: Leaf) -> int:
    """For a variable leaf, this takes a pass over its rows' entries."""
    if leaf._field.varying_dims:
        return sum(int(counts.sum()) for _, counts in leaf._counts()) * leaf._field.numpy.itemsize
    return leaf._rows.size * leaf._plan.row_bytes


def stored_nbytes_of(leaf: Leaf) -> int:
    """What its rows take in their files, without entries or a dictionary. Windows and slices count as they are read."""
    leaf = steps if (steps := leaf._as_steps()) is not None else leaf
    if not leaf._coded:
        return nbytes_of(leaf)
    return sum(int(stored_sizes(leaf._plan, numbers).sum()) for numbers in leaf._numbers())
