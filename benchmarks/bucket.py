"""A bucket that is 30 ms away: SeaweedFS behind the tests' proxy, on a network that leads nowhere else."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
import shutil
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import memmapdict as md

DELAY = 0.03
CLONE_NEWNET = 0x40000000
ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "LITDATA_DISABLE_VERSION_CHECK": "1",
}


def isolate() -> None:
    """Leave this thread, and all that it starts from now on, no network but loopback and none of the user's keys."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET):
        cause = os.strerror(ctypes.get_errno())
        raise OSError(f"cannot make a network namespace: {cause}. Run this row as root, or under `unshare -r`.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    for name in list(os.environ):
        if name.startswith(("AWS_", "LANCE_", "LIGHTNING_", "LITDATA_")) or name.lower().endswith("_proxy"):
            del os.environ[name]
    os.environ.update(ENVIRONMENT)


class Bucket:
    """Uploads go straight to the server. Readers are given `options`, and so go through the proxy, which counts."""

    def __init__(self, server: Any, proxy: Any, caches: Path) -> None:
        self._server, self._proxy, self._caches, self._numbers = server, proxy, caches, itertools.count()
        self.options: dict[str, str] = proxy.options
        #: The requests and the bytes of each turn of each contender.
        self.turns: dict[str, list[tuple[int, int]]] = defaultdict(list)

    def upload(self, folder: Path) -> str:
        url = self._server.upload(folder)
        os.sync()
        return url

    def open(self, url: str) -> md.MemmapDict:
        """On a cache of its own. One that was only cleared could remember how its files had been read."""
        return md.open(url, cache=self._caches / str(next(self._numbers)), storage_options=self.options)

    def remove_caches(self) -> None:
        shutil.rmtree(self._caches, ignore_errors=True)

    def forget(self) -> None:
        """What was asked for since the last turn is nobody's."""
        self._proxy.totals()

    def charge(self, contender: str) -> None:
        """What was asked for since the last turn was a turn of this contender."""
        totals = self._proxy.totals()
        self.turns[contender].append((totals.requests, totals.sent))

    def median(self, contender: str) -> tuple[int, int]:
        requests, sent = map(statistics.median_low, zip(*self.turns[contender], strict=True))
        return requests, sent

    def notes(self) -> dict[str, str]:
        medians = {contender: self.median(contender) for contender in self.turns}
        return {
            "requests": "; ".join(f"{name} {requests:,}" for name, (requests, _) in medians.items()),
            "KB fetched": "; ".join(f"{name} {sent / 1e3:,.0f}" for name, (_, sent) in medians.items()),
        }


@contextlib.contextmanager
def distant_bucket(folder: Path) -> Iterator[Bucket]:
    isolate()
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))  # a peer installs a package called `tests`
    from support.seaweed import seaweed

    with seaweed(folder.resolve()) as server, server.proxy(process=True, delay=DELAY) as proxy:
        yield Bucket(server, proxy, folder / "caches")
