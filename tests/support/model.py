"""A NumPy model of any handle, for the test against NumPy.

Every element of every store has a number in one pool of its dtype. The model of a handle is, for each key, an array of
those numbers, and NumPy builds each view over them. They tell what a read must return and what a write must change.
A leaf of varying shape has one more step: the numbers of cells, each of which holds a text or a row's element numbers.
"""

import math
from dataclasses import dataclass, field, replace

import ml_dtypes
import numpy as np
import torch
from support.container import assert_holds, random_bits, random_text


@dataclass(frozen=True)
class Kind:
    """A field. `None` in its shape is a size that varies."""

    dtype: str
    shape: tuple = ()
    #: For a list of texts or of variable rows in each row: how many, in a tuple. Its cells hold the numbers of cells.
    lists: tuple = ()

    @property
    def text(self):
        return self.dtype in ("str", "bytes", "json")

    @property
    def dense(self):
        return not self.text and None not in self.shape

    @property
    def numpy(self):
        return np.dtype(getattr(ml_dtypes, self.dtype, self.dtype))


@dataclass(frozen=True)
class View:
    """A handle and its model. For a dense leaf `ids` has the leaf's shape, and for any other the batch's."""

    handle: object
    batch: tuple
    kinds: dict
    ids: dict
    #: Whether some of its rows lie in a ring.
    ring: bool = False

    @property
    def assembled(self):
        """What its rows are, if they are episodes or windows."""
        title = getattr(self.handle._plan.source, "title", None)
        return title if title in ("episodes", "windows", "flattened windows") else None

    @property
    def read_only(self):
        """Whether it refuses writes, whatever its stores allow."""
        return self.handle._plan.source.read_only

    def at(self, index, handle=None):
        """The rows that NumPy picks with this index on the batch dims."""
        count = math.prod(self.batch)
        chosen = np.asarray(np.arange(count).reshape(self.batch)[for_numpy(index)])
        rows = {key: ids.reshape(count, *ids.shape[len(self.batch) :]) for key, ids in self.ids.items()}
        ids = {key: each[chosen.ravel()].reshape(chosen.shape + each.shape[1:]) for key, each in rows.items()}
        return replace(self, handle=handle, batch=chosen.shape, ids=ids)

    def only(self, keys, handle=None, strip=0):
        kinds, ids = ({key[strip:]: table[key] for key in keys} for table in (self.kinds, self.ids))
        return replace(self, handle=handle, kinds=kinds, ids=ids)

    def keys(self, wanted=lambda kind: True):
        return [key for key, kind in self.kinds.items() if wanted(kind)]


def for_numpy(index):
    if isinstance(index, tuple):
        return tuple(map(for_numpy, index))
    return (index.numpy() if index.ndim else index.item()) if isinstance(index, torch.Tensor) else index


def as_tensor(array):
    raw = torch.from_numpy(np.array(array).reshape(-1).view(np.uint8))
    dtype = getattr(torch, array.dtype.name)
    return raw.view(dtype).reshape(array.shape) if array.size else torch.empty(array.shape, dtype=dtype)


@dataclass
class World:
    """The values of all the stores of one case, and its random choices."""

    folder: object
    backend: str
    rng: np.random.Generator
    writable: bool = True
    #: The name of its entry in `choices.STORAGE`.
    storage: str = "as_it_is"
    #: The URL of `folder`, and the cache that it is read through.
    url: str = ""
    cache: object = None
    pools: dict = field(default_factory=dict)
    cells: list = field(default_factory=list)
    #: A view of each whole store, by its path.
    stores: dict = field(default_factory=dict)
    #: What was done so far, to be shown on a failure.
    log: list = field(default_factory=list)

    def pick(self, options):
        return list(options)[self.rng.integers(len(options))]

    def some(self, options):
        """One or more, in any order."""
        return [options[at] for at in self.rng.permutation(len(options))[: self.rng.integers(len(options)) + 1]]

    def chance(self, share=0.5):
        return self.rng.random() < share

    def size(self):
        return self.pick([2, 3, 1, 4, 2, 3, 2, 3, 1, 4, 2, 3, 0])

    def random(self, kinds, batch):
        """Values for these keys. A leaf of varying shape is an array of objects."""
        return {key: self._random_leaf(kind, batch) for key, kind in kinds.items()}

    def _random_leaf(self, kind, batch):
        if kind.dense:
            return random_bits(self.rng, batch + kind.shape, kind.numpy)
        leaf = np.empty(batch, object)
        for place in np.ndindex(*batch):
            if kind.text:
                leaf[place] = random_text(self.rng, kind.dtype, lists=bool(batch))
            else:
                shape = tuple(int(self.rng.integers(4)) if size is None else size for size in kind.shape)
                leaf[place] = random_bits(self.rng, shape, kind.numpy)
        return leaf

    def new_rows(self, kinds, batch):
        """The model of rows that no store has yet."""
        ids = {}
        for key, kind in kinds.items():
            if kind.dense:
                ids[key] = self._allocate(kind, np.zeros(batch + kind.shape, kind.numpy))
            else:
                ids[key] = len(self.cells) + np.arange(math.prod(batch)).reshape(batch)
                self.cells += [None] * ids[key].size
        rows = View(None, batch, kinds, ids)
        self.put(rows, self.random(kinds, batch))
        return rows

    def new_cells(self, contents):
        self.cells += contents
        return np.arange(len(self.cells) - len(contents), len(self.cells))

    def _allocate(self, kind, values):
        pool = self.pools.get(kind.dtype, np.empty(0, kind.numpy))
        self.pools[kind.dtype] = np.concatenate([pool, values.ravel()])
        return len(pool) + np.arange(values.size).reshape(values.shape)

    def values(self, view):
        return {key: self.leaf(view.kinds[key], ids) for key, ids in view.ids.items()}

    def leaf(self, kind, ids):
        if kind.dense:
            return self.pools.get(kind.dtype, np.empty(0, kind.numpy))[ids.ravel()].reshape(ids.shape)
        leaf = np.empty(ids.shape, object)
        for place, cell in np.ndenumerate(ids):
            inner = replace(kind, lists=()) if kind.lists else Kind(kind.dtype)
            leaf[place] = self.cells[cell] if kind.text and not kind.lists else self.leaf(inner, self.cells[cell])
        return leaf

    def put(self, view, values):
        """Values broadcast. Of a row that comes twice, the last wins."""
        for key, leaf in values.items():
            self.put_leaf(view.kinds[key], view.ids[key], leaf)

    def put_leaf(self, kind, ids, leaf):
        flat = np.broadcast_to(leaf, ids.shape).ravel()
        if not kind.dense:
            for cell, value in zip(ids.flat, flat, strict=True):
                self.cells[cell] = value if kind.text else self._allocate(kind, value)
        elif ids.size:
            self.pools[kind.dtype][ids.ravel()] = flat

    def check(self, found, view):
        """`found` is a handle, a TensorDict or a nested dict, and has just these leaves."""
        assert isinstance(found, dict) or tuple(found.batch_size) == view.batch
        assert set(leaf_keys(found, view.kinds)) == set(view.kinds)
        assert_holds(found, self.values(view))


def leaf_keys(tree, known, prefix=()):
    for name in tree.keys():  # noqa: SIM118  # a handle and a TensorDict iterate over rows
        key = (*prefix, name)
        if key in known or not hasattr(tree.get(name), "keys"):
            yield key
        else:
            yield from leaf_keys(tree.get(name), known, key)
