"""Following the links between the steps of episodes, in NumPy. csrc/links.c gives the same results.

`links` is int64 `[capacity, 5]`, and the step with id i is in row `i % capacity`. A step's NEXT is written before that
next step is committed, so it counts only if it is below `stop` and its PREVIOUS points back.
"""

from __future__ import annotations

import numpy as np

from memmapdict.kernels.types import Array

#: The columns of `links`. PREVIOUS is -1 at the start of an episode. EPISODE is the id of the episode's first step.
PREVIOUS, NEXT, TAIL, EPISODE, ENV = range(5)
LINK_WORDS = 5
#: The rows of `found`.
STEPS, OLDEST, LAST_TAIL, TAIL_OWNER = range(4)


def successors(links: Array, ids: Array, stop: int) -> tuple[Array, Array]:
    """The NEXT of each step, and whether it counts."""
    after = links[ids % len(links), NEXT]
    return after, (after > ids) & (after < stop) & (links[after % len(links), PREVIOUS] == ids)


def tails_in_use(links: Array, owners: Array, tails: Array, first: int, stop: int) -> Array:
    """Whether each of these tails is the `next_obs` of a live step, where the live ids are `[first, stop)`."""
    ids = owners[tails]
    owned = (ids >= first) & (ids < stop) & (links[ids % len(links), TAIL] == tails)
    return owned & ~successors(links, ids, stop)[1]


def follow(links: Array, ids: Array, first: int, stop: int, behind: int, places: Array, found: Array, /) -> None:
    """Find the observations around each step, where the live ids are `[first, stop)`.

    A row of `places` gets those of the `behind` steps before, the step's own, and those after it to the row's end. A
    place is a slot, or the capacity plus a tail: the tail of the episode's last step, and beyond either end tail 0.

    `found` is `[4, len(ids)]`. STEPS counts the steps from this one on whose next observation is in the row, and is 0
    if an earlier frame was evicted. OLDEST is the least id that was used. LAST_TAIL is the tail that was used and
    TAIL_OWNER its step, or both are 0.
    """
    capacity, width = len(links), places.shape[1]
    if not 0 <= behind < width - 1 or len(places) != len(ids) or found.shape != (4, len(ids)):
        raise ValueError("the arrays do not fit each other")
    places[:], found[:] = capacity, 0
    places[:, behind], found[OLDEST] = ids % capacity, ids
    rows, at = np.arange(len(ids)), ids
    for column in range(behind + 1, width):
        found[STEPS, rows] += 1
        after, linked = successors(links, at, stop)
        if not linked.all():
            ended, last = rows[~linked], at[~linked]
            tails = links[last % capacity, TAIL]
            places[ended, column], found[LAST_TAIL, ended], found[TAIL_OWNER, ended] = capacity + tails, tails, last
            rows, after = rows[linked], after[linked]
            if not len(rows):
                break
        places[rows, column], at = after % capacity, after
    rows, at = np.arange(len(ids)), ids
    for column in reversed(range(behind)):
        before = links[at % capacity, PREVIOUS]
        found[STEPS, rows[(before >= 0) & (before < first)]] = 0
        kept = before >= first
        rows, at = rows[kept], before[kept]
        if not len(rows):
            break
        places[rows, column], found[OLDEST, rows] = at % capacity, np.minimum(at, found[OLDEST, rows])


def arrange(
    places: Array,
    found: Array,
    first: int,
    capacity: int,
    tails: int,
    form: tuple[int, int, int],
    frames: Array,
    slots: Array,
    row_ids: Array,
    taken: Array,
    /,
) -> tuple[bool, int]:
    """From what `follow` gave, say where the parts of each transition lie. `form` is (length, n_step, frames).

    For the `[ids, length]` transitions, `frames` gets the places of the stacked observations and then of the next ones;
    `slots`, for each of the n steps, its slot or else the last step's; and `taken` how many steps there are.

    An id with too few steps, or whose tail is not one of the `tails`, gets slot 0 throughout and -1 for TAIL_OWNER.
    Returns whether any TAIL_OWNER needs checking, and the least OLDEST.
    """
    length, n_step, stacked = form
    torn = (found[STEPS] < length) | (found[LAST_TAIL] < 0) | (found[LAST_TAIL] >= tails)
    places[torn], found[LAST_TAIL, torn], found[TAIL_OWNER, torn] = 0, 0, -1
    spans = np.minimum(np.where(torn, length, found[STEPS])[:, None] - np.arange(length), n_step)
    own = np.arange(len(places))[:, None] * places.shape[1] + np.arange(length) + (stacked - 1)
    frames[...] = places.take(np.stack([own, own + spans])[..., None] + np.arange(1 - stacked, 1)).reshape(frames.shape)
    slots[...] = places.take(own + np.minimum(np.arange(n_step)[:, None, None], spans - 1)).reshape(slots.shape)
    row_ids[...], taken[...] = first + (slots[0] - first) % capacity, spans.reshape(taken.shape)
    return bool(found[LAST_TAIL:].any()), int(found[OLDEST].min(initial=np.iinfo(np.int64).max))
