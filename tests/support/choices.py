"""What the test against NumPy chooses from: kinds of leaves, stores, views and indices. Each is one entry of a table.

An entry returns None where it does not apply, and another is then chosen.
"""

import itertools
import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.container import as_batch, nested
from support.frozen import EXTENDED, PLAIN
from support.model import Kind, View

import memmapdict as md
from memmapdict.schema.image_layout import image_layout


class Table(dict):
    def add(self, function):
        self[function.__name__] = function
        return function

    def run(self, world, *arguments):
        """The result of a random entry that applies."""
        for name in world.rng.permutation(list(self)).tolist():
            world.log.append(name)
            if (result := self[name](world, *arguments)) is not None:
                return result
            world.log.pop()
        raise AssertionError("no entry applies")


def dtype(world):
    return world.pick(PLAIN + EXTENDED + ["bool", "bfloat16", "float32", "int64"] * 2)


KINDS = Table(
    scalars=lambda w: Kind(dtype(w)),
    vectors=lambda w: Kind(dtype(w), (w.size(),)),
    grids=lambda w: Kind(dtype(w), (2, *(w.size() for _ in range(w.pick([1, 2]))))),
    sequences=lambda w: Kind(dtype(w), w.pick([(None,), (None,), (None, 2), (None, 2, 3)])),
    ragged=lambda w: Kind(dtype(w), w.pick([(2, None), (None, None), (None, 0)])),
    images=lambda w: Kind(
        *w.pick([("uint8", (2, 3)), ("uint8", (3, 2, 3)), ("bool", (3, 2)), ("uint8", (None, None))])
    ),
    text=lambda w: Kind(w.pick(["str", "bytes"])),
    json=lambda w: Kind("json"),
)


def random_kinds(world):
    kinds = {key: KINDS.run(world) for key in world.some([("a",), ("b",), ("g", "c"), ("g", "h", "d")])}
    if world.chance(0.3):
        group, leaf = world.pick([(), ("g",)]), world.pick([(), ("x",)])
        kinds |= dict.fromkeys([(*group, f"layer_{number}", *leaf) for number in (10, 2, 1)], KINDS.run(world))
    return kinds


# Storage. An entry gives the codec of one leaf of a new store, and serves for all the stores of a case.


def zstd(world, kind):
    """Floats have their bytes shuffled unasked."""
    return "zstd"


def png(world, kind):
    return "png" if image_layout("png", kind.dtype, kind.shape) and 0 not in kind.shape else "zstd"


def mixed(world, kind):
    return world.pick([None, None, png(world, kind), {"name": "zstd", "shuffle": bool(world.chance())}])


STORAGE = {"as_it_is": lambda world, kind: None, "zstd": zstd, "png": png, "mixed": mixed}


# Stores. An entry writes these rows at the path, and returns a handle on them.

STORES = Table()


def spec_of(world, kinds, bounded=False):
    spec = {key: {"dtype": kind.dtype, "shape": list(kind.shape)} for key, kind in kinds.items()}
    for key, kind in kinds.items():
        if codec := STORAGE[world.storage](world, kind):
            spec[key]["codec"] = codec
        if bounded and not kind.dense:
            spec[key]["max_shape"] = [16] if kind.text else [3 if size is None else size for size in kind.shape]
    return nested(spec)


def reopened(world, path, **options):
    return md.open(path, "r+" if world.writable else "r", backend=world.backend, **options)


@STORES.add
def created(world, path, rows):
    store = md.create(path, spec_of(world, rows.kinds), rows.batch, backend=world.backend)
    store[...] = as_batch(world.values(rows))
    return replace(rows, handle=store if world.writable else reopened(world, path))


@STORES.add
def read_by_pread(world, path, rows):
    return replace(created(world, path, rows), handle=reopened(world, path, io="pread"))


@STORES.add
def grown(world, path, rows):
    """By `append` and `extend`, with reads between, so that plans and views outlive the growth."""
    if not rows.batch:
        return None
    store, earlier = md.create(path, spec_of(world, rows.kinds), (0, *rows.batch[1:]), backend=world.backend), []
    while (length := len(store)) < rows.batch[0]:
        if world.chance():
            store.append(given(world, rows.at(length)))
        else:
            store.extend(given(world, rows.at(slice(length, length + world.size()))))
        earlier.append(rows.at(slice(len(store)), store[: len(store)]))
        world.check(store[np.arange(len(store))], earlier[-1])
    for view in earlier:
        world.check(view.handle, view)
    return replace(rows, handle=store if world.writable else reopened(world, path))


@STORES.add
def wrapped_ring(world, path, rows):
    if len(rows.batch) != 1 or not rows.batch[0]:
        return None
    spec = spec_of(world, rows.kinds, bounded=world.chance())
    with md.ReplayBuffer(path, rows.batch[0], spec, backend=world.backend) as buffer:
        for _ in range(world.size()):
            buffer.add(as_batch(world.random(rows.kinds, ())))
        buffer.extend(given(world, rows))
    return replace(rows, handle=reopened(world, path), ring=True)


@STORES.add
def over_http(world, path, rows):
    if world.writable:
        return None
    local = world.pick([grown, wrapped_ring, created])(world, path, rows) or created(world, path, rows)
    md.open(path, "r+").close()  # which flushes
    remote = md.open(f"{world.url}/{path.name}", backend=world.backend, cache=world.cache, cache_size="1MiB")
    return replace(local, handle=remote)


def new_store(world, kinds, batch):
    path = world.folder / str(len(world.stores))
    world.stores[path] = STORES.run(world, path, world.new_rows(kinds, batch))
    return world.stores[path]


def given(world, rows):
    return as_batch(world.values(rows))


# Indices on a shape.

INDICES = Table()


def on_first_dim(make):
    return lambda world, shape: make(world, shape[0]) if shape and shape[0] else None


def numbers(world, size, shape=None, low=0):
    return world.rng.integers(low, size, world.pick([1, 3, 5]) if shape is None else shape)


def any_slice(world, size):
    ends = (world.pick([None, None, int(world.rng.integers(-size - 1, size + 2))]) for _ in range(2))
    return slice(*ends, world.pick([None, None, 1, 2, -1, -2]))


for _name, _make in {
    "int": lambda w, size: w.pick([int, np.int32, torch.tensor])(int(w.rng.integers(-size, size))),
    "array": numbers,
    "negatives": lambda w, size: numbers(w, size, low=-size),
    "list": lambda w, size: numbers(w, size, low=-size).tolist(),
    "int32": lambda w, size: numbers(w, size, low=-size).astype(w.pick(["int32", "int32", "int16"])),
    "strided": lambda w, size: numbers(w, size, 6)[::-2],
    "n_d": lambda w, size: numbers(w, size, w.pick([(2, 3), (1, 2, 2), (2, 0)]), -size),
    "tensor": lambda w, size: torch.tensor(numbers(w, size, w.pick([3, (2, 2)]), -size)),
    "int32_tensor": lambda w, size: torch.tensor(numbers(w, size, 6), dtype=torch.int32)[:: w.pick([1, 2])],
}.items():
    INDICES[_name] = on_first_dim(_make)
INDICES["slice"] = lambda w, shape: any_slice(w, shape[0]) if shape else None
INDICES["no_rows"] = lambda w, shape: w.pick([[], np.zeros(0, int)]) if shape and w.chance(0.3) else None


@INDICES.add
def mask(world, shape):
    return (
        world.pick([np.array, torch.tensor])(world.rng.random(shape[: world.pick([1, 1, 2])]) < 0.6) if shape else None
    )


@INDICES.add
def basic_tuple(world, shape):
    return any_tuple(world, shape, ["slice", "int", "all"])


@INDICES.add
def any_tuple(world, shape, kinds=("slice", "int", "all", "array", "list", "mask")):
    lead = world.pick([(3,), (1,), (2, 3), (), (0,)])  # what the arrays broadcast to
    taken = world.pick(range(len(shape) + 1))
    split = world.pick([None, world.pick(range(taken + 1))])
    after = 0 if split is None else taken - split
    items, masked, arrays = [], False, False
    for size in shape[: taken - after] + shape[len(shape) - after :]:
        kind = world.pick(kinds)
        if kind == "slice":
            items.append(any_slice(world, size))
        elif kind == "int" and size:
            items.append(int(world.rng.integers(-size, size)))
        elif kind == "mask" and not masked and not arrays:
            items.append(world.rng.random(size) < 0.6)
            masked = True
        elif kind in ("array", "list") and size and not masked:
            array = np.asarray(numbers(world, size, lead[world.pick([0, 1]) :], -size), world.pick(["int64", "int8"]))
            items.append(array.tolist() if kind == "list" and array.ndim else array)
            arrays = True
        else:
            items.append(slice(None))
    if split is not None:
        items.insert(split, Ellipsis)
    if world.chance(0.2):
        new_dim = None if "array" not in kinds or masked or lead == (0,) else world.pick([None, True])
        items.insert(world.pick(range(len(items) + 1)), new_dim)
    return items[0] if len(items) == 1 and items[0] is not None else tuple(items)


def any_index(world, shape):
    index = INDICES.run(world, shape)
    world.log.append(f"[{index!r}]")
    return index


def gives_a_view(index):
    items = index if isinstance(index, tuple) else (index,)
    return not any(isinstance(item, np.ndarray | list | bool) or getattr(item, "ndim", 0) for item in items)


# Views. An entry returns a view of the one that it is given.

VIEWS = Table()


@VIEWS.add
def group(world, view):
    keys = [key for key in view.kinds if len(key) > 1 and key[0] == "g"]
    return view.only(keys, view.handle["g"], strip=1) if keys else None


@VIEWS.add
def select(world, view):
    keys = world.some(view.keys())
    return view.only(keys, view.handle.select(*keys))


@VIEWS.add
def exclude(world, view):
    name = world.pick(view.keys())[0]
    keys = [key for key in view.kinds if key[0] != name]
    return view.only(keys, view.handle.exclude(name)) if keys else None


@VIEWS.add
def sliced(world, view):
    index = INDICES[world.pick(["slice", "slice", "int", "basic_tuple"])](world, view.batch)
    world.log[-1] += f" [{index!r}]"
    return None if index is None else view.at(index, view.handle[index])


@VIEWS.add
def subset(world, view):
    index = any_index(world, view.batch)
    return view.at(index, view.handle.subset(index))


@VIEWS.add
def pickled(world, view):
    return replace(view, handle=pickle.loads(pickle.dumps(view.handle)))


def reshaped(view, handle, batch, row_dims=0):
    """With `row_dims`, that many leading dims of the rows have gone into the batch."""
    kinds = {key: replace(kind, shape=kind.shape[row_dims:]) for key, kind in view.kinds.items()}
    ids = {key: ids.reshape(batch + ids.shape[len(view.batch) + row_dims :]) for key, ids in view.ids.items()}
    return View(handle, batch, kinds, ids, view.ring)


@VIEWS.add
def flatten_batch_dims(world, view):
    if not view.batch:
        return reshaped(view, view.handle.flatten(), (1,))
    start, end = sorted(world.rng.integers(len(view.batch), size=2).tolist())
    batch = (*view.batch[:start], math.prod(view.batch[start : end + 1]), *view.batch[end + 1 :])
    return reshaped(view, view.handle.flatten(start, end), batch)


@VIEWS.add
def flatten_into_row_dims(world, view):
    if not (keys := view.keys(lambda kind: kind.dense and kind.shape)):
        return None
    lead = view.kinds[world.pick(keys)].shape[: world.pick([1, 2])]
    keys = [key for key in keys if view.kinds[key].shape[: len(lead)] == lead]
    start = world.pick(range(max(len(view.batch), 1)))
    handle = view.handle.select(*keys).flatten(start, len(view.batch) + len(lead) - 1)
    return reshaped(view.only(keys), handle, (*view.batch[:start], math.prod(view.batch[start:] + lead)), len(lead))


@VIEWS.add
def flatten_into_tokens(world, view):
    keys = view.keys(lambda kind: kind.shape[:1] == (None,) and all(kind.shape[1:]))
    if not keys or view.assembled:
        return None
    if (
        world.writable and not view.read_only
    ):  # equal lengths, and each leaf written in an order of its own, so that they lie out of step
        flat = reshaped(view, view.handle.flatten(), (math.prod(view.batch),))
        lengths = world.rng.integers(4, size=flat.batch)
        for key in keys:
            order, kind = world.rng.permutation(len(lengths)), view.kinds[key]
            values = np.empty(len(order), object)
            for place, length in enumerate(lengths[order].tolist()):
                values[place] = world.random({key: Kind(kind.dtype, kind.shape[1:])}, (length,))[key]
            flat.handle[order] = as_batch({key: values})
            world.put(flat.at(order), {key: values})
    rows = {key: [world.cells[cell] for cell in view.ids[key].flat] for key in keys}
    keys = [key for key in keys if list(map(len, rows[key])) == list(map(len, rows[keys[0]]))]
    kinds = {key: replace(view.kinds[key], shape=view.kinds[key].shape[1:]) for key in keys}
    ids = {key: np.concatenate([np.empty((0, *kinds[key].shape), int), *rows[key]]) for key in keys}
    return View(view.handle.select(*keys).flatten(0, len(view.batch)), (len(ids[keys[0]]),), kinds, ids, view.ring)


def any_lengths(world, total):
    """Those of some episodes with that many steps in all."""
    stops = np.flatnonzero(world.rng.random(total) < 0.4) + 1
    return np.diff(np.union1d(stops, [0, total]))


def steps_of(world, view):
    """For each key of a view of episodes, the ids of each episode's steps."""
    return {key: [world.cells[cell] for cell in ids.flat] for key, ids in view.ids.items()}


def step_kinds(view):
    return {key: replace(kind, shape=kind.shape[not kind.lists :], lists=()) for key, kind in view.kinds.items()}


@VIEWS.add
def episodes(world, view):
    if not view.batch or view.assembled == "episodes" or any(kind.lists for kind in view.kinds.values()):
        return None
    total = math.prod(view.batch)
    stops = any_lengths(world, total).cumsum()
    handle = view.handle.episodes(ends=world.pick([stops, np.isin(np.arange(total) + 1, stops).reshape(view.batch)]))
    # Members and batch dims end episodes too. test_episodes.py says where; here they need only add to those asked for.
    edges = np.cumsum([0, *(len(leaf) for leaf in handle[view.keys()[0]])])
    assert {*stops} <= {*edges} and edges[-1] == total
    kinds, ids = {}, {}
    for key, kind in view.kinds.items():
        steps = view.ids[key].reshape(total, *view.ids[key].shape[len(view.batch) :])
        kinds[key] = replace(kind, shape=(None, *kind.shape)) if kind.dense else replace(kind, lists=(None,))
        ids[key] = world.new_cells([steps[start:stop] for start, stop in itertools.pairwise(edges)])
    return View(handle, (len(edges) - 1,), kinds, ids, view.ring)


@VIEWS.add
def flatten_episodes(world, view):
    if view.assembled != "episodes":
        return None
    kinds = step_kinds(view)
    ids = {
        key: np.concatenate([np.empty((0, *kinds[key].shape * kinds[key].dense), int), *steps])
        for key, steps in steps_of(world, view).items()
    }
    return View(view.handle.flatten(0, len(view.batch)), (len(ids[view.keys()[0]]),), kinds, ids, view.ring)


@VIEWS.add
def windows(world, view):
    if view.assembled == "episodes":
        kinds, lines = step_kinds(view), steps_of(world, view)
    elif view.batch and not any(kind.lists or key[0] == "is_pad" for key, kind in view.kinds.items()):
        kinds, count = view.kinds, math.prod(view.batch[:-1])
        lines = {key: list(ids.reshape(count, *ids.shape[len(view.batch) - 1 :])) for key, ids in view.ids.items()}
    else:
        return None
    if any(key[0] == "is_pad" for key in kinds):
        return None
    names = world.pick([[()], world.some(sorted({key[:1] for key in kinds})), world.some(list(kinds))])
    given = {name: world.pick([1, 2, [-1, 0], range(-2, 2), [2, -1, 2], np.array([1]), [-7, 9]]) for name in names}
    named = {name: np.arange(own) if isinstance(own, int) else np.array(own) for name, own in given.items()}
    stride, edge, every = world.pick([1, 1, 2, 3]), world.pick([None, "repeat", 1]), np.concatenate([*named.values()])
    world.log[-1] += f" {given} {stride} {edge}"
    lengths = [len(line) for line in lines[view.keys()[0]]]
    fitting = [[t for t in range(n) if edge or all(0 <= t + own < n for own in every)] for n in lengths]
    anchors = [(line, t) for line, steps in enumerate(fitting) for t in steps[::stride]]
    if any(lengths) and not anchors:
        with pytest.raises(ValueError, match="no window fits"):
            view.handle.windows(given.get((), given), stride=stride)
        return None
    beyond = {
        name: np.array([~np.isin(t + own, range(lengths[line])) for line, t in anchors], bool).reshape(-1, len(own))
        for name, own in named.items()
    }
    found, ids = dict(kinds), {}
    for key, kind in kinds.items():
        name = next((name for name in named if key[: len(name)] == name), None)
        own = named.get(name, np.array(0))
        steps = [lines[key][line][np.clip(t + own, 0, lengths[line] - 1)] for line, t in anchors]
        ids[key] = np.array(steps, int).reshape(len(anchors), *own.shape, *kind.shape * kind.dense)
        if name is None:
            continue
        if edge == 1:
            fill = world.new_rows({key: kind}, ())
            world.put(fill, {key: np.ones((), kind.numpy) if kind.dense else empty_row(kind)})
            ids[key][beyond[name]] = fill.ids[key]
        found[key] = replace(kind, shape=own.shape + kind.shape) if kind.dense else replace(kind, lists=own.shape)
        ids[key] = ids[key] if kind.dense else world.new_cells(list(ids[key]))
    for name, flags in beyond.items() if edge else ():
        mask = world.new_rows({("is_pad", *name): Kind("bool", flags.shape[1:])}, flags.shape[:1])
        world.put(mask, dict.fromkeys(mask.ids, flags))
        found, ids = found | mask.kinds, ids | mask.ids
    return View(
        view.handle.windows(given.get((), given), stride=stride, edge=edge), (len(anchors),), found, ids, view.ring
    )


def empty_row(kind):
    """In an array of one object."""
    row = np.empty((), object)
    texts = {"str": "", "bytes": b"", "json": None}
    row[()] = texts[kind.dtype] if kind.text else np.empty([size or 0 for size in kind.shape], kind.numpy)
    return row


def members(world, view, batch):
    """The view, another store, and perhaps the view again, by the same handle or another."""
    other = pickled(world, view) if view.assembled else new_store(world, view.kinds, batch)
    if view.assembled and view.batch:
        other = other.at(
            index := world.pick([np.s_[::-1], world.rng.permutation(view.batch[0])]), other.handle.subset(index)
        )
    views = [view, other, *world.pick([[], [view], [pickled(world, view)]])]
    return [views[at] for at in world.rng.permutation(len(views))]


def joined(views, handle, join, dim):
    ids = {key: join([view.ids[key] for view in views], dim) for key in views[0].kinds}
    batch = join([np.empty(view.batch) for view in views], dim).shape
    return View(handle, batch, views[0].kinds, ids, any(view.ring for view in views))


@VIEWS.add
def stack(world, view):
    views, dims = members(world, view, view.batch), len(view.batch) + 1
    dim = world.pick(range(-dims, dims))
    return joined(views, md.stack([view.handle for view in views], dim), np.stack, dim % dims)


@VIEWS.add
def concat(world, view):
    if not view.batch:
        return None
    views = members(world, view, (world.size(), *view.batch[1:]))
    return joined(views, md.concat([view.handle for view in views]), np.concatenate, 0)


@VIEWS.add
def zipped(world, view):
    """Some of its keys beside the others, which come in another order of rows, or from another store."""
    ours = world.some(view.keys())
    theirs = [key for key in view.kinds if key not in ours]
    if not theirs or (view.assembled != "episodes" and view.handle._plan.source.assembled):
        return None
    other = view.only(theirs, view.handle.select(*theirs))
    if not view.assembled and world.chance():
        other = new_store(world, other.kinds, view.batch)
    if not view.assembled and view.batch and world.chance():
        other = other.at(np.s_[::-1], other.handle[::-1])
    handle = md.zip(view.handle.select(*ours), other.handle)
    first = view.only(ours)
    return View(handle, view.batch, first.kinds | other.kinds, first.ids | other.ids, view.ring or other.ring)


@VIEWS.add
def stack_keys(world, view):
    keys = [key for number in (1, 2, 10) for key in view.kinds if f"layer_{number}" in key and key[0] != "is_pad"]
    if not keys or view.assembled not in (None, "episodes"):  # siblings may have offsets of their own
        return None
    depth, dim = keys[0][0] == "g", world.pick(range(len(view.batch) + 1))
    name = keys[0][depth + 1 :] or ("data",)
    views = [replace(view, kinds={name: view.kinds[key]}, ids={name: view.ids[key]}) for key in keys]
    return joined(views, view.handle.stack_keys((*keys[0][:depth], "layer_"), dim), np.stack, dim)
