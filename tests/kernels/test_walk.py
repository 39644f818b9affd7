"""The kernels that walk along episodes, against lists."""

import numpy as np
import pytest

from memmapdict.kernels import _native, links

both = pytest.mark.parametrize("kernel", [_native, links], ids=["native", "numpy"])


def walk(kernel, table, leaps, ids, first, stop, across, wanted):
    reached, offsets = np.empty((2, len(ids), wanted.shape[1]), np.int64)
    kernel.walk(table, leaps, ids, first, stop, across, wanted, reached, offsets)
    return reached.tolist(), offsets.tolist()


@both
@pytest.mark.parametrize("envs", [1, 3])
def test_what_was_learnt_stays_right_while_the_ring_turns(kernel, envs):
    rng, capacity = np.random.default_rng(envs), 500
    table, leaps = np.zeros((capacity, 5), np.int64), np.zeros((2, capacity), np.int64)
    streams, open_episodes, homes = [[] for _ in range(envs)], [[] for _ in range(envs)], []
    for number in range(2000):
        env = rng.integers(envs)
        episode = open_episodes[env] = [] if rng.random() < 0.006 else open_episodes[env]
        if episode:
            table[episode[-1] % capacity, links.NEXT] = number
        table[number % capacity] = episode[-1] if episode else -1, 0, 0, episode[0] if episode else number, env
        episode.append(number)
        streams[env].append(number)
        homes.append((episode, streams[env]))
        if number % 90 == 0:
            first, across = max(number + 1 - capacity, 0), number % 270 == 0
            ids, wanted = rng.integers(first, number + 1, 20), rng.integers(-150, 150, (20, 3))
            wanted[0] = -(2**63), 2**63 - 1, 0
            found = walk(kernel, table, leaps, ids, first, number + 1, across, wanted)
            for start, goals, reached, offsets in zip(ids, wanted.tolist(), *found, strict=True):
                live = [step for step in homes[start][across] if step >= first]
                places = [min(max(live.index(start) + goal, 0), len(live) - 1) for goal in goals]
                assert reached == [live[place] for place in places]
                assert offsets == [place - live.index(start) for place in places]
    assert leaps.any(axis=1).all()


@both
@pytest.mark.parametrize(("start", "goal"), [(0, 960), (999, -960)])
def test_a_long_way_is_walked_in_leaps_the_second_time(kernel, start, goal):
    table, leaps, ids = np.zeros((1000, 5), np.int64), np.zeros((2, 1000), np.int64), np.arange(1000)
    table[:, links.PREVIOUS], table[:, links.NEXT] = ids - 1, ids + 1
    for _ in range(2):
        found = walk(kernel, table, leaps, np.array([start]), 0, 1000, False, np.array([[goal]]))
        assert found == ([[start + goal]], [[goal]])
        table[:] = 0


@pytest.mark.parametrize("across", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_both_kernels_walk_alike_even_on_nonsense(across, seed):
    rng, ids, table = np.random.default_rng(seed), np.arange(250, 450), np.zeros((200, 5), np.int64)
    table[ids % 200] = np.column_stack([ids - 2, ids + 2, ids, ids, ids % 2])
    nonsense = [-(2**63), -1, 0, 260, 300, 449, 450, 2**63 - 1]
    table.ravel()[rng.integers(1000, size=4 + 30 * seed)] = rng.choice(nonsense, 4 + 30 * seed)
    wanted = rng.integers(-99, 99, (200, 3))
    found = [
        walk(kernel, table, np.zeros((2, 200), np.int64), ids, 250, 450, across, wanted) for kernel in (_native, links)
    ]
    assert found[0] == found[1] and 250 <= np.min(found[0][0]) <= np.max(found[0][0]) < 450
    strays = np.array([-(2**63), -1, 450, 2**63 - 1])
    assert not np.any(walk(_native, table, rng.choice(nonsense, (2, 200)), strays, 250, 450, across, wanted[:1])[1])


@both
@pytest.mark.parametrize("wrong", range(4))
def test_arrays_that_do_not_fit_are_refused(kernel, wrong):
    shapes = [(2, 10), (4, 3), (4, 3), (4, 3)]
    leaps, *rest = (np.zeros((rows - (at == wrong), size), np.int64) for at, (rows, size) in enumerate(shapes))
    with pytest.raises(ValueError, match="do not fit"):
        kernel.walk(np.zeros((10, 5), np.int64), leaps, np.arange(4), 0, 10, False, *rest)
