"""How every row is measured: contenders take turns within one run, on fresh arguments, and medians are compared."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

OURS = "memmapdict"


@dataclass
class Target:
    """`value` should be at least `goal`; with `at_most`, at most."""

    label: str
    value: float
    goal: float
    at_most: bool = False

    @property
    def met(self) -> bool:
        return self.value <= self.goal if self.at_most else self.value >= self.goal


@dataclass
class Result:
    """Median seconds for each contender, the ratios that have targets, and any other figures."""

    seconds: dict[str, float]
    targets: list[Target] = field(default_factory=list)
    notes: dict[str, str] = field(default_factory=dict)

    def faster_than(self, peer: str, goal: float, ours: str = OURS) -> Result:
        self.targets.append(Target(f"speed over {peer}", self.seconds[peer] / self.seconds[ours], goal))
        return self


#: Each row's table, and the function that measures it in an empty folder.
ROWS: dict[str, tuple[str, Callable[[Path], Result]]] = {}


def row(table: str, name: str) -> Callable[[Callable[[Path], Result]], Callable[[Path], Result]]:
    def register(measure: Callable[[Path], Result]) -> Callable[[Path], Result]:
        ROWS[name] = (table, measure)
        return measure

    return register


def compare(
    contenders: Mapping[str, Callable[[Any], object]],
    argument: Callable[[], Any] = lambda: None,
    rounds: int = 7,
    seconds: float = 0.1,
    before: Callable[[str], object] = lambda name: None,
) -> Result:
    """Time each contender for about `seconds` a round (at least one call), after a round that is not counted.

    Every call gets a fresh `argument()`. `before` runs ahead of each contender's turn. Neither is timed.
    """
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds + 1):
        for name, call in contenders.items():
            gc.collect(0)
            before(name)
            times, deadline = [], time.perf_counter() + seconds
            while not times or time.perf_counter() < deadline:
                given = argument()
                start = time.perf_counter()
                call(given)
                times.append(time.perf_counter() - start)
            if number:
                samples[name].append(statistics.median(times))
    return Result({name: statistics.median(times) for name, times in samples.items()})


def private_bytes(pid: int | str = "self") -> int:
    """Resident memory that is not backed by a file."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("RssAnon:"))


def disk_bytes(folder: Path) -> int:
    """The blocks that everything under a folder takes."""
    return sum(path.stat().st_blocks * 512 for path in folder.rglob("*"))
