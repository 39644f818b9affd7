"""`python -m fuzz [--seconds N] [TARGET ...]`: runs each target in a process of its own."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from fuzz import running


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fuzz", description="Feed damaged files to memmapdict's parsers.")
    parser.add_argument("targets", nargs="*", help="by default, all of them")
    parser.add_argument("--seconds", type=float, default=60, help="for all the targets together (default: 60)")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="run one target on an input that was kept")
    options = parser.parse_args()
    known = running.find_targets()
    chosen = options.targets or list(known)
    if unknown := set(chosen) - set(known):
        parser.error(f"no target {', '.join(sorted(unknown))}. The targets are {', '.join(known)}.")
    if options.replay:
        if len(chosen) != 1:
            parser.error("--replay needs one target")
        running.attempt(known[chosen[0]].TARGETS[chosen[0]], options.replay.read_bytes())
        return 0
    failed = 0
    for name in chosen:
        kept = Path(tempfile.gettempdir(), f"memmapdict-fuzz-{name}")
        # libFuzzer leaves without running exit handlers, so the child's temporary files are cleared from here.
        with tempfile.TemporaryDirectory() as scratch:
            arguments = [known[name].__name__, name, str(options.seconds / len(chosen)), scratch, str(kept)]
            done = subprocess.run(
                [sys.executable, "-m", "fuzz.running", *arguments], capture_output=True, text=True, errors="replace"
            )
        if done.returncode:
            failed += 1
            print(done.stdout[-6000:], done.stderr[-3000:], sep="\n")
            print(f"{name}: FAILED. To see it again: python -m fuzz {name} --replay {kept}")
        else:
            print(f"{name}: {done.stderr.splitlines()[-1]}", flush=True)
    return int(failed > 0)


sys.exit(main())
