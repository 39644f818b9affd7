"""torchrun and Ray on two nodes that share nothing but a bucket. One node is killed."""

import json
import shutil
import uuid
from pathlib import Path

import numpy as np
import pytest
from support.nodes import Network
from support.ray_cluster import QUIET, keep_from_asking_clouds
from support.seaweed import SECRET

import memmapdict as md
from memmapdict.remote.cache import cache_at

HERE, ROWS = Path(__file__).parent, 240
PIXELS = np.random.default_rng(0).integers(256, size=(ROWS, 20_000), dtype=np.uint8)
TOKENS = [np.arange(row, row + 1 + row % 7) for row in range(ROWS)]
#: By default Ray gives up on its own processes if a loaded machine is slow to start them.
PATIENT = {
    "RAY_raylet_start_wait_time_s": "300",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_agent_register_timeout_ms": "300000",
}


@pytest.fixture
def shards(s3, tmp_path):
    for number, rows in enumerate([slice(0, 70), slice(70, 150), slice(150, ROWS)]):
        data = {"id": np.arange(ROWS)[rows], "pixels": PIXELS[rows], "tokens": TOKENS[rows]}
        md.save(tmp_path / "shards" / f"shard_{number}", data, backend="numpy").close()
    return f"{s3.upload(tmp_path / 'shards')}/shard_"


@pytest.fixture
def network(s3):
    with Network(2) as network:
        options = json.dumps(network.proxy(s3).options)
        for node in network.nodes:
            (node.disk / "options.json").write_text(options)
        yield network


def check_what_is_left(nodes):
    for node in nodes:
        assert node.tries_to_leave() == 0
        assert list(node.disk.glob("home*")) == [node.home]
        assert sum(cache_at(node.home / ".cache/memmapdict").usage().values()) > PIXELS.nbytes // 8
        assert SECRET not in node.output
        files = (path for path in node.disk.rglob("*") if path.is_file())
        assert [path.name for path in files if SECRET.encode() in path.read_bytes()] == ["options.json"]


def test_torchrun_trains_on_each_row_once_though_a_node_is_killed(network, shards):
    first, second = nodes = network.nodes

    def launch(hang_at):
        for rank, node in enumerate(nodes):
            place = ["--nnodes=2", f"--node-rank={rank}", f"--master-addr={first.address}"]
            job = [HERE / "torchrun_job.py", shards, hang_at]
            node.start("-m", "torch.distributed.run", *place, *job, GLOO_SOCKET_IFNAME="eth0")

    launch(hang_at=6)
    network.wait_for(first.disk / "arrived", second.disk / "arrived")
    second.kill()
    assert first.wait() != 0
    launch(hang_at=-1)
    assert [node.wait() for node in nodes] == [0, 0]

    trained = []
    for node in nodes:
        assert json.loads((node.disk / "counts.json").read_text()) == [1] * ROWS
        steps = [json.loads(line) for line in (node.disk / "steps.jsonl").read_text().splitlines()]
        assert [step for step, _ in steps] == [*range(6), *range(4, 15)]  # the checkpoint was after four steps
        assert steps[4:6] == steps[6:8]
        trained += [row for rows in dict(steps).values() for row in rows]
    assert sorted(trained) == [[row, PIXELS[row].sum(), TOKENS[row].tolist()] for row in range(ROWS)]
    check_what_is_left(nodes)


def test_ray_reads_and_writes_each_row_once_though_a_node_is_killed(network, shards, s3, tmp_path):
    head, other = nodes = network.nodes
    target = s3.new_url()
    for node in nodes:
        keep_from_asking_clouds(node.home)
    variables = {**QUIET, **PATIENT, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": uuid.uuid4().hex}
    head.start(HERE / "ray_job.py", "lead", head.address, shards, target, **variables)
    other.start(HERE / "ray_job.py", "join", other.address, **variables)
    network.wait_for(head.disk / "ready")
    shutil.copy(head.disk / "head", other.disk)
    (other.disk / "go").touch()
    for job in ("first", "second"):
        network.wait_for(*(node.disk / f"in_{job}" for node in nodes))
        for node in nodes:
            (node.disk / f"go_{job}").touch()
    network.wait_for(other.disk / "hanging")  # its shard is in the bucket, and Ray will never hear of it
    other.kill()
    assert head.wait() == 0

    written = md.concat(f"{target}/second", backend="numpy", storage_options=s3.options, cache=tmp_path / "cache")
    rows = written[np.argsort(written.read()["id"])]
    assert rows["id"].tolist() == list(range(ROWS))
    assert np.array_equal(rows["pixels"], PIXELS)
    assert [row.tolist() for row in rows["tokens"]] == [row.tolist() for row in TOKENS]
    assert (set(rows["first"]), set(rows["second"])) == ({"node0", "node1"}, {"node0"})
    folders = {tuple(file["path"].split("/")[:2]) for file in s3.objects(target).list().collect()}
    assert folders == {(job, f"shard_{number:06}-of-000004") for job in ("first", "second") for number in range(4)}
    check_what_is_left(nodes)
