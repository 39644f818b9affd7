"""Reads and writes through any tower of views and joins, against NumPy.

The rows of all stores are numbered, and NumPy builds the same tower over those numbers. That gives the rows that a
read must return and a write must change.
"""

import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import container as c

import memmapdict as md
from memmapdict.schema import Field

#: With these, a few bytes already take the paths of writes and joins that do not fit in memory.
TINY = {"BLOCK_BYTES": 24, "BLOCK_ROWS": 3, "MOST_ARRAYS": 4}


@pytest.fixture(params=["usual limits", "tiny limits"])
def limits(request, monkeypatch):
    if request.param == "tiny limits":
        c.lower(monkeypatch, **TINY)


class World:
    """Some stores, and all their rows end to end."""

    def __init__(self, data, directory, schema):
        self.draw, self.directory, self.schema = data.draw, directory, schema
        self.rng, self.backend = self.draw(c.generators), self.draw(c.backends)
        self.stores, self.count = [], 0
        self.rows = c.random_model(self.rng, schema, (0,))

    def new_store(self, batch):
        store, model = c.make(self.directory / str(len(self.stores)), self.schema, batch, self.rng, self.backend)
        size = math.prod(batch)
        for key, leaf in model.items():
            self.rows[key] = np.concatenate([self.rows[key], leaf.reshape(size, *leaf.shape[len(batch) :])])
        ids = np.arange(self.count, self.count + size).reshape(batch)
        self.count += size
        self.stores.append((store, ids))
        return store, ids

    def tower(self):
        view, ids = self.new_store(self.draw(c.batch_sizes))
        steps = st.sampled_from(["slice", "subset", "flatten", "stack", "concat", "pickle"])
        for step in self.draw(st.lists(steps, max_size=4)):
            if ids.size < 100 and ids.ndim < 5:
                view, ids = getattr(self, step)(view, ids)
                assert view.batch_size == ids.shape
        return view, ids

    def slice(self, view, ids):
        index = self.draw(c.indices(ids.shape, basic=True))
        return view[index], np.asarray(ids[index])

    def subset(self, view, ids):
        index = self.draw(c.indices(ids.shape))
        return view.subset(index), np.asarray(ids[index])

    def flatten(self, view, ids):
        if not ids.ndim:
            return view.flatten(), ids.reshape(1)
        start = self.draw(st.integers(0, ids.ndim - 1))
        end = self.draw(st.integers(start, ids.ndim - 1))
        shape = (*ids.shape[:start], math.prod(ids.shape[start : end + 1]), *ids.shape[end + 1 :])
        return view.flatten(start, end), ids.reshape(shape)

    def pickle(self, view, ids):
        return pickle.loads(pickle.dumps(view)), ids

    def members(self, view, ids, batch):
        """The view, another store, and perhaps the view again, by the same handle or another."""
        members = [(view, ids), self.new_store(batch)]
        again = self.draw(st.sampled_from([None, lambda *same: same, self.pickle]))
        return zip(*self.draw(st.permutations([*members, again(view, ids)] if again else members)), strict=True)

    def stack(self, view, ids):
        views, numbers = self.members(view, ids, ids.shape)
        dim = self.draw(st.integers(-ids.ndim - 1, ids.ndim))
        return md.stack(views, dim), np.stack(numbers, dim)

    def concat(self, view, ids):
        if not ids.ndim:
            return view, ids
        views, numbers = self.members(view, ids, (self.draw(c.sizes), *ids.shape[1:]))
        return md.concat(views), np.concatenate(numbers)

    def at(self, ids):
        return c.rows_at(self.rows, (self.count,), np.asarray(ids))[0]

    def put(self, ids, model, batch):
        """`model` has the batch size of `ids`, or is one row."""
        for key, leaf in model.items():
            for place in np.ndindex(*ids.shape):
                self.rows[key][ids[place]] = leaf[place if batch else ()]

    def check_files(self):
        for store, ids in self.stores:
            c.assert_holds(md.open(store.path, backend="numpy").read(), self.at(ids))


@c.examples(60)
@given(st.data(), c.schemas)
def test_reads_and_writes(limits, data, schema):
    with c.scratch() as directory:
        world = World(data, directory, schema)
        view, ids = world.tower()
        c.assert_holds(view, world.at(ids))
        for _ in range(2):
            index = data.draw(c.indices(ids.shape))
            chosen = np.asarray(ids[index])
            found = view[index]
            assert isinstance(found, md.MemmapDict) == c.is_view_index(index)
            assert isinstance(found, dict) or tuple(found.batch_size) == chosen.shape
            c.assert_holds(found, world.at(chosen))
            c.assert_holds(view.read(index), world.at(chosen))

            keys = data.draw(st.lists(st.sampled_from(list(schema)), unique=True, min_size=1))
            batch = data.draw(st.sampled_from([chosen.shape, chosen.shape, ()]))
            new = c.random_model(world.rng, {key: schema[key] for key in keys}, batch)
            view[index] = c.as_batch(new)
            world.put(chosen, new, batch)
        world.check_files()


@c.examples(30)
@given(st.data(), c.schemas)
def test_a_view_as_the_value_of_its_own_rows(limits, data, schema):
    with c.scratch() as directory:
        world = World(data, directory, schema)
        view, ids = world.tower()
        view, ids = view.flatten(), ids.ravel()
        order = data.draw(st.sampled_from([slice(None, None, -1), slice(None), world.rng.permutation(len(ids))]))
        view[...] = data.draw(st.sampled_from([view.subset, view.read]))(order)
        world.put(ids, world.at(ids[order]), True)
        if len(ids):
            view[::2] = data.draw(st.sampled_from([view.subset, view.read]))(-1)
            world.put(ids[::2], world.at(ids[-1]), False)
        world.check_files()


@c.examples(30)
@given(st.data(), c.schemas)
def test_saving_a_tower(limits, data, schema):
    with c.scratch() as directory:
        world = World(data, directory, schema)
        view, ids = world.tower()
        saved = md.save(directory / "saved", view, sync=False, backend=world.backend)
        assert saved.schema == view.schema
        assert saved.nbytes == view.nbytes
        c.assert_holds(saved, world.at(ids))


@c.examples(30)
@given(st.data(), c.dense_fields)
def test_a_lazy_leaf_takes_indices_that_reach_into_its_rows(limits, data, field):
    with c.scratch() as directory:
        world = World(data, directory, {("a",): field})
        view, ids = world.tower()
        view, ids = view.subset(np.ones(ids.shape, bool)), ids.ravel()
        if len(ids) > 1 and data.draw(st.booleans()):
            view, ids = world.stack(view, ids)
        values = world.rows["a",].reshape(-1)
        elements = np.arange(values.size).reshape(world.rows["a",].shape)[ids]
        leaf = view["a"]
        for _ in range(3):
            if not isinstance(leaf, md.Leaf):
                break
            index = data.draw(c.indices(elements.shape))
            chosen = np.asarray(elements[index])
            c.assert_leaf(leaf[index], values[chosen.ravel()].reshape(chosen.shape))
            new = c.random_bits(world.rng, chosen.shape[data.draw(st.integers(0, 1)) :], field.numpy)
            leaf[index] = new
            values[chosen.ravel()] = np.broadcast_to(new, chosen.shape).ravel()
            if c.is_view_index(index):
                leaf, elements = leaf[index], chosen
        world.rows["a",] = values.reshape(world.rows["a",].shape)
        world.check_files()


def read_and_write(data, world, flat, leaves, elements):
    """`elements` has, for each row of `flat`, its place in each of `leaves`."""
    assert flat.batch_size == elements.shape
    c.assert_holds(pickle.loads(pickle.dumps(flat)), {key: leaf[elements] for key, leaf in leaves.items()})
    index = data.draw(c.indices(elements.shape))
    chosen = np.asarray(elements[index])
    size = len(next(iter(leaves.values())))
    c.assert_holds(flat[index], c.rows_at(leaves, (size,), chosen)[0])
    new = {key: c.random_bits(world.rng, chosen.shape + leaf.shape[1:], leaf.dtype) for key, leaf in leaves.items()}
    flat[index] = c.as_batch(new)
    for key, leaf in leaves.items():
        leaf[chosen.ravel()] = new[key].reshape(chosen.size, *leaf.shape[1:])


@c.examples(30)
@given(st.data(), st.lists(c.sizes, min_size=1, max_size=2).map(tuple), c.dense_fields, c.dense_fields)
def test_flattening_into_row_dims(limits, data, lead, first, second):
    schema = {key: Field(field.dtype, lead + field.shape) for key, field in zip(c.KEYS, (first, second), strict=False)}
    with c.scratch() as directory:
        world = World(data, directory, schema)
        view, ids = world.tower()
        start = data.draw(st.integers(0, max(ids.ndim - 1, 0)))
        flat = view.flatten(start, ids.ndim + len(lead) - 1)
        count = world.count * math.prod(lead)
        elements = np.arange(count).reshape(world.count, math.prod(lead))[ids]
        elements = elements.reshape(*ids.shape[:start], math.prod(elements.shape[start:]))
        leaves = {key: leaf.reshape(count, *leaf.shape[1 + len(lead) :]) for key, leaf in world.rows.items()}
        read_and_write(data, world, flat, leaves, elements)
        world.check_files()


@c.examples(30)
@given(st.data(), c.dtypes, c.dtypes)
def test_flattening_into_tokens(limits, data, first, second):
    schema = {("a",): Field(first, (None,)), ("g", "c"): Field(second, (None, 2))}
    with c.scratch() as directory:
        world = World(data, directory, schema)
        view, ids = world.tower()
        lengths = world.rng.integers(0, 4, world.count)
        leaves = {
            key: c.random_bits(world.rng, (int(lengths.sum()), *field.shape[1:]), field.numpy)
            for key, field in schema.items()
        }
        places = np.split(np.arange(lengths.sum()), lengths.cumsum()[:-1])
        for key, leaf in leaves.items():
            for row, own in enumerate(places[: world.count]):
                world.rows[key][row] = leaf[own[0] : own[-1] + 1] if len(own) else leaf[:0]
        # Each leaf is written in an order of its own, so that their heaps are out of step.
        for store, own in world.stores:
            for key in schema:
                order = world.rng.permutation(own.size) if data.draw(st.booleans()) else np.arange(own.size)
                store.flatten()[order] = {key: world.at(own.ravel()[order])[key].tolist()}
        flat = view.flatten(0, ids.ndim)
        elements = np.concatenate([np.empty(0, int), *(places[row] for row in ids.ravel())])
        if data.draw(st.booleans()):
            flat, elements = md.concat([flat, flat[::2]]), np.concatenate([elements, elements[::2]])
        read_and_write(data, world, flat, leaves, elements)
        world.check_files()


@c.examples(30)
@given(st.data(), c.fields, c.batch_sizes, c.generators, c.backends, st.booleans())
def test_stack_keys(data, field, batch, rng, backend, groups):
    names = [("g", f"layer_{number}", *["x"] * groups) for number in (10, 2, 1)]
    name = ("x",) if groups else ("data",)
    with c.scratch() as directory:
        store, model = c.make(directory / "s", dict.fromkeys([*names, ("g", "other")], field), batch, rng, backend)
        dim = data.draw(st.integers(0, len(batch)))
        stacked = store.stack_keys(("g", "layer_"), dim)
        shape = (*batch[:dim], 3, *batch[dim:])
        expected = np.stack([model[key] for key in names[::-1]], dim)
        index = data.draw(c.indices(shape))
        rows, size = c.rows_at({name: expected}, shape, index)
        c.assert_holds(stacked[index], rows)

        new = c.random_leaf(rng, field, size)
        stacked[index] = c.as_batch({name: new})
        flat = expected.reshape(math.prod(shape), *expected.shape[len(shape) :])
        chosen = np.asarray(np.arange(len(flat)).reshape(shape)[index]).ravel()
        flat[chosen] = new.reshape(len(chosen), *flat.shape[1:])
        for place, key in enumerate(names[::-1]):
            model[key] = flat.reshape(expected.shape)[(*[slice(None)] * dim, place, ...)]
        c.assert_holds(store, model)
