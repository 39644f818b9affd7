"""Which leaves get a dictionary, and when."""

import tracemalloc

import numpy as np
import pytest
from support.coders import coded, game_frames, no_sizes

from memmapdict.compression import zstd

FRAME = coded("uint8", (32, 32))


def gain(field, values, sizes, dictionary):
    return len(zstd.encode(field, values, sizes)[0]) / len(zstd.encode(field, values, sizes, dictionary)[0])


def test_rows_that_come_one_by_one_give_one_dictionary():
    trainer, frames = zstd.Trainer(FRAME, 10**6), game_frames(2200)
    given = {row: found for row, frame in enumerate(frames) if (found := trainer.offer(frame.tobytes(), no_sizes(1)))}
    assert list(given) == [1999]
    assert trainer.done
    assert gain(FRAME, frames[2000:], no_sizes(200), given[1999]) > 8
    assert zstd.Trainer(FRAME, None).offer(frames[:2000], no_sizes(2000)).data == given[1999].data


def test_one_large_write_is_enough_and_is_sampled_throughout():
    field, frames = coded("uint8", (84, 84)), np.concatenate([game_frames(600, seed, 84) for seed in range(3)])
    dictionary = zstd.Trainer(field, None).offer(frames, no_sizes(1800))
    assert len(dictionary.data) <= 2**16 + 8
    assert all(gain(field, part, no_sizes(600), dictionary) > 8 for part in np.split(frames, 3))


@pytest.mark.parametrize(("capacity", "writes"), [(10**6, 1000), (32000, 200), (160, 10)])
def test_a_ring_of_many_envs_waits_and_learns_from_all_of_them(capacity, writes):
    trainer, step = zstd.Trainer(FRAME, capacity), np.concatenate([game_frames(1, seed) for seed in range(16)])
    *early, dictionary = [trainer.offer(step, no_sizes(16)) for _ in range(writes)]
    assert not any(early)
    assert gain(FRAME, step, no_sizes(16), dictionary) > 4


def test_short_texts_get_one():
    rng, things = np.random.default_rng(0), ["red block", "blue cup", "wooden spoon", "top drawer", "green plate"]
    texts = [f"Pick up the {a} and put it next to the {b}.".encode() for a, b in rng.choice(things, (2500, 2))]
    field, sizes = coded("str", ()), np.array([[len(text)] for text in texts])
    assert gain(field, b"".join(texts), sizes, zstd.Trainer(field, None).offer(b"".join(texts), sizes)) > 2


def test_floats_are_learnt_as_they_are_stored():
    field, rows = coded("float32", (256,)), np.tile(np.random.default_rng(0).random(256, np.float32), (200, 1))
    rows[:, 0] = np.arange(200)
    assert gain(field, rows, no_sizes(200), zstd.Trainer(field, 200).offer(rows, no_sizes(200))) > 5


@pytest.mark.parametrize(
    ("size", "rows", "capacity"), [(256, 2000, None), (1, 70000, None), (200_000, 20, None), (1024, 5, 5), (0, 50, 50)]
)
def test_it_gives_up_where_none_can_pay(size, rows, capacity):
    trainer = zstd.Trainer(coded("uint8", (size,)), capacity)
    assert trainer.offer(np.random.default_rng(0).bytes(size * rows), no_sizes(rows)) is None
    assert trainer.done
    assert not trainer._sample


def test_a_dictionary_must_save_more_than_its_own_size():
    field, rows = coded("uint8", (1024,)), np.zeros((2000, 1024), np.uint8)
    rows[:, :50] = np.random.default_rng(0).integers(1, 256, (2000, 50))
    rows[:, :20] = rows[0, :20]
    assert zstd.Trainer(field, 20000).offer(rows, no_sizes(2000))
    small, growing = zstd.Trainer(field, 2000), zstd.Trainer(field, None)
    assert (small.offer(rows, no_sizes(2000)), small.done) == (None, True)
    assert (growing.offer(rows, no_sizes(2000)), growing.done) == (None, False)
    assert any(growing.offer(rows, no_sizes(2000)) for _ in range(20))


def test_the_sample_is_bounded():
    trainer, row = zstd.Trainer(coded("uint8", (100_000,)), None), bytes(100_000)
    tracemalloc.start()
    given = [trainer.offer(row, no_sizes(1)) for _ in range(500)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert not any(given)
    assert peak < 6 << 20
