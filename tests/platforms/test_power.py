"""Real power cuts under live writers. Run it by .ci/platforms/power."""

import importlib
import shutil
import sys

import numpy as np
import pytest
from support.power.buffers import Buffers, Episodes
from support.power.builds import Builds
from support.power.machine import FILE_SYSTEMS, WRITTEN_BACK, in_new_process, machine
from support.power.rows import CODECS, CODED, PLAIN
from support.power.stores import Appends, Checkpoints, Keys, Overwrites, Repairs, Saves

import memmapdict as md

WRITERS = {
    "appends": Appends(PLAIN, None, (20, 150, 180)),
    "compressed": Appends({"id": "int64", "text": "str"}, {"text": "zstd"}, (20, 2100, 2130)),
    "overwrites": Overwrites(),
    "repairs": Repairs(),
    "saves": Saves(in_folder=False),
    "saves_in_folder": Saves(in_folder=True),
    "checkpoints": Checkpoints(sync=True),
    "unsynced_checkpoints": Checkpoints(sync=False),
    "keys": Keys(unflushed=False),
    "keys_unflushed": Keys(unflushed=True),
    "build": Builds(PLAIN),
    "build_iterable": Builds(PLAIN, sized=False),
    "build_images": Builds(CODED, CODECS),
    "replay": Buffers(PLAIN),
    "replay_prioritized": Buffers(CODED, CODECS, prioritized=True),
    "episodes": Episodes({"fixed": ""}),
    "episodes_prioritized": Episodes({"image": "", "tokens": ""}, {("obs", "image"): "png"}, prioritized=True),
}


@pytest.fixture(scope="module")
def disks(tmp_path_factory):
    with machine(tmp_path_factory.mktemp("machine")) as disks:
        yield disks


@pytest.fixture(scope="module", autouse=True)
def imports(tmp_path_factory):
    """Import here, once, what each of the forks would."""

    def modules(end):
        for name in "build_images", "compressed", "episodes_prioritized", "keys":
            list(WRITERS[name].write(path := tmp_path_factory.mktemp(name) / "store"))
        md.verify(path)
        md.repair(path)
        np.testing.assert_equal(1, 1)
        return list(sys.modules)

    for name in in_new_process(modules):
        if name not in sys.modules:
            importlib.import_module(name)


def new_path(disk):
    shutil.rmtree(disk.root / "runs", ignore_errors=True)
    (disk.root / "runs").mkdir()
    disk.settle()
    return disk.root / "runs/store"


def cut_and_check(disk, writer, choose):
    """`choose` is given the steps at which calls return, and picks the cuts: each a step and what is written back."""
    promises = disk.run(writer.write(new_path(disk)))
    failures = []
    for seed, (step, written_back) in enumerate(choose(list(promises))):
        path = new_path(disk)
        made = disk.run(writer.write(path), step, written_back, seed)
        assert made == {at: promise for at, promise in promises.items() if at <= step}
        before, after = made.get(max(made, default=None)), promises[min(at for at in promises if at >= step)]
        rng = np.random.default_rng(seed)
        try:
            in_new_process(lambda end: writer.check(path, before, after, rng))  # noqa: B023
        except AssertionError as error:
            failures.append(f"Step {step}, with {written_back} written back, from {before} to {after}:\n{error}")
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)


@pytest.mark.parametrize("name", WRITERS)
def test_cuts_as_calls_return(disks, name):
    """The writers take turns on the file systems."""

    def choose(returns):
        return [
            *((step, "nothing") for step in returns),
            *((step, "pages") for step in returns[1:-1][:3] or returns[:1]),
        ]

    cut_and_check(disks[list(WRITERS).index(name) % len(disks)], WRITERS[name], choose)


@pytest.mark.slow
@pytest.mark.parametrize("kind", FILE_SYSTEMS)
@pytest.mark.parametrize("name", WRITERS)
def test_cuts_at_every_step(disks, name, kind):
    """Where a call returns, most is unsynced, so there every kind of write-back is tried."""
    turn = FILE_SYSTEMS.index(kind)

    def choose(returns):
        cuts = [(step, WRITTEN_BACK[(step + turn) % len(WRITTEN_BACK)]) for step in range(returns[-1])]
        return cuts + [(step, written_back) for step in returns for written_back in (*WRITTEN_BACK, *["pages"] * 3)]

    cut_and_check(disks[turn], WRITERS[name], choose)
