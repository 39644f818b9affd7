"""The source, the sink and the example on a real local Ray cluster, which contacts nothing outside this machine.

In case a later Ray does more than `support.ray_cluster` stops, it lives in a network namespace that has only loopback.
"""

import os
import subprocess
import sys
import tempfile

import ml_dtypes
import numpy as np
import pytest
from support.pages import ROOT
from support.ray_cluster import QUIET, keep_from_asking_clouds

import memmapdict as md

ENTER = """
import fcntl, os, socket, struct, sys

with socket.socket() as any_socket:
    fcntl.ioctl(any_socket, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""
PIPELINE = """
import os, pathlib, sys
import ray
import memmapdict as md
from memmapdict.integrations.ray import MemmapDictSink, MemmapDictSource

folder = pathlib.Path(sys.argv[1])

class DiesOnce(MemmapDictSink):
    def write(self, blocks, ctx):
        written = super().write(blocks, ctx)
        if ctx.task_idx == 1 and not (folder / "died").exists():
            (folder / "died").touch()
            os._exit(1)
        return written

def fail_late(batch):
    if batch["id"].max() > 150:
        raise ValueError("a late block fails")
    return batch

ray.init(address="local", num_cpus=2, _node_ip_address="127.0.0.1", include_dashboard=False,
         object_store_memory=200_000_000)
try:
    ray.data.DataContext.get_current().execution_options.preserve_order = True
    store = md.open(folder / "in", backend="numpy")
    rows = ray.data.read_datasource(MemmapDictSource(folder / "in"), override_num_blocks=4)
    rows.write_datasink(DiesOnce(folder / "out", store.schema))
    ids = ray.data.read_datasource(MemmapDictSource(store.select("id")), override_num_blocks=4)
    ids.map_batches(lambda batch: {"id": batch["id"] * 2}).write_datasink(MemmapDictSink(folder / "doubled"))
    try:
        ids.map_batches(fail_late).write_datasink(MemmapDictSink(folder / "failed"))
    except ray.exceptions.RayTaskError as error:
        print("a late block fails" in str(error) and "the job failed")
finally:
    ray.shutdown()
"""


def on_loopback(*arguments):
    with tempfile.TemporaryDirectory() as home:  # a short path, since Ray puts sockets under it
        keep_from_asking_clouds(home)
        isolated = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
        done = subprocess.run(
            [*isolated, sys.executable, "-c", ENTER, *arguments],
            env={**os.environ, **QUIET, "HOME": home, "RAY_TMPDIR": home},
            capture_output=True,
            text=True,
            timeout=300,
        )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def contents(store):
    batch = store.read()
    arrays = [batch["id"], batch["obs"]["pixels"], batch["obs"]["brain"], *batch["tokens"]]
    return [(array.dtype, array.shape, array.tobytes()) for array in arrays], batch["caption"]


def test_a_pipeline_round_trips_its_rows_through_a_retry_and_a_failed_one_leaves_nothing(tmp_path):
    random, ids = np.random.default_rng(0), np.arange(200)
    obs = {
        "pixels": random.integers(256, size=(200, 2, 3), dtype=np.uint8),
        "brain": random.random((200, 2)).astype(ml_dtypes.bfloat16),
    }
    varied = {"tokens": [np.arange(row % 7) for row in ids], "caption": [f"é{row}" for row in ids]}
    store = md.save(tmp_path / "in", {"id": ids, "obs": obs, **varied}, backend="numpy")

    assert "the job failed" in on_loopback("-c", PIPELINE, tmp_path)

    assert contents(md.concat(tmp_path / "out", backend="numpy")) == contents(store)
    assert md.concat(tmp_path / "doubled", backend="numpy").read()["id"].tolist() == (ids * 2).tolist()
    assert {path.name for path in tmp_path.glob("[!.]*")} == {"in", "out", "doubled", "died"}
    with pytest.raises(FileNotFoundError):
        md.concat(tmp_path / "failed")


def test_the_replay_example_samples_its_actors_in_proportion(tmp_path):
    held, drawn = on_loopback(ROOT / "examples" / "ray_replay.py", tmp_path).splitlines()[-1].split(", rows drawn: ")
    assert held == "rows held: [2000, 4000]"
    first, second = map(int, drawn.strip("[]").split(","))
    assert first + second == 5120
    assert abs(first - 5120 / 3) < 170  # five standard deviations
