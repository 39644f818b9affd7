"""A real S3 server, SeaweedFS, on loopback and with made-up keys. The benchmarks use it too."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import obstore.store

from .proxy import Proxy, ProxyProcess

#: `make` installs it there.
WEED = Path(__file__).parents[2] / ".seaweedfs/bin/weed"
KEY, READER_KEY, SECRET = "made-up-key", "made-up-reader", "MadeUpSecretThatNoMessageMayShow"
BUCKET, PUBLIC_BUCKET = "stores", "public"
USERS = [
    {"name": "owner", "actions": ["Admin"], "credentials": [{"accessKey": KEY, "secretKey": SECRET}]},
    {"name": "reader", "actions": ["Read", "List"], "credentials": [{"accessKey": READER_KEY, "secretKey": SECRET}]},
    {"name": "anonymous", "actions": [f"Read:{PUBLIC_BUCKET}", f"List:{PUBLIC_BUCKET}"]},
]


def options_for(endpoint):
    """The `storage_options` for the server, or for a proxy before it."""
    return {"endpoint": endpoint, "access_key_id": KEY, "secret_access_key": SECRET, "region": "us-east-1"}


class S3:
    """A server that is running. Anyone may read `public_bucket`, and `READER_KEY` may read but not write."""

    bucket, public_bucket = BUCKET, PUBLIC_BUCKET

    def __init__(self, endpoint):
        self.endpoint = endpoint
        self.options = options_for(endpoint)

    def new_url(self, bucket=BUCKET):
        return f"s3://{bucket}/{uuid.uuid4().hex}"

    def objects(self, url):
        """An obstore store of what is under the URL, which goes through no proxy."""
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        return obstore.store.S3Store(bucket, prefix=prefix or None, client_options={"allow_http": True}, **self.options)

    def upload(self, folder, url=None):
        """Puts a folder's files under the URL, or a new one, as `aws s3 sync` would. Gives the URL."""
        url = url or self.new_url()
        objects = self.objects(url)
        for path in sorted(Path(folder).rglob("*")):
            if path.is_file():
                objects.put(str(path.relative_to(folder)), path)
        return url

    def proxy(self, *, process=False, **options):
        """A context manager: a proxy, which has its own `options`."""
        proxy = (ProxyProcess if process else Proxy)(self.endpoint, **options)
        proxy.options = options_for(proxy.url)
        return proxy


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def status_of(port, method, path, body=None):
    """The answer's status, or None."""
    with (
        contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection,
        contextlib.suppress(OSError),
    ):
        connection.request(method, path, body)
        return connection.getresponse().status


@contextlib.contextmanager
def seaweed(folder=None):
    """Runs a server, whose data go in a temporary folder under `folder`. It dies with the calling thread."""
    weed = Path(os.environ.get("WEED", WEED))
    if not weed.exists():
        raise FileNotFoundError(f"{weed} is missing. `make test-buckets` and `make bench` install it.")
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    with tempfile.TemporaryDirectory(dir=folder) as home, Path(home, "log").open("w+") as log:
        Path(home, "users.json").write_text(json.dumps({"identities": USERS}))
        flags = {
            **ports,
            "dir": ".",
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "volume.max": 64,
            "volume.minFreeSpace": "100MiB",
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.config": "users.json",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
        }
        # By default a bucket gets seven volumes, one after the other, and uploads fail meanwhile.
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": home,
            "TMPDIR": home,
            "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1",
        }
        command = ["setpriv", "--pdeathsig", "KILL", weed, "server", *(f"-{k}={v}" for k, v in flags.items())]
        with subprocess.Popen(command, cwd=home, env=environment, stdout=log, stderr=log) as server:
            try:
                steps = [(ports["filer.port"], "PUT", f"/buckets/{b}/ready", b"x") for b in (BUCKET, PUBLIC_BUCKET)]
                deadline = time.monotonic() + 120
                for step in [*steps, (ports["s3.port"], "GET", f"/{PUBLIC_BUCKET}/ready")]:
                    while status_of(*step) not in (200, 201):
                        if server.poll() is not None or time.monotonic() > deadline:
                            raise RuntimeError(f"SeaweedFS did not start:\n{Path(log.name).read_text()[-4000:]}")
                        time.sleep(0.05)
                yield S3(f"http://127.0.0.1:{ports['s3.port']}")
            finally:
                server.kill()
