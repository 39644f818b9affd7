"""Writers of both kinds of buffer."""

import re

import numpy as np
from support.power.rows import NUMPY, Flushed, assert_rows, rows, warnings_of

import memmapdict as md


class Buffers:
    """A ring of 64 rows that wraps, and a snapshot of it. Row `n` has the priority `n + 1`."""

    capacity = 64

    def __init__(self, schema, codec=None, prioritized=False):
        self.schema, self.codec, self.prioritized = schema, codec, prioritized

    def attach(self, path):
        alpha = 1.0 if self.prioritized else None
        options = {"prioritized": self.prioritized, "alpha": alpha, "codec": self.codec, "seed": 0}
        return self.make(path, **options, **NUMPY)

    def make(self, path, **options):
        return md.ReplayBuffer(path, self.capacity, self.schema, **options)

    def batch(self, numbers):
        return rows(self.schema, numbers)

    def assert_batch(self, batch):
        assert_rows(batch, self.schema, batch["id"].tolist())

    def extend(self, buffer, numbers):
        return buffer.extend(self.batch(numbers), priority=np.array(numbers) + 1.0 if self.prioritized else None)

    def write(self, path):
        buffer = self.attach(path)
        self.extend(buffer, range(40))
        buffer.flush()
        yield Flushed(40, 40), None
        self.extend(buffer, range(40, 90))
        buffer.update([50, 51], rows({"text": ""}, [50, 51]))
        yield Flushed(40, 90), None
        buffer.snapshot(path.with_name("snapshot"))
        yield Flushed(40, 90), 90
        buffer.close()
        yield Flushed(90, 90), 90

    def assert_holds(self, buffer, stop):
        ids = np.arange(max(stop - self.capacity, 0), stop)
        assert np.array_equal(buffer.row_ids, ids)
        batch = buffer.read(ids)
        assert np.array_equal(batch["id"], ids)
        self.assert_batch(batch)
        self.assert_draws(buffer, ids[0])

    def assert_draws(self, buffer, least):
        self.assert_batch(batch := buffer.sample(100))
        if self.prioritized:
            np.testing.assert_allclose(batch["priority_weight"], ((least + 1) / (batch["id"] + 1)) ** 0.4, 1e-5)

    def check(self, path, before, after, rng):
        (before, copied), after = before or (None, None), after[0]
        if copied or path.with_name("snapshot").exists():
            self.assert_holds(self.attach(path.with_name("snapshot")), 90)
            md.verify(path.with_name("snapshot"))
        with warnings_of() as warned:
            buffer = self.attach(path)
        if before and not warned:
            stop = buffer.row_ids[-1] + 1
            assert stop in (before.written, after.rows)
            self.assert_holds(buffer, stop)
            md.verify(path)
        elif before:
            assert "all rows are in doubt" in warned[0]
            assert after != before or before.rows != before.written
        with warnings_of():
            buffer.flush()
        if before:  # the flushed rows that no later one has evicted
            assert np.array_equal(buffer.read(np.arange(26, 40))["id"], np.arange(26, 40))
        self.go_on(buffer)
        added = buffer.read(self.extend(buffer, range(1000, 1020)))
        assert np.array_equal(added["id"], np.arange(1000, 1020))
        self.assert_batch(added)
        self.extend(buffer, range(1020, 1000 + self.capacity))
        buffer.close()
        md.verify(path)
        self.assert_draws(self.attach(path), 1000)

    def go_on(self, buffer):
        """Rows that were accepted may be wrong, and so may their priorities, but they can be drawn."""
        if len(buffer):
            if self.prioritized:
                buffer.update_priority(buffer.row_ids[-1:], 1.0)
            buffer.sample(100)


class Episodes(Buffers):
    """Episodes of seven steps. Each has a last observation that is no step's own."""

    def make(self, path, **options):
        return md.EpisodeBuffer(path, self.capacity, **options)

    def batch(self, numbers):
        ids = np.array(numbers)
        ends = ids % 7 == 6
        return {
            **rows({"id": "", "text": ""}, numbers),
            "obs": rows(self.schema, numbers),
            "next_obs": rows(self.schema, np.where(ends, ids + 5000, ids + 1).tolist()),
            "reward": ids.astype(np.float32),
            "terminated": ends,
            "truncated": np.zeros_like(ends),
        }

    def assert_batch(self, batch):
        ids = batch["id"]
        assert_rows(batch["obs"], self.schema, ids.tolist())
        assert_rows(batch["next_obs"], self.schema, np.where(ids % 7 == 6, ids + 5000, ids + 1).tolist())
        assert np.array_equal(batch["reward"], ids)

    def go_on(self, buffer):
        try:
            super().go_on(buffer)
        except md.FormatError as error:
            assert re.search("links .* are damaged. Did the machine lose power.* clear()", str(error))
            buffer.clear()
