"""Runs one target: guided by coverage where atheris is installed, and otherwise on random changes to its seeds."""

import contextlib
import faulthandler
import importlib
import importlib.util
import math
import pkgutil
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

_HANG_SECONDS = 20
_EDGES = [b"\0", b"\xff", b"\x80", b"9" * 20, b"-1", b"\xff" * 8, bytes(8), bytes(7) + b"\x40", b"[", b"{", b"\n"]


def find_targets() -> dict[str, ModuleType]:
    """The module of each target."""
    names = (found.name for found in pkgutil.iter_modules([str(Path(__file__).parent)]))
    modules = (importlib.import_module(f"fuzz.{name}") for name in names if not name.startswith("_"))
    return {name: module for module in modules for name in getattr(module, "TARGETS", ())}


def attempt(target: Callable[[bytes], None], data: bytes) -> None:
    import memmapdict  # not before atheris can instrument it

    with contextlib.suppress(memmapdict.FormatError, memmapdict.SchemaError):
        target(data)


def mutations(seeds: list[bytes], chance: random.Random) -> Iterator[bytes]:
    """The seeds, and then endless changes to them, most of which fall near the start."""
    yield from seeds
    while True:
        data = bytearray(chance.choice(seeds))
        for _ in range(chance.choice([1, 1, 2, 4])):
            at = chance.randrange(min(len(data), chance.choice([128, 1 << 30])) + 1)
            donor = chance.choice(seeds)
            piece = chance.choice([*_EDGES, chance.randbytes(1), donor[chance.randrange(len(donor) + 1) :][:16]])
            match chance.randrange(5):
                case 0 if at < len(data):
                    data[at] ^= 1 << chance.randrange(8)
                case 1:
                    data[at:at] = piece
                case 2:
                    del data[at : at + chance.choice([1, 8, len(data)])]
                case _:
                    data[at : at + len(piece)] = piece
        yield bytes(data)


def _guided(module: str, name: str, seconds: float, corpus: Path, kept: Path) -> None:
    import atheris

    with atheris.instrument_imports(include=["memmapdict"]):
        found = importlib.import_module(module)
    corpus.mkdir()
    for number, seed in enumerate(found.seeds(name)):
        (corpus / str(number)).write_bytes(seed)
    options = [f"-max_total_time={math.ceil(seconds)}", f"-timeout={_HANG_SECONDS}", f"-exact_artifact_path={kept}"]
    atheris.Setup([name, str(corpus), *options], lambda data: attempt(found.TARGETS[name], data))
    atheris.Fuzz()


def _blind(module: str, name: str, seconds: float, kept: Path) -> None:
    found, stop = importlib.import_module(module), time.monotonic() + seconds
    faulthandler.enable()
    for runs, data in enumerate(mutations(found.seeds(name), random.Random())):
        if time.monotonic() > stop:
            print(f"Done {runs} runs, without atheris", file=sys.stderr)
            break
        kept.write_bytes(data)  # beforehand, in case of a crash
        faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
        attempt(found.TARGETS[name], data)
    kept.unlink(missing_ok=True)


if __name__ == "__main__":
    module, name, seconds, tempfile.tempdir, kept = sys.argv[1:]
    if importlib.util.find_spec("atheris"):
        _guided(module, name, float(seconds), Path(tempfile.tempdir, "corpus"), Path(kept))
    else:
        _blind(module, name, float(seconds), Path(kept))
