"""SIGKILL at random moments, as many times as `KILLS` says."""

import itertools
import os
import random
import shutil
import struct

import pytest
from support.compressed_stores import make, rows, training_after, using_dictionary, writer
from support.disk import (
    kill_two,
    kill_writers,
    load,
    lock_is_free,
    plain,
    replica,
    stopped_at,
    without_syncs,
)

import memmapdict as md

KILLS, EACH = int(os.environ.get("KILLS", "100")), 20


@pytest.mark.parametrize("seed", range(1, 1 + -(-KILLS // EACH)))
def test_killed_writers_lose_no_row_tear_none_and_block_nobody(tmp_path_factory, seed):
    assert kill_writers(tmp_path_factory.getbasetemp() / "killed", seed, EACH) > 0


#: An overwrite gives the row with a number the compressed leaves of that number plus this.
AGAIN = 1_000_000_000


def overwrite(store, places):
    batch = rows((store["id"][places] - 1 + AGAIN).tolist())
    store.select("frame", "text")[places] = {key: batch[key] for key in ("frame", "text")}


def check_whole(path):
    """The numbers of the rows, and those whose compressed leaves are both overwritten. Each is the old or the new."""
    assert lock_is_free(path)
    md.verify(path)
    batch = load(path).read()
    numbers = (batch["id"] - 1).tolist()
    old, new, overwritten = rows(numbers), rows([number + AGAIN for number in numbers]), set(numbers)
    for key in ("frame", "text"):
        for number, row, before, after in zip(numbers, batch[key], old[key], new[key], strict=True):
            if plain(row) != plain(after):
                assert plain(row) == plain(before), "a row is torn"
                overwritten.discard(number)
    return numbers, overwritten


@pytest.mark.parametrize("seed", range(-(-KILLS // EACH)))
def test_killed_writers_of_compressed_rows(tmp_path, seed):
    """Two at a time, which race to train the dictionary of a store that is new every few turns."""
    chance, message, path = random.Random(seed), struct.Struct("3q"), tmp_path / "store"

    def work(pipe, first):
        own, store = random.Random(first + seed), writer(path)
        with training_after(40):
            for number in itertools.count(first, 10):
                store.extend(rows(range(number, number + (count := own.choice([1, 10, 10])))))
                os.write(pipe, message.pack(number, count, False))
                if own.random() < 0.3:
                    overwrite(store, [place := own.randrange(len(store))])
                    os.write(pipe, message.pack(store["id"][place] - 1, 1, True))

    for turn in range(0, EACH, 2):
        if turn % 4 == 0:
            shutil.rmtree(path, ignore_errors=True)
            kept, _ = check_whole(make(path, 0))
        reports = kill_two(work, turn, message, chance, 0.03)
        numbers, overwritten = check_whole(path)
        assert numbers[: len(kept)] == kept
        for first, count, again in reports:
            assert set(range(first, first + count)) <= (overwritten if again else set(numbers))
        kept = numbers


@pytest.mark.parametrize("change", ["extend", "overwrite"])
def test_a_writer_killed_at_any_step_of_the_write_that_brings_the_dictionary(tmp_path, change):
    model, path, outcomes = make(tmp_path / "model", 50), tmp_path / "store", set()

    def work():
        store = writer(path)
        store.extend(rows(range(50, 100))) if change == "extend" else overwrite(store, list(range(50)))

    with without_syncs(), training_after(40):
        for step in itertools.count():
            replica(model, path)
            stopped = stopped_at(step, work)
            numbers, _ = check_whole(path)
            assert numbers in (list(range(50)), list(range(100)))
            assert md.repair(path) == []
            outcomes.add((os.path.getsize(path / "frame@dictionary.npy") > 4097, bool(using_dictionary(path))))
            with writer(path) as store:
                store.extend(rows(range(200, 250)))
            assert check_whole(path)[0] == [*numbers, *range(200, 250)]
            assert using_dictionary(path)
            shutil.rmtree(path)
            if not stopped:
                break
    assert outcomes == {(False, False), (True, False), (True, True)}
