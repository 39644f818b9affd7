"""Building the package and installing it as a user does, with nothing of the checkout in sight."""

import os
import subprocess
import sys

from support.pages import ROOT


def attempt(*command, cwd=ROOT, **variables):
    inherited = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "MEMMAPDICT_NATIVE")}
    return subprocess.run(command, cwd=cwd, env=inherited | variables, capture_output=True, text=True, timeout=3600)


def run(*command, **options):
    done = attempt(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def build_dist(folder):
    """The sdist and the wheel for x86-64, as `make dist` builds them."""
    run(ROOT / ".ci" / "dist", sys.executable, folder, "linux-64")
    (sdist,), (wheel,) = folder.glob("*.tar.gz"), folder.glob("*.whl")
    return sdist, wheel


def git_url():
    """That of the last commit."""
    return f"git+{ROOT.as_uri()}@{run('git', 'rev-parse', 'HEAD').stdout.strip()}"
