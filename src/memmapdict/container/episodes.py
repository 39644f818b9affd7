"""What `episodes` and `windows` make of their arguments."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import numpy as np

from memmapdict.batch.arguments import check_int
from memmapdict.batch.blocks import BLOCK_BYTES, BLOCK_ROWS
from memmapdict.batch.casts import to_numpy
from memmapdict.batch.numpy_backend import items_of
from memmapdict.batch.ragged import Ragged
from memmapdict.engine.addresses import as_rows
from memmapdict.engine.edges import edges_of_lines, edges_of_runs, edges_within, enclosed
from memmapdict.engine.episodes import Episodes, FlatEpisodes
from memmapdict.engine.flatten import flatten
from memmapdict.engine.offsets import Offsets
from memmapdict.engine.plan import LeafPlan, Plan
from memmapdict.engine.runs import Runs
from memmapdict.engine.selection import Selection
from memmapdict.engine.source import Source
from memmapdict.engine.splice import Spliced
from memmapdict.engine.timeline import Timeline
from memmapdict.engine.windows import Windows
from memmapdict.engine.zipped import ZippedRows
from memmapdict.errors import SchemaError, warn
from memmapdict.kernels.types import INT64, Array
from memmapdict.schema.keys import as_key, is_key, show
from memmapdict.schema.step_keys import EPISODE

if TYPE_CHECKING:
    from memmapdict.container.view import View

#: How many texts or variable rows are compared at a time.
_VARIABLE_ROWS = 4096


def lengths_of(view: View) -> Array | None:
    """The number of steps in each row, if the rows are episodes."""
    source = view._plan.source
    return source.timeline.lengths[view._selection.pick()] if isinstance(source, Episodes) else None


def episodes_of(plan: Plan, rows: Selection, by: Any, ends: Any) -> Episodes:
    if isinstance(plan.source, Episodes):
        raise TypeError("these are episodes already. For their steps, call flatten(0, 1).")
    _check_no_zipped_episodes(plan.source)
    if by is not None and ends is not None:
        raise TypeError("give `by` or `ends`, not both")
    unasked = by is None and ends is None
    if unasked and _are_saved_episodes(plan):
        source, rows = flatten(plan.source, dict(zip(plan.keys, plan.fields.values(), strict=True)), rows, 1)
        return _episodes_of_parts(Plan(source, plan.backend_name, plan.prefix), rows)
    steps, lines = _along_last_dim(rows)
    found = [] if lines is None else [lines]
    keys = [ends] if is_key(ends) else ends if isinstance(ends, list | tuple) and any(map(is_key, ends)) else []
    if ends is not None and not keys:
        found.append(_edges_at(ends, rows))
    elif plan.source.holds_episodes():
        steps, own = _in_buffer_order(plan, steps)
        found.append(own)
    found += [_edges_after_flags(_leaf(plan, key, "ends"), steps) for key in keys]
    if by is not None or (unasked and plan.is_leaf(EPISODE)):
        found.append(_edges_of_values(leaf := _leaf(plan, EPISODE if unasked else by, "by"), steps))
        _warn_of_flags(leaf, steps, found[-1])
    if not found:
        return _episodes_of_parts(plan, steps)
    edges = np.unique(np.concatenate([*found, _seams(plan.source, steps, unasked)]))
    return Episodes(Timeline.between(plan, steps, edges))


def windows_of(plan: Plan, rows: Selection, offsets: Any, stride: Any, edge: Any) -> Windows:
    _check_no_zipped_episodes(plan.source)
    if isinstance(source := plan.source, Episodes):
        steps = source.inner.child(plan.prefix) if plan.prefix else source.inner
        steps = steps if plan.chosen is None else steps.select(tuple(plan.fields))
        timeline, longest = source.timeline.take(rows.pick())._replace(plan=steps), "the longest episode has"
    elif _are_saved_episodes(plan):
        raise TypeError("each of these rows is a saved episode. For windows inside them, call episodes() first.")
    else:
        flat, edges = _along_last_dim(rows)
        timeline = Timeline.between(plan, flat, np.array([0, flat.size]) if edges is None else edges)
        longest = "the last batch dim has"
        if source.holds_episodes() and _in_buffer_order(plan, flat)[0] is not flat:
            warn("the steps of an EpisodeBuffer's envs take turns, so these windows mix them. Call episodes() first.")
    asked = Offsets(offsets, edge, timeline.plan.fields, timeline.plan.groups)
    windows = Windows(timeline, asked, check_int("stride", stride))
    if not windows.count and timeline.lengths.any():
        is_length = isinstance(offsets, int)
        spans, fix = ("one", "a smaller length") if is_length else ("with its anchor one", "nearer offsets")
        raise ValueError(
            f"no window fits: {spans} spans {asked.before + asked.after + 1:,} steps, and {longest} "
            f'{timeline.lengths.max():,}. Give {fix}, or pad with edge="repeat" or edge=0.'
        )
    return windows


def warn_of_fused_episodes(plan: Plan, rows: Selection) -> None:
    """Before some steps are copied, after which only the key `episode` will tell their episodes apart."""
    if plan.is_leaf(EPISODE) and len(rows.shape) == 1 and not _are_saved_episodes(plan) and not plan.source.assembled:
        seams = np.unique(_seams(plan.source, rows, True))[1:-1]
        pairs = Selection.of(rows.pick(np.column_stack([seams - 1, seams]).ravel()))
        if fused := len(seams) - np.count_nonzero(_edges_of_values(plan.leaf(EPISODE), pairs) % 2):
            warn(
                f"in {fused:,} places an episode is followed by another with the same number, and in the copy they are "
                'one. To number them apart there: copy["episode"] = np.repeat(range(len(lengths)), lengths), with '
                'lengths = [len(steps) for steps in source.episodes()["episode"]].'
            )


def _check_no_zipped_episodes(source: Source) -> None:
    if isinstance(source, ZippedRows) and source.has_episodes:
        raise TypeError("these rows are episodes, zipped with rows that have not their steps. Zip the steps first.")


def _are_saved_episodes(plan: Plan) -> bool:
    return plan.is_leaf(EPISODE) and all(field.shape[:1] == (None,) for field in plan.fields.values())


def _seams(source: Source, steps: Selection, of_episodes: bool) -> Array:
    """The edges of the members; or with `of_episodes`, if the source is flattened episodes, of those."""
    source = source.plain if isinstance(source, Spliced) else source
    edges = source.edges(flattened=of_episodes and isinstance(source, FlatEpisodes))
    return np.empty(0, INT64) if edges is None else edges_within(edges, steps)


def _episodes_of_parts(plan: Plan, steps: Selection) -> Episodes:
    """One for each member, or for each row that was flattened."""
    source = plan.source
    if (parts := source.edges(flattened=True)) is None:
        raise ValueError(
            f'this view of {source.path or "a join"} has no key "episode", and nothing else says where episodes end. '
            'Pass by="episode_index" for a key that has one value in each episode, or ends=["terminated", '
            '"truncated"] for flags on their last steps, or ends=[200, 350, ...] for the offsets where they stop.'
        )
    edges, whole = edges_within(parts, steps), Plan(source, plan.backend_name)
    hidden = whole.is_leaf(EPISODE) and not plan.is_leaf(EPISODE)
    if hidden and not np.isin(_edges_of_values(whole.leaf(EPISODE), steps), edges).all():
        warn(
            'the key "episode" was left out of this view, so each member counts as one episode, though it has several. '
            "Call episodes() first, and choose the keys afterwards."
        )
    return Episodes(Timeline.between(plan, steps, edges))


def _warn_of_flags(leaf: LeafPlan, steps: Selection, edges: Array) -> None:
    if leaf.field.dtype == "bool" and leaf.field.shape in ((), (1,)):
        true = np.diff(edges)[leaf.gather(steps.pick(edges[:-1]))[0].ravel()]
        if len(true) and true.max() == 1:
            key = show(leaf.name)
            warn(f"by={key} makes an episode of each step where it is true. If it marks last steps, pass ends={key}.")


def _along_last_dim(rows: Selection) -> tuple[Selection, Array | None]:
    """The rows in one dim. If they had more, also the edges of each line along the last."""
    if not rows.shape:
        raise TypeError("one row has no batch dim for time to run along. If it has one of its own, flatten(0, 0) it.")
    return rows.flatten(0, len(rows.shape)), edges_of_lines(rows)


def _leaf(plan: Plan, key: Any, argument: str) -> LeafPlan:
    if not is_key(key):
        raise TypeError(f"`{argument}` needs a key, not {key!r:.40}")
    if not isinstance(leaf := plan.child(as_key(key)), LeafPlan):
        raise SchemaError(f"`{argument}` needs a leaf, and {show(as_key(key))} is a group")
    return leaf


def _edges_of_values(leaf: LeafPlan, steps: Selection) -> Array:
    def differ(numbers: Array) -> Array:
        (column,) = leaf.gather(numbers)
        if type(column) is Ragged:
            items = items_of(column) if leaf.field.text else [(row.shape, row.tobytes()) for row in column.rows()]
            return np.fromiter(map(operator.ne, items, items[1:]), bool)
        rows = as_rows(column, len(numbers))
        rows = rows.view(f"u{np.gcd(rows.shape[1], 8)}") if rows.size else rows
        return (rows[1:] != rows[:-1]).any(axis=1)

    rows = _VARIABLE_ROWS if leaf.field.varying_dims else BLOCK_BYTES // max(leaf.row_bytes, 1)
    return edges_of_runs(steps, differ, min(max(rows, 1), BLOCK_ROWS))


def _edges_after_flags(leaf: LeafPlan, steps: Selection) -> Array:
    if leaf.field.varying_dims or leaf.field.fixed_items != 1:
        raise SchemaError(f"`ends` needs one flag for each step, and {show(leaf.name)} is {leaf.field}")

    def differ(numbers: Array) -> Array:
        flags = leaf.gather(numbers)[0].ravel()
        for odd in flags[(flags != 0) & (flags != 1)][:1]:
            problem = f"`ends` needs flags, and {show(leaf.name)} holds {odd}"
            raise SchemaError(problem, advice="If it numbers the episodes, pass it as `by`.")
        return flags[:-1]

    return edges_of_runs(steps, differ)


def _edges_at(ends: Any, rows: Selection) -> Array:
    """From an array of stop offsets, or of flags."""
    stops = to_numpy(ends, ("ends",))
    if stops.dtype == bool:
        if stops.shape not in (rows.shape, (*rows.shape, 1)):
            raise ValueError(f"the flags in `ends` have shape {list(stops.shape)}, not {list(rows.shape)}")
        return enclosed(np.flatnonzero(stops.ravel()[:-1]) + 1, rows.size)
    if stops.ndim != 1 or (stops.size and stops.dtype.kind not in "iu"):
        found = f"{stops.dtype}{list(stops.shape)}"
        raise TypeError(f"`ends` must be a key, a list of keys, bool flags or a list of int offsets, not {found}")
    if stops.size and stops.max() > rows.size:
        raise ValueError(f"ends[{stops.argmax()}] is {stops.max():,}, and there are {rows.size:,} steps")
    if len(stops) == rows.size > 1 and np.isin(stops, (0, 1)).all():
        raise TypeError("ints in `ends` are offsets. For flags, pass bools: ends != 0.")
    edges = np.concatenate([[0], stops.astype(INT64)])
    for at in np.flatnonzero(np.diff(edges) <= 0)[:1]:
        raise ValueError(
            f"`ends` must rise from above 0, and ends[{at}] is {edges[at + 1]:,}{f' after {edges[at]:,}' * bool(at)}. "
            "Each is the offset after an episode's last step: for lengths, pass their cumsum."
        )
    return np.union1d(edges, [rows.size])


def _in_buffer_order(plan: Plan, steps: Selection) -> tuple[Selection, Array]:
    """The steps of each of an `EpisodeBuffer`'s episodes together, as its envs take turns; and their edges."""
    source, numbers = plan.source, steps.pick()
    in_buffers = (key for key in source.schema.fields if any(part.table.observations for part in source.segments(key)))
    key = next(in_buffers, ())
    segments, slots = source.segments(key), source.slots_of(key, numbers)
    labels = np.zeros((2, len(numbers)), INT64)
    for at, which, positions in Runs([segment.length for segment in segments]).split(slots):
        table, _, start, _ = segments[at]
        labels[1, which] = at
        if table.observations:
            labels[0, which] = table.episode_ids(positions + start)
    source.slots_of(key, numbers)  # raises if a step was evicted meanwhile
    if (order := np.lexsort(labels)).size and (np.diff(order) < 0).any():
        steps = Selection.of(numbers[order])
    return steps, enclosed(np.flatnonzero(np.diff(labels[:, order]).any(axis=0)) + 1, len(numbers))
