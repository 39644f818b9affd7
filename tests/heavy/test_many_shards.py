"""More files than a process may have mappings, with the real limits."""

import resource

import numpy as np
import pytest
import yaml
from support.container import scratch

import memmapdict as md


@pytest.fixture
def directory():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    with scratch(needed=1 << 31) as path:
        yield path
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def write_shards(directory, count):
    """Shard n has rows 2n and 2n + 1. They are the first one's files, edited: to save each takes far longer."""
    md.save(directory / "shard_0", dict.fromkeys("abcd", np.arange(2)), backend="numpy")
    files = {path.name: path.read_bytes() for path in (directory / "shard_0").iterdir()}
    first_id = yaml.safe_load(files["schema.yaml"])["store"]["id"]
    for number in range(1, count):
        folder, rows = directory / f"shard_{number}", np.arange(2 * number, 2 * number + 2).tobytes()
        folder.mkdir()
        for name, data in files.items():
            data = data.replace(first_id.encode(), b"%032x" % number)
            data = data.replace(bytes.fromhex(first_id), number.to_bytes(16))
            (folder / name).write_bytes(data[: -len(rows)] + rows if name.endswith(".npy") else data)


def test_20000_shards_of_4_leaves(directory):
    write_shards(directory, 20_000)
    joined = md.concat(directory / "shard_", backend="numpy")
    order = np.random.default_rng(0).permutation(40_000)
    for rows in (order, *order[:2560].reshape(10, 256)):
        assert [leaf.tolist() for leaf in joined[rows].values()] == [rows.tolist()] * 4


@pytest.mark.slow
def test_a_store_of_100000_leaves(directory):
    keys = [(f"g{number // 1000}", f"k{number}") for number in range(100_000)]
    data = {key: np.array([number, -number]) for number, key in enumerate(keys)}
    md.save(directory / "wide", data, sync=False, backend="numpy")
    store = md.open(directory / "wide", backend="numpy")
    batch = store[[1, 0]]
    assert [batch[group][name].tolist() for group, name in keys] == [[-number, number] for number in range(100_000)]
    assert store[keys[-1]].tolist() == [99_999, -99_999] and len(repr(store)) < 10_000
