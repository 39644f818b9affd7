"""All that makes, replaces or removes files, as functions of an empty folder on the file system under test.

Each gets `hold`, which opens a store or an export and maps all of it, as a reader who stays would. Each returns the
names that it means to leave in the folder. `run` checks that the readers' values stand, and that nothing else stays.
"""

import gc
import os
import time
import warnings
from pathlib import Path

import numpy as np

import memmapdict as md
from memmapdict.integrations._shard_targets import FolderTarget

X = np.arange(6)
OLD = {"x": X, "g": {"deep": {"y": X * 2}}, "words": list("abcdef")}
NEW = {"x": X + 10, "z": X / 2}
ALL, WITH_TORCH = [], []


def run(scenario, folder, readers=True, disk=None):
    """`disk` is where to look for litter, if the mount hides some names. Without `readers`, `hold` does nothing."""
    held = []

    def hold(path):
        if readers:
            store = md.open(path, backend="numpy")
            leaves = [store[key] for key in store.keys(True, True)]
            held.append((store, [(leaf, plain(leaf)) for leaf in leaves]))

    names = scenario(Path(folder), hold)
    assert all(plain(leaf) == before for _, leaves in held for leaf, before in leaves)
    held.clear()
    assert_only(disk or folder, names)
    for name in names:
        if Path(folder, name, "state").exists():
            md.verify(Path(folder, name))


def assert_only(folder, names):
    """The system removes a closed file a moment later, so this waits for that."""
    for turn in range(1000):
        found = set(os.listdir(folder)), litter(folder)
        if found == (set(names), []):
            return
        if not turn:
            gc.collect()
        time.sleep(0.01)
    raise AssertionError(f"expected {sorted(names)}, and found {sorted(found[0])} with the litter {found[1]}")


def litter(top):
    """Hidden names, empty folders, and the files that only work under way has."""
    return [
        os.path.relpath(f"{folder}/{name}", top)
        for folder, inner, files in os.walk(top)
        for name in (inner + files or ["(empty)"] * (folder != str(top)))
        if name.startswith((".", "(empty)", "@build", "@draft", "@map", "@pending", "@record"))
    ]


def plain(leaf):
    return [row.tolist() if isinstance(row, np.ndarray) else row for row in leaf.tolist()]


def values(path):
    with md.open(path, backend="numpy") as store:
        return {key: plain(store[key]) for key in store.keys(True, True)}


def save(path, data, **options):
    md.save(path, data, backend="numpy", **options).close()


def is_new(path):
    return values(path) == {key: leaf.tolist() for key, leaf in NEW.items()}


def quietly(function, *arguments, **options):
    """Without the warning that a build has to widen its fields."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "sample .* is unlike")
        return function(*arguments, **options)


def scenario(function):
    ALL.append(function)
    return function


def torch_scenario(function):
    WITH_TORCH.append(function)
    return function


@scenario
def save_and_create(folder, hold):
    save(folder / "saved", NEW)
    with md.create(folder / "created", {"x": "int64"}, backend="numpy") as store:
        store.extend({"x": X})
    assert is_new(folder / "saved") and values(folder / "created") == {"x": X.tolist()}
    return {"saved", "created"}


@scenario
def save_into_an_empty_folder(folder, hold):
    (folder / "store").mkdir()
    save(folder / "store", OLD)
    assert values(folder / "store")["g", "deep", "y"] == (X * 2).tolist()
    return {"store"}


@scenario
def overwrite_again_and_again(folder, hold):
    save(folder / "store", OLD)
    (folder / "store/g/notes.txt").write_text("mine")
    for data in (NEW, OLD, NEW):
        hold(folder / "store")
        save(folder / "store", data, overwrite=True)
    assert is_new(folder / "store") and (folder / "store/g/notes.txt").read_text() == "mine"
    return {"store"}


@scenario
def overwrite_that_fails_half_way(folder, hold):
    np.savez(folder / "bad.npz", x=X, y=np.full(6 << 12, 7, np.int64).reshape(6, -1))
    data = (folder / "bad.npz").read_bytes()
    (folder / "bad.npz").write_bytes(data[:99_999] + b"?" + data[100_000:])
    save(folder / "store", NEW)
    hold(folder / "store")
    try:
        md.convert(folder / "bad.npz", folder / "store", overwrite=True, backend="numpy")
    except md.FormatError:
        assert is_new(folder / "store")
        return {"store", "bad.npz"}
    raise AssertionError("it did not fail")


class Widening:
    """Its last rows have another shape, and then another dtype, long after the first have been probed."""

    def __len__(self):
        return 150

    def __getitem__(self, index):
        return {"x": np.full(2 + (index > 139), index), "y": 0.5 if index == 149 else index}


def _build(folder, hold, workers):
    save(folder / "store", OLD)
    hold(folder / "store")
    quietly(md.build, folder / "store", Widening(), workers, overwrite=True, backend="numpy", progress=False).close()
    found = values(folder / "store")
    assert found == {"x": [Widening()[row]["x"].tolist() for row in range(150)], "y": [*range(149), 0.5]}
    return {"store"}


@scenario
def build_that_widens(folder, hold):
    return _build(folder, hold, 0)


@scenario
def build_that_widens_with_workers(folder, hold):
    return _build(folder, hold, 1)


@scenario
def build_that_resumes(folder, hold):
    def samples(stop):
        yield from ({"x": row} for row in range(stop))
        if stop < 9:
            raise ConnectionError

    for stop in (0, 4, 9):
        try:
            md.build(folder / "store", samples(stop), schema={"x": "int64"}, backend="numpy", progress=False).close()
        except ConnectionError:
            assert stop < 9
    assert values(folder / "store") == {"x": list(range(9))}
    return {"store"}


@scenario
def key_changes(folder, hold):
    save(folder / "store", OLD)
    hold(folder / "store")
    with md.open(folder / "store", "r+", backend="numpy") as store:
        store["added", "z"] = X + 1
        store.rename_key_("x", ("moved", "x"))
        del store["g"], store["words"]
        store["x"] = X + 2
    assert values(folder / "store") == {
        ("added", "z"): (X + 1).tolist(),
        ("moved", "x"): X.tolist(),
        "x": (X + 2).tolist(),
    }
    return {"store"}


@scenario
def overwrite_after_key_changes(folder, hold):
    key_changes(folder, hold)
    save(folder / "store", NEW, overwrite=True)
    assert is_new(folder / "store")
    return {"store"}


def _halves(batch):
    return {"half": batch["x"] // 2 if batch["x"][0] < 4 else batch["x"] / 2}


@scenario
def maps(folder, hold):
    save(folder / "store", {"x": X})
    save(folder / "mapped", OLD)
    hold(folder / "store")
    hold(folder / "mapped")
    with md.open(folder / "store", "r+", backend="numpy") as store:
        store.map(_halves, batch_size=2, progress=False)
        store.map(_halves, folder / "mapped", batch_size=2, overwrite=True, progress=False).close()
    assert values(folder / "store")["half"] == values(folder / "mapped")["half"] == [0, 0, 1, 1, 2, 2.5]
    return {"store", "mapped"}


@scenario
def convert(folder, hold):
    np.savez_compressed(folder / "new.npz", **NEW)
    save(folder / "store", OLD)
    hold(folder / "store")
    md.convert(folder / "new.npz", folder / "store", overwrite=True, backend="numpy").close()
    assert is_new(folder / "store")
    return {"store", "new.npz"}


@scenario
def exports(folder, hold):
    save(folder / "old", {"x": X, "g": {"y": X}})
    save(folder / "new", NEW)
    names = ["out", "out.tdz", "out.safetensors"]
    for name in names:
        md.export(folder / "old", folder / name)
        hold(folder / name)
        md.export(folder / "new", folder / name, overwrite=True)
        assert is_new(folder / name)
    return {"old", "new", *names}


@scenario
def copies(folder, hold):
    save(folder / "store", {"x": X + 10, "y": X})
    md.copy(folder / "store", folder / "copy")
    hold(folder / "copy")
    with md.open(folder / "store", "r+", backend="numpy") as store:
        del store["y"]
        store["z"] = X / 2
    md.copy(folder / "store", folder / "copy")
    assert is_new(folder / "copy")
    return {"store", "copy"}


@scenario
def seal_and_unseal(folder, hold):
    save(folder / "store", NEW)
    hold(folder / "store")
    with md.open(folder / "store", "r+", backend="numpy") as store:
        store.seal()
        store.unseal()
    assert is_new(folder / "store")
    return {"store"}


@scenario
def repair(folder, hold):
    save(folder / "store", {**NEW, "lost": list("abcdef")})
    hold(folder / "store")
    next((folder / "store").glob("lost*")).rename(folder / "lost.npy")
    md.repair(folder / "store")
    assert is_new(folder / "store")
    return {"store", "lost.npy"}


@scenario
def buffers_and_snapshots(folder, hold):
    flags = {"reward": 1.0, "terminated": False, "truncated": False}
    with (
        md.ReplayBuffer(folder / "ring", 4, prioritized=True, backend="numpy") as ring,
        md.EpisodeBuffer(folder / "episodes", 4, backend="numpy") as episodes,
    ):
        for step in range(3):
            ring.extend({"x": [2 * step, 2 * step + 1]})
            episodes.add({"obs": step, "next_obs": step + 1, **flags})
            for buffer, name in ((ring, "ring copy"), (episodes, "episodes copy")):
                buffer.snapshot(folder / name, overwrite=True)
                hold(folder / name)
    assert values(folder / "ring copy") == {"x": [2, 3, 4, 5]}
    assert values(folder / "episodes copy")["obs"] == [0, 1, 2]
    return {"ring", "ring copy", "episodes", "episodes copy"}


@scenario
def steps(folder, hold):
    for step in range(4):
        hold(md.save_step(folder, {"g": {"x": X + step}}, keep=2))
    assert values(folder / "step_00000003") == {("g", "x"): (X + 3).tolist()}
    return {"step_00000002", "step_00000003"}


@scenario
def shards_of_tasks(folder, hold):
    target = FolderTarget(folder / "shards")
    for name in ("given up", "kept"):
        with target.staging(name) as path:
            save(path, NEW)
    hold(f"{target.stage}/given up")
    target.publish(["kept"])
    target.drop_stage()
    assert is_new(*(folder / "shards").iterdir())
    return {"shards"}


@torch_scenario
def record(folder, hold):
    import torch

    model = torch.nn.Sequential(torch.nn.Identity())
    save(folder / "acts", OLD)
    hold(folder / "acts")
    for overwrite, widths in ((True, [2, 2]), (False, [2, 3])):  # the last pass widens the store
        with md.record(model, folder / "acts", modules=["0"], overwrite=overwrite) as recorder:
            for width in widths:
                model(torch.full((1, width), 7.0))
                recorder.flush()
                hold(folder / "acts")
    assert values(folder / "acts") == {"0": [[7, 7]] * 3 + [[7, 7, 7]]}
    return {"acts"}


@torch_scenario
def offload(folder, hold):
    import torch

    x = torch.ones(3, requires_grad=True)
    with md.offload(folder, min_bytes=0):
        loss = (2 * x).square().sum()
    loss.backward()
    assert x.grad.tolist() == [8, 8, 8]
    return set()
