"""The extras of the package, and what a call says when one is missing."""

import json
import re
import subprocess
import sys
import tomllib

from support.pages import ROOT

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
FRAMEWORKS = {"ray", "sb3", "torchrl"}


def test_all_has_every_extra_but_the_frameworks():
    assert EXTRAS["all"] == [f"memmapdict[{','.join(sorted(EXTRAS.keys() - FRAMEWORKS - {'all'}))}]"]


def test_every_extra_that_a_message_names_exists():
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    assert {"hdf5", "zstd"} <= set(re.findall(r"memmapdict\[(\w+)\]", source)) <= EXTRAS.keys()


WITHOUT_CODECS = """
import json, os, sys
sys.modules.update(dict.fromkeys(["zstandard", "simplejpeg", "PIL"]))
import numpy as np
import memmapdict as md

def samples():
    raise AssertionError("the dataset was read")
    yield

images = {"image": np.zeros((2, 16, 16, 3), "uint8")}
calls = [
    lambda codec: md.create("a", {"image": "uint8[16, 16, 3]"}, codec=codec),
    lambda codec: md.save("a", images, codec=codec),
    lambda codec: md.build("a", samples(), codec=codec),
]
for codec in ("zstd", "jpeg", "png"):
    for call in calls:
        try:
            call(codec)
        except ImportError as error:
            print(json.dumps([codec, str(error), os.listdir()]))
md.save("a", images, backend="numpy")
"""


def test_a_missing_codec_is_named_before_any_work(tmp_path):
    done = subprocess.run([sys.executable, "-c", WITHOUT_CODECS], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    errors = list(map(json.loads, done.stdout.splitlines()))
    assert len(errors) == 9
    for codec, message, files in errors:
        assert f"pip install 'memmapdict[{codec}]'" in message and files == []
