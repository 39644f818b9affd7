"""The example of hindsight replay, on a shorter task."""

import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "hindsight.py"


def test_it_learns_with_hindsight_and_not_without(tmp_path):
    command = [sys.executable, "-W", "error", EXAMPLE, tmp_path, "--bits", "12", "--rounds", "30"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=300).stdout
    rates = {name: float(rate) for name, rate in re.findall(r"(\w+) hindsight: ([\d.]+)%", output)}
    assert rates["with"] > 70 and rates["without"] < 10
