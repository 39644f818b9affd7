"""A NumPy model of a store, and Hypothesis strategies for schemas.

A model is a flat dict of arrays by key. A variable leaf is an object array with the batch's shape.
"""

import contextlib
import functools
import math
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

import memmapdict as md
from memmapdict.batch.casts import is_tensor, tensor_to_numpy
from memmapdict.schema import Field
from memmapdict.schema.dtypes import EXTENDED, PLAIN, TEXT
from memmapdict.schema.keys import nest
from memmapdict.schema.tree import is_non_tensor

KEYS = [("a",), ("b",), ("g", "c"), ("g", "h", "d")]


def examples(count, **more):
    return settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # shrinking makes stores by the thousand, and the examples are small
        suppress_health_check=list(HealthCheck),
        **more,
    )


@contextlib.contextmanager
def scratch(needed=1 << 26):
    """A directory in memory, if there is that much room there. Syncing and making many files are slow on a disk."""
    roomy = Path("/dev/shm").is_dir() and shutil.disk_usage("/dev/shm").free > needed
    with tempfile.TemporaryDirectory(dir="/dev/shm" if roomy else None) as directory:
        yield Path(directory)


def lower(monkeypatch, **limits):
    """Set constants in every module of the library that has them."""
    for name, value in limits.items():
        modules = [m for path, m in list(sys.modules.items()) if path.startswith("memmapdict.") and name in vars(m)]
        assert modules, name
        for module in modules:
            monkeypatch.setattr(module, name, value)


dtypes = st.sampled_from(PLAIN + EXTENDED)
sizes = st.sampled_from([2, 3, 1, 4, 2, 3, 0])
dense_fields = st.builds(Field, dtypes, st.lists(sizes, max_size=3).map(tuple))
fields = st.one_of(
    dense_fields,
    st.builds(Field, dtypes, st.sampled_from([(None,), (None, 2), (2, None), (None, None), (None, 0)])),
    st.builds(Field, st.sampled_from(TEXT)),
)
schemas = st.dictionaries(st.sampled_from(KEYS), fields, min_size=1)
backends = st.sampled_from(["numpy", "torch"])
generators = st.integers(0, 1000).map(np.random.default_rng)


def spec_of(schema):
    return nest((key, {"dtype": field.dtype, "shape": list(field.shape)}) for key, field in schema.items())


def random_bits(rng, shape, dtype):
    """Any bit patterns, NaNs among them."""
    raw = rng.integers(0, 2 if dtype == np.bool_ else 256, math.prod(shape) * dtype.itemsize, np.uint8)
    return raw.view(dtype).reshape(shape)


def random_text(rng, dtype, lists):
    """One row. Without `lists` it is no list, and so can stand for many rows."""
    text = "".join("a\0é😀"[letter] for letter in rng.integers(0, 4, rng.integers(4)))
    if dtype != "json":
        return text if dtype == "str" else text.encode("utf-16")
    values = [None, text[:1], len(text), True, 0.5, {}, {text[:1]: []}, *([[], [1, 2], [[None], {}]] if lists else [])]
    return values[rng.integers(len(values))]


def random_leaf(rng, field, batch):
    if not field.varying_dims:
        return random_bits(rng, batch + field.shape, field.numpy)
    leaf = np.empty(batch, object)
    for place in np.ndindex(*batch):
        if field.text:
            leaf[place] = random_text(rng, field.dtype, lists=bool(batch))
        else:
            shape = tuple(int(rng.integers(4)) if size is None else size for size in field.shape)
            leaf[place] = random_bits(rng, shape, field.numpy)
    return leaf


def random_model(rng, schema, batch):
    return {key: random_leaf(rng, field, batch) for key, field in schema.items()}


def nested(leaves):
    tree = {}
    for (*groups, name), leaf in leaves.items():
        functools.reduce(lambda node, group: node.setdefault(group, {}), groups, tree)[name] = leaf
    return tree


def leaf_at(tree, key):
    return functools.reduce(lambda node, name: node.get(name), key, tree)


def as_batch(model):
    return nested({key: leaf.tolist() if leaf.dtype == object else leaf for key, leaf in model.items()})


def make(path, schema, batch, rng, backend):
    """A store of random rows, and its model."""
    model = random_model(rng, schema, batch)
    store = md.create(path, spec_of(schema), batch, backend=backend)
    store[...] = as_batch(model)
    return store, model


def _plain(value):
    if is_non_tensor(value):
        return _plain(value.tolist())
    if is_tensor(value):
        return list(value.unbind() if len(value.offsets()) > 1 else ()) if value.is_nested else tensor_to_numpy(value)
    if isinstance(value, md.Leaf):
        return value.tolist() if None in value.shape or value.dtype in (str, bytes, object) else np.asarray(value)
    return value


def assert_leaf(found, expected):
    """The same shape, dtype and bits."""
    found = _plain(found)
    while isinstance(expected, np.ndarray) and expected.dtype == object:
        expected = expected.tolist()
    if isinstance(expected, list):
        assert isinstance(found, list)
        for ours, theirs in zip(found, expected, strict=True):
            assert_leaf(ours, theirs)
    elif not isinstance(expected, np.ndarray | np.generic):
        assert (type(found), found) == (type(expected), expected)
    else:
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        assert found.tobytes() == expected.tobytes(), (found, expected)


def assert_holds(batch, model):
    """For a store, a TensorDict or a nested dict."""
    for key, expected in model.items():
        assert_leaf(leaf_at(batch, key), expected)


@contextlib.contextmanager
def every_torch_warning():
    """torch gives some warnings only once in a process."""
    torch = sys.modules["torch"]
    torch.set_warn_always(True)
    try:
        yield
    finally:
        torch.set_warn_always(False)


def write_through(connection):
    """In a child process: add one to each handle or tensor that arrives, and answer with what it then holds."""
    for item in iter(connection.recv, None):
        leaf = item["n"] if isinstance(item, md.MemmapDict) else item
        leaf += 1
        connection.send(leaf.tolist())
