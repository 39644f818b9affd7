"""Chi-squared tests of what is drawn, and the native kernels against those in NumPy."""

import numpy as np
import pytest
from scipy.stats import chisquare
from support.replay import check_tree, episodes, replay

from memmapdict import kernels
from memmapdict.kernels import links as numpy_links
from memmapdict.kernels import sumtree
from memmapdict.replay.transitions import Transitions


def assert_drawn_as(ids, shares):
    """With these many draws, it would notice if the shares were off by a tenth, this way and that."""
    counts = np.bincount(ids, minlength=len(shares))
    assert len(counts) == len(shares) and not counts[shares == 0].any()
    counts, shares = counts[shares > 0], shares[shares > 0]
    assert chisquare(counts, shares / shares.sum() * len(ids)).pvalue > 0.001
    off = shares * (1 + 0.1 * (-1) ** np.arange(len(shares)))
    assert chisquare(counts, off / off.sum() * len(ids)).pvalue < 1e-6


@pytest.mark.parametrize("alpha", [None, 0, 0.6, 1])
@pytest.mark.parametrize("count", [37, 250])
def test_rows(path, alpha, count):
    buffer = replay(path, 100, prioritized=alpha is not None, alpha=alpha, beta=0.5, seed=1)
    buffer.extend({"x": np.arange(count)})
    shares, live = np.zeros(count), np.array(buffer.row_ids)
    shares[live] = 1
    if alpha is not None:
        buffer.update_priority(np.arange(count), priorities := np.random.default_rng(0).uniform(0.2, 5, count))
        shares *= priorities**alpha
    batch = buffer.sample(60_000)
    assert_drawn_as(batch["x"], shares)
    if alpha is not None:
        weights = (len(live) * shares[batch["x"]] / shares.sum()) ** -0.5
        assert np.allclose(batch["priority_weight"], weights / weights.max())


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize(("length", "frames", "size"), [(1, 1, 2000), (1, 4, 2000), (3, 2, 100), (8, 1, 2000)])
def test_steps_and_windows(path, prioritized, length, frames, size):
    """Two envs with episodes of 4 and 9 steps. Small batches are made up by drawing again, large ones from a list."""
    buffer = episodes(path, 150, envs=2, prioritized=prioritized, seed=1)
    ids = np.arange(216)
    period = np.where(ids % 2, 9, 4)
    time = ids // 2 % period
    steps = {"obs": time, "reward": 0, "next_obs": time + 1, "terminated": time + 1 == period, "truncated": False}
    buffer.extend(steps, env=ids % 2)
    shares = 1.0 * (ids - 2 * np.minimum(time, frames - 1) >= 66) * (time + length <= period)
    if prioritized:
        buffer.update_priority(ids, 1 + ids % 5)
        shares *= (1 + ids % 5) ** 0.6
    drawn = [buffer.sample_windows(size, length, frame_stack=frames)["row_id"][:, 0] for _ in range(20_000 // size)]
    assert_drawn_as(np.concatenate(drawn), shares)


def test_sums_do_not_drift(path):
    buffer, rng = replay(path, 1000, prioritized=True, alpha=1), np.random.default_rng(0)
    buffer.extend({"x": np.arange(1000)})
    for _ in range(50):
        buffer.update_priority(rng.integers(1000, size=300), 10 ** rng.uniform(-30, 30, 300))
    buffer.update_priority(range(1000), 2.0**-100)
    check_tree(buffer)
    assert len(set(buffer.sample(30_000)["x"])) == 1000


def test_the_cost_of_a_sample_does_not_grow_with_the_capacity(path, monkeypatch):
    buffer, time = episodes(path, 20_000, seed=0), np.arange(20_000) % 50
    buffer.extend({"obs": time, "reward": 0, "next_obs": time + 1, "terminated": time == 49, "truncated": False})
    followed, follow = [], kernels.follow
    monkeypatch.setattr(kernels, "follow", lambda links, ids, *rest: (followed.extend(ids), follow(links, ids, *rest)))
    monkeypatch.setattr(Transitions, "all_eligible", None)
    buffer.sample_windows(8, 32, n_step=3, frame_stack=4)
    assert len(followed) < 200


@pytest.mark.parametrize("capacity", [1, 8, 9, 64, 65, 5000])
def test_both_trees_give_the_same_bits(capacity):
    results = []
    for kernel in (kernels, sumtree):
        rng, leaves = np.random.default_rng(capacity), np.zeros(sumtree.padded(capacity))
        nodes = np.zeros(sumtree.node_count(len(leaves)))
        for count in (0, 1, 700, 30):
            values = 10 ** rng.uniform(-3, 3, count) * (rng.random(count) > 0.2)
            assert kernel.tree_values(values, 0.6, 1e9) == count
            kernel.tree_set(leaves, nodes, rng.integers(capacity, size=count), values)
        points, ids, weights = np.append(rng.random(598), [0, 1 - 2**-53]), np.zeros(600, int), np.zeros(600, "f4")
        kept = kernel.tree_draw(leaves, nodes, 13, 13 + capacity * 7 // 8, capacity, 0.4, points, ids, weights)
        results.append([array.tobytes() for array in (leaves, nodes, ids[:kept], weights[:kept])])
        kernel.even_draw(2**60, 2**60 + capacity, np.append(rng.random(598), [0, 1 - 2**-53]), ids)
        assert ids[-2:].tolist() == [2**60, 2**60 + capacity - 1]
        results[-1].append(ids.tobytes())
        with pytest.raises(IndexError):
            kernel.tree_set(leaves, nodes, np.array([len(leaves)]), np.ones(1))
        with pytest.raises(ValueError, match="do not fit"):
            kernel.tree_set(leaves, nodes[1:], np.array([0]), np.ones(1))
    assert results[0] == results[1]


@pytest.mark.parametrize("behind", [0, 3])
def test_both_kernels_follow_links_alike_even_on_nonsense(behind):
    rng, ids = np.random.default_rng(0), np.arange(50, 90)
    links = np.zeros((40, 5), np.int64)
    links[ids % 40, :3] = np.column_stack([ids - 2, ids + 2, ids])
    links.ravel()[rng.integers(200, size=30)] = rng.choice([-(2**62), -1, 0, 60, 70, 2**62], 30)
    results = []
    for kernel in (kernels, numpy_links):
        places, found = np.empty((40, 9), np.int64), np.empty((4, 40), np.int64)
        kernel.follow(links, ids, 50, 90, behind, places, found)
        results.append([places.tolist(), found.tolist()])
        parts = [np.empty(shape, np.int64) for shape in [(2, 40, 3, behind + 1), (6 - behind, 40, 3), (40, 3), (40, 3)]]
        results[-1].append(kernel.arrange(places, found, 50, 40, 80, (3, 6 - behind, behind + 1), *parts))
        results[-1] += [array.tolist() for array in (found, *parts)]
        with pytest.raises(ValueError, match="do not fit"):
            kernel.follow(links, ids, 50, 90, 8, places, found)
    assert results[0] == results[1]
