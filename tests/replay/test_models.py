"""Both buffers against plain lists, through wraps, updates, limits, clears, snapshots and reopens."""

import functools
import math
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
#: `samples_per_insert`, `min_size` and `slack`.
LIMITS = st.none() | st.tuples(st.sampled_from([0.5, 2, 4]), st.integers(1, 4), st.integers(0, 9))
#: Ids, counted back from the newest.
BACKS = st.lists(st.integers(0, 14), max_size=5)


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder, self.moves, self.priorities, self.highest = tempfile.mkdtemp(), 0, {}, 1.0
        self.path = f"{self.folder}/buffer"

    def teardown(self):
        shutil.rmtree(self.folder)

    def options(self, capacity, prioritized, limit):
        self.limit, self.sampled = limit and (limit[0], min(limit[1], capacity), limit[2]), 0
        limits = dict(zip(("samples_per_insert", "min_size", "slack"), self.limit or (), strict=False))
        return {"seed": 0, "timeout": 0, **limits, **({"prioritized": True, "alpha": 0.5} if prioritized else {})}

    def waits(self, adding):
        if not self.limit:
            return False
        ratio, min_size, slack = self.limit
        if len(self.live()) < min_size:
            return not adding
        owed = (len(self.priorities) - min_size) * ratio - self.sampled
        return owed >= slack * ratio if adding else owed < -slack * ratio

    def held_back(self, call, adding):
        """Whether the limit holds this call back. If not, it is left to be made."""
        if waits := self.waits(adding):
            assert not self.waits(not adding), "each side waits for the other"
            with pytest.raises(TimeoutError):
                call()
        return waits

    def recent(self, backs):
        return [max(len(self.priorities) - 1 - back, 0) for back in backs]

    @precondition(lambda self: self.priorities)
    @rule(backs=BACKS)
    def read(self, backs):
        if evicted := set(ids := self.recent(backs)) - set(self.live()):
            with pytest.raises(IndexError, match=f"id {min(evicted)} was evicted"):
                self.buffer.read(ids)
        else:
            self.check_rows(self.buffer.read(ids), ids)

    def added(self, ids, count):
        assert ids == range(len(self.priorities), len(self.priorities) + count)
        self.priorities.update(dict.fromkeys(ids, self.highest))

    def check_weights(self, ids, weights):
        least = min(self.priorities[number] for number in self.live())
        assert np.allclose(weights, [(least / self.priorities[number]) ** (0.5 * 0.4) for number in ids])

    @precondition(lambda self: self.priorities and self.buffer.prioritized)
    @rule(changes=st.lists(st.tuples(st.integers(0, 12), st.sampled_from([0.5, 1.0, 3.0])), max_size=4))
    def update_priority(self, changes):
        ids = self.recent(back for back, _ in changes)
        self.buffer.update_priority(ids, [priority for _, priority in changes])
        for number, (_, priority) in zip(ids, changes, strict=True):
            if number in self.live():
                self.priorities[number], self.highest = priority, max(self.highest, priority)

    @rule(how=st.sampled_from(["reopen", "reopen", "snapshot", "clear"]))
    def upset(self, how):
        if how == "clear":
            self.buffer.clear()
            self.highest, self.sampled = 1.0, self.limit and math.ceil(len(self.priorities) * self.limit[0])
            self.cleared()
            return
        if how == "snapshot":
            self.moves += 1
            self.path = f"{self.folder}/{self.moves}"
            self.buffer.snapshot(self.path)
        self.buffer.close()
        self.buffer = type(self.buffer)(self.path, seed=0, backend="numpy", timeout=0)
        self.reopened()

    @invariant()
    def ids_agree(self):
        assert list(self.buffer.row_ids) == list(self.live())
        assert len(self.buffer) == len(self.live())
        if self.buffer.prioritized:
            made.check_tree(self.buffer)


class Rows(Machine):
    @initialize(
        capacity=st.integers(1, 11),
        prioritized=st.booleans(),
        varied=st.sampled_from(list(made.SCHEMAS)),
        told=st.booleans(),
        limit=LIMITS,
    )
    def make(self, capacity, prioritized, varied, told, limit):
        schema = made.SCHEMAS[varied] if varied or told else None
        self.buffer = made.replay(self.path, capacity, schema, **self.options(capacity, prioritized, limit))
        #: The number of each row that was updated. Any other's is its id.
        self.varied, self.first, self.numbers = varied, 0, {}

    def check_rows(self, batch, ids):
        assert made.numbers_in(batch) == [self.numbers.get(number, number) for number in ids]

    def live(self):
        return range(max(self.first, len(self.priorities) - self.buffer.capacity), len(self.priorities))

    def cleared(self):
        self.first = len(self.priorities)

    def reopened(self):
        if self.buffer.schema:
            self.check_rows(md.open(self.path, backend="numpy").read(), self.live())

    @rule()
    def add(self):
        add = functools.partial(self.buffer.add, made.row(len(self.priorities), self.varied))
        if not self.held_back(add, adding=True):
            self.added(range(number := add(), number + 1), 1)

    @rule(count=st.integers(0, 14))
    def extend(self, count):
        start = len(self.priorities)
        extend = functools.partial(self.buffer.extend, made.rows(range(start, start + count), self.varied))
        if not (count and self.held_back(extend, adding=True)):
            self.added(extend(), count)

    @precondition(lambda self: self.priorities)
    @rule(backs=BACKS, start=st.integers(1000, 1003))
    def update(self, backs, start):
        ids, numbers = self.recent(backs), range(start, start + len(backs))
        self.buffer.update(ids, made.rows(numbers, self.varied))
        self.numbers.update(zip(ids, numbers, strict=True))

    @invariant()
    def rows_agree(self):
        if self.live():
            self.check_rows(self.buffer[:], self.live())
        if self.held_back(lambda: self.buffer.sample(6), adding=False):
            return
        if not self.live():
            with pytest.raises(ValueError, match="empty"):
                self.buffer.sample(1)
            return
        batch = self.buffer.sample(6)
        self.sampled = self.limit and self.sampled + 6
        self.check_rows(batch, batch["row_id"])
        assert set(batch["row_id"]) <= set(self.live())
        if self.buffer.prioritized:
            self.check_weights(batch["row_id"], batch["priority_weight"])


class Steps(Machine):
    @initialize(
        capacity=st.integers(1, 24),
        envs=st.integers(1, 3),
        prioritized=st.booleans(),
        limit=LIMITS,
        codec=st.sampled_from([None, "zstd", "png"]),
    )
    def make(self, capacity, envs, prioritized, limit, codec):
        schema, self.framed = (made.framed_steps(codec), made.framed) if codec else (made.STEPS, dict)
        self.buffer = made.episodes(self.path, capacity, schema, envs, **self.options(capacity, prioritized, limit))
        self.model, self.numbers = made.Episodes(capacity), 0

    def live(self):
        return self.model.live

    def cleared(self):
        self.model.cleared = len(self.model.steps)

    def reopened(self):
        self.model.ours.clear()

    def step(self, *arguments):
        return self.framed(made.step(*arguments))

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
        for rows in [range(len(plan))] if many else [[row] for row in range(len(plan))]:
            if self.held_back(lambda: self.buffer.add(self.step(0)), adding=True):
                return
            steps = [self.next_step(envs[row], *plan[row][1:]) for row in rows]
            if many:
                self.added(self.buffer.extend(self.step(*zip(*steps, strict=True)), envs), len(plan))
            else:
                self.added(range(number := self.buffer.add(self.step(*steps[0]), envs[rows[0]]), number + 1), 1)

    @precondition(lambda self: self.priorities)
    @rule(backs=BACKS, start=st.integers(20, 23))
    def update(self, backs, start):
        ids, values = self.recent(backs), np.arange(start, start + len(backs))
        self.buffer.update(ids, {"action": values, "reward": values / 2})
        for number, value in zip(ids, values, strict=True):
            self.model.steps[number].update(action=value, reward=value / 2)

    @rule(length=st.integers(0, 4), n_step=st.integers(1, 4), frames=st.integers(1, 4))
    def sample(self, length, n_step, frames):
        def draw():
            if length:
                return self.buffer.sample_windows(12, length, n_step, 0.5, frames)
            return self.buffer.sample(12, n_step, 0.5, frames)

        if length <= self.buffer.capacity and self.held_back(draw, adding=False):
            return
        eligible = [start for start in self.live() if self.model.window(start, length or 1, frames)]
        if not eligible:
            with pytest.raises(ValueError, match=r"empty|no episode|no step"):
                draw()
            if length <= self.buffer.capacity and self.waits(adding=True):  # the steps so far then earn no samples
                self.sampled = math.floor((len(self.priorities) - self.limit[1]) * self.limit[0]) + 1
            return
        reader = self.buffer._reader(length or None, n_step, 0.5, frames)
        live = self.live()
        assert sorted(reader.all_eligible(live.start, live.stop)) == eligible
        assert np.array(live)[reader.eligible(np.array(live), live.start, live.stop)].tolist() == eligible
        batch = draw()
        self.sampled = self.limit and self.sampled + batch["row_id"].size
        windows = batch["row_id"].reshape(12, -1)
        for ids in windows.tolist():
            assert ids == self.model.window(ids[0], length or 1, frames)
        for index, number in np.ndenumerate(batch["row_id"]):
            assert made.transition_at(batch, index) == self.model.transition(number, n_step, 0.5, frames)
        if self.buffer.prioritized:
            self.check_weights(windows[:, 0], batch["priority_weight"].reshape(12, -1)[:, -1])

    @invariant()
    def steps_agree(self):
        self.check_rows(self.buffer[:], self.live())

    def check_rows(self, batch, ids):
        for position, number in enumerate(ids):
            wanted = self.model.transition(number, 1, 1, 1)
            del wanted["discount"]
            assert made.transition_at(batch, position) == wanted


@pytest.mark.parametrize("machine", [Rows, Steps])
def test_a_buffer_is_like_a_list(machine):
    with without_syncs():
        run_state_machine_as_test(machine, settings=SETTINGS)
