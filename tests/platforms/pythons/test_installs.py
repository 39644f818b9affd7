"""A new user's first minutes: an empty environment, one install with all its dependencies, and the demo."""

import os
import shutil
import sys

import pytest
from support.installs import git_url, run
from support.pages import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel with no compiler", "git with one"])
def test_the_demo_runs_on_the_extension(dist, tmp_path, source):
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    path = str(tmp_path / "env" / "bin")
    if source.startswith("git"):
        package, path = git_url(), path + os.pathsep + os.environ["PATH"]
    else:
        _, package = dist
    assert bool(shutil.which("cc", path=path)) == source.startswith("git")

    lock = ROOT / "requirements" / "dev.lock"
    run("pip", "install", "--no-compile", "-c", lock, package, "gymnasium", cwd=tmp_path, PATH=path)
    assert "(C extension)" in run("python", "examples/demo.py", cwd=tmp_path, PATH=path).stdout
    shutil.rmtree(tmp_path / "env")
