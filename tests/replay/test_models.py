"""Both buffers against plain lists, through wraps, clears, snapshots and reopens."""

import shutil
import tempfile

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support import replay as made
from support.disk import without_syncs

import memmapdict as md

SETTINGS = settings(
    max_examples=25,
    stateful_step_count=30,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
RARELY = st.sampled_from([False] * 5 + [True])


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder, self.moves, self.priorities, self.highest = tempfile.mkdtemp(), 0, {}, 1.0
        self.path = f"{self.folder}/buffer"

    def teardown(self):
        shutil.rmtree(self.folder)

    def added(self, ids, count):
        assert ids == range(len(self.priorities), len(self.priorities) + count)
        self.priorities.update(dict.fromkeys(ids, self.highest))

    def check_weights(self, ids, weights):
        least = min(self.priorities[number] for number in self.live())
        assert np.allclose(weights, [(least / self.priorities[number]) ** (0.5 * 0.4) for number in ids])

    @precondition(lambda self: self.priorities and self.buffer.prioritized)
    @rule(changes=st.lists(st.tuples(st.integers(0, 12), st.sampled_from([0.5, 1.0, 3.0])), max_size=4))
    def update(self, changes):
        ids = [max(len(self.priorities) - 1 - back, 0) for back, _ in changes]
        self.buffer.update_priority(ids, [priority for _, priority in changes])
        for number, (_, priority) in zip(ids, changes, strict=True):
            if number in self.live():
                self.priorities[number], self.highest = priority, max(self.highest, priority)

    @rule(how=st.sampled_from(["reopen", "reopen", "snapshot", "clear"]))
    def upset(self, how):
        if how == "clear":
            self.buffer.clear()
            self.highest = 1.0
            self.cleared()
            return
        if how == "snapshot":
            self.moves += 1
            self.path = f"{self.folder}/{self.moves}"
            self.buffer.snapshot(self.path)
        self.buffer.close()
        self.buffer = type(self.buffer)(self.path, seed=0, backend="numpy")
        self.reopened()

    @invariant()
    def ids_agree(self):
        assert list(self.buffer.row_ids) == list(self.live())
        assert len(self.buffer) == len(self.live())
        if self.buffer.prioritized:
            made.check_tree(self.buffer)


class Rows(Machine):
    @initialize(capacity=st.integers(1, 11), prioritized=st.booleans(), varied=st.booleans(), told=st.booleans())
    def make(self, capacity, prioritized, varied, told):
        schema = made.VARIED if varied else made.DENSE if told else None
        options = {"prioritized": True, "alpha": 0.5} if prioritized else {}
        self.buffer, self.varied, self.first = made.replay(self.path, capacity, schema, seed=0, **options), varied, 0

    def live(self):
        return range(max(self.first, len(self.priorities) - self.buffer.capacity), len(self.priorities))

    def cleared(self):
        self.first = len(self.priorities)

    def reopened(self):
        if self.buffer.schema:
            assert made.numbers_in(md.open(self.path, backend="numpy").read()) == list(self.live())

    @rule()
    def add(self):
        number = self.buffer.add(made.row(len(self.priorities), self.varied))
        self.added(range(number, number + 1), 1)

    @rule(count=st.integers(0, 14))
    def extend(self, count):
        start = len(self.priorities)
        self.added(self.buffer.extend(made.rows(range(start, start + count), self.varied)), count)

    @invariant()
    def rows_agree(self):
        if not self.live():
            with pytest.raises(ValueError, match="empty"):
                self.buffer.sample(1)
            return
        assert made.numbers_in(self.buffer[:]) == list(self.live())
        batch = self.buffer.sample(6)
        assert made.numbers_in(batch) == batch["row_id"].tolist()
        assert set(batch["row_id"]) <= set(self.live())
        if self.buffer.prioritized:
            self.check_weights(batch["row_id"], batch["priority_weight"])


class Steps(Machine):
    @initialize(capacity=st.integers(1, 24), envs=st.integers(1, 3), prioritized=st.booleans())
    def make(self, capacity, envs, prioritized):
        options = {"prioritized": True, "alpha": 0.5} if prioritized else {}
        self.buffer = made.episodes(self.path, capacity, made.STEPS, envs, seed=0, **options)
        self.model, self.numbers = made.Episodes(capacity), 0

    def live(self):
        return self.model.live

    def cleared(self):
        self.model.cleared = len(self.model.steps)

    def reopened(self):
        self.model.ours.clear()

    def next_step(self, env, jump, terminated, truncated):
        self.numbers += 2
        last = self.model.latest.get(env)
        one = (self.numbers - 1 if jump or not last else last["following"], self.numbers, terminated, truncated)
        self.model.add(env, *one)
        return one

    @rule(
        plan=st.lists(st.tuples(st.integers(0, 2), RARELY, RARELY, RARELY), min_size=1, max_size=12), many=st.booleans()
    )
    def add(self, plan, many):
        envs = [env % self.buffer.envs for env, *_ in plan]
        steps = [self.next_step(env, *each[1:]) for env, each in zip(envs, plan, strict=True)]
        if many:
            self.added(self.buffer.extend(made.step(*zip(*steps, strict=True)), envs), len(plan))
            return
        for env, each in zip(envs, steps, strict=True):
            number = self.buffer.add(made.step(*each), env)
            self.added(range(number, number + 1), 1)

    @rule(length=st.integers(0, 4), n_step=st.integers(1, 4), frames=st.integers(1, 4))
    def sample(self, length, n_step, frames):
        def draw():
            if length:
                return self.buffer.sample_windows(12, length, n_step, 0.5, frames)
            return self.buffer.sample(12, n_step, 0.5, frames)

        eligible = [start for start in self.live() if self.model.window(start, length or 1, frames)]
        if not eligible:
            with pytest.raises(ValueError, match=r"empty|no episode|no step"):
                draw()
            return
        reader = self.buffer._reader(length or None, n_step, 0.5, frames)
        live = self.live()
        assert sorted(reader.all_eligible(live.start, live.stop)) == eligible
        assert np.array(live)[reader.eligible(np.array(live), live.start, live.stop)].tolist() == eligible
        batch = draw()
        windows = batch["row_id"].reshape(12, -1)
        for ids in windows.tolist():
            assert ids == self.model.window(ids[0], length or 1, frames)
        for index, number in np.ndenumerate(batch["row_id"]):
            assert made.transition_at(batch, index) == self.model.transition(number, n_step, 0.5, frames)
        if self.buffer.prioritized:
            self.check_weights(windows[:, 0], batch["priority_weight"].reshape(12, -1)[:, -1])

    @invariant()
    def steps_agree(self):
        batch = self.buffer[:]
        for position, number in enumerate(self.live()):
            wanted = self.model.transition(number, 1, 1, 1)
            del wanted["discount"]
            assert made.transition_at(batch, position) == wanted


@pytest.mark.parametrize("machine", [Rows, Steps])
def test_a_buffer_is_like_a_list(machine):
    with without_syncs():
        run_state_machine_as_test(machine, settings=SETTINGS)
