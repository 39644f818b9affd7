"""Threads, forks and second handles that use one store at once, against a model.

After each round there must be some order of its calls that explains what they returned and what the store now holds.
"""

import contextlib
import functools
import itertools
import random

from support.container import scratch
from support.disk import load, without_syncs
from support.turns import Turns

import memmapdict as md

NUMBERS, TEXTS = "abc", "stu"
REFUSALS = (md.SchemaError, md.FormatError, KeyError, IndexError)


def value(key, number):
    """Texts differ in length, so that the entries of one on the values of another show."""
    return f"{number}{'.' * (number % 5)}" if key in TEXTS else number


def as_lists(batch):
    return {key: list(leaf) if key in TEXTS else leaf.tolist() for key, leaf in batch.items()}


def applied(model, call):
    """The model after a call, or None if that call cannot succeed on it. A model maps keys to (leaf's name, rows)."""
    length = len(model["id"][1])
    match call:
        case "append", row if row.keys() == model.keys():
            return {key: (name, [*rows, row[key]]) for key, (name, rows) in model.items()}
        case "assign", key, values if key in model and len(values) <= length:
            return model | {key: (model[key][0], values + model[key][1][len(values) :])}
        case "assign", key, values if len(values) == length:
            return model | {key: (values[0], values)}
        case "overwrite", key, row, new if key in model and row < length:
            name, rows = model[key]
            return model | {key: (name, [*rows[:row], new, *rows[row + 1 :]])}
        case "drop", key if key in model:
            return {other: leaf for other, leaf in model.items() if other != key}
        case "rename", old, new if old == new:  # which asks only the handle
            return model
        case "rename", old, new if old in model and new not in model:
            return {new if key == old else key: leaf for key, leaf in model.items()}
        case "replace", data:
            return {key: (rows[0], rows) for key, rows in data.items()}
    return None


def histories(model, queues):
    """For each order that keeps each queue's own, the models that it passes through."""
    if not any(queues):
        yield [model]
    for at, queue in enumerate(queues):
        if queue:
            (call, certain), rest = queue[0], [*queues[:at], queue[1:], *queues[at + 1 :]]
            for after in filter(None, [applied(model, call), None if certain else model]):
                yield from ([model, *later] for later in histories(after, rest))


class Trial:
    def __init__(self, seed, path):
        self.rng, self.path, self.numbers = random.Random(seed), path, itertools.count(1)
        self.versions, self.held = [], set()
        data = self.data(["id", "a", "b", "s", "t"])
        md.save(path, data, sync=False, backend="numpy")
        self.model = applied({"id": (0, [])}, ("replace", data))
        self.reopen()

    def data(self, keys, length=2):
        return {key: [value(key, next(self.numbers)) for _ in range(length)] for key in keys}

    def reopen(self):
        self.handles = [load(self.path, "r+"), load(self.path, "r+")]
        self.readers = [load(self.path), md.concat([self.path], backend="numpy"), md.concat([self.handles[0]] * 2)]

    def some_calls(self, store):
        """Made up from the keys that the handle has now, which others are about to change."""
        rng, keys = self.rng, list(store.keys())
        kind = rng.choice([NUMBERS, TEXTS])
        key, other, third = rng.sample(kind, 3)
        there = rng.choice([key for key in kind if key in keys] or kind)
        free = rng.choice([key for key in kind if key not in keys] or kind)
        new = self.data([there], len(store))[there]
        choices = [
            (4, [("append", {key: rows[0] for key, rows in self.data(keys, 1).items()})]),
            (4, [("assign", free, new)]),
            (4, [("overwrite", there, rng.randrange(len(store)), new[0])]),
            (2, [("drop", there)]),
            (2, [("rename", there, free)]),
            (2, [("drop", there), ("assign", there, new)]),
            (2, [("rename", there, free), ("assign", there, new)]),
            (1, [("rename", key, third), ("rename", other, key), ("rename", third, other)]),
            (0.3, [("replace", self.data(["id", key]))]),
            (2, [("refresh",)]),
            (1, [("flush",)]),
            (4, [("read", None)]),
            (4, [("read", rng.randrange(len(self.readers)))]),
        ]
        return rng.choices([calls for _, calls in choices], [odds for odds, _ in choices])[0]

    def make(self, store, call):
        match call:
            case "append", row:
                store.append(row)
            case "assign", key, values:
                store[key] = values
            case "overwrite", key, row, new:
                store.set_at_(key, new, row)
            case "drop", key:
                del store[key]
            case "rename", old, new:
                store.rename_key_(old, new)
            case "replace", data:
                md.save(self.path, data, overwrite=True, sync=False, backend="numpy")
            case "read", reader:
                return as_lists((store if reader is None else self.readers[reader]).read(slice(2)))
            case (name,):
                getattr(store, name)()
        return None

    def outcomes(self, store, calls):
        found = []
        for call in calls:
            try:
                found.append((call, None, self.make(store, call)))
            except REFUSALS as error:
                found.append((call, repr(error), None))
        return found

    def round(self):
        turns, works = Turns(self.rng), []
        for _ in range(self.rng.choice([2, 2, 3])):
            store = self.handles[self.rng.random() < 0.3]
            work = functools.partial(self.outcomes, store, self.some_calls(store))
            works.append(functools.partial(turns.in_child, work) if self.rng.random() < 0.12 else work)
        outcomes = turns.run(works)
        self.check(outcomes)
        if any(call[0] == "replace" for own in outcomes for call, _, _ in own):
            self.reopen()
        for store in self.handles:
            if self.rng.random() < 0.8:
                assert as_lists(store.refresh().read()) == {key: rows for key, (_, rows) in self.model.items()}
        if self.rng.random() < 0.4:
            self.readers[1:] = md.concat([self.path], backend="numpy"), md.concat([self.handles[0]] * 2)
            with contextlib.suppress(*REFUSALS):
                self.readers[1].select(self.rng.choice(list(self.model)))[[0]]  # so that it has mapped just one leaf
        return [call[0] for own in outcomes for call, error, _ in own if not error]

    def check(self, outcomes):
        # An overwrite is not atomic, so one that raised because of another writer may have had its effect.
        queues = [
            [
                (call, not error)
                for call, error, _ in own
                if call[0] not in ("read", "refresh", "flush") and (not error or call[0] in ("overwrite", "assign"))
            ]
            for own in outcomes
        ]
        md.verify(self.path)
        found = as_lists(load(self.path).read())
        fitting = [
            history
            for history in histories(self.model, queues)
            if found == {key: rows for key, (_, rows) in history[-1].items()}
        ]
        assert fitting, f"no order of {outcomes} leads from {self.model} to {found}"
        self.model = fitting[0][-1]
        for model in itertools.chain(*fitting):
            self.versions.append({key: name for key, (name, _) in model.items()})
            self.held |= {(name, row, item) for name, rows in model.values() for row, item in enumerate(rows)}
        for call, error, batch in itertools.chain(*outcomes):
            assert not error or not any(word in error for word in ("damaged", "missing", "interrupted")), (call, error)
            assert batch is None or any(self.shows(version, batch) for version in self.versions), (batch, outcomes)

    def shows(self, version, batch):
        """Whether these are rows of the leaves that one version has under these keys."""
        return all((version.get(key), *entry) in self.held for key in batch for entry in enumerate(batch[key]))


def trial(seed, rounds):
    """The names of the calls that returned."""
    with scratch() as directory, without_syncs():
        state = Trial(seed, directory / "store")
        return [name for _ in range(rounds) for name in state.round()]
