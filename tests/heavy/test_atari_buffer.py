"""The example that fills a compressed buffer from an Atari game."""

import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "atari_buffer.py"


def test_frames_come_back_as_they_were_seen_from_a_fifth_of_their_size(tmp_path):
    command = [sys.executable, "-W", "error", EXAMPLE, tmp_path / "buffer", "--steps", "2000"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=300).stdout
    [(same, compared)] = re.findall(r"(\d+) of (\d+) sampled stacks", output)
    [size] = re.findall(r"on disk: ([\d,]+) bytes", output)
    assert same == compared != "0"
    assert int(size.replace(",", "")) < 84 * 84 / 5
