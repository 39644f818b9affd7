"""The two nodes of a Ray cluster for test_two_nodes.py, which leads them on by files that it puts on their disks."""

import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

import ray
from ray._private.node import Node
from ray._private.parameter import RayParams

SIZE = {"num_cpus": 1, "object_store_memory": 100_000_000, "include_dashboard": False}


def on_disk(name):
    return Path(os.environ["TMPDIR"], name)


def wait_for(name):
    while not on_disk(name).exists():
        time.sleep(0.02)


def join(address):
    """As `ray start --address` does, but for its search for an outward address, which cannot be turned off."""
    wait_for("go")
    Node(RayParams(node_ip_address=address, gcs_address=on_disk("head").read_text(), **SIZE), head=False)
    signal.pause()


def meet(batch, job):
    """Holds a node's first task until the other node has one too, and notes who read each row."""
    on_disk(f"in_{job}").touch()
    wait_for(f"go_{job}")
    return {**batch, job: [socket.gethostname()] * len(batch["id"])}


def lead(address, source, target):
    from memmapdict.integrations.ray import MemmapDictSink, MemmapDictSource

    class HangsOnceSent(MemmapDictSink):
        def write(self, blocks, ctx):
            written = super().write(blocks, ctx)
            if socket.gethostname() == "node1":
                on_disk("hanging").touch()
                signal.pause()
            return written

    # A node that refuses connections is soon given up on, and one that is only slow is not.
    checks = {"initial_delay_ms": 0, "period_ms": 300, "failure_threshold": 5, "timeout_ms": 60_000}
    settings = {f"health_check_{name}": value for name, value in checks.items()}
    cluster = ray.init(address="local", _node_ip_address=address, _system_config=settings, **SIZE)
    on_disk("head").write_text(cluster.address_info["gcs_address"])
    on_disk("ready").touch()
    while ray.cluster_resources()["CPU"] < 2:
        time.sleep(0.05)

    options = {"storage_options": json.loads(on_disk("options.json").read_text())}
    for job, sink in {"first": MemmapDictSink, "second": HangsOnceSent}.items():
        rows = ray.data.read_datasource(MemmapDictSource(source, **options), override_num_blocks=4)
        source = f"{target}/{job}"
        rows.map_batches(meet, fn_args=[job], batch_size=None).write_datasink(sink(source, **options))
    ray.shutdown()


if __name__ == "__main__":
    {"lead": lead, "join": join}[sys.argv[1]](*sys.argv[2:])
