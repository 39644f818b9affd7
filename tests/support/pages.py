"""Runs the code blocks of the manual."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
#: Its blocks need Ray and Stable-Baselines3, so it runs with the heavy tests.
HEAVY_PAGE = ROOT / "docs" / "integrations.md"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def run_page(page, folder):
    """The Python blocks of a page, in order, as one script in an empty directory."""
    script = folder / "page.py"
    script.write_text("\n".join(blocks(page, "python")), encoding="utf-8")
    (folder / "empty").mkdir()
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(
        [sys.executable, script],
        cwd=folder / "empty",
        env={**os.environ, "PATH": path},
        capture_output=True,
        text=True,
        timeout=300,
    )
