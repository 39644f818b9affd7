"""Following the links between the steps of episodes, in NumPy. csrc/links.c gives the same results.

`links` is int64 `[capacity, 5]`, and the step with id i is in row `i % capacity`. A step's NEXT is written before that
next step is committed, so it counts only if it is below `stop` and its PREVIOUS points back.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from memmapdict.kernels.types import Array

#: The columns of `links`. PREVIOUS is -1 at the start of an episode. EPISODE is the id of the episode's first step.
PREVIOUS, NEXT, TAIL, EPISODE, ENV = range(5)
LINK_WORDS = 5
#: The rows of `found`.
STEPS, OLDEST, LAST_TAIL, TAIL_OWNER = range(4)
#: How many steps one of `walk`'s leaps covers.
LEAP = 32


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


def walk(
    links: Array,
    leaps: Array,
    ids: Array,
    first: int,
    stop: int,
    across: bool,
    wanted: Array,
    reached: Array,
    offsets: Array,
    /,
) -> None:
    """From each live step, visit those at the `wanted` offsets in turn, or the nearest live ones in its episode.

    `wanted` has a row for each id, or one for all. `reached` gets the ids of the steps that were visited, and `offsets`
    how far on they really are. With `across`, an episode goes on with the next one of its env, and back likewise.

    `leaps` is `[2, capacity]`, zeros at first, and keeps what walks have learnt: for PREVIOUS and NEXT, 1 plus the id
    that is LEAP steps away from a slot's. It never needs clearing, since what is left from another lap of the ring is
    not live, or lies the wrong way. The two kernels may learn different entries.
    """
    capacity = len(links)
    fit = leaps.shape == (2, capacity) and reached.shape == offsets.shape == (len(ids), wanted.shape[1])
    if not fit or len(wanted) not in (1, len(ids)):
        raise ValueError("the arrays do not fit each other")
    at, offset = ids.copy(), np.zeros_like(ids)
    back, forward = (_Way(links, leaps[link], link, first, stop, across) for link in (PREVIOUS, NEXT))
    for column, goal in enumerate(wanted.clip(-capacity, capacity).T):
        for way, sign in ((back, -1), (forward, 1)):
            rows = np.flatnonzero((left := sign * (goal - offset)) > 0)
            while len(rows):
                at[rows], taken, going = way.walk(at[rows], left[rows])
                left[rows] -= taken
                offset[rows] += sign * taken
                rows = rows[going]
        reached[:, column], offsets[:, column] = at, offset


class _Way(NamedTuple):
    """Forward or back: `link` is NEXT or PREVIOUS."""

    links: Array
    leaps: Array
    link: int
    first: int
    stop: int
    across: bool

    def walk(self, at: Array, most: Array) -> tuple[Array, Array, Array]:
        """Take the known leaps and then some steps. Returns where to, how many steps that was, and who can go on."""
        capacity, left = len(self.links), most.copy()
        while (going := self._beyond(far := self.leaps[at % capacity] - 1, at) & (left >= LEAP)).any():
            at, left = np.where(going, far, at), left - LEAP * going
        trail, going = [at], left > 0
        while len(trail) <= 2 * LEAP and going.any():
            near = self.links[at % capacity, self.link]
            linked = self._beyond(near, at) & (self.links[near % capacity, NEXT - self.link] == at)
            for row in np.flatnonzero(going & ~linked) if self.across else ():
                near[row] = self._in_env(int(at[row]))
                linked[row] = near[row] != at[row]
            going &= linked
            trail.append(at := np.where(going, near, at))
            left -= going
            going &= left > 0
        if len(trail) > LEAP and not self.across:
            ids = np.stack(trail)
            whole = ids[LEAP:] != ids[LEAP - 1 : -1]
            self.leaps[ids[:-LEAP][whole] % capacity] = ids[LEAP:][whole] + 1
        return at, most - left, going

    def _beyond(self, ids: Array, at: Array) -> Array:
        return (ids > at) & (ids < self.stop) if self.link == NEXT else (ids < at) & (ids >= self.first)

    def _in_env(self, at: int) -> int:
        """The nearest live step of the same env, or `at` if there is none."""
        envs, size = self.links[:, ENV], 64
        rest = range(at + 1, self.stop) if self.link == NEXT else range(at - 1, self.first - 1, -1)
        while block := rest[:size]:
            same = envs[np.arange(block.start, block.stop, block.step) % len(envs)] == envs[at % len(envs)]
            if same.any():
                return block[same.argmax()]
            rest, size = rest[size:], min(4 * size, 1 << 16)
        return at
