"""Several machines on this one. Each has its own address, host name and disk, and sees only a switch and the others.

The namespaces have no names. Each lasts as long as a process that dies with the test, so even a kill leaves nothing.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

#: These are set aside for examples, and no route leads beyond them.
SWITCH, ADDRESS = "192.0.2.1", "192.0.2.1{}"
MORTAL = ["setpriv", "--pdeathsig", "KILL"]
#: A limit for what hangs. A loaded machine is far below it.
PATIENCE = 300
CLONE_NEWNET = 0x40000000


class Node:
    """Its programs see `disk` at `root`, where the other nodes see their own. `home` differs from node to node."""

    def __init__(self, number, root, holder):
        self.name, self.address = f"node{number}", ADDRESS.format(number)
        self.root, self.disk, self.home = root, root / self.name, root / self.name / f"home{number}"
        self._holder, self._process, self._log = holder, None, root / f"{self.name}.log"
        self.home.mkdir(parents=True)

    def start(self, *arguments, **variables):
        """Runs Python at the root of the disk, with only these variables and those that find the code."""
        kept = {name: os.environ[name] for name in ("PATH", "PYTHONPATH", "MEMMAPDICT_NATIVE") if name in os.environ}
        places = {"HOME": str(self.root / self.home.name), "TMPDIR": str(self.root)}
        enter = ["nsenter", f"--target={self._holder}", "--net", "--mount", "--uts"]
        # When the first process of a PID namespace ends, the kernel kills all the others.
        alone = ["unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c", 'cd "$TMPDIR" && "$@"; exit $?', "sh"]
        with self._log.open("a") as log:
            self._process = subprocess.Popen(
                [*MORTAL, *enter, *alone, sys.executable, *map(str, arguments)],
                env={**kept, **places, "OMP_NUM_THREADS": "1", **variables},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    @property
    def output(self):
        return self._log.read_text(errors="replace") if self._log.exists() else ""

    @property
    def running(self):
        return self._process is not None and self._process.poll() is None

    def wait(self):
        """The exit status."""
        return self._process.wait(PATIENCE)

    def kill(self):
        """Kills every process of the node at once, and returns when they are gone. The disk stays."""
        while self.running:
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                for first in Path(f"/proc/{self._process.pid}/task/{self._process.pid}/children").read_text().split():
                    os.kill(int(first), signal.SIGKILL)
            time.sleep(0.02)

    def tries_to_leave(self):
        """How often a program has sent or connected to an address that is not on the switch."""
        names, counts = map(str.split, Path(f"/proc/{self._holder}/net/snmp").read_text().splitlines()[:2])
        return int(counts[names.index("OutNoRoutes")])


class Network(contextlib.ExitStack):
    """A context manager. It prints what its nodes printed, which pytest shows if the test has failed."""

    def __init__(self, count):
        super().__init__()
        self.nodes = []
        with contextlib.ExitStack() as unless_built:
            unless_built.push(self)
            self._root = root = Path(self.enter_context(tempfile.TemporaryDirectory()))  # short, for Ray's sockets
            self._switch = self._hold("--net")
            shell(self._switch, f"ip link add name switch up type bridge; ip address add {SWITCH}/24 dev switch")
            hosts = "".join(f"{ADDRESS.format(number)} node{number}\n" for number in range(count))
            (root / "hosts").write_text(f"127.0.0.1 localhost\n{hosts}")
            (root / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")  # so, no DNS
            for number in range(count):
                self._add(number)
            unless_built.pop_all()

    def proxy(self, s3):
        """A proxy that listens on the switch, and reaches the server from the test's own network."""

        def listen():  # a socket stays in the network of the thread that made it
            with open(f"/proc/{self._switch}/ns/net") as network:
                if ctypes.CDLL(None, use_errno=True).setns(network.fileno(), CLONE_NEWNET):
                    raise OSError(ctypes.get_errno(), "setns failed")
            return s3.proxy(host=SWITCH)

        with ThreadPoolExecutor(1) as thread:
            return self.enter_context(thread.submit(listen).result())

    def wait_for(self, *paths):
        """Returns when all these exist. Every node must keep running until then."""
        deadline = time.monotonic() + PATIENCE
        while not all(path.exists() for path in paths):
            assert all(node.running for node in self.nodes), f"a node has stopped before making {paths}"
            assert time.monotonic() < deadline, f"nothing has made {paths}"
            time.sleep(0.02)

    def _hold(self, *kinds):
        """The id of a process in new namespaces."""
        command = [*MORTAL, "unshare", *kinds, "sh", "-c", "echo; exec sleep infinity"]
        holder = self.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        self.callback(holder.kill)
        assert holder.stdout.readline(), "making a namespace needs root, as `make test-buckets` arranges"
        return holder.pid

    def _add(self, number):
        holder, root = self._hold("--net", "--mount", "--uts"), self._root
        node = Node(number, root, holder)
        shell(self._switch, f"ip link add name {node.name} up master switch type veth peer name eth0 netns {holder}")
        steps = [
            f"ip link set lo up; ip address add {node.address}/24 dev eth0; ip link set eth0 up",
            f"hostname {node.name}",
            f"mount --bind {root}/hosts /etc/hosts; mount --bind {root}/nsswitch.conf /etc/nsswitch.conf",
            f"mount -t tmpfs none /dev/shm; mount --bind {node.disk} {root}",
        ]
        shell(holder, "; ".join(steps), "--mount", "--uts")
        self.nodes.append(node)
        self.callback(lambda: print(f"----- {node.name}\n{node.output[-8000:]}"))
        self.callback(node.kill)


def shell(holder, script, *kinds):
    subprocess.run(["nsenter", f"--target={holder}", "--net", *kinds, "sh", "-ec", script], check=True)
