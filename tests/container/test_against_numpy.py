"""Reads and writes through any chain of views, of any leaves, by any index, against NumPy.

support/model.py has the model, and support/choices.py the tables of leaves, stores, views and indices. The tables of
reads and writes are here. To cover something more, add an entry to one of them. An entry returns None where it does
not apply. A failure shows its seed and what was done.
"""

import math

import numpy as np
import pytest
import torch
from support import container as c
from support.choices import (
    INDICES,
    KINDS,
    STORAGE,
    STORES,
    VIEWS,
    Table,
    any_index,
    any_slice,
    empty_row,
    gives_a_view,
    new_store,
    random_kinds,
    step_kinds,
    steps_of,
)
from support.disk import without_syncs
from support.model import Kind, World, as_tensor, for_numpy

import memmapdict as md
from memmapdict.schema import with_codecs
from memmapdict.schema.codec import RAW

CASES = 128
#: With these, a few bytes already take the paths of writes and joins that do not fit in memory.
TINY = {"BLOCK_BYTES": 24, "BLOCK_ROWS": 3, "MOST_ARRAYS": 4}
READS, WRITES = Table(), Table()


def dense(kind):
    return kind.dense


def chosen(world, view):
    """An index, and the rows that it picks."""
    index = any_index(world, view.batch)
    return index, view.at(index)


def leaf_index(world, leaf, shape):
    """A tensor follows torch's rules, so it gets an index on which torch and NumPy agree."""
    if not isinstance(leaf, torch.Tensor):
        return any_index(world, shape)
    index = INDICES[world.pick(["int", "array", "negatives", "list", "tensor"])](world, shape)
    index = world.pick([index, slice(1, None, 2)]) if index is not None else ...
    world.log.append(f"[{index!r}]")
    return index


def out_of_range(world, view):
    size = view.batch[0]
    bad = world.pick([size, -size - 1, size + 2**40])
    return world.pick([bad, [bad], np.array([0, bad]), torch.tensor([bad, 0]), np.array([[0], [bad]]), (bad, ...)])


@READS.add
def indexing(world, view):
    index, rows = chosen(world, view)
    for _ in range(2):  # the second time with whatever the first has prepared
        found = view.handle[index]
        assert isinstance(found, md.MemmapDict) == gives_a_view(index)
        world.check(found, rows)
    return True


@READS.add
def read(world, view):
    index, rows = chosen(world, view)
    found = view.handle.read(index)
    assert isinstance(found, dict) == (world.backend == "numpy")
    world.check(found, rows)
    return True


def padded(world, rows):
    """NumPy's answer for `pad=1`, which every dtype can hold."""
    values = world.values(rows)
    for key in rows.keys(lambda kind: None in kind.shape):
        kind, ragged = rows.kinds[key], values[key]
        if kind.lists:
            steps, longest = ragged, kind.lists[0] or max(map(len, ragged.flat), default=0)
            ragged = np.broadcast_to(empty_row(kind), (*rows.batch, longest)).copy()
            for place, own in np.ndenumerate(steps):
                ragged[place][: len(own)] = own
        shapes = np.array([row.shape for row in ragged.flat], np.int64).reshape(ragged.size, len(kind.shape))
        varies = [size is None for size in kind.shape]
        largest = [
            most if size is None else size for size, most in zip(kind.shape, shapes.max(0, initial=0), strict=True)
        ]
        values[key] = np.ones((*ragged.shape, *largest), kind.numpy)
        for place, row in np.ndenumerate(ragged):
            values[key][(*place, *map(slice, row.shape))] = row
        values["sizes", *key] = shapes[:, varies].reshape(*ragged.shape, sum(varies))
    return values


@READS.add
def read_padded(world, view):
    index, rows = chosen(world, view)
    c.assert_holds(view.handle.read(index, pad=1), padded(world, rows))
    return True


@READS.add
def read_into_out(world, view):
    if not (keys := view.keys(lambda kind: not kind.text)):
        return None
    index, rows = chosen(world, view.only(keys))
    handle = view.handle if keys == view.keys() else view.handle.select(*keys)
    pad, expected = None if all(map(dense, rows.kinds.values())) else 1, padded(world, rows)
    out = handle.read(index, pad=pad)
    for _ in range(2):
        for key, leaf in expected.items():
            junk = c.random_bits(world.rng, leaf.shape, leaf.dtype)
            c.leaf_at(out, key)[...] = as_tensor(junk) if world.backend == "torch" else junk
        assert handle.read(index, out=out, pad=pad) is out
        c.assert_holds(out, expected)
    return True


@READS.add
def leaf_indexing(world, view):
    """The index of a dense leaf may reach into its rows."""
    key = world.pick(view.keys())
    kind, leaf, ids = view.kinds[key], view.handle[key], view.ids[key]
    if not kind.dense and not view.batch:
        return None
    index = leaf_index(world, leaf, ids.shape) if kind.dense else any_index(world, ids.shape[:1])
    if not kind.dense and isinstance(index, tuple):
        index = slice(None)
    found = leaf[for_numpy(index) if isinstance(leaf, np.ndarray) else index]
    c.assert_leaf(found, world.leaf(kind, np.asarray(ids[for_numpy(index)])))
    return True


@READS.add
def iteration(world, view):
    if not view.batch:
        return None
    key = world.pick(view.keys())
    for number, (row, leaf) in enumerate(zip(view.handle, view.handle[key], strict=True)):
        if number < 3:
            world.check(row, view.at(number))
        c.assert_leaf(leaf, world.leaf(view.kinds[key], np.asarray(view.ids[key][number])))
    return True


@READS.add
def to_dict(world, view):
    row = tuple(int(world.rng.integers(size)) for size in view.batch) if all(view.batch) else ()
    world.check(view.handle.to_dict(), view)
    world.check(view.handle[row].to_dict(), view.at(row))
    return True


@READS.add
def saving(world, view):
    if view.keys(lambda kind: kind.lists):
        with pytest.raises(md.SchemaError, match="no leaf can hold"):
            md.save(world.folder / "saved", view.handle, overwrite=True)
        return True
    saved = md.save(world.folder / "saved", view.handle, overwrite=True, sync=False, backend=world.backend)
    raw = dict.fromkeys(key for key, field in view.handle.schema.fields.items() if field.codec == RAW)  # only in rings
    assert (saved.schema, saved.nbytes) == (with_codecs(view.handle.schema, raw), view.handle.nbytes)
    world.check(saved, view)
    return True


@READS.add
def reading_out_of_range(world, view):
    if not view.batch:
        return None
    index = out_of_range(world, view)
    for refused in (view.handle.__getitem__, view.handle.read, view.handle.subset):
        with pytest.raises(IndexError):
            refused(index)
    return True


def disguised(world, values):
    """The same values, of which the dense ones may be tensors or lie backwards in memory."""
    forms = [lambda leaf: leaf, as_tensor, lambda leaf: np.flip(np.flip(leaf).copy()) if leaf.ndim else leaf]
    batch = c.as_batch(values)
    for key, leaf in values.items():
        if leaf.dtype != object:
            c.leaf_at(batch, key[:-1])[key[-1]] = world.pick(forms)(leaf)
    return batch


@WRITES.add
def rows_of_some_keys(world, view):
    """As many rows as the index picks, or one for them all."""
    for _ in range(2):
        index, rows = chosen(world, view.only(world.some(view.keys())))
        values = world.random(rows.kinds, world.pick([rows.batch, rows.batch, ()]))
        view.handle[index] = disguised(world, values)
        world.put(rows, values)
    return True


@WRITES.add
def a_batch_that_was_read(world, view):
    index, rows = chosen(world, view)
    source = new_store(world, view.kinds, rows.batch)
    view.handle[index] = world.pick([source.handle, source.handle.read(), source.handle.read()])
    world.put(rows, world.values(source))
    return True


@WRITES.add
def one_key(world, view):
    key = world.pick(view.keys())
    index, rows = chosen(world, view.only([key])) if world.chance() else (None, view.only([key]))
    values = world.random(rows.kinds, rows.batch)
    value = c.leaf_at(disguised(world, values), key)
    view.handle.__setitem__(key, value) if index is None else view.handle.set_at_(key, value, index)
    world.put(rows, values)
    return True


def is_a_copy(leaf):
    """As one row of a compressed leaf is."""
    return not (
        leaf.flags.writeable if isinstance(leaf, np.ndarray) else type(leaf) is md.Leaf or leaf._handout.writable
    )


@WRITES.add
def into_a_variable_row(world, view):
    keys = view.keys(lambda kind: None in kind.shape)
    if not keys or not view.batch or not all(view.batch):
        return None
    key, row = world.pick(keys), tuple(int(world.rng.integers(size)) for size in view.batch)
    kind, ids = Kind(view.kinds[key].dtype), world.cells[view.ids[key][row]]
    within = (any_slice(world, len(ids)), *world.pick([(), (..., np.s_[::-1])][: ids.ndim]))
    value = c.random_bits(world.rng, ids[within].shape, kind.numpy)
    view.handle[key][*row, *within] = value
    world.put_leaf(kind, ids[within], value)
    return True


@WRITES.add
def into_a_leaf(world, view):
    """Also through the views of that leaf, and with a value that broadcasts."""
    if not (keys := view.keys(dense)):
        return None
    key = world.pick(keys)
    kind, leaf, ids = Kind(view.kinds[key].dtype), view.handle[key], view.ids[key]
    for _ in range(3):
        index = leaf_index(world, leaf, ids.shape)
        index, ids = for_numpy(index) if isinstance(leaf, np.ndarray) else index, np.asarray(ids[for_numpy(index)])
        if isinstance(leaf, torch.Tensor) and kind.dtype not in ("float32", "int64", "bool", "bfloat16", "uint8"):
            break  # torch cannot index every dtype
        value = c.random_bits(world.rng, ids.shape[world.pick([0, 1]) :], kind.numpy)
        if is_a_copy(leaf):
            assert world.storage != "as_it_is" or view.ring
            with pytest.raises((PermissionError, ValueError), match=r"would not reach the store|read-only"):
                leaf[index] = as_tensor(value) if world.backend == "torch" else value
            break
        leaf[index] = as_tensor(value) if world.backend == "torch" else value
        world.put_leaf(kind, ids, value)
        if not gives_a_view(index) or not ids.ndim:
            break
        leaf = leaf[index]
    return True


@WRITES.add
def scalars(world, view):
    if not (keys := view.keys(dense)):
        return None
    index, rows = chosen(world, view.only(keys))
    if world.chance():
        view.handle.select(*keys)[index] = 1
    else:
        view.handle[index] = c.nested(dict.fromkeys(keys, world.pick([1, 1.0, True, np.int8(1), torch.tensor(1)])))
    world.put(rows, {key: np.ones((), kind.numpy) for key, kind in rows.kinds.items()})
    return True


@WRITES.add
def casts(world, view):
    if not (keys := view.keys(lambda kind: kind.dense and kind.dtype != "bool")):
        return None
    index, rows = chosen(world, view.only(keys))
    powers = {key: 2 ** world.rng.integers(6, size=ids.shape) for key, ids in rows.ids.items()}
    source = world.pick(["int64", "uint8", "float64", "float16"])
    view.handle[index] = disguised(world, {key: np.asarray(leaf, source) for key, leaf in powers.items()})
    world.put(rows, {key: np.asarray(leaf, "float32").astype(rows.kinds[key].numpy) for key, leaf in powers.items()})
    return True


@WRITES.add
def a_cast_that_would_change_a_value(world, view):
    """Nothing is written, of any key."""
    index, rows = chosen(world, view)
    if not (keys := [key for key in rows.keys(lambda kind: kind.dense and "int" in kind.dtype) if rows.ids[key].size]):
        return None
    values, key = world.random(rows.kinds, rows.batch), world.pick(keys)
    values[key] = np.ones(values[key].shape)
    values[key].flat[-1] = 0.5
    with pytest.raises(md.SchemaError, match="cannot represent"):
        view.handle[index] = disguised(world, values)
    return True


@WRITES.add
def its_own_rows(world, view):
    """The value overlaps its destination."""
    if not view.batch or not view.batch[0]:
        return None
    order, last = world.rng.permutation(view.batch[0]), (-1,) * len(view.batch) if all(view.batch) else np.s_[::2]
    every, back = np.s_[:], np.s_[::-1]
    pairs = [(np.s_[1:], np.s_[:-1]), (np.s_[:-1], np.s_[1:]), (every, back), (every, order), (order, every)]
    for target, source in world.some([*pairs, (np.s_[::2], last)]):
        world.log.append(f"[{target!r}] = [{source!r}]")
        value = view.handle[source] if gives_a_view(source) else view.handle.subset(source)
        unclear = source is last and view.keys(lambda kind: kind.dtype == "json")  # a bare list would be the rows
        view.handle[target] = value if unclear else world.pick([value, value.to_dict()])
        world.put(view.at(target), world.values(view.at(source)))
        world.check(view.handle.read(), view)
    return True


@WRITES.add
def writing_out_of_range(world, view):
    if not view.batch:
        return None
    with pytest.raises(IndexError):
        view.handle[out_of_range(world, view)] = c.as_batch(world.random(view.kinds, ()))
    return True


@WRITES.add
def growth_by_another_handle(world, view):
    """The view keeps to its rows, although the files are remapped or grow under it."""
    path, store = world.pick(world.stores.items())
    if not store.batch or store.ring:
        return None
    more = world.new_rows(store.kinds, (world.pick([1, 40]), *store.batch[1:]))
    with md.open(path, "r+", backend=world.backend) as other:
        other.extend(disguised(world, world.values(more)))
        world.check(other[len(other) - more.batch[0] :].read(), more)
    return True


def write_episodes(world, view):
    """Each keeps its length."""
    index, rows = chosen(world, view.only(world.some(view.keys())))
    kinds, values = step_kinds(rows), {key: np.empty(rows.batch, object) for key in rows.kinds}
    for key, steps in steps_of(world, rows).items():
        for place, ids in zip(np.ndindex(*rows.batch), steps, strict=True):
            leaf = world.random({key: kinds[key]}, ids.shape[:1])[key]
            values[key][place] = leaf if kinds[key].dense else leaf.tolist()
            world.put_leaf(kinds[key], ids, leaf)
    view.handle[index] = c.as_batch(values)


def run_case(world):
    world.storage = world.pick(["as_it_is", "as_it_is", "mixed", *STORAGE])
    world.log.append(world.storage)
    batch = tuple(world.size() for _ in range(world.pick([1, 1, 1, 2, 2, 3, 0])))
    chain = [new_store(world, random_kinds(world), batch)]
    for _ in range(world.pick([0, 1, 2, 2, 3, 3, 4, 5])):
        if math.prod(chain[-1].batch) < 60 and len(chain[-1].batch) < 5:
            rare = chain[-1].assembled == "episodes" and world.chance(0.2)
            chain.append((Table(flatten_episodes=VIEWS["flatten_episodes"]) if rare else VIEWS).run(world, chain[-1]))
    view = chain[-1]
    writable = world.writable and not view.read_only
    if any("windows" in (each.assembled or "") for each in chain):
        assert view.read_only
    elif view.read_only:  # a join of views that were flattened into rows which lie on no file as arrays
        assert (world.storage != "as_it_is" or view.ring) and any("flatten_into" in line for line in world.log)
    world.log.append(f"which gives {view.batch} of {view.kinds}")
    for _ in range(3):
        READS.run(world, view)
        if writable:
            write_episodes(world, view) if view.assembled else WRITES.run(world, view)
    if not writable and all(view.batch):
        with pytest.raises(PermissionError):
            view.handle[...] = view.handle.read() if view.assembled else c.as_batch(world.random(view.kinds, ()))
    world.log.append("the views on the way, and the files")
    for each in chain:
        world.check(each.handle, each)
    for path, store in world.stores.items():
        world.check(md.open(path, backend="numpy").read(slice(store.batch[0]) if store.batch else ...), store)


@pytest.mark.parametrize("limits", ["usual limits", "tiny limits"])
def test_against_numpy(backend, limits, monkeypatch, web, tmp_path):
    if limits == "tiny limits":
        c.lower(monkeypatch, **TINY)
    first, done = CASES * (2 * (limits == "tiny limits") + (backend == "torch")), set()
    for seed in range(first, first + CASES):
        with c.scratch() as folder, without_syncs():
            world = World(folder, backend, np.random.default_rng(seed), writable=seed % 4 > 0)
            web.folder, world.url, world.cache = folder, web.url, tmp_path / "cache"
            try:
                run_case(world)
            except BaseException as error:
                error.add_note("\n  ".join([f"seed {seed}:", *world.log]))
                raise
        done |= {line.split()[0] for line in world.log}
    assert {*KINDS, *STORAGE, *STORES, *VIEWS, *INDICES, *READS, *WRITES} - done == set(), "these were never chosen"
