"""Moving along episodes: `steps_left`, `shift`, `offsets=`, `edge=` and `across=`."""

import itertools
import multiprocessing

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from support.replay import STEPS, Episodes, check_counted, counted, counting, episodes, step, transition_at

import memmapdict as md
from memmapdict import kernels
from memmapdict.kernels.links import NEXT

KEYS = ["obs", "next_obs", "action", "reward", "terminated", "truncated", "discount"]


class World:
    """A buffer that envs write at random, and its model. Some episodes are cut short, and some stay open."""

    def __init__(self, path, seed, capacity=40, ending=0.15):
        self.rng, self.ending = np.random.default_rng(seed), ending
        self.buffer = episodes(path, capacity, STEPS, envs=1 + seed % 4, prioritized=seed % 3 == 0, seed=seed)
        self.model, self.envs, self.seen = Episodes(capacity), [], {}

    def add(self, count):
        envs, rows = self.rng.integers(self.buffer.envs, size=count), []
        for env in envs.tolist():
            terminated, truncated, cut = (self.rng.random(3) < self.ending / 3).tolist()
            n = self.seen.get(env, 1) + 5 * cut
            self.seen[env] = n + 1 + 3 * (terminated or truncated)
            rows.append((n * 10 + env, (n + 1) * 10 + env, terminated, truncated))
            self.model.add(env, *rows[-1])
            self.envs.append(env)
        self.buffer.extend(step(*map(np.array, zip(*rows, strict=True))), env=envs)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def at(self, anchor, offset):
        """The id at this offset, or the nearest in the episode, and whether it is only that."""
        episode = self.model.steps[anchor]["episode"]
        place = episode.index(anchor) + offset
        return episode[min(max(place, 0), len(episode) - 1)], not 0 <= place < len(episode)

    def transition(self, number, n_step, frames, edge):
        wanted, episode = self.model.transition(number, n_step, 0.5, frames), self.model.steps[number]["episode"]
        before = self.model.steps[episode[0]]["n"] if edge == "repeat" else edge or 0
        return wanted | {key: [n or before for n in wanted[key]] for key in ("obs", "next_obs")}

    def check_eligible(self, eligible, *options):
        reader, live = self.buffer._reader(*options), self.model.live
        assert reader.all_eligible(live.start, live.stop).tolist() == eligible
        assert np.array(live)[reader.eligible(np.array(live), live.start, live.stop)].tolist() == eligible


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("capacity", "ending"), [(40, 0.15), (400, 0.01)])
def test_steps_left_and_shift_are_like_a_list(path, seed, capacity, ending):
    world = World(path, seed, capacity, ending)
    for _ in range(6):
        world.add(capacity // 2)
        ids = world.rng.choice(world.model.live, 30)
        lives = [[n for n in world.model.steps[i]["episode"] if n in world.model.live] for i in ids]
        places = [live.index(i) for live, i in zip(lives, ids, strict=True)]
        assert world.buffer.steps_left(ids).tolist() == [len(a) - 1 - b for a, b in zip(lives, places, strict=True)]
        steps = world.rng.integers(-capacity // 4, capacity // 4, (30, 3))
        wanted = [np.take(live, at + k, mode="clip").tolist() for live, at, k in zip(lives, places, steps, strict=True)]
        assert world.buffer.shift(ids[:, None], steps).tolist() == wanted


@pytest.mark.parametrize("seed", range(12))
def test_offsets_are_like_a_list(path, seed):
    world, drawn = World(path, seed), 0
    for _ in range(10):
        world.add(13)
        n_step, frames, edge = world.pick(1, 3), world.pick(1, 1, 3), world.pick(None, "repeat", 0, 1)
        named = {
            str(key): world.pick([-1, 0], range(3), [2, -3, 2], [1], [-2], range(0, 5, 2), [-50, 50])
            for key in world.rng.choice(KEYS, world.pick(0, 1, 2, 3), replace=False)
        }
        offsets = given = named
        if not named:
            given = world.pick(2, [-2, 1])
            offsets = dict.fromkeys(KEYS, range(2) if given == 2 else given)
        every = [0, *itertools.chain(*offsets.values())]
        back = min(*every, min(0, *offsets.get("obs", [0]), *offsets.get("next_obs", [0])) - frames + 1)
        eligible = [
            anchor
            for anchor in world.model.live
            if world.at(anchor, back)[0] in world.model.live
            and (edge is not None or not any(world.at(anchor, offset)[1] for offset in every))
        ]
        if not eligible:
            with pytest.raises(ValueError, match=r"no episode has|no step that"):
                world.buffer.sample(8, n_step, 0.5, frames, offsets=given, edge=edge)
            continue
        world.check_eligible(eligible, None, n_step, 0.5, frames, edge, False, given)
        batch = world.buffer.sample(8, n_step, 0.5, frames, offsets=given, edge=edge)
        assert ("is_pad" in batch) == (edge is not None) and set(batch["row_id"]) <= set(eligible)
        assert not named or edge is None or batch["is_pad"].keys() == named.keys()
        for (row, anchor), key in itertools.product(enumerate(batch["row_id"]), KEYS):
            found, wanted = batch[key]["n"] if key.endswith("obs") else batch[key], []
            steps = [world.at(anchor, offset) for offset in offsets.get(key, [0])]
            for number, padded in steps:
                value = np.ravel(world.transition(number, n_step, frames, edge)[key])
                wanted += [edge] * len(value) if padded and edge != "repeat" else value.tolist()
            assert found.shape == (8, *[len(steps)] * (key in offsets), *[frames] * (frames > 1 and "obs" in key))
            assert found[row].ravel().tolist() == wanted
            if edge is not None and key in offsets:
                assert (batch["is_pad"][key] if named else batch["is_pad"])[row].tolist() == [pad for _, pad in steps]
        drawn += 1
    assert drawn > 3


@pytest.mark.parametrize("seed", range(8))
def test_windows_are_like_a_list(path, seed):
    world = World(path, seed, ending=0.3)
    for _ in range(10):
        world.add(13)
        length, n_step, frames = world.pick(1, 2, 5, 12), world.pick(1, 3), world.pick(1, 3)
        edge, across, windows = world.pick(None, "repeat", 0, 7), world.pick(True, True, False), {}
        for start in world.model.live:
            stream = [n for n in range(start, len(world.envs)) if world.envs[n] == world.envs[start]]
            if len(stream) >= length and world.model.window(start, 1 if across else length, frames):
                windows[start] = stream[:length]
        if not windows:
            with pytest.raises(ValueError, match="no env has|no step" if across else "no episode has|no step"):
                world.buffer.sample_windows(6, length, n_step, 0.5, frames, edge=edge, across=across)
            continue
        world.check_eligible(list(windows), length, n_step, 0.5, frames, edge, across)
        batch = world.buffer.sample_windows(6, length, n_step, 0.5, frames, edge=edge, across=across)
        assert all(ids == windows[ids[0]] for ids in batch["row_id"].tolist())
        assert ("is_first" in batch) == across and "is_pad" not in batch
        for index, number in np.ndenumerate(batch["row_id"]):
            assert transition_at(batch, index) == world.transition(number, n_step, frames, edge)
            assert not across or batch["is_first"][index] == (world.model.steps[number]["episode"][0] == number)


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("case", ["fit", "few fit", "repeat", "across"])
def test_each_anchor_is_as_likely_as_its_priority(path, prioritized, case):
    """Two envs with episodes of 4 and 9 steps, of which the ids from 66 on are live."""
    buffer, ids = episodes(path, 150, envs=2, prioritized=prioritized, seed=1), np.arange(216)
    period = np.where(ids % 2, 9, 4)
    time = ids // 2 % period
    steps = {"obs": time, "reward": 0, "next_obs": time + 1, "terminated": time + 1 == period, "truncated": False}
    buffer.extend(steps, env=ids % 2)
    options, shares = {
        "fit": ({"offsets": {"obs": [-1, 0], "reward": 2}}, (ids >= 68) & (time >= 1) & (time + 1 < period)),
        "few fit": ({"offsets": [-4, 4]}, (ids >= 74) & (time == 4)),
        "repeat": ({"offsets": [-2, 20], "edge": "repeat"}, ids - 2 * np.minimum(time, 2) >= 66),
        "across": ({"length": 12, "across": True}, (ids >= 66) & (ids + 22 < 216)),
    }[case]
    if prioritized:
        buffer.update_priority(ids, 1 + ids % 5)
        shares = shares * (1 + ids % 5) ** 0.6
    drawn = next(buffer.batches(20_000, prefetch=0, **options))["row_id"].reshape(20_000, -1)[:, 0]
    counts, shares = np.bincount(drawn, minlength=216), shares / shares.sum()
    assert np.array_equal(counts > 0, shares > 0)
    assert chisquare(counts[shares > 0], shares[shares > 0] * 20_000).pvalue > 0.001


@pytest.fixture
def buffer(path):
    """Episodes with the observations 1 to 6 and 11 to 16. The first two steps were evicted."""
    buffer = md.EpisodeBuffer(path, 8, STEPS, seed=0)
    buffer.extend(counted(list(itertools.islice(counting(0), 10))))
    return buffer


def test_ids_come_in_any_form_and_go_back_as_the_backend_has_them(path, buffer):
    assert torch.equal(buffer.steps_left(torch.tensor([[2, 4], [5, 9]]).T), torch.tensor([[2, 4], [0, 0]]))
    assert torch.equal(buffer.shift(range(4, 7), torch.tensor(-1, dtype=torch.int8)), torch.tensor([3, 5, 5]))
    assert buffer.shift(3, [-(2**63), 2**63 - 1]).tolist() == [2, 4]
    assert buffer.shift(7, 1).shape == () and buffer.steps_left([]).shape == (0,)
    assert type(episodes(path).shift([2], 1)) is np.ndarray
    buffer.close()
    with pytest.raises(ValueError, match="closed"):
        buffer.steps_left(2)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda b: b.steps_left([5, 1]), IndexError, "id 1 was evicted"),
        (lambda b: b.shift([5, 10], -1), IndexError, "never had a row with the id 10"),
        (lambda b: b.shift(-1, 0), IndexError, "never had a row with the id -1"),
        (lambda b: b.shift(5, 0.5), TypeError, "k must be integers"),
        (lambda b: b.shift([5, 6], [1, 2, 3]), ValueError, r"\[2\] and k of shape \[3\]"),
        (lambda b: b.sample(1, offsets=6), ValueError, "the 6 steps that `offsets` span: the longest has 5"),
        (lambda b: b.sample(1, offsets=[2**40]), ValueError, "the longest has 5"),
        (lambda b: b.sample(1, offsets={"act": 2}), KeyError, "'act'.*action"),
        (lambda b: b.batches(1, offsets=[0.5]), TypeError, "must be ints"),
        (lambda b: b.sample(1, edge="wrap"), ValueError, "edge must be"),
        (lambda b: b.sample_windows(1, 2, edge=[0]), TypeError, "edge must be"),
        (lambda b: b.sample(1, frame_stack=2, edge=0.5), md.SchemaError, "cannot be filled"),
        (lambda b: b.batches(1, length=2, offsets=2), ValueError, "not both"),
        (lambda b: b.batches(1, across=True), ValueError, "needs a `length`"),
        (lambda b: b.sample_windows(1, 2, across="no"), TypeError, "True or False"),
        (lambda b: b.sample_windows(1, 9, across=True), ValueError, "no env can have 9"),
    ],
)
def test_mistakes_are_named(buffer, call, error, words):
    with pytest.raises(error, match=words):
        call(buffer)


@pytest.mark.parametrize(
    ("key", "options"), [("is_first", {"length": 1, "across": True}), ("is_pad", {"offsets": 1, "edge": 0})]
)
def test_a_field_is_never_hidden_by_a_key_that_is_added(path, key, options):
    buffer = episodes(path, 4)
    buffer.add({**step(1), key: True})
    with pytest.raises(md.SchemaError, match=key):
        buffer.batches(1, **options)


def test_offsets_that_were_changed_in_place_count(buffer):
    offsets = {"action": [0]}
    for size in (1, 2):
        assert buffer.sample(3, offsets=offsets)["action"].shape == (3, size)
        offsets["action"].append(1)


@pytest.mark.parametrize(
    "draw",
    [
        lambda b, **out: b.sample(16, 2, 0.5, 2, offsets={("obs", "n"): [-1, 0], "action": 3}, edge=-1, **out),
        lambda b, **out: b.sample(16, offsets=[0, 1], edge="repeat", **out),
        lambda b, **out: b.sample_windows(16, 6, frame_stack=2, edge=9, across=True, **out),
    ],
)
def test_out_gets_what_a_new_batch_would_have(buffer, draw):
    out, state = draw(buffer).apply(torch.zeros_like), buffer.state_dict()
    wanted = draw(buffer)
    buffer.load_state_dict(state)
    assert draw(buffer, out=out) is out and (out == wanted).all()


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_variable_leaves(path, backend):
    tokens, text = {"dtype": "int32", "shape": [None], "max_shape": [3]}, {"dtype": "str", "max_shape": [8]}
    schema = {**STEPS, "obs": tokens, "task": text}
    buffer = md.EpisodeBuffer(path, 8, schema, backend=backend, sampler=lambda ids, count, rng: np.zeros(count, int))
    seen = [np.arange(1, size, dtype=np.int32) for size in (2, 3, 4, 2)]
    buffer.extend({**step([1, 2, 3], truncated=[0, 1, 0]), "obs": seen[:3], "next_obs": seen[1:], "task": [*"abc"]})
    assert list(buffer.sample(2, offsets={"action": 2})["task"]) == ["a", "a"]
    assert list(buffer.sample_windows(2, 3, across=True)["task"]) == [["a", "b", "c"]] * 2
    assert list(buffer.sample(2, offsets=3, edge="repeat")["task"]) == [["a", "b", "b"]] * 2
    batch = buffer.sample(2, offsets=[-1, 0, 1], edge=0, pad=9)
    assert list(batch["task"]) == [["", "a", "b"]] * 2 and batch["obs"][1].tolist() == [[9, 9], [1, 9], [1, 2]]
    assert batch["next_obs"][1].tolist() == [[9, 9, 9], [1, 2, 9], [1, 2, 3]]


def test_a_window_that_is_overwritten_while_it_is_read_is_drawn_again(path, monkeypatch):
    schema, chosen = {**STEPS, "task": {"dtype": "str", "max_shape": [8]}}, iter([[1, 3], [4]])
    buffer = episodes(path, 5, schema, sampler=lambda *_: np.array(next(chosen)))
    buffer.extend({**step([1, 2, 3, 4, 5]), "task": [*"abcde"]})
    calls, walk = itertools.count(), kernels.walk

    def overtaken(*arguments):
        if next(calls) == 1:  # the first walk found that both steps can be drawn
            buffer.add({**step(6), "task": "f"})
        walk(*arguments)

    monkeypatch.setattr(kernels, "walk", overtaken)
    batch = buffer.sample(2, offsets=[-1, 0], edge="repeat")
    assert batch["task"] == [["d", "e"], ["c", "d"]] and not batch["is_pad"].any()


def test_damaged_links_are_named_and_never_padded_over(path):
    buffer = episodes(path, 8, STEPS, seed=0)
    buffer.extend(step([1, 2]))
    buffer._ring.arrays["links"][0, NEXT] = 2**62
    with pytest.raises(md.FormatError, match="links of the step with id 0 are damaged"):
        buffer.sample(4, offsets=2)


def write(path, env, stop):
    with episodes(path) as buffer:
        for n in counting(env * 10**9):
            buffer.add(counted(n), env=env)
            if stop.is_set():
                return


def test_beside_writers_that_turn_the_ring(path):
    buffer, stop = episodes(path, 64, STEPS, envs=2, seed=0), multiprocessing.Event()
    writers = [multiprocessing.Process(target=write, args=(path, env, stop)) for env in range(2)]
    for writer in writers:
        writer.start()
    try:
        buffer.wait(64, timeout=60)
        rounds, start = 0, buffer.row_ids.stop
        while (rounds := rounds + 1) < 100 or buffer.row_ids.stop < start + 3000:
            batch = buffer.sample(32, offsets={"obs": [-2, 0], "action": 3}, edge="repeat")
            n = batch["obs"]["n"][:, 1:]
            assert np.array_equal(batch["obs"]["wide"][:, 0, -1:], np.maximum(n - 2, n // 10 * 10 + 1))
            assert np.array_equal(batch["is_pad"]["obs"][:, :1], n % 10 < 3)
            padded, ahead = batch["is_pad"]["action"], n + np.arange(3)
            assert np.array_equal(-batch["action"], np.maximum.accumulate(ahead * ~padded, axis=1))

            windows = buffer.sample_windows(8, 7, 2, 0.5, 2, across=True)
            n = -windows["action"]
            assert np.array_equal(np.diff(n), np.where(n[:, :-1] % 10 == 5, 6, 1))
            assert np.array_equal(windows["is_first"], n % 10 == 1)
            check_counted(column(windows, 3), frames=2)
            try:
                ids = windows["row_id"][:, 1]
                left, goals = buffer.steps_left(ids), buffer.read(buffer.shift(ids, -1))["obs"]["n"]
            except IndexError as error:
                assert "was evicted" in str(error)
            else:
                assert (left == 5 - n[:, 1] % 10).all()
                assert np.isin(n[:, 1] - goals, [0, 1]).all()
    finally:
        stop.set()
        for writer in writers:
            writer.join()


def column(batch, at):
    return {key: column(leaf, at) if isinstance(leaf, dict) else leaf[:, at] for key, leaf in batch.items()}
