"""The episodes of a store go into an `EpisodeBuffer` whole and apart, or not at all."""

import itertools
import tracemalloc

import numpy as np
import pytest
from support.disk import plain, start
from support.replay import STEPS, check_counted, counted, counting, episodes, step
from support.tracer import die, killed

import memmapdict as md
from memmapdict.replay import step_blocks
from memmapdict.replay.step_writer import StepWriter

#: The last two would pass for one episode.
NUMBERS, EPISODE = [1, 2, 3, 4, 5, 11, 21, 22, 23, 24], [0, 0, 0, 0, 0, 1, 2, 2, 3, 3]


@pytest.fixture(params=[1, 3, 100])
def block(request, monkeypatch):
    monkeypatch.setattr(step_blocks, "_BLOCK_STEPS", request.param)


def stored(path, backend="numpy", **changes):
    return md.save(path.parent / "store", {**counted(NUMBERS), "episode": EPISODE, **changes}, backend=backend)


@pytest.mark.parametrize("schema", [None, STEPS])
def test_each_episode_is_whole_and_apart(path, block, schema):
    eb = episodes(path, 20, schema)
    assert eb.extend(stored(path, "torch" if schema else "numpy").episodes()) == range(10)
    eb.add(counted(25))
    truncated = np.isin(range(11), [5, 7, 9])
    assert plain(eb[:]) == plain({**counted([*NUMBERS, 25]), "truncated": truncated})
    assert eb.steps_left(eb.row_ids).tolist() == [4, 3, 2, 1, 0, 0, 1, 0, 1, 0, 0]
    check_counted(eb.sample(50, 3, 0.5))


def test_chosen_episodes_go_to_one_env_with_one_priority(path):
    eb, source = episodes(path, 20, envs=2, prioritized=True, alpha=1), stored(path).episodes()
    eb.extend(counted([22, 22]))
    assert eb.extend(source.subset([3, 1]), env=1, priority=0) == range(2, 5)
    assert eb.extend(source[:0]) == range(5, 5)
    eb.add(counted(23))
    assert eb[:]["action"].tolist() == [-22, -22, -23, -24, -11, -23]
    assert eb[:]["truncated"].tolist() == [False, True, False, True, True, False]
    assert set(eb.sample(99)["row_id"]) == {0, 1, 5}


def test_the_env_is_left_free_unless_it_was_the_handles_own(path):
    loader, source = episodes(path, 40), stored(path).episodes()
    loader.extend(source)
    with episodes(path) as actor:
        actor.add(counted(1))
        with pytest.raises(PermissionError, match="has a live writer"):
            loader.extend(source)
        actor.extend(source)
        with pytest.raises(PermissionError, match="has a live writer"):
            loader.add(counted(1))
    assert len(loader) == 21


def test_the_key_episode_is_kept_by_a_buffer_that_has_it_and_flags_may_be_left_out(path):
    eb = episodes(path, 6, {**STEPS, "episode": "int16", "truncated": "float32[1]"})
    assert eb.extend(stored(path).episodes().exclude("terminated", "truncated")) == range(10)
    assert eb[:]["episode"].tolist() == EPISODE[4:]
    assert (eb[:]["truncated"].ravel().tolist(), eb[:]["terminated"].any()) == ([1, 1, 0, 1, 0, 1], False)


def test_observations_that_vary_in_size(path, block):
    obs, following = ["a", "bb", "", "x"], ["bb", "", "c", "yy"]
    store = md.save(path.parent / "store", {"obs": obs, "next_obs": following, "reward": [1, 2, 3, 4]})
    eb = episodes(path, 9, {**{key: STEPS[key] for key in list(STEPS)[2:]}, "obs": {"dtype": "str", "max_shape": [2]}})
    with pytest.raises(md.SchemaError, match="episode 0, step 2: 'next_obs' is not the next step's 'obs'"):
        eb.extend(store.episodes(ends=[4]))
    eb.extend(store.episodes(ends=[3, 4]))
    assert (eb[:]["obs"], eb[:]["next_obs"], eb[:]["truncated"].tolist()) == (obs, following, [0, 0, 1, 1])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"terminated": np.arange(10) == 8}, r"episode 3, step 0: 'terminated' is set before.*episodes\(ends="),
        ({"truncated": np.arange(10) == 2}, "episode 0, step 2: 'truncated' is set before"),
        ({"next_obs": step(NUMBERS, [2, 3, 4, 5, 6, 12, 22, 23, 7, 25])["next_obs"]}, "episode 3, step 0.*next step's"),
        ({"action": np.append(np.zeros(9), 0.5)}, "'action'"),
    ],
)
def test_a_fault_anywhere_adds_nothing(path, block, changes, words):
    eb = episodes(path, 20, STEPS)
    with pytest.raises(md.SchemaError, match=words):
        eb.extend(stored(path, **changes).episodes())
    assert eb.row_ids.stop == 0


def test_what_is_no_set_of_episodes_for_this_buffer(path):
    eb, source = episodes(path, 4), stored(path, truncated=np.arange(10) == 8).episodes()
    for given, options, error, words in [
        (source, {}, ValueError, "episode 0 has 5 steps.*capacity is 4"),
        (source[1:], {}, md.SchemaError, "episode 2, step 0"),
        (source[1:].exclude("next_obs"), {}, md.SchemaError, "these episodes lack next_obs"),
        (source[1:], {"mask": [True] * 3}, TypeError, "no mask"),
        (source[1:], {"env": 1}, IndexError, "no env 1"),
    ]:
        with pytest.raises(error, match=words):
            eb.extend(given, **options)
    assert eb.schema is None


def test_a_kill_leaves_step_blocks(path, monkeypatch):
    monkeypatch.setattr(step_blocks, "_BLOCK_STEPS", 7)
    eb, source = episodes(path, 20, STEPS), stored(path).episodes()

    def load():
        real = StepWriter.append
        StepWriter.append = lambda *arguments: (real(*arguments), die())
        eb.extend(source)

    assert killed(start(load))
    assert (len(eb), eb[-1]["truncated"]) == (6, True)


def test_memory_is_bounded(path, monkeypatch):
    monkeypatch.setattr(step_blocks, "_BLOCK_BYTES", 1 << 17)
    numbers = np.fromiter(itertools.islice(counting(0), 5000), np.int64)
    store, eb = md.save(path.parent / "store", counted(numbers), backend="numpy"), episodes(path, 5000)
    source = store.episodes(ends="terminated")
    tracemalloc.start()
    eb.extend(source)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < store.nbytes / 4
    check_counted(eb[:])


@pytest.mark.parametrize(
    "names",
    [
        ["observations", "next_observations", "actions", "rewards", "terminals", "timeouts"],
        ["observation", ("next", "observation"), "action", ("next", "reward"), ("next", "terminated"), "truncated"],
    ],
)
def test_other_libraries_names_are_taken(path, names):
    t = np.arange(5)
    values = [{"x": t}, {"x": t + 1}, -t, t / 2, t == 1, t == 4]
    store = md.save(path.parent / "store", {"episode": t > 1, **dict(zip(names, values, strict=True))})
    eb = md.EpisodeBuffer(path, 10, backend="numpy")
    for _ in range(2):
        ids = eb.extend(store.episodes(ends=[2]))
    ours = ["obs", "next_obs", "action", "reward", "terminated", "truncated"]
    assert plain(eb.read(ids)) == plain(dict(zip(ours, values, strict=True)))


def test_a_buffer_that_was_made_with_another_name_keeps_it(path):
    eb, step = md.EpisodeBuffer(path, 10), {**counted(1), "actions": 5}
    eb.add(step)
    eb.extend(md.save(path.parent / "store", {**counted([7]), "actions": [6]}).episodes(ends=[]))
    assert eb[:]["actions"].tolist() == [5, 6]


def test_done_is_not_taken_for_truncated_without_a_word(path):
    t = np.arange(3)
    store = md.save(path.parent / "store", {"obs": t, "next_obs": t + 1, "reward": t / 2, "done": t == 2})
    with pytest.warns(RuntimeWarning, match=r"rename_key_\('done', 'terminated'\)"):
        md.EpisodeBuffer(path, 10).extend(store.episodes(ends="done"))
    eb = md.EpisodeBuffer(path.parent / "second", 10)
    eb.extend(store.rename_key_("done", "terminated").episodes(ends="terminated"))
    assert eb[:]["terminated"].tolist() == [False, False, True]


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_near_misses_say_what_to_pass(path, backend):
    source, eb = stored(path, backend).episodes(), md.EpisodeBuffer(path, 20)
    for _ in range(2):  # with no schema, and with one
        with pytest.raises(md.SchemaError, match=r"episodes\.subset\(index\)"):
            eb.extend(source[[0, 1]])
        assert len(eb.extend(source.subset([0, 1]))) == 6
    with pytest.raises(md.SchemaError, match=r"Pass md\.EpisodeBuffer\(path\) itself"):
        eb.extend(md.open(path).episodes())
