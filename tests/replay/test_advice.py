"""The advice of each message works."""

import os
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from support.disk import another_boot, load, patch_file
from support.replay import STEPS, check_tree, episodes, replay, step

import memmapdict as md

X = {"x": np.arange(3)}


def rows(path, **options):
    buffer = replay(path, 8, **options)
    buffer.extend(X)
    return buffer


def steps(path, capacity=8, **options):
    buffer = episodes(path, capacity, STEPS, **options)
    buffer.extend(step(range(3)), 0)
    return buffer


def weighing(row_ids, count, rng):
    return np.zeros(count, int), np.ones(count)


def weighted(path):
    def sampler(*arguments):
        return weighing(*arguments)

    sampler.weighted = True
    return replay(path, sampler=sampler)


def without_settings(path):
    rows(path).close()
    os.unlink(path / "@replay/settings.json")
    replay(path)


def with_bad_settings(path):
    rows(path).close()
    patch_file(path / "@replay/settings.json", 0, b"?")
    replay(path)


def with_bad_links(path):
    steps(path).close()
    np.load(path / "@replay/links.npy", mmap_mode="r+")[2, 2] = 10**6
    episodes(path)[:]


def cleared(path):
    assert load(path).read()["action"].tolist() == [0, -1, -2]
    (buffer := episodes(path)).clear()
    buffer.extend(step(range(3)))
    return buffer.sample(3)["action"]


def unpickled_late(path):
    sent = pickle.dumps(buffer := rows(path))
    buffer.snapshot(path.parent / "copy").snapshot(path, overwrite=True)
    pickle.loads(sent)


def second_writer(path):
    with steps(path, envs=2):
        episodes(path).add(step(5))


def prioritized(buffer, ids, priority):
    buffer.update_priority(ids, priority)
    return buffer.sample(3)["row_id"]


def windows(path):
    return episodes(path).sample_windows(3, 2)["row_id"]


#: The mistake, its message, and what follows the advice and so has three rows.
ADVICE = [
    (lambda p: md.save(p, X, backend="numpy") and replay(p, 8), "Open it with md.open", load),
    (lambda p: steps(p) and replay(p), "is an EpisodeBuffer. Open it with that class", episodes),
    (lambda p: rows(p) and replay(p, 9), "Leave capacity out", replay),
    (lambda p: replay(p), "making one needs a `capacity`", rows),
    (lambda p: rows(p, alpha=1), "Pass prioritized=True", lambda p: rows(p, alpha=1, prioritized=True)),
    (without_settings, "md.open still reads the rows", load),
    (with_bad_settings, "md.open still reads the rows", load),
    (with_bad_links, r"md.open still reads the steps, and clear\(\) drops them all", cleared),
    (unpickled_late, "Open it again", replay),
    (lambda p: replay(p, 8).sample(1), "Add rows first", lambda p: rows(p).sample(3)["x"]),
    (second_writer, "close the other handle", lambda p: episodes(p).extend(step(range(3)), 0)),
    (
        lambda p: steps(p, envs=2).extend(step(range(3))),
        "say with `env`",
        lambda p: episodes(p).extend(step(range(3)), 1),
    ),
    (lambda p: steps(p).sample_windows(3, 4), "the longest has 3. Ask for a shorter `length`", windows),
    (lambda p: steps(p).sample_windows(3, 9), "Ask for a shorter `length`", windows),
    (lambda p: steps(p, 2).sample(3, frame_stack=3), "stack fewer", lambda p: episodes(p).sample(3, 1, 1, 2)["action"]),
    (
        lambda p: prioritized(rows(p, prioritized=True), range(3), 0),
        "Add a small constant",
        lambda p: prioritized(replay(p), range(3), 1e-6),
    ),
    (
        lambda p: prioritized(steps(p, prioritized=True), windows(p), np.ones(3)),
        r"give row_id\[:, 0\]",
        lambda p: prioritized(episodes(p), windows(p)[:, 0], np.ones(3)),
    ),
    (lambda p: rows(p, sampler=weighing).sample(3), "set its `weighted`", lambda p: weighted(p).sample(3)["x"]),
    (
        lambda p: rows(p, schema=spaces.Discrete(3)),
        "a dict such as",
        lambda p: rows(p, schema={"x": spaces.Discrete(3)}),
    ),
    (
        lambda p: rows(p).sample(3, out={}),
        "has no 'x', 'row_id'. It needs every key of a sample, so give an earlier sample",
        lambda p: replay(p).sample(3, out=replay(p).sample(3))["x"],
    ),
]


@pytest.mark.parametrize(("mistake", "advice", "follow"), ADVICE, ids=[advice for _, advice, _ in ADVICE])
def test_advice_works(path, mistake, advice, follow):
    with pytest.raises((OSError, ValueError, KeyError, md.FormatError), match=advice):
        mistake(path)
    assert len(follow(path)) == 3


@pytest.mark.parametrize("backend", ["numpy", "torch"])
@pytest.mark.parametrize("kind", [md.ReplayBuffer, md.EpisodeBuffer])
def test_a_sample_is_added_without_the_keys_that_sampling_gave_it(path, kind, backend):
    buffer = kind(path, 8, prioritized=True, backend=backend)
    buffer.add(step(4))
    batch = buffer.sample(2)
    with pytest.raises(
        KeyError, match=r"Sampling adds it.*del batch\['row_id'\], batch\['priority_weight'\]"
    ) as caught:
        buffer.extend(batch)
    exec(caught.value.args[0].partition("first: ")[2], {"batch": batch})
    buffer.extend(batch)
    assert buffer[:]["action"].tolist() == [-4] * 3


def test_accepting_a_buffers_rows_after_a_power_loss_rebuilds_its_tree(path):
    buffer = rows(path, prioritized=True)
    buffer._ring.priorities.nodes[:] = 0
    with another_boot():
        with pytest.raises(md.FormatError, match="attach to the buffer and call its flush"):
            md.repair(path, drop_unflushed=True)
        with pytest.warns(RuntimeWarning, match="attach to the buffer and call its flush"):
            replay(path).flush()
        (found := replay(path)).sample(1)
    check_tree(found)
