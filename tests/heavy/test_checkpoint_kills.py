import itertools

import numpy as np
from support.checkpoints import exactly
from support.disk import stopped_at, without_syncs

import memmapdict as md


def state(step):
    array = np.full(2, step)
    return {0: array, 1: array, "step": [None, step]}


@without_syncs()
def test_a_save_that_is_killed_leaves_the_old_state_or_the_new(tmp_path):
    def save(step):
        md.save(tmp_path / "ckpt", state(step), overwrite=True, backend="numpy", tied=True).close()

    found = []
    for number in itertools.count():
        save(0)
        stopped = stopped_at(number, lambda: save(1))
        found.append([exactly(state(0)), exactly(state(1))].index(exactly(md.load(tmp_path / "ckpt"))))
        if not stopped:
            break
    assert found == sorted(found) and {*found} == {0, 1}
