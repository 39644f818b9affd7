"""What a user's mypy makes of the package."""

import shutil
import subprocess
import sys
from pathlib import Path

from support.pages import ROOT

#: The project's own options, so that torch comes from its cache. But a user's mypy follows tensordict.
CONFIG = f"""
[mypy]
mypy_path = {ROOT / "src"}
strict = True
disallow_untyped_calls = False
warn_return_any = False
[mypy-memmapdict.*]
ignore_errors = True
[mypy-av.*,h5py.*,pyarrow.*,scipy.*,zarr.*,ray.*,torchrl.*]
follow_imports = skip
"""


def test_a_users_program_passes_mypy(tmp_path):
    if (ROOT / ".mypy_cache").exists():
        shutil.copytree(ROOT / ".mypy_cache", tmp_path / ".mypy_cache")
    (tmp_path / "mypy.ini").write_text(CONFIG)
    command = [sys.executable, "-m", "mypy", Path(__file__).with_name("typed_program.py")]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=400)
    assert done.stdout.startswith("Success"), done.stdout + done.stderr
