"""Runs rows, each in a process of its own, and prints them. `--save` also rewrites the figures in the docs."""

from __future__ import annotations

import argparse
import importlib
import itertools
import multiprocessing
import pkgutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import report, rows
from benchmarks.harness import ROWS, Result

#: The rows of these tables take less time than importing torch does, so they share a process.
ONE_PROCESS = {"calls", "gpu"}
#: These tables run only when they are named.
ON_REQUEST = {"gpu"}


def load_rows() -> None:
    for module in pkgutil.iter_modules(rows.__path__):
        importlib.import_module(f"{rows.__name__}.{module.name}")


def measure(name: str, parent: Path) -> Result:
    load_rows()
    with tempfile.TemporaryDirectory(prefix=f"{name}-", dir=parent) as folder:
        return ROWS[name][1](Path(folder))


def main() -> None:
    load_rows()
    tables = sorted({table for table, _ in ROWS.values()})
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"rows ({', '.join(ROWS)}) or tables ({', '.join(tables)}); default all but gpu"
    )
    parser.add_argument("--folder", type=Path, default=Path("build/bench"), help="a place on the disk to be measured")
    parser.add_argument("--save", action="store_true", help="rewrite these rows in docs/performance.md, and its chart")
    options = parser.parse_args()
    if unknown := set(options.names) - {*ROWS, *tables}:
        parser.error(f"no row or table is called {', '.join(sorted(unknown))}; --help lists them")
    options.folder.mkdir(parents=True, exist_ok=True)
    names = set(options.names) or set(tables) - ON_REQUEST
    chosen = [(table, name) for name, (table, _) in ROWS.items() if {name, table} & names]
    for _, group in itertools.groupby(chosen, lambda row: row[0] if row[0] in ONE_PROCESS else row):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            for table, name in group:
                result = process.submit(
                    importlib.import_module("benchmarks.__main__").measure, name, options.folder
                ).result()
                print(report.as_text(name, result), flush=True)
                if options.save:
                    report.save(table, name, result)


if __name__ == "__main__":
    main()
