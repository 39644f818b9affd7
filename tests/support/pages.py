"""Runs the code blocks of the manual."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
#: Its blocks need Ray and Stable-Baselines3, so it runs with the heavy tests.
HEAVY_PAGE = ROOT / "docs" / "reference" / "integrations.md"
#: Its blocks need an S3 server, so it runs with the tests of buckets.
BUCKET_PAGE = ROOT / "docs" / "reference" / "remote.md"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def commands(page):
    """The arguments of each `$ memmapdict` line of a page's console blocks, and the output that is shown under it."""
    found = re.findall(r"^\$ memmapdict (.*)\n((?:(?!\$ ).*\n)*)", "".join(blocks(page, "console")), re.M)
    return [(shlex.split(line, comments=True), shown) for line, shown in found]


def prepare(page, folder):
    """Makes one script of the Python blocks of a page, and an empty directory to run it in."""
    (folder / "page.py").write_text("\n".join(blocks(page, "python")), encoding="utf-8")
    (folder / "empty").mkdir()


def environment():
    return {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def run_page(page, folder):
    """Runs a page in a new interpreter."""
    prepare(page, folder)
    command = [sys.executable, folder / "page.py"]
    return subprocess.run(command, cwd=folder / "empty", env=environment(), capture_output=True, text=True, timeout=300)


#: For each folder that it is given, it forks a child that runs the page there and then exits as any script does.
FORKER = """
import gc, os, runpy, signal, sys
gc.disable()
import tensordict
gc.freeze()
gc.enable()
for line in sys.stdin:
    if child := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        continue
    folder = sys.path[0] = line.rstrip()
    os.chdir(f"{folder}/empty")
    for number, name in enumerate([os.devnull, os.devnull, f"{folder}/errors"]):
        os.dup2(os.open(name, os.O_RDWR | os.O_CREAT), number)
    signal.alarm(300)
    runpy.run_path(f"{folder}/page.py", run_name="__main__")
    break
"""


@contextlib.contextmanager
def page_runner():
    """Gives a function like `run_page`, which saves the seconds that each page would take to import torch."""

    def run(page, folder):
        prepare(page, folder)
        print(folder, file=forker.stdin, flush=True)
        status = int(forker.stdout.readline())
        return subprocess.CompletedProcess(page, status, stderr=(folder / "errors").read_text())

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", FORKER], env=environment(), text=True, **pipes) as forker:
        yield run
